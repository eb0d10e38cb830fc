"""Products of a matrix in compressed rows, or of its transpose, with a vector or a dense matrix.

The operands are the rows' offsets, the entries' columns and values, and the dense factor, which has
the result's dtype. Terms are added in their stored order. An entry whose column is out of range is
skipped, by a branch that costs less than moving it into range would.
"""

from collections.abc import Iterator, Sequence
from typing import Any, cast

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.library.loops import lanes_for, vector_loop
from minirt.compile.llvm import conversions, parallel, registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable
from minirt.compile.llvm.numbers import Number, as_i64, is_number
from minirt.compile.llvm.registers import Register

_CYCLES_PER_ROW = 10
_CYCLES_PER_ENTRY = 2
_PREFETCHED_ENTRIES = 256
"""How far ahead. Among short rows, the CPU's own prefetching does not keep up with the streams."""
_LONG_ROW = 12
"""From this mean length on, a prefetch for each row only disturbs the CPU's, so it stays put."""
_MOST_REGISTERS = 4
"""For the part of a dense row that one pass over a sparse row takes."""


def _cycles(e: Emitter, rows: Number, entries: Number, per_entry: Number) -> Number:
    return e.add(e.multiply(rows, _CYCLES_PER_ROW), e.multiply(entries, per_entry))


class _Matrix:
    def __init__(self, e: Emitter, op: ir.Op) -> None:
        self._e, self._dtype = e, op.result.dtype
        self._offsets, self._columns, self._data, *self.factors = op.operands
        self.height = e.subtract(e.product(self._offsets.shape), 1)
        self.entries = e.product(self._data.shape)
        self.breadth = e.product(self.factors[0].shape[1:]) if self.factors else 1
        self._lanes = lanes_for([op.result]) * (_MOST_REGISTERS if self._dtype.kind != "c" else 2)
        self._copies = 4 if is_number(self.breadth, 1) else 1

    def _index(self, x: ir.Value, k: Number) -> llvm.Value:
        found = self._e.load(self._e.pointers[x], k, x.dtype)
        return conversions.convert(self._e.builder, found, x.dtype, ir.INDEX)

    def _offset(self, row: Number) -> llvm.Value:
        found = self._index(self._offsets, row)
        return registers.intrinsic(self._e.builder, "umin", found, as_i64(self.entries))

    def row_after(self, cycles: Number, per_entry: Number) -> Number:
        """The first row that starts after so much work, by bisection. Chunks of equally many rows
        would leave all the long ones to one core if the rows are sorted."""
        e = self._e
        low, high = Variable(e, as_i64(0)), Variable(e, as_i64(self.height))
        with e.while_positive(lambda: e.subtract(high.get(), low.get())) as count:
            middle = e.add(low.get(), e.divide(count, 2))
            before = _cycles(e, middle, self._offset(middle), per_entry)
            low.set(as_i64(e.choose(before, "<", cycles, e.add(middle, 1), low.get())))
            high.set(as_i64(e.choose(before, "<", cycles, high.get(), middle)))
        return low.get()

    def rows(self, first: Number, last: Number) -> Iterator[tuple[llvm.Value, llvm.Value, int]]:
        """As `vector_loop` along the dense rows, within a loop over these rows. It yields the row,
        the first dense column and the number of them."""
        e, start = self._e, Variable(self._e, self._offset(first))
        is_short = e.choose(self.entries, "<", e.multiply(self.height, _LONG_ROW), -1, 0)
        with e.loop(last, first) as row:
            self._span = self._offset(e.add(row, 1)), start.get()
            start.set(self._span[0])
            k = e.add(e.builder.and_(self._span[1], as_i64(is_short)), _PREFETCHED_ENTRIES)
            for x in self._columns, self._data:
                e.prefetch(e.at(e.pointers[x], k, x.dtype))
            for lane, width in vector_loop(e, self.breadth, self._lanes):
                yield row, lane, width

    def row_entries(self) -> Iterator[llvm.Value]:
        """A loop over the current row's entries, which yields the column for each copy of its
        body. Every copy may be the last, as a second loop for the rest would be mispredicted."""
        e, builder, (stop, start) = self._e, self._e.builder, self._span
        entry, head, done = Variable(e, start), e.block(), e.block()
        builder.cbranch(builder.icmp_unsigned("<", start, stop), head, done).set_weights([99, 1])
        copies = [head, *(e.block() for _ in range(self._copies - 1))]
        for block, following in zip(copies, [*copies[1:], head], strict=True):
            builder.position_at_end(block)
            self._entry = entry.get()
            yield self._index(self._columns, self._entry)
            entry.set(e.add(self._entry, 1))
            goes_on = builder.icmp_unsigned("<", entry.get(), stop)
            builder.cbranch(goes_on, following, done).set_weights([8, 1])
        builder.position_at_end(done)

    def added(self, total: Register, factor: Register | None = None) -> Register:
        """`total` plus the current entry's term. Its value is loaded last, which lets that load
        be a part of the multiplication, where the factor's would hold it up."""
        e, data, dtype = self._e, self._data, self._dtype
        plus, times = ("or", "and") if dtype == ir.BOOL else ("add", "multiply")
        term = e.load(e.pointers[data], self._entry, data.dtype)
        term = conversions.convert(e.builder, term, data.dtype, dtype)
        term = registers.splat(e.builder, term, registers.width_of(total))
        term = term if factor is None else e.elementwise(times, dtype, factor, term)
        return e.elementwise(plus, dtype, total, term)

    def place(self, row: Number, lane: Number) -> Number:
        return self._e.add(self._e.multiply(row, self.breadth), lane)


