"""ppermute, in which a member waits for its two partners and nobody else."""

from minirt.collectives.communicator_native import (
    FREE_LENGTH,
    NOBODY,
    Member,
    SharedHeader,
    begin,
    count_bytes,
    local_rank_of,
    log_word,
    mix,
    refuse,
)
from minirt.collectives.ops import (
    NOT_PAIRS,
    PERM_OUT_OF_RANGE,
    PPERMUTE,
    REPEATED_SOURCE,
    REPEATED_TARGET,
)
from minirt.collectives.transport.packing_native import (
    PLAIN,
    pack_message,
    part_bytes,
    part_of,
    prepare_target,
    shape_of,
    unpack_into,
)
from minirt.collectives.transport.shared_memory_native import (
    leave,
    next_neighbour_mailbox,
    publish,
    wait_for_partners,
)
from minirt.collectives.transport.spanning_native import spanning
from minirt.devices.execution.launch_native import allocate_scratch
from minirt.native.language.functions import exported, native
from minirt.native.language.intrinsics import stack, store_relaxed
from minirt.native.language.structs import WORD, Words
from minirt.native.operand_native import Operand
from minirt.native.strided_native import StridedArray, fill_zeros

_MARK_BYTES = 1024


@native
def _mark(marks: Words, bit: int) -> bool:
    """Set a bit, and return whether it was set before."""
    before = marks[bit >> 6]
    marks[bit >> 6] = before | (1 << (bit & 63))
    return before == marks[bit >> 6]


@native
def _read_perm(member: Member, perm: StridedArray, partners: Words) -> bool:
    """Check and log `perm`, and find our source and our target in it."""
    if perm.shape[1] != 2:
        return refuse(member, NOT_PAIRS, perm.shape[1], 0, 0)
    marks, words = Words(stack(_MARK_BYTES)), (member.size >> 5) + 1  # two bits for each member
    if WORD * words > _MARK_BYTES:
        member.perm_marks = member.perm_marks or allocate_scratch(member.task, WORD * words)
        marks = Words(member.perm_marks)
        if marks.address == 0:
            return False
    for word in range(words):
        marks[word] = 0
    partners[0] = partners[1] = NOBODY
    digest = 0
    for index in range(perm.shape[0]):
        pair = perm.data + index * perm.strides[0]
        source, target = Words(pair)[0], Words(pair + perm.strides[1])[0]
        if source < 0 or source >= member.size:
            return refuse(member, PERM_OUT_OF_RANGE, source, member.size, member.size - 1)
        if target < 0 or target >= member.size:
            return refuse(member, PERM_OUT_OF_RANGE, target, member.size, member.size - 1)
        if _mark(marks, 2 * target):
            return refuse(member, REPEATED_TARGET, target, 0, 0)
        if _mark(marks, 2 * source + 1):
            return refuse(member, REPEATED_SOURCE, source, 0, 0)
        if target == member.rank:
            partners[0] = source
        if source == member.rank:
            partners[1] = target
        digest += mix(mix(1, (source << 32) + target + 2), 0)  # a sum, so the order is free
    log_word(member, digest)
    return True


@native
def _receive(member: Member, operands: Operand, count: int, peer: int) -> bool:
    offset = 0
    for index in range(count):
        operand, part = operands[index], part_of(member, peer, offset)
        if not prepare_target(member, operand, shape_of(part)):
            return False
        unpack_into(operand.target, part.data)
        offset += part_bytes(operand)
    return True


@native
def _receive_zeros(member: Member, operands: Operand, count: int) -> bool:
    for index in range(count):
        operand = operands[index]
        # With no source to take a shape from, a given target keeps its own.
        if not operand.has_target and not prepare_target(member, operand, operand.source.shape):
            return False
        fill_zeros(operand.target)
    return True


@native
def _begin(key_index: int) -> Member:
    member = begin(key_index, PPERMUTE)
    if member.address:
        if member.permutes == 0:
            store_relaxed(SharedHeader(member.task.launch.shared).has_permutes, 1)
        member.permutes += 1
    return member


@native
def _permute(member: Member, operands: Operand, count: int, source: int, target: int) -> bool:
    for index in range(count):
        count_bytes(member, operands[index].source)
        log_word(member, operands[index].dtype)
        log_word(member, operands[index].source.ndim)
        for _ in range(operands[index].source.ndim):
            log_word(member, FREE_LENGTH)
    member.timing.source, member.timing.target = source, target
    local_source, local_target = local_rank_of(member, source), local_rank_of(member, target)
    if not next_neighbour_mailbox(member, local_source, local_target):
        return False
    if local_target != NOBODY and pack_message(member, operands, count, 0, PLAIN) == 0:
        return False
    publish(member)
    succeeded = (
        member.span.address == 0
        or spanning(member).permute(member, operands, count, source, target)
    ) and wait_for_partners(member, local_source, local_target)
    if succeeded and local_source != NOBODY:
        succeeded = _receive(member, operands, count, local_source)
    elif succeeded and source == NOBODY:
        succeeded = _receive_zeros(member, operands, count)
    return leave(member, succeeded, local_target)


@exported
def ppermute(operands: Operand, count: int, key_index: int, perm: StridedArray) -> bool:
    member, partners = _begin(key_index), Words(stack(2 * WORD))
    if member.address == 0 or not _read_perm(member, perm, partners):
        return False
    return _permute(member, operands, count, partners[0], partners[1])


@exported
def ppermute_by_table(
    operands: Operand, count: int, key_index: int, partners: Words, ranks: int, digest: int
) -> bool:
    """For pairs that a compiler has checked, so that no member reads those of the others.

    `partners` has the source and the target, or `NOBODY`, of each of the first `ranks` members.
    """
    member = _begin(key_index)
    if member.address == 0:
        return False
    if ranks > member.size:
        return refuse(member, PERM_OUT_OF_RANGE, ranks - 1, member.size, member.size - 1)
    log_word(member, digest)
    source = partners[2 * member.rank] if member.rank < ranks else NOBODY
    target = partners[2 * member.rank + 1] if member.rank < ranks else NOBODY
    return _permute(member, operands, count, source, target)
