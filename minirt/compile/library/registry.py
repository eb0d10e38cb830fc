"""The library as the code generator and interpret mode see it."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

import numpy as np

from minirt.compile import ir
from minirt.compile.library import (
    accumulators,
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
from minirt.errors import CompileError

_T = TypeVar("_T")

_EXPANSIONS: dict[str, Callable[[ir.Builder, ir.Op], Sequence[ir.Value] | None]] = {
    **dict.fromkeys(ufuncs.COMPLEX_FUNCTIONS, ufuncs.expand_complex),
    **dict.fromkeys(
        ("reduce", "select_and_scatter", "all_reduce", "reduce_scatter"),
        accumulators.expand,
    ),
    "convolution": convolution.expand,
    "dot_general": products.expand,
    "fft": fft.expand,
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
    "blas_windows": lapack.emit_on_windows,
    "convolution": convolution.emit,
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


_MEANINGS: dict[str, Callable[..., Sequence[np.ndarray]]] = {
    "blas_windows": lapack.interpret_on_windows,
    "pack": lambda _, operands, types: packing.interpret(operands),
    "select": lambda _, operands, types: [np.sort(operands[0])],
    **dict.fromkeys(("sparse_product", "sparse_transposed_product"), sparse.interpret),
}
"""In NumPy, for the targets that traces use. Only those are interpreted, never JAX's programs."""


def _find(table: Mapping[str, _T], op: ir.Op) -> _T:
    if op.attrs["target"] not in table:
        raise CompileError(f"There is no custom call named {op.attrs['target']!r}.")
    return table[op.attrs["target"]]


EMITTERS: dict[str, Callable[[Emitter, ir.Op], None]] = {
    "cumulative": scans.emit,
    "custom_call": lambda e, op: _find(_CUSTOM_CALLS, op)(e, op),
    "custom_update": lambda e, op: _find(_CUSTOM_CALLS, op)(e, op),
    "select_and_scatter": windows.emit_select_and_scatter,
    "sort": sort.emit,
    "ufunc": ufuncs.emit,
}


def interpret_custom_call(
    op: ir.Op, operands: Sequence[np.ndarray], types: Sequence[ir.Type], position: int = 0
) -> Sequence[np.ndarray]:
    """The interpreter's `call`."""
    return _find(_MEANINGS, op)(op, operands, types)
