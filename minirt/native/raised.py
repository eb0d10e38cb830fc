"""numba's record of an exception that a kernel raised."""

import copy
import ctypes
import dataclasses
import pickle
from typing import Any

from numba.core.serialize import runtime_build_excinfo_struct

from minirt.native import libc
from minirt.native.functions import CORE
from minirt.native.records import Record

_LOW_HALF = 0xFFFFFFFF
_STOP_ITERATION = -3


class _ExceptionRecord(Record):
    pickled: int
    pickled_bytes: int  # 32 bits
    run_time_arguments: int
    box_arguments: int
    run_time_argument_count: int  # 32 bits; if not 0, the record and its arguments are on the heap


@CORE.function
def discard(address: int) -> None:
    """Free a record that nobody will decode."""
    record = _ExceptionRecord(address)
    if address != 0 and record.run_time_argument_count & _LOW_HALF:
        libc.NRT_Free(record.run_time_arguments)
        libc.NRT_Free(address)


@dataclasses.dataclass(frozen=True)
class Raised:
    kind: type[BaseException]
    arguments: tuple[Any, ...]
    location: tuple[str, str, int] | None = None
    """The function, file and line."""


def decode(status: int, address: int) -> Raised:
    """Read and free a record, once. The arrays that the kernel used must still exist."""
    if status == _STOP_ITERATION:
        return Raised(StopIteration, ())
    if address == 0:
        return Raised(RuntimeError, ("A call from the kernel into Python failed.",))
    record = _ExceptionRecord(address)
    pickled = ctypes.string_at(record.pickled, record.pickled_bytes & _LOW_HALF)
    if record.run_time_argument_count & _LOW_HALF:
        box = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p)(record.box_arguments)
        boxed = box(record.run_time_arguments)
        record.run_time_arguments = 0  # boxing freed them
        discard(address)
        kind, arguments, location = runtime_build_excinfo_struct(pickled, boxed)
        arguments = copy.deepcopy(arguments)  # a boxed array still points into the kernel's memory
    else:
        kind, arguments, location = pickle.loads(pickled)
    if kind is None:
        return Raised(RuntimeError, ("A bare `raise` found no exception to raise again.",))
    return Raised(kind, tuple(arguments), location)
