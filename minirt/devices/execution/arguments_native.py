"""How memory passes between storages and a running kernel: allocation, donation and results."""

from minirt.devices.execution.launch_native import (
    Task,
    allocate_scratch,
    current_task,
    out_of_memory,
    result_table,
)
from minirt.devices.memory.allocator_native import (
    OWNED,
    PINNED_IMMUTABLE,
    Allocation,
    allocate,
    track,
    untrack,
)
from minirt.devices.memory.storage_native import (
    Storage,
    hold_allocation,
    is_alone,
    local_entry,
    reserve_data,
    set_shape,
    share_allocation,
)
from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import copy_bytes, load_acquire, stack
from minirt.native.language.structs import Words
from minirt.native.loader import object_code
from minirt.native.strided_native import SAME_DTYPE, SHAPE_BYTES, StridedArray, is_dense, pack


@CORE.function
def allocate_array(nbytes: int) -> Allocation:
    return allocate(current_task().allocator, nbytes)


# Object files get the device's allocator in place of numba's. The alignment argument is ignored.
object_code.provide("NRT_MemInfo_alloc_aligned", lambda: allocate_array.address)


@native
def take_donation(task: Task, storage: Storage) -> StridedArray:
    """A writable view of a value: its own memory if nobody else can see it, or else a copy."""
    view = StridedArray(allocate_scratch(task, StridedArray.SIZE))
    if view.address == 0:
        return view
    copy_bytes(view.address, storage.address, StridedArray.SIZE)
    allocation = Allocation(storage.owner)
    if is_alone(storage) and allocation.origin != PINNED_IMMUTABLE:
        storage.owner = 0
        storage.nbytes = 0
        track(task.allocator, allocation)
        return view
    allocation = allocate(task.allocator, storage.nbytes)
    if allocation.address == 0:
        out_of_memory(task, storage.nbytes)
        return StridedArray(0)
    copy_bytes(allocation.data, storage.data, storage.nbytes)
    view.data = allocation.data
    view.owner = allocation.address
    return view


@native
def hide_unit_dim(task: Task, argument: StridedArray, unit_dim: int) -> StridedArray:
    view = StridedArray(allocate_scratch(task, StridedArray.SIZE + 2 * SHAPE_BYTES))
    if view.address:
        copy_bytes(view.address, argument.address, StridedArray.SIZE)
        view.ndim -= 1
        view.shape = Words(view.address + StridedArray.SIZE)
        view.strides = Words(view.shape.address + SHAPE_BYTES)
        for dim in range(view.ndim):
            view.shape[dim] = argument.shape[dim if dim < unit_dim else dim + 1]
            view.strides[dim] = argument.strides[dim if dim < unit_dim else dim + 1]
    return view


@native
def _argument_allocation(task: Task, data: int) -> Allocation:
    launch = task.launch
    for index in range(launch.plan.argument_count):
        argument = StridedArray(task.arguments[index])
        if launch.inputs[index].count and argument.data == data:
            return Allocation(argument.owner)
    return Allocation(0)


@native
def result_storage(task: Task, index: int) -> Storage:
    entry = local_entry(task.launch.plan.results, task.local_index)
    return Storage(result_table(task.launch, index)[entry])


@CORE.function
def keep_result(task: Task, index: int, view: StridedArray) -> None:
    """Fill a result's storage. A whole allocation that nothing can change is not copied."""
    if task.caller.address:
        task.caller.take_result(task, index, view)
        return
    storage = result_storage(task, index)
    shape = view.shape
    if storage.ndim > view.ndim:
        plan, shape = task.launch.plan, Words(stack(SHAPE_BYTES))
        unit_dim = plan.unit_dims[plan.argument_count + index]
        shape[unit_dim] = 1
        for dim in range(view.ndim):
            shape[dim if dim < unit_dim else dim + 1] = view.shape[dim]
    nbytes = set_shape(storage, shape)
    if view.ndim and is_dense(view):
        allocation = Allocation(view.owner) if view.owner else _argument_allocation(task, view.data)
        if allocation.address != 0 and allocation.data == view.data and allocation.nbytes == nbytes:
            if (
                allocation.allocator == task.allocator.address
                and load_acquire(allocation.references) == 1
            ):
                untrack(task.allocator, allocation)
                if view.owner:
                    allocation.references.value = 2  # the kernel's entry still drops its own
                hold_allocation(storage, allocation)
                return
            if (
                view.owner == 0
                and allocation.origin == OWNED
                and not task.launch.plan.copies_arguments
                and share_allocation(storage, allocation)
            ):
                return
    if reserve_data(storage, nbytes):
        pack(storage.data, view, view.itemsize, SAME_DTYPE)
    else:
        out_of_memory(task, nbytes)


@CORE.function
def pass_through(task: Task, arguments: Words, exception_slot: int) -> int:
    """The entry of a program whose result is its argument."""
    borrowed = StridedArray(stack(StridedArray.SIZE))
    copy_bytes(borrowed.address, arguments[0], StridedArray.SIZE)
    borrowed.owner = 0
    keep_result(task, 0, borrowed)
    return 0
