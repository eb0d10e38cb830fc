"""`cumulative`: running totals along one axis, which take their terms in order."""

from collections.abc import Sequence

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir import costs
from minirt.compile.ir.target import target
from minirt.compile.library.loops import lanes_for, offset_of, vector_loop
from minirt.compile.llvm import parallel
from minirt.compile.llvm.conversions import convert
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable
from minirt.compile.llvm.numbers import Number
from minirt.compile.llvm.registers import I64, Register

_STRIP = target().l1_bytes // 64
"""So many columns are scanned together. Their totals stay in the first-level cache."""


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

    def scan_line(index: llvm.Value) -> None:
        first = accumulator.load(op.operands, row(index, I64(0)), 1)
        accumulator.store(first, op.results, row(index, I64(0)))
        variables = [Variable(e, x) for x in first]
        with e.loop(n, 1) as step:
            terms = accumulator.load(op.operands, at := row(index, step), 1)
            totals = accumulator.combine([variable.get() for variable in variables], terms)
            accumulator.store(totals, op.results, at)
            for variable, total in zip(variables, totals, strict=True):
                variable.set(total)

    def scan_strip(index: llvm.Value, start: llvm.Value) -> None:
        count = inner if isinstance(inner, int) and inner <= _STRIP else None
        columns = count or e.minimum(e.subtract(inner, start), _STRIP)
        memory = [
            (e.shared_stack(f"totals {i}", _STRIP * dtype.itemsize), dtype)
            for i, dtype in enumerate(accumulator.dtypes)
        ]

        def advance(step: llvm.Value, is_first: bool) -> None:
            corner = e.add(row(index, step), start)
            for column, width in vector_loop(e, columns, lanes_for(op.results)):
                totals = accumulator.load(op.operands, at := e.add(corner, column), width)
                if not is_first:
                    before = [e.load(cells, column, dtype, width) for cells, dtype in memory]
                    totals = accumulator.combine(before, totals)
                for total, (cells, dtype) in zip(totals, memory, strict=True):
                    e.store(total, cells, column, dtype)
                accumulator.store(totals, op.results, at)

        advance(I64(0), True)
        with e.loop(n, 1) as step:
            advance(step, False)

    steps = 2 * sum(map(costs.instructions, accumulator.arithmetic))
    with builder.if_then(builder.icmp_signed("!=", e.size(op.results[0]), I64(0))):
        if isinstance(inner, int) and inner == 1:
            cycles = e.multiply(n, steps)
            with parallel.ranges(e, outer, cycles) as (first, last), e.loop(last, first) as index:
                scan_line(index)
            return
        count = e.multiply(outer, strips)
        cycles = e.divide(e.multiply(n, e.multiply(e.minimum(inner, _STRIP), steps)), 4)
        with parallel.ranges(e, count, cycles) as (first, last), e.loop(last, first) as item:
            index, strip = e.unravel(item, [outer, strips])
            scan_strip(index, e.multiply(strip, _STRIP))
