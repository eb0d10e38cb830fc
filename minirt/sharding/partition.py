"""Block geometry: which part of a global array each device of a mesh holds.

Vectors over devices are in the mesh's row-major order, and a device's place in it is its position.
They are made on first use, so a description costs nothing that grows with the mesh.
"""

import array
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from minirt.collectives.groups.resolve import groups_along
from minirt.core.validation import as_int64, as_int64s
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.native.strided_native import cut_start
from minirt.sharding.mesh import Mesh
from minirt.sharding.partition_spec import PartitionSpec

Axes = tuple[str, ...]
"""The mesh axes along which one dimension is sharded, the major one first."""
BlockLengths = tuple[int, ...]
"""The length of each block along one dimension."""
Lengths = tuple[BlockLengths, ...]
"""Those of each dimension."""
Sizes = Mapping[int, Sequence[int]]
"""The block lengths of some dimensions, as users give them."""
Block = tuple[int, ...]
"""A block's index along each dimension."""
Integers = NDArray[np.int64]

RAGGED = -1
"""In place of a block's length, where that depends on data."""
_MANY_BLOCKS = 32


@dataclasses.dataclass(frozen=True)
class Tiling:
    """Which block each device holds. That much is known of an array before its launch ends."""

    mesh: Mesh
    axes: tuple[Axes, ...]

    @functools.cached_property
    def ndim(self) -> int:
        return len(self.axes)

    @property
    def spec(self) -> PartitionSpec:
        last = max((dim for dim, names in enumerate(self.axes) if names), default=-1)
        return PartitionSpec(*self.axes[: last + 1])

    @property
    def used_axes(self) -> set[str]:
        return {name for names in self.axes for name in names}

    @functools.cached_property
    def factors(self) -> tuple[tuple[int, ...], ...]:
        return tuple(tuple(self.mesh.shape[name] for name in names) for names in self.axes)

    @functools.cached_property
    def counts(self) -> tuple[int, ...]:
        """Of the blocks along each dimension."""
        return tuple(map(math.prod, self.factors))

    def block_index(self, dim: int) -> Integers:
        return member_index(self.mesh, self.axes[dim])

    @functools.cached_property
    def blocks(self) -> tuple[Block, ...]:
        columns = [self.block_index(dim).tolist() for dim in range(self.ndim)]
        return tuple(zip(*columns, strict=True)) or ((),) * self.mesh.size

    @functools.cached_property
    def holders(self) -> dict[Block, int]:
        """The first position that holds each block."""
        return self._first_holders(range(self.mesh.size))

    @functools.cached_property
    def local_positions(self) -> list[int]:
        return [at for at, device in enumerate(self.mesh.flat_devices) if device.is_addressable]

    @functools.cached_property
    def local_holders(self) -> dict[Block, int]:
        """The first position in this process that holds each block, if one does."""
        return self._first_holders(self.local_positions)

    def _first_holders(self, positions: Iterable[int]) -> dict[Block, int]:
        found: dict[Block, int] = {}
        for position in positions:
            found.setdefault(self.blocks[position], position)
        return found

    def line(self, dim: int) -> list[int]:
        """A position that holds each block along `dim`."""
        before, after = (0,) * dim, (0,) * (self.ndim - dim - 1)
        return [self.holders[(*before, index, *after)] for index in range(self.counts[dim])]

    def places_alike(self, other: "Tiling") -> bool:
        """Whether both give each device the same part of any shape, even an uneven one."""
        return self is other or self.placement == other.placement

    @functools.cached_property
    def placement(self) -> tuple[object, ...]:
        factors = [[parts for parts in each if parts > 1] for each in self.factors]
        return self.mesh.flat_devices, self.blocks, factors

    def block_lengths(self, shape: Sequence[int], sizes: Sizes | None = None) -> Lengths:
        """Even ones for `shape`, except in the dimensions for which `sizes` gives them."""
        lengths = list(map(split_evenly, shape, self.factors))
        for dim, given in self.checked_sizes(sizes).items():
            if sum(given) != shape[dim]:
                raise InvalidArgumentError(
                    f"sizes[{dim}] adds up to {sum(given)}, but that dimension has length "
                    f"{shape[dim]}. Make them equal."
                )
            lengths[dim] = given
        return hashed_once(tuple(lengths))

    def checked_sizes(self, sizes: Sizes | None) -> dict[int, BlockLengths]:
        if not isinstance(sizes, Mapping | None):
            raise ArgumentTypeError(
                f"sizes maps a dimension to its block lengths, as in {{0: [3, 5]}}, but it is "
                f"{sizes!r}."
            )
        checked = {}
        for key, given in (sizes or {}).items():
            dim = self.checked_dim(key, "A key of sizes")
            checked[dim] = as_int64s(given, f"sizes[{key}]", 0)
            if len(checked[dim]) != self.counts[dim]:
                raise InvalidArgumentError(
                    f"sizes[{key}] has {len(checked[dim])} lengths, but the sharding cuts that "
                    f"dimension into {self.counts[dim]} block(s). Give one length for each."
                )
        return checked

    def checked_dim(self, dim: int, what: str) -> int:
        if not -self.ndim <= as_int64(dim, what) < self.ndim:
            raise InvalidArgumentError(
                f"{what} is {dim}, but the array has {self.ndim} dimension(s)."
            )
        return int(dim) % self.ndim

    def shapes(self, lengths: Lengths) -> list[tuple[int, ...]]:
        """That of each position's block."""
        return [tuple(map(tuple.__getitem__, lengths, block)) for block in self.blocks]

    def slices(self, lengths: Lengths) -> list[tuple[slice, ...]]:
        """Each position's index into the whole array. As in JAX, a whole dimension is `:`."""
        parts = [block_slices(along) if len(along) > 1 else [slice(None)] for along in lengths]
        return [tuple(map(list.__getitem__, parts, block)) for block in self.blocks]

    @functools.cached_property
    def boxes(self) -> Callable[[Lengths], "array.array[int]"]:
        """Gives each position's box, as `transfers.scatter` takes them."""
        blocks, holders = self.blocks, self.local_holders

        @functools.lru_cache(maxsize=32)
        def boxes(lengths: Lengths) -> "array.array[int]":
            starts, words = list(map(edges, lengths)), array.array("q")
            for position, block in enumerate(blocks):
                words.append(holders.get(block, position))
                words.extend(map(list.__getitem__, starts, block))
                words.extend(map(tuple.__getitem__, lengths, block))
            return words

        return boxes


