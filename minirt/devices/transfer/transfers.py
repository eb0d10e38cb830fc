"""New storages from host arrays, and from other storages."""

import array
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from minirt.core.dtypes import AbstractValue
from minirt.core.host_recording import recorded
from minirt.devices.execution.handles import ShardedStorage
from minirt.devices.execution.loaded_program import ProgramSpec
from minirt.devices.memory import failures
from minirt.devices.memory.allocator_native import NO_LIMIT, PINNED_IMMUTABLE, PINNED_MUTABLE
from minirt.devices.memory.handles_native import Argument
from minirt.devices.memory.storage_native import OVER, Event, announce
from minirt.devices.scheduler import Scheduler
from minirt.devices.service.service import HostArray
from minirt.devices.transfer import transfers_native
from minirt.errors import ResourceExhaustedError
from minirt.native.language.structs import CACHE_LINE, Words

COPY_STREAM = -1
"""Copies wait for their sources here, where they hold up no kernel."""


def words(values: Iterable[int]) -> "array.array[int]":
    return array.array("q", values)


def pointer_to(values: "array.array[int]") -> Words:
    """Valid while the caller holds `values`."""
    return Words(values.buffer_info()[0])


def mark_ready(storage: ShardedStorage) -> ShardedStorage:
    """For storages that nobody else has seen yet."""
    announce(Event(storage.event).state, OVER)
    return storage


def refuse_bytes(storage: ShardedStorage, position: int, device_id: int) -> ResourceExhaustedError:
    nbytes = int(np.prod(storage.shape(position), dtype=object)) * storage[position].itemsize
    return failures.exhausted(nbytes, device_id, storage.in_flight.memory_limit)


@recorded(
    "host to device",
    "transfer",
    lambda _, storage, first, ids, source, boxes: {"bytes": source.nbytes, "devices": len(ids)},
)
def _copy_in(
    storage: ShardedStorage,
    first: int,
    device_ids: Sequence[int],
    source: np.ndarray,
    boxes: "array.array[int]",
) -> None:
    strides = words(source.strides)
    handle, count = Argument(storage.address), len(device_ids)
    filled = transfers_native.copy_in(
        handle, first, count, source.ctypes.data, pointer_to(strides), pointer_to(boxes)
    )
    if filled < count:
        raise refuse_bytes(storage, first + filled, device_ids[filled])


def _whole_box(shape: Sequence[int]) -> "array.array[int]":
    return words([0, *[0] * len(shape), *shape])


def scatter(
    scheduler: Scheduler, device_ids: tuple[int, ...], source: np.ndarray, boxes: "array.array[int]"
) -> ShardedStorage:
    """A snapshot of one box of `source` on each device. `copy_in` gives the boxes' format."""
    storage = scheduler.new_storage(device_ids, AbstractValue(source.dtype, source.ndim))
    _copy_in(storage, 0, device_ids, source, boxes)
    return mark_ready(storage)


def copy_block(scheduler: Scheduler, device_id: int, source: np.ndarray) -> ShardedStorage:
    """A snapshot of all of `source` on one device."""
    return scatter(scheduler, (device_id,), source, _whole_box(source.shape))


@recorded(
    "device to device", "transfer", lambda _, scheduler, source, device_id, *rest: {"to": device_id}
)
def copy_storage(
    scheduler: Scheduler,
    source: ShardedStorage,
    device_id: int,
    value: AbstractValue,
    stream: int = COPY_STREAM,
) -> ShardedStorage:
    """The value of `source` on a device of its client. This never waits for the value.

    A copy that fails says so through its event, whether or not the source was ready.
    """
    if source.in_flight.is_ready(source.event) and not Event(source.event).failure.address:
        storage = scheduler.new_storage((device_id,), value)
        if transfers_native.duplicate(storage[0], source[0]):
            return mark_ready(storage)
    launcher = scheduler.load_built_in(
        ("copy", value),
        lambda: ProgramSpec("copy", transfers_native.copy_when_ready.address, 1, [value]),
        (device_id,),
        stream,
    )
    [storage] = launcher.launch([source])
    return storage


def reserve_blocks(
    scheduler: Scheduler,
    device_ids: tuple[int, ...],
    shapes: Sequence[Sequence[int]],
    dtype: np.dtype[Any],
) -> ShardedStorage:
    """A pending storage for the host to fill. Of a block elsewhere, only the shape is kept."""
    storage = scheduler.new_storage(device_ids, AbstractValue(dtype, len(shapes[0])))
    for position, (device_id, shape) in enumerate(zip(device_ids, shapes, strict=True)):
        nbytes, lengths = math.prod(shape) * dtype.itemsize, words(shape)
        if not scheduler.is_local(device_id):
            nothing = np.broadcast_to(np.zeros((), dtype), shape)
            _copy_in(storage, position, [device_id], nothing, _whole_box(shape))
        elif nbytes > NO_LIMIT or not transfers_native.reserve(
            storage[position], pointer_to(lengths)
        ):
            raise failures.exhausted(nbytes, device_id, scheduler.in_flight.memory_limit)
    return storage


def can_alias(source: np.ndarray) -> bool:
    is_aligned = source.ctypes.data % CACHE_LINE == 0
    return source.ndim > 0 and source.size > 0 and source.flags.c_contiguous and is_aligned


def alias(
    scheduler: Scheduler,
    device_id: int,
    source: np.ndarray,
    is_mutable: bool,
    on_done: Callable[[], object] | None,
) -> ShardedStorage:
    """A storage on `source`'s own dense memory. `on_done` runs when nothing uses that any more."""
    storage = scheduler.new_storage((device_id,), AbstractValue(source.dtype, source.ndim))
    shape, origin = words(source.shape), PINNED_MUTABLE if is_mutable else PINNED_IMMUTABLE
    held = HostArray(source)
    if not transfers_native.alias(
        storage[0], pointer_to(shape), source.ctypes.data, origin, id(held)
    ):
        raise refuse_bytes(storage, 0, device_id)
    held.on_done = on_done
    return mark_ready(storage)
