"""Cholesky and LU factorisations of a matrix that no device holds whole.

They are LAPACK's blocked algorithms, with its pivots: a panel's owner factors it, and every device
then updates its own columns to the right with it.
"""

import numpy as np
from numpy.linalg import LinAlgError

from minirt import tracing as tr
from minirt.compile import ir
from minirt.compile.ir.blas_windows import Window, call
from minirt.numpy.linalg.lapack import doubled
from minirt.numpy.linalg.panels import Panel, Panels
from minirt.numpy.selection import tril
from minirt.tracing import Partition, Tracer
from minirt.tracing.rules.blocks import counted_loop, flatten_block

_LEAST_ORDER = 256
_FEW_SIDES = 16
"""So many right sides are copied to every device, and travel in place of the triangle."""


def suits(x: Tracer) -> bool:
    """Whether `x` is one sharded square matrix that is too large to gather."""
    is_sharded = x.ndim == 2 and (x.partition.is_sharded(0) or x.partition.is_sharded(1))
    return is_sharded and len(x) >= max(_LEAST_ORDER, x.partition.mesh.size)


def cholesky(x: Tracer) -> Tracer:
    """From the lower triangle."""
    d = Panels(x)
    b, n = d.b, d.n

    def step(k: ir.Value, a: ir.Value) -> list[ir.Value]:
        p, info = d.panel(k), b.full([1], 0, np.int32)
        width, below = b.size_mul(p.width, p.is_mine), b.size_add(p.start, p.width)
        corner = d.at(a, p.start, p.local_start)
        a, info = call(b, "potrf", [a, info], "L", width, corner, n, Window(info))
        corner, rest = (d.at(a, row, p.local_start) for row in (p.start, below))
        [a] = call(b, "trsm", [a], "RLCN", b.size_sub(n, below), width, 1.0, corner, n, rest, n)
        is_definite = b.compare("EQ", b.element(d.from_owner(p, info), 0), b.constant(0, np.int32))
        b.check(is_definite, LinAlgError, "The matrix is not positive definite.")
        panel = d.share(p, a, p.start, p.height)

        def update(j: ir.Value, a: ir.Value) -> tuple[ir.Value, ...]:
            q = d.panel(b.size_add(b.size_mul(j, d.members), d.me))
            factor = Window(panel, b.size_sub(q.start, p.start)), p.height
            target = d.at(a, q.start, q.local_start), n
            sizes = q.height, q.width, p.width
            return call(b, "gemm", [a], "NC", *sizes, -1.0, *factor, *factor, 1.0, *target)

        return [*counted_loop(b, p.done, d.panel(b.size_sub(d.count, 1)).done, update, a)]

    factor = d.collect(*counted_loop(b, 0, d.count, step, d.deal(doubled(x))))
    return tr.reshard(tril(factor), x.partition)


def _substitute(
    d: Panels,
    p: Panel,
    modes: str,
    panel: Window,
    stride: ir.Length,
    x: ir.Value,
    columns: tuple[ir.Length, ir.Length],
) -> ir.Value:
    """Solve with the triangle at `panel` for the panel's rows of `columns`, a start and a count.
    Then take their share from the rows below, or for an upper triangle from those above."""
    b, (first, count) = d.b, columns
    own = d.at(x, p.start, first), d.n
    [x] = call(b, "trsm", [x], modes, p.width, count, 1.0, panel, stride, *own)
    shift = p.width if modes[1] == "L" else b.size_sub(0, p.start)
    height = b.size_sub(p.height, p.width) if modes[1] == "L" else p.start
    factor = Window(panel.array, b.size_add(panel.offset, shift)), stride
    solved, rest = (d.at(x, row, first) for row in (p.start, b.size_add(p.start, shift)))
    sizes = height, count, p.width
    return call(b, "gemm", [x], "NN", *sizes, -1.0, *factor, solved, d.n, 1.0, rest, d.n)[0]