@dataclasses.dataclass(frozen=True)
class Partition(Tiling):
    """A tiling whose block lengths are known, and with them the shape."""

    lengths: Lengths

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
        return cls(mesh, tuple(axes for axes, _ in pairs), tuple(along for _, along in pairs))

    @functools.cached_property
    def shape(self) -> tuple[int, ...]:
        return tuple(map(sum, self.lengths))

    @property
    def dims(self) -> list[tuple[Axes, BlockLengths]]:
        return list(zip(self.axes, self.lengths, strict=True))

    def is_sharded(self, dim: int) -> bool:
        return len(self.lengths[dim]) > 1

    def with_dim(self, dim: int, axes: Axes, lengths: Iterable[int]) -> "Partition":
        dims = self.dims
        dims[dim] = axes, tuple(map(int, lengths))
        return Partition.of_dims(self.mesh, dims)

    def with_lengths(self, dim: int, lengths: Iterable[int]) -> "Partition":
        return self.with_dim(dim, self.axes[dim], lengths)

    def whole(self, dim: int, length: int | None = None) -> "Partition":
        """With `dim` not sharded."""
        return self.with_dim(dim, (), [self.shape[dim] if length is None else length])

    def select(self, dims: Iterable[int]) -> "Partition":
        return Partition.of_dims(self.mesh, map(self.dims.__getitem__, dims))

    def edges(self, dim: int) -> Integers:
        return np.array(edges(self.lengths[dim]), np.int64)

    def starts(self, dim: int) -> Integers:
        return self.edges(dim)[self.block_index(dim)]

    def sizes(self, dim: int) -> Integers:
        return np.array(self.lengths[dim], np.int64)[self.block_index(dim)]


class _HashedOnce(Lengths):
    hash: int

    def __hash__(self) -> int:
        return self.hash


def hashed_once(lengths: Lengths) -> Lengths:
    """An array's lengths are in the key of each call. Many are shared, and remember their hash."""
    return _shared(lengths) if sum(map(len, lengths)) > _MANY_BLOCKS else lengths


@functools.lru_cache(maxsize=256)
def _shared(lengths: Lengths) -> Lengths:
    shared = _HashedOnce(lengths)
    shared.hash = hash(lengths)
    return shared


def edges(lengths: Sequence[int]) -> list[int]:
    """Where each block starts, and then where the last one ends."""
    return [0, *itertools.accumulate(lengths)]


def block_slices(lengths: Sequence[int]) -> list[slice]:
    return [*itertools.starmap(slice, itertools.pairwise(edges(lengths)))]


def gather(
    lengths: Sequence[Sequence[int]],
    dtype: np.dtype,
    box: Sequence[range],
    read: Callable[[Block], np.ndarray],
) -> np.ndarray:
    """A copy of a box of an array. `read` gives each block that has a part of it."""
    found = np.empty(list(map(len, box)), dtype)
    overlaps = [  # for each dimension: a block, and the overlap in it and in the box
        [
            (index, slice(low - start, high - start), slice(low - part.start, high - part.start))
            for index, (start, stop) in enumerate(itertools.pairwise(edges(along)))
            if (low := max(start, part.start)) < (high := min(stop, part.stop))
        ]
        for along, part in zip(lengths, box, strict=True)
    ]
    for overlap in itertools.product(*overlaps):
        block, source, target = zip(*overlap, strict=True) if overlap else ((), (), ())
        found[target] = read(block)[source]
    return found


def split_evenly(length: int, factors: Sequence[int]) -> BlockLengths:
    """As `np.array_split` does, by one factor after the other."""
    lengths = [length]
    for parts in factors:
        starts = [[cut_start.source(n, parts, i) for i in range(parts + 1)] for n in lengths]
        lengths = [stop - start for each in starts for start, stop in itertools.pairwise(each)]
    return tuple(lengths)


def even_lengths(mesh: Mesh, axes: Axes, length: int) -> BlockLengths:
    return split_evenly(length, [mesh.shape[name] for name in axes])


def group_size(mesh: Mesh, axes: Iterable[str]) -> int:
    return math.prod(mesh.shape[name] for name in axes)


def device_groups(mesh: Mesh, axes: Axes) -> tuple[tuple[int, ...], ...]:
    """The positions that differ only along `axes`, each group in the order of its blocks."""
    return groups_along(axes, mesh.shape)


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
