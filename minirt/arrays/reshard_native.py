"""The built-in program that copies an array from one tiling to another.

It runs on the target devices only. The first to start adds up the source blocks' lengths. Each then
works out its own box, and copies from the source blocks that overlap it.
"""

import dataclasses
import math
from collections.abc import Sequence

from minirt.core.dtypes import AbstractValue
from minirt.devices.execution.arguments_native import result_storage
from minirt.devices.execution.launch_native import Task, allocate_scratch, input_at, out_of_memory
from minirt.devices.execution.loaded_program import ProgramSpec
from minirt.devices.execution.recording_native import pause_compute, record_fetch, resume_compute
from minirt.devices.memory.allocator_native import OWNED, Allocation
from minirt.devices.memory.storage_native import Storage, reserve_data, set_shape, share_allocation
from minirt.native.language.functions import exported, native
from minirt.native.language.intrinsics import compare_exchange_acq_rel, stack
from minirt.native.language.structs import WORD, Arena, Struct, Words, inline
from minirt.native.strided_native import (
    SAME_DTYPE,
    SHAPE_BYTES,
    StridedArray,
    byte_count,
    copy_box,
    nested_cut_start,
)
from minirt.native.threads.wait_native import FOREVER, REACHED, advance, spin, value_of, wait_slowly

_EVEN = -1


@dataclasses.dataclass(frozen=True)
class DimensionMove:
    """How one dimension is cut, before and after."""

    source_count: int
    factors: Sequence[int]
    """The sizes of the mesh axes that cut it in the target."""
    blocks: Sequence[int]
    """Each target position's block."""
    first_edge: int | None
    """Where its edges start in the second argument, or None if it is cut evenly."""


class Dimension(Struct):
    source_count: int
    source_stride: int
    """In the row-major order of source blocks."""
    source_edges: int
    """Where its source blocks' edges start, among those of all dimensions."""
    target_count: int
    factors: Words
    """After their count."""
    blocks: Words
    first_edge: int


class BlockGrid(Struct):
    dimensions: Dimension
    edge_count: int
    holders: Words
    """The source position that holds each block, in row-major order."""


class Box(Struct):
    """A part of the whole array."""

    starts: Words = inline(SHAPE_BYTES)
    lengths: Words = inline(SHAPE_BYTES)


class BlockPart(StridedArray):
    """A view of a part of a block, with room for its shape."""

    lengths: Words = inline(SHAPE_BYTES)


@native
def _geometry(task: Task) -> BlockGrid:
    return BlockGrid(task.launch.plan.program_data)


@native
def _source_block(task: Task, block: int) -> Storage:
    return input_at(task.launch.inputs[0], _geometry(task).holders[block])


@native
def _source_edges(task: Task, ndim: int) -> Words:
    """Where each source block starts, and the last ends, by dimension. Null after a failure."""
    geometry, waiter = _geometry(task), task.waiter
    signal = task.launch.program_state  # 0, then 1 while they are added up, then their address
    if value_of(signal) == 0 and compare_exchange_acq_rel(signal, 0, 1 << 1):
        edges = Words(allocate_scratch(task, WORD * geometry.edge_count))
        for dim in range(ndim if edges.address else 0):
            along = geometry.dimensions[dim]
            edges[along.source_edges] = end = 0
            for index in range(along.source_count):
                end += _source_block(task, index * along.source_stride).shape[dim]
                edges[along.source_edges + index + 1] = end
        if edges.address:
            advance(signal, edges.address)
        return edges
    if task.launch.recording:
        pause_compute(task)
    is_ready = spin(waiter, signal, 2) or wait_slowly(waiter, signal, 2, FOREVER) == REACHED
    if task.launch.recording:
        resume_compute(task)
    return Words(value_of(signal) if is_ready else 0)


@native
def _target_edge(along: Dimension, given_edges: Words, length: int, block: int) -> int:
    if along.first_edge == _EVEN:
        return nested_cut_start(along.factors, along.target_count, length, block)
    return given_edges[along.first_edge + block]


@native
def find_target_box(
    box: Box, geometry: BlockGrid, edges: Words, given_edges: Words, ndim: int, position: int
) -> None:
    for dim in range(ndim):
        along = geometry.dimensions[dim]
        length, block = edges[along.source_edges + along.source_count], along.blocks[position]
        box.starts[dim] = _target_edge(along, given_edges, length, block)
        box.lengths[dim] = _target_edge(along, given_edges, length, block + 1) - box.starts[dim]


@native
def view_overlap(view: BlockPart, block: StridedArray, starts: Words, other: Box) -> bool:
    """Make `view` what the block that lies at `starts` has of `other`. False if that is nothing."""
    view.data, view.shape, view.strides = block.data, view.lengths, block.strides
    view.ndim, view.itemsize = block.ndim, block.itemsize
    for dim in range(block.ndim):
        start = max(starts[dim], other.starts[dim])
        stop = min(starts[dim] + block.shape[dim], other.starts[dim] + other.lengths[dim])
        if stop <= start:
            return False
        view.shape[dim] = stop - start
        view.data += (start - starts[dim]) * block.strides[dim]
    return True


