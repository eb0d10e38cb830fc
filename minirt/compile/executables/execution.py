"""`Execution`: a launch that can be watched and cancelled."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from minirt.core.validation import as_int64
from minirt.devices.device import Device
from minirt.devices.execution.handles import EventHandle
from minirt.devices.execution.launcher import Callbacks, LaunchOptions
from minirt.devices.future import Future
from minirt.devices.host_io.callbacks import checked_callbacks

_Outputs = TypeVar("_Outputs")

SendCallbacks = Mapping[int, Callable[[Device, np.ndarray], object]]
RecvCallbacks = Mapping[int, Callable[[Device], object]]


class Execution(Generic[_Outputs]):
    """A launch. Its `outputs` can go into further launches at once."""

    def __init__(
        self, options: LaunchOptions, outputs: Callable[[], _Outputs], device: Device
    ) -> None:
        assert options.event is not None
        self._event = options.event
        self._device = device
        self._outputs = outputs

    @property
    def outputs(self) -> _Outputs:
        """An interpreted kernel's are known only when it has run, so for those this waits."""
        return self._outputs()

    @functools.cached_property
    def future(self) -> Future:
        """Ready once the launch has ended, with its error if it failed."""
        return Future(self._event, self._device.scheduler, self._device.client)

    def cancel(self) -> bool:
        """Stop the launch at its next collective. Returns False if it had already ended."""
        return self._event.in_flight.cancel(self._event.event)


def checked_options(
    devices: Sequence[Device],
    launch_id: int,
    send_callbacks: SendCallbacks | None,
    recv_callbacks: RecvCallbacks | None,
) -> LaunchOptions:
    """The options of a launch on `devices` that an `Execution` can be made of."""
    senders = checked_callbacks(send_callbacks, "send_callbacks")
    receivers = checked_callbacks(recv_callbacks, "recv_callbacks")
    return LaunchOptions(
        EventHandle(devices[0].scheduler.in_flight),
        as_int64(launch_id, "launch_id"),
        callbacks=Callbacks(senders, receivers, devices) if senders or receivers else None,
    )
