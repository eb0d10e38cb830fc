"""`sort` by merging, with any comparator: of whole rows, or of a few runs that are sorted."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.library.loops import while_positive
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable
from minirt.compile.llvm.registers import I1, I64, Register

Rows = Sequence[llvm.Value]
"""The address of one row of each operand."""


def merge_runs(e: Emitter, op: ir.Op, rows: Rows, spare: Rows, edges: llvm.Value) -> None:
    """`spare` has room for the rows, and `edges` for where each run starts and the last ends."""
    builder, runs, n = e.builder, op.attrs["runs"], e.length(op.results[0].shape[-1])

    def edge(run: llvm.Value) -> llvm.Value:
        return e.load(edges, e.minimum(run, runs), ir.INDEX)

    with e.loop(runs + 1) as run:
        e.store(
            builder.select(builder.icmp_signed("==", run, I64(0)), run, n), edges, run, ir.INDEX
        )
    found = Variable(e, I64(1))
    with e.loop(n, 1) as i:
        pair = _elements(e, op, rows, i), _elements(e, op, rows, builder.sub(i, I64(1)))
        with builder.if_then(_precedes(e, op, *pair), likely=False):
            e.store(i, edges, e.minimum(found.get(), runs - 1), ir.INDEX)
            found.set(builder.add(found.get(), I64(1)))

    source, target = [Variable(e, row) for row in rows], [Variable(e, row) for row in spare]
    levels = (runs - 1).bit_length()
    with e.loop(levels) as level:
        width, old, new = (
            builder.shl(I64(1), level),
            *([v.get() for v in vs] for vs in (source, target)),
        )
        pairs = builder.add(builder.lshr(I64((runs - 1) // 2), level), I64(1))
        with e.loop(pairs) as index:
            first = builder.add(index, index)
            ends = (edge(builder.mul(builder.add(first, I64(k)), width)) for k in range(3))
            _merge(e, op, old, new, *ends)
        for variable, row in zip([*source, *target], [*new, *old], strict=True):
            variable.set(row)
    if levels % 2:
        for row, merged, x in zip(rows, spare, op.results, strict=True):
            e.copy(row, merged, e.multiply(n, x.dtype.itemsize))


def _elements(e: Emitter, op: ir.Op, rows: Rows, at: llvm.Value) -> list[Register]:
    return [e.load(row, at, x.dtype) for row, x in zip(rows, op.results, strict=True)]


def _precedes(e: Emitter, op: ir.Op, xs: list[Register], ys: list[Register]) -> llvm.Value:
    return e.apply(op.regions[0], [item for pair in zip(xs, ys, strict=True) for item in pair])[0]


@contextlib.contextmanager
def _batches(e: Emitter, safe_steps: Callable[[], llvm.Value]) -> Iterator[None]:
    """The body of a loop that asks how many steps need no bounds check, until none does."""
    with while_positive(e, safe_steps) as steps, e.loop(steps):
        yield


def _merge(
    e: Emitter,
    op: ir.Op,
    source: Rows,
    target: Rows,
    start: llvm.Value,
    middle: llvm.Value,
    end: llvm.Value,
) -> None:
    """Without branches, and from both ends at once, so that two steps are always under way."""
    builder = e.builder
    heads = Variable(e, start), Variable(e, middle)
    tails = Variable(e, builder.sub(middle, I64(1))), Variable(e, builder.sub(end, I64(1)))

    def left_in(run: int) -> llvm.Value:
        return builder.add(builder.sub(tails[run].get(), heads[run].get()), I64(1))

    def move(origin: llvm.Value, to: llvm.Value, count: int | llvm.Value = 1) -> None:
        for old, new, x in zip(source, target, op.results, strict=True):
            nbytes = e.multiply(count, x.dtype.itemsize)
            e.copy(e.at(new, to, x.dtype), e.at(old, origin, x.dtype), nbytes)

    def step(cursors: tuple[Variable, Variable], is_front: bool) -> None:
        i, j = (cursor.get() for cursor in cursors)
        overtakes = _precedes(e, op, _elements(e, op, source, j), _elements(e, op, source, i))
        takes_second = overtakes if is_front else builder.not_(overtakes)
        place = builder.sub(builder.add(i, j), middle)
        move(builder.select(takes_second, j, i), builder.add(place, I64(0 if is_front else 1)))
        advance = builder.add if is_front else builder.sub
        cursors[0].set(advance(i, builder.zext(builder.not_(takes_second), I64)))
        cursors[1].set(advance(j, builder.zext(takes_second, I64)))

    with _batches(e, lambda: builder.lshr(e.minimum(left_in(0), left_in(1)), I64(1))):
        step(heads, True)
        step(tails, False)
    with _batches(e, lambda: e.minimum(left_in(0), left_in(1))):
        step(heads, True)
    place = builder.sub(builder.add(heads[0].get(), heads[1].get()), middle)
    for run in (0, 1):  # One of them is used up.
        move(heads[run].get(), place, left_in(run))


def merge_sort(
    e: Emitter,
    op: ir.Op,
    rows: Sequence[llvm.Value],
    n: llvm.Value,
    first: llvm.Value,
    second: llvm.Value,
) -> None:
    """Merges runs of positions, of doubling width, and then moves each row's elements."""
    builder, dtypes = e.builder, [x.dtype for x in op.results]
    with e.loop(n) as i:
        e.store(i, first, i, ir.INDEX)
    source, target = Variable(e, first), Variable(e, second)
    passes = builder.sub(I64(64), builder.ctlz(builder.sub(n, I64(1)), I1(0)))
    with e.loop(builder.select(builder.icmp_signed(">", n, I64(1)), passes, I64(0))) as level:
        width = builder.shl(I64(1), level)
        pairs = builder.add(
            builder.lshr(builder.sub(n, I64(1)), builder.add(level, I64(1))), I64(1)
        )
        with e.loop(pairs) as pair:
            start = builder.mul(pair, builder.add(width, width))
            middle = e.minimum(builder.add(start, width), n)
            end = e.minimum(builder.add(middle, width), n)
            left, right = Variable(e, start), Variable(e, middle)
            with e.loop(end, start) as i:
                x, y = (
                    e.load(source.get(), e.minimum(head.get(), builder.sub(end, I64(1))), ir.INDEX)
                    for head in (left, right)
                )
                elements = [
                    e.load(row, place, dtype)
                    for row, dtype in zip(rows, dtypes, strict=True)
                    for place in (y, x)
                ]
                (overtakes,) = e.apply(op.regions[0], elements)
                takes_right = builder.or_(
                    builder.icmp_signed("==", left.get(), middle),
                    builder.and_(builder.icmp_signed("<", right.get(), end), overtakes),
                )
                e.store(builder.select(takes_right, y, x), target.get(), i, ir.INDEX)
                right.set(builder.add(right.get(), builder.zext(takes_right, I64)))
                left.set(builder.add(left.get(), builder.zext(builder.not_(takes_right), I64)))
        merged = target.get()
        target.set(source.get())
        source.set(merged)
    for row, dtype in zip(rows, dtypes, strict=True):
        with e.loop(n) as i:
            element = e.at(row, e.load(source.get(), i, ir.INDEX), dtype)
            e.copy(e.at(target.get(), i, dtype), element, dtype.itemsize)
        e.copy(row, target.get(), e.multiply(n, dtype.itemsize))
