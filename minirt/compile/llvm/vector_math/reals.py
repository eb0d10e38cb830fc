"""Scalars and vectors of floats or doubles, with operators that emit LLVM's instructions."""

import functools
from collections.abc import Callable, Sequence
from typing import Union

from llvmlite import ir

from minirt.compile.llvm import registers
from minirt.compile.llvm.vector_math.formats import DOUBLE, SINGLE

Operand = Union["Real", float]


class Real:
    """An LLVM value whose operators emit instructions. Comparisons are false for NaN."""

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.element = registers.element_of(value.type)
        self.format = SINGLE if isinstance(self.element, ir.FloatType) else DOUBLE
        self.integer_type = registers.shaped_like(ir.IntType(self.format.bits), value)

    def integer(self, number: int) -> ir.Value:
        return registers.filled(self.integer_type, number)

    def like(self, other: Operand) -> "Real":
        if isinstance(other, Real):
            return other
        return Real(self.builder, registers.filled(self.value.type, float(other)))

    def _apply(self, emit: Callable[..., ir.Value], *operands: Operand) -> "Real":
        return Real(self.builder, emit(*(self.like(each).value for each in operands)))

    def intrinsic(self, name: str, *others: Operand) -> "Real":
        return self._apply(
            functools.partial(registers.intrinsic, self.builder, name), self, *others
        )

    def times_plus(self, factor: Operand, term: Operand) -> "Real":
        return self.intrinsic("fmuladd", factor, term)

    def fused(self, factor: Operand, term: Operand) -> "Real":
        """As `times_plus`, but with one rounding on any CPU."""
        return self.intrinsic("fma", factor, term)

    def is_negative(self) -> ir.Value:
        """By the sign bit, so also for -0."""
        return self.builder.icmp_signed("<", self.to_bits(), self.integer(0))

    def where(self, condition: ir.Value, replacement: Operand) -> "Real":
        return self._apply(lambda a, b: self.builder.select(condition, a, b), replacement, self)

    def compare(self, relation: str, other: Operand) -> ir.Value:
        return self.builder.fcmp_ordered(relation, self.value, self.like(other).value)

    def at_most(self, limit: float) -> "Real":
        return self.where(self.compare(">", limit), limit)

    def at_least(self, limit: float) -> "Real":
        return self.where(self.compare("<", limit), limit)

    def converted(self, element: ir.Type) -> "Real":
        type = registers.shaped_like(element, self.value)
        convert = self.builder.fpext if element == ir.DoubleType() else self.builder.fptrunc
        return Real(self.builder, convert(self.value, type))

    def to_bits(self) -> ir.Value:
        return self.builder.bitcast(self.value, self.integer_type)

    def from_bits(self, bits: ir.Value) -> "Real":
        return Real(self.builder, self.builder.bitcast(bits, self.value.type))

    def power_of_two(self, biased_exponent: ir.Value) -> "Real":
        """Only the low bits of the exponent count."""
        return self.from_bits(self.builder.shl(biased_exponent, self.integer(self.format.mantissa)))

    def __add__(self, other: Operand) -> "Real":
        return self._apply(self.builder.fadd, self, other)

    def __sub__(self, other: Operand) -> "Real":
        return self._apply(self.builder.fsub, self, other)

    def __mul__(self, other: Operand) -> "Real":
        return self._apply(self.builder.fmul, self, other)

    def __truediv__(self, other: Operand) -> "Real":
        return self._apply(self.builder.fdiv, self, other)

    def __neg__(self) -> "Real":
        return self._apply(self.builder.fneg, self)

    def __abs__(self) -> "Real":
        return self.intrinsic("fabs")


def polynomial(x: Real, coefficients: Sequence[float]) -> Real:
    """Horner's rule. A long one runs as two chains, over its even and its odd terms."""
    if len(coefficients) > 8:
        square = x * x
        even, odd = (polynomial(square, coefficients[start::2]) for start in (0, 1))
        return odd.times_plus(x, even)
    total = x.like(coefficients[-1])
    for coefficient in coefficients[-2::-1]:
        total = total.times_plus(x, coefficient)
    return total


def patched_by_libm(result: Real, is_needed: ir.Value, slowly: Callable[[], Real]) -> Real:
    """`slowly` calls the C library, lane by lane. It runs only if some lane needs it."""
    builder = result.builder
    arms = (lambda: result.where(is_needed, slowly()).value), (lambda: result.value)
    is_any = registers.any_lane(builder, is_needed)
    return Real(builder, registers.either(builder, is_any, *arms, likely=False))
