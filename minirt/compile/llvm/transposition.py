"""Transposes a tile of an array through registers."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir as llvm

from minirt.compile.ir.target import target
from minirt.compile.llvm import registers
from minirt.compile.llvm.instructions import Instructions, Number
from minirt.compile.llvm.registers import I64, POINTER, VOID
from minirt.compile.llvm.shared_code import shared_function

TILE = 64
"""The rows and columns that are transposed at a time: whole cache lines, of any dtype."""


def transposed(builder: llvm.IRBuilder, rows: Sequence[llvm.Value]) -> list[llvm.Value]:
    """The columns of a square, whose elements may have several lanes. The first half of the vectors
    is interleaved with the second, `log2(side)` times."""
    vectors, side = list(rows), len(rows)
    half, words = side // 2, registers.width_of(rows[0]) // side
    orders = [
        [
            (start + k + other) * words + w
            for k in range(half)
            for other in (0, side)
            for w in range(words)
        ]
        for start in (0, half)
    ]
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [registers.shuffle(builder, a, order, b) for a, b in pairs for order in orders]
    return vectors


@shared_function(VOID, POINTER, POINTER, I64, I64, I64)
def turn_over(e: Instructions, itemsize: str) -> None:
    """`buffer[i * TILE + j] = source[j * stride + i]`, for `i < rows` and `j < columns`."""
    buffer, source, stride, rows, columns = e.builder.function.args
    dtype, builder = np.dtype(f"V{itemsize}"), e.builder
    word = llvm.IntType(8 * min(dtype.itemsize, 8))
    words = max(dtype.itemsize // 8, 1)

    def turn_square(i: Number, j: Number, side: int) -> None:
        first, kind = e.add(e.multiply(j, stride), i), llvm.VectorType(word, side * words)
        vectors = [
            builder.load(
                e.at(source, e.add(first, e.multiply(k, stride)), dtype), typ=kind, align=1
            )
            for k in range(side)
        ]
        for k, vector in enumerate(transposed(builder, vectors)):
            builder.store(
                vector, e.at(buffer, e.add(e.multiply(e.add(i, k), TILE), j), dtype), align=1
            )

    side = min(target().lanes(dtype.itemsize), 16)
    for size in dict.fromkeys((side, min(side, 8), min(side, 4), 1)):
        with builder.if_then(builder.icmp_signed(">=", e.minimum(rows, columns), I64(size))):
            with e.loop(columns, 0, size) as j, e.loop(rows, 0, size) as i:
                # The last square overlaps the one before it.
                top = e.minimum(i, e.subtract(rows, size))
                turn_square(top, e.minimum(j, e.subtract(columns, size)), size)
            builder.ret_void()
