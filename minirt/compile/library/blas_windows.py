"""BLAS and LAPACK routines that update windows of arrays in place, as blocked algorithms need."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minirt.compile import ir
from minirt.compile.library import lapack
from minirt.compile.llvm import symbols
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import I32, VOID


class Window(NamedTuple):
    """The address of an element of a dense array. Fortran reads the array's rows as columns."""

    array: ir.Value
    offset: ir.Length = 0


def call(
    b: ir.Builder,
    routine: str,
    written: Sequence[ir.Value],
    *arguments: str | float | ir.Length | Window,
) -> tuple[ir.Value, ...]:
    """The arrays `written` after the routine for the first one's dtype has run.

    Each letter of a string is an argument. A length becomes a 32-bit integer, and a float a number
    of that dtype. The caller promises that the routine stays within its windows.
    """
    dtype, operands = written[0].dtype, list(written)
    plan: list[tuple[str | int, ...]] = []

    def number_of(x: ir.Length) -> int:
        if (value := b.size_value(x)) not in operands:
            operands.append(value)
        return operands.index(value)

    for x in arguments:
        if isinstance(x, Window):
            plan.append(("window", number_of(x.array), number_of(x.offset)))
        elif isinstance(x, str):
            plan += (("constant", letter.encode().hex()) for letter in x)
        elif isinstance(x, float):
            plan.append(("constant", dtype.type(x).tobytes().hex()))
        else:
            plan.append(("integer", number_of(x)))
    config = {"routine": lapack.PREFIXES[dtype.name] + routine, "arguments": tuple(plan)}
    attrs = {"target": "blas_windows", "config": config}
    return b.emit("custom_update", operands, [x.type for x in written], attrs)


def emit(e: Emitter, op: ir.Op) -> None:
    values, pointers = [*op.results, *op.operands[len(op.results) :]], []
    for kind, item, *rest in op.attrs["config"]["arguments"]:
        if kind == "window":
            x, offset = values[item], e.scalars[values[rest[0]]]
            pointers.append(e.at(e.pointer(x), offset, x.dtype))
        elif kind == "integer":
            pointers.append(e.stack(I32))
            e.builder.store(e.builder.trunc(e.scalars[values[item]], I32), pointers[-1])
        else:
            pointers.append(e.data(bytes.fromhex(item)))
    e.call(lapack.symbol(op.attrs["config"]["routine"]), VOID, pointers)


def interpret(op: ir.Op, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    values, buffers = [np.array(x, order="C") for x in operands], []
    for kind, item, *rest in op.attrs["config"]["arguments"]:
        if kind == "window":
            buffers.append(values[item].reshape(-1)[values[rest[0]] :])
        elif kind == "integer":
            buffers.append(values[item].astype(np.int32))
        else:
            buffers.append(np.frombuffer(bytes.fromhex(item), np.uint8))
    address = symbols.resolve(lapack.symbol(op.attrs["config"]["routine"])) or 0
    routine = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(buffers))(address)
    routine(*(buffer.ctypes.data for buffer in buffers))
    return values[: len(op.results)]
