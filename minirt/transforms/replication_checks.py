"""The checks that keep a `shard_map`'s blocks meaning one global array."""

import functools
import itertools
from collections.abc import Iterator, Sequence

from minirt.devices.execution.loaded_program import Check
from minirt.devices.execution.shape_checks_native import SAME_BITS, SAME_LENGTH, SAME_PARTITION
from minirt.sharding.mesh import Mesh
from minirt.sharding.partition import Tiling, device_groups


def argument_checks(tilings: Sequence[Tiling | None], names: Sequence[str]) -> Iterator[Check]:
    """Dimensions of one length along the same mesh axes must have the same block lengths."""
    sharded = [
        (index, dim, tiling)
        for index, tiling in enumerate(tilings)
        if tiling is not None
        for dim in range(tiling.ndim)
        if tiling.counts[dim] > 1
    ]
    for (first, first_dim, tiling), (second, second_dim, other) in itertools.combinations(
        sharded, 2
    ):
        if tiling.axes[first_dim] == other.axes[second_dim]:
            where = (
                f"Dimension {first_dim} of {names[first]} and "
                f"dimension {second_dim} of {names[second]}"
            )
            complain = functools.partial(
                _lengths_differ, where, tiling.axes[first_dim], tiling.mesh.flat_ids
            )
            yield Check(
                complain,
                SAME_PARTITION,
                first,
                first_dim,
                second,
                other_dim=second_dim,
                line=tiling.line(first_dim),
            )


def _lengths_differ(
    where: str, axes: tuple[str, ...], ids: Sequence[int], position: int, a: int, b: int
) -> str:
    return (
        f"{where} have one length and lie along {_axes_text(axes)}, but their blocks differ: "
        f"device {ids[position]} has {a} and {b}. Make them agree with device_put(x, sharding, "
        "sizes=...), even out a ragged one with device_put(x, x.sharding), or pass check_vma=False "
        "if they are unrelated."
    )


def copy_checks(
    mesh: Mesh, tilings: Sequence[Tiling | None], names: Sequence[str]
) -> Iterator[Check]:
    """Each process places its own copy of a host value, so the copies of a block must agree."""
    processes = [device.process_index for device in mesh.flat_devices]
    for index, tiling in enumerate(tilings if len(mesh.processes) > 1 else ()):
        holders: dict[tuple[int, ...], dict[int, int]] = {}  # a position in each process, by block
        for position, process in enumerate(processes):
            block = () if tiling is None else tiling.blocks[position]
            holders.setdefault(block, {}).setdefault(process, position)
        for first, *others in (positions.values() for positions in holders.values()):
            for other in others:
                complain = functools.partial(
                    _host_values_differ, names[index], processes[first], processes[other]
                )
                yield Check(complain, SAME_BITS, index, position=first, other=other)


def _host_values_differ(name: str, first: int, second: int, *_: int) -> str:
    return (
        f"The value of {name} differs between processes {first} and {second}, but its spec says "
        "that they hold copies of it. Give all the same value (seed any random numbers), use "
        "make_array_from_process_local_data for parts that differ, or pass check_vma=False."
    )


def result_checks(index: int, tiling: Tiling, name: str, check_copies: bool) -> Iterator[Check]:
    """Blocks must tile an array, and copies of a block must agree."""
    ids, lines = tiling.mesh.flat_ids, [tiling.line(dim) for dim in range(tiling.ndim)]
    # A copy's twin differs from it along one axis only, so a failure can name that axis.
    twins = {
        position: (axis, first)
        for axis in tiling.mesh.axis_names
        if axis not in tiling.used_axes
        for first, *copies in device_groups(tiling.mesh, (axis,))
        for position in copies
    }
    for position, block in enumerate(tiling.blocks):
        if position in twins:
            axis, twin = twins[position]
            differ = functools.partial(_copies_differ, name, axis, ids[twin], ids[position])
            for dim in range(tiling.ndim):
                yield Check(functools.partial(differ, dim), SAME_LENGTH, index, dim, twin, position)
            if check_copies:
                yield Check(functools.partial(differ, None), SAME_BITS, index, 0, twin, position)
            continue
        for dim in range(tiling.ndim):
            if (peer := lines[dim][block[dim]]) != position:
                complain = functools.partial(_no_tiling, name, dim, ids[position], ids[peer])
                yield Check(complain, SAME_LENGTH, index, dim, peer, position)


def _copies_differ(
    name: str, axis: str, first: int, second: int, dim: int | None, _: int, a: int, b: int
) -> str:
    how = "" if dim is None else f" (in dimension {dim}, lengths {b} and {a})"
    way_out = ", or pass check_vma=False to keep the first device's" if dim is None else ""
    return (
        f"The {name} differs along mesh axis {axis!r}: devices {first} and {second} returned "
        f"different values{how}, but out_specs leaves that axis out, which says that they are "
        f"copies. Reduce it with psum(x, {axis!r}) or the like, or name the axis in "
        f"out_specs{way_out}."
    )


def _no_tiling(name: str, dim: int, first: int, second: int, _: int, a: int, b: int) -> str:
    return (
        f"The blocks of the {name} do not tile an array: in dimension {dim}, device {first} has "
        f"length {a} and device {second} has {b}. Lengths may differ only along the mesh axes "
        "that out_specs names for that dimension."
    )


def _axes_text(axes: tuple[str, ...]) -> str:
    return f"mesh axis {axes[0]!r}" if len(axes) == 1 else f"mesh axes {axes}"
