"""Views inside a trace, and what is asked of views wherever they are."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minirt.arrays.array import Array
from minirt.arrays.geometry import Geometry, dense_strides, geometry_of, phantom
from minirt.errors import FailedPreconditionError
from minirt.tracing.rules.elementwise import convert
from minirt.tracing.rules.indexing import Part, assignable, get_item, set_item
from minirt.tracing.rules.slicing import update_ranges
from minirt.tracing.rules.views import Box, Starts, read_box, read_view, write_box, write_view
from minirt.tracing.trace import Tracer, lift


def captured_error() -> FailedPreconditionError:
    return FailedPreconditionError(
        "A traced function assigns to an array that it has captured. Pass that array as an "
        "argument, or assign to a copy of it."
    )


def _current(name: str) -> Any:
    return property(lambda self: getattr(self._now(), name))


class TracedView(Tracer):
    """It reads its owner again whenever that has been assigned to."""

    __slots__ = ("_current", "_seen", "geometry", "place")

    def __init__(self, owner: Array, geometry: Geometry, value: Tracer | None = None) -> None:
        """`value` is its elements as they are now, if they have been read already."""
        self._owner, self.geometry = owner, geometry
        self._data = self._root = None
        self._current, self._seen = value, self._version()
        self.place: tuple[Box, Starts] | None = None
        """Where it lies, if that is known only when the program runs."""

    def _version(self) -> object:
        return self._owner.origin if self._owner.is_traced else None

    def _now(self) -> Tracer:
        known, version = self._current, self._version()
        if known is None or self._seen is not version or not known.is_in_scope():
            known = copy.copy(self._part_of(lift(self._owner)))
            self._current, self._seen = known, version
        return known

    def _part_of(self, base: Tracer) -> Tracer:
        place, view = self.place, self.geometry
        return read_box(base, view, *place) if place else read_view(base, view)

    def _with_part(self, base: Tracer, value: Tracer) -> Tracer:
        place, view = self.place, self.geometry
        return write_box(base, view, *place, value) if place else write_view(base, view, value)

    origin, partition = _current("origin"), _current("partition")
    is_iota, sliced_from = _current("is_iota"), _current("sliced_from")
    weak = False

    @property
    def _dtype(self) -> np.dtype[Any]:  # type: ignore[override]
        return self.geometry.dtype

    @property  # type: ignore[misc]
    def shape(self) -> tuple[int, ...]:
        return self.geometry.shape

    @property
    def ndim(self) -> int:
        return len(self.geometry.shape)

    def assign(self, other: Any) -> None:
        base = self._owner
        if not isinstance(base, Tracer):
            raise captured_error()
        base.assign(self._with_part(base, assignable(convert(other, self.dtype), self.shape)))

    def __repr__(self) -> str:
        return f"Traced({self.dtype}{list(self.shape)}, a view)"


class IndexedView(TracedView):
    """What a key selects that has traced integers. To its own views it is a base."""

    __slots__ = ("_indices", "_parts")

    def __init__(
        self, owner: Array, parts: Sequence[Part], indices: Sequence[Tracer], value: Tracer
    ) -> None:
        strides = dense_strides(value.shape, value.itemsize)
        super().__init__(owner, Geometry(value.shape, strides, value.dtype, 0), value)
        self._parts, self._indices = parts, indices

    def _part_of(self, base: Tracer) -> Tracer:
        return get_item(base, self._parts, self._indices)

    def _with_part(self, base: Tracer, value: Tracer) -> Tracer:
        return set_item(base, self._parts, self._indices, value, "set")


def overwrite(target: Tracer, value: Tracer) -> None:
    """`target[...] = value`."""
    if not isinstance(target, TracedView):
        value = update_ranges(target, assignable(value, target.shape), [*map(range, target.shape)])
    target.assign(value)


def traced_view(x: Array, data: np.ndarray, root: np.ndarray, value: Tracer | None) -> TracedView:
    """The view of `x` that `data` is of `root`, which is from `x._layout()`."""
    owner = x._owner if type(x) is TracedView else x if x.is_traced else x._whole()
    whole = Geometry(root.shape, root.strides, root.dtype, 0)
    view = TracedView(owner, geometry_of(data, root) or whole, value)
    view._data, view._root = data, root
    return view


def _owner_of(x: Array) -> object:
    return x._owner if type(x) is TracedView else x if x.is_traced else x._base or x


def is_same_view(x: Array, y: Array) -> bool:
    """Whether both are the same elements of one base, as after `x[key] += y`."""
    if _owner_of(x) is not _owner_of(y) or x.is_scalar or y.is_scalar:
        return False
    return geometry_of(*x._layout()) == geometry_of(*y._layout())


def shares_memory(x: Any, y: Any, test: Callable[[Any, Any], bool] = np.shares_memory) -> bool:
    """Whether a write to one can change the other. Each is an `Array` or NumPy's."""
    if isinstance(x, Array) and isinstance(y, Array):
        if _owner_of(x) is not _owner_of(y) or x.is_scalar or y.is_scalar:
            return False
        root = x._layout()[1]
        x, y = (_on(phantom(root.shape, root.dtype), each) for each in (x, y))
    else:
        x, y = (_in_memory(each) if isinstance(each, Array) else each for each in (x, y))
    return bool(test(x, y))


def _on(root: np.ndarray, x: Array) -> np.ndarray:
    geometry = geometry_of(*x._layout())
    return root if geometry is None else geometry.on(root)


def _in_memory(x: Array) -> np.ndarray | None:
    has_memory = not x.is_traced and (x._base is None or x._base.memory is not None)
    return x._open()[0] if has_memory else None
