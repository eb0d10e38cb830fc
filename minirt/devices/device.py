"""`Device` and its `Memory` spaces."""

import numbers
from typing import Any

from minirt.core import deferral
from minirt.core.dtypes import check_kernel_dtype, host_array
from minirt.core.validation import as_int64
from minirt.devices.execution.loaded_program import program_of
from minirt.devices.memory.storage_native import OVER
from minirt.devices.scheduler import Scheduler
from minirt.devices.topology import DeviceDescription
from minirt.errors import (
    ArgumentTypeError,
    InvalidArgumentError,
    UnimplementedError,
)
from minirt.native.threads.wait_native import peek

PLATFORM = "cpu"
MEMORY_KINDS = ("device", "pinned_host", "unpinned_host")


class Memory:
    """One of a device's memory spaces. On a CPU all of them are the same RAM."""

    def __init__(self, device: "Device", kind_id: int) -> None:
        self._device = device
        self._kind_id = kind_id

    @property
    def id(self) -> int:
        """Its number, which no other memory of the job has."""
        return len(MEMORY_KINDS) * self._device.id + self._kind_id

    @property
    def kind(self) -> str:
        """The name of its kind, such as `"device"`."""
        return MEMORY_KINDS[self._kind_id]

    @property
    def kind_id(self) -> int:
        """Its index among its device's memories."""
        return self._kind_id

    @property
    def device(self) -> "Device":
        """The device that it belongs to."""
        return self._device

    def __repr__(self) -> str:
        return f"CpuMemory(id={self.id}, kind={self.kind!r}, device_id={self._device.id})"


class Device:
    """A queue for each stream in use, and an account of memory. Get devices from a client."""

    def __init__(self, client: Any, scheduler: Scheduler, device_id: int) -> None:
        self._client = client
        self.scheduler = scheduler
        self._id = device_id
        self._memories = tuple(Memory(self, kind_id) for kind_id in range(len(MEMORY_KINDS)))

    @property
    def id(self) -> int:
        """Its number, which no other device of the job has."""
        return self._id

    @property
    def client(self) -> Any:
        """The `Client` that it belongs to."""
        return self._client

    @property
    def process_index(self) -> int:
        """The process that it is in."""
        return self.scheduler.process_of(self._id)

    @property
    def local_device_id(self) -> int:
        """Its index among its process's devices."""
        return self._id % self.scheduler.ids_per_process

    local_hardware_id = local_device_id

    @property
    def device_kind(self) -> str:
        """It is `"cpu"` for all devices."""
        return PLATFORM

    platform = device_kind

    @property
    def is_addressable(self) -> bool:
        """Whether it is in this process."""
        return self.scheduler.is_local(self._id)

    @property
    def description(self) -> DeviceDescription:
        """What a `Topology` says of it."""
        attributes = {"local_hardware_id": self.local_hardware_id}
        return DeviceDescription(self._id, self.process_index, self.device_kind, attributes)

    @property
    def inflight_computations(self) -> int:
        """How many launches on this device have not ended."""
        if not self.is_addressable:  # it has no in-flight slots here
            with self.scheduler.in_flight.unfinished() as launches:
                running = (each for each in launches if peek(each.event.state) != OVER)
                return sum(self._id in program_of(each).device_ids for each in running)
        state = self.scheduler.devices[self._id]
        while True:  # until both counts are of one moment
            completed, submitted = peek(state.completed), state.submitted
            if completed == peek(state.completed):
                return submitted - completed

    def default_memory(self) -> Memory:
        """The memory in which buffers lie unless another is named."""
        return self._memories[0]

    def addressable_memories(self) -> list[Memory]:
        """One `Memory` of each kind."""
        return list(self._memories)

    def memory(self, kind: str | int) -> Memory:
        """The memory space with this kind, or this kind id."""
        for memory in self._memories:
            if kind in (memory.kind, memory.kind_id):
                return memory
        raise InvalidArgumentError(
            f"Device {self._id} has no memory of kind {kind!r}. Use one of {MEMORY_KINDS}, or its "
            "index."
        )

    def memory_stats(self) -> dict[str, int]:
        """The bytes of the device's buffers, in all its spaces, and of its kernels' arrays."""
        self.scheduler.check_local(self._id)
        deferral.run_pending()
        state = self.scheduler.devices[self._id]
        in_use, limit = state.in_use.value, self.scheduler.in_flight.memory_limit
        stats = {"bytes_in_use": in_use, "peak_bytes_in_use": state.peak.value}
        return stats if limit is None else stats | {"bytes_limit": limit}

    def transfer_to_infeed(self, x: Any) -> None:
        """Queue a copy of `x` for a kernel's `infeed`. A tuple is one value after the other."""
        self.scheduler.in_flight.check_open()
        items = x if isinstance(x, tuple) else (x,)
        if any(isinstance(item, tuple) for item in items):
            raise UnimplementedError("An infeed cannot take nested tuples. Pass a flat one.")
        values = [host_array(item, "An infeed value") for item in items]
        for value in values:
            check_kernel_dtype(value.dtype, "An infeed value")
        self.scheduler.feeds(self._id).write(values)

    def transfer_from_outfeed(self, timeout: float | None = None) -> Any:
        """Wait for what a kernel next gives to `outfeed`. If its launch fails, raise its error."""
        if timeout is not None and not (isinstance(timeout, numbers.Real) and timeout >= 0):
            raise InvalidArgumentError(
                f"timeout is {timeout!r}. Give seconds from 0 up, or None for no limit."
            )
        return self.scheduler.feeds(self._id).read(timeout)

    def poison_execution(self, launch_id: int, error: BaseException) -> bool:
        """Fail this device's unfinished launches with that id. Says whether there was one."""
        launch_id = as_int64(launch_id, "launch_id")
        check_is_exception(error)
        in_flight = self.scheduler.in_flight
        in_flight.check_open()
        with in_flight.unfinished() as launches:
            hit = [
                launch
                for launch in launches
                if launch.launch_id == launch_id and self._id in program_of(launch).device_ids
            ]
            return bool(hit) and in_flight.abort(hit, error)

    def __repr__(self) -> str:
        return f"CpuDevice(id={self._id})"

    def __str__(self) -> str:
        return f"{PLATFORM}:{self._id}"


def check_is_exception(error: object) -> None:
    if not isinstance(error, BaseException):
        raise ArgumentTypeError(
            f"error must be an exception, such as RuntimeError('why'), but it is {error!r}."
        )


def memory_of(place: Any, client: object) -> Memory:
    """The memory that a device or a memory of `client` stands for."""
    if not isinstance(place, Device | Memory):
        raise ArgumentTypeError(
            f"Expected a Device or a Memory, but got {place!r}. Take one from client.devices()."
        )
    memory = place.default_memory() if isinstance(place, Device) else place
    if memory.device.client is not client:
        raise InvalidArgumentError(
            f"{place!r} belongs to another client. Use that client, or one of this client's "
            "devices."
        )
    memory.device.scheduler.check_local(memory.device.id)
    return memory
