"""Indices as polynomials in loop counters and run-time lengths. Each is linear in the counters."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from typing import TypeAlias

from minirt.compile.ir.values import Length

_Term: TypeAlias = tuple[Hashable, ...]


class Counter:
    """The variable of one loop, which runs from 0 to `length`."""

    def __init__(self, length: Polynomial) -> None:
        self.length = length


class Polynomial:
    __slots__ = ("_key", "terms")

    def __init__(self, terms: Mapping[_Term, int]) -> None:
        self.terms = {term: factor for term, factor in terms.items() if factor}
        self._key = frozenset(self.terms.items())

    @staticmethod
    def of(item: Length | Counter | Polynomial) -> Polynomial:
        if isinstance(item, Polynomial):
            return item
        return Polynomial({(): item} if isinstance(item, int) else {(item,): 1})

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Polynomial) and self._key == other._key

    def __add__(self, other: Length | Polynomial) -> Polynomial:
        terms = dict(self.terms)
        for term, factor in Polynomial.of(other).terms.items():
            terms[term] = terms.get(term, 0) + factor
        return Polynomial(terms)

    def __sub__(self, other: Length | Polynomial) -> Polynomial:
        return self + Polynomial.of(other) * -1

    def __mul__(self, other: Length | Polynomial) -> Polynomial:
        if isinstance(other, int):
            return Polynomial({term: factor * other for term, factor in self.terms.items()})
        terms: dict[_Term, int] = {}
        for left, a in self.terms.items():
            for right, b in Polynomial.of(other).terms.items():
                term = tuple(sorted(left + right, key=id))
                terms[term] = terms.get(term, 0) + a * b
        return Polynomial(terms)

    @property
    def constant(self) -> int | None:
        return self.terms.get((), 0) if self.terms.keys() <= {()} else None

    @property
    def is_decreasing(self) -> bool:
        """For a stride, which is a product of positive lengths and a constant."""
        return any(factor < 0 for factor in self.terms.values())

    def counters(self) -> set[Counter]:
        return {atom for term in self.terms for atom in term if isinstance(atom, Counter)}

    def stride(self, counter: Counter) -> Polynomial:
        """How much one step of `counter` adds."""
        terms = self.terms.items()
        return Polynomial(
            {tuple(a for a in t if a is not counter): f for t, f in terms if counter in t}
        )

    def at_start(self, counter: Counter) -> Polynomial:
        return Polynomial({t: f for t, f in self.terms.items() if counter not in t})

    def least(self) -> int | None:
        """The least value over the ranges of the counters, if that is a constant."""
        result = self
        for counter in self.counters():
            stride, result = result.stride(counter), result.at_start(counter)
            if stride.is_decreasing:
                result += stride * (counter.length - 1)
        return result.constant


ZERO, ONE = Polynomial.of(0), Polynomial.of(1)


def product(factors: Iterable[Polynomial]) -> Polynomial:
    result = ONE
    for factor in factors:
        result *= factor
    return result
