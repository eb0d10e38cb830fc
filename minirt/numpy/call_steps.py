"""A call of a function as a step of the tape.

Its arrays and floats are the step's operands. All else is a part of the step.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from minirt.arrays import host
from minirt.arrays.array import Array
from minirt.arrays.auto_shard import auto
from minirt.arrays.readable import posing
from minirt.core import deferral
from minirt.core.caching import BoundedCache
from minirt.tracing import deferred
from minirt.tracing.call_keys import static_key
from minirt.tracing.steps import Step
from minirt.tracing.tape_tree import AT_ONCE

Function = Callable[..., Any]

_NUMBERS_ARE_OPERANDS = frozenset({"clip", "where"})
_MOST_ITEMS = 16
_HOLE = object()
_steps: BoundedCache[Any, Step] = BoundedCache(1024)
_spelt: BoundedCache[Hashable, tuple[Step, list[bool]]] = BoundedCache(1024)
"""By `_spelling`, a call's step, and which of its arguments are that step's operands."""
_SPELT_BY_CLASS = frozenset({Array, float, np.float32, np.float64})
_SPELT_BY_VALUE = frozenset({int, bool, str, type, type(None), np.int64})


def defer(
    ours: Function,
    theirs: Function,
    cost: int,
    arguments: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    """The result of `ours`, whose namesake is `theirs`, from the tape. Or `AT_ONCE`."""
    name = theirs.__name__
    if (name == "where" and len(arguments) == 1) or options.get("copy") is False:
        return AT_ONCE
    given = (*arguments, *options.values())
    chooses_order = options.get("optimize") or host.names_fortran_order(given)
    if posing.is_on and auto.mesh is None and chooses_order:
        return AT_ONCE
    takes_integers = name in _NUMBERS_ARE_OPERANDS and all(map(_holds_int32, given))
    numbers = (float, np.inexact, complex) + (int, np.number) * takes_integers
    operands: list[Any] = []
    if any(type(value) in (list, tuple) and len(value) > _MOST_ITEMS for value in given):
        return AT_ONCE
    frame, keywords = _hollowed(given, numbers, operands), tuple(options)
    try:
        key = ours, keywords, static_key(frame)
    except TypeError:
        return AT_ONCE
    step = _steps.get(key) or _steps.lookup(key, lambda: _step(ours, theirs, cost, frame, keywords))
    if spelling := _spelling(ours, given, options):
        _spelt.pop(spelling, None)  # Whether an integer is an operand depends on the dtypes.
        _spelt.lookup(spelling, lambda: (step, [x is _HOLE for x in frame]))
    return deferred.defer(step, operands)


def _spelling(ours: Function, given: Iterable[Any], keywords: Iterable[str]) -> Hashable:
    """Equal for calls that differ only in their arrays and floats. None if that is hard to tell."""
    parts = [ours, *keywords]
    for x in given:
        kind = type(x)
        if kind in _SPELT_BY_VALUE or (kind is tuple and _SPELT_BY_VALUE.issuperset(map(type, x))):
            parts += kind, x
        elif kind in _SPELT_BY_CLASS:
            parts.append(kind)
        else:
            return None
    return tuple(parts)


def defer_as_before(ours: Function, arguments: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Choosing the way takes longer than NumPy does for many thousands of elements. If the tape
    has been here before with such operands, the choice would be the same."""
    if not deferral.pending:
        return AT_ONCE
    given = (*arguments, *options.values()) if options else arguments
    if (found := _spelt.get(_spelling(ours, given, options))) is None:
        return AT_ONCE
    return deferred.defer_again(found[0], [*itertools.compress(given, found[1])])


def _hollowed(value: Any, numbers: tuple[type, ...], operands: list[Any]) -> Any:
    """`value` with a hole for each array and each of these `numbers`, which go to `operands`."""
    if type(value) in (list, tuple):
        return type(value)([_hollowed(item, numbers, operands) for item in value])
    if (
        type(value) is not Array
        and type(value) is not np.ndarray
        and not isinstance(value, numbers)
    ):
        return value
    operands.append(value if type(value) is Array else deferred.as_operand(value))
    return _HOLE


def _holds_int32(value: Any) -> bool:
    """If all operands do, no integer among them can overflow when the tape runs."""
    if type(value) is int:
        return abs(value) < 2**31
    dtype = getattr(value, "dtype", None)
    return not isinstance(dtype, np.dtype) or dtype.kind in "bfc" or dtype in (np.int32, np.int64)


def _step(
    ours: Function, theirs: Function, cost: int, frame: Any, keywords: tuple[str, ...]
) -> Step:
    name, count = theirs.__name__, len(frame) - len(keywords)

    def apply(function: Function, *operands: Any) -> Any:
        given = _filled(frame, iter(operands))
        return function(*given[:count], **dict(zip(keywords, given[count:], strict=True)))

    is_flat = all(type(x) not in (list, tuple) for x in frame)
    return Step(
        name,
        functools.partial(apply, ours),
        functools.partial(apply, theirs),
        is_elementwise=is_flat and name in ("where", "astype"),
        cost=cost,
        is_flat=is_flat,
    )


def _filled(frame: Any, operands: Iterator[Any]) -> Any:
    if type(frame) in (list, tuple):
        return type(frame)([_filled(item, operands) for item in frame])
    return next(operands) if frame is _HOLE else frame
