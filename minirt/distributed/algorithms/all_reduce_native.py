"""all_reduce between processes. Its bits depend neither on MPI nor on timing.

Small operands are gathered with Bruck's algorithm, and reduced left to right in each process. Large
ones take a pairwise reduce-scatter and all-gather: each process reduces one part of everyone's
data, in process order, and sends the result to all.
"""

from minirt.collectives.algorithms.reducing_native import (
    TILE_BYTES,
    is_records,
    part_start,
    reduce_bare,
    reduce_into,
)
from minirt.collectives.communicator_native import Member
from minirt.collectives.transport.limits import (
    EAGER_LIMIT,
    GATHER_LIMIT,
    LEAST_PART_BYTES,
    STRETCH_BYTES,
)
from minirt.collectives.transport.packing_native import (
    IN_PLACE,
    WITH_BUFFERS,
    pack_bare,
    pack_message,
    part_bytes,
    part_of,
    result_bytes,
    total_bytes,
    unpack_bare,
    unpack_results,
)
from minirt.collectives.transport.shared_memory_native import (
    FAILED,
    LAST,
    RELEASED,
    arrive,
    mailbox_of,
    release,
)
from minirt.devices.execution.launch_native import is_aborted
from minirt.distributed.algorithms.bruck_native import (
    Piece,
    Pieces,
    append,
    clear,
    describe_eager,
    disseminate,
)
from minirt.distributed.algorithms.envelopes_native import (
    emptied,
    end_whole_group_call,
    group_pool,
    take,
)
from minirt.distributed.mpi.requests_native import BULK
from minirt.distributed.mpi.state_native import (
    NETWORK,
    Pool,
    around,
    group_of,
    items_in,
    leader_of,
)
from minirt.distributed.mpi.transport_native import irecv, isend, wait
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import copy_bytes, stack
from minirt.native.language.structs import CACHE_LINE, WORD, Struct, Words
from minirt.native.operand_native import Operand


class _Stretch(Struct):
    """A stretch of one operand, whose parts the processes reduce."""

    member: Member
    operand: Operand
    is_exact: int
    """Whether each member's data is sent. Otherwise the local members are reduced first."""
    start: int
    nbytes: int
    local_sources: Words
    sources: Words
    send_buffer: int
    inbox: int


@native
def is_gathered(member: Member, total: int) -> bool:
    return total <= CACHE_LINE or (total <= EAGER_LIMIT and total * member.size <= GATHER_LIMIT)


@NETWORK.function
def gather_bare(member: Member, pool: Pool, total: int) -> Words:
    """The address of each rank's bare message, or null if the launch has failed."""
    task, group, data = member.task, group_of(member), mailbox_of(member, 0).body
    sources, roster = Words(take(task, pool, WORD * member.size)), group.roster
    if member.local_count > 1:
        data = take(task, pool, member.local_count * total)
        for peer in range(member.local_count if data else 0):
            copy_bytes(data + peer * total, mailbox_of(member, peer).body, total)
    if sources.address == 0 or data == 0:
        return Words(0)
    pieces, piece = clear(Pieces(stack(Pieces.SIZE))), Piece(stack(Piece.SIZE))
    append(pieces, describe_eager(piece, member.rank, 0, data, member.local_count * total))
    if not disseminate(member, pool, pieces):
        return Words(0)
    while piece.address:
        process = group.process_of[piece.source]
        for place in range(items_in(roster, process)):
            sources[roster.items[roster.starts[process] + place]] = piece.data + place * total
        piece = piece.next
    return sources


@NETWORK.function
def agree(member: Member, pool: Pool) -> bool:
    """Check that all processes have made the same call."""
    return pool.address != 0 and disseminate(member, pool, clear(Pieces(stack(Pieces.SIZE))))


@native
def _reduce_gathered(member: Member, operands: Operand, count: int, total: int) -> bool:
    body = pack_bare(member, operands, count, total, total)
    outcome = arrive(member) if body else FAILED
    if outcome == LAST:
        pool = group_pool(member)
        sources = gather_bare(member, pool, total) if pool.address else Words(0)
        if sources.address == 0:
            return False
        reduce_bare(operands, count, body + total, sources, member.size)
        member.group.result = body + total
        release(member)
    if outcome != FAILED:
        unpack_bare(operands, count, member.group.result)
    return outcome != FAILED


@native
def _reduce_over(
    operand: Operand, target: int, sources: Words, count: int, start: int, nbytes: int, divisor: int
) -> None:
    """`target` may be one of the sources."""
    spare = stack(TILE_BYTES)
    for done in range(0, nbytes, TILE_BYTES):
        length = min(TILE_BYTES, nbytes - done)
        reduce_into(operand, spare, sources, count, start + done, length, divisor)
        copy_bytes(target + done, spare, length)


@native
def _part_start(stretch: _Stretch, index: int) -> int:
    return part_start(stretch.operand, stretch.nbytes, group_of(stretch.member).roster.count, index)


