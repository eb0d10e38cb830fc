"""Runs one of NumPy's inner loops, and finds out whether it got its workspace."""

import errno
import sys

from minirt.native.cpython import PyErr_Clear
from minirt.native.language.functions import exported, external, native
from minirt.native.language.structs import I32, Function, Struct

_IS_LINUX = sys.platform == "linux"
_NO_MEMORY = errno.ENOMEM


class _Loop(Function):
    def __call__(self, context: int, arrays: int, lengths: int, strides: int, data: int) -> I32: ...


class InnerLoop(Struct):
    """What `numpy_internals.inner_loop` gives."""

    function: _Loop
    context: int
    data: int


class _ErrorNumber(Struct):
    number: I32


@external
def __errno_location() -> _ErrorNumber: ...


@external
def __error() -> _ErrorNumber:
    """macOS's."""


@external
def PyGILState_Ensure() -> I32: ...


@external
def PyGILState_Release(state: I32) -> None: ...


@native
def _error_number() -> _ErrorNumber:
    if _IS_LINUX:
        return __errno_location()
    return __error()


@exported
def run_loop(loop: InnerLoop, arrays: int, lengths: int, strides: int) -> bool:
    """False if the loop ran out of memory.

    The loops of `linalg` and `fft` then report success all the same. They set a Python exception,
    which is dropped at once on a thread that Python does not know. Only `errno` always tells.
    """
    error = _error_number()
    error.number = 0
    status = loop.function(loop.context, arrays, lengths, strides, loop.data)
    if status >= 0 and error.number != _NO_MEMORY:
        return True
    state = PyGILState_Ensure()
    PyErr_Clear()
    PyGILState_Release(state)
    return False
