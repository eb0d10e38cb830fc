"""Choosing elements: by index, by mask, or by their place in a matrix."""

from __future__ import annotations

import itertools
import math
import operator
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.core.stores import with_stores_read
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
)
from minirt.numpy.conversion import asarray
from minirt.numpy.dispatch import public
from minirt.numpy.fallback import NotBuiltError
from minirt.numpy.joining import stack
from minirt.numpy.shapes import along, broadcast_to, moveaxis, ravel, repeated
from minirt.numpy.sorting import searchsorted
from minirt.numpy.ufuncs import choose_where, overlaid
from minirt.tracing import Tracer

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


@public("x", "indices")
def take(
    x: Tracer, indices: Tracer, axis: int | None = None, out: Out = None, mode: str = "raise"
) -> Tracer:
    """The slices at `indices` along `axis`. Along a sharded axis, each index travels to the device
    that owns it."""
    choice("mode", mode, ("raise", "clip", "wrap"))
    x, axis = along(x, axis)
    return tr.take(x, _as_indices(indices), axis, mode)


@public("x", "indices")
def take_along_axis(x: Tracer, indices: Tracer, /, axis: int | None = -1) -> Tracer:
    """For each line along `axis`, the elements at that line of `indices`, fetched as `take`
    does."""
    x, axis = along(x, axis)
    return tr.take_along_axis(x, _as_indices(indices), axis)


def _writable(x: Operand, function: str) -> Array:
    if not isinstance(x, Array):
        raise ArgumentTypeError(
            f"{function} writes to a minirt.numpy.ndarray, and got a {type(x).__name__}."
        )
    return x


@tr.operation("x", "indices", "values")
def _put(x: Tracer, indices: Tracer, values: Tracer) -> Tracer:
    indices, values = ravel(_as_indices(indices)), ravel(values)
    if not values.size:
        return x
    if len(values) not in (1, len(indices)):
        values = tr.take(values, positions(indices, 0), 0, "wrap")
    return tr.reshard(tr.reshape(tr.scatter(ravel(x), indices, values, 0), x.shape), x.partition)


@public()
def put(a: Array, ind: Operand, v: Operand) -> None:
    """Assign `v`, repeated as needed, at the flat indices `ind`. Values travel to their owners."""
    _writable(a, "put").assign(_put(a, ind, v))


@tr.operation("x", "indices", "values")
def _put_along_axis(x: Tracer, indices: Tracer, values: Tracer, axis: int) -> Tracer:
    axis = one_axis(axis, x.ndim)
    key = tuple(indices if dim == axis else positions(x, dim) for dim in range(x.ndim))
    return x.at[key].set(values)


@public()
def put_along_axis(arr: Array, indices: Operand, values: Operand, axis: int | None) -> None:
    """Assign `values` in each line along `axis`, at that line of `indices`."""
    if axis is None:
        if np.ndim(indices) != 1:
            raise InvalidArgumentError("With no axis, indices must be a vector.")
        return put(arr, indices, values)
    return _writable(arr, "put_along_axis").assign(_put_along_axis(arr, indices, values, axis))


@public()
def copyto(dst: Any, src: Operand, casting: str = "same_kind", where: Operand = True) -> None:
    """Assign `src` to `dst` where `where` holds. `dst` keeps its sharding, and may be NumPy's
    array."""
    if isinstance(dst, np.ndarray):  # An explicit read.
        src = np.asarray(with_stores_read(src))
        np.copyto(dst, src, casting, np.asarray(where))  # type: ignore[arg-type]
    else:
        store(dst, overlaid(where, src, _writable(dst, "copyto"), casting))


@public()
def where(condition: Operand, x1: Operand = ..., x2: Operand = ..., /) -> Array | tuple[Array, ...]:
    """`x1` where `condition` holds, and `x2` elsewhere. With the condition alone, it is
    `nonzero`."""
    if (x1 is ...) != (x2 is ...):
        raise InvalidArgumentError("where takes a condition alone, or with two values.")
    if x1 is None or x2 is None:
        raise NotBuiltError("None")
    return nonzero(condition) if x1 is ... else choose_where(condition, x1, x2)


@tr.operation("x")
def _flat_mask(x: Tracer) -> Tracer:
    return ravel(tr.convert(x, bool))


@public()
def flatnonzero(a: Operand) -> Array:
    """The flat indices of the elements that are not 0, as `nonzero` finds them."""
    return tr.flatnonzero(_flat_mask(a))


