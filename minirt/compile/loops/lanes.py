"""Evaluates expressions for several consecutive values of one loop counter at once."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Mapping
from typing import Any

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.polynomials import ZERO, Counter, Polynomial
from minirt.compile.llvm import conversions, registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Number, as_i64
from minirt.compile.llvm.registers import I64, Register, each_part
from minirt.compile.loops.expressions import Apply, Choice, Iota, Load, Node, Scalar

LONGEST_SHUFFLED_STRIDE = 4


class Point:
    """The values of the counters so far. `counter`, if any, has `count` values from its own.

    LLVM takes vectors of other widths apart, so they have `width` lanes, a power of two.
    """

    def __init__(
        self,
        emitter: Emitter,
        values: Mapping[Hashable, Number],
        counter: Counter | None = None,
        count: int = 1,
        segment_start: int | None = None,
    ) -> None:
        self._emitter, self._builder = emitter, emitter.builder
        self._values: Any = values
        self._counter, self.count, self.width = counter, count, registers.padded_width(count)
        self._segment_start = segment_start
        """A value of `counter` for which every choice goes as it does here, if one is known."""
        self._known: collections.ChainMap[Node, Register] = collections.ChainMap()

    @staticmethod
    def outside_loops(emitter: Emitter) -> Point:
        return Point(emitter, collections.ChainMap({}, emitter.scalars))  # type: ignore[arg-type]

    def at(self, counter: Counter, value: Number) -> Point:
        values = self._values.new_child({counter: value})
        return Point(self._emitter, values, self._counter, self.count, self._segment_start)

    def lanes(self, counter: Counter, first: Number, count: int, start: int | None) -> Point:
        return Point(self._emitter, self._values.new_child({counter: first}), counter, count, start)

    def number(self, polynomial: Polynomial) -> Number:
        """The polynomial's value in the first lane."""
        return _evaluate(self._builder, polynomial, self._values)

    def value(self, node: Node) -> Register:
        """A vector of `width` elements, or a scalar if it is the same in all lanes."""
        if node not in self._known:
            self._known[node] = self._evaluate(node)
        return self._known[node]

    def vector(self, node: Node) -> Register:
        return registers.splat(self._builder, self.value(node), self.width)

    def _evaluate(self, node: Node) -> Register:
        match node:
            case Scalar():
                return self._emitter.scalars[node.value]
            case Load():
                return self.load(node.array, node.offset)
            case Iota():
                return self._iota(node)
            case Choice():
                return self._choose(node)
            case Apply() if node.op.regions:
                operands = [self.value(operand) for operand in node.operands]
                return self._emitter.apply(node.op.regions[0], operands)[node.index]
        return self._emitter.compute(node.op, [self.value(operand) for operand in node.operands])

    def _stride(self, polynomial: Polynomial) -> Polynomial:
        return polynomial.stride(self._counter) if self._counter and self.width > 1 else ZERO

    def load(self, array: ir.Value, offset: Polynomial) -> Register:
        emitter, builder, dtype = self._emitter, self._builder, array.dtype
        memory, stride = emitter.pointers[array], self._stride(offset)
        step = stride.constant
        if step == 0:
            return emitter.load(memory, self.number(offset), dtype)
        if step is not None and abs(step) <= LONGEST_SHUFFLED_STRIDE:
            span = (self.count - 1) * step
            x = emitter.load(memory, self.number(offset + min(span, 0)), dtype, abs(span) + 1)
            lanes = [lane * step - min(span, 0) for lane in range(self.count)]
        else:
            first, lanes = emitter.at(memory, self.number(offset), dtype), list(range(self.count))
            elements = [emitter.load(first, self.number(stride * lane), dtype) for lane in lanes]
            x = each_part(lambda *scalars: registers.pack_lanes(builder, scalars), *elements)
        lanes += [registers.width_of(x)] * (self.width - self.count)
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
        first = emitter.at(emitter.pointers[array], self.number(offset), dtype)
        x = self._select_lanes(
            registers.splat(self._builder, x, self.width), list(range(self.count))
        )
        if self.width == 1 or stride.constant == 1:
            emitter.store(x, first, 0, dtype)
            return
        columns = [registers.lanes_of(self._builder, part) for part in registers.parts(x)]
        for lane, parts in enumerate(zip(*columns, strict=True)):
            emitter.store(registers.from_parts(parts), first, self.number(stride * lane), dtype)

    def _iota(self, node: Iota) -> Register:
        builder, stride = self._builder, self._stride(node.number)
        number = as_i64(self.number(node.number))
        if stride != ZERO:
            first, step = (
                registers.splat(builder, x, self.width)
                for x in (number, as_i64(self.number(stride)))
            )
            number = builder.add(
                first, builder.mul(step, registers.integers(I64, range(self.width)))
            )
        return conversions.convert(builder, number, ir.INDEX, node.dtype)

    def _choose(self, node: Choice) -> Register:
        builder, condition = self._builder, None
        is_fixed = self._counter is not None and self._segment_start is not None
        point = self.at(self._counter, self._segment_start) if is_fixed else self  # type: ignore[arg-type]
        for bound in map(point.number, node.bounds):
            if isinstance(bound, llvm.Value):
                holds = builder.icmp_signed(">=", bound, I64(0))
                condition = holds if condition is None else builder.and_(condition, holds)
            elif bound < 0:
                return self.value(node.outside)
        if condition is None:
            return self.value(node.inside)
        arms, outer = [], self._known
        with builder.if_else(condition) as branches:
            for branch, chosen in zip(branches, (node.inside, node.outside), strict=True):
                with branch:
                    self._known = outer.new_child()
                    arms.append((self.vector(chosen), builder.block))
        self._known = outer

        def join(*incoming: llvm.Value) -> llvm.Value:
            phi = builder.phi(incoming[0].type)
            for value, (_, block) in zip(incoming, arms, strict=True):
                phi.add_incoming(value, block)
            return phi

        return each_part(join, *(value for value, _ in arms))


def _evaluate(
    builder: llvm.IRBuilder, polynomial: Polynomial, values: Mapping[Hashable, Number]
) -> Number:
    constant, total = 0, None
    for term, factor in polynomial.terms.items():
        variables = []
        for value in (values[atom] for atom in term):
            if isinstance(value, int):
                factor *= value
            else:
                variables.append(value)
        if not variables or not factor:
            constant += factor
            continue
        product = variables.pop() if factor == 1 else as_i64(factor)
        for variable in variables:
            product = builder.mul(product, variable)
        total = product if total is None else builder.add(total, product)
    if total is None:
        return constant
    return builder.add(total, as_i64(constant)) if constant else total
