"""`minirt.zeros`, `ones`, `full` and `arange`: those of `minirt.numpy`, with `sharding=`."""

from collections.abc import Sequence

from numpy.typing import ArrayLike, DTypeLike

from minirt.arrays.array import Array
from minirt.arrays.device_put import Place, as_sharding
from minirt.numpy import creation


def full(
    shape: int | Sequence[int],
    fill_value: ArrayLike,
    dtype: DTypeLike | None = None,
    *,
    sharding: Place = None,
) -> Array:
    """As `np.full`. `sharding` is what `device_put` takes, and each device fills its own block."""
    return creation.full(shape, fill_value, dtype, device=as_sharding(sharding))


def zeros(
    shape: int | Sequence[int], dtype: DTypeLike | None = float, *, sharding: Place = None
) -> Array:
    """As `np.zeros`, placed as by `full`."""
    return creation.zeros(shape, dtype, device=as_sharding(sharding))


def ones(
    shape: int | Sequence[int], dtype: DTypeLike | None = float, *, sharding: Place = None
) -> Array:
    """As `np.ones`, placed as by `full`."""
    return creation.ones(shape, dtype, device=as_sharding(sharding))


def arange(
    start: float,
    stop: float | None = None,
    step: float | None = None,
    dtype: DTypeLike | None = None,
    *,
    sharding: Place = None,
) -> Array:
    """As `np.arange` for real numbers, placed as by `full`."""
    return creation.arange(start, stop, step, dtype, device=as_sharding(sharding))
