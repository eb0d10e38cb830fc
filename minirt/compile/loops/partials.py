"""A reduction that several chunks have a share in: each has a partial result of its own."""

import dataclasses

from minirt.compile import ir
from minirt.compile.ir.polynomials import ZERO, Counter, Polynomial, product
from minirt.compile.ir.target import target
from minirt.compile.llvm import parallel, registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Number, Variable, as_i64
from minirt.compile.llvm.registers import I8, I64, POINTER, Register
from minirt.compile.loops.chunks import Chunks
from minirt.compile.loops.expressions import Load
from minirt.compile.loops.lanes import Point
from minirt.compile.loops.plan import plan_loops
from minirt.compile.loops.reductions import Reduction
from minirt.compile.loops.space import Body, Space


class Partials:
    """The first piece starts from the inits, and an array's lies in the result itself. So a
    single piece costs nothing more. The pieces are folded in their order."""

    def __init__(self, e: Emitter, op: ir.Op, pieces: Number) -> None:
        self._e, self._op, self._pieces = e, op, pieces
        self._size = product(map(Polynomial.of, op.results[0].shape))
        self._others = [ir.Value(x.dtype, (1,)) for x in op.results]
        self._firsts = [x if x.ndim else ir.Value(x.dtype, (1,)) for x in op.results]
        for x, first, others in zip(op.results, self._firsts, self._others, strict=True):
            if x.ndim:
                e.pointers[others] = self._memory(x)
            else:
                most = pieces if isinstance(pieces, int) else 2 * parallel.MOST_CHUNKS
                e.pointers[first] = e.stack(I8, most * x.dtype.itemsize)
                e.pointers[others] = e.at(e.pointers[first], 1, x.dtype)

    def _memory(self, x: ir.Value) -> Register:
        e, memory = self._e, Variable(self._e, POINTER(None))
        with e.builder.if_then(e.builder.icmp_signed(">", as_i64(self._pieces), I64(1))):
            memory.set(e.scratch(e.multiply(e.subtract(self._pieces, 1), e.nbytes(x))))
        return memory.get()

    def targets(self, piece: Number) -> list[ir.Value]:
        """Arrays that lie where the piece's results go."""
        e, size = self._e, Point.outside_loops(self._e).number(self._size)
        targets = [ir.Value(x.dtype, x.shape or (1,)) for x in self._op.results]
        for x, first, others in zip(targets, self._firsts, self._others, strict=True):
            own = e.at(e.pointers[others], e.multiply(e.subtract(piece, 1), size), x.dtype)
            e.pointers[x] = e.choose(piece, "==", 0, e.pointers[first], own)
        return targets

    def inits(self, piece: Number) -> list[Register]:
        reduction = Reduction(self._e, self._op, (), ZERO)
        return [
            registers.each_part(lambda a, b: self._e.choose(piece, "==", 0, a, b), init, neutral)
            for init, neutral in zip(reduction.inits, reduction.neutral, strict=True)
        ]

    def fill(self, piece: Number) -> list[ir.Value]:
        """The piece's targets, with its inits in them."""
        targets, inits, counter = self.targets(piece), self.inits(piece), Counter(self._size)

        def store(point: Point) -> None:
            for x, init in zip(targets, inits, strict=True):
                point.store(init, x, self._at(counter))

        self._each_result(counter, store)
        return targets

    def fold(self) -> None:
        e, result, piece = self._e, Counter(self._size), Counter(ZERO)
        offset = self._at(result)
        elements = [Load(x, Polynomial.of(piece) * self._size + offset) for x in self._others]
        reduction = Reduction(e, self._op, elements, offset)
        reduction.targets = self._firsts

        def fold_pieces(point: Point) -> None:
            reduction.begin(point.width, is_compensated=True)
            with e.loop(e.subtract(self._pieces, 1)) as index:
                reduction.add(point.at(piece, index))
                reduction.end_block()
            reduction.write(point, reduction.total(), is_initialized=True)

        with e.builder.if_then(e.builder.icmp_signed(">", as_i64(self._pieces), I64(1))):
            hot = set(e.hot)
            self._each_result(result, fold_pieces)
            e.hot = hot  # Its share of the work is small.
        for x, first in zip(self._op.results, self._firsts, strict=True):
            e.bind(x, e.pointers[first])

    def _at(self, counter: Counter) -> Polynomial:
        return ZERO if self._size.constant == 1 else Polynomial.of(counter)

    def _each_result(self, counter: Counter, body: Body) -> None:
        e, pieces = self._e, self._pieces
        plan = plan_loops([counter], [], [Load(x, self._at(counter)) for x in self._op.results])
        if isinstance(pieces, int) and (self._size.constant or 0) * pieces > target().chunk_cycles:
            plan = dataclasses.replace(plan, cycles=plan.cycles * pieces)
        else:  # Short code matters more here than the last bit of speed.
            plan = dataclasses.replace(
                plan,
                parallel={},
                masks_all=plan.masks_tail,
                width=min(plan.width, target().lanes(8)),
            )
        with Chunks(e, plan).each() as chunk:
            Space(e, plan, chunk.spans).run(body)
