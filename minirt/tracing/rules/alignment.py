"""Lay operands out so that each device holds matching blocks of them."""

import dataclasses
import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from typing import Any

import numpy as np

from minirt.compile import ir
from minirt.errors import InvalidArgumentError
from minirt.sharding.mesh import Mesh
from minirt.sharding.partition import Axes, BlockLengths, Partition
from minirt.tracing.rules.resharding import reshard
from minirt.tracing.trace import Tracer, current_trace, lift

Labels = Sequence[Hashable]


@dataclasses.dataclass(frozen=True)
class Alignment:
    """How the dimensions with each label are sharded."""

    mesh: Mesh
    by_label: dict[Hashable, tuple[Axes, BlockLengths]]

    def partition(self, labels: Iterable[Hashable]) -> Partition:
        return Partition.of_dims(self.mesh, map(self.by_label.__getitem__, labels))


def choose_alignment(
    operands: Sequence[Tracer], labels: Sequence[Labels], whole: Collection[Hashable] = ()
) -> Alignment:
    """Larger operands choose first, so that the smaller ones move. A length of 1 broadcasts."""
    totals: dict[Hashable, int] = {}
    for x, own in zip(operands, labels, strict=True):
        for label, length in zip(own, x.shape, strict=True):
            if totals.get(label, 1) == 1:
                totals[label] = length
            elif length not in (1, totals[label]):
                raise mismatch([x.shape for x in operands])
    chosen: dict[Hashable, tuple[Axes, BlockLengths]] = {}
    used: set[str] = set()
    pairs = zip(operands, labels, strict=True)
    for x, own in sorted(pairs, key=lambda pair: -math.prod(n or 1 for n in pair[0].shape)):
        for label, (axes, lengths) in zip(own, x.partition.dims, strict=True):
            is_open = label not in chosen and label not in whole and sum(lengths) == totals[label]
            if axes and is_open and used.isdisjoint(axes):
                chosen[label] = axes, lengths
                used.update(axes)
    unsharded = {label: ((), (total,)) for label, total in totals.items()}
    return Alignment(current_trace().mesh, {**unsharded, **chosen})


def mismatch(shapes: Iterable[Sequence[int]]) -> InvalidArgumentError:
    listed = " and ".join(str(tuple(shape)) for shape in shapes)
    return InvalidArgumentError(f"Operands of shapes {listed} cannot be broadcast together.")


def align(
    operands: Sequence[Any], labels: Sequence[Labels], whole: Collection[Hashable] = ()
) -> tuple[list[Tracer], Alignment]:
    """The operands with equal labels sharded alike, and the labels in `whole` not at all."""
    lifted = [*map(lift, operands)]
    alignment = choose_alignment(lifted, labels, whole)
    return [
        fit(x, alignment.partition(own)) for x, own in zip(lifted, labels, strict=True)
    ], alignment


def fit(x: Tracer, partition: Partition) -> Tracer:
    """`x` sharded as the last dimensions of `partition`, but whole where it is stretched."""
    dims = partition.dims[partition.ndim - x.ndim :]
    fitted = (
        (axes, lengths) if sum(lengths) == length else ((), (length,))
        for (axes, lengths), length in zip(dims, x.shape, strict=True)
    )
    return reshard(x, Partition.of_dims(partition.mesh, fitted))


def sharded_as(x: Tracer, target: Tracer) -> Tracer:
    """`x` where `target` lies, so that a write leaves that in place, unless it is replicated."""
    return fit(x, target.partition) if target.partition.used_axes else x


def broadcast_partition(operands: Sequence[Tracer]) -> Partition:
    """The partition of an elementwise result."""
    first = operands[0].partition
    if all(x.partition == first or not x.ndim for x in operands[1:]):
        return first
    rank = max(x.ndim for x in operands)
    labels = [range(rank - x.ndim, rank) for x in operands]
    return choose_alignment(operands, labels).partition(range(rank))


def broadcast_blocks(operands: Sequence[Tracer], partition: Partition) -> list[ir.Value]:
    """This device's block of each operand, once that is broadcast to `partition`."""
    trace = current_trace()
    b, fitted = trace.builder, [fit(x, partition) for x in operands]
    lengths: dict[int, ir.Length] = {}
    for x in fitted:
        for dim in range(-x.ndim, 0):
            if x.shape[dim] == partition.shape[dim] and not isinstance(lengths.get(dim), int):
                length = x.value.shape[dim]
                lengths[dim] = length if isinstance(length, int) else lengths.get(dim, length)
    shape = [
        lengths[dim] if dim in lengths else trace.block_length(partition, dim)
        for dim in range(-partition.ndim, 0)
    ]
    blocks = []
    for x in fitted:
        block = x.value
        if x.shape != partition.shape:
            # The IR stretches only a length that is the constant 1.
            sizes = [
                block.shape[dim] if x.shape[dim] == partition.shape[dim] else 1
                for dim in range(-x.ndim, 0)
            ]
            block = b.slice(block, [0] * x.ndim, sizes)
            block = b.broadcast_in_dim(block, shape, range(partition.ndim - x.ndim, partition.ndim))
        blocks.append(block)
    return blocks


def check_broadcasts(shape: Sequence[int], target: Sequence[int]) -> None:
    try:
        fits = np.broadcast_shapes(tuple(shape), tuple(target)) == tuple(target)
    except ValueError:
        fits = False
    if not fits:
        raise InvalidArgumentError(
            f"An array of shape {tuple(shape)} cannot be broadcast to shape {tuple(target)}."
        )
