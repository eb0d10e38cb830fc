"""An eager operation is a cached trace of one call, so eager and traced code cannot disagree."""

import copy
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minirt.arrays.array import Array, from_storage
from minirt.arrays.base import lock
from minirt.arrays.device_put import block_until_ready
from minirt.arrays.geometry import Geometry
from minirt.arrays.host import arrays_in
from minirt.arrays.readable import posing
from minirt.arrays.transfer_guard import note_transfer
from minirt.core import interrupts
from minirt.core.caching import BoundedCache
from minirt.core.python_code import users_stack_level
from minirt.core.tree_util import tree_map
from minirt.errors import ArgumentTypeError
from minirt.sharding.named_sharding import ArrayType
from minirt.sharding.partition import Lengths
from minirt.tracing.call_keys import labelled, operand_key, static_key
from minirt.tracing.computation import (
    Computation,
    ComputationCache,
    Traced,
    context_key,
    trace_function,
)
from minirt.tracing.diagnostics import users_line
from minirt.tracing.rules.shapes import expand_dims
from minirt.tracing.rules.slicing import concatenate
from minirt.tracing.trace import WEAK_DTYPES, Tracer, active, current_trace, lift
from minirt.tracing.views import TracedView

_STATIC, _OPERAND, _OPERANDS = range(3)
_STACKED_AT_ONCE = 8


_Views = dict[int, Geometry]
"""By operand. A view is read from its base inside the launch, so that it is never copied."""


class _Checked(NamedTuple):
    """The result of a program with a check of values, whose error the call itself must raise."""

    result: Any


def _marked(result: Any) -> Any:
    has_check = any(op.name == "check" for op in current_trace().builder.finish([]).walk())
    return _Checked(result) if has_check else result


def checked(result: Any) -> Any:
    if type(result) is _Checked:
        result = block_until_ready(result.result)
    if posing.is_on:
        return tree_map(lambda x: x._read() if type(x) is Array and x.is_scalar else x, result)
    return result


def _key(x: Any, operands: list[Any], views: _Views) -> Hashable:
    if type(x) is not Array:
        return operand_key(stacked(x), operands)
    if x._data is x._root or (geometry := x._geometry()) is None:
        return operand_key(x, operands)
    views[len(operands)] = geometry
    return operand_key(x._whole(), operands), geometry


def _viewed(x: Tracer, geometry: Geometry | None) -> Tracer:
    return x if geometry is None else TracedView(x, geometry)


class _Parameters(NamedTuple):
    roles: dict[str | int, int]
    """By name and by position."""
    other_role: int
    defaults: list[tuple[str, float, Any]]
    """Numbers that are an operand's default, with the parameter's name and position."""


