"""One device's rows of a sparse matrix, and the programs that run on them.

A device numbers the columns for itself: first those of its own block of a vector, and then its
ghosts, the other columns in which its rows have entries. A product fetches only the ghosts. If
those are nearly all the columns, it gathers the vector, which is faster than picking them out.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.compile import ir
from minirt.errors import InvalidArgumentError
from minirt.sharding.partition import Axes, BlockLengths, Partition
from minirt.tracing import Tracer
from minirt.tracing.rules.blocks import all_reduce, combiner, scatter_block, slice_block
from minirt.tracing.trace import current_trace

_MOST_UNROLLED = 64
"""Up to this many columns of a dense factor are a constant of the code, which then has no tails."""
_LEAST_SHARED_ENTRIES = 50_000


@dataclasses.dataclass(frozen=True, eq=False)
class Counts:
    """How many of each thing each block has. It is static, and compares by identity."""

    axes: Axes
    rows: BlockLengths
    columns: BlockLengths
    entries: BlockLengths
    ghosts: BlockLengths
    sent: BlockLengths
    gathers: bool
    """If so, the columns keep their global numbers, and there are no ghosts."""
    is_mostly_own: bool
    """Whether so few entries are at ghosts that a branch to them beats copying the block."""
    has_duplicates: bool


shared_counts = functools.lru_cache(maxsize=256)(Counts)
"""One object for equal counts, so that such matrices share their traces."""


class Structure(NamedTuple):
    """Where the entries lie, and the exchange plan. Each array's block is one device's."""

    offsets: Array
    """Where each row starts among the block's entries, and then where the last one ends."""
    columns: Array
    """Of each entry, in the device's own numbering."""
    sent: Array
    """The elements of its block of a vector that others need, in the order of those members."""
    sent_counts: Array
    ghost_counts: Array
    """For each member."""


