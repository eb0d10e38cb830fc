"""`View` records as NumPy arrays and back, for Python code on a device's thread."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from minirt.native.records import Arena
from minirt.native.views import View


def as_numpy(view: View, dtype: np.dtype[Any]) -> np.ndarray:
    """The dense memory that `view` describes. The array does not keep it alive."""
    shape = view.shape.read(view.ndim) if view.ndim else ()
    nbytes = math.prod(shape) * dtype.itemsize
    memory: Any = (ctypes.c_char * nbytes).from_address(view.data) if nbytes else None
    return np.ndarray(shape, dtype, memory)


def fill_view(view: View, array: np.ndarray, arena: Arena) -> View:
    """Make `view` describe `array`, for as long as the caller holds both that and the arena."""
    view.data, view.itemsize, view.owner = array.ctypes.data, array.itemsize, 0
    fill_dimensions(view, array.shape, array.strides, arena)
    return view


def fill_dimensions(view: View, shape: Sequence[int], strides: Sequence[int], arena: Arena) -> None:
    view.ndim, view.shape, view.strides = len(shape), arena.words(shape), arena.words(strides)


def new_view(array: np.ndarray, arena: Arena) -> View:
    return fill_view(View(arena.allocate(View.SIZE)), array, arena)
