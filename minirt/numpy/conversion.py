"""`asarray`: the way into `minirt.numpy`."""

from __future__ import annotations

import copy as copying
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.arrays.device_put import as_sharding, place
from minirt.core.dtypes import host_array, storage_dtype
from minirt.errors import InvalidArgumentError
from minirt.numpy.arguments import DType, Operand, Place
from minirt.numpy.dispatch import public
from minirt.sharding.current_mesh import get_mesh
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition_spec import PartitionSpec
from minirt.tracing import Tracer
from minirt.tracing.eager import stacked
from minirt.tracing.trace import for_rank

__all__ = ["asarray"]


@public()
def asarray(
    x: Operand,
    /,
    dtype: DType = None,
    order: str | None = None,
    *,
    device: Place = None,
    copy: bool | None = None,
) -> Array:
    """`x` as an `Array`. One that is already an `Array` is returned as it is.

    `device` is a sharding, a spec or a device. Without it, an `Array` stays where it is, and other
    values are replicated over the current mesh, or lie on the first local device.
    """
    dtype = None if dtype is None else storage_dtype(dtype, "The array")
    if not isinstance(x, Array):
        if copy is False:
            raise _needs_copy("Moving a value to the devices")
        x = stacked(x)
    if not isinstance(x, Array):
        is_plain = dtype is not None or isinstance(x, int)  # NumPy makes a large int a uint64.
        x = _from_host(host_array(np.asarray(x, dtype) if is_plain else x, "x"), device)
    result = tr.lift(x) if tr.is_tracing() else x
    is_weak = isinstance(result, Tracer) and result.weak
    if is_weak or (dtype is not None and dtype != x.dtype):
        if copy is False:
            raise _needs_copy("Changing the dtype")
        result = _converted(result, x.dtype if dtype is None else dtype)
    if device is not None and (moved := _moved(result, device)) is not result:
        if copy is False:
            raise _needs_copy("Changing the sharding")
        result = moved
    return copying.copy(result) if copy else result


def _needs_copy(what: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{what} takes a copy. Leave out copy=False.")


def _from_host(x: np.ndarray, device: Any) -> Array:
    if tr.is_tracing():
        return tr.lift(x)
    if device is None and (mesh := get_mesh()) is not None:
        device = NamedSharding(mesh, PartitionSpec())
    return place(x, as_sharding(for_rank(device, x.ndim)), "x")


def _moved(x: Any, device: Any) -> Any:
    """An array that already has this sharding keeps its cut."""
    if isinstance(x, Tracer):
        partition = tr.partition_for(x.shape, device)
        return x if partition.axes == x.partition.axes else tr.reshard(x, partition)
    sharding = as_sharding(for_rank(device, x.ndim))
    if sharding.tiling(x.ndim, "x") is x.array_type.tiling:
        return x
    return place(x, sharding, "x")


@tr.operation("x")
def _converted(x: Tracer, dtype: np.dtype[Any]) -> Tracer:
    return tr.convert(x, dtype)
