"""halo_exchange, in which a member waits for its two neighbours only, and with_halo.

Side 0 of a block is its first layers, which face the member before. Side 1 faces the one after.
"""

from minirt.collectives.communicator_native import (
    NOBODY,
    Member,
    begin,
    local_rank_of,
    log_operand,
    log_word,
    refuse,
    refuse_task,
    resolve_axis,
)
from minirt.collectives.ops import (
    HALO_EXCHANGE,
    NEGATIVE_WIDTH,
    THIN_INTERIOR,
    WITH_HALO,
    WRONG_AXIS,
)
from minirt.collectives.transport.limits import EAGER_LIMIT
from minirt.collectives.transport.packing_native import allocate_target, array_bytes, view_slice
from minirt.collectives.transport.shared_memory_native import (
    await_reader,
    leave,
    mailbox_of,
    next_neighbour_mailbox,
    publish,
    reserve,
    wait_for_partners,
)
from minirt.collectives.transport.spanning_native import spanning
from minirt.devices.execution.launch_native import current_task
from minirt.devices.memory.allocator_native import NO_LIMIT
from minirt.native.language.functions import exported, native
from minirt.native.language.intrinsics import divide, stack, zero_bytes
from minirt.native.language.structs import CACHE_LINE, WORD, Struct, Words
from minirt.native.operand_native import Operand
from minirt.native.strided_native import (
    SAME_DTYPE,
    SHAPE_BYTES,
    StridedArray,
    copy_box,
    element_count,
    may_overlap,
    pack,
    unpack,
)


class _Layers(Struct):
    """A member's message. Unless it is zero-copy, both sides' inner layers of each block follow."""

    operands: Operand
    """The member's own, for its neighbours to read in place, or null."""


@native
def view_inner_layers(
    view: StridedArray, shape: Words, block: StridedArray, axis: int, width: int, side: int
) -> None:
    dim = axis + block.ndim if axis < 0 else axis
    view_slice(view, shape, block, dim, block.shape[dim] - 2 * width if side else width, width)


@native
def view_halo(
    view: StridedArray, shape: Words, block: StridedArray, axis: int, width: int, side: int
) -> None:
    dim = axis + block.ndim if axis < 0 else axis
    view_slice(view, shape, block, dim, block.shape[dim] - width if side else 0, width)


@native
def _pack_layers(
    operands: Operand, count: int, axis: int, width: int, peers: Words, data: int
) -> None:
    layers, shape = StridedArray(stack(StridedArray.SIZE)), Words(stack(SHAPE_BYTES))
    for index in range(count):
        for side in range(2):
            view_inner_layers(layers, shape, operands[index].source, axis, width, side)
            if peers[side] != NOBODY:
                pack(data, layers, layers.itemsize, SAME_DTYPE)
            data += array_bytes(layers)


@native
def _fill_halo(
    operands: Operand, count: int, axis: int, width: int, side: int, message: _Layers
) -> None:
    halo, shape = StridedArray(stack(StridedArray.SIZE)), Words(stack(SHAPE_BYTES))
    layers, packed = StridedArray(stack(StridedArray.SIZE)), message.address + _Layers.SIZE
    for index in range(count):
        view_halo(halo, shape, operands[index].source, axis, width, side)
        nbytes = array_bytes(halo)
        if message.operands.address:
            view_inner_layers(layers, shape, message.operands[index].source, axis, width, 1 - side)
            copy_box(halo.data, halo.strides, layers, SAME_DTYPE)
        else:
            unpack(halo, packed + (0 if side else nbytes))
        packed += 2 * nbytes


@native
def _is_worth_sharing(operands: Operand, count: int, axis: int, width: int) -> bool:
    layers, shape = StridedArray(stack(StridedArray.SIZE)), Words(stack(SHAPE_BYTES))
    for index in range(count):
        block = operands[index].source
        view_halo(layers, shape, block, axis, width, 0)
        last = block.ndim - 1
        # Peers would pull in a whole cache line for each element of a column.
        if block.strides[last] != block.itemsize or shape[last] * block.itemsize < CACHE_LINE:
            return False
        # One block's halo may be another's inner layers, which peers would be reading.
        for other in range(index):
            if may_overlap(block, operands[other].source):
                return False
    return True


