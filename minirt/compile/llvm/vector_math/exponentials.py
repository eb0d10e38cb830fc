"""`exp`, `log` and the functions that are made of them."""

import math

from llvmlite import ir

from minirt.compile.llvm.vector_math.reals import Real, polynomial


def _reduce_exponential(x: Real, offset: int) -> tuple[ir.Value, Real]:
    """With exp(x) = 2**k * (1 + p): an integer whose low bits are k + offset, and p."""
    high, low = x.format.ln2
    # Adding this rounds to an integer, which then stands in the low bits of the sum.
    shifter = 1.5 * 2**x.format.mantissa + offset
    shifted = x.times_plus(1 / math.log(2), shifter)
    k = shifted - shifter
    r = k.times_plus(-low, k.times_plus(-high, x))
    return shifted.to_bits(), polynomial(r, x.format.exp).times_plus(r * r, r)


def limited_exponent(x: Real) -> Real:
    """At the lower limit `two_factors` are both zero, which spares exp(-inf) a slow underflow."""
    bias = x.format.bias
    return x.at_least(-2 * bias * math.log(2)).at_most((bias + 2) * math.log(2))


def two_factors(like: Real, exponent: ir.Value) -> tuple[Real, Real]:
    """2**k, given k + 2 * bias. As two factors, their product can be subnormal or overflow."""
    half = like.builder.lshr(exponent, like.integer(1))
    return like.power_of_two(half), like.power_of_two(like.builder.sub(exponent, half))


def exp(x: Real) -> Real:
    exponent, p = _reduce_exponential(limited_exponent(x), 2 * x.format.bias)
    first, second = two_factors(x, exponent)
    return p.times_plus(first, first) * second


def expm1(x: Real) -> Real:
    form = x.format
    limited = x.at_least(-(form.mantissa + 4) * math.log(2)).at_most((form.bias + 2) * math.log(2))
    exponent, p = _reduce_exponential(limited, form.bias - 2)
    quarter = x.power_of_two(exponent)  # 2**k itself may overflow where the result does not
    result = p.times_plus(quarter, quarter - 0.25) * 4.0
    return result.where(abs(x).compare("<", 2.0 ** -(form.mantissa + 2)), x)


def tanh(x: Real) -> Real:
    magnitude = abs(x).at_most((x.format.mantissa + 4) * math.log(2) / 2)
    exponent, p = _reduce_exponential(magnitude + magnitude, x.format.bias)
    scale = x.power_of_two(exponent)
    expm1 = p.times_plus(scale, scale - 1.0)
    return (expm1 / (expm1 + 2.0)).intrinsic("copysign", x)


def logistic(x: Real) -> Real:
    decay = exp(-abs(x))
    return decay.where(x.compare(">", 0.0), 1.0) / (decay + 1.0)


def _split_normal(x: Real) -> tuple[Real, Real]:
    form, builder = x.format, x.builder
    root = (form.bias - 1 << form.mantissa) + int((math.sqrt(2) - 1) * 2**form.mantissa)
    bits = builder.add(x.to_bits(), x.integer((form.bias << form.mantissa) - root))
    fraction = builder.and_(bits, x.integer((1 << form.mantissa) - 1))
    f = x.from_bits(builder.add(fraction, x.integer(root))) - 1.0
    # Few CPUs convert vectors of 64-bit integers, so k goes through a float's low bits.
    shifter = x.like(2.0**form.mantissa)
    biased = builder.or_(builder.lshr(bits, x.integer(form.mantissa)), shifter.to_bits())
    return x.from_bits(biased) - (2.0**form.mantissa + form.bias), f


def split(x: Real) -> tuple[Real, Real]:
    """k and f with x = 2**k * (1 + f), and 1 + f between sqrt(1/2) and sqrt(2), for x > 0."""
    digits = x.format.mantissa
    is_subnormal = x.compare("<", 2.0 ** (1 - x.format.bias))
    k, f = _split_normal(x.where(is_subnormal, x * 2.0**digits))
    return k - x.like(0.0).where(is_subnormal, digits), f


def _log_of_parts(k: Real, f: Real, correction: Real | None = None) -> Real:
    form = f.format
    s = f / (f + 2.0)
    z, half_square = s * s, f * f * 0.5
    high, low = form.ln2
    small = k * low if correction is None else k.times_plus(low, correction)
    small = s.times_plus(polynomial(z, form.log).times_plus(z, half_square), small)
    return k.times_plus(high, f - (half_square - small))


def with_log_edges(x: Real, result: Real) -> Real:
    """`result` where x is positive and finite, and log(x) elsewhere."""
    result = x.where(x.compare("<", math.inf), result)
    return result.where(x.compare("==", 0.0), -math.inf).where(x.compare("<", 0.0), math.nan)


def log(x: Real) -> Real:
    return with_log_edges(x, _log_of_parts(*split(x)))


def log1p(x: Real) -> Real:
    rounded = x + 1.0
    lost = x - (rounded - 1.0)
    result = with_log_edges(rounded, _log_of_parts(*_split_normal(rounded), lost / rounded))
    return result.where(x.compare("==", 0.0), x)


def erf(x: Real) -> Real:
    magnitude = abs(x).at_most(x.format.erf_saturates)
    square = magnitude * magnitude
    near = polynomial(square, x.format.erf).times_plus(magnitude, magnitude)
    beyond, (first, *rest) = magnitude - 1.0, x.format.erfc
    root = polynomial(beyond, rest).times_plus(beyond, first)
    far = x.like(1.0) - x.like(1.0) / ((root * root) * (root * root))
    return far.where(magnitude.compare("<", 1.0), near).intrinsic("copysign", x)
