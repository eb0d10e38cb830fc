"""Stores: whatever has a `shape`, a `dtype` and slicing, as the arrays of HDF5, Zarr and netCDF do.

Their masked elements and declared fill values stand for no value, which `np.asarray` would hide.
"""

import base64
import warnings
from typing import Any, Protocol, TypeGuard

import numpy as np

from minirt.core.python_code import users_stack_level
from minirt.errors import InvalidArgumentError

marks_arguments = True
"""Not in a script that was written for NumPy, which must get NumPy's answers."""


class Store(Protocol):
    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> Any: ...
    def __getitem__(self, index: Any, /) -> Any: ...


def is_store(x: Any) -> TypeGuard[Store]:
    """Whether `x` is better read in parts than at once, because it may not be in memory."""
    kind = type(x)
    is_in_memory = any(hasattr(kind, name) for name in ("__dlpack__", "tocsr", "iloc"))
    if (is_in_memory and kind is not np.memmap) or np.isscalar(x):
        return False
    has_shape = hasattr(kind, "__getitem__") and getattr(x, "shape", None) is not None
    return has_shape and isinstance(getattr(x, "dtype", None), np.dtype | type | str)


def sliced(source: Any, box: tuple[slice, ...]) -> np.ndarray:
    return np.asanyarray(source[box[0] if len(box) == 1 else box])


def _number(attribute: Any) -> Any:
    """In Zarr's format 3, xarray writes a float as base64."""
    if isinstance(attribute, str):
        try:
            return np.frombuffer(base64.b64decode(attribute, validate=True), "<f8")
        except ValueError:
            return []
    return attribute


def _numbers(items: list[Any], dtype: np.dtype[Any]) -> list[Any]:
    """As the store holds them. NaN needs no marking."""
    numbers = (n for item in items for n in np.ravel(_number(item)) if isinstance(n, np.number))
    with np.errstate(over="ignore"):
        return [dtype.type(n) if dtype.kind in "fc" else n for n in numbers if not np.isnan(n)]


class MissingValues:
    """What one store's attributes say, after the CF conventions."""

    def __init__(self, store: Any, dtype: np.dtype[Any]) -> None:
        attributes = getattr(store, "attrs", {})
        declared = [attributes.get(name) for name in ("_FillValue", "missing_value")]
        unwritten = [getattr(store, name, None) for name in ("fill_value", "fillvalue")]
        if "_ARRAY_DIMENSIONS" in attributes:  # There xarray keeps _FillValue in Zarr's format 2.
            declared += unwritten
        self.declared = _numbers(declared, dtype)
        # What unwritten chunks read as. `zeros` and `ones` make such stores, and mean it as data.
        self._suspects = [n for n in _numbers(unwritten, dtype) if n not in (0, 1, *self.declared)]

    def mark(self, values: np.ndarray, target: np.ndarray) -> None:
        """Put NaN in `target`, a copy of `values`, where they are missing."""
        mask, values = np.ma.getmask(values), np.ma.getdata(values)
        for number in self.declared:
            mask = mask | (values == number)
        if mask.any() and target.dtype.kind not in "fc":
            raise InvalidArgumentError(
                f"The source has masked elements or fill values, which {target.dtype} cannot tell "
                "from data. Give dtype=float to minirt.numpy.asarray, which makes them NaN."
            )
        if mask.any():
            np.copyto(target, np.nan, where=mask)
        if found := [number for number in self._suspects if (values == number).any()]:
            self._suspects = []
            warnings.warn(
                f"The source holds its fill value {found[0]}, as parts that were never written do. "
                "It is read as a number. To read it as NaN, set the attribute _FillValue.",
                stacklevel=users_stack_level(),
            )


def read_whole(store: Store, dtype: Any = None) -> np.ndarray:
    """With NaN for what it lacks."""
    given = sliced(store, tuple(slice(0, n) for n in store.shape))
    missing, values = MissingValues(store, given.dtype), np.ma.getdata(given)
    values = np.array(values, dtype, copy=bool(missing.declared or np.ma.is_masked(given)) or None)
    missing.mark(given, values)
    return values


def with_stores_read(value: Any, dtype: Any = None) -> Any:
    """What NumPy may be given for an argument, which may be a store or a list of them."""
    first = value
    while type(first) in (list, tuple) and first:
        first = first[0]
    if isinstance(first, float | int | complex | np.generic) or not marks_arguments:
        return value
    if first is not value:
        return type(value)(with_stores_read(item, dtype) for item in value)
    may_declare = (hasattr(value, "attrs") or hasattr(value, "chunking")) and is_store(value)
    is_numeric = may_declare and np.dtype(value.dtype).kind in "iufc"
    return read_whole(value, dtype) if is_numeric else value
