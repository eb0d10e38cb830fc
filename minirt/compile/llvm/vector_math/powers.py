"""Powers, roots and remainders. Where the true result is a float, as 10**3 is, they give it."""

import math

from llvmlite import ir

from minirt.compile.llvm.vector_math import exponentials
from minirt.compile.llvm.vector_math.formats import DOUBLE
from minirt.compile.llvm.vector_math.reals import Real, patched_by_libm, polynomial

_TWO_THIRDS = (2 / 3, 2.0**-53 / 3)
_ATANH_TAIL = tuple(2 / n for n in range(5, 27, 2))
"""The series of (2 * atanh(s) - 2 * s - 2 * s**3 / 3) / s**5, in s**2."""


def _exact_sum(large: Real, small: Real) -> tuple[Real, Real]:
    """The rounded sum, and what that has lost."""
    total = large + small
    return total, small - (total - large)


def _exact_product(x: Real, y: Real | float) -> tuple[Real, Real]:
    product = x * y
    return product, x.fused(y, -product)


def _precise_log(x: Real) -> tuple[Real, Real]:
    """2 * atanh(s) + k * log(2), as a sum of two doubles with about 64 correct bits."""
    k, f = exponentials.split(x)
    divisor, divisor_low = _exact_sum(x.like(2.0), f)
    s = f / divisor
    twice_s_low = (-s).times_plus(divisor_low, (-s).fused(divisor, f)) * (-s + 1.0)
    z, z_low = _exact_product(s, s)
    cube, cube_low = _exact_product(s, z)
    term, low = _exact_product(cube, _TWO_THIRDS[0])
    low = s.times_plus(z_low, cube_low).times_plus(2 / 3, cube.times_plus(_TWO_THIRDS[1], low))
    low = twice_s_low.times_plus(z.times_plus(z, z + 1.0), low)
    fraction, lost = _exact_sum(s + s, term)
    high, also_lost = _exact_sum(k * DOUBLE.ln2[0], fraction)
    low = k.times_plus(DOUBLE.ln2[1], low + lost + also_lost)
    return _exact_sum(high, (cube * z).times_plus(polynomial(z, _ATANH_TAIL), low))


def _precise_exp(high: Real, low: Real) -> Real:
    limited = exponentials.limited_exponent(high)
    low = high.like(0.0).where(limited.compare("==", high), low)
    shifter = 1.5 * 2**DOUBLE.mantissa + 2 * DOUBLE.bias
    shifted = limited.times_plus(1 / math.log(2), shifter)
    k = shifted - shifter
    r, r_low = _exact_sum(k.times_plus(-DOUBLE.ln2[0], limited), k.times_plus(-DOUBLE.ln2[1], low))
    linear, lost = _exact_sum(r.like(1.0), r)
    rest = polynomial(r, DOUBLE.exp).times_plus(r * r, r_low.times_plus(linear, lost))
    first, second = exponentials.two_factors(r, shifted.to_bits())
    return (linear + rest) * first * second


def power(x: Real, y: Real) -> Real:
    builder, size = x.builder, abs(x)
    if x.format is DOUBLE:
        high, low = _precise_log(size)
        high = exponentials.with_log_edges(size, high)
        product, lost = _exact_product(y, high)
        result = _precise_exp(product, y.times_plus(low, lost))
    else:
        base, exponent = (each.converted(ir.DoubleType()) for each in (size, y))
        result = exponentials.exp(exponent * exponentials.log(base)).converted(x.element)
    is_whole, half = y.intrinsic("floor").compare("==", y), y * 0.5
    is_odd = builder.and_(is_whole, half.intrinsic("floor").compare("!=", half))
    result = result.where(builder.and_(size.compare("==", 1.0), is_whole), 1.0)
    result = result.where(is_odd, result.intrinsic("copysign", x))
    is_negative = builder.and_(x.compare("<", 0.0), x.compare(">", -math.inf))
    result = result.where(builder.and_(is_negative, builder.not_(is_whole)), math.nan)
    return result.where(builder.or_(y.compare("==", 0.0), x.compare("==", 1.0)), 1.0)


def cbrt(x: Real) -> Real:
    """One step of Newton's method corrects exp(log(x) / 3)."""
    size = abs(x)
    root = exponentials.exp(exponentials.log(size) * (1 / 3))
    root = (size / (root * root) - root).times_plus(1 / 3, root)
    is_plain = x.builder.and_(size.compare(">", 0.0), size.compare("<", math.inf))
    return x.where(is_plain, root.intrinsic("copysign", x))


def hypot(x: Real, y: Real) -> Real:
    """Scaled by a power of two, so that no square overflows or underflows."""
    is_first = abs(x).compare(">", abs(y))
    large, small = abs(y.where(is_first, x)), abs(x.where(is_first, y))
    limit, factor = 2.0 ** (x.format.bias // 3), 2.0 ** (x.format.bias * 3 // 4)
    is_huge, is_tiny = large.compare(">", limit), large.compare("<", 1 / limit)
    scale, back = (
        x.like(1.0).where(is_huge, 1 / by).where(is_tiny, by) for by in (factor, 1 / factor)
    )
    a, b = large * scale, small * scale
    result = a.times_plus(a, b * b).intrinsic("sqrt") * back
    is_infinite = x.builder.or_(large.compare("==", math.inf), small.compare("==", math.inf))
    return result.where(is_infinite, math.inf)


def fmod(x: Real, y: Real) -> Real:
    """Exact. The rounded quotient is right or one too large, as long as it is a small integer."""
    builder, size, divisor = x.builder, abs(x), abs(y)
    quotient = (size / divisor).intrinsic("floor")
    rest = (-quotient).fused(divisor, size)
    rest = rest.where(rest.compare("<", 0.0), rest + divisor).intrinsic("copysign", x)
    is_hard = builder.or_(
        quotient.compare(">", 2.0**x.format.mantissa), divisor.compare("==", math.inf)
    )
    return patched_by_libm(rest, is_hard, lambda: Real(builder, builder.frem(x.value, y.value)))
