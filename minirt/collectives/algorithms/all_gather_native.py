"""all_gather, all_to_all and ragged_all_to_all. Each member copies the pieces meant for it."""

from minirt.collectives.communicator_native import (
    EVERYONE,
    Member,
    begin,
    log_operand,
    log_word,
    refuse,
    resolve_axis,
    share_length,
    share_start,
)
from minirt.collectives.ops import (
    ALL_GATHER,
    ALL_TO_ALL,
    NOT_GROUP_SIZED,
    RAGGED_ALL_TO_ALL,
    WRONG_COUNT,
    WRONG_COUNT_OF_COUNTS,
    WRONG_TOTAL,
)
from minirt.collectives.transport.packing_native import (
    PLAIN,
    pack_message,
    part_bytes,
    part_of,
    prepare_target,
    shape_of,
    view_part,
)
from minirt.collectives.transport.shared_memory_native import (
    WHOLE_GROUP,
    leave,
    mailbox_of,
    next_mailbox,
    rendezvous,
)
from minirt.collectives.transport.spanning_native import (
    BY_COUNTS,
    EVENLY,
    WHOLE,
    Division,
    divided,
    spanning,
)
from minirt.native.language.functions import CompilationUnit, exported, native
from minirt.native.language.intrinsics import stack
from minirt.native.language.structs import WORD, Words
from minirt.native.operand_native import Operand
from minirt.native.strided_native import SAME_DTYPE, SHAPE_BYTES, StridedArray, copy_box

_JOINING = CompilationUnit()


@native
def split_dim(division: Division, operand: Operand) -> int:
    """-1 if the operand is not split. The axes must have been checked."""
    if division.kind == WHOLE:
        return -1
    return division.split_axis + (operand.source.ndim if division.split_axis < 0 else 0)


@native
def concat_dim(division: Division, operand: Operand) -> int:
    return division.concat_axis + (operand.target.ndim if division.concat_axis < 0 else 0)


@native
def item(vector: StridedArray, index: int) -> Words:
    """The address of one int64 of a vector."""
    return Words(vector.data + index * vector.strides[0])


@native
def _stacked_dim(dim: int, split: int, concat: int) -> int:
    """Where `dim` ends up once `split` is removed and `concat` inserted."""
    if split >= 0 and dim > split:
        dim -= 1
    return dim + 1 if dim >= concat else dim


@native
def prepare_joined(member: Member, operand: Operand, division: Division, length: int) -> bool:
    """Prepare the target for pieces whose lengths add up to `length`, if they are tiled."""
    source, shape = operand.source, Words(stack(SHAPE_BYTES))
    split, concat = split_dim(division, operand), concat_dim(division, operand)
    for dim in range(source.ndim):
        if not division.is_tiled:
            if dim != split:
                shape[_stacked_dim(dim, split, concat)] = source.shape[dim]
        elif dim == split:
            shape[dim] = share_length(member.entry, source.shape[dim], member.rank)
        else:
            shape[dim] = source.shape[dim]
    shape[concat] = length if division.is_tiled else member.size
    return prepare_target(member, operand, shape)


@native
def _view_piece(
    member: Member,
    piece: StridedArray,
    shape: Words,
    operand: Operand,
    division: Division,
    rank: int,
    offset: int,
) -> None:
    """Make `piece`, whose shape goes into `shape`, the part of `rank`'s operand meant for us."""
    view_part(piece, part_of(member, rank, offset), operand)
    split = split_dim(division, operand)
    if split < 0:
        return
    for dim in range(piece.ndim):
        shape[dim] = piece.shape[dim]
    piece.shape = shape
    if division.kind == BY_COUNTS:
        starts = Words(mailbox_of(member, rank).body)
        start, stop = starts[member.rank], starts[member.rank + 1]
    else:
        start = share_start(member.entry, shape[split], member.rank)
        stop = share_start(member.entry, shape[split], member.rank + 1)
    piece.data += start * piece.strides[split]
    shape[split] = stop - start


@native
def _join(member: Member, operand: Operand, division: Division, offset: int) -> bool:
    """Lay all members' pieces side by side along a dimension that is new unless they are tiled."""
    target = operand.target
    split, concat = split_dim(division, operand), concat_dim(division, operand)
    piece, piece_shape = StridedArray(stack(StridedArray.SIZE)), Words(stack(SHAPE_BYTES))
    piece.strides = Words(stack(SHAPE_BYTES))
    length = 0
    for rank in range(member.size if division.is_tiled else 0):
        if split < 0:
            piece.shape = shape_of(part_of(member, rank, offset))
        else:
            _view_piece(member, piece, piece_shape, operand, division, rank, offset)
        length += piece.shape[concat]
    if not prepare_joined(member, operand, division, length):
        return False
    strides = target.strides
    if not division.is_tiled:
        strides = Words(stack(SHAPE_BYTES))
        for dim in range(operand.source.ndim):
            strides[dim] = 0 if dim == split else target.strides[_stacked_dim(dim, split, concat)]
    position = target.data
    for rank in range(member.size):
        _view_piece(member, piece, piece_shape, operand, division, rank, offset)
        copy_box(position, strides, piece, SAME_DTYPE)
        position += target.strides[concat] * (piece.shape[concat] if division.is_tiled else 1)
    return True


