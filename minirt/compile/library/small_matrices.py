"""Stacks of tiny real matrices, with one matrix in each lane of a vector.

A library spends most of its time on such a matrix in calls and short loops. Here every lane takes
the same steps, and where lanes choose different pivots, they select.
"""

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.target import target
from minirt.compile.llvm import parallel, registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable
from minirt.compile.llvm.numbers import Number, as_i64
from minirt.compile.llvm.registers import I1, I32, I64, POINTER, VOID
from minirt.compile.llvm.shared_code import shared_function
from minirt.compile.llvm.transposition import turn
from minirt.compile.llvm.vector_math import exponentials
from minirt.compile.llvm.vector_math.reals import Real

_MOST_ORDER, _LEAST_COUNT = 16, 4
_MOST_ARRAYS = 4
_INT = np.dtype(np.int32)


class _Matrix:
    """A view of a buffer of lanes."""

    def __init__(
        self,
        group: "_Group",
        memory: llvm.Value,
        row: Number,
        column: Number = 1,
        first: Number = 0,
    ) -> None:
        self._group, self.memory = group, memory
        self._row, self._column, self._first = row, column, first

    def _place(self, i: Number, j: Number) -> Number:
        e = self._group.e
        index = e.add(e.add(e.multiply(i, self._row), e.multiply(j, self._column)), self._first)
        return e.multiply(index, self._group.width)

    def __getitem__(self, index: tuple[Number, Number]) -> Real:
        g = self._group
        return Real(g.e.builder, g.e.load(self.memory, self._place(*index), g.dtype, g.width))

    def __setitem__(self, index: tuple[Number, Number], x: Real) -> None:
        self._group.e.store(x.value, self.memory, self._place(*index), self._group.dtype)

    def transposed(self) -> "_Matrix":
        return _Matrix(self._group, self.memory, self._column, self._row, self._first)

    def upside_down(self, rows: Number) -> "_Matrix":
        e = self._group.e
        first = e.add(self._first, e.multiply(e.subtract(rows, 1), self._row))
        return _Matrix(self._group, self.memory, e.subtract(0, self._row), self._column, first)

    def reversed(self, n: Number) -> "_Matrix":
        return self.upside_down(n).transposed().upside_down(n).transposed()


class _Group:
    """As many matrices of each array as a vector has lanes. Arrays are taken in their order."""

    def __init__(self, e: Emitter, dtype: ir.DType, first: Number, count: Number) -> None:
        self.e, self.dtype, self.width = e, dtype, target().lanes(dtype.itemsize)
        self._first, self._count = first, count
        self._arrays = iter(e.builder.function.args[-_MOST_ARRAYS:])
        kind = registers.vector_of(registers.register_type(dtype), self.width)
        self.zero = Real(e.builder, registers.filled(kind, 0.0))

    def number(self, n: Number) -> Real:
        scalar = self.e.builder.sitofp(as_i64(n), self.zero.element)
        return Real(self.e.builder, registers.splat(self.e.builder, scalar, self.width))

    def new(self, columns: Number) -> _Matrix:
        memory = self.e.stack(self.zero.value.type, _MOST_ORDER**2)
        memory.align = 64
        return _Matrix(self, memory, columns)

    def _turn(self, direction: str, x: _Matrix, size: Number, dtype: ir.DType) -> None:
        e, stride = self.e, self.e.multiply(size, dtype.itemsize)
        rows = e.offset(next(self._arrays), e.multiply(self._first, stride))
        arguments = [x.memory, rows, *map(as_i64, (stride, self._count, size))]
        e.call(turn(direction, dtype.itemsize, self.width), VOID, arguments)

    def read(self, rows: Number, columns: Number) -> _Matrix:
        self._turn("in", x := self.new(columns), self.e.multiply(rows, columns), self.dtype)
        return x

    def write(self, x: _Matrix, size: Number, spoilt: llvm.Value | None = None) -> None:
        """The lanes that are `spoilt` get NaNs."""
        if spoilt is not None:
            with self.e.builder.if_then(registers.any_lane(self.e.builder, spoilt), likely=False):
                self.update(
                    _Matrix(self, x.memory, 0), 0, 0, size, lambda y, _: y.where(spoilt, math.nan)
                )
        self._turn("out", x, size, self.dtype)

    def write_integers(self, x: _Matrix, size: Number) -> None:
        e, integers = self.e, self.new(1)
        with e.loop(size) as j:
            whole = e.builder.fptosi(x[0, j].value, registers.vector_of(I32, self.width))
            e.store(whole, integers.memory, e.multiply(j, self.width), _INT)
        self._turn("out", integers, size, _INT)

    def single(self, x: Real) -> _Matrix:
        matrix = self.new(1)
        matrix[0, 0] = x
        return matrix

    def update(
        self, x: _Matrix, i: Number, start: Number, stop: Number, change: Callable[..., Real]
    ) -> None:
        """Part of row `i`, by `change(element, column)`."""
        with self.e.loop(stop, start) as j:
            x[i, j] = change(x[i, j], j)

    def fold(self, first: Real, start: Number, stop: Number, step: Callable[..., Real]) -> Real:
        total = Variable(self.e, first.value)
        with self.e.loop(stop, start) as t:
            total.set(step(Real(self.e.builder, total.get()), t).value)
        return Real(self.e.builder, total.get())


