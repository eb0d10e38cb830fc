"""ppermute and halo_exchange with partners in other processes.

A member exchanges one envelope with each partner, also with one that it only sends to or only
hears from. What its side 0 sends arrives at the partner's side 1, and the other way round. A
partner on both sides gets an envelope from each, if one for both would be long.
"""

from minirt.collectives.algorithms.halo_native import view_halo, view_inner_layers
from minirt.collectives.communicator_native import NOBODY, Member, local_rank_of, mix
from minirt.collectives.transport.limits import EAGER_LIMIT
from minirt.collectives.transport.packing_native import (
    PLAIN,
    array_bytes,
    can_share,
    in_words,
    prepare_target,
    sends_copies,
    total_bytes,
    unpack_into,
)
from minirt.distributed.algorithms.envelopes_native import (
    Envelope,
    own_pool,
    receive_envelope,
    send_envelope,
    take,
)
from minirt.distributed.mpi.requests_native import BULK
from minirt.distributed.mpi.state_native import NETWORK, Pool, endpoint_of, neighbour_at
from minirt.distributed.mpi.transport_native import abandon, irecv, isend, wait
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import copy_bytes, stack
from minirt.native.language.structs import I32, WORD, Struct, Words, inline
from minirt.native.operand_native import Operand
from minirt.native.strided_native import SAME_DTYPE, is_dense, pack

# From 8 KiB, MPICH waits for a message's receiver, which takes longer than a second message.
_SHARED_ENVELOPE_LIMIT = 8000


class _Section(Struct):
    """Where an envelope has what one side sent: each operand's shape and, if eager, its data."""

    offset: I32
    is_eager: I32


class _Sections(Envelope):
    sections: _Section = inline(2 * _Section.SIZE)


class _Side(Struct):
    rank: int
    """NOBODY unless the partner is in another process."""
    outgoing: Operand
    """Null, or the operands whose sources are sent."""
    incoming: Operand
    """Null, or those whose targets are filled."""
    received: _Sections


class _Exchange(Struct):
    member: Member
    pool: Pool
    count: int
    """How many operands each side sends."""
    operands: Operand
    operand_count: int
    """With `operands`: those of both sides."""
    shares_envelope: bool
    """Whether side 0's envelope is also side 1's. The partner finds the same."""
    sides: _Side = inline(2 * _Side.SIZE)


@native
def _is_eager(exchange: _Exchange, side: _Side) -> bool:
    return total_bytes(side.outgoing, exchange.count) <= EAGER_LIMIT


@native
def _count_phase(member: Member, rank: int) -> None:
    neighbour_at(endpoint_of(member.task), member.entry.positions[rank]).phases += 1


@native
def _section_bytes(exchange: _Exchange, side: _Side) -> int:
    if side.outgoing.address == 0:
        return 0
    nbytes = total_bytes(side.outgoing, exchange.count) if _is_eager(exchange, side) else 0
    for index in range(exchange.count):
        nbytes += WORD * side.outgoing[index].source.ndim
    return nbytes


@native
def _send_envelope(exchange: _Exchange, first: int) -> bool:
    member, rank, nbytes = exchange.member, exchange.sides[first].rank, _Sections.SIZE
    stop = 2 if exchange.shares_envelope else first + 1
    for number in range(first, stop):
        nbytes += _section_bytes(exchange, exchange.sides[number])
    envelope = _Sections(take(member.task, exchange.pool, nbytes))
    if envelope.address == 0:
        return False
    free = envelope.address + _Sections.SIZE
    for number in range(first, stop):
        side, section = exchange.sides[number], envelope.sections[number]
        if side.outgoing.address == 0:
            continue
        section.offset, section.is_eager = free - envelope.address, _is_eager(exchange, side)
        for index in range(exchange.count):
            source = side.outgoing[index].source
            copy_bytes(free, source.shape.address, WORD * source.ndim)
            free += WORD * source.ndim
            if section.is_eager:
                pack(free, source, source.itemsize, SAME_DTYPE)
                free += in_words(array_bytes(source))
    send_envelope(member, envelope, nbytes, member.rank, rank)
    _count_phase(member, rank)
    return True


@native
def _send_bulk(exchange: _Exchange, number: int) -> bool:
    member, side = exchange.member, exchange.sides[number]
    first = (side.outgoing.address - exchange.operands.address) // Operand.SIZE
    for index in range(exchange.count):
        source = side.outgoing[index].source
        data = source.data
        if sends_copies(member) or not can_share(
            exchange.operands, exchange.operand_count, first + index, PLAIN
        ):
            data = take(member.task, exchange.pool, array_bytes(source))
            if data == 0:
                return False
            pack(data, source, source.itemsize, SAME_DTYPE)
        isend(member, data, array_bytes(source), side.rank, BULK + 1 - number)
    return True


