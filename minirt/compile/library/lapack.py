"""SciPy's LAPACK and BLAS: Cholesky, LU and triangular solves for stacks of constant shape, and
the calls on windows that `ir/blas_windows.py` builds.

Those read a row-major matrix as its transpose. Only LU needs real transpositions: for the others it
is enough to swap the triangles and sides.
"""

import contextlib
import ctypes
import math
from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.blas_windows import Argument
from minirt.compile.ir.costs import factorisation_cycles
from minirt.compile.library import small_matrices
from minirt.compile.llvm import parallel, symbols
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.numbers import Number, as_i64
from minirt.compile.llvm.registers import I32, VOID
from minirt.core.numpy_internals import capsule_pointer
from minirt.errors import CompileError

_PREFIXES = {"float32": "s", "float64": "d", "complex64": "c", "complex128": "z"}
_INT = np.dtype(np.int32)
_SWAPPED = {"L": "U", "U": "L"}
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


def needs_one_thread(cycles: int, *, is_alone: bool) -> bool:
    """Whether the library must be held to one thread. It starts none for a tiny matrix. One large
    factorisation gets them, although they spin long afterwards."""
    is_large = is_alone and cycles >= factorisation_cycles(768, 768)
    return cycles > factorisation_cycles(24, 24) and not is_large


def _routine(op: ir.Op) -> str:
    return symbol(_PREFIXES[op.results[0].dtype.name] + op.attrs["config"]["routine"])


def _emit_call(e: Emitter, op: ir.Op, *arguments: str | bytes | Number) -> None:
    """Fortran takes letters, constants and integers by their addresses too."""
    pointers = []
    for x in arguments:
        if isinstance(x, str | bytes):
            x = e.data(x.encode() if isinstance(x, str) else x)
        elif not as_i64(x).type.is_pointer:
            e.builder.store(e.builder.trunc(as_i64(x), I32), x := e.stack(I32))
        pointers.append(x)
    e.call(_routine(op), VOID, pointers)


def emit_on_windows(e: Emitter, op: ir.Op) -> None:
    values = [*op.results, *op.operands[len(op.results) :]]

    def argument(item: Argument) -> bytes | Number:
        if isinstance(item, tuple):
            x, offset = (values[number] for number in item)
            return e.at(e.pointer(x), e.scalars[offset], x.dtype)
        return item if isinstance(item, bytes) else e.scalars[values[item]]

    _emit_call(e, op, *map(argument, op.attrs["config"]["arguments"]))


def interpret_on_windows(op: ir.Op, operands: Sequence[np.ndarray], _: object) -> list[np.ndarray]:
    values = [np.array(x, order="C") for x in operands]

    def argument(item: Argument) -> np.ndarray:
        if isinstance(item, tuple):
            return values[item[0]].reshape(-1)[values[item[1]] :]
        return np.array(item) if isinstance(item, bytes) else values[item].astype(_INT)

    buffers = [argument(item) for item in op.attrs["config"]["arguments"]]
    signature = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(buffers))
    signature(symbols.resolve(_routine(op)) or 0)(*(buffer.ctypes.data for buffer in buffers))
    return values[: len(op.results)]


class _Stack:
    def __init__(self, e: Emitter, op: ir.Op) -> None:
        self._e = e
        *stack, self.rows, self.columns = _static(op.results[0])
        self.count, self.modes = math.prod(stack), op.attrs["config"]["modes"]
        self.dtype = op.results[0].dtype

    def item(self, x: ir.Value, index: Number, offset: Number = 0) -> llvm.Value:
        e, size = self._e, math.prod(_static(x)) // self.count
        return e.at(e.pointer(x), e.add(e.multiply(index, size), offset), x.dtype)

    @contextlib.contextmanager
    def items(self, count: int, order: int, may_thread: bool) -> Iterator[llvm.Value]:
        """A loop on idle cores, over work that takes about as long as a factorisation."""
        e, cycles = self._e, factorisation_cycles(order, order)
        size = cast(int, parallel.chunk_items(e, count, cycles))
        uses_blas = needs_one_thread(cycles, is_alone=may_thread and count == 1)
        with parallel.chunks(e, -(-count // size), uses_blas=uses_blas) as chunk:
            first = e.multiply(chunk, size)
            with e.loop(e.minimum(e.add(first, size), count), first) as index:
                yield index


def _factor(e: Emitter, op: ir.Op, s: _Stack) -> None:
    (a,), (factor, *integers) = op.operands, op.results
    with s.items(s.count, min(s.rows, s.columns), may_thread=True) as i:
        e.copy(s.item(factor, i), s.item(a, i), s.rows * s.columns * s.dtype.itemsize)
        leading = (s.columns, s.rows) if s.modes == "T" else (_SWAPPED[s.modes], s.rows)
        outputs = (s.item(x, i) for x in integers)
        _emit_call(e, op, *leading, s.item(factor, i), max(s.columns, 1), *outputs)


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
        modes, one = ("R" if side == "L" else "L", _SWAPPED[uplo], *rest), s.dtype.type(1).tobytes()
        matrices = s.item(a, i), order, s.item(x, i, corner), s.columns
        _emit_call(e, op, *modes, columns, rows, one, *matrices)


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
