"""Calls of NumPy on the arrays' own memory, and the arrays that its results become."""

import array
import ctypes
import mmap
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from minirt.arrays.array import Array, from_memory, from_scalar
from minirt.arrays.auto_shard import auto, sharding_for
from minirt.arrays.base import lock, suits_numpy
from minirt.arrays.device_put import as_sharding, place
from minirt.arrays.geometry import Geometry, geometry_of, memory_order
from minirt.arrays.readable import posing
from minirt.arrays.view import SCALAR, spans_processes, whole_type
from minirt.client import Client, default_client
from minirt.core import host_recording
from minirt.core.dtypes import KERNEL_DTYPES, MAX_RANK, is_storable
from minirt.core.python_code import users_location
from minirt.core.stores import with_stores_read
from minirt.sharding.current_mesh import current
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition_spec import PartitionSpec

DTYPES = frozenset({*KERNEL_DTYPES, np.dtype(np.float16)})
"""Those with which NumPy and the devices compute alike."""
SCALAR_TYPES = frozenset({*(dtype.type for dtype in DTYPES), np.longlong, np.ulonglong})
BUFFERS = memoryview, bytearray, array.array, mmap.mmap, ctypes.Array
_BOOL = np.dtype(bool)

Source = tuple[Any, np.ndarray, np.ndarray | None]
"""An argument, what NumPy was given for it and, unless that is a copy, the base's memory."""


def default_mesh() -> Mesh:
    """Where an array lies that is made from no other, and with no place."""
    return auto.mesh or current.mesh or _first_device(default_client()).mesh


def _first_device(client: Client) -> NamedSharding:
    caches = client.dispatch_caches
    found: NamedSharding = caches.get(_first_device) or caches.setdefault(
        _first_device, as_sharding(None)
    )
    return found


def mesh_for_numpy(arrays: Sequence[Array]) -> Mesh | None:
    """Where the results lie if NumPy works on these arrays. None if it cannot."""
    if not arrays:
        mesh = default_mesh()
        return mesh if suits_numpy(whole_type(mesh, _BOOL, 0)) else None
    mesh = arrays[0]._mesh()
    for x in arrays:
        if not x._suits_numpy():
            return None
        if (other := x._mesh()) is not mesh and other != mesh:
            # In a job, another process may not have both, and all must go the same way.
            if any(spans_processes(whole_type(each, _BOOL, 0)) for each in (mesh, other)):
                return None
            mesh = max(mesh, other, key=lambda each: (each.size, bool(each.axis_names)))
    return mesh


def is_exotic(value: object) -> bool:
    """Whether it is a NumPy value of a dtype with which NumPy and the devices compute unalike."""
    return isinstance(value, np.ndarray | np.generic) and value.dtype.isbuiltin == 2


def arrays_in(values: Iterable[object]) -> list[Array]:
    """Those among `values`, and in their lists and tuples."""
    found: list[Array] = []
    for value in values:
        if isinstance(value, Array):
            found.append(value)
        elif isinstance(value, list | tuple) and _may_hold_arrays(value):
            found += arrays_in(value)
    return found


def _may_hold_arrays(items: Sequence[object]) -> bool:
    return len(items) < 8 or any(issubclass(k, Array | list | tuple) for k in {*map(type, items)})


def call(
    function: Callable[..., Any],
    arguments: Sequence[object],
    options: Mapping[str, object],
    mesh: Mesh,
    written: Collection[object] = (),
    *,
    shows: bool = False,
    name: str | None = None,
) -> Any:
    """`function` of the arrays' elements, with its results on `mesh`.

    It may change those in `written`. Arrays of several blocks are gathered. With `shows`, the
    function may keep what it is given, or write to any array of one block. A profile
    calls it `name`, or else by its own.
    """
    given = _Given(written, shows, name)
    if not (targets := [x for x in written if isinstance(x, Array)]):
        result = given.to(function, arguments, options)
    else:
        for x in arrays_in([*arguments, *options.values()]):
            x.block_until_ready()  # Not under the lock, which a kernel's callback may need.
        with lock:
            for x in targets:  # First, as that may move the memory that another argument views.
                x._open(writes=True)
            result = given.to(function, arguments, options)
    return adopt(result, mesh, given.sources, given.foreign)


