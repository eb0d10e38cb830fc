"""Native functions as CPython built-ins, for the few that every launch calls.

Such a call takes a fifth of the time of one through ctypes.
"""

import ctypes
import functools
import struct
from collections.abc import Callable

from minirt.core.collector import for_ever
from minirt.native import cpython
from minirt.native.cpython import BufferView
from minirt.native.language.functions import CORE, NativeFunction, native
from minirt.native.language.intrinsics import stack, zero_bytes
from minirt.native.language.structs import WORD, Function, Struct, Words

_MOST_ARGUMENTS = 4
_ARGUMENT_BYTES = _MOST_ARGUMENTS * WORD


class _OfWords(Function):
    """In C's convention, a function that has fewer parameters ignores the rest."""

    def __call__(self, first: int, second: int, third: int, fourth: int) -> int: ...


class _Callee(Struct):
    function: _OfWords
    is_blocking: int


class _MethodDef(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


@native
def data_of(address: int) -> int:
    """Where the memory of bytes or of a ctypes struct lies. 0 if that raised an exception."""
    view = BufferView(stack(BufferView.SIZE))
    if cpython.PyObject_GetBuffer(address, view, 0) != 0:
        return 0
    cpython.PyBuffer_Release(view)
    return view.data


@CORE.function
def _call(packed_callee: int, objects: Words, count: int) -> int:
    callee = _Callee(cpython.PyBytes_AsString(packed_callee))
    words = Words(stack(_ARGUMENT_BYTES))
    zero_bytes(words.address, _ARGUMENT_BYTES)
    for index in range(min(count, _MOST_ARGUMENTS)):
        if cpython.PyObject_CheckBuffer(objects[index]):
            words[index] = data_of(objects[index])
        else:
            words[index] = cpython.PyLong_AsLongLong(objects[index])
    if cpython.PyErr_Occurred():
        return 0
    thread = cpython.PyEval_SaveThread() if callee.is_blocking else 0
    result = callee.function(words[0], words[1], words[2], words[3])
    if thread:
        cpython.PyEval_RestoreThread(thread)
    return cpython.PyLong_FromLongLong(result)


@functools.cache
def as_builtin(function: NativeFunction[..., object]) -> Callable[..., int]:
    """Each argument is an int, or bytes or a ctypes struct that stands for its own address."""
    result, parameters = function.signature
    if len(parameters) > _MOST_ARGUMENTS or float in (result, *parameters):
        raise TypeError(f"{function.symbol} must have at most {_MOST_ARGUMENTS} words as arguments")
    definition = for_ever(_MethodDef(function.symbol.encode(), _call.address, cpython.FASTCALL))
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.POINTER(_MethodDef), ctypes.py_object, ctypes.c_void_p
    )
    make = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    return make(definition, struct.pack("2q", function.address, function.blocking), None)