@native
def _send_parts(stretch: _Stretch) -> int:
    """Returns where the process's own reduction of the stretch lies, unless that is exact."""
    member, roster = stretch.member, group_of(stretch.member).roster
    local_count, own = member.local_count, stretch.local_sources[0] + stretch.start
    if local_count > 1 and not stretch.is_exact:
        own = stretch.send_buffer
        _reduce_over(
            stretch.operand,
            own,
            stretch.local_sources,
            local_count,
            stretch.start,
            stretch.nbytes,
            1,
        )
    for distance in range(1, roster.count):
        index = around(roster, roster.own + distance)
        start = _part_start(stretch, index)
        data, nbytes = own + start, _part_start(stretch, index + 1) - start
        if stretch.is_exact:
            data = stretch.send_buffer + local_count * start
            for peer in range(local_count):
                source = stretch.local_sources[peer] + stretch.start + start
                copy_bytes(data + peer * nbytes, source, nbytes)
            nbytes *= local_count
        isend(member, data, nbytes, leader_of(roster, index), BULK)
    return own


@native
def _reduce_own_part(stretch: _Stretch) -> bool:
    member, roster, sources = stretch.member, group_of(stretch.member).roster, stretch.sources
    start, leader = _part_start(stretch, roster.own), leader_of(roster, roster.own)
    nbytes, free = _part_start(stretch, roster.own + 1) - start, stretch.inbox
    for index in range(roster.count):
        senders = items_in(roster, index) if stretch.is_exact else 1
        if index != roster.own:
            irecv(member, free, senders * nbytes, leader_of(roster, index), leader, BULK)
        for place in range(senders):
            sources[roster.items[roster.starts[index] + place] if stretch.is_exact else index] = (
                free
            )
            free += nbytes
    own = _send_parts(stretch)
    if stretch.is_exact:
        for peer in range(member.local_count):
            sources[member.span.ranks[peer]] = stretch.local_sources[peer] + stretch.start + start
    else:
        sources[roster.own] = own + start
    if not wait(member, 0):
        return False
    result = stretch.operand.receive_buffer + stretch.start + start
    count = member.size if stretch.is_exact else roster.count
    _reduce_over(stretch.operand, result, sources, count, 0, nbytes, member.size)
    return True


@native
def _gather_parts(stretch: _Stretch) -> bool:
    member, roster = stretch.member, group_of(stretch.member).roster
    result, own_start = (
        stretch.operand.receive_buffer + stretch.start,
        _part_start(stretch, roster.own),
    )
    own_bytes, leader = (
        _part_start(stretch, roster.own + 1) - own_start,
        leader_of(roster, roster.own),
    )
    for distance in range(1, roster.count):
        index = around(roster, roster.own + distance)
        start = _part_start(stretch, index)
        nbytes = _part_start(stretch, index + 1) - start
        irecv(member, result + start, nbytes, leader_of(roster, index), leader, BULK)
        isend(member, result + own_start, own_bytes, leader_of(roster, index), BULK)
    return wait(member, 0)


@native
def _reduce_operand(
    member: Member, pool: Pool, operand: Operand, offset: int, is_exact: bool
) -> bool:
    """Into the operand's receive buffer. Its part lies `offset` into each local message."""
    task, processes, total = member.task, group_of(member).roster.count, result_bytes(operand)
    longest_part = max(STRETCH_BYTES // processes & -TILE_BYTES, LEAST_PART_BYTES)
    step = processes * longest_part
    longest_part = min(longest_part, part_start(operand, total, processes, 1))
    copies = member.local_count if is_exact else int(member.local_count > 1)
    stretch = _Stretch(stack(_Stretch.SIZE))
    stretch.member, stretch.operand, stretch.is_exact = member, operand, is_exact
    stretch.local_sources = Words(take(task, emptied(pool), WORD * member.local_count))
    stretch.sources = Words(take(task, pool, WORD * member.size))
    stretch.send_buffer = take(task, pool, copies * min(step, total))
    stretch.inbox = take(task, pool, (member.size if is_exact else processes) * longest_part)
    if is_aborted(task.launch):  # as it is if there was no memory
        return False
    for peer in range(member.local_count):
        stretch.local_sources[peer] = part_of(member, peer, offset).data
    for start in range(0, total, step):
        stretch.start, stretch.nbytes = start, min(step, total - start)
        if not (_reduce_own_part(stretch) and _gather_parts(stretch)):
            return False
    return True


@native
def _reduce_in_parts(member: Member, operands: Operand, count: int, total: int) -> bool:
    """The last local member reduces into its own receive buffers, and the others copy those."""
    body = pack_message(member, operands, count, 0, WITH_BUFFERS | IN_PLACE)
    outcome, offset = arrive(member) if body else FAILED, 0
    member.is_zero_copy = 1
    if outcome == LAST:
        # Up to the eager limit the bits are promised, and a joint op need not commute.
        may_regroup = group_of(member).is_in_rank_order or not is_records(operands)
        is_exact, pool = total <= EAGER_LIMIT or not may_regroup, group_pool(member)
        if not agree(member, pool):
            return False
        for index in range(count):
            if not _reduce_operand(member, pool, operands[index], offset, is_exact):
                return False
            offset += part_bytes(operands[index])
        member.group.result = member.local_rank
        release(member)
    elif outcome == RELEASED:
        for index in range(count):
            operand = operands[index]
            result = part_of(member, member.group.result, offset).receive_buffer
            copy_bytes(operand.receive_buffer, result, result_bytes(operand))
            offset += part_bytes(operand)
    return outcome != FAILED


@NETWORK.function
def all_reduce(member: Member, operands: Operand, count: int) -> bool:
    total = total_bytes(operands, count)
    if is_gathered(member, total):
        return end_whole_group_call(member, _reduce_gathered(member, operands, count, total))
    if not end_whole_group_call(member, _reduce_in_parts(member, operands, count, total)):
        return False
    unpack_results(operands, count)
    return True
