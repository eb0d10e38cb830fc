"""Reductions inside a loop nest, along the vector loop or across it."""

import functools
import math
from collections.abc import Callable, Sequence

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.polynomials import Counter, Polynomial
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable
from minirt.compile.llvm.registers import I32, Register, each_part
from minirt.compile.loops.expressions import Element
from minirt.compile.loops.lanes import Point
from minirt.compile.loops.plan import MOST_INNER_ELEMENTS, passes_of
from minirt.compile.loops.space import Body, Space

_PASSES_IN_BLOCK = 32
_MOST_PLAIN_PASSES = {4: 128, 8: 1024}
"""By a float's bytes: a sum of so few terms in each lane needs no compensation."""


class Reduction:
    """One `reduce` operation, whose result's elements lie at `offset`."""

    def __init__(
        self, emitter: Emitter, op: ir.Op, elements: Sequence[Element], offset: Polynomial
    ) -> None:
        self._emitter, self._builder = emitter, emitter.builder
        self.op, self._offset, self.elements = op, offset, elements
        self.targets: Sequence[ir.Value] = op.results
        """Where it writes: the results, or memory for a part of them."""
        self.adds_to_stored = False
        """Whether the targets hold the fold of other elements already, and so need no inits."""
        self.inits = [emitter.scalars[x] for x in op.operands[len(op.results) :]]
        dtype = op.results[0].dtype
        is_sum = ir.binary_name(op.regions[0]) == "add"
        self._is_float_sum = is_sum and ir.kind(dtype) in "fc"
        self._is_sum = is_sum
        self._float_bytes = max(registers.part_dtype(dtype).itemsize, 4)
        nothing = -0.0 if self._is_float_sum else 0  # Unlike 0.0, it changes no float.
        zero = each_part(lambda part: registers.filled(part.type, nothing), self.inits[0])
        self.neutral = [zero] if is_sum else self.inits
        self._partial: list[Variable] = []
        self._compensated: list[Variable] = []

    def _combine(self, left: Sequence[Register], right: Sequence[Register]) -> list[Register]:
        return self._emitter.apply(self.op.regions[0], [*left, *right])

    def _neutral_lanes(self, width: int) -> list[Register]:
        return [registers.splat(self._builder, x, width) for x in self.neutral]

    def _current(self) -> list[Register]:
        return [variable.get() for variable in self._partial]

    def needs_blocks(self, passes: float) -> bool:
        return self._is_float_sum and passes > _MOST_PLAIN_PASSES[self._float_bytes]

    def begin(self, width: int, *, is_compensated: bool = False) -> None:
        neutral = self._neutral_lanes(width)
        self._partial = [Variable(self._emitter, x) for x in neutral]
        count = 2 if is_compensated and self._is_float_sum else 0
        self._compensated = [Variable(self._emitter, neutral[0]) for _ in range(count)]

    def add(self, point: Point) -> None:
        """Fold in one pass's elements. Lanes that have none get neutral ones."""
        current = self._current()
        neutral = self._neutral_lanes(registers.width_of(current[0]))
        widen = functools.partial(self._widened, point)
        pairs = zip(self.elements, neutral, strict=True)
        elements = [each_part(widen, point.vector(node), filler) for node, filler in pairs]
        name = ir.binary_name(self.op.regions[0])
        if name in ("maximum", "minimum") and ir.kind(self.op.result.dtype) == "f":
            # So the next pass waits for one instruction, and not for the test for NaN as well.
            totals = [registers.intrinsic(self._builder, name, *elements, *current)]
            totals[0].fastmath.add("nsz")
        else:
            totals = self._combine(current, elements)
        for variable, x in zip(self._partial, totals, strict=True):
            variable.set(x)

    def _widened(self, point: Point, x: llvm.Value, neutral: llvm.Value) -> llvm.Value:
        builder, width, used = self._builder, registers.width_of(neutral), point.lanes.used
        if point.lanes.mask is not None:
            return builder.select(point.lanes.mask, x, neutral)
        if used == width:
            return x
        if used == 1:
            return builder.insert_element(neutral, x, I32(0))
        x = registers.shuffle(builder, x, [min(lane, used) for lane in range(width)])
        lanes = [lane + width * (lane >= used) for lane in range(width)]
        return registers.shuffle(builder, x, lanes, neutral)

    def end_block(self) -> None:
        """Move a float sum's partial result to a total that keeps its rounding errors (Knuth's
        two-sum). So the error does not grow with the number of blocks."""
        if not self._compensated:
            return
        builder, (total, error), (partial,) = self._builder, self._compensated, self._partial

        def lost(a: llvm.Value, b: llvm.Value, rounded: llvm.Value) -> llvm.Value:
            from_b = builder.fsub(rounded, a)
            from_a = builder.fsub(rounded, from_b)
            return builder.fadd(builder.fsub(a, from_a), builder.fsub(b, from_b))

        before, block = total.get(), partial.get()
        after = each_part(builder.fadd, before, block)
        total.set(after)
        error.set(each_part(builder.fadd, error.get(), each_part(lost, before, block, after)))
        partial.set(self._neutral_lanes(registers.width_of(block))[0])

    def _corrected(self, total: llvm.Value, error: llvm.Value) -> llvm.Value:
        size = registers.intrinsic(self._builder, "fabs", error)
        is_finite = self._builder.fcmp_ordered("<", size, registers.filled(size.type, math.inf))
        return self._builder.select(is_finite, self._builder.fadd(total, error), total)

    def total(self) -> list[Register]:
        if self._compensated:
            return [each_part(self._corrected, *(x.get() for x in self._compensated))]
        return self._current()

    def fold_lanes(self) -> list[Register]:
        current = self.total()
        while (half := registers.width_of(current[0]) // 2) > 0:
            halves = (range(half), range(half, 2 * half))
            current = self._combine(*([self._lanes(x, lanes) for x in current] for lanes in halves))
        return current

    def _lanes(self, x: Register, lanes: range) -> Register:
        return each_part(lambda part: registers.shuffle(self._builder, part, lanes), x)

    def _store(self, point: Point, values: Sequence[Register]) -> None:
        for target, x in zip(self.targets, values, strict=True):
            if target.ndim:
                point.store(x, target, self._offset)
            else:
                self._emitter.scalars[target] = x

    def initialize(self, point: Point) -> None:
        if not self.adds_to_stored:
            self._store(point, self.inits)

    def write(self, point: Point, values: list[Register], *, is_initialized: bool = False) -> None:
        if is_initialized or self.adds_to_stored:
            values = self._combine([point.load(x, self._offset) for x in self.targets], values)
        elif self._is_sum:  # Any other has begun with its inits.
            values = self._combine(self.inits, values)
        self._store(point, values)


def run_reductions(
    emitter: Emitter, space: Space, reductions: Sequence[Reduction], visit: Body
) -> None:
    """`visit` does one pass's work, and gives its elements to the reductions."""
    plan = space.plan
    rows = [counter for counter in plan.outer if counter in plan.reduced]
    with space.nest(space.start, [c for c in plan.outer if c not in rows]) as point:
        if plan.vector in plan.reduced or plan.vector.length.constant == 1:
            _along_vectors(space, point, rows, reductions, visit)
        else:
            _across_vectors(emitter, space, point, rows, reductions, visit)


def _along_vectors(
    space: Space,
    point: Point,
    rows: Sequence[Counter],
    reductions: Sequence[Reduction],
    visit: Body,
) -> None:
    """Each lane has a partial result, and the lanes are folded at the end."""
    plan = space.plan
    passes = passes_of([*rows, plan.vector, *plan.inner]) / plan.width
    is_blocked = any(reduction.needs_blocks(passes) for reduction in reductions)

    def end_block() -> None:
        for reduction in reductions:
            reduction.end_block()

    for reduction in reductions:
        reduction.begin(plan.width, is_compensated=is_blocked)
    with space.nest(point, rows) as row:
        blocks = (_PASSES_IN_BLOCK, end_block) if is_blocked else None
        space.run_vectors(row, lambda lanes: space.repeat(lanes, plan.inner, visit), blocks)
        end_block()
    for reduction in reductions:
        reduction.write(point, reduction.fold_lanes())


def _across_vectors(
    emitter: Emitter,
    space: Space,
    point: Point,
    rows: Sequence[Counter],
    reductions: Sequence[Reduction],
    visit: Body,
) -> None:
    """Each lane is a result. Many rows are taken a few at a time, and added to it in memory."""
    plan = space.plan
    inner_reduced = [counter for counter in plan.inner if counter in plan.reduced]
    inner_kept = [counter for counter in plan.inner if counter not in inner_reduced]

    def each_result(start: Point, body: Body) -> None:
        space.run_vectors(start, lambda lanes: space.repeat(lanes, inner_kept, body))

    def fold(run: Callable[[Point], None], is_initialized: bool) -> Body:
        def body(lanes: Point) -> None:
            for reduction in reductions:
                reduction.begin(lanes.width)
            run(lanes)
            for reduction in reductions:
                reduction.write(lanes, reduction.total(), is_initialized=is_initialized)

        return body

    if passes_of(rows) <= MOST_INNER_ELEMENTS:
        everything = [*rows, *inner_reduced]
        each_result(point, fold(lambda lanes: space.repeat(lanes, everything, visit), False))
        return

    def initialize(lanes: Point) -> None:
        for reduction in reductions:
            reduction.initialize(lanes)

    def some_rows(lanes: Point) -> None:
        with emitter.loop(last, first) as index:
            space.repeat(lanes.at(rows[-1], index), inner_reduced, visit)

    each_result(point, initialize)
    # Each row of a block is a stream for the prefetcher, unless the rows are short.
    count = MOST_INNER_ELEMENTS if passes_of([plan.vector]) <= 64 else 8
    with space.nest(point, rows[:-1]) as outer, space.blocks(rows[-1], count) as (first, last):
        each_result(outer, fold(some_rows, True))
