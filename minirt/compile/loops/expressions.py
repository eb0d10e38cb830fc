"""The expression for one element of a fused array. Data movement becomes index arithmetic."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from minirt.compile import ir
from minirt.compile.ir.index_maps import Index, Position, Windows, offset_of
from minirt.compile.ir.polynomials import ZERO, Counter, Polynomial, product


@dataclass(eq=False)
class Scalar:
    value: ir.Value


class Jump(NamedTuple):
    """An index that is an element of an array. It fits if it is between 0 and `room`."""

    start: Element
    dtype: ir.DType
    room: Polynomial
    stride: Polynomial


@dataclass(eq=False)
class Load:
    """The element at `offset`, moved by each jump once that has been made to fit."""

    array: ir.Value
    offset: Polynomial
    jumps: Sequence[Jump] = ()


@dataclass(eq=False)
class Iota:
    dtype: ir.DType
    number: Polynomial


@dataclass(eq=False)
class Apply:
    """An elementwise operation."""

    op: ir.Op
    operands: Sequence[Element]
    is_called: bool = False
    """Whether a long function is called, instead of being written out."""


@dataclass(eq=False)
class Choice:
    """`inside` if no bound is negative, else `outside`. Only the chosen one may be evaluated."""

    bounds: Sequence[Polynomial]
    inside: Element
    outside: Element


Element: TypeAlias = Scalar | Load | Iota | Apply | Choice


def operands_of(node: Element) -> Sequence[Element]:
    if isinstance(node, Apply):
        return node.operands
    if isinstance(node, Load):
        return [jump.start for jump in node.jumps]
    return (node.inside, node.outside) if isinstance(node, Choice) else ()


def indices_of(node: Element) -> Sequence[Polynomial]:
    if isinstance(node, Load):
        return [node.offset]
    if isinstance(node, Iota):
        return [node.number]
    return node.bounds if isinstance(node, Choice) else ()


def all_nodes(roots: Iterable[Element], *, is_certain: bool = False) -> list[Element]:
    """Each after its operands. The certain ones are evaluated whichever way the choices go."""
    found: dict[Element, None] = {}

    def visit(node: Element) -> None:
        if node not in found:
            for operand in () if is_certain and isinstance(node, Choice) else operands_of(node):
                visit(operand)
            found[node] = None

    for root in roots:
        visit(root)
    return list(found)


def counters_for(
    shape: ir.Shape, origin: Sequence[ir.Length] = (), lengths: Sequence[ir.Length] = ()
) -> tuple[list[Counter], Index]:
    """A counter for each axis, and the index that they make. Along the first axes they may cover
    only so many `lengths` from an `origin`."""
    counters, index = [], []
    for axis, n in enumerate(shape):
        start, length = (origin[axis], lengths[axis]) if axis < len(origin) else (0, n)
        counters.append(Counter(Polynomial.of(length)))
        at = ZERO if length == 1 else Polynomial.of(counters[-1])
        index.append(Position(ZERO if n == 1 else at + start, n))
    return counters, tuple(index)


def choice(bounds: Iterable[Polynomial], inside: Element, outside: Element) -> Element:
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

    def __init__(self, fused: Collection[ir.Value], turned: Collection[ir.Value] = ()) -> None:
        """`turned` arrays are stored with their last two axes swapped."""
        self._fused, self._turned = fused, turned
        self._nodes: dict[tuple[ir.Value, tuple[Polynomial, ...]], Element] = {}

    def element(self, x: ir.Value, index: Index) -> Element:
        key = (x, tuple(at for at, _ in index))
        if key not in self._nodes:
            if x in self._fused:
                return self.define(x, index)
            self._nodes[key] = self.place(x, index) if x.ndim else Scalar(x)
        return self._nodes[key]

    def place(self, x: ir.Value, index: Index) -> Load:
        return Load(x, offset_of((*index[:-2], *index[:-3:-1]) if x in self._turned else index))

    def define(self, x: ir.Value, index: Index) -> Element:
        """Compute the element, even if `x` is stored. Later readers get it from here."""
        assert x.op is not None
        node = self._nodes[x, tuple(at for at, _ in index)] = self._compute(x.op, index)
        return node

    def _compute(self, op: ir.Op, index: Index) -> Element:
        if op.name in ir.ELEMENTWISE:
            return Apply(op, [self.element(x, index) for x in op.operands])
        match op.name:
            case "iota":
                return Iota(op.result.dtype, index[op.attrs["axis"]].at)
            case "concatenate":
                return self._concatenated(op, index)
            case "gather":
                (x, indices), zero = op.operands, Iota(op.result.dtype, ZERO)
                windows = Windows(**op.attrs)
                sizes = [Polynomial.of(x.shape[axis]) - 1 for axis in windows.dropped_axes]
                return choice(sizes, self.in_window(x, indices, op.result, windows, index), zero)
            case "pad":
                return self._placed(op.operands[0], op.attrs["low"], op.operands[1], index, ())
            case "update_slice":
                return self._placed(
                    op.operands[1], op.attrs["starts"], op.operands[0], index, index
                )
        index_map = ir.OPERATIONS[op.name].index_map
        assert index_map is not None
        return self.element(op.operands[0], index_map(op, index))

    def in_window(
        self, whole: ir.Value, indices: ir.Value, part: ir.Value, windows: Windows, index: Index
    ) -> Load:
        """Where an element of `part`, a gather's result or a scatter's update, is in the whole."""
        batch = [position for dim, position in enumerate(index) if dim not in windows.axes]
        place = [Position(ZERO, n) for n in whole.shape]
        sizes: dict[int, ir.Length] = {}
        for dim, axis in windows.axes.items():
            sizes[axis] = part.shape[dim]
            n = index[dim].length if sizes[axis] == whole.shape[axis] else whole.shape[axis]
            place[axis] = Position(index[dim].at, n)
        for dim, axis in windows.batching.items():
            place[axis] = Position(index[dim].at, whole.shape[axis])
        jumps, dim = [], windows.vector_dim
        for component, axis in enumerate(windows.indexed_axes):
            vector = [Position(Polynomial.of(component), n) for n in indices.shape[dim : dim + 1]]
            start = self.element(indices, (*batch[:dim], *vector, *batch[dim:]))
            room = Polynomial.of(whole.shape[axis]) - sizes.get(axis, 1)
            stride = product(Polynomial.of(n) for _, n in place[axis + 1 :])
            jumps.append(Jump(start, indices.dtype, room, stride))
        return Load(whole, offset_of(place), jumps)

    def _placed(
        self, part: ir.Value, starts: ir.Shape, rest: ir.Value, index: Index, rest_index: Index
    ) -> Element:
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

    def _concatenated(self, op: ir.Op, index: Index) -> Element:
        axis, pieces = op.attrs["axis"], op.operands
        lengths = [Polynomial.of(x.shape[axis]) for x in pieces]
        offsets = list(itertools.accumulate(lengths, Polynomial.__sub__, initial=index[axis].at))

        def search(first: int, stop: int) -> Element:
            if stop - first > 1:
                middle = (first + stop) // 2
                return choice([offsets[middle]], search(middle, stop), search(first, middle))
            n = pieces[first].shape[axis]
            position = Position(ZERO if n == 1 else offsets[first], n)
            return self.element(pieces[first], (*index[:axis], position, *index[axis + 1 :]))

        return search(0, len(pieces))
