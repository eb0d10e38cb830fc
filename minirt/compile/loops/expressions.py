"""The expression for one element of a fused array. Data movement becomes index arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from minirt.compile import ir
from minirt.compile.ir.index_maps import Index, Position, offset_of
from minirt.compile.ir.polynomials import ZERO, Polynomial


@dataclass(eq=False)
class Scalar:
    value: ir.Value


@dataclass(eq=False)
class Load:
    array: ir.Value
    offset: Polynomial


@dataclass(eq=False)
class Iota:
    dtype: ir.DType
    number: Polynomial


@dataclass(eq=False)
class Apply:
    """An elementwise operation, or result `index` of the body of `op`."""

    op: ir.Op
    operands: Sequence[Node]
    index: int = 0


@dataclass(eq=False)
class Choice:
    """`inside` if no bound is negative, else `outside`. Only the chosen one may be evaluated."""

    bounds: Sequence[Polynomial]
    inside: Node
    outside: Node


Node: TypeAlias = Scalar | Load | Iota | Apply | Choice


def all_nodes(roots: Iterable[Node]) -> list[Node]:
    found: dict[Node, None] = {}
    pending = list(roots)
    while pending:
        node = pending.pop()
        if node not in found:
            found[node] = None
            if isinstance(node, Apply):
                pending += node.operands
            elif isinstance(node, Choice):
                pending += (node.inside, node.outside)
    return list(found)


def choice(bounds: Iterable[Polynomial], inside: Node, outside: Node) -> Node:
    undecided = []
    for bound in bounds:
        least, negated_greatest = bound.least(), (bound * -1).least()
        if negated_greatest is not None and negated_greatest > 0:
            return outside
        if least is None or least < 0:
            undecided.append(bound)
    return Choice(undecided, inside, outside) if undecided else inside


class Expressions:
    """Equal elements are one node, and so are computed once."""

    def __init__(self, fused: Collection[ir.Value]) -> None:
        self._fused = fused
        self._nodes: dict[tuple[ir.Value, tuple[Polynomial, ...]], Node] = {}

    def element(self, x: ir.Value, index: Index) -> Node:
        key = (x, tuple(at for at, _ in index))
        if key not in self._nodes:
            if x in self._fused:
                return self.define(x, index)
            self._nodes[key] = Load(x, offset_of(index)) if x.ndim else Scalar(x)
        return self._nodes[key]

    def define(self, x: ir.Value, index: Index) -> Node:
        """Compute the element, even if `x` is stored. Later readers get it from here."""
        assert x.op is not None
        node = self._nodes[x, tuple(at for at, _ in index)] = self._compute(x.op, index)
        return node

    def _compute(self, op: ir.Op, index: Index) -> Node:
        if op.name in ir.ELEMENTWISE:
            return Apply(op, [self.element(x, index) for x in op.operands])
        match op.name:
            case "iota":
                return Iota(op.result.dtype, index[op.attrs["axis"]].at)
            case "concatenate":
                return self._concatenated(op, index)
            case "pad":
                return self._placed(op.operands[0], op.attrs["low"], op.operands[1], index, ())
            case "update_slice":
                return self._placed(
                    op.operands[1], op.attrs["starts"], op.operands[0], index, index
                )
        index_map = ir.OPERATIONS[op.name].index_map
        assert index_map is not None
        return self.element(op.operands[0], index_map(op, index))

    def _placed(
        self, part: ir.Value, starts: ir.Shape, rest: ir.Value, index: Index, rest_index: Index
    ) -> Node:
        """`part` laid at `starts` over `rest`."""
        bounds, inner = [], []
        for (at, length), start, n in zip(index, starts, part.shape, strict=True):
            at -= start
            inner.append(Position(at, n))
            if start != 0:
                bounds.append(at)
            if Polynomial.of(start) + n != Polynomial.of(length):
                bounds.append(Polynomial.of(n) - 1 - at)
        return choice(bounds, self.element(part, tuple(inner)), self.element(rest, rest_index))

    def _concatenated(self, op: ir.Op, index: Index) -> Node:
        axis, pieces = op.attrs["axis"], op.operands
        lengths = [Polynomial.of(x.shape[axis]) for x in pieces]
        offsets = list(itertools.accumulate(lengths, Polynomial.__sub__, initial=index[axis].at))

        def search(first: int, stop: int) -> Node:
            if stop - first > 1:
                middle = (first + stop) // 2
                return choice([offsets[middle]], search(middle, stop), search(first, middle))
            n = pieces[first].shape[axis]
            position = Position(ZERO if n == 1 else offsets[first], n)
            return self.element(pieces[first], (*index[:axis], position, *index[axis + 1 :]))

        return search(0, len(pieces))
