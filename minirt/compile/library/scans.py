"""`cumulative`: running totals along one axis, which take their terms in order."""

from collections.abc import Sequence

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir import costs
from minirt.compile.ir.target import target
from minirt.compile.library.loops import lanes_for, offset_of, vector_loop
from minirt.compile.llvm import parallel, registers
from minirt.compile.llvm.conversions import convert
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.numbers import Number
from minirt.compile.llvm.registers import I64, Register

_STRIP = target().l1_bytes // 64
"""So many columns are scanned together. Their totals stay in the first-level cache, or with a few
columns in registers."""


class _Accumulator:
    """Converts to and from wide totals as it loads and stores, so that no wide array is made."""

    def __init__(self, e: Emitter, op: ir.Op) -> None:
        wide = ir.widened_op(op) or op
        self._e, self._body = e, wide.regions[0]
        self.arithmetic = [each for each in self._body.walk() if each.name in ir.ELEMENTWISE]
        self.dtypes = [x.dtype for x in wide.results]

    def load(self, arrays: Sequence[ir.Value], at: Number, width: int) -> list[Register]:
        e = self._e
        return [
            convert(e.builder, e.load(e.pointer(x), at, x.dtype, width), x.dtype, dtype)
            for x, dtype in zip(arrays, self.dtypes, strict=True)
        ]

    def store(self, totals: Sequence[Register], arrays: Sequence[ir.Value], at: Number) -> None:
        for total, x, dtype in zip(totals, arrays, self.dtypes, strict=True):
            self._e.store(
                convert(self._e.builder, total, dtype, x.dtype), self._e.pointer(x), at, x.dtype
            )

    def combine(self, totals: Sequence[Register], terms: Sequence[Register]) -> list[Register]:
        return self._e.apply(self._body, [*totals, *terms])


def emit(e: Emitter, op: ir.Op) -> None:
    shape, axis, builder = op.results[0].shape, op.attrs["axis"], e.builder
    outer, n, inner = e.product(shape[:axis]), e.length(shape[axis]), e.product(shape[axis + 1 :])
    accumulator, plane = _Accumulator(e, op), e.multiply(n, inner)
    strips = e.maximum(e.ceil_divide(inner, _STRIP), 1)

    def row(index: llvm.Value, step: llvm.Value) -> llvm.Value:
        along = builder.sub(builder.sub(n, I64(1)), step) if op.attrs["reverse"] else step
        return offset_of(e, [index, along], [plane, inner])

    def scan_strip(index: llvm.Value, start: llvm.Value) -> None:
        count = inner if isinstance(inner, int) and inner <= _STRIP else None
        columns = count or e.minimum(e.subtract(inner, start), _STRIP)

        def cells(i: int) -> list[tuple[llvm.Value, ir.DType]]:
            """For the real and any imaginary parts of a total, which are slow to interleave."""
            part = registers.part_dtype(dtype := accumulator.dtypes[i])
            nbytes, parts = (count or _STRIP) * part.itemsize, dtype.itemsize // part.itemsize
            return [(e.shared_stack(f"totals {i} {k}", nbytes), part) for k in range(parts)]

        def advance(step: llvm.Value, is_first: bool) -> None:
            corner = e.add(row(index, step), start)
            for column, width in vector_loop(e, columns, lanes_for(op.results)):
                totals = accumulator.load(op.operands, at := e.add(corner, column), width)
                if not is_first:
                    before = [
                        registers.from_parts(e.load(c, column, part, width) for c, part in cells(i))
                        for i in range(len(totals))
                    ]
                    totals = accumulator.combine(before, totals)
                for i, total in enumerate(totals):
                    for x, (cell, part) in zip(registers.parts(total), cells(i), strict=True):
                        e.store(x, cell, column, part)
                accumulator.store(totals, op.results, at)

        advance(I64(0), True)
        with e.loop(n, 1) as step:
            advance(step, False)

    steps = 2 * sum(map(costs.instructions, accumulator.arithmetic))
    with builder.if_then(builder.icmp_signed("!=", e.size(op.results[0]), I64(0))):
        count = e.multiply(outer, strips)
        cycles = e.multiply(e.multiply(n, steps), e.ceil_divide(e.minimum(inner, _STRIP), 4))
        with parallel.ranges(e, count, cycles) as (first, last), e.loop(last, first) as item:
            index, strip = e.unravel(item, [outer, strips])
            scan_strip(index, e.multiply(strip, _STRIP))
