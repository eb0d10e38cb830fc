"""The code of nests that take turns on one tile of rows at a time."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence

from minirt.compile import ir
from minirt.compile.ir.polynomials import Polynomial, product
from minirt.compile.ir.target import target
from minirt.compile.llvm import parallel
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Number, as_i64
from minirt.compile.loops.lanes import Point
from minirt.compile.loops.nests import emit_nest, plan_nest
from minirt.compile.loops.partials import Partials
from minirt.compile.loops.plan import LEAST_ROWS_IN_PIECE
from minirt.compile.passes.schedule import Kind, Stage, row_axes
from minirt.compile.passes.tiling import LEAST_PANELS, is_total, row_bytes
from minirt.compile.passes.transposes import has_short_rows

_CYCLES_IN_ROUTINE = 2


def emit_tiles(
    e: Emitter,
    stage: Stage,
    fused: Collection[ir.Value],
    emit_routine: Callable[[Emitter, ir.Op], None],
) -> None:
    """A tile has one index along each of the tiled axes but the last, and some rows along that."""
    axes, rows = _tile(e, stage)
    shape = stage.members[0].shape[:axes]
    n, origin = e.product(shape[-1:]), [ir.Value(ir.INDEX, ()) for _ in shape]
    is_even = isinstance(rows, int) and isinstance(n, int) and n % rows == 0
    height = rows if is_even else ir.Value(ir.INDEX, ())
    lengths = (*[1] * (axes - 1), height)
    local = [x for member in stage.members for x in member.results if x in stage.unstored]
    turned = _turned(stage, fused, local, axes)
    nests = {
        member: plan_nest(member, fused, origin, lengths, turned)
        for member in stage.members
        if member.kind is Kind.NEST
    }
    totals = [op for each in stage.members for op in each.ops if is_total(each, op.results[0])]

    planes, tiles_in_plane = [e.product([each]) for each in shape[:-1]], e.ceil_divide(n, rows)
    count = e.multiply(e.product(shape[:-1]), tiles_in_plane)
    cycles: Number = 1
    for member in stage.members:
        rate = nests[member].plan.cycles if member in nests else _CYCLES_IN_ROUTINE
        elements = e.multiply(rows, e.product(member.shape[axes:]))
        cycles = e.add(cycles, e.scale(elements, rate))
    size = parallel.chunk_length(e, count, cycles)
    if any(op.results[0].ndim for op in totals):
        size = e.maximum(size, e.ceil_divide(LEAST_ROWS_IN_PIECE // 2, rows))
    pieces = e.maximum(e.ceil_divide(count, size), 1)
    partials = {op: Partials(e, op, pieces) for op in totals}

    with parallel.chunks(e, pieces) as piece:
        buffers = _local_buffers(e, local, axes, rows)
        targets = {op: each.fill(piece) for op, each in partials.items()}
        start = e.multiply(piece, size)
        with e.loop(e.minimum(e.add(start, size), count), start) as tile:
            *outer, within = e.unravel(tile, [*planes, tiles_in_plane])
            corner = [*outer, top := e.multiply(within, rows)]
            e.scalars.update(zip(origin, map(as_i64, corner), strict=True))
            if isinstance(height, ir.Value):
                e.scalars[height] = as_i64(e.minimum(rows, e.subtract(n, top)))
            for x, buffer in zip(local, buffers, strict=True):
                # It is indexed as if it were whole.
                e.pointers[x] = e.at(buffer, e.subtract(0, _corner(e, x, origin)), x.dtype)
            for member in stage.members:
                if member in nests:
                    emit_nest(e, nests[member], targets)
                else:
                    emit_routine(e, _on_panel(e, member.ops[0], origin, lengths))
    for each in partials.values():
        each.fold()


def _turned(
    stage: Stage, fused: Collection[ir.Value], local: Sequence[ir.Value], axes: int
) -> set[ir.Value]:
    """Local arrays of points, which are stored one coordinate after another."""
    ops = (op for op in stage.all_ops(fused) if op.name in ("gather", "reduce", "custom_call"))
    fixed = {x for op in ops for x in (*op.results, *(() if op.name == "reduce" else op.operands))}
    return {x for x in local if x not in fixed and has_short_rows(x.shape[axes:])}


def _corner(e: Emitter, x: ir.Value, origin: Sequence[ir.Length]) -> Number:
    return Point.outside_loops(e).offset(x, (*origin, *[0] * (x.ndim - len(origin))))


def _on_panel(e: Emitter, op: ir.Op, origin: Sequence[ir.Value], lengths: ir.Shape) -> ir.Op:
    """The routine for one tile: its arrays are parts of those of `op`."""

    def part(x: ir.Value, count: int) -> ir.Value:
        count = min(count, len(origin))
        found = ir.Value(x.dtype, (*lengths[:count], *x.shape[count:]))
        e.pointers[found] = e.at(e.pointers[x], _corner(e, x, origin[:count]), x.dtype)
        return found

    operands = tuple(map(part, op.operands, row_axes(op)))
    return dataclasses.replace(op, operands=operands, results=(part(op.result, len(origin)),))


def _tile(e: Emitter, stage: Stage) -> tuple[int, Number]:
    """How many axes to tile, and the rows in a tile: about what the first-level cache holds,
    or the second if a product is among the stages."""
    room, point = target().l1_bytes, Point.outside_loops(e)
    arrays = row_bytes(stage.members, stage.tiled_axes)
    shape = stage.members[0].shape[: stage.tiled_axes]
    row = functools.reduce(
        Polynomial.__add__,
        (product(map(Polynomial.of, (size, *rest))) for size, rest in arrays),
        Polynomial.of(0),
    )
    axes = len(shape)
    if any(member.kind is Kind.OTHER for member in stage.members):
        whole = (row * product(map(Polynomial.of, shape))).constant or 0
        room = min(target().l2_bytes // 2, whole // LEAST_PANELS)
    while axes > 1 and (
        shape[axes - 1] == 1 or ((row * shape[axes - 1]).constant or room + 1) <= room
    ):
        axes -= 1
        row *= shape[axes]
    n, rows = shape[axes - 1], e.maximum(e.divide(room, e.maximum(point.number(row), 1)), 1)
    if not (isinstance(n, int) and isinstance(rows, int)):
        return axes, e.minimum(rows, e.maximum(e.product([n]), 1))
    # Equal tiles have constant lengths, and multiples of 16 rows fill the vectors across them.
    divisors = [k for k in range(min(n, rows + rows // 2), rows // 3, -1) if n % k == 0]
    return axes, max(divisors, key=lambda k: k % 16 == 0, default=min(rows, n))


def _local_buffers(e: Emitter, arrays: Sequence[ir.Value], axes: int, rows: Number) -> list[Number]:
    starts: list[Number] = [0]
    for x in arrays:
        nbytes = e.multiply(rows, e.product([*x.shape[axes:], x.dtype.itemsize]))
        starts.append(e.add(starts[-1], e.round_up(nbytes, target().line_bytes)))
    total = starts.pop()
    if isinstance(total, int) and total <= target().l2_bytes:
        memory = e.shared_stack("tiles", total)
        memory.align = target().line_bytes
    else:
        memory = e.scratch(total)
    return [e.offset(memory, start) for start in starts]
