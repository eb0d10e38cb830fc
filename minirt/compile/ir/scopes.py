"""The base of the builder: regions, the sharing of equal operations, and arithmetic on lengths."""

from __future__ import annotations

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minirt.compile.ir.constants import is_large, raw_bytes
from minirt.compile.ir.dtypes import INDEX
from minirt.compile.ir.operations import COLLECTIVES, CONTROL, OPERATIONS
from minirt.compile.ir.values import Function, Length, Op, Region, Shape, Type, Value

Body: TypeAlias = Callable[..., Value | Sequence[Value]]
"""Builds a region's operations from its parameters, with the same builder."""

_Sum: TypeAlias = dict[Value | None, int]
"""A linear form: a coefficient for each value, and the constant term under None."""


@dataclass
class _Scope:
    region: Region
    isolated: bool = False
    known: dict[Hashable, Op] = field(default_factory=dict)


def as_length(n: Length) -> Length:
    """`n` as a Python int if it is a constant."""
    if not isinstance(n, Value):
        return operator.index(n)
    return int(n.op.attrs["value"]) if n.op and n.op.name == "constant" else n


def as_shape(lengths: Iterable[Length]) -> Shape:
    return tuple(map(as_length, lengths))


class ScopedBuilder:
    """Appends operations to the innermost open region. An equal pure operation is reused."""

    def __init__(self, name: str = "main") -> None:
        self.location: str | None = None
        """What the operations that are added next get as theirs."""
        self._function = Function(name=name)
        self._scopes = [_Scope(self._function)]
        self._place: dict[Value, tuple[int, int]] = {}  # Depth of the region, and serial number.
        self._sums: dict[Value, _Sum] = {}

    def parameter(self, dtype: DTypeLike, shape: Iterable[Length | None] = ()) -> Value:
        """The function's next argument. A length of None is read from the argument itself."""
        value = Value(np.dtype(dtype), ())
        self._function.parameters.append(value)
        self._define([value], 0)
        value.shape = tuple(
            self.emit("dimension", [value], [Type(INDEX)], {"axis": axis}, depth=0)[0]
            if n is None
            else as_length(n)
            for axis, n in enumerate(shape)
        )
        return value

    @property
    def is_in_region(self) -> bool:
        return len(self._scopes) > 1

    def finish(self, results: Iterable[Value]) -> Function:
        self._function.results = tuple(results)
        return self._function

    def region(self, types: Iterable[Type], body: Body, *, isolated: bool = False) -> Region:
        """The region that `body` builds. An isolated one shares no operation with its parents."""
        region = Region([Value(dtype, shape) for dtype, shape in types])
        self._define(region.parameters, len(self._scopes))
        self._scopes.append(_Scope(region, isolated))
        try:
            results = body(*region.parameters)
        finally:
            self._scopes.pop()
        region.results = (results,) if isinstance(results, Value) else tuple(results)
        return region

    def emit(
        self,
        name: str,
        operands: Iterable[Value],
        types: Iterable[Type],
        attrs: Mapping[str, Any] | None = None,
        regions: Iterable[Region] = (),
        *,
        depth: int | None = None,
    ) -> tuple[Value, ...]:
        """Add an operation as it is given, to the innermost region or the one at `depth`."""
        op = Op(name, tuple(operands), attrs or {}, tuple(regions), location=self.location)
        op.has_effect = _has_effect(op)
        op.results = tuple([Value(np.dtype(dtype), as_shape(shape), op) for dtype, shape in types])
        return self.append(op, depth)

    def append(self, op: Op, depth: int | None = None) -> tuple[Value, ...]:
        """As `emit`, for an operation that is complete. The results may be an equal one's."""
        depth = len(self._scopes) - 1 if depth is None else depth
        own = self._scopes[depth]
        if op.name not in CONTROL and not op.has_effect:
            key = _op_key(op, {})
            for scope in self._scopes[depth::-1]:
                if (equal := scope.known.get(key)) is not None:
                    return equal.results
                # Devices that take different branches may meet in different collectives.
                if scope.isolated or op.name in COLLECTIVES:
                    break
            own.known[key] = op
        self._define(op.results, depth)
        own.region.ops.append(op)
        return op.results

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> Value:
        array = np.array(value, dtype, order="C")
        array = array.astype(array.dtype.newbyteorder("=")) if not array.dtype.isnative else array
        array.flags.writeable = False
        return self.emit("constant", [], [Type(array.dtype, array.shape)], {"value": array})[0]

    def _define(self, values: Iterable[Value], depth: int) -> None:
        for value in values:
            self._place[value] = (depth, len(self._place))

    # Lengths are computed in the outermost region that has their operands, and sums are kept in a
    # normal form, so that `(n - 1) + 1` is `n` itself.

    def size_value(self, n: Length) -> Value:
        """A length as an int64 scalar."""
        return n if isinstance(n, Value) else self.constant(n, INDEX)

    def size_add(self, *terms: Length) -> Length:
        return self._linear([(term, 1) for term in terms])

    def size_sub(self, a: Length, b: Length) -> Length:
        return self._linear([(a, 1), (b, -1)])

    def size_mul(self, *factors: Length) -> Length:
        lengths = as_shape(factors)
        scale = reduce(operator.mul, (n for n in lengths if isinstance(n, int)), 1)
        values = sorted((n for n in lengths if isinstance(n, Value)), key=self._place.__getitem__)
        if not values:
            return scale
        return self._linear([(reduce(lambda a, b: self._size_op("multiply", a, b), values), scale)])

    def size_div(self, a: Length, b: Length) -> Length:
        """The quotient, rounded towards zero."""
        a, b = as_length(a), as_length(b)
        if isinstance(a, int) and isinstance(b, int):
            return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
        return a if b == 1 else self._size_op("divide", a, b)

    def size_min(self, a: Length, b: Length) -> Length:
        gap = self._sum([(a, 1), (b, -1)])
        if gap.keys() <= {None}:
            return as_length(a if gap.get(None, 0) < 0 else b)
        return self._size_op("minimum", a, b)

    def size_max(self, a: Length, b: Length) -> Length:
        gap = self._sum([(a, 1), (b, -1)])
        if gap.keys() <= {None}:
            return as_length(b if gap.get(None, 0) < 0 else a)
        return self._size_op("maximum", a, b)

    def _sum(self, terms: Iterable[tuple[Length, int]]) -> _Sum:
        total: _Sum = {}
        for term, scale in terms:
            n = as_length(term)
            form: _Sum = {None: n} if isinstance(n, int) else self._sums.get(n, {n: 1})
            for atom, coefficient in form.items():
                total[atom] = total.get(atom, 0) + scale * coefficient
        return {atom: coefficient for atom, coefficient in total.items() if coefficient}

    def _linear(self, terms: Iterable[tuple[Length, int]]) -> Length:
        form = self._sum(terms)
        atoms = sorted((atom for atom in form if atom is not None), key=self._place.__getitem__)
        if not atoms:
            return form.get(None, 0)
        parts = [a if form[a] == 1 else self._size_op("multiply", a, form[a]) for a in atoms]
        total = reduce(lambda a, b: self._size_op("add", a, b), parts)
        if None in form:
            total = self._size_op("add", total, form[None])
        self._sums[total] = form
        return total

    def _size_op(self, name: str, *lengths: Length) -> Value:
        lengths = as_shape(lengths)
        depth = max(self._place[n][0] for n in lengths if isinstance(n, Value))
        operands = [
            n
            if isinstance(n, Value)
            else self.emit(
                "constant", [], [Type(INDEX)], {"value": np.array(n, INDEX)}, depth=depth
            )[0]
            for n in lengths
        ]
        return self.emit(name, operands, [Type(INDEX)], depth=depth)[0]