@native
def _join_all(
    member: Member, operands: Operand, count: int, division: Division, offset: int
) -> bool:
    """From the rendezvous to `leave`. The first operand's part lies `offset` into each message."""
    succeeded = rendezvous(member)
    for index in range(count):
        succeeded = succeeded and _join(member, operands[index], division, offset)
        offset += part_bytes(operands[index])
    return leave(member, succeeded, EVERYONE)


@native
def _redistribute(member: Member, operands: Operand, count: int, division: Division) -> bool:
    log_word(member, division.concat_axis)
    log_word(member, division.is_tiled)
    for index in range(count):
        source = operands[index].source
        concat = resolve_axis(member, division.concat_axis, operands[index].target.ndim)
        split = (
            resolve_axis(member, division.split_axis, source.ndim) if division.kind == EVENLY else 0
        )
        if concat < 0 or split < 0:
            return False
        if division.kind == EVENLY and not division.is_tiled and source.shape[split] != member.size:
            return refuse(member, NOT_GROUP_SIZED, split, source.shape[split], member.size)
        log_operand(member, operands[index], concat if division.is_tiled else -1)
    next_mailbox(member, WHOLE_GROUP)
    if member.span.address:
        return spanning(member).redistribute(member, operands, count, division)
    if pack_message(member, operands, count, 0, PLAIN) == 0:
        return False
    return _join_all(member, operands, count, division, 0)


@_JOINING.function
def all_gather(operands: Operand, count: int, key_index: int, axis: int, tiled: bool) -> bool:
    member = begin(key_index, ALL_GATHER)
    division = divided(stack(Division.SIZE), WHOLE, 0, axis, tiled)
    return member.address != 0 and _redistribute(member, operands, count, division)


@_JOINING.function
def all_to_all(
    operands: Operand, count: int, key_index: int, split_axis: int, concat_axis: int, tiled: bool
) -> bool:
    member = begin(key_index, ALL_TO_ALL)
    if member.address == 0:
        return False
    division = divided(stack(Division.SIZE), EVENLY, split_axis, concat_axis, tiled)
    log_word(member, split_axis)
    return _redistribute(member, operands, count, division)


@native
def _check_counts(member: Member, counts: StridedArray, rows: int) -> bool:
    if counts.shape[0] != member.size:
        return refuse(member, WRONG_COUNT_OF_COUNTS, counts.shape[0], member.size, 0)
    left = rows
    for rank in range(member.size):
        taken = item(counts, rank)[0]
        if taken < 0 or taken > left:
            return refuse(member, WRONG_COUNT, rank, taken, left)
        left -= taken
    return left == 0 or refuse(member, WRONG_TOTAL, rows - left, rows, 0)


@exported
def ragged_all_to_all(operands: Operand, count: int, key_index: int, counts: StridedArray) -> bool:
    """The last operand is only a target, for the counts received."""
    member = begin(key_index, RAGGED_ALL_TO_ALL)
    if member.address == 0:
        return False
    division = divided(stack(Division.SIZE), BY_COUNTS, 0, 0, True)
    division.counts = counts
    count -= 1
    for index in range(count):
        log_operand(member, operands[index], 0)
        if not _check_counts(member, counts, operands[index].source.shape[0]):
            return False
    if not prepare_target(member, operands[count], counts.shape):
        return False
    next_mailbox(member, WHOLE_GROUP)
    if member.span.address:
        return spanning(member).redistribute(member, operands, count, division)
    offset = WORD * (member.size + 1)
    starts = Words(pack_message(member, operands, count, offset, PLAIN))
    if starts.address == 0:
        return False
    starts[0] = 0
    for rank in range(member.size):
        starts[rank + 1] = starts[rank] + item(counts, rank)[0]
    if not _join_all(member, operands, count, division, offset):
        return False
    for rank in range(member.size):
        starts = Words(mailbox_of(member, rank).body)
        item(operands[count].target, rank)[0] = starts[member.rank + 1] - starts[member.rank]
    return True
