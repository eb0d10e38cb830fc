"""What each of NumPy's ufuncs computes, as the start of its docstring."""

_TABLE = """
absolute: The magnitude; add: `x1 + x2`; arccos: The inverse cosine; arcsin: The inverse sine
arccosh: The inverse hyperbolic cosine; arcsinh: The inverse hyperbolic sine
arctan: The inverse tangent; arctan2: The angle of the point with height `x1` and abscissa `x2`
arctanh: The inverse hyperbolic tangent; bitwise_and: `x1 & x2`; bitwise_or: `x1 | x2`
bitwise_count: The number of set bits in the magnitude; bitwise_xor: `x1 ^ x2`; cbrt: The cube root
ceil: The nearest integer upwards; conjugate: The complex conjugate; cos: The cosine
copysign: The magnitude of `x1` with the sign of `x2`; cosh: The hyperbolic cosine
deg2rad: Degrees as radians; degrees: Radians as degrees; divide: `x1 / x2`; equal: `x1 == x2`
divmod: `x1 // x2` and `x1 % x2`; exp: `e ** x`; exp2: `2 ** x`; expm1: `exp(x) - 1`, exact near 0
fabs: The magnitude of a real number, as a float; float_power: `x1 ** x2` in double precision
floor: The nearest integer downwards; floor_divide: `x1 // x2`
fmax: The greater, passing over a NaN
fmin: The lesser, passing over a NaN; fmod: The remainder that has the sign of `x1`
frexp: The mantissa and the binary exponent; gcd: The greatest common divisor; greater: `x1 > x2`
greater_equal: `x1 >= x2`; heaviside: 0 below zero, 1 above it and `x2` at it; invert: `~x`
hypot: `sqrt(x1**2 + x2**2)` without overflow; isfinite: Whether it is neither infinite nor NaN
isinf: Whether it is infinite; isnan: Whether it is NaN; isnat: Whether a date or duration is NaT
lcm: The least common multiple; ldexp: `x1 * 2**x2`; left_shift: `x1 << x2`; less: `x1 < x2`
less_equal: `x1 <= x2`; log: The natural logarithm; log10: The logarithm to base 10
log1p: `log(1 + x)`, exact near 0; log2: The logarithm to base 2
logaddexp: `log(exp(x1) + exp(x2))` without overflow
logaddexp2: `log2(2**x1 + 2**x2)` without overflow; logical_and: Whether both are true
logical_not: Whether it is false; logical_or: Whether either is true
logical_xor: Whether just one is true; maximum: The greater, or NaN if either is
minimum: The lesser, or NaN if either is; modf: The fractional part and the integral part
multiply: `x1 * x2`; negative: `-x`; nextafter: The float next to `x1` on the side of `x2`
not_equal: `x1 != x2`; positive: `+x`; power: `x1 ** x2`; rad2deg: Radians as degrees
radians: Degrees as radians; reciprocal: `1 / x` in the dtype of `x`; remainder: `x1 % x2`
right_shift: `x1 >> x2`; rint: The nearest integer, or of two the even one; sin: The sine
sign: `x / abs(x)`, or 0 for 0; signbit: Whether the sign bit is set; sinh: The hyperbolic sine
spacing: The step to the next float away from 0; sqrt: The square root; square: `x * x`
subtract: `x1 - x2`; tan: The tangent; tanh: The hyperbolic tangent
trunc: The nearest integer towards 0
"""
SUMMARIES = dict(
    entry.split(": ") for line in _TABLE.strip().splitlines() for entry in line.split("; ")
)
