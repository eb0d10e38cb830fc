"""An immutable sequence of devices."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, overload

from minirt.core.validation import as_tuple, describe
from minirt.devices.device import Device
from minirt.errors import ArgumentTypeError, InvalidArgumentError, OutOfRangeError


class DeviceList(Sequence[Device]):
    """An immutable, hashable sequence of devices, in which a device may occur twice.

    It equals only another `DeviceList` with the same devices in the same order. As in jaxlib, it
    holds any objects; only the properties need them to be devices.
    """

    def __init__(self, devices: Iterable[Device]) -> None:
        self._devices: tuple[Device, ...] = as_tuple(devices, "devices", of="devices")

    @property
    def is_fully_addressable(self) -> bool:
        """Whether every device belongs to this process. An empty list raises."""
        self._require_devices("is_fully_addressable")
        return self._addressable_part is None

    @property
    def addressable_device_list(self) -> DeviceList:
        """The devices of this process, in order: this very list, if that is all of them."""
        return self if self._addressable_part is None else self._addressable_part

    @property
    def process_indices(self) -> set[int]:
        """The processes that the devices belong to."""
        return set(self._attribute_of_each("process_index"))

    @property
    def client(self) -> Any:
        """The client that all the devices belong to."""
        return self._common_client("client")

    @property
    def device_kind(self) -> str:
        """The first device's kind. The devices must be of one client."""
        self._common_client("device_kind")
        return self._devices[0].device_kind

    @property
    def memory_kinds(self) -> tuple[str, ...]:
        """The kinds of memory that the first addressable device has; () for an empty list."""
        if not self._devices:
            return ()
        return tuple(memory.kind for memory in self._memory_owner().addressable_memories())

    @property
    def default_memory_kind(self) -> str | None:
        """The kind of the first addressable device's default memory; None for an empty list."""
        return self._memory_owner().default_memory().kind if self._devices else None

    @functools.cached_property
    def _addressable_part(self) -> DeviceList | None:
        """None stands for the whole list, which would otherwise be a reference cycle."""
        flags = self._attribute_of_each("is_addressable")
        if all(flags):
            return None
        return DeviceList(device for device, flag in zip(self, flags, strict=True) if flag)

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self._devices)

    def _common_client(self, name: str) -> object:
        self._require_devices(name)
        first, *others = self._attribute_of_each("client")
        if any(client is not first for client in others):
            raise InvalidArgumentError(
                f"{name} needs the devices of one client, but this list mixes clients. "
                f"Ask a device for its own {name}."
            )
        return first

    def _memory_owner(self) -> Device:
        # Another process's device has no memories to ask about.
        return (self.addressable_device_list or self)[0]

    def _attribute_of_each(self, name: str) -> list[Any]:
        for device in self._devices:
            if not hasattr(device, name):
                raise InvalidArgumentError(
                    f"This DeviceList holds {describe(device)}, which has no {name}. "
                    f"Build it from a client's devices()."
                )
        return [getattr(device, name) for device in self._devices]

    def _require_devices(self, name: str) -> None:
        if not self._devices:
            raise InvalidArgumentError(
                f"{name} needs at least one device, but this DeviceList is empty."
            )

    @overload
    def __getitem__(self, index: SupportsIndex) -> Device: ...
    @overload
    def __getitem__(self, index: slice) -> tuple[Device, ...]: ...
    def __getitem__(self, index: SupportsIndex | slice) -> Device | tuple[Device, ...]:
        try:
            return self._devices[index]
        except IndexError:
            raise OutOfRangeError(
                f"Index {index} is outside a DeviceList of {len(self)} devices."
            ) from None
        except TypeError:
            raise ArgumentTypeError(
                f"A DeviceList is indexed by an integer or a slice, got {describe(index)}."
            ) from None

    def __len__(self) -> int:
        return len(self._devices)

    def __iter__(self) -> Iterator[Device]:
        return iter(self._devices)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, DeviceList):
            return NotImplemented
        return self._devices == other._devices

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[type[DeviceList], tuple[tuple[Device, ...]]]:
        return type(self), (self._devices,)  # without the cached hash, which may not carry over

    def __repr__(self) -> str:
        return repr(self._devices)
