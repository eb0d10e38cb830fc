"""Whole and partial vectors of raw words, for routines that move data through registers."""

from collections.abc import Iterator

from llvmlite import ir as llvm

from minirt.compile.llvm import registers
from minirt.compile.llvm.instructions import Instructions
from minirt.compile.llvm.numbers import Number, as_i64
from minirt.compile.llvm.registers import I32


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
