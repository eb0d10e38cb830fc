"""The one way in which Python makes a launch: on all of a program's devices, in one call."""

import array
import dataclasses
import struct
from collections.abc import Callable, Mapping, Sequence
from ctypes import addressof
from typing import Any

import numpy as np

from minirt.core import host_recording
from minirt.core.dtypes import KERNEL_DTYPES
from minirt.devices.execution import signal_handlers, submit_native
from minirt.devices.execution.handles import DeviceValue, EventHandle, JoinedStorage, ShardedStorage
from minirt.devices.execution.in_flight import InFlight
from minirt.devices.execution.launch_native import Launch
from minirt.devices.execution.loaded_program import LoadedProgram
from minirt.devices.execution.python_context import this_thread
from minirt.devices.execution.submit_native import (
    NO_MEMORY,
    STOPPED,
    THROTTLED,
    PlanReference,
    Submission,
)
from minirt.devices.memory.handles_native import Argument
from minirt.devices.memory.storage_native import SCALAR_BYTES
from minirt.errors import ResourceExhaustedError
from minirt.native.builtin_native import as_builtin
from minirt.native.handles import Handle, fields_of, python_object_at

LaunchArgument = ShardedStorage | JoinedStorage | bytes
"""Each is laid out as a native `Argument`. The bytes are a scalar, from `pack_scalar`."""

_new_storage = ShardedStorage.__new__
_BEFORE_SCALAR = Argument.FIELDS["scalar"].offset


def pack_scalar(value: np.ndarray | np.generic) -> bytes:
    return bytes(_BEFORE_SCALAR) + value.tobytes().ljust(SCALAR_BYTES, b"\0")


def _packer(code: str) -> Callable[..., bytes]:
    return struct.Struct(f"{_BEFORE_SCALAR}x{code}{SCALAR_BYTES - struct.calcsize(code)}x").pack


PACK_NUMBER: dict[type, Callable[..., bytes]] = {
    float: _packer("d"),
    int: _packer("q"),
    bool: _packer("?"),
    **{dtype.type: pack_scalar for dtype in KERNEL_DTYPES},
}
"""The quickest `pack_scalar` for each class of number."""


@dataclasses.dataclass
class PythonTask:
    """What each device runs in a launch of a program that needs Python."""

    run: Callable[[int, list[np.ndarray]], Sequence[np.ndarray]]
    """From a position and its arguments, which are valid during the call, to its results."""
    dtypes: Sequence[np.dtype[Any]] = ()
    """Of the arguments."""


@dataclasses.dataclass(frozen=True)
class Callbacks:
    """The functions that answer `send` and `recv`, by channel, and the devices to pass them."""

    send: Mapping[int, Callable[..., object]]
    recv: Mapping[int, Callable[..., object]]
    devices: Sequence[object]


@dataclasses.dataclass(slots=True)
class Attachment:
    """The Python objects that a launch holds until it is over."""

    in_flight: InFlight
    python_task: PythonTask | None
    callbacks: Callbacks | None


def attachment_of(launch: Launch) -> Attachment | None:
    return python_object_at(launch.attachment) if launch.attachment else None


@dataclasses.dataclass(slots=True)
class LaunchOptions:
    event: EventHandle | None = None
    """An empty handle, to fill with the launch's event."""
    launch_id: int = 0
    donated: Sequence[bool] = ()
    """For each argument, whether the program may reuse its memory."""
    donors: Sequence[DeviceValue] = ()
    """These are deleted once the launch is sure to run, and before it can start."""
    python_task: PythonTask | None = None
    callbacks: Callbacks | None = None


class PendingLaunch(Handle):
    """Releasing it queues its launch, so one that was submitted always runs and ends."""

    _fields_ = fields_of(Submission)


class Launcher(Handle):
    """Made by `Scheduler.load`. Its program is unloaded when it and its launches are gone."""

    _fields_ = fields_of(PlanReference)
    plan: int

    def __init__(self, in_flight: InFlight, loaded: LoadedProgram) -> None:
        super().__init__()
        self.in_flight = in_flight
        self.loaded = loaded
        self._results = loaded.spec.results
        self._try_submit = as_builtin(submit_native.submit_from_python)
        submit_native.hold_plan(PlanReference(self.address), loaded.plan, id(loaded))
        self._plan = self.plan  # Reading a field takes ctypes a while.

    def launch(
        self, arguments: list[LaunchArgument], options: LaunchOptions | None = None
    ) -> list[ShardedStorage]:
        """Queue a launch, and return its results, which are not ready yet.

        This waits only at the throttle, or if the client is synchronous. With `options`, it empties
        `arguments`, since a reference left there would keep donated memory from being reused.
        """
        if host_recording.current is not None:
            host_recording.current.note_launch()
        in_flight, packed, results = self.in_flight, b"".join(arguments), []
        for _ in self._results:
            result = _new_storage(ShardedStorage)
            result.in_flight = in_flight
            results.append(result)
        is_plain = options is None and in_flight.asynchronous
        if not is_plain or self._try_submit(self._plan, packed, id(results), 0):
            self.submit(options or LaunchOptions(), arguments, packed, results)
        return results

    def submit(
        self,
        options: LaunchOptions,
        arguments: list[LaunchArgument],
        packed: bytes,
        results: list[ShardedStorage],
    ) -> None:
        """The rest of `launch`, for when the native call alone will not do."""
        in_flight, pending = self.in_flight, PendingLaunch()
        # A callback that waited could be holding up the very launch that it waits for.
        may_wait = not this_thread.runs_callbacks
        waited_for = None
        if may_wait and not in_flight.asynchronous:
            waited_for = options.event or EventHandle(in_flight)
        if event := options.event or waited_for:
            pending.event = addressof(event)
        pending.launch_id, pending.skips_throttle = options.launch_id, not may_wait
        donated = array.array("q", options.donated)
        pending.donated = donated.buffer_info()[0] if donated else 0
        if any(donated):
            signal_handlers.wrap_default_handlers()
        if options.python_task or options.callbacks:
            attachment = Attachment(in_flight, options.python_task, options.callbacks)
            pending.attachment = id(attachment)
        try:
            while refusal := self._try_submit(self._plan, packed, id(results), pending):
                self._handle_refusal(refusal, pending.throttled_position)
            arguments.clear()
            for donor in options.donors:
                donor.storage = None
            pending.release()
        except BaseException:
            pending.release()  # the traceback may keep it alive for long
            raise
        if waited_for:
            if pending.has_donated:
                signal_handlers.await_donation(in_flight, waited_for.event)
            in_flight.wait(waited_for.event)

    def _handle_refusal(self, refusal: int, position: int) -> None:
        self.in_flight.check_open()
        if refusal == NO_MEMORY:
            raise ResourceExhaustedError("There is no memory left to make a launch.")
        if refusal == STOPPED:
            self.in_flight.stop(self.loaded.device_ids)
        if refusal == THROTTLED:
            device_ids = self.loaded.device_ids
            self.in_flight.wait_for_slot(device_ids[position], device_ids)
