"""Choosing elements: by index, by mask, or by their place in a matrix."""

import itertools
import math
import operator
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.numpy import reductions
from minirt.numpy.arguments import (
    DType,
    Operand,
    Out,
    ShapeLike,
    as_shape,
    choice,
    one_axis,
    positions,
    some_axes,
    store,
    with_out,
)
from minirt.numpy.conversion import asarray
from minirt.numpy.elementwise import choose_where
from minirt.numpy.joining import stack
from minirt.numpy.shapes import along, broadcast_to, moveaxis, ravel, repeated
from minirt.numpy.sorting import searchsorted
from minirt.tracing import Tracer, ndarray

__all__ = [
    "argwhere", "compress", "copyto", "delete", "diag", "diagonal", "extract", "fill_diagonal",
    "flatnonzero", "nonzero", "put", "put_along_axis", "repeat", "take", "take_along_axis", "trace",
    "tril", "triu", "unravel_index", "where",
]  # fmt: skip

_FEW = 16
"""Up to this many indices are deleted by joining slices, which can be traced."""


def _as_indices(indices: Tracer) -> Tracer:
    if indices.dtype.kind not in "biu" and indices.size:
        raise ArgumentTypeError(f"Indices must be integers, not {indices.dtype}. Use astype(int).")
    return indices if indices.dtype.kind in "iu" else tr.convert(indices, np.int64)


@with_out
@tr.operation("x", "indices")
def take(
    x: Tracer, indices: Tracer, axis: int | None = None, out: Out = None, mode: str = "raise"
) -> Tracer:
    choice("mode", mode, ("raise", "clip", "wrap"))
    x, axis = along(x, axis)
    return tr.take(x, _as_indices(indices), axis, mode)


@tr.operation("x", "indices")
def take_along_axis(x: Tracer, indices: Tracer, /, axis: int | None = -1) -> Tracer:
    x, axis = along(x, axis)
    if indices.ndim != x.ndim:
        raise InvalidArgumentError(f"indices has {indices.ndim} dimension(s), and needs {x.ndim}.")
    return tr.take_along_axis(x, _as_indices(indices), axis)


def _writable(x: Operand, function: str) -> ndarray:
    if not isinstance(x, ndarray):
        raise ArgumentTypeError(
            f"{function} writes to a minirt.numpy.ndarray, and got a {type(x).__name__}."
        )
    return x


@tr.operation("x", "indices", "values")
def _put(x: Tracer, indices: Tracer, values: Tracer) -> Tracer:
    indices, values = ravel(_as_indices(indices)), ravel(values)
    if len(values) not in (1, len(indices)):
        values = tr.take(values, positions(indices, 0), 0, "wrap")
    return tr.reshard(tr.reshape(tr.scatter(ravel(x), indices, values, 0), x.shape), x.partition)


def put(a: ndarray, ind: Operand, v: Operand) -> None:
    _writable(a, "put").assign(_put(a, ind, v))


@tr.operation("x", "indices", "values")
def _put_along_axis(x: Tracer, indices: Tracer, values: Tracer, axis: int) -> Tracer:
    axis = one_axis(axis, x.ndim)
    key = tuple(indices if dim == axis else positions(x, dim) for dim in range(x.ndim))
    return x.at[key].set(values)


def put_along_axis(arr: ndarray, indices: Operand, values: Operand, axis: int | None) -> None:
    if axis is None:
        return put(arr, indices, values)
    return _writable(arr, "put_along_axis").assign(_put_along_axis(arr, indices, values, axis))


def copyto(dst: Any, src: Operand, casting: str = "same_kind", where: Operand = True) -> None:
    if isinstance(dst, np.ndarray):  # An explicit read.
        np.copyto(dst, np.asarray(src), casting, np.asarray(where))  # type: ignore[arg-type]
    else:
        store(dst, choose_where(where, src, _writable(dst, "copyto")), casting)


def where(condition: Operand, x1: Operand = None, x2: Operand = None, /) -> Any:
    if (x1 is None) != (x2 is None):
        raise InvalidArgumentError("where takes a condition alone, or with two values.")
    return nonzero(condition) if x1 is None else choose_where(condition, x1, x2)


@tr.operation("x")
def _flat_mask(x: Tracer) -> Tracer:
    return ravel(tr.convert(x, bool))


def flatnonzero(a: Operand) -> ndarray:
    return tr.flatnonzero(_flat_mask(a))


