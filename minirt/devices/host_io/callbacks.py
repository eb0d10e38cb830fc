"""The host's end of `send` and `recv`: each launch's callbacks, and the threads that run them."""

import numbers
import threading
import traceback
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np

from minirt.core.dtypes import host_array
from minirt.core.validation import as_int64, describe
from minirt.devices.execution.in_flight import InFlight
from minirt.devices.execution.launch_native import UNDECIDED, release_launch
from minirt.devices.execution.launcher import Callbacks, attachment_of
from minirt.devices.execution.loaded_program import program_of
from minirt.devices.execution.python_context import this_thread
from minirt.devices.host_io.feeds import contents
from minirt.devices.host_io.host_io_native import SEND, WRONG_INFEED, CallbackRequest, release_call
from minirt.devices.memory.storage_native import announce
from minirt.errors import (
    ArgumentTypeError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
)

_BY_PURPOSE = ("send", "recv")


def checked_callbacks(given: Any, what: str) -> dict[int, Callable[..., Any]]:
    if given is None:
        return {}
    if not isinstance(given, Mapping) or not all(map(callable, given.values())):
        raise ArgumentTypeError(f"{what} is {describe(given)}. Give {{channel: function}}.")
    return {as_int64(channel, f"A channel in {what}"): given[channel] for channel in given}


def answer_soon(in_flight: InFlight, call: CallbackRequest) -> None:
    """Each call has its own thread, so a callback that blocks holds up only its own device."""
    attachment = attachment_of(call.launch)
    callbacks = (attachment and attachment.callbacks) or Callbacks({}, {}, ())

    def work() -> None:
        this_thread.runs_callbacks = True
        error = None
        try:
            if call.launch.status.value == UNDECIDED:
                _answer(call, callbacks, program_of(call.launch).device_ids[call.position])
                announce(call.answered, 1)
        except BaseException as raised:
            error = raised.with_traceback(None)
        _end(in_flight, call, error)

    try:
        threading.Thread(target=work, name="minirt channel", daemon=True).start()
    except RuntimeError:
        error = ResourceExhaustedError("The system refuses a thread for a send or recv callback.")
        _end(in_flight, call, error)


def _end(in_flight: InFlight, call: CallbackRequest, error: BaseException | None) -> None:
    launch = call.launch
    if error is not None:
        error.add_note(f"In kernel {program_of(launch).spec.name}.")
        in_flight.abort([launch], error, was_seen=False)
    release_call(call)
    release_launch(launch)


def _answer(call: CallbackRequest, callbacks: Callbacks, device_id: int) -> None:
    value = contents(call.item)
    if call.purpose == WRONG_INFEED:
        raise InvalidArgumentError(
            f"infeed on device {device_id} is to fill {_kind_of(value)}, but the host transferred "
            f"{_kind_of(contents(call.item.next))}. Give both the same dtype and shape."
        )
    name, functions = _BY_PURPOSE[call.purpose], (callbacks.send, callbacks.recv)[call.purpose]
    if call.channel not in functions:
        raise NotFoundError(
            f"Device {device_id} called {name} on channel {call.channel}, but the launch has "
            f"{name} callbacks for {sorted(functions)}. Pass {name}_callbacks={{{call.channel}: "
            "function} to Executable.execute, or to a kernel's launch method."
        )
    function, device = functions[call.channel], callbacks.devices[call.position]
    try:
        if call.purpose == SEND:
            function(device, value.copy())
        else:
            _fill(value, function(device))
    except BaseException as error:
        frames = [f for f in traceback.extract_tb(error.__traceback__) if f.filename != __file__]
        error.add_note(
            f"In the {name} callback of channel {call.channel}, for device {device_id}.\n"
            f"{''.join(traceback.format_list(frames))}".rstrip()
        )
        raise


def _kind_of(value: np.ndarray) -> str:
    return f"{value.dtype} of shape {value.shape}"


def _fill(target: np.ndarray, answer: Any) -> None:
    if isinstance(answer, bytes | bytearray | memoryview):
        _fill_from_chunks(target, [answer])
    elif hasattr(answer, "__array__") or isinstance(answer, numbers.Number):
        value = host_array(answer, "The callback's result")
        if (value.dtype, value.shape) != (target.dtype, target.shape):
            raise InvalidArgumentError(
                f"recv is to fill {_kind_of(target)}, but the callback returned {_kind_of(value)}. "
                "Give both the same dtype and shape."
            )
        target[...] = value
    elif isinstance(answer, Iterable):
        _fill_from_chunks(target, answer)
    else:
        raise ArgumentTypeError(
            f"A recv callback returned {describe(answer)}. Return an array, or an iterable of byte "
            "chunks."
        )


def as_bytes(data: Any, what: str) -> np.ndarray:
    """The bytes of anything with the buffer protocol, in row-major order."""
    try:
        view = memoryview(data)
    except (TypeError, ValueError):
        raise ArgumentTypeError(f"{what} must be bytes, but it is {describe(data)}.") from None
    return np.frombuffer(view if view.c_contiguous and view.nbytes else view.tobytes(), np.uint8)


def _fill_from_chunks(target: np.ndarray, chunks: Iterable[Any]) -> None:
    room, filled = target.reshape(-1).view(np.uint8), 0
    for chunk in chunks:
        data = as_bytes(chunk, "A chunk from a recv callback")
        start, filled = filled, filled + len(data)
        if filled > len(room):
            break
        room[start:filled] = data
    if filled != len(room):
        raise InvalidArgumentError(
            f"recv is to fill {_kind_of(target)}, which is {len(room):,} bytes, but the callback's "
            f"chunks came to {'at least ' * (filled > len(room))}{filled:,}."
        )
