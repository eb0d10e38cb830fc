"""Factorisations, and what is solved with them."""

from __future__ import annotations

import operator
from typing import NamedTuple

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.errors import InvalidArgumentError
from minirt.numpy import reductions
from minirt.numpy.arguments import Operand, choice, real_dtype
from minirt.numpy.dispatch import public
from minirt.numpy.elementwise import conjugate
from minirt.numpy.fallback import NotBuiltError
from minirt.numpy.linalg import distributed, lapack
from minirt.numpy.linalg.lapack import call, check_success, doubled, is_tall, matrices, narrowed
from minirt.numpy.products import matmul
from minirt.numpy.shapes import matrix_transpose
from minirt.tracing import Tracer

_EIG_IS_ALWAYS_COMPLEX = np.lib.NumpyVersion(np.__version__) >= "2.5.0"


class EigResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class EighResult(NamedTuple):
    eigenvalues: Array
    eigenvectors: Array


class QRResult(NamedTuple):
    Q: Array
    R: Array


class SlogdetResult(NamedTuple):
    sign: Array
    logabsdet: Array


class SVDResult(NamedTuple):
    U: Array
    S: Array
    Vh: Array


def _adjoint(x: Tracer) -> Tracer:
    return conjugate(matrix_transpose(x))


@public("x")
def cholesky(x: Tracer, /, *, upper: bool = False) -> Tracer:
    """The triangle `L` with `L @ L.conj().T == x`, for a positive definite `x`. A large matrix
    stays sharded, and so does a stack."""
    x = matrices(x, square=True)
    if distributed.suits(x):
        return narrowed(distributed.cholesky(x.T).T if upper else distributed.cholesky(x), x)
    name = "cholesky_up" if upper else "cholesky_lo"
    (factor,) = call(name, [x], (doubled(x).dtype, x.shape[-2:]))
    check_success(factor, "The matrix is not positive definite.", x)
    return narrowed(factor, x)


@public("x")
def det(x: Tracer, /) -> Tracer:
    """The determinant. A large matrix is not gathered, and a stack stays sharded."""
    x = matrices(x, square=True)
    if distributed.suits(x):
        sign, logarithm = distributed.slogdet(x)
        return narrowed(sign * tr.elementwise(np.exp, logarithm), x)
    return narrowed(call("det", [x], (doubled(x).dtype, ()))[0], x)


@public("x")
def slogdet(x: Tracer, /) -> SlogdetResult:
    """The sign of `det`, and the logarithm of its magnitude, which does not overflow."""
    x = matrices(x, square=True)
    results = (doubled(x).dtype, ()), (np.float64, ())
    parts = distributed.slogdet(x) if distributed.suits(x) else call("slogdet", [x], *results)
    return SlogdetResult(*(narrowed(part, x) for part in parts))


@public("x")
def inv(x: Tracer, /) -> Tracer:
    """The inverse. A large matrix stays sharded, and so does a stack."""
    x = matrices(x, square=True)
    if distributed.suits(x):
        return narrowed(distributed.solve(x, None), x)
    (inverse,) = call("inv", [x], (doubled(x).dtype, x.shape[-2:]))
    check_success(inverse, "Singular matrix", x)
    return narrowed(inverse, x)


def _in_one_dtype(a: Tracer, b: Tracer) -> tuple[Tracer, Tracer]:
    if a.shape[-2] != b.shape[-2]:
        raise np.linalg.LinAlgError(f"A matrix of shape {a.shape} needs {a.shape[-2]} rows in b.")
    dtype = tr.result_type(a, b)
    return tr.convert(a, dtype), tr.convert(b, dtype)


@public("x1", "x2")
def solve(x1: Tracer, x2: Tracer, /) -> Tracer:
    """The `x` with `x1 @ x == x2`. A large `x1` is not gathered, and then `x` is sharded as `x2`
    is. A stack stays sharded."""
    if x2.ndim == 1:
        return solve(x1, x2[:, None])[..., 0]
    a, b = _in_one_dtype(matrices(x1, square=True), matrices(x2))
    if distributed.suits(a) and b.ndim == 2:
        return narrowed(distributed.solve(a, b), a)
    (solution,) = call("solve", [a, b], (doubled(a).dtype, b.shape[-2:]))
    check_success(solution, "Singular matrix", a, b)
    return narrowed(solution, a)


def _symmetric(loop: str, x: Tracer, triangle: str) -> list[Tracer]:
    choice("UPLO", triangle.upper(), "LU")
    x = matrices(x, square=True)
    results = [(np.float64, x.shape[-1:]), (doubled(x).dtype, x.shape[-2:])][: 1 + (loop == "eigh")]
    parts = call(loop + ("_lo" if triangle.upper() == "L" else "_up"), [x], *results)
    check_success(parts[0], "The eigenvalues did not converge.", x)
    return [narrowed(part, x) for part in parts]


