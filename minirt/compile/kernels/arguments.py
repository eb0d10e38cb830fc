"""What a typing rule knows about the arguments of a call: their types, and constants' values."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import numpy as np
from numba import types
from numba.core.datamodel import models
from numba.core.extending import register_model, typeof_impl

from minirt.compile.kernels.value_types import describe, split_tuple
from minirt.core.dtypes import AbstractValue
from minirt.core.tree_nodes import keys_of

READ_ONLY_ADVICE = (
    "Blocks reach a kernel read-only. Write to a copy (`x = x.copy()`), or hand the argument over "
    "with donate_argnums."
)


class CallTypeError(Exception):
    """Raised by a typing rule to refuse a call."""


@dataclasses.dataclass(frozen=True)
class Constant:
    """Marks a hashable value that reaches a typing rule as it is."""

    value: Hashable


def frozen(value: object) -> Hashable:
    """`value` with its lists, ranges and arrays as tuples."""
    if isinstance(value, np.ndarray | np.generic):
        return frozen(value.tolist())
    if isinstance(value, list | tuple | range):
        return tuple(frozen(item) for item in value)
    return value


class ConstantType(types.Dummy):
    """The type of one Python value, which exists only while compiling."""

    def __init__(self, value: Hashable) -> None:
        self.literal_value = value
        super().__init__(f"constant({value!r})")

    @property
    def key(self) -> Hashable:
        return type(self.literal_value), self.literal_value


register_model(ConstantType)(models.OpaqueModel)
typeof_impl.register(Constant)(lambda constant, _: ConstantType(constant.value))


def register_constant_class(kind: type) -> None:
    """Let kernels capture instances of `kind`, and hand them to helpers."""
    typeof_impl.register(kind)(lambda value, _: ConstantType(value))


@dataclasses.dataclass(frozen=True)
class Argument:
    """An argument of a call, or an element of one, as far as it is known while compiling."""

    name: str
    kind: types.Type
    path: tuple[int, ...]
    """The argument's position, followed by the indices that lead to this element."""

    @property
    def is_none(self) -> bool:
        return self.kind == types.none or getattr(self.kind, "value", 0) is None

    @property
    def is_tuple(self) -> bool:
        return isinstance(self.kind, types.BaseTuple)

    @property
    def is_array(self) -> bool:
        return isinstance(self.kind, types.Array)

    def items(self) -> list["Argument"]:
        return [
            Argument(f"{self.name}[{index}]", kind, (*self.path, index))
            for index, kind in enumerate(self.kind)
        ]

    @property
    def container(self) -> Any:
        """The Python class of a tuple, which may be a `Node`, or else `object`."""
        return getattr(self.kind, "instance_class", tuple if self.is_tuple else object)

    def items_like(self, other: "Argument") -> list["Argument"]:
        """The items in the order of the other tuple's keys, if both have keys."""
        keys, own = keys_of(other.container), keys_of(self.container)
        if not self.is_tuple or len(self.kind) != len(other.kind):
            raise CallTypeError(
                f"it needs trees of one structure, but got {other.kind} and {self.kind}"
            )
        if keys is None or own is None:
            return self.items()
        if {*keys} != {*own}:
            raise CallTypeError(f"it needs equal keys, but got {keys} and {own}")
        items = dict(zip(own, self.items(), strict=True))
        return [items[key] for key in keys]

    def tree(self) -> Any:
        """The argument as nested Python tuples of its leaves."""
        if self.is_tuple:
            return split_tuple(self.kind, [item.tree() for item in self.items()])
        return None if self.is_none else self

    def value_type(self) -> AbstractValue:
        found = describe(self.kind)
        if found is None:
            raise CallTypeError(
                f"{self.name} must be a number, an array of bools, integers, float32/64 or "
                f"complex64/128, or a tuple of those, but it is {self.kind}"
            )
        return found

    def constant(self) -> Any:
        if self.is_none:
            return None
        if isinstance(self.kind, types.Omitted):
            return self.kind.value
        if self.is_tuple:
            return tuple(item.constant() for item in self.items())
        if not isinstance(self.kind, types.Literal | ConstantType):
            raise CallTypeError(
                f"{self.name} must be known when the kernel is compiled, but it is a run-time "
                f"{self.kind}. Write it in the call, or capture it from outside the kernel"
            )
        return self.kind.literal_value

    def integer_table(self, ndim: int) -> "IntegerTable":
        """The argument as a sequence of integers (`ndim` 1) or of pairs of them (2)."""
        if isinstance(self.kind, ConstantType):
            rows = self.kind.literal_value
            if ndim == 2 and isinstance(rows, tuple) and all(map(_is_pair, rows)):
                return IntegerTable(np.array(rows, np.int64).reshape(-1, 2), ndim)
        if not _holds_integers(self.kind, ndim, None):
            wanted = "integers" if ndim == 1 else "pairs of integers"
            raise CallTypeError(
                f"{self.name} must be a list, tuple or array of {wanted}, but it is {self.kind}"
            )
        return IntegerTable(self, ndim)

    def integer(self) -> "Argument | int":
        if isinstance(self.kind, types.Omitted):
            return int(self.kind.value)
        if not isinstance(self.kind, types.Integer | types.Boolean):
            raise CallTypeError(f"{self.name} must be an integer, but it is {self.kind}")
        return self


def _is_pair(row: object) -> bool:
    return isinstance(row, tuple) and [type(item) for item in row] == [int, int]


def _holds_integers(kind: types.Type, ndim: int, length: int | None) -> bool:
    if ndim == 0:
        return isinstance(kind, types.Integer)
    if isinstance(kind, types.BaseTuple):
        rows_fit = ndim == 1 or all(isinstance(item, types.BaseTuple) for item in kind)
        items_fit = all(_holds_integers(item, ndim - 1, 2) for item in kind)
        return length in (None, len(kind)) and rows_fit and items_fit
    if isinstance(kind, types.Array):
        return kind.ndim == ndim and isinstance(kind.dtype, types.Integer)
    return isinstance(kind, types.List | types.ListType) and _holds_integers(
        kind.dtype, ndim - 1, 2
    )


@dataclasses.dataclass(frozen=True)
class IntegerTable:
    """A sequence of integers (`ndim` 1) or of pairs (2). It reaches the callee as an int64 view."""

    rows: Argument | np.ndarray
    ndim: int
