"""How memory passes between cells and a running kernel: allocation, donation and results."""

from minirt.devices.cells import Cell, cells_of, hold_block, reserve_data, set_shape, share_block
from minirt.devices.heap import OWNED, PINNED_IMMUTABLE, Block, allocate, delist, enlist
from minirt.devices.launch import Member, allocate_scratch, current_member, out_of_memory
from minirt.native import objects
from minirt.native.functions import CORE, native
from minirt.native.primitives import copy_bytes, load_acquire, stack
from minirt.native.records import Words
from minirt.native.views import SHAPE_BYTES, View, is_dense, pack


@CORE.function
def allocate_array(nbytes: int) -> Block:
    return allocate(current_member().heap, nbytes)


# Object files get the device's allocator in place of numba's. The alignment argument is ignored.
objects.provide("NRT_MemInfo_alloc_aligned", lambda: allocate_array.address)


@native
def take_donation(member: Member, cell: Cell) -> View:
    """A writable view of the cell's value: its own block if nobody else can see it, else a copy.

    The acquire loads order the kernel's writes after the reads of everyone who has let go.
    """
    view = View(allocate_scratch(member, View.SIZE))
    if view.address == 0:
        return view
    copy_bytes(view.address, cell.address, View.SIZE)
    block = Block(cell.owner)
    is_alone = load_acquire(cell.references) == 1 and load_acquire(block.references) == 1
    if is_alone and block.origin != PINNED_IMMUTABLE:
        cell.owner = 0
        cell.nbytes = 0
        enlist(member.heap, block)
        return view
    block = allocate(member.heap, cell.nbytes)
    if block.address == 0:
        out_of_memory(member, cell.nbytes)
        return View(0)
    copy_bytes(block.data, cell.data, cell.nbytes)
    view.data = block.data
    view.owner = block.address
    return view


@native
def hide_unit_dim(member: Member, argument: View, unit_dim: int) -> View:
    view = View(allocate_scratch(member, View.SIZE + 2 * SHAPE_BYTES))
    if view.address:
        copy_bytes(view.address, argument.address, View.SIZE)
        view.ndim -= 1
        view.shape = Words(view.address + View.SIZE)
        view.strides = Words(view.shape.address + SHAPE_BYTES)
        for dim in range(view.ndim):
            view.shape[dim] = argument.shape[dim if dim < unit_dim else dim + 1]
            view.strides[dim] = argument.strides[dim if dim < unit_dim else dim + 1]
    return view


@native
def _argument_block(member: Member, data: int) -> Block:
    launch = member.launch
    for index in range(launch.plan.argument_count):
        argument = View(member.arguments[index])
        if launch.inputs[index].count and argument.data == data:
            return Block(argument.owner)
    return Block(0)


@native
def result_cell(member: Member, index: int) -> Cell:
    return Cell(cells_of(member.launch.event, member.launch.plan.size, index)[member.position])


@CORE.function
def keep_result(member: Member, index: int, view: View) -> None:
    """Fill a result's cell. A view of one whole block that nothing can change is not copied."""
    cell = result_cell(member, index)
    shape = view.shape
    if cell.ndim > view.ndim:
        plan, shape = member.launch.plan, Words(stack(SHAPE_BYTES))
        unit_dim = plan.unit_dims[plan.argument_count + index]
        shape[unit_dim] = 1
        for dim in range(view.ndim):
            shape[dim if dim < unit_dim else dim + 1] = view.shape[dim]
    nbytes = set_shape(cell, shape)
    if view.ndim and is_dense(view):
        block = Block(view.owner) if view.owner else _argument_block(member, view.data)
        if block.address != 0 and block.data == view.data and block.nbytes == nbytes:
            if block.heap == member.heap.address and load_acquire(block.references) == 1:
                delist(member.heap, block)
                if view.owner:
                    block.references.value = 2  # the kernel's entry still drops its own
                hold_block(cell, block)
                return
            if view.owner == 0 and block.origin == OWNED and share_block(cell, block):
                return
    if reserve_data(cell, nbytes):
        pack(cell.data, view, view.itemsize, 0)
    else:
        out_of_memory(member, nbytes)


@CORE.function
def pass_through(member: Member, arguments: Words, exception_slot: int) -> int:
    """The entry of a program whose result is its argument."""
    borrowed = View(stack(View.SIZE))
    copy_bytes(borrowed.address, arguments[0], View.SIZE)
    borrowed.owner = 0
    keep_result(member, 0, borrowed)
    return 0
