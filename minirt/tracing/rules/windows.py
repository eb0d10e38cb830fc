"""Move elements along one dimension, between the blocks that cut it."""

from collections.abc import Sequence

import numpy as np

from minirt.compile import ir
from minirt.sharding.partition import Integers, Partition
from minirt.tracing.rules.blocks import move_dims, replaced, slice_block
from minirt.tracing.trace import Trace, Tracer, current_trace

Piece = tuple[Integers, Integers]
"""For each receiving block: where its piece starts in the sender's block, and its length."""

MANY_BLOCKS = 32
"""With more, a device's work must follow its partners, and not the number of blocks."""


def window(x: Tracer, dim: int, start: int, lengths: Sequence[int] | Integers) -> Tracer:
    """The elements from `start` along `dim`, cut into blocks of these lengths."""
    trace, partition = current_trace(), x.partition.with_lengths(dim, lengths)
    if partition == x.partition:
        return x
    key = "window", x.value, x.partition, dim, start, partition
    if (known := trace.recall(key)) is not None:
        return Tracer(known, partition)
    wanted = start + partition.edges(dim)
    pieces = neighbour_pieces(x.partition.edges(dim), wanted, is_periodic=False)
    if pieces is not None:
        block = from_neighbours(trace, x, dim, pieces, is_periodic=False)
    else:
        block = _from_any_member(trace, x, dim, wanted)
    return Tracer(trace.remember(key, block), partition)


def sliding_windows(x: Tracer, dim: int, width: int) -> Tracer:
    """Each run of `width` elements along `dim`, on a new last axis. It lies where it starts."""
    trace, count = current_trace(), x.shape[dim] - width + 1
    counts, held = overlaps(x.partition, dim, 0, count), np.array(x.partition.lengths[dim])
    halos, none = np.where(counts > 0, np.maximum(counts + width - 1 - held, 0), 0), 0 * held
    block = x.value
    if (halos[:-1] > held[1:]).any():  # They reach beyond the next block.
        edges = np.full(len(held), 0)
        edges[0] = x.shape[dim]
        return sliding_windows(window(x, dim, 0, edges), dim, width)
    if halos.any():
        pieces = [(none, none), (none, held), (none, halos)]
        block = from_neighbours(trace, x, dim, pieces, is_periodic=False)
    partition = x.partition.with_lengths(dim, counts)
    block = trace.builder.windows(
        block, dim, trace.block_length(partition, dim), trace.integer(width)
    )
    return Tracer(block, Partition.of_dims(trace.mesh, [*partition.dims, ((), (width,))]))


def neighbour_pieces(held: Integers, wanted: Integers, is_periodic: bool) -> list[Piece] | None:
    """What each block needs of the one before it, of itself, and of the one after it.

    `held` and `wanted` are the blocks' edges. None if the three do not suffice.
    """
    total = held[-1]
    before, after = (held[-2] - total, held[1] + total) if is_periodic else (0, total)
    extended, count = np.concatenate([[before], held, [after]]), len(held) - 1
    pieces = []
    for offset in range(3):
        first, last = extended[offset : offset + count], extended[offset + 1 : offset + 1 + count]
        low, high = np.clip(wanted[:-1], first, last), np.clip(wanted[1:], first, last)
        pieces.append((low - first, high - low))
    return pieces if sum(sizes.sum() for _, sizes in pieces) == wanted[-1] - wanted[0] else None


def from_neighbours(
    trace: Trace, x: Tracer, dim: int, pieces: Sequence[Piece], is_periodic: bool
) -> ir.Value:
    b, me = trace.builder, x.partition.block_index(dim)
    before, (starts, sizes), after = pieces
    parts = [slice_block(b, x.value, dim, trace.integer(starts[me]), trace.integer(sizes[me]))]
    # An eager program exchanges both ways if it does at all, so that it serves more shapes.
    both_ways = trace.is_eager and (is_periodic or before[1].any() or after[1].any())
    if both_ways or before[1].any():
        parts.insert(0, _from_neighbour(trace, x, dim, -1, before, is_periodic))
    if both_ways or after[1].any():
        parts.append(_from_neighbour(trace, x, dim, 1, after, is_periodic))
    length = trace.integer((before[1] + sizes + after[1])[me])
    joined = b.concatenate(parts, dim)
    return joined if len(parts) == 1 else with_length(b, joined, dim, length)


