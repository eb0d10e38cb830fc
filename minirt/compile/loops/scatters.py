"""`scatter`: a nest over fused indices and updates, which applies them in their order."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Iterator, Sequence

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.index_maps import Windows
from minirt.compile.ir.polynomials import Counter, product
from minirt.compile.ir.target import target
from minirt.compile.llvm import parallel, registers
from minirt.compile.llvm.conversions import convert
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable, as_i64
from minirt.compile.llvm.registers import I1, I64, Register
from minirt.compile.loops.chunks import Chunks, Span
from minirt.compile.loops.expressions import Expressions, all_nodes, counters_for, indices_of
from minirt.compile.loops.lanes import Point, index_type
from minirt.compile.loops.plan import Role, passes_of, plan_loops
from minirt.compile.loops.space import Space
from minirt.compile.loops.update_queue import Update, UpdateQueue
from minirt.devices.execution import parallel_native

_MOST_OWNERS = 16
"""Each reads all the indices, so more of them would only crowd the memory."""
_CYCLES_PER_INDEX = 2
_LEAST_QUEUED = 256


def emit_scatter(e: Emitter, op: ir.Op, fused: Collection[ir.Value]) -> None:
    """The results already hold the operands' elements."""
    scatter, results, wide = _Scatter(e, op, fused), op.results, ir.widened_op(op)

    def combine(body: ir.Region, arrays: Sequence[ir.Value]) -> Update:
        def apply(old: list[Register], updates: list[Register]) -> list[Register]:
            columns = zip(updates, results, arrays, strict=True)
            return e.apply(
                body, old + [convert(e.builder, u, x.dtype, y.dtype) for u, x, y in columns]
            )

        return Update(arrays, arrays, apply)

    def copy(x: ir.Value, y: ir.Value) -> Update:
        return Update([x], [y], lambda old, _: [convert(e.builder, old[0], x.dtype, y.dtype)])

    with e.builder.if_then(e.builder.icmp_signed("!=", e.size(results[0]), I64(0))):
        if wide is None:
            scatter.run(combine(op.regions[0], results))
            return
        # Only the wide totals that are updated are touched, so a few updates stay cheap.
        e.pointers[wide.result] = e.scratch(e.nbytes(wide.result))
        scatter.run(copy(op.result, wide.result))
        scatter.run(combine(wide.regions[0], wide.results))
        scatter.run(copy(wide.result, op.result))


