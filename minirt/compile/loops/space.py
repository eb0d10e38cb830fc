"""Writes the loops that a plan describes, over all of their passes or those of one chunk."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias

from llvmlite import ir as llvm

from minirt.compile.ir.polynomials import Counter, Polynomial
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Number, Variable, as_i64
from minirt.compile.llvm.registers import I1, I64
from minirt.compile.loops.chunks import Span
from minirt.compile.loops.interleaving import Interleaving
from minirt.compile.loops.lanes import Lanes, Point
from minirt.compile.loops.plan import LoopPlan, passes_of
from minirt.compile.passes.simplify import SHORT_AXIS

Body: TypeAlias = Callable[[Point], None]
Blocks: TypeAlias = tuple[int, Callable[[], None]]
"""A number of passes of the vector loop, and what to do after each so many."""

_MOST_SPECIALISED_SEGMENTS = 5
_MOST_UNROLLED_NODES = 64


class Space:
    def __init__(self, emitter: Emitter, plan: LoopPlan, spans: Mapping[Counter, Span]) -> None:
        self._emitter, self._builder = emitter, emitter.builder
        self.plan, self._spans = plan, spans
        self.start = Point.outside_loops(emitter)
        for counter in plan.absorbed:
            self.start = self.start.at(counter, 0)

    def span(self, counter: Counter) -> Span:
        return self._spans.get(counter) or (0, self.start.number(counter.length))

    @contextlib.contextmanager
    def blocks(self, counter: Counter, size: int) -> Iterator[Span]:
        """A loop over blocks of `size` passes of `counter`."""
        e, (start, stop) = self._emitter, self.span(counter)
        if isinstance(start, int) and isinstance(stop, int) and 0 < stop - start <= size:
            yield start, stop
            return
        with e.loop(stop, start, size) as first:
            yield first, e.minimum(e.add(first, size), stop)

    @contextlib.contextmanager
    def nest(self, point: Point, counters: Sequence[Counter]) -> Iterator[Point]:
        with contextlib.ExitStack() as stack:
            for counter in counters:
                start, stop = self.span(counter)
                point = point.at(counter, stack.enter_context(self._emitter.loop(stop, start)))
            yield point

    def repeat(self, point: Point, counters: Sequence[Counter], body: Body) -> None:
        """Like `nest`, but unrolled if the loops are short."""
        count = passes_of(counters)
        is_short = len(counters) == 1 and 1 < count <= SHORT_AXIS
        is_long = count * max(self.plan.size, 8) > _MOST_UNROLLED_NODES * (5 if is_short else 1)
        if counters and (is_long or any(counter in self._spans for counter in counters)):
            with self.nest(point, counters) as inner:
                body(inner)
            return
        if is_short:
            interleaving = Interleaving(self._emitter, counters[0], point.lanes.used)
            for value in range(int(count)):
                inner = point.at(counters[0], value)
                inner.interleaving = interleaving
                body(inner)
            interleaving.store()
            return
        for values in itertools.product(*(range(c.length.constant or 0) for c in counters)):
            inner = point
            for counter, value in zip(counters, values, strict=True):
                inner = inner.at(counter, value)
            body(inner)

    def run(self, body: Body) -> None:
        """All loops, in the plan's order."""
        with self.nest(self.start, self.plan.outer) as row:
            self.run_vectors(row, lambda lanes: self.repeat(lanes, self.plan.inner, body))

    def run_vectors(
        self, point: Point, body: Body, blocks: Blocks | None = None, span: Span | None = None
    ) -> None:
        """The vector loop or a `span` of it, in segments within which each choice goes one way."""
        e, builder, counter = self._emitter, self._builder, self.plan.vector
        point = point.hoisting(self.plan.invariants)
        cuts = [self._cut(point, bound) for bound in self.plan.bounds]
        length = point.number(counter.length)
        if span is None and isinstance(length, int) and all(isinstance(c, int) for c in cuts):
            cuts = sorted({cut for cut in cuts if 0 < cut < length})
            if len(cuts) < _MOST_SPECIALISED_SEGMENTS:
                for segment in itertools.pairwise([0, *cuts, length]):
                    self._run_segment(point, segment, body, blocks, self._spans.get(counter))
                return
        first, last = span or self.span(counter)
        if not cuts:
            self._run_segment(point, (first, last), body, blocks)
            return
        position = Variable(e, as_i64(first))
        with e.repeat() as go_on_if:
            start, stop = position.get(), last
            for cut in cuts:
                stop = e.choose(cut, ">", start, e.minimum(cut, stop), stop)
            self._run_segment(point, (start, stop), body, blocks)
            position.set(stop)
            go_on_if(builder.icmp_signed("<", stop, as_i64(last)))

    def _cut(self, point: Point, bound: Polynomial) -> Number:
        """The first value of the vector loop's counter at which `bound >= 0` has changed. It may
        be too low by one if it is not positive, which is harmless."""
        stride, start = bound.stride(self.plan.vector), bound.at_start(self.plan.vector)
        if stride.is_decreasing:
            stride, start = stride * -1, start * -1 - 1
        distance, step = point.number(stride - 1 - start), point.number(stride)
        if isinstance(distance, int) and isinstance(step, int):
            return distance // step
        step = registers.intrinsic(self._builder, "smax", as_i64(step), I64(1))
        return distance if stride.constant == 1 else self._builder.sdiv(as_i64(distance), step)

    def _run_segment(
        self,
        point: Point,
        segment: Span,
        body: Body,
        blocks: Blocks | None,
        own: Span | None = None,
    ) -> None:
        """Of a constant segment, a chunk runs the vectors that start in its `own` span. So the
        tail's length stays a constant."""
        e, plan, width, (start, stop) = self._emitter, self.plan, self.plan.width, segment
        known = start if isinstance(start, int) else None
        length = e.subtract(stop, start)
        rest = length % width if isinstance(length, int) else None
        masks_all = plan.masks_all and width > 1 and rest != 0 and rest != length
        if masks_all or width == 1:
            middle, rest = stop, 0
        else:
            middle = e.subtract(
                stop, rest if rest is not None else self._builder.and_(length, I64(width - 1))
            )

        def visit(index: Number, count: int, *, is_masked: bool = False) -> None:
            mask = self._mask(e.subtract(stop, index)) if is_masked else None
            body(point.at(plan.vector, index, Lanes(plan.vector, count, mask, known)))

        def run(first: Number, last: Number) -> None:
            with e.loop(last, first, width) as index:
                visit(index, width, is_masked=masks_all)

        first, last = start, middle
        if own:
            first = e.add(start, e.round_up(e.maximum(e.subtract(own[0], start), 0), width))
            last = e.minimum(middle, own[1])
        whole = e.subtract(middle, start) if isinstance(middle, int) else None
        if blocks and not (isinstance(whole, int) and whole <= blocks[0] * width):
            with e.loop(last, first, blocks[0] * width) as block:
                run(block, e.minimum(e.add(block, blocks[0] * width), last))
                blocks[1]()
        elif not (isinstance(whole, int) and whole == 0):
            run(first, last)
        if rest is None and not plan.masks_tail:
            with e.loop(stop, middle) as index:
                visit(index, 1)
        elif rest is None:
            with self._builder.if_then(self._builder.icmp_signed("<", middle, as_i64(stop))):
                visit(middle, width, is_masked=True)
        elif rest and own:
            offset, size = (as_i64(e.subtract(n, own[0])) for n in (middle, own[1]))
            with self._builder.if_then(self._builder.icmp_unsigned("<", offset, size)):
                visit(middle, rest)
        elif rest:
            visit(middle, rest)

    def _mask(self, remaining: Number) -> llvm.Value:
        builder, width = self._builder, self.plan.width
        count = as_i64(self._emitter.minimum(remaining, width))
        bits = builder.lshr(I64(-1), builder.sub(I64(64), count))
        return builder.bitcast(builder.trunc(bits, llvm.IntType(width)), llvm.VectorType(I1, width))
