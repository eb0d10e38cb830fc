"""A launch on a mesh that spans processes, whose arguments and results are each process's own.

The process's devices must follow one another in the mesh.
"""

from minirt.core.tree_util import Tree, tree_map
from minirt.devices.execution.handles import JoinedStorage, ShardedStorage
from minirt.devices.execution.launcher import LaunchArgument
from minirt.sharding.array import Array
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import NamedSharding


def _first_own(mesh: Mesh) -> int:
    return next(at for at, device in enumerate(mesh.flat_devices) if device.is_addressable)


def widened(argument: LaunchArgument, mesh: Mesh) -> LaunchArgument:
    if not isinstance(argument, ShardedStorage):
        return argument
    own = (at for at, device in enumerate(mesh.flat_devices) if device.is_addressable)
    return JoinedStorage({at: (argument, index) for index, at in enumerate(own)})


def narrowed(results: Tree, own_mesh: Mesh | None) -> Tree:
    if own_mesh is None:
        return results

    def own_part(x: Array) -> Array:
        sharding = NamedSharding(own_mesh, x.sharding.spec)
        array_type = sharding.array_type(x.dtype, x.ndim, "A result", x.array_type.unit_dim)
        return type(x)(
            x.live_storage().part(_first_own(x.sharding.mesh), own_mesh.size), array_type
        )

    return tree_map(own_part, results)