def _has_effect(op: Op) -> bool:
    if op.name in OPERATIONS and OPERATIONS[op.name].has_effect:
        return True
    if op.regions and any(each.has_effect for region in op.regions for each in region.ops):
        return True
    return op.attrs.get("effect", False)


def _op_key(op: Op, local: dict[Value, int]) -> Hashable:
    """What makes operations equal. `local` numbers the values of the regions being compared."""
    key: list[Hashable] = [
        op.name,
        tuple(map(local.get, op.operands, op.operands)) if local else op.operands,
    ]
    for x in op.results:
        key += x.dtype, x.shape
    for name, item in op.attrs.items():
        key += name, _attribute_key(item)
    for region in op.regions:
        key.append(_region_key(region, local))
    return tuple(key)


def _region_key(region: Region, local: dict[Value, int]) -> Hashable:
    parts: list[Hashable] = []
    for parameter in region.parameters:
        local[parameter] = len(local)
    for op in region.ops:
        parts.append(_op_key(op, local))
        for result in op.results:
            local[result] = len(local)
    return tuple(parts), tuple(local.get(value, value) for value in region.results)


class _Content:
    """The bytes of a large array as a key. It copies none, and reads most only to tell a tie."""

    def __init__(self, array: np.ndarray) -> None:
        self._bytes = raw_bytes(array)

    def __hash__(self) -> int:
        return hash(self._bytes[:: len(self._bytes) // 512 | 1].tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Content) and np.array_equal(self._bytes, other._bytes)


def _attribute_key(item: Any) -> Hashable:
    if isinstance(item, np.ndarray):
        return item.dtype, item.shape, _Content(item) if is_large(item) else item.tobytes()
    if isinstance(item, tuple | list):
        return tuple([part if type(part) is int else _attribute_key(part) for part in item])
    if isinstance(item, Mapping):
        return tuple((name, _attribute_key(part)) for name, part in item.items())
    return item.hex() if isinstance(item, float) else item
