"""The data structures of the array IR: one device's program in SSA form."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeAlias, Union

from minirt.compile.ir.dtypes import DType

Length: TypeAlias = Union[int, "Value"]
"""A constant, or an int64 scalar that is computed when the program runs."""
Shape: TypeAlias = tuple[Length, ...]
Groups: TypeAlias = tuple[tuple[int, ...], ...]
"""Disjoint groups of positions in the launch, which together hold all of them."""


class Type(NamedTuple):
    dtype: DType
    shape: Shape = ()


class Value:
    """An array that is defined once: a result of `op`, or a parameter if `op` is None."""

    __slots__ = ("dtype", "op", "shape")

    def __init__(self, dtype: DType, shape: Shape, op: Op | None = None) -> None:
        self.dtype = dtype
        self.shape = shape
        self.op = op

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def type(self) -> Type:
        return Type(self.dtype, self.shape)

    def __repr__(self) -> str:
        lengths = ",".join(str(n) if isinstance(n, int) else "?" for n in self.shape)
        return f"<{self.op.name if self.op else 'parameter'} {self.dtype}[{lengths}]>"


@dataclass(eq=False, slots=True)
class Op:
    """An operation. The `Builder` method of the same name says what it and its `attrs` mean.

    An attribute may be, or hold in nested tuples, a `Value` that stands for a length.
    """

    name: str
    operands: tuple[Value, ...]
    attrs: Mapping[str, Any]
    regions: tuple[Region, ...] = ()
    results: tuple[Value, ...] = ()
    has_effect: bool = False
    """Whether it must run, and in the program's order, even if its results are unused."""
    location: str | None = None
    """The `file:line` of the user's code that it comes from. It is no part of the text."""

    @property
    def result(self) -> Value:
        (only,) = self.results
        return only

    def lengths(self) -> list[Value]:
        """The run-time lengths in the attributes and in the results' shapes."""
        found: list[Value] = []
        for item in (*self.attrs.values(), *[result.shape for result in self.results]):
            _collect_values(item, found)
        return found

    def inputs(self) -> list[Value]:
        """All that the operation reads: operands, lengths, and what its regions capture."""
        found = [*self.operands, *self.lengths()]
        for region in self.regions:
            found += region.captures()
        return found


@dataclass(eq=False, slots=True)
class Region:
    """A list of operations with parameters and results. It may use values defined around it."""

    parameters: list[Value] = field(default_factory=list)
    ops: list[Op] = field(default_factory=list)
    results: tuple[Value, ...] = ()

    def captures(self) -> list[Value]:
        """The values of enclosing regions that this one uses."""
        used = [value for op in self.ops for value in op.inputs()]
        used += self.results
        _collect_values(tuple(parameter.shape for parameter in self.parameters), used)
        own = {*self.parameters, *(result for op in self.ops for result in op.results)}
        return [value for value in dict.fromkeys(used) if value not in own]

    def walk(self) -> Iterator[Op]:
        """Every operation, those of nested regions included."""
        for op in self.ops:
            yield op
            for region in op.regions:
                yield from region.walk()


@dataclass(eq=False, slots=True)
class Function(Region):
    """A whole program. Its parameters' lengths may be results of its own operations."""

    name: str = "main"


class Callee(Protocol):
    """Compiled code from outside the IR, which `call_kernel` runs."""

    @property
    def digest(self) -> str:
        """Text that differs whenever the code does."""


def _collect_values(item: object, found: list[Value]) -> None:
    if isinstance(item, Value):
        found.append(item)
    elif isinstance(item, tuple):
        for part in item:
            if not isinstance(part, int):
                _collect_values(part, found)


def binary_name(body: Region) -> str | None:
    """The name of the one operation that a reduction's `body` applies, if it is that simple."""
    if len(body.parameters) != 2 or len(body.ops) != 1:
        return None
    (op,) = body.ops
    is_plain = op.operands == tuple(body.parameters) and op.results == body.results
    return op.name if is_plain and not op.attrs else None
