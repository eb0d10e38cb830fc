"""The built-in program that copies an array from one grid of blocks to another.

It runs on the target devices only. Each works out the array's shape from the source cells, then
its own box, and copies what every source block holds of that box.
"""

from collections.abc import Sequence

from minirt.devices.cells import Cell, reserve_data, set_shape, share_block
from minirt.devices.handover import result_cell
from minirt.devices.heap import OWNED, Block
from minirt.devices.launch import Member, out_of_memory
from minirt.devices.plan import Blueprint
from minirt.native.functions import exported, native
from minirt.native.primitives import larger, smaller, stack
from minirt.native.records import WORD, Record, Words
from minirt.native.value_types import ValueType
from minirt.native.views import SHAPE_BYTES, View, copy_box, cut_start, product


class _Routes(Record):
    """Word offsets, from this record, of the tables that follow it."""

    counts: int
    """The number of source blocks along each dimension."""
    holders: int
    """The source position that holds each block, in row-major order."""
    cuts: int
    """For each target position and dimension, the offset of a cut."""


# A cut is a count and that many (parts, index) pairs, to apply in turn; or GIVEN, and the index in
# the second argument of the start, which the stop follows.
GIVEN = -1


@native
def _table(member: Member, offset: int) -> Words:
    return Words(member.launch.plan.routes.address + WORD * offset)


@native
def _source_block(member: Member, block: int) -> Cell:
    holders = _table(member, _Routes(member.launch.plan.routes.address).holders)
    return Cell(member.launch.inputs[0].cells[holders[block]])


@native
def _find_box(member: Member, ndim: int, starts: Words, lengths: Words) -> None:
    routes = _Routes(member.launch.plan.routes.address)
    counts = _table(member, routes.counts)
    for dim in range(ndim):
        cut = _table(member, _table(member, routes.cuts)[member.position * ndim + dim])
        start, length = 0, 0
        if cut[0] == GIVEN:
            edges = Words(View(member.arguments[1]).data)
            start, length = edges[cut[1]], edges[cut[1] + 1] - edges[cut[1]]
        else:
            for index in range(counts[dim]):
                length += _source_block(member, index * product(counts, dim + 1, ndim)).shape[dim]
            for level in range(cut[0]):
                parts, part = cut[1 + 2 * level], cut[2 + 2 * level]
                start += cut_start(length, parts, part)
                length = cut_start(length, parts, part + 1) - cut_start(length, parts, part)
        starts[dim] = start
        lengths[dim] = length


@native
def _copy_overlap(
    member: Member, target: Cell, starts: Words, nbytes: int, source: Cell, corner: Words
) -> bool:
    """Copy what `source`, which starts at `corner`, has of the target's box."""
    overlap = View(stack(View.SIZE))
    overlap.shape = Words(stack(SHAPE_BYTES))
    overlap.data, overlap.strides = source.data, source.strides
    overlap.ndim, overlap.itemsize = source.ndim, source.itemsize
    offset = 0
    for dim in range(source.ndim):
        start = larger(starts[dim], corner[dim])
        stop = smaller(starts[dim] + target.shape[dim], corner[dim] + source.shape[dim])
        if stop <= start:
            return True
        overlap.shape[dim] = stop - start
        overlap.data += (start - corner[dim]) * source.strides[dim]
        offset += (start - starts[dim]) * target.strides[dim]
    if target.data == 0:
        is_same = (
            source.nbytes == nbytes
            and product(overlap.shape, 0, source.ndim) * source.itemsize == nbytes
        )
        if is_same and source.owner != 0 and Block(source.owner).origin == OWNED:
            return share_block(target, Block(source.owner))
        if not reserve_data(target, nbytes):
            return False
    copy_box(target.data + offset, target.strides, overlap, 0)
    return True


@exported
def _redistribute(member: Member, arguments: Words, exception_slot: int) -> int:
    target = result_cell(member, 0)
    ndim = target.ndim
    starts, lengths = Words(stack(SHAPE_BYTES)), Words(stack(SHAPE_BYTES))
    _find_box(member, ndim, starts, lengths)
    nbytes = set_shape(target, lengths)
    counts = _table(member, _Routes(member.launch.plan.routes.address).counts)
    index, corner = Words(stack(SHAPE_BYTES)), Words(stack(SHAPE_BYTES))
    for dim in range(ndim):
        index[dim] = corner[dim] = 0
    has_memory = nbytes != 0 or reserve_data(target, 0)
    for block in range(product(counts, 0, ndim) if nbytes else 0):
        source = _source_block(member, block)
        has_memory = has_memory and _copy_overlap(member, target, starts, nbytes, source, corner)
        dim = ndim - 1
        while dim >= 0:
            index[dim] += 1
            corner[dim] += source.shape[dim]
            if index[dim] < counts[dim]:
                break
            index[dim] = corner[dim] = 0
            dim -= 1
    if not has_memory:
        out_of_memory(member, nbytes)
    return 0


def blueprint(
    value: ValueType, counts: Sequence[int], holders: Sequence[int], cuts: Sequence[Sequence[int]]
) -> Blueprint:
    """The arguments are the source, and an int64 array of edges or a scalar if no cut is GIVEN."""
    counts_at = _Routes.SIZE // WORD
    holders_at = counts_at + len(counts)
    cuts_at = holders_at + len(holders)
    offsets: list[int] = []
    bodies: list[int] = []
    for cut in cuts:
        offsets.append(cuts_at + len(cuts) + len(bodies))
        bodies += cut
    routes = [counts_at, holders_at, cuts_at, *counts, *holders, *offsets, *bodies]
    return Blueprint("reshard", _redistribute.address, 2, [value], routes=routes)
