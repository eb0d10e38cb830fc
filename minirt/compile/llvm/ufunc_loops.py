"""Finds and calls NumPy's and SciPy's own ufunc loops, which need no GIL."""

import pkgutil
from collections.abc import Sequence

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.llvm import symbols
from minirt.compile.llvm.instructions import Instructions, Number
from minirt.compile.llvm.registers import I64
from minirt.compile.llvm.ufunc_loops_native import run_loop
from minirt.core import numpy_internals
from minirt.errors import CompileError


@symbols.finder("ufunc")
def call_info_symbol(name: str, *dtype_names: str) -> int:
    ufunc, dtypes = pkgutil.resolve_name(name), tuple(map(np.dtype, dtype_names))
    try:
        address = numpy_internals.inner_loop(ufunc, dtypes)
    except TypeError:
        raise CompileError(f"{name} has no loop for the dtypes {dtype_names}.") from None
    if address is None:
        raise CompileError(f"The loop of {name} for {dtype_names} needs the Python interpreter.")
    return address


def call(
    e: Instructions,
    name: str,
    dtypes: Sequence[ir.DType],
    pointers: Sequence[llvm.Value],
    lengths: Sequence[Number],
    byte_strides: Sequence[Number],
) -> llvm.Value:
    """`lengths` and `byte_strides` are NumPy's: the outer loop's, then the core dimensions'.
    The result is true if the loop could not allocate its workspace."""
    loop = e.address(call_info_symbol(name, *dtypes))
    arrays = map(e.words, (pointers, lengths, byte_strides))
    return e.builder.icmp_unsigned("==", e.call(run_loop.symbol, I64, [loop, *arrays]), I64(0))
