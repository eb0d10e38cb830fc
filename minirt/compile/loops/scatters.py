"""`scatter`: a nest over fused indices and updates, which applies them in their order."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import TypeAlias

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.index_maps import Windows
from minirt.compile.ir.polynomials import ZERO, Counter, Polynomial, product
from minirt.compile.ir.target import target
from minirt.compile.llvm import conversions, parallel, registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable, as_i64
from minirt.compile.llvm.registers import I1, I8, I64, Register
from minirt.compile.loops.chunks import Chunks, Span
from minirt.compile.loops.expressions import Expressions, counters_for
from minirt.compile.loops.lanes import Point
from minirt.compile.loops.plan import Role, plan_loops
from minirt.compile.loops.space import Space
from minirt.devices.execution import parallel_native

_Apply: TypeAlias = Callable[[llvm.Value, Sequence[Register], Point], None]
"""Applies updates at an offset in the results: one in each of the point's lanes."""

_MOST_OWNERS = 16
"""Each reads all the indices, so more of them would only crowd the memory."""
_CYCLES_PER_INDEX = 4


def emit_scatter(e: Emitter, op: ir.Op, fused: Collection[ir.Value]) -> None:
    """The results already hold the operands' elements."""
    scatter, results, wide = _Scatter(e, op, fused), op.results, ir.widened_op(op)

    def combine(body: ir.Region, arrays: Sequence[ir.Value]) -> _Apply:
        def apply(at: llvm.Value, updates: Sequence[Register], point: Point) -> None:
            old = [scatter.load(x, at, point) for x in arrays]
            new = [
                _converted(e, update, x.dtype, y.dtype)
                for update, x, y in zip(updates, results, arrays, strict=True)
            ]
            for x, total in zip(arrays, e.apply(body, old + new), strict=True):
                scatter.store(total, x, at, point)

        return apply

    def copy(source: ir.Value, target: ir.Value) -> _Apply:
        def apply(at: llvm.Value, updates: Sequence[Register], point: Point) -> None:
            x = _converted(e, scatter.load(source, at, point), source.dtype, target.dtype)
            scatter.store(x, target, at, point)

        return apply

    with e.builder.if_then(e.builder.icmp_signed("!=", e.size(results[0]), I64(0))):
        if wide is None:
            scatter.run(combine(op.regions[0], results))
            return
        # Only the wide totals that are updated are touched, so a few updates stay cheap.
        e.pointers[wide.result] = e.scratch(e.nbytes(wide.result))
        scatter.run(copy(op.result, wide.result))
        scatter.run(combine(wide.regions[0], wide.results))
        scatter.run(copy(wide.result, op.result))


def _converted(e: Emitter, x: Register, source: ir.DType, target: ir.DType) -> Register:
    return x if source == target else conversions.convert(e.builder, x, source, target)


