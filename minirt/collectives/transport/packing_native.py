"""Put a call's operands into its message, read them from a peer's, and make room for results."""

from minirt.collectives.communicator_native import MAILBOX_BYTES, Member, refuse
from minirt.collectives.ops import WRONG_OUT
from minirt.collectives.transport.limits import EAGER_LIMIT
from minirt.collectives.transport.shared_memory_native import mailbox_of, reserve
from minirt.devices.execution.launch_native import Task, out_of_memory
from minirt.devices.memory.allocator_native import align_to_line, allocate
from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import copy_bytes
from minirt.native.language.structs import WORD, Struct, Words
from minirt.native.operand_native import Operand
from minirt.native.strided_native import (
    StridedArray,
    copy_data,
    element_count,
    fill_dense_strides,
    is_dense,
    may_overlap,
    pack,
    size_product,
    size_sum,
    unpack,
    view_dense,
)

# The options of `pack_message`.
PLAIN = 0
WITH_BUFFERS = 1
"""Each operand gets a dense receive buffer, which `unpack_results` moves to its target."""
IN_PLACE = 2
"""The algorithm can cope with an operand that is its own target."""


class Part(Struct):
    """An operand's dense data, and where peers may write its result. Its shape follows."""

    data: int
    receive_buffer: int


@native
def part_bytes(operand: Operand) -> int:
    return Part.SIZE + WORD * operand.source.ndim


@native
def part_of(member: Member, peer: int, offset: int) -> Part:
    return Part(mailbox_of(member, peer).body + offset)


@native
def shape_of(part: Part) -> Words:
    return Words(part.address + Part.SIZE)


@native
def view_part(view: StridedArray, part: Part, operand: Operand) -> None:
    view_dense(view, part.data, shape_of(part), operand.source.ndim, operand.source.itemsize)


@native
def view_slice(
    view: StridedArray, shape: Words, array: StridedArray, dim: int, start: int, length: int
) -> None:
    """Make `view`, whose shape goes into `shape`, the `length` layers of `array` from `start`."""
    copy_bytes(view.address, array.address, StridedArray.SIZE)
    for other in range(array.ndim):
        shape[other] = length if other == dim else array.shape[other]
    view.shape = shape
    view.data += start * array.strides[dim]


@native
def in_words(nbytes: int) -> int:
    return (nbytes + (WORD - 1)) & -WORD


@native
def array_bytes(array: StridedArray) -> int:
    return size_product(element_count(array), array.itemsize)


@native
def message_bytes(operand: Operand) -> int:
    """The size of the operand once it has the result's dtype, in whole words."""
    return in_words(size_product(element_count(operand.source), operand.target.itemsize))


@native
def total_bytes(operands: Operand, count: int) -> int:
    total = 0
    for index in range(count):
        total = size_sum(total, message_bytes(operands[index]))
    return total


@native
def result_bytes(operand: Operand) -> int:
    return array_bytes(operand.target)


@native
def unpack_into(target: StridedArray, data: int) -> None:
    """As `unpack`, but quicker for a dense target, and nothing if the data is already there."""
    if not is_dense(target):
        unpack(target, data)
    elif array_bytes(target) == WORD:
        Words(target.data)[0] = Words(data)[0]
    elif data != target.data:
        copy_data(target.data, data, array_bytes(target))


@native
def allocate_target(task: Task, target: StridedArray, shape: Words) -> bool:
    for dim in range(target.ndim):
        target.shape[dim] = shape[dim]
    nbytes = fill_dense_strides(target.strides, shape, target.ndim, target.itemsize)
    allocation = allocate(task.allocator, nbytes)
    if allocation.address == 0:
        out_of_memory(task, nbytes)
        return False
    target.data, target.owner = allocation.data, allocation.address
    return True


@native
def prepare_target(member: Member, operand: Operand, shape: Words) -> bool:
    """Allocate the operand's target, or check the one that the caller gave."""
    target = operand.target
    if not operand.has_target:
        return allocate_target(member.task, target, shape)
    for dim in range(target.ndim):
        if target.shape[dim] != shape[dim]:
            return refuse(member, WRONG_OUT, dim, target.shape[dim], shape[dim])
    return True


@native
def sends_copies(member: Member) -> bool:
    return member.span.address != 0 and member.span.sends_copies != 0


@native
def can_share(operands: Operand, count: int, index: int, options: int) -> bool:
    """Whether the operand's own array can be read while the call's targets are written."""
    source = operands[index].source
    if operands[index].convert.address or not is_dense(source):
        return False
    for other in range(count):
        target = operands[other].target
        if operands[other].has_target and may_overlap(source, target):
            is_same = other == index and target.data == source.data and is_dense(target)
            if not (is_same and options & IN_PLACE != 0):
                return False
    return True


@native
def _buffer_bytes(member: Member, operand: Operand, options: int) -> int:
    if options & WITH_BUFFERS == 0 or (is_dense(operand.target) and not sends_copies(member)):
        return 0
    return align_to_line(result_bytes(operand))


@CORE.function
def pack_message(
    member: Member, operands: Operand, count: int, extra_bytes: int, options: int
) -> int:
    """Write the message: `extra_bytes` for the caller, then a `Part` for each operand.

    Returns its address, or 0 after failing the launch. WITH_BUFFERS, the targets must exist.
    """
    head, payload = extra_bytes, total_bytes(operands, count)
    for index in range(count):
        head += part_bytes(operands[index])
    may_share = payload > EAGER_LIMIT and not sends_copies(member)
    if payload > MAILBOX_BYTES:
        head = align_to_line(head)
    nbytes, buffer_bytes = head, 0
    for index in range(count):
        buffer_bytes += _buffer_bytes(member, operands[index], options)
        if not (may_share and can_share(operands, count, index, options)):
            nbytes += message_bytes(operands[index])
    body = reserve(member, nbytes + buffer_bytes)
    if body == 0:
        return 0
    member.message_bytes = nbytes
    part, free, buffer = Part(body + extra_bytes), body + head, body + nbytes
    for index in range(count):
        operand = operands[index]
        for dim in range(operand.source.ndim):
            shape_of(part)[dim] = operand.source.shape[dim]
        if may_share and can_share(operands, count, index, options):
            part.data = operand.source.data
            member.is_zero_copy = 1
        else:
            part.data = free
            pack(free, operand.source, operand.target.itemsize, operand.convert)
            free += message_bytes(operand)
        buffer_bytes = _buffer_bytes(member, operand, options)
        part.receive_buffer = buffer if buffer_bytes else operand.target.data
        operand.receive_buffer = part.receive_buffer
        buffer += buffer_bytes
        part = Part(part.address + part_bytes(operand))
    return body


@native
def pack_bare(member: Member, operands: Operand, count: int, total: int, spare_bytes: int) -> int:
    """A message of only the data, for calls whose signature says the rest. Spare room follows."""
    body = reserve(member, total + spare_bytes)
    member.message_bytes = total
    offset = 0
    for index in range(count if body else 0):
        operand = operands[index]
        pack(body + offset, operand.source, operand.target.itemsize, operand.convert)
        offset += message_bytes(operand)
    return body


@native
def unpack_bare(operands: Operand, count: int, data: int) -> None:
    for index in range(count):
        unpack_into(operands[index].target, data)
        data += message_bytes(operands[index])


@native
def unpack_results(operands: Operand, count: int) -> None:
    for index in range(count):
        if operands[index].receive_buffer != operands[index].target.data:
            unpack(operands[index].target, operands[index].receive_buffer)
