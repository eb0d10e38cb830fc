"""Reading and writing at integer arrays, and keeping the elements that a mask selects.

Where the indexed dimension and the indices are both sharded, each index travels to the device that
owns it. No device holds the whole array, unless that is small beside its share of the indices.
"""

import dataclasses
from typing import Any

import numpy as np

from minirt.compile import ir
from minirt.errors import ArgumentTypeError, InvalidArgumentError, OutOfRangeError
from minirt.sharding.partition import RAGGED, Axes, Partition, even_lengths
from minirt.tracing.rules.alignment import (
    align,
    broadcast_blocks,
    check_broadcasts,
    choose_alignment,
)
from minirt.tracing.rules.blocks import (
    all_reduce,
    combiner,
    count_block,
    exchange_rows,
    flatten_block,
    identity,
    move_dims,
    owners,
    pack_block,
    reduce_block,
    replaced,
    scatter_block,
    slice_block,
)
from minirt.tracing.rules.elementwise import convert, elementwise, full, iota
from minirt.tracing.rules.resharding import replicate, reshard
from minirt.tracing.rules.shapes import broadcast_to, reshape
from minirt.tracing.trace import Trace, Tracer, current_trace, lift

_FEW = 1024
"""Up to this many indices, if they select at most a block's worth, give a replicated result."""


def checked_indices(indices: Any, length: int, axis: int, mode: str = "raise") -> Tracer:
    """Indices as int64s. Unless `mode` is "drop", they are in `[0, length)` or the launch fails."""
    indices, trace = lift(indices), current_trace()
    if indices.dtype.kind not in "iu":
        raise ArgumentTypeError(f"Indices must be integers, but these are {indices.dtype}.")
    if mode not in ("raise", "clip", "wrap", "drop"):
        raise InvalidArgumentError(f"mode is {mode!r}. Use 'raise', 'clip' or 'wrap'.")
    if indices.size and not length and mode != "drop":
        raise OutOfRangeError(f"An index is out of bounds for axis {axis} with size 0.")
    if indices.dtype == np.uint64 and mode != "wrap":
        indices = elementwise(np.minimum, indices, np.uint64(2**63 - 1))
    indices = convert(indices, ir.INDEX)
    if mode == "drop" or (indices.is_iota and indices.size <= length):
        return indices
    if mode == "wrap":
        return elementwise(np.remainder, indices, length)
    b, block = trace.builder, indices.value
    zero, size = b.size_value(0), trace.scalar(length)
    if mode == "clip":
        return Tracer(b.clamp(zero, block, trace.scalar(length - 1)), indices.partition)
    wrapped = b.select(b.compare("LT", block, zero), b.elementwise("add", block, size), block)
    is_inside = b.elementwise("and", b.compare("GE", wrapped, zero), b.compare("LT", wrapped, size))
    # 0 is in bounds, so it can stand for "none is outside".
    outside = b.bitcast_convert(b.select(is_inside, zero, block), np.uint64)
    worst = b.bitcast_convert(reduce_block(b, outside, range(block.ndim), "max"), ir.INDEX)
    message = f"Index {{}} is out of bounds for axis {axis} with size {{}}."
    b.check(b.compare("EQ", worst, zero), OutOfRangeError, message, worst, size)
    return Tracer(wrapped, indices.partition)


def _avoiding(indices: Tracer, axes: set[str]) -> Tracer:
    """`indices`, whole in the dimensions that any of `axes` cuts."""
    clashing = [dim for dim, names in enumerate(indices.partition.axes) if axes.intersection(names)]
    return replicate(indices, clashing)


def take(x: Any, indices: Any, axis: int, mode: str = "raise") -> Tracer:
    x = lift(x)
    return take_in_bounds(x, checked_indices(indices, x.shape[axis], axis, mode), axis)


def _is_small_beside(x: Tracer, dim: int, indices: Tracer) -> bool:
    """Whether each device had better hold all of `dim` than route its share of the indices."""
    is_spread = x.partition.is_sharded(dim) and indices.partition.used_axes and indices.size > _FEW
    return bool(is_spread) and x.shape[dim] * len(x.partition.lengths[dim]) <= 2 * indices.size