class Rows:
    """The matrix inside a trace. `parts` are its data and then its `Structure`."""

    def __init__(self, counts: Counts, parts: Sequence[Tracer]) -> None:
        self.counts, self.trace, self._parts = counts, current_trace(), parts
        self.b, sizes = self.trace.builder, self.trace.mesh.shape
        if np.prod([sizes.get(name, 0) for name in counts.axes]) != len(counts.rows):
            raise InvalidArgumentError(
                f"The sparse matrix has {len(counts.rows)} blocks along {counts.axes}, but this "
                f"call runs on {self.trace.mesh}. Move it with csr_array(a, device=...)."
            )

    def along(self, lengths: Sequence[int]) -> Partition:
        return Partition(self.trace.mesh, (self.counts.axes,), (tuple(lengths),))

    def like(self, x: Tracer, lengths: BlockLengths) -> Partition:
        """That of `x`, with these blocks along its first dimension."""
        partition = x.partition
        for dim in range(1, x.ndim):
            if not set(partition.axes[dim]).isdisjoint(self.counts.axes):
                partition = partition.whole(dim)
        return partition.with_dim(0, self.counts.axes, lengths)

    def _block(self, index: int, lengths: Sequence[int]) -> ir.Value:
        return tr.reshard(self._parts[index], self.along(lengths)).value

    @property
    def data(self) -> ir.Value:
        return self._block(0, self.counts.entries)

    @property
    def offsets(self) -> ir.Value:
        return self._block(1, [n + 1 for n in self.counts.rows])

    @property
    def columns(self) -> ir.Value:
        return self._block(2, self.counts.entries)

    @property
    def sent(self) -> ir.Value:
        return self._block(3, self.counts.sent)

    def length(self, lengths: Sequence[int]) -> ir.Length:
        return self.trace.block_length(self.along(lengths), 0)

    def exchange(self, x: ir.Value, *, to_owners: bool = False) -> ir.Value:
        """From the rows that are `sent` to the ghosts, or the other way."""
        members = len(self.counts.rows)
        counts = self._block(5 if to_owners else 4, [members] * members)
        arriving = self.length(self.counts.sent if to_owners else self.counts.ghosts)
        return self.b.ragged_all_to_all(x, counts, self.trace.group(self.counts.axes), arriving)

    def reached(self, x: Tracer) -> list[ir.Value]:
        """The pieces of `x` that the device's columns number: its block, and then the ghosts."""
        block = tr.reshard(x, self.like(x, self.counts.columns)).value
        if self.counts.gathers:
            return [self.b.all_gather(block, 0, self.trace.group(self.counts.axes), self.width)]
        if not any(self.counts.ghosts):
            return [block]
        return [block, self.exchange(self.b.take(block, self.sent, 0))]

    def at_columns(self, x: Tracer) -> ir.Value:
        """`x[j]` for each entry's column `j`."""
        return self.b.take(self.b.concatenate(self.reached(x), 0), self.columns, 0)

    def at_rows(self, x: Tracer) -> ir.Value:
        """`x[i]` for each entry's row `i`."""
        return self.b.take(tr.reshard(x, self.like(x, self.counts.rows)).value, self.rows(), 0)

    def rows(self) -> ir.Value:
        """Of each entry, within the block: how many rows have ended before it."""
        b, offsets = self.b, self.offsets
        ends = slice_block(b, offsets, 0, 1, self.length(self.counts.rows))
        zeros, ones = b.full(self.columns.shape, 0, ends.dtype), b.full(ends.shape, 1, ends.dtype)
        return b.cumulative([scatter_block(b, zeros, ends, ones, 0, "sum")], 0, "add")[0]

    def global_columns(self) -> ir.Value:
        return self.at_columns(tr.iota(self.along(self.counts.columns), 0))

    def _call(self, name: str, shape: ir.Shape, dtype: ir.DType, *operands: ir.Value) -> ir.Value:
        kind = ir.Type(dtype, shape)
        return self.b.custom_call(name, [self.offsets, self.columns, *operands], [kind])[0]

    def sum_rows(self, terms: ir.Value) -> ir.Value:
        shape, wide = (self.length(self.counts.rows),), ir.widened(terms.dtype)
        return self.b.convert(self._call("sparse_product", shape, wide, terms), terms.dtype)

    def times(self, x: Tracer) -> ir.Value:
        pieces = self.reached(x)
        pieces = pieces if self.counts.is_mostly_own else [self.b.concatenate(pieces, 0)]
        shape = (self.length(self.counts.rows), *pieces[0].shape[1:])
        return self._call("sparse_product", shape, x.dtype, self.data, *pieces)

    def transposed_times(self, x: Tracer) -> ir.Value:
        b, counts, block = self.b, self.counts, tr.reshard(x, self.like(x, self.counts.rows)).value
        shape = (_partial_results(counts), self.width, *block.shape[1:])
        parts = self._call("sparse_transposed_product", shape, x.dtype, self.data, block)
        [sums] = b.reduce([parts], [b.constant(0, x.dtype)], [0], combiner("sum", x.dtype))
        return self._to_owners(sums)

    @property
    def width(self) -> ir.Length:
        """How many columns the device numbers."""
        if self.counts.gathers:
            return self.trace.integer(sum(self.counts.columns))
        return self.b.size_add(self.length(self.counts.columns), self.length(self.counts.ghosts))

    def sum_columns(self, terms: ir.Value) -> ir.Value:
        zeros = self.b.full([self.width], 0, terms.dtype)
        return self._to_owners(scatter_block(self.b, zeros, self.columns, terms, 0, "sum"))

    def _to_owners(self, sums: ir.Value) -> ir.Value:
        """From each device's sums for the columns that it numbers, to the totals of its own."""
        b, own, ghosts = self.b, self.length(self.counts.columns), self.length(self.counts.ghosts)
        if self.counts.gathers:
            start = self.trace.integer(self.along(self.counts.columns).starts(0))
            totals = all_reduce(self.trace, sums, self.counts.axes, "sum")
            return slice_block(b, totals, 0, start, own)
        block = slice_block(b, sums, 0, 0, own)
        if not any(self.counts.ghosts):
            return block
        returned = self.exchange(slice_block(b, sums, 0, own, ghosts), to_owners=True)
        return scatter_block(b, block, self.sent, returned, 0, "sum")


