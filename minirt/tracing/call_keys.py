"""Recognise a call as being like an earlier one, whose trace then serves."""

import dataclasses
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from minirt.arrays.array import Array
from minirt.core.dtypes import host_array
from minirt.errors import ArgumentTypeError

_PLAIN = frozenset({int, bool, str, type(None), type(Ellipsis), type})


def labelled(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterable[tuple[int | str, Any]]:
    """Each argument with its position or its keyword."""
    return [*enumerate(args), *kwargs.items()] if kwargs else enumerate(args)


def operand_key(x: Any, operands: list[Any]) -> Hashable:
    """What a trace knows of `x`, which is added to `operands`."""
    kind: Any = type(x)
    if isinstance(x, Array):
        operands.append(x)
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
        array = np.asarray(value)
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