class Operation:
    """A function of tracers as one cached launch, and inside a trace a plain call.

    The parameters in `names` are operands, and `"*name"` is a list or tuple of them. Others are
    static.
    """

    def __init__(self, function: Callable[..., Any], names: Sequence[str]) -> None:
        self._function, self._names = function, names
        self._cache = ComputationCache(1024)

    @functools.cached_property
    def _parameters(self) -> _Parameters:
        roles: dict[str | int, int] = {
            name.lstrip("*"): _OPERANDS if name[0] == "*" else _OPERAND for name in self._names
        }
        other_role, defaults = _STATIC, []
        for position, parameter in enumerate(inspect.signature(self._function).parameters.values()):
            role = roles.setdefault(parameter.name, _STATIC)
            is_positional = parameter.kind < parameter.VAR_POSITIONAL
            if role == _OPERAND and type(parameter.default) in (bool, *WEAK_DTYPES):
                place = position if is_positional else math.inf
                defaults.append((parameter.name, place, parameter.default))
            if is_positional:
                roles[position] = role
            elif parameter.kind is parameter.VAR_POSITIONAL and role != _STATIC:
                other_role = _OPERAND
        return _Parameters(roles, other_role, defaults)

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for name, position, default in self._parameters.defaults:
            if len(args) <= position:
                kwargs.setdefault(name, default)
        if active.trace is not None:
            return fresh(self._apply(args, kwargs, lambda x: copy.copy(lift(stacked(x)))))
        key, operands, views = self._key(args, kwargs)
        computation = self._cache.get(key) or self._lookup(key, operands, views, args, kwargs)
        return checked(computation.launch(operands))

    def find(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Computation | None, list[int]]:
        """For `relaunching`, whose key has no values of arrays and floats."""
        roles, other_role, defaults = self._parameters
        places = []
        for place, (label, value) in enumerate(labelled(args, kwargs)):
            if roles.get(label, other_role) == _OPERAND and value is not None:
                places.append(place)
            elif type(value) in (Array, float) or roles.get(label) == _OPERANDS:
                return None, []
        return None if defaults else self._cache.get(self._key(args, kwargs)[0]), places

    def _key(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Hashable, list[Any], _Views]:
        roles, other_role, _ = self._parameters
        operands: list[Any] = []
        views: _Views = {}
        parts: list[Hashable] = [*kwargs]
        for label, value in labelled(args, kwargs):
            role = roles.get(label, other_role)
            if value is None:
                parts.append(None)
            elif role == _OPERAND:
                parts.append(_key(value, operands, views))
            elif role == _STATIC:
                parts.append(static_key(value))
            else:
                parts.append(tuple([_key(x, operands, views) for x in value]))
        return (*parts, context_key(operands)), operands, views

    def _lookup(
        self,
        key: Hashable,
        operands: list[Any],
        views: _Views,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Computation:
        def body(tracers: list[Tracer]) -> Any:
            remaining = (copy.copy(_viewed(x, views.get(at))) for at, x in enumerate(tracers))
            return _marked(self._apply(args, kwargs, lambda _: next(remaining)))

        name = self._function.__name__.lstrip("_")
        return self._cache.lookup(
            key, operands, lambda: trace_function(name, body, operands, is_eager=True)
        )

    def _apply(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], tracer: Callable[[Any], Tracer]
    ) -> Any:
        def traced(label: str | int, value: Any) -> Any:
            role = self._parameters.roles.get(label, self._parameters.other_role)
            if role == _STATIC or value is None:
                return np.array(value) if type(value) is Array else value
            return tracer(value) if role == _OPERAND else [*map(tracer, value)]

        positional = [traced(*pair) for pair in enumerate(args)]
        return self._function(*positional, **{name: traced(name, x) for name, x in kwargs.items()})

    def as_function(self) -> Callable[..., Any]:
        @functools.wraps(self._function)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            return self.call(args, kwargs)

        return dispatch


