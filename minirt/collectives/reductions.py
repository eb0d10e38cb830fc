"""all_reduce, psum_scatter and exclusive_scan. All fold the members left to right."""

from minirt.collectives.messages import (
    FOLD,
    FOLD_IN_PLACE,
    land,
    message_bytes,
    offer,
    part_bytes,
    part_of,
    provide,
)
from minirt.collectives.operations import ALL_REDUCE, EXCLUSIVE_SCAN, NOT_GROUP_SIZED, PSUM_SCATTER
from minirt.collectives.rendezvous import (
    BROKEN,
    EVERYONE,
    LAST,
    SMALL_GROUP,
    WHOLE_GROUP,
    arrive,
    leave,
    meet,
    release,
    reserve,
    slot_of,
    take_turn,
)
from minirt.collectives.seats import (
    Seat,
    Slot,
    begin,
    note,
    note_operand,
    refuse,
    resolve_axis,
    share_start,
)
from minirt.native.functions import exported, native
from minirt.native.primitives import call, copy_bytes, divide, larger, smaller, stack, zero_bytes
from minirt.native.records import CACHE_LINE, WORD, Words
from minirt.native.sites import Operand
from minirt.native.views import (
    SHAPE_BYTES,
    cut_start,
    element_count,
    is_dense,
    pack,
    product,
    unpack,
)

# In one rendezvous, each member of a small group reads everything: up to this many bytes.
EVERYONE_FOLDS_LIMIT = 32 * 1024
# The last member of a large group folds for all, up to this many bytes from each.
LAST_FOLDS_LIMIT = 16 * 1024

_PIECE_BYTES = 8 * 1024  # stays in the first-level cache between the fold and the copies
_BODY_OFFSET = Slot.FIELDS["body"].offset


@native
def _result_bytes(operand: Operand) -> int:
    return element_count(operand.target) * operand.target.itemsize


@native
def _reduce_small(seat: Seat, operands: Operand, count: int, total: int) -> bool:
    """One rendezvous. The message is the bare data, followed by as much room for the result."""
    body = reserve(seat, 2 * total)
    if body == 0:
        return False
    offset = 0
    for index in range(count):
        operand = operands[index]
        pack(body + offset, operand.source, operand.target.itemsize, operand.convert)
        offset += message_bytes(operand)
    outcome = arrive(seat)
    if outcome == BROKEN:
        return leave(seat, False, EVERYONE)
    bodies = slot_of(seat, 0).address + _BODY_OFFSET
    is_small = seat.size <= SMALL_GROUP
    if is_small or outcome == LAST:
        offset = 0
        for index in range(count):
            operand = operands[index]
            is_direct = is_small and is_dense(operand.target)
            landing = operand.target.data if is_direct else body + total + offset
            call(
                operand.fold, landing, bodies, Seat.SIZE, seat.size, offset, _result_bytes(operand)
            )
            if is_small and not is_direct:
                unpack(operand.target, landing)
            offset += message_bytes(operand)
    if not is_small:
        if outcome == LAST:
            seat.group.result = body + total
            release(seat)
        result = seat.group.result
        for index in range(count):
            unpack(operands[index].target, result)
            result += message_bytes(operands[index])
    return True


@native
def _list_sources(seat: Seat, sources: Words, members: int, offset: int) -> None:
    for rank in range(members):
        sources[rank] = part_of(seat, rank, offset).data


@native
def _reduce_share(seat: Seat, operand: Operand, offset: int, sources: Words) -> None:
    nbytes = _result_bytes(operand)
    lines = divide(nbytes + CACHE_LINE - 1, CACHE_LINE)
    start = CACHE_LINE * cut_start(lines, seat.size, seat.rank)
    stop = smaller(CACHE_LINE * cut_start(lines, seat.size, seat.rank + 1), nbytes)
    _list_sources(seat, sources, seat.size, offset)
    is_in_place = operand.landing == sources[seat.rank]
    spare = stack(_PIECE_BYTES)
    while start < stop:
        length = smaller(_PIECE_BYTES, stop - start)
        piece = spare if is_in_place else operand.landing + start
        call(operand.fold, piece, sources.address, WORD, seat.size, start, length)
        for rank in range(seat.size):
            if is_in_place or rank != seat.rank:
                copy_bytes(part_of(seat, rank, offset).landing + start, piece, length)
        start += length


@exported
def reduce_large(seat: Seat, operands: Operand, count: int) -> bool:
    """Each member folds its share in place and writes it to all: 2 * nbytes of traffic for each."""
    offset = WORD * seat.size
    sources = Words(offer(seat, operands, count, offset, FOLD_IN_PLACE))
    if sources.address == 0:
        return False
    seat.is_lending = 1  # peers write to the landings, wherever those are
    met = meet(seat)
    if met:
        for index in range(count):
            _reduce_share(seat, operands[index], offset, sources)
            offset += part_bytes(operands[index])
    if not leave(seat, met, EVERYONE):
        return False
    land(operands, count)
    return True


