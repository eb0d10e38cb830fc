"""ppermute and halo_exchange, in which a member waits for its two partners and nobody else."""

from minirt.collectives.messages import (
    MOVE,
    Part,
    allocate_target,
    data_of,
    offer,
    part_bytes,
    provide,
    shape_of,
)
from minirt.collectives.operations import (
    HALO_EXCHANGE,
    NEGATIVE_WIDTH,
    NOT_PAIRS,
    PERM_OUT_OF_RANGE,
    PPERMUTE,
    REPEATED_SOURCE,
    REPEATED_TARGET,
    THIN_INTERIOR,
    WITH_HALO,
    WRONG_AXIS,
)
from minirt.collectives.rendezvous import (
    NOBODY,
    hear_from,
    is_local,
    leave,
    publish,
    reserve,
    slot_of,
    take_neighbour_turn,
)
from minirt.collectives.seats import (
    FREE_LENGTH,
    Seat,
    begin,
    complain,
    count_bytes,
    mix,
    note,
    note_operand,
    refuse,
    resolve_axis,
)
from minirt.devices.heap import NO_LIMIT
from minirt.devices.launch import MAX_DEVICES, current_member, is_aborted
from minirt.native.functions import exported, native
from minirt.native.primitives import call, copy_bytes, divide, smaller, stack, zero_bytes
from minirt.native.records import WORD, Words
from minirt.native.sites import Operand
from minirt.native.views import (
    SHAPE_BYTES,
    View,
    copy_box,
    element_count,
    fill_zeros,
    pack,
    unpack,
)

_MARK_BYTES = 2 * MAX_DEVICES // 8 + WORD
_PAIR_BYTES = 2 * WORD


@native
def _mark(marks: Words, bit: int) -> bool:
    """Set a bit, and return whether it was set before."""
    before = marks[bit >> 6]
    marks[bit >> 6] = before | (1 << (bit & 63))
    return before == marks[bit >> 6]


@native
def _read_perm(seat: Seat, perm: View, partners: Words) -> bool:
    """Check and log `perm`, and find our source and our target in it."""
    if perm.shape[1] != 2:
        return refuse(seat, NOT_PAIRS, perm.shape[1], 0, 0)
    marks = Words(stack(_MARK_BYTES))
    for word in range((seat.size >> 5) + 1):
        marks[word] = 0
    partners[0] = partners[1] = NOBODY
    digest = 0
    for index in range(perm.shape[0]):
        pair = perm.data + index * perm.strides[0]
        source, target = Words(pair)[0], Words(pair + perm.strides[1])[0]
        if source < 0 or source >= seat.size:
            return refuse(seat, PERM_OUT_OF_RANGE, source, seat.size, seat.size - 1)
        if target < 0 or target >= seat.size:
            return refuse(seat, PERM_OUT_OF_RANGE, target, seat.size, seat.size - 1)
        if _mark(marks, 2 * target):
            return refuse(seat, REPEATED_TARGET, target, 0, 0)
        if _mark(marks, 2 * source + 1):
            return refuse(seat, REPEATED_SOURCE, source, 0, 0)
        if target == seat.rank:
            partners[0] = source
        if source == seat.rank:
            partners[1] = target
        digest += mix(mix(1, (source << 32) + target + 2), 0)  # a sum, so the order is free
    note(seat, digest)
    return True


@native
def _swap(seat: Seat, partners: Words, bodies: Words, both_read: bool) -> bool:
    """Publish, and get the message of each of two partners into `bodies`."""
    publish(seat)
    if seat.span.address:
        swap = seat.member.launch.plan.transport.swap
        if not call(swap, seat.address, partners.address, bodies.address, both_read):
            return False
    for side in range(2):
        rank = partners[side]
        if rank != NOBODY and is_local(seat, rank):
            if not hear_from(seat, rank):
                return False
            bodies[side] = slot_of(seat, rank).body
    return not is_aborted(seat.member.launch)


@native
def _receive(seat: Seat, operand: Operand, source: int, part: Part) -> bool:
    if source == NOBODY:
        # With no source to take a shape from, a given target keeps its own.
        if not operand.has_target and not provide(seat, operand, operand.source.shape):
            return False
        fill_zeros(operand.target)
        return True
    if not provide(seat, operand, shape_of(part)):
        return False
    unpack(operand.target, data_of(part))
    return True


