"""The operators of `ndarray`, but for `@`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.errors import ArgumentTypeError
from minirt.tracing import Tracer, ndarray
from minirt.tracing.rules.alignment import check_broadcasts, fit
from minirt.tracing.rules.elementwise import SIMPLE_EXPONENTS
from minirt.tracing.rules.slicing import unmoved
from minirt.tracing.trace import WEAK_DTYPES, active

_ARITHMETIC: dict[str, np.ufunc] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.true_divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "divmod": np.divmod,
}
_COMPARISONS: dict[str, np.ufunc] = {
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_UNARY: dict[str, np.ufunc] = {
    "neg": np.negative,
    "pos": np.positive,
    "abs": np.absolute,
    "invert": np.invert,
}
_COMMON = frozenset({ndarray, Tracer, int, float, complex, bool, list, tuple, range})


def _is_operand(x: object) -> bool:
    """If not, Python asks the other side of the operator."""
    if type(x) in _COMMON or isinstance(x, int | float | complex):
        return True
    return hasattr(x, "__array__") and getattr(x, "__array_ufunc__", True) is not None


def _is_weak(x: object) -> bool:
    return x.weak if isinstance(x, Tracer) else type(x) in WEAK_DTYPES


def _apply(ufunc: np.ufunc, *operands: Any) -> Any:
    """In a trace, arithmetic on Python numbers gives Python numbers."""
    if active.trace is None or not all(map(_is_weak, operands)):
        return tr.apply_ufunc(ufunc, *operands)
    if ufunc is np.power and type(operands[1]) is int and operands[1] < 0:
        operands = operands[0], float(operands[1])
    if ufunc not in (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert):
        operands = tuple(
            tr.convert(x, int) if tr.result_type(x).kind == "b" else x for x in operands
        )
    result = tr.apply_ufunc(ufunc, *operands)
    for x in result if ufunc.nout > 1 else [result]:
        x.weak = True
    return result


def _unary(ufunc: np.ufunc) -> Callable[..., Any]:
    return lambda self: _apply(ufunc, self)


def _binary(ufunc: np.ufunc, is_reflected: bool) -> Callable[..., Any]:
    def method(self: ndarray, other: object) -> Any:
        if type(other) not in _COMMON and not _is_operand(other):
            return NotImplemented
        apply = tr.apply_ufunc if type(self) is ndarray else _apply
        return apply(ufunc, other, self) if is_reflected else apply(ufunc, self, other)

    return method


@tr.operation("x", "other")
def _updated(ufunc: np.ufunc, x: Tracer, other: Tracer | None, exponent: float | None) -> Tracer:
    x = unmoved(x)
    if other is not None:
        check_broadcasts(other.shape, x.shape)
        other = fit(other, x.partition) if x.partition.used_axes and not other.weak else other
    result = tr.elementwise(ufunc, x, exponent if other is None else other)
    if result.dtype != x.dtype and not np.can_cast(result.dtype, x.dtype, "same_kind"):
        raise ArgumentTypeError(
            f"The {result.dtype} result of {ufunc.__name__} cannot be stored in place in an array "
            f"of {x.dtype}. Write x = x ... y, or convert with astype."
        )
    return tr.convert(result, x.dtype)


def _in_place(ufunc: np.ufunc) -> Callable[..., Any]:
    def method(self: ndarray, other: object) -> Any:
        if _is_weak(self) or not _is_operand(other):
            return NotImplemented
        is_simple = ufunc is np.power and type(other) in (int, float) and other in SIMPLE_EXPONENTS
        self.assign(_updated(ufunc, self, *((None, other) if is_simple else (other, None))))
        return self

    return method


for _name, _ufunc in _UNARY.items():
    setattr(ndarray, f"__{_name}__", _unary(_ufunc))
for _name, _ufunc in (_ARITHMETIC | _COMPARISONS).items():
    setattr(ndarray, f"__{_name}__", _binary(_ufunc, False))
for _name, _ufunc in _ARITHMETIC.items():
    setattr(ndarray, f"__r{_name}__", _binary(_ufunc, True))
    if _ufunc.nout == 1:
        setattr(ndarray, f"__i{_name}__", _in_place(_ufunc))
