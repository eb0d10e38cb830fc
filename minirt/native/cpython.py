"""The functions of CPython's C interface that native code calls.

An object is its address. All but `Py_IsInitialized` and `PyEval_RestoreThread` need the GIL.
"""

from minirt.native.language.functions import external
from minirt.native.language.structs import I32, Struct, Words, inline

FASTCALL = 0x80
EQUAL = 2


class BufferView(Struct):
    """`Py_buffer`."""

    data: int
    rest: int = inline(72)


@external
def Py_IsInitialized() -> I32: ...


@external
def PyEval_SaveThread() -> int: ...


@external
def PyEval_RestoreThread(state: int) -> None: ...


@external
def Py_IncRef(address: int) -> None: ...


@external
def Py_DecRef(address: int) -> None: ...


@external
def PyObject_GC_UnTrack(address: int) -> None: ...


@external
def PyObject_CheckBuffer(address: int) -> I32: ...


@external
def PyObject_GetBuffer(address: int, view: BufferView, flags: I32) -> I32: ...


@external
def PyBuffer_Release(view: BufferView) -> None: ...


@external
def PyBytes_AsString(address: int) -> int: ...


@external
def PyList_GetItem(address: int, index: int) -> int: ...


@external
def PyLong_AsLongLong(address: int) -> int: ...


@external
def PyLong_FromLongLong(value: int) -> int: ...


@external
def PyErr_Occurred() -> int: ...


@external
def PyObject_CallOneArg(function: int, argument: int) -> int: ...


@external
def PyErr_Fetch(kind: int, value: int, traceback: int) -> None: ...


@external
def PyErr_NormalizeException(kind: int, value: int, traceback: int) -> None: ...


@external
def PyException_SetTraceback(exception: int, traceback: int) -> I32: ...


@external
def PyErr_Clear() -> None: ...


@external
def PyType_GenericAlloc(kind: int, items: int) -> int: ...


@external
def PyType_IsSubtype(kind: int, base: int) -> I32: ...


@external
def PyTuple_New(length: int) -> int: ...


@external
def PyList_New(length: int) -> int: ...


@external
def PyMethod_New(function: int, instance: int) -> int: ...


@external
def PySet_Contains(container: int, item: int) -> I32: ...


@external
def PyObject_GetItem(container: int, key: int) -> int: ...


@external
def PyObject_RichCompareBool(left: int, right: int, comparison: I32) -> I32: ...


@external
def PyObject_CallNoArgs(function: int) -> int: ...


@external
def PyObject_Vectorcall(function: int, arguments: Words, count: int, keywords: int) -> int: ...


@external
def PyObject_GetAttr(owner: int, name: int) -> int: ...


@external
def PyBytes_FromStringAndSize(data: int, size: int) -> int: ...


@external
def PyDict_GetItem(dictionary: int, key: int) -> int: ...


@external
def PyList_Append(items: int, item: int) -> I32: ...


@external
def PyContextVar_Get(variable: int, default: int, found: Words) -> I32: ...


@external
def PyEval_GetFrame() -> int: ...


@external
def PyFrame_GetCode(frame: int) -> int: ...


@external
def PyFrame_GetLasti(frame: int) -> I32: ...


@external
def PyObject_Init(address: int, kind: int) -> int: ...


@external
def PyObject_GC_Track(address: int) -> None: ...


@external
def PyObject_Free(address: int) -> None: ...


@external
def PyObject_GC_Del(address: int) -> None: ...


@external
def PyObject_ClearWeakRefs(address: int) -> None: ...
