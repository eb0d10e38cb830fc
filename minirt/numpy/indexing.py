"""`x[key]`, `x[key] = value` and `x.at[key]`: a key has static parts and arrays."""

import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.errors import ArgumentTypeError, OutOfRangeError
from minirt.tracing import Tracer, ndarray
from minirt.tracing.diagnostics import data_dependent_shape_error
from minirt.tracing.eager import stacked
from minirt.tracing.rules.gather_scatter import take_in_bounds
from minirt.tracing.rules.indexing import (
    Advanced,
    Part,
    check_index,
    get_item,
    is_same_for_all_selected,
    set_item,
)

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


def _updated(x: ndarray, key: Any, value: Any, op: str) -> tuple[ndarray, bool]:
    """Also whether the devices may yet find an index out of bounds."""
    parts, arrays = _parse(key)
    value = stacked(value)
    if isinstance(value, list | tuple):
        value = np.asarray(value, x.dtype if op == "set" else None)
    may_fail = any(array.dtype != bool for array in arrays)
    if not (_is_one_mask(arrays) and is_same_for_all_selected(x.ndim, parts, np.shape(value))):
        arrays = _without_masks(arrays)
    return _set(x, parts, arrays, value, op), may_fail


class _Selected:
    """`x.at[key]`. Its methods return a new array, and apply a repeated index each time."""

    def __init__(self, x: ndarray, key: Any) -> None:
        self._x, self._key = x, key

    def get(self) -> ndarray:
        return self._x[self._key]

    def set(self, values: Any) -> ndarray:
        return _updated(self._x, self._key, values, "set")[0]

    def add(self, values: Any) -> ndarray:
        return _updated(self._x, self._key, values, "add")[0]

    def multiply(self, values: Any) -> ndarray:
        return _updated(self._x, self._key, values, "multiply")[0]

    def min(self, values: Any) -> ndarray:
        return _updated(self._x, self._key, values, "min")[0]

    def max(self, values: Any) -> ndarray:
        return _updated(self._x, self._key, values, "max")[0]


class _At:
    def __init__(self, x: ndarray) -> None:
        self._x = x

    def __getitem__(self, key: Any) -> _Selected:
        return _Selected(self._x, key)


@tr.extends(ndarray)
class _Indexing:
    def __getitem__(self: Any, key: Any) -> ndarray:
        parts, arrays = _parse(key)
        if tr.is_tracing():
            if any(isinstance(x, Array) and x.dtype == bool for x in arrays):
                raise data_dependent_shape_error("what a mask selects")
        elif 0 < len(parts) <= self.ndim and all(type(part) is int for part in parts):
            # As operands, so that a loop over the elements needs only one trace.
            indices: list[Any] = parts
            for axis, (index, length) in enumerate(zip(indices, self.shape, strict=False)):
                check_index(index, axis, length)
                indices[axis] = index % length
            return _element(self, indices)
        elif _is_one_mask(arrays):
            return _get(self, parts, arrays)
        return _get(self, parts, _without_masks(arrays))

    def __setitem__(self: Any, key: Any, value: Any) -> None:
        result, may_fail = _updated(self, key, value, "set")
        if may_fail:
            result.block_until_ready()  # So that a bad index leaves this array as it was.
        self.assign(result)

    def __iter__(self: Any) -> Iterator[ndarray]:
        if not self.ndim:
            raise ArgumentTypeError("A 0-d array cannot be iterated over.")
        return map(self.__getitem__, range(len(self)))

    def __contains__(self: Any, value: Any) -> bool:
        return bool(_any(self == value))

    @property
    def at(self: Any) -> _At:
        """`x.at[key].set(values)`, and likewise `add`, `multiply`, `min` and `max`."""
        return _At(self)


@tr.operation("x")
def _any(x: Tracer) -> Tracer:
    return tr.reduce(x, "or", range(x.ndim))