def take_in_bounds(x: Tracer, indices: Tracer, dim: int) -> Tracer:
    if _is_small_beside(x, dim, indices):
        x = replicate(x, [dim])
    trace, partition = current_trace(), x.partition
    axes = partition.axes[dim]
    indices = _avoiding(indices, partition.used_axes - set(axes))
    is_shared = indices.partition.used_axes.isdisjoint(axes)
    if not partition.is_sharded(dim):
        block = _take_block(trace.builder, x.value, indices.value, dim)
    elif is_shared and indices.size <= max(
        1, min(_FEW, x.shape[dim] // len(partition.lengths[dim]))
    ):
        block = _take_on_all(trace, x, indices.value, dim)
    else:
        if is_shared:
            longest = int(np.argmax(indices.shape))
            names = indices.partition.axes[longest] + axes
            lengths = even_lengths(trace.mesh, names, indices.shape[longest])
            indices = reshard(indices, indices.partition.with_dim(longest, names, lengths))
        block = _take_from_owners(trace, x, indices.value, dim)
    dims = [*partition.dims[:dim], *indices.partition.dims, *partition.dims[dim + 1 :]]
    return Tracer(block, Partition.of_dims(trace.mesh, dims))


def _take_block(b: ir.Builder, block: ir.Value, indices: ir.Value, dim: int) -> ir.Value:
    if indices.ndim:
        return b.take(block, indices, dim)
    start = b.size_max(b.size_min(indices, b.size_sub(block.shape[dim], 1)), 0)
    shape = (*block.shape[:dim], *block.shape[dim + 1 :])
    return b.reshape(slice_block(b, block, dim, start, 1), shape)


def _take_on_all(trace: Trace, x: Tracer, indices: ir.Value, dim: int) -> ir.Value:
    """All members have the same indices. Each takes those that it owns, and a sum joins them."""
    b, partition, block = trace.builder, x.partition, x.value
    neutral = b.constant(identity("sum", x.dtype), x.dtype)
    if 0 in partition.lengths[dim]:
        block = b.pad(block, neutral, [0] * x.ndim, replaced([0] * x.ndim, dim, 1))
    local = b.elementwise("subtract", indices, trace.scalar(partition.starts(dim)))
    is_mine = b.elementwise(
        "and",
        b.compare("GE", local, b.size_value(0)),
        b.compare("LT", local, b.size_value(x.value.shape[dim])),
    )
    taken = _take_block(b, block, local, dim)
    is_mine = b.broadcast_in_dim(is_mine, taken.shape, range(dim, dim + indices.ndim))
    return all_reduce(trace, b.select(is_mine, taken, neutral), partition.axes[dim], "sum")


@dataclasses.dataclass(frozen=True)
class _Route:
    """A vector of global indices that have been sent to their owners."""

    order: ir.Value
    """The positions of this device's indices, in the order in which they were sent."""
    sent: ir.Value
    received: ir.Value
    """The numbers sent to, and received from, each member."""
    indices: ir.Value
    """Those that arrived, relative to this device's block."""


def _route(trace: Trace, indices: ir.Value, partition: Partition, dim: int) -> _Route:
    b, members = trace.builder, len(partition.lengths[dim])
    owner = owners(trace, indices, partition.edges(dim))
    key = b.convert(owner, np.min_scalar_type(members))  # Narrow keys sort by counting.
    _, order = b.sort([key, b.iota(ir.INDEX, indices.shape)], 0)
    ones = b.full(indices.shape, 1, ir.INDEX)
    sent = scatter_block(b, b.full([members], 0, ir.INDEX), owner, ones, 0, "sum")
    arrived, received = exchange_rows(trace, b.take(indices, order, 0), sent, partition.axes[dim])
    local = b.elementwise("subtract", arrived, trace.scalar(partition.starts(dim)))
    return _Route(order, sent, received, local)


def _take_from_owners(trace: Trace, x: Tracer, indices: ir.Value, dim: int) -> ir.Value:
    b, flat = trace.builder, flatten_block(trace.builder, indices)
    route = _route(trace, flat, x.partition, dim)
    answers = move_dims(b, b.take(x.value, route.indices, dim), [dim], [0])
    groups = trace.group(x.partition.axes[dim])
    rows = b.ragged_all_to_all(answers, route.received, groups, flat.shape[0])
    rows = scatter_block(b, b.full(rows.shape, 0, x.dtype), route.order, rows, 0, "set")
    rows = b.reshape(rows, (*indices.shape, *rows.shape[1:]))
    return move_dims(b, rows, range(indices.ndim), range(dim, dim + indices.ndim))


def take_along_axis(x: Any, indices: Any, axis: int) -> Tracer:
    x, indices, trace = lift(x), lift(indices), current_trace()
    if x.ndim != indices.ndim:
        raise InvalidArgumentError(
            f"The array has {x.ndim} dimension(s) and the indices {indices.ndim}. Make them equal."
        )
    indices = checked_indices(indices, x.shape[axis], axis)
    labels = [replaced(range(x.ndim), axis, -1), range(x.ndim)]
    if x.partition.is_sharded(axis):
        partition = choose_alignment([x, indices], labels, whole=[-1]).partition(range(x.ndim))
        flat = full(partition, 0, ir.INDEX)
        for dim, length in enumerate(x.shape):
            index = indices if dim == axis else 0 if length == 1 else iota(partition, dim)
            flat = elementwise(np.add, elementwise(np.multiply, flat, length), index)
        return take_in_bounds(reshape(x, (x.size,)), flat, 0)
    (x, indices), alignment = align([x, indices], labels, whole=[-1])
    b, partition = trace.builder, alignment.partition(range(x.ndim))
    [along] = broadcast_blocks([indices], partition)
    position = b.full(along.shape, 0, ir.INDEX)
    for dim, length in enumerate(x.value.shape):
        position = b.elementwise("multiply", position, b.size_value(length))
        if dim == axis or x.shape[dim] == partition.shape[dim]:
            offset = along if dim == axis else b.iota(ir.INDEX, along.shape, dim)
            position = b.elementwise("add", position, offset)
    return Tracer(b.take(flatten_block(b, x.value), position, 0), partition)


def scatter(
    x: Any, indices: Any, updates: Any, axis: int, op: str = "set", mode: str = "raise"
) -> Tracer:
    x = lift(x)
    return scatter_in_bounds(
        x, checked_indices(indices, x.shape[axis], axis, mode), updates, axis, op
    )


def scatter_in_bounds(x: Tracer, indices: Tracer, updates: Any, dim: int, op: str) -> Tracer:
    if op != "set" and _is_small_beside(x, dim, indices):
        return reshard(
            scatter_in_bounds(replicate(x, [dim]), indices, updates, dim, op), x.partition
        )
    trace, updates = current_trace(), convert(updates, x.dtype)
    shape = (*x.shape[:dim], *indices.shape, *x.shape[dim + 1 :])
    check_broadcasts(updates.shape, shape)
    updates = reshape(broadcast_to(updates, shape), replaced(x.shape, dim, indices.size))
    indices = reshape(indices, (indices.size,))
    axes, lengths = (
        indices.partition.dims[0] if indices.partition.axes[0] else updates.partition.dims[dim]
    )
    if not x.partition.used_axes and op == "set" and 2 * indices.size >= x.shape[dim]:
        # Rather than gather most of the array on each device, shard it as the updates are.
        x = reshard(
            x, x.partition.with_dim(dim, axes, even_lengths(trace.mesh, axes, x.shape[dim]))
        )
    axes, lengths = _sharding_of_updates(x.partition, dim, axes, lengths, op)
    b, partition = trace.builder, x.partition
    places = reshard(indices, Partition(trace.mesh, (axes,), (lengths,))).value
    values = reshard(updates, partition.with_dim(dim, axes, lengths)).value
    if partition.is_sharded(dim) and axes:
        route = _route(trace, places, partition, dim)
        rows = move_dims(b, b.take(values, route.order, dim), [dim], [0])
        rows = b.ragged_all_to_all(rows, route.sent, trace.group(axes), route.indices.shape[0])
        places, values = route.indices, move_dims(b, rows, [0], [dim])
    elif partition.is_sharded(dim):
        places = b.elementwise("subtract", places, trace.scalar(partition.starts(dim)))
    elif len(lengths) > 1:
        neutral = b.full(x.value.shape, identity(op, x.dtype), x.dtype)
        total = all_reduce(trace, scatter_block(b, neutral, places, values, dim, op), axes, op)
        return Tracer(b.elementwise(combiner(op, x.dtype), x.value, total), partition)
    return Tracer(scatter_block(b, x.value, places, values, dim, op), partition)


def with_row(x: Tracer, index: Any, row: Any) -> Tracer:
    """`x` with `row` at an index that is known to be in bounds, of a dimension that is whole."""
    b = current_trace().builder
    block = reshard(convert(row, x.dtype), x.partition.select(range(1, x.ndim))).value
    starts: list[ir.Length] = [lift(index).value, *[0] * block.ndim]
    return Tracer(b.update_slice(x.value, b.reshape(block, (1, *block.shape)), starts), x.partition)


def _sharding_of_updates(
    partition: Partition, dim: int, axes: Axes, lengths: tuple[int, ...], op: str
) -> tuple[Axes, tuple[int, ...]]:
    """How a scatter's indices must be sharded, given how they are."""
    if len(lengths) > 1 and partition.is_sharded(dim):
        own = partition.axes[dim]
        return own, lengths if axes == own else even_lengths(partition.mesh, own, sum(lengths))
    can_combine = (
        op != "set" and not partition.is_sharded(dim) and partition.used_axes.isdisjoint(axes)
    )
    return (axes, lengths) if can_combine else ((), (sum(lengths),))


def compact(x: Tracer, mask: Tracer, dim: int) -> Tracer:
    """The slices along `dim` where the vector `mask` holds. They stay on their devices, so the
    result is ragged, and can only be returned."""
    if mask.shape != (x.shape[dim],):
        raise OutOfRangeError(
            f"A mask of shape {mask.shape} does not match axis {dim} with size {x.shape[dim]}."
        )
    b = current_trace().builder
    (x, mask), _ = align([x, convert(mask, ir.BOOL)], [range(x.ndim), [dim]])
    count = count_block(b, mask.value)
    if x.is_iota and x.dtype == ir.INDEX:
        start = current_trace().scalar(x.partition.starts(0))
        block = pack_block(b, None, mask.value, count)
        block = b.elementwise("add", block, start) if x.partition.is_sharded(0) else block
    elif x.ndim == 1:
        block = pack_block(b, x.value, mask.value, count)
    else:
        block = b.take(x.value, pack_block(b, None, mask.value, count), dim)
    partition = x.partition.with_lengths(dim, [RAGGED] * len(x.partition.lengths[dim]))
    return Tracer(block, partition)
