"""The collectives. Each member sees the operands of its whole group, and picks or folds."""

import functools
from collections.abc import Sequence

import numpy as np

from minirt.compile.ir.semantics.steps import Array, Step
from minirt.compile.ir.values import Groups, Op


def groups_of(op: Op, device_count: int) -> Groups:
    """For a permutation, these are its chains and cycles."""
    if "groups" in op.attrs:
        return op.attrs["groups"]
    joined = {position: {position} for position in range(device_count)}
    for source, target in op.attrs["pairs"]:
        group = joined[source] | joined[target]
        joined.update(dict.fromkeys(group, group))
    return tuple(sorted({tuple(sorted(group)) for group in joined.values()}))


def all_reduce(step: Step) -> Sequence[Array]:
    shapes = {tuple(x.shape for x in operands) for operands in step.members.values()}
    step.require(len(shapes) == 1, "the members' shapes agree")
    return functools.reduce(
        lambda left, right: step.bodies[0](*left, *right), step.members.values()
    )


def all_gather(step: Step) -> Array:
    return np.concatenate([x for (x,) in step.members.values()], step.attrs["axis"])


def reduce_scatter(step: Step) -> Array:
    (total,) = all_reduce(step)
    return np.array_split(total, len(step.members), step.attrs["axis"])[
        list(step.members).index(step.position)
    ]


def all_to_all(step: Step) -> Array:
    rank, axis = list(step.members).index(step.position), step.attrs["split_axis"]
    step.require(len({x.shape for (x,) in step.members.values()}) == 1, "the members' shapes agree")
    pieces = [np.split(x, len(step.members), axis)[rank] for (x,) in step.members.values()]
    return np.concatenate(pieces, step.attrs["concat_axis"])


def ragged_all_to_all(step: Step) -> Array:
    rank, (own, sent) = list(step.members).index(step.position), step.operands
    step.require(sent.sum() == len(own) and bool((sent >= 0).all()), "the counts add up")
    return np.concatenate(
        [np.split(x, np.cumsum(counts))[rank] for x, counts in step.members.values()]
    )


def exchange(step: Step) -> Array:
    rank, members = list(step.members).index(step.position), list(step.members.values())
    pieces = []
    for source, _ in step.operands[2]:
        x, sends, _ = members[source]
        sent = np.split(x, np.cumsum(sends[:, 1]), step.attrs["split_axis"])
        pieces.append(sent[list(sends[:, 0]).index(rank)])
    if not pieces:
        return np.zeros(step.shapes[0], step.op.result.dtype)
    return np.concatenate(pieces, step.attrs["concat_axis"])


def permute(step: Step) -> Array:
    for source, target in step.attrs["pairs"]:
        if target == step.position:
            return step.members[source][0]
    return np.zeros(step.shapes[0], step.op.result.dtype)


def broadcast(step: Step) -> Sequence[Array]:
    return list(step.members.values())[step.attrs["source"]]
