"""all_gather, all_to_all, ragged_all_to_all and psum_scatter between processes.

Each member cuts its operands into pieces, and leaves out the empty ones. Small pieces travel with
Bruck's algorithm. Of a large one only the description does, and then the data goes straight from
its source's process to its target's, so each byte is sent once to each process that needs it.
"""

from minirt.collectives.algorithms.all_gather_native import (
    concat_dim,
    item,
    prepare_joined,
    split_dim,
)
from minirt.collectives.algorithms.reducing_native import reduce_in_tiles
from minirt.collectives.communicator_native import (
    EVERYONE,
    NOBODY,
    Member,
    local_rank_of,
    share_start,
)
from minirt.collectives.transport.limits import EAGER_LIMIT
from minirt.collectives.transport.packing_native import (
    PLAIN,
    array_bytes,
    can_share,
    in_words,
    message_bytes,
    result_bytes,
    sends_copies,
    total_bytes,
    unpack_into,
    view_slice,
)
from minirt.collectives.transport.shared_memory_native import (
    FAILED,
    LAST,
    arrive,
    mailbox_of,
    release,
    reserve,
)
from minirt.collectives.transport.spanning_native import BY_COUNTS, WHOLE, Division
from minirt.distributed.algorithms.bruck_native import Piece, Pieces, append, clear, disseminate
from minirt.distributed.algorithms.envelopes_native import (
    end_whole_group_call,
    group_pool,
    own_pool,
    take,
)
from minirt.distributed.mpi.requests_native import BULK
from minirt.distributed.mpi.state_native import NETWORK, Pool, around, group_of, leader_of
from minirt.distributed.mpi.transport_native import irecv, isend, wait
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import stack, zero_bytes
from minirt.native.language.structs import WORD, Struct, Words
from minirt.native.operand_native import Operand
from minirt.native.strided_native import (
    SHAPE_BYTES,
    StridedArray,
    element_count,
    is_dense,
    pack,
    product,
)

_TINY_BYTES = 256
"""A piece this short is not worth a message of its own, however large its operand is."""


class _Exchange(Struct):
    """One member's call."""

    member: Member
    operands: Operand
    count: int
    division: Division
    joins: int
    """Whether the pieces that arrive are laid side by side. If not, they are reduced."""
    pool: Pool
    arrived: Words
    """The address of the `Piece` for this member, or 0: by operand, and then by source."""
    free: int
    """The next unused byte of the member's message."""


@native
def _may_share(exchange: _Exchange, index: int, is_eager: bool) -> bool:
    """Whether the operand's pieces can be sent, and read by peers, from where they lie."""
    member, operand = exchange.member, exchange.operands[index]
    is_worth_it = member.local_count == 1 if is_eager else not sends_copies(member)
    rows = product(operand.source.shape, 0, split_dim(exchange.division, operand))
    return is_worth_it and rows == 1 and can_share(exchange.operands, exchange.count, index, PLAIN)


@native
def _add_piece(
    exchange: _Exchange, index: int, view: StridedArray, target: int, is_shared: bool
) -> Piece:
    """Null if it would add nothing to the result, not even to its shape."""
    member, operand, division = exchange.member, exchange.operands[index], exchange.division
    nbytes = element_count(view) * operand.target.itemsize
    length = view.shape[concat_dim(division, operand)] if division.is_tiled else int(nbytes > 0)
    if length == 0:
        return Piece(0)
    piece = Piece(exchange.free)
    exchange.free += Piece.SIZE
    piece.data, piece.nbytes, piece.length = view.data, nbytes, length
    piece.source, piece.target, piece.operand = member.rank, target, index
    if not is_shared:
        piece.data = exchange.free
        exchange.free += in_words(nbytes)
        pack(piece.data, view, operand.target.itemsize, operand.convert)
    append(Pieces(mailbox_of(member, member.local_rank).body), piece)
    return piece


