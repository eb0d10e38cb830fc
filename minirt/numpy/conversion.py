"""`asarray`: the way into `minirt.numpy`."""

from __future__ import annotations

import copy as copying
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.arrays import host
from minirt.arrays.array import Array, twin_of
from minirt.arrays.auto_shard import auto
from minirt.arrays.base import SMALL
from minirt.arrays.device_put import as_sharding, place
from minirt.arrays.readable import posing
from minirt.core.dtypes import host_array, storage_dtype
from minirt.core.stores import is_store, with_stores_read
from minirt.errors import InvalidArgumentError
from minirt.io import stores
from minirt.numpy import routes
from minirt.numpy.arguments import DType, Operand, Place
from minirt.numpy.dispatch import public
from minirt.tracing import Tracer
from minirt.tracing.deferred import defer, defer_again
from minirt.tracing.eager import stacked
from minirt.tracing.steps import COPY, STACK
from minirt.tracing.tape_tree import AT_ONCE
from minirt.tracing.trace import for_rank
from minirt.transforms.control_flow import constrained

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

    An h5py dataset, a Zarr array, a netCDF variable or a memory map is read block by block, and
    each process reads only its own. Masked elements and declared fill values become NaN.
    """
    dtype = None if dtype is None else storage_dtype(dtype, "The array")
    if not isinstance(x, Array):
        if device is None and not copy and (shared := _shared(x, dtype, order)) is not None:
            return shared
        if copy is False:
            raise _needs_copy("Moving a value to the devices")
        x, copy = _joined(x, dtype, device), None
    if not isinstance(x, Array):
        x = _from_host(x, dtype, device)
    result = tr.lift(x) if tr.is_tracing() and (dtype, device, copy) != (None,) * 3 else x
    is_weak = isinstance(result, Tracer) and result.weak
    if is_weak or (dtype is not None and dtype != x.dtype):
        if copy is False:
            raise _needs_copy("Changing the dtype")
        result, copy = _converted(result, x.dtype if dtype is None else dtype), None
    moved = result if device is None else constrained(result, for_rank(device, result.ndim))
    if moved is not result:
        if copy is False:
            raise _needs_copy("Changing the sharding")
        result, copy = moved, None
    elif order == "C" and not result.flags.c_contiguous:
        if copy is False:
            raise _needs_copy("Putting the elements in C order")
        copy = True
    if copy:
        keeps_order = order in (None, "K", "A") and routes.is_turned(result)
        result = _converted(result, result.dtype) if keeps_order else copy_of(result)
    return result if copy is False else routes.as_array(result)


def _shared(x: Any, dtype: Any, order: Any) -> Any:
    """NumPy's array on the memory of `x`, as a script for NumPy may count on writing through it."""
    if not (posing.is_on and isinstance(x, (np.ndarray, *host.BUFFERS))):
        return None
    same = np.asarray(x)
    is_dense = {"C": same.flags.c_contiguous, "F": same.flags.f_contiguous}.get(order, True)
    may_be_sharded = auto.mesh is not None and not same.flags.writeable
    is_unchanged = is_dense and (dtype is None or dtype == same.dtype)
    return same if is_unchanged and not may_be_sharded else None


def _joined(x: Any, dtype: Any, device: Place) -> Any:
    """As `stacked`, which takes a launch, but on the tape or in NumPy if that can be."""
    if not (isinstance(x, list | tuple) and (arrays := host.arrays_in(x))):
        return x
    if device is not None or tr.is_tracing() or not (mesh := host.mesh_for_numpy(arrays)):
        return stacked(_each_as(x, dtype))
    is_regular = all(type(item) is Array and item.shape == arrays[0].shape for item in x)
    if is_regular and arrays[0].size > SMALL:
        x = _each_as(x, dtype)
        if (result := defer(STACK, x)) is not AT_ONCE:
            return result
    return host.call(np.array, [x, dtype], {}, mesh)


def _each_as(x: Any, dtype: Any) -> Any:
    """Items are converted before they are joined, as their common dtype may not hold them all."""
    if dtype is None:
        return x
    if isinstance(x, list | tuple) and host.arrays_in(x):
        return [_each_as(item, dtype) for item in x]
    return asarray(x, dtype) if isinstance(x, Array) else np.asarray(x, dtype)


def copy_of(x: Array) -> Array:
    """The same values and sharding. A large copy may wait on the tape, and never be made."""
    if tr.is_tracing():
        return copying.copy(tr.lift(x))
    result: Any = AT_ONCE
    if x.ndim and (result := defer_again(COPY, (x,))) is AT_ONCE and x.known_lengths:
        result = defer(COPY, (x,))
    return twin_of(x) if result is AT_ONCE else result


def _needs_copy(what: str) -> InvalidArgumentError:
    return InvalidArgumentError(f"{what} takes a copy. Leave out copy=False.")


def _from_host(given: Any, dtype: Any, device: Place) -> Array:
    is_as_numpy = device is None and (posing.is_on or type(given) is np.memmap)
    if type(given) is not np.ndarray and not is_as_numpy and is_store(given):
        return stores.read(
            given, dtype, None if tr.is_tracing() else for_rank(device, len(given.shape))
        )
    is_plain = dtype is not None or isinstance(given, int)  # NumPy makes a large int a uint64.
    convert = np.asarray if device is None else np.asanyarray  # NumPy's own call drops a mask.
    x = host_array(convert(with_stores_read(given, dtype), dtype) if is_plain else given, "x")
    if tr.is_tracing():
        return tr.lift(x)
    if device is None:
        return host.from_host(x, host.default_mesh(), copy=type(given) not in (list, tuple, range))
    return place(x, as_sharding(for_rank(device, x.ndim)), "x")


@tr.operation("x")
def convert(x: Tracer, dtype: np.dtype[Any]) -> Tracer:
    return tr.convert(x, dtype)


def _converted(x: Array, dtype: np.dtype[Any]) -> Any:
    return routes.call(convert, np.astype, (x, dtype), {})
