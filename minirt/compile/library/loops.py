"""Index arithmetic and loop nests that the library's emitters share."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import TypeAlias

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Instructions, as_i64
from minirt.compile.llvm.registers import I1, I8, I64, VOID, Register

Index: TypeAlias = int | llvm.Value
VECTOR_BYTES = 32


def strides_of(e: Emitter, shape: ir.Shape) -> list[Index]:
    """Those of a dense row-major array, in elements."""
    return [e.product(shape[axis + 1 :]) for axis in range(len(shape))]


def times(e: Instructions, x: Index, y: Index) -> Index:
    if isinstance(x, int) and isinstance(y, int):
        return x * y
    return e.builder.mul(as_i64(x), as_i64(y))


def offset_of(e: Instructions, indices: Iterable[Index], strides: Iterable[Index]) -> llvm.Value:
    terms = [as_i64(times(e, *pair)) for pair in zip(indices, strides, strict=True)]
    return functools.reduce(e.builder.add, terms) if terms else I64(0)


def smaller(e: Instructions, x: Index, y: Index) -> llvm.Value:
    return registers.intrinsic(e.builder, "smin", as_i64(x), as_i64(y))


def larger(e: Instructions, x: Index, y: Index) -> llvm.Value:
    return registers.intrinsic(e.builder, "smax", as_i64(x), as_i64(y))


def multiply_add(
    e: Instructions, dtype: ir.DType, x: Register, y: Register, z: Register
) -> llvm.Value:
    """`x * y + z` for real numbers, fused if the CPU can."""
    if dtype.kind == "f":
        return registers.intrinsic(e.builder, "fmuladd", x, y, z)
    return e.builder.add(e.builder.mul(x, y), z)


def clear(e: Emitter, x: ir.Value) -> None:
    e.call("llvm.memset.p0.i64", VOID, [e.pointer(x), I8(0), e.nbytes(x), I1(0)])


@contextlib.contextmanager
def nest(e: Emitter, shape: Sequence[ir.Length]) -> Iterator[list[llvm.Value]]:
    """The body of a loop over every index of `shape`, in row-major order."""
    with contextlib.ExitStack() as loops:
        yield [loops.enter_context(e.loop(n if isinstance(n, int) else e.length(n))) for n in shape]


def lanes_for(values: Iterable[ir.Value]) -> int:
    return VECTOR_BYTES // max(4, *(x.dtype.itemsize for x in values))


def vector_loop(e: Instructions, count: Index, lanes: int) -> Iterator[tuple[llvm.Value, int]]:
    """For each loop that it takes to cover `count` elements, its index and its width. The caller
    emits the same body into each: first for whole vectors, then for the elements left over."""
    whole: Index = 0
    if lanes > 1 and not (isinstance(count, int) and count < lanes):
        whole = count & -lanes if isinstance(count, int) else e.builder.and_(count, I64(-lanes))
        with e.loop(whole, 0, lanes) as index:
            yield index, lanes
    if not (isinstance(count, int) and count == whole):
        with e.loop(count, whole) as index:
            yield index, 1