@native
def _block_at(edges: Words, along: Dimension, index: int) -> int:
    """The source block that holds element `index`."""
    low, high = 0, along.source_count
    while high - low > 1:
        middle = (low + high) >> 1
        if edges[along.source_edges + middle] <= index:
            low = middle
        else:
            high = middle
    return low


@native
def _copy_overlap(
    task: Task, target: Storage, wanted: Box, nbytes: int, source: Storage, corner: Words
) -> bool:
    """Copy what `source`, which starts at `corner`, has of the target's box."""
    overlap, offset = BlockPart(stack(BlockPart.SIZE)), 0
    if not view_overlap(overlap, source, corner, wanted):
        return True
    for dim in range(source.ndim):
        offset += max(corner[dim] - wanted.starts[dim], 0) * target.strides[dim]
    overlap_bytes = byte_count(overlap.shape, source.ndim, source.itemsize)
    if task.launch.recording:
        record_fetch(task, source, overlap_bytes)
    if target.data == 0:
        is_same = source.nbytes == overlap_bytes == nbytes
        if is_same and source.owner != 0 and Allocation(source.owner).origin == OWNED:
            return share_allocation(target, Allocation(source.owner))
        if not reserve_data(target, nbytes):
            return False
    copy_box(target.data + offset, target.strides, overlap, SAME_DTYPE)
    return True


@native
def _fill(task: Task, target: Storage, wanted: Box, nbytes: int, edges: Words) -> bool:
    """Visit the source blocks that a box with some elements overlaps. False if memory ran out."""
    dimensions, ndim, starts = _geometry(task).dimensions, target.ndim, wanted.starts
    first, last = Words(stack(SHAPE_BYTES)), Words(stack(SHAPE_BYTES))
    index, corner = Words(stack(SHAPE_BYTES)), Words(stack(SHAPE_BYTES))
    for dim in range(ndim):
        index[dim] = first[dim] = _block_at(edges, dimensions[dim], starts[dim])
        last[dim] = _block_at(edges, dimensions[dim], starts[dim] + target.shape[dim] - 1)
    while True:
        block = 0
        for dim in range(ndim):
            block += index[dim] * dimensions[dim].source_stride
            corner[dim] = edges[dimensions[dim].source_edges + index[dim]]
        if not _copy_overlap(task, target, wanted, nbytes, _source_block(task, block), corner):
            return False
        dim = ndim - 1
        while dim >= 0 and index[dim] == last[dim]:
            index[dim] = first[dim]
            dim -= 1
        if dim < 0:
            return True
        index[dim] += 1


@exported
def _reshard(task: Task, arguments: Words, exception: Words) -> int:
    target = result_storage(task, 0)
    edges = _source_edges(task, target.ndim)
    if edges.address == 0:
        return 0
    wanted, given_edges = Box(stack(Box.SIZE)), Words(StridedArray(arguments[1]).data)
    find_target_box(wanted, _geometry(task), edges, given_edges, target.ndim, task.position)
    nbytes = set_shape(target, wanted.lengths)
    if not (_fill(task, target, wanted, nbytes, edges) if nbytes else reserve_data(target, 0)):
        out_of_memory(task, nbytes)
    return 0


def fill_geometry(
    geometry: BlockGrid, arena: Arena, cuts: Sequence[DimensionMove], holders: Sequence[int]
) -> None:
    geometry.dimensions = Dimension(arena.allocate(Dimension.SIZE * len(cuts)))
    geometry.holders, stride = arena.words(holders), len(holders)
    for dim, cut in enumerate(cuts):
        along = geometry.dimensions[dim]
        stride //= cut.source_count
        along.source_count, along.source_stride = cut.source_count, stride
        along.source_edges = geometry.edge_count
        geometry.edge_count += cut.source_count + 1
        along.target_count, along.blocks = math.prod(cut.factors), arena.words(cut.blocks)
        along.factors = arena.words([len(cut.factors), *cut.factors])
        along.first_edge = _EVEN if cut.first_edge is None else cut.first_edge


def spec(
    value: AbstractValue, cuts: Sequence[DimensionMove], holders: Sequence[int]
) -> ProgramSpec:
    """The arguments are the source, and an int64 array of edges or a scalar if none are given."""
    arena = Arena()
    geometry = BlockGrid(arena.allocate(BlockGrid.SIZE))
    fill_geometry(geometry, arena, cuts, holders)
    return ProgramSpec("reshard", _reshard.address, 2, [value], data=(geometry, arena))
