"""`jit` without a trace: a kernel on one device, or a host function that launches kernels."""

import functools
import itertools
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, overload

from minirt.arrays.array import Array
from minirt.arrays.device_put import as_sharding
from minirt.arrays.transfer_guard import is_guarded, note_transfer
from minirt.client import default_client
from minirt.compile.kernels.kernel import Kernel
from minirt.core import tree_util
from minirt.core.python_code import Wrapper
from minirt.core.tree_nodes import StaticNode, split_call
from minirt.core.tree_util import Tree
from minirt.devices.buffer import Buffer
from minirt.devices.device import Device
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import on_device
from minirt.transforms import host_functions
from minirt.transforms.binding import Statics
from minirt.transforms.dispatch import KernelOptions, Leaf, SpmdFunction
from minirt.transforms.loading import Placement
from minirt.transforms.pmap import PMap, pmap
from minirt.transforms.shard_map import ShardMap, shard_map
from minirt.transforms.transformed import keeps_recipe


class _OnOneDevice(SpmdFunction, Wrapper):
    def __init__(
        self, function: Callable[..., object], options: KernelOptions, device: Device | None
    ) -> None:
        super().__init__(function, options)
        if not isinstance(device, Device | None):
            raise ArgumentTypeError(
                f"device must be a Device, but it is {device!r}. Take one from minirt.devices()."
            )
        self._device = device
        self._is_host_function: bool | None = None

    def as_helper(self) -> tuple[Callable[..., object], Mapping[str, object]]:
        return self.function, self._options.compile_options

    def _call(self, args: tuple[object, ...]) -> Tree:
        if self._is_host_function is None:  # what it launches may have been defined after it
            self._is_host_function = _is_host_function(self.function)
        if self._is_host_function:
            given = [arg.value if isinstance(arg, StaticNode) else arg for arg in args]
            positional, keywords = split_call(args, given)
            return _host_function(self.function, self._options, self._device)(
                *positional, **keywords
            )
        # A sharded argument must be moved, so such a call never takes the fast path past this.
        leaves = tree_util.leaves(tree_util.normalize(args)) if is_guarded() else ()
        if any(isinstance(x, Array) and not x.is_fully_replicated for x in leaves):
            note_transfer("minirt.kernel gathers a sharded Array onto one device")
        return super()._call(args)

    def _specs_of(self, call: tuple[object, ...]) -> Tree:
        """`jit` has no specs. A string can only be static, but a dataclass is a pytree."""
        return tuple(None if isinstance(arg, str) else () for arg in call)

    def _context(self, args: tuple[object, ...], leaves: list[Leaf]) -> Hashable:
        has_home = self._device or any(isinstance(leaf, Array | Buffer) for leaf in leaves)
        return None if has_home else default_client()

    def _place_arguments(
        self, tree: tuple[object, ...], leaves: list[Leaf]
    ) -> tuple[Mesh, list[Placement]]:
        homes = [
            leaf.device if isinstance(leaf, Buffer) else leaf.sharding.mesh.flat_devices[0]
            for leaf in leaves
            if isinstance(leaf, Array | Buffer)
        ]
        sharding = as_sharding(self._device or next(iter(homes), None))
        return sharding.mesh, [Placement(sharding)] * len(leaves)

    def _place_results(self, mesh: Mesh, tree: Tree) -> list[Placement]:
        return [Placement(on_device(mesh.flat_devices[0])) for _ in tree_util.leaves(tree)]


@overload
def kernel(f: Callable[..., object], **options: Any) -> SpmdFunction: ...
@overload
def kernel(f: None = None, **options: Any) -> Callable[[Callable[..., object]], SpmdFunction]: ...
@keeps_recipe
def kernel(
    f: Callable[..., object] | None = None,
    *,
    device: Device | None = None,
    donate_argnums: int | Sequence[int] = (),
    static_argnums: int | Sequence[int] = (),
    static_argnames: str | Sequence[str] = (),
    **numba_options: object,
) -> SpmdFunction | Callable[[Callable[..., object]], SpmdFunction]:
    """Compile `f` with numba, to run on whole arrays on one device.

    That is `device`, or else the first device of the first `Array` among the arguments. The other
    options are `shard_map`'s. Without `f` this is a decorator. Another kernel can call the result
    as a helper, on its own device.
    """
    statics = Statics.of(static_argnums, static_argnames)
    options = KernelOptions(donate_argnums, False, numba_options, statics)
    build = functools.partial(_OnOneDevice, options=options, device=device)
    return build if f is None else build(f)


def _is_host_function(function: Callable[..., object]) -> bool:
    return host_functions.reaches(function, (shard_map, pmap), (ShardMap, PMap))


def kernel_jit(
    function: Callable[..., object],
    device: Device | None,
    donate_argnums: int | Sequence[int],
    numba_options: Mapping[str, object],
    statics: Statics,
) -> Callable[..., Tree]:
    options = KernelOptions(donate_argnums, False, numba_options, statics)
    if isinstance(function, SpmdFunction):
        _refuse({"device": device} if device else {}, function)
        is_changed = donate_argnums != () or numba_options or statics
        return function.with_options(options) if is_changed else function
    if _is_host_function(function):
        return _host_function(function, options, device)
    return _OnOneDevice(function, options, device)


def _refuse(options: Mapping[str, object], function: Callable[..., object]) -> None:
    if options:
        raise InvalidArgumentError(
            f"jit cannot apply {', '.join(options)} to {getattr(function, '__name__', function)}, "
            "which launches kernels on a mesh. Give a mesh and compile options to shard_map itself."
        )


def _host_function(
    function: Callable[..., object], options: KernelOptions, device: Device | None
) -> Callable[..., Tree]:
    """It stays Python, so only donation applies: it deletes the arguments once it has returned."""
    Kernel(function, options.compile_options)  # which names a misspelt option
    chosen = {name: value for name, value in options.compile_options.items() if value is not False}
    _refuse(chosen | ({"device": device} if device else {}), function)
    if options.donate_argnums == ():
        return function

    @functools.wraps(function)
    def donating(*args: object, **kwargs: object) -> Tree:
        donated = tree_util.donated_leaves(options.donate_argnums, (0,) * len(args))
        result = function(*args, **kwargs)
        given = tree_util.leaves(list(itertools.compress(args, donated)))
        returned = tree_util.leaves(result)
        for leaf in given:
            if isinstance(leaf, Array) and not any(leaf is each for each in returned):
                leaf.delete()
        return result

    return donating
