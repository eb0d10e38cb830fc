"""The iteration space of a loop nest: which loops there are, and which one runs in vectors."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Sequence

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.index_maps import Index, Position
from minirt.compile.ir.polynomials import ZERO, Counter, Polynomial, product
from minirt.compile.ir.target import target
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Number, Variable, as_i64
from minirt.compile.llvm.registers import I64
from minirt.compile.loops.expressions import (
    Apply,
    Choice,
    Iota,
    Load,
    Node,
    all_nodes,
)
from minirt.compile.loops.lanes import LONGEST_SHUFFLED_STRIDE, Point

Body = Callable[[Point], None]

_MOST_LANES = 32
_MOST_SPECIALISED_SEGMENTS = 5
_MOST_UNROLLED_NODES = 64
_MOST_INNER_ELEMENTS = 32
"""A loop that is not the last runs in vectors only if those after it are this short together."""
_LONG_OPERATIONS = frozenset(
    {"exponential", "exponential_minus_one", "log", "log_plus_one", "tanh", "logistic", "erf"}
)


def counters_for(shape: ir.Shape) -> tuple[list[Counter], Index]:
    """A counter for each axis, and the index that they make."""
    counters = [Counter(Polynomial.of(n)) for n in shape]
    pairs = zip(counters, shape, strict=True)
    return counters, tuple(Position(ZERO if n == 1 else Polynomial.of(c), n) for c, n in pairs)


def static_size(counters: Collection[Counter]) -> float:
    """How often these loops run together, or infinity if that is not known."""
    size = product(counter.length for counter in counters).constant
    return math.inf if size is None else size


class Space:
    """`roots` are what each pass computes, and `stores` where it writes. The elements of `reduced`
    loops are combined by `bodies`, and a `sequential` loop needs the previous pass's result."""

    def __init__(
        self,
        emitter: Emitter,
        counters: Sequence[Counter],
        roots: Sequence[Node],
        stores: Sequence[Load],
        reduced: Collection[Counter] = (),
        sequential: Counter | None = None,
        bodies: Sequence[ir.Region] = (),
    ) -> None:
        self._emitter, self._builder = emitter, emitter.builder
        self._nodes = all_nodes(roots)
        self._accesses = [*stores, *(node for node in self._nodes if isinstance(node, Load))]
        self._bounds = [b for node in self._nodes if isinstance(node, Choice) for b in node.bounds]
        self._reduced, self._sequential = reduced, sequential
        self._fold_work = sum(len(body.ops) for body in bodies)
        self.start = Point.outside_loops(emitter)
        self.loops = self._merged(counters)
        self._lanes = self._register_lanes()
        self.vector_loop = min(self._vector_candidates(), key=self._cost)
        self.width = self._width()
        position = self.loops.index(self.vector_loop)
        self.outer, self.inner = self.loops[:position], self.loops[position + 1 :]

    def _merged(self, counters: Sequence[Counter]) -> list[Counter]:
        """Neighbouring loops become one if every index just continues from one row to the next."""
        indices = [access.offset for access in self._accesses] + self._bounds
        indices += (node.number for node in self._nodes if isinstance(node, Iota))
        loops: list[Counter] = []
        for counter in counters:
            if counter.length.constant == 1:
                continue
            if loops and self._may_merge(loops[-1], counter, set(indices)):
                self.start = self.start.at(loops[-1], 0)
                counter.length *= loops.pop().length
            loops.append(counter)
        return loops or [Counter(Polynomial.of(1))]

    def _may_merge(self, outer: Counter, inner: Counter, indices: set[Polynomial]) -> bool:
        if (outer in self._reduced) != (inner in self._reduced) or self._sequential in (
            outer,
            inner,
        ):
            return False
        return all(index.stride(outer) == index.stride(inner) * inner.length for index in indices)

    def _register_lanes(self) -> int:
        dtypes = [access.array.dtype for access in self._accesses]
        dtypes += (node.op.results[0].dtype for node in self._nodes if isinstance(node, Apply))
        sizes = [registers.part_dtype(ir.widened(dtype)).itemsize for dtype in dtypes]
        return min(target().vector_bytes // max(sizes), _MOST_LANES)

    def _work(self) -> int:
        """Roughly the number of arithmetic instructions in a pass."""
        ops = [node.op for node in self._nodes if isinstance(node, Apply)]
        return self._fold_work + sum(20 if op.name in _LONG_OPERATIONS else 1 for op in ops)

    def _vector_candidates(self) -> Iterator[Counter]:
        for position in reversed(range(len(self.loops))):
            counter, inner = self.loops[position], self.loops[position + 1 :]
            if static_size(inner) > _MOST_INNER_ELEMENTS:
                return
            if counter not in self._reduced or all(loop in self._reduced for loop in inner):
                yield counter

    def _cost(self, counter: Counter) -> float:
        """An estimate of the instructions for each element, if `counter` runs in vectors."""
        length = max(min(static_size([counter]), 2**20), 1)
        lanes = 1 if counter is self._sequential else length / math.ceil(length / self._lanes)
        cost = self._work() + 1.0
        for access in self._accesses:
            step = access.offset.stride(counter).constant
            is_near = step is not None and abs(step) <= LONGEST_SHUFFLED_STRIDE
            cost += 1 if step in (0, 1) else 2 * abs(step or 0) if is_near else 2 * lanes
        if counter in self._reduced:
            # The lanes are folded at the end of a row, in steps that wait for each other.
            cost += 3 * self._fold_work * (math.log2(self._lanes) + 2) * lanes / length
        return cost / lanes

    def _width(self) -> int:
        """Several registers at once hide latency, and spread the cost of the loop and its tail."""
        counter, length = self.vector_loop, self.vector_loop.length.constant
        if counter is self._sequential:
            return 1
        is_dense = all(a.offset.stride(counter).constant in (0, 1) for a in self._accesses)
        count = 4 if self._reduced and self._work() + len(self._accesses) <= 7 else 2
        if length is None:
            count = 2 if len(self.loops) == 1 and self._work() <= 8 else 1
        width = min(self._lanes * (count if is_dense else 1), _MOST_LANES)
        return width if length is None else min(width, registers.padded_width(length))

    @property
    def is_transposing(self) -> bool:
        """Whether an array is read across its rows, which the innermost outer loop runs along."""
        return bool(self.outer) and any(
            access.offset.stride(self.outer[-1]).constant == 1
            and access.offset.stride(self.vector_loop) != ZERO
            for access in self._accesses
        )

    @contextlib.contextmanager
    def blocks(self, point: Point, counter: Counter, size: int) -> Iterator[tuple[Number, Number]]:
        """A loop over the starts and stops of blocks of `size` passes of `counter`."""
        length = as_i64(point.number(counter.length))
        with self._emitter.loop(length, 0, size) as start:
            stop = self._builder.add(start, I64(size))
            yield start, registers.intrinsic(self._builder, "smin", stop, length)

    @contextlib.contextmanager
    def nest(self, point: Point, counters: Sequence[Counter]) -> Iterator[Point]:
        with contextlib.ExitStack() as stack:
            for counter in counters:
                index = stack.enter_context(self._emitter.loop(point.number(counter.length)))
                point = point.at(counter, index)
            yield point

    def repeat(self, point: Point, counters: Sequence[Counter], body: Body) -> None:
        """Like `nest`, but unrolled if the loops are short."""
        if static_size(counters) * len(self._nodes) > _MOST_UNROLLED_NODES and counters:
            with self.nest(point, counters) as inner:
                body(inner)
            return
        for values in itertools.product(*(range(c.length.constant or 0) for c in counters)):
            inner = point
            for counter, value in zip(counters, values, strict=True):
                inner = inner.at(counter, value)
            body(inner)

    def run_vectors(
        self, point: Point, body: Body, block: tuple[int, Callable[[], None]] | None = None
    ) -> None:
        """The vector loop, cut into segments within which every choice goes one way.

        `block` is a number of passes, and what to do after each so many.
        """
        counter = self.vector_loop
        length = point.number(counter.length)
        bounds = dict.fromkeys(b for b in self._bounds if b.stride(counter) != ZERO)
        cuts = [self._cut(point, bound) for bound in bounds]
        if not cuts:
            self._run_segment(point, 0, length, body, block)
            return
        if isinstance(length, int) and all(isinstance(cut, int) for cut in cuts):
            cuts = sorted({cut for cut in cuts if 0 < cut < length})
            if len(cuts) < _MOST_SPECIALISED_SEGMENTS:
                for start, stop in itertools.pairwise([0, *cuts, length]):
                    self._run_segment(point, start, stop, body, block)
                return
        builder, position = self._builder, Variable(self._emitter, I64(0))
        head, done = self._emitter.block(), self._emitter.block()
        builder.branch(head)
        builder.position_at_end(head)
        start, stop = position.get(), as_i64(length)
        for cut in map(as_i64, cuts):
            is_ahead = builder.icmp_signed(">", cut, start)
            stop = builder.select(is_ahead, registers.intrinsic(builder, "smin", cut, stop), stop)
        self._run_segment(point, start, stop, body, block)
        position.set(stop)
        builder.cbranch(builder.icmp_signed("<", stop, as_i64(length)), head, done)
        builder.position_at_end(done)

    def _cut(self, point: Point, bound: Polynomial) -> Number:
        """The first value of the vector loop's counter at which `bound >= 0` has changed. It may
        be too low by one if it is not positive, which is harmless."""
        stride, start = bound.stride(self.vector_loop), bound.at_start(self.vector_loop)
        if stride.is_decreasing:
            stride, start = stride * -1, start * -1 - 1
        distance, step = point.number(stride - 1 - start), point.number(stride)
        if isinstance(distance, int) and isinstance(step, int):
            return distance // step
        step = registers.intrinsic(self._builder, "smax", as_i64(step), I64(1))
        return distance if stride.constant == 1 else self._builder.sdiv(as_i64(distance), step)

    def _run_segment(
        self,
        point: Point,
        start: Number,
        stop: Number,
        body: Body,
        block: tuple[int, Callable[[], None]] | None,
    ) -> None:
        emitter, builder, width = self._emitter, self._builder, self.width
        known = start if isinstance(start, int) else None

        def run(first: Number, last: Number, lanes: int) -> None:
            if not (isinstance(first, int) and isinstance(last, int) and first >= last):
                with emitter.loop(last, first, lanes) as index:
                    body(point.lanes(self.vector_loop, index, lanes, known))

        rest: Number
        if isinstance(start, int) and isinstance(stop, int):
            rest = (stop - start) % width
            middle = stop - rest
        elif width == 1:
            rest, middle = 0, stop
        else:
            rest = builder.and_(builder.sub(as_i64(stop), as_i64(start)), I64(width - 1))
            middle = builder.sub(as_i64(stop), rest)
        is_short = isinstance(middle, int) and block and middle - start <= block[0] * width
        if block is None or is_short:
            run(start, middle, width)
        else:
            with emitter.loop(middle, start, block[0] * width) as first:
                last = builder.add(first, I64(block[0] * width))
                run(first, registers.intrinsic(builder, "smin", last, as_i64(middle)), width)
                block[1]()
        # A tail of known length is one shorter vector.
        if isinstance(rest, llvm.Value) or rest:
            run(middle, stop, rest if isinstance(rest, int) else 1)