@public("x")
def eigh(x: Tracer, /, UPLO: str = "L") -> EighResult:
    """Rising eigenvalues, and eigenvectors in columns, of a Hermitian matrix, from its triangle
    `UPLO`. Each device gathers the matrix; a stack stays sharded."""
    return EighResult(*_symmetric("eigh", x, UPLO))


@public("x")
def eigvalsh(x: Tracer, /, UPLO: str = "L") -> Tracer:
    """The eigenvalues of `eigh` alone."""
    return _symmetric("eigvalsh", x, UPLO)[0]


@tr.operation("x")
def _general(loop: str, x: Tracer) -> list[Tracer]:
    x = matrices(x, square=True)
    is_finite = tr.elementwise(np.isfinite, x)
    tr.check(is_finite, np.linalg.LinAlgError, "The matrix must not hold infinities or NaNs.")
    shapes = [x.shape[-1:], x.shape[-2:]][: 1 + (loop == "eig")]
    safe = tr.where(is_finite, x, 0)  # LAPACK prints a complaint about the others.
    parts = call(loop, [safe], *((np.complex128, shape) for shape in shapes))
    check_success(parts[0], "The eigenvalues did not converge.")
    return [narrowed(part, x) for part in parts]


def _real_if_possible(x: Operand, parts: list[Array]) -> list[Array]:
    """As in NumPy before 2.5, but not in a trace, where a dtype cannot depend on values."""
    if _EIG_IS_ALWAYS_COMPLEX or tr.is_tracing() or np.iscomplexobj(x):
        return parts
    return parts if reductions.any(parts[0].imag) else [part.real for part in parts]


@public()
def eig(x: Operand, /) -> EigResult:
    """Eigenvalues, and eigenvectors in columns. Each device gathers the matrix; a stack stays
    sharded. Under `jit` they are always complex."""
    return EigResult(*_real_if_possible(x, _general("eig", x)))


@public()
def eigvals(x: Operand, /) -> Array:
    """The eigenvalues of `eig` alone."""
    return _real_if_possible(x, _general("eigvals", x))[0]


@public("x")
def qr(x: Tracer, /, mode: str = "reduced") -> QRResult | Tracer:
    """Orthonormal columns `Q` and a triangle `R` with `Q @ R == x`.

    A tall matrix that is sharded by rows stays so: devices exchange small triangles, and columns
    may have other signs than NumPy's. Any other matrix is gathered.
    """
    if mode in ("raw", "full", "economic"):
        raise NotBuiltError(f"mode={mode!r}")
    choice("mode", mode, ("reduced", "complete", "r"))
    x = matrices(x)
    r, *q = (narrowed(part, x) for part in lapack.qr(x, mode))
    return QRResult(q[0], r) if q else r


def _completed(x: Tracer) -> Tracer:
    """The Hermitian matrix with the lower triangle of `x`, which is all that NumPy reads."""
    x = matrices(x, square=True)
    return tr.where(
        tr.iota(x.partition, x.ndim - 2) >= tr.iota(x.partition, x.ndim - 1), x, _adjoint(x)
    )


def _is_wide(x: Tracer) -> bool:
    return x.ndim == 2 and is_tall(x.T)


def _svd(x: Tracer, full: bool) -> tuple[Tracer, ...]:
    """In double precision."""
    if is_tall(x) and not full:
        r, q = lapack.qr(x, "reduced")
        u, s, vh = _svd(r, False)
        return matmul(q, u), s, vh
    if _is_wide(x) and not full:
        u, s, vh = _svd(x.T, False)
        return vh.T, s, u.T
    (m, n), dtype = x.shape[-2:], doubled(x).dtype
    k = min(m, n)
    shapes = ((m, m), (n, n)) if full else ((m, k), (k, n))
    results = (dtype, shapes[0]), (np.float64, (k,)), (dtype, shapes[1])
    parts = call("svd_f" if full else "svd_s", [x], *results)
    check_success(parts[1], "SVD did not converge")
    return parts


