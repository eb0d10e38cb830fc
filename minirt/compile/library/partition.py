"""One round of quicksort, in place and in vectors (Bramas, "A novel hybrid quicksort algorithm
vectorized using AVX-512 on Intel Skylake", 2017)."""

import numpy as np
from llvmlite import ir as llvm

from minirt.compile.ir.target import target
from minirt.compile.llvm import registers, vectors
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable
from minirt.compile.llvm.registers import I64, POINTER
from minirt.compile.llvm.shared_code import shared_function

_VECTORS_IN_BLOCK = 4


@shared_function(I64, POINTER, I64, POINTER)
def partition(e: Emitter, dtype_name: str, direction: str) -> None:
    """`(row, length, address of a pivot)`: moves the elements that are "LT" or "LE" the pivot to
    the front, and gives their number. The row has at least two blocks.

    A block from each end is set aside. That leaves room to write whole vectors at both ends, as
    long as each new block is read from the end that has less.
    """
    (row, n, pivot), builder, dtype = e.builder.function.args, e.builder, np.dtype(dtype_name)
    width = target().lanes(dtype.itemsize)
    block, pivots = _VECTORS_IN_BLOCK * width, e.load(pivot, 0, dtype)
    kind = registers.vector_of(registers.register_type(dtype), width)
    low, high = Variable(e, I64(0)), Variable(e, n)

    def place(x: llvm.Value, valid: llvm.Value | None = None) -> None:
        is_low = e.elementwise("compare", dtype, x, pivots, direction=direction)
        sides = [is_low, builder.not_(is_low)]
        sides = sides if valid is None else [builder.and_(side, valid) for side in sides]
        lows, highs = (vectors.compress(e, x, side) for side in sides)
        counts = [registers.count_lanes(builder, side) for side in sides]
        high.set(e.subtract(top := high.get(), counts[1]))
        if valid is None:
            e.store(lows, row, low.get(), dtype)
            backwards = registers.shuffle(builder, highs, range(width)[::-1])
            e.store(backwards, row, e.subtract(top, width), dtype)
        else:
            for part, start, count in zip((lows, highs), (low, high), counts, strict=True):
                vectors.store(
                    e, part, e.at(row, start.get(), dtype), vectors.first_lanes(e, count, width)
                )
        low.set(e.add(low.get(), counts[0]))

    aside, head = e.stack(kind, 3 * _VECTORS_IN_BLOCK), e.add(block, builder.urem(n, I64(block)))
    left, right = Variable(e, head), Variable(e, e.subtract(n, block))
    e.copy(aside, row, e.multiply(head, dtype.itemsize))
    e.copy(e.at(aside, head, dtype), e.at(row, right.get(), dtype), block * dtype.itemsize)
    with e.while_positive(lambda: e.subtract(right.get(), left.get())):
        rooms = e.subtract(left.get(), low.get()), e.subtract(high.get(), right.get())
        step = e.choose(rooms[0], "<=", rooms[1], block, 0)
        start = e.choose(step, ">", 0, left.get(), e.subtract(right.get(), block))
        left.set(e.add(left.get(), step))
        right.set(e.add(right.get(), e.subtract(step, block)))
        for x in [e.load(row, e.add(start, i), dtype, width) for i in range(0, block, width)]:
            place(x)
    with e.loop(total := e.add(head, block), 0, width) as i:
        place(e.load(aside, i, dtype, width), vectors.first_lanes(e, e.subtract(total, i), width))
    builder.ret(low.get())
