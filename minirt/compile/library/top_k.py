"""The few extreme elements of each row, without sorting the row."""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.library.loops import lanes_for, times, vector_loop
from minirt.compile.library.sort import take_in_rows
from minirt.compile.library.sort_keys import unsigned_key
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import I32, I64

_MOST_SELECTED = 64
"""An insertion takes `k` steps, and in a row that is already sorted every element is inserted."""
_POSITION = np.dtype(np.int32)


def top_k(b: ir.Builder, x: ir.Value, k: int, *, largest: bool = True) -> list[ir.Value]:
    """The `k` extreme elements along the last axis, in the total order, and their int32 positions.
    Ties go to the lower position."""
    key, last, shape = unsigned_key(b, x, is_total=True), x.ndim - 1, (*x.shape[:-1], k)
    key = b.elementwise("not", key) if largest else key
    if 0 < k <= _MOST_SELECTED:
        (positions,) = b.custom_call("smallest", [key], [ir.Type(_POSITION, shape)])
    else:
        _, order = b.sort([key, b.iota(_POSITION, x.shape, last)], last)
        positions = b.slice(order, (0,) * x.ndim, shape)
    return [take_in_rows(b, x, positions), positions]


def emit(e: Emitter, op: ir.Op) -> None:
    """Keeps the smallest keys so far in order. Most vectors hold no key below the last of them."""
    (keys,), result, builder = op.operands, op.result, e.builder
    dtype, n, k = keys.dtype, e.length(keys.shape[-1]), e.length(result.shape[-1])
    best, last = e.stack(I64, _MOST_SELECTED), builder.sub(k, I64(1))
    with e.loop(e.product(keys.shape[:-1])) as r:
        row = e.at(e.pointer(keys), times(e, r, n), dtype)
        positions = e.at(e.pointer(result), times(e, r, k), _POSITION)

        def insert(position: llvm.Value, slot: llvm.Value) -> None:
            e.store(e.load(row, position, dtype), best, slot, dtype)
            e.store(builder.trunc(position, I32), positions, slot, _POSITION)
            with e.loop(slot) as step:
                upper = builder.sub(slot, step)
                pair = builder.sub(upper, I64(1)), upper
                is_inverted = builder.icmp_unsigned(">", *(e.load(best, i, dtype) for i in pair))
                with builder.if_then(is_inverted):
                    for array, kind in ((best, dtype), (positions, _POSITION)):
                        for i, item in [(i, e.load(array, j, kind)) for i, j in (pair, pair[::-1])]:
                            e.store(item, array, i, kind)

        def qualifies(position: llvm.Value, width: int) -> llvm.Value:
            limit = registers.splat(builder, e.load(best, last, dtype), width)
            is_below = builder.icmp_unsigned("<", e.load(row, position, dtype, width), limit)
            return registers.any_lane(builder, is_below)

        with e.loop(k) as i:
            insert(i, i)
        for i, width in vector_loop(e, builder.sub(n, k), 2 * lanes_for([keys])):
            start = builder.add(i, k)
            with builder.if_then(qualifies(start, width), likely=False), e.loop(width) as lane:
                position = builder.add(start, lane)
                with builder.if_then(qualifies(position, 1)):
                    insert(position, last)


def interpret(
    op: ir.Op, operands: Sequence[np.ndarray], types: Sequence[ir.Type]
) -> list[np.ndarray]:
    return [np.argsort(operands[0], stable=True)[..., : types[0].shape[-1]].astype(_POSITION)]