def with_length(b: ir.Builder, joined: ir.Value, dim: int, length: ir.Length) -> ir.Value:
    """A concatenation, with a constant for its length where the pieces' add up to one."""
    op, shape = joined.op, replaced(joined.shape, dim, length)
    if op is None or op.name != "concatenate" or not isinstance(length, int):
        return joined
    return b.emit(op.name, op.operands, [ir.Type(joined.dtype, shape)], op.attrs)[0]


def _from_neighbour(
    trace: Trace, x: Tracer, dim: int, offset: int, piece: Piece, is_periodic: bool
) -> ir.Value:
    b, partition, (starts, sizes) = trace.builder, x.partition, piece
    me, count = partition.block_index(dim), len(sizes)
    pairs = [
        (group[(member + offset) % count], group[member])
        for group in trace.group(partition.axes[dim])
        for member in range(count)
        if is_periodic or 0 <= member + offset < count
    ]
    receiver, width = (me - offset) % count, int(sizes.max())
    if trace.is_eager or width > min(partition.lengths[dim]):
        start, size = trace.integer(starts[receiver]), trace.integer(sizes[receiver])
        shape = replaced(x.value.shape, dim, trace.integer(sizes[me]))
        return b.collective_permute(slice_block(b, x.value, dim, start, size), pairs, shape)
    # All send an edge of one width, which is the cheaper collective, and the receiver trims it.
    room = np.roll(partition.lengths[dim], -offset) - width
    sent_from = np.where(sizes > 0, np.minimum(starts, room), room if offset < 0 else 0)
    edge = slice_block(b, x.value, dim, trace.integer(sent_from[receiver]), width)
    skipped = np.where(sizes > 0, starts - sent_from, 0)
    arrived = b.collective_permute(edge, pairs)
    return slice_block(b, arrived, dim, trace.integer(skipped[me]), trace.integer(sizes[me]))


def partners(
    trace: Trace, ranks: Integers, lengths: Integers, starts: Integers, stops: Integers
) -> ir.Value:
    """A table for `exchange`: of these pieces, each device's run from `starts` to `stops`."""
    b = trace.builder
    pieces = b.constant(np.stack([ranks, lengths], axis=1))
    return slice_block(b, pieces, 0, trace.integer(starts), trace.integer(stops - starts))


def _from_any_member(trace: Trace, x: Tracer, dim: int, wanted: Integers) -> ir.Value:
    b, partition, groups = trace.builder, x.partition, trace.group(x.partition.axes[dim])
    held, me = partition.edges(dim), partition.block_index(dim)
    taken = np.clip(held, wanted[0], wanted[-1])
    start = trace.integer((np.clip(wanted[0], held[:-1], held[1:]) - held[:-1])[me])
    part = slice_block(b, x.value, dim, start, trace.integer(np.diff(taken)[me]))
    length = trace.integer(np.diff(wanted)[me])
    if partition.counts[dim] <= MANY_BLOCKS:
        counts = trace.vector(np.diff(np.clip(wanted, held[me, None], held[me + 1, None])))
        rows = b.ragged_all_to_all(move_dims(b, part, [dim], [0]), counts, groups, length)
        return move_dims(b, rows, [0], [dim])
    # Each stretch between two edges, of either kind, is one piece.
    cuts = np.union1d(taken, wanted)
    senders, receivers = (np.searchsorted(e, cuts[:-1], "right") - 1 for e in (taken, wanted))
    sends, receives = (
        partners(trace, others, np.diff(cuts), *np.searchsorted(own, [me, me + 1]))
        for own, others in ((senders, receivers), (receivers, senders))
    )
    return b.exchange(part, sends, receives, groups, replaced(part.shape, dim, length), dim, dim)


def overlaps(partition: Partition, dim: int, start: int, length: int) -> Integers:
    """How much of `[start, start + length)` each block along `dim` holds."""
    bounds = np.clip(partition.edges(dim), start, start + length)
    return bounds[1:] - bounds[:-1]
