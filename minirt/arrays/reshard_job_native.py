"""The built-in program that moves an array to other devices when some are in other processes.

It runs on the devices of both meshes. They gather the source blocks' shapes, after which each knows
every block's box. Each then packs what it has of the others' boxes, and one ragged all-to-all moves
that, in which devices that have nothing for each other exchange nothing.
"""

from minirt.arrays.reshard_native import BlockGrid, BlockPart, Box, find_target_box, view_overlap
from minirt.collectives.calls import all_gather, ragged_all_to_all
from minirt.devices.execution.arguments_native import result_storage
from minirt.devices.execution.launch_native import Task, allocate_scratch, out_of_memory
from minirt.devices.memory.storage_native import reserve_data, set_shape
from minirt.native.language.functions import exported, native
from minirt.native.language.intrinsics import stack, zero_bytes
from minirt.native.language.structs import WORD, Struct, Words, inline
from minirt.native.operand_native import Operand
from minirt.native.strided_native import (
    SAME_DTYPE,
    StridedArray,
    copy_box,
    element_count,
    pack,
    unpack,
)

NO_BLOCK = -1


class SpanningGeometry(BlockGrid):
    """The target's devices come first among the launch's positions."""

    target_size: int
    given_edges: Words
    source_blocks: Words
    """By position: the row-major index of the block that it holds, or NO_BLOCK."""
    copies: Words
    """By position: the copy of the source that it is part of, and that it receives from."""


class _VectorRoom(Struct):
    """For the shape and strides of a view with one dimension."""

    shape: Words = inline(WORD)
    strides: Words = inline(WORD)


class _Reshard(Struct):
    task: Task
    geometry: SpanningGeometry
    source: StridedArray
    target: StridedArray
    edges: Words
    """Where each source block starts, and the last ends, by dimension."""
    held: Box = inline()
    wanted: Box = inline()
    other: Box = inline()
    operands: Operand = inline(2 * Operand.SIZE)
    vectors: _VectorRoom = inline(4 * _VectorRoom.SIZE)


@native
def _view_vector(
    view: StridedArray, room: _VectorRoom, data: int, length: int, itemsize: int
) -> None:
    view.data, view.ndim, view.itemsize = data, 1, itemsize
    view.shape, view.strides = room.shape, room.strides
    view.shape[0], view.strides[0] = length, itemsize


@native
def _cleared_operands(reshard: _Reshard) -> Operand:
    zero_bytes(reshard.operands.address, 2 * Operand.SIZE)
    reshard.operands[0].has_target = reshard.operands[1].has_target = 1
    return reshard.operands


@native
def _find_edges(reshard: _Reshard) -> bool:
    task, geometry, ndim = reshard.task, reshard.geometry, reshard.source.ndim
    size, operand = task.launch.plan.size, _cleared_operands(reshard)
    shapes = Words(allocate_scratch(task, WORD * (ndim * size + geometry.edge_count)))
    if shapes.address == 0:
        return False
    _view_vector(operand.source, reshard.vectors[0], reshard.source.shape.address, ndim, WORD)
    _view_vector(operand.target, reshard.vectors[1], shapes.address, size * ndim, WORD)
    if not all_gather(operand, 1, 0, 0, True):
        return False
    edges = reshard.edges = Words(shapes.address + WORD * ndim * size)
    for dim in range(ndim):
        along = geometry.dimensions[dim]
        edges[along.source_edges] = end = 0
        for index in range(along.source_count):
            end += shapes[geometry.holders[index * along.source_stride] * ndim + dim]
            edges[along.source_edges + index + 1] = end
    return True


@native
def _find_source_box(reshard: _Reshard, position: int, box: Box) -> None:
    geometry, edges = reshard.geometry, reshard.edges
    for dim in range(reshard.source.ndim):
        along = geometry.dimensions[dim]
        index = geometry.source_blocks[position] // along.source_stride % along.source_count
        box.starts[dim] = edges[along.source_edges + index]
        box.lengths[dim] = edges[along.source_edges + index + 1] - box.starts[dim]


