"""Change an array's partition inside a program, by slices, gathers and all-to-alls."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minirt.compile import ir
from minirt.errors import InternalError
from minirt.sharding.partition import (
    Axes,
    BlockLengths,
    Integers,
    Partition,
    even_lengths,
    group_size,
)
from minirt.tracing.rules.blocks import move_dims, replaced, slice_block
from minirt.tracing.rules.windows import MANY_BLOCKS, partners, window
from minirt.tracing.trace import Trace, Tracer, current_trace, lift

_LEAST_ROUTED = 2**16
"""From so many elements on, more exchanges are better than the memory that a gather takes."""


def reshard(x: Any, partition: Partition) -> Tracer:
    """`x` in `partition`, which has its shape."""
    x, trace = lift(x), current_trace()
    if x.partition == partition:
        return x
    if x.shape != partition.shape:
        raise InternalError(
            f"An array of shape {x.shape} cannot take a partition of {partition.shape}."
        )
    if (source := x.unplaced) is not None:
        return Tracer(source, partition, x.dtype)
    key = "reshard", x.value, x.partition, partition
    if (known := trace.recall(key)) is not None:
        return Tracer(known, partition)
    starts: Sequence[int] = [0] * x.ndim
    if x.sliced_from and x.partition.axes == partition.axes:
        x, starts = x.sliced_from  # The slice may have moved an edge, which need not move back.
    while x.partition.axes != partition.axes:
        x = _step_towards(x, partition)
    for dim, lengths in enumerate(partition.lengths):
        x = window(x, dim, starts[dim], lengths)
    return Tracer(trace.remember(key, x.value), partition)


def replicate(x: Any, axes: Iterable[int] | None = None) -> Tracer:
    """`x` with these dimensions, or all, whole on each device."""
    x = lift(x)
    partition = x.partition
    for dim in range(x.ndim) if axes is None else axes:
        partition = partition.whole(dim)
    return reshard(x, partition)


def unshard_axis(x: Any, axis: int) -> Tracer:
    """`x` with `axis` whole. The mesh axes that cut it go to the dimension with longest blocks."""
    x = lift(x)
    partition, others = x.partition, [dim for dim in range(x.ndim) if dim != axis]
    if not partition.is_sharded(axis) or not others:
        return replicate(x, [axis])
    dim = max(others, key=lambda dim: max(partition.lengths[dim]))
    return reshard(x, with_axes_moved(partition, axis, dim))


def with_axes_moved(partition: Partition, source: int, target: int) -> Partition:
    axes = partition.axes[target] + partition.axes[source]
    lengths = even_lengths(partition.mesh, axes, partition.shape[target])
    return partition.whole(source).with_dim(target, axes, lengths)


def _step_towards(x: Tracer, goal: Partition) -> Tracer:
    """Take the cheapest step that helps: a slice, then an all-to-all, then a gather."""
    have, used = x.partition.axes, x.partition.used_axes
    kept = [_common_prefix(a, b) for a, b in zip(have, goal.axes, strict=True)]
    surplus = {dim: axes[kept[dim] :] for dim, axes in enumerate(have) if axes[kept[dim] :]}
    missing = {
        dim: axes[kept[dim] :]
        for dim, axes in enumerate(goal.axes)
        if axes[kept[dim] :] and dim not in surplus
    }
    for dim, axes in missing.items():
        count = next((i for i, name in enumerate(axes) if name in used), len(axes))
        if count:
            return _split(x, dim, axes[:count], goal)
    for target, axes in missing.items():
        for source, spare in surplus.items():
            if axes[0] in spare:
                moved = spare[spare.index(axes[0]) :]
                if axes[: len(moved)] == moved:
                    return _move(x, source, target, moved, goal)
    if not goal.used_axes.isdisjoint(used) and len(surplus) == 1 and not missing:
        [dim] = surplus
        if sorted(have[dim]) == sorted(goal.axes[dim]):
            return _renumber(x, dim, goal.axes[dim])
    if used == goal.used_axes and x.size >= _LEAST_ROUTED:
        return _through_one_dim(x, goal)
    dim = min(surplus, key=lambda dim: surplus[dim][-1] in goal.used_axes)
    is_unwanted = goal.used_axes.isdisjoint(surplus[dim])
    return _gather(x, dim, surplus[dim] if is_unwanted else surplus[dim][-1:])


def _through_one_dim(x: Tracer, goal: Partition) -> Tracer:
    """Rearrange the mesh axes with no gather: all go to the longest dimension, and from there."""
    dim = int(np.argmax(x.shape))
    others = [other for other in range(x.ndim) if other != dim]
    for other in others:
        if axes := x.partition.axes[other]:
            x = _move(x, other, dim, axes, with_axes_moved(x.partition, other, dim))
    order = sum((goal.axes[other] for other in others), goal.axes[dim])
    x = x if x.partition.axes[dim] == order else _renumber(x, dim, order)
    for other in reversed(others):
        x = _move(x, dim, other, goal.axes[other], goal) if goal.axes[other] else x
    return x


def _common_prefix(a: Axes, b: Axes) -> int:
    return next(
        (i for i, (p, q) in enumerate(zip(a, b, strict=False)) if p != q), min(len(a), len(b))
    )


def _coarsened(lengths: BlockLengths, count: int) -> Integers:
    """The lengths of `count` runs of blocks."""
    return np.array(lengths, np.int64).reshape(count, -1).sum(axis=1)


def _refinement(x: Tracer, dim: int, added: Axes, goal: Partition) -> tuple[Tracer, Partition]:
    """`x` with its blocks along `dim` made of whole blocks of the goal, and its finer partition."""
    x = window(x, dim, 0, _coarsened(goal.lengths[dim], len(x.partition.lengths[dim])))
    axes = x.partition.axes[dim] + added
    return x, x.partition.with_dim(
        dim, axes, _coarsened(goal.lengths[dim], group_size(goal.mesh, axes))
    )


def _split(x: Tracer, dim: int, added: Axes, goal: Partition) -> Tracer:
    trace = current_trace()
    x, partition = _refinement(x, dim, added, goal)
    if group_size(trace.mesh, added) == 1:
        return Tracer(x.value, partition)
    start = trace.integer(partition.starts(dim) - x.partition.starts(dim))
    block = slice_block(trace.builder, x.value, dim, start, trace.block_length(partition, dim))
    return Tracer(block, partition)


def _without_axes(partition: Partition, dim: int, removed: Axes) -> Partition:
    axes = partition.axes[dim][: -len(removed)]
    return partition.with_dim(
        dim, axes, _coarsened(partition.lengths[dim], group_size(partition.mesh, axes))
    )


def _gather(x: Tracer, dim: int, removed: Axes) -> Tracer:
    trace, partition = current_trace(), _without_axes(x.partition, dim, removed)
    if group_size(trace.mesh, removed) == 1:
        return Tracer(x.value, partition)
    length = trace.block_length(partition, dim)
    return Tracer(trace.builder.all_gather(x.value, dim, trace.group(removed), length), partition)


def _renumber(x: Tracer, dim: int, axes: Axes) -> Tracer:
    """The same blocks, cut by the same mesh axes in another order."""
    partition = x.partition.with_dim(dim, axes, x.partition.lengths[dim])
    trace = current_trace()
    return permute_blocks(x, dim, partition, trace.group(x.partition.axes[dim]), trace.group(axes))


def permute_blocks(
    x: Tracer, dim: int, partition: Partition, sources: ir.Groups, targets: ir.Groups
) -> Tracer:
    trace = current_trace()
    pairs = np.stack([np.ravel(sources), np.ravel(targets)], axis=1)
    shape = list(x.value.shape)
    shape[dim] = trace.block_length(partition, dim)
    return Tracer(
        trace.builder.collective_permute(x.value, pairs.tolist(), tuple(shape)), partition
    )


def _move(x: Tracer, source: int, target: int, moved: Axes, goal: Partition) -> Tracer:
    """An all-to-all, after which the last mesh axes of `source` cut `target`."""
    trace = current_trace()
    x, split = _refinement(x, target, moved, goal)
    b, partition = trace.builder, _without_axes(split, source, moved)
    members, groups = group_size(trace.mesh, moved), trace.group(moved)
    if members == 1:
        return Tracer(x.value, partition)
    # The lengths of each group's blocks, along `source` now and along `target` after.
    held = np.reshape(x.partition.lengths[source], (-1, members))
    wanted = np.reshape(partition.lengths[target], (-1, members))
    if not trace.is_eager and np.ptp(held) == 0 == np.ptp(wanted):
        return Tracer(b.all_to_all(x.value, target, source, groups), partition)
    held_row, wanted_row = partition.block_index(source), x.partition.block_index(target)
    given, mine = x.partition.sizes(source), partition.sizes(target)
    if members > MANY_BLOCKS:
        sends = _filled_blocks(trace, wanted, wanted_row, given > 0)
        receives = _filled_blocks(trace, held, held_row, mine > 0)
        shape = replaced(x.value.shape, source, trace.block_length(partition, source))
        shape = replaced(shape, target, trace.integer(mine))
        block = b.exchange(x.value, sends, receives, groups, shape, target, source)
        return Tracer(block, partition)
    front = move_dims(b, x.value, [target, source], [0, 1])
    rows = b.ragged_all_to_all(
        b.reshape(front, (b.size_mul(*front.shape[:2]), *front.shape[2:])),
        trace.vector(wanted[wanted_row] * given[:, None]),
        groups,
        trace.integer(mine * partition.sizes(source)),
    )
    block = _join(trace, rows, mine, held[held_row])
    return Tracer(move_dims(b, block, [0, 1], [target, source]), partition)


def _filled_blocks(trace: Trace, lengths: Integers, row: Integers, takes_part: Any) -> ir.Value:
    """As partners, the blocks in each device's `row` of `lengths` that are not empty."""
    rows, ranks = np.nonzero(lengths)
    starts, stops = np.searchsorted(rows, [row, row + takes_part])
    return partners(trace, ranks, lengths[rows, ranks], starts, stops)


def _join(trace: Trace, rows: ir.Value, heights: Integers, widths: Integers) -> ir.Value:
    """Side by side, the senders' matrices whose elements follow each other in `rows`."""
    b, height, pieces = trace.builder, trace.integer(heights), []
    for edge, width in zip((widths.cumsum(axis=1) - widths).T, widths.T, strict=True):
        start, size = trace.integer(edge * heights), trace.integer(width * heights)
        shape = height, trace.integer(width), *rows.shape[1:]
        pieces.append(b.reshape(slice_block(b, rows, 0, start, size), shape))
    return b.concatenate(pieces, 1)
