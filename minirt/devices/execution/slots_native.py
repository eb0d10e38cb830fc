"""The memory of a running array program. What it still holds when it ends, the launch frees."""

from minirt.devices.execution.arguments_native import keep_result
from minirt.devices.execution.launch_native import (
    Task,
    current_task,
    out_of_memory,
)
from minirt.devices.memory.allocator_native import Allocation, allocate, free_tracked
from minirt.native.language.functions import CORE
from minirt.native.language.intrinsics import copy_bytes, fetch_add_acq_rel
from minirt.native.language.structs import Struct
from minirt.native.strided_native import StridedArray, element_count


class Slot(Struct):
    """A variable that holds one reference to an allocation, or nothing."""

    owner: Allocation


@CORE.function
def release(slot: Slot) -> None:
    if slot.owner.address != 0 and fetch_add_acq_rel(slot.owner.references, -1) == 1:
        free_tracked(slot.owner)
    slot.owner = Allocation(0)


@CORE.function
def reserve(task: Task, slot: Slot, nbytes: int) -> int:
    """The slot's memory, replaced if it has another size. Fails the launch and gives 0 if there
    is none. So a loop allocates in its first pass only."""
    if slot.owner.address == 0 or slot.owner.nbytes != nbytes:
        release(slot)
        slot.owner = allocate(task.allocator, nbytes)
        if slot.owner.address == 0:
            out_of_memory(task, nbytes)
            return 0
    return slot.owner.data


@CORE.function
def adopt(task: Task, slot: Slot, argument: StridedArray) -> int:
    """Like `reserve`, for memory that holds the argument: its own if the launch donated it."""
    owner = Allocation(argument.owner)
    if owner.address != 0 and owner.allocator == task.allocator.address:
        slot.owner = owner
        return owner.data
    nbytes = element_count(argument) * argument.itemsize
    data = reserve(task, slot, nbytes)
    if data:
        copy_bytes(data, argument.data, nbytes)
    return data


@CORE.function
def running_task() -> Task:
    return current_task()


@CORE.function
def return_slot(task: Task, index: int, view: StridedArray, slot: Slot) -> None:
    """Make the slot's memory, which `view` describes, result `index` of the launch.

    Other results may be views of it. An earlier one may have taken the allocation, and with it the
    slot's reference. A later one has yet to read it, so if it is copied, the launch frees it.
    """
    if slot.owner.allocator != task.allocator.address:
        keep_result(task, index, view)
        return
    view.owner = slot.owner.address
    keep_result(task, index, view)
    if slot.owner.allocator != task.allocator.address:
        release(slot)
