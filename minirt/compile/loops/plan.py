"""Decides how a nest's loops run: their order, vectors, tiles and chunks. It writes no code."""

from __future__ import annotations

import enum
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minirt.compile import ir
from minirt.compile.ir import costs
from minirt.compile.ir.polynomials import ONE, ZERO, Counter, Polynomial, product
from minirt.compile.ir.target import target
from minirt.compile.llvm.math_calls import is_callable
from minirt.compile.llvm.registers import padded_width, part_dtype
from minirt.compile.llvm.transposition import TILE
from minirt.compile.loops.expressions import (
    Apply,
    Choice,
    Element,
    Load,
    all_nodes,
    indices_of,
    operands_of,
)
from minirt.compile.passes.schedule import MOST_INSTRUCTIONS
from minirt.compile.passes.simplify import SHORT_AXIS

LONGEST_SHUFFLED_STRIDE = 4
MOST_INNER_ELEMENTS = 32
"""Loops run inside the vector loop only if they are this short together."""
_MOST_LANES = 32
_LEAST_ELEMENTS_FOR_COPIES = 512
_MOST_COPIED = 80
_MOST_MASKED_ELEMENTS = 2**13
"""Loads under a mask are not prefetched: from main memory, Zen 5 takes 3.5 times as long."""
LEAST_ROWS_IN_PIECE = 128
"""Joining the pieces of a reduction across rows must be a small part of its work."""


class Role(enum.Enum):
    FREE = "its passes are independent"
    REDUCED = "its elements are combined, in any order"
    ORDERED = "its passes may write where those of another loop do, and must keep their order"
    SCATTERED = "its passes may write where others of its own do"


class Transposition(NamedTuple):
    """Loads that run along `rows`, across the vectors. A tile of each is turned over first."""

    rows: Counter
    loads: list[Load]


@dataclass(frozen=True)
class LoopPlan:
    outer: list[Counter]
    vector: Counter
    inner: list[Counter]
    absorbed: list[Counter]
    """Counters that stay at 0, as the next loop runs on through their rows."""
    reduced: frozenset[Counter]
    width: int
    masks_tail: bool
    """Whether a tail of unknown length is one vector under a mask, or else a scalar loop."""
    masks_all: bool
    """Whether every vector has a mask, which spares the body a second copy."""
    bounds: list[Polynomial]
    """Where a choice changes along the vector loop."""
    invariants: list[Element]
    """What is computed before the vector loop, as it does not change in it."""
    size: int
    """The number of nodes in a pass."""
    transposition: Transposition | None
    parallel: dict[Counter, int]
    """The loops that chunks may split, outermost first, each with the least that a chunk takes."""
    cycles: float
    """For each element."""

    @property
    def loops(self) -> list[Counter]:
        return [*self.outer, self.vector, *self.inner]


def passes_of(counters: Collection[Counter]) -> float:
    """How often these loops run together, or infinity if that is not known."""
    size = product(counter.length for counter in counters).constant
    return math.inf if size is None else size


def plan_loops(
    counters: Sequence[Counter],
    roots: Sequence[Element],
    places: Sequence[Load],
    roles: Mapping[Counter, Role] | None = None,
    bodies: Sequence[ir.Region] = (),
    *,
    in_order: bool = False,
) -> LoopPlan:
    """`roots` are what each pass computes, `places` where it writes, and `bodies` combine
    elements. It notes in the counters and nodes which absorb others, and which are called.
    With `in_order`, reduced elements keep their order."""
    return _Planner(counters, roots, places, roles or {}, bodies).plan(in_order)