@exported
def all_reduce(operands: Operand, count: int, label: int, op: int) -> bool:
    seat = begin(label, ALL_REDUCE)
    if seat.address == 0:
        return False
    note(seat, op)
    total = 0
    for index in range(count):
        operand = operands[index]
        note_operand(seat, operand, -1)
        if not provide(seat, operand, operand.source.shape):
            return False
        total += message_bytes(operand)
    take_turn(seat, WHOLE_GROUP)
    if seat.size <= SMALL_GROUP:
        is_small = total * seat.size <= EVERYONE_FOLDS_LIMIT
    else:
        is_small = total <= larger(LAST_FOLDS_LIMIT, CACHE_LINE * seat.size)
    if is_small:
        return _reduce_small(seat, operands, count, total)
    return reduce_large(seat, operands, count)


@native
def _fold_range(
    operand: Operand, target: int, sources: Words, members: int, start: int, nbytes: int
) -> None:
    done = 0
    while done < nbytes:
        length = smaller(_PIECE_BYTES, nbytes - done)
        call(operand.fold, target + done, sources.address, WORD, members, start + done, length)
        done += length


@native
def _provide_scattered(seat: Seat, operand: Operand, dim: int, tiled: bool) -> bool:
    source, shape = operand.source, Words(stack(SHAPE_BYTES))
    length = source.shape[dim]
    if not tiled and length != seat.size:
        return refuse(seat, NOT_GROUP_SIZED, dim, length, seat.size)
    for index in range(operand.target.ndim):
        shape[index] = source.shape[index + 1 if index >= dim and not tiled else index]
    if tiled:
        start = share_start(seat.member, seat.route, length, seat.rank)
        shape[dim] = share_start(seat.member, seat.route, length, seat.rank + 1) - start
    return provide(seat, operand, shape)


@native
def _fold_scattered(seat: Seat, operand: Operand, dim: int, sources: Words) -> None:
    shape = operand.source.shape
    inner = operand.target.itemsize * product(shape, dim + 1, operand.source.ndim)
    start = inner * share_start(seat.member, seat.route, shape[dim], seat.rank)
    nbytes = inner * share_start(seat.member, seat.route, shape[dim], seat.rank + 1) - start
    for row in range(product(shape, 0, dim)):
        offset = start + row * inner * shape[dim]
        _fold_range(operand, operand.landing + row * nbytes, sources, seat.size, offset, nbytes)


@exported
def psum_scatter(operands: Operand, count: int, label: int, axis: int, tiled: bool) -> bool:
    seat = begin(label, PSUM_SCATTER)
    if seat.address == 0:
        return False
    note(seat, axis)
    note(seat, tiled)
    for index in range(count):
        note_operand(seat, operands[index], -1)
        dim = resolve_axis(seat, axis, operands[index].source.ndim)
        if dim < 0 or not _provide_scattered(seat, operands[index], dim, tiled):
            return False
    take_turn(seat, WHOLE_GROUP)
    offset = WORD * seat.size
    sources = Words(offer(seat, operands, count, offset, FOLD))
    if sources.address == 0:
        return False
    met = meet(seat)
    if met:
        for index in range(count):
            operand = operands[index]
            _list_sources(seat, sources, seat.size, offset)
            _fold_scattered(seat, operand, resolve_axis(seat, axis, operand.source.ndim), sources)
            offset += part_bytes(operand)
        land(operands, count)
    return leave(seat, met, EVERYONE)


@exported
def exclusive_scan(operands: Operand, count: int, label: int) -> bool:
    seat = begin(label, EXCLUSIVE_SCAN)
    if seat.address == 0:
        return False
    for index in range(count):
        note_operand(seat, operands[index], -1)
        if not provide(seat, operands[index], operands[index].source.shape):
            return False
    take_turn(seat, WHOLE_GROUP)
    offset = WORD * seat.size
    sources = Words(offer(seat, operands, count, offset, FOLD))
    if sources.address == 0:
        return False
    met = meet(seat)
    if met:
        for index in range(count):
            operand = operands[index]
            if seat.rank == 0:
                zero_bytes(operand.landing, _result_bytes(operand))
            else:
                _list_sources(seat, sources, seat.rank, offset)
                _fold_range(operand, operand.landing, sources, seat.rank, 0, _result_bytes(operand))
            offset += part_bytes(operand)
        land(operands, count)
    return leave(seat, met, EVERYONE)
