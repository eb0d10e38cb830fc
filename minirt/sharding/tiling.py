"""How a sharding lays an array of some rank out as a grid of blocks."""

import array
import functools
import itertools
import math
from collections.abc import Mapping, Sequence

import numpy as np

from minirt.core.validation import as_int64, as_int64s
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.native.strided_native import cut_start
from minirt.sharding.mesh import Mesh

Lengths = tuple[tuple[int, ...], ...]
"""For each dimension, the length of each block along it."""
Sizes = Mapping[int, Sequence[int]]
"""The lengths of the blocks along some dimensions, as users give them."""


def split_evenly(length: int, factors: Sequence[int]) -> tuple[int, ...]:
    """Cut as `np.array_split` does, by one factor after the other."""
    lengths = [length]
    for parts in factors:
        starts = [[cut_start.source(n, parts, i) for i in range(parts + 1)] for n in lengths]
        lengths = [stop - start for each in starts for start, stop in itertools.pairwise(each)]
    return tuple(lengths)


class Tiling:
    def __init__(self, mesh: Mesh, axes: tuple[tuple[str, ...], ...]) -> None:
        self.mesh = mesh
        self.axes = axes
        """For each dimension, the mesh axes that cut it."""
        self.ndim = len(axes)
        self.factors = tuple(tuple(mesh.shape[name] for name in names) for names in axes)
        self.counts = tuple(map(math.prod, self.factors))
        self.coordinates = [
            dict(zip(mesh.axis_names, at, strict=True)) for at in np.ndindex(mesh.axis_sizes)
        ]
        self.blocks = tuple(
            tuple(self._index(at, names) for names in axes) for at in self.coordinates
        )
        """For each position in the mesh, its block's index along each dimension."""
        self.holders: dict[tuple[int, ...], int] = {}
        """The first position that holds each block."""
        for position, block in enumerate(self.blocks):
            self.holders.setdefault(block, position)
        self.local_positions = [
            at for at, device in enumerate(mesh.flat_devices) if device.is_addressable
        ]
        self.local_holders = {self.blocks[at]: at for at in reversed(self.local_positions)}
        """The first position in this process that holds each block, if one does."""
        cuts = [[parts for parts in factors if parts > 1] for factors in self.factors]
        self.layout_key = mesh.flat_devices, self.blocks, cuts
        self.boxes = functools.lru_cache(maxsize=32)(self._boxes)

    def _index(self, at: Mapping[str, int], names: Sequence[str]) -> int:
        index = 0
        for name in names:
            index = index * self.mesh.shape[name] + at[name]
        return index

    def places_alike(self, other: "Tiling") -> bool:
        """Whether both give each device the same part of any shape, even an uneven one."""
        return self is other or self.layout_key == other.layout_key

    def line(self, dim: int) -> list[int]:
        """A position that holds each block along `dim`."""
        before, after = (0,) * dim, (0,) * (self.ndim - dim - 1)
        return [self.holders[(*before, index, *after)] for index in range(self.counts[dim])]

    def lengths(self, shape: Sequence[int], sizes: Sizes | None = None) -> Lengths:
        """The even cut of `shape`, except in the dimensions for which `sizes` gives the lengths."""
        lengths = list(map(split_evenly, shape, self.factors))
        for dim, given in self.checked_sizes(sizes).items():
            if sum(given) != shape[dim]:
                raise InvalidArgumentError(
                    f"sizes[{dim}] adds up to {sum(given)}, but that dimension has length "
                    f"{shape[dim]}. Make them equal."
                )
            lengths[dim] = given
        return tuple(lengths)

    def checked_sizes(self, sizes: Sizes | None) -> dict[int, tuple[int, ...]]:
        if sizes is None:
            return {}
        if not isinstance(sizes, Mapping):
            raise ArgumentTypeError(
                f"sizes maps a dimension to its block lengths, as in {{0: [3, 5]}}, but it is "
                f"{sizes!r}."
            )
        checked = {}
        for key, given in sizes.items():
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

    def slices(self, lengths: Lengths) -> list[tuple[slice, ...]]:
        """Each position's index into the whole array. As in JAX, an uncut dimension is `:`."""
        cuts = [
            [slice(*pair) for pair in itertools.pairwise(edges(along))]
            if len(along) > 1
            else [slice(None)]
            for along in lengths
        ]
        return [
            tuple(cut[index] for cut, index in zip(cuts, block, strict=True))
            for block in self.blocks
        ]

    def _boxes(self, lengths: Lengths) -> "array.array[int]":
        """Each position's box, as `transfers.scatter` takes them."""
        starts, words = list(map(edges, lengths)), array.array("q")
        for position, block in enumerate(self.blocks):
            words.append(self.local_holders.get(block, position))
            words.extend(along[index] for along, index in zip(starts, block, strict=True))
            words.extend(along[index] for along, index in zip(lengths, block, strict=True))
        return words


def edges(lengths: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(lengths)]
