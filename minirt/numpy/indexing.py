"""`x[key]`, `x[key] = value` and `x.at[key]`: a key has static parts and arrays."""

import functools
import operator
from collections.abc import Callable
from types import EllipsisType, NoneType
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.arrays import host
from minirt.arrays.array import Array, from_scalar
from minirt.arrays.base import lock
from minirt.arrays.geometry import geometry_of
from minirt.arrays.readable import posing
from minirt.arrays.view import SCALAR, spans_processes
from minirt.core.caching import BoundedCache
from minirt.core.stores import with_stores_read
from minirt.errors import ArgumentTypeError, InvalidArgumentError, OutOfRangeError
from minirt.numpy.fallback import on_host
from minirt.numpy.routes import LEAST_LAUNCHED, as_array, is_worth_a_launch
from minirt.numpy.views import make_view
from minirt.sharding.mesh import Mesh
from minirt.tracing import Tracer
from minirt.tracing.call_keys import static_key
from minirt.tracing.deferred import perform
from minirt.tracing.diagnostics import data_dependent_shape_error
from minirt.tracing.eager import launch, stacked
from minirt.tracing.masked import Masked
from minirt.tracing.rules.alignment import sharded_as
from minirt.tracing.rules.indexing import (
    Advanced,
    Part,
    check_key,
    get_item,
    get_masked,
    is_same_for_all_selected,
    set_item,
    set_masked,
)
from minirt.tracing.rules.slicing import unmoved
from minirt.tracing.steps import ASSIGN, Step
from minirt.tracing.trace import active
from minirt.tracing.views import IndexedView, TracedView, captured_error, is_same_view, overwrite

_BASIC = frozenset({int, slice, NoneType, EllipsisType})
_LONG_RUN, _SAMPLES, _SAMPLE = 100, 32, 128
_NO_INTEGERS = bool, np.bool, np.ndarray

_check = tr.operation("x", "*arrays")(check_key)
_get = tr.operation("x", "*arrays")(get_item)
_set = tr.operation("x", "*arrays", "value")(set_item)


def _parse(key: Any) -> tuple[list[Part], list[Any]]:
    parts: list[Part] = []
    arrays = []
    for item in key if isinstance(key, tuple) else (key,):
        if item is None or item is Ellipsis or type(item) is int:
            parts.append(item)
        elif isinstance(item, slice):
            bounds = item.start, item.stop, item.step
            parts.append(slice(*(n if n is None else operator.index(n) for n in bounds)))
        elif hasattr(item, "__index__") and not isinstance(item, bool | np.ndarray | Array):
            parts.append(operator.index(item))
        else:
            array = stacked(item)
            array = array if isinstance(array, Array) else np.asarray(array)
            if isinstance(item, list | tuple | range) and not array.size:
                array = array.astype(np.int64)
            if array.dtype.kind not in "biu":
                raise OutOfRangeError(
                    "Only integers, slices, None, ... and arrays of integers or booleans are "
                    f"indices, but one is a {type(item).__name__} of {array.dtype}."
                )
            parts.append(Advanced(array.shape if array.dtype == bool else None))
            arrays.append(array)
    return parts, arrays


def _without_masks(arrays: list[Any]) -> list[Any]:
    """Each mask as the flat indices that it selects."""
    return [
        x if x.dtype != bool else tr.flatnonzero(x) if isinstance(x, Array) else np.flatnonzero(x)
        for x in arrays
    ]


def _is_one_mask(arrays: list[Any]) -> bool:
    return len(arrays) == 1 and arrays[0].dtype == bool


def _for_update(x: Array, key: Any, value: Any) -> tuple[list[Part], list[Any]]:
    parts, arrays = _parse(key)
    is_direct = _is_one_mask(arrays) and is_same_for_all_selected(x.ndim, parts, np.shape(value))
    return parts, arrays if is_direct else _without_masks(arrays)


