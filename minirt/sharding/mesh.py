"""`Mesh`: a grid of devices with named axes."""

import collections
import math
import numbers
import threading
import types
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from minirt.client import Client, default_client, too_few_devices
from minirt.collectives.groups import AbstractMesh
from minirt.core.validation import as_int64s, as_tuple
from minirt.devices.device import Device
from minirt.errors import ArgumentTypeError, InvalidArgumentError


class Mesh:
    """Immutable and hashable. `devices` is an array of devices, with one axis for each name."""

    def __init__(
        self, devices: Device | Sequence[object] | np.ndarray, axis_names: str | Sequence[str]
    ) -> None:
        grid = np.array(devices, dtype=object)
        names = (
            (axis_names,)
            if isinstance(axis_names, str)
            else as_tuple(axis_names, "axis_names", of="names")
        )
        flat: list[Device] = list(grid.flat)
        if not flat or not all(isinstance(device, Device) for device in flat):
            raise ArgumentTypeError(
                f"A mesh is made of one or more devices, but got {devices!r}. Use "
                "np.array(minirt.devices()).reshape(...), or make_mesh."
            )
        if not all(isinstance(name, str) for name in names):
            raise ArgumentTypeError(f"Axis names must be strings, but they are {names}.")
        if len(names) != grid.ndim or len(set(names)) < len(names):
            raise InvalidArgumentError(
                f"The devices have shape {grid.shape}, but the axis names are {names}. Give each "
                "axis one name of its own."
            )
        if len({id(device.client) for device in flat}) > 1:
            raise InvalidArgumentError(
                "The devices belong to several clients. Take them all from one."
            )
        [(commonest, uses)] = collections.Counter(flat).most_common(1)
        if uses > 1:
            raise InvalidArgumentError(
                f"{commonest!r} is in the mesh {uses} times. Use each device once."
            )
        self.flat_devices = tuple(flat)
        self.flat_ids = tuple(device.id for device in flat)
        self.processes = frozenset(device.process_index for device in flat)
        self.client: Client = flat[0].client
        self._shape = dict(zip(names, grid.shape, strict=True))
        self._key = (self.flat_devices, tuple(self._shape.items()))
        self._hash = hash(self._key)

    @property
    def devices(self) -> np.ndarray:
        # Not kept: the collector cannot see into an object array, so the client would never go.
        """The devices, as a read-only array of the mesh's shape."""
        grid = np.array(self.flat_devices, object).reshape(self.axis_sizes)
        grid.flags.writeable = False
        return grid

    @property
    def device_ids(self) -> np.ndarray:
        """The devices' ids, as an array of the mesh's shape."""
        return np.reshape(self.flat_ids, self.axis_sizes)

    @property
    def axis_names(self) -> tuple[str, ...]:
        """The names of its axes, in order."""
        return tuple(self._shape)

    @property
    def axis_sizes(self) -> tuple[int, ...]:
        """The number of devices along each axis."""
        return tuple(self._shape.values())

    @property
    def shape(self) -> Mapping[str, int]:
        """Each axis's size, by name."""
        return types.MappingProxyType(self._shape)

    @property
    def size(self) -> int:
        """How many devices it has."""
        return len(self.flat_devices)

    @property
    def abstract_mesh(self) -> AbstractMesh:
        """The axes alone. Its ids are positions in a launch on this mesh."""
        return AbstractMesh(self.axis_sizes, self.axis_names, None if self._shape else [0])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mesh) and self._key == other._key

    def __enter__(self) -> Self:
        """Makes this the thread's current mesh, as `set_mesh` does."""
        current.outer, current.mesh = (*current.outer, current.mesh), self
        return self

    def __exit__(self, *_: object) -> None:
        current.mesh, current.outer = current.outer[-1], current.outer[:-1]

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, ...]:
        return Mesh, (self.devices, self.axis_names)

    def __repr__(self) -> str:
        return f"Mesh({', '.join(f'{name!r}: {size}' for name, size in self._shape.items())})"


class _Current(threading.local):
    mesh: Mesh | None = None
    outer: tuple[Mesh | None, ...] = ()
    """What each open `with mesh:` found."""


current = _Current()


def make_mesh(
    shape: int | Sequence[int] | None = None,
    names: str | Sequence[str] | None = None,
    *,
    axis_shapes: int | Sequence[int] | None = None,
    axis_names: str | Sequence[str] | None = None,
    devices: Sequence[Device] | None = None,
) -> Mesh:
    """A mesh of the first devices of `devices`, or of the default client, in row-major order.

    `axis_shapes` and `axis_names` are JAX's names for the first two arguments.
    """
    if (shape is None) == (axis_shapes is None) or (names is None) == (axis_names is None):
        raise ArgumentTypeError("make_mesh takes one shape and one tuple of axis names.")
    lengths: Any = axis_shapes if shape is None else shape
    names = (axis_names or ()) if names is None else names
    sizes = as_int64s([lengths] if isinstance(lengths, numbers.Integral) else lengths, "shape", 1)
    available = (
        default_client().devices() if devices is None else list(np.array(devices, object).flat)
    )
    needed = math.prod(sizes)
    if needed > len(available):
        raise too_few_devices(f"A mesh of shape {sizes}", needed, len(available))
    return Mesh(np.array(available[:needed], object).reshape(sizes), names)
