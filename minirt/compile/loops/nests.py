"""The code of nests that store, reduce and update, with their operands fused into them."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple, TypeAlias

from minirt.compile import ir
from minirt.compile.ir.index_maps import offset_of, sliced
from minirt.compile.ir.polynomials import Counter
from minirt.compile.llvm import math_calls
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.numbers import is_number
from minirt.compile.loops import transposes
from minirt.compile.loops.chunks import Chunks
from minirt.compile.loops.expressions import Element, Expressions, Load, counters_for
from minirt.compile.loops.lanes import Point
from minirt.compile.loops.partials import Partials
from minirt.compile.loops.plan import LoopPlan, Role, plan_loops
from minirt.compile.loops.reductions import Reduction, run_reductions
from minirt.compile.loops.space import Space
from minirt.compile.passes.schedule import Stage

_Store: TypeAlias = tuple[Load, Element]
"""A place in memory, and what goes there."""


class Nest(NamedTuple):
    """What each pass of a nest does, and how its loops run."""

    plan: LoopPlan
    roots: Sequence[Element]
    stores: Sequence[_Store]
    folds: Mapping[ir.Op, tuple[Sequence[Element], Load]]
    """For each reduction, its elements and the place of its first result."""


def emit_scalar(emitter: Emitter, op: ir.Op, fused: Collection[ir.Value]) -> None:
    if op.name in ir.ELEMENTWISE:
        result = math_calls.compute(emitter, op, [emitter.scalars[x] for x in op.operands])
    else:
        result = Point.outside_loops(emitter).value(Expressions(fused).define(op.result, ()))
    emitter.scalars[op.result] = result


def plan_nest(
    stage: Stage,
    fused: Collection[ir.Value],
    origin: Sequence[ir.Length] = (),
    lengths: Sequence[ir.Length] = (),
    turned: Collection[ir.Value] = (),
) -> Nest:
    """For all its elements, or for a tile with this `origin` and `lengths` on the first axes."""
    counters, index = counters_for(stage.shape, origin, lengths)
    expressions, axes = Expressions(fused, turned), stage.reduced_axes or ()
    kept_offset = offset_of(position for axis, position in enumerate(index) if axis not in axes)
    stores: list[_Store] = []
    roots: list[Element] = []
    places: list[Load] = []
    folds = {}
    for op in stage.ops:
        if op.name == "reduce":
            elements = [expressions.element(x, index) for x in op.operands[: len(op.results)]]
            roots += elements
            places += (Load(result, kept_offset) for result in op.results)
            folds[op] = (elements, places[-1])
        else:
            roots.append(expressions.define(op.result, index))
            if op.result not in stage.unstored:
                stores.append((expressions.place(op.result, index), roots[-1]))
    places += (place for place, _ in stores)
    roles: dict[Counter, Role] = {counters[axis]: Role.REDUCED for axis in axes}
    bodies, in_order = [op.regions[0] for op in folds], any("in_order" in op.attrs for op in folds)
    plan = plan_loops(counters, roots, places, roles, bodies, in_order=in_order)
    if origin:  # The tiles are what cores share.
        plan = dataclasses.replace(plan, parallel={})
    return Nest(plan, roots, stores, folds)


def plan_update(op: ir.Op, fused: Collection[ir.Value]) -> Nest:
    """An `update_slice` whose result already holds the old array."""
    counters, index = counters_for(op.operands[1].shape)
    node = Expressions(fused).element(op.operands[1], index)
    place = Load(op.result, offset_of(sliced(op, index)))
    return Nest(plan_loops(counters, [node], [place]), [node], [(place, node)], {})


def emit_nest(
    e: Emitter, nest: Nest, totals: Mapping[ir.Op, Sequence[ir.Value]] | None = None
) -> None:
    """`totals` has, for some reductions, the arrays to which their results are to be added."""
    chunks = Chunks(e, nest.plan)
    is_whole = is_number(chunks.pieces, 1)
    partials = {} if is_whole else {op: Partials(e, op, chunks.pieces) for op in nest.folds}
    with chunks.each() as chunk:
        reductions = []
        for op, (elements, place) in nest.folds.items():
            reductions.append(reduction := Reduction(e, op, elements, place.offset))
            if op in partials:
                reduction.targets = partials[op].targets(chunk.piece)
                reduction.inits = partials[op].inits(chunk.piece)
            elif totals and op in totals:
                reduction.targets, reduction.adds_to_stored = totals[op], True

        def visit(point: Point) -> None:
            # All is read before anything is written, as a result may replace an operand.
            for node in nest.roots:
                point.value(node)
            for reduction in reductions:
                reduction.add(point)
            for place, node in nest.stores:
                point.store(point.value(node), place.array, place.offset)

        space = Space(e, nest.plan, chunk.spans)
        if reductions:
            run_reductions(e, space, reductions, visit)
        elif nest.plan.transposition:
            transposes.run_tiles(e, space, nest.plan.transposition, visit)
        else:
            space.run(visit)
    for each in partials.values():
        each.fold()
