"""Find the elements of given ranks in a long vector, without sorting it, in the per-device IR.

As in Floyd and Rivest's algorithm, a sample gives two values that lie on either side of those
ranks. Only the few elements between them are gathered and sorted.
"""

import math

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.compile import ir
from minirt.numpy.sample_sort import of_each_member, precedes, shares
from minirt.tracing import Tracer
from minirt.tracing.rules.blocks import all_reduce, count_block, pack_block
from minirt.tracing.trace import current_trace

_LEAST = 2**15
"""A shorter vector is sorted."""


def is_long_vector(x: Array) -> bool:
    return x.ndim == 1 and x.size >= _LEAST


class _Split:
    """A block's elements as below, between and above the two values."""

    def __init__(self, trace: tr.Trace, x: Tracer, ranks: Tracer) -> None:
        """`ranks` holds the lowest and the highest that are wanted."""
        self._trace, self._axes, b = trace, x.partition.axes[0], trace.builder
        stride = round(x.size ** (1 / 3)) | 1
        sample, ranks = tr.replicate(x[::stride]), tr.replicate(ranks)
        sample = Tracer(b.sort([sample.value], 0, stable=False)[0], sample.partition)
        margin = 2 * math.isqrt(sample.size)  # four standard deviations
        bounds = tr.take(sample, ranks // stride + np.array([-margin, margin]), 0, "clip")
        below = precedes(b, x.value, b.element(bounds.value, 0))
        above = precedes(b, b.element(bounds.value, 1), x.value)
        # A sample that misleads costs time, as that side then has no bound.
        room = (
            b.element(ranks.value, 0),
            b.size_sub(trace.integer(x.size - 1), b.element(ranks.value, 1)),
        )
        below, above = (
            b.elementwise(
                "and", mask, b.compare("LE", self.total(count_block(b, mask)), b.size_value(most))
            )
            for mask, most in zip((below, above), room, strict=True)
        )
        self.masks = below, b.elementwise("not", b.elementwise("or", below, above)), above
        self.counts = [count_block(b, mask) for mask in self.masks]
        self.totals = [self.total(count) for count in self.counts]

    def total(self, count: ir.Value) -> ir.Value:
        return all_reduce(self._trace, count, self._axes, "sum")

    def sorted_middle(self, *parts: ir.Value) -> tuple[ir.Value, ...]:
        b, group = self._trace.builder, self._trace.group(self._axes)
        return b.sort(
            [b.all_gather(part, 0, group, self.totals[1]) for part in parts],
            0,
            stable=len(parts) > 1,
        )


def of_ranks(x: Tracer, ranks: Tracer) -> Tracer:
    """`sort(x)[ranks]`, replicated, for two ranks that rise and are close together."""
    trace, ranks = current_trace(), tr.replicate(ranks)
    b, found = trace.builder, _Split(trace, x, ranks)
    (middle,) = found.sorted_middle(pack_block(b, x.value, found.masks[1], found.counts[1]))
    places = b.elementwise("subtract", ranks.value, found.totals[0])
    return Tracer(b.take(middle, places, 0), ranks.partition)


def partitioned(x: Tracer, ranks: Tracer, *others: Tracer) -> tuple[Tracer, ...]:
    """`x` and `others`, reordered so that `x` is sorted from one rank to the other."""
    trace, partition, (axes,) = current_trace(), x.partition, x.partition.axes
    blocks = [tr.reshard(y, partition).value for y in (x, *others)]
    b, found, group = trace.builder, _Split(trace, x, ranks), trace.group(axes)
    (n,), first = trace.block_shape(partition), trace.integer(partition.starts(0))
    starts: list[ir.Length] = [0, found.totals[0], b.size_add(found.totals[0], found.totals[1])]

    def own(part: int) -> tuple[ir.Length, ir.Length]:
        """The start, within that part, and the length of what this device is to hold of it."""
        low, high = (
            b.size_min(b.size_max(b.size_sub(edge, starts[part]), 0), found.totals[part])
            for edge in (first, b.size_add(first, n))
        )
        return low, b.size_sub(high, low)

    def handed_over(rows: ir.Value, lacking: ir.Length) -> ir.Value:
        """The devices' surplus `rows`, in order, go to those that lack so many."""
        (ends,) = b.cumulative([of_each_member(b, lacking, group)], 0, "add")
        sent = shares(trace, partition, rows.shape[0], b.slice(ends, [0], [len(group[0]) - 1]))
        return b.ragged_all_to_all(rows, sent, group, lacking)

    below, between, _ = found.counts
    if others:
        pairs = [*zip(found.masks, found.counts, strict=True)]
        parts = ([pack_block(b, block, *pair) for pair in pairs] for block in blocks)
        arranged = [b.reshape(b.concatenate(each, 0), [n]) for each in parts]
    else:
        from minirt.compile.library.sort import select  # The compiler is slow to import.

        edges = [b.reshape(b.size_value(k), [1]) for k in (below, b.size_add(below, between))]
        arranged = [select(b, blocks[0], b.concatenate(edges, 0))]
    # What lies at the right end of its block already stays there. Only the rest is replaced.
    wanted = own(0)[1], own(2)[1]
    kept = [b.size_min(*pair) for pair in zip(found.counts[::2], wanted, strict=True)]
    surplus_starts = kept[0], b.size_add(below, between)
    middles = found.sorted_middle(*(b.slice(y, [below], [between]) for y in arranged))

    def completed(y: ir.Value, middle: ir.Value) -> ir.Value:
        low, high = (
            handed_over(b.slice(y, [start], [b.size_sub(held, stay)]), b.size_sub(goal, stay))
            for start, held, goal, stay in zip(
                surplus_starts, found.counts[::2], wanted, kept, strict=True
            )
        )
        new = b.concatenate([low, b.slice(middle, [own(1)[0]], [own(1)[1]]), high], 0)
        return b.update_slice(y, new, [kept[0]])

    return tuple(Tracer(y, partition) for y in map(completed, arranged, middles))
