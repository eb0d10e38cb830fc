"""The loop that catches what a Python slot cannot. `python_calls.py` explains it."""

from minirt.native import cpython
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import stack, zero_bytes
from minirt.native.language.structs import WORD, Struct, Words, inline
from minirt.native.threads import libc
from minirt.pjrt.state_native import PJRT, Error, state

MOST_ATTEMPTS = 8


class PythonCall(Struct):
    arguments: Words = inline(3 * WORD)
    attempts: int
    exception: int
    """0, or a reference to the first exception that an attempt let out."""
    error: Error


@native
def _take_exception() -> int:
    kind = stack(3 * WORD)
    parts = Words(kind)
    cpython.PyErr_Fetch(kind, kind + WORD, kind + 2 * WORD)
    cpython.PyErr_NormalizeException(kind, kind + WORD, kind + 2 * WORD)
    if parts[2]:
        cpython.PyException_SetTraceback(parts[1], parts[2])
    cpython.Py_DecRef(parts[0])
    cpython.Py_DecRef(parts[2])
    return parts[1]


@PJRT.function
def run_attempts(attempt: int, first: int, second: int, third: int) -> Error:
    """Call the Python function `attempt` with a `PythonCall`, until it returns. Needs the GIL.

    XLA's threads flush subnormal numbers to zero, so the call runs in the plugin's floating-point
    environment. Otherwise constants would fold wrongly, and new device threads would inherit that.
    """
    callers_environment = stack(libc.FENV_BYTES)
    libc.fegetenv(callers_environment)
    libc.fesetenv(state().float_environment)
    call = PythonCall(stack(PythonCall.SIZE))
    zero_bytes(call.address, PythonCall.SIZE)
    call.arguments[0], call.arguments[1], call.arguments[2] = first, second, third
    address, result = cpython.PyLong_FromLongLong(call.address), 0
    while result == 0 and call.attempts < MOST_ATTEMPTS:
        call.attempts += 1
        result = cpython.PyObject_CallOneArg(attempt, address) if address else 0
        if result == 0:
            exception = _take_exception()
            cpython.Py_DecRef(exception if call.exception else 0)
            call.exception = call.exception or exception
    cpython.Py_DecRef(address)
    cpython.Py_DecRef(result)
    cpython.Py_DecRef(call.exception)
    libc.fesetenv(callers_environment)
    return call.error if result else state().last_resort