class _Scatter:
    """Cores share the work so that each element has one owner, which applies all its updates. So
    the result does not depend on how many there are."""

    def __init__(self, e: Emitter, op: ir.Op, fused: Collection[ir.Value]) -> None:
        self._e, self._builder = e, e.builder
        (indices, *updates), windows = op.operands[len(op.results) :], Windows(**op.attrs)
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
        vector, starts = self._plan.vector, all_nodes(jump.start for jump in self._place.jumps)
        self._indexed_by = {c for node in starts for i in indices_of(node) for c in i.counters()}
        self._indexed_by -= set(self._plan.absorbed)
        self._is_queued = self._roles.get(vector) is Role.SCATTERED or vector in self._indexed_by
        if self._is_queued and passes_of(self._plan.loops) < _LEAST_QUEUED:
            self._plan, self._is_queued = dataclasses.replace(self._plan, width=1), False
        # Windows that are one element long along an axis meet only if they start together there.
        pairs = zip(self._place.jumps, windows.indexed_axes, strict=True)
        thin = {axis for dim, axis in windows.axes.items() if updates[0].shape[dim] == 1}
        self._owned = next((j for j, axis in pairs if axis in (*windows.dropped_axes, *thin)), None)

    def run(self, update: Update) -> None:
        e, plan = self._e, self._plan
        # An owner must pick out its updates without a branch, or sharing costs more than it saves.
        is_by_rows = bool(plan.outer) and self._indexed_by == {plan.outer[0]}
        can_pick = target().can_compress if self._is_queued else is_by_rows
        if self._owned is not None and can_pick and plan.loops[0] in self._roles:
            with self._owners() as own:
                self._run(Space(e, plan, {}), update, own)
        else:
            with Chunks(e, plan).each() as chunk:
                self._run(Space(e, plan, chunk.spans), update, None)

    def _run(self, space: Space, update: Update, own: Span | None) -> None:
        if own and not self._is_queued:
            self._run_own_windows(space, update, own)
            return
        if not self._is_queued:
            space.run(lambda point: self._update_window(point, update))
            return
        builder, kind = self._builder, index_type(self._place.array)
        queue = UpdateQueue(self._e, update, kind, self._dtypes, self._plan.width)

        def enqueue(point: Point) -> None:
            fits, at = (
                registers.splat(builder, x, point.width) for x in self._corner(point, own, kind)
            )
            fits, within = builder.and_(fits, point.active()), point.numbers(self._place.offset)
            with builder.if_then(registers.any_lane(builder, fits)):
                within = builder.trunc(within, registers.shaped_like(kind, within))
                at = builder.add(at, registers.splat(builder, within, point.width))
                queue.add(at, [point.vector(node) for node in self._updates], fits)

        space.run(enqueue)
        queue.flush()

    def _run_own_windows(self, space: Space, update: Update, own: Span) -> None:
        """An owner first lists its windows in a block: no branch could predict them."""
        e, (windows, *rest) = self._e, self._plan.outer
        chosen = e.stack(I64, _LEAST_QUEUED)
        with space.blocks(windows, _LEAST_QUEUED) as (first, last):
            count = Variable(e, I64(0))
            with e.loop(last, first) as number:
                fits, _ = self._corner(space.start.at(windows, number), own, I64)
                e.store(number, chosen, count.get(), ir.INDEX)
                count.set(e.add(count.get(), self._builder.zext(fits, I64)))
            with e.loop(count.get()) as k:
                window = space.start.at(windows, e.load(chosen, k, ir.INDEX))
                with space.nest(window, rest) as row:
                    space.run_vectors(row, lambda point: self._update_window(point, update))

    @contextlib.contextmanager
    def _owners(self) -> Iterator[Span | None]:
        """The body of a loop over owners, each of a span of starts along one axis."""
        e, plan, point = self._e, self._plan, Point.outside_loops(self._e)
        assert self._owned is not None
        indices = product(c.length for c in plan.loops if self._roles.get(c) is Role.SCATTERED)
        elements = point.number(product(c.length for c in plan.loops))
        cycles = e.add(
            e.multiply(point.number(indices), _CYCLES_PER_INDEX),
            e.scale(elements, plan.cycles),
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

    def _corner(self, point: Point, own: Span | None, kind: llvm.Type) -> Sequence[llvm.Value]:
        """Whether the window is to be updated here, and how far the indices move it."""
        e, builder, conditions, distances = self._e, self._builder, [I1(1)], [kind(0)]
        for jump in self._place.jumps:
            start, room = point.start_and_room(jump)
            conditions.append(builder.icmp_unsigned("<=", start, room))
            distances.append(point.distance(jump, start, kind))
            if own and jump is self._owned:
                element, width = registers.element_of(start.type), registers.width_of(start)
                ends = (as_i64(e.minimum(n, 2**31) if element.width == 32 else n) for n in own)
                low, high = (
                    registers.splat(builder, builder.trunc(n, element), width) for n in ends
                )
                conditions += (
                    builder.icmp_unsigned(">=", start, low),
                    builder.icmp_unsigned("<", start, high),
                )
        width = max(map(registers.width_of, conditions))
        return [
            functools.reduce(join, (registers.splat(builder, x, width) for x in items))
            for join, items in ((builder.and_, conditions), (builder.add, distances))
        ]

    def _update_window(self, point: Point, update: Update) -> None:
        """All lanes are in one window."""
        e, builder, offset = self._e, self._builder, self._place.offset
        fits, at = (registers.lanes_of(builder, x)[0] for x in self._corner(point, None, I64))
        point.interleaving = None
        with builder.if_then(fits):
            old = [point.load(x, offset, e.at(e.pointers[x], at, x.dtype)) for x in update.sources]
            old = [registers.splat(builder, x, point.width) for x in old]
            new = update.combine(old, [point.vector(node) for node in self._updates])
            for x, total in zip(update.targets, new, strict=True):
                moved = ir.Value(x.dtype, x.shape)
                e.pointers[moved] = e.at(e.pointers[x], at, x.dtype)
                point.store(total, moved, offset)
