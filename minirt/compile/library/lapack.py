"""Cholesky, LU and triangular solves for stacks of constant shape, by SciPy's LAPACK and BLAS.

Those read a row-major matrix as its transpose. Only LU needs real transpositions: for the others it
is enough to swap the triangles and sides.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.costs import factorisation_cycles
from minirt.compile.library import small_matrices
from minirt.compile.llvm import parallel, symbols
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.numbers import Number, as_i64
from minirt.compile.llvm.registers import I32, VOID
from minirt.core.numpy_internals import capsule_pointer
from minirt.errors import CompileError

PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_INT = np.dtype(np.int32)
_SWAPPED = {"L": "U", "U": "L"}
LEAST_THREADED_ORDER = 768
"""From here on, one factorisation gets the library's own threads, which spin long afterwards."""
_SOLVED_TOGETHER = 96
"""Right-hand sides. Each such piece packs the triangle anew."""


def _static(x: ir.Value) -> tuple[int, ...]:
    return cast(tuple[int, ...], x.shape)


def _call(
    b: ir.Builder, routine: str, modes: str, operands: Sequence[ir.Value], *integers: ir.Shape
) -> tuple[ir.Value, ...]:
    x = operands[-1]
    if max(_static(x)[-2:]) >= 2**31:
        raise CompileError(f"The matrix is too large for {routine}, which counts in 32 bits.")
    types = [x.type, *(ir.Type(_INT, (*x.shape[:-2], *shape)) for shape in integers)]
    return b.custom_call("lapack", operands, types, {"routine": routine, "modes": modes})


def cholesky(b: ir.Builder, a: ir.Value, uplo: str) -> tuple[ir.Value, ...]:
    """The factor, whose other triangle means nothing, and LAPACK's `info`."""
    return _call(b, "potrf", uplo, [a], ())


def lu(b: ir.Builder, a: ir.Value) -> tuple[ir.Value, ...]:
    """Both factors in one matrix, the pivots from 1, and LAPACK's `info`."""
    return _call(b, "getrf", "", [a], (min(_static(a)[-2:]),), ())


def solve_triangular(b: ir.Builder, modes: str, a: ir.Value, rhs: ir.Value) -> ir.Value:
    """`modes` are the letters for side, uplo, trans and diag."""
    return _call(b, "trsm", modes, [a, rhs])[0]


