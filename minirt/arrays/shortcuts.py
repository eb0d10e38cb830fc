"""Put a native shortcut in front of a function of arrays: see `shortcuts_native.py`."""

import contextlib
import ctypes
import functools
import gc
import operator
import sys
import weakref
from collections.abc import Callable
from types import EllipsisType, NoneType
from typing import Any, NamedTuple

import numpy as np

from minirt.arrays import host, indexing_native, objects_native
from minirt.arrays import shortcuts_native as entries
from minirt.arrays.array import Array
from minirt.arrays.auto_shard import auto
from minirt.arrays.base import SMALL, Base, calm_sites, writers
from minirt.arrays.objects_native import (
    SPARE_SCALARS,
    ArrayObject,
    BaseObject,
    NumPyArray,
    Pool,
    Sequence,
    Slot,
    World,
)
from minirt.arrays.readable import posing
from minirt.arrays.view import SCALAR, job
from minirt.client import default, default_client
from minirt.core import host_recording, numpy_internals
from minirt.core.collector import for_ever
from minirt.native.language.functions import NativeFunction
from minirt.native.language.structs import Words
from minirt.native.loader import object_code
from minirt.sharding.mesh import Mesh, current

Function = Callable[..., Any]

traces: list[object] = []
"""Those in progress, on any thread. While there is one, no shortcut is taken."""


class Parameters(NamedTuple):
    """Of NumPy's function, as the fields of `Shortcut` that have these names."""

    keywords: frozenset[str]
    least: int
    reads: int


class Loops(dict[np.dtype[Any], tuple[Any, ...] | None]):
    """By the operands' dtype, a ufunc's `loops_native.Loop`. None if NumPy would convert them."""

    def __init__(self, ufunc: np.ufunc, reduces: bool = False) -> None:
        self._ufunc, self._reduces = ufunc, reduces

    def __missing__(self, key: np.dtype[Any]) -> tuple[Any, ...] | None:
        ufunc, dtype, loop = self._ufunc, np.dtype(key.char), None
        with contextlib.suppress(TypeError):
            given = (None, dtype, None) if self._reduces else (*[dtype] * ufunc.nin, None)
            *taken, result = ufunc.resolve_dtypes(given, reduction=self._reduces)
            is_as_given = all(each is dtype for each in taken)
            if is_as_given and (info := numpy_internals.inner_loop(ufunc, [*taken, result])):
                name = "reduce" if self._reduces else ufunc.__name__
                start = (
                    dtype.type(ufunc.identity)
                    if self._reduces and ufunc.identity is not None
                    else None
                )
                loop = dtype, result, np.int64(info), name.encode(), start
        return self.setdefault(key, loop)


_GET_BUFFER, _CALL, _DEALLOC, _DESCR_GET, _MEMBERS = 1, 50, 52, 54, 72
"""The numbers of a type's slots, in CPython's stable interface."""
_NO_INSTANCES, _VECTORCALL, _METHOD_DESCRIPTOR = 1 << 7, 1 << 11, 1 << 17
_OBJECT, _SIZE, _READ_ONLY = 6, 19, 1
plain_types: set[type] = {NoneType, bool, complex, str, EllipsisType, type}
"""The other classes whose objects NumPy can be given as they are."""


_OPERATORS = {np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul}
_OPERATORS[np.true_divide] = operator.truediv
_spare_scalars: list[object] = [None] * SPARE_SCALARS
for _name, _place in numpy_internals.C_FUNCTIONS.items():
    object_code.provide(_name, functools.partial(numpy_internals.c_api, *_place))


def _dropper_of_spare_scalars() -> Callable[..., object]:
    """For the collector, as they would keep their mesh's client alive. It must run no bytecode,
    where Ctrl-C would be raised and then ignored. C ignores the collector's two arguments."""
    item, index = ctypes.py_object, ctypes.c_ssize_t
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int, item, index, index, item, item, item)
    set_slice = prototype(("PyList_SetSlice", ctypes.pythonapi))
    return functools.partial(set_slice, _spare_scalars, 0, SPARE_SCALARS, (None,) * SPARE_SCALARS)


def exactly(count: int) -> Callable[[], Parameters]:
    return functools.partial(Parameters, frozenset(), count, count)


