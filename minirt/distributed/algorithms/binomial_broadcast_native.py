"""pbroadcast and barrier between processes, in ceil(log2 n) steps.

Small operands spread with Bruck's algorithm, and large ones down a binomial tree.
"""

from minirt.collectives.communicator_native import NOBODY, Member, local_rank_of
from minirt.collectives.transport.limits import EAGER_LIMIT
from minirt.collectives.transport.packing_native import (
    part_bytes,
    part_of,
    result_bytes,
    sends_copies,
    total_bytes,
    unpack_into,
)
from minirt.collectives.transport.shared_memory_native import FAILED, LAST, arrive, release
from minirt.distributed.algorithms.bruck_native import (
    Piece,
    Pieces,
    append,
    clear,
    describe_eager,
    disseminate,
)
from minirt.distributed.algorithms.envelopes_native import end_whole_group_call, group_pool, take
from minirt.distributed.mpi.requests_native import BULK
from minirt.distributed.mpi.state_native import NETWORK, Pool, around, group_of, leader_of
from minirt.distributed.mpi.transport_native import irecv, isend, wait
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import stack
from minirt.native.operand_native import Operand
from minirt.native.strided_native import is_dense


@native
def _down_the_tree(
    member: Member, pool: Pool, operands: Operand, count: int, source: int, pieces: Piece
) -> bool:
    """The process `away` places from the root gets the data when the distance first exceeds half
    of that, and passes it on at each longer distance."""
    group = group_of(member)
    roster = group.roster
    away, distance = around(roster, roster.own - group.process_of[source]), 1
    while distance <= away:
        distance *= 2
    is_alone = member.local_count == 1 and not sends_copies(member)
    for index in range(count if away else 0):
        piece, target = pieces[index], operands[index].target
        is_direct = is_alone and is_dense(target)
        piece.data = target.data if is_direct else take(member.task, pool, piece.nbytes)
        if piece.data == 0 and not is_direct:
            return False
        parent = leader_of(roster, around(roster, roster.own - distance // 2))
        irecv(member, piece.data, piece.nbytes, parent, leader_of(roster, roster.own), BULK)
    if not wait(member, 0):
        return False
    while away + distance < roster.count:
        child = leader_of(roster, around(roster, roster.own + distance))
        for index in range(count):
            isend(member, pieces[index].data, pieces[index].nbytes, child, BULK)
        distance *= 2
    return wait(member, 0)


@native
def _speak_for_the_process(member: Member, operands: Operand, count: int, source: int) -> bool:
    """Leave a `Piece` for each operand as the group's result."""
    pool, travelling = group_pool(member), clear(Pieces(stack(Pieces.SIZE)))
    pieces = Piece(take(member.task, pool, count * Piece.SIZE) if pool.address else 0)
    if pieces.address == 0:
        return False
    root, offset = local_rank_of(member, source), 0
    is_eager = total_bytes(operands, count) <= EAGER_LIMIT
    for index in range(count):
        data = 0 if root == NOBODY else part_of(member, root, offset).data
        describe_eager(pieces[index], source, index, data, result_bytes(operands[index]))
        if root != NOBODY and is_eager:
            append(travelling, pieces[index])
        offset += part_bytes(operands[index])
    if not disseminate(member, pool, travelling):
        return False
    piece = travelling.first
    while piece.address:
        pieces[piece.operand].data = piece.data
        piece = piece.next
    if not is_eager and not _down_the_tree(member, pool, operands, count, source, pieces):
        return False
    member.group.result = pieces.address
    release(member)
    return True


@NETWORK.function
def broadcast(member: Member, operands: Operand, count: int, source: int) -> bool:
    outcome = arrive(member)
    succeeded = outcome != FAILED and (
        outcome != LAST or _speak_for_the_process(member, operands, count, source)
    )
    for index in range(count if succeeded else 0):
        unpack_into(operands[index].target, Piece(member.group.result)[index].data)
    return end_whole_group_call(member, succeeded)
