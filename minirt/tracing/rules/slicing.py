"""Slices, and the operations that put them together. Elements stay where they lie if they can."""

import copy
from collections.abc import Sequence
from typing import Any

import numpy as np

from minirt.compile import ir
from minirt.errors import InvalidArgumentError
from minirt.sharding.partition import BlockLengths, Integers, Partition, even_lengths
from minirt.tracing.promotion import result_type
from minirt.tracing.rules.alignment import broadcast_blocks, check_broadcasts
from minirt.tracing.rules.blocks import replaced, slice_block
from minirt.tracing.rules.elementwise import convert
from minirt.tracing.rules.resharding import permute_blocks, reshard
from minirt.tracing.rules.windows import (
    from_neighbours,
    neighbour_pieces,
    overlaps,
    window,
    with_length,
)
from minirt.tracing.trace import Tracer, current_trace, lift

EDGE = 16
"""The most elements along a dimension that count as an edge."""


def slice_axis(
    x: Any, axis: int, start: int | None, stop: int | None, step: int | None = 1
) -> Tracer:
    x = lift(x)
    return slice_range(x, axis, range(x.shape[axis])[start:stop:step])


def slice_ranges(x: Tracer, ranges: Sequence[range]) -> Tracer:
    result = x
    for dim, picked in enumerate(ranges):
        result = slice_range(result, dim, picked)
    if result is not x and all(picked and picked.step == 1 for picked in ranges):
        result.sliced_from = copy.copy(x), [picked.start for picked in ranges]
    return result


def unmoved(x: Tracer) -> Tracer:
    """If `x` is a slice, with its elements where they lay. So it can be written back for free."""
    if x.sliced_from is None:
        return x
    (whole, starts), partition = x.sliced_from, x.partition
    for dim, start in enumerate(starts):
        partition = partition.with_lengths(dim, overlaps(whole.partition, dim, start, x.shape[dim]))
    return reshard(x, partition)


