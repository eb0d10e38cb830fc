"""What the operators of `Array` do."""

import operator
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.arrays.transfer_guard import note_transfer
from minirt.errors import ArgumentTypeError
from minirt.numpy import products
from minirt.numpy.arguments import store
from minirt.tracing import Tracer
from minirt.tracing.masked import Masked
from minirt.tracing.python_numbers import is_python_number, python_arithmetic
from minirt.tracing.rules.alignment import check_broadcasts, fit
from minirt.tracing.rules.elementwise import SIMPLE_EXPONENTS
from minirt.tracing.rules.slicing import unmoved
from minirt.tracing.trace import active

_NAMES: dict[np.ufunc, tuple[str, str]] = {
    np.add: ("add", "radd"),
    np.subtract: ("sub", "rsub"),
    np.multiply: ("mul", "rmul"),
    np.matmul: ("matmul", "rmatmul"),
    np.true_divide: ("truediv", "rtruediv"),
    np.floor_divide: ("floordiv", "rfloordiv"),
    np.remainder: ("mod", "rmod"),
    np.power: ("pow", "rpow"),
    np.bitwise_and: ("and", "rand"),
    np.bitwise_or: ("or", "ror"),
    np.bitwise_xor: ("xor", "rxor"),
    np.left_shift: ("lshift", "rlshift"),
    np.right_shift: ("rshift", "rrshift"),
    np.divmod: ("divmod", "rdivmod"),
    np.equal: ("eq", "eq"),
    np.not_equal: ("ne", "ne"),
    np.less: ("lt", "gt"),
    np.less_equal: ("le", "ge"),
    np.greater: ("gt", "lt"),
    np.greater_equal: ("ge", "le"),
}
"""Of each operator's method, and of the one by which the other operand has its turn."""
_COMMON = frozenset({Array, Tracer, int, float, complex, bool, list, tuple, range})


def _is_operand(x: object) -> bool:
    """If not, its class gives the operator a meaning, as those of pandas and sparse matrices do."""
    if type(x) in _COMMON or isinstance(x, Array | int | float | complex):
        return True
    if type(x) in (np.ndarray, np.memmap) or isinstance(x, np.generic):
        return x.dtype.kind not in "OSUTmM"  # type: ignore[attr-defined]
    return hasattr(x, "__array__") and not hasattr(x, "__array_ufunc__")


def _on_host(ufunc: np.ufunc, left: object, right: object) -> Any:
    note_transfer(f"Combining {type(left).__name__} and {type(right).__name__} runs on the host")
    python: Any = getattr(operator, f"__{_NAMES[ufunc][0]}__", divmod)
    return python(*(np.asarray(x) if isinstance(x, Array) else x for x in (left, right)))


def apply(ufunc: np.ufunc, *operands: Any) -> Any:
    """In a trace, arithmetic on Python numbers gives Python numbers."""
    if ufunc is np.matmul:
        return products.matmul(*operands)
    if active.trace is not None and all(map(is_python_number, operands)):
        return python_arithmetic(ufunc, *operands)
    return tr.apply_ufunc(ufunc, *operands)


def binary(ufunc: np.ufunc, x: Array, other: object) -> Any:
    if type(other) in _COMMON or _is_operand(other):
        return apply(ufunc, x, other)
    if getattr(other, "__array_ufunc__", True) is None:
        return NotImplemented
    theirs = getattr(other, f"__{_NAMES[ufunc][1]}__", None)
    if theirs and not hasattr(other, "__array__") and (result := theirs(x)) is not NotImplemented:
        return result
    return _on_host(ufunc, x, other)


def reflected(ufunc: np.ufunc, x: Array, other: object) -> Any:
    if type(other) in _COMMON or _is_operand(other):
        return apply(ufunc, other, x)
    return _on_host(ufunc, other, x)


@tr.operation("x", "other")
def _updated(ufunc: np.ufunc, x: Tracer, other: Tracer | None, exponent: float | None) -> Tracer:
    x = unmoved(x)
    if other is not None:
        check_broadcasts(other.shape, x.shape)
        other = fit(other, x.partition) if x.partition.used_axes and not other.weak else other
    return _cast_in_place(ufunc, tr.elementwise(ufunc, x, exponent if other is None else other), x)


def _cast_in_place(ufunc: np.ufunc, result: Tracer, x: Tracer) -> Tracer:
    if result.dtype != x.dtype and not np.can_cast(result.dtype, x.dtype, "same_kind"):
        raise ArgumentTypeError(
            f"The {result.dtype} result of {ufunc.__name__} cannot be stored in place in an array "
            f"of {x.dtype}. Write x = x ... y, or convert with astype."
        )
    return tr.convert(result, x.dtype)


def in_place(ufunc: np.ufunc, x: Array, other: object) -> Any:
    if is_python_number(x) or getattr(other, "__array_ufunc__", True) is None:
        return NotImplemented
    if ufunc is np.matmul:
        return store(x, products.matmul(x, other))
    if isinstance(x, Masked):
        x.elements = _cast_in_place(ufunc, tr.elementwise(ufunc, x, other).elements, x.elements)
        return x
    is_simple = ufunc is np.power and type(other) in (int, float) and other in SIMPLE_EXPONENTS
    x.assign(_updated(ufunc, x, *((None, other) if is_simple else (other, None))))
    return x
