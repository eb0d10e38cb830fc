"""An all-to-all among few partners: a member's time and memory do not grow with its group."""

from minirt.collectives.algorithms.broadcast_native import barrier
from minirt.collectives.algorithms.point_to_point_native import recv_from, send_to
from minirt.native.language.functions import exported, native
from minirt.native.language.intrinsics import copy_bytes, stack
from minirt.native.language.structs import WORD, Words
from minirt.native.operand_native import Operand
from minirt.native.strided_native import SHAPE_BYTES, StridedArray

_TAG = 2**62
"""Unlike any that a kernel would leave for a later one to receive."""
_CALL_BYTES = 3 * Operand.SIZE


@native
def _advance(piece: StridedArray, axis: int, length: int) -> None:
    piece.data += piece.shape[axis] * piece.strides[axis]
    piece.shape[axis] = length


@native
def _start(piece: StridedArray, shape: Words, axis: int) -> None:
    """Make a view of a whole array an empty piece at its start, with a shape of its own."""
    copy_bytes(shape.address, piece.shape.address, WORD * piece.ndim)
    piece.shape = shape
    shape[axis] = 0


@exported
def exchange(
    operands: Operand,
    count: int,
    key_index: int,
    split_axis: int,
    concat_axis: int,
    sends: Words,
    send_count: int,
    receives: Words,
    receive_count: int,
) -> bool:
    """For one operand with a target. Both tables have a rank and a length for each piece.

    The barrier keeps these messages from a kernel that still receives from any source, and keeps a
    member that only sends from running ahead in a loop.
    """
    if not barrier(operands, 0, key_index):
        return False
    call, shape = Operand(stack(_CALL_BYTES)), Words(stack(SHAPE_BYTES))
    copy_bytes(call.address, operands.address, Operand.SIZE)
    call[1].target.data = call[2].target.data = stack(WORD)  # for the source and the tag
    _start(call.source, shape, split_axis)
    for index in range(send_count):
        _advance(call.source, split_axis, sends[2 * index + 1])
        if not send_to(call, 1, key_index, sends[2 * index], _TAG):
            return False
    _start(call.target, shape, concat_axis)
    for index in range(receive_count):
        _advance(call.target, concat_axis, receives[2 * index + 1])
        if not recv_from(call, 3, key_index, receives[2 * index], _TAG):
            return False
    return True