@tr.operation("indices")
def unravel_index(indices: Tracer, shape: ShapeLike) -> tuple[Tracer, ...]:
    shape, indices = as_shape(shape), tr.convert(_as_indices(indices), np.int64)
    fits = (indices >= 0) & (indices < math.prod(shape))
    tr.check(fits, InvalidArgumentError, "An index given to unravel_index is outside the shape.")
    return tuple(indices // math.prod(shape[dim + 1 :]) % n for dim, n in enumerate(shape))


def nonzero(x: Operand, /) -> tuple[ndarray, ...]:
    x = asarray(x)
    if not x.ndim:
        raise InvalidArgumentError("A 0-d array has no indices. Use atleast_1d(x).nonzero().")
    return (flatnonzero(x),) if x.ndim == 1 else unravel_index(flatnonzero(x), x.shape)


def argwhere(a: Operand) -> ndarray:
    return stack(nonzero(a), 1) if np.ndim(a) else flatnonzero(a)[:, None][:, :0]


def compress(condition: Operand, a: Operand, axis: int | None = None, out: Out = None) -> ndarray:
    x, axis = along(asarray(a), axis)
    mask = _flat_mask(condition)
    if len(mask) != x.shape[axis]:
        return take(x, tr.flatnonzero(mask), axis, out)
    return store(out, tr.compress(x, mask, axis))


def extract(condition: Operand, arr: Operand) -> ndarray:
    return compress(condition, arr)


@tr.operation("x", "dropped")
def _kept(x: Tracer, dropped: Tracer, axis: int) -> Tracer:
    if dropped.dtype == bool:
        return ~dropped
    return tr.scatter(
        tr.full(x.partition.select([axis]), True, bool), _as_indices(dropped), False, 0
    )


@tr.operation("x")
def _without(x: Tracer, dropped: list[int], axis: int) -> Tracer:
    gaps = itertools.pairwise([-1, *dropped, x.shape[axis]])
    return tr.concatenate([tr.slice_axis(x, axis, low + 1, high) for low, high in gaps], axis)


def delete(arr: Operand, obj: Operand, axis: int | None = None) -> ndarray:
    x, axis = along(asarray(arr), axis)
    n = x.shape[axis]
    dropped = np.arange(*obj.indices(n)) if isinstance(obj, slice) else obj
    if not isinstance(dropped, Array):
        indices = np.asarray(dropped)
        if indices.dtype.kind in "iu" and indices.size <= _FEW:
            return _without(x, sorted({range(n)[index] for index in indices.flat}), axis)
    return tr.compress(x, _kept(x, dropped, axis), axis)


@tr.operation("x")
def _repeat_evenly(x: Tracer, count: int, axis: int | None) -> Tracer:
    x, axis = along(x, axis)
    return repeated(x, as_shape(count)[0], axis, each=True)


@tr.operation("x", "counts")
def _repeat_unevenly(x: Tracer, counts: Tracer, axis: int, total: int) -> Tracer:
    tr.check(counts >= 0, InvalidArgumentError, "repeats may not be negative.")
    partition = tr.Partition.even(x.partition.mesh, (x.partition.axes[axis],), (total,))
    stops = reductions.cumsum(counts, dtype=np.int64)
    return tr.take(x, searchsorted(stops, tr.iota(partition, 0), "right"), axis, "clip")


def repeat(x: Operand, /, repeats: Operand, axis: int | None = None) -> ndarray:
    """Counts that lie on the devices are waited for, as the result's length depends on them."""
    counts = repeats if isinstance(repeats, Array) else np.asarray(repeats)
    if counts.size == 1:
        return _repeat_evenly(x, operator.index(counts.sum().item()), axis)
    x, axis = along(asarray(x), axis)
    total = max(0, int(counts.sum()))
    return _repeat_unevenly(x, broadcast_to(counts, x.shape[axis]), axis, total)


@tr.operation("x")
def diagonal(x: Tracer, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    x = moveaxis(x, some_axes((axis1, axis2), x.ndim), (-2, -1))
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    x = x[..., : min(x.shape[-2:]), :]
    if not x.shape[-2]:
        return tr.reshape(x, x.shape[:-1])
    return tr.take_along_axis(x, positions(x, x.ndim - 2), x.ndim - 1)[..., 0]


@with_out
@tr.operation("x")
def trace(
    x: Tracer,
    /,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: DType = None,
    out: Out = None,
) -> Tracer:
    return reductions.sum(diagonal(x, offset, axis1, axis2), -1, dtype)


@tr.operation("v")
def diag(v: Tracer, k: int = 0) -> Tracer:
    if v.ndim not in (1, 2):
        raise InvalidArgumentError(f"diag takes a vector or a matrix, not shape {v.shape}.")
    if v.ndim == 2:
        return diagonal(v, k)
    column = tr.pad(v, [(max(-k, 0), max(k, 0))], tr.convert(0, v.dtype))[:, None]
    return _keep_band(np.equal, tr.broadcast_to(column, (len(column),) * 2), k)


def _keep_band(compare: np.ufunc, x: Tracer, k: int) -> Tracer:
    if not x.ndim:
        raise InvalidArgumentError("A 0-d array has no triangle.")
    x = tr.broadcast_to(x, x.shape * 2) if x.ndim == 1 else x
    offsets = tr.iota(x.partition, x.ndim - 1) - tr.iota(x.partition, x.ndim - 2)
    return tr.where(tr.elementwise(compare, offsets, k), x, tr.convert(0, x.dtype))


@tr.operation("x")
def tril(x: Tracer, /, k: int = 0) -> Tracer:
    return _keep_band(np.less_equal, x, k)


@tr.operation("x")
def triu(x: Tracer, /, k: int = 0) -> Tracer:
    return _keep_band(np.greater_equal, x, k)


@tr.operation("x", "values")
def _with_diagonal(x: Tracer, values: Tracer) -> Tracer:
    if x.ndim != 2:
        raise InvalidArgumentError(f"fill_diagonal takes a matrix, not shape {x.shape}.")
    rows = positions(x, 0)
    values = tr.take(ravel(values), rows, 0, "wrap") if values.ndim else values
    return tr.where(tr.iota(x.partition, 1) == rows, tr.convert(values, x.dtype), x)


def fill_diagonal(a: ndarray, val: Operand) -> None:
    _writable(a, "fill_diagonal").assign(_with_diagonal(a, val))