@native
def _receive(exchange: _Exchange, number: int) -> bool:
    """Prepare the targets, and see that their receive buffers have their data or will get it."""
    member, side = exchange.member, exchange.sides[number]
    section = side.received.sections[1 - number]
    at = side.received.address + section.offset
    for index in range(exchange.count):
        operand = side.incoming[index]
        if not prepare_target(member, operand, Words(at)):
            return False
        at += WORD * operand.target.ndim
        nbytes, operand.receive_buffer = array_bytes(operand.target), at
        if section.is_eager:
            at += in_words(nbytes)
            continue
        operand.receive_buffer = operand.target.data
        if not is_dense(operand.target):
            operand.receive_buffer = take(member.task, exchange.pool, nbytes)
            if operand.receive_buffer == 0:
                return False
        irecv(member, operand.receive_buffer, nbytes, side.rank, member.rank, BULK + number)
    return True


@native
def _has_envelope(exchange: _Exchange, number: int) -> bool:
    return exchange.sides[number].rank != NOBODY and (number == 0 or not exchange.shares_envelope)


@NETWORK.function
def _sendrecv(exchange: _Exchange) -> bool:
    member, sides = exchange.member, exchange.sides
    for number in range(2):
        if _has_envelope(exchange, number) and not _send_envelope(exchange, number):
            return False
    for number in range(1, -1, -1):  # a partner's side 0 sends first
        if _has_envelope(exchange, number):
            envelope = receive_envelope(member, exchange.pool, sides[number].rank, member.rank)
            if envelope.address == 0:
                return False
            sides[number].received = _Sections(envelope.address)
    if exchange.shares_envelope:
        sides[1].received = sides[0].received
    for number in range(2):  # all that is sent is read or copied before anything is written
        side = sides[number]
        is_sent = side.rank != NOBODY and side.outgoing.address != 0
        if is_sent and not _is_eager(exchange, side) and not _send_bulk(exchange, number):
            return False
    for number in range(2):
        side = sides[number]
        if side.rank != NOBODY and side.incoming.address != 0 and not _receive(exchange, number):
            return False
        if _has_envelope(exchange, number):
            _count_phase(member, side.rank)
    if not wait(member, 0):
        return False
    for number in range(2):
        side = sides[number]
        for index in range(exchange.count if side.rank != NOBODY and side.incoming.address else 0):
            unpack_into(side.incoming[index].target, side.incoming[index].receive_buffer)
    return True


@native
def _start(exchange: _Exchange, member: Member, count: int, first: int, second: int) -> bool:
    """Returns whether either partner is in another process."""
    exchange.member, exchange.pool, exchange.count = member, own_pool(member), count
    exchange.sides[0].rank = first if local_rank_of(member, first) == NOBODY else NOBODY
    exchange.sides[1].rank = second if local_rank_of(member, second) == NOBODY else NOBODY
    exchange.shares_envelope = first == second
    return exchange.sides[0].rank != NOBODY or exchange.sides[1].rank != NOBODY


@native
def _finish(exchange: _Exchange) -> bool:
    if _sendrecv(exchange):
        return True
    abandon(exchange.member.task)
    return False


@NETWORK.function
def permute(member: Member, operands: Operand, count: int, source: int, target: int) -> bool:
    # Over a group, these cancel out only if each member has made as many calls as the next.
    group_id, following = member.entry.group_id, (member.rank + 1) % member.size
    endpoint_of(member.task).balance += mix(group_id, member.rank) - mix(group_id, following)
    exchange = _Exchange(stack(_Exchange.SIZE))
    if not _start(exchange, member, count, source, target):
        return True
    exchange.operands, exchange.operand_count = operands, count
    exchange.sides[0].outgoing, exchange.sides[0].incoming = Operand(0), operands
    exchange.sides[1].outgoing, exchange.sides[1].incoming = operands, Operand(0)
    return _finish(exchange)


@NETWORK.function
def halo_exchange(
    member: Member, operands: Operand, count: int, before: int, after: int, axis: int, width: int
) -> bool:
    exchange = _Exchange(stack(_Exchange.SIZE))
    if not _start(exchange, member, count, before, after):
        return True
    nbytes = 0
    for index in range(count):
        nbytes += 2 * (Operand.SIZE + WORD * operands[index].source.ndim)
    layers = Operand(take(member.task, exchange.pool, nbytes))
    if layers.address == 0:
        return False
    exchange.operands, exchange.operand_count, shape = layers, 2 * count, layers[2 * count].address
    for number in range(2):
        exchange.sides[number].outgoing = exchange.sides[number].incoming = layers[number * count]
        for index in range(count):
            block, operand = operands[index].source, layers[number * count + index]
            view_inner_layers(operand.source, Words(shape), block, axis, width, number)
            view_halo(operand.target, Words(shape), block, axis, width, number)
            operand.has_target, operand.convert = 1, SAME_DTYPE
            shape += WORD * block.ndim
    if 2 * _section_bytes(exchange, exchange.sides[0]) > _SHARED_ENVELOPE_LIMIT:
        exchange.shares_envelope = False
    return _finish(exchange)
