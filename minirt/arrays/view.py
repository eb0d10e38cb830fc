"""`View`: the part of `Array` that finds its elements, for NumPy or for a launch."""

import hashlib
import importlib
import math
from typing import Any, Self

import numpy as np

from minirt.arrays.auto_shard import LARGE
from minirt.arrays.base import SMALL, Base, lock, suits_numpy
from minirt.arrays.geometry import Geometry, exported, geometry_of, phantom
from minirt.core.dtypes import is_storable
from minirt.devices.execution.handles import DeviceValue, EventHandle, ShardedStorage
from minirt.errors import ArgumentTypeError
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import ArrayType, NamedSharding
from minirt.sharding.partition import Lengths
from minirt.sharding.partition_spec import PartitionSpec

SCALAR: Any = type("Scalar", (), {})()
"""In place of an owner: the array is a scalar, which views nothing and never changes."""


BLOCK: Any = type("Block", (), {})()
"""In place of an owner: it is a shard's data. A write to it would not reach the sharded array."""


class Switch:
    """A flag that the shortcuts can read."""

    __slots__ = ("is_on",)

    def __init__(self) -> None:
        self.is_on = False


job = Switch()
"""Whether an array that spans processes may have views."""


class Module:
    """A module that is imported when one of its names is first used.

    An array's methods are made of operations, which return arrays: this is the package's one
    upward import. A program of kernels alone never makes it.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(importlib.import_module(self._name), name)
        return value


_eager = Module("minirt.tracing.eager")


def whole_type(mesh: Mesh, dtype: np.dtype[Any], ndim: int) -> ArrayType:
    """Of an array that each device of the mesh holds all of."""
    return mesh.client.interned.lookup(
        (mesh, dtype, ndim),
        lambda: NamedSharding(mesh, PartitionSpec()).array_type(dtype, ndim, "The array"),
    )


def spans_processes(kind: ArrayType) -> bool:
    return len(kind.tiling.local_positions) < kind.tiling.mesh.size


class View(DeviceValue):
    """A base, and NumPy's description of a view of it. The shortcuts read and fill these slots."""

    __slots__ = ("_base", "_data", "_home", "_owner", "_root", "_shown", "_value")

    is_traced = False
    _base: Base | None
    """None while it alone uses memory that NumPy made."""
    _root: Any
    """All the base's elements: its memory, memory that it once had, or a phantom. Or None."""
    _data: Any
    """This array's elements, as a view of `_root`. For a scalar that was read, both are that."""
    _owner: Any
    """The array that it is a view of, None, `SCALAR` or `BLOCK`."""
    _home: Any
    """Its mesh, once NumPy has worked on it."""
    _shown: Any
    """Until it has a base, what will be that one's `shown`."""
    _value: Any
    """In a job, a replicated view's elements, with the event of the storage that they are from."""

    def _based(self) -> Base:
        base = self._base
        if base is None or base.array_type is None:
            with lock:
                memory = np.asarray(self._root)
                kind = whole_type(self._home, memory.dtype, memory.ndim)
                lengths = tuple([(n,) for n in memory.shape])
                made = Base().of(None, kind, lengths)
                made.hold_memory(memory)
                if self._base is None:  # A shortcut may just have made one.
                    self._base, made.shown, self._shown = made, self._shown, None
                base = self._base
                if base.array_type is None:
                    base.lengths, base.array_type = lengths, kind
        return base

    def _geometry(self) -> Geometry | None:
        """None if it has all its base's elements, in their order."""
        data, root = self._data, self._root
        return None if data is root else geometry_of(data, root)

    def _layout(self) -> tuple[np.ndarray, np.ndarray]:
        """`_data` and `_root`, which are good only for making views."""
        base = None if self.is_traced else self._base
        if base is not None and type(base.readable) is np.ndarray:
            data, root = self._open()  # Its views then need not each be brought up to date.
            if self._owner is not SCALAR:
                return data, root
        if self._data is None:
            root = phantom(self.shape, self.dtype)
            if self._owner is SCALAR:
                return root, root
            job.is_on |= not self.is_traced and spans_processes(self.array_type)
            self._data = self._root = root
        return self._data, self._root

    def _viewed(self, data: np.ndarray, root: np.ndarray) -> Self:
        """The array with these elements of this one's base."""
        view = object.__new__(type(self))
        view._base, view._data, view._root, view._home = self._based(), data, root, self._home
        view._owner = self if self._owner is None else self._owner
        return view

    def _whole(self) -> Self:
        whole = object.__new__(type(self))
        whole._base = self._based()
        whole._data = whole._root = whole._owner = whole._home = None
        return whole

    def _suits_numpy(self) -> bool:
        base = self._base
        return base is None or base.readable is not False or suits_numpy(base.array_type)

    def _mesh(self) -> Mesh:
        base = self._base
        is_plain = base is None or base.array_type is None
        return self._home if is_plain else base.array_type.sharding.mesh  # type: ignore[union-attr]

    def _open(self, writes: bool = False) -> tuple[Any, Any]:
        """`_data` and `_root` in the base's memory. Neither may reach the user."""
        data, root, base = self._data, self._root, self._base
        if base is None or root is (base.writable if writes else base.readable):
            return data, root
        if isinstance(data, np.generic):
            return data, root
        memory = self._based().open(writes)
        if self._owner is SCALAR:
            data = memory = memory[()]
        elif data is root:
            data = memory
        elif root is not memory:
            geometry, is_writable = geometry_of(data, root), data.flags.writeable
            data = memory.view() if geometry is None else geometry.on(memory)
            data.flags.writeable = is_writable
        if base.readable is not False:
            self._data, self._root, self._home = data, memory, base.array_type.sharding.mesh
        return data, memory

    def _is_open_to_read(self) -> bool:
        """Whether `_open` takes no gathering."""
        base = self._base
        return base is None or base.memory is not None or len(base.array_type.tiling.holders) == 1

    def _read(self) -> Any:
        """Its elements, for minirt to read at once."""
        if self._is_open_to_read():
            return self._open()[0]
        if self._geometry() is not None:
            return self._alone()._read()
        base = self._based()
        return base.read_box(base.ready_storage(), list(map(range, self.shape)))

    def _show(self) -> np.ndarray:
        """A NumPy array that stays one with this array, or else is read-only."""
        if self._owner is SCALAR:
            return np.array(self._read())
        if self._owner is BLOCK:
            return self._snapshot()
        base = self._based()
        if self._is_open_to_read():
            base.open()
        elif self._data is not None and self._data.size * 4 + 16 * SMALL < math.prod(base.shape):
            return self._snapshot()  # Gathering the whole base would cost far more than the view.
        if base.is_borrowed() or (spans_processes(base.array_type) and not self._is_pinned()):
            return self._snapshot()
        base.open()
        with lock:
            data, memory = self._open(writes=True)
            base.shown = base.shown or (memory,)
            return exported(data, base.shown)

    def _is_pinned(self) -> bool:
        """Whether writes must go to the memory. In a job that may not depend on who has seen it."""
        base = self._based()
        if spans_processes(base.array_type):
            return suits_numpy(base.array_type) and math.prod(base.shape) < LARGE
        return base.is_shown()

    def _snapshot(self) -> np.ndarray:
        """A read-only array of the values that it has now."""
        found, base = self._read(), self._base
        if self._is_open_to_read():
            # To hold the storage is to be left with its memory when the array is next written.
            kept = base and base.pin and self._owner is not SCALAR and base.storage
            found = exported(found, kept) if kept else np.array(found)
        found = np.asarray(found)
        found.flags.writeable = False
        return found

    def _alone(self) -> Self:
        """A view's values as they are now, in an array of their own, which must not be written."""
        base = self._based()
        if self._is_open_to_read():
            alone = self._whole()
            alone._base = Base().of(None, *self._type_and_lengths())
            alone._base.memory = np.array(self._open()[0], order="C")
            return alone
        if not spans_processes(base.array_type):
            return _eager.value_of_view(self)
        storage = base.live_storage()
        if not getattr(self, "_value", None) or self._value[0].event != storage.event:
            self._value = EventHandle(storage.in_flight, storage.event), _eager.value_of_view(self)
        return self._value[1]

    def _type_and_lengths(self) -> tuple[ArrayType, Lengths | None]:
        base = self._based()
        if (geometry := self._geometry()) is None:
            return base.array_type, base.lengths
        if any(base.array_type.tiling.axes):
            return _eager.type_of_view(self)
        kind = whole_type(base.array_type.sharding.mesh, geometry.dtype, len(geometry.shape))
        return kind, tuple([(n,) for n in geometry.shape])

    @property
    def array_type(self) -> ArrayType:
        base = self._base
        if self._data is self._root and base is not None and (kind := base.array_type) is not None:
            return kind
        return self._type_and_lengths()[0]

    @property
    def known_lengths(self) -> Lengths | None:
        """Only if the host knew them from the start, and so the same in every process."""
        base = self._base
        if self._data is self._root and base is not None and base.array_type is not None:
            return base.lengths
        return self._type_and_lengths()[1]

    def block_lengths(self) -> Lengths:
        """For each dimension, the lengths of its blocks. This may wait for a kernel's result."""
        return self.known_lengths or (() if not self.ndim else self._based().block_lengths())

    @property
    def storage(self) -> ShardedStorage | None:
        base = self._base
        if self._data is self._root and base is not None and not base.is_written and base.storage:
            return base.storage
        return None if self.is_deleted() else self.live_storage()

    @storage.setter
    def storage(self, _: ShardedStorage | None) -> None:
        """Deletion. The base lives on in its other views."""
        gone = Base().of(None, *self._type_and_lengths())
        self._base, gone.found_lengths = gone, self._based().found_lengths
        self._data = self._root = self._owner = None

    def live_storage(self, what: str = "") -> ShardedStorage:
        return (self if self._geometry() is None else self._alone())._based().live_storage(what)

    def is_deleted(self) -> bool:
        """Whether it was deleted, or donated to a launch."""
        return self._base is not None and not self._base.has_value()

    def is_ready(self) -> bool:
        """Whether reading would return, or raise, without waiting."""
        if (base := self._base) is None:
            return True
        base.settle()
        if base.memory is not None or base.failure is not None:
            return True
        storage = base.live_storage()
        return storage.in_flight.is_ready(storage.event)

    def block_until_ready(self) -> Self:
        """Wait, and raise the launch's error if it failed."""
        if (base := self._base) is not None:
            storage = None if base.is_written else base.storage
            if storage is None or storage.in_flight.outcome(storage.event) is not None:
                base.wait()
        return self

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis. For a kernel's result, this waits until it is ready."""
        data = self._data
        return self._based().shape if data is None else data.shape

    @shape.setter
    def shape(self, shape: Any) -> None:
        data = self._layout()[0].view()
        data.shape = shape
        self._redescribe(data)

    def _redescribe(self, data: np.ndarray) -> None:
        """Be `data` from now on, which is another view of the same bytes."""
        if self._owner is SCALAR:
            raise AttributeError("A scalar never changes. Use reshape or view for a new array.")
        self._data, self._value = data, None

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        data = self._data
        return (self._based().array_type if data is None else data).dtype

    @dtype.setter
    def dtype(self, dtype: Any) -> None:
        if not is_storable(dtype := np.dtype(dtype)):
            raise ArgumentTypeError(
                f"Devices cannot hold {dtype}, so the array cannot be given that dtype. Use "
                "x = x.view(dtype), which is NumPy's array on the same bytes."
            )
        self._redescribe(self._layout()[0].view(dtype))

    @property
    def ndim(self) -> int:
        """The number of axes."""
        data = self._data
        return (self._based().array_type.tiling if data is None else data).ndim


class Version:
    """Calling it gives another object, or other bytes, once the array may have other values."""

    def __init__(self, x: View) -> None:
        self._x = x
        self._storage: ShardedStorage | None = None
        self._digest = b""

    def __call__(self) -> object:
        base = self._x._based()
        if base.storage is self._storage is not None and not base.is_written:
            return self._digest
        if not base.has_value():
            return None
        # NumPy's hold on a small array ends its storage, whether or not it writes.
        is_small = math.prod(base.shape) <= SMALL and not spans_processes(base.array_type)
        if not (is_small or base.is_shown()):
            return base.live_storage()
        elements = np.asarray(self._x._whole()._read()).reshape(-1)
        self._digest = hashlib.sha1(elements.view(np.uint8).data).digest()
        self._storage = None if base.is_shown() else base.live_storage()
        return self._digest