def _eliminate(
    g: _Group, a: _Matrix, n: Number, others: Sequence[tuple[_Matrix, Number]] = ()
) -> tuple[_Matrix, Real]:
    """LU with partial pivoting, in place. Rows of `others` are swapped too. Gives LAPACK's pivots,
    and its `info`: the number of the first zero on the diagonal, or 0."""
    e, builder, pivots, info = g.e, g.e.builder, g.new(n), g.single(g.zero)
    with e.loop(n) as k:
        below = e.add(k, 1)
        pivots[0, k] = g.number(below)

        def larger(best: Real, i: Number) -> Real:
            wins = abs(a[i, k]).compare(">", best)
            pivots[0, k] = pivots[0, k].where(wins, g.number(e.add(i, 1)))
            return best.where(wins, abs(a[i, k]))

        is_zero = g.fold(abs(a[k, k]), below, n, larger).compare("==", 0.0)
        is_first = builder.and_(is_zero, info[0, 0].compare("==", 0.0))
        info[0, 0] = info[0, 0].where(is_first, g.number(below))
        with e.loop(n, below) as i:
            swaps = pivots[0, k].compare("==", g.number(e.add(i, 1)))
            for x, columns in ((a, n), *others):
                with e.loop(columns) as j:
                    x[k, j], x[i, j] = x[k, j].where(swaps, x[i, j]), x[i, j].where(swaps, x[k, j])
        with e.loop(n, below) as i:
            a[i, k] = factor = a[i, k] / a[k, k].where(is_zero, 1.0)
            g.update(a, i, below, n, lambda x, j: (-factor).times_plus(a[k, j], x))
    return pivots, info[0, 0]


def _substitute(g: _Group, a: _Matrix, x: _Matrix, n: Number, r: Number, is_unit: bool) -> None:
    """Solve in place with the lower triangle of `a`."""
    with g.e.loop(n) as i, g.e.loop(r) as j:
        rest = g.fold(x[i, j], 0, i, lambda total, t: (-a[i, t]).times_plus(x[t, j], total))
        x[i, j] = rest if is_unit else rest / a[i, i]


def _solve(g: _Group, n: Number, r: Number, _: Number, mode: str) -> None:
    a = g.read(n, n)
    x = g.new(n) if mode == "inverse" else g.read(n, r)
    if mode == "inverse":
        with g.e.loop(n) as i:
            g.update(x, i, 0, n, lambda _, j: g.number(g.e.choose(i, "==", j, 1, 0)))
    _, info = _eliminate(g, a, n, [(x, r)])
    _substitute(g, a, x, n, r, is_unit=True)
    _substitute(g, a.reversed(n), x.upside_down(n), n, r, is_unit=False)
    g.write(x, g.e.multiply(n, r), info.compare("!=", 0.0))


def _determinant(g: _Group, n: Number, _: Number, __: Number, mode: str) -> None:
    """By logarithms, as in NumPy: a running product could overflow where the whole does not."""
    pivots, info = _eliminate(g, a := g.read(n, n), n)

    def signed(sign: Real, k: Number) -> Real:
        flips = pivots[0, k].compare("!=", g.number(g.e.add(k, 1)))
        return sign.where(g.e.builder.xor(flips, a[k, k].compare("<", 0.0)), -sign)

    is_singular = info.compare("!=", 0.0)
    sign = g.fold(g.zero.like(1.0), 0, n, signed).where(is_singular, 0.0)
    log = g.fold(g.zero, 0, n, lambda x, k: x + exponentials.log(abs(a[k, k])))
    log = log.where(is_singular, -math.inf)
    for x in (sign, log) if mode == "log" else [sign * exponentials.exp(log)]:
        g.write(g.single(x), 1)


def _lu(g: _Group, n: Number, _: Number, __: Number, mode: str) -> None:
    pivots, info = _eliminate(g, a := g.read(n, n), n)
    g.write(a, g.e.multiply(n, n))
    g.write_integers(pivots, n)
    g.write_integers(g.single(info), 1)


