"""Loads that run across the vectors: a tile of each is first turned over, into a local buffer."""

from minirt.compile import ir
from minirt.compile.ir.polynomials import Polynomial
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import as_i64
from minirt.compile.llvm.registers import VOID
from minirt.compile.llvm.transposition import TILE, turn_over
from minirt.compile.loops.plan import Transposition
from minirt.compile.loops.space import Body, Space


def run_tiles(e: Emitter, space: Space, transposition: Transposition, body: Body) -> None:
    """This points the loads at their buffers."""
    (rows, loads), columns = transposition, space.plan.vector
    with (
        space.nest(space.start, space.plan.outer[:-1]) as plane,
        space.blocks(rows, TILE) as (top, bottom),
        space.blocks(columns, TILE) as (left, right),
    ):
        corner = plane.at(rows, top).at(columns, left)
        for number, load in enumerate(loads):
            dtype = load.array.dtype
            buffer = e.shared_stack(f"tile {number}", TILE * TILE * dtype.itemsize)
            buffer.align = 64
            source = e.at(e.pointers[load.array], corner.number(load.offset), dtype)
            stride = corner.number(load.offset.stride(columns))
            numbers = (stride, e.subtract(bottom, top), e.subtract(right, left))
            e.call(turn_over(dtype.itemsize), VOID, [buffer, source, *map(as_i64, numbers)])
            load.array = ir.Value(dtype, (TILE, TILE))
            load.offset = Polynomial.of(rows) * TILE + Polynomial.of(columns)
            e.pointers[load.array] = e.at(buffer, corner.number(load.offset * -1), dtype)
        with e.loop(bottom, top) as row:
            space.run_vectors(plane.at(rows, row), body, span=(left, right))