def operation(*operands: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that makes a function an `Operation`."""
    return lambda function: Operation(function, operands).as_function()


@operation("*parts")
def _join(parts: list[Tracer], adds_axis: bool) -> Tracer:
    return concatenate([expand_dims(x, [0] * adds_axis) for x in parts], 0)


def stack(parts: Sequence[Any], adds_axis: bool = True) -> Any:
    """A few at a time, so that no eager program grows with their number."""
    starts = range(0, len(parts), _STACKED_AT_ONCE)
    joined = [_join(parts[start : start + _STACKED_AT_ONCE], adds_axis) for start in starts]
    return joined[0] if len(joined) == 1 else stack(joined, adds_axis=False)


def stacked(x: Any) -> Any:
    """Nested lists that hold device arrays as one array, without the host. Else `x` itself."""
    return stack(x) if isinstance(x, list | tuple) and arrays_in([x]) else x


def fresh(tree: Any) -> Any:
    """`tree` with new objects for its arrays, so that assigning to one changes no other."""
    return tree_map(lambda x: copy.copy(x) if isinstance(x, Array) else x, tree)


_steps = ComputationCache(4096)


def _step_body(function: Callable[..., Any], slots: list[int], views: _Views, writes: bool) -> Any:
    def body(tracers: list[Tracer]) -> Any:
        given = [_viewed(tracers[slot], views.get(at)) for at, slot in enumerate(slots)]
        result = function(*given)
        return tracers[0] if writes else result

    return body


def _step_operands(
    given: Sequence[Any], writes: bool
) -> tuple[list[Hashable], list[Any], list[int], _Views]:
    """A key, the launch's operands, which of those each given one is or views, and the views.

    The base that is written is passed only once, so that the launch can reuse its memory.
    """
    parts: list[Hashable] = []
    operands: list[Any] = []
    slots: list[int] = []
    views: _Views = {}
    for at, x in enumerate(given):
        slots.append(len(operands))
        if type(x) is Array and (writes or x._data is not x._root):
            if geometry := x._geometry():
                views[at] = geometry
            parts.append(geometry)
            if at and writes and x._based() is operands[0]._base:
                slots[at] = 0
                continue
            x = x._whole()
        parts.append(operand_key(x, operands))
    return parts, operands, slots, views


def launch(
    name: str,
    function: Callable[..., Any],
    given: Sequence[Any],
    writes: bool = False,
    *,
    is_checked: bool = False,
) -> Any:
    """One launch of a function of tracers, which `writes` to its first or else gives a result.

    With `is_checked`, the caller knows that none of its checks can fail.
    """
    if not writes:
        return checked(_step_call(name, function, given, False, False)())
    for x in given:
        if type(x) is Array:
            x._based().block_lengths()  # It may wait, and a callback may need the lock.
    base = given[0]._based()
    with lock:
        base.settle(writes=True)
        call = _step_call(name, function, given, True, is_checked)
        with interrupts.Held():
            operands = call.args[0]
            operands[0] = from_storage(base.surrender(), base.array_type, base.block_lengths())
            try:
                result = call()
                result = block_until_ready(result.result) if type(result) is _Checked else result
            except BaseException as error:
                if operands[0].is_deleted():
                    base.fail(error)
                else:
                    base.storage = operands[0].live_storage()
                raise
            base.hold(result.live_storage(), result.array_type, result.known_lengths)
    return None


def _step_call(
    name: str, function: Callable[..., Any], given: Sequence[Any], writes: bool, is_checked: bool
) -> functools.partial[Any]:
    parts, operands, slots, views = _step_operands(given, writes)
    key = function, *parts, *slots, context_key(operands)

    def trace() -> Traced:
        body, donated = _step_body(function, slots, views, writes), set[int]()

        def donating(tracers: list[Tracer]) -> Any:
            result = body(tracers) if is_checked else _marked(body(tracers))
            if writes and type(result) is not _Checked:  # A failure must leave it as it was.
                donated.add(0)
            return result

        return trace_function(name, donating, operands, is_eager=True, donated=donated)

    computation = _steps.get(key) or _steps.lookup(key, operands, trace)
    return functools.partial(computation.launch, operands)


def launched(function: Callable[..., Any], given: Sequence[Any]) -> Computation | None:
    """What `launch` has made for such operands, if it has."""
    parts, operands, slots, _ = _step_operands(given, False)
    return _steps.get((function, *parts, *slots, context_key(operands)))


def result_of(
    name: str, function: Callable[..., Any], given: Sequence[Any], writes: bool = False
) -> tuple[ArrayType, Lengths] | None:
    """The type of what `launch` would give or write, found without compiling.

    None unless that is one array, and neither its shape nor any error depends on values.
    """
    _, operands, slots, views = _step_operands(given, writes)
    body, found = _step_body(function, slots, views, writes), []

    def noting(tracers: list[Tracer]) -> None:
        if isinstance(x := _marked(body(tracers)), Tracer):
            found.append((x.sharding.array_type(x.dtype, x.ndim, name), x.partition.lengths))

    try:
        trace_function(name, noting, operands, is_eager=True)
    except Exception:  # The call that follows raises it, or leaves the work to NumPy.
        return None
    return found[-1] if found else None


def _same(x: Tracer) -> Tracer:
    return x


def value_of_view(x: Array) -> Array:
    result: Array = _step_call("view", _same, [x], False, False)()
    return result


def type_of_view(x: Array) -> tuple[ArrayType, Lengths]:
    base = x._based()
    key = "view", base.array_type, base.block_lengths(), x._geometry()
    found: Any = x._mesh().client.dispatch_caches.setdefault(_same, BoundedCache(1024))
    return found.lookup(key, lambda: result_of("view", _same, [x]) or value_of_view(x))


_warned: set[str] = set()


def host_fallback(what: str) -> None:
    """Call this before `what`, one of NumPy's functions, is left to NumPy on the host."""
    if active.trace is not None:
        raise ArgumentTypeError(
            f"{what} does not run on the devices, so jit cannot trace it.\n  {users_line()}\n"
            "Write it with minirt.numpy's functions or as a minirt.kernel, or call it outside jit."
        )
    note_transfer(f"{what} does not run on the devices, so it copies its arrays to the host")
    if what not in _warned and not posing.is_on:
        _warned.add(what)
        warnings.warn(
            f"{what} does not run on the devices. It waits for its arrays, copies them to the host "
            "and runs in NumPy. Pass np.asarray(x) to say that this is meant.",
            stacklevel=users_stack_level(),
        )
