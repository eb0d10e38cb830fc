"""The code of nests that take turns on one tile of rows at a time."""

import functools
from collections.abc import Collection, Sequence

from minirt.compile import ir
from minirt.compile.ir.polynomials import Polynomial, product
from minirt.compile.ir.target import target
from minirt.compile.llvm import parallel
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Number, as_i64
from minirt.compile.loops.lanes import Point
from minirt.compile.loops.nests import emit_nest, plan_nest
from minirt.compile.loops.partials import Partials
from minirt.compile.passes.schedule import Step
from minirt.compile.passes.tiling import is_total, row_bytes

_LINE = 64
_LEAST_ROWS_IN_PIECE = 64
"""Joining the chunks' shares of an array must be a small part of the work."""


def emit_tiles(e: Emitter, step: Step, fused: Collection[ir.Value]) -> None:
    """A tile has one index along each of the tiled axes but the last, and some rows along that."""
    axes, rows = _tile(e, step)
    shape = step.members[0].shape[:axes]
    n, origin = e.product(shape[-1:]), [ir.Value(ir.INDEX, ()) for _ in shape]
    is_even = isinstance(rows, int) and isinstance(n, int) and n % rows == 0
    height = rows if is_even else ir.Value(ir.INDEX, ())
    nests = [plan_nest(each, fused, origin, (*[1] * (axes - 1), height)) for each in step.members]
    totals = [op for each in step.members for op in each.ops if is_total(each, op.results[0])]

    tiles_in_plane = e.ceil_divide(n, rows)
    count = e.multiply(e.product(shape[:-1]), tiles_in_plane)
    cycles: Number = 1
    for member, nest in zip(step.members, nests, strict=True):
        elements = e.multiply(rows, e.product(member.shape[axes:]))
        cycles = e.add(cycles, e.divide(e.multiply(elements, round(64 * nest.plan.cycles)), 64))
    size = parallel.chunk_length(e, count, cycles)
    if any(op.results[0].ndim for op in totals):
        size = e.maximum(size, e.ceil_divide(_LEAST_ROWS_IN_PIECE, rows))
    pieces = e.maximum(e.ceil_divide(count, size), 1)
    partials = {op: Partials(e, op, pieces) for op in totals}

    with parallel.chunks(e, pieces) as piece:
        local = [x for member in step.members for x in member.results if x in step.unstored]
        buffers = _local_buffers(e, local, axes, rows)
        targets = {op: each.fill(piece) for op, each in partials.items()}
        start = e.multiply(piece, size)
        with e.loop(e.minimum(e.add(start, size), count), start) as tile:
            plane = e.divide(tile, tiles_in_plane) if axes > 1 else 0
            top = e.multiply(e.subtract(tile, e.multiply(plane, tiles_in_plane)), rows)
            first_row = e.add(e.multiply(plane, n), top)
            e.scalars.update(
                zip(origin, map(as_i64, [*_unravel(e, plane, shape[:-1]), top]), strict=True)
            )
            if isinstance(height, ir.Value):
                e.scalars[height] = as_i64(e.minimum(rows, e.subtract(n, top)))
            for x, buffer in zip(local, buffers, strict=True):
                # It is indexed as if it were whole.
                before = e.multiply(first_row, e.product(x.shape[axes:]))
                e.pointers[x] = e.at(buffer, e.subtract(0, before), x.dtype)
            for nest in nests:
                emit_nest(e, nest, targets)
    for each in partials.values():
        each.fold()


def _unravel(e: Emitter, number: Number, shape: ir.Shape) -> list[Number]:
    index = []
    for n in reversed(shape[1:]):
        rest = e.divide(number, e.product([n]))
        index.append(e.subtract(number, e.multiply(rest, e.product([n]))))
        number = rest
    return [number, *reversed(index)] if shape else []


def _tile(e: Emitter, step: Step) -> tuple[int, Number]:
    """How many axes to tile, and the rows in a tile: about what the first-level cache holds."""
    room, point = target().l1_bytes, Point.outside_loops(e)
    arrays = row_bytes(step.members, step.tiled_axes)
    shape = step.members[0].shape[: step.tiled_axes]
    row = functools.reduce(
        Polynomial.__add__,
        (product(map(Polynomial.of, (size, *rest))) for size, rest in arrays),
        Polynomial.of(0),
    )
    axes = len(shape)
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
        starts.append(e.add(starts[-1], e.round_up(nbytes, _LINE)))
    total = starts.pop()
    if isinstance(total, int) and total <= target().l2_bytes:
        memory = e.shared_stack("tiles", total)
        memory.align = _LINE
    else:
        memory = e.scratch(total)
    return [e.offset(memory, start) for start in starts]