@public("indices")
def unravel_index(indices: Tracer, shape: ShapeLike) -> tuple[Tracer, ...]:
    """Flat indices into `shape`, as an index for each axis."""
    shape, indices = as_shape(shape), tr.convert(_as_indices(indices), np.int64)
    fits = (indices >= 0) & (indices < math.prod(shape))
    tr.check(fits, InvalidArgumentError, "An index given to unravel_index is outside the shape.")
    return tuple(indices // math.prod(shape[dim + 1 :]) % n for dim, n in enumerate(shape))


@public()
def nonzero(x: Operand, /) -> tuple[Array, ...]:
    """For each axis, the indices of the elements that are not 0. They stay on their devices, so the
    blocks may be uneven, and `jit` cannot trace it."""
    x = asarray(x)
    if not x.ndim:
        raise InvalidArgumentError("A 0-d array has no indices. Use atleast_1d(x).nonzero().")
    return (flatnonzero(x),) if x.ndim == 1 else unravel_index(flatnonzero(x), x.shape)


@public()
def argwhere(a: Operand) -> Array:
    """The indices that `nonzero` finds, with a row for each element."""
    return stack(nonzero(a), 1) if np.ndim(a) else flatnonzero(a)[:, None][:, :0]


@public()
def compress(condition: Operand, a: Operand, axis: int | None = None, out: Out = None) -> Array:
    """The slices along `axis` where `condition` holds. They stay on their devices, and `jit` cannot
    trace it."""
    x, axis = along(asarray(a), axis)
    mask = _flat_mask(condition)
    if len(mask) != x.shape[axis]:
        return take(x, tr.flatnonzero(mask), axis, out)
    return store(out, tr.compress(x, mask, axis))


@public()
def extract(condition: Operand, arr: Operand) -> Array:
    """The elements where `condition` holds, as `compress` of the flattened array."""
    return compress(condition, arr)


@tr.operation("x", "dropped")
def _kept(x: Tracer, dropped: Tracer, axis: int) -> Tracer:
    if dropped.dtype == bool:
        if dropped.shape != (x.shape[axis],):
            raise InvalidArgumentError(f"A mask of shape {dropped.shape} does not fit axis {axis}.")
        return ~dropped
    return tr.scatter(
        tr.full(x.partition.select([axis]), True, bool), _as_indices(dropped), False, 0
    )


@tr.operation("x")
def _without(x: Tracer, dropped: list[int], axis: int) -> Tracer:
    gaps = itertools.pairwise([-1, *dropped, x.shape[axis]])
    return tr.concatenate([tr.slice_axis(x, axis, low + 1, high) for low, high in gaps], axis)


@public()
def delete(arr: Operand, obj: Operand, axis: int | None = None) -> Array:
    """`arr` without the slices at `obj` along `axis`. `jit` can trace up to 16 fixed indices."""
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


@public()
def repeat(x: Operand, /, repeats: Operand, axis: int | None = None) -> Array:
    """Each slice along `axis`, `repeats` times over. Counts that lie on the devices are waited for,
    as the result's length depends on them."""
    counts = repeats if isinstance(repeats, Array) else np.asarray(repeats)
    if counts.size == 1:
        return _repeat_evenly(x, operator.index(counts.sum().item()), axis)
    x, axis = along(asarray(x), axis)
    total = max(0, int(counts.sum()))
    return _repeat_unevenly(x, broadcast_to(counts, x.shape[axis]), axis, total)


@public("x")
def diagonal(x: Tracer, /, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Tracer:
    """The diagonal `offset` of the matrices in two axes, as the last axis."""
    x = moveaxis(x, some_axes((axis1, axis2), x.ndim), (-2, -1))
    x = x[..., max(-offset, 0) :, max(offset, 0) :]
    x = x[..., : min(x.shape[-2:]), :]
    if not x.shape[-2]:
        return tr.reshape(x, x.shape[:-1])
    return tr.take_along_axis(x, positions(x, x.ndim - 2), x.ndim - 1)[..., 0]


@public("x")
def trace(
    x: Tracer,
    /,
    offset: int = 0,
    axis1: int = 0,
    axis2: int = 1,
    dtype: DType = None,
    out: Out = None,
) -> Tracer:
    """The sum of `diagonal`. Along a sharded axis, devices add partial sums."""
    return reductions.sum(diagonal(x, offset, axis1, axis2), -1, dtype)


@public("v")
def diag(v: Tracer, k: int = 0) -> Tracer:
    """A matrix's diagonal `k`, or the matrix that has a vector there and zeros elsewhere."""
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


@public("x")
def tril(x: Tracer, /, k: int = 0) -> Tracer:
    """`x` with zeros above diagonal `k`. Nothing moves between devices."""
    return _keep_band(np.less_equal, x, k)


@public("x")
def triu(x: Tracer, /, k: int = 0) -> Tracer:
    """`x` with zeros below diagonal `k`. Nothing moves between devices."""
    return _keep_band(np.greater_equal, x, k)


@tr.operation("x", "values")
def _with_diagonal(x: Tracer, values: Tracer) -> Tracer:
    if x.ndim != 2:
        raise InvalidArgumentError(f"fill_diagonal takes a matrix, not shape {x.shape}.")
    rows = positions(x, 0)
    values = tr.take(ravel(values), rows, 0, "wrap") if values.ndim else values
    return tr.where(tr.iota(x.partition, 1) == rows, tr.convert(values, x.dtype), x)


@public()
def fill_diagonal(a: Array, val: Operand) -> None:
    """Assign `val`, repeated as needed, to the diagonal. Each device writes its own part."""
    _writable(a, "fill_diagonal").assign(_with_diagonal(a, val))
