"""Where an element of a view lies in its operand."""

import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from minirt.compile.ir.polynomials import ZERO, Polynomial
from minirt.compile.ir.values import Length, Op, Value


class Position(NamedTuple):
    """A place along one axis. Lengths that are promised equal may be different values, so the
    reader's own is passed along: that shows which arrays have the same strides."""

    at: Polynomial
    length: Length


Index: TypeAlias = tuple[Position, ...]


def offset_of(index: Iterable[Position]) -> Polynomial:
    """In a dense, row-major array."""
    offset = ZERO
    for at, length in index:
        offset = offset * length + at
    return offset


def sliced(op: Op, index: Index) -> Index:
    """For a `slice`, or for the update of an `update_slice`."""
    parts = (op.result if op.name == "slice" else op.operands[1]).shape
    columns = zip(index, op.attrs["starts"], op.attrs["strides"], op.operands[0].shape, strict=True)
    return tuple(
        Position(at * stride + start, length if (n, start, stride) == (part, 0, 1) else n)
        for ((at, length), start, stride, n), part in zip(columns, parts, strict=True)
    )


def broadcast(op: Op, index: Index) -> Index:
    pairs = zip(op.operands[0].shape, op.attrs["axes"], strict=True)
    return tuple(Position(ZERO, 1) if n == 1 else index[axis] for n, axis in pairs)


def transposed(op: Op, index: Index) -> Index:
    return tuple(index[op.attrs["permutation"].index(axis)] for axis in range(len(index)))


def flipped(op: Op, index: Index) -> Index:
    return tuple(
        Position(Polynomial.of(n) - 1 - at if axis in op.attrs["axes"] else at, n)
        for axis, (at, n) in enumerate(index)
    )


def reshaped(op: Op, index: Index) -> Index:
    (x,) = op.operands
    groups = reshape_groups(op) or [[] for _ in x.shape]  # None only for a scalar result.
    return tuple(
        index[group[0]] if len(group) == 1 else Position(offset_of(index[a] for a in group), n)
        for group, n in zip(groups, x.shape, strict=True)
    )


def long_axes(x: Value) -> list[int]:
    return [axis for axis, n in enumerate(x.shape) if n != 1]


def reshape_groups(op: Op) -> list[list[int]] | None:
    """For each axis of a reshape's operand, the result's axes that it is split into. None if axes
    are merged, as the operand's index then takes a division."""
    (x,), result = op.operands, op.result
    before, after = long_axes(x), long_axes(result)
    groups: list[list[int]] = [[] for _ in x.shape]
    for axis in before:
        count: int | None = len(after)
        if axis != before[-1]:
            count = _factor_count(x.shape[axis], [result.shape[a] for a in after])
        if count is None:
            return None
        groups[axis], after = after[:count], after[count:]
    return groups


def _factor_count(n: Length, lengths: list[Length]) -> int | None:
    """How many of the first `lengths` are known to multiply to `n`."""
    if lengths[:1] == [n]:
        return 1
    known: list[int] = []
    for length in lengths:
        if not isinstance(length, int):
            break
        known.append(length)
        if math.prod(known) == n:
            return len(known)
    return None
