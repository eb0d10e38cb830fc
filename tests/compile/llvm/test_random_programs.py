"""Seeded random programs, compiled and interpreted. Their numbers are small integers, or wrap
around, so that the order of a sum makes no difference. MINIRT_TEST_SEEDS=start,stop
chooses other seeds."""

import math
import os

import numpy as np
import pytest
from ir_running import assert_matches_interpreter

import minirt as mrt
from minirt.compile import ir, passes
from minirt.compile.ir.index_maps import Windows
from minirt.compile.ir.target import target
from minirt.compile.library import registry
from minirt.compile.loops import plan, scatters
from minirt.compile.lowering import pieces

SEEDS = range(*map(int, os.environ.get("MINIRT_TEST_SEEDS", "120").split(",")))
LENGTHS = [0, 1, 1, 2, 3, 3, 4, 5, 8, 9, 16, 17, 35, 70]


class Generator:
    """Keeps each value's true shape beside it, as the IR may know it only at run time."""

    def __init__(self, seed, name):
        self.rng = np.random.default_rng(seed)
        self.b = ir.Builder(name)
        self.dtype = np.dtype(self.pick(["i1", "u2", "i4", "i4", "i8", "i8"]))
        self.hidden_share = self.pick([0, 0, 0.3, 1])
        self.arguments, self.pool, self.hidden, self.depth = [], [], {}, 0
        self.parameter(self.shape())

    def pick(self, items):
        return items[self.rng.integers(len(items))]

    def integer(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def shape(self):
        shape = [self.pick(LENGTHS[self.rng.random() > 0.1 :]) for _ in range(self.integer(1, 3))]
        return shape if math.prod(shape) < 20_000 else shape[1:]

    def length(self, n):
        """`n`, or a parameter that holds it."""
        if self.rng.random() >= self.hidden_share:
            return n
        if n not in self.hidden or self.rng.random() < 0.2:
            self.arguments.append(np.int64(n))
            self.hidden[n] = self.b.parameter(np.int64)
        return self.hidden[n]

    def lengths(self, shape):
        return [self.length(n) for n in shape]

    def parameter(self, shape):
        lengths = self.lengths(shape)
        self.arguments.append(self.rng.integers(0, 100, shape).astype(self.dtype))
        self.pool.append((self.b.parameter(self.dtype, lengths), list(shape)))
        return self.pool[-1][0]

    def like(self, shape):
        alike = [x for x, own in self.pool if own == shape]
        return self.pick(alike) if alike and self.rng.random() < 0.8 else self.parameter(shape)

    def grow(self, count):
        for _ in range(count):
            x, shape = self.pick(self.pool[-4:])
            rules = [self.arithmetic, self.arithmetic, self.broadcast, self.reshape]
            if shape:
                rules += [self.slice, self.pad, self.concatenate, self.roll, self.update]
                rules += [self.transpose, self.reverse, self.reduce, self.reduce, self.argmax]
                rules += [self.cumulative, self.iota, self.stencil, self.matvec]
                rules += [self.gather, self.scatter, self.rows, self.rows]
                rules += [self.accumulate, self.layers]
            if self.depth < 2:
                rules += [self.loop, self.case]
            result, shape = self.pick(rules)(x, list(shape))
            if math.prod(shape) < 30_000:
                self.pool.append((result, shape))

    def axis(self, shape):
        return self.integer(0, len(shape) - 1)

    def scalar(self):
        return self.b.constant(self.integer(1, 9), self.dtype)

    def arithmetic(self, x, shape):
        name, y = (
            self.pick(["add", "subtract", "multiply", "xor", "maximum", None]),
            self.like(shape),
        )
        if name is None:
            return self.b.select(self.b.compare("LT", x, y), x, self.scalar()), shape
        return self.b.elementwise(name, x, y), shape

    def iota(self, x, shape):
        return self.b.elementwise("add", x, self.b.iota(x.dtype, x.shape, self.axis(shape))), shape

    def broadcast(self, x, shape):
        axis, n = self.integer(0, len(shape)), self.pick(LENGTHS[1:-2])
        lengths = [*x.shape[:axis], self.length(n), *x.shape[axis:]]
        axes = [a + (a >= axis) for a in range(len(shape))]
        return self.b.broadcast_in_dim(x, lengths, axes), [*shape[:axis], n, *shape[axis:]]

    def reshape(self, x, shape):
        size = math.prod(shape)
        first = self.pick([n for n in range(1, 71) if size % n == 0])
        new = self.pick([[size], [first, size // first], [*shape, 1], [size // first, 1, first]])
        return self.b.reshape(x, self.lengths(new)), new

    def transpose(self, x, shape):
        order = self.rng.permutation(len(shape)).tolist()
        return self.b.transpose(x, order), [shape[axis] for axis in order]

    def reverse(self, x, shape):
        return self.b.reverse(x, {self.axis(shape), self.axis(shape)}), shape

    def window(self, shape):
        columns = []
        for n in shape:
            start, stride = self.integer(0, n // 2) * self.integer(0, 1), self.pick([1, 1, 1, 2, 5])
            most = len(range(start, n, stride))
            columns.append(
                (start, self.pick([most, most, self.integer(min(most, 1), most)]), stride)
            )
        return map(list, zip(*columns, strict=True))

    def slice(self, x, shape):
        starts, sizes, strides = self.window(shape)
        return self.b.slice(x, *map(self.lengths, (starts, sizes, strides))), sizes

    def update(self, x, shape):
        starts, sizes, strides = self.window(shape)
        update, starts, strides = self.like(sizes), self.lengths(starts), self.lengths(strides)
        if name := self.pick([None, None, "add", "subtract", "multiply"]):
            update = self.b.elementwise(
                name, self.b.slice(x, starts, update.shape, strides), update
            )
        return self.b.update_slice(x, update, starts, strides), shape

    def stencil(self, x, shape):
        if min(shape) < 3:
            return x, shape
        sizes, ones = self.lengths([n - 2 for n in shape]), [1] * len(shape)
        left, right = (self.b.slice(x, [k * one for one in ones], sizes) for k in (0, 2))
        return self.b.update_slice(x, self.b.elementwise("add", left, right), ones), shape

    def pad(self, x, shape):
        low, high = ([self.integer(-(n > 2), 3) for n in shape] for _ in range(2))
        interior = [self.pick([0, 0, 0, 0, 2]) for _ in shape]
        columns = zip(shape, low, high, interior, strict=True)
        new = [n + a + z + max(n - 1, 0) * gap for n, a, z, gap in columns]
        return self.b.pad(x, self.scalar(), self.lengths(low), self.lengths(high), interior), new

    def concatenate(self, x, shape):
        axis, pieces = self.axis(shape), [x]
        for _ in range(self.pick([1, 1, 2, 6, 9])):
            n = self.pick(LENGTHS[:-2])
            pieces.insert(self.integer(0, 1), self.like([*shape[:axis], n, *shape[axis + 1 :]]))
            shape[axis] += n
        return self.b.concatenate(pieces, axis), shape

    def roll(self, x, shape):
        axis, pieces = self.axis(shape), []
        cut = self.integer(0, shape[axis])
        for start, n in [(cut, shape[axis] - cut), (0, cut)]:
            starts = [self.length(start) if a == axis else 0 for a in range(len(shape))]
            pieces.append(
                self.b.slice(x, starts, [*x.shape[:axis], self.length(n), *x.shape[axis + 1 :]])
            )
        return self.b.concatenate(pieces, axis), shape

    def reduce(self, x, shape):
        axes, name = {self.axis(shape), self.axis(shape)}, self.pick(["add", "add", "xor", "or"])
        (total,) = self.b.reduce([x], [self.b.constant(0, x.dtype)], axes, name)
        return total, [n for axis, n in enumerate(shape) if axis not in axes]

    def matvec(self, x, shape):
        axis = self.axis(shape)
        vector = self.like([shape.pop(axis)])
        if self.integer(0, 1):
            return self.b.dot_general(x, vector, ([axis], [0])), shape
        return self.b.dot_general(vector, x, ([0], [axis])), shape

    def argmax(self, x, shape):
        b, axis = self.b, self.axis(shape)

        def better(x, i, y, j):
            is_tie = b.elementwise("and", b.compare("EQ", x, y), b.compare("LT", i, j))
            is_first = b.elementwise("or", b.compare("GT", x, y), is_tie)
            return b.select(is_first, x, y), b.select(is_first, i, j)

        inits = [b.constant(np.iinfo(x.dtype).min, x.dtype), b.constant(2**40)]
        _, index = b.reduce([x, b.iota(np.int64, x.shape, axis)], inits, [axis], better)
        return b.convert(index, x.dtype), shape[:axis] + shape[axis + 1 :]

    def cumulative(self, x, shape):
        is_reversed = bool(self.integer(0, 1))
        return self.b.cumulative([x], self.axis(shape), "add", reverse=is_reversed)[0], shape

    def indices(self, shape, n):
        """Some are out of bounds."""
        dtype = np.dtype(self.pick(["i1", "u1", "i4", "i4", "u4", "i8", "u8"]))
        lengths = self.lengths(shape)
        self.arguments.append(self.rng.integers(-1, n + 2, shape).astype(dtype))
        found = self.b.parameter(dtype, lengths)
        return (
            self.b.elementwise("xor", found, self.b.constant(1, dtype))
            if self.integer(0, 1)
            else found
        )

    def windows(self, shape):
        """The indices, the shape of the windows, their sizes, and the attributes of their axes."""
        kinds = [self.pick(["dropped", "dropped", "window", "whole", "batch"]) for _ in shape]
        kinds = [kind if n else "whole" for kind, n in zip(kinds, shape, strict=True)]
        axes = lambda *wanted: [axis for axis, kind in enumerate(kinds) if kind in wanted]  # noqa: E731
        sizes = [
            n if kind == "whole" else self.integer(1, min(n, 3)) if kind == "window" else 1
            for kind, n in zip(kinds, shape, strict=True)
        ]
        batch = [shape[axis] for axis in axes("batch")] + [self.pick(LENGTHS)][: self.integer(0, 3)]
        indexed, spanned = axes("dropped", "window"), axes("window", "whole")
        indices = self.indices([*batch, len(indexed)], max(shape))
        rank = len(batch) + len(spanned)
        dims = sorted(self.rng.permutation(rank)[: len(spanned)].tolist())
        dims = self.pick([dims, list(range(len(batch), rank))])
        rest = [batch[::-1], [sizes[axis] for axis in spanned[::-1]]]
        part = [rest[dim in dims].pop() for dim in range(rank)]
        paired = range(len(axes("batch")))
        return (
            indices,
            part,
            sizes,
            (dims, axes("dropped"), indexed, len(batch), axes("batch"), paired),
        )

    def gather(self, x, shape):
        indices, part, sizes, axes = self.windows(shape)
        windows = Windows.of(axes[:3], axes[3], axes[4:])
        sizes = [1 if n == 1 else self.length(n) for n in sizes]
        lengths, spans = iter(indices.shape), windows.axes
        result = [sizes[spans[dim]] if dim in spans else next(lengths) for dim in range(len(part))]
        return self.b.gather(x, indices, result, windows), part

    def scatter(self, x, shape, body=None):
        indices, part, _, axes = self.windows(shape)
        if math.prod(part) > 30_000:
            return x, shape
        names = "update_window_dims inserted_window_dims scatter_dims_to_operand_dims "
        names += "index_vector_dim input_batching_dims scatter_indices_batching_dims"
        body = body or self.pick(["add", "maximum", lambda old, new: new])
        updates = self.arithmetic(self.like(part), part)[0]
        named = dict(zip(names.split(), axes, strict=True))
        return self.b.scatter([x], indices, [updates], body, **named)[0], shape

    def rows(self, x, shape):
        """As in a softmax, a row's elements need a reduction of that row."""
        b, kept = self.b, range(self.integer(min(1, len(shape) - 1), len(shape) - 1))
        y = b.elementwise("multiply", x, self.like(shape))
        (total,) = b.reduce([y], [b.constant(0, x.dtype)], range(len(kept), len(shape)), "add")
        total = b.broadcast_in_dim(b.elementwise("xor", total, self.scalar()), x.shape, kept)
        return b.elementwise("subtract", y, total), shape

    def layers(self, x, shape):
        state = self.rng.bit_generator.state
        for k in range(3):
            self.rng.bit_generator.state = state
            x = self.b.elementwise("add", self.rows(x, shape)[0], self.b.constant(k, x.dtype))
            x = self.b.reverse(x, [0])
        return x, shape

    def accumulate(self, x, shape):
        """What the gradient of a lookup does."""
        zeros = self.b.full(x.shape, 0, x.dtype)
        change = (
            self.scatter(zeros, shape, "add") if self.integer(0, 1) else self.update(zeros, shape)
        )
        return self.b.elementwise("add", x, change[0]), shape

    def nested(self, given, shapes):
        """The results of a region whose parameters are `given`."""
        outer, self.pool, self.depth = self.pool, self.pool + given, self.depth + 1
        self.grow(self.integer(0, 4))
        results = [self.like(shape) for shape in shapes]
        self.pool, self.depth = outer, self.depth - 1
        return results

    def loop(self, x, shape):
        b, count = self.b, self.length(self.integer(0, 3))

        def step(i, *state):
            return b.size_add(i, 1), *self.nested([(y, shape) for y in state], [shape] * 2)

        inits = [b.size_value(0), x, self.like(shape)]
        _, *state = b.while_loop(lambda i, *_: b.compare("LT", i, b.size_value(count)), step, inits)
        self.pool.append((state[0], shape))
        return state[1], shape

    def case(self, x, shape):
        def branch():
            results = self.nested([], [shape] * 2)
            return [self.b.broadcast_in_dim(y, x.shape, range(x.ndim)) for y in results]

        results = self.b.case(self.b.size_value(self.length(self.integer(-1, 2))), [branch] * 2)
        self.pool.append((results[0], shape))
        return results[1], shape


@pytest.fixture(scope="module")
def many_workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINIRT_NUM_THREADS", "5")
        client = mrt.Client(num_devices=1)
    with client:
        yield client


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_matches_the_interpreter(many_workers, monkeypatch, seed):
    """Two of three are compiled for a CPU so small that they have tiles, chunks and pieces, and
    one of those for a CPU without masks."""
    if seed % 3:
        small = {"l1_bytes": 256, "l2_bytes": 4096, "chunk_cycles": 20, "sharing_cycles": 40}
        small |= {"run_bytes": 8}
        small |= {"features": frozenset()} if seed % 3 == 2 else {}
        for name, figure in small.items():
            monkeypatch.setitem(vars(target()), name, figure)
        monkeypatch.setattr(plan, "LEAST_ROWS_IN_PIECE", 32)
        monkeypatch.setattr(scatters, "_LEAST_QUEUED", 4)
        monkeypatch.setattr(pieces, "_LARGEST", 400 if seed % 2 else 9)
    generator = Generator(seed, f"random{seed}")
    generator.grow(generator.integer(2, 9))
    results = [generator.pool[-1], generator.pick(generator.pool), generator.pick(generator.pool)]
    function = generator.b.finish(x for x, _ in results)
    donate = [i for i, x in enumerate(function.parameters) if x.ndim and generator.integer(0, 1)]
    ir.verify(passes.optimize(function, registry.expand))
    assert_matches_interpreter(many_workers, function, [generator.arguments], donate=donate)
