"""Changing the shape of an array, or the order of its axes or elements."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minirt import tracing as tr
from minirt.errors import InvalidArgumentError
from minirt.numpy.arguments import (
    Axes,
    Operand,
    ShapeLike,
    as_shape,
    choice,
    integers,
    one_axis,
    some_axes,
)
from minirt.numpy.dispatch import public
from minirt.tracing import Tracer

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "broadcast_arrays", "broadcast_to", "expand_dims",
    "flip", "fliplr", "flipud", "matrix_transpose", "moveaxis", "permute_dims", "ravel", "reshape",
    "roll", "rot90", "squeeze", "swapaxes", "tile", "transpose",
]  # fmt: skip


@public("x")
def reshape(
    x: Tracer, /, shape: ShapeLike, order: str = "C", *, copy: bool | None = None
) -> Tracer:
    """The same elements in another shape, of which one length may be -1. Elements move between
    devices only if the blocks do not line up."""
    choice("order", "C" if order is None else order, "CFAK")
    wanted = lengths = integers(shape)
    known = math.prod(n for n in lengths if n >= 0)
    if sum(n < 0 for n in lengths) == 1 and known:
        lengths = tuple(x.size // known if n < 0 else n for n in lengths)
    if min(lengths, default=0) < 0 or math.prod(lengths) != x.size:
        raise InvalidArgumentError(f"An array of shape {x.shape} cannot be reshaped to {wanted}.")
    if order == "F":
        return transpose(tr.reshape(transpose(x), lengths[::-1]))
    return tr.reshape(x, lengths)


@public("a")
def ravel(a: Tracer, order: str = "C") -> Tracer:
    """The elements as a vector, as by `reshape`."""
    return reshape(a, (a.size,), order)


def along(x: Operand, axis: int | None) -> tuple[Operand, int]:
    """The array and axis to work on, where no axis means the flattened array."""
    return (ravel(x), 0) if axis is None else (x, one_axis(axis, x.ndim))


@public("x")
def transpose(x: Tracer, /, axes: Axes = None) -> Tracer:
    """The axes in the order `axes`, or reversed. Each axis keeps its sharding."""
    order = some_axes(axes, x.ndim)[:: -1 if axes is None else 1]
    if len(order) != x.ndim:
        raise InvalidArgumentError(f"axes is {axes}, but the array has {x.ndim} dimension(s).")
    return tr.transpose(x, order)


permute_dims = transpose


@public("a")
def swapaxes(a: Tracer, axis1: int, axis2: int) -> Tracer:
    """`a` with two axes exchanged. Each keeps its sharding."""
    order, first, second = list(range(a.ndim)), one_axis(axis1, a.ndim), one_axis(axis2, a.ndim)
    order[first], order[second] = second, first
    return tr.transpose(a, tuple(order))


@public("x")
def matrix_transpose(x: Tracer, /) -> Tracer:
    """`x` with its last two axes exchanged. Each keeps its sharding."""
    if x.ndim < 2:
        raise InvalidArgumentError(f"An array of shape {x.shape} holds no matrix to transpose.")
    return swapaxes(x, -1, -2)


@public("x")
def moveaxis(x: Tracer, /, source: ShapeLike, destination: ShapeLike) -> Tracer:
    """`x` with the axes `source` at the places `destination`. Each keeps its sharding."""
    sources, destinations = some_axes(source, x.ndim), some_axes(destination, x.ndim)
    if len(sources) != len(destinations):
        raise InvalidArgumentError(f"Axes {source} cannot move to {destination}: give as many.")
    order = [dim for dim in range(x.ndim) if dim not in sources]
    for to, dim in sorted(zip(destinations, sources, strict=True)):
        order.insert(to, dim)
    return tr.transpose(x, tuple(order))


@public("x")
def expand_dims(x: Tracer, /, axis: ShapeLike = 0) -> Tracer:
    """`x` with new axes of length 1 at `axis`."""
    rank, lengths = x.ndim + len(integers(axis)), iter(x.shape)
    new = some_axes(axis, rank)
    return tr.reshape(x, tuple(1 if dim in new else next(lengths) for dim in range(rank)))


@public("x")
def squeeze(x: Tracer, /, axis: Axes = None) -> Tracer:
    """`x` without the given axes of length 1, or without all such axes."""
    dropped = [dim for dim in some_axes(axis, x.ndim) if axis is not None or x.shape[dim] == 1]
    if any(x.shape[dim] != 1 for dim in dropped):
        raise InvalidArgumentError(f"Axis {axis} of shape {x.shape} does not have length 1.")
    return tr.reshape(x, tuple(n for dim, n in enumerate(x.shape) if dim not in dropped))


def with_rank(x: Tracer, rank: int) -> Tracer:
    """`x` with leading axes of length 1, if it has fewer than `rank`."""
    return tr.reshape(x, (1,) * (rank - x.ndim) + x.shape)


def _one_or_all(arrays: Sequence[Tracer]) -> Tracer | tuple[Tracer, ...]:
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


@public("*arrays")
def atleast_1d(*arrays: Tracer) -> Tracer | tuple[Tracer, ...]:
    """Each array, with a scalar as a vector of one element."""
    return _one_or_all([with_rank(x, 1) for x in arrays])


@public("*arrays")
def atleast_2d(*arrays: Tracer) -> Tracer | tuple[Tracer, ...]:
    """Each array, with leading axes of length 1 if it has fewer than two."""
    return _one_or_all([with_rank(x, 2) for x in arrays])


@public("*arrays")
def atleast_3d(*arrays: Tracer) -> Tracer | tuple[Tracer, ...]:
    """Each array as by `atleast_2d`, with a last axis of length 1 if it has fewer than three."""
    return _one_or_all([x if x.ndim > 2 else with_rank(x, 2)[..., None] for x in arrays])


@public("x")
def broadcast_to(x: Tracer, /, shape: ShapeLike) -> Tracer:
    """`x` stretched to `shape`. Its own axes keep their sharding, and new ones have none."""
    return tr.broadcast_to(x, as_shape(shape))


@public("*arrays")
def broadcast_arrays(*arrays: Tracer) -> list[Tracer]:
    """Each array stretched to the shape that they have together."""
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return [tr.broadcast_to(x, shape) for x in arrays]


@public("x")
def tile(x: Tracer, /, reps: ShapeLike) -> Tracer:
    """The whole array, repeated `reps` times along each axis."""
    reps = as_shape(reps)
    x = with_rank(x, len(reps))
    for axis, count in enumerate(reps, x.ndim - len(reps)):
        x = repeated(x, count, axis, each=False)
    return x


def repeated(x: Tracer, count: int, axis: int, *, each: bool) -> Tracer:
    """`count` copies along `axis`: of each element in turn, or of the whole line."""
    if count == 1:
        return x
    before, n, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    copies = (*before, n, count, *after) if each else (*before, count, n, *after)
    spread = tr.broadcast_to(expand_dims(x, axis + each), copies)
    return tr.reshape(spread, (*before, n * count, *after))


@public("x")
def flip(x: Tracer, /, axis: Axes = None) -> Tracer:
    """`x` reversed along `axis`, or along all. Along a sharded axis, blocks change places."""
    for dim in some_axes(axis, x.ndim):
        x = tr.flip(x, dim)
    return x


@public("m")
def flipud(m: Tracer) -> Tracer:
    """`flip` along the first axis."""
    return flip(m, 0)


@public("m")
def fliplr(m: Tracer) -> Tracer:
    """`flip` along the second axis."""
    return flip(m, 1)


@public("m")
def rot90(m: Tracer, k: int = 1, axes: Sequence[int] = (0, 1)) -> Tracer:
    """`m` turned by `k` quarters, from the first of `axes` towards the second."""
    first, second = some_axes(axes, m.ndim)
    flipped = flip(m, [(), (second,), (first, second), (first,)][k % 4])
    return swapaxes(flipped, first, second) if k % 2 else flipped


@public("x")
def roll(x: Tracer, /, shift: ShapeLike, axis: Axes = None) -> Tracer:
    """`x` shifted cyclically along `axis`. Along a sharded axis, devices exchange the edges of
    their blocks."""
    if axis is None:
        rolled = tr.reshape(tr.roll(ravel(x), sum(integers(shift)), 0), x.shape)
        return tr.reshard(rolled, x.partition)
    dims = normalize_axis_tuple(axis, x.ndim, allow_duplicate=True)
    for step, dim in np.broadcast(integers(shift), dims):
        x = tr.roll(x, int(step), int(dim))
    return x