class _Scatter:
    """Cores share the work so that each element has one owner, which applies all its updates. So
    the result does not depend on how many there are."""

    def __init__(self, e: Emitter, op: ir.Op, fused: Collection[ir.Value]) -> None:
        self._e, self._builder = e, e.builder
        (indices, *updates), windows = op.operands[len(op.results) :], Windows.of(op)
        counters, index = counters_for(updates[0].shape)
        expressions = Expressions(fused)
        self._place = expressions.in_window(op.results[0], indices, updates[0], windows, index)
        self._updates = [expressions.element(x, index) for x in updates]
        self._dtypes = [x.dtype for x in updates]
        self._roles: dict[Counter, Role] = {}
        for dim, counter in enumerate(counters):
            if dim not in windows.axes and dim not in windows.batching:
                self._roles[counter] = Role.SCATTERED
            elif windows.axes.get(dim) in windows.indexed_axes:
                self._roles[counter] = Role.ORDERED
        self._plan = plan_loops(counters, self._updates, [self._place], self._roles, op.regions)
        # Windows that are one element long along an axis meet only if they start together there.
        pairs = zip(self._place.jumps, windows.indexed_axes, strict=True)
        thin = {axis for dim, axis in windows.axes.items() if updates[0].shape[dim] == 1}
        self._owned = next((j for j, axis in pairs if axis in (*windows.dropped_axes, *thin)), None)

    def load(self, x: ir.Value, at: llvm.Value, point: Point) -> Register:
        return point.load(x, self._offset(point), self._e.at(self._e.pointers[x], at, x.dtype))

    def store(self, value: Register, x: ir.Value, at: llvm.Value, point: Point) -> None:
        moved = ir.Value(x.dtype, x.shape)
        self._e.pointers[moved] = self._e.at(self._e.pointers[x], at, x.dtype)
        point.store(value, moved, self._offset(point))

    def _offset(self, point: Point) -> Polynomial:
        return self._place.offset if point.lanes.counter else ZERO

    def run(self, apply: _Apply) -> None:
        e, plan = self._e, self._plan
        if self._owned is None or plan.loops[0] not in self._roles:
            with Chunks(e, plan).each() as chunk:
                Space(e, plan, chunk.spans).run(lambda point: self._visit(point, apply, None))
            return
        with self._owners() as own:
            Space(e, plan, {}).run(lambda point: self._visit(point, apply, own))

    @contextlib.contextmanager
    def _owners(self) -> Iterator[Span | None]:
        """The body of a loop over owners, each of a span of starts along one axis."""
        e, plan, point = self._e, self._plan, Point.outside_loops(self._e)
        assert self._owned is not None
        indices = product(c.length for c in plan.loops if self._roles.get(c) is Role.SCATTERED)
        elements = point.number(product(c.length for c in plan.loops))
        cycles = e.add(
            e.multiply(point.number(indices), _CYCLES_PER_INDEX),
            e.divide(e.multiply(elements, round(16 * plan.cycles)), 16),
        )
        most = e.minimum(e.divide(cycles, target().sharing_cycles // 2), _MOST_OWNERS)
        if isinstance(most, int) and most < 2:
            yield None
            return
        count = e.maximum(e.minimum(most, e.call(parallel_native.usable_cores.symbol, I64, [])), 1)
        length = point.number(self._owned.room + 1)
        with parallel.chunks(e, count) as index:
            size = e.ceil_divide(length, count)
            yield e.multiply(index, size), e.multiply(e.add(index, 1), size)

    def _visit(self, point: Point, apply: _Apply, own: Span | None) -> None:
        builder, conditions, distances = self._builder, [], []
        for jump in self._place.jumps:
            start, room = point.start_and_room(jump)
            conditions.append(builder.icmp_unsigned("<=", start, room))
            distances.append(point.distance(jump, start))
            if own and jump is self._owned:
                wide = builder.sext(start, registers.shaped_like(I64, start))
                low, high = (
                    registers.splat(builder, as_i64(n), registers.width_of(wide)) for n in own
                )
                conditions += (
                    builder.icmp_signed(">=", wide, low),
                    builder.icmp_signed("<", wide, high),
                )
        is_lanewise = self._roles.get(self._plan.vector) is Role.SCATTERED
        width = point.width if is_lanewise else max(map(registers.width_of, [I1(1), *conditions]))

        def join(how: Callable[..., llvm.Value], *items: llvm.Value) -> llvm.Value:
            return functools.reduce(how, (registers.splat(builder, x, width) for x in items))

        fits, at = join(builder.and_, I1(1), *conditions), join(builder.add, I64(0), *distances)
        if width > 1:
            at = join(builder.add, at, point.numbers(self._place.offset))
            self._lane_by_lane(point, builder.and_(fits, point.active()), at, apply)
            return
        with builder.if_then(fits):
            apply(at, [point.vector(node) for node in self._updates], point)

    def _lane_by_lane(self, point: Point, fits: llvm.Value, at: llvm.Value, apply: _Apply) -> None:
        """Places and updates are computed in vectors, and then applied one at a time."""
        e, builder = self._e, self._builder
        bits = builder.zext(builder.bitcast(fits, llvm.IntType(point.width)), I64)
        with builder.if_then(builder.icmp_unsigned("!=", bits, I64(0))):
            dtypes = [ir.INDEX, *self._dtypes]
            cells = [e.stack(I8, point.width * dtype.itemsize) for dtype in dtypes]
            for x, cell, dtype in zip(
                [at, *map(point.vector, self._updates)], cells, dtypes, strict=True
            ):
                cell.align = 64
                e.store(x, cell, 0, dtype)
            remaining, head, done = Variable(e, bits), e.block(), e.block()
            builder.branch(head)
            builder.position_at_end(head)
            bits = remaining.get()
            lane = registers.intrinsic(builder, "cttz", bits, I1(1))
            place, *updates = (e.load(cell, lane, d) for cell, d in zip(cells, dtypes, strict=True))
            apply(place, updates, Point.outside_loops(e))
            remaining.set(bits := builder.and_(bits, builder.sub(bits, I64(1))))
            builder.cbranch(builder.icmp_unsigned("!=", bits, I64(0)), head, done)
            builder.position_at_end(done)
