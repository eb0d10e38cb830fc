"""Cholesky, LU and triangular solves, as StableHLO's operations and as JAX's LAPACK custom calls.

The results are in the order that jaxlib's handler of the same name gives them. JAX's other LAPACK
calls go to those handlers themselves.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from minirt.compile import ir
from minirt.compile.library import lapack
from minirt.compile.stablehlo.hlo_ops import HloOp, Rule

_Config: TypeAlias = Mapping[str, Any]
_INT = np.dtype(np.int32)


def _potrf(hlo: HloOp, config: _Config) -> Sequence[ir.Value]:
    """The other triangle stays as it was."""
    (a,), uplo = hlo.operands, chr(config["uplo"])
    factor, info = lapack.cholesky(hlo.b, a, uplo)
    return _in_triangle(hlo.b, uplo, factor, a), info


def _in_triangle(b: ir.Builder, uplo: str, inside: ir.Value, outside: ir.Value) -> ir.Value:
    row, column = (b.iota(_INT, inside.shape, inside.ndim - back) for back in (2, 1))
    return b.select(b.compare("GE" if uplo == "L" else "LE", row, column), inside, outside)


def _getrf(hlo: HloOp, config: _Config) -> Sequence[ir.Value]:
    return lapack.lu(hlo.b, hlo.operands[0])


def _trsm(hlo: HloOp, config: _Config) -> Sequence[ir.Value]:
    modes = "".join(chr(config[name]) for name in ("side", "uplo", "trans_x", "diag"))
    a, rhs, *factors = hlo.operands
    for factor in factors:
        rhs = hlo.b.elementwise("multiply", rhs, factor)
    return [lapack.solve_triangular(hlo.b, modes, a, rhs)]


TARGETS: dict[str, Callable[[HloOp, _Config], Sequence[ir.Value]]] = {
    f"lapack_{prefix}{name}_ffi": rule
    for name, rule in {"potrf": _potrf, "getrf": _getrf, "trsm": _trsm}.items()
    for prefix in "sdcz"
}


def _widened(hlo: HloOp) -> list[ir.Value]:
    return [hlo.b.convert(x, ir.widened(x.dtype)) for x in hlo.operands]


def _cholesky(hlo: HloOp) -> ir.Value:
    """The other triangle is zero, and a matrix that is not positive definite gives NaNs."""
    b, uplo, (a,) = hlo.b, "L" if hlo.get("lower", False) else "U", _widened(hlo)
    factor, info = lapack.cholesky(b, a, uplo)
    failed = b.broadcast_in_dim(
        b.compare("NE", info, b.constant(0, _INT)), a.shape, range(a.ndim - 2)
    )
    factor = b.select(failed, b.constant(np.nan, a.dtype), factor)
    return b.convert(_in_triangle(b, uplo, factor, b.constant(0, a.dtype)), hlo.dtype)


def _triangular_solve(hlo: HloOp) -> ir.Value:
    transpose = stablehlo.TransposeAttr(hlo["transpose_a"]).value
    modes = (
        "L" if hlo["left_side"] else "R",
        "L" if hlo["lower"] else "U",
        {"NO_TRANSPOSE": "N", "TRANSPOSE": "T", "ADJOINT": "C"}[transpose],
        "U" if hlo["unit_diagonal"] else "N",
    )
    return hlo.b.convert(lapack.solve_triangular(hlo.b, "".join(modes), *_widened(hlo)), hlo.dtype)


RULES: dict[str, Rule] = {"cholesky": _cholesky, "triangular_solve": _triangular_solve}
