"""The vector code of a matrix product: tiles of C that stay in registers, and panels of B.

A strip is as many columns as a tile has, and a panel is a few hundred rows of one strip. Strides
and offsets count bytes. `gemm_native.py` has the loops around these, and their parameters.
"""

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.target import target
from minirt.compile.library.loops import multiply_add, vector_loop
from minirt.compile.llvm import conversions, registers, vectors
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable
from minirt.compile.llvm.registers import I8, I16, I64, POINTER, VOID
from minirt.compile.llvm.shared_code import shared_function
from minirt.compile.llvm.transposition import transposed


class _BFloat(llvm.Type):
    def _to_string(self) -> str:
        return "bfloat"


DOT_PRODUCTS = {
    "bfloat16": ("avx512bf16", "llvm.x86.avx512bf16.dpbf16ps.512", llvm.VectorType(_BFloat(), 32)),
    "int8": ("avx512vnni", "llvm.x86.avx512.vpdpbusd.512", llvm.VectorType(I8, 64)),
    "int16": ("avx2", "llvm.x86.avx2.pmadd.wd", llvm.VectorType(I16, 16)),
}
"""For dtypes of which one instruction sums a whole word of products: the CPU's feature, that
instruction, and its operands' type. For int8, it takes the left factor as unsigned."""


def widest_tile() -> int:
    """In vectors. Its six rows leave registers for a row of B and an element of A."""
    return target().vector_registers // 8


def _vector_type(dtype: ir.DType) -> llvm.VectorType:
    return llvm.VectorType(registers.register_type(dtype), target().lanes(dtype.itemsize))


@shared_function(VOID, I64, I64, I64, POINTER, I64, *[POINTER] * 5, I64, I64)
def multiply_panel(e: Emitter, dtype_name: str, width: str, packed: str, rows: str) -> None:
    """For tiles of `width` vectors. `packed` is a key of `DOT_PRODUCTS`, or empty. `rows` is the
    one height of a tile, or empty for products with any number of rows."""
    tiles, builder = _Tiles(e, np.dtype(dtype_name), int(width), packed), e.builder
    heights = (int(rows),) if rows else (6 if int(width) == widest_tile() else 8, 2)
    first = Variable(e, I64(0))
    head, stored, done = e.block(), e.block(), e.block()
    builder.branch(head)
    builder.position_at_end(head)
    row = first.get()
    left = builder.sub(tiles.m, row)
    for height, lower in zip(heights, (*heights[1:], 0), strict=True):
        with builder.if_then(builder.icmp_signed(">", left, I64(lower))):
            first.set(builder.add(row, I64(height)))
            tiles.store(tiles.multiply(row, height), row, left, head)
            builder.branch(stored)
    builder.branch(done)
    builder.position_at_end(stored)
    tiles.store_part(row, e.minimum(left, builder.sub(first.get(), row)))
    builder.branch(head)
    builder.position_at_end(done)


