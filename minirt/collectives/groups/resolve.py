"""Group keys: the text by which compiled code names its groups, and their meaning in a launch."""

import collections
import json
import math
from collections.abc import Mapping, Sequence

import numpy as np

from minirt.collectives.groups import GroupList, parse_replica_groups
from minirt.errors import ArgumentTypeError, InvalidArgumentError

Group = tuple[int, ...]


def group_key(axis_name: object, index_groups: object, in_mesh_order: bool) -> str:
    key: dict[str, object] = {}
    if isinstance(axis_name, GroupList):
        key["list"] = str(axis_name)
    elif axis_name is not None:
        names = axis_name if isinstance(axis_name, tuple) else (axis_name,)
        if not all(isinstance(name, str) for name in names):
            raise ArgumentTypeError(
                f"axis_name must be a name, a tuple of names or a replica group list such as "
                f"ReplicaGroups([[0, 1], [2, 3]]), but it is {axis_name!r}"
            )
        key["axes"] = names
        if in_mesh_order and len(names) > 1:
            key["in_mesh_order"] = True
    if isinstance(index_groups, GroupList):
        key["within"] = index_groups.groups()
    elif index_groups is not None:
        if not isinstance(index_groups, tuple) or not all(map(_is_group, index_groups)):
            raise ArgumentTypeError(
                f"axis_index_groups must be lists of positions, such as [[0, 1], [2, 3]], but it "
                f"is {index_groups!r}"
            )
        key["within"] = index_groups
    return json.dumps(key)


def _is_group(value: object) -> bool:
    return isinstance(value, tuple) and all(type(item) is int for item in value)


def describe_group_key(text: str) -> str:
    key = json.loads(text)
    if "list" in key:
        return f"replica groups {key['list']}"
    if "axes" not in key:
        return "all devices"
    names = key["axes"]
    return f"axis {names[0]!r}" if len(names) == 1 else f"axes {tuple(names)}"


def groups_of(text: str, axes: Mapping[str, int]) -> list[Group]:
    """The key's groups of positions, in a launch whose row-major grid has these `axes`."""
    key, size = json.loads(text), math.prod(axes.values())
    if "list" in key:
        groups = partition_of(parse_replica_groups(key["list"]), size)
    else:
        names = key.get("axes", list(axes))
        _check_names(names, axes)
        if key.get("in_mesh_order"):
            names = [name for name in axes if name in names]
        groups = list(groups_along(names, axes))
    if "within" in key:
        what = f"axis_index_groups={key['within']}"
        groups = [
            tuple(group[index] for index in indices)
            for group in groups
            for indices in _checked_partition(key["within"], len(group), what)
        ]
    return groups


def outer_factors(text: str, axes: Mapping[str, int]) -> list[int]:
    """The parts that a length is cut into, in turn, before the last cut gives each member its own.

    Several axes cut one after the other, as in a `PartitionSpec`. Other groups cut once.
    """
    key = json.loads(text)
    if "list" in key or "within" in key:
        return []
    return [axes[name] for name in key.get("axes", axes) if axes[name] > 1][:-1]


def groups_along(names: Sequence[str], axes: Mapping[str, int]) -> tuple[Group, ...]:
    """The positions that differ only along `names`, each group with the first name slowest."""
    order = [*(name for name in axes if name not in names), *names]
    grid = np.arange(math.prod(axes.values())).reshape([*axes.values()])
    rows = grid.transpose([*map([*axes].index, order)])
    return tuple(map(tuple, rows.reshape(-1, math.prod(axes[name] for name in names)).tolist()))


def _check_names(names: Sequence[str], axes: Mapping[str, int]) -> None:
    for name in names:
        if name not in axes:
            raise InvalidArgumentError(
                f"A collective names axis {name!r}, but the launch has the axes {tuple(axes)}. "
                "Use one of those, or leave the name out for all devices."
            )
    if len(set(names)) < len(names):
        raise InvalidArgumentError(f"A collective names the axes {tuple(names)}. Name each once.")


def partition_of(groups: GroupList, size: int) -> list[Group]:
    """The expanded list, which must hold each of `size` positions once."""
    if groups.num_groups == 0:
        return [tuple(range(size))]  # as in XLA, no groups means one group of everyone
    if groups.num_devices > 2 * size:  # too wrong to be worth expanding for a better message
        raise InvalidArgumentError(
            f"The replica groups name {groups.num_devices} devices, but the launch has {size}. "
            f"List each position from 0 to {size - 1} once."
        )
    return _checked_partition(groups.groups(), size, f"The replica group list {groups}")


def _checked_partition(groups: Sequence[Sequence[int]], size: int, what: str) -> list[Group]:
    counts = collections.Counter(member for group in groups for member in group)
    problems = [
        *(f"names {member}, which is not there" for member in counts if not 0 <= member < size),
        *(f"repeats {member}" for member, count in counts.items() if count > 1),
        *(f"leaves out {member}" for member in range(size) if member not in counts),
        *("has an empty group" for group in groups if not group),
    ]
    if problems:
        raise InvalidArgumentError(
            f"{what} {problems[0]}. With {size} devices, list each position from 0 to {size - 1} "
            "once."
        )
    return [tuple(group) for group in groups]