class _Member(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("kind", ctypes.c_int),
        ("offset", ctypes.c_ssize_t),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class _TypeSlot(ctypes.Structure):
    _fields_ = (("slot", ctypes.c_int), ("pointer", ctypes.c_void_p))


class _TypeSpec(ctypes.Structure):
    _fields_ = (
        ("name", ctypes.c_char_p),
        ("size", ctypes.c_int),
        ("itemsize", ctypes.c_int),
        ("flags", ctypes.c_uint),
        ("slots", ctypes.POINTER(_TypeSlot)),
    )


def _new_type(name: str, size: int, flags: int, slots: dict[int, int | None]) -> Any:
    table = (_TypeSlot * (len(slots) + 1))(*(_TypeSlot(*slot) for slot in slots.items()))
    spec = for_ever(_TypeSpec(f"minirt.{name}".encode(), size, 0, flags, table))
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.POINTER(_TypeSpec))
    return make(("PyType_FromSpec", ctypes.pythonapi))(spec)


@functools.cache
def _type(is_method: bool) -> type:
    fields = entries.Shortcut.FIELDS
    members = (_Member * 4)(
        _Member(b"__vectorcalloffset__", _SIZE, fields["vectorcall"].offset, _READ_ONLY),
        _Member(b"__dictoffset__", _SIZE, fields["dictionary"].offset, _READ_ONLY),
        _Member(b"__dict__", _OBJECT, fields["dictionary"].offset, _READ_ONLY),
    )
    call = ctypes.cast(ctypes.pythonapi.PyVectorcall_Call, ctypes.c_void_p)
    slots = {_CALL: call.value, _MEMBERS: ctypes.addressof(for_ever(members))}
    slots |= {_DESCR_GET: entries.bind.address} if is_method else {}
    flags = _VECTORCALL | _METHOD_DESCRIPTOR * is_method
    kind = _new_type("method" if is_method else "function", entries.Shortcut.SIZE, flags, slots)
    kind.__repr__ = lambda self: f"<function {self.__module__}.{self.__qualname__}>"
    kind.__signature__ = property(lambda self: self.find_signature())
    kind.__reduce__ = lambda self: self.__qualname__
    if not is_method:
        kind.__get__ = lambda self, *_: self  # By this, `inspect` takes it for a routine.
    return kind


_last_home: list[Callable[[], object]] = [NoneType, NoneType]
"""Weak references to the mesh or client that last decided `_default_home`, and to that."""


def _default_home() -> Mesh | None:
    context, home = auto.mesh or current.mesh or default_client(), host.mesh_for_numpy(())
    _last_home[:] = weakref.ref(context), NoneType if home is None else weakref.ref(home)
    return home


def _adopt(result: Any, home: Mesh | None, *arguments: object) -> Any:
    sources = [(x, *x._open()) for x in host.arrays_in(arguments) if not x.is_scalar]
    nested = (item for x in arguments for item in (x if type(x) in (list, tuple) else [x]))  # type: ignore[attr-defined]
    foreign = [x for x in nested if type(x) is np.ndarray]
    would_lose_order = type(result) is np.ndarray and result.flags.fnc and not posing.is_on
    if would_lose_order and host.names_fortran_order(arguments):
        return _adopt(result.T, home, *arguments).T
    return host.adopt(result, home or host.default_mesh(), sources, foreign)


def _learn(shortcut: Any) -> None:
    shortcut.parameters = known = shortcut.describe()
    fields = entries.Shortcut(id(shortcut))
    fields.keywords, fields.least, fields.reads = id(known.keywords), known.least, known.reads


def _has_known_layouts() -> bool:
    """A free-threaded Python has others, and no GIL for the shortcuts to rely on."""
    if object.__basicsize__ != Slot.FIELDS["value"].offset or sys.byteorder != "little":
        return False
    x, base, probe = object.__new__(Array), object.__new__(Base), np.empty((2, 3), "f4")[1:]
    pairs = [
        (x, ArrayObject, "_" + name, name)
        for name in ("base", "data", "home", "owner", "root", "shown", "value")
    ]
    pairs += [(base, BaseObject, name, name) for name in Base.__slots__]  # type: ignore[misc]
    for value, struct, attribute, field in pairs:
        setattr(value, attribute, marker := object())
        if getattr(struct(id(value)), field) != id(marker):
            return False
    seen = NumPyArray(id(probe))
    found = seen.shape.read(seen.ndim), seen.base, seen.dtype.number, seen.dtype.size, seen.flags
    return found == (probe.shape, id(probe.base), probe.dtype.num, probe.itemsize, probe.flags.num)


