"""Finds and calls NumPy's and SciPy's own ufunc loops, which need no GIL."""

import ctypes
import pkgutil
from collections.abc import Sequence

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.llvm import symbols
from minirt.compile.llvm.instructions import Instructions, Number
from minirt.compile.llvm.registers import I32, POINTER
from minirt.errors import CompileError


class _CallInfo(ctypes.Structure):
    """What NumPy's capsule `numpy_1.24_ufunc_call_info` points to."""

    _fields_ = (
        ("loop", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
        ("auxdata", ctypes.c_void_p),
        ("needs_python", ctypes.c_bool),
    )


@symbols.finder("ufunc")
def call_info_symbol(name: str, *dtype_names: str) -> int:
    ufunc, dtypes = pkgutil.resolve_name(name), tuple(map(np.dtype, dtype_names))
    try:
        _, capsule = ufunc._resolve_dtypes_and_context(dtypes, signature=dtypes)
    except TypeError:
        raise CompileError(f"{name} has no loop for the dtypes {dtype_names}.") from None
    ufunc._get_strided_loop(capsule)
    address = symbols.capsule_pointer(capsule)
    if _CallInfo.from_address(address).needs_python:
        raise CompileError(f"The loop of {name} for {dtype_names} needs the Python interpreter.")
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(capsule))  # devices may outlive the modules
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
    The result is negative if the loop could not allocate its workspace."""
    info = e.address(call_info_symbol(name, *dtypes))
    loop, context, auxdata = (
        e.builder.load(e.offset(info, field.offset), typ=POINTER)
        for field in (_CallInfo.loop, _CallInfo.context, _CallInfo.auxdata)
    )
    callee = llvm.FormattedConstant(POINTER, loop.get_reference())
    callee.function_type = llvm.FunctionType(I32, [POINTER] * 5)
    arrays = map(e.words, (pointers, lengths, byte_strides))
    return e.builder.call(callee, [context, *arrays, auxdata])
