"""Indices as polynomials in loop counters and run-time lengths. Each is linear in the counters."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeAlias

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.llvm.instructions import Number, as_i64

_Term: TypeAlias = tuple[Hashable, ...]


class Counter:
    """The variable of one loop, which runs from 0 to `length`."""

    def __init__(self, length: Polynomial) -> None:
        self.length = length


class Polynomial:
    __slots__ = ("_key", "_terms")

    def __init__(self, terms: Mapping[_Term, int]) -> None:
        self._terms = {term: factor for term, factor in terms.items() if factor}
        self._key = frozenset(self._terms.items())

    @staticmethod
    def of(item: ir.Length | Counter | Polynomial) -> Polynomial:
        if isinstance(item, Polynomial):
            return item
        return Polynomial({(): item} if isinstance(item, int) else {(item,): 1})

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self._key == other._key

    def __add__(self, other: ir.Length | Polynomial) -> Polynomial:
        terms = dict(self._terms)
        for term, factor in Polynomial.of(other)._terms.items():
            terms[term] = terms.get(term, 0) + factor
        return Polynomial(terms)

    def __sub__(self, other: ir.Length | Polynomial) -> Polynomial:
        return self + Polynomial.of(other) * -1

    def __mul__(self, other: ir.Length | Polynomial) -> Polynomial:
        if isinstance(other, int):
            return Polynomial({term: factor * other for term, factor in self._terms.items()})
        terms: dict[_Term, int] = {}
        for left, a in self._terms.items():
            for right, b in Polynomial.of(other)._terms.items():
                term = tuple(sorted(left + right, key=id))
                terms[term] = terms.get(term, 0) + a * b
        return Polynomial(terms)

    @property
    def constant(self) -> int | None:
        return self._terms.get((), 0) if self._terms.keys() <= {()} else None

    @property
    def is_decreasing(self) -> bool:
        """For a stride, which is a product of positive lengths and a constant."""
        return any(factor < 0 for factor in self._terms.values())

    def stride(self, counter: Counter) -> Polynomial:
        """How much one step of `counter` adds."""
        terms = self._terms.items()
        return Polynomial(
            {tuple(a for a in t if a is not counter): f for t, f in terms if counter in t}
        )

    def at_start(self, counter: Counter) -> Polynomial:
        return Polynomial({t: f for t, f in self._terms.items() if counter not in t})

    def least(self) -> int | None:
        """The least value over the ranges of the counters, if that is a constant."""
        result = self
        for counter in {a for term in self._terms for a in term if isinstance(a, Counter)}:
            stride, result = result.stride(counter), result.at_start(counter)
            if stride.is_decreasing:
                result += stride * (counter.length - 1)
        return result.constant

    def evaluate(self, builder: llvm.IRBuilder, values: Mapping[Hashable, Number]) -> Number:
        constant, total = 0, None
        for term, factor in self._terms.items():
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


ZERO, ONE = Polynomial.of(0), Polynomial.of(1)


def product(factors: Iterable[Polynomial]) -> Polynomial:
    result = ONE
    for factor in factors:
        result *= factor
    return result
