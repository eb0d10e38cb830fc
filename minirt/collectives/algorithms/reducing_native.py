"""What all reductions share: applying the reduce op, and the records that a joint op works on.

A joint op, such as maxloc or a user's function, takes an element of every operand at once. Its
operands are interleaved into one array of records, which the algorithms treat as any other array.
"""

from minirt.collectives.communicator_native import (
    EVERYONE,
    Member,
    begin,
    log_operand,
    log_word,
    refuse,
)
from minirt.collectives.ops import FIRST_JOINT, UNEQUAL_SHAPES
from minirt.collectives.transport.packing_native import (
    WITH_BUFFERS,
    message_bytes,
    pack_message,
    part_bytes,
    part_of,
    prepare_target,
    result_bytes,
    unpack_results,
)
from minirt.collectives.transport.shared_memory_native import (
    WHOLE_GROUP,
    leave,
    next_mailbox,
    rendezvous,
)
from minirt.devices.execution.launch_native import (
    RAISED,
    current_task,
    fault,
    is_aborted,
    out_of_memory,
)
from minirt.devices.memory.allocator_native import Allocation, allocate, free_tracked
from minirt.native.language.functions import exported, native
from minirt.native.language.intrinsics import copy_bytes, divide, stack, zero_bytes
from minirt.native.language.structs import CACHE_LINE, WORD, Function, Struct, Words, inline
from minirt.native.operand_native import Operand
from minirt.native.strided_native import (
    SAME_DTYPE,
    SHAPE_BYTES,
    StridedArray,
    copy_box,
    cut_start,
    element_count,
    size_product,
    view_dense,
)
from minirt.native.threads.wait_native import wait_unstoppably

TILE_BYTES = 8 * 1024
"""How much is reduced at a time: it stays in the first-level cache. No record is longer."""

_RECORD = -1
"""As an operand's dtype: its elements are records, and its reduce op is a `Combine`."""
_ROOM_BYTES = 256


class Combine(Function):
    """`left[i] = op(left[i], right[i])` for `count` records. If it fails, it fails the launch."""

    def __call__(self, left: int, right: int, count: int) -> None: ...


class Algorithm(Function):
    """What a reduction does once its call is logged. Only psum_scatter has an `axis`."""

    def __call__(self, member: Member, operands: Operand, count: int, axis: int) -> bool: ...


class Reducer(Function):
    """Reduces this member's share of one operand, whose part lies `offset` into each message."""

    def __call__(
        self, member: Member, operand: Operand, sources: Words, offset: int, axis: int
    ) -> None: ...


class _Records(Struct):
    """The one operand that stands for those of a joint op."""

    operand: Operand = inline()
    source_strides: Words = inline(SHAPE_BYTES)
    target_strides: Words = inline(SHAPE_BYTES)
    allocation: Allocation
    room: int = inline(_ROOM_BYTES)


@native
def reduce_into(
    operand: Operand,
    target: int,
    sources: Words,
    count: int,
    offset: int,
    nbytes: int,
    divisor: int,
) -> None:
    """Reduce what lies `offset` bytes into each source, left to right. A mean is then divided.

    `target` must not overlap a source. With no sources it gets the op's identity, or else zeros.
    """
    if operand.dtype != _RECORD:
        operand.reduce_op(target, sources, count, offset, nbytes, divisor)
    elif count == 0:
        zero_bytes(target, nbytes)
    else:
        combine = Combine(operand.reduce_op.address)
        records = divide(nbytes, operand.target.itemsize)
        copy_bytes(target, sources[0] + offset, nbytes)
        task = current_task()
        task.is_in_reduce_op = 1
        for index in range(1, count):
            if not is_aborted(task.launch):
                combine(target, sources[index] + offset, records)
        task.is_in_reduce_op = 0


@exported
def raise_in_op(code: int, record: int) -> None:
    """Fail the launch with an exception that a `Combine` cannot pass on through the runtime."""
    task = current_task()
    launch, task.exception[0] = task.launch, record
    if fault(task, RAISED, code, 0, 0, 0):
        wait_unstoppably(task.waiter, launch.event.failure.explained, 1)  # the slot is needed again
    elif launch.plan.discard_error.address:
        launch.plan.discard_error(record)


@native
def reduce_in_tiles(
    operand: Operand, target: int, sources: Words, count: int, offset: int, nbytes: int
) -> None:
    for done in range(0, nbytes, TILE_BYTES):
        length = min(TILE_BYTES, nbytes - done)
        reduce_into(operand, target + done, sources, count, offset + done, length, 1)


@native
def reduce_bare(operands: Operand, count: int, target: int, sources: Words, members: int) -> None:
    """Reduce messages that `pack_bare` made into one more of their kind."""
    offset = 0
    for index in range(count):
        operand = operands[index]
        nbytes = result_bytes(operand)
        reduce_into(operand, target + offset, sources, members, offset, nbytes, members)
        offset += message_bytes(operand)


