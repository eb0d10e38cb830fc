"""The elements of a store that stand for no value: masked ones, and declared fill values."""

import base64
import warnings
from typing import Any

import numpy as np

from minirt.core.python_code import users_stack_level
from minirt.errors import InvalidArgumentError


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
                "from data. Give dtype=float, which makes them NaN."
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
