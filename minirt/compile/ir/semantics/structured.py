"""Reductions, indexing, sorting and products."""

import math
import pkgutil
from collections.abc import Sequence

import numpy as np

from minirt.compile.ir.index_maps import Windows
from minirt.compile.ir.semantics.elementwise import widened
from minirt.compile.ir.semantics.instances import Array, Body, Instance
from minirt.compile.ir.values import binary_name

_FOLDS = {
    "add": np.add,
    "multiply": np.multiply,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}


def reduce(given: Instance) -> list[Array]:
    half, axes = len(given.shapes), given.attrs["axes"]
    operands, inits = given.operands[:half], given.operands[half:]
    if fold := _FOLDS.get(binary_name(given.op.regions[0]) or ""):
        x, init = widened(operands[0]), widened(inits[0])
        return [np.asarray(fold.reduce(x, axes, x.dtype, initial=init[()]), inits[0].dtype)]
    (body,), shape = given.bodies, given.shapes[0]
    count = math.prod(operands[0].shape[axis] for axis in axes)
    rows = [
        np.concatenate(
            [
                np.full((1, *shape), init),
                np.moveaxis(x, axes, range(len(axes))).reshape(count, *shape),
            ]
        )
        for x, init in zip(operands, inits, strict=True)
    ]
    while (n := len(rows[0])) > 1:  # fold neighbours, which keeps the order
        folded = body(*(x[: n - 1 : 2] for x in rows), *(x[1::2] for x in rows))
        rows = [np.concatenate([y, x[n - n % 2 :]]) for x, y in zip(rows, folded, strict=True)]
    return [x[0] for x in rows]


def cumulative(given: Instance) -> list[Array]:
    axis, direction = given.attrs["axis"], -1 if given.attrs["reverse"] else 1
    results = [x.copy() for x in given.operands]
    rows = [np.moveaxis(x, axis, 0)[::direction] for x in results]
    if fold := _FOLDS.get(binary_name(given.op.regions[0]) or ""):
        wide = widened(rows[0])
        rows[0][...] = fold.accumulate(wide, 0, wide.dtype)
        return results
    for i in range(1, len(rows[0])):
        totals = given.bodies[0](*(x[i - 1] for x in rows), *(x[i] for x in rows))
        for x, total in zip(rows, totals, strict=True):
            x[i] = total
    return results


def _apply_in_order(
    body: Body, targets: list[Array], places: Array, updates: Sequence[Array]
) -> None:
    """`targets[places[i]] = body(old, updates[i])`. Round n takes each place's nth update."""
    order = np.argsort(places, kind="stable")
    ranks = np.arange(len(order)) - np.searchsorted(places[order], places[order])
    by_rank = order[np.argsort(ranks, kind="stable")]
    for chosen in np.split(by_rank, np.cumsum(np.bincount(ranks))[:-1]):
        where = places[chosen]
        values = body(*(x[where] for x in targets), *(x[chosen] for x in updates))
        for x, value in zip(targets, values, strict=True):
            x[where] = value


def _starts_and_offsets(
    given: Instance, indices: Array, shape: Sequence[int]
) -> list[tuple[Array | int, Array | int]]:
    """For each axis of a gather's or scatter's operand: where the windows start, and the offsets
    within them. Both broadcast to `shape`, that of the result or of the updates."""
    if indices.dtype == np.uint64:
        indices = np.minimum(indices, 2**62)
    indices = np.asarray(indices, np.int64)
    windows, grid = Windows(**given.attrs), np.indices(shape, sparse=True)
    dim = windows.vector_dim
    vectors = indices[None] if dim == indices.ndim else np.moveaxis(indices, dim, 0)
    pairs = zip(windows.indexed_axes, vectors, strict=True)
    starts = {axis: np.expand_dims(start, windows.dims) for axis, start in pairs}
    starts |= {axis: grid[dim] for dim, axis in windows.batching.items()}
    offsets = {axis: grid[dim] for dim, axis in windows.axes.items()}
    return [(starts.get(axis, 0), offsets.get(axis, 0)) for axis in range(given.operands[0].ndim)]


def gather(given: Instance) -> Array:
    (x, indices), (shape,) = given.operands, given.shapes
    if 0 in shape or not x.size:
        return np.zeros(shape, x.dtype)
    parts = zip(_starts_and_offsets(given, indices, shape), x.shape, strict=True)
    index = [np.clip(start, 0, n - np.size(offset)) + offset for (start, offset), n in parts]
    return np.broadcast_to(x[tuple(index)], shape)


