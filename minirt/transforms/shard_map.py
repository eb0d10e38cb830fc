"""`shard_map`: a kernel on each device's blocks, as specs shard them."""

import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, overload

from minirt.arrays.array import Array
from minirt.core import tree_util
from minirt.core.tree_util import Tree
from minirt.errors import ArgumentTypeError
from minirt.sharding.current_mesh import current, required_mesh
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition_spec import PartitionSpec, checked_spec
from minirt.transforms.dispatch import Leaf, SpmdFunction
from minirt.transforms.loading import Placement
from minirt.transforms.transformed import transform


class _Specs(enum.Enum):
    OF_THE_ARGUMENTS = enum.auto()


class ShardMap(SpmdFunction):
    def __init__(
        self,
        function: Callable[..., object],
        mesh: Mesh | None,
        in_specs: Tree,
        out_specs: Tree,
        **options: Any,
    ) -> None:
        super().__init__(function, **options)
        if not isinstance(mesh, Mesh | None):
            raise ArgumentTypeError(f"mesh must be a Mesh, but it is {mesh!r}. Use make_mesh.")
        self._mesh = mesh
        self._follows_current_mesh = mesh is None
        self._in_specs = tree_util.normalize(in_specs)
        self._out_specs = tree_util.normalize(out_specs)
        if mesh is not None:  # so that bad specs are refused now
            if in_specs is not _Specs.OF_THE_ARGUMENTS:
                _placements(mesh, self._in_specs, "in_specs")
            _placements(mesh, self._out_specs, "out_specs")

    def _specs_of(self, call: tuple[object, ...]) -> Tree:
        return self._binder.entries(self._in_specs, call, PartitionSpec())

    def _mesh_for(self, leaves: Sequence[Leaf]) -> Mesh:
        meshes = (leaf.sharding.mesh for leaf in leaves if isinstance(leaf, Array))
        return (
            self._mesh
            or current.mesh
            or next((mesh for mesh in meshes if mesh.shape), None)
            or required_mesh(f"The shard_map of {self._kernel.source.name}", "pass mesh=")
        )

    def _place_arguments(
        self, tree: tuple[object, ...], leaves: list[Leaf], trace_mesh: Mesh | None = None
    ) -> tuple[Mesh, list[Placement]]:
        mesh = self._mesh_for(leaves)
        if self._in_specs is _Specs.OF_THE_ARGUMENTS:
            as_it_lies = functools.partial(_as_it_lies, mesh)
            return mesh, list(map(as_it_lies, leaves, tree_util.paths(tree, "args")))
        prefix = _placements(mesh, self._specs_of(tree), "in_specs")
        return mesh, list(tree_util.broadcast_prefix(prefix, tree, "in_specs", "the call"))

    def _place_results(self, mesh: Mesh, tree: Tree) -> list[Placement]:
        prefix = _placements(mesh, self._out_specs, "out_specs")
        return list(tree_util.broadcast_prefix(prefix, tree, "out_specs", "the kernel's result"))


def _placements(mesh: Mesh, specs: Tree, name: str) -> Tree:
    if isinstance(specs, tuple):
        return tree_util.map_children(functools.partial(_placements, mesh), specs, name)
    spec = checked_spec(specs, name)
    spec.check_names(mesh.axis_names, name)
    return Placement(NamedSharding(mesh, spec))


def _as_it_lies(mesh: Mesh, leaf: Leaf, name: str) -> Placement:
    spec = leaf.sharding.spec if isinstance(leaf, Array) else PartitionSpec()
    return _placements(mesh, spec, f"With in_specs left out, the sharding of {name}")


@overload
def shard_map(f: Callable[..., object], *, out_specs: Tree, **options: Any) -> SpmdFunction: ...
@overload
def shard_map(
    f: None = None, *, out_specs: Tree, **options: Any
) -> Callable[[Callable[..., object]], SpmdFunction]: ...
@transform
def shard_map(
    f: Any = None,
    *,
    mesh: Mesh | None = None,
    in_specs: Tree = _Specs.OF_THE_ARGUMENTS,
    out_specs: Tree,
    out_shapes: Any = None,
    donate_argnums: int | Sequence[int] = (),
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    check_vma: bool = True,
    interpret: bool = False,
    **options: object,
) -> Any:
    """Compile `f` with numba, to run once on each device of `mesh` on that device's blocks.

    `in_specs` say how the arguments are sharded, and `out_specs` how the results are joined.
    Without `f` this is a decorator. `check_vma=False` skips the checks for a forgotten reduction
    and for block lengths that differ. `interpret=True` runs `f` as Python, and waits for it.

    `f` means what it means in Python, unless `semantics="numba"` asks for numba's arithmetic. A
    static argument is a constant of the kernel, which is compiled for each of its values.

    Without `mesh`, a call runs on the current mesh, or else on that of its first sharded argument.
    Without `in_specs`, each `Array` is taken as it lies, and anything else is replicated.

    `out_shapes` are the results' global `ShapeSpec`s, or a function that gives them from the
    arguments'. With them, a function that `jit` traces can call the kernel.
    """
    return ShardMap(
        f,
        mesh,
        in_specs,
        out_specs,
        out_shapes=out_shapes,
        donate_argnums=donate_argnums,
        static_argnums=static_argnums,
        static_argnames=static_argnames,
        check_vma=check_vma,
        interpret=interpret,
        **options,
    )
