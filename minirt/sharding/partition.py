"""`Partition`: which part of a global array each device of a mesh holds."""

import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition_spec import PartitionSpec
from minirt.sharding.tiling import split_evenly

Axes = tuple[str, ...]
"""The mesh axes that cut one dimension, the major one first."""
BlockLengths = tuple[int, ...]
"""The length of each block along one dimension."""
Integers = NDArray[np.int64]

RAGGED = -1
"""In place of a block's length, where that depends on data."""


@dataclasses.dataclass(frozen=True)
class Partition:
    """A shape with its sharding and cut. Vectors over devices are in the mesh's row-major order."""

    mesh: Mesh
    axes: tuple[Axes, ...]
    lengths: tuple[BlockLengths, ...]

    @classmethod
    def even(cls, mesh: Mesh, axes: Sequence[Axes], shape: Sequence[int]) -> "Partition":
        lengths = (even_lengths(mesh, names, n) for names, n in zip(axes, shape, strict=True))
        return cls(mesh, tuple(axes), tuple(lengths))

    @classmethod
    def replicated(cls, mesh: Mesh, shape: Sequence[int]) -> "Partition":
        return cls(mesh, ((),) * len(shape), tuple((n,) for n in shape))

    @classmethod
    def of_dims(cls, mesh: Mesh, dims: Iterable[tuple[Axes, BlockLengths]]) -> "Partition":
        pairs = list(dims)
        return cls(mesh, tuple(axes for axes, _ in pairs), tuple(cut for _, cut in pairs))

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(sum, self.lengths))

    @property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def dims(self) -> list[tuple[Axes, BlockLengths]]:
        return list(zip(self.axes, self.lengths, strict=True))

    @property
    def sharding(self) -> NamedSharding:
        last = max((dim for dim, names in enumerate(self.axes) if names), default=-1)
        return NamedSharding(self.mesh, PartitionSpec(*self.axes[: last + 1]))

    @property
    def used_axes(self) -> set[str]:
        return {name for names in self.axes for name in names}

    def is_sharded(self, dim: int) -> bool:
        return len(self.lengths[dim]) > 1

    def with_dim(self, dim: int, axes: Axes, lengths: Iterable[int]) -> "Partition":
        dims = self.dims
        dims[dim] = axes, tuple(map(int, lengths))
        return Partition.of_dims(self.mesh, dims)

    def with_lengths(self, dim: int, lengths: Iterable[int]) -> "Partition":
        return self.with_dim(dim, self.axes[dim], lengths)

    def whole(self, dim: int, length: int | None = None) -> "Partition":
        """With `dim` uncut."""
        return self.with_dim(dim, (), [self.shape[dim] if length is None else length])

    def select(self, dims: Iterable[int]) -> "Partition":
        return Partition.of_dims(self.mesh, map(self.dims.__getitem__, dims))

    def edges(self, dim: int) -> Integers:
        """Where each block along `dim` starts, and then where the last one ends."""
        return edges(self.lengths[dim])

    def block_index(self, dim: int) -> Integers:
        return member_index(self.mesh, self.axes[dim])

    def starts(self, dim: int) -> Integers:
        return self.edges(dim)[self.block_index(dim)]

    def sizes(self, dim: int) -> Integers:
        return np.array(self.lengths[dim], np.int64)[self.block_index(dim)]


def edges(lengths: Sequence[int] | Integers) -> Integers:
    return np.concatenate([[0], lengths]).cumsum().astype(np.int64)


def even_lengths(mesh: Mesh, axes: Axes, length: int) -> BlockLengths:
    return split_evenly(length, [mesh.shape[name] for name in axes])


def group_size(mesh: Mesh, axes: Iterable[str]) -> int:
    return math.prod(mesh.shape[name] for name in axes)


def device_groups(mesh: Mesh, axes: Axes) -> tuple[tuple[int, ...], ...]:
    """The positions that differ only along `axes`, each group in the order of its blocks."""
    names = mesh.axis_names
    order = [*(name for name in names if name not in axes), *axes]
    rows = np.arange(mesh.size).reshape(mesh.axis_sizes).transpose([*map(names.index, order)])
    return tuple(map(tuple, rows.reshape(-1, group_size(mesh, axes)).tolist()))


def member_index(mesh: Mesh, axes: Axes) -> Integers:
    """Each device's position among those that differ from it only along `axes`."""
    return _member_index(mesh.axis_sizes, tuple(map(mesh.axis_names.index, axes)))


@functools.lru_cache(maxsize=256)
def _member_index(sizes: tuple[int, ...], positions: tuple[int, ...]) -> Integers:
    coordinates = np.indices(sizes).reshape(len(sizes), math.prod(sizes))
    index = np.zeros(math.prod(sizes), np.int64)
    for position in positions:
        index = index * sizes[position] + coordinates[position]
    index.flags.writeable = False
    return index
