"""The elements of a vector that a mask selects, side by side."""

from collections.abc import Iterator, Sequence

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.target import target
from minirt.compile.library.loops import vector_loop
from minirt.compile.llvm import parallel, registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable
from minirt.compile.llvm.numbers import Number, as_i64
from minirt.compile.llvm.registers import I8, I64, VOID

_CYCLES = 1


def interpret(operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    mask, *x = operands
    return [x[0][mask] if x else np.flatnonzero(mask)]


def emit(e: Emitter, op: ir.Op) -> None:
    """Each chunk counts its elements, which tells it where to write them in a second pass."""
    mask, n = e.pointer(op.operands[0]), e.length(op.operands[0].shape[0])
    size = e.round_up(parallel.chunk_items(e, n, _CYCLES), 64)
    chunks, places = e.ceil_divide(n, size), e.stack(I64, target().most_chunks)

    def bounds(chunk: Number) -> tuple[llvm.Value, llvm.Value]:
        start = e.multiply(chunk, size)
        return as_i64(start), as_i64(e.minimum(e.add(start, size), n))

    with parallel.chunks(e, chunks) as chunk:
        count = Variable(e, I64(0))
        for chosen, _ in _masks(e, mask, *bounds(chunk), 64):
            count.set(e.add(count.get(), registers.count_lanes(e.builder, chosen)))
        e.store(count.get(), places, chunk, ir.INDEX)
    total = Variable(e, I64(0))
    with e.loop(chunks) as chunk:
        own = e.load(places, chunk, ir.INDEX)
        e.store(total.get(), places, chunk, ir.INDEX)
        total.set(e.builder.add(total.get(), own))
    with parallel.chunks(e, chunks) as chunk:
        _write(e, op, Variable(e, e.load(places, chunk, ir.INDEX)), *bounds(chunk))


def _masks(
    e: Emitter, mask: llvm.Value, start: llvm.Value, stop: llvm.Value, width: int
) -> Iterator[tuple[llvm.Value, llvm.Value]]:
    """The bodies of a loop over vectors of the mask, and of one over its last elements."""
    for i, count in vector_loop(e, e.subtract(stop, start), width):
        yield e.load(mask, at := e.add(start, i), ir.BOOL, count), at


def _write(e: Emitter, op: ir.Op, end: Variable, start: llvm.Value, stop: llvm.Value) -> None:
    builder, dtype, (mask, *x) = e.builder, op.result.dtype, map(e.pointer, op.operands)
    if dtype.itemsize <= 8:
        dtype = np.dtype(f"u{dtype.itemsize}")
    can_compress = target().has_masks and dtype.itemsize in (4, 8)
    nowhere = e.stack(I8, dtype.itemsize)  # Writing there is cheaper than a mispredicted branch.
    for chosen, i in _masks(
        e, mask, start, stop, target().lanes(dtype.itemsize) if can_compress else 1
    ):
        width, place = registers.width_of(chosen), e.at(e.pointer(op.result), end.get(), dtype)
        values = e.load(x[0], i, dtype, width) if x else registers.splat(builder, i, width)
        if width == 1:
            e.store(values, builder.select(chosen, place, nowhere), 0, dtype)
        else:
            values = values if x else builder.add(values, registers.integers(I64, range(width)))
            name = f"llvm.masked.compressstore.v{width}i{8 * dtype.itemsize}"
            e.call(name, VOID, [values, place, chosen])
        end.set(e.add(end.get(), registers.count_lanes(builder, chosen)))
