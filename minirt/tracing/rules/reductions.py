"""Reductions, scans and products: each device does its block, then the partial results meet."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minirt.compile import ir
from minirt.errors import InvalidArgumentError
from minirt.sharding.partition import Axes, Partition, group_size
from minirt.tracing.promotion import FLOAT32, result_type
from minirt.tracing.rules import summa
from minirt.tracing.rules.alignment import align
from minirt.tracing.rules.blocks import (
    all_reduce,
    combiner,
    identity,
    reduce_block,
    slice_block,
)
from minirt.tracing.rules.elementwise import convert, iota
from minirt.tracing.rules.shapes import expand_dims, transpose
from minirt.tracing.rules.windows import MANY_BLOCKS
from minirt.tracing.trace import Tracer, current_trace, lift

Dims = tuple[Sequence[int], Sequence[int]]


def _mesh_axes(partition: Partition, dims: Sequence[int]) -> Axes:
    return tuple(name for dim in dims for name in partition.axes[dim])


def _reduced(x: Tracer, block: ir.Value, dims: Sequence[int], keepdims: bool) -> Tracer:
    result = Tracer(block, x.partition.select(dim for dim in range(x.ndim) if dim not in dims))
    return expand_dims(result, dims) if keepdims else result


def _check_not_empty(x: Tracer, dims: Sequence[int], what: str) -> None:
    if any(x.shape[dim] == 0 for dim in dims):
        raise InvalidArgumentError(
            f"An array of shape {x.shape} has no {what} along axes {tuple(dims)}: a zero-size "
            "reduction has no identity."
        )


def reduce(x: Any, op: str, axes: Sequence[int], keepdims: bool = False) -> Tracer:
    x, trace, dims = lift(x), current_trace(), sorted(axes)
    if not dims:
        return convert(x, x.dtype)
    if op in ("min", "max"):
        _check_not_empty(x, dims, f"{op}imum")
    b = trace.builder
    block = b.convert(x.value, ir.widened(x.dtype))
    init = b.constant(0 if op == "sum" else identity(op, block.dtype), block.dtype)
    [partial] = b.reduce([block], [init], dims, combiner(op, block.dtype))
    total = all_reduce(trace, partial, _mesh_axes(x.partition, dims), op)
    return _reduced(x, b.convert(total, x.dtype), dims, keepdims)


def arg_reduce(x: Any, op: str, axis: int | None, keepdims: bool = False) -> Tracer:
    """The index of the first least or greatest element, or of the first NaN."""
    x, trace = lift(x), current_trace()
    b, dims = trace.builder, list(range(x.ndim)) if axis is None else [axis]
    _check_not_empty(x, dims, f"arg{op}")
    if not dims:
        return Tracer(b.constant(0, ir.INDEX), x.partition)
    index = iota(x.partition, dims[0]).value
    for dim in dims[1:]:
        scaled = b.elementwise("multiply", index, trace.scalar(x.shape[dim]))
        index = b.elementwise("add", scaled, iota(x.partition, dim).value)

    def better(p: ir.Value, i: ir.Value, q: ir.Value, j: ir.Value) -> list[ir.Value]:
        wins, ties = b.compare("LT" if op == "min" else "GT", p, q), b.compare("EQ", p, q)
        if p.dtype.kind in "fc":
            p_is_nan, q_is_nan = b.compare("NE", p, p), b.compare("NE", q, q)
            wins = b.elementwise("and", b.elementwise("or", wins, p_is_nan), b.compare("EQ", q, q))
            ties = b.elementwise("or", ties, b.elementwise("and", p_is_nan, q_is_nan))
        keeps = b.elementwise("or", wins, b.elementwise("and", ties, b.compare("LT", i, j)))
        return [b.select(keeps, p, q), b.select(keeps, i, j)]

    block = b.convert(x.value, ir.widened(x.dtype))
    inits = [b.constant(identity(op, block.dtype), block.dtype), b.constant(2**63 - 1, ir.INDEX)]
    best = b.reduce([block, index], inits, dims, better)
    axes = _mesh_axes(x.partition, dims)
    if group_size(trace.mesh, axes) > 1:
        best = b.all_reduce(best, trace.group(axes), better)
    return _reduced(x, best[1], dims, keepdims)


def cumulative(x: Any, op: str, axis: int) -> Tracer:
    """Each block is scanned, and combined with the totals of the blocks before it."""
    x, trace = lift(x), current_trace()
    b, partition, name = trace.builder, x.partition, combiner(op, x.dtype)
    [block] = b.cumulative([b.convert(x.value, ir.widened(x.dtype))], axis, name)
    if partition.is_sharded(axis):
        others = [dim for dim in range(x.ndim) if dim != axis]
        # The last element, which an empty block lacks.
        sizes = partition.sizes(axis)
        count = np.minimum(sizes, 1)
        last = slice_block(b, block, axis, trace.integer(sizes - count), trace.integer(count))
        total = reduce_block(b, last, [axis], op)
        carried = _of_earlier_blocks(total, partition, axis, op)
        combined = b.elementwise(name, b.broadcast_in_dim(carried, block.shape, others), block)
        if x.dtype.kind in "fc":  # The first block keeps its bits: times 1 + 0j, inf becomes NaN.
            is_first = b.compare("EQ", trace.scalar(partition.starts(axis)), b.size_value(0))
            combined = b.select(is_first, block, combined)
        block = combined
    return Tracer(b.convert(block, x.dtype), partition)


def _of_earlier_blocks(total: ir.Value, partition: Partition, axis: int, op: str) -> ir.Value:
    """The reduction of `total` over the blocks before this device's along `axis`."""
    trace = current_trace()
    b, groups, count = trace.builder, trace.group(partition.axes[axis]), partition.counts[axis]
    neutral = b.constant(identity(op, total.dtype), total.dtype)
    me = trace.scalar(partition.block_index(axis))
    if count <= MANY_BLOCKS:
        totals = b.all_gather(b.reshape(total, (1, *total.shape)), 0, groups)
        is_before = b.compare("LT", b.iota(ir.INDEX, totals.shape, 0), me)
        return reduce_block(b, b.select(is_before, totals, neutral), [0], op)

    def from_before(x: ir.Value, distance: int) -> ir.Value:
        pairs = [pair for group in groups for pair in zip(group, group[distance:], strict=False)]
        arrived = b.collective_permute(x, pairs, x.shape)
        return b.select(b.compare("GE", me, b.size_value(distance)), arrived, neutral)

    carried = from_before(total, 1)
    for step in range((count - 2).bit_length()):  # Each doubles the blocks that it covers.
        carried = b.elementwise(combiner(op, total.dtype), from_before(carried, 2**step), carried)
    return carried


