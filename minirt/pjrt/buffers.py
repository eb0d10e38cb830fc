"""The Python slots of buffers and layouts, and the way between a `PJRT_Buffer` and a `Buffer`."""

import contextlib
import ctypes
import functools
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from minirt.core.dtypes import AbstractValue
from minirt.devices.buffer import Buffer
from minirt.devices.execution.handles import ShardedStorage
from minirt.devices.memory.storage_native import Event
from minirt.devices.transfer import transfers
from minirt.errors import (
    DeletedError,
    InvalidArgumentError,
    ResourceExhaustedError,
    UnimplementedError,
)
from minirt.native.language.structs import CACHE_LINE, WORD, Words
from minirt.pjrt import abi, buffers_native, element_types
from minirt.pjrt.devices import MemoryHandle, memory_handle
from minirt.pjrt.events_native import share_event
from minirt.pjrt.slots import slot
from minirt.pjrt.state_native import state


def buffer_at(address: int) -> Buffer:
    """A `Buffer` with a reference of its own to the storage of a `PJRT_Buffer`."""
    record = buffers_native.Buffer(address)
    memory = MemoryHandle.at(record.memory.address).memory
    storage = buffers_native.retain_storage_of(record)
    if not storage.address:
        raise DeletedError("Buffer has been deleted or donated.")
    # The event's table of its storages lies between the two.
    tables = storage.event.address + Event.SIZE
    index = bytes_at(tables, storage.address - tables).view(np.int64) == storage.address
    held = ShardedStorage.empty(memory.device.client.scheduler.in_flight)
    held.table, held.count = tables + WORD * int(index.argmax()), 1
    held.event = storage.event.address
    shape = Words(address + record.SIZE).read(record.ndim)
    return Buffer(held, memory, element_types.DTYPES[record.element_type], len(shape), shape)


def follows_callback(address: int) -> bool:
    return bool(buffers_native.Buffer(address).follows_callback)


def share_storage(address: int, storage: ShardedStorage) -> None:
    """Make a `PJRT_Buffer` hold `storage` too."""
    buffers_native.share_storage(buffers_native.Buffer(address), storage[0])


def _new_buffer(
    storage: ShardedStorage, memory: MemoryHandle, dtype: np.dtype[Any], shape: Sequence[int]
) -> int:
    dims = transfers.words(shape)
    record = buffers_native.new_buffer(
        buffers_native.Memory(memory.address),
        element_types.element_type_of(dtype),
        transfers.pointer_to(dims),
        len(shape),
    )
    if not record.address:
        raise ResourceExhaustedError("There is no memory left for a buffer's records.")
    share_storage(record.address, storage)
    return record.address


def bytes_at(address: int, nbytes: int) -> np.ndarray:
    return np.frombuffer(memoryview((ctypes.c_char * nbytes).from_address(address)), np.uint8)


def _copy(args: abi.CopyArgs, destination: MemoryHandle) -> None:
    source, device = buffer_at(args.handle), destination.memory.device
    follows = follows_callback(args.handle) and not source.is_ready()
    storage, value = source.live_storage(), AbstractValue(source.dtype, source.ndim)
    if follows:
        claim = destination.owner.streams.claim_side_stream()
        try:
            copy = transfers.copy_storage(device.scheduler, storage, device.id, value, claim.stream)
        finally:
            claim.is_launching.value = 0
    else:
        copy = transfers.copy_storage(device.scheduler, storage, device.id, value)
    args.buffer = _new_buffer(copy, destination, source.dtype, source.shape)
    buffers_native.Buffer(args.buffer).follows_callback = follows


@slot("Buffer_CopyToMemory")
def _copy_to_memory(args: abi.CopyArgs) -> None:
    _copy(args, memory_handle(args.destination))


@slot("Buffer_CopyToDevice")
def _copy_to_device(args: abi.CopyArgs) -> None:
    _copy(args, memory_handle(0, args.destination))


def _major_to_minor(layout: abi.MemoryLayout, ndim: int) -> tuple[int, ...]:
    if not layout.address:
        return tuple(range(ndim))
    if layout.type != 0 or layout.tile_count:
        raise UnimplementedError("A layout must be an order of dimensions, with no tiles.")
    return layout.items.read(layout.count)[::-1]


@slot("Buffer_ToHostBuffer")
def _to_host(args: abi.ToHostArgs) -> None:
    source = buffer_at(args.handle)
    if not args.target:
        args.target_size, args.event = source.nbytes, 0
        return
    if args.target_size < source.nbytes:
        raise InvalidArgumentError(f"{source} does not fit in {args.target_size:,} bytes.")
    value = source.to_numpy().transpose(_major_to_minor(args.layout, source.ndim))
    bytes_at(args.target, value.nbytes).view(value.dtype).reshape(value.shape)[...] = value
    args.event = share_event(state().ready)


@slot("Buffer_CopyRawToHost")
def _raw_to_host(args: abi.RawToHostArgs) -> None:
    source, start, stop = buffer_at(args.handle), args.offset, args.offset + args.nbytes
    if not 0 <= start <= stop <= source.nbytes:
        raise InvalidArgumentError(f"{source} has no bytes from {start:,} to {stop:,}.")
    ctypes.memmove(args.target, source.to_numpy().ctypes.data + start, args.nbytes)
    args.event = share_event(state().ready)


_OnDelete = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)


@slot("Client_CreateViewOfDeviceBuffer")
def _create_view(args: abi.ViewArgs) -> None:
    """What devices cannot use as it lies is copied: a refusal would send jaxlib to a kind of
    transfer that it does not offer to plugins."""
    memory, shape = memory_handle(args.memory, args.device), args.dims.read(args.ndim)
    dtype, order = element_types.DTYPES[args.element_type], _major_to_minor(args.layout, args.ndim)
    flat = bytes_at(args.data, math.prod(shape) * dtype.itemsize).view(dtype)
    source = flat.reshape([shape[dim] for dim in order]).transpose(np.argsort(order))
    device, deleters = memory.memory.device, list[Callable[[], object]]()

    def on_done() -> None:
        for deleter in deleters:
            deleter()

    shared = source if transfers.can_alias(source) else _aligned_copy(source)
    storage = transfers.alias(device.scheduler, device.id, shared, False, on_done)
    args.buffer = _new_buffer(storage, memory, dtype, shape)
    # Only now, and only for the buffer's end: a run that is interrupted drops its storage, or
    # keeps its buffer for good, and the next needs the memory.
    if args.on_delete:
        on_delete = _OnDelete(args.on_delete)
        deleters.append(functools.partial(on_delete, args.data, args.on_delete_argument))


def _aligned_copy(source: np.ndarray) -> np.ndarray:
    room = np.empty(source.nbytes + CACHE_LINE, np.uint8)
    copy = np.ndarray(source.shape, source.dtype, room, -room.ctypes.data % CACHE_LINE)
    copy[...] = source
    return copy


class _Asking(threading.local):
    for_handles = False


_this_thread = _Asking()


@contextlib.contextmanager
def pointers_are_handles() -> Iterator[None]:
    """Have `Buffer_UnsafePointer` give the `PJRT_Buffer` itself, which a framework hides."""
    _this_thread.for_handles = True
    try:
        yield
    finally:
        _this_thread.for_handles = False


@slot("Buffer_UnsafePointer")
def _unsafe_pointer(args: abi.WordQuery) -> None:
    if _this_thread.for_handles:
        args.answer = args.handle
    else:
        args.answer = buffer_at(args.handle).ready_storage()[0].data