@exported
def ppermute(operands: Operand, count: int, label: int, perm: View) -> bool:
    seat = begin(label, PPERMUTE)
    partners = Words(stack(_PAIR_BYTES))
    if seat.address == 0 or not _read_perm(seat, perm, partners):
        return False
    source, target = partners[0], partners[1]
    for index in range(count):
        count_bytes(seat, operands[index].source)
        note(seat, operands[index].dtype)
        note(seat, operands[index].source.ndim)
        for _ in range(operands[index].source.ndim):
            note(seat, FREE_LENGTH)
    if not take_neighbour_turn(seat, source, target):
        return False
    if target != NOBODY and offer(seat, operands, count, 0, MOVE) == 0:
        return False
    bodies = Words(stack(_PAIR_BYTES))
    succeeded = _swap(seat, partners, bodies, False)
    offset = 0
    for index in range(count):
        succeeded = succeeded and _receive(seat, operands[index], source, Part(bodies[0] + offset))
        offset += part_bytes(operands[index])
    return leave(seat, succeeded, target)


@native
def _view_layers(layers: View, shape: Words, block: View, dim: int, start: int, width: int) -> int:
    """Make `layers` view `width` layers of `block`, and return their size in bytes."""
    copy_bytes(layers.address, block.address, View.SIZE)
    for other in range(block.ndim):
        shape[other] = block.shape[other]
    shape[dim] = width
    layers.shape = shape
    layers.data += start * block.strides[dim]
    return element_count(layers) * block.itemsize


@exported
def halo_exchange(
    operands: Operand, count: int, label: int, axis: int, width: int, periodic: bool
) -> bool:
    """The message is each block's first inner layers, then its last ones."""
    seat = begin(label, HALO_EXCHANGE)
    if seat.address == 0:
        return False
    note(seat, axis)
    note(seat, width)
    note(seat, periodic)
    if width < 0:
        return refuse(seat, NEGATIVE_WIDTH, width, 0, 0)
    layers, shape = View(stack(View.SIZE)), Words(stack(SHAPE_BYTES))
    nbytes = 0
    for index in range(count):
        block = operands[index].source
        dim = resolve_axis(seat, axis, block.ndim)
        if dim < 0:
            return False
        if divide(block.shape[dim], 3) < width:
            return refuse(seat, THIN_INTERIOR, dim, block.shape[dim], width)
        note_operand(seat, operands[index], dim)
        nbytes += 2 * _view_layers(layers, shape, block, dim, 0, width)
    seat.operand_bytes = nbytes
    before, after = seat.rank - 1, seat.rank + 1
    if before < 0:
        before = seat.size - 1 if periodic else NOBODY
    if after == seat.size:
        after = 0 if periodic else NOBODY
    body = reserve(seat, nbytes) if take_neighbour_turn(seat, before, after) else 0
    if body == 0:
        return False

    for index in range(count):
        block = operands[index].source
        dim = resolve_axis(seat, axis, block.ndim)
        nbytes = _view_layers(layers, shape, block, dim, width, width)
        if before != NOBODY:
            pack(body, layers, block.itemsize, 0)
        layers.data += (block.shape[dim] - 3 * width) * block.strides[dim]
        if after != NOBODY:
            pack(body + nbytes, layers, block.itemsize, 0)
        body += 2 * nbytes
    partners, bodies = Words(stack(_PAIR_BYTES)), Words(stack(_PAIR_BYTES))
    partners[0], partners[1] = before, after
    succeeded = _swap(seat, partners, bodies, True)
    offset = 0
    for index in range(count if succeeded else 0):
        block = operands[index].source
        dim = resolve_axis(seat, axis, block.ndim)
        nbytes = _view_layers(layers, shape, block, dim, 0, width)
        if before != NOBODY:
            unpack(layers, bodies[0] + offset + nbytes)
        layers.data += (block.shape[dim] - width) * block.strides[dim]
        if after != NOBODY:
            unpack(layers, bodies[1] + offset)
        offset += 2 * nbytes
    return leave(seat, succeeded, NOBODY)


@exported
def with_halo(operands: Operand, count: int, width: int, has_axis: bool, axis: int) -> bool:
    member, shape = current_member(), Words(stack(SHAPE_BYTES))
    if width < 0:
        return complain(member, WITH_HALO, NEGATIVE_WIDTH, width, 0, 0)
    for index in range(count):
        block, padded = operands[index].source, operands[index].target
        if has_axis and (axis < -block.ndim or axis >= block.ndim):
            return complain(member, WITH_HALO, WRONG_AXIS, axis, block.ndim, 0)
        for dim in range(block.ndim):
            is_padded = not has_axis or dim == axis or dim == axis + block.ndim
            shape[dim] = block.shape[dim] + (2 * smaller(width, NO_LIMIT) if is_padded else 0)
        if not allocate_target(member, padded, shape):
            return False
        zero_bytes(padded.data, element_count(padded) * padded.itemsize)
        interior = padded.data
        for dim in range(block.ndim):
            interior += ((shape[dim] - block.shape[dim]) >> 1) * padded.strides[dim]
        copy_box(interior, padded.strides, block, 0)
    return True
