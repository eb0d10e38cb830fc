"""exclusive_scan between processes, with the bits of one process.

Small operands are gathered with Bruck's algorithm. Large ones pass along the chain of members in
chunks: each adds its own to what the one before sent, so a process sends each byte once.
"""

from minirt.collectives.algorithms.reducing_native import TILE_BYTES, reduce_in_tiles
from minirt.collectives.communicator_native import NOBODY, Member, local_rank_of
from minirt.collectives.transport.limits import LEAST_CHUNK_BYTES, LONGEST_CHUNK_BYTES
from minirt.collectives.transport.packing_native import (
    WITH_BUFFERS,
    pack_message,
    part_bytes,
    part_of,
    result_bytes,
    total_bytes,
    unpack_results,
)
from minirt.collectives.transport.shared_memory_native import FAILED, LAST, arrive, release
from minirt.distributed.algorithms.all_reduce_native import agree, is_gathered, reduce_gathered
from minirt.distributed.algorithms.envelopes_native import (
    emptied,
    end_whole_group_call,
    group_pool,
    take,
)
from minirt.distributed.mpi.requests_native import BULK
from minirt.distributed.mpi.state_native import NETWORK, Pool, group_of, leader_of
from minirt.distributed.mpi.transport_native import irecv, isend, wait
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import stack
from minirt.native.language.structs import WORD, Words
from minirt.native.operand_native import Operand


@native
def _scan_chunk(
    member: Member, operand: Operand, offset: int, start: int, nbytes: int, spare: int
) -> bool:
    """Give each local member its result, and pass the next member's on."""
    group, pair = group_of(member), Words(stack(2 * WORD))
    leader = leader_of(group.roster, group.roster.own)
    for peer in range(member.local_count):
        rank, part = group.ranks[peer], part_of(member, peer, offset)
        result = part.receive_buffer + start
        if rank > 0 and local_rank_of(member, rank - 1) == NOBODY:
            irecv(member, result, nbytes, rank - 1, leader, BULK)
            if not wait(member, 0):
                return False
        pair[0], pair[1] = result if rank else part.data + start, part.data + start
        if rank + 1 < member.size and local_rank_of(member, rank + 1) != NOBODY:
            following = part_of(member, peer + 1, offset).receive_buffer + start
            reduce_in_tiles(operand, following, pair, 2 if rank else 1, 0, nbytes)
        elif rank + 1 < member.size:
            if rank:
                reduce_in_tiles(operand, spare, pair, 2, 0, nbytes)
            target = leader_of(group.roster, group.process_of[rank + 1])
            isend(member, spare if rank else pair[0], nbytes, target, BULK)
        if rank == 0:
            reduce_in_tiles(operand, result, pair, 0, 0, nbytes)
        if not wait(member, 0):
            return False
    return True


@native
def _scan_along_the_chain(member: Member, pool: Pool, operands: Operand, count: int) -> bool:
    offset = 0
    for index in range(count):
        operand, total = operands[index], result_bytes(operands[index])
        # With as many chunks as links, filling the pipeline at most doubles the time.
        chunk = (total // (group_of(member).roster.count - 1) + TILE_BYTES) & -TILE_BYTES
        chunk = min(max(chunk, LEAST_CHUNK_BYTES), LONGEST_CHUNK_BYTES)
        spare = take(member.task, emptied(pool), min(chunk, total))
        for start in range(0, total, chunk):
            nbytes = min(chunk, total - start)
            if spare == 0 or not _scan_chunk(member, operand, offset, start, nbytes, spare):
                return False
        offset += part_bytes(operand)
    return True


@NETWORK.function
def exclusive_scan(member: Member, operands: Operand, count: int) -> bool:
    total = total_bytes(operands, count)
    if is_gathered(member, total):
        return reduce_gathered(member, operands, count, total, True)
    outcome = arrive(member) if pack_message(member, operands, count, 0, WITH_BUFFERS) else FAILED
    member.is_zero_copy = 1  # the last to arrive writes to everyone's receive buffers
    if outcome == LAST:
        pool = group_pool(member)
        if agree(member, pool) and _scan_along_the_chain(member, pool, operands, count):
            release(member)
        else:
            outcome = FAILED
    if not end_whole_group_call(member, outcome != FAILED):
        return False
    unpack_results(operands, count)
    return True
