"""Making arrays. Each device computes its own block, so the whole never exists anywhere."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.errors import InvalidArgumentError
from minirt.numpy.arguments import (
    DType,
    Operand,
    Place,
    ShapeLike,
    as_shape,
    choice,
    kind_of,
    one_axis,
)
from minirt.numpy.conversion import asarray
from minirt.tracing import Tracer, ndarray

__all__ = [
    "arange", "array", "asanyarray", "ascontiguousarray", "copy", "empty", "empty_like", "eye",
    "from_dlpack", "fromfunction", "full", "full_like", "identity", "indices", "linspace",
    "logspace", "meshgrid", "ones", "ones_like", "tri", "zeros", "zeros_like",
]  # fmt: skip


def array(
    object: Operand,
    dtype: DType = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    ndmin: int = 0,
    device: Place = None,
) -> ndarray:
    """`order` has no effect, here or in any other function that makes an array."""
    made = asarray(object, dtype, device=device, copy=copy)
    return made[(None,) * (ndmin - made.ndim)] if ndmin > made.ndim else made


def copy(a: Operand, order: str = "K") -> ndarray:
    return asarray(a, copy=True)


def asanyarray(a: Operand, dtype: DType = None, *, device: Place = None) -> ndarray:
    return asarray(a, dtype, device=device)


def ascontiguousarray(a: Operand, dtype: DType = None) -> ndarray:
    return array(a, dtype, copy=None, ndmin=1)


def from_dlpack(x: Any, /, *, device: Place = None, copy: bool | None = None) -> ndarray:
    return asarray(x if isinstance(x, Array) else np.from_dlpack(x), device=device, copy=copy)


def _filled(partition: tr.Partition, value: Tracer, dtype: DType) -> Tracer:
    dtype = value.dtype if dtype is None else np.dtype(dtype)
    if not value.ndim:
        return tr.full(partition, value, dtype)
    return tr.reshard(tr.broadcast_to(tr.convert(value, dtype), partition.shape), partition)


def _checked(value: Operand, dtype: DType) -> Operand:
    """A Python number becomes a `dtype` here, where NumPy can refuse one that does not fit."""
    is_number = dtype is not None and type(value) in (int, float, complex)
    return np.full((), value, dtype) if is_number else value


@tr.operation("value")
def _full(shape: ShapeLike, value: Tracer, dtype: DType, device: Place) -> Tracer:
    return _filled(tr.partition_for(as_shape(shape), device), value, dtype)


def full(
    shape: ShapeLike,
    fill_value: Operand,
    dtype: DType = None,
    order: str = "C",
    *,
    device: Place = None,
) -> ndarray:
    return _full(shape, _checked(fill_value, dtype), dtype, device)


@tr.operation("x", "value")
def _full_like(x: Tracer, value: Tracer, dtype: DType, shape: ShapeLike | None) -> Tracer:
    partition = x.partition
    if shape is not None and (wanted := as_shape(shape)) != x.shape:
        axes = partition.axes if len(wanted) == x.ndim else ((),) * len(wanted)
        partition = tr.Partition.even(partition.mesh, axes, wanted)
    return _filled(partition, value, dtype)


def full_like(
    x: Operand,
    /,
    fill_value: Operand,
    dtype: DType = None,
    order: str = "K",
    *,
    shape: ShapeLike | None = None,
    device: Place = None,
) -> ndarray:
    """It is cut as `x` is, unless `device` is given."""
    x = x if isinstance(x, Array) else np.asarray(x)
    dtype = x.dtype if dtype is None else dtype
    if device is not None or not isinstance(x, Array):
        return full(x.shape if shape is None else shape, fill_value, dtype, device=device)
    return _full_like(x, _checked(fill_value, dtype), dtype, shape)


def zeros(
    shape: ShapeLike, dtype: DType = None, order: str = "C", *, device: Place = None
) -> ndarray:
    return full(shape, 0, np.dtype(dtype), device=device)


def ones(
    shape: ShapeLike, dtype: DType = None, order: str = "C", *, device: Place = None
) -> ndarray:
    return full(shape, 1, np.dtype(dtype), device=device)


def zeros_like(
    x: Operand,
    /,
    dtype: DType = None,
    order: str = "K",
    *,
    shape: ShapeLike | None = None,
    device: Place = None,
) -> ndarray:
    return full_like(x, 0, dtype, shape=shape, device=device)


def ones_like(
    x: Operand,
    /,
    dtype: DType = None,
    order: str = "K",
    *,
    shape: ShapeLike | None = None,
    device: Place = None,
) -> ndarray:
    return full_like(x, 1, dtype, shape=shape, device=device)


empty, empty_like = zeros, zeros_like


@tr.operation()
def _iota(shape: tuple[int, ...], axis: int, dtype: DType, device: Place) -> Tracer:
    return tr.iota(tr.partition_for(shape, device), axis, np.dtype(dtype))


@tr.operation("first", "second", "step")
def _progression(n: int, first: Tracer, second: Tracer, step: Tracer, device: Place) -> Tracer:
    index = tr.iota(tr.partition_for((n,), device), 0)
    values = tr.convert(first + tr.convert(index, step.dtype) * step, first.dtype)
    return tr.where(index == 1, second, values)


def arange(
    start: Operand = 0,
    stop: Operand = None,
    step: Operand = 1,
    dtype: DType = None,
    *,
    device: Place = None,
) -> ndarray:
    given = (0, start) if stop is None else (start, stop)
    bounds = [np.asarray(value) for value in (*given, 1 if step is None else step)]
    dtype = np.dtype(np.result_type(int, *bounds) if dtype is None else dtype)
    start, stop, step = (x.item() for x in bounds)
    if step == 0 or not all(map(math.isfinite, (start, stop, step))):
        raise InvalidArgumentError(
            f"arange got {start}, {stop} and {step}. Give finite numbers, and a step that is not 0."
        )
    is_exact = all(isinstance(x, int) for x in (start, stop, step))
    n = max(0, -((start - stop) // step) if is_exact else math.ceil((stop - start) / step))
    if n == 0 or (start, step) == (0, 1):
        return _iota((n,), 0, dtype, device)
    # NumPy makes the first two elements, and goes on by their difference.
    pair = np.array([start, start + step * (n > 1)], dtype)
    is_half = kind_of(dtype) == "f" and dtype.itemsize == 2
    return _progression(n, *pair, np.diff(pair.astype(np.float32) if is_half else pair)[0], device)


@tr.operation("start", "stop")
def linspace(
    start: Tracer,
    stop: Tracer,
    /,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: DType = None,
    axis: int = 0,
    *,
    device: Place = None,
) -> Tracer | tuple[Tracer, Tracer]:
    (num,) = as_shape(num)
    work = tr.result_type(start, stop, 1.0)
    start, stop = tr.convert(start, work), tr.convert(stop, work)
    shape = list(np.broadcast_shapes(start.shape, stop.shape))
    axis, intervals = one_axis(axis, len(shape) + 1), num - bool(endpoint)
    start, stop = (tr.broadcast_to(x, tuple(shape)) for x in (start, stop))
    step = (stop - start) / (intervals if intervals > 0 else np.nan)
    index = tr.iota(tr.partition_for((*shape[:axis], num, *shape[axis:]), device), axis)
    across = (slice(None),) * axis + (None,)
    values = tr.convert(index, work) * step[across] + start[across]
    values = tr.where(index == 0, start[across], values)
    if endpoint:
        values = tr.where(index == max(intervals, 1), stop[across], values)
    if dtype is not None and kind_of(dtype) in "iu":
        values = tr.elementwise(np.floor, values)
    values = values if dtype is None else tr.convert(values, dtype)
    return (values, step) if retstep else values


def logspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    base: float = 10.0,
    dtype: DType = None,
    *,
    device: Place = None,
) -> ndarray:
    return asarray(base ** linspace(start, stop, num, endpoint, device=device), dtype)


@tr.operation("k")
def _band(
    compare: np.ufunc, rows: int, columns: int | None, k: Tracer, dtype: DType, device: Place
) -> Tracer:
    partition = tr.partition_for(as_shape((rows, rows if columns is None else columns)), device)
    chosen = tr.elementwise(compare, tr.iota(partition, 1) - tr.iota(partition, 0), k)
    return tr.convert(chosen, np.dtype(dtype))


def eye(
    N: int, M: int | None = None, k: int = 0, dtype: DType = None, *, device: Place = None
) -> ndarray:
    return _band(np.equal, N, M, operator.index(k), dtype, device)


def identity(n: int, dtype: DType = None, *, device: Place = None) -> ndarray:
    return eye(n, dtype=dtype, device=device)


def tri(
    N: int, M: int | None = None, k: int = 0, dtype: DType = None, *, device: Place = None
) -> ndarray:
    return _band(np.less_equal, N, M, operator.index(k), dtype, device)


@tr.operation("*arrays")
def meshgrid(
    *arrays: Tracer, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> list[Tracer]:
    choice("indexing", indexing, ("xy", "ij"))
    dims = list(range(len(arrays)))
    if indexing == "xy":
        dims[:2] = reversed(dims[:2])
    lines = [
        tr.reshape(x, tuple(x.size if dim == own else 1 for dim in range(len(dims))))
        for x, own in zip(arrays, dims, strict=True)
    ]
    if sparse or not lines:
        return lines
    shape = np.broadcast_shapes(*(x.shape for x in lines))
    grids, _ = tr.align([tr.broadcast_to(x, shape) for x in lines], [dims] * len(dims))
    return list(grids)


@tr.operation()
def indices(dimensions: ShapeLike, dtype: DTypeLike = int, *, device: Place = None) -> Tracer:
    """`device` is the place of each grid: the stacked dimension is not cut."""
    partition = tr.partition_for(as_shape(dimensions), device)
    return tr.concatenate(
        [tr.iota(partition, dim, dtype)[None] for dim in range(partition.ndim)], 0
    )


def fromfunction(
    function: Callable[..., ndarray],
    shape: ShapeLike,
    *,
    dtype: DType = float,
    device: Place = None,
    **options: object,
) -> ndarray:
    shape = as_shape(shape)
    return function(*(_iota(shape, dim, dtype, device) for dim in range(len(shape))), **options)
