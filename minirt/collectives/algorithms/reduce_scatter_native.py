"""psum_scatter: each member reduces its own block of everyone's operand, left to right."""

from minirt.collectives.algorithms.reducing_native import (
    Algorithm,
    Reducer,
    reduce_in_tiles,
    reduce_messages,
    run_reduction,
)
from minirt.collectives.communicator_native import (
    Member,
    begin,
    log_operand,
    log_word,
    refuse,
    resolve_axis,
    share_length,
    share_start,
)
from minirt.collectives.ops import NOT_GROUP_SIZED, PSUM_SCATTER
from minirt.collectives.transport.packing_native import PLAIN, prepare_target
from minirt.collectives.transport.spanning_native import EVENLY, Division, divided, spanning
from minirt.native.language.functions import exported, native
from minirt.native.language.intrinsics import stack
from minirt.native.language.structs import Words
from minirt.native.operand_native import Operand
from minirt.native.strided_native import SHAPE_BYTES, product


@native
def _prepare_block(member: Member, operand: Operand, dim: int, tiled: bool) -> bool:
    source, shape = operand.source, Words(stack(SHAPE_BYTES))
    length = source.shape[dim]
    if not tiled and length != member.size:
        return refuse(member, NOT_GROUP_SIZED, dim, length, member.size)
    for index in range(operand.target.ndim):
        shape[index] = source.shape[index + 1 if index >= dim and not tiled else index]
    if tiled:
        shape[dim] = share_length(member.entry, length, member.rank)
    return prepare_target(member, operand, shape)


@native
def _reduce_block(member: Member, operand: Operand, sources: Words, part: int, axis: int) -> None:
    shape, dim = operand.source.shape, resolve_axis(member, axis, operand.source.ndim)
    inner = operand.target.itemsize * product(shape, dim + 1, operand.source.ndim)
    start = inner * share_start(member.entry, shape[dim], member.rank)
    nbytes = inner * share_length(member.entry, shape[dim], member.rank)
    for row in range(product(shape, 0, dim)):
        target, offset = operand.receive_buffer + row * nbytes, start + row * inner * shape[dim]
        reduce_in_tiles(operand, target, sources, member.size, offset, nbytes)


@native
def _reduce_scatter(member: Member, operands: Operand, count: int, axis: int) -> bool:
    if member.span.address:
        division = divided(stack(Division.SIZE), EVENLY, axis, 0, False)
        return spanning(member).reduce_scatter(member, operands, count, division)
    reducer = Reducer.of(_reduce_block)
    return reduce_messages(reducer, member, operands, count, member.size, PLAIN, axis)


@exported
def psum_scatter(
    operands: Operand, count: int, key_index: int, axis: int, tiled: bool, op: int
) -> bool:
    member = begin(key_index, PSUM_SCATTER)
    if member.address == 0:
        return False
    log_word(member, axis)
    log_word(member, tiled)
    log_word(member, op)
    for index in range(count):
        log_operand(member, operands[index], -1)
        dim = resolve_axis(member, axis, operands[index].source.ndim)
        if dim < 0 or not _prepare_block(member, operands[index], dim, tiled):
            return False
    return run_reduction(Algorithm.of(_reduce_scatter), member, operands, count, op, axis)
