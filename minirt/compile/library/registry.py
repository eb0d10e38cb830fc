"""The library as the code generator and interpret mode see it."""

import os
from collections.abc import Callable, Sequence

import numpy as np

from minirt.compile import ir
from minirt.compile.library import (
    accumulators,
    blas_windows,
    convolution,
    fft,
    lapack,
    packing,
    products,
    scans,
    sort,
    sparse,
    top_k,
    ufuncs,
    windows,
)
from minirt.compile.library.ffi import calls as ffi
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import I32
from minirt.compile.llvm.symbols import resolve
from minirt.errors import CompileError

__all__ = ["EMITTERS", "expand", "interpret_custom_call", "resolve"]

_EXPANSIONS: dict[str, Callable[[ir.Builder, ir.Op], Sequence[ir.Value] | None]] = {
    **dict.fromkeys(ufuncs.COMPLEX_FUNCTIONS, ufuncs.expand_complex),
    **dict.fromkeys(
        ("reduce", "select_and_scatter", "all_reduce", "reduce_scatter"),
        accumulators.expand,
    ),
    "convolution": convolution.expand,
    "dot_general": products.expand,
    "fft": fft.expand,
    "reduce_window": windows.expand_reduce_window,
    "sort": sort.expand,
}


def expand(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    """`op` in the forms that `EMITTERS` take, with its copies and conversions as operations of
    their own, which can fuse. None if it stays as it is."""
    if op.name == "custom_call" and op.attrs["target"] == "lapack":
        return lapack.expand(b, op)
    expansion = _EXPANSIONS.get(op.name)
    return expansion(b, op) if expansion else None


def _emit_entropy(e: Emitter, op: ir.Op) -> None:
    e.call("getentropy", I32, [e.pointer(op.result), e.nbytes(op.result)])


_CUSTOM_CALLS: dict[str, Callable[[Emitter, ir.Op], None]] = {
    "blas_windows": blas_windows.emit,
    "convolution": convolution.emit,
    "depthwise_convolution": convolution.emit_depthwise,
    "entropy": _emit_entropy,
    "ffi": ffi.emit,
    "fft": fft.emit,
    "lapack": lapack.emit,
    "matmul": products.emit,
    "pack": packing.emit,
    "break_ties": sort.emit_break_ties,
    "select": sort.emit_select,
    "smallest": top_k.emit,
    "sparse_product": sparse.emit_product,
    "sparse_transposed_product": sparse.emit_transposed,
    "thin_matmul": products.emit_thin,
    "wide_convolution": convolution.emit_wide,
}


def _unknown(op: ir.Op) -> CompileError:
    return CompileError(f"There is no custom call named {op.attrs['target']!r}.")


def _emit_custom_call(e: Emitter, op: ir.Op) -> None:
    if op.attrs["target"] not in _CUSTOM_CALLS:
        raise _unknown(op)
    _CUSTOM_CALLS[op.attrs["target"]](e, op)


EMITTERS: dict[str, Callable[[Emitter, ir.Op], None]] = {
    "cumulative": scans.emit,
    "custom_call": _emit_custom_call,
    "custom_update": _emit_custom_call,
    "reduce_window": windows.emit_reduce_window,
    "select_and_scatter": windows.emit_select_and_scatter,
    "sort": sort.emit,
    "ufunc": ufuncs.emit,
}


def interpret_custom_call(
    op: ir.Op, operands: Sequence[np.ndarray], types: Sequence[ir.Type], position: int = 0
) -> Sequence[np.ndarray]:
    """The interpreter's `call`, for the targets that a program has before it is expanded."""
    if op.attrs["target"] == "blas_windows":
        return blas_windows.interpret(op, operands)
    if op.attrs["target"] == "ffi":
        return ffi.interpret(op, operands, types)
    if op.attrs["target"] == "lapack":
        return lapack.interpret(op, operands, types)
    if op.attrs["target"] == "pack":
        return packing.interpret(operands)
    if op.attrs["target"] == "select":
        return [np.sort(operands[0])]
    if op.attrs["target"] == "smallest":
        return top_k.interpret(op, operands, types)
    if op.attrs["target"].startswith("sparse_"):
        return sparse.interpret(op, operands, types)
    if op.attrs["target"] == "entropy":
        return [np.frombuffer(os.urandom(8), np.uint64).reshape(())]
    raise _unknown(op)
