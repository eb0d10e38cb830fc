"""all_reduce. Whatever the size, the members are reduced left to right."""

from minirt.collectives.algorithms.reducing_native import (
    TILE_BYTES,
    Algorithm,
    Reducer,
    part_start,
    reduce_bare,
    reduce_elementwise,
    reduce_into,
    reduce_messages,
)
from minirt.collectives.communicator_native import EVERYONE, Member
from minirt.collectives.ops import ALL_REDUCE
from minirt.collectives.recording_native import end_call
from minirt.collectives.transport.packing_native import (
    IN_PLACE,
    message_bytes,
    pack_bare,
    part_of,
    result_bytes,
    total_bytes,
    unpack_bare,
)
from minirt.collectives.transport.shared_memory_native import (
    FAILED,
    LAST,
    SMALL_GROUP,
    arrive,
    last_arrivers_table,
    leave,
    mailbox_of,
    reclaim_lines,
    release,
)
from minirt.collectives.transport.spanning_native import spanning
from minirt.native.language.functions import exported, native
from minirt.native.language.intrinsics import copy_bytes, stack
from minirt.native.language.structs import CACHE_LINE, WORD, Words
from minirt.native.operand_native import Operand
from minirt.native.strided_native import is_dense, unpack

# Each member of a small group reduces everything itself, if that means reading at most this much.
EVERYONE_REDUCES_LIMIT = 32 * 1024
# The last member of a large group reduces for all, up to this many bytes from each.
LAST_REDUCES_LIMIT = 16 * 1024

_TABLE_BYTES = WORD * SMALL_GROUP


@native
def _everyone_reduces(member: Member, operands: Operand, count: int, total: int) -> bool:
    body = pack_bare(member, operands, count, total, total)
    if body == 0 or arrive(member) == FAILED:
        return leave(member, False, EVERYONE)
    sources, size = Words(stack(_TABLE_BYTES)), member.size
    for rank in range(size):  # reading our own mailbox would pull its line back from its readers
        sources[rank] = body if rank == member.rank else mailbox_of(member, rank).body
    may_alias = False
    if count == 1 and operands.convert.address == 0 and is_dense(operands.source):
        # The peers' reads pull our copy's cache lines away, but the original is still here.
        sources[member.rank] = operands.source.data
        distance = operands.target.data - operands.source.data
        may_alias = -total < distance < total
    offset = 0
    for index in range(count):
        operand = operands[index]
        is_direct = is_dense(operand.target) and not may_alias
        result = operand.target.data if is_direct else body + total
        reduce_into(operand, result, sources, size, offset, result_bytes(operand), size)
        if not is_direct:
            unpack(operand.target, result)
        offset += message_bytes(operand)
    reclaim_lines(member)
    end_call(member)
    return True


@native
def _last_reduces(member: Member, operands: Operand, count: int, total: int) -> bool:
    body = pack_bare(member, operands, count, total, total)
    outcome = arrive(member) if body else FAILED
    if outcome == FAILED:
        return leave(member, False, EVERYONE)
    if outcome == LAST:
        sources = last_arrivers_table(member)
        if sources.address == 0:
            return leave(member, False, EVERYONE)
        for rank in range(member.size):
            sources[rank] = mailbox_of(member, rank).body
        reduce_bare(operands, count, body + total, sources, member.size)
        member.group.result = body + total
        release(member)
    unpack_bare(operands, count, member.group.result)
    end_call(member)
    return True


@native
def _reduce_own_part(
    member: Member, operand: Operand, sources: Words, offset: int, axis: int
) -> None:
    """Each member reduces its part and writes it to all: twice an operand of traffic for each."""
    nbytes, size = result_bytes(operand), member.size
    stop = part_start(operand, nbytes, size, member.rank + 1)
    is_in_place = operand.receive_buffer == sources[member.rank]
    spare = stack(TILE_BYTES)
    for start in range(part_start(operand, nbytes, size, member.rank), stop, TILE_BYTES):
        length = min(TILE_BYTES, stop - start)
        tile = spare if is_in_place else operand.receive_buffer + start
        reduce_into(operand, tile, sources, size, start, length, size)
        for rank in range(size):
            if is_in_place or rank != member.rank:
                copy_bytes(part_of(member, rank, offset).receive_buffer + start, tile, length)


@native
def _all_reduce(member: Member, operands: Operand, count: int, axis: int) -> bool:
    if member.span.address:
        return spanning(member).all_reduce(member, operands, count)
    total = total_bytes(operands, count)
    if member.size <= SMALL_GROUP:
        if total * member.size <= EVERYONE_REDUCES_LIMIT:
            return _everyone_reduces(member, operands, count, total)
    elif total <= max(LAST_REDUCES_LIMIT, CACHE_LINE * member.size):
        return _last_reduces(member, operands, count, total)
    member.is_zero_copy = 1  # peers write to the receive buffers, wherever those are
    reducer = Reducer.of(_reduce_own_part)
    return reduce_messages(reducer, member, operands, count, member.size, IN_PLACE, 0)


@exported
def all_reduce(operands: Operand, count: int, key_index: int, op: int) -> bool:
    return reduce_elementwise(Algorithm.of(_all_reduce), ALL_REDUCE, operands, count, key_index, op)
