"""Compiling and launching the program of one operation."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

from minirt.arrays.array import Array
from minirt.compile import ir
from minirt.core.caching import BoundedCache
from minirt.devices.execution.launcher import LaunchOptions, pack_scalar
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition_spec import PartitionSpec
from minirt.sharding.tiling import Lengths
from minirt.tracing.computation import program_for

Axes = tuple[tuple[str, ...], ...]
"""For each dimension, the mesh axes that cut it."""


def spec_of(axes: Axes) -> PartitionSpec:
    entries = [names[0] if len(names) == 1 else names or None for names in axes]
    while entries and entries[-1] is None:
        entries.pop()
    return PartitionSpec(*entries)


def launch(
    name: str,
    mesh: Mesh,
    build: Callable[..., ir.Value],
    settings: tuple[Hashable, ...],
    operands: Sequence[Any],
    axes: Axes,
    lengths: Lengths | None,
) -> Array:
    """Run `build(builder, *blocks, *settings)` on scalars, and on arrays as they lie."""
    types = tuple([(x.dtype, x.ndim) for x in operands])

    def load() -> tuple[Any, ...]:
        b = ir.Builder(name)
        result = build(b, *(b.parameter(dtype, [None] * rank) for dtype, rank in types), *settings)
        program = program_for(b.finish([result]), mesh.size)
        launcher = mesh.client.scheduler.load(
            program.spec(mesh.shape, mesh.flat_ids), mesh.flat_ids
        )
        sharding = NamedSharding(mesh, spec_of(axes))
        return program, launcher, sharding.array_type(result.dtype, result.ndim, "The result")

    key = mesh, build, settings, types, axes
    caches = mesh.client.dispatch_caches
    cache = caches.get(launch) or caches.setdefault(launch, BoundedCache(4096))
    program, launcher, array_type = cache.lookup(key, load)
    arguments = [x.live_storage() if isinstance(x, Array) else pack_scalar(x) for x in operands]
    task = program.python_task()
    (storage,) = launcher.launch(arguments, task and LaunchOptions(python_task=task))
    return Array(storage, array_type, lengths)