def _pieces(
    e: Emitter, lengths: Sequence[ir.Length], index: Number
) -> Iterator[tuple[int, Number]]:
    """For each piece of an axis, the code that runs if `index` is in it: its number, and the index
    within it. All but the first are unlikely."""
    builder, done = e.builder, e.block()
    for number, length in enumerate(map(e.length, lengths)):
        inside, beyond = e.block(), e.block()
        fits = builder.icmp_unsigned("<", index, length)
        builder.cbranch(fits, inside, beyond).set_weights([2000, 1])
        builder.position_at_end(inside)
        yield number, index
        builder.branch(done)
        builder.position_at_end(beyond)
        index = e.subtract(index, length)
    builder.branch(done)
    builder.position_at_end(done)


def emit_product(e: Emitter, op: ir.Op) -> None:
    """The factor may come in pieces, of which all but the first are seldom read. Without any, the
    result is the sums of the rows."""
    a, dtype, builder = _Matrix(e, op), op.result.dtype, e.builder
    passes = e.ceil_divide(a.breadth, lanes_for([op.result]))
    per_entry = e.multiply(passes, _CYCLES_PER_ENTRY)
    with parallel.ranges(e, _cycles(e, a.height, a.entries, per_entry), 1) as bounds:
        first, last = (a.row_after(cycles, per_entry) for cycles in bounds)
        for row, lane, width in a.rows(first, last):
            total = Variable(e, registers.splat(builder, registers.zero(dtype), width))
            for column in a.row_entries():
                if not a.factors:
                    total.set(a.added(total.get()))
                for number, at in _pieces(e, [x.shape[0] for x in a.factors], column):
                    factor = e.load(e.pointers[a.factors[number]], a.place(at, lane), dtype, width)
                    total.set(a.added(total.get(), factor))
            e.store(total.get(), e.pointers[op.result], a.place(row, lane), dtype)


def emit_transposed(e: Emitter, op: ir.Op) -> None:
    """Equal runs of the rows have a result each, along the first axis, so cores can share them."""
    a, result, dtype = _Matrix(e, op), op.result, op.result.dtype
    count, size = e.product(result.shape[:1]), e.product(result.shape[1:])
    with parallel.chunks(e, count) as part:
        own = e.at(e.pointers[result], e.multiply(part, size), dtype)
        e.clear(own, e.multiply(size, dtype.itemsize))
        first, last = (e.divide(e.multiply(n, a.height), count) for n in (part, e.add(part, 1)))
        for row, lane, width in a.rows(first, last):
            factor = e.load(e.pointers[a.factors[0]], a.place(row, lane), dtype, width)
            for column in a.row_entries():
                for _ in _pieces(e, result.shape[1:2], column):
                    at = a.place(column, lane)
                    e.store(a.added(e.load(own, at, dtype, width), factor), own, at, dtype)


def interpret(
    op: ir.Op, operands: Sequence[np.ndarray], types: Sequence[ir.Type]
) -> list[np.ndarray]:
    offsets, columns, data, *factors = operands
    columns, data = (x[offsets[0] : offsets[-1]] for x in (columns, data))  # The rest is padding.
    result = np.zeros(cast(tuple[int, ...], types[0].shape), types[0].dtype)
    rows = np.repeat(np.arange(len(offsets) - 1), np.diff(offsets).astype(int))
    places: Any
    if op.attrs["target"] == "sparse_product":
        places, sources = rows, columns
    else:
        starts = np.arange(len(result)) * (len(offsets) - 1) // len(result)
        places, sources = (np.searchsorted(starts, rows, "right") - 1, columns), rows
    terms = data.astype(result.dtype)
    np.add.at(result, places, (terms * np.concatenate(factors)[sources].T).T if factors else terms)
    return [result]
