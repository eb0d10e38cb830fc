"""Keep Python's garbage collector out of compilations, and away from what native code uses."""

import contextlib
import ctypes
import gc
from collections.abc import Iterator
from typing import TypeVar

_T = TypeVar("_T")


def for_ever(value: _T) -> _T:
    """Native code borrows it, and may run while the interpreter clears its modules."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))
    return value


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """What a compiler makes lives until it ends, and then dies young. A collection before that
    frees nothing, and brings on a full one, which can take as long as the compilation."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
