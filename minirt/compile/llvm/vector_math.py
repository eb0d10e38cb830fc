"""The hot real functions, as inline LLVM code for scalars or vectors of floats or doubles.

Each one reduces its argument to a short interval and evaluates a polynomial there. The coefficients
are Chebyshev interpolants, computed with 50 digits, of the function that their docstring gives.
There are no tables, and no branches but the one by which sin and cos leave huge arguments to libm.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Union

from llvmlite import ir

MAX_ULPS = {
    "exp": 1.5,
    "expm1": 2.5,
    "log": 1,
    "log1p": 1,
    "tanh": 3,
    "logistic": 3,
    "erf": 2,
    "sin": 3,
    "cos": 3,
}
"""The largest error of each function, in units of the last place of its result."""


@dataclasses.dataclass(frozen=True)
class _Format:
    bits: int
    mantissa: int
    bias: int
    ln2: tuple[float, float]
    """log(2) as a sum. The first term is so short that its product with an exponent is exact."""
    exp: tuple[float, ...]
    """(exp(r) - 1 - r) / r**2, for |r| <= log(2) / 2."""
    log: tuple[float, ...]
    """(2 * atanh(s) / s - 2) / z in z = s**2, for |s| <= 3 - 2 * sqrt(2)."""
    erf: tuple[float, ...]
    """erf(x) / x - 1 in x**2, for |x| <= 1."""
    erfc: tuple[float, ...]
    """erfc(x) * exp(x**2) in (x - 2) / (x + 2), for x from 1 to `erf_saturates`."""
    erf_saturates: float
    sin: tuple[float, ...]
    """(sin(r) / r - 1) / z in z = r**2, for |r| <= pi / 4."""
    cos: tuple[float, ...]
    """(cos(r) - 1 + z / 2) / z**2, likewise."""


# fmt: off
_SINGLE = _Format(
    32, 23, 127,
    ln2=(0.693145751953125, 1.4286068203094173e-06),
    exp=(0.5, 0.16666576, 0.041666552, 0.008363233, 0.001392625),
    log=(0.66666687, 0.3998878, 0.2957995),
    erf=(0.12837917, -0.37612626, 0.11283594, -0.026854211, 0.0051890872, -0.00080168643,
         7.875875e-05),
    erfc=(0.25539568, -0.42718598, 0.2416582, -0.07896831, 0.0037323718, 0.00681114,
          -0.0008379754),
    erf_saturates=4.0,
    sin=(-0.16666664, 0.008332746, -0.00019587387),
    cos=(0.041666664, -0.00138883, 2.4547437e-05),
)
_DOUBLE = _Format(
    64, 52, 1023,
    ln2=(0.6931471805601177, -1.7239444525614835e-13),
    exp=(0.5, 0.1666666666666667, 0.04166666666666667, 0.008333333333326084,
         0.0013888888888883711, 0.0001984126987500228, 2.480158732567746e-05,
         2.755725517000089e-06, 2.755727347871858e-07, 2.5105312729622103e-08,
         2.09147553258932e-09),
    log=(0.666666666666667, 0.39999999999899505, 0.28571428625975487, 0.2222221113479508,
         0.18182889125261723, 0.15331721600556042, 0.14616449685043406),
    erf=(0.1283791670955126, -0.3761263890318375, 0.11283791670954879, -0.026866170645076792,
         0.0052239776248180145, -0.000854832698083379, 0.0001205533111164271,
         -1.4925595266831182e-05, 1.6461000484121368e-06, -1.6350312701054695e-07,
         1.4659775274047436e-08, -1.1372848856791674e-09, 5.957176147748911e-11),
    erfc=(0.2553956763105057, -0.4271858474139585, 0.24165819424248763, -0.07897858101571269,
          0.0037328924016564484, 0.006997461739200575, -0.0008471431229415333,
          -0.0009819771114740715, 4.355265359817883e-05, 0.00017436477257256738,
          2.7560352756678313e-05, -2.7640727821912852e-05, -1.4166339069117108e-05,
          1.859427387429402e-06, 4.146302183268488e-06, -2.22812957637235e-07),
    erf_saturates=6.0,
    sin=(-0.16666666666666666, 0.008333333333333331, -0.00019841269841265017,
         2.755731921930192e-06, -2.5052106219521895e-08, 1.6058529572267877e-10,
         -7.586576588171073e-13),
    cos=(0.041666666666666664, -0.0013888888888887382, 2.480158729874307e-05,
         -2.7557317260008837e-07, 2.0876143827993133e-09, -1.1382456778061306e-11),
)
# fmt: on

_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
"""As a sum. The first two terms have 33 bits, so their multiples up to 2**20 are exact."""
_LARGEST_ANGLE = 2.0**20

_Operand = Union["_Real", float]


class _Real:
    """An LLVM value whose operators emit instructions. Comparisons are false for NaN."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.lanes = value.type.count if isinstance(value.type, ir.VectorType) else 0
        self.element = value.type.element if self.lanes else value.type
        self.format = _SINGLE if isinstance(self.element, ir.FloatType) else _DOUBLE
        integer = ir.IntType(self.format.bits)
        self.integer_type = ir.VectorType(integer, self.lanes) if self.lanes else integer

    def _splat(self, type: ir.Type, number: float) -> ir.Value:
        return ir.Constant(type, [number] * self.lanes if self.lanes else number)

    def integer(self, number: int) -> ir.Value:
        return self._splat(self.integer_type, number)

    def like(self, other: _Operand) -> "_Real":
        if isinstance(other, _Real):
            return other
        return _Real(self.builder, self._splat(self.value.type, float(other)))

    def _apply(self, emit: Callable[..., ir.Value], *operands: _Operand) -> "_Real":
        return _Real(self.builder, emit(*(self.like(each).value for each in operands)))

    def intrinsic(self, name: str, *others: _Operand) -> "_Real":
        symbol = f"llvm.{name}.{f'v{self.lanes}' if self.lanes else ''}f{self.format.bits}"
        module, type = self.builder.module, self.value.type
        function = module.globals.get(symbol) or ir.Function(
            module, ir.FunctionType(type, [type] * (1 + len(others))), symbol
        )
        return self._apply(lambda *values: self.builder.call(function, values), self, *others)

    def times_plus(self, factor: _Operand, term: _Operand) -> "_Real":
        return self.intrinsic("fmuladd", factor, term)

    def where(self, condition: ir.Value, replacement: _Operand) -> "_Real":
        return self._apply(lambda a, b: self.builder.select(condition, a, b), replacement, self)

    def compare(self, relation: str, other: _Operand) -> ir.Value:
        return self.builder.fcmp_ordered(relation, self.value, self.like(other).value)

    def at_most(self, limit: float) -> "_Real":
        return self.where(self.compare(">", limit), limit)

    def at_least(self, limit: float) -> "_Real":
        return self.where(self.compare("<", limit), limit)

    def converted(self, element: ir.Type) -> "_Real":
        type = ir.VectorType(element, self.lanes) if self.lanes else element
        convert = self.builder.fpext if element == ir.DoubleType() else self.builder.fptrunc
        return _Real(self.builder, convert(self.value, type))

    def to_bits(self) -> ir.Value:
        return self.builder.bitcast(self.value, self.integer_type)

    def from_bits(self, bits: ir.Value) -> "_Real":
        return _Real(self.builder, self.builder.bitcast(bits, self.value.type))

    def power_of_two(self, biased_exponent: ir.Value) -> "_Real":
        """Only the low bits of the exponent count."""
        return self.from_bits(self.builder.shl(biased_exponent, self.integer(self.format.mantissa)))

    def __add__(self, other: _Operand) -> "_Real":
        return self._apply(self.builder.fadd, self, other)

    def __sub__(self, other: _Operand) -> "_Real":
        return self._apply(self.builder.fsub, self, other)

    def __mul__(self, other: _Operand) -> "_Real":
        return self._apply(self.builder.fmul, self, other)

    def __truediv__(self, other: _Operand) -> "_Real":
        return self._apply(self.builder.fdiv, self, other)

    def __neg__(self) -> "_Real":
        return self._apply(self.builder.fneg, self)

    def __abs__(self) -> "_Real":
        return self.intrinsic("fabs")