@native
def _cut_operand(exchange: _Exchange, index: int, is_eager: bool) -> None:
    member, division, source = exchange.member, exchange.division, exchange.operands[index].source
    split = split_dim(division, exchange.operands[index])
    is_shared = _may_share(exchange, index, is_eager)
    member.is_zero_copy |= is_shared
    view, shape = StridedArray(stack(StridedArray.SIZE)), Words(stack(SHAPE_BYTES))
    # Each member starts with another target, so that they do not all send to one at first.
    start = 0
    for rank in range(member.rank if division.kind == BY_COUNTS else 0):
        start += item(division.counts, rank)[0]
    for turn in range(1 if division.kind == WHOLE else member.size):
        target = member.rank + turn - (member.size if member.rank + turn >= member.size else 0)
        if division.kind == WHOLE:
            piece = _add_piece(exchange, index, source, EVERYONE, is_shared)
        else:
            if division.kind == BY_COUNTS:
                start, length = start if target else 0, item(division.counts, target)[0]
            else:
                start = share_start(member.entry, source.shape[split], target)
                length = share_start(member.entry, source.shape[split], target + 1) - start
            if length == 0 and division.kind == BY_COUNTS:
                continue
            view_slice(view, shape, source, split, start, length)
            piece = _add_piece(exchange, index, view, target, is_shared)
            start += length
        if piece.address:
            piece.is_eager = is_eager or piece.nbytes <= _TINY_BYTES


@native
def _cut_operands(exchange: _Exchange) -> bool:
    """Write the member's message: a `Pieces`, and then each piece with its data, if copied."""
    member, division = exchange.member, exchange.division
    is_eager = total_bytes(exchange.operands, exchange.count) <= EAGER_LIMIT
    targets = 1 if division.kind == WHOLE else member.size
    for rank in range(member.size if division.kind == BY_COUNTS else 0):
        targets -= item(division.counts, rank)[0] == 0
    nbytes = Pieces.SIZE + exchange.count * targets * (Piece.SIZE + WORD)
    for index in range(exchange.count):
        if not _may_share(exchange, index, is_eager):
            nbytes += message_bytes(exchange.operands[index])
    body = reserve(member, nbytes)
    if body == 0:
        return False
    member.message_bytes = 0  # no other core reads most of it, so there is nothing to take back
    exchange.free = clear(Pieces(body)).address + Pieces.SIZE
    for index in range(exchange.count):
        _cut_operand(exchange, index, is_eager)
    return True


@native
def _arrived(exchange: _Exchange, index: int, source: int) -> Piece:
    return Piece(exchange.arrived[index * exchange.member.size + source])


@native
def _sort_and_prepare(exchange: _Exchange, piece: Piece) -> bool:
    """Find this member's pieces in a list, and then prepare the targets for them."""
    member = exchange.member
    nbytes = WORD * exchange.count * member.size
    exchange.arrived = Words(take(member.task, exchange.pool, nbytes))
    if exchange.arrived.address == 0:
        return False
    zero_bytes(exchange.arrived.address, nbytes)
    while piece.address:
        if piece.target == member.rank or piece.target == EVERYONE:
            exchange.arrived[piece.operand * member.size + piece.source] = piece.address
        piece = piece.next
    for index in range(exchange.count if exchange.joins else 0):
        length = 0
        for source in range(member.size):
            piece = _arrived(exchange, index, source)
            length += piece.length if piece.address else 0
        if not prepare_joined(member, exchange.operands[index], exchange.division, length):
            return False
    return True


@native
def _join(exchange: _Exchange, is_placing: bool) -> None:
    """Copy each piece to its place. Or, before they come, have bulk pieces received there."""
    place, shape = StridedArray(stack(StridedArray.SIZE)), Words(stack(SHAPE_BYTES))
    for index in range(exchange.count):
        operand, start = exchange.operands[index], 0
        concat = concat_dim(exchange.division, operand)
        for source in range(exchange.member.size):
            piece = _arrived(exchange, index, source)
            if piece.address == 0:
                continue
            view_slice(place, shape, operand.target, concat, start, piece.length)
            start += piece.length
            if not is_placing:
                unpack_into(place, piece.data)
            elif piece.data == 0 and is_dense(place):
                piece.data = place.data


@native
def _transfer_bulk(member: Member, pool: Pool, pieces: Pieces) -> bool:
    group, piece = group_of(member), pieces.first
    roster = group.roster
    while piece.address:
        source = group.process_of[piece.source]
        target = roster.own if piece.target == EVERYONE else group.process_of[piece.target]
        if piece.is_eager:
            pass
        elif source != roster.own:
            if target == roster.own:
                piece.data = piece.data or take(member.task, pool, piece.nbytes)
                if piece.data == 0:
                    return False
                irecv(
                    member, piece.data, piece.nbytes, piece.source, leader_of(roster, target), BULK
                )
        elif piece.target == EVERYONE:
            for distance in range(1, roster.count):
                leader = leader_of(roster, around(roster, roster.own + distance))
                isend(member, piece.data, piece.nbytes, leader, BULK)
        elif target != roster.own:
            isend(member, piece.data, piece.nbytes, leader_of(roster, target), BULK)
        piece = piece.next
    return wait(member, 0)