def _cholesky(g: _Group, n: Number, _: Number, __: Number, mode: str) -> None:
    """`mode` is "L" or "U". After LAPACK's letter, "i" asks for its `info` in place of NaNs."""
    e, stored, info = g.e, g.read(n, n), g.single(g.zero)
    a = stored if mode[0] == "L" else stored.transposed()

    def reduced(i: Number, j: Number) -> Real:
        return g.fold(a[i, j], 0, j, lambda total, t: (-a[i, t]).times_plus(a[j, t], total))

    with e.loop(n) as j:
        square, below = reduced(j, j), e.add(j, 1)
        fails = e.builder.and_(square.compare("<=", 0.0), info[0, 0].compare("==", 0.0))
        info[0, 0] = info[0, 0].where(fails, g.number(below))
        a[j, j] = root = square.intrinsic("sqrt")
        with e.loop(n, below) as i:
            a[i, j], a[j, i] = reduced(i, j) / root, g.zero
    g.write(stored, e.multiply(n, n), None if "i" in mode else info[0, 0].compare("!=", 0.0))
    if "i" in mode:
        g.write_integers(info, 1)


def _solve_triangular(g: _Group, m: Number, r: Number, n: Number, mode: str) -> None:
    """`mode` has the letters of BLAS for side, uplo, trans and diag. `n` is the order of `a`."""
    (side, uplo, trans, diag), a, stored = tuple(mode), g.read(n, n), g.read(m, r)
    is_turned = (side == "R") != (trans != "N")
    a, x = a.transposed() if is_turned else a, stored.transposed() if side == "R" else stored
    if (uplo == "L") == is_turned:
        a, x = a.reversed(n), x.upside_down(n)
    _substitute(g, a, x, n, m if side == "R" else r, diag == "U")
    g.write(stored, g.e.multiply(m, r))


def _matmul(g: _Group, m: Number, k: Number, n: Number, mode: str) -> None:
    a, b, c = g.read(m, k), g.read(k, n), g.new(n)
    with g.e.loop(m) as i, g.e.loop(n) as j:
        c[i, j] = g.fold(g.zero, 0, k, lambda total, t: a[i, t].times_plus(b[t, j], total))
    g.write(c, g.e.multiply(m, n))


_ROUTINES: dict[str, Callable[[_Group, Number, Number, Number, str], None]] = {
    "solve": _solve,
    "determinant": _determinant,
    "lu": _lu,
    "cholesky": _cholesky,
    "solve_triangular": _solve_triangular,
    "matmul": _matmul,
}


@shared_function(VOID, *[I64] * 5, *[POINTER] * _MOST_ARRAYS)
def _routine(e: Emitter, name: str, mode: str, dtype_name: str) -> None:
    start, stop, first, second, third = e.builder.function.args[:5]
    dtype = np.dtype(dtype_name)
    with e.loop(stop, start, target().lanes(dtype.itemsize)) as index:
        _ROUTINES[name](
            _Group(e, dtype, index, e.subtract(stop, index)), first, second, third, mode
        )


def suits(
    dtype: ir.DType, count: Number, lengths: Sequence[Number], most: int = _MOST_ORDER
) -> bool:
    """Whether these routines are the faster ones, as far as constants tell."""
    known = [n for n in lengths if isinstance(n, int)]
    is_stack = not isinstance(count, int) or count >= _LEAST_COUNT
    has_masks = target().vector_bytes >= 32
    return dtype.kind == "f" and has_masks and is_stack and all(0 < n <= most for n in known)


def call(
    e: Emitter,
    name: str,
    mode: str,
    count: Number,
    lengths: Sequence[Number],
    arrays: Sequence[ir.Value],
) -> None:
    """Run a routine on `count` matrices of the dense `arrays`: its operands, then its results."""
    dtype, n = arrays[0].dtype, lengths[0]
    cycles = e.multiply(e.multiply(n, n), e.add(e.divide(n, 8), 2))
    pointers = [*map(e.pointer, arrays), *[POINTER(None)] * (_MOST_ARRAYS - len(arrays))]
    with parallel.ranges(e, count, cycles, target().lanes(dtype.itemsize)) as ends:
        numbers = map(as_i64, (*ends, *lengths, 0, 0)[:5])
        e.call(_routine(name, mode, dtype), VOID, [*numbers, *pointers])


@contextlib.contextmanager
def unless_small(
    e: Emitter,
    name: str,
    mode: str,
    count: Number,
    lengths: Sequence[Number],
    arrays: Sequence[ir.Value],
    most: int = _MOST_ORDER,
) -> Iterator[None]:
    """As `call`, if the run-time lengths suit it. The body is the code for other stacks."""
    if not suits(arrays[0].dtype, count, lengths, most):
        yield
        return
    fits = e.choose(count, ">=", _LEAST_COUNT, 1, 0)
    for n in lengths:
        fits = e.choose(n, "<=", most, e.choose(n, ">", 0, fits, 0), 0)
    with e.builder.if_else(e.builder.trunc(as_i64(fits), I1)) as (small, otherwise):
        with small:
            call(e, name, mode, count, lengths, arrays)
        with otherwise:
            yield
