"""Fill new cells from the host's thread."""

from minirt.devices.cells import Cell, hold_block, reserve_data, set_shape, share_block
from minirt.devices.heap import OWNED, Block, charge, new_block
from minirt.native import libc
from minirt.native.functions import CORE
from minirt.native.primitives import copy_bytes, stack
from minirt.native.records import WORD, Words
from minirt.native.views import View, pack


@CORE.blocking
def copy_in(cells: Words, count: int, data: int, strides: Words, boxes: Words) -> int:
    """Copy a box of the host array into each cell. Returns how many cells found memory.

    A box is the position of an earlier cell with the same contents (or its own), then a start
    for each dimension, then a length for each.
    """
    box = View(stack(View.SIZE))
    for position in range(count):
        cell = Cell(cells[position])
        twin = Cell(cells[boxes[0]])
        box.ndim, box.itemsize, box.strides = cell.ndim, cell.itemsize, strides
        box.shape = Words(boxes.address + WORD * (1 + cell.ndim))
        box.data = data
        for dim in range(cell.ndim):
            box.data += boxes[1 + dim] * strides[dim]
        nbytes = set_shape(cell, box.shape)
        if cell.account.is_remote:
            pass
        elif twin.owner:
            if not share_block(cell, Block(twin.owner)):
                return position
        elif reserve_data(cell, nbytes):
            pack(cell.data, box, cell.itemsize, 0)
        else:
            return position
        boxes = Words(box.shape.address + WORD * cell.ndim)
    return count


@CORE.blocking
def duplicate(cell: Cell, source: Cell) -> bool:
    """Give the cell the value of one that is ready. Only a host array's memory is not shared."""
    nbytes = set_shape(cell, source.shape)
    if source.owner != 0 and Block(source.owner).origin == OWNED:
        return share_block(cell, Block(source.owner))
    if not reserve_data(cell, nbytes):
        return False
    copy_bytes(cell.data, source.data, nbytes)
    return True


@CORE.function
def reserve(cell: Cell, shape: Words) -> bool:
    """Give the cell memory that the host will fill."""
    return reserve_data(cell, set_shape(cell, shape))


@CORE.function
def alias(cell: Cell, shape: Words, data: int, origin: int) -> bool:
    """Make the cell use host memory. An UNPINNED note says when nothing does any more."""
    block = new_block(0)
    if block.address == 0:
        return False
    block.data, block.nbytes, block.origin = data, set_shape(cell, shape), origin
    if not charge(cell.account, block.nbytes):
        libc.free(block.address)
        return False
    hold_block(cell, block)
    return True
