"""Where an element of a view lies in its operand."""

import itertools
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


def windowed(op: Op, index: Index) -> Index:
    *kept, (within, _) = index
    axis, (x,) = op.attrs["axis"], op.operands
    kept[axis] = Position(kept[axis].at + within, x.shape[axis])
    return tuple(kept)


def reshaped(op: Op, index: Index) -> Index:
    (x,) = op.operands
    groups = reshape_groups(op) or [[] for _ in x.shape]  # None only for a scalar result.
    return tuple(
        index[group[0]] if len(group) == 1 else Position(offset_of(index[a] for a in group), n)
        for group, n in zip(groups, x.shape, strict=True)
    )


class Windows(NamedTuple):
    """How the dimensions of a gather's result, or of a scatter's updates, lie in the operand.
    These are the attributes of both operations, and StableHLO's dimension numbers for both."""

    dims: tuple[int, ...]
    """The dimensions within a window. The others are those of the indices."""
    dropped_axes: tuple[int, ...]
    """The operand's axes along which a window has one element, and no dimension."""
    indexed_axes: tuple[int, ...]
    vector_dim: int
    """The axis of the indices that goes through `indexed_axes`. It may be one past their last."""
    batching_axes: tuple[int, ...] = ()
    batching_dims: tuple[int, ...] = ()
    """For each of the operand's `batching_axes`, the axis of the indices that goes with it."""

    @staticmethod
    def of(axes: Iterable[Iterable[int]], dim: int, batching: Iterable[Iterable[int]]) -> "Windows":
        """From any sequences for the fields before `vector_dim`, and for those after it."""
        dims, dropped, indexed, own, paired = (tuple(map(int, each)) for each in (*axes, *batching))
        return Windows(dims, dropped, indexed, dim, own, paired)

    @property
    def axes(self) -> dict[int, int]:
        """For each dimension within a window, the operand's axis."""
        spanned = (a for a in itertools.count() if a not in self.dropped_axes + self.batching_axes)
        return dict(zip(self.dims, spanned, strict=False))

    @property
    def batching(self) -> dict[int, int]:
        """Likewise, for each dimension that the operand shares with the indices."""
        rank = len(self.dims) + max(self.batching_dims, default=0) + 1
        batch = [dim for dim in range(rank) if dim not in self.dims]
        pairs = zip(self.batching_dims, self.batching_axes, strict=True)
        return {batch[k - (k > self.vector_dim)]: axis for k, axis in pairs}


def kept_axes(op: Op, operand: int) -> int:
    """Along how many of the first axes an element of the result has the index of what it reads
    in that operand. `op` is a view, a piecewise operation or a gather."""
    x, attrs = op.operands[operand], op.attrs
    for axis, (n, length) in enumerate(zip(x.shape, op.result.shape, strict=False)):
        match op.name:
            case "broadcast_in_dim":
                moves = attrs["axes"][axis] != axis
            case "transpose":
                moves = attrs["permutation"][axis] != axis
            case "reverse":
                moves = axis in attrs["axes"]
            case "slice" | "update_slice":
                moves = (attrs["starts"][axis], attrs["strides"][axis]) != (0, 1)
            case "pad":
                moves = attrs["low"][axis] != 0
            case "concatenate":
                moves = axis == attrs["axis"]
            case "gather" if operand == 0:
                windows = Windows(**attrs)
                moves = axis in windows.indexed_axes
                moves |= (windows.axes | windows.batching).get(axis) != axis
            case "gather":
                moves = axis in (*attrs["dims"], attrs["vector_dim"])
            case "windows":
                moves = axis == attrs["axis"]
            case _:
                moves = op.name != "reshape"
        if moves or n != length:
            return axis
    return min(x.ndim, op.result.ndim)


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
