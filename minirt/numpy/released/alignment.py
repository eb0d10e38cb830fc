"""Lay two operands out so that each device holds matching blocks of them.

Dimensions that must match share a label. Where the host has known the lengths from the start, it
reshards. A launch's result has lengths that only the devices know yet, so they compare them.
The choice never depends on timing, as all processes of a job must make the same launches.
"""

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

from minirt.arrays.array import Array
from minirt.arrays.device_put import place
from minirt.errors import InvalidArgumentError
from minirt.numpy.released.launching import Axes, spec_of
from minirt.numpy.released.matching import Shared
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition import device_groups
from minirt.sharding.tiling import Lengths, split_evenly

CONTRACTED = "contracted"
"""The label of a dimension that is summed over. It is never broadcast."""


@dataclasses.dataclass(frozen=True)
class Aligned:
    mesh: Mesh
    operands: list[Any]
    axes: dict[Hashable, tuple[str, ...]]
    lengths: dict[Hashable, tuple[int, ...]] | None
    shared: tuple[Shared, ...]

    def axes_of(self, labels: Sequence[Hashable]) -> Axes:
        return tuple(self.axes[label] for label in labels)

    def lengths_of(self, labels: Sequence[Hashable]) -> Lengths | None:
        return None if self.lengths is None else tuple(self.lengths[label] for label in labels)


@dataclasses.dataclass(frozen=True)
class _Dimension:
    names: tuple[str, ...]
    lengths: tuple[int, ...] | None

    @property
    def total(self) -> int | None:
        return None if self.lengths is None else sum(self.lengths)


def _dimensions(x: Any, labels: Sequence[Hashable], mesh: Mesh) -> dict[Hashable, _Dimension]:
    if not isinstance(x, Array):
        return {label: _Dimension((), (n,)) for label, n in zip(labels, x.shape, strict=True)}
    axes = x.array_type.tiling.axes if x.sharding.mesh == mesh else ((),) * x.ndim
    lengths = x.known_lengths or (None,) * x.ndim
    return dict(zip(labels, map(_Dimension, axes, lengths), strict=True))


def align(
    operands: Sequence[Any], labels: Sequence[Sequence[Hashable]], order: Sequence[Hashable]
) -> Aligned:
    """A mesh axis goes to the first operand that uses it, for its earliest label in `order`."""
    meshes = [x.sharding.mesh for x in operands if isinstance(x, Array)]
    mesh = max(meshes, key=lambda mesh: mesh.size)
    found = [_dimensions(x, own, mesh) for x, own in zip(operands, labels, strict=True)]
    totals = {label: _common_total(label, found, operands) for label in order}

    def is_stretched(dimension: _Dimension, label: Hashable) -> bool:
        is_shared = all(label in own for own in found)
        return dimension.total == 1 != totals[label] and is_shared and label != CONTRACTED

    leaders: dict[Hashable, _Dimension] = {}
    for label in order:
        for own in found:
            used = {name for leader in leaders.values() for name in leader.names}
            dimension = own.get(label)
            is_free = dimension and dimension.names and used.isdisjoint(dimension.names)
            if dimension and is_free and not is_stretched(dimension, label):
                leaders.setdefault(label, dimension)
    axes = {label: leaders[label].names if label in leaders else () for label in order}
    cuts = {
        label: leaders[label].lengths if label in leaders else split_evenly(total, ())
        for label, total in totals.items()
        if total is not None
    }

    placed = []
    for x, own in zip(operands, found, strict=True):
        wanted = tuple(() if is_stretched(own[label], label) else axes[label] for label in own)
        sizes = {dim: cuts[label] for dim, label in enumerate(own) if wanted[dim] and label in cuts}
        placed.append(_placed(x, mesh, wanted, sizes))
    shared = []
    for label in (label for label in order if all(label in own for own in found)):
        first, second = (list(own).index(label) for own in found)
        which = next((i for i, own in enumerate(found) if is_stretched(own[label], label)), None)
        is_sure = which is not None or label in cuts
        groups = device_groups(mesh, axes[label]) if axes[label] and not is_sure else None
        shared.append(Shared((first, second), which, is_sure, label != CONTRACTED, groups))
    lengths = cuts if len(cuts) == len(order) else None
    return Aligned(mesh, placed, axes, lengths, tuple(shared))  # type: ignore[arg-type]


def _common_total(
    label: Hashable, found: Sequence[dict[Hashable, _Dimension]], operands: Sequence[Any]
) -> int | None:
    totals = {own[label].total for own in found if label in own}
    if None in totals:
        return None
    if len(totals if label == CONTRACTED else totals - {1}) > 1:
        shapes = " and ".join(str(x.shape) for x in operands)
        verb = "multiplied" if label == CONTRACTED else "broadcast together"
        raise InvalidArgumentError(f"Operands of shapes {shapes} cannot be {verb}.")
    return next(iter(totals - {1}), 1)


def _placed(x: Any, mesh: Mesh, axes: Axes, sizes: dict[int, Any]) -> Any:
    if not isinstance(x, Array) and not x.ndim:
        return x
    if isinstance(x, Array) and (x.sharding.mesh, x.array_type.tiling.axes) == (mesh, axes):
        known = x.known_lengths
        if known is None or all(known[dim] == cut for dim, cut in sizes.items()):
            return x
    return place(x, NamedSharding(mesh, spec_of(axes)), "An operand", sizes)
