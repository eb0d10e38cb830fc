"""Where a view's elements lie among those of its base, as NumPy describes that.

NumPy itself works out each view. Where a base has no memory, it is asked about a `Phantom`.
"""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from minirt.core.numpy_internals import address_of
from minirt.devices.execution.handles import array_at


class Geometry(NamedTuple):
    """Strides and the offset are in bytes, over the base's elements in C order."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype[Any]
    offset: int

    def on(self, root: np.ndarray) -> np.ndarray:
        """These elements of `root`, which has all of the base's in real memory."""
        offset = 0 if 0 in self.shape else self.offset
        return np.ndarray(self.shape, self.dtype, root, offset, self.strides)


def geometry_of(data: np.ndarray, root: np.ndarray) -> Geometry | None:
    """Of `data`, which is a view of `root`. None if it is the same as `root`."""
    found = Geometry(data.shape, data.strides, data.dtype, address_of(data) - address_of(root))
    is_whole = (found.shape, found.dtype) == (root.shape, root.dtype) and data.flags.c_contiguous
    return None if is_whole else found


def memory_order(x: np.ndarray) -> tuple[int, ...] | None:
    """Its axes from the widest stride to the narrowest. None if they are so already."""
    dims = [dim for dim in range(x.ndim) if x.shape[dim] > 1 and x.strides[dim]]
    places = dict(zip(dims, sorted(dims, key=lambda dim: -abs(x.strides[dim])), strict=True))
    is_in_order = dims == [*places.values()]
    return None if is_in_order else tuple([places.get(dim, dim) for dim in range(x.ndim)])


class Phantom(np.ndarray):
    """It has a shape and strides, but no memory. Only what is sure to give a view may use it."""

    __array_ufunc__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"Phantom({self.dtype}{list(self.shape)}, strides={self.strides})"

    __str__ = __repr__


def dense_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    return tuple(itemsize * math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


@functools.lru_cache(maxsize=4096)
def phantom(shape: tuple[int, ...], dtype: np.dtype[Any]) -> Phantom:
    strides = dense_strides(shape, dtype.itemsize)
    return np.lib.stride_tricks.as_strided(np.empty(1, dtype), shape, strides).view(Phantom)


def exported(data: np.ndarray, token: object) -> np.ndarray:
    """An array on the memory of `data`, which holds `token` for as long as that is in use."""
    held, writable = (data, token), data.flags.writeable
    return array_at(address_of(data), data.shape, data.dtype, held, writable, data.strides)
