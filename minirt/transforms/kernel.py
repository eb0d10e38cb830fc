"""`kernel`: a numba kernel on whole arrays, on one device."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, overload

from minirt.arrays.array import Array
from minirt.arrays.device_put import as_sharding
from minirt.arrays.transfer_guard import note_transfer
from minirt.client import default_client
from minirt.core import tree_util
from minirt.core.python_code import Wrapper
from minirt.core.tree_util import Tree
from minirt.devices.buffer import Buffer
from minirt.devices.device import Device
from minirt.errors import ArgumentTypeError
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition_spec import PartitionSpec
from minirt.transforms.dispatch import Leaf, SpmdFunction
from minirt.transforms.loading import Placement
from minirt.transforms.transformed import transform


class _OnOneDevice(SpmdFunction, Wrapper):
    def __init__(
        self, function: Callable[..., object], device: Device | None, **options: Any
    ) -> None:
        super().__init__(function, **options)
        if not isinstance(device, Device | None):
            raise ArgumentTypeError(
                f"device must be a Device, but it is {device!r}. Take one from minirt.devices()."
            )
        self._device = device

    def as_helper(self) -> tuple[Callable[..., object], Mapping[str, object]]:
        return self.function, self._compile_options

    def _specs_of(self, call: tuple[object, ...]) -> Tree:
        """There are no specs. A string can only be static, but a dataclass is a pytree."""
        return tuple(None if isinstance(arg, str) else () for arg in call)

    def _context(self, args: tuple[object, ...], leaves: list[Leaf]) -> Hashable:
        # A sharded argument must be moved, so such a call never takes the fast path past this.
        if any(isinstance(x, Array) and not x.is_fully_replicated for x in leaves):
            note_transfer("minirt.kernel gathers a sharded Array onto one device")
        has_home = self._device or any(isinstance(leaf, Array | Buffer) for leaf in leaves)
        return None if has_home else default_client()

    def _place_arguments(
        self, tree: tuple[object, ...], leaves: list[Leaf], trace_mesh: Mesh | None = None
    ) -> tuple[Mesh, list[Placement]]:
        homes = (
            leaf.device if isinstance(leaf, Buffer) else leaf.sharding.mesh.flat_devices[0]
            for leaf in leaves
            if isinstance(leaf, Array | Buffer)
        )
        mesh = trace_mesh or as_sharding(self._device or next(homes, None)).mesh
        return mesh, [Placement(NamedSharding(mesh, PartitionSpec()))] * len(leaves)

    def _place_results(self, mesh: Mesh, tree: Tree) -> list[Placement]:
        return [Placement(NamedSharding(mesh, PartitionSpec())) for _ in tree_util.leaves(tree)]


@overload
def kernel(f: Callable[..., object], **options: Any) -> SpmdFunction: ...
@overload
def kernel(f: None = None, **options: Any) -> Callable[[Callable[..., object]], SpmdFunction]: ...
@transform
def kernel(
    f: Any = None,
    *,
    device: Device | None = None,
    out_shapes: Tree = None,
    donate_argnums: int | Sequence[int] = (),
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    **options: object,
) -> Any:
    """Compile `f` with numba, to run on whole arrays on one device.

    That is `device`, or else the first device of the first `Array` among the arguments. The other
    options are `shard_map`'s. Without `f` this is a decorator.

    Another kernel can call the result as a helper, on its own device. With `out_shapes`, a function
    that `jit` traces can call it too, and each device of that launch then runs it.
    """
    return _OnOneDevice(
        f,
        device,
        out_shapes=out_shapes,
        donate_argnums=donate_argnums,
        static_argnums=static_argnums,
        static_argnames=static_argnames,
        **options,
    )
