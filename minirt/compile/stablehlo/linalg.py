"""Cholesky, LU and triangular solves, as StableHLO's operations and as JAX's LAPACK custom calls.

The results are in the order that jaxlib's handler of the same name gives them. JAX's other LAPACK
calls go to those handlers themselves.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from minirt.compile import ir
from minirt.compile.library.lapack import Argument, InOut, Out, call_lapack
from minirt.compile.stablehlo.nodes import Node, Rule, static

_Config: TypeAlias = Mapping[str, Any]
_INT = np.dtype(np.int32)
_INFO = Out(_INT, ())


class _Matrices:
    """A stack of m-by-n matrices that a routine is called for."""

    def __init__(self, b: ir.Builder, a: ir.Value) -> None:
        self.b, self.a, self.dtype = b, a, a.dtype
        *self.batch, self.m, self.n = static(a.shape)
        self.k, self.lead = min(self.m, self.n), max(self.m, 1)

    def call(self, routine: str, *arguments: Argument) -> list[ir.Value]:
        return call_lapack(self.b, routine, self.dtype, self.batch, arguments)


def _factor(x: _Matrices, uplo: str) -> Sequence[ir.Value]:
    return x.call("potrf", uplo, x.n, InOut(x.a), x.lead, _INFO)


def _potrf(node: Node, config: _Config) -> Sequence[ir.Value]:
    return _factor(_Matrices(node.b, node.operands[0]), chr(config["uplo"]))


def _getrf(node: Node, config: _Config) -> Sequence[ir.Value]:
    x = _Matrices(node.b, node.operands[0])
    return x.call("getrf", x.m, x.n, InOut(x.a), x.lead, Out(_INT, (x.k,)), _INFO)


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


TARGETS: dict[str, Callable[[Node, _Config], Sequence[ir.Value]]] = {
    f"lapack_{prefix}{name}_ffi": rule
    for name, rule in {"potrf": _potrf, "getrf": _getrf, "trsm": _trsm}.items()
    for prefix in "sdcz"
}


def _widened(node: Node) -> list[ir.Value]:
    return [node.b.convert(x, ir.widened(x.dtype)) for x in node.operands]


def _cholesky(node: Node) -> ir.Value:
    """The other triangle is zero, and a matrix that is not positive definite gives NaNs."""
    b, is_lower, rank = node.b, node.get("lower", False), len(node.shape)
    x = _Matrices(b, *_widened(node))
    factor, info = _factor(x, "L" if is_lower else "U")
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
