"""PJRT's named values, and the check of a client's options against the types it expects."""

import difflib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from minirt.core.validation import as_int64, as_int64s, as_tuple, describe
from minirt.errors import ArgumentTypeError, InvalidArgumentError

OptionValue = str | int | tuple[int, ...] | float | bool

# PJRT's types, each with the classes that have it and an example. The first match counts, as a
# Python bool is also an int. Python's own class comes first.
_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "bool": ((bool, np.bool_), "True"),
    "string": ((str,), "'text'"),
    "int64": ((int, np.integer), "4"),
    "float": ((float, np.floating), "4.0"),
    "int64_list": ((list, tuple, range, np.ndarray), "[0, 1]"),
}


def validate_options(
    options: Mapping[str, Any] | Iterable[tuple[str, Any]], expected_types: Mapping[str, str]
) -> dict[str, OptionValue]:
    """`options` as a dict of plain Python values, if each has a known name and its exact type.

    Options may be missing. Nothing is coerced: a bool is no int64, and an int is no float.
    Where a list of (name, value) pairs repeats a name, the last value wins.
    """
    checked = {}
    for name, value in _as_dict(options).items():
        if name not in expected_types:
            similar = difflib.get_close_matches(name, expected_types, n=1)
            advice = f"Did you mean {similar[0]!r}?" if similar else "Leave it out."
            raise InvalidArgumentError(
                f"Unknown option {name!r}; the options are {sorted(expected_types)}. {advice}"
            )
        checked[name] = _checked_value(name, value, expected_types[name])
    return checked


def plain_values(named_values: Mapping[str, Any]) -> dict[str, OptionValue]:
    """`named_values` as a dict of plain Python values, if each has one of the five types."""
    checked = {}
    for name, value in _as_dict(named_values).items():
        if (kind := _type_of(value)) is None:
            raise ArgumentTypeError(
                f"{name!r} is {describe(value)}. Use a str, int, float, bool or list of ints."
            )
        checked[name] = _checked_value(name, value, kind)
    return checked


def _type_of(value: Any) -> str | None:
    return next((kind for kind, (types, _) in _TYPES.items() if isinstance(value, types)), None)


def _as_dict(options: Any) -> dict[str, Any]:
    if isinstance(options, Mapping):
        options = list(options.items())
    pairs = as_tuple(options, "options", of="(name, value) pairs, or a mapping")
    for pair in pairs:
        if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
            raise ArgumentTypeError(
                f"An option must be a str name with a value, got {describe(pair)}."
            )
    return dict(pairs)


def _checked_value(name: str, value: Any, expected: str) -> OptionValue:
    types, example = _TYPES[expected]
    if _type_of(value) != expected:
        raise ArgumentTypeError(
            f"Option {name!r} has type {expected}, but got {describe(value)}. "
            f"Options are not converted: give a value such as {example}."
        )
    if expected == "int64":
        return as_int64(value, f"options[{name!r}]")
    if expected == "int64_list":
        return as_int64s(value, f"options[{name!r}]")
    return types[0](value)
