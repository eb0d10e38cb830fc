"""Python's references to storages and events. Dropping the handle drops the reference."""

import array
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any, Self

import numpy as np

from minirt.devices.execution.in_flight import InFlight
from minirt.devices.memory import handles_native
from minirt.devices.memory.handles_native import Argument, EventReference
from minirt.devices.memory.storage_native import Event, Storage
from minirt.errors import DeletedError
from minirt.native.handles import Handle, fields_of
from minirt.native.language.structs import Words


class ShardedStorage(Handle):
    """One value on each of some devices, with one event. It is an argument of launches as it is.

    Whoever reads the memory holds this object meanwhile, so deleting an array on one thread cannot
    free it under another.
    """

    __slots__ = ("in_flight",)
    _fields_ = fields_of(Argument)
    table: int
    count: int
    positions: int
    event: int
    in_flight: InFlight

    @classmethod
    def empty(cls, in_flight: InFlight) -> Self:
        storage = cls()
        storage.in_flight = in_flight
        return storage

    def __getitem__(self, position: int) -> Storage:
        if self.positions:
            return handles_native.storage_in(Argument(self.address), position)
        return Storage(Words(self.table)[position])

    def part(self, start: int, count: int = 1) -> Self:
        """A new reference to the values on some of the devices: the first, or only local ones."""
        part = self.empty(self.in_flight)
        handles_native.hold_storages(Argument(part.address), Argument(self.address), start, count)
        return part

    def shape(self, position: int) -> tuple[int, ...]:
        """Only after the event has succeeded, as for `view`."""
        storage = self[position]
        return Words(storage.shape.address + position * storage.shape_step).read(storage.ndim)

    def view(
        self,
        position: int,
        dtype: np.dtype[Any],
        *,
        writable: bool = False,
        shape: tuple[int, ...] | None = None,
    ) -> np.ndarray:
        """A NumPy array on one device's memory, which it keeps alive. `shape` saves time."""
        return array_at(self[position].data, shape or self.shape(position), dtype, self, writable)


def array_at(
    address: int,
    shape: tuple[int, ...],
    dtype: np.dtype[Any],
    owner: object,
    writable: bool,
    strides: tuple[int, ...] | None = None,
) -> np.ndarray:
    """A NumPy array on this memory. It holds `owner` for as long as it or a view is in use."""
    interface = {
        "version": 3,
        "shape": shape,
        "strides": strides,
        # An interface cannot name ml_dtypes' types, which NumPy counts as user-defined (2).
        "typestr": f"=u{dtype.itemsize}" if dtype.isbuiltin == 2 else dtype.str,
        "data": (address, not writable),
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


class JoinedStorage(Handle):
    """An argument made of `(storage, position)` pairs, by their positions in the launch.

    These ascend. Those in other processes can be left out, as nothing reads their data.
    """

    _fields_ = fields_of(Argument)

    def __init__(self, parts: Mapping[int, tuple[ShardedStorage, int]]) -> None:
        self._parts = parts
        self._addresses = array.array("q", [storage[at].address for storage, at in parts.values()])
        if max(parts) >= len(parts):
            self._positions = array.array("q", parts)
            self.positions = self._positions.buffer_info()[0]
        self.table, self.count = self._addresses.buffer_info()


class EventHandle(Handle):
    """A reference to an event, without its values' memory. Without `event`, a launch fills it."""

    _fields_ = fields_of(EventReference)
    event: int

    def __init__(self, in_flight: InFlight, event: int = 0) -> None:
        super().__init__()
        self.in_flight = in_flight
        if event:
            handles_native.hold_event(EventReference(self.address), Event(event))


class DeviceValue:
    """What `Buffer` and `Array` share: a storage that may not be ready, until it is deleted."""

    __slots__ = ("storage",)
    storage: ShardedStorage | None

    def live_storage(self, what: str = "") -> ShardedStorage:
        storage = self.storage
        if storage is None:
            raise DeletedError(
                f"{what or 'The ' + type(self).__name__.lower()} was deleted, or donated to a "
                "launch. Use that launch's result instead, or leave it out of donate_argnums."
            )
        return storage

    def ready_storage(self) -> ShardedStorage:
        storage = self.live_storage()
        storage.in_flight.wait(storage.event)
        return storage

    def is_ready(self) -> bool:
        """Whether reading would return, or raise, without waiting."""
        storage = self.live_storage()
        return storage.in_flight.is_ready(storage.event)

    def block_until_ready(self) -> Self:
        """Wait, and raise the launch's error if it failed."""
        storage = self.storage or self.live_storage()
        storage.in_flight.wait(storage.event)
        return self

    def delete(self) -> None:
        """Give the memory up. Queued launches and NumPy views keep it until they are done."""
        self.storage = None

    def is_deleted(self) -> bool:
        """Whether it was deleted or donated."""
        return self.storage is None
