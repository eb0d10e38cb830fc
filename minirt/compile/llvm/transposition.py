"""Transposes through registers: a tile of an array, or rows that are each to have one lane."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir as llvm

from minirt.compile.ir.target import target
from minirt.compile.llvm import registers, vectors
from minirt.compile.llvm.instructions import Instructions, Number
from minirt.compile.llvm.registers import I64, POINTER, VOID
from minirt.compile.llvm.shared_code import shared_function

TILE = 64
"""The rows and columns that are transposed at a time: whole cache lines, of any dtype."""


def transposed(builder: llvm.IRBuilder, rows: Sequence[llvm.Value]) -> list[llvm.Value]:
    """The columns of a square, whose elements may have several lanes. The first half of the vectors
    is interleaved with the second, `log2(side)` times."""
    side = len(rows)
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
        pairs = zip(rows[:half], rows[half:], strict=True)
        rows = [registers.shuffle(builder, a, order, b) for a, b in pairs for order in orders]
    return list(rows)


@shared_function(VOID, POINTER, POINTER, I64, I64, I64)
def turn_over(e: Instructions, itemsize: str) -> None:
    """`buffer[i * TILE + j] = source[j * stride + i]`, for `i < rows` and `j < columns`."""
    buffer, source, stride, rows, columns = e.builder.function.args
    dtype, builder = np.dtype(f"V{itemsize}"), e.builder
    word = llvm.IntType(8 * min(dtype.itemsize, 8))
    words = max(dtype.itemsize // 8, 1)

    def turn_square(i: Number, j: Number, side: int) -> None:
        first, kind = e.add(e.multiply(j, stride), i), llvm.VectorType(word, side * words)
        starts = (e.at(source, e.add(first, e.multiply(k, stride)), dtype) for k in range(side))
        for k, x in enumerate(transposed(builder, [vectors.load(e, at, kind) for at in starts])):
            vectors.store(e, x, e.at(buffer, e.add(e.multiply(e.add(i, k), TILE), j), dtype))

    side = min(target().lanes(dtype.itemsize), 16)
    for size in dict.fromkeys((side, min(side, 8), min(side, 4), 1)):
        with builder.if_then(builder.icmp_signed(">=", e.minimum(rows, columns), I64(size))):
            with e.loop(columns, 0, size) as j, e.loop(rows, 0, size) as i:
                # The last square overlaps the one before it.
                top = e.minimum(i, e.subtract(rows, size))
                turn_square(top, e.minimum(j, e.subtract(columns, size)), size)
            builder.ret_void()


@shared_function(VOID, POINTER, POINTER, I64, I64, I64)
def turn(e: Instructions, direction: str, word_bytes: str, width: str) -> None:
    """`(buffer, rows, stride in bytes, rows that exist, words in a row)`, "in" to the buffer or
    "out" of it. Lanes without a row of their own read the last one.

    In the buffer, vector `j` holds word `j` of each row. It has room for whole squares of words.
    """
    buffer, first, stride, count, words = e.builder.function.args
    lanes, word = int(width), np.dtype(f"u{word_bytes}")
    kind = llvm.VectorType(llvm.IntType(8 * word.itemsize), lanes)
    last = e.subtract(count, 1)
    starts = [e.multiply(e.minimum(lane, last), stride) for lane in range(lanes)]
    with e.loop(words, 0, lanes) as j:
        mask, corner = vectors.first_lanes(e, e.subtract(words, j), lanes), e.at(first, j, word)
        square = e.at(buffer, e.multiply(j, lanes), word)
        if direction == "in":
            rows = [vectors.load(e, e.offset(corner, start), kind, mask) for start in starts]
            for i, x in enumerate(transposed(e.builder, rows)):
                vectors.store(e, x, e.at(square, i * lanes, word))
        else:
            columns = [vectors.load(e, e.at(square, i * lanes, word), kind) for i in range(lanes)]
            # Backwards, so that the last row gets its own lane in the end.
            for start, x in reversed([*zip(starts, transposed(e.builder, columns), strict=True)]):
                vectors.store(e, x, e.offset(corner, start), mask)
