"""Making arrays. Each device computes its own block, so the whole never exists anywhere."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.compile import ir
from minirt.core.dtypes import host_array, storage_dtype
from minirt.errors import InvalidArgumentError
from minirt.numpy.arguments import (
    DType,
    Operand,
    Place,
    ShapeLike,
    as_shape,
    choice,
    one_axis,
)
from minirt.numpy.conversion import asarray
from minirt.numpy.dispatch import in_fortran_order, public, public_as
from minirt.numpy.fallback import NotBuiltError
from minirt.tracing import Tracer

__all__ = [
    "arange", "array", "asanyarray", "ascontiguousarray", "asfortranarray",
    "copy", "empty", "empty_like", "eye",
    "from_dlpack", "fromfunction", "full", "full_like", "identity", "indices", "linspace",
    "logspace", "meshgrid", "ones", "ones_like", "tri", "zeros", "zeros_like",
]  # fmt: skip


@public()
def array(
    object: Operand,
    dtype: DType = None,
    *,
    copy: bool | None = True,
    order: str | None = "K",
    ndmin: int = 0,
    device: Place = None,
) -> Array:
    """A new array with the elements of `object`, placed as by `asarray`. Here and wherever an
    array is made, it is in C order unless `order` is "F"."""
    made = asarray(object, dtype, "C" if order == "C" else None, device=device, copy=copy)
    return made[(None,) * (ndmin - made.ndim)] if ndmin > made.ndim else made


@public()
def copy(a: Operand, order: str = "K") -> Array:
    """A copy of `a`, sharded as `a` is."""
    return array(a, order=order)


@public()
def asanyarray(a: Operand, dtype: DType = None, *, device: Place = None) -> Array:
    """As `asarray`, but an instance of a subclass of NumPy's array stays what it is."""
    return asarray(a, dtype, device=device)


@public()
def ascontiguousarray(a: Operand, dtype: DType = None) -> Array:
    """`a` with at least one dimension and its elements in C order, copied only if need be."""
    return array(asarray(a, dtype, "C"), copy=None, ndmin=1)


@public()
def asfortranarray(a: Operand, dtype: DType = None) -> Array:
    """`a` with at least one dimension and in Fortran order, copied only if need be."""
    return in_fortran_order(array(a, dtype, copy=None, ndmin=1))


@public()
def from_dlpack(x: Any, /, *, device: Place = None, copy: bool | None = None) -> Array:
    """The array that `x` exports through DLPack, placed as by `asarray`."""
    return asarray(x if isinstance(x, Array) else np.from_dlpack(x), device=device, copy=copy)


def _filled(partition: tr.Partition, value: Tracer, dtype: DType) -> Tracer:
    dtype = value.dtype if dtype is None else np.dtype(dtype)
    if not value.ndim:
        return tr.full(partition, value, dtype)
    return tr.reshard(tr.broadcast_to(tr.convert(value, dtype), partition.shape), partition)


def _checked(value: Operand, dtype: DType) -> Operand:
    """A Python number becomes a `dtype` here, where NumPy can refuse one that does not fit."""
    if dtype is not None and isinstance(value, Tracer) and value.dtype.kind == "f":
        return tr.convert(value, value.dtype)  # NumPy refuses no float, and casts it as an array.
    is_number = dtype is not None and type(value) in (int, float, complex)
    return np.full((), value, dtype) if is_number else value


@tr.operation("value")
def _full(shape: ShapeLike, value: Tracer, dtype: DType, device: Place) -> Tracer:
    return _filled(tr.partition_for(as_shape(shape), device), value, dtype)


@public()
def full(
    shape: ShapeLike,
    fill_value: Operand,
    dtype: DType = None,
    order: str = "C",
    *,
    device: Place = None,
) -> Array:
    """An array that holds `fill_value` throughout. Each device fills its own block."""
    return _full(shape, _checked(fill_value, dtype), dtype, device)


@tr.operation("x", "value")
def _full_like(x: Tracer, value: Tracer, dtype: DType, shape: ShapeLike | None) -> Tracer:
    partition = x.partition
    if shape is not None and (wanted := as_shape(shape)) != x.shape:
        axes = partition.axes if len(wanted) == x.ndim else ((),) * len(wanted)
        partition = tr.Partition.even(partition.mesh, axes, wanted)
    return _filled(partition, value, dtype)


