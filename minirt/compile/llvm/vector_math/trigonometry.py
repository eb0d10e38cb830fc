"""The circular functions and their inverses."""

import math
from collections.abc import Callable

from llvmlite import ir

from minirt.compile.llvm.vector_math.formats import DOUBLE
from minirt.compile.llvm.vector_math.reals import Real, patched_by_libm, polynomial

_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
"""As a sum. The first two terms have 33 bits, so their multiples up to 2**20 are exact."""
_LARGEST_ANGLE = 2.0**20


def near_zero(r: Real) -> tuple[Real, Real]:
    """sin(r) and cos(r), for |r| <= pi / 4."""
    z = r * r
    sine = (r * z).times_plus(polynomial(z, r.format.sin), r).intrinsic("copysign", r)
    cosine = polynomial(z, r.format.cos).times_plus(z, -0.5).times_plus(z, 1.0)
    return sine, cosine


def _in_first_octants(x: Real, quarter_turns: int) -> tuple[Real, Real, ir.Value]:
    """With x + quarter_turns * pi / 2 = r + q * pi / 2: sin(r), cos(r) and the low bits of q. The
    argument is always reduced in double precision."""
    builder, wide = x.builder, x.converted(ir.DoubleType())
    shifter = 1.5 * 2**DOUBLE.mantissa + quarter_turns
    shifted = wide.times_plus(2 / math.pi, shifter)
    turns = shifted - shifter
    for term in _HALF_PI:
        wide = turns.times_plus(-term, wide)
    r, quadrant = wide.converted(x.element), builder.trunc(shifted.to_bits(), x.integer_type)
    return *near_zero(r), quadrant


def _is_odd(x: Real, quadrant: ir.Value) -> ir.Value:
    return x.builder.icmp_signed("!=", x.builder.and_(quadrant, x.integer(1)), x.integer(0))


def _unless_huge(x: Real, result: Real, slowly: Callable[[], Real]) -> Real:
    return patched_by_libm(result, abs(x).compare(">", _LARGEST_ANGLE), slowly)


def _sine(x: Real, quarter_turns: int) -> Real:
    builder, (sine, cosine, quadrant) = x.builder, _in_first_octants(x, quarter_turns)
    sign = builder.shl(builder.lshr(quadrant, x.integer(1)), x.integer(x.format.bits - 1))
    return x.from_bits(builder.xor(sine.where(_is_odd(x, quadrant), cosine).to_bits(), sign))


def sin(x: Real) -> Real:
    return _unless_huge(x, _sine(x, 0), lambda: x.intrinsic("sin"))


def cos(x: Real) -> Real:
    return _unless_huge(x, _sine(x, 1), lambda: x.intrinsic("cos"))


def tan(x: Real) -> Real:
    sine, cosine, quadrant = _in_first_octants(x, 0)
    is_odd = _is_odd(x, quadrant)
    quotient = sine.where(is_odd, -cosine) / cosine.where(is_odd, sine)
    return _unless_huge(x, quotient, lambda: x.intrinsic("tan"))


def _angle(y: Real, x: Real) -> Real:
    """atan2 for y >= 0. Neither is so large that their sum overflows, and not both are zero."""
    across = abs(x)
    is_steep = y.compare(">", across)
    small, large = y.where(is_steep, across), across.where(is_steep, y)
    is_diagonal = small.compare(">", large * math.tan(math.pi / 8))
    t = small.where(is_diagonal, small - large) / large.where(is_diagonal, small + large)
    z = t * t
    rest = (t * z).times_plus(polynomial(z, x.format.atan), t)
    # The angle is so many eighths of a turn, plus or minus the rest.
    eighths = x.like(0.0).where(is_diagonal, 1.0)
    for is_mirrored, mirror in ((is_steep, 2.0), (x.is_negative(), 4.0)):
        eighths, rest = (
            eighths.where(is_mirrored, -eighths + mirror),
            rest.where(is_mirrored, -rest),
        )
    # Its first term is so short that three times it is exact.
    high = math.floor(math.pi * 2 ** (x.format.mantissa - 4)) / 2 ** (x.format.mantissa - 2)
    low = math.pi / 4 - high + math.sin(math.pi) / 4
    return eighths.times_plus(high, eighths.times_plus(low, rest))


def atan2(y: Real, x: Real) -> Real:
    builder, up, across = x.builder, abs(y), abs(x)
    is_huge = builder.and_(*(z.compare(">", 2.0 ** (x.format.bias - 8)) for z in (up, across)))
    are_infinite = builder.and_(up.compare("==", math.inf), across.compare("==", math.inf))
    up, across = (z.where(is_huge, z * 0.25).where(are_infinite, 1.0) for z in (up, across))
    across = across.where((up + across).compare("==", 0.0), 1.0)
    return _angle(up, across.intrinsic("copysign", x)).intrinsic("copysign", y)


def _other_leg(x: Real) -> Real:
    return ((-x + 1.0) * (x + 1.0)).intrinsic("sqrt")


def asin(x: Real) -> Real:
    return _angle(abs(x), _other_leg(x)).intrinsic("copysign", x)


def acos(x: Real) -> Real:
    return _angle(_other_leg(x), x)