class _Given:
    """What NumPy is given in one call. A recursive closure would keep it until a collection."""

    def __init__(self, written: Collection[object], shows: bool, name: str | None) -> None:
        self._name = name
        self._written, self._shows = [*map(id, written)], shows
        self.sources: list[Source] = []
        self.foreign: list[np.ndarray] = []

    def to(
        self,
        function: Callable[..., Any],
        arguments: Sequence[object],
        options: Mapping[str, object],
    ) -> Any:
        self._needs_values = not getattr(function, "__name__", "").endswith("_like")
        keywords = {name: self._value(value) for name, value in options.items()}
        values = [*map(self._value, arguments)]  # This may wait for the devices.
        if (recording := host_recording.current) is None:
            return function(*values, **keywords)
        start, result = host_recording.clock(), function(*values, **keywords)
        name = getattr(getattr(function, "func", function), "__name__", "a function")
        recording.count(self._name or name, users_location(), start)
        return result

    def _value(self, value: Any) -> Any:
        if isinstance(value, Array):
            if value._owner is SCALAR:
                return value._read()
            writes = id(value) in self._written
            if writes or value._is_open_to_read():
                shown = value._show() if self._shows and not writes else None
                data, root = value._open(writes)
                data = data if shown is None else shown
            else:
                data, root = value._read(), None
                data.flags.writeable = False  # An unforeseen write must fail.
            self.sources.append((value, data, root))
            return data
        if isinstance(value, np.ndarray):
            self.foreign.append(value)
            if id(value) in self._written:
                self.sources.append((value, value, None))
        elif type(value) in (list, tuple) and _may_hold_arrays(value):
            return type(value)(map(self._value, value))
        elif self._needs_values and not hasattr(value, "__array_ufunc__"):
            return with_stores_read(value)  # NumPy gives way to the others, such as xarray's.
        return value


def adopt(
    value: Any, mesh: Mesh, sources: Sequence[Source] = (), foreign: Sequence[np.ndarray] = ()
) -> Any:
    """NumPy's result, with its numbers in arrays on `mesh`. `foreign` are the user's own."""
    kind = type(value)
    if kind in SCALAR_TYPES:
        return value if posing.is_on else from_scalar(value, mesh)
    if isinstance(value, list | tuple):
        if not any(issubclass(k, np.ndarray | np.generic | list | tuple) for k in map(type, value)):
            return value
        items: list[Any] = []
        foreign = [*foreign]
        for item in value:
            items.append(adopt(item, mesh, sources, foreign))
            if len(value) <= MAX_RANK and isinstance(item, np.ndarray):
                foreign.append(item)  # Two bases must not have the same memory.
        return value._make(items) if hasattr(value, "_make") else kind(items)
    if not isinstance(value, np.ndarray):
        return value
    if kind is not np.ndarray or value.ndim > MAX_RANK or not is_storable(value.dtype):
        return value
    for x, data, root in sources:
        if value is data:
            return x
        if value.base is not None and root is not None and np.may_share_memory(value, root):
            view = (
                geometry_of(value, root) or Geometry(root.shape, root.strides, root.dtype, 0)
            ).on(root)
            view.flags.writeable = value.flags.writeable
            return x._viewed(view, root)
    flags = value.flags
    if flags.writeable and is_on_a_buffer(value):
        return value  # Its owner reads and writes it unseen, so no work on it can be put off.
    is_shared = any(np.may_share_memory(value, each) for each in foreign)
    if is_shared and posing.is_on:
        return value  # A script for NumPy may write through it.
    return from_host(value, mesh, copy=is_shared or not (flags.writeable and flags.aligned))


def names_fortran_order(arguments: Iterable[object]) -> bool:
    return any(type(x) is str and x == "F" for x in arguments)


def is_on_a_buffer(x: np.ndarray) -> bool:
    """Whether its memory is another object's, such as a `bytearray` or a mapped file."""
    owner: object = x
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, BUFFERS)


def from_host(memory: np.ndarray, mesh: Mesh, copy: bool = False) -> Array:
    """An array on `mesh` that takes `memory` over, or else a `copy` of it. It is in C order,
    except for a script for NumPy, which can tell by what gives a view."""
    if auto.mesh is not None and (sharding := sharding_for(memory.shape, mesh)):
        return place(memory, sharding, "The array")
    if not suits_numpy(whole_type(mesh, memory.dtype, 0)):
        return place(memory, NamedSharding(mesh, PartitionSpec()), "The array")
    order = posing.is_on and not memory.flags.c_contiguous and memory_order(memory)
    root = np.array(memory.transpose(order) if order else memory, order="C", copy=copy or None)
    x = from_memory(root, mesh)
    x._data = root.transpose(np.argsort(order)) if order else root
    return x
