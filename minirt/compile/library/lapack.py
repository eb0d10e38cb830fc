"""Calls of SciPy's LAPACK and BLAS routines, for each matrix of a stack of constant shape."""

import ctypes
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias, cast

import numpy as np

from minirt.compile import ir
from minirt.compile.library.loops import clear
from minirt.compile.llvm import parallel, symbols
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import VOID
from minirt.core.numpy_internals import capsule_pointer
from minirt.errors import CompileError

_PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}


class InOut(NamedTuple):
    """An array that the routine overwrites. It gets a copy, which becomes a result."""

    value: ir.Value


class Out(NamedTuple):
    """A result, which starts as zeros. The shape is without the stack's."""

    dtype: ir.DType
    shape: tuple[int, ...]


class Work(NamedTuple):
    dtype: ir.DType
    length: int


Argument: TypeAlias = str | int | np.ndarray | ir.Value | InOut | Out | Work
"""A letter, an integer, another constant, an array that is only read, or one of the above."""


def call_lapack(
    b: ir.Builder,
    routine: str,
    dtype: ir.DType,
    stack: Sequence[int],
    arguments: Sequence[Argument],
) -> list[ir.Value]:
    """The results in the order of the arguments. Matrices go in and come out in row-major order."""

    def transposed(x: ir.Value) -> ir.Value:
        rank = len(stack)
        return b.transpose(x, (*range(rank), rank + 1, rank)) if x.ndim == rank + 2 else x

    operands: list[ir.Value] = []
    types: list[ir.Type] = []
    plan: list[tuple[str, int | str]] = []
    copies = []
    for argument in arguments:
        if isinstance(argument, InOut):
            copies.append((len(types), len(operands)))
            plan.append(("result", len(types)))
            operands.append(transposed(argument.value))
            types.append(operands[-1].type)
        elif isinstance(argument, Out):
            plan.append(("result", len(types)))
            types.append(ir.Type(argument.dtype, (*stack, *argument.shape[::-1])))
        elif isinstance(argument, ir.Value):
            plan.append(("operand", len(operands)))
            operands.append(transposed(argument))
        elif isinstance(argument, Work):
            plan.append(("work", max(argument.length, 1) * argument.dtype.itemsize))
        else:
            plan.append(("constant", _bytes_of(argument, routine).hex()))
    area = max(math.prod(cast(tuple[int, ...], x.shape[len(stack) :])) for x in operands)
    config = {
        "routine": _PREFIXES[dtype.name] + routine,
        "count": math.prod(stack),
        "cycles": 300 + area * (20 + math.isqrt(area) // 8),
        "arguments": tuple(plan),
        "copies": tuple(copies),
    }
    return [transposed(x) for x in b.custom_call("lapack", operands, types, config)]


def _bytes_of(constant: str | int | np.ndarray, routine: str) -> bytes:
    if isinstance(constant, int):
        if constant >= 2**31:
            raise CompileError(f"The matrix is too large for {routine}, which counts in 32 bits.")
        return np.int32(constant).tobytes()
    return constant.encode() if isinstance(constant, str) else constant.tobytes()


@symbols.finder("lapack")
def _symbol(routine: str) -> int:
    from scipy.linalg import cython_blas, cython_lapack  # slow to import

    return capsule_pointer((cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[routine])


def emit(e: Emitter, op: ir.Op) -> None:
    config, arrays = op.attrs["config"], {"operand": op.operands, "result": op.results}
    sources = dict(config["copies"])
    for index, x in enumerate(op.results):
        if index in sources:
            e.copy(e.pointer(x), e.pointer(op.operands[sources[index]]), e.nbytes(x))
        else:
            clear(e, x)
    work = [-(-item // 64) * 64 for role, item in config["arguments"] if role == "work"]
    with parallel.ranges(e, config["count"], config["cycles"]) as (first, last):
        memory = e.scratch(sum(work)) if work else None
        workspaces = (e.offset(memory, start) for start in itertools.accumulate(work, initial=0))
        with e.loop(last, first) as i:
            pointers = []
            for role, item in config["arguments"]:
                if role in arrays:
                    x = arrays[role][item]
                    step = e.divide(
                        e.product([*x.shape, x.dtype.itemsize]), max(config["count"], 1)
                    )
                    pointers.append(e.offset(e.pointer(x), e.multiply(i, step)))
                else:
                    pointers.append(
                        next(workspaces) if role == "work" else e.data(bytes.fromhex(item))
                    )
            e.call(_symbol(config["routine"]), VOID, pointers)


def interpret(
    op: ir.Op, operands: Sequence[np.ndarray], types: Sequence[ir.Type]
) -> list[np.ndarray]:
    config = op.attrs["config"]
    results = [np.zeros(cast(tuple[int, ...], shape), dtype) for dtype, shape in types]
    for target, source in config["copies"]:
        results[target][...] = operands[source]
    arrays = {"operand": [x.copy() for x in operands], "result": results}
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(config["arguments"]))
    routine = signature(symbols.resolve(_symbol(config["routine"])) or 0)
    for i in range(config["count"]):
        buffers = [
            arrays[role][item].reshape(config["count"], -1)[i]
            if role in arrays
            else np.frombuffer(bytearray(item if role == "work" else bytes.fromhex(item)), np.uint8)
            for role, item in config["arguments"]
        ]
        routine(*(buffer.ctypes.data for buffer in buffers))
    return results
