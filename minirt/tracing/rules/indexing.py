"""NumPy's indexing, in terms of slices, gathers and scatters."""

import dataclasses
import math
from collections.abc import Sequence
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from minirt.compile import ir
from minirt.errors import ArgumentTypeError, OutOfRangeError
from minirt.tracing.masked import Masked
from minirt.tracing.promotion import result_type
from minirt.tracing.rules.alignment import check_broadcasts, sharded_as
from minirt.tracing.rules.elementwise import convert, elementwise, full, iota, where
from minirt.tracing.rules.gather_scatter import (
    checked_indices,
    compact,
    scatter_in_bounds,
    take_along_axis,
    take_in_bounds,
)
from minirt.tracing.rules.shapes import broadcast_to, expand_dims, reshape, squeeze, transpose
from minirt.tracing.rules.slicing import slice_ranges, unmoved, update_ranges
from minirt.tracing.trace import Tracer

UPDATES = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


class Advanced(NamedTuple):
    """Stands in a key for the next of its arrays."""

    mask_shape: tuple[int, ...] | None = None
    """If the array is a mask or a mask's flat indices, the shape that it must cover."""


Part = int | slice | None | EllipsisType | Advanced


@dataclasses.dataclass
class _Selection:
    """A key, applied to a shape. The view is what its integers, slices and Nones select."""

    shape: list[int] = dataclasses.field(default_factory=list)
    """The array's, with the dimensions under each mask merged."""
    ranges: list[range] = dataclasses.field(default_factory=list)
    dropped: list[int] = dataclasses.field(default_factory=list)
    """The dimensions of `shape` that integers remove."""
    view_shape: list[int] = dataclasses.field(default_factory=list)
    added: list[int] = dataclasses.field(default_factory=list)
    indexed: list[int] = dataclasses.field(default_factory=list)
    """The dimensions of the view that None adds, and those that arrays index."""
    axes: list[int] = dataclasses.field(default_factory=list)
    """The array's own numbers for the indexed dimensions."""
    order: list[int] = dataclasses.field(default_factory=list)
    """Transposes the view so that the indexed dimensions stand where NumPy puts their result."""

    def view(self, x: Tracer) -> Tracer:
        """The view, transposed by `order`."""
        x = slice_ranges(reshape(x, self.shape), self.ranges)
        return transpose(expand_dims(squeeze(x, self.dropped), self.added), self.order)

    def with_view(self, x: Tracer, view: Tracer) -> Tracer:
        """`x` with `view`, which is broadcast, in place of its own."""
        if view.ndim:
            view = expand_dims(view, range(len(self.order) - view.ndim))
            view = transpose(view, np.argsort(self.order).tolist())
            view = expand_dims(squeeze(view, self.added), self.dropped)
        result = reshape(update_ranges(reshape(x, self.shape), view, self.ranges), x.shape)
        return sharded_as(result, x)

    def column(self, mask: Tracer) -> Tracer:
        """The key's only array, which is a mask, shaped to broadcast against the view."""
        return reshape(mask, (mask.size, *[1] * (len(self.order) - self.first - 1)))

    @property
    def first(self) -> int:
        return self.order.index(self.indexed[0])


def _rank_of(part: Part) -> int:
    if isinstance(part, Advanced) and part.mask_shape is not None:
        return len(part.mask_shape)
    return int(part is not None and part is not Ellipsis)


def _select(shape: Sequence[int], parts: Sequence[Part]) -> _Selection:
    spare = len(shape) - sum(map(_rank_of, parts))
    if spare < 0:
        raise OutOfRangeError(
            f"Too many indices: the array is {len(shape)}-dimensional, but {len(shape) - spare} "
            "were indexed."
        )
    if parts.count(Ellipsis) > 1:
        raise OutOfRangeError("An index can have only one ellipsis ('...').")
    gap = parts.index(Ellipsis) if Ellipsis in parts else len(parts)
    found, axis = _Selection(), 0
    for part in (*parts[:gap], *[slice(None)] * spare, *parts[gap + 1 :]):
        covered = tuple(shape[axis : axis + _rank_of(part)])
        length = math.prod(covered)
        picked = range(length)
        if isinstance(part, int):
            if not -length <= part < length:
                raise OutOfRangeError(
                    f"Index {part} is out of bounds for axis {axis} with size {length}."
                )
            picked = range(part % length, part % length + 1)
            found.dropped.append(len(found.shape))
        elif isinstance(part, Advanced):
            if part.mask_shape not in (None, covered):
                raise OutOfRangeError(
                    f"A boolean index of shape {part.mask_shape} does not match the lengths "
                    f"{covered} of the array from axis {axis}."
                )
            found.indexed.append(len(found.view_shape))
            found.axes.append(axis)
        elif isinstance(part, slice):
            picked = picked[part]
        else:
            found.added.append(len(found.view_shape))
        if part is not None:
            found.shape.append(length)
            found.ranges.append(picked)
        if not isinstance(part, int):
            found.view_shape.append(len(picked))
        axis += len(covered)
    found.order = list(range(len(found.view_shape)))
    positions = [i for i, part in enumerate(parts) if isinstance(part, int | Advanced)]
    if found.indexed and positions[-1] - positions[0] >= len(positions):
        found.order.sort(key=lambda dim: dim not in found.indexed)
    return found


def _checked(selection: _Selection, arrays: Sequence[Tracer]) -> list[Tracer]:
    try:
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
    except ValueError:
        raise OutOfRangeError(
            f"Index arrays of shapes {[x.shape for x in arrays]} cannot be broadcast together."
        ) from None
    return [
        checked_indices(
            broadcast_to(x, shape) if 0 in shape else x, selection.view_shape[dim], axis
        )
        for x, dim, axis in zip(arrays, selection.indexed, selection.axes, strict=True)
    ]


