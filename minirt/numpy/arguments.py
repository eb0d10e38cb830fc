"""NumPy's conventions for arguments: axes, shapes, `out=`, and the dtype that work is done in."""

import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import DTypeLike

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.arrays.device_put import Place as Place
from minirt.compile import ir
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.tracing import Tracer

Operand: TypeAlias = Any
"""An array of any class, a nested list or a number. Inside an operation it is a `Tracer`."""
Axes: TypeAlias = int | Sequence[int] | None
ShapeLike: TypeAlias = int | Sequence[int]
Casting: TypeAlias = Literal["no", "equiv", "safe", "same_kind", "unsafe"]
DType: TypeAlias = DTypeLike | None
Out: TypeAlias = Array | np.ndarray | None


def one_axis(axis: int, ndim: int) -> int:
    return normalize_axis_index(operator.index(axis), ndim)


def some_axes(axis: Axes, ndim: int) -> tuple[int, ...]:
    """None stands for all."""
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def integers(values: ShapeLike) -> tuple[int, ...]:
    if isinstance(values, Iterable) and getattr(values, "ndim", 1) != 0:
        return tuple(map(operator.index, values))
    return (operator.index(values),)  # type: ignore[arg-type]


def as_shape(shape: ShapeLike) -> tuple[int, ...]:
    shape = integers(shape)
    if min(shape, default=0) < 0:
        raise InvalidArgumentError(f"The shape {shape} has a negative length.")
    return shape


def choice(name: str, value: object, allowed: Iterable[object]) -> None:
    if value not in (allowed := list(allowed)):
        raise InvalidArgumentError(f"{name} is {value!r}. Use one of {allowed}.")


def inexact(x: Tracer) -> Tracer:
    """`x`, as float64 if it holds bools or integers."""
    return tr.convert(x, x.dtype if ir.kind(x.dtype) in "fc" else np.float64)


def widened(x: Tracer) -> Tracer:
    """As `inexact`, and 16-bit floats become float32, so that sums of them do not overflow."""
    x = inexact(x)
    return tr.convert(x, ir.widened(x.dtype))


def real_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def positions(x: Tracer, axis: int) -> Tracer:
    """`arange(x.shape[axis])`, cut as that axis is and shaped to broadcast against `x`."""
    along = tr.iota(x.partition.select([axis]), 0)
    return tr.reshape(along, tuple(n if dim == axis else 1 for dim, n in enumerate(x.shape)))


def check_cast(dtype: np.dtype[Any], target: np.dtype[Any], casting: Any) -> None:
    if not np.can_cast(dtype, target, casting):
        raise ArgumentTypeError(
            f"The result is {dtype}, which out, of {target}, cannot hold. Use astype."
        )


def store(out: Out, value: Array, casting: Any = "same_kind") -> Any:
    """`value`, or `out` once it holds `value`."""
    if out is None:
        return value
    if not isinstance(out, Array | np.ndarray):
        raise ArgumentTypeError(f"out is a {type(out).__name__}, which cannot be written to.")
    if np.broadcast_shapes(out.shape, value.shape) != out.shape:
        raise InvalidArgumentError(f"out has shape {out.shape}, but the result {value.shape}.")
    check_cast(value.dtype, out.dtype, casting)
    if isinstance(out, np.ndarray):
        tr.host_fallback("Writing to a NumPy array")
        value = np.asarray(value)  # type: ignore[assignment]
    out[...] = value
    return out


def with_out(function: Callable[..., Any]) -> Callable[..., Any]:
    """Store the result in the argument `out`, which `function` declares and is never given."""
    parameters = inspect.signature(function).parameters
    is_positional = parameters["out"].kind is not inspect.Parameter.KEYWORD_ONLY
    at = list(parameters).index("out")

    @functools.wraps(function)
    def storing(*arguments: Any, out: Out = None, **options: Any) -> Any:
        if is_positional and len(arguments) > at:
            out, arguments = arguments[at], (*arguments[:at], None, *arguments[at + 1 :])
        result = function(*arguments, **options)
        return result if out is None else store(out, result)

    return storing
