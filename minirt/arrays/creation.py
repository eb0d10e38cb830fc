"""`zeros`, `ones`, `full` and `arange`, which make one block at a time."""

import math
import numbers
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minirt.arrays.array import Array
from minirt.arrays.assembly import make_array_from_callback
from minirt.arrays.device_put import Place
from minirt.core.dtypes import host_array, storage_dtype
from minirt.core.validation import as_int64s
from minirt.errors import InvalidArgumentError


def full(
    shape: int | Sequence[int],
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    sharding: Place = None,
) -> Array:
    """As `np.full`. `sharding` is what `device_put` takes."""
    shape = as_int64s([shape] if isinstance(shape, numbers.Integral) else shape, "shape", 0)
    fill = host_array(fill_value, "fill_value")
    fill = fill if dtype is None else np.full(fill.shape, fill_value, storage_dtype(dtype, "full"))
    everywhere = np.broadcast_to(fill, shape)  # a view, which takes no memory
    return make_array_from_callback(shape, sharding, everywhere.__getitem__, fill.dtype)


def zeros(
    shape: int | Sequence[int], dtype: DTypeLike | None = float, *, sharding: Place = None
) -> Array:
    return full(shape, 0, float if dtype is None else dtype, sharding=sharding)


def ones(
    shape: int | Sequence[int], dtype: DTypeLike | None = float, *, sharding: Place = None
) -> Array:
    return full(shape, 1, float if dtype is None else dtype, sharding=sharding)


def arange(
    start: float,
    stop: float | None = None,
    step: float | None = None,
    dtype: DTypeLike | None = None,
    *,
    sharding: Place = None,
) -> Array:
    """As `np.arange`, for real numbers."""
    start, stop = (0, start) if stop is None else (start, stop)
    step = 1 if step is None else step
    bounds = [host_array(value, "An argument of arange") for value in (start, stop, step)]
    is_real = all(not x.ndim and x.dtype.kind in "biuf" and np.isfinite(x) for x in bounds)
    if not is_real or step == 0:
        raise InvalidArgumentError(
            f"arange got {start!r}, {stop!r} and {step!r}. Give finite real numbers, and a step "
            "that is not 0."
        )
    dtype = storage_dtype(np.result_type(int, *bounds) if dtype is None else dtype, "arange")
    start, stop, step = (x.item() for x in bounds)
    is_exact = all(isinstance(x, int) for x in (start, stop, step))
    length = max(0, -((start - stop) // step) if is_exact else math.ceil((stop - start) / step))
    # NumPy makes the first two elements, and goes on by their difference.
    first_two = np.array([start, start + step]).astype(dtype)

    def block(index: tuple[slice, ...]) -> np.ndarray:
        at = range(length)[index[0]]
        values = np.arange(at.start, at.stop).astype(dtype, copy=False)
        values *= np.diff(first_two)
        values += first_two[0]
        if 1 in at:
            values[at.index(1)] = first_two[1]
        return values

    return make_array_from_callback((length,), sharding, block, dtype)