def _recycle(pool: Pool, kind: type) -> None:
    fields = (ArrayObject if kind is Array else BaseObject).FIELDS
    pool.kind, pool.slots, pool.weak_references = id(kind), len(fields) - 2, kind.__weakrefoffset__
    objects_native.Type(id(kind)).destroy = objects_native.destroy.address


@functools.cache
def _world() -> World | None:
    if not _has_known_layouts():
        return None
    world = objects_native.the_world()
    token_slots: dict[int, int | None] = {
        _GET_BUFFER: objects_native.token_buffer.address,
        _DEALLOC: objects_native.destroy_token.address,
    }
    objects = {
        "array": Array,
        "token": _new_type("shown", Slot.SIZE, _NO_INSTANCES, token_slots),
        "int64": np.int64,
        "float64": np.float64,
        "double": np.dtype(np.float64),
        "copy": np.ndarray.copy,
        "ndarray": np.ndarray,
        "scalar": SCALAR,
        "none": None,
        "true": True,
        "false": False,
        "two": 2,
        "ellipsis": ...,
        "dtype_meta": type(np.dtype),
        **{f"{kind.__name__}_type": kind for kind in (int, float, slice, tuple, list)},
        "plain_types": plain_types,
        "out": "out",
        "call": "__call__",
        "mesh": "mesh",
        "calm_sites": calm_sites,
        "operators": _OPERATORS,
        "spare_scalars": _spare_scalars,
        "host_recording": vars(host_recording),
        "recording": "current",
        "current": current,
        "defaults": default,
        "last_home": _last_home,
        "delete_item": Array.__delitem__,
        "learn": _learn,
        "default_home": _default_home,
        "adopt": _adopt,
    }
    for name, value in for_ever(objects).items():
        setattr(world, name, id(value))
    common = [np.float64, np.int64, np.bool, np.float32, np.int32]
    for index, kind in enumerate([*common, *host.SCALAR_TYPES.difference(common)]):
        world.scalar_types[index] = id(kind)
    world.traces, world.writers = (
        Sequence(id(for_ever(traces))),
        Words(ctypes.addressof(for_ever(writers))),
    )
    world.posing, world.auto, world.job = (Slot(id(for_ever(x))) for x in (posing, auto, job))
    for pool, kind in (world.arrays, Array), (world.bases, Base):
        _recycle(pool, kind)
    gc.callbacks.append(_dropper_of_spare_scalars())
    return world


def index_directly() -> None:
    """Have `x[key]` go straight to the shortcuts that `Array` has for it."""
    if world := _world():
        world.get_item, world.set_item = id(Array.__getitem__), id(Array.__setitem__)
        slots = objects_native.Type(id(Array)).mapping
        slots.get_item = indexing_native.get_item_slot.address
        slots.set_item = indexing_native.set_item_slot.address


def shortcut(
    fallback: Function,
    function: object,
    describe: Callable[[], Parameters],
    *,
    measure: int = entries.LARGEST,
    limit: int = SMALL,
    options: int = 0,
    entry: NativeFunction[..., int] = entries.call,
    is_method: bool = False,
    method: Function | None = None,
    loops: Loops | None = None,
    **fields_given: int,
) -> Any:
    """What stands for `fallback`, and calls NumPy's `function` while the work is within `limit`.

    `method` and `loops` are quicker, where they apply. `describe` is called at the first use.
    """
    if (world := _world()) is None:
        return fallback
    made: Any = for_ever(object.__new__(_type(is_method)))
    functools.update_wrapper(made, fallback, updated=())
    made.function, made.fallback, made.describe = function, fallback, describe
    fields = entries.Shortcut(id(made))
    fields.vectorcall, fields.world, fields.reads = entry.address, world, -1
    fields.function, fields.fallback, fields.keywords = id(function), id(fallback), id(plain_types)
    fields.measure, fields.limit, fields.options = measure, limit, options
    made.method, made.loops = method, loops
    fields_given |= {"method": id(method)} if method else {}
    fields_given |= {"loops": id(loops)} if loops is not None else {}
    for name, value in fields_given.items():
        setattr(fields, name, value)
    return made
