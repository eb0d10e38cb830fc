"""Arithmetic on lengths and indices, which is done at once where they are constants."""

import operator
from collections.abc import Sequence
from typing import TypeAlias

from llvmlite import ir as llvm

from minirt.compile.llvm import registers
from minirt.compile.llvm.registers import I64

Number: TypeAlias = int | llvm.Value
"""An int64 that is known now, or when the program runs."""

_COMPARISONS = {
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    ">=": operator.ge,
    ">": operator.gt,
}


def as_i64(n: Number) -> llvm.Value:
    return I64(n) if isinstance(n, int) else n


def is_number(n: Number, constant: int) -> bool:
    return isinstance(n, int) and n == constant


class Numbers:
    builder: llvm.IRBuilder

    def add(self, a: Number, b: Number) -> Number:
        if isinstance(a, int) and isinstance(b, int):
            return a + b
        if is_number(a, 0) or is_number(b, 0):
            return b if is_number(a, 0) else a
        return self.builder.add(as_i64(a), as_i64(b))

    def subtract(self, a: Number, b: Number) -> Number:
        return self.add(a, -b) if isinstance(b, int) else self.builder.sub(as_i64(a), b)

    def multiply(self, a: Number, b: Number) -> Number:
        if isinstance(a, int) and isinstance(b, int):
            return a * b
        if is_number(a, 1) or is_number(b, 1):
            return b if is_number(a, 1) else a
        return 0 if is_number(a, 0) or is_number(b, 0) else self.builder.mul(as_i64(a), as_i64(b))

    def divide(self, a: Number, b: Number) -> Number:
        """For `a >= 0` and `b > 0`."""
        if isinstance(a, int) and isinstance(b, int):
            return a // b
        return a if is_number(b, 1) else self.builder.udiv(as_i64(a), as_i64(b))

    def scale(self, a: Number, factor: float) -> Number:
        """Roughly, for estimates of work."""
        return self.divide(self.multiply(a, round(64 * factor)), 64)

    def unravel(self, number: Number, lengths: Sequence[Number]) -> list[Number]:
        """The index of the element with this number, in row-major order. No length is 0."""
        index = []
        for n in reversed(lengths[1:]):
            rest = self.divide(number, n)
            index.append(self.subtract(number, self.multiply(rest, n)))
            number = rest
        return [number, *reversed(index)] if lengths else []

    def ceil_divide(self, a: Number, b: Number) -> Number:
        return self.divide(self.add(a, self.subtract(b, 1)), b)

    def round_up(self, a: Number, multiple: int) -> Number:
        return self.multiply(self.ceil_divide(a, multiple), multiple)

    def minimum(self, a: Number, b: Number) -> Number:
        if isinstance(a, int) and isinstance(b, int):
            return min(a, b)
        return registers.intrinsic(self.builder, "smin", as_i64(a), as_i64(b))

    def maximum(self, a: Number, b: Number) -> Number:
        if isinstance(a, int) and isinstance(b, int):
            return max(a, b)
        return registers.intrinsic(self.builder, "smax", as_i64(a), as_i64(b))

    def choose(self, a: Number, comparison: str, b: Number, yes: Number, no: Number) -> Number:
        if isinstance(a, int) and isinstance(b, int):
            return yes if _COMPARISONS[comparison](a, b) else no
        holds = self.builder.icmp_signed(comparison, as_i64(a), as_i64(b))
        return self.builder.select(holds, as_i64(yes), as_i64(no))