def scatter(given: Instance) -> list[Array]:
    count = len(given.shapes)
    operands, (indices, *updates) = given.operands[:count], given.operands[count:]
    shape, whole = updates[0].shape, operands[0].shape
    places, fits = np.zeros(shape, np.int64), np.ones(shape, bool)
    for (start, offset), n in zip(_starts_and_offsets(given, indices, shape), whole, strict=True):
        fits &= (start >= 0) & (start <= n - np.size(offset))
        places = np.asarray(places * n + start + offset)
    results = [x.flatten() for x in operands]
    _apply_in_order(given.bodies[0], results, places[fits], [x[fits] for x in updates])
    return [x.reshape(whole) for x in results]


def _merge_order(precedes: Body, rows: list[Array]) -> Array:
    """The stable order along the last axis. Runs of doubling width are merged: every element
    finds its rank in the neighbouring run by bisection."""
    n = rows[0].shape[-1]
    here = np.arange(n)
    order, width = np.broadcast_to(here, rows[0].shape), 1
    while width < n:
        current = [np.take_along_axis(x, order, -1) for x in rows]
        is_left, other = here // width % 2 == 0, np.minimum((here // width ^ 1) * width, n)
        low, high = (np.broadcast_to(np.minimum(other + k, n), order.shape) for k in (0, width))
        while (is_open := low < high).any():
            middle = (low + high) // 2
            probes = [np.take_along_axis(x, np.minimum(middle, n - 1), -1) for x in current]
            pairs = [
                np.where(side, probe, x)
                for x, probe in zip(current, probes, strict=True)
                for side in (is_left, ~is_left)
            ]
            is_after = precedes(*pairs)[0] == is_left
            low = np.where(is_open & is_after, middle + 1, low)
            high = np.where(is_open & ~is_after, middle, high)
        places = here // (2 * width) * (2 * width) + here % width + low - other
        order = np.take_along_axis(order, np.argsort(places, -1, kind="stable"), -1)
        width *= 2
    return order


def sort(given: Instance) -> list[Array]:
    axis = given.attrs["axis"]
    rows = [np.moveaxis(x, axis, -1) for x in given.operands]
    if given.bodies:
        order = _merge_order(given.bodies[0], rows)
    else:
        order = np.lexsort([widened(x) for x in rows[: given.attrs["num_keys"]]][::-1])
    return [np.moveaxis(np.take_along_axis(x, order, -1), -1, axis) for x in rows]


def dot_general(given: Instance) -> Array:
    stacks = []
    for side, x in enumerate(given.operands):
        summed, batch = given.attrs["contracting"][side], given.attrs["batch"][side]
        free = tuple(axis for axis in range(x.ndim) if axis not in summed + batch)
        groups = (batch, summed, free) if side else (batch, free, summed)
        shape = [math.prod(x.shape[axis] for axis in group) for group in groups]
        stacks.append(widened(x).transpose(sum(groups, ())).reshape(shape))
    left, right = stacks
    given.require(left.shape[::2] == right.shape[:2], "the paired lengths agree")
    return (left @ right).astype(given.op.result.dtype).reshape(given.shapes[0])


def fft(given: Instance) -> Array:
    (x,), lengths, dtype = given.operands, given.attrs["lengths"], given.op.result.dtype
    if not x.size or 0 in given.shapes[0]:
        return np.zeros(given.shapes[0], dtype)
    transform = getattr(np.fft, given.attrs["kind"].lower() + "n")
    return transform(x, lengths, range(-len(lengths), 0)).astype(dtype)


def ufunc(given: Instance) -> list[Array]:
    """A result beyond the ufunc's own comes first, and is the operand that the loop overwrites."""
    function = pkgutil.resolve_name(given.attrs["name"])
    operands = [x.copy() for x in given.operands]
    results = [np.zeros(n, x.dtype) for n, x in zip(given.shapes, given.op.results, strict=True)]
    outputs = tuple(results[-function.nout :])
    function(*operands, out=outputs, signature=tuple(x.dtype for x in (*operands, *outputs)))
    return [*operands[: len(results) - function.nout], *outputs]
