"""JAX's LAPACK custom calls, and StableHLO's two factorisations, as calls of SciPy's LAPACK.

Each function here spells out one routine's Fortran arguments. The results are in the order that
jaxlib's handler of the same name gives them.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from minirt.compile import ir
from minirt.compile.library.lapack import Argument, InOut, Out, Work, call_lapack
from minirt.compile.stablehlo.nodes import Node, Rule, static

_Config: TypeAlias = Mapping[str, Any]
_Arguments: TypeAlias = tuple[Argument, ...]
_INT = np.dtype(np.int32)
_INFO = Out(_INT, ())
_BLOCK = 64
"""At least the block size of any routine. Workspaces this wide let it take its fastest path."""


class _Matrices:
    """A stack of m-by-n matrices that a routine is called for."""

    def __init__(self, b: ir.Builder, a: ir.Value) -> None:
        self.b, self.a, self.dtype = b, a, a.dtype
        *self.batch, self.m, self.n = static(a.shape)
        self.k, self.lead = min(self.m, self.n), max(self.m, 1)
        self.is_complex = a.dtype.kind == "c"
        self.real = np.finfo(a.dtype).dtype

    def call(self, routine: str, *arguments: Argument) -> list[ir.Value]:
        return call_lapack(self.b, routine, self.dtype, self.batch, arguments)

    def work(self, least: int = 0) -> tuple[Work, int]:
        """The arguments `work` and `lwork`."""
        count = least + _BLOCK * (self.m + self.n + _BLOCK + 2)
        return Work(self.dtype, count), count

    def real_work(self, count: int) -> tuple[Work, ...]:
        """The argument `rwork`, which only the complex routines have."""
        return (Work(self.real, count),) if self.is_complex else ()

    def eigenvalues(self) -> list[Out]:
        """The argument `w`, or `wr` and `wi`."""
        return [Out(self.dtype, (self.n,))] * (1 if self.is_complex else 2)

    def call_if_finite(self, routine: str, *arguments: Argument) -> list[ir.Value]:
        """The iterative routines print an error or never end if a matrix has a NaN or an
        infinity. They get zeros in its place, and its `info` says that it was refused."""
        b, rank = self.b, len(self.batch)
        difference = b.elementwise("subtract", self.a, self.a)
        is_finite = b.compare("EQ", difference, difference)
        (ok,) = b.reduce([is_finite], [b.constant(True)], [rank, rank + 1], "and")
        kept = b.broadcast_in_dim(ok, self.a.shape, range(rank))
        safe = InOut(b.select(kept, self.a, b.constant(0, self.dtype)))
        *results, info = self.call(routine, *(safe if x is self.a else x for x in arguments))
        return [*results, b.select(ok, info, b.constant(-4, _INT))]


_Routine: TypeAlias = Callable[[_Matrices, Node, _Config], Sequence[ir.Value]]


def _potrf(x: _Matrices, node: Node, config: _Config) -> Sequence[ir.Value]:
    return x.call("potrf", chr(config["uplo"]), x.n, InOut(x.a), x.lead, _INFO)


def _getrf(x: _Matrices, node: Node, config: _Config) -> Sequence[ir.Value]:
    return x.call("getrf", x.m, x.n, InOut(x.a), x.lead, Out(_INT, (x.k,)), _INFO)


def _geqrf(x: _Matrices, node: Node, config: _Config) -> Sequence[ir.Value]:
    tau = Out(x.dtype, (x.k,))
    return x.call("geqrf", x.m, x.n, InOut(x.a), x.lead, tau, *x.work(), _INFO)[:-1]


def _geqp3(x: _Matrices, node: Node, config: _Config) -> Sequence[ir.Value]:
    arrays = InOut(x.a), x.lead, InOut(node.operands[1]), Out(x.dtype, (x.k,))
    return x.call("geqp3", x.m, x.n, *arrays, *x.work(), *x.real_work(2 * x.n), _INFO)[:-1]


def _orgqr(x: _Matrices, node: Node, config: _Config) -> Sequence[ir.Value]:
    tau, routine = node.operands[1], "ungqr" if x.is_complex else "orgqr"
    count = static(tau.shape)[-1]
    return x.call(routine, x.m, x.n, count, InOut(x.a), x.lead, tau, *x.work(), _INFO)[:-1]


def _ormqr(x: _Matrices, node: Node, config: _Config) -> Sequence[ir.Value]:
    _, tau, c = node.operands
    other = _Matrices(x.b, c)
    routine, adjoint = ("unmqr", "C") if x.is_complex else ("ormqr", "T")
    modes = "L" if config["left"] else "R", adjoint if config["transpose"] else "N"
    arrays = InOut(x.a), x.lead, tau, InOut(c), other.lead  # it writes to `a`, and restores it
    sizes = other.m, other.n, static(tau.shape)[-1]
    return x.call(routine, *modes, *sizes, *arrays, *other.work(), _INFO)[1:2]


def _syevd(x: _Matrices, node: Node, config: _Config) -> Sequence[ir.Value]:
    floats, integers = 1 + 6 * x.n + 2 * x.n**2, 3 + 5 * x.n
    modes = chr(config["mode"]), chr(config["uplo"])
    arrays = InOut(x.a), x.lead, Out(x.real, (x.n,))
    work: _Arguments = x.work(floats)
    if x.is_complex:
        work += (Work(x.real, floats), floats)
    work += (Work(_INT, integers), integers)
    return x.call("heevd" if x.is_complex else "syevd", *modes, x.n, *arrays, *work, _INFO)


def _complex_vectors(b: ir.Builder, imaginary_parts: ir.Value, packed: ir.Value) -> ir.Value:
    """LAPACK packs a conjugate pair of eigenvectors as two columns: real and imaginary part."""
    zero, last = b.constant(0, packed.dtype), packed.ndim - 1
    following, previous = (
        b.pad(packed, zero, (*(0,) * last, -step), (*(0,) * last, step)) for step in (1, -1)
    )
    sign = b.broadcast_in_dim(imaginary_parts, packed.shape, (*range(last - 1), last))
    is_first, is_second = b.compare("GT", sign, zero), b.compare("LT", sign, zero)
    imag = b.select(is_first, following, b.select(is_second, b.elementwise("negate", packed), zero))
    return b.elementwise("complex", b.select(is_second, previous, packed), imag)


def _geev(x: _Matrices, node: Node, config: _Config) -> Sequence[ir.Value]:
    modes = chr(config["compute_left"]), chr(config["compute_right"])
    vectors = Out(x.dtype, (x.n, x.n)), x.lead
    arrays: _Arguments = x.a, x.lead, *x.eigenvalues(), *vectors, *vectors
    work: _Arguments = *x.work(), *x.real_work(2 * x.n)
    _, *values, left, right, info = x.call_if_finite("geev", *modes, x.n, *arrays, *work, _INFO)
    if not x.is_complex:
        left, right = (_complex_vectors(x.b, values[1], packed) for packed in (left, right))
    return [*values, left, right, info]


def _gees(x: _Matrices, node: Node, config: _Config) -> Sequence[ir.Value]:
    unused = Work(_INT, x.n)  # for `select` and `bwork`: JAX never has the eigenvalues sorted
    modes = chr(config["mode"]), "N", unused
    outputs: _Arguments = Out(_INT, ()), *x.eigenvalues(), Out(x.dtype, (x.n, x.n)), x.lead
    work: _Arguments = *x.work(), *x.real_work(x.n), unused
    results = x.call_if_finite("gees", *modes, x.n, x.a, x.lead, *outputs, *work, _INFO)
    form, selected, *values, vectors, info = results
    return [form, vectors, *values, selected, info]


def _singular_arrays(x: _Matrices, node: Node) -> _Arguments:
    u, vt = (static(type.shape)[-2:] for type in node.types[2:4])
    factors = Out(x.dtype, u), x.lead, Out(x.dtype, vt), max(vt[0], 1)
    return x.m, x.n, x.a, x.lead, Out(x.real, (x.k,)), *factors


def _gesdd(x: _Matrices, node: Node, config: _Config) -> Sequence[ir.Value]:
    mode = chr(config["mode"])
    square = 0 if mode == "N" else x.k
    real_work = x.real_work(7 * x.k + square * (5 * x.k + 2 * max(x.m, x.n)))
    work: _Arguments = *x.work(4 * square**2 + _BLOCK * x.k), *real_work, Work(_INT, 8 * x.k)
    return x.call_if_finite("gesdd", mode, *_singular_arrays(x, node), *work, _INFO)


def _gesvd(x: _Matrices, node: Node, config: _Config) -> Sequence[ir.Value]:
    mode = chr(config["mode"])
    work: _Arguments = *x.work(x.k**2), *x.real_work(5 * x.k)
    return x.call_if_finite("gesvd", mode, mode, *_singular_arrays(x, node), *work, _INFO)


def _gehrd(x: _Matrices, node: Node, config: _Config) -> Sequence[ir.Value]:
    arrays = InOut(x.a), x.lead, Out(x.dtype, (max(x.n - 1, 0),))
    return x.call("gehrd", x.n, config["low"], config["high"], *arrays, *x.work(), _INFO)


def _sytrd(x: _Matrices, node: Node, config: _Config) -> Sequence[ir.Value]:
    routine, shorter = "hetrd" if x.is_complex else "sytrd", (max(x.n - 1, 0),)
    outputs = Out(x.real, (x.n,)), Out(x.real, shorter), Out(x.dtype, shorter)
    return x.call(routine, chr(config["uplo"]), x.n, InOut(x.a), x.lead, *outputs, *x.work(), _INFO)


def _solve_triangular(b: ir.Builder, modes: str, a: ir.Value, rhs: ir.Value) -> ir.Value:
    """`modes` are the letters for side, uplo, trans and diag."""
    x, one = _Matrices(b, rhs), np.ones((), rhs.dtype)
    return x.call("trsm", *modes, x.m, x.n, one, a, _Matrices(b, a).lead, InOut(rhs), x.lead)[0]


def _trsm(node: Node, config: _Config) -> Sequence[ir.Value]:
    modes = "".join(chr(config[name]) for name in ("side", "uplo", "trans_x", "diag"))
    a, rhs, *factors = node.operands
    for factor in factors:
        rhs = node.b.elementwise("multiply", rhs, factor)
    return [_solve_triangular(node.b, modes, a, rhs)]


def _diagonals(node: Node) -> list[InOut]:
    """JAX's lower diagonal starts with an unused element, and LAPACK's does not."""
    b, (below, diagonal, above, _) = node.b, node.operands
    zeros = (0,) * (below.ndim - 1)
    shifted = b.pad(below, b.constant(0, below.dtype), (*zeros, -1), (*zeros, 1))
    return [InOut(shifted), InOut(diagonal), InOut(above)]


def _gtsv(node: Node, config: _Config) -> Sequence[ir.Value]:
    x = _Matrices(node.b, node.operands[-1])
    return x.call("gtsv", x.m, x.n, *_diagonals(node), InOut(x.a), x.lead, _INFO)


def _perturbed_gtsv(node: Node, config: _Config) -> Sequence[ir.Value]:
    """A pivot below eps * max |U| is raised to that, so that a singular system has a solution."""
    b, x = node.b, _Matrices(node.b, node.operands[-1])
    outputs = Out(x.dtype, (x.m,)), Out(_INT, (x.m,)), _INFO
    lower, pivots, first, second, swaps, _ = x.call("gttrf", x.m, *_diagonals(node), *outputs)
    sizes, info = [b.elementwise("abs", u) for u in (pivots, first, second)], np.finfo(x.real)
    rank = len(x.batch)
    (largest,) = b.reduce(
        [b.concatenate(sizes, rank)], [b.constant(info.tiny / info.eps)], [rank], "maximum"
    )
    least = b.elementwise("multiply", largest, b.constant(info.eps))
    least = b.broadcast_in_dim(least, pivots.shape, range(rank))
    pivots = b.select(b.compare("LT", sizes[0], least), b.convert(least, x.dtype), pivots)
    factors = lower, pivots, first, second, swaps
    return x.call("gttrs", "N", x.m, x.n, *factors, InOut(x.a), x.lead, _INFO)[:1]


def _on_first_operand(routine: _Routine, node: Node, config: _Config) -> Sequence[ir.Value]:
    return routine(_Matrices(node.b, node.operands[0]), node, config)


_ROUTINES: dict[str, _Routine] = {
    "potrf": _potrf,
    "getrf": _getrf,
    "geqrf": _geqrf,
    "geqp3": _geqp3,
    "orgqr ungqr": _orgqr,
    "ormqr unmqr": _ormqr,
    "syevd heevd": _syevd,
    "sytrd hetrd": _sytrd,
    "geev": _geev,
    "gees": _gees,
    "gesdd": _gesdd,
    "gesvd": _gesvd,
    "gehrd": _gehrd,
}
TARGETS: dict[str, Callable[[Node, _Config], Sequence[ir.Value]]] = {
    "tridiagonal_solve_perturbed_ffi": _perturbed_gtsv,
    **{f"lapack_{prefix}trsm_ffi": _trsm for prefix in "sdcz"},
    **{f"lapack_{prefix}gtsv_ffi": _gtsv for prefix in "sdcz"},
    **{
        f"lapack_{prefix}{name}_ffi": functools.partial(_on_first_operand, routine)
        for names, routine in _ROUTINES.items()
        for name in names.split()
        for prefix in "sdcz"
    },
}


def _widened(node: Node) -> list[ir.Value]:
    return [node.b.convert(x, ir.widened(x.dtype)) for x in node.operands]


def _cholesky(node: Node) -> ir.Value:
    """The other triangle is zero, and a matrix that is not positive definite gives NaNs."""
    b, is_lower, rank = node.b, node.get("lower", False), len(node.shape)
    x = _Matrices(b, *_widened(node))
    factor, info = _potrf(x, node, {"uplo": ord("L" if is_lower else "U")})
    failed = b.compare("NE", info, b.constant(0, _INT))
    failed = b.broadcast_in_dim(failed, node.shape, range(rank - 2))
    factor = b.select(failed, b.constant(np.nan, x.dtype), factor)
    row, column = (b.iota(ir.INDEX, node.shape, axis) for axis in (rank - 2, rank - 1))
    is_kept = b.compare("GE" if is_lower else "LE", row, column)
    return b.convert(b.select(is_kept, factor, b.constant(0, x.dtype)), node.dtype)


def _triangular_solve(node: Node) -> ir.Value:
    transpose = stablehlo.TransposeAttr(node["transpose_a"]).value
    modes = (
        "L" if node["left_side"] else "R",
        "L" if node["lower"] else "U",
        {"NO_TRANSPOSE": "N", "TRANSPOSE": "T", "ADJOINT": "C"}[transpose],
        "U" if node["unit_diagonal"] else "N",
    )
    return node.b.convert(_solve_triangular(node.b, "".join(modes), *_widened(node)), node.dtype)


RULES: dict[str, Rule] = {"cholesky": _cholesky, "triangular_solve": _triangular_solve}