def updated(x: Array, key: Any, value: Any, op: str) -> Any:
    if isinstance(value, Masked) and op == "set" and _is_one_mask((parsed := _parse(key))[1]):
        return set_masked(tr.lift(x), parsed[0], tr.lift(parsed[1][0]), value)
    value = stacked(value)
    if isinstance(value, list | tuple):
        value = np.asarray(with_stores_read(value), x.dtype if op == "set" else None)
    return _set(x, *_for_update(x, key, value), value, op)


class _Selected:
    """`x.at[key]`. Its methods return a new array, and apply a repeated index each time."""

    def __init__(self, x: Array, key: Any) -> None:
        self._x, self._key = x, key

    def get(self) -> Array:
        return self._x[self._key]

    def set(self, values: Any) -> Any:
        return updated(self._x, self._key, values, "set")

    def add(self, values: Any) -> Array:
        return updated(self._x, self._key, values, "sum")

    def multiply(self, values: Any) -> Array:
        return updated(self._x, self._key, values, "prod")

    def min(self, values: Any) -> Array:
        return updated(self._x, self._key, values, "min")

    def max(self, values: Any) -> Array:
        return updated(self._x, self._key, values, "max")


class At:
    def __init__(self, x: Array) -> None:
        self._x = x

    def __getitem__(self, key: Any) -> _Selected:
        return _Selected(self._x, key)


def _of_elements(compare: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda flat, other: compare(flat.base.ravel(), other)


class Flat:
    """`x.flat`: the elements in C order, as if they were a vector."""

    def __init__(self, x: Array) -> None:
        self.base, self.index = x, 0

    def _key(self, key: Any) -> Any:
        x = self.base
        if key is Ellipsis or isinstance(key, slice):
            flat = np.arange(*(slice(None) if key is Ellipsis else key).indices(x.size))
        elif (flat := np.array(key)).dtype == bool:
            flat = np.flatnonzero(flat)
        if ((flat < -x.size) | (flat >= x.size)).any():
            raise OutOfRangeError(f"A flat index is out of bounds for size {x.size}.")
        return np.unravel_index(flat.astype(np.int64) % max(x.size, 1), x.shape or (1,))

    def _array(self) -> Array:
        return self.base if self.base.ndim else self.base[None]

    def __getitem__(self, key: Any) -> Array:
        return self._array()[self._key(key)]

    def __setitem__(self, key: Any, values: Any) -> None:
        places = self._key(key)
        if np.ndim(values):  # They are repeated as often as it takes.
            count = places[0].size
            values = np.ravel(values)[np.arange(count) % np.size(values)].reshape(places[0].shape)
        self._array()[places] = values

    def __iter__(self) -> "Flat":
        return self

    def __next__(self) -> Array:
        if self.index >= self.base.size:
            raise StopIteration
        self.index += 1
        return self.base[np.unravel_index(self.index - 1, self.base.shape)]

    def __len__(self) -> int:
        return self.base.size

    def copy(self) -> Array:
        return self.base.flatten()

    @property
    def coords(self) -> tuple[int, ...]:
        """The index of the next element."""
        rest, found = self.index, []
        for length in reversed(self.base.shape[1:]):
            rest, index = divmod(rest, length or 1)
            found.append(index)
        return (rest, *reversed(found))[: self.base.ndim]

    __eq__, __ne__ = _of_elements(operator.eq), _of_elements(operator.ne)
    __lt__, __le__ = _of_elements(operator.lt), _of_elements(operator.le)
    __gt__, __ge__ = _of_elements(operator.gt), _of_elements(operator.ge)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.base, dtype).ravel()