def _polynomial(x: _Real, coefficients: Sequence[float]) -> _Real:
    """Horner's rule. A long one runs as two chains, over its even and its odd terms."""
    if len(coefficients) > 8:
        square = x * x
        even, odd = (_polynomial(square, coefficients[start::2]) for start in (0, 1))
        return odd.times_plus(x, even)
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.times_plus(x, coefficient)
    return total


def _reduce_exponential(x: _Real, offset: int) -> tuple[ir.Value, _Real]:
    """With exp(x) = 2**k * (1 + p): an integer whose low bits are k + offset, and p."""
    high, low = x.format.ln2
    # Adding this rounds to an integer, which then stands in the low bits of the sum.
    shifter = 1.5 * 2**x.format.mantissa + offset
    shifted = x.times_plus(1 / math.log(2), shifter)
    k = shifted - shifter
    r = k.times_plus(-low, k.times_plus(-high, x))
    return shifted.to_bits(), _polynomial(r, x.format.exp).times_plus(r * r, r)


def _exp(x: _Real) -> _Real:
    bias, builder = x.format.bias, x.builder
    # At the lower limit both factors are zero, which spares exp(-inf) a slow underflow.
    x = x.at_least(-2 * bias * math.log(2)).at_most((bias + 2) * math.log(2))
    exponent, p = _reduce_exponential(x, 2 * bias)
    # 2**k as two factors, so that the product can be subnormal or overflow.
    half = builder.lshr(exponent, x.integer(1))
    first = x.power_of_two(half)
    return p.times_plus(first, first) * x.power_of_two(builder.sub(exponent, half))


