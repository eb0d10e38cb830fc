"""all_reduce between processes. Its bits depend neither on MPI nor on timing.

Small operands are gathered with Bruck's algorithm, and reduced left to right in each process. Large
ones take a pairwise reduce-scatter and all-gather: each process reduces one part of everyone's
data, in process order, and sends the result to all. Short operands travel together, so that the
hundred gradients of a network pay the latency once.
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
from minirt.distributed.mpi.state_native import NETWORK, Pool, around, group_of, items_in, leader_of
from minirt.distributed.mpi.transport_native import irecv, isend, wait
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import copy_bytes, stack
from minirt.native.language.structs import CACHE_LINE, WORD, Struct, Words
from minirt.native.operand_native import Operand

_MOST_MESSAGES = 2**16
"""In flight in each direction. MPICH ends the job when a process has about 260,000 requests."""


class _Stretch(Struct):
    """A stretch of one operand, whose parts the processes reduce."""

    earlier: "_Stretch"
    """Null, or another that is in flight with it."""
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
def _gather_bare(member: Member, pool: Pool, total: int) -> Words:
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
def reduce_gathered(
    member: Member, operands: Operand, count: int, total: int, is_scan: bool
) -> bool:
    """A whole all_reduce or exclusive_scan of small operands."""
    body = pack_bare(member, operands, count, total, total)
    outcome = arrive(member) if body else FAILED
    if outcome == LAST:
        pool = group_pool(member)
        sources = _gather_bare(member, pool, total) if pool.address else Words(0)
        if sources.address == 0:
            return end_whole_group_call(member, False)
        if not is_scan:
            reduce_bare(operands, count, body + total, sources, member.size)
        member.group.result = sources.address if is_scan else body + total
        release(member)
    if outcome != FAILED:
        if is_scan:
            reduce_bare(operands, count, body + total, Words(member.group.result), member.rank)
        unpack_bare(operands, count, body + total if is_scan else member.group.result)
    return end_whole_group_call(member, outcome != FAILED)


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
def _scatter_parts(stretch: _Stretch) -> None:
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


@native
def _reduce_and_share(stretch: _Stretch) -> None:
    member, roster = stretch.member, group_of(stretch.member).roster
    result, leader = stretch.operand.receive_buffer + stretch.start, leader_of(roster, roster.own)
    own = result + _part_start(stretch, roster.own)
    own_bytes = result + _part_start(stretch, roster.own + 1) - own
    count = member.size if stretch.is_exact else roster.count
    _reduce_over(stretch.operand, own, stretch.sources, count, 0, own_bytes, member.size)
    for distance in range(1, roster.count):
        index = around(roster, roster.own + distance)
        start = _part_start(stretch, index)
        nbytes = _part_start(stretch, index + 1) - start
        irecv(member, result + start, nbytes, leader_of(roster, index), leader, BULK)
        isend(member, own, own_bytes, leader_of(roster, index), BULK)


@native
def _complete(member: Member, stretch: _Stretch) -> bool:
    """For a stretch whose parts have been scattered, and the earlier ones."""
    if not wait(member, 0):
        return False
    while stretch.address:
        _reduce_and_share(stretch)
        stretch = stretch.earlier
    return wait(member, 0)


@native
def _make_room(stretch: _Stretch, pool: Pool, offset: int) -> bool:
    """The operand's part lies `offset` into each local message."""
    member, task = stretch.member, stretch.member.task
    processes, local_count = group_of(member).roster.count, member.local_count
    copies = local_count if stretch.is_exact else int(local_count > 1)
    senders = member.size if stretch.is_exact else processes
    stretch.local_sources = Words(take(task, pool, WORD * local_count))
    stretch.sources = Words(take(task, pool, WORD * member.size))
    stretch.send_buffer = take(task, pool, copies * stretch.nbytes)
    stretch.inbox = take(task, pool, senders * _part_start(stretch, 1))
    if is_aborted(task.launch):  # as it is if there was no memory
        return False
    for peer in range(local_count):
        stretch.local_sources[peer] = part_of(member, peer, offset).data
    return True


@native
def _reduce_operands(
    member: Member, pool: Pool, operands: Operand, count: int, is_exact: bool
) -> bool:
    """Into their receive buffers, with a bounded number of bytes and messages in flight."""
    processes, last = group_of(member).roster.count, _Stretch(0)
    step = processes * max(STRETCH_BYTES // processes & -TILE_BYTES, LEAST_PART_BYTES)
    offset = held = messages = 0
    for index in range(count):
        total = result_bytes(operands[index])
        for start in range(0, total, step):
            nbytes = min(step, total - start)
            if held + nbytes > step or messages >= _MOST_MESSAGES:
                if not _complete(member, last):
                    return False
                last, held, messages, pool = _Stretch(0), 0, 0, emptied(pool)
            stretch = _Stretch(take(member.task, pool, _Stretch.SIZE))
            if stretch.address == 0:
                return False
            stretch.earlier, stretch.member, stretch.operand = last, member, operands[index]
            stretch.is_exact, stretch.start, stretch.nbytes = is_exact, start, nbytes
            if not _make_room(stretch, pool, offset):
                return False
            _scatter_parts(stretch)
            last, held, messages = stretch, held + nbytes, messages + processes
        offset += part_bytes(operands[index])
    return _complete(member, last)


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
        if not (agree(member, pool) and _reduce_operands(member, pool, operands, count, is_exact)):
            return False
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
        return reduce_gathered(member, operands, count, total, False)
    if not end_whole_group_call(member, _reduce_in_parts(member, operands, count, total)):
        return False
    unpack_results(operands, count)
    return True