@public()
def full_like(
    x: Operand,
    /,
    fill_value: Operand,
    dtype: DType = None,
    order: str = "K",
    *,
    shape: ShapeLike | None = None,
    device: Place = None,
) -> Array:
    """`fill_value` in the shape and dtype of `x`, and sharded as `x` is unless `device` is
    given."""
    x = x if isinstance(x, Array) else np.asarray(x)
    dtype = x.dtype if dtype is None else dtype
    if device is not None or not isinstance(x, Array):
        return full(x.shape if shape is None else shape, fill_value, dtype, device=device)
    return _full_like(x, _checked(fill_value, dtype), dtype, shape)


def _constants(name: str, number: int, doc: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """`name` and `name_like`. Only a dtype that devices can hold is sure to take the number."""

    def new(
        shape: ShapeLike, dtype: DType = None, order: str = "C", *, device: Place = None
    ) -> Array:
        return full(shape, number, storage_dtype(dtype, "The array"), device=device)

    def like(
        x: Operand,
        /,
        dtype: DType = None,
        order: str = "K",
        *,
        shape: ShapeLike | None = None,
        device: Place = None,
    ) -> Array:
        dtype = (x if isinstance(x, Array) else np.asarray(x)).dtype if dtype is None else dtype
        return full_like(x, number, storage_dtype(dtype, "The array"), shape=shape, device=device)

    doc_of_like = f"`{name}` with the shape, dtype and sharding of `x`."
    return public_as(name, doc, new), public_as(f"{name}_like", doc_of_like, like)


zeros, zeros_like = _constants("zeros", 0, "An array of zeros. Each device fills its own block.")
ones, ones_like = _constants("ones", 1, "An array of ones. Each device fills its own block.")
empty, empty_like = _constants("empty", 0, "An array whose elements are yet to be assigned.")


@tr.operation()
def _iota(shape: tuple[int, ...], axis: int, dtype: DType, device: Place) -> Tracer:
    return tr.iota(tr.partition_for(shape, device), axis, storage_dtype(dtype, "The result"))


@tr.operation("first", "second", "step")
def _progression(n: int, first: Tracer, second: Tracer, step: Tracer, device: Place) -> Tracer:
    index = tr.iota(tr.partition_for((n,), device), 0)
    values = tr.convert(first + tr.convert(index, step.dtype) * step, first.dtype)
    return tr.where(index == 1, second, values)


@public()
def arange(
    start: Operand = 0,
    stop: Operand = None,
    step: Operand = 1,
    dtype: DType = None,
    *,
    device: Place = None,
) -> Array:
    """From `start` up to but without `stop`, in steps of `step`. Each device counts its own
    block."""
    given = (0, start) if stop is None else (start, stop)
    bounds = [host_array(np.asarray(x), "A bound") for x in (*given, 1 if step is None else step)]
    dtype = storage_dtype(np.result_type(int, *bounds) if dtype is None else dtype, "The result")
    if any(x.dtype.kind == "c" for x in bounds) or dtype.kind == "b":
        raise NotBuiltError("complex bounds or bools")
    start, stop, step = (x.item() for x in bounds)
    if step == 0 or not all(map(math.isfinite, (start, stop))) or step != step:
        raise InvalidArgumentError(
            f"arange got {start}, {stop} and {step}. Give finite ends, and a step that is not 0."
        )
    is_exact = all(isinstance(x, int) for x in (start, stop, step))
    n = max(0, -((start - stop) // step) if is_exact else math.ceil((stop - start) / step))
    n = max(n, start < stop if step > 0 else start > stop)  # The quotient may underflow.
    if n == 0 or (start, step) == (0, 1):
        return _iota((n,), 0, dtype, device)
    # NumPy makes the first two elements, and goes on by their difference.
    pair = np.array([start, start + step if n > 1 else start], dtype)
    return _progression(n, *pair, np.diff(pair.astype(ir.widened(dtype)))[0], device)


@public("start", "stop")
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
    """`num` evenly spaced values from `start` to `stop`. Each device computes its own block."""
    (num,) = as_shape(num)
    work = tr.result_type(start, stop, 1.0)
    start, stop = tr.convert(start, work), tr.convert(stop, work)
    shape = list(np.broadcast_shapes(start.shape, stop.shape))
    axis, intervals = one_axis(axis, len(shape) + 1), num - bool(endpoint)
    start, stop = (tr.broadcast_to(x, tuple(shape)) for x in (start, stop))
    step = (stop - start) / (intervals if intervals > 0 else np.nan)
    index = tr.iota(tr.partition_for((*shape[:axis], num, *shape[axis:]), device), axis)
    across = (slice(None),) * axis + (None,)
    steps = tr.convert(index, work)
    if intervals > 0 and work.kind == "f":  # The step may underflow.
        offsets = tr.where(
            step[across] == 0, steps / intervals * (stop - start)[across], steps * step[across]
        )
    else:
        offsets = steps * step[across]
    values = offsets + start[across]
    values = tr.where(index == 0, start[across], values)
    if endpoint:
        values = tr.where(index == max(intervals, 1), stop[across], values)
    if dtype is not None and np.dtype(dtype).kind in "iu":
        values = tr.elementwise(np.floor, values)
    values = values if dtype is None else tr.convert(values, dtype)
    return (values, step) if retstep else values


@public()
def logspace(
    start: Operand,
    stop: Operand,
    num: int = 50,
    endpoint: bool = True,
    base: Operand = 10.0,
    dtype: DType = None,
    axis: int = 0,
    *,
    device: Place = None,
) -> Array:
    """`base` to the powers that `linspace` gives."""
    if np.ndim(base):
        raise NotBuiltError("an array of bases")
    return asarray(base ** linspace(start, stop, num, endpoint, axis=axis, device=device), dtype)


@tr.operation("k")
def _band(
    compare: np.ufunc, rows: int, columns: int | None, k: Tracer, dtype: DType, device: Place
) -> Tracer:
    partition = tr.partition_for(as_shape((rows, rows if columns is None else columns)), device)
    chosen = tr.elementwise(compare, tr.iota(partition, 1) - tr.iota(partition, 0), k)
    return tr.convert(chosen, np.dtype(dtype))


@public()
def eye(
    N: int, M: int | None = None, k: int = 0, dtype: DType = None, *, device: Place = None
) -> Array:
    """An `N` by `M` matrix with ones on diagonal `k`. Each device makes its own block."""
    return _band(np.equal, N, M, operator.index(k), dtype, device)


@public()
def identity(n: int, dtype: DType = None, *, device: Place = None) -> Array:
    """The identity matrix of order `n`. Each device makes its own block."""
    return eye(n, dtype=dtype, device=device)


@public()
def tri(
    N: int, M: int | None = None, k: int = 0, dtype: DType = None, *, device: Place = None
) -> Array:
    """An `N` by `M` matrix with ones on and below diagonal `k`."""
    return _band(np.less_equal, N, M, operator.index(k), dtype, device)


@public("*arrays")
def meshgrid(
    *arrays: Tracer, copy: bool = True, sparse: bool = False, indexing: str = "xy"
) -> list[Tracer]:
    """A grid of each coordinate vector. The grids are sharded as the vectors are."""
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


@public()
@tr.operation()
def indices(dimensions: ShapeLike, dtype: DTypeLike = int, *, device: Place = None) -> Tracer:
    """Each element's index along each axis, stacked. `device` is the place of each grid: the
    stacked axis is not sharded."""
    partition = tr.partition_for(as_shape(dimensions), device)
    return tr.concatenate(
        [tr.convert(tr.iota(partition, dim), dtype)[None] for dim in range(partition.ndim)], 0
    )


@public()
def fromfunction(
    function: Callable[..., Array],
    shape: ShapeLike,
    *,
    dtype: DType = float,
    device: Place = None,
    **options: object,
) -> Array:
    """`function` of a grid of indices for each axis. The grids lie in `device`."""
    shape = as_shape(shape)
    return function(*(_iota(shape, dim, dtype, device) for dim in range(len(shape))), **options)
