"""The collectives. Each member sees the operands of its whole group, and picks or folds."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from minirt.compile.ir.interpreter.steps import Array, Step
from minirt.compile.ir.values import Groups, Op

Members = dict[int, Sequence[Array]]
"""The operands of a group's members by their positions in the launch, in the group's order."""


def groups_of(op: Op, device_count: int) -> Groups:
    """For a permutation, these are its chains and cycles."""
    if "groups" in op.attrs:
        return op.attrs["groups"]
    joined = {position: {position} for position in range(device_count)}
    for source, target in op.attrs["pairs"]:
        group = joined[source] | joined[target]
        joined.update(dict.fromkeys(group, group))
    return tuple(sorted({tuple(sorted(group)) for group in joined.values()}))


def _all_reduce(step: Step, members: Members, position: int) -> Sequence[Array]:
    shapes = {tuple(x.shape for x in operands) for operands in members.values()}
    step.require(len(shapes) == 1, "the members' shapes agree")
    return functools.reduce(lambda left, right: step.bodies[0](*left, *right), members.values())


def _all_gather(step: Step, members: Members, position: int) -> Array:
    return np.concatenate([x for (x,) in members.values()], step.attrs["axis"])


def _reduce_scatter(step: Step, members: Members, position: int) -> Array:
    (total,) = _all_reduce(step, members, position)
    return np.array_split(total, len(members), step.attrs["axis"])[list(members).index(position)]


def _all_to_all(step: Step, members: Members, position: int) -> Array:
    rank, axis = list(members).index(position), step.attrs["split_axis"]
    step.require(len({x.shape for (x,) in members.values()}) == 1, "the members' shapes agree")
    pieces = [np.split(x, len(members), axis)[rank] for (x,) in members.values()]
    return np.concatenate(pieces, step.attrs["concat_axis"])


def _ragged_all_to_all(step: Step, members: Members, position: int) -> Array:
    rank, (own, sent) = list(members).index(position), step.operands
    step.require(sent.sum() == len(own) and bool((sent >= 0).all()), "the counts add up")
    return np.concatenate([np.split(x, np.cumsum(counts))[rank] for x, counts in members.values()])


def _permute(step: Step, members: Members, position: int) -> Array:
    for source, target in step.attrs["pairs"]:
        if target == position:
            return members[source][0]
    return np.zeros(step.shapes[0], step.op.result.dtype)


def _broadcast(step: Step, members: Members, position: int) -> Sequence[Array]:
    return list(members.values())[step.attrs["source"]]


RULES: dict[str, Callable[[Step, Members, int], Array | Sequence[Array]]] = {
    "all_reduce": _all_reduce,
    "all_gather": _all_gather,
    "reduce_scatter": _reduce_scatter,
    "all_to_all": _all_to_all,
    "ragged_all_to_all": _ragged_all_to_all,
    "collective_permute": _permute,
    "collective_broadcast": _broadcast,
}
