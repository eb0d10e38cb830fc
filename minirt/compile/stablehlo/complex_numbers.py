"""The functions of complex numbers that the IR lacks, or for which NumPy's result is not XLA's."""

import functools
import math
from collections.abc import Callable

from minirt.compile import ir


def _parts(b: ir.Builder, z: ir.Value) -> tuple[ir.Value, ir.Value]:
    return b.elementwise("real", z), b.elementwise("imag", z)


def _is_nan(b: ir.Builder, x: ir.Value) -> ir.Value:
    return b.compare("NE", x, x)


def _direction(b: ir.Builder, z: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Whether `z` is infinite, and `z` or else a finite number that points the same way."""
    op, parts = b.elementwise, _parts(b, z)
    zero, infinity = (b.constant(number, parts[0].dtype) for number in (0, math.inf))
    flags = [b.compare("EQ", op("abs", part), infinity) for part in parts]
    signs = [b.select(flag, op("sign", x), zero) for flag, x in zip(flags, parts, strict=True)]
    is_infinite = op("or", *flags)
    return is_infinite, b.select(is_infinite, op("complex", *signs), z)


def _divide(b: ir.Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """As in annex G of C99, infinite over finite is infinite, and finite over infinite is zero."""
    op, quotient = b.elementwise, b.elementwise("divide", x, y)
    (is_large, top), (is_small, bottom) = _direction(b, x), _direction(b, y)
    real, imag = _parts(b, bottom)
    turned = op("multiply", top, op("complex", real, op("negate", imag)))
    size = b.select(is_large, b.constant(math.inf, real.dtype), b.constant(0, real.dtype))
    limit = op("complex", *(op("multiply", size, part) for part in _parts(b, turned)))
    is_lost = op("and", *(_is_nan(b, part) for part in _parts(b, quotient)))
    quotient = b.select(op("and", is_lost, op("xor", is_large, is_small)), limit, quotient)
    is_negative_zero = op(
        "and",
        b.compare("EQ", y, b.constant(0, y.dtype)),
        b.compare("LT", real, b.constant(0, real.dtype), total_order=True),
    )
    return b.select(is_negative_zero, op("negate", quotient), quotient)


def _reciprocal(b: ir.Builder, z: ir.Value) -> ir.Value:
    return _divide(b, b.full(z.shape, 1, z.dtype), z)


def _logistic(b: ir.Builder, z: ir.Value) -> ir.Value:
    op = b.elementwise
    return _reciprocal(b, op("add", b.constant(1, z.dtype), op("exponential", op("negate", z))))


def _atan2(b: ir.Builder, y: ir.Value, x: ir.Value) -> ir.Value:
    op, i = b.elementwise, b.constant(1j, x.dtype)
    radius = op("sqrt", op("add", op("multiply", x, x), op("multiply", y, y)))
    unit = _divide(b, op("add", x, op("multiply", i, y)), radius)
    return op("multiply", b.constant(-1j, x.dtype), op("log", unit))


def _log_plus_one(b: ir.Builder, z: ir.Value) -> ir.Value:
    """Near zero, NumPy's real part has no correct digit: it adds the 1 first."""
    op, (real, imag) = b.elementwise, _parts(b, z)
    rough, angle = _parts(b, op("log_plus_one", z))
    half, two = (b.constant(number, real.dtype) for number in (0.5, 2))
    excess = op("add", op("multiply", real, op("add", real, two)), op("multiply", imag, imag))
    exact = op("multiply", half, op("log_plus_one", excess))
    return op("complex", b.select(b.compare("LT", op("abs", excess), half), exact, rough), angle)


def _exponential_minus_one(b: ir.Builder, z: ir.Value) -> ir.Value:
    """A real number gives a real one, also where it overflows."""
    op, times, (x, y) = b.elementwise, functools.partial(b.elementwise, "multiply"), _parts(b, z)
    sine = op("sine", times(y, b.constant(0.5, y.dtype)))
    real = times(op("exponential_minus_one", x), op("cosine", y))
    real = op("subtract", real, times(op("add", sine, sine), sine))
    is_real = b.compare("EQ", y, b.constant(0, y.dtype))
    return op("complex", real, b.select(is_real, y, times(op("exponential", x), op("sine", y))))


def _tanh(b: ir.Builder, x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    """Of x + iy: (sinh x cosh x + i sin y cos y) / (sinh² x + cos² y), with all over cosh² x."""
    op, times = b.elementwise, functools.partial(b.elementwise, "multiply")
    zero, one, two = (b.constant(number, x.dtype) for number in (0, 1, 2))
    decay = op("exponential", op("negate", op("abs", x)))
    sech = op("divide", times(two, decay), op("add", one, times(decay, decay)))
    is_flat = b.compare("EQ", op("abs", x), b.constant(math.inf, x.dtype))  # The angle is lost.
    y = b.select(op("and", is_flat, op("not", op("is_finite", y))), zero, y)
    tanh, cosine = op("tanh", x), times(op("cosine", y), sech)
    size = op("add", times(tanh, tanh), times(cosine, cosine))
    return op("divide", tanh, size), op("divide", times(times(op("sine", y), sech), cosine), size)


def _power(b: ir.Builder, z: ir.Value, w: ir.Value) -> ir.Value:
    """In polar form. A real power of a positive number is real, also of 0 and of infinity."""
    op, times = b.elementwise, functools.partial(b.elementwise, "multiply")
    (x, y), (c, d), radius = _parts(b, z), _parts(b, w), op("abs", z)
    zero, one, angle = b.constant(0, x.dtype), b.constant(1, z.dtype), op("atan2", y, x)
    size = times(op("power", radius, c), op("exponential", op("negate", times(d, angle))))
    twist = b.select(b.compare("EQ", d, zero), d, times(d, op("log", radius)))
    turn = op("add", times(c, angle), twist)
    imag = b.select(b.compare("EQ", turn, zero), turn, times(size, op("sine", turn)))
    result, origin = op("complex", times(size, op("cosine", turn)), imag), b.constant(0, z.dtype)
    result = b.select(b.compare("EQ", size, zero), origin, result)  # The angle may be lost.
    return b.select(op("or", b.compare("EQ", w, origin), b.compare("EQ", z, one)), one, result)


FUNCTIONS: dict[str, Callable[..., ir.Value]] = {
    "divide": _divide,
    "rsqrt": lambda b, z: _reciprocal(b, b.elementwise("sqrt", z)),
    "cbrt": lambda b, z: _power(b, z, b.full(z.shape, 1 / 3, z.dtype)),
    "power": _power,
    "logistic": _logistic,
    "atan2": _atan2,
    "log_plus_one": _log_plus_one,
    "exponential_minus_one": _exponential_minus_one,
    "tan": lambda b, z: b.elementwise("complex", *_tanh(b, *_parts(b, z)[::-1])[::-1]),
    "tanh": lambda b, z: b.elementwise("complex", *_tanh(b, *_parts(b, z))),
}
