"""Turns rows into lanes and back, so that a routine can treat several rows alike, one in each lane.

In a buffer of lanes, vector `j` holds word `j` of each row. It has room for whole squares of words.
"""

import numpy as np
from llvmlite import ir as llvm

from minirt.compile.library import vectors
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import I64, POINTER, VOID
from minirt.compile.llvm.shared_code import shared_function
from minirt.compile.llvm.transposition import transposed


@shared_function(VOID, POINTER, POINTER, I64, I64, I64)
def turn(e: Emitter, direction: str, word_bytes: str, width: str) -> None:
    """`(buffer, rows, stride in bytes, rows that exist, words in a row)`, "in" to the buffer or
    "out" of it. Lanes without a row of their own read the last one."""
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
