"""Number arithmetic and loop nests that the library's emitters share."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.target import target
from minirt.compile.llvm import parallel, registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Instructions
from minirt.compile.llvm.numbers import Number, as_i64
from minirt.compile.llvm.registers import I64, Register
from minirt.native.language.functions import NativeFunction
from minirt.native.language.structs import Struct


def strides_of(e: Emitter, shape: ir.Shape) -> list[Number]:
    """Those of a dense row-major array, in elements."""
    return [e.product(shape[axis + 1 :]) for axis in range(len(shape))]


def offset_of(e: Instructions, indices: Iterable[Number], strides: Iterable[Number]) -> llvm.Value:
    terms = [as_i64(e.multiply(*pair)) for pair in zip(indices, strides, strict=True)]
    return functools.reduce(e.builder.add, terms) if terms else I64(0)


def multiply_add(
    e: Instructions, dtype: ir.DType, x: Register, y: Register, z: Register
) -> llvm.Value:
    """`x * y + z` for real numbers, fused if the CPU can."""
    if dtype.kind == "f":
        return registers.intrinsic(e.builder, "fmuladd", x, y, z)
    return e.builder.add(e.builder.mul(x, y), z)


@contextlib.contextmanager
def nest(e: Emitter, shape: Sequence[ir.Length]) -> Iterator[list[llvm.Value]]:
    """The body of a loop over every index of `shape`, in row-major order."""
    with contextlib.ExitStack() as loops:
        yield [loops.enter_context(e.loop(n if isinstance(n, int) else e.length(n))) for n in shape]


@contextlib.contextmanager
def shared_rows(
    e: Emitter, lengths: Sequence[Number], cycles: Number | float
) -> Iterator[tuple[list[Number], Number, Number]]:
    """The body of a loop that idle cores share, over runs along the last of `lengths`: the other
    indices, and a run's start and stop. One element takes about `cycles`."""
    *outer, n = lengths
    rows = functools.reduce(e.multiply, outer, 1)
    outer = [e.maximum(length, 1) for length in outer]
    if (
        isinstance(n, int)
        and isinstance(cycles, int | float)
        and n * cycles < target().chunk_cycles
    ):
        with parallel.ranges(e, rows, n * cycles + 2) as (first, last), e.loop(last, first) as row:
            yield e.unravel(row, outer), 0, n
        return
    with parallel.ranges(e, e.multiply(rows, n), cycles, 64) as (start, stop):
        divisor = e.maximum(n, 1)
        with e.loop(e.ceil_divide(stop, divisor), e.divide(start, divisor)) as row:
            own_start, own_stop = (e.subtract(end, e.multiply(row, n)) for end in (start, stop))
            yield e.unravel(row, outer), e.maximum(own_start, 0), e.minimum(own_stop, n)


def lanes_for(values: Iterable[ir.Value]) -> int:
    return target().lanes(max(4, *(x.dtype.itemsize for x in values)))


def vector_loop(e: Instructions, count: Number, lanes: int) -> Iterator[tuple[llvm.Value, int]]:
    """For each loop that it takes to cover `count` elements, its index and its width. The caller
    emits the same body into each: first for whole vectors, then for the elements left over."""
    whole = e.multiply(e.divide(count, lanes), lanes)
    if not (isinstance(whole, int) and whole == 0):
        with e.loop(whole, 0, lanes) as index:
            yield index, lanes
    if isinstance(count, int) and isinstance(whole, int):
        if count > whole:
            yield I64(whole), count - whole
    elif lanes > 1:
        with e.loop(count, whole) as index:
            yield index, 1


def record(e: Emitter, struct: type[Struct], fields: Mapping[str, Number]) -> llvm.Value:
    """A struct for one call. The fields that are not given are 0."""
    memory = e.shared_stack(struct.__name__, struct.SIZE)
    e.write(struct, memory, **{name: fields.get(name, 0) for name in struct.FIELDS})
    return memory


def call_routine(
    e: Emitter, function: NativeFunction[..., bool], what: str, *arguments: Number
) -> None:
    """Call a function that gives False if it runs out of memory."""
    ok = e.call(function.symbol, I64, [*map(as_i64, arguments)])
    e.fail_for_memory(e.builder.icmp_signed("==", ok, I64(0)), what)
