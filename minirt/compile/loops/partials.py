"""A reduction that several chunks have a share in: each has a partial result of its own."""

import dataclasses

from minirt.compile import ir
from minirt.compile.ir.polynomials import ZERO, Counter, Polynomial, product
from minirt.compile.ir.target import target
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Number, Variable, as_i64
from minirt.compile.llvm.registers import I8, I64, POINTER, VOID, Register
from minirt.compile.llvm.shared_code import shared_function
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
                most = pieces if isinstance(pieces, int) else 2 * target().most_chunks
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
                point.store(init, x, _at(counter))

        _each_result(self._e, counter, targets, self._pieces, store)
        return targets

    def fold(self) -> None:
        e, op, pieces, first = self._e, self._op, self._pieces, self._firsts[0]
        with e.builder.if_then(e.builder.icmp_signed(">", as_i64(pieces), I64(1))):
            if ir.binary_name(op.regions[0]) == "add" and not _is_long(self._size, pieces):
                memory = [e.pointers[x] for x in (first, *self._others)]
                e.call(
                    _add_pieces(first.dtype.name), VOID, [*memory, e.size(first), as_i64(pieces)]
                )
            else:
                hot = set(e.hot)
                _fold(e, op, self._firsts, self._others, pieces)
                e.hot = hot  # Its share of the work is small.
        for x, first in zip(op.results, self._firsts, strict=True):
            e.bind(x, e.pointers[first])


def _fold(
    e: Emitter, op: ir.Op, firsts: list[ir.Value], others: list[ir.Value], pieces: Number
) -> None:
    result, piece = Counter(product(map(Polynomial.of, firsts[0].shape))), Counter(ZERO)
    elements = [Load(x, Polynomial.of(piece) * result.length + _at(result)) for x in others]
    reduction = Reduction(e, op, elements, _at(result))
    reduction.targets = firsts

    def fold_pieces(point: Point) -> None:
        reduction.begin(point.width, is_compensated=True)
        with e.loop(e.subtract(pieces, 1)) as index:
            reduction.add(point.at(piece, index))
            reduction.end_block()
        reduction.write(point, reduction.total(), is_initialized=True)

    _each_result(e, result, firsts, pieces, fold_pieces)


@shared_function(VOID, POINTER, POINTER, I64, I64)
def _add_pieces(e: Emitter, dtype: str) -> None:
    """The usual fold, which would take as long to compile as a small sum itself."""
    b, (first, others, size, pieces) = ir.Builder(), e.builder.function.args
    x, zero = b.parameter(dtype, [None, None]), b.constant(0, dtype)
    (total,) = b.reduce([x], [zero], [0], "add")
    e.scalars |= {b.size_value(x.shape[1]): size, zero: registers.zero(x.dtype)}
    e.pointers |= {total: first, x: others}
    assert total.op is not None
    _fold(e, total.op, [total], [x], pieces)


def _at(counter: Counter) -> Polynomial:
    return ZERO if counter.length.constant == 1 else Polynomial.of(counter)


def _is_long(size: Polynomial, pieces: Number) -> bool:
    return isinstance(pieces, int) and (size.constant or 0) * pieces > target().chunk_cycles


def _each_result(
    e: Emitter, counter: Counter, results: list[ir.Value], pieces: Number, body: Body
) -> None:
    plan = plan_loops([counter], [], [Load(x, _at(counter)) for x in results])
    if _is_long(counter.length, pieces):
        plan = dataclasses.replace(plan, cycles=plan.cycles * pieces)
    else:  # Short code matters more here than the last bit of speed.
        width = min(plan.width, target().lanes(8))
        plan = dataclasses.replace(plan, parallel={}, masks_all=plan.masks_tail, width=width)
    with Chunks(e, plan).each() as chunk:
        Space(e, plan, chunk.spans).run(body)
