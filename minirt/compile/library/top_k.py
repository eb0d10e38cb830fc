"""The few extreme elements of each row, without sorting the row."""

from typing import cast

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.library.loops import lanes_for, vector_loop
from minirt.compile.library.sort import select, sorted_rows, take_in_rows, with_positions
from minirt.compile.library.sort_keys import unsigned_key
from minirt.compile.llvm import parallel, registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable
from minirt.compile.llvm.numbers import Number
from minirt.compile.llvm.registers import I1, I32, I64
from minirt.compile.llvm.vectors import first_lanes

_MOST_SELECTED = 64
"""An insertion moves `k` keys, and in a row that is already sorted every element is inserted."""
_POSITION = np.dtype(np.int32)


def top_k(b: ir.Builder, x: ir.Value, k: int, *, largest: bool = True) -> list[ir.Value]:
    """The `k` extreme elements along the last axis, in the total order, and their int32 positions.
    Ties go to the lower position."""
    key, last, shape = unsigned_key(b, x, is_total=True), x.ndim - 1, (*x.shape[:-1], k)
    key = b.elementwise("not", key) if largest else key
    if 0 < k <= _MOST_SELECTED:
        (positions,) = b.custom_call("smallest", [key], [ir.Type(_POSITION, shape)])
    elif k and key.dtype.itemsize <= 4:
        words = select(b, with_positions(b, key), b.constant([k - 1], ir.INDEX))
        positions = b.convert(sorted_rows(b, b.slice(words, (0,) * x.ndim, shape)), _POSITION)
    else:
        _, order = b.sort([key, b.iota(_POSITION, x.shape, last)], last)
        positions = b.slice(order, (0,) * x.ndim, shape)
    return [take_in_rows(b, x, positions), positions]


def emit(e: Emitter, op: ir.Op) -> None:
    """Keeps the smallest keys so far in order, in a vector. Most of a row's vectors hold no key
    below the last of them."""
    (keys,), result, builder = op.operands, op.result, e.builder
    dtype, n, k = keys.dtype, e.length(keys.shape[-1]), cast(int, result.shape[-1])
    width = max(registers.padded_width(k), 2)
    rows, cycles = e.product(keys.shape[:-1]), e.add(e.divide(n, 4), 60 * k)
    with parallel.ranges(e, rows, cycles) as (first, last), e.loop(last, first) as r:
        row = e.at(e.pointer(keys), e.multiply(r, n), dtype)
        best, positions = (
            Variable(e, registers.splat(builder, registers.zero(kind), width))
            for kind in (dtype, _POSITION)
        )

        def insert(position: llvm.Value, used: Number = width) -> None:
            """The keys that are greater move up by one lane. Only the first `used` lanes count."""
            key = registers.splat(builder, e.load(row, position, dtype), width)
            is_unused = builder.not_(first_lanes(e, used, width))
            moves = builder.or_(builder.icmp_unsigned(">", best.get(), key), is_unused)
            below = [width, *range(width - 1)]
            arrives = registers.shuffle(builder, moves, below, registers.filled(moves.type, 0))
            place = registers.splat(builder, builder.trunc(position, I32), width)
            for variable, new in ((best, key), (positions, place)):
                old = variable.get()
                moved = builder.select(arrives, registers.shuffle(builder, old, below), new)
                variable.set(builder.select(moves, moved, old))

        with e.loop(k) as i:
            insert(i, i)
        for i, count in vector_loop(e, e.subtract(n, k), lanes_for([keys])):
            limit = registers.splat(builder, builder.extract_element(best.get(), I32(k - 1)), count)
            is_below = builder.icmp_unsigned("<", e.load(row, e.add(i, k), dtype, count), limit)
            lanes = Variable(e, builder.zext(builder.bitcast(is_below, llvm.IntType(count)), I64))
            with e.while_positive(lanes.get):
                insert(e.add(e.add(i, k), builder.cttz(left := lanes.get(), I1(1))))
                lanes.set(builder.and_(left, builder.sub(left, I64(1))))
        chosen = registers.shuffle(builder, positions.get(), range(k))
        e.store(chosen, e.pointer(result), e.multiply(r, k), _POSITION)
