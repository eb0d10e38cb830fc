"""`NamedSharding`, and the type of array that a sharding, a dtype and a rank make."""

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from minirt.client import Client
from minirt.core.validation import as_int64s
from minirt.devices.device import Device
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.sharding.mesh import Mesh
from minirt.sharding.partition import Tiling
from minirt.sharding.partition_spec import PartitionSpec, checked_spec


class NamedSharding:
    """A mesh, and along which of its axes each dimension is sharded. The others hold copies."""

    def __init__(self, mesh: Mesh, spec: PartitionSpec) -> None:
        if not isinstance(mesh, Mesh):
            raise ArgumentTypeError(
                f"NamedSharding takes a Mesh first, but got {mesh!r}. Use make_mesh."
            )
        self._mesh = mesh
        self._spec = checked_spec(spec, "The spec")
        self._spec.check_names(mesh.axis_names, "The spec")
        self._hash = hash((mesh, self._spec))

    @staticmethod
    def of(tiling: Tiling) -> "NamedSharding":
        return NamedSharding(tiling.mesh, tiling.spec)

    @property
    def mesh(self) -> Mesh:
        """The mesh whose devices hold the blocks."""
        return self._mesh

    @property
    def spec(self) -> PartitionSpec:
        """For each dimension, the mesh axes along which it is sharded."""
        return self._spec

    @property
    def device_set(self) -> set[Device]:
        """All devices of the mesh."""
        return set(self._mesh.flat_devices)

    @property
    def is_fully_replicated(self) -> bool:
        """Whether each device holds the whole array."""
        return all(self._mesh.shape[name] == 1 for names in self._spec.axes() for name in names)

    def devices_indices_map(self, shape: Sequence[int]) -> dict[Device, tuple[slice, ...]]:
        """Which part of an evenly sharded array of this shape each device holds."""
        shape = as_int64s(shape, "shape", 0)
        tiling = self.tiling(len(shape), "The shape")
        return dict(
            zip(self._mesh.flat_devices, tiling.slices(tiling.block_lengths(shape)), strict=True)
        )

    def shard_shape(self, global_shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of each block of an evenly sharded array. As in JAX, all must be equal."""
        shape = as_int64s(global_shape, "global_shape", 0)
        lengths = self.tiling(len(shape), "The shape").block_lengths(shape)
        if any(len(set(blocks)) > 1 for blocks in lengths):
            raise InvalidArgumentError(
                f"The blocks of shape {shape} under {self._spec} differ. Use devices_indices_map."
            )
        return tuple(int(blocks[0]) for blocks in lengths)

    def tiling(self, ndim: int, what: str) -> Tiling:
        axes = self._spec.axes()
        if len(axes) > ndim:
            hint = (
                "Use P() for a scalar, or make it an array."
                if ndim == 0
                else "Drop entries from the spec."
            )
            raise InvalidArgumentError(
                f"{what} has {ndim} dimension(s), but its spec {self._spec} has {len(axes)} "
                f"entries. {hint}"
            )
        key = self._mesh, axes + ((),) * (ndim - len(axes))
        return self._mesh.client.interned.lookup(key, lambda: Tiling(*key))

    def array_type(
        self, dtype: np.dtype[Any], ndim: int, what: str, unit_dim: int = -1
    ) -> "ArrayType":
        return self._mesh.client.interned.lookup(
            (self, dtype, ndim, unit_dim),
            lambda: ArrayType(self, self.tiling(ndim, what), dtype, unit_dim),
        )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, NamedSharding) and (self._mesh, self._spec) == (
            other._mesh,
            other._spec,
        )

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return NamedSharding, (self._mesh, self._spec)

    def __repr__(self) -> str:
        return f"NamedSharding(mesh={self._mesh}, spec={self._spec})"


class ArrayDevice(NamedSharding):
    """A sharding as the array API's device. Two of them are equal if they have one mesh.

    Libraries compare devices to ask whether arrays can be used together, and those on one mesh can.
    And an array that was made with `device=d` must have a device that equals `d`.
    """

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Device):
            return self.mesh.flat_devices == (other,)
        return self.mesh == other.mesh if isinstance(other, ArrayDevice) else super().__eq__(other)

    __hash__ = NamedSharding.__hash__  # Caches must still tell the specs apart.

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(
            f"An array's device is a sharding, which has no {name!r}. For a Device, use the "
            "array's devices()."
        )

    def array_type(self, *arguments: Any, **options: Any) -> "ArrayType":
        return NamedSharding(self.mesh, self.spec).array_type(*arguments, **options)


class ArrayType:
    """What is known of an array before its launch ends. Interned, so identity is equality."""

    def __init__(
        self, sharding: NamedSharding, tiling: Tiling, dtype: np.dtype[Any], unit_dim: int
    ) -> None:
        self.sharding = sharding
        self.tiling = tiling
        self.dtype = dtype
        self.unit_dim = unit_dim
        """A dimension along which every block has length 1, or -1."""


def on_device(device: Device) -> NamedSharding:
    """The sharding of an array that lies whole on one device."""
    client: Client = device.client
    return client.interned.lookup(device, lambda: NamedSharding(Mesh(device, ()), PartitionSpec()))
