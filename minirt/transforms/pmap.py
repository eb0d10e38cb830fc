"""`pmap`: a kernel on one device for each index of a mapped axis."""

import itertools
import numbers
from collections.abc import Callable, Hashable, Sequence
from typing import Any, overload

from minirt.arrays.array import Array
from minirt.client import default_client, too_few_devices
from minirt.compile.program import Program
from minirt.core import tree_util
from minirt.core.tree_util import Tree
from minirt.devices.device import Device
from minirt.errors import InvalidArgumentError
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition_spec import PartitionSpec
from minirt.transforms.binding import argument_numbers
from minirt.transforms.dispatch import Leaf, SpmdFunction
from minirt.transforms.loading import Placement
from minirt.transforms.transformed import transform


class PMap(SpmdFunction):
    def __init__(
        self,
        function: Callable[..., object],
        axis_name: str,
        in_axes: Tree,
        out_axes: Tree,
        devices: Sequence[Device] | None,
        **options: Any,
    ) -> None:
        super().__init__(function, **options)
        self._axis_name = axis_name
        self._in_axes = tree_util.normalize(in_axes)
        self._out_axes = tree_util.normalize(out_axes)
        self._devices = None if devices is None else list(devices)

    def _specs_of(self, call: tuple[object, ...]) -> Tree:
        return self._binder.entries(self._in_axes, call, 0)

    def _mapped_dims(self, tree: tuple[object, ...], leaves: list[Leaf]) -> list[int]:
        axes = tree_util.broadcast_prefix(self._specs_of(tree), tree, "in_axes", "the call")
        pairs = zip(axes, leaves, strict=True)
        return [_checked_axis(axis, leaf.ndim, "in_axes") for axis, leaf in pairs]

    def _context(self, args: tuple[object, ...], leaves: list[Leaf]) -> Hashable:
        """The mesh depends on the mapped length, which only a pmap's result has in its type."""
        dims = self._mapped_dims(tree_util.normalize(args), leaves)
        mapped = [(leaf, dim) for leaf, dim in zip(leaves, dims, strict=True) if dim >= 0]
        if all(isinstance(x, Array) and x.array_type.unit_dim == dim for x, dim in mapped):
            return None
        lengths = [self._length(leaf, dim) for leaf, dim in mapped]
        return None if self._devices else default_client(), *lengths

    def _place_arguments(
        self, tree: tuple[object, ...], leaves: list[Leaf], trace_mesh: Mesh | None = None
    ) -> tuple[Mesh, list[Placement]]:
        dims = self._mapped_dims(tree, leaves)
        mapped = [(value, dim) for value, dim in zip(leaves, dims, strict=True) if dim >= 0]
        sizes = {self._length(value, dim) for value, dim in mapped}
        if len(sizes) != 1 or 0 in sizes:
            raise InvalidArgumentError(
                "pmap needs mapped axes of one length above 0, but their lengths are "
                f"{sorted(sizes)}. Check in_axes."
            )
        [size] = sizes
        available = self._devices or default_client().local_devices()
        own = [at for at, device in enumerate(available) if device.is_addressable]
        if size == len(own) < len(available):  # as in JAX, each process maps over its own devices
            if own[-1] - own[0] >= size:
                raise InvalidArgumentError(
                    "In pmap's devices, those of each process must follow one another. Sort them "
                    "by process_index."
                )
            available = available[own[0] : own[-1] + 1]
        if size > len(available):
            raise too_few_devices(f"A pmap over an axis of length {size}", size, len(available))
        if self._devices is not None and size < len(available):
            raise InvalidArgumentError(
                f"pmap was given {len(available)} devices, but the mapped axis has length {size}. "
                "Make them equal."
            )
        mesh = Mesh(available[:size], self._axis_name)
        return mesh, [self._placement(mesh, dim) for dim in dims]

    def _launch_mesh(self, mesh: Mesh, program: Program) -> Mesh:
        """Collectives cover the job. A kernel that has none needs nothing of other processes."""
        if not (program.group_keys or self.is_interpreted):
            return mesh
        if self._devices is not None:
            return Mesh(self._devices, self._axis_name)
        processes = itertools.groupby(mesh.client.devices(), lambda device: device.process_index)
        devices = [list(own)[: mesh.size] for _, own in processes]
        if (fewest := min(map(len, devices))) < mesh.size:
            raise too_few_devices(
                f"In each process, a pmap of length {mesh.size}", mesh.size, fewest
            )
        return Mesh(list(itertools.chain.from_iterable(devices)), self._axis_name)

    def _length(self, value: Leaf, dim: int) -> int:
        if isinstance(value, Array) and value.array_type.unit_dim == dim:
            return value.array_type.tiling.counts[
                dim
            ]  # known without waiting for the pmap that makes it
        return value.shape[dim]

    def _place_results(self, mesh: Mesh, tree: Tree) -> list[Placement]:
        axes = tree_util.broadcast_prefix(self._out_axes, tree, "out_axes", "the kernel's result")
        pairs = zip(axes, tree_util.leaves(tree), strict=True)
        return [
            self._placement(mesh, _checked_axis(axis, value.ndim + 1, "out_axes"))
            for axis, value in pairs
        ]

    def _placement(self, mesh: Mesh, dim: int) -> Placement:
        spec = PartitionSpec(*[None] * dim, self._axis_name) if dim >= 0 else PartitionSpec()
        return Placement(NamedSharding(mesh, spec), dim)


def _checked_axis(axis: object, ndim: int, name: str) -> int:
    """The dimension that is mapped, or -1 for none."""
    if axis is None:
        return -1
    if not isinstance(axis, numbers.Integral) or not -ndim <= int(axis) < ndim:
        raise InvalidArgumentError(
            f"{name} has {axis!r} for a value of {ndim} dimension(s). Use one of its axes, or None "
            "to leave it whole."
        )
    return int(axis) % ndim


@overload
def pmap(
    f: Callable[..., object], axis_name: str | None = None, **options: Any
) -> SpmdFunction: ...
@overload
def pmap(
    f: None = None, axis_name: str | None = None, **options: Any
) -> Callable[[Callable[..., object]], SpmdFunction]: ...
@transform
def pmap(
    f: Any = None,
    axis_name: str | None = None,
    *,
    in_axes: Tree = 0,
    out_axes: Tree = 0,
    devices: Sequence[Device] | None = None,
    donate_argnums: int | Sequence[int] = (),
    static_broadcasted_argnums: int | Sequence[int] = (),
    check_vma: bool = True,
    interpret: bool = False,
    **options: Any,
) -> Any:
    """Run `f` on one device for each index of the mapped axis, and stack the results.

    In a job, each process maps over its own devices, and collectives cover all processes'.
    """
    if "out_shapes" in options:
        raise InvalidArgumentError("A trace cannot call a pmap. Give out_shapes to a shard_map.")
    static = argument_numbers(static_broadcasted_argnums, "static_broadcasted_argnums")
    return PMap(
        f,
        "pmap" if axis_name is None else axis_name,
        in_axes,
        out_axes,
        devices,
        donate_argnums=donate_argnums,
        static_argnums=static
        + argument_numbers(options.pop("static_argnums", ()), "static_argnums"),
        check_vma=check_vma,
        interpret=interpret,
        **options,
    )