class _Planner:
    def __init__(
        self,
        counters: Sequence[Counter],
        roots: Sequence[Element],
        places: Sequence[Load],
        roles: Mapping[Counter, Role],
        bodies: Sequence[ir.Region],
    ) -> None:
        self._roots = [*roots, *(jump.start for place in places for jump in place.jumps)]
        self._nodes, self._places, self._roles = all_nodes(self._roots), places, roles
        self._loads = [node for node in self._nodes if isinstance(node, Load)]
        self._accesses = [*places, *self._loads]
        self._bounds = [b for node in self._nodes if isinstance(node, Choice) for b in node.bounds]
        self._fold_work = sum(len(body.ops) for body in bodies)
        ops = [node.op for node in self._nodes if isinstance(node, Apply)]
        self._work = self._fold_work + sum(map(costs.instructions, ops))
        sizes = sorted(
            max(part_dtype(ir.widened(x.dtype)).itemsize for x in values)
            for values in (
                *([a.array] for a in self._accesses),
                *((*op.operands, op.result) for op in ops),
            )
        )
        # A few wider values, such as an index, take two registers and do not halve the lanes.
        self._lanes = min(target().lanes(sizes[len(sizes) * 7 // 8]), _MOST_LANES)
        self._absorbed: list[Counter] = []
        self._loops = self._merged(counters)
        self._reduced = frozenset(c for c in self._loops if self._role(c) is Role.REDUCED)
        self._varies_with: dict[Element, set[Counter]] = {}
        for node in self._nodes:
            self._varies_with[node] = set().union(
                *(index.counters() for index in indices_of(node)),
                *(self._varies_with[operand] for operand in operands_of(node)),
            )

    def _role(self, counter: Counter) -> Role:
        return self._roles.get(counter, Role.FREE)

    def _merged(self, counters: Sequence[Counter]) -> list[Counter]:
        """Neighbouring loops become one if every index just continues from one row to the next."""
        indices = {index for node in (*self._places, *self._nodes) for index in indices_of(node)}
        loops: list[Counter] = []
        for counter in counters:
            if counter.length.constant == 1:
                continue
            if (
                loops
                and self._role(loops[-1]) is self._role(counter)
                and all(i.stride(loops[-1]) == i.stride(counter) * counter.length for i in indices)
            ):
                self._absorbed.append(loops[-1])
                counter.length *= loops.pop().length
            loops.append(counter)
        return loops or [Counter(ONE)]

    def plan(self, in_order: bool) -> LoopPlan:
        # Lanes along a reduced loop would take its elements out of their order.
        orders = [each for each in self._orders() if not (in_order and each[1] in self._reduced)]
        scalar = self._loops, Counter(ONE)
        loops, vector = min(orders or [scalar], key=lambda order: self._cost(order[1]))
        loops = loops if orders else [*loops, vector]
        outer, inner = loops[: loops.index(vector)], loops[loops.index(vector) + 1 :]
        if not inner and outer and self._interleaves(outer[-1], vector):
            inner = [outer.pop()]
        transposition = None if inner else self._transposition(outer, vector)
        turned = transposition.loads if transposition else []
        if transposition:
            outer = [*(c for c in outer if c is not transposition.rows), transposition.rows]
        moving = [a for a in self._accesses if self._step(a, vector) != 0]
        strided = [a for a in moving if self._step(a, vector) not in (1, -1) and a not in turned]
        width = self._width(vector, is_dense=not strided)
        masks_tail = target().has_masks and all(a.array.dtype.itemsize >= 4 for a in strided)
        is_short = passes_of(self._loops) <= _MOST_MASKED_ELEMENTS
        self._choose_calls()
        nbytes = sum(a.array.dtype.itemsize for a in moving)
        return LoopPlan(
            outer,
            vector,
            inner,
            self._absorbed,
            self._reduced,
            width,
            masks_tail,
            masks_tail and not strided and is_short and self._work >= 2 * self._lanes,
            list(dict.fromkeys(b for b in self._bounds if b.stride(vector) != ZERO)),
            self._invariants(outer, vector),
            len(self._nodes),
            transposition,
            self._parallel(outer, vector, inner)
            | ({transposition.rows: TILE} if transposition else {}),
            target().cycles(self._cost(vector), 1, nbytes),
        )

    def _interleaves(self, counter: Counter, vector: Counter) -> bool:
        """Whether a short loop's passes read the same cache lines, and so belong together."""
        count = passes_of([counter])
        is_free = all(self._role(c) is Role.FREE for c in self._loops)
        steps = [(self._step(x, counter), self._step(x, vector)) for x in self._loads]
        return is_free and count <= SHORT_AXIS and (1, count) in steps

    def _choose_calls(self) -> None:
        """Writing out long functions pays only in long loops, and only for a few of them."""
        functions = [x for x in self._nodes if isinstance(x, Apply) and is_callable(x.op)]
        is_long = passes_of(self._loops) >= _LEAST_ELEMENTS_FOR_COPIES
        if not is_long or sum(costs.instructions(x.op) for x in functions) > _MOST_COPIED:
            for node in functions:
                node.is_called = True

    def _step(self, access: Load, counter: Counter) -> int | None:
        """How far apart the elements of neighbouring lanes are, if that is a constant."""
        if any(counter in self._varies_with[jump.start] for jump in access.jumps):
            return None
        return access.offset.stride(counter).constant

    def _orders(self) -> Iterator[tuple[list[Counter], Counter]]:
        """The loops in each order that may be best, and the one that would run in vectors."""
        loops = self._loops
        yield loops, loops[-1]
        if any(self._role(c) in (Role.ORDERED, Role.SCATTERED) for c in loops):
            return
        for position, counter in reversed(list(enumerate(loops[:-1]))):
            inner = loops[position + 1 :]
            is_short = passes_of(inner) <= MOST_INNER_ELEMENTS
            if is_short and (counter not in self._reduced or self._reduced.issuperset(inner)):
                yield loops, counter
            elif self._reduced and any(self._step(x, counter) == 1 for x in self._loads):
                yield [*loops[:position], *inner, counter], counter

    def _cost(self, counter: Counter) -> float:
        """An estimate of the instructions for each element, if `counter` runs in vectors."""
        length = max(min(passes_of([counter]), 2**20), 1)
        lanes = length / math.ceil(length / self._lanes)
        cost = self._work + 1.0
        for access in self._accesses:
            step = self._step(access, counter)
            is_near = step is not None and abs(step) <= LONGEST_SHUFFLED_STRIDE
            cost += 1 if step in (0, 1) else 2 * abs(step or 0) if is_near else 2 * lanes
        if counter in self._reduced:
            # The lanes are folded at the end of a row, in steps that wait for each other.
            cost += 3 * self._fold_work * (math.log2(self._lanes) + 2) * lanes / length
        return cost / lanes

    def _width(self, counter: Counter, *, is_dense: bool) -> int:
        """Several registers at once hide latency, and spread the cost of the loop and its tail."""
        length = counter.length.constant
        count = 4 if self._reduced and self._work + len(self._accesses) <= 7 else 2
        if length is None:
            is_long = len(self._loops) == 1 or target().has_masks
            count = 2 if is_long and self._work <= 8 else 1
        width = min(self._lanes * (count if is_dense else 1), _MOST_LANES)
        if is_dense and self._is_long_chain(counter):
            width = min(4 * self._lanes, 64)  # A mask is one word.
        return width if length is None else min(width, padded_width(length))

    def _is_long_chain(self, counter: Counter) -> bool:
        """Whether most instructions of a long loop wait for the one before, and there are too many
        of them for the CPU to look ahead to the next pass."""
        depths: dict[Element, int] = {}
        for node in self._nodes:
            own = min(costs.instructions(node.op), 20) if isinstance(node, Apply) else 0
            depths[node] = own + max((depths[x] for x in operands_of(node)), default=0)
        length = counter.length.constant
        is_long = len(self._loops) == 1 if length is None else length >= 1024
        is_worth_compiling = passes_of(self._loops) * self._work >= 4 * target().sharing_cycles
        # With few registers, there is room only for chains that keep few values alive.
        least = max(40, self._work * 11 // target().vector_registers)
        is_chain = self._work <= MOST_INSTRUCTIONS and max(depths.values(), default=0) >= least
        return is_long and is_worth_compiling and is_chain

    def _transposition(self, outer: list[Counter], vector: Counter) -> Transposition | None:
        if not outer or any(self._role(c) is not Role.FREE for c in self._loops):
            return None
        certain = all_nodes(self._roots, is_certain=True)
        for rows in reversed(outer):
            loads = [
                x
                for x in certain
                if isinstance(x, Load) and not x.jumps and self._step(x, rows) == 1
                if abs(self._step(x, vector) or math.inf) > LONGEST_SHUFFLED_STRIDE
                if x.offset.stride(vector) != ZERO
            ]
            if loads and min(passes_of([rows]), passes_of([vector])) >= 8:
                return Transposition(rows, loads)
        return None

    def _invariants(self, outer: list[Counter], vector: Counter) -> list[Element]:
        fixed = {*outer, *self._absorbed}
        if passes_of([vector]) <= self._lanes or (self._reduced and vector not in self._reduced):
            return []
        certain = all_nodes(self._roots, is_certain=True)
        return [node for node in certain if self._varies_with[node] <= fixed]

    def _parallel(
        self, outer: list[Counter], vector: Counter, inner: list[Counter]
    ) -> dict[Counter, int]:
        kept = [c for c in outer if self._role(c) is Role.FREE]
        rows = [c for c in outer if c in self._reduced]
        parallel = dict.fromkeys(kept, 1)
        if vector in self._reduced:
            has_few = passes_of(kept) < target().most_cores
            return parallel | dict.fromkeys([*rows, vector] if has_few else [], 1)
        if (
            rows
            and passes_of(rows) > LEAST_ROWS_IN_PIECE
            and not target().most_cores <= passes_of(kept) < math.inf
        ):
            others = min(passes_of(rows[1:]), LEAST_ROWS_IN_PIECE)
            parallel[rows[0]] = math.ceil(LEAST_ROWS_IN_PIECE / max(others, 1))
        if self._role(vector) is Role.FREE:
            run = self._places[0].array.dtype.itemsize * max(passes_of(inner), 1)
            parallel[vector] = math.ceil(target().run_bytes / run)
        return parallel