def _expm1(x: _Real) -> _Real:
    form = x.format
    limited = x.at_least(-(form.mantissa + 4) * math.log(2)).at_most((form.bias + 2) * math.log(2))
    exponent, p = _reduce_exponential(limited, form.bias - 2)
    quarter = x.power_of_two(exponent)  # 2**k itself may overflow where the result does not
    result = p.times_plus(quarter, quarter - 0.25) * 4.0
    return result.where(abs(x).compare("<", 2.0 ** -(form.mantissa + 2)), x)


def _tanh(x: _Real) -> _Real:
    magnitude = abs(x).at_most((x.format.mantissa + 4) * math.log(2) / 2)
    exponent, p = _reduce_exponential(magnitude + magnitude, x.format.bias)
    scale = x.power_of_two(exponent)
    expm1 = p.times_plus(scale, scale - 1.0)
    return (expm1 / (expm1 + 2.0)).intrinsic("copysign", x)


def _logistic(x: _Real) -> _Real:
    decay = _exp(-abs(x))
    return decay.where(x.compare(">", 0.0), 1.0) / (decay + 1.0)


def _log_of_normal(x: _Real, shift: _Operand, correction: _Real | None = None) -> _Real:
    """log(x) - shift * log(2) + correction, for a positive normal x."""
    form, builder = x.format, x.builder
    # x = 2**k * (1 + f), with 1 + f between sqrt(1/2) and sqrt(2).
    root = (form.bias - 1 << form.mantissa) + int((math.sqrt(2) - 1) * 2**form.mantissa)
    bits = builder.add(x.to_bits(), x.integer((form.bias << form.mantissa) - root))
    fraction = builder.and_(bits, x.integer((1 << form.mantissa) - 1))
    f = x.from_bits(builder.add(fraction, x.integer(root))) - 1.0
    # Few CPUs convert vectors of 64-bit integers, so k goes through a float's low bits.
    shifter = x.like(2.0**form.mantissa)
    biased = builder.or_(builder.lshr(bits, x.integer(form.mantissa)), shifter.to_bits())
    k = x.from_bits(biased) - (2.0**form.mantissa + form.bias) - shift
    s = f / (f + 2.0)
    z, half_square = s * s, f * f * 0.5
    high, low = form.ln2
    small = k * low if correction is None else k.times_plus(low, correction)
    small = s.times_plus(_polynomial(z, form.log).times_plus(z, half_square), small)
    return k.times_plus(high, f - (half_square - small))