@native
def reduce_messages(
    reducer: Reducer,
    member: Member,
    operands: Operand,
    count: int,
    ranks: int,
    options: int,
    axis: int,
) -> bool:
    """A whole call in which this member reads the data of the first `ranks`, and fills receive
    buffers. Each other message that it looked at would cost a cache line."""
    offset = WORD * member.size
    sources = Words(pack_message(member, operands, count, offset, WITH_BUFFERS | options))
    if sources.address == 0:
        return False
    succeeded = rendezvous(member)
    for index in range(count if succeeded else 0):
        for rank in range(ranks):
            sources[rank] = part_of(member, rank, offset).data
        reducer(member, operands[index], sources, offset, axis)
        offset += part_bytes(operands[index])
    if not leave(member, succeeded, EVERYONE):
        return False
    unpack_results(operands, count)
    return True


@native
def part_start(operand: Operand, nbytes: int, parts: int, index: int) -> int:
    """Cut `nbytes` of the operand at whole cache lines and whole elements."""
    unit = max(CACHE_LINE, operand.target.itemsize)
    return min(unit * cut_start(divide(nbytes + unit - 1, unit), parts, index), nbytes)


@native
def is_records(operand: Operand) -> bool:
    return operand.dtype == _RECORD


@native
def _field_offset(end_of_previous: int, itemsize: int) -> int:
    """`record_layout` says the same in Python."""
    return (end_of_previous + itemsize - 1) & -itemsize


@native
def _to_records(member: Member, operands: Operand, count: int, records: _Records) -> bool:
    """Interleave the sources. The operands' targets must exist."""
    first, end, itemsize = operands.source, 0, 1
    for index in range(count):
        source = operands[index].source
        end = _field_offset(end, source.itemsize) + source.itemsize
        for dim in range(source.ndim):
            if source.shape[dim] != first.shape[dim]:
                return refuse(member, UNEQUAL_SHAPES, dim, first.shape[dim], source.shape[dim])
    while itemsize < end:
        itemsize *= 2
    source_bytes = size_product(element_count(first), itemsize)
    nbytes = size_product(element_count(first) + element_count(operands.target), itemsize)
    data, records.allocation = records.room, Allocation(0)
    if nbytes > _ROOM_BYTES:
        records.allocation = allocate(member.task.allocator, nbytes)
        if records.allocation.address == 0:
            out_of_memory(member.task, nbytes)
            return False
        data = records.allocation.data
    joint, target = records.operand, operands.target
    joint.source.strides, joint.target.strides = records.source_strides, records.target_strides
    view_dense(joint.source, data, first.shape, first.ndim, itemsize)
    view_dense(joint.target, data + source_bytes, target.shape, target.ndim, itemsize)
    joint.has_target, joint.dtype = 1, _RECORD
    joint.reduce_op, joint.convert = operands.reduce_op, SAME_DTYPE
    end = 0
    for index in range(count):
        source = operands[index].source
        end = _field_offset(end, source.itemsize)
        copy_box(data + end, joint.source.strides, source, SAME_DTYPE)
        end += source.itemsize
    return True


@native
def _from_records(member: Member, operands: Operand, count: int, records: _Records) -> bool:
    """Give each target its field of the results. False if the op has failed the launch."""
    field, end = StridedArray(stack(StridedArray.SIZE)), 0
    copy_bytes(field.address, records.operand.target.address, StridedArray.SIZE)
    for index in range(count):
        target = operands[index].target
        end = _field_offset(end, target.itemsize)
        field.data, field.itemsize = records.operand.target.data + end, target.itemsize
        copy_box(target.data, target.strides, field, SAME_DTYPE)
        end += target.itemsize
    if records.allocation.address:
        free_tracked(records.allocation)
    return not is_aborted(member.task.launch)


@native
def run_reduction(
    algorithm: Algorithm, member: Member, operands: Operand, count: int, op: int, axis: int
) -> bool:
    """Run it on the operands, whose targets must exist, or for a joint op on their records."""
    next_mailbox(member, WHOLE_GROUP)
    is_joint, records = op >= FIRST_JOINT and count > 0, _Records(stack(_Records.SIZE))
    reduced = records.operand if is_joint else operands
    return (
        (not is_joint or _to_records(member, operands, count, records))
        and algorithm(member, reduced, 1 if is_joint else count, axis)
        and (not is_joint or _from_records(member, operands, count, records))
    )


@native
def reduce_elementwise(
    algorithm: Algorithm, operation: int, operands: Operand, count: int, key_index: int, op: int
) -> bool:
    """A whole call whose results have the shapes of its operands."""
    member = begin(key_index, operation)
    if member.address == 0:
        return False
    log_word(member, op)
    for index in range(count):
        log_operand(member, operands[index], -1)
        if not prepare_target(member, operands[index], operands[index].source.shape):
            return False
    return run_reduction(algorithm, member, operands, count, op, 0)
