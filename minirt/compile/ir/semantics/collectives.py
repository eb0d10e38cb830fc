"""The collectives. Each member sees the operands of its whole group, and picks or folds."""

import functools
from collections.abc import Sequence

import numpy as np

from minirt.compile.ir.semantics.instances import Array, Instance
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


def all_reduce(given: Instance) -> Sequence[Array]:
    shapes = {tuple(x.shape for x in operands) for operands in given.members.values()}
    given.require(len(shapes) == 1, "the members' shapes agree")
    return functools.reduce(
        lambda left, right: given.bodies[0](*left, *right), given.members.values()
    )


def all_gather(given: Instance) -> Array:
    return np.concatenate([x for (x,) in given.members.values()], given.attrs["axis"])


def reduce_scatter(given: Instance) -> Array:
    (total,) = all_reduce(given)
    return np.array_split(total, len(given.members), given.attrs["axis"])[
        list(given.members).index(given.position)
    ]


def all_to_all(given: Instance) -> Array:
    rank, axis = list(given.members).index(given.position), given.attrs["split_axis"]
    given.require(
        len({x.shape for (x,) in given.members.values()}) == 1, "the members' shapes agree"
    )
    pieces = [np.split(x, len(given.members), axis)[rank] for (x,) in given.members.values()]
    return np.concatenate(pieces, given.attrs["concat_axis"])


def ragged_all_to_all(given: Instance) -> Array:
    rank, (own, sent) = list(given.members).index(given.position), given.operands
    given.require(sent.sum() == len(own) and bool((sent >= 0).all()), "the counts add up")
    return np.concatenate(
        [np.split(x, np.cumsum(counts))[rank] for x, counts in given.members.values()]
    )


def exchange(given: Instance) -> Array:
    rank, members = list(given.members).index(given.position), list(given.members.values())
    pieces = []
    for source, _ in given.operands[2]:
        x, sends, _ = members[source]
        sent = np.split(x, np.cumsum(sends[:, 1]), given.attrs["split_axis"])
        pieces.append(sent[list(sends[:, 0]).index(rank)])
    if not pieces:
        return np.zeros(given.shapes[0], given.op.result.dtype)
    return np.concatenate(pieces, given.attrs["concat_axis"])


def permute(given: Instance) -> Array:
    for source, target in given.attrs["pairs"]:
        if target == given.position:
            return given.members[source][0]
    return np.zeros(given.shapes[0], given.op.result.dtype)


def broadcast(given: Instance) -> Sequence[Array]:
    return list(given.members.values())[given.attrs["source"]]
