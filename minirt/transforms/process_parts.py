"""A launch on a mesh that spans processes, whose arguments and results are each process's own.

The process's devices must follow one another in the mesh. `own` lists their positions.
"""

from collections.abc import Sequence

from minirt.arrays.array import Array, from_storage
from minirt.core.tree_util import Tree, tree_map
from minirt.devices.execution.handles import JoinedStorage, ShardedStorage
from minirt.devices.execution.launcher import LaunchArgument
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import NamedSharding


def widened(argument: LaunchArgument, own: Sequence[int]) -> LaunchArgument:
    if not isinstance(argument, ShardedStorage):
        return argument
    return JoinedStorage({at: (argument, index) for index, at in enumerate(own)})


def narrowed(results: Tree, own_mesh: Mesh | None, own: Sequence[int]) -> Tree:
    if own_mesh is None:
        return results

    def own_part(x: Array) -> Array:
        sharding = NamedSharding(own_mesh, x.sharding.spec)
        array_type = sharding.array_type(x.dtype, x.ndim, "A result", x.array_type.unit_dim)
        return from_storage(x.live_storage().part(own[0], len(own)), array_type)

    return tree_map(own_part, results)
