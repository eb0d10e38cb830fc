"""Partial vectors, and square blocks of them, for routines that move data through registers."""

from collections.abc import Iterator, Sequence

from llvmlite import ir as llvm

from minirt.compile.llvm import registers
from minirt.compile.llvm.instructions import Instructions
from minirt.compile.llvm.numbers import Number, as_i64
from minirt.compile.llvm.registers import I32, VOID


def first_lanes(e: Instructions, count: Number, width: int) -> llvm.Value:
    """A mask with `count` lanes set. That may be negative, or more than all, by up to 2**31."""
    limit = registers.splat(e.builder, e.builder.trunc(as_i64(count), I32), width)
    return e.builder.icmp_signed("<", registers.integers(I32, range(width)), limit)


def _masked(action: str, kind: llvm.VectorType) -> str:
    return f"llvm.masked.{action}.v{kind.count}{kind.element.intrinsic_name}.p0"


def load(
    e: Instructions, address: llvm.Value, kind: llvm.VectorType, mask: llvm.Value | None = None
) -> llvm.Value:
    """Lanes outside the mask are zero, and their memory is not touched."""
    if mask is None:
        return e.builder.load(address, typ=kind, align=1)
    return e.call(_masked("load", kind), kind, [address, I32(1), mask, llvm.Constant(kind, None)])


def store(
    e: Instructions, x: llvm.Value, address: llvm.Value, mask: llvm.Value | None = None
) -> None:
    if mask is None:
        e.builder.store(x, address, align=1)
    else:
        e.call(_masked("store", x.type), VOID, [x, address, I32(1), mask])


def masks(e: Instructions, count: Number, width: int) -> Iterator[llvm.Value | None]:
    """The caller emits its code twice: for a full vector, and under a mask for `count` lanes."""
    builder = e.builder
    with builder.if_else(builder.icmp_signed(">=", as_i64(count), as_i64(width))) as (full, part):
        with full:
            yield None
        with part:
            yield first_lanes(e, count, width)


def transposed(e: Instructions, rows: Sequence[llvm.Value]) -> list[llvm.Value]:
    """The columns of a square block. Each round swaps the off-diagonal quarters of smaller ones."""
    rows, width, size = list(rows), len(rows), 1
    while size < width:
        low = [lane + (width - size) * bool(lane & size) for lane in range(width)]
        high = [lane + size for lane in low]
        for i in (i for i in range(width) if not i & size):
            x, y = rows[i], rows[i + size]
            rows[i], rows[i + size] = (registers.shuffle(e.builder, x, z, y) for z in (low, high))
        size *= 2
    return rows


def prefetch(e: Instructions, address: llvm.Value) -> None:
    """Start to fetch a cache line. Any address will do."""
    e.call("llvm.prefetch.p0", VOID, [address, I32(0), I32(3), I32(1)])
