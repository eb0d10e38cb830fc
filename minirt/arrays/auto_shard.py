"""`auto_shard`: have large arrays sharded that are made with no place."""

import math
from collections.abc import Sequence

from minirt.client import default_client
from minirt.errors import ArgumentTypeError
from minirt.sharding.current_mesh import MeshScope
from minirt.sharding.mesh import Mesh, current, make_mesh
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition_spec import PartitionSpec

LARGE = 2**16
"""In elements. A smaller array is replicated, as work on it takes less time than an exchange."""
_LEAST_ROWS = 4
"""A device gets at least this much of a long axis."""


class _Auto:
    __slots__ = ("mesh",)

    def __init__(self) -> None:
        self.mesh: Mesh | None = None


auto = _Auto()


def auto_shard(mesh: Mesh | None = None) -> MeshScope:
    """Shard the arrays that `minirt.numpy` makes with no `device`: from now on, or in a `with`.

    One of at least 65,536 elements is sharded along its first long axis, over all of `mesh` or all
    devices. A smaller one is replicated there. It holds for all threads.
    """
    if not isinstance(mesh, Mesh | None):
        raise ArgumentTypeError(
            f"auto_shard takes a Mesh or None, but got {mesh!r}. Use make_mesh."
        )
    count = default_client().device_count()
    if mesh is None and current.mesh is not None and current.mesh.size == count:
        mesh = current.mesh  # Then arrays need not move to meet those that the user has placed.
    return MeshScope("auto_shard", auto, mesh or make_mesh((count,), ("devices",)))


def sharding_for(shape: Sequence[int], home: Mesh) -> NamedSharding | None:
    """Of a new array that would otherwise be replicated on `home`. None if it is to stay so."""
    mesh = auto.mesh
    if mesh is None or mesh.size == 1 or math.prod(shape) < LARGE or mesh.client is not home.client:
        return None
    long = [dim for dim, n in enumerate(shape) if n >= _LEAST_ROWS * mesh.size]
    dim = long[0] if long else list(shape).index(max(shape))
    names = mesh.axis_names
    return NamedSharding(mesh, PartitionSpec(*[None] * dim, names if names[1:] else names[0]))
