"""Broadcasting, transposing and reshaping."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minirt.compile import ir
from minirt.errors import InvalidArgumentError
from minirt.sharding.partition import Axes, BlockLengths, Partition, even_lengths
from minirt.tracing.rules.alignment import broadcast_blocks, check_broadcasts
from minirt.tracing.rules.elementwise import full
from minirt.tracing.rules.resharding import replicate, reshard, with_axes_moved
from minirt.tracing.rules.windows import window
from minirt.tracing.trace import Tracer, current_trace, lift

Group = tuple[list[int], list[int]]
"""Dimensions before a reshape, and those after it that hold the same elements."""


def broadcast_to(x: Any, shape: Sequence[int]) -> Tracer:
    x, shape = lift(x), tuple(shape)
    if x.shape == shape:
        return x
    check_broadcasts(x.shape, shape)
    partition = Partition.replicated(x.partition.mesh, shape)
    for dim in range(-x.ndim, 0):
        if x.shape[dim] == shape[dim]:
            partition = partition.with_dim(dim, *x.partition.dims[dim])
    [block] = broadcast_blocks([x], partition)
    return Tracer(block, partition)


def transpose(x: Any, permutation: Sequence[int]) -> Tracer:
    x = lift(x)
    if tuple(permutation) == tuple(range(x.ndim)):
        return x
    block = current_trace().builder.transpose(x.value, permutation)
    return Tracer(block, x.partition.select(permutation))


def reshape(x: Any, shape: Sequence[int]) -> Tracer:
    """Of each group of dimensions that are merged or split, only the first stays sharded."""
    x, shape = lift(x), tuple(shape)
    if x.shape == shape:
        return x
    if x.size != math.prod(shape) or min(shape, default=0) < 0:
        raise InvalidArgumentError(f"An array of shape {x.shape} cannot be reshaped to {shape}.")
    groups = _groups(x.shape, shape)
    if groups is None:
        axes = [tuple(name for names in x.partition.axes for name in names), *[()] * len(shape)]
        return full(Partition.even(x.partition.mesh, axes[: len(shape)], shape), 0, x.dtype)
    grouped = {dim for before, _ in groups for dim in before}
    x = replicate(x, [dim for dim in range(x.ndim) if dim not in grouped])
    partition = x.partition
    for before, _ in groups:
        for dim in before[1:]:
            if partition.axes[dim]:
                partition = with_axes_moved(partition, dim, before[0])
    return _reshape_groups(reshard(x, partition), shape, groups)


def _reshape_groups(x: Tracer, shape: tuple[int, ...], groups: list[Group]) -> Tracer:
    trace, mesh = current_trace(), x.partition.mesh
    b, block = trace.builder, x.value
    result = Partition.replicated(mesh, shape)
    held: list[tuple[Axes, BlockLengths]] = []  # Each group as one dimension, before and after.
    wanted: list[BlockLengths] = []
    for before, after in groups:
        axes, along = x.partition.dims[before[0]]
        flat = np.array(along) * math.prod(x.shape[dim] for dim in before[1:])
        row = math.prod(shape[dim] for dim in after[1:])
        rows = even_lengths(mesh, axes, shape[after[0]]) if (flat % row).any() else flat // row
        result = result.with_dim(after[0], axes, rows)
        held.append((axes, tuple(flat.tolist())))
        wanted.append(tuple(n * row for n in result.lengths[after[0]]))
    lengths: list[ir.Length] = [1] * len(shape)
    for before, after in groups:
        for dim in after:
            is_kept = len(before) == len(after) == 1
            lengths[dim] = block.shape[before[0]] if is_kept else trace.block_length(result, dim)
    if [along for _, along in held] != wanted:
        merged = [b.size_mul(*(block.shape[dim] for dim in before)) for before, _ in groups]
        x = Tracer(b.reshape(block, merged), Partition.of_dims(mesh, held))
        for dim, along in enumerate(wanted):
            x = window(x, dim, 0, along)
    else:
        # With constants for the lengths of 1, the compiler sees that no element moves.
        grouped = {dim for before, _ in groups for dim in before}
        sizes = [n if dim in grouped else 1 for dim, n in enumerate(block.shape)]
        x = Tracer(b.slice(block, [0] * x.ndim, sizes), x.partition)
    return Tracer(b.reshape(x.value, lengths), result)


def _groups(old: Sequence[int], new: Sequence[int]) -> list[Group] | None:
    """None for an empty array whose lengths change. Lengths of 1 are mostly in no group."""
    before = [dim for dim, n in enumerate(old) if n != 1]
    after = [dim for dim, n in enumerate(new) if n != 1]
    if [old[dim] for dim in before] == [new[dim] for dim in after]:
        return [([a], [b]) for a, b in zip(before, after, strict=True)]
    return None if 0 in old else list(_factorised(old, new, iter(before), iter(after)))


def _factorised(
    old: Sequence[int], new: Sequence[int], before: Iterator[int], after: Iterator[int]
) -> Iterator[Group]:
    for first in before:
        sources, targets = [first], [next(after)]
        while gap := math.prod(old[d] for d in sources) - math.prod(new[d] for d in targets):
            if gap < 0:
                sources.append(next(before))
            else:
                targets.append(next(after))
        yield sources, targets


def expand_dims(x: Tracer, dims: Sequence[int]) -> Tracer:
    """`x` with new dimensions of length 1, which are the result's `dims`."""
    if not dims:
        return x
    old, lengths = x.partition.dims, list(x.value.shape)
    for dim in sorted(dims):
        old.insert(dim, ((), (1,)))
        lengths.insert(dim, 1)
    block = current_trace().builder.reshape(x.value, lengths)
    return Tracer(block, Partition.of_dims(x.partition.mesh, old))


def squeeze(x: Tracer, dims: Sequence[int]) -> Tracer:
    """`x` without these dimensions, which have length 1."""
    if not dims:
        return x
    x, b = replicate(x, dims), current_trace().builder
    kept = [dim for dim in range(x.ndim) if dim not in dims]
    sizes = [1 if dim in dims else n for dim, n in enumerate(x.value.shape)]
    block = b.reshape(b.slice(x.value, [0] * x.ndim, sizes), [sizes[dim] for dim in kept])
    return Tracer(block, x.partition.select(kept))
