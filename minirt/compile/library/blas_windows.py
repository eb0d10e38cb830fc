"""The code for the calls that `ir/blas_windows.py` builds."""

import ctypes
from collections.abc import Sequence

import numpy as np

from minirt.compile import ir
from minirt.compile.library import lapack
from minirt.compile.llvm import symbols
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import I32, VOID


def _symbol(op: ir.Op) -> str:
    return lapack.symbol(lapack.PREFIXES[op.results[0].dtype.name] + op.attrs["config"]["routine"])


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
    e.call(_symbol(op), VOID, pointers)


def interpret(op: ir.Op, operands: Sequence[np.ndarray]) -> list[np.ndarray]:
    values, buffers = [np.array(x, order="C") for x in operands], []
    for kind, item, *rest in op.attrs["config"]["arguments"]:
        if kind == "window":
            buffers.append(values[item].reshape(-1)[values[rest[0]] :])
        elif kind == "integer":
            buffers.append(values[item].astype(np.int32))
        else:
            buffers.append(np.frombuffer(bytes.fromhex(item), np.uint8))
    address = symbols.resolve(_symbol(op)) or 0
    routine = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(buffers))(address)
    routine(*(buffer.ctypes.data for buffer in buffers))
    return values[: len(op.results)]
