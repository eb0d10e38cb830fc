"""Fill new storages from the host's thread, or from a value that is not ready yet."""

from minirt.devices.execution.arguments_native import result_storage
from minirt.devices.execution.launch_native import Task, out_of_memory
from minirt.devices.execution.recording_native import record_fetch
from minirt.devices.memory.allocator_native import Allocation, new_allocation, reserve_bytes
from minirt.devices.memory.cache_native import give_back
from minirt.devices.memory.handles_native import Argument, storage_in
from minirt.devices.memory.storage_native import (
    Storage,
    hold_allocation,
    reserve_data,
    set_shape,
    shape_at,
    share_allocation,
)
from minirt.native import cpython
from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import copy_bytes, stack
from minirt.native.language.structs import WORD, Words
from minirt.native.strided_native import SAME_DTYPE, StridedArray, pack


@native
def _fill(storage: Storage, original: Storage, box: StridedArray) -> bool:
    nbytes = set_shape(storage, box.shape)
    if original.owner and not original.memory_stats.is_remote:
        return share_allocation(storage, Allocation(original.owner))
    if not reserve_data(storage, nbytes):
        return False
    pack(storage.data, box, storage.itemsize, SAME_DTYPE)
    return True


@CORE.blocking
def copy_in(
    handle: Argument, first: int, count: int, data: int, strides: Words, boxes: Words
) -> int:
    """Copy a box of the host array to each position from `first`. Returns how many found memory.

    A box is the index of an earlier one with the same contents (or its own), then a start
    for each dimension, then a length for each.
    """
    box = StridedArray(stack(StridedArray.SIZE))
    for index in range(count):
        storage, original = storage_in(handle, first + index), storage_in(handle, first + boxes[0])
        box.ndim, box.itemsize, box.strides = storage.ndim, storage.itemsize, strides
        box.shape = Words(boxes.address + WORD * (1 + storage.ndim))
        box.data = data
        for dim in range(storage.ndim):
            box.data += boxes[1 + dim] * strides[dim]
        if storage.memory_stats.is_remote:
            shape = shape_at(storage, first + index)
            copy_bytes(shape.address, box.shape.address, WORD * storage.ndim)
        elif not _fill(storage, original, box):
            return index
        boxes = Words(box.shape.address + WORD * storage.ndim)
    return count


@CORE.blocking
def duplicate(storage: Storage, source: Storage) -> bool:
    """Give the storage the value of one that is ready, in memory of its own."""
    nbytes = set_shape(storage, source.shape)
    if not reserve_data(storage, nbytes):
        return False
    copy_bytes(storage.data, source.data, nbytes)
    return True


@CORE.function
def copy_when_ready(task: Task, arguments: Words, exception: Words) -> int:
    """The entry of a program whose argument lies on another device."""
    source = Storage(arguments[0])
    if task.launch.recording:
        record_fetch(task, source, source.nbytes)
    if not duplicate(result_storage(task, 0), source):
        out_of_memory(task, source.nbytes)
    return 0


@CORE.function
def reserve(storage: Storage, shape: Words) -> bool:
    """Give the storage memory that the host will fill."""
    return reserve_data(storage, set_shape(storage, shape))


@CORE.function
def alias(storage: Storage, shape: Words, data: int, origin: int, host_array: int) -> bool:
    """Make the storage use host memory, and hold the Python object that keeps that alive."""
    allocation = new_allocation(storage.memory_stats, 0)
    if allocation.address == 0:
        return False
    allocation.data, allocation.nbytes, allocation.origin = data, set_shape(storage, shape), origin
    if not reserve_bytes(storage.memory_stats, allocation.nbytes):
        give_back(allocation.address)
        return False
    cpython.Py_IncRef(host_array)
    allocation.host_array = host_array
    hold_allocation(storage, allocation)
    return True
