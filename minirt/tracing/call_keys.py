"""Recognise a call as being like an earlier one, whose trace then serves."""

import dataclasses
import datetime
import enum
import functools
import numbers
import os
import types
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from minirt.arrays.array import Array
from minirt.core.dtypes import host_array
from minirt.core.python_code import package_of
from minirt.core.tree_util import flatten
from minirt.errors import ArgumentTypeError

_PLAIN = frozenset({int, bool, str, type(None), type(Ellipsis), type})
_CONSTANTS = (
    *(str, bytes, enum.Enum, range, slice, frozenset, numbers.Number, types.EllipsisType),
    *(datetime.date, datetime.timedelta, os.PathLike, type, np.dtype, np.ufunc, type(np.sum)),
    *(types.FunctionType, types.BuiltinFunctionType, types.ModuleType),
)
"""The leaves that are static without being declared so."""


def labelled(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterable[tuple[int | str, Any]]:
    """Each argument with its position or its keyword."""
    return [*enumerate(args), *kwargs.items()] if kwargs else enumerate(args)


def is_array_or_number(leaf: object) -> bool:
    if isinstance(leaf, Array | float | int | complex):
        return not isinstance(leaf, enum.Enum)
    return hasattr(leaf, "__array__") and not isinstance(leaf, str | bytes | type)


def is_operand(leaf: object) -> bool:
    """A Python bool is static: it has only two values, and `flag is True` cannot be traced."""
    return type(leaf) is not bool and is_array_or_number(leaf)


def is_constant(leaf: object) -> bool:
    if isinstance(leaf, functools.partial):
        return is_constant(leaf.func)
    if isinstance(leaf, types.MethodType):
        return is_constant(leaf.__self__)
    is_ours = package_of(type(leaf)) == "minirt" and not hasattr(leaf, "bit_generator")
    return is_ours or isinstance(leaf, _CONSTANTS)


def tree_key(tree: Any, operands: list[Any], label: int | str) -> Hashable:
    """For argument `label` of a user's function. Its arrays and numbers are added to `operands`."""
    leaves, nesting = flatten(tree)
    parts: list[Hashable] = [nesting]
    for leaf in leaves:
        if is_operand(leaf):
            parts.append(operand_key(leaf, operands))
        elif is_constant(leaf):
            parts.append(static_key(leaf))
        else:
            raise ArgumentTypeError(
                f"Argument {label} is or holds a {type(leaf).__name__}, which jit cannot trace: it "
                "takes arrays and numbers, in tuples, lists, dicts and dataclasses. Pass those, or "
                "name the argument in static_argnums if it is a constant."
            )
    return tuple(parts)


def operand_key(x: Any, operands: list[Any]) -> Hashable:
    """What a trace knows of `x`, which is added to `operands`."""
    kind: Any = type(x)
    if isinstance(x, Array):
        operands.append(x)
        if kind is Array and x._data is x._root and (base := x._base) and base.lengths:
            return base.array_type, base.lengths  # It is no view, so its properties can be saved.
        return x.array_type, x.known_lengths or x.block_lengths()
    if kind is float or kind is complex or (kind is int and x.bit_length() < 64):
        operands.append(x)
        return kind
    if kind is int:  # Which dtypes can hold it depends on its value.
        operands.append(x)
        return x
    x = host_array(x, "An operand")
    operands.append(x)
    return x.dtype.type, x.shape


def static_key(value: Any) -> Hashable:
    """Equal for values that no function can tell apart, unlike 1, 1.0 and True."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return kind, value
    if isinstance(value, tuple | list):
        return kind, *map(static_key, value)
    if kind is slice:
        return kind, static_key(value.start), static_key(value.stop), static_key(value.step)
    if kind is float or kind is complex:
        return kind, repr(value)
    if isinstance(value, dict):
        return kind, *map(static_key, value.items())
    if isinstance(value, np.ndarray | np.generic | Array):
        array = np.array(value)
        return kind, array.dtype, array.shape, array.tobytes()
    if not isinstance(value, Hashable):
        raise ArgumentTypeError(
            f"The static argument {value!r} cannot be hashed. Use a tuple or a frozen dataclass."
        )
    if isinstance(value, frozenset):
        return kind, frozenset(map(static_key, value))
    if dataclasses.is_dataclass(value) and kind.__dataclass_params__.eq:
        compared = [field.name for field in dataclasses.fields(value) if field.compare]
        return kind, *(static_key(getattr(value, name)) for name in compared)
    return kind, value