def check_key(x: Tracer, parts: Sequence[Part], arrays: Sequence[Tracer]) -> Tracer:
    """Fail the launch if an index is out of bounds. The result only gives it something to do."""
    _checked(_select(x.shape, parts), arrays)
    return full(x.partition.select([]), True, bool)


def _merged(view: Tracer, first: int, indices: Sequence[Tracer]) -> tuple[Tracer, Tracer]:
    """The view with its indexed dimensions as one, and the indices into that."""
    lengths, flat = view.shape[first : first + len(indices)], indices[0]
    for length, index in zip(lengths[1:], indices[1:], strict=True):
        flat = elementwise(np.add, elementwise(np.multiply, flat, length), index)
    shape = (*view.shape[:first], math.prod(lengths), *view.shape[first + len(indices) :])
    return reshape(view, shape), flat


def _picks_from_each_row(view: Tracer, indices: Sequence[Tracer]) -> bool:
    """Whether this is `view[arange(len(view)), columns]`, for which no index need travel."""
    is_pair = view.ndim == len(indices) == 2 and indices[0].is_iota
    return is_pair and indices[0].shape == indices[1].shape == view.shape[:1]


def get_item(x: Tracer, parts: Sequence[Part], arrays: Sequence[Tracer]) -> Tracer:
    """`x[key]`. A mask must be the key's only array, and gives a ragged result."""
    selection = _select(x.shape, parts)
    view = selection.view(x)
    if not arrays:
        return view
    if arrays[0].dtype == ir.BOOL:
        return compact(view, reshape(arrays[0], (arrays[0].size,)), selection.first)
    indices = _checked(selection, arrays)
    if _picks_from_each_row(view, indices):
        return squeeze(take_along_axis(view, expand_dims(indices[1], [1]), 1), [1])
    if not any(index.ndim for index in indices):
        for index in indices:
            view = take_in_bounds(view, index, selection.first)
        return view
    return take_in_bounds(*_merged(view, selection.first, indices), selection.first)


def is_same_for_all_selected(x_ndim: int, parts: Sequence[Part], value: Sequence[int]) -> bool:
    """Whether a value of this shape can be assigned without counting what the mask selects."""
    [position] = (i for i, part in enumerate(parts) if isinstance(part, Advanced))
    spare = x_ndim - sum(map(_rank_of, parts))
    after = sum(spare if part is Ellipsis else 1 for part in parts[position + 1 :])
    after += 0 if Ellipsis in parts else spare
    is_plain = not any(isinstance(part, int) for part in parts)
    return not value or (is_plain and (len(value) <= after or value[-after - 1] == 1))


def set_item(
    x: Tracer, parts: Sequence[Part], arrays: Sequence[Tracer], value: Tracer, op: str
) -> Tracer:
    """`x` after `x[key] = value`, or after `op` has combined each selected element with it."""
    if op != "set" and not np.can_cast(result_type(x, value), x.dtype, "same_kind"):
        raise ArgumentTypeError(
            f"An array of {x.dtype} cannot be updated with {value.dtype} values. Convert one of "
            "them with astype."
        )
    selection, value = _select(x.shape, parts), convert(value, x.dtype)

    def combined(old: Tracer, new: Tracer) -> Tracer:
        return new if op == "set" else elementwise(UPDATES[op], old, new)

    if not arrays:
        value = assignable(value, selection.view_shape)
        if op != "set":
            value = combined(unmoved(selection.view(x)), value)
        return selection.with_view(x, value)
    view, first = unmoved(selection.view(x)), selection.first
    if arrays[0].dtype == ir.BOOL:
        value = assignable(value, (*view.shape[:first], 1, *view.shape[first + 1 :]))
        mask = sharded_as(selection.column(arrays[0]), view)
        return selection.with_view(x, where(mask, combined(view, value), view))
    indices = _checked(selection, arrays)
    if _picks_from_each_row(view, indices):
        value = assignable(value, view.shape[:1])
        is_picked = elementwise(np.equal, iota(view.partition, 1), expand_dims(indices[1], [1]))
        new = combined(view, expand_dims(value, [value.ndim]))
        return selection.with_view(x, where(is_picked, new, view))
    merged, flat = _merged(view, first, indices)
    value = assignable(value, (*merged.shape[:first], *flat.shape, *merged.shape[first + 1 :]))
    updated = scatter_in_bounds(merged, flat, value, first, op)
    return selection.with_view(x, reshape(updated, view.shape))


def get_masked(x: Tracer, parts: Sequence[Part], mask: Tracer) -> Masked:
    """`x[key]`, where `mask` is the key's only array."""
    selection = _select(x.shape, parts)
    return Masked(unmoved(selection.view(x)), selection.column(mask))


def set_masked(x: Tracer, parts: Sequence[Part], mask: Tracer, value: Masked) -> Tracer:
    """`x` after `x[key] = value`."""
    old = get_masked(x, parts, mask)
    view, new = old.elements, convert(old.lined_up(value), x.dtype)
    check_broadcasts(new.shape, view.shape)
    chosen = where(sharded_as(old.selected, view), sharded_as(new, view), view)
    return _select(x.shape, parts).with_view(x, chosen)


def assignable(value: Tracer, shape: Sequence[int]) -> Tracer:
    """`value` without the extra leading lengths of 1 that NumPy allows in an assignment."""
    extra = range(value.ndim - len(shape))
    if all(value.shape[dim] == 1 for dim in extra):
        value = squeeze(value, extra)
    check_broadcasts(value.shape, shape)
    return value
