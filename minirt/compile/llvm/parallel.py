"""Loops whose chunks idle cores may take. How work is split follows from lengths alone."""

import contextlib
import math
from collections.abc import Iterator

from llvmlite import ir as llvm

from minirt.compile.ir.target import target
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Number, as_i64
from minirt.compile.llvm.registers import I64, POINTER
from minirt.compile.llvm.shared_code import shared_function
from minirt.devices.execution import parallel_native


@contextlib.contextmanager
def chunks(e: Emitter, count: Number, *, uses_blas: bool = False) -> Iterator[Number]:
    """The body of `for index in range(count)`, whose passes run in any order, on any core.

    It may use values from around it, but it must not change variables there. In it, `e.stack` is
    the worker's own, `e.scratch` may be called once, and a failure has no details. A loop inside
    another one, or one that is known to have a single chunk, is a plain loop.
    """
    is_single = isinstance(count, int) and count <= 1 and not uses_blas
    if is_single or e.worker is not None:
        with e.loop(count) as index:
            yield index
        return
    builder, exits, workspaces = e.builder, e.exits, e.workspaces
    with e.closure("chunk", I64, I64) as closure:
        index, e.worker = closure.parameters
        yield index
        e.worker = None
    check = e.pass_on if e.exits > exits else lambda status: None

    def share() -> None:
        arguments = [e.address(closure.function.name), closure.captures, as_i64(count)]
        check(e.call(parallel_native.parallel_for.symbol, I64, arguments))

    if isinstance(count, int) or uses_blas or e.workspaces > workspaces:
        share()
        return
    # Small arrays must not pay for the runtime.
    with builder.if_else(builder.icmp_signed("==", count, I64(1))) as (alone, otherwise):
        with alone:
            check(builder.call(closure.function, [closure.captures, I64(0), I64(0)]))
        with otherwise:
            share()


def chunk_items(e: Emitter, total: Number, cycles: float) -> Number:
    """How many of `total` items of so many `cycles` make a chunk. It is at least one."""
    cycles = max(cycles, 1e-3)
    least = math.ceil(target().chunk_cycles / cycles)
    shared = e.maximum(e.ceil_divide(total, target().most_chunks), least)
    return e.choose(total, "<=", int(target().sharing_cycles / cycles), e.maximum(total, 1), shared)


def chunk_length(e: Emitter, length: Number, cycles: Number | float) -> Number:
    """As `chunk_items`, where the cycles may be known only when the program runs."""
    if not isinstance(cycles, llvm.Value):
        return chunk_items(e, length, cycles)
    cycles = e.maximum(cycles, 1)
    return e.ceil_divide(chunk_items(e, e.multiply(length, cycles), 1), cycles)


@contextlib.contextmanager
def ranges(
    e: Emitter, length: Number, cycles: Number | float, multiple: int = 1
) -> Iterator[tuple[Number, Number]]:
    """As `chunks`, over the starts and stops of runs of `length` items, which take about `cycles`
    each. Every start is a multiple of `multiple`."""
    size = e.round_up(chunk_length(e, length, cycles), multiple)
    count = e.ceil_divide(length, size)
    if isinstance(count, int) and count == 1:
        yield 0, length
        return
    with chunks(e, count) as index:
        start = e.multiply(index, size)
        yield start, e.minimum(e.add(start, size), length)


def copy(e: Emitter, target_memory: llvm.Value, source: llvm.Value, nbytes: Number) -> None:
    known = nbytes.constant if isinstance(nbytes, llvm.Constant) else nbytes
    if isinstance(known, int) and known / target().bytes_per_cycle <= target().sharing_cycles:
        e.copy(target_memory, source, nbytes)
    else:
        e.call(_copy_on_all_cores(), I64, [target_memory, source, as_i64(nbytes)])


@shared_function(I64, POINTER, POINTER, I64)
def _copy_on_all_cores(e: Emitter) -> None:
    target_memory, source, nbytes = e.builder.function.args
    with ranges(e, nbytes, 1 / target().bytes_per_cycle, 64) as (start, stop):
        e.copy(e.offset(target_memory, start), e.offset(source, start), e.subtract(stop, start))
    e.builder.ret(I64(0))