class _Tiles:
    def __init__(self, e: Emitter, dtype: ir.DType, width: int, packed: str) -> None:
        self._e, self._dtype, self._width, self._packed = e, dtype, width, packed
        self._kind, self._bytes = _vector_type(dtype), target().vector_bytes
        self.m, self._columns, self._depth, self._a, self._a_row, *rest = e.builder.function.args
        self._a_rows, self._a_columns, self._b, self._b_rows, self._c, self._c_row, adds = rest
        self._adds = e.builder.icmp_signed("!=", adds, I64(0))
        self._zeros = e.data(bytes(width * self._bytes))
        self._spilled = e.stack(self._kind, 8 * width)

    def _start_of(self, row: llvm.Value) -> llvm.Value:
        """Past the last row of A, a tile repeats that row."""
        e, builder = self._e, self._e.builder
        row = e.minimum(row, builder.sub(self.m, I64(1)))
        has_table = builder.icmp_unsigned("!=", self._a_rows, POINTER(None))
        # Without a table, this reads any word that is there to be read.
        entry = builder.select(has_table, e.at(self._a_rows, row, ir.INDEX), self._a_columns)
        listed = builder.load(entry, typ=I64)
        return e.offset(self._a, builder.select(has_table, listed, builder.mul(row, self._a_row)))

    def _multiply_add(self, x: llvm.Value, y: llvm.Value, total: llvm.Value) -> llvm.Value:
        if not self._packed:
            return multiply_add(self._e, self._dtype, x, y, total)
        _, instruction, kind = DOT_PRODUCTS[self._packed]
        factors = [self._e.builder.bitcast(each, kind) for each in (x, y)]
        if self._packed == "int16":  # This one takes no total.
            return self._e.builder.add(total, self._e.call(instruction, self._kind, factors))
        return self._e.call(instruction, self._kind, [total, *factors])

    def multiply(self, first: llvm.Value, height: int) -> list[list[llvm.Value]]:
        e, builder, zero = self._e, self._e.builder, llvm.Constant(self._kind, None)
        starts = [self._start_of(e.add(first, r)) for r in range(height)]
        totals = [[Variable(e, zero) for _ in range(self._width)] for _ in starts]
        for r in range(height):
            for line in range(0, self._width * self._bytes, 64):
                e.prefetch(e.offset(self._row_of_c(e.add(first, r)), line))

        def add_term(t: llvm.Value) -> None:
            column = e.load(self._a_columns, t, ir.INDEX)
            source = e.offset(self._b, e.load(self._b_rows, t, ir.INDEX))
            row = [self._load(source, v) for v in range(self._width)]
            for start, own in zip(starts, totals, strict=True):
                element = e.load(e.offset(start, column), 0, self._dtype)
                factor = registers.splat(builder, element, self._kind.count)
                for total, x in zip(own, row, strict=True):
                    total.set(self._multiply_add(factor, x, total.get()))

        # A tile of one cache line does little for each term, so four share the loop's own work.
        together = 4 if self._width * self._bytes <= 64 else 1
        for first_term, count in vector_loop(e, self._depth, together):
            for t in range(count):
                add_term(e.add(first_term, t))
        return [[total.get() for total in own] for own in totals]

    def _load(self, row: llvm.Value, vector: int) -> llvm.Value:
        return vectors.load(self._e, self._e.offset(row, vector * self._bytes), self._kind)

    def store(
        self, tile: list[list[llvm.Value]], first: llvm.Value, left: llvm.Value, then: llvm.Block
    ) -> None:
        """A whole tile goes to C, and the code goes on at `then`. Another is only set aside."""
        e, builder = self._e, self._e.builder
        is_wide = builder.icmp_signed("==", self._columns, I64(self._width * self._kind.count))
        with builder.if_then(
            builder.and_(is_wide, builder.icmp_signed(">=", left, I64(len(tile))))
        ):
            for r, own in enumerate(tile):
                row = self._row_of_c(e.add(first, r))
                old = builder.select(self._adds, row, self._zeros)
                for v, x in enumerate(own):
                    total = e.elementwise("add", self._dtype, self._load(old, v), x)
                    vectors.store(e, total, e.offset(row, v * self._bytes))
            builder.branch(then)
        for index, x in enumerate(x for own in tile for x in own):
            vectors.store(e, x, e.offset(self._spilled, index * self._bytes))

    def _row_of_c(self, row: llvm.Value) -> llvm.Value:
        return self._e.offset(self._c, self._e.multiply(row, self._c_row))

    def store_part(self, first: llvm.Value, height: llvm.Value) -> None:
        e, lanes = self._e, self._kind.count
        with e.loop(self._columns, 0, lanes) as j:
            mask = vectors.first_lanes(e, e.subtract(self._columns, j), lanes)
            with e.loop(height) as r:
                index = e.add(e.multiply(r, self._width * lanes), j)
                total = Variable(e, e.load(self._spilled, index, self._dtype, lanes))
                place = e.at(self._row_of_c(e.add(first, r)), j, self._dtype)
                with e.builder.if_then(self._adds):
                    old = vectors.load(e, place, self._kind, mask)
                    total.set(e.elementwise("add", self._dtype, old, total.get()))
                vectors.store(e, total.get(), place, mask)


@shared_function(VOID, POINTER, POINTER, I64, I64, I64, POINTER, I64)
def pack_panel(e: Emitter, dtype_name: str, given_name: str, order: str) -> None:
    """Converts on the way. `order` says whether B's "rows" or its "columns" are contiguous."""
    b, b_rows, b_column, depth, columns, panel, strip = e.builder.function.args
    dtype, given = np.dtype(dtype_name), np.dtype(given_name)
    kind = _vector_type(dtype)
    lanes = kind.count

    def load(address: llvm.Value, mask: llvm.Value | None) -> llvm.Value:
        bits = vectors.load(e, address, llvm.VectorType(registers.memory_type(given), lanes), mask)
        x = conversions.from_memory(e.builder, bits, given)
        return x if given == dtype else conversions.convert(e.builder, x, given, dtype)

    def store(x: llvm.Value, t: llvm.Value, j: llvm.Value) -> None:
        e.store(x, panel, e.add(e.multiply(t, strip), j), dtype)

    def row(t: llvm.Value) -> llvm.Value:
        return e.offset(b, e.load(b_rows, t, ir.INDEX))

    if order == "rows":
        with e.loop(depth) as t, e.loop(strip, 0, lanes) as j:
            e.prefetch(e.at(row(t), e.add(j, strip), given))  # for the next panel
            for mask in vectors.masks(e, e.subtract(columns, j), lanes):
                store(load(e.at(row(t), j, given), mask), t, j)
        return
    last = e.subtract(columns, 1)
    with e.loop(strip, 0, lanes) as j:
        starts = [e.multiply(e.minimum(e.add(j, i), last), b_column) for i in range(lanes)]
        with e.loop(depth, 0, lanes) as t:
            corner, mask = row(t), vectors.first_lanes(e, e.subtract(depth, t), lanes)
            block = [load(e.offset(corner, start), mask) for start in starts]
            for i, x in enumerate(transposed(e.builder, block)):
                store(x, e.add(t, i), j)


@shared_function(VOID, POINTER, POINTER, I64)
def add_row(e: Emitter, dtype_name: str) -> None:
    (total, part, count), dtype = e.builder.function.args, np.dtype(dtype_name)
    kind = _vector_type(dtype)
    with e.loop(count, 0, kind.count) as j:
        for mask in vectors.masks(e, e.subtract(count, j), kind.count):
            x, y = (vectors.load(e, e.at(row, j, dtype), kind, mask) for row in (total, part))
            vectors.store(e, e.elementwise("add", dtype, x, y), e.at(total, j, dtype), mask)
