"""How results and errors pass between an array program and a kernel, whichever calls the other."""

from minirt.devices.execution.launch_native import DiscardError, ResultTaker, Task
from minirt.devices.execution.slots_native import Slot, release, reserve
from minirt.devices.memory.allocator_native import Allocation
from minirt.native.language.functions import CompilationUnit
from minirt.native.language.intrinsics import copy_bytes
from minirt.native.language.structs import WORD, Words
from minirt.native.strided_native import (
    SAME_DTYPE,
    StridedArray,
    element_count,
    fill_dense_strides,
    is_dense,
    pack,
)

_UNIT = CompilationUnit()


class Caller(ResultTaker):
    """Where a kernel's results go: for each, the address of a `Slot` and room for its shape."""

    slots: Words
    shapes: Words


@_UNIT.function
def take_result(task: Task, index: int, view: StridedArray) -> None:
    """A whole allocation that only this result refers to is kept, and anything else is copied."""
    caller = Caller(task.caller.address)
    slot, owner = Slot(caller.slots[index]), Allocation(view.owner)
    copy_bytes(caller.shapes[index], view.shape.address, WORD * view.ndim)
    nbytes = element_count(view) * view.itemsize
    is_whole = owner.address != 0 and owner.data == view.data and owner.nbytes == nbytes
    is_own = is_whole and owner.allocator == task.allocator.address and owner.references.value == 1
    if is_own and is_dense(view):
        release(slot)
        owner.references.value = 2  # The kernel's entry still drops its own.
        slot.owner = owner
    elif reserve(task, slot, nbytes):
        pack(slot.owner.data, view, view.itemsize, SAME_DTYPE)


@_UNIT.function
def give_result(task: Task, target: StridedArray, result: StridedArray, slot: Slot) -> bool:
    """A kernel gets the memory of the result's slot, if it has one. False if the launch fails."""
    nbytes = fill_dense_strides(target.strides, result.shape, result.ndim, result.itemsize)
    copy_bytes(target.shape.address, result.shape.address, WORD * result.ndim)
    if result.ndim:
        if slot.owner.address == 0 and reserve(task, slot, nbytes) == 0:
            return False
        target.data, target.owner = slot.owner.data, slot.owner.address
        slot.owner = Allocation(0)
    if target.data != result.data:
        copy_bytes(target.data, result.data, nbytes)
    return True


@_UNIT.function
def discard_error(record: int) -> None:
    """An error record is a function that frees its first detail (or 0), and then the details."""
    if record != 0 and Words(record)[0] != 0:
        DiscardError(Words(record)[0])(Words(record)[1])
