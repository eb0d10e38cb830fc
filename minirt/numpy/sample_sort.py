"""Sorting and searching a vector that is sharded over devices, written in the per-device IR."""

from collections.abc import Sequence

import numpy as np

from minirt import tracing as tr
from minirt.compile import ir
from minirt.tracing import Tracer
from minirt.tracing.rules.blocks import all_reduce, counted_loop, reduce_block
from minirt.tracing.rules.windows import MANY_BLOCKS
from minirt.tracing.trace import current_trace

_SAMPLES = 128
"""For each device. No device receives more than its share plus the whole over this number."""
_SAMPLES_FOR_AN_ELEMENT = 16
"""Each device holds all samples. If they outnumber its block by more, a bitonic sort is cheaper."""
_MERGED_RUNS = 32
"""With more runs than this, NumPy's vectorised sort of bare keys is faster than merging."""
_LEAST_TO_MEND = 2**14
"""With blocks so long, it pays to see whether the vector was nearly sorted."""


def _is_nan(b: ir.Builder, x: ir.Value) -> ir.Value:
    return b.compare("NE", x, x)


def precedes(b: ir.Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """Whether `x` comes strictly before `y` in NumPy's order, which puts NaNs last."""
    kind = ir.kind(x.dtype)
    if kind in "biu":
        return b.compare("LT", x, y)
    if kind == "f":
        is_number = b.compare("EQ", x, x)
        return b.elementwise("and", is_number, b.elementwise("not", b.compare("GE", x, y)))

    def keys(z: ir.Value) -> list[ir.Value]:
        real, imag = b.elementwise("real", z), b.elementwise("imag", z)
        return [_is_nan(b, real), _is_nan(b, imag), real, imag]

    result = b.constant(False)
    for left, right in reversed(list(zip(keys(x), keys(y), strict=True))):
        unless_later = b.elementwise("and", result, b.elementwise("not", precedes(b, right, left)))
        result = b.elementwise("or", precedes(b, left, right), unless_later)
    return result


def _bisect(
    b: ir.Builder, ordered: ir.Value, n: ir.Length, wanted: ir.Value, side: str
) -> ir.Value:
    """`searchsorted` in the first `n` of `ordered`. All searches take their steps together."""
    zeros = b.full(wanted.shape, 0, np.int64)
    if ordered.shape[0] == 0:
        return zeros

    def step(low: ir.Value, choices: ir.Value) -> list[ir.Value]:
        half = b.elementwise("divide", choices, b.size_value(2))
        middle = b.elementwise("add", low, half)
        met = b.take(ordered, b.elementwise("subtract", middle, b.size_value(1)), 0)
        if side == "left":
            low = b.select(precedes(b, met, wanted), middle, low)
        else:
            low = b.select(precedes(b, wanted, met), low, middle)
        return [low, b.elementwise("subtract", choices, half)]

    def is_open(low: ir.Value, choices: ir.Value) -> ir.Value:
        return b.compare("GT", choices, b.size_value(1))

    return b.while_loop(is_open, step, [zeros, b.size_value(b.size_add(n, 1))])[0]


def _piece_lengths(b: ir.Builder, cuts: ir.Value, n: ir.Length) -> ir.Value:
    """The lengths of the pieces when `n` rows are split at `cuts`."""
    starts = b.pad(cuts, b.size_value(0), [1], [0])
    return b.elementwise("subtract", b.pad(cuts, b.size_value(n), [0], [1]), starts)


def of_each_member(b: ir.Builder, count: ir.Length, group: ir.Groups) -> ir.Value:
    return b.all_gather(b.reshape(b.size_value(count), [1]), 0, group)


def shares(trace: tr.Trace, partition: tr.Partition, held: ir.Length, cuts: ir.Value) -> ir.Value:
    """How many of its `held` rows this device gives each member, if all rows are cut at `cuts`."""
    b, me = trace.builder, trace.integer(partition.block_index(0))
    all_held = of_each_member(b, held, trace.group(partition.axes[0]))
    own = b.elementwise("subtract", cuts, reduce_block(b, b.slice(all_held, [0], [me]), [0], "sum"))
    return _piece_lengths(b, b.clamp(b.size_value(0), own, b.size_value(held)), held)


class _Seams:
    """The ends of a sorted block that overlap other blocks. What lies between is in its place."""

    def __init__(self, trace: tr.Trace, partition: tr.Partition, keys: ir.Value) -> None:
        self._b = b = trace.builder
        self._group, (n,) = trace.group(partition.axes[0]), trace.block_shape(partition)
        self._n, self._me = n, trace.integer(partition.block_index(0))
        firsts, lasts = (
            b.all_gather(b.slice(keys, [at], [1]), 0, self._group) for at in (0, b.size_sub(n, 1))
        )
        after = b.size_add(self._me, 1)
        earlier = b.slice(_bisect(b, keys, n, lasts, "left"), [0], [self._me])
        later = b.slice(
            _bisect(b, keys, n, firsts, "right"), [after], [b.size_sub(firsts.shape[0], after)]
        )
        self._head = b.size_max(reduce_block(b, earlier, [0], "max"), 0)
        self._tail = b.size_sub(
            n, b.size_max(b.size_min(reduce_block(b, later, [0], "min"), n), self._head)
        )
        self._counts = of_each_member(b, b.size_add(self._head, self._tail), self._group)
        self.total = reduce_block(b, self._counts, [0], "sum")

    def mended(self, blocks: Sequence[ir.Value]) -> list[ir.Value]:
        """Each device sorts all the ends, and takes as many elements back as it gave."""
        b, head, tail = self._b, self._head, self._tail
        last = b.size_sub(self._n, tail)
        ends = (
            b.concatenate([b.slice(x, [0], [head]), b.slice(x, [last], [tail])], 0) for x in blocks
        )
        ordered = b.sort(
            [b.all_gather(x, 0, self._group, self.total) for x in ends], 0, stable=True
        )
        first = reduce_block(b, b.slice(self._counts, [0], [self._me]), [0], "sum")
        mended = []
        for x, y in zip(blocks, ordered, strict=True):
            x = b.update_slice(x, b.slice(y, [first], [head]), [0])
            mended.append(b.update_slice(x, b.slice(y, [b.size_add(first, head)], [tail]), [last]))
        return mended


def sort_vectors(key: Tracer, *others: Tracer, stable: bool, first: int = 0) -> tuple[Tracer, ...]:
    """Sort by `key` with regular sampling (Shi and Schaeffer), keeping the block lengths.

    Each device sorts its block; samples of the blocks give each device a range of keys; it receives
    and merges that range; and a second exchange restores the blocks' lengths. If the sorted
    blocks hardly overlap, only their ends are exchanged. The results start with operand `first`.
    """
    partition, (axes,), (lengths,) = key.partition, key.partition.axes, key.partition.lengths
    members, stride = len(lengths), max(1, key.size // (len(lengths) * _SAMPLES))
    is_argsort = [x.is_iota and x.dtype == np.int64 for x in others] == [True]
    total_samples = sum(-(-n // stride) for n in lengths)
    if members > MANY_BLOCKS and total_samples > _SAMPLES_FOR_AN_ELEMENT * key.size / members:
        return tuple(tr.reshard(x, partition) for x in _bitonic_sort([key, *others])[first:])
    trace, blocks = current_trace(), [tr.reshard(x, partition).value for x in (key, *others)]
    b = trace.builder
    if is_argsort:  # The sort finds positions within the block anyway.
        keys, order = b.sort([blocks[0], b.iota(np.int64, blocks[0].shape)], 0, stable=stable)
        blocks = [keys, b.elementwise("add", order, trace.scalar(partition.starts(0)))]
    else:
        blocks = [*b.sort(blocks, 0, stable=stable)]

    def exchanged() -> tuple[ir.Value, ...]:
        group, (n,) = trace.group(axes), trace.block_shape(partition)
        # A sample carries its position, which decides between equal keys: they are shared out too.
        start = trace.scalar(partition.starts(0))
        places = b.elementwise("add", b.iota(np.int64, [n]), start)
        picked = [0], [trace.integer(-(-partition.sizes(0) // stride))], [trace.integer(stride)]
        samples = [
            b.all_gather(b.slice(x, *picked), 0, group, trace.integer(total_samples))
            for x in (blocks[0], places)
        ]
        chosen = trace.vector(np.arange(1, members) * total_samples // members)
        splitters, places = (b.take(x, chosen, 0) for x in b.sort(samples, 0))
        low, high = (_bisect(b, blocks[0], n, splitters, side) for side in ("left", "right"))
        counts = _piece_lengths(b, b.clamp(low, b.elementwise("subtract", places, start), high), n)

        keys, _ = tr.exchange_rows(trace, blocks[0], counts, axes)
        held = keys.shape[0]
        runs = [keys, *(b.ragged_all_to_all(x, counts, group, held) for x in blocks[1:])]
        if others or members <= _MERGED_RUNS:
            merged = b.merge(runs, 0, lambda x, y, *_: precedes(b, x, y), members)
        else:
            merged = b.sort(runs, 0, stable=stable)

        counts = shares(trace, partition, held, trace.vector(np.cumsum(lengths)[:-1]))
        return tuple(b.ragged_all_to_all(x, counts, group, n) for x in merged[first:])

    if min(lengths) < _LEAST_TO_MEND:
        results = exchanged()
    else:
        seams = _Seams(trace, partition, blocks[0])
        is_few = b.compare("LE", seams.total, trace.scalar(min(lengths) // 8))
        ways = [exchanged, lambda: seams.mended(blocks)[first:]]
        results = b.case(b.convert(is_few, np.int32), ways)
    return tuple(Tracer(x, partition) for x in results)


def _bitonic_sort(operands: Sequence[Tracer]) -> tuple[Tracer, ...]:
    """A stable sort by the first operand, in which a device holds two blocks at most (Batcher).

    In each round, two devices merge their blocks, and the lower keeps the smaller half. Only the
    last blocks are short, as if they were padded with infinities, so no length ever changes.
    """
    partition = operands[0].partition
    (size,), (axes,), (members,) = partition.shape, partition.axes, partition.counts
    width = -(-size // members)
    lengths = np.clip(size - width * np.arange(members), 0, width)
    packed = partition.with_lengths(0, lengths)
    levels = range((-(-size // width) - 1).bit_length())
    masks = [mask for k in levels for mask in (2 ** (k + 1) - 1, *2 ** np.arange(k)[::-1])]
    trace, blocks = current_trace(), [tr.reshard(x, packed).value for x in operands]
    b, group, (n,) = trace.builder, trace.group(axes), trace.block_shape(packed)
    me, all_masks = trace.scalar(packed.block_index(0)), b.constant(np.array(masks, np.int64))

    def is_before(x: ir.Value, y: ir.Value, *rest: ir.Value) -> ir.Value:
        is_tied = b.elementwise("not", precedes(b, y, x))
        is_earlier = b.elementwise("and", is_tied, b.compare("LT", rest[-2], rest[-1]))
        return b.elementwise("or", precedes(b, x, y), is_earlier)

    def merge_split(round: ir.Value, *blocks: ir.Value) -> list[ir.Value]:
        partner = b.elementwise("xor", me, b.element(all_masks, round))
        left = b.size_sub(trace.integer(size), b.size_mul(partner, trace.integer(width)))
        theirs = b.size_mul(b.size_min(b.size_max(left, 0), width), b.size_min(n, 1))
        sends, receives = (
            b.slice(_row(b, partner, length), [0, 0], [b.size_min(theirs, 1), 2])
            for length in (n, theirs)
        )
        both = [
            b.concatenate([x, b.exchange(x, sends, receives, group, (theirs,))], 0) for x in blocks
        ]
        start = b.select(b.compare("LT", partner, me), b.size_value(theirs), b.size_value(0))
        return [b.slice(x, [start], [n]) for x in b.merge(both, 0, is_before, 2)]

    places = b.elementwise("add", b.iota(np.int64, [n]), trace.scalar(packed.starts(0)))
    ordered = b.sort([*blocks, places], 0, stable=True)
    *results, _ = counted_loop(b, 0, len(masks), merge_split, *ordered)
    return tuple(Tracer(x, packed) for x in results)


def _row(b: ir.Builder, *numbers: ir.Length) -> ir.Value:
    return b.concatenate([b.reshape(b.size_value(n), [1, 1]) for n in numbers], 1)


def search_vector(ordered: Tracer, wanted: Tracer, side: str) -> Tracer:
    """`searchsorted`, sharded as `wanted` is. A position is the sum of those in the blocks."""
    if ordered.size * len(ordered.partition.lengths[0]) <= wanted.size:
        ordered = tr.replicate(ordered)  # It is no larger than a block of `wanted`.
    trace, block, values = current_trace(), ordered.value, wanted.value
    b, (n,), [(axes, lengths)] = trace.builder, block.shape, ordered.partition.dims
    if len(lengths) == 1 or wanted.partition.used_axes.isdisjoint(axes):
        found = _bisect(b, block, n, values, side)
        return Tracer(all_reduce(trace, found, axes, "sum"), wanted.partition)
    # The members seek different values, so each block visits each member.
    pairs = [(ring[i - 1], ring[i]) for ring in trace.group(axes) for i in range(len(ring))]
    spare = b.size_sub(trace.integer(max(lengths)), n)

    def visit(_: ir.Value, found: ir.Value, *visitor: ir.Value) -> list[ir.Value]:
        found = b.elementwise("add", found, _bisect(b, visitor[0], visitor[1], values, side))
        return [found, *(b.collective_permute(x, pairs) for x in visitor)]

    zeros = b.full(values.shape, 0, np.int64)
    visitor = b.pad(block, b.constant(0, block.dtype), [0], [spare]), b.size_value(n)
    return Tracer(counted_loop(b, 0, len(lengths), visit, zeros, *visitor)[0], wanted.partition)
