"""The elementwise operations in NumPy, with the edges that `ir.elementwise` states."""

import ctypes
from collections.abc import Callable

import numpy as np

from minirt.compile.ir import dtypes
from minirt.compile.ir.dtypes import DType, bit_width, kind
from minirt.compile.ir.semantics.instances import Array, Instance
from minirt.compile.ir.values import Op

_COMPARISONS = {
    "EQ": np.equal,
    "NE": np.not_equal,
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
}


def widened(x: Array) -> Array:
    return x.astype(dtypes.widened(x.dtype), copy=False)


def _bits(x: Array, kind: str = "u") -> Array:
    return x.view(f"{kind}{x.itemsize}")


def _divide(x: Array, y: Array) -> Array:
    if x.dtype.kind not in "iu":
        return x / y
    return np.where(y == 0, ~np.zeros_like(x), (x - np.fmod(x, y)) // y)


def _remainder(x: Array, y: Array) -> Array:
    return np.where(y == 0, x, np.fmod(x, y)) if x.dtype.kind in "iu" else np.fmod(x, y)


def _power(x: Array, y: Array) -> Array:
    if x.dtype.kind != "i":
        return np.power(x, y)
    inverse = np.where(np.abs(x) == 1, np.power(x, y & 1), 0)
    return np.where(y < 0, inverse, np.power(x, np.maximum(y, 0)))


def _shift(function: np.ufunc, kind: str) -> Callable[[Array, Array], Array]:
    def shift(x: Array, y: Array) -> Array:
        count = np.minimum(_bits(y), 8 * x.itemsize)  # NumPy shifts everything out by the width
        return np.asarray(function(_bits(x, kind), _bits(np.asarray(count), kind))).view(x.dtype)

    return shift


def _count_leading_zeros(x: Array) -> Array:
    filled = _bits(x)
    for distance in (1, 2, 4, 8, 16, 32):
        filled = filled | filled >> distance
    return np.bitwise_count(~filled)


def _round_away_from_zero(x: Array) -> Array:
    whole = np.trunc(x)
    return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def _sign(x: Array) -> Array:
    return np.where(x == 0, x, np.sign(x))


def _complex(real: Array, imag: Array) -> Array:
    result = np.empty(np.broadcast_shapes(real.shape, imag.shape), f"c{2 * real.itemsize}")
    result.real, result.imag = real, imag
    return result


def _fma(x: Array, y: Array, z: Array) -> Array:
    """NumPy has none, so this is the C library's."""
    name, number = ("fma", ctypes.c_double) if x.itemsize == 8 else ("fmaf", ctypes.c_float)
    function = ctypes.CFUNCTYPE(number, number, number, number)((name, ctypes.CDLL(None)))
    return np.asarray(np.frompyfunc(function, 3, 1)(x, y, z), x.dtype)


def _special(name: str, x: Array) -> Array:
    import scipy.special  # slow to import

    return getattr(scipy.special, name)(x)


_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _divide,
    "remainder": _remainder,
    "power": _power,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": _shift(np.left_shift, "u"),
    "shift_right_arithmetic": _shift(np.right_shift, "i"),
    "shift_right_logical": _shift(np.right_shift, "u"),
    "popcnt": lambda x: np.bitwise_count(_bits(x)),
    "count_leading_zeros": _count_leading_zeros,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan2": np.arctan2,
    "complex": _complex,
    "fma": _fma,
    "real": np.real,
    "imag": np.imag,
    "negate": np.negative,
    "abs": np.abs,
    "sign": _sign,
    "floor": np.floor,
    "ceil": np.ceil,
    "round_nearest_even": np.rint,
    "round_nearest_afz": _round_away_from_zero,
    "is_finite": np.isfinite,
    "erf": lambda x: _special("erf", x),
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cbrt": np.cbrt,
    "exponential": np.exp,
    "exponential_minus_one": np.expm1,
    "log": np.log,
    "log_plus_one": np.log1p,
    "logistic": lambda x: _special("expit", x),
    "sine": np.sin,
    "cosine": np.cos,
    "tan": np.tan,
    "tanh": np.tanh,
}

_OF_BITS = ("shift_right_arithmetic", "shift_right_logical", "popcnt", "count_leading_zeros")
"""What would see the bits that widening an integer adds."""


def _of_narrow_bits(name: str, unused: int, x: Array, *count: Array) -> Array:
    bits = _bits(x, "i" if name == "shift_right_arithmetic" else "u") << unused >> unused
    result = _ARITHMETIC[name](np.asarray(bits), *map(widened, count))
    return result - unused if name == "count_leading_zeros" else result


def convert(x: Array, dtype: DType) -> Array:
    x = widened(x)
    if dtype.kind == "b":
        return x != 0
    if x.dtype.kind == "c" and dtype.kind != "c":
        x = x.real
    if x.dtype.kind != "f" or kind(dtype) not in "iu":
        return x.astype(dtype)
    import ml_dtypes  # It is slow to import.

    limits, x = ml_dtypes.iinfo(dtype), x.astype(np.float64)
    is_high = x >= float(limits.max)
    inside = np.where(is_high | np.isnan(x), 0, np.maximum(x, limits.min)).astype(dtype)
    return np.where(is_high, dtype.type(limits.max), inside)


def _total_order_key(x: Array) -> Array:
    bits = _bits(widened(x), "i")
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def _reduce_precision(x: Array, exponent_bits: int, mantissa_bits: int) -> Array:
    x = widened(x)
    info, bits = np.finfo(x.dtype), _bits(x)
    dropped = info.nmant - mantissa_bits
    if dropped > 0:  # round to nearest, and ties to even
        bits = (bits + (bits >> dropped & 1) + ((1 << dropped - 1) - 1)) >> dropped << dropped
    result = np.asarray(bits).view(x.dtype).astype(np.float64)
    if exponent_bits < info.nexp:
        top = 2 ** (exponent_bits - 1)
        result = np.where(np.abs(result) >= 2.0**top, np.copysign(np.inf, result), result)
        result = np.where(np.abs(result) < 2.0 ** (2 - top), np.copysign(0, result), result)
    return np.where(np.isnan(x), x, result.astype(x.dtype))


def evaluate(op: Op, operands: list[Array]) -> Array:
    """The operands are broadcast, so that a body of scalars can run on whole arrays."""
    dtype = op.result.dtype
    if op.name == "select":
        result = np.where(*operands)
    elif op.name == "compare":
        is_total = op.attrs["total_order"] and kind(operands[0].dtype) == "f"
        keys = map(_total_order_key if is_total else widened, operands)
        result = _COMPARISONS[op.attrs["direction"]](*keys)
    elif op.name == "convert":
        result = convert(operands[0], dtype)
    elif op.name == "bitcast_convert":
        result = operands[0].view(dtype)
    elif op.name in _OF_BITS and bit_width(dtype) < 8:
        result = _of_narrow_bits(op.name, 8 - bit_width(dtype), *operands)
    elif op.name == "reduce_precision":
        result = _reduce_precision(operands[0], **op.attrs)
    else:
        result = _ARITHMETIC[op.name](*map(widened, operands))
    return np.asarray(result).astype(dtype, copy=False)


def apply(given: Instance) -> Array:
    given.require(all(x.shape == given.shapes[0] for x in given.operands), "the shapes agree")
    return evaluate(given.op, given.operands)
