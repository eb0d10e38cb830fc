"""`Buffer`: one array on one device, which may not be ready yet."""

import enum
import math
from typing import Any

import numpy as np

from minirt.core.dtypes import AbstractValue
from minirt.devices.device import Device, Memory, memory_of
from minirt.devices.execution.handles import DeviceValue, EventHandle, ShardedStorage
from minirt.devices.future import Future
from minirt.devices.layout import Layout, row_major
from minirt.devices.transfer import transfers
from minirt.devices.transfer.dlpack import DLPACK_CPU, export_dlpack
from minirt.errors import UnimplementedError


class HostBufferSemantics(enum.IntEnum):
    """For how long the caller leaves a host array alone, as in PJRT."""

    IMMUTABLE_ONLY_DURING_CALL = 0
    IMMUTABLE_UNTIL_TRANSFER_COMPLETES = 1
    IMMUTABLE_ZERO_COPY = 2
    MUTABLE_ZERO_COPY = 3


class Buffer(DeviceValue):
    """Made by a client or a launch. Its contents never change."""

    def __init__(
        self,
        storage: ShardedStorage,
        memory: Memory,
        dtype: np.dtype[Any],
        ndim: int,
        shape: tuple[int, ...] | None = None,
    ) -> None:
        self.storage = storage
        self._memory = memory
        self._dtype = dtype
        self._ndim = ndim
        self.known_shape = shape if ndim else ()

    @property
    def shape(self) -> tuple[int, ...]:
        """A launch's result has its shape only when it is ready, so this may wait."""
        if self.known_shape is None:
            self.known_shape = self.ready_storage().shape(0)
        return self.known_shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of its elements."""
        return self._dtype

    @property
    def ndim(self) -> int:
        """The number of its dimensions."""
        return self._ndim

    @property
    def nbytes(self) -> int:
        """The size of its elements. Like `shape`, it may wait for the launch that makes them."""
        return math.prod(self.shape) * self._dtype.itemsize

    @property
    def layout(self) -> Layout:
        """The order of its elements, which is always row-major."""
        return row_major(self.shape, self._dtype.itemsize)

    @property
    def device(self) -> Device:
        """The device that holds it."""
        return self._memory.device

    @property
    def memory(self) -> Memory:
        """Which of its device's memories it lies in."""
        return self._memory

    def ready_future(self) -> Future:
        """A future that ends when the value is there, or with its error."""
        storage = self.live_storage()
        return Future(
            EventHandle(storage.in_flight, storage.event), self.device.scheduler, self.device.client
        )

    def to_numpy(self) -> np.ndarray:
        """Wait, and return a read-only view. It stays valid after `delete()` or donation."""
        return self.ready_storage().view(0, self._dtype)

    def copy_to(self, device_or_memory: Device | Memory) -> "Buffer":
        """A buffer with the same contents in another place. Within a client, it returns at once."""
        client = getattr(getattr(device_or_memory, "device", device_or_memory), "client", None)
        memory = memory_of(device_or_memory, client)
        scheduler, device_id = memory.device.scheduler, memory.device.id
        source = self.live_storage()
        if scheduler.in_flight is source.in_flight:
            storage = transfers.copy_storage(
                scheduler, source, device_id, AbstractValue(self._dtype, self._ndim)
            )
        else:
            storage = transfers.copy_block(scheduler, device_id, self.to_numpy())
        return Buffer(storage, memory, self._dtype, self._ndim, self.known_shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.to_numpy(), dtype=dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return export_dlpack(self.to_numpy(), options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CPU

    def __reduce__(self) -> Any:
        raise UnimplementedError(
            "A Buffer cannot be pickled or copied. Use to_numpy() or copy_to()."
        )

    def __repr__(self) -> str:
        shape = "?" if self.known_shape is None else ",".join(map(str, self.known_shape))
        return f"Buffer({self._dtype}[{shape}] on {self.device}{', deleted' * self.is_deleted()})"
