"""Stacks of matrices, in lanes and through LAPACK, against NumPy's and SciPy's."""

import itertools

import numpy as np
import pytest
import scipy.linalg
from ir_running import assert_same, build, run

from minirt.compile import ir
from minirt.compile.ir.interpreter import interpret
from minirt.compile.library import lapack
from minirt.core.numpy_internals import LINALG_LOOPS

RNG = np.random.default_rng(4)


def definite(count, n, dtype=float):
    x = RNG.standard_normal((count, n, n)) + (np.dtype(dtype).kind == "c") * 1j
    x = x @ x.conj().mT / n + np.eye(n)
    return (x if np.dtype(dtype).kind == "c" else x.real).astype(dtype)


def test_numpys_loops_on_tiny_matrices(client):
    def everything(b, a, rhs, spd):
        def loop(name, operands, *types):
            return b.ufunc(f"{LINALG_LOOPS}.{name}", operands, types)

        number = ir.Type(a.dtype, a.shape[:1])
        return [
            *loop("solve", [a, rhs], rhs.type),
            *loop("inv", [a], a.type),
            *loop("det", [a], number),
            *loop("slogdet", [a], number, number),
            *loop("cholesky_lo", [spd], a.type),
            *loop("cholesky_up", [spd], a.type),
            b.dot_general(a, rhs, ([2], [1]), ([0], [0])),
        ]

    function = build(everything, *[np.ones((1, 1, 1))] * 3, dynamic=True)
    for count, n, r in [(5, 1, 1), (37, 2, 3), (3001, 3, 1), (9, 7, 16), (8, 16, 2), (6, 17, 2)]:
        a, rhs = RNG.permuted(definite(count, n), axis=0)[:, ::-1], RNG.normal(size=(count, n, r))
        spd = definite(count, n)
        a[1, :, -1], spd[2, -1, -1], a[3, 0, 0] = 0, -1, np.nan
        expected = interpret(function, [a, rhs, spd])
        found = run(client, function, a, rhs, spd)
        assert np.isnan(found[0][[1, 3]]).all()
        assert np.isnan(found[2][3])
        assert_same(*([np.delete(x, 3, 0) for x in each] for each in (found, expected)), 1e-8)


@pytest.mark.parametrize(
    ("dtype", "count", "n", "r"),
    [("f4", 21, 5, 3), ("f8", 9, 16, 16), ("f8", 1, 120, 333), ("c8", 3, 6, 2), ("f8", 40, 30, 1)],
)
def test_factorisations_and_triangular_solves(client, dtype, count, n, r):
    modes = ["".join(letters) for letters in itertools.product("LR", "LU", "NC", "NU")]

    def everything(b, spd, a, wide, rhs, rhs_on_left):
        solved = [
            lapack.solve_triangular(b, mode, spd, rhs if mode[0] == "L" else rhs_on_left)
            for mode in modes
        ]
        lower, upper = (lapack.cholesky(b, spd, uplo) for uplo in "LU")
        return [lower[0], upper[0], *lapack.lu(b, a), *lapack.lu(b, wide), lower[1], *solved]

    spd = definite(count, n, dtype)
    rhs = RNG.standard_normal((count, n, r)).astype(dtype)
    arguments = [spd, spd[:, ::-1], rhs.mT, rhs, rhs.mT]
    lower, upper, *rest = run(client, build(everything, *arguments), *arguments)
    factor, getrf = np.linalg.cholesky(spd), scipy.linalg.get_lapack_funcs("getrf", [spd])
    expected = [factor, factor.conj().mT]
    for stack in arguments[1:3]:
        factors, pivots, info = zip(*map(getrf, stack), strict=True)
        expected += np.array(factors), np.int32(pivots) + 1, np.int32(info)
    expected.append(np.zeros(count, np.int32))
    for side, uplo, trans, diag in modes:
        a = np.tril(spd) if uplo == "L" else np.triu(spd)
        a = np.where(np.eye(n) * (diag == "U"), 1, a.conj().mT if trans == "C" else a)
        expected.append(np.linalg.solve(a, rhs) if side == "L" else np.linalg.solve(a.mT, rhs).mT)
    assert_same([np.tril(lower), np.triu(upper), *rest], expected, 1e3 * np.finfo(dtype).eps)


def test_info_names_the_first_bad_pivot(client):
    a = definite(6, 4)
    a[2, 1], a[2, :, 1] = 0, 0
    function = build(lambda b, a: [lapack.cholesky(b, a, "L")[1], lapack.lu(b, a)[2]], a)
    assert np.array(run(client, function, a)).tolist() == [[0, 0, 2, 0, 0, 0]] * 2


def test_a_determinant_survives_factors_that_overflow_together(client):
    a = np.array([np.diag(d) for d in itertools.permutations([1e200, 1e200, -1e-200, 3e-200])])
    types = [ir.Type(a.dtype, a.shape[:1])]
    function = build(lambda b, a: b.ufunc(f"{LINALG_LOOPS}.det", [a], types), a)
    np.testing.assert_allclose(run(client, function, a)[0], -3, rtol=1e-12)