def _basic(key: Any) -> tuple[Any, ...] | None:
    """The key as a tuple, if it has only integers, slices, None and `...`."""
    items = key if type(key) is tuple else (key,)
    if _BASIC.issuperset(map(type, items)):
        return items
    found = []
    for item in items:
        if type(item) not in _BASIC:
            if isinstance(item, Array):
                is_integer = item.is_scalar and item.dtype.kind in "iu" and active.trace is None
            else:
                is_integer = hasattr(item, "__index__") and not isinstance(item, _NO_INTEGERS)
            if not is_integer:
                return None
            item = operator.index(item)
        found.append(item)
    return tuple(found)


def _part(x: Array, key: tuple[Any, ...], value: Any = None) -> Array:
    """The view for a basic key. Even that of one element is an array, so nothing is read."""
    return make_view(x, *_layout_of(x, key), value)


def _layout_of(x: Array, key: tuple[Any, ...]) -> tuple[np.ndarray, np.ndarray]:
    data, root = x._layout()
    return data[key if Ellipsis in key else (*key, Ellipsis)], root


def _is_element(x: Array, key: tuple[Any, ...]) -> bool:
    return len(key) == x.ndim and all(type(item) is int for item in key)


def _element_of(x: Array, key: Any) -> Any:
    if x._is_open_to_read():
        value = x._open()[0][key]
        return host.adopt(value, x._mesh()) if x._suits_numpy() else _scalar(value, x)
    data, root = x._layout()
    place = geometry_of(data[(*key, Ellipsis)], root)
    if place is None or data.dtype != root.dtype:
        return _get(x, list(key), [])
    index = [int(n) for n in np.unravel_index(place.offset // data.itemsize, root.shape)]
    base = x._based()
    if spans_processes(base.array_type):  # As operands, so that a loop needs only one trace.
        return _get(x._whole(), [Advanced()] * len(index), index)
    return _scalar(base.read_box(base.ready_storage(), [range(n, n + 1) for n in index]).flat[0], x)


def _scalar(value: np.generic, beside: Array) -> Any:
    if posing.is_on:
        return value
    result = host.from_host(np.array(value), beside._mesh())
    return from_scalar(value, beside._mesh()) if result._base is None else result


def _is_mottled(key: Any, mesh: Mesh) -> bool:
    """Whether it is a mask for which a launch is the quicker. NumPy takes long runs at once."""
    if type(key) is not Array or key.dtype != bool or key.size < LEAST_LAUNCHED:
        return False
    flat = key._read().flat  # It copies only what is sliced, whatever the mask's strides.
    sample = np.array(
        [flat[at : at + _SAMPLE] for at in np.arange(_SAMPLES) * (key.size // _SAMPLES)]
    )
    has_short_runs = np.count_nonzero(sample[:, 1:] != sample[:, :-1]) * _LONG_RUN > sample.size
    return bool(has_short_runs) and is_worth_a_launch("compress", (), [key], mesh)


def get(x: Array, key: Any) -> Any:
    if x.is_scalar:
        return x if type(key) is tuple and not key else get(as_array(x), key)
    if active.trace is not None:
        return _get_traced(x, key)
    if (basic := _basic(key)) is not None:
        if x._base is not None and not x._base.has_value():
            x.live_storage()
        return _element_of(x, basic) if _is_element(x, basic) else _part(x, basic)
    if (mesh := host.mesh_for_numpy(host.arrays_in((x, key)))) and not _is_mottled(key, mesh):
        return host.call(operator.getitem, (x, key), {}, mesh)
    parts, arrays = _parse(key)
    return _get(x, parts, arrays if _is_one_mask(arrays) else _without_masks(arrays))


def item(x: Array, index: tuple[Any, ...]) -> Any:
    """`x.item(*index)`, where a lone integer is a flat index."""
    key = index if index[1:] else index[0]
    return (x[key] if type(key) is tuple else x.flat[key]).item()


def _get_traced(x: Array, key: Any) -> Array:
    parts, arrays = _parse(key)
    if any(isinstance(each, Array) and each.dtype == bool for each in arrays):
        if _is_one_mask(arrays):
            return get_masked(tr.lift(x), parts, tr.lift(arrays[0]))
        raise data_dependent_shape_error("what a mask selects")
    value = _get(x, parts, _without_masks(arrays))
    if not value.ndim and Ellipsis not in parts:
        value._owner = SCALAR
    elif not arrays:
        return _part(x, tuple(parts), value)
    elif all(isinstance(each, Array) and each.is_scalar for each in arrays):
        return IndexedView(x, parts, [*map(tr.lift, arrays)], value)
    return value


def check_writable(x: Array) -> None:
    if x.is_scalar:
        raise ArgumentTypeError(
            "A scalar result cannot be assigned to, as in NumPy. Bind the name to a new value, or "
            "make an array of it with mnp.array."
        )
    if (data := x._data) is not None and not data.flags.writeable:
        raise InvalidArgumentError("The assignment's destination is read-only. Assign to a copy.")
    if active.trace is not None and not x.is_traced:
        raise captured_error()


def _assignable(value: Any, dtype: np.dtype[Any]) -> Any:
    """An `Array`, or NumPy's. What is neither is converted now, as its errors depend on values."""
    if isinstance(value, Array) or isinstance(value := stacked(value), Array):
        return value
    if type(value) is np.ndarray and value.dtype in host.DTYPES:
        return value
    value = np.asarray(with_stores_read(value, dtype), dtype)
    return value if value.ndim else value[()]


def put(x: Array, key: Any, value: Any) -> None:
    check_writable(x)
    basic = _basic(key)
    if active.trace is not None:
        if (
            basic is None
            or not isinstance(value, Array)
            or not is_same_view(_part(x, basic), value)
        ):
            if basic is None or type(x) is not TracedView:
                x.assign(updated(x, key, value, "set"))
            else:
                _part(x, basic).assign(tr.lift(_assignable(value, x.dtype)))
        return
    value = _assignable(value, x.dtype)
    if basic is not None:
        target = x._viewed(*_layout_of(x, basic))
        if not (type(value) is Array and value._base is x._base and is_same_view(target, value)):
            perform(ASSIGN, (target if target._geometry() else x._whole(), value))
    elif type(key) is Array and key.dtype == bool and key.shape == x.shape and not value.ndim:
        perform(_ASSIGN_WHERE, (x, key, value))
    elif mesh := host.mesh_for_numpy(host.arrays_in((x, key, value))):
        host.call(operator.setitem, (x, key, value), {}, mesh, [x])
    elif x._is_pinned():
        on_host(None, operator.setitem, (x, key, value), {}, [x])
    else:
        parts, arrays = _for_update(x, key, value)
        if any(each.dtype != bool for each in arrays):
            _check(x, parts, arrays)  # First, so that a bad index leaves the array as it was.
        function = _setters.lookup(static_key(parts), lambda: functools.partial(_set_in, parts))
        launch("setitem", function, [x, value, *arrays], writes=True, is_checked=True)


_setters: BoundedCache[Any, Any] = BoundedCache(1024)


def _set_in(parts: list[Part], x: Tracer, value: Tracer, *arrays: Tracer) -> None:
    x.assign(set_item(x, parts, arrays, value, "set"))


def _overwrite_where(x: Tracer, mask: Tracer, value: Tracer) -> None:
    chosen = unmoved(x)
    overwrite(x, tr.where(sharded_as(mask, chosen), tr.convert(value, x.dtype), chosen))


_ASSIGN_WHERE = Step("assign", _overwrite_where, operator.setitem, True, True)


def assign(x: Array, value: Array) -> None:
    check_writable(x)
    is_whole = x._geometry() is None and (x.shape, x.dtype) == (value.shape, value.dtype)
    if not is_whole or x._is_pinned():
        return put(x, ..., value)
    base, storage = x._based(), value.live_storage()
    with lock:
        base.settle(writes=True)
        base.hold(storage, value.array_type, value.block_lengths())
    return None