def _with_log_edges(x: _Real, result: _Real) -> _Real:
    """`result` where x is positive and finite, and log(x) elsewhere."""
    result = x.where(x.compare("<", math.inf), result)
    return result.where(x.compare("==", 0.0), -math.inf).where(x.compare("<", 0.0), math.nan)


def _log(x: _Real) -> _Real:
    digits = x.format.mantissa
    is_subnormal = x.compare("<", 2.0 ** (1 - x.format.bias))
    normal = x.where(is_subnormal, x * 2.0**digits)
    return _with_log_edges(x, _log_of_normal(normal, x.like(0.0).where(is_subnormal, digits)))


def _log1p(x: _Real) -> _Real:
    rounded = x + 1.0
    lost = x - (rounded - 1.0)
    result = _with_log_edges(rounded, _log_of_normal(rounded, 0.0, lost / rounded))
    return result.where(x.compare("==", 0.0), x)


def _erf(x: _Real) -> _Real:
    magnitude = abs(x).at_most(x.format.erf_saturates)
    square = magnitude * magnitude
    near = _polynomial(square, x.format.erf).times_plus(magnitude, magnitude)
    tail = _polynomial((magnitude - 2.0) / (magnitude + 2.0), x.format.erfc)
    exponent, p = _reduce_exponential(-square, x.format.bias)
    scale = x.power_of_two(exponent)
    far = (-tail).times_plus(p.times_plus(scale, scale), 1.0)
    return far.where(magnitude.compare("<", 1.0), near).intrinsic("copysign", x)


def _sine(x: _Real, quarter_turns: int) -> _Real:
    """sin(x + quarter_turns * pi / 2). The argument is always reduced in double precision."""
    builder, wide = x.builder, x.converted(ir.DoubleType())
    shifter = 1.5 * 2**_DOUBLE.mantissa + quarter_turns
    shifted = wide.times_plus(2 / math.pi, shifter)
    turns = shifted - shifter
    for term in _HALF_PI:
        wide = turns.times_plus(-term, wide)
    r, quadrant = wide.converted(x.element), builder.trunc(shifted.to_bits(), x.integer_type)
    z = r * r
    sine = (r * z).times_plus(_polynomial(z, x.format.sin), r).intrinsic("copysign", r)
    cosine = _polynomial(z, x.format.cos).times_plus(z, -0.5).times_plus(z, 1.0)
    is_odd = builder.icmp_signed("!=", builder.and_(quadrant, x.integer(1)), x.integer(0))
    sign = builder.shl(builder.lshr(quadrant, x.integer(1)), x.integer(x.format.bits - 1))
    result = x.from_bits(builder.xor(sine.where(is_odd, cosine).to_bits(), sign))
    is_huge = abs(x).compare(">", _LARGEST_ANGLE)
    return _patched_by_libm("cos" if quarter_turns else "sin", x, is_huge, result)


def _patched_by_libm(name: str, x: _Real, is_needed: ir.Value, result: _Real) -> _Real:
    builder, before = x.builder, x.builder.block
    lanes = builder.bitcast(is_needed, ir.IntType(x.lanes or 1))
    with builder.if_then(builder.icmp_unsigned("!=", lanes, lanes.type(0)), likely=False):
        patched, after = result.where(is_needed, x.intrinsic(name)), builder.block
    merged = builder.phi(x.value.type)
    merged.add_incoming(result.value, before)
    merged.add_incoming(patched.value, after)
    return _Real(builder, merged)


def _emitter(function: Callable[[_Real], _Real]) -> Callable[[ir.IRBuilder, ir.Value], ir.Value]:
    return lambda builder, x: function(_Real(builder, x)).value


FUNCTIONS = {
    "exp": _emitter(_exp),
    "expm1": _emitter(_expm1),
    "log": _emitter(_log),
    "log1p": _emitter(_log1p),
    "tanh": _emitter(_tanh),
    "logistic": _emitter(_logistic),
    "erf": _emitter(_erf),
    "sin": _emitter(lambda x: _sine(x, 0)),
    "cos": _emitter(lambda x: _sine(x, 1)),
}