def _partial_results(counts: Counts) -> int:
    """How many cores may share a device's transposed product. Each clears a result of its own,
    which takes as long as a term for each column, so longer columns allow more."""
    if max(counts.entries) < _LEAST_SHARED_ENTRIES:
        return 1
    wanted = math.isqrt(sum(counts.entries) // sum(counts.columns)) // len(counts.rows)
    return max(n for n in (1, 2, 4, 8, 16) if n <= max(wanted, 1))


@tr.operation("*parts", "x")
def product(counts: Counts, parts: list[Tracer], x: Tracer, is_transposed: bool) -> Tracer:
    a, dtype = Rows(counts, parts), tr.result_type(parts[0], x)
    partition = a.like(x, counts.columns if is_transposed else counts.rows)
    if not any(counts.entries):
        return tr.full(partition, 0, dtype)
    x = tr.convert(x, ir.widened(dtype))
    if x.ndim == 2 and x.shape[1] <= _MOST_UNROLLED and not x.partition.is_sharded(1):
        x = Tracer(a.b.reshape(x.value, (x.value.shape[0], x.shape[1])), x.partition)
    sums = a.transposed_times(x) if is_transposed else a.times(x)
    return Tracer(a.b.convert(sums, dtype), partition)


@tr.operation("*parts")
def sums(counts: Counts, parts: list[Tracer], of_rows: bool, dtype: ir.DType) -> Tracer:
    a = Rows(counts, parts)
    terms = a.b.convert(a.data, dtype)
    if of_rows:
        return Tracer(a.sum_rows(terms), a.along(counts.rows))
    return Tracer(a.sum_columns(terms), a.along(counts.columns))


@tr.operation("*parts", "x")
def spread(counts: Counts, parts: list[Tracer], x: Tracer, axis: int) -> Tracer:
    """For each entry, the element of the vector `x` at its row, or with `axis=1` its column."""
    a = Rows(counts, parts)
    return Tracer(a.at_columns(x) if axis else a.at_rows(x), a.along(counts.entries))


@tr.operation("*parts")
def diagonal(counts: Counts, parts: list[Tracer], k: int) -> Tracer:
    a = Rows(counts, parts)
    b, rows = a.b, a.along(counts.rows)
    is_on = b.compare("EQ", a.global_columns(), a.at_rows(tr.iota(rows, 0) + k))
    sums = Tracer(a.sum_rows(b.select(is_on, a.data, b.constant(0, a.data.dtype))), rows)
    start = min(max(-k, 0), sum(counts.rows))
    return sums[start : max(sum(counts.columns) - k, start)]


@tr.operation("*parts")
def dense(counts: Counts, parts: list[Tracer]) -> Tracer:
    a, width = Rows(counts, parts), sum(counts.columns)
    b, shape = a.b, (a.length(counts.rows), a.trace.integer(width))
    starts = b.elementwise("multiply", b.convert(a.rows(), ir.INDEX), b.size_value(shape[1]))
    places = b.elementwise("add", starts, a.global_columns())
    flat = scatter_block(b, b.full([b.size_mul(*shape)], 0, a.data.dtype), places, a.data, 0, "sum")
    partition = Partition(a.trace.mesh, (counts.axes, ()), (counts.rows, (width,)))
    return Tracer(b.reshape(flat, shape), partition)


@tr.operation("*parts")
def unplanned(counts: Counts, parts: list[Tracer]) -> tuple[Tracer, Tracer, Tracer]:
    """The data, each entry's column and each row's length, which mean the same on any mesh."""
    a = Rows(counts, parts)
    b, entries, n = a.b, a.along(counts.entries), a.length(counts.rows)
    lengths = b.elementwise("subtract", *(slice_block(b, a.offsets, 0, at, n) for at in (1, 0)))
    return (
        Tracer(a.data, entries),
        Tracer(b.convert(a.global_columns(), lengths.dtype), entries),
        Tracer(lengths, a.along(counts.rows)),
    )


@tr.operation("ghosts", "ghost_counts")
def requested(counts: Counts, ghosts: Tracer, ghost_counts: Tracer) -> Tracer:
    """Tell each owner which elements of its block the others need."""
    trace = current_trace()
    partition = ghosts.partition.with_lengths(0, counts.sent)
    groups, length = trace.group(counts.axes), trace.block_length(partition, 0)
    block = trace.builder.ragged_all_to_all(ghosts.value, ghost_counts.value, groups, length)
    return Tracer(block, partition)