@public("x")
def svd(
    x: Tracer, /, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> SVDResult | Tracer:
    """`U`, falling singular values `S`, and `Vh`, with `U * S @ Vh == x`.

    With `full_matrices=False`, a matrix that is sharded along its longer axis stays so, as in `qr`.
    Any other is gathered.
    """
    if not compute_uv:
        return svdvals(_completed(x) if hermitian else x)
    x = _completed(x) if hermitian else matrices(x)
    return SVDResult(*(narrowed(part, x) for part in _svd(x, full_matrices)))


@public("x")
def svdvals(x: Tracer, /) -> Tracer:
    """The singular values, falling. A matrix that is sharded along its longer axis is not
    gathered."""
    x = small = matrices(x)
    if is_tall(x) or _is_wide(x):
        (small,) = lapack.qr(x if is_tall(x) else x.T, "r")
    (values,) = call("svd", [small], (np.float64, (min(x.shape[-2:]),)))
    check_success(values, "SVD did not converge")
    return narrowed(values, x)


def _significant(values: Tracer, rtol: Operand) -> Tracer:
    """Which singular values, which fall, exceed `rtol` times the first."""
    return values > tr.lift(rtol)[..., None] * values[..., :1]


def _rounding_level(x: Tracer) -> float:
    return max(x.shape[-2:]) * float(np.finfo(x.dtype).eps)


@public("x", "tol", "rtol")
def matrix_rank(
    x: Tracer, /, tol: Operand = None, hermitian: bool = False, *, rtol: Operand = None
) -> Tracer:
    """The number of `svdvals` above `tol`, or above `rtol` times the largest."""
    if tol is not None and rtol is not None:
        raise InvalidArgumentError("matrix_rank takes tol or rtol, but not both.")
    if x.ndim < 2:
        return tr.convert(reductions.any(x), np.int64)
    values = svdvals(x := _completed(x) if hermitian else matrices(x))
    if tol is not None:
        return reductions.sum(values > tol[..., None], -1)
    return reductions.sum(_significant(values, _rounding_level(x) if rtol is None else rtol), -1)


@public("x", "rcond", "rtol")
def pinv(
    x: Tracer, /, rcond: Operand = None, hermitian: bool = False, *, rtol: Operand = 1e-15
) -> Tracer:
    """The pseudoinverse, from `svd`. Singular values up to `rtol` times the largest count as 0."""
    x = _completed(x) if hermitian else matrices(x)
    rtol = rcond if rcond is not None else _rounding_level(x) if rtol is None else rtol
    u, s, vh = _svd(x, False)
    scales = tr.where(_significant(s, rtol), 1 / s, 0)
    return narrowed(matmul(_adjoint(vh) * scales[..., None, :], _adjoint(u)), x)


@tr.operation("a", "b")
def _least_squares(a: Tracer, b: Tracer, rcond: float | None) -> tuple[Tracer, ...]:
    if a.ndim != 2 or b.ndim not in (1, 2):
        raise np.linalg.LinAlgError(f"lstsq cannot take shapes {a.shape} and {b.shape}.")
    a, sides = _in_one_dtype(matrices(a), matrices(b if b.ndim == 2 else b[:, None]))
    small, sides, (m, n) = doubled(a), doubled(sides), a.shape
    if is_tall(a):  # Q keeps lengths, so the triangle of [a, b] poses the same problem.
        both = tr.concatenate([tr.replicate(x, [1]) for x in (small, sides)], 1)
        (r,) = lapack.qr(both, "r")
        small, sides = r[:, :n], r[:, n:]
    u, s, vh = _svd(small, False)
    eps = float(np.finfo(np.float64).eps)
    kept = _significant(s, eps * max(m, n) if rcond is None else eps / 2 if rcond < 0 else rcond)
    x = matmul(_adjoint(vh), tr.where(kept, 1 / s, 0)[:, None] * matmul(_adjoint(u), sides))
    residuals = reductions.sum(reductions.squared_magnitude(sides - matmul(small, x)), 0)
    return (
        narrowed(x if b.ndim == 2 else x[:, 0], a),
        tr.convert(residuals if m > n else residuals[:0], real_dtype(a.dtype)),
        reductions.sum(kept, dtype=np.int32),
        narrowed(s, a),
    )


@public()
def lstsq(a: Operand, b: Operand, rcond: float | None = None) -> tuple[Array, ...]:
    """The shortest `x` that minimises `norm(b - a @ x)`, the residuals, the rank and the singular
    values.

    A tall `a` that is sharded by rows is not gathered. As in NumPy, there are no residuals if the
    rank falls short; under `jit` there still are.
    """
    x, residuals, rank, s = _least_squares(a, b, rcond)
    return x, residuals if tr.is_tracing() or int(rank) == len(x) else residuals[:0], rank, s


@public("x")
def matrix_power(x: Tracer, n: int, /) -> Tracer:
    """`x` to the integer power `n`, by repeated squaring."""
    matrices(x, square=True)
    if operator.index(n) == 0:
        row, column = (tr.iota(x.partition, x.ndim - back) for back in (2, 1))
        return tr.convert(row == column, x.dtype)
    base = result = inv(x) if n < 0 else x
    for bit in f"{abs(n):b}"[1:]:
        result = matmul(result, result)
        result = matmul(result, base) if bit == "1" else result
    return result