@native
def _hand_out(member: Member, pool: Pool, pieces: Pieces, is_for_everyone: bool) -> bool:
    """Leave a `Pieces` for each local member, or one for all, as the group's result."""
    count = 1 if is_for_everyone else member.local_count
    lists = Pieces(take(member.task, pool, count * Pieces.SIZE))
    if lists.address == 0:
        return False
    zero_bytes(lists.address, count * Pieces.SIZE)
    piece = pieces.first
    while piece.address:
        following = piece.next
        receiver = 0 if is_for_everyone else local_rank_of(member, piece.target)
        if receiver != NOBODY:
            append(lists[receiver], piece)
        piece = following
    member.group.result = lists.address
    return True


@native
def _speak_for_the_process(exchange: _Exchange) -> bool:
    member, pieces = exchange.member, clear(Pieces(stack(Pieces.SIZE)))
    pool, is_for_everyone = group_pool(member), exchange.division.kind == WHOLE
    for peer in range(member.local_count):
        piece = Pieces(mailbox_of(member, peer).body).first
        while piece.address:
            following = piece.next
            append(pieces, piece)
            piece = following
    if pool.address == 0 or not disseminate(member, pool, pieces):
        return False
    if not _sort_and_prepare(exchange, pieces.first):
        return False
    if exchange.joins and (member.local_count == 1 or not is_for_everyone):
        _join(exchange, True)
    if not _transfer_bulk(member, pool, pieces):
        return False
    if member.local_count > 1 and not _hand_out(member, pool, pieces, is_for_everyone):
        return False
    release(member)
    return True


@NETWORK.function
def _exchange(
    exchange: _Exchange,
    member: Member,
    operands: Operand,
    count: int,
    division: Division,
    joins: bool,
) -> bool:
    """After this, `exchange.arrived` has the member's pieces, with their data."""
    exchange.member, exchange.operands, exchange.count = member, operands, count
    exchange.division, exchange.joins, exchange.pool = division, joins, own_pool(member)
    outcome = arrive(member) if _cut_operands(exchange) else FAILED
    if outcome == LAST:
        return _speak_for_the_process(exchange)
    if outcome == FAILED:
        return False
    own = Pieces(member.group.result)[0 if division.kind == WHOLE else member.local_rank]
    return _sort_and_prepare(exchange, own.first)


@NETWORK.function
def redistribute(member: Member, operands: Operand, count: int, division: Division) -> bool:
    exchange = _Exchange(stack(_Exchange.SIZE))
    succeeded = _exchange(exchange, member, operands, count, division, True)
    if succeeded:
        _join(exchange, False)
    if not end_whole_group_call(member, succeeded):
        return False
    for source in range(member.size if division.kind == BY_COUNTS else 0):
        piece = _arrived(exchange, 0, source)
        item(operands[count].target, source)[0] = piece.length if piece.address else 0
    return True


@native
def _reduce_pieces(exchange: _Exchange, index: int) -> bool:
    member, operand = exchange.member, exchange.operands[index]
    nbytes, result = result_bytes(operand), operand.target.data
    if nbytes == 0:
        return True
    if not is_dense(operand.target):
        result = take(member.task, exchange.pool, array_bytes(operand.target))
        if result == 0:
            return False
    sources = Words(exchange.arrived.address + WORD * index * member.size)
    for source in range(member.size):
        sources[source] = Piece(sources[source]).data
    reduce_in_tiles(operand, result, sources, member.size, 0, nbytes)
    unpack_into(operand.target, result)
    return True


@NETWORK.function
def reduce_scatter(member: Member, operands: Operand, count: int, division: Division) -> bool:
    """The pieces are sent as they are, so that the bits are those of one process."""
    exchange = _Exchange(stack(_Exchange.SIZE))
    succeeded = _exchange(exchange, member, operands, count, division, False)
    for index in range(count):
        succeeded = succeeded and _reduce_pieces(exchange, index)
    return end_whole_group_call(member, succeeded)