def expand(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    """An LU that LAPACK is to do gets its matrices by columns, with the mode "T"."""
    *stack, m, n = _static(op.operands[0])
    is_small = m == n and small_matrices.suits(op.operands[0].dtype, math.prod(stack), [n])
    if op.attrs["config"]["routine"] != "getrf" or is_small:
        return None
    order = (*range(len(stack)), len(stack) + 1, len(stack))
    factors, *rest = _call(b, "getrf", "T", [b.transpose(op.operands[0], order)], (min(m, n),), ())
    return [b.transpose(factors, order), *rest]


@symbols.finder("lapack")
def symbol(routine: str) -> int:
    from scipy.linalg import cython_blas, cython_lapack  # slow to import

    return capsule_pointer((cython_blas.__pyx_capi__ | cython_lapack.__pyx_capi__)[routine])


class _Stack:
    def __init__(self, e: Emitter, op: ir.Op) -> None:
        self._e, self._op = e, op
        *stack, self.rows, self.columns = _static(op.results[0])
        self.count, self.modes = math.prod(stack), op.attrs["config"]["modes"]
        self.dtype = op.results[0].dtype

    def item(self, x: ir.Value, index: Number, offset: Number = 0) -> llvm.Value:
        e, size = self._e, math.prod(_static(x)) // self.count
        return e.at(e.pointer(x), e.add(e.multiply(index, size), offset), x.dtype)

    def call(self, *arguments: str | Number | np.ndarray) -> None:
        """Fortran takes letters and integers by their addresses too."""
        e, pointers = self._e, []
        for x in arguments:
            if isinstance(x, str | np.ndarray):
                x = e.data(x.encode() if isinstance(x, str) else x.tobytes())
            elif not as_i64(x).type.is_pointer:
                e.builder.store(e.builder.trunc(as_i64(x), I32), x := e.stack(I32))
            pointers.append(x)
        routine = PREFIXES[self.dtype.name] + self._op.attrs["config"]["routine"]
        e.call(symbol(routine), VOID, pointers)

    @contextlib.contextmanager
    def items(self, count: int, order: int, may_thread: bool) -> Iterator[llvm.Value]:
        """A loop on idle cores, over work that takes about as long as a factorisation."""
        e = self._e
        size = cast(int, parallel.chunk_items(e, count, factorisation_cycles(order, order)))
        is_threaded = may_thread and count == 1 and order >= LEAST_THREADED_ORDER
        with parallel.chunks(
            e, -(-count // size), uses_blas=order > 24 and not is_threaded
        ) as chunk:
            first = e.multiply(chunk, size)
            with e.loop(e.minimum(e.add(first, size), count), first) as index:
                yield index


def _factor(e: Emitter, op: ir.Op, s: _Stack) -> None:
    (a,), (factor, *integers) = op.operands, op.results
    with s.items(s.count, min(s.rows, s.columns), may_thread=True) as i:
        e.copy(s.item(factor, i), s.item(a, i), s.rows * s.columns * s.dtype.itemsize)
        leading = (s.columns, s.rows) if s.modes == "T" else (_SWAPPED[s.modes], s.rows)
        s.call(*leading, s.item(factor, i), max(s.columns, 1), *(s.item(x, i) for x in integers))


def _solve(e: Emitter, op: ir.Op, s: _Stack) -> None:
    (a, rhs), x, (side, uplo, *rest) = op.operands, op.result, s.modes
    order, sides = (s.rows, s.columns) if side == "L" else (s.columns, s.rows)
    pieces = max(sides // _SOLVED_TOGETHER, 1) if order * order * sides > 2**20 else 1
    size = -(-sides // (16 * pieces)) * 16 if pieces > 1 else sides
    pieces, itemsize = -(-sides // size), s.dtype.itemsize
    with s.items(s.count * pieces, round((order * order * size) ** (1 / 3)), False) as item:
        i, piece = e.unravel(item, [s.count, pieces])
        first = e.multiply(piece, size)
        count = e.minimum(size, e.subtract(sides, first))
        rows, columns = (order, count) if side == "L" else (count, order)
        corner = first if side == "L" else e.multiply(first, order)
        with e.loop(rows if pieces > 1 else 1) as row:
            start = e.add(corner, e.multiply(row, s.columns))
            nbytes = e.multiply(columns, itemsize * (1 if pieces > 1 else s.rows))
            e.copy(s.item(x, i, start), s.item(rhs, i, start), nbytes)
        modes, one = ("R" if side == "L" else "L", _SWAPPED[uplo], *rest), np.ones((), s.dtype)
        s.call(*modes, columns, rows, one, s.item(a, i), order, s.item(x, i, corner), s.columns)


def emit(e: Emitter, op: ir.Op) -> None:
    s, routine = _Stack(e, op), op.attrs["config"]["routine"]
    name, mode, lengths = {
        "potrf": ("cholesky", s.modes + "i", [s.rows]),
        "getrf": ("lu", "", [s.rows]),
        "trsm": ("solve_triangular", s.modes, [s.rows, s.columns, _static(op.operands[0])[-1]]),
    }[routine]
    if s.modes != "T" and small_matrices.suits(s.dtype, s.count, lengths):
        small_matrices.call(e, name, mode, s.count, lengths, [*op.operands, *op.results])
    elif routine != "trsm" and s.count:
        _factor(e, op, s)
    elif s.count * s.rows * s.columns:
        _solve(e, op, s)


def interpret(
    op: ir.Op, operands: Sequence[np.ndarray], types: Sequence[ir.Type]
) -> list[np.ndarray]:
    from scipy.linalg import blas, lapack

    routine, modes = op.attrs["config"]["routine"], op.attrs["config"]["modes"]
    results = [np.zeros(cast(tuple[int, ...], shape), dtype) for dtype, shape in types]
    library = blas if routine == "trsm" else lapack
    function = getattr(library, PREFIXES[results[0].dtype.name] + routine)
    for index in np.ndindex(results[0].shape[:-2]) if results[0].size else ():
        a, *others = (x[index] for x in operands)
        if routine == "potrf":
            found = function(a, lower=modes == "L")
        elif routine == "getrf":
            factors, pivots, info = function(a)
            found = factors, pivots + 1, info
        else:
            side, uplo, trans, diag = modes
            options = side == "R", uplo == "L", "NTC".index(trans), diag == "U"
            found = [function(1, a, *others, *options)]
        for result, part in zip(results, found, strict=True):
            result[index] = part
    return results
