"""Our own matrix product, for convolutions and for integers.

It has the shape of Goto and van de Geijn's ("Anatomy of high-performance matrix multiplication",
2008): a block of B is packed into panels, and a tile of C stays in registers for the depth of the
block. A is read where it lies. Its rows and columns may be given as tables of offsets, so a
convolution needs no matrix of patches.

There is one compiled function for each dtype and tile, which all programs share.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import llvmlite.binding
import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.library.loops import Index, larger, multiply_add, smaller
from minirt.compile.llvm import registers, symbols
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Instructions, as_i64
from minirt.compile.llvm.registers import I1, I32, I64, POINTER, VOID
from minirt.native.loader import disk_cache, object_code

_DEPTH = 256
_BLOCK_ROW_BYTES = 768
"""With `_DEPTH`, a packed block of 192 KiB: it stays in the second-level cache."""
_NAME = "gemm"


class Problem(NamedTuple):
    """C[i, j] = sum over t of A[i, t] * B[t, j]. Strides and offsets count elements."""

    m: Index
    n: Index
    k: Index
    a: llvm.Value
    a_row: Index
    a_column: Index
    b: llvm.Value
    b_row: Index
    b_column: Index
    c: llvm.Value
    c_row: Index
    a_row_table: llvm.Value = POINTER(None)
    """If not null, the int64 offset of each row, in place of the stride. The same for columns."""
    a_column_table: llvm.Value = POINTER(None)


def _vector_bytes() -> int:
    return 64 if "+avx512f" in object_code.cpu_description()[2] else 32


def workspace(e: Emitter, n: Index, k: Index, dtype: ir.DType) -> llvm.Value:
    """Memory for a packed block, on a cache line."""
    builder = e.builder
    row = builder.add(builder.mul(as_i64(n), I64(dtype.itemsize)), I64(2 * _vector_bytes()))
    nbytes = builder.mul(smaller(e, row, _BLOCK_ROW_BYTES), smaller(e, k, _DEPTH))
    memory = e.scratch(builder.add(nbytes, I64(64)))
    return e.offset(memory, builder.and_(builder.neg(builder.ptrtoint(memory, I64)), I64(63)))


def multiply(e: Emitter, dtype: ir.DType, problem: Problem, packed: llvm.Value) -> None:
    """For floats and integers of 32 or 64 bits."""
    is_narrow = isinstance(problem.n, int) and problem.n * dtype.itemsize <= _vector_bytes()
    symbol = _symbol(dtype.name.removeprefix("u"), 1 if is_narrow else 2)
    e.call(symbol, VOID, [*map(as_i64, problem), packed])


@symbols.finder("gemm")
def _symbol(dtype: str, vectors: str) -> int:
    key = disk_cache.key_for(_NAME, dtype, vectors, folders=("compile/llvm", "compile/library"))
    code = disk_cache.read(key)
    if code is None:
        module = llvm.Module()
        module.triple, module.data_layout = (
            object_code.cpu_description()[0],
            object_code.data_layout(),
        )
        _Writer(module, np.dtype(dtype), int(vectors)).emit()
        code = object_code.emit(
            llvmlite.binding.parse_assembly(str(module)), [_NAME], optimize=False
        )
        disk_cache.write(key, code)
    return object_code.load(code)[_NAME]


class _Writer(Instructions):
    def __init__(self, module: llvm.Module, dtype: ir.DType, vectors: int) -> None:
        pointers = ("a", "b", "c", "a_row_table", "a_column_table")
        kinds = [POINTER if name in pointers else I64 for name in Problem._fields]
        function = llvm.Function(module, llvm.FunctionType(VOID, [*kinds, POINTER]), _NAME)
        super().__init__(function)
        *arguments, self.packed = function.args
        self.p, self.dtype = Problem(*arguments), dtype
        # A tile fills the 16 vector registers of AVX2, with room for a row of B and one of A.
        self.rows = 6 if vectors == 2 else 8
        self.columns = vectors * _vector_bytes() // dtype.itemsize
        self.row_type = llvm.VectorType(registers.register_type(dtype), self.columns)
        self.zero = llvm.Constant(self.row_type, None)
        self.a_offsets = self.stack(I64, _DEPTH)
        self.tile = self.stack(self.row_type, self.rows)
        self.tile.align = 64

    def emit(self) -> None:
        p, builder = self.p, self.builder
        with (
            self._blocks(p.n, _BLOCK_ROW_BYTES // self.dtype.itemsize) as (j, width),
            self.loop(larger(self, p.k, 1), 0, _DEPTH) as t,  # with no terms, C still gets zeros
        ):
            depth = smaller(self, builder.sub(p.k, t), _DEPTH)
            with self.loop(depth) as step:
                offset = self._offset(builder.add(t, step), p.a_column, p.a_column_table)
                self.store(offset, self.a_offsets, step, ir.INDEX)
            with self._blocks(width, self.columns) as (start, columns):
                corner = builder.add(
                    builder.mul(t, p.b_row), builder.mul(builder.add(j, start), p.b_column)
                )
                self._pack(self._at(p.b, corner), self._panel(start, depth), depth, columns)
            with self._blocks(p.m, self.rows) as (i, rows):
                starts = self._row_starts(i)
                with self._blocks(width, self.columns) as (start, columns):
                    self._multiply_tile(starts, self._panel(start, depth), depth)
                    corner = builder.add(builder.mul(i, p.c_row), builder.add(j, start))
                    is_first = builder.icmp_signed("==", t, I64(0))
                    self._store_tile(self._at(p.c, corner), rows, columns, is_first)
        builder.ret_void()

    @contextlib.contextmanager
    def _blocks(self, count: Index, size: int) -> Iterator[tuple[llvm.Value, llvm.Value]]:
        with self.loop(count, 0, size) as start:
            yield start, smaller(self, self.builder.sub(count, start), size)

    def _at(self, pointer: llvm.Value, index: Index) -> llvm.Value:
        return self.at(pointer, index, self.dtype)

    def _row(self, pointer: llvm.Value, index: llvm.Value) -> llvm.Value:
        return self.builder.gep(pointer, [index], source_etype=self.row_type)

    def _panel(self, start: llvm.Value, depth: llvm.Value) -> llvm.Value:
        return self._at(self.packed, self.builder.mul(start, depth))

    def _offset(self, index: llvm.Value, stride: Index, table: llvm.Value) -> llvm.Value:
        builder = self.builder
        has_table = builder.icmp_unsigned("!=", table, POINTER(None))
        # Without a table, this reads any word that is there to be read.
        address = builder.select(has_table, self.at(table, index, ir.INDEX), self.a_offsets)
        return builder.select(has_table, builder.load(address, typ=I64), builder.mul(index, stride))

    def _row_starts(self, first: llvm.Value) -> list[llvm.Value]:
        """Past the last row of A, a tile repeats that row."""
        p, last = self.p, self.builder.sub(self.p.m, I64(1))
        rows = [smaller(self, self.builder.add(first, I64(r)), last) for r in range(self.rows)]
        return [self._at(p.a, self._offset(row, p.a_row, p.a_row_table)) for row in rows]

    def _masks(self, columns: llvm.Value) -> Iterator[llvm.Value | None]:
        """The caller emits its code twice: for a full row, and under a mask for a partial one."""
        builder = self.builder
        with builder.if_else(builder.icmp_signed("==", columns, I64(self.columns))) as (full, part):
            with full:
                yield None
            with part:
                limit = registers.splat(builder, builder.trunc(columns, I32), self.columns)
                yield builder.icmp_signed("<", registers.integers(I32, range(self.columns)), limit)

    def _masked(self, action: str) -> str:
        return f"llvm.masked.{action}.v{self.columns}{self.row_type.element.intrinsic_name}.p0"

    def _load_row(self, address: llvm.Value, mask: llvm.Value | None) -> llvm.Value:
        if mask is None:
            return self.load(address, 0, self.dtype, self.columns)
        return self.call(self._masked("load"), self.row_type, [address, I32(1), mask, self.zero])

    def _pack(
        self, source: llvm.Value, panel: llvm.Value, depth: llvm.Value, columns: llvm.Value
    ) -> None:
        p, builder = self.p, self.builder
        with builder.if_else(builder.icmp_signed("==", p.b_column, I64(1))) as (by_rows, otherwise):
            with by_rows:
                for mask in self._masks(columns):
                    with self.loop(depth) as t:
                        row = self._load_row(self._at(source, builder.mul(t, p.b_row)), mask)
                        builder.store(row, self._row(panel, t), align=_vector_bytes())
            with otherwise, self.loop(self.columns, 0, 4) as j:
                last = builder.sub(columns, I64(1))
                chosen = [smaller(self, builder.add(j, I64(i)), last) for i in range(4)]
                starts = [self._at(source, builder.mul(column, p.b_column)) for column in chosen]
                with self.loop(depth) as t:
                    lanes = [self.load(x, builder.mul(t, p.b_row), self.dtype) for x in starts]
                    self.store(
                        registers.pack_lanes(builder, lanes), self._row(panel, t), j, self.dtype
                    )

    def _multiply_tile(
        self, starts: list[llvm.Value], panel: llvm.Value, depth: llvm.Value
    ) -> None:
        builder = self.builder
        before, body, after = builder.block, self.block(), self.block()
        builder.cbranch(builder.icmp_signed(">", depth, I64(0)), body, after)
        builder.position_at_end(body)
        t, sums = builder.phi(I64), [builder.phi(self.row_type) for _ in starts]
        offset = self.load(self.a_offsets, t, ir.INDEX)
        row = builder.load(self._row(panel, t), typ=self.row_type, align=_vector_bytes())
        updated = []
        for start, total in zip(starts, sums, strict=True):
            factor = registers.splat(builder, self.load(start, offset, self.dtype), self.columns)
            updated.append(multiply_add(self, self.dtype, factor, row, total))
        following = builder.add(t, I64(1))
        builder.cbranch(builder.icmp_signed("<", following, depth), body, after)
        t.add_incoming(I64(0), before)
        t.add_incoming(following, body)
        builder.position_at_end(after)
        finals = [builder.phi(self.row_type) for _ in starts]
        for r, (total, final, value) in enumerate(zip(sums, finals, updated, strict=True)):
            for phi in (total, final):
                phi.add_incoming(self.zero, before)
                phi.add_incoming(value, body)
            builder.store(final, self._row(self.tile, I64(r)), align=_vector_bytes())

    def _store_tile(
        self, corner: llvm.Value, rows: llvm.Value, columns: llvm.Value, is_first: llvm.Value
    ) -> None:
        builder = self.builder
        add = builder.fadd if self.dtype.kind == "f" else builder.add
        for mask in self._masks(columns):
            with self.loop(rows) as r:
                source = self._row(self.tile, r)
                target = self._at(corner, builder.mul(r, self.p.c_row))
                with builder.if_then(builder.xor(is_first, I1(1))):
                    total = add(self._load_row(source, None), self._load_row(target, mask))
                    self.store(total, source, 0, self.dtype)
                row = self._load_row(source, None)
                if mask is None:
                    self.store(row, target, 0, self.dtype)
                else:
                    self.call(self._masked("store"), VOID, [row, target, I32(1), mask])
