"""The code of each kind of step whose operands may be fused into it."""

from collections.abc import Collection, Sequence

from minirt.compile import ir
from minirt.compile.ir.index_maps import offset_of, sliced
from minirt.compile.ir.polynomials import Counter
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.loops.expressions import (
    Expressions,
    Load,
    Node,
)
from minirt.compile.loops.lanes import Point
from minirt.compile.loops.reductions import Reduction, run_reductions
from minirt.compile.loops.space import Space, counters_for
from minirt.compile.passes.schedule import Step

_TILE_ROWS = 16
"""A transposing loop takes this many rows at a time, to use whole cache lines of its source."""

_Store = tuple[Load, Node]
"""A place in memory, and what goes there."""


def emit_scalar(emitter: Emitter, op: ir.Op, fused: Collection[ir.Value]) -> None:
    if op.name in ir.ELEMENTWISE:
        result = emitter.compute(op, [emitter.scalars[x] for x in op.operands])
    else:
        result = Point.outside_loops(emitter).value(Expressions(fused).define(op.result, ()))
    emitter.scalars[op.result] = result


def emit_nest(emitter: Emitter, step: Step, fused: Collection[ir.Value]) -> None:
    counters, index = counters_for(step.shape)
    expressions, axes = Expressions(fused), step.reduced_axes or ()
    offset = offset_of(index)
    kept_offset = offset_of(position for axis, position in enumerate(index) if axis not in axes)
    stores: list[_Store] = []
    reductions: list[Reduction] = []
    roots: list[Node] = []
    places: list[Load] = []
    for op in step.ops:
        if op.name == "reduce":
            elements = [expressions.element(x, index) for x in op.operands[: len(op.results)]]
            reductions.append(Reduction(emitter, op, elements, kept_offset))
            roots += elements
            places += (Load(result, kept_offset) for result in op.results)
        else:
            roots.append(expressions.define(op.result, index))
            if op.result not in step.unstored:
                stores.append((Load(op.result, offset), roots[-1]))
    if not reductions:
        _run_stores(emitter, counters, stores, roots)
        return

    def visit(point: Point) -> None:
        for node in roots:
            point.value(node)
        for reduction in reductions:
            reduction.add(point)
        for place, node in stores:
            point.store(point.value(node), place.array, place.offset)

    reduced = [counters[axis] for axis in axes]
    places += (place for place, _ in stores)
    bodies = [body for op in step.ops for body in op.regions]
    space = Space(emitter, counters, roots, places, reduced, bodies=bodies)
    run_reductions(emitter, space, reduced, reductions, visit)


def _run_stores(
    emitter: Emitter,
    counters: Sequence[Counter],
    stores: Sequence[_Store],
    roots: Sequence[Node],
) -> None:
    def visit(point: Point) -> None:
        # All is read before anything is written, as a result may replace an operand.
        for node in roots:
            point.value(node)
        for place, node in stores:
            point.store(point.value(node), place.array, place.offset)

    space = Space(emitter, counters, roots, [place for place, _ in stores], ())
    if not space.is_transposing:
        with space.nest(space.start, space.outer) as row:
            space.run_vectors(row, lambda lanes: space.repeat(lanes, space.inner, visit))
        return
    *planes, rows = space.outer

    def tile(lanes: Point) -> None:
        with emitter.loop(last, first) as index:
            space.repeat(lanes.at(rows, index), space.inner, visit)

    with (
        space.nest(space.start, planes) as plane,
        space.blocks(plane, rows, _TILE_ROWS) as (first, last),
    ):
        space.run_vectors(plane, tile)


def emit_update(emitter: Emitter, op: ir.Op, fused: Collection[ir.Value]) -> None:
    """An `update_slice` whose result already holds the old array."""
    counters, index = counters_for(op.operands[1].shape)
    node = Expressions(fused).element(op.operands[1], index)
    _run_stores(emitter, counters, [(Load(op.result, offset_of(sliced(op, index))), node)], [node])
