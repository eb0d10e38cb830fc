"""Evaluates expressions for several consecutive values of one loop counter at once."""

from __future__ import annotations

import collections
import functools
from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.costs import static_size
from minirt.compile.ir.index_maps import Position, offset_of
from minirt.compile.ir.polynomials import ZERO, Counter, Polynomial
from minirt.compile.llvm import conversions, math_calls, registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Number, as_i64
from minirt.compile.llvm.registers import I1, I32, I64, Register, each_part
from minirt.compile.loops.expressions import Choice, Element, Iota, Jump, Load, Scalar
from minirt.compile.loops.interleaving import Interleaving
from minirt.compile.loops.plan import LONGEST_SHUFFLED_STRIDE

_LARGEST_I32 = 2**31 - 1


class Lanes(NamedTuple):
    """`used` values of `counter`, or those of them that are in `mask`: at least the first."""

    counter: Counter | None = None
    used: int = 1
    mask: llvm.Value | None = None
    segment_start: int | None = None
    """A value of `counter` for which every choice goes as it does here, if one is known."""


class Point:
    """The values of the counters so far.

    LLVM takes vectors of other widths apart, so they have `width` lanes, a power of two.
    """

    def __init__(
        self,
        emitter: Emitter,
        values: Mapping[Hashable, Number],
        lanes: Lanes,
        hoisted: Mapping[Element, Register],
    ) -> None:
        self._emitter, self._builder = emitter, emitter.builder
        self._values: Any = values
        self.lanes, self.width = lanes, registers.padded_width(lanes.used)
        self._hoisted = hoisted
        self.interleaving: Interleaving | None = None
        self._known = collections.ChainMap(dict(hoisted))

    @staticmethod
    def outside_loops(emitter: Emitter) -> Point:
        values: Any = collections.ChainMap({}, emitter.scalars)
        return Point(emitter, values, Lanes(), {})

    def at(self, counter: Counter, value: Number, lanes: Lanes | None = None) -> Point:
        values = self._values.new_child({counter: value})
        return Point(self._emitter, values, lanes or self.lanes, self._hoisted)

    def hoisting(self, nodes: Iterable[Element]) -> Point:
        """This point, from which those within take the values of `nodes`."""
        return Point(self._emitter, self._values, self.lanes, {n: self.value(n) for n in nodes})

    def number(self, polynomial: Polynomial) -> Number:
        """The polynomial's value in the first lane."""
        e, constant, terms = self._emitter, 0, list[Number]()
        for atoms, factor in polynomial.terms.items():
            term = functools.reduce(e.multiply, (self._values[atom] for atom in atoms), factor)
            if isinstance(term, int):
                constant += term
            else:
                terms.append(term)
        return functools.reduce(e.add, [*terms, constant])

    def offset(self, x: ir.Value, index: ir.Shape) -> Number:
        """Of one element of a dense array."""
        return self.number(offset_of(map(Position, map(Polynomial.of, index), x.shape)))

    def value(self, node: Element) -> Register:
        """A vector of `width` elements, or a scalar if it is the same in all lanes."""
        if node not in self._known:
            self._known[node] = self._evaluate(node)
        return self._known[node]

    def vector(self, node: Element) -> Register:
        return registers.splat(self._builder, self.value(node), self.width)

    def active(self) -> llvm.Value:
        """Which lanes stand for elements."""
        if self.lanes.mask is not None:
            return self.lanes.mask
        if self.lanes.used == self.width:
            return registers.splat(self._builder, I1(1), self.width)
        return registers.integers(I1, [int(k < self.lanes.used) for k in range(self.width)])

    def _evaluate(self, node: Element) -> Register:
        match node:
            case Scalar():
                return self._emitter.scalars[node.value]
            case Load() if node.jumps:
                return self._gather(node)
            case Load():
                return self.load(node.array, node.offset)
            case Iota():
                number = self.numbers(node.number)
                return conversions.convert(self._builder, number, ir.INDEX, node.dtype)
            case Choice():
                return self._choose(node)
        operands = [self.value(operand) for operand in node.operands]
        if node.is_called:
            return math_calls.compute(self._emitter, node.op, operands)
        return self._emitter.compute(node.op, operands)

    def _stride(self, polynomial: Polynomial) -> Polynomial:
        counter = self.lanes.counter
        return polynomial.stride(counter) if counter and self.width > 1 else ZERO

    def _steps(self, stride: Polynomial, kind: llvm.Type = I64) -> llvm.Value:
        """For each lane, how far it is from the first."""
        step = self._builder.trunc(as_i64(self.number(stride)), kind)
        step = registers.splat(self._builder, step, self.width)
        return self._builder.mul(step, registers.integers(kind, range(self.width)))

    def numbers(self, polynomial: Polynomial) -> llvm.Value:
        """The polynomial's value in each lane, or a scalar if that is the same in all."""
        number, stride = as_i64(self.number(polynomial)), self._stride(polynomial)
        if stride == ZERO:
            return number
        first = registers.splat(self._builder, number, self.width)
        return self._builder.add(first, self._steps(stride))

    def load(self, array: ir.Value, offset: Polynomial, memory: llvm.Value = None) -> Register:
        emitter, builder, dtype = self._emitter, self._builder, array.dtype
        memory, stride = memory or emitter.pointers[array], self._stride(offset)
        step, count, mask = stride.constant, self.lanes.used, self.lanes.mask
        if step == 0:
            return emitter.load(memory, self.number(offset), dtype)
        if mask is not None and step not in (1, -1):
            first = emitter.at(memory, self.number(offset), dtype)
            return emitter.gather(first, self._steps(stride, index_type(array)), dtype, mask)
        if step is not None and 1 < step <= LONGEST_SHUFFLED_STRIDE and count == self.width:
            # The last vector overlaps the one before, so that nothing past the last lane is read.
            starts = [*range(0, (step - 1) * count, count), (step - 1) * (count - 1)]
            whole = [emitter.load(memory, self.number(offset + at), dtype, count) for at in starts]
            x = each_part(lambda *vectors: registers.joined(builder, vectors), *whole)
            lanes = [k * step + (step - 1) * (k * step >= starts[-2] + count) for k in range(count)]
        elif step is not None and abs(step) <= LONGEST_SHUFFLED_STRIDE:
            span = (count - 1) * step
            lanes = [lane * step - min(span, 0) for lane in range(count)]
            mask = mask and self._select_lanes(mask, lanes)
            x = emitter.load(memory, self.number(offset + min(span, 0)), dtype, abs(span) + 1, mask)
        else:
            first, lanes = emitter.at(memory, self.number(offset), dtype), list(range(count))
            elements = [emitter.load(first, self.number(stride * lane), dtype) for lane in lanes]
            x = each_part(lambda *scalars: registers.pack_lanes(builder, scalars), *elements)
        lanes += [registers.width_of(x)] * (self.width - count)
        return self._select_lanes(x, lanes)

    def _select_lanes(self, x: Register, lanes: list[int]) -> Register:
        """A lane past the last is zero."""
        if lanes == list(range(registers.width_of(x))):
            return x
        return each_part(
            lambda part: registers.shuffle(
                self._builder, part, lanes, registers.filled(part.type, 0)
            ),
            x,
        )

    def store(self, x: Register, array: ir.Value, offset: Polynomial) -> None:
        emitter, dtype, stride = self._emitter, array.dtype, self._stride(offset)
        first, mask = (
            emitter.at(emitter.pointers[array], self.number(offset), dtype),
            self.lanes.mask,
        )
        x = registers.splat(self._builder, x, self.width)
        if mask is None and self.interleaving and self.interleaving.takes(offset, stride):
            self.interleaving.add(x, array, offset, first)
            return
        x = self._select_lanes(x, list(range(self.lanes.used)))
        if self.width == 1 or stride.constant == 1:
            emitter.store(x, first, 0, dtype, mask)
        elif mask is not None:
            emitter.scatter(x, first, self._steps(stride, index_type(array)), dtype, mask)
        else:
            columns = [registers.lanes_of(self._builder, part) for part in registers.parts(x)]
            for lane, parts in enumerate(zip(*columns, strict=True)):
                emitter.store(registers.from_parts(parts), first, self.number(stride * lane), dtype)

    def start_and_room(self, jump: Jump) -> tuple[llvm.Value, llvm.Value]:
        """In one type of 32 or 64 bits, whose sign bit is clear in the room."""
        builder, room = self._builder, self.number(jump.room)
        is_narrow = jump.dtype.itemsize < 4 or jump.dtype == np.int32
        dtype = np.dtype(np.int32) if is_narrow else ir.INDEX
        start: llvm.Value = conversions.convert(builder, self.value(jump.start), jump.dtype, dtype)
        room = as_i64(self._emitter.minimum(room, _LARGEST_I32) if is_narrow else room)
        room = builder.trunc(room, registers.element_of(start.type))
        return start, registers.splat(builder, room, registers.width_of(start))

    def distance(self, jump: Jump, start: llvm.Value, kind: llvm.Type = I64) -> llvm.Value:
        """How many elements a jump to `start`, which fits, moves."""
        builder, wide = self._builder, registers.shaped_like(kind, start)
        is_longer = registers.element_of(start.type).width > kind.width
        start = builder.trunc(start, wide) if is_longer else builder.sext(start, wide)
        stride = builder.trunc(as_i64(self.number(jump.stride)), kind)
        return builder.mul(start, registers.splat(builder, stride, registers.width_of(start)))

    def _gather(self, node: Load) -> Register:
        emitter, builder, dtype = self._emitter, self._builder, node.array.dtype
        memory, kind, varying = emitter.pointers[node.array], index_type(node.array), []
        for jump in node.jumps:
            start, room = self.start_and_room(jump)
            if ir.kind(jump.dtype) == "i":
                start = registers.intrinsic(builder, "smax", start, registers.filled(start.type, 0))
            start = registers.intrinsic(builder, "umin", start, room)
            if registers.width_of(start) == 1:
                memory = emitter.at(memory, self.distance(jump, start), dtype)
            else:
                varying.append(self.distance(jump, start, kind))
        if not varying:
            return self.load(node.array, node.offset, memory)
        if (stride := self._stride(node.offset)) != ZERO:
            varying.append(self._steps(stride, kind))
        first = emitter.at(memory, self.number(node.offset), dtype)
        return emitter.gather(first, functools.reduce(builder.add, varying), dtype, self.active())

    def _choose(self, node: Choice) -> Register:
        builder, condition = self._builder, None
        counter, _, _, start = self.lanes
        point = self if counter is None or start is None else self.at(counter, start)
        for bound in map(point.number, node.bounds):
            if isinstance(bound, llvm.Value):
                holds = builder.icmp_signed(">=", bound, I64(0))
                condition = holds if condition is None else builder.and_(condition, holds)
            elif bound < 0:
                return self.value(node.outside)
        if condition is None:
            return self.value(node.inside)

        def arm(chosen: Element) -> Register:
            self._known = self._known.new_child()  # What it computes is not there afterwards.
            x, self._known = self.vector(chosen), self._known.parents
            return x

        arms = (functools.partial(arm, chosen) for chosen in (node.inside, node.outside))
        return registers.either(builder, condition, *arms)


def index_type(array: ir.Value) -> llvm.Type:
    """A register holds twice as many 32-bit indices."""
    return I32 if static_size(array.shape) <= _LARGEST_I32 else I64