def _eliminate(d: Panels, x: Tracer, *sides: ir.Value) -> tuple[Tracer, ir.Value, list[ir.Value]]:
    """The pivots, negated where rows were swapped; the columns of U; and the sides times inv(L)."""
    b, n = d.b, d.n

    def step(k: ir.Value, diagonal: ir.Value, a: ir.Value, *sides: ir.Value) -> list[ir.Value]:
        p, swaps = d.panel(k), b.full([b.size_add(d.width, 1)], 0, np.int32)
        own = p.height, b.size_mul(p.width, p.is_mine), d.at(a, p.start, p.local_start), n
        a, swaps = call(b, "getrf", [a, swaps], *own, Window(swaps), Window(swaps, d.width))
        panel, swaps = d.share(p, a, p.start, p.height), d.from_owner(p, swaps)

        def update(x: ir.Value, first: ir.Length, count: ir.Length) -> ir.Value:
            rows = d.at(x, p.start, first), n, 1, p.width
            [x] = call(b, "laswp", [x], count, *rows, Window(swaps), 1)
            return _substitute(d, p, "LLNU", Window(panel), p.height, x, (first, count))

        pivots = b.slice(flatten_block(b, panel), [0], [p.width], [b.size_add(p.height, 1)])
        stayed = b.elementwise("add", b.iota(np.int32, [p.width]), b.constant(1, np.int32))
        is_swapped = b.compare("NE", b.slice(swaps, [0], [p.width]), stayed)
        pivots = b.select(is_swapped, b.elementwise("negate", pivots), pivots)
        first = b.size_min(b.size_mul(p.done, d.width), d.own_columns)
        return [
            b.update_slice(diagonal, pivots, [p.start]),
            update(a, first, b.size_sub(d.own_columns, first)),
            *(update(side, 0, side.shape[0]) for side in sides),
        ]

    a = d.deal(doubled(x))
    diagonal, a, *solved = counted_loop(b, 0, d.count, step, b.full([n], 0, a.dtype), a, *sides)
    return Tracer(diagonal, Partition.replicated(d.trace.mesh, x.shape[:1])), a, solved


def slogdet(x: Tracer) -> tuple[Tracer, Tracer]:
    pivots = _eliminate(Panels(x), x)[0]
    sizes, is_singular = abs(pivots), (pivots == 0).any()
    sign = tr.where(is_singular, 0, tr.reduce(pivots / sizes, "prod", [0]))
    return sign, tr.where(is_singular, -np.inf, tr.elementwise(np.log, sizes).sum())


def solve(x: Tracer, sides: Tracer | None) -> Tracer:
    """The result is sharded as the matrix `sides` is. None stands for the identity."""
    d, model = Panels(x), x if sides is None else sides
    b, are_few = d.b, model.shape[1] <= _FEW_SIDES
    partition = Partition.even(d.trace.mesh, (() if are_few else d.axes, ()), model.shape[::-1])
    if sides is None:
        columns = tr.convert(tr.iota(partition, 0) == tr.iota(partition, 1), doubled(x).dtype)
    else:
        columns = tr.transpose(tr.reshard(doubled(sides), partition.select([1, 0])), [1, 0])
    pivots, u, [block] = _eliminate(d, x, columns.value)
    tr.check(pivots != 0, LinAlgError, "Singular matrix")

    def step(back: ir.Value, y: ir.Value) -> list[ir.Value]:
        p = d.panel(b.size_sub(b.size_sub(d.count, 1), back))
        if are_few:
            triangle, count = d.at(u, p.start, p.local_start), b.size_mul(y.shape[0], p.is_mine)
            return [d.from_owner(p, _substitute(d, p, "LUNN", triangle, d.n, y, (0, count)))]
        height = b.size_add(p.start, p.width)
        triangle = Window(d.share(p, u, 0, height), p.start)
        return [_substitute(d, p, "LUNN", triangle, height, y, (0, y.shape[0]))]

    [block] = counted_loop(b, 0, d.count, step, block)
    return tr.reshard(tr.transpose(Tracer(block, partition), [1, 0]), model.partition)
