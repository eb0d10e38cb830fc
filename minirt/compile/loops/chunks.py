"""Splits a nest's loops into chunks: boxes of about equal work, whose sizes follow the lengths."""

import contextlib
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypeAlias

from minirt.compile.ir.polynomials import Counter
from minirt.compile.ir.target import target
from minirt.compile.llvm import parallel, registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Number, Variable, as_i64
from minirt.compile.llvm.numbers import is_number
from minirt.compile.llvm.registers import I64
from minirt.compile.loops.lanes import Point
from minirt.compile.loops.plan import LoopPlan

Span: TypeAlias = tuple[Number, Number]
"""A start and a stop."""


class Chunk(NamedTuple):
    spans: dict[Counter, Span]
    """For the loops of which it has only a part."""
    piece: Number = 0
    """Which part of the reduced loops it has."""


class _Division(NamedTuple):
    size: Number
    parts: Number


class Chunks:
    """`pieces` is the number of chunks that have a share in each result of a reduction."""

    def __init__(self, e: Emitter, plan: LoopPlan) -> None:
        self._e, self._plan = e, plan
        point = Point.outside_loops(e)
        self._lengths = {c: point.number(c.length) for c in plan.loops}
        self._divisions = {} if e.worker is not None or not plan.parallel else self._divide()
        self._count = self._product(count for _, count in self._divisions.values())
        self.pieces = self._product(
            d.parts for c, d in self._divisions.items() if c in plan.reduced
        )

    def _product(self, numbers: Iterable[Number]) -> Number:
        return functools.reduce(self._e.multiply, numbers, 1)

    def _divide(self) -> dict[Counter, _Division]:
        e, total = self._e, self._product(self._lengths.values())
        most_alone = int(target().sharing_cycles / self._plan.cycles)
        if isinstance(total, int):
            divisions = self._divide_large(total) if total > most_alone else {}
            return {c: each for c, each in divisions.items() if not is_number(each.parts, 1)}
        cells = {
            c: (Variable(e, as_i64(self._lengths[c])), Variable(e, I64(1)))
            for c in self._plan.parallel
            if not self._is_indivisible(c)
        }
        with e.builder.if_then(e.builder.icmp_signed(">", total, I64(most_alone))):
            for counter, division in self._divide_large(total).items():
                for cell, number in zip(cells.get(counter, ()), division, strict=False):
                    cell.set(as_i64(number))
        return {c: _Division(size.get(), count.get()) for c, (size, count) in cells.items()}

    def _is_indivisible(self, counter: Counter) -> bool:
        length = self._lengths[counter]
        return isinstance(length, int) and length <= self._plan.parallel[counter]

    def _divide_large(self, total: Number) -> dict[Counter, _Division]:
        """A box starts at its least size, and grows along the innermost loops first."""
        e, plan, divisions = self._e, self._plan, {}
        wanted = parallel.chunk_items(e, total, plan.cycles)
        sizes = self._lengths | {
            c: e.minimum(self._lengths[c], n) for c, n in plan.parallel.items()
        }
        for counter, least in reversed(plan.parallel.items()):
            length = self._lengths[counter]
            others = self._product(size for c, size in sizes.items() if c is not counter)
            size = e.maximum(e.ceil_divide(wanted, others), least)
            if isinstance(size, int) and isinstance(length, int):
                # A few chunks keep the cores equally busy only if they are equal, and even.
                count = -(-length // size)
                count = registers.padded_width(count) if count < 16 and least < size else count
                size = -(-length // count)
            size = e.round_up(size, plan.width) if counter is plan.vector else size
            sizes[counter] = e.minimum(size, length)
            divisions[counter] = _Division(size, e.ceil_divide(length, size))
        return divisions

    @contextlib.contextmanager
    def each(self) -> Iterator[Chunk]:
        """The body of a loop over the chunks, on any cores."""
        e, chunk = self._e, Chunk({})
        if not self._divisions:
            yield chunk
            return
        with parallel.chunks(e, self._count) as number:
            scale: Number = 1
            box = e.unravel(number, [count for _, count in self._divisions.values()][::-1])[::-1]
            for index, (counter, (size, count)) in zip(box, self._divisions.items(), strict=True):
                start = e.multiply(index, size)
                chunk.spans[counter] = start, e.minimum(e.add(start, size), self._lengths[counter])
                if counter in self._plan.reduced:
                    chunk = chunk._replace(piece=e.add(chunk.piece, e.multiply(index, scale)))
                    scale = e.multiply(scale, count)
            yield chunk
