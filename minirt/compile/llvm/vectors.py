"""Whole and partial vectors of raw words, for routines that move data through registers."""

import functools
from collections.abc import Iterator

from llvmlite import ir as llvm

from minirt.compile.ir.target import target
from minirt.compile.llvm import registers
from minirt.compile.llvm.instructions import Instructions
from minirt.compile.llvm.numbers import Number, as_i64
from minirt.compile.llvm.registers import I8, I32, I64


def first_lanes(e: Instructions, count: Number, width: int) -> llvm.Value:
    """A mask with `count` lanes set. That may be negative, or more than all, by up to 2**31."""
    limit = registers.splat(e.builder, e.builder.trunc(as_i64(count), I32), width)
    return e.builder.icmp_signed("<", registers.integers(I32, range(width)), limit)


def load(
    e: Instructions, address: llvm.Value, kind: llvm.VectorType, mask: llvm.Value | None = None
) -> llvm.Value:
    """Lanes outside the mask are zero, and their memory is not touched."""
    if mask is None:
        return e.builder.load(address, typ=kind, align=1)
    return e.masked_read("load", address, kind, mask)


def store(
    e: Instructions, x: llvm.Value, address: llvm.Value, mask: llvm.Value | None = None
) -> None:
    if mask is None:
        e.builder.store(x, address, align=1)
    else:
        e.masked_write("store", x, address, mask)


def masks(e: Instructions, count: Number, width: int) -> Iterator[llvm.Value | None]:
    """The caller emits its code twice: for a full vector, and under a mask for `count` lanes."""
    builder = e.builder
    with builder.if_else(builder.icmp_signed(">=", as_i64(count), as_i64(width))) as (full, part):
        with full:
            yield None
        with part:
            yield first_lanes(e, count, width)


@functools.cache
def _permutations(width: int, words: int) -> bytes:
    """For each mask, the order of eight words that has those of its lanes first."""
    chosen = ([k for k in range(8) if bits >> k // words & 1] for bits in range(2**width))
    return b"".join(bytes(row).ljust(8, b"\0") for row in chosen)


def compress(e: Instructions, x: llvm.Value, mask: llvm.Value) -> llvm.Value:
    """The lanes that are in the mask come first, and the others mean nothing. It is fast for one
    register of 32-bit or 64-bit lanes, if the target `can_compress`."""
    builder, width = e.builder, registers.width_of(x)
    words = 2 if registers.element_of(x.type) in (I64, registers.DOUBLE) else 1
    if width == 1:
        return x
    if target().has_masks or not target().can_compress:
        rest = registers.Literal(x.type, "undef")
        return registers.intrinsic(builder, "experimental.vector.compress", x, mask, rest)
    table = e.data(_permutations(width, words))
    row = builder.zext(builder.bitcast(mask, llvm.IntType(width)), I64)
    order = load(e, e.offset(table, e.multiply(row, 8)), llvm.VectorType(I8, 8))
    count, kind = width * words, llvm.VectorType(I32, 8)
    bits = builder.bitcast(x, llvm.VectorType(I32, count))
    bits = registers.shuffle(builder, bits, [k % count for k in range(8)])
    moved = e.call("llvm.x86.avx2.permd", kind, [bits, builder.zext(order, kind)])
    return builder.bitcast(registers.shuffle(builder, moved, range(count)), x.type)
