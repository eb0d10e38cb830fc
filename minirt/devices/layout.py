"""`Layout` and `ShapeSpec`: how a buffer lies in memory, and what an executable takes."""

import dataclasses
import math
import numbers
from typing import Any

import numpy as np

from minirt.core.dtypes import MAX_RANK, storage_dtype
from minirt.core.validation import as_int64, as_int64s, as_tuple
from minirt.errors import ArgumentTypeError, InvalidArgumentError, UnimplementedError


@dataclasses.dataclass(frozen=True)
class Layout:
    """The dimensions from the fastest-varying to the slowest, and each one's step in bytes."""

    minor_to_major: tuple[int, ...]
    byte_strides: tuple[int, ...] | None = None
    tiles: dataclasses.InitVar[Any] = ()

    def __post_init__(self, tiles: Any) -> None:
        if tiles:
            raise UnimplementedError(
                f"Tiled layouts are not supported, got tiles={tiles!r}. Leave the tiles out."
            )
        order = as_int64s(self.minor_to_major, "minor_to_major")
        if sorted(order) != list(range(len(order))):
            raise InvalidArgumentError(
                f"minor_to_major must name each dimension once, but it is {order}."
            )
        object.__setattr__(self, "minor_to_major", order)
        if self.byte_strides is not None:
            strides = as_int64s(self.byte_strides, "byte_strides")
            if len(strides) != len(order):
                raise InvalidArgumentError(
                    f"byte_strides is {strides}, but there are {len(order)} dimension(s). Give one "
                    "for each."
                )
            object.__setattr__(self, "byte_strides", strides)


def row_major(shape: tuple[int, ...], itemsize: int) -> Layout:
    dims = range(len(shape))
    return Layout(
        tuple(reversed(dims)), tuple(itemsize * math.prod(shape[dim + 1 :]) for dim in dims)
    )


def check_is_row_major(layout: Any, shape: tuple[int, ...], itemsize: int) -> None:
    """Kernels get C-contiguous blocks, so that is the only layout that a buffer can be given."""
    if not isinstance(layout, Layout):
        raise ArgumentTypeError(f"layout is {layout!r}. Give a Layout, or None.")
    if len(layout.minor_to_major) != len(shape):
        raise InvalidArgumentError(
            f"{layout} has {len(layout.minor_to_major)} dimension(s), but the shape is {shape}."
        )
    dense = row_major(shape, itemsize)
    if layout not in (dense, Layout(dense.minor_to_major)):
        raise UnimplementedError(
            f"Buffers are dense and row-major, which is {dense}, but the layout is {layout}. Leave "
            "it out: the host array may have any strides."
        )


@dataclasses.dataclass(frozen=True, init=False)
class ShapeSpec:
    """A shape and a dtype. A dimension that is None may have any length."""

    shape: tuple[int | None, ...]
    dtype: np.dtype[Any]

    def __init__(self, shape: Any, dtype: Any) -> None:
        lengths = (
            (shape,)
            if isinstance(shape, numbers.Integral)
            else as_tuple(shape, "shape", of="lengths")
        )
        if len(lengths) > MAX_RANK:
            raise InvalidArgumentError(
                f"The shape has {len(lengths)} dimensions, and the limit is {MAX_RANK}."
            )
        checked = (
            None if n is None else as_int64(n, f"shape[{dim}]", 0) for dim, n in enumerate(lengths)
        )
        object.__setattr__(self, "shape", tuple(checked))
        object.__setattr__(self, "dtype", storage_dtype(dtype, "The ShapeSpec"))

    @property
    def ndim(self) -> int:
        """The number of dimensions."""
        return len(self.shape)
