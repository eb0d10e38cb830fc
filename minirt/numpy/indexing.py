"""`x[key]`, `x[key] = value` and `x.at[key]`: a key has static parts and arrays."""

import operator
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.errors import OutOfRangeError
from minirt.tracing import Tracer
from minirt.tracing.diagnostics import data_dependent_shape_error
from minirt.tracing.eager import stacked
from minirt.tracing.masked import Masked
from minirt.tracing.rules.gather_scatter import take_in_bounds
from minirt.tracing.rules.indexing import (
    Advanced,
    Part,
    check_index,
    get_item,
    is_same_for_all_selected,
    set_item,
)
from minirt.tracing.rules.masks import get_masked, set_masked

_get = tr.operation("x", "*arrays")(get_item)
_set = tr.operation("x", "*arrays", "value")(set_item)


@tr.operation("x", "*indices")
def _element(x: Tracer, indices: list[Tracer]) -> Tracer:
    for index in indices:
        x = take_in_bounds(x, index, 0)
    return x


def _parse(key: Any) -> tuple[list[Part], list[Any]]:
    parts: list[Part] = []
    arrays = []
    for item in key if isinstance(key, tuple) else (key,):
        if item is None or item is Ellipsis or type(item) is int:
            parts.append(item)
        elif isinstance(item, slice):
            bounds = item.start, item.stop, item.step
            parts.append(slice(*(n if n is None else operator.index(n) for n in bounds)))
        elif hasattr(item, "__index__") and not isinstance(item, bool | np.ndarray | Array):
            parts.append(operator.index(item))
        else:
            array = stacked(item)
            array = array if isinstance(array, Array) else np.asarray(array)
            if isinstance(item, list | tuple | range) and not array.size:
                array = array.astype(np.int64)
            if array.dtype.kind not in "biu":
                raise OutOfRangeError(
                    "Only integers, slices, None, ... and arrays of integers or booleans are "
                    f"indices, but one is a {type(item).__name__} of {array.dtype}."
                )
            parts.append(Advanced(array.shape if array.dtype == bool else None))
            arrays.append(array)
    return parts, arrays


def _without_masks(arrays: list[Any]) -> list[Any]:
    """Each mask as the flat indices that it selects."""
    return [
        x if x.dtype != bool else tr.flatnonzero(x) if isinstance(x, Array) else np.flatnonzero(x)
        for x in arrays
    ]


def _is_one_mask(arrays: list[Any]) -> bool:
    return len(arrays) == 1 and arrays[0].dtype == bool


def _updated(x: Array, key: Any, value: Any, op: str) -> tuple[Array, bool]:
    """Also whether the devices may yet find an index out of bounds."""
    parts, arrays = _parse(key)
    if isinstance(value, Masked) and op == "set" and _is_one_mask(arrays):
        return set_masked(tr.lift(x), parts, tr.lift(arrays[0]), value), False
    value = stacked(value)
    if isinstance(value, list | tuple):
        value = np.asarray(value, x.dtype if op == "set" else None)
    may_fail = any(array.dtype != bool for array in arrays)
    if not (_is_one_mask(arrays) and is_same_for_all_selected(x.ndim, parts, np.shape(value))):
        arrays = _without_masks(arrays)
    return _set(x, parts, arrays, value, op), may_fail


class _Selected:
    """`x.at[key]`. Its methods return a new array, and apply a repeated index each time."""

    def __init__(self, x: Array, key: Any) -> None:
        self._x, self._key = x, key

    def get(self) -> Array:
        return self._x[self._key]

    def set(self, values: Any) -> Any:
        return _updated(self._x, self._key, values, "set")[0]

    def add(self, values: Any) -> Array:
        return _updated(self._x, self._key, values, "add")[0]

    def multiply(self, values: Any) -> Array:
        return _updated(self._x, self._key, values, "multiply")[0]

    def min(self, values: Any) -> Array:
        return _updated(self._x, self._key, values, "min")[0]

    def max(self, values: Any) -> Array:
        return _updated(self._x, self._key, values, "max")[0]


class At:
    def __init__(self, x: Array) -> None:
        self._x = x

    def __getitem__(self, key: Any) -> _Selected:
        return _Selected(self._x, key)


def get(x: Array, key: Any) -> Array:
    parts, arrays = _parse(key)
    if tr.is_tracing():
        if any(isinstance(each, Array) and each.dtype == bool for each in arrays):
            if _is_one_mask(arrays):
                return get_masked(tr.lift(x), parts, tr.lift(arrays[0]))
            raise data_dependent_shape_error("what a mask selects")
    elif 0 < len(parts) <= x.ndim and all(type(part) is int for part in parts):
        # As operands, so that a loop over the elements needs only one trace.
        indices: list[Any] = parts
        for axis, (index, length) in enumerate(zip(indices, x.shape, strict=False)):
            check_index(index, axis, length)
            indices[axis] = index % length
        return _element(x, indices)
    elif _is_one_mask(arrays):
        return _get(x, parts, arrays)
    return _get(x, parts, _without_masks(arrays))


def put(x: Array, key: Any, value: Any) -> None:
    result, may_fail = _updated(x, key, value, "set")
    if may_fail:
        result.block_until_ready()  # So that a bad index leaves this array as it was.
    x.assign(result)
