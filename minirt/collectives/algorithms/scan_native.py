"""exclusive_scan: each member gets the reduction of those before it, left to right."""

from minirt.collectives.algorithms.reducing_native import (
    Algorithm,
    Reducer,
    reduce_bare,
    reduce_elementwise,
    reduce_in_tiles,
    reduce_messages,
)
from minirt.collectives.communicator_native import EVERYONE, Member
from minirt.collectives.ops import EXCLUSIVE_SCAN
from minirt.collectives.transport.limits import EAGER_LIMIT
from minirt.collectives.transport.packing_native import (
    PLAIN,
    pack_bare,
    result_bytes,
    total_bytes,
    unpack_bare,
)
from minirt.collectives.transport.shared_memory_native import (
    FAILED,
    LAST,
    SMALL_GROUP,
    arrive,
    leave,
    mailbox_of,
    release,
)
from minirt.collectives.transport.spanning_native import spanning
from minirt.native.language.functions import exported, native
from minirt.native.language.intrinsics import stack
from minirt.native.language.structs import WORD, Words
from minirt.native.operand_native import Operand


@native
def _last_scans(member: Member, operands: Operand, count: int, total: int) -> bool:
    """The last to arrive writes each member's result after its message: O(size) in all."""
    body = pack_bare(member, operands, count, total, total)
    outcome = arrive(member) if body else FAILED
    if outcome == LAST:
        pair = Words(stack(2 * WORD))  # the previous member's result, and its operand
        for rank in range(member.size):
            own = mailbox_of(member, rank).body
            reduce_bare(operands, count, own + total, pair, min(rank, 2))
            pair[0], pair[1] = own + total if rank else own, own
        release(member)
    if outcome != FAILED:
        unpack_bare(operands, count, body + total)
    return leave(member, outcome != FAILED, EVERYONE)


@native
def _reduce_earlier(member: Member, operand: Operand, sources: Words, part: int, axis: int) -> None:
    reduce_in_tiles(operand, operand.receive_buffer, sources, member.rank, 0, result_bytes(operand))


@native
def _scan(member: Member, operands: Operand, count: int, axis: int) -> bool:
    if member.span.address:
        return spanning(member).exclusive_scan(member, operands, count)
    total = total_bytes(operands, count)
    if member.size > SMALL_GROUP and total <= EAGER_LIMIT:
        return _last_scans(member, operands, count, total)
    reducer = Reducer.of(_reduce_earlier)
    return reduce_messages(reducer, member, operands, count, member.rank, PLAIN, 0)


@exported
def exclusive_scan(operands: Operand, count: int, key_index: int, op: int) -> bool:
    return reduce_elementwise(Algorithm.of(_scan), EXCLUSIVE_SCAN, operands, count, key_index, op)
