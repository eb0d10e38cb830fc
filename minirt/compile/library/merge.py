"""`sort` by merging, with any comparator: of whole rows, or of a few runs that are sorted."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable
from minirt.compile.llvm.numbers import Number, as_i64
from minirt.compile.llvm.registers import I64, Register

Rows = Sequence[llvm.Value]
"""The address of one row of each operand."""


def merge_sort(e: Emitter, op: ir.Op, rows: Rows, spare: Rows, edges: llvm.Value) -> None:
    """`spare` has room for the rows. If the operation promises a few runs, `edges` has room for
    where each starts and the last ends. Otherwise each element is a run."""
    builder, n = e.builder, e.length(op.results[0].shape[-1])
    runs = op.attrs.get("runs", n)

    def edge(run: Number) -> llvm.Value:
        run = as_i64(e.minimum(run, runs))
        return e.load(edges, run, ir.INDEX) if "runs" in op.attrs else run

    if "runs" in op.attrs:
        _find_runs(e, op, rows, n, edges)
    source, target = [Variable(e, row) for row in rows], [Variable(e, row) for row in spare]
    variable_width = Variable(e, I64(1))
    with e.while_positive(lambda: e.subtract(runs, variable_width.get())):
        width, old, new = variable_width.get(), *([v.get() for v in vs] for vs in (source, target))
        variable_width.set(both := e.multiply(width, 2))
        with e.loop(e.ceil_divide(runs, both)) as pair:
            ends = (edge(e.multiply(e.add(e.multiply(pair, 2), k), width)) for k in range(3))
            _merge(e, op, old, new, *ends)
        for variable, row in zip([*source, *target], [*new, *old], strict=True):
            variable.set(row)
    for row, merged, x in zip(rows, source, op.results, strict=True):
        with builder.if_then(builder.icmp_unsigned("!=", merged.get(), row)):
            e.copy(row, merged.get(), e.multiply(n, x.dtype.itemsize))


def _find_runs(e: Emitter, op: ir.Op, rows: Rows, n: llvm.Value, edges: llvm.Value) -> None:
    runs, found = op.attrs["runs"], Variable(e, I64(1))
    with e.loop(runs + 1) as run:
        e.store(e.choose(run, "==", 0, run, n), edges, run, ir.INDEX)
    with e.loop(n, 1) as i:
        pair = _elements(e, op, rows, i), _elements(e, op, rows, e.subtract(i, 1))
        with e.builder.if_then(_precedes(e, op, *pair), likely=False):
            e.store(i, edges, e.minimum(found.get(), runs - 1), ir.INDEX)
            found.set(e.add(found.get(), 1))


def _elements(e: Emitter, op: ir.Op, rows: Rows, at: llvm.Value) -> list[Register]:
    return [e.load(row, at, x.dtype) for row, x in zip(rows, op.results, strict=True)]


def _precedes(e: Emitter, op: ir.Op, xs: list[Register], ys: list[Register]) -> llvm.Value:
    return e.apply(op.regions[0], [item for pair in zip(xs, ys, strict=True) for item in pair])[0]


@contextlib.contextmanager
def _batches(e: Emitter, safe_steps: Callable[[], llvm.Value]) -> Iterator[None]:
    """The body of a loop that asks how many steps need no bounds check, until none does."""
    with e.while_positive(safe_steps) as steps, e.loop(steps):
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