def dot_general(a: Any, b: Any, contracting: Dims, batch: Dims = ((), ())) -> Tracer:
    """As `jax.lax.dot_general`. A contracted dimension that is sharded takes an all-reduce,
    unless the result is a large matrix."""
    operands, trace = [lift(a), lift(b)], current_trace()
    labels: list[list[tuple[str, int]]] = []
    for side, x in enumerate(operands):
        labels.append([(f"free {side}", dim) for dim in range(x.ndim)])
        for role, dims in ("batch", batch[side]), ("contracted", contracting[side]):
            for position, dim in enumerate(dims):
                labels[side][dim] = role, position
    paired = [
        [x.shape[dim] for dim in (*contracting[i], *batch[i])] for i, x in enumerate(operands)
    ]
    if paired[0] != paired[1]:
        raise InvalidArgumentError(
            f"Operands of shapes {operands[0].shape} and {operands[1].shape} cannot be multiplied: "
            f"the lengths {paired[0]} and {paired[1]} must be equal."
        )
    dtype = result_type(*operands)
    operands, builder = [convert(x, dtype) for x in operands], trace.builder
    wide = FLOAT32 if dtype == ir.BOOL else ir.widened(dtype)
    if [x.ndim for x in operands] == [2, 2] and len(contracting[0]) == 1 and not batch[0]:
        [i], [j] = contracting
        factors = transpose(operands[0], [1 - i, i]), transpose(operands[1], [j, 1 - j])
        if summa.suits(*factors):
            return convert(summa.multiply(*factors, wide), dtype)
    (left, right), alignment = align(operands, labels)
    block = builder.dot_general(left.value, right.value, contracting, batch, wide)
    block = all_reduce(trace, block, _mesh_axes(left.partition, contracting[0]), "sum")
    kept = sorted({label for own in labels for label in own if label[0] != "contracted"})
    return Tracer(builder.convert(block, dtype), alignment.partition(kept))