@native
def _find_target_box(reshard: _Reshard, position: int, box: Box) -> None:
    geometry, ndim = reshard.geometry, reshard.source.ndim
    find_target_box(box, geometry, reshard.edges, geometry.given_edges, ndim, position)


@native
def _sends_to(geometry: SpanningGeometry, sender: int, receiver: int) -> bool:
    has_block, is_target = (
        geometry.source_blocks[sender] != NO_BLOCK,
        receiver < geometry.target_size,
    )
    return has_block and is_target and geometry.copies[sender] == geometry.copies[receiver]


@native
def _view_outgoing(reshard: _Reshard, receiver: int, view: BlockPart) -> bool:
    """Make `view` what this device has for the receiver. False if that is nothing."""
    geometry, source = reshard.geometry, reshard.source
    if not _sends_to(geometry, reshard.task.position, receiver):
        return False
    _find_target_box(reshard, receiver, reshard.other)
    return view_overlap(view, source, reshard.held.starts, reshard.other)


@native
def _view_incoming(reshard: _Reshard, sender: int, view: BlockPart) -> bool:
    """Make `view` the part of the result that the sender fills. False if that is nothing."""
    if not _sends_to(reshard.geometry, sender, reshard.task.position):
        return False
    _find_source_box(reshard, sender, reshard.other)
    return view_overlap(view, reshard.target, reshard.wanted.starts, reshard.other)


@native
def _exchange(reshard: _Reshard) -> bool:
    task, itemsize = reshard.task, reshard.source.itemsize
    size, own = task.launch.plan.size, task.position
    part, place = BlockPart(stack(BlockPart.SIZE)), BlockPart(stack(BlockPart.SIZE))
    counts, sent, received = Words(allocate_scratch(task, 2 * WORD * size)), 0, 0
    if counts.address == 0:
        return False
    for other in range(size):
        is_sent = other != own and _view_outgoing(reshard, other, part)
        counts[other] = element_count(part) if is_sent else 0
        sent += counts[other]
        if other != own and _view_incoming(reshard, other, place):
            received += element_count(place)
    outbox = data = allocate_scratch(task, (sent + received) * itemsize)
    if outbox == 0:
        return False
    for other in range(size):
        if counts[other] and _view_outgoing(reshard, other, part):
            pack(data, part, itemsize, SAME_DTYPE)
            data += counts[other] * itemsize
    operands, vectors = _cleared_operands(reshard), reshard.vectors
    _view_vector(operands.source, vectors[0], outbox, sent, itemsize)
    _view_vector(operands.target, vectors[1], data, received, itemsize)
    _view_vector(operands[1].target, vectors[2], counts.address + WORD * size, size, WORD)
    _view_vector(operands[1].source, vectors[3], counts.address, size, WORD)
    if not ragged_all_to_all(operands, 2, 0, operands[1].source):
        return False
    for other in range(size):
        if not _view_incoming(reshard, other, place):
            continue
        if other != own:
            unpack(place, data)
            data += element_count(place) * itemsize
        elif _view_outgoing(reshard, own, part):
            copy_box(place.data, place.strides, part, SAME_DTYPE)
    return True


@exported
def reshard_across_processes(task: Task, arguments: Words, exception_slot: Words) -> int:
    reshard, target = _Reshard(stack(_Reshard.SIZE)), result_storage(task, 0)
    geometry = SpanningGeometry(task.launch.plan.program_data)
    reshard.task, reshard.geometry = task, geometry
    reshard.source, reshard.target = StridedArray(arguments[0]), target
    if not _find_edges(reshard):
        return 0
    if geometry.source_blocks[task.position] != NO_BLOCK:
        _find_source_box(reshard, task.position, reshard.held)
    if task.position < geometry.target_size:
        _find_target_box(reshard, task.position, reshard.wanted)
    else:
        zero_bytes(reshard.wanted.address, Box.SIZE)
    nbytes = set_shape(target, reshard.wanted.lengths)
    if reserve_data(target, nbytes):
        _exchange(reshard)
    else:
        out_of_memory(task, nbytes)
    return 0
