"""Python functions as C functions that are safe from signal handlers.

On the main thread a handler may raise between any two bytecodes, also before a `try` begins. Such
an exception cannot pass through the C caller, which may abort the process if it gets an error
instead. So native code catches it, and runs the function again. The exception is raised in the
Python frame that waits for the C caller, as soon as that returns.
"""

import ctypes
import functools
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

from minirt import errors
from minirt.core.collector import for_ever
from minirt.native.handles import python_object_at
from minirt.pjrt.python_calls_native import MOST_ATTEMPTS, PythonCall, run_attempts
from minirt.pjrt.state_native import Error, allocate_error, state


class Failed(Exception):
    """Raised to return its argument, which is any exception, as the function's error."""


def c_function(
    function: Callable[..., None],
    argument_count: int,
    is_wait: Callable[..., bool] = lambda *_: False,
) -> int:
    """The address of a C function that returns what `function` raises as a `PJRT_Error`.

    `function` must bear being run again. A call that `is_wait` fails instead, as do those
    that follow before the exception is raised.
    """

    def attempt(address: int) -> None:
        call = PythonCall(address)
        arguments = call.arguments.read(argument_count)
        try:
            if call.exception:
                _raise_on_resuming(sys._getframe(1), python_object_at(call.exception))
            if sys.gettrace() is _until_raised and is_wait(*arguments):
                raise errors.CancelledError("A signal handler ended the wait.")
            function(*arguments)
        except Failed as failed:
            call.error = new_error(failed.args[0])
        except BaseException as error:
            if _may_be_from_a_handler(error, call):
                raise
            call.error = new_error(error)

    # No bytecode runs between the C caller and `run_attempts`.
    entry = functools.partial(run_attempts.raw, id(for_ever(attempt)))
    made = for_ever(ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 3)(entry))
    return ctypes.cast(made, ctypes.c_void_p).value or 0


def _may_be_from_a_handler(error: BaseException, call: PythonCall) -> bool:
    """One that keeps coming is the function's own."""
    is_main = threading.current_thread() is threading.main_thread()
    return is_main and not isinstance(error, errors.Error) and call.attempts < MOST_ATTEMPTS


def _raise_on_resuming(frame: FrameType, error: BaseException) -> None:
    """Raise `error` when the call that `frame` is in ends, in place of that call's own error.

    Only a trace function runs before the frame's `except` clauses. Raising switches tracing off.
    """

    def trace(*_: object) -> NoReturn:
        raise error

    frame.f_trace, frame.f_trace_opcodes = trace, True
    sys.settrace(_until_raised)


def _until_raised(*_: object) -> None:
    """The thread's trace function while an exception waits for its frame."""


def new_error(error: BaseException) -> Error:
    """Users' own exceptions, from kernels and callbacks, are INTERNAL and keep their class name."""
    if isinstance(error, errors.Error):
        code, text = error.code, str(error)
    else:
        code, text = errors.StatusCode.INTERNAL, f"{type(error).__name__}: {error}"
    message = "\n".join([text, *getattr(error, "__notes__", ())]).encode(errors="replace")
    made = allocate_error(len(message))
    if not made.address:
        return state().last_resort
    made.vtable, made.code, made.size = state().error_vtable, code, len(message)
    ctypes.memmove(made.address + Error.SIZE, message, len(message))
    return made
