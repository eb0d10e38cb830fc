"""Launches that give an array another sharding, within a process or between processes."""

import functools
import itertools
from collections.abc import Hashable, Mapping, Sequence

import numpy as np

from minirt.arrays import reshard_native as local
from minirt.arrays.reshard_job_native import NO_BLOCK, SpanningGeometry, reshard_across_processes
from minirt.collectives.communicator import CommunicatorSet
from minirt.collectives.groups.resolve import group_key
from minirt.core.dtypes import AbstractValue
from minirt.devices.execution.handles import JoinedStorage, ShardedStorage
from minirt.devices.execution.launcher import LaunchArgument, pack_scalar
from minirt.devices.execution.loaded_program import ProgramSpec
from minirt.devices.transfer import transfers
from minirt.native.language.structs import Arena
from minirt.sharding.partition import Tiling, edges

_Given = Mapping[int, tuple[int, ...]]
"""The target's block lengths, in the dimensions that are not cut evenly."""

_NO_EDGES = pack_scalar(np.int64(0))
"""The second argument of a reshard whose blocks are all even."""


def reshard(
    storage: ShardedStorage, value: AbstractValue, source: Tiling, target: Tiling, given: _Given
) -> ShardedStorage:
    scheduler, given = target.mesh.client.scheduler, dict(sorted(given.items()))
    key = *_program_key(source), *_program_key(target), value
    if _can_copy_locally(source, target):
        make = functools.partial(_local_spec, value, source, target, given)
        launcher = scheduler.load_built_in((*key, *given), make, target.mesh.flat_ids)
        given_edges: LaunchArgument = _NO_EDGES
        if given:
            holder = target.mesh.flat_ids[(target.local_positions or [0])[0]]
            table = np.array(_edge_table(given), np.int64)
            given_edges = transfers.copy_block(scheduler, holder, table)
        return launcher.launch([storage, given_edges])[0]
    # The target's devices come first, so that their results are the start of the table.
    ids = tuple(dict.fromkeys((*target.mesh.flat_ids, *source.mesh.flat_ids)))
    make = functools.partial(_spanning_spec, value, source, target, given, ids)
    launcher = scheduler.load_built_in((*key, *given.items()), make, ids)
    in_source = {device_id: position for position, device_id in enumerate(source.mesh.flat_ids)}
    own = launcher.loaded.local_positions or [0]
    parts = {at: (storage, in_source.get(ids[at], 0)) for at in own}
    [moved] = launcher.launch([JoinedStorage(parts)])
    return moved.part(0, target.mesh.size)


def _can_copy_locally(source: Tiling, target: Tiling) -> bool:
    """Whether each process of the target holds every block. All processes find the same."""
    if all(len(tiling.local_positions) == tiling.mesh.size for tiling in (source, target)):
        return True
    held = {
        (device.process_index, block)
        for device, block in zip(source.mesh.flat_devices, source.blocks, strict=True)
    }
    return held.issuperset(itertools.product(target.mesh.processes, source.holders))


def _program_key(tiling: Tiling) -> tuple[Hashable, ...]:
    """The tiling without its devices: a scheduler that held those would keep its client alive."""
    return tiling.axes, tuple(tiling.mesh.shape.items()), tiling.mesh.flat_ids


def _edge_table(given: _Given) -> list[int]:
    return [edge for lengths in given.values() for edge in edges(lengths)]


def _cuts(source: Tiling, target: Tiling, given: _Given) -> list[local.DimensionMove]:
    first_edges = dict(zip(given, edges([len(each) + 1 for each in given.values()]), strict=False))
    return [
        local.DimensionMove(
            count, factors, [block[dim] for block in target.blocks], first_edges.get(dim)
        )
        for dim, (count, factors) in enumerate(zip(source.counts, target.factors, strict=True))
    ]


def _local_spec(value: AbstractValue, source: Tiling, target: Tiling, given: _Given) -> ProgramSpec:
    holders = [source.local_holders.get(block, 0) for block in np.ndindex(source.counts)]
    return local.spec(value, _cuts(source, target, given), holders)


def _spanning_spec(
    value: AbstractValue, source: Tiling, target: Tiling, given: _Given, ids: Sequence[int]
) -> ProgramSpec:
    """A device takes its parts from one copy of the source: its own, or one in its process."""
    numbers = {block: number for number, block in enumerate(np.ndindex(source.counts))}
    positions = {device_id: position for position, device_id in enumerate(ids)}
    holders: list[list[int]] = [[] for _ in numbers]
    blocks, copies, nearby = [NO_BLOCK] * len(ids), [0] * len(ids), {}
    for device, block in zip(source.mesh.flat_devices, source.blocks, strict=True):
        position, number = positions[device.id], numbers[block]
        blocks[position], copies[position] = number, len(holders[number])
        holders[number].append(position)
        nearby[device.process_index] = copies[position]
    for position, device in enumerate(target.mesh.flat_devices):
        if blocks[position] == NO_BLOCK:
            copies[position] = nearby.get(device.process_index, position % len(holders[0]))
    arena = Arena()
    geometry = SpanningGeometry(arena.allocate(SpanningGeometry.SIZE))
    first_holders = [of_block[0] for of_block in holders]
    local.fill_geometry(geometry, arena, _cuts(source, target, given), first_holders)
    geometry.target_size, geometry.given_edges = target.mesh.size, arena.words(_edge_table(given))
    geometry.source_blocks, geometry.copies = arena.words(blocks), arena.words(copies)
    return ProgramSpec(
        "a reshard",
        reshard_across_processes.address,
        1,
        [value],
        CommunicatorSet([group_key(None, None, False)], {"all": len(ids)}, ids),
        (geometry, arena),
        identity=repr((blocks, target.blocks, target.factors, given)),
    )
