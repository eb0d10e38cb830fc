"""The wide running totals that `ir.widened_op` asks for."""

from collections.abc import Callable, Sequence

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.llvm import conversions
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.numbers import Number
from minirt.compile.llvm.registers import Register


def _as_it_is(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value]:
    return b.emit(op.name, op.operands, [x.type for x in op.results], op.attrs, op.regions)


def expand(
    b: ir.Builder, op: ir.Op, build: Callable[[ir.Builder, ir.Op], Sequence[ir.Value]] = _as_it_is
) -> Sequence[ir.Value] | None:
    """The wide operation between two conversions, which fuse with their neighbours."""
    wide = ir.widened_op(op)
    if wide is None:
        return None
    pairs = zip(op.operands, wide.operands, strict=True)
    wide.operands = tuple(b.convert(x, y.dtype) for x, y in pairs)
    return [b.convert(x, y.dtype) for x, y in zip(build(b, wide), op.results, strict=True)]


class Accumulator:
    """For a routine that converts as it loads and stores, so that no wide array is made."""

    def __init__(self, e: Emitter, op: ir.Op) -> None:
        wide = ir.widened_op(op) or op
        self._e, self._body = e, wide.regions[0]
        self.arithmetic = [each for each in self._body.walk() if each.name in ir.ELEMENTWISE]
        self.is_wider = wide is not op
        self.dtypes = [x.dtype for x in wide.results]

    def load(self, arrays: Sequence[ir.Value], at: Number, width: int) -> list[Register]:
        e = self._e
        return [
            self._converted(e.load(e.pointer(x), at, x.dtype, width), x.dtype, dtype)
            for x, dtype in zip(arrays, self.dtypes, strict=True)
        ]

    def store(self, totals: Sequence[Register], arrays: Sequence[ir.Value], at: Number) -> None:
        for total, x, dtype in zip(totals, arrays, self.dtypes, strict=True):
            self._e.store(self._converted(total, dtype, x.dtype), self._e.pointer(x), at, x.dtype)

    def load_wide(self, memory: Sequence[llvm.Value], at: Number, width: int) -> list[Register]:
        return [self._e.load(p, at, d, width) for p, d in zip(memory, self.dtypes, strict=True)]

    def store_wide(
        self, totals: Sequence[Register], memory: Sequence[llvm.Value], at: Number
    ) -> None:
        for total, pointer, dtype in zip(totals, memory, self.dtypes, strict=True):
            self._e.store(total, pointer, at, dtype)

    def combine(self, totals: Sequence[Register], terms: Sequence[Register]) -> list[Register]:
        return self._e.apply(self._body, [*totals, *terms])

    def _converted(self, x: Register, source: ir.DType, target: ir.DType) -> Register:
        return x if source == target else conversions.convert(self._e.builder, x, source, target)