def slice_range(x: Tracer, dim: int, picked: range) -> Tracer:
    trace, length = current_trace(), x.shape[dim]
    if picked.step < 0:
        return flip(slice_range(x, dim, picked[::-1]), dim)
    if len(picked) == length:
        return x
    trimmed = length - len(picked)
    if not trace.is_eager and picked.step == 1 and trimmed <= min(EDGE, length // 2):
        # A stencil's shifted slices all lie as the middle one does. So each exchanges one
        # edge of the array itself, and the arithmetic on them exchanges nothing.
        middle = length // 2 - len(picked) // 2
        return window(x, dim, picked.start, overlaps(x.partition, dim, middle, len(picked)))
    partition, starts = _locate(x.partition, dim, picked)
    step = 1 if picked.step == 1 else trace.integer(min(picked.step, length))
    size = trace.block_length(partition, dim)
    return Tracer(
        slice_block(trace.builder, x.value, dim, trace.integer(starts), size, step), partition
    )


def _locate(partition: Partition, dim: int, picked: range) -> tuple[Partition, Integers]:
    """The partition of ascending indices where they lie, and each device's first in its block."""
    edges = partition.edges(dim)
    start, step = (picked.start if picked else 0), (picked.step if len(picked) > 1 else 1)
    passed = np.clip(-((start - edges) // step), 0, len(picked))
    sizes = np.diff(passed)
    starts = np.where(sizes > 0, start + passed[:-1] * step - edges[:-1], 0)
    return partition.with_lengths(dim, sizes), starts[partition.block_index(dim)]


def flip(x: Any, axis: int) -> Tracer:
    x, trace = lift(x), current_trace()
    x = Tracer(trace.builder.reverse(x.value, [axis]), x.partition)
    if not x.partition.is_sharded(axis):
        return x
    groups = trace.group(x.partition.axes[axis])
    partition = x.partition.with_lengths(axis, x.partition.lengths[axis][::-1])
    return permute_blocks(x, axis, partition, groups, tuple(group[::-1] for group in groups))


def roll(x: Any, shift: int, axis: int) -> Tracer:
    x, trace = lift(x), current_trace()
    partition, length = x.partition, x.shape[axis]
    shift = shift % length if length else 0
    if not shift:
        return x
    if partition.is_sharded(axis):
        key = "roll", x.value, partition, axis, shift
        if (known := trace.recall(key)) is not None:
            return Tracer(known, partition)
        edges = partition.edges(axis)
        nearest = shift if 2 * shift <= length else shift - length
        if pieces := neighbour_pieces(edges, edges - nearest, is_periodic=True):
            block = from_neighbours(trace, x, axis, pieces, is_periodic=True)
            return Tracer(trace.remember(key, block), partition)
    tail = window(x, axis, length - shift, overlaps(partition, axis, 0, shift))
    head = window(x, axis, 0, overlaps(partition, axis, shift, length - shift))
    return _joined([tail, head], axis, partition)


def _joined(parts: Sequence[Tracer], dim: int, partition: Partition) -> Tracer:
    trace = current_trace()
    block = trace.builder.concatenate([part.value for part in parts], dim)
    if not trace.is_eager:
        block = with_length(trace.builder, block, dim, trace.block_length(partition, dim))
    return Tracer(block, partition)


def _widened(along: BlockLengths, before: int, after: int) -> BlockLengths:
    lengths = list(along)
    lengths[0] += before
    lengths[-1] += after
    return tuple(lengths)


def pad(x: Any, widths: Sequence[tuple[int, int]], value: Any) -> Tracer:
    """The first and last blocks grow."""
    x, trace = lift(x), current_trace()
    partition = x.partition
    low: list[ir.Length] = []
    high: list[ir.Length] = []
    for dim, (before, after) in enumerate(widths):
        me, lengths = partition.block_index(dim), partition.lengths[dim]
        low.append(before and trace.integer(before * (me == 0)))
        high.append(after and trace.integer(after * (me == len(lengths) - 1)))
        partition = partition.with_lengths(dim, _widened(lengths, before, after))
    return Tracer(trace.builder.pad(x.value, convert(value, x.dtype).value, low, high), partition)


def concatenate(operands: Sequence[Any], axis: int) -> Tracer:
    """The result is sharded as the largest sharded operand is."""
    xs = [*map(lift, operands)]
    if len({(x.ndim, replaced(x.shape, axis, 0)) for x in xs}) != 1:
        raise InvalidArgumentError(
            f"Arrays of shapes {[x.shape for x in xs]} cannot be joined along axis {axis}: all "
            "their other lengths must be equal."
        )
    dtype = result_type(*xs)
    xs = [convert(x, dtype) for x in xs]
    starts = np.cumsum([0, *(x.shape[axis] for x in xs)]).tolist()
    main = max(range(len(xs)), key=lambda i: (bool(xs[i].partition.used_axes), xs[i].shape[axis]))
    partition, before, after = xs[main].partition, starts[main], starts[-1] - starts[main + 1]
    lengths = _widened(partition.lengths[axis], before, after)
    even = even_lengths(partition.mesh, partition.axes[axis], starts[-1])
    is_edge = before + after <= min(EDGE, xs[main].shape[axis] // 2)
    partition = partition.with_lengths(
        axis, lengths if is_edge or 4 * max(lengths) <= 5 * max(even) else even
    )
    parts = [
        reshard(x, partition.with_lengths(axis, overlaps(partition, axis, start, x.shape[axis])))
        for x, start in zip(xs, starts, strict=False)
    ]
    return _joined(parts, axis, partition)


def update_ranges(x: Tracer, update: Tracer, ranges: Sequence[range]) -> Tracer:
    """`x` with `update`, which is broadcast, at these indices along each dimension."""
    trace, update = current_trace(), convert(update, x.dtype)
    check_broadcasts(update.shape, [*map(len, ranges)])
    for dim in range(-update.ndim, 0):
        if ranges[dim].step < 0 and update.shape[dim] > 1:
            update = flip(update, dim + update.ndim)
    if not x.partition.used_axes and update.partition.used_axes and 2 * update.size >= x.size:
        # Rather than gather most of the array on each device, shard it as the update is.
        axes = ((),) * (x.ndim - update.ndim) + update.partition.axes
        x = reshard(x, Partition.even(trace.mesh, axes, x.shape))
    region = x.partition
    starts: list[ir.Length] = []
    steps: list[ir.Length] = []
    for dim, picked in enumerate(ranges):
        picked = picked[::-1] if picked.step < 0 else picked
        region, first = _locate(region, dim, picked)
        starts.append(0 if len(picked) == x.shape[dim] else trace.integer(first))
        steps.append(1 if picked.step == 1 or len(picked) < 2 else trace.integer(picked.step))
    [block] = broadcast_blocks([update], region)
    if region.shape != x.shape:
        block = trace.builder.update_slice(x.value, block, starts, steps)
    return Tracer(block, x.partition)
