"""Inlines the body of a reduction, scatter or sort: a region of scalars, for several lanes."""

import collections
import contextlib
from collections.abc import Iterator, MutableMapping, Sequence

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.llvm import arithmetic, conversions, registers, ufunc_loops
from minirt.compile.llvm.instructions import Instructions, Variable
from minirt.compile.llvm.registers import I1, I8, Register
from minirt.errors import CompileError


class Inliner:
    """Lanes may disagree. So every branch runs, and a loop runs until its last lane has ended."""

    def __init__(
        self, code: Instructions, captured: MutableMapping[ir.Value, Register], width: int
    ) -> None:
        self._code, self._builder, self._width = code, code.builder, width
        self._known = collections.ChainMap({}, captured)
        self._active = registers.splat(code.builder, I1(1), width)
        """The lanes whose results count. The others must not keep a loop going."""

    def inline(self, region: ir.Region, arguments: Sequence[Register] = ()) -> list[Register]:
        self._known.update(zip(region.parameters, arguments, strict=True))
        for op in region.ops:
            self._known.update(zip(op.results, self._operation(op), strict=True))
        return self._in_all_lanes(region.results)

    def _in_all_lanes(self, values: Sequence[ir.Value]) -> list[Register]:
        return [registers.splat(self._builder, self._known[x], self._width) for x in values]

    def _operation(self, op: ir.Op) -> Sequence[Register]:
        if not any(x.ndim for x in (*op.operands, *op.results)):
            if op.name in ir.ELEMENTWISE:
                return [
                    arithmetic.compute(self._builder, op, [self._known[x] for x in op.operands])
                ]
            match op.name:
                case "constant":
                    return [registers.constant(op.attrs["value"])]
                case "case":
                    return self._case(op)
                case "while":
                    return self._while(op)
                case "ufunc":
                    return self._ufunc(op)
        raise CompileError(
            f"The body of a reduction, scatter or sort uses {op.name} to make {list(op.results)}. "
            "Only arithmetic, conditions and loops on scalars are supported there."
        )

    @contextlib.contextmanager
    def _only(self, lanes: llvm.Value) -> Iterator[None]:
        outer, self._active = self._active, self._builder.and_(self._active, lanes)
        yield
        self._active = outer

    def _select(self, yes: Register, no: Register) -> Register:
        return registers.each_part(
            lambda *parts: self._builder.select(self._active, *parts), yes, no
        )

    def _case(self, op: ir.Op) -> list[Register]:
        builder, (chosen,) = self._builder, self._in_all_lanes(op.operands)
        index: llvm.Value = conversions.convert(builder, chosen, op.operands[0].dtype, ir.INDEX)
        last = len(op.regions) - 1
        index = registers.intrinsic(builder, "umin", index, registers.filled(index.type, last))
        results: list[Register] = []
        for number, branch in enumerate(op.regions):
            with self._only(
                builder.icmp_unsigned("==", index, registers.filled(index.type, number))
            ):
                found = self.inline(branch)
                results = list(map(self._select, found, results)) if number else found
        return results

    def _while(self, op: ir.Op) -> list[Register]:
        code, builder, (condition, body) = self._code, self._builder, op.regions
        variables = [Variable(code, x) for x in self._in_all_lanes(op.operands)]
        with code.repeat() as go_on_if:
            state = [variable.get() for variable in variables]
            with self._only(*self.inline(condition, state)):
                go_on_if(registers.any_lane(builder, self._active))
                following = map(self._select, self.inline(body, state), state)
                for variable, x in zip(variables, following, strict=True):
                    variable.set(x)
        return state

    def _ufunc(self, op: ir.Op) -> list[Register]:
        """An elementwise loop has no workspace, so it cannot fail."""
        code, width = self._code, self._width
        dtypes = [x.dtype for x in (*op.operands, *op.results)]
        cells = [(code.stack(I8, width * dtype.itemsize), 0, dtype) for dtype in dtypes]
        for x, cell in zip(self._in_all_lanes(op.operands), cells, strict=False):
            code.store(x, *cell)
        pointers, steps = [cell[0] for cell in cells], [dtype.itemsize for dtype in dtypes]
        ufunc_loops.call(code, op.attrs["name"], dtypes, pointers, [width], steps)
        return [code.load(*cell, width) for cell in cells[len(op.operands) :]]
