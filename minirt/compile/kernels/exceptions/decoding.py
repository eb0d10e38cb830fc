"""numba's record of an exception that a kernel raised."""

import copy
import ctypes
import dataclasses
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from minirt.compile.kernels.exceptions.source_map import SourceMap
from minirt.core.error_pickling import without_constructor
from minirt.native.language.functions import exported
from minirt.native.language.structs import I32, Struct
from minirt.native.threads import libc

_STOP_ITERATION = -3

PICKLE_PREFIX = ".const.pickledata."
"""How numba names the constant part of an exception in an object file."""


class ExceptionRecord(Struct):
    pickled: int
    pickled_bytes: I32
    run_time_arguments: int
    box_arguments: int
    run_time_argument_count: I32  # if not 0, the record and its arguments are on the heap
    # Only `bounds/checks.py` adds these numbers for the message. It then sets `box_arguments`.
    first: int
    second: int


@exported
def _discard(address: int) -> None:
    """Free a record that nobody will decode."""
    record = ExceptionRecord(address)
    if address != 0 and record.run_time_argument_count:
        libc.NRT_Free(record.run_time_arguments)
        libc.NRT_Free(address)


@dataclasses.dataclass(frozen=True)
class Raised:
    kind: type[BaseException]
    arguments: tuple[Any, ...]
    location: tuple[str, str, int] | None = None
    """The function, file and line."""


@dataclasses.dataclass(frozen=True)
class Decoder:
    """The `ErrorDecoder` of one kernel."""

    source_map: SourceMap
    resources: list[object]
    """The machine code and what it points to. They are here because launches hold this object."""

    @property
    def discard_error(self) -> int:
        return _discard.address

    def decode_error(self, code: int, record: int, where: str) -> Callable[[], BaseException]:
        raised = _decode(code, record, self.source_map)
        if raised.location is not None:
            where += ' (file "{1}", line {2}, in {0})'.format(*raised.location)

        def make() -> BaseException:
            try:
                error = raised.kind(*raised.arguments)
            except Exception:  # numba does not check the arguments against the constructor
                error = without_constructor(raised.kind, raised.arguments)
            error.add_note(f"Raised {where}.")
            return error

        return make


def _decode(status: int, address: int, source_map: SourceMap) -> Raised:
    """Read and free a record, once. The arrays that the kernel used must still exist."""
    if status == _STOP_ITERATION:
        return Raised(StopIteration, ())
    if address == 0:
        return Raised(RuntimeError, ("A call from the kernel into Python failed.",))
    record = ExceptionRecord(address)
    pickled = ctypes.string_at(record.pickled, record.pickled_bytes)
    kind, arguments, location = source_map.loads(pickled)
    if record.run_time_argument_count:
        box = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p)(record.box_arguments)
        # A boxed array still points into the kernel's memory.
        boxed = iter(copy.deepcopy(box(record.run_time_arguments)))
        record.run_time_arguments = 0  # boxing freed them
        _discard(address)
        arguments = [next(boxed) if isinstance(each, ir.Value) else each for each in arguments]
    elif record.box_arguments:
        arguments = [arguments[0].format(record.first, record.second)]
    if kind is None:
        return Raised(RuntimeError, ("A bare `raise` found no exception to raise again.",))
    return Raised(kind, tuple(arguments), location and source_map.location(location))
