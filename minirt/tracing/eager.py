"""An eager operation is a cached trace of one call, so eager and traced code cannot disagree."""

import copy
import functools
import inspect
import math
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from minirt.arrays.array import Array
from minirt.arrays.transfer_guard import note_transfer
from minirt.core.tree_util import map_tree
from minirt.errors import ArgumentTypeError
from minirt.tracing.call_keys import labelled, operand_key, static_key
from minirt.tracing.computation import Computation, ComputationCache, context_key, trace_function
from minirt.tracing.diagnostics import users_line, users_stack_level
from minirt.tracing.rules.elementwise import SIMPLE_EXPONENTS, elementwise
from minirt.tracing.rules.shapes import expand_dims
from minirt.tracing.rules.slicing import concatenate
from minirt.tracing.trace import WEAK_DTYPES, Tracer, active, lift

_STATIC, _OPERAND, _OPERANDS = range(3)
_STACKED_AT_ONCE = 8


class _Operation:
    def __init__(self, function: Callable[..., Any], names: Sequence[str]) -> None:
        self._function = function
        self._cache = ComputationCache(1024)
        self._roles: dict[str | int, int] = {
            name.lstrip("*"): _OPERANDS if name[0] == "*" else _OPERAND for name in names
        }
        """By name and by position."""
        self._other_role = _STATIC
        self._defaults: list[tuple[str, float, Any]] = []
        """Numbers that are an operand's default, with the parameter's name and position."""
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            role = self._roles.setdefault(parameter.name, _STATIC)
            is_positional = parameter.kind < parameter.VAR_POSITIONAL
            if role == _OPERAND and type(parameter.default) in (bool, *WEAK_DTYPES):
                place = position if is_positional else math.inf
                self._defaults.append((parameter.name, place, parameter.default))
            if is_positional:
                self._roles[position] = role
            elif parameter.kind is parameter.VAR_POSITIONAL and role != _STATIC:
                self._other_role = _OPERAND

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        for name, position, default in self._defaults:
            if len(args) <= position:
                kwargs.setdefault(name, default)
        if active.trace is not None:
            return fresh(self._apply(args, kwargs, lambda x: copy.copy(lift(stacked(x)))))
        operands: list[Any] = []
        parts: list[Hashable] = [*kwargs]
        for label, value in labelled(args, kwargs):
            role = self._roles.get(label, self._other_role)
            if value is None:
                parts.append(None)
            elif role == _OPERAND:
                parts.append(
                    operand_key(value if type(value) is Array else stacked(value), operands)
                )
            elif role == _STATIC:
                parts.append(static_key(value))
            else:
                parts.append(tuple([operand_key(stacked(x), operands) for x in value]))
        key = *parts, context_key(operands)
        return (self._cache.get(key) or self._lookup(key, operands, args, kwargs))(operands)

    def _lookup(
        self, key: Hashable, operands: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Computation:
        def body(tracers: list[Tracer]) -> Any:
            remaining = iter(tracers)
            return self._apply(args, kwargs, lambda _: next(remaining))

        name = self._function.__name__.lstrip("_")
        return self._cache.lookup(
            key, operands, lambda: trace_function(name, body, operands, is_eager=True)
        )

    def _apply(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], tracer: Callable[[Any], Tracer]
    ) -> Any:
        def traced(label: str | int, value: Any) -> Any:
            role = self._roles.get(label, self._other_role)
            if role == _STATIC or value is None:
                return value
            return tracer(value) if role == _OPERAND else [*map(tracer, value)]

        positional = [traced(*pair) for pair in enumerate(args)]
        return self._function(*positional, **{name: traced(name, x) for name, x in kwargs.items()})


def operation(*operands: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make a function of tracers one cached launch, and inside a trace a plain call.

    The named parameters are operands, and `"*name"` is a list or tuple of them. Others are static.
    """

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        call = _Operation(function, operands).call

        @functools.wraps(function)
        def dispatch(*args: Any, **kwargs: Any) -> Any:
            return call(args, kwargs)

        return dispatch

    return decorate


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
    return stack(x) if isinstance(x, list | tuple) and _holds_arrays(x) else x


def _holds_arrays(items: Sequence[Any]) -> bool:
    kinds = {*map(type, items)}
    if any(issubclass(kind, Array) for kind in kinds):
        return True
    if not any(issubclass(kind, list | tuple) for kind in kinds):
        return False
    return any(_holds_arrays(item) for item in items if isinstance(item, list | tuple))


def fresh(tree: Any) -> Any:
    """`tree` with new objects for its arrays, so that assigning to one changes no other."""
    return map_tree(lambda x: copy.copy(x) if isinstance(x, Array) else x, tree)


_ufunc_calls = ComputationCache(4096)


def apply_ufunc(ufunc: np.ufunc, *given: Any) -> Any:
    """`ufunc(*given)`, eagerly or in a trace."""
    if active.trace is not None:
        return elementwise(ufunc, *map(stacked, given))
    constants: tuple[Any, ...] = ()
    parts: list[Hashable] = [ufunc]
    if ufunc is np.power and type(given[1]) in (int, float) and given[1] in SIMPLE_EXPONENTS:
        given, constants = given[:1], given[1:]
        parts.append(("exponent", repr(constants)))
    operands: list[Any] = []
    for x in given:
        parts.append(operand_key(x if type(x) is Array else stacked(x), operands))
    if type(given[0]) is not Array and type(given[-1]) is not Array:
        parts.append(context_key(operands))
    key = tuple(parts)
    return (_ufunc_calls.get(key) or _lookup_ufunc(key, ufunc, operands, constants))(operands)


def _lookup_ufunc(
    key: Hashable, ufunc: np.ufunc, operands: list[Any], constants: tuple[Any, ...]
) -> Computation:
    def body(tracers: list[Tracer]) -> Any:
        return elementwise(ufunc, *tracers, *constants)

    return _ufunc_calls.lookup(
        key, operands, lambda: trace_function(ufunc.__name__, body, operands, is_eager=True)
    )


_warned: set[str] = set()


def host_fallback(what: str) -> None:
    """Call this before `what`, one of NumPy's functions, is left to NumPy on the host."""
    if active.trace is not None:
        raise ArgumentTypeError(
            f"{what} does not run on the devices, so jit cannot trace it.\n  {users_line()}\n"
            "Write it with minirt.numpy's functions or as a minirt.kernel, or call it outside jit."
        )
    note_transfer(f"{what} does not run on the devices, so it copies its arrays to the host")
    if what not in _warned:
        _warned.add(what)
        warnings.warn(
            f"{what} does not run on the devices. It waits for its arrays, copies them to the host "
            "and runs in NumPy. Pass np.asarray(x) to say that this is meant.",
            stacklevel=users_stack_level(),
        )