@native
def _check_and_log(member: Member, operands: Operand, count: int, axis: int, width: int) -> int:
    """Returns the bytes of both sides' layers, or -1 after failing the launch."""
    if width < 0:
        refuse(member, NEGATIVE_WIDTH, width, 0, 0)
        return -1
    halo, shape, nbytes = StridedArray(stack(StridedArray.SIZE)), Words(stack(SHAPE_BYTES)), 0
    for index in range(count):
        block = operands[index].source
        dim = resolve_axis(member, axis, block.ndim)
        if dim < 0:
            return -1
        if divide(block.shape[dim], 3) < width:
            refuse(member, THIN_INTERIOR, dim, block.shape[dim], width)
            return -1
        log_operand(member, operands[index], dim)
        view_halo(halo, shape, block, dim, width, 0)
        nbytes += 2 * array_bytes(halo)
    member.timing.nbytes = nbytes
    return nbytes


@exported
def halo_exchange(
    operands: Operand, count: int, key_index: int, axis: int, width: int, periodic: bool
) -> bool:
    member = begin(key_index, HALO_EXCHANGE)
    if member.address == 0:
        return False
    log_word(member, axis)
    log_word(member, width)
    log_word(member, periodic)
    nbytes = _check_and_log(member, operands, count, axis, width)
    if nbytes < 0:
        return False
    before, after = member.rank - 1, member.rank + 1
    if before < 0:
        before = member.size - 1 if periodic else NOBODY
    if after == member.size:
        after = 0 if periodic else NOBODY
    member.timing.source, member.timing.target = before, after
    peers = Words(stack(2 * WORD))
    peers[0], peers[1] = local_rank_of(member, before), local_rank_of(member, after)
    has_reader = peers[0] != NOBODY or peers[1] != NOBODY
    is_large = has_reader and nbytes > EAGER_LIMIT and member.size > 1
    member.is_zero_copy = is_large and _is_worth_sharing(operands, count, axis, width)
    is_copied = has_reader and not member.is_zero_copy
    if not next_neighbour_mailbox(member, peers[0], peers[1]):
        return False
    message = _Layers(reserve(member, _Layers.SIZE + (nbytes if is_copied else 0)))
    if message.address == 0:
        return False
    message.operands = operands if member.is_zero_copy else Operand(0)
    if is_copied:
        _pack_layers(operands, count, axis, width, peers, message.address + _Layers.SIZE)
    publish(member)
    succeeded = (
        member.span.address == 0
        or spanning(member).halo_exchange(member, operands, count, before, after, axis, width)
    ) and wait_for_partners(member, peers[0], peers[1])
    for side in range(2):
        if succeeded and peers[side] != NOBODY:
            theirs = _Layers(mailbox_of(member, peers[side]).body)
            _fill_halo(operands, count, axis, width, side, theirs)
    succeeded = leave(member, succeeded, peers[1] if peers[0] == NOBODY else peers[0])
    if member.is_zero_copy and peers[0] != NOBODY and peers[1] != NOBODY:
        await_reader(member, peers[1])
    return succeeded


@exported
def with_halo(
    operands: Operand, count: int, width: int, has_axes: bool, axes: StridedArray
) -> bool:
    task, shape = current_task(), Words(stack(SHAPE_BYTES))
    if width < 0:
        return refuse_task(task, WITH_HALO, NEGATIVE_WIDTH, width, 0, 0)
    for index in range(count):
        block, padded = operands[index].source, operands[index].target
        for dim in range(block.ndim):
            shape[dim] = block.shape[dim] + (0 if has_axes else 2 * min(width, NO_LIMIT))
        for position in range(axes.shape[0]):
            axis = Words(axes.data + position * axes.strides[0])[0]
            if axis < -block.ndim or axis >= block.ndim:
                return refuse_task(task, WITH_HALO, WRONG_AXIS, axis, block.ndim, 0)
            axis += block.ndim if axis < 0 else 0
            shape[axis] = block.shape[axis] + 2 * min(width, NO_LIMIT)
        if not allocate_target(task, padded, shape):
            return False
        zero_bytes(padded.data, element_count(padded) * padded.itemsize)
        interior = padded.data
        for dim in range(block.ndim):
            interior += ((shape[dim] - block.shape[dim]) >> 1) * padded.strides[dim]
        copy_box(interior, padded.strides, block, SAME_DTYPE)
    return True
