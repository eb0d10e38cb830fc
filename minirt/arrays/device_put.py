"""Getting arrays onto devices, from the host or from other devices, and back."""

import copy
import numbers
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from minirt.arrays.array import Array, from_storage
from minirt.arrays.reshard import reshard
from minirt.client import default_client
from minirt.core.dtypes import AbstractValue, host_array
from minirt.core.tree_util import Tree, map_with_prefix, tree_map
from minirt.devices.buffer import Buffer
from minirt.devices.device import Device
from minirt.devices.transfer import transfers
from minirt.errors import ArgumentTypeError
from minirt.sharding.current_mesh import required_mesh
from minirt.sharding.named_sharding import ArrayType, NamedSharding, on_device
from minirt.sharding.partition import Sizes
from minirt.sharding.partition_spec import PartitionSpec

_Values = TypeVar("_Values")

Place = NamedSharding | PartitionSpec | Device | None
"""A spec is on the current mesh, and None is the first local device."""


def as_sharding(place: Place) -> NamedSharding:
    if isinstance(place, NamedSharding):
        return place
    if isinstance(place, PartitionSpec):
        return NamedSharding(required_mesh(f"{place}", "use NamedSharding(mesh, spec)"), place)
    if place is None:
        place = default_client().local_devices()[0]
    if not isinstance(place, Device):
        raise ArgumentTypeError(
            f"Expected a NamedSharding or a Device, but got {place!r}. Use NamedSharding(mesh, "
            "P(...))."
        )
    return on_device(place)


def device_put(
    x: Tree, sharding_or_device: Tree = None, *, device: Tree = None, sizes: Sizes | None = None
) -> Tree:
    """A snapshot of a host array, or a reshard of an `Array`, which returns at once.

    The blocks are even, except in the dimensions for which `sizes={dim: block_lengths}` is given.
    Tuples, dicts and lists of arrays are placed leaf by leaf, and the sharding may be nested too.
    `device` is JAX's name for the second argument.
    """
    if device is not None:
        if sharding_or_device is not None:
            raise ArgumentTypeError("device_put got a place twice. Leave out device=.")
        sharding_or_device = device

    def put(leaf: Any, target: Place) -> Any:
        if _is_sparse(leaf):
            return leaf.copy() if target is None else type(leaf)(leaf, device=target)
        if target is None and isinstance(leaf, Array):
            return copy.copy(leaf)
        return place(leaf, as_sharding(target), "x", sizes)

    mismatch = "The shardings are not nested as x is. Give one for each entry, or one for all."
    return map_with_prefix(put, x, sharding_or_device, _is_whole, mismatch)


def _is_sparse(x: object) -> bool:
    """A `csr_array` must plan its exchange anew, so its arrays do not move one by one."""
    return hasattr(type(x), "from_local_rows")


def _is_whole(x: object) -> bool:
    return _is_sparse(x) or _is_list_of_numbers(x)


def _is_list_of_numbers(x: object) -> bool:
    return isinstance(x, list) and all(
        isinstance(item, numbers.Number) or _is_list_of_numbers(item) for item in x
    )


def place(x: object, sharding: NamedSharding, what: str, sizes: Sizes | None = None) -> Array:
    mesh = sharding.mesh
    if isinstance(x, Buffer):
        x = from_storage(
            x.live_storage(what), on_device(x.device).array_type(x.dtype, x.ndim, what)
        )
    if isinstance(x, Array) and x.sharding.mesh.client is mesh.client:
        return _reshard(x, sharding.array_type(x.dtype, x.ndim, what), what, sizes)
    source = host_array(snapshot(x) if isinstance(x, Array) else x, what)
    kind = sharding.array_type(source.dtype, source.ndim, what)
    lengths = kind.tiling.block_lengths(source.shape, sizes)
    storage = transfers.scatter(
        mesh.client.scheduler, mesh.flat_ids, source, kind.tiling.boxes(lengths)
    )
    return from_storage(storage, kind, lengths)


def _reshard(x: Array, kind: ArrayType, what: str, sizes: Sizes | None) -> Array:
    source, target = x.array_type.tiling, kind.tiling
    storage, given = x.live_storage(what), target.checked_sizes(sizes)
    # Given sizes are checked against the shape, so they wait for it. Even blocks never do.
    lengths = target.block_lengths(x.shape, given) if given or x.known_lengths is not None else None
    value = AbstractValue(x.dtype, x.ndim)
    return from_storage(reshard(storage, value, source, target, given), kind, lengths)


def _map_arrays(function: Callable[[Array | Buffer], object], tree: Tree) -> Tree:
    return tree_map(lambda x: function(x) if isinstance(x, Array | Buffer) else x, tree)


def snapshot(x: Array | Buffer) -> np.ndarray:
    """Its values as they are now, read-only, and without a copy if there need be none."""
    return x._here()._snapshot() if isinstance(x, Array) else x.to_numpy()


def device_get(x: Tree) -> Tree:
    """`x`, with each `Array` in it, at any depth, as a read-only snapshot in NumPy."""
    return _map_arrays(snapshot, x)


def block_until_ready(x: _Values) -> _Values:
    """Wait for each `Array` in `x`, at any depth, and return `x`."""
    _map_arrays(lambda array: array.block_until_ready(), x)
    return x
