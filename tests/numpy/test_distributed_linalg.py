"""Factorisations and products of matrices that stay sharded."""

import functools

import numpy as np
import pytest
from numpy.linalg import LinAlgError, norm
from numpy.testing import assert_allclose, assert_array_equal

import minirt as mrt
import minirt.numpy as mnp
from minirt import P
from minirt.tracing.rules import resharding, summa

N = 261
SPECS = [P("x"), P(None, ("y", "x")), P("x", "y")]


@pytest.fixture(autouse=True)
def mesh():
    with mrt.set_mesh(mrt.make_mesh((3, 2), ("x", "y"))):
        yield


def normal(*shape, dtype=float):
    real, imag = np.random.default_rng(shape).normal(size=(2, *shape))
    return (real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


@functools.cache
def conditioned(n, condition):
    """A general matrix and a positive definite one."""
    u, v = np.linalg.qr(normal(2, n, n)).Q
    sizes = np.geomspace(1, 1 / condition, n)
    return u * sizes @ v, u * sizes @ u.T


@pytest.mark.parametrize(
    ("spec", "dtype"), [*zip(SPECS, ["f8", "c16", "f4"], strict=True)], ids=str
)
def test_results_are_numpys_and_stay_sharded(spec, dtype):
    a = normal(N, N, dtype=dtype) / 10
    definite, x = a @ a.conj().T + np.eye(N, dtype=dtype), mnp.asarray(a, device=spec)
    lower, upper = (mnp.asarray(keep(definite), device=spec) for keep in (np.tril, np.triu))
    for found, expected in [
        (mnp.linalg.cholesky(lower), np.linalg.cholesky(definite)),
        (mnp.linalg.cholesky(upper, upper=True), np.linalg.cholesky(definite, upper=True)),
        (mnp.linalg.inv(x), np.linalg.inv(a)),
        (mnp.linalg.solve(x, x[:, :40] + 1), np.linalg.solve(a, a[:, :40] + 1)),
    ]:
        assert (found.sharding.spec, found.dtype) == (spec, dtype)
        assert_allclose(found, expected, atol=1e-4 if dtype == "f4" else 1e-9)
    assert_allclose(mnp.linalg.solve(x, a[0]), np.linalg.solve(a, a[0]), rtol=1e-6)
    assert_allclose(mnp.linalg.slogdet(x), np.linalg.slogdet(a), rtol=1e-6)
    assert_allclose(mnp.linalg.det(x), np.linalg.det(a), rtol=1e-6)


def test_failures_are_numpys():
    a = normal(N, N)
    a[:, 200] = 0
    x = mnp.asarray(a, device=P("x"))
    assert (*mnp.linalg.slogdet(x), mnp.linalg.det(x)) == (0, -np.inf, 0)
    with pytest.raises(LinAlgError, match="Singular"):
        mnp.linalg.inv(x).block_until_ready()
    with pytest.raises(LinAlgError, match="positive definite"):
        mnp.linalg.cholesky(mnp.asarray(a.T @ a, device=P("x"))).block_until_ready()
    x[:, 200] = np.nan
    assert np.isnan(mnp.linalg.solve(x, np.ones(N))).all()


@pytest.mark.parametrize("interpret", ["0", "1"])
def test_in_a_trace_with_uneven_blocks(monkeypatch, interpret):
    monkeypatch.setenv("MINIRT_INTERPRET", interpret)
    _, a = conditioned(N, 10)
    x = mrt.device_put(a, P("y"), sizes={0: [N, 0]})
    f = mrt.jit(lambda x, b: mnp.linalg.solve(mnp.linalg.cholesky(x), b))
    assert_allclose(f(x, a[0]), np.linalg.solve(np.linalg.cholesky(a), a[0]), atol=1e-12)


@pytest.mark.parametrize("left", [*SPECS, P(None, "x")], ids=str)
def test_products(monkeypatch, left):
    monkeypatch.setattr(summa, "_LEAST_ELEMENTS", 1)
    monkeypatch.setattr(resharding, "_LEAST_ROUTED", 1)
    monkeypatch.setattr(summa, "_WIDEST_PANEL", 3)
    a, b = (normal(19, 23) * 9).astype(int), (normal(23, 17) * 9).astype(int)
    for right in SPECS:
        product = mnp.asarray(a, device=left) @ mnp.asarray(b, device=right)
        assert not product.is_fully_replicated
        assert_array_equal(product, a @ b)
    x = mnp.asarray(a, device=left)
    assert_array_equal(mnp.einsum("ki,kj->ij", x, x), a.T @ a)


@pytest.mark.parametrize(("shape", "spec"), [((32,), P("x")), ((4, 8), P("x", "y"))], ids=str)
def test_on_32_devices_memory_is_shared_and_residuals_are_lapacks(shape, spec):
    n = 1500
    (a, definite), b = conditioned(n, 1e12), normal(n)
    scaled = a * np.geomspace(1, 1e9, n)[:, None]
    with mrt.Client(num_devices=32, memory_limit=a.nbytes // 2) as client:
        mesh = mrt.make_mesh(shape, ("x", "y")[: len(shape)], devices=client.devices())
        for matrix, routine, residual in [
            (definite, lambda xp, m: xp.linalg.cholesky(m), lambda m, x: x @ x.T - m),
            (a, lambda xp, m: xp.linalg.solve(m, b), lambda m, x: m @ x - b),
            (scaled, lambda xp, m: xp.linalg.solve(m, b), lambda m, x: m @ x - b),
            (a, lambda xp, m: xp.linalg.inv(m), lambda m, x: m @ (x @ b) - b),
        ]:
            x = mrt.device_put(matrix, mrt.NamedSharding(mesh, spec))
            ours, theirs = np.asarray(routine(mnp, x)), routine(np, matrix)
            assert norm(residual(matrix, ours)) < 10 * norm(residual(matrix, theirs))
        assert_allclose(mnp.linalg.slogdet(x), np.linalg.slogdet(a), rtol=1e-6)
        assert_allclose(np.asarray(x.T @ x) @ b, a.T @ (a @ b), atol=1e-12)
        assert_allclose(np.asarray(x @ x) @ b, a @ (a @ b), atol=1e-12)
