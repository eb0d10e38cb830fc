"""`reduce_segments`: a loop over the rows of each segment, with the operand fused into it."""

import dataclasses
import functools
from collections.abc import Collection

from minirt.compile import ir
from minirt.compile.ir.index_maps import Index, Position, offset_of
from minirt.compile.ir.polynomials import ZERO, Counter, Polynomial
from minirt.compile.llvm import conversions, parallel, registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Number, Variable
from minirt.compile.llvm.numbers import as_i64
from minirt.compile.llvm.registers import I32, I64, VOID
from minirt.compile.loops.expressions import (
    Apply,
    Choice,
    Element,
    Expressions,
    Load,
    all_nodes,
    counters_for,
)
from minirt.compile.loops.lanes import Point
from minirt.compile.loops.plan import plan_loops
from minirt.compile.loops.space import Space

_CYCLES_PER_SEGMENT = 10
_PREFETCHED_ROWS = 256
"""How far ahead. Among gathers, the CPU's own prefetching does not keep up with the streams."""


def emit_segments(e: Emitter, op: ir.Op, fused: Collection[ir.Value]) -> None:
    """Vectors run along the other axes, if there are any."""
    x, n = op.operands[0], op.operands[0].shape[0]
    row, (counters, index) = Counter(Polynomial.of(n)), counters_for(x.shape[1:])
    first = Position(ZERO if n == 1 else Polynomial.of(row), n)
    node, bounds = Expressions(fused).element(x, (first, *index)), list[Polynomial]()
    usual = _assuming(node, bounds, {})
    if not bounds:
        _emit_loops(e, op, node, row, counters, index)
        return
    # A gather's test for an empty operand would double the time of a sparse product.
    least = functools.reduce(e.minimum, map(Point.outside_loops(e).number, bounds))
    with e.builder.if_else(e.builder.icmp_signed(">=", as_i64(least), I64(0))) as branches:
        for branch, chosen in zip(branches, (usual, node), strict=True):
            with branch:
                _emit_loops(e, op, chosen, row, counters, index)


def _assuming(node: Element, bounds: list[Polynomial], known: dict[Element, Element]) -> Element:
    """`node` without the choices that no counter affects, whose bounds are added to `bounds`."""
    if node not in known:
        known[node] = node
        if isinstance(node, Choice) and not any(bound.counters() for bound in node.bounds):
            bounds += node.bounds
            known[node] = _assuming(node.inside, bounds, known)
        elif isinstance(node, Apply):
            operands = [_assuming(operand, bounds, known) for operand in node.operands]
            known[node] = dataclasses.replace(node, operands=operands)
    return known[node]


def _emit_loops(
    e: Emitter, op: ir.Op, node: Element, row: Counter, counters: list[Counter], index: Index
) -> None:
    (x, offsets, init), result, n = op.operands, op.result, op.operands[0].shape[0]
    segment = Counter(Polynomial.of(result.shape[0]))
    place = offset_of((Position(Polynomial.of(segment), result.shape[0]), *index))
    plan = plan_loops(counters, [node], [Load(result, place)], bodies=op.regions)
    count = e.product(result.shape[:1])
    loads = (each for each in all_nodes([node]) if isinstance(each, Load) and not each.jumps)
    streams = [load.array for load in loads if load.offset == Polynomial.of(row)]

    def offset(k: Number) -> Number:
        found = e.load(e.pointers[offsets], k, offsets.dtype)
        found = conversions.convert(e.builder, found, offsets.dtype, ir.INDEX)
        if ir.kind(offsets.dtype) == "i":
            found = e.maximum(found, 0)
        return registers.intrinsic(e.builder, "umin", found, e.length(n))

    def fold(point: Point) -> None:
        total = Variable(e, registers.splat(e.builder, e.scalars[init], point.width))
        with e.loop(stop, start) as k:
            total.set(*e.apply(op.regions[0], [total.get(), point.at(row, k).vector(node)]))
        point.store(total.get(), result, place)

    work = e.divide(e.multiply(e.product(x.shape), round(16 * plan.cycles)), 16)
    cycles = e.add(e.divide(work, e.maximum(count, 1)), _CYCLES_PER_SEGMENT)
    with parallel.ranges(e, count, cycles) as (first, last), e.loop(last, first) as k:
        start, stop = offset(k), offset(e.add(k, 1))
        for array in streams:  # A prefetch past the end does no harm.
            ahead = e.at(e.pointers[array], e.add(start, _PREFETCHED_ROWS), array.dtype)
            e.call("llvm.prefetch.p0", VOID, [ahead, I32(0), I32(3), I32(1)])
        space = Space(e, plan, {})
        space.start = space.start.at(segment, k)
        space.run(fold)
