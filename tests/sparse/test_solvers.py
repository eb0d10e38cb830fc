import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import linalg

import minirt as mrt
import minirt.numpy as mnp
from minirt import P, sparse

N = 50
DEFINITE = sp.diags_array([-1, 2.2 + np.arange(N) / 9, -1], offsets=[-1, 0, 1], shape=(N, N))
SKEW = sp.diags_array([-0.3, 0.3], offsets=[-7, 7], shape=(N, N))
JACOBI = sp.diags_array(1 / DEFINITE.diagonal())
B = np.sin(np.arange(N))
MATRICES = {"cg": DEFINITE.tocsr(), "gmres": (DEFINITE + SKEW).tocsr()}
both = pytest.mark.parametrize("name", MATRICES)


@pytest.fixture(autouse=True)
def mesh():
    with mrt.set_mesh(mrt.make_mesh((3,), ("x",))):
        yield


def compare(name, m, b=B, tolerance=1e-9, **options):
    x, info = getattr(sparse, name)(sparse.csr_array(m, device=P("x")), b, **options)
    expected, expected_info = getattr(linalg, name)(m, b, **options)
    assert (type(info), info, x.dtype, x.sharding.spec) == (
        int,
        expected_info,
        expected.dtype,
        P("x"),
    )
    assert_allclose(x, expected, atol=tolerance)
    return info


@both
def test_it_stops_where_scipy_does(name):
    m = MATRICES[name]
    assert compare(name, m) == 0
    assert compare(name, m, rtol=1e-13) == 0
    assert compare(name, m, rtol=0.0, atol=0.1) == 0
    assert compare(name, m, rtol=1e-13, maxiter=1) == 1
    assert compare(name, m, 0 * B) == 0


def test_scipys_own_solvers_take_the_matrix():
    m = MATRICES["gmres"] + 1j * SKEW
    a, factors = sparse.csr_array(m, device=P("x")), linalg.spilu(m.tocsc())
    exact, inverse = linalg.spsolve(m.tocsc(), B), linalg.LinearOperator(m.shape, factors.solve)
    with pytest.raises(TypeError, match="must be traceable"):
        sparse.gmres(a, B, M=inverse)
    assert_allclose(linalg.gmres(a, B, M=inverse, rtol=1e-12)[0], exact, atol=1e-9)
    assert_allclose(linalg.lsqr(a, B, atol=1e-13, btol=1e-13)[0], exact, atol=1e-9)
    found = linalg.eigsh(sparse.csr_array(MATRICES["cg"], device=P("x")), 2, v0=B)[0]
    assert_allclose(found, np.linalg.eigvalsh(MATRICES["cg"].toarray())[-2:])


@both
def test_convergence_in_the_last_iteration(name):
    m = sp.diags_array(1.0 + np.arange(N) % 3).tocsr()  # three eigenvalues take three iterations
    for options in {}, {"callback": id} | ({"callback_type": "legacy"} if name == "gmres" else {}):
        assert [compare(name, m, maxiter=n, **options) for n in (2, 3, 4)][-1] == 0


@both
def test_with_a_guess_and_a_preconditioner(name):
    m = MATRICES[name]
    assert compare(name, m, B[:, None], x0=np.ones(N), M=JACOBI) == 0
    assert compare(name, m, 0 * B[:, None], x0=np.ones(N), M=JACOBI) == 0


@both
def test_other_dtypes(name):
    assert (
        compare(name, (MATRICES[name] + 1j * SKEW).astype(np.complex64), B.astype("f4"), 1e-4) == 0
    )


def test_restarts_are_scipys():
    assert compare("gmres", MATRICES["gmres"], restart=3, rtol=1e-11) == 0
    assert compare("gmres", MATRICES["gmres"], restart=3, maxiter=2) == 2
    assert compare("gmres", sp.eye_array(N, format="csr"), restart=3) == 0


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@both
def test_a_breakdown_is_no_success(name):
    singular = MATRICES[name] * 0.0
    for m, b in (singular, B), (MATRICES[name], B * np.nan):
        _, info = getattr(sparse, name)(sparse.csr_array(m, device=P("x")), b, maxiter=7)
        assert info == getattr(linalg, name)(m, b, maxiter=7)[1] == 7


def test_an_operator_is_not_taken_for_the_matrix_that_it_holds():
    class Shifted(linalg.LinearOperator):
        A = sparse.csr_array(DEFINITE, device=P("x"))

        def _matvec(self, x):
            return self.A @ x + 3 * x

    x, info = sparse.cg(Shifted(float, (N, N)), B, rtol=1e-12)
    assert info == 0
    assert_allclose(DEFINITE @ np.asarray(x) + 3 * x, B, atol=1e-10)


def test_an_object_that_can_be_called():
    class Scaling:
        def __call__(self, x):
            return self.by * x

    scaling = Scaling()
    for scaling.by in 2.0, 4.0:
        for given in scaling, scaling.__call__:
            assert_allclose(sparse.cg(given, B)[0], B / scaling.by)


def test_other_operators():
    m, b = MATRICES["cg"], mnp.asarray(B, device=P("x"))
    a, scale = sparse.csr_array(m, device=P("x")), {"by": 1.0}
    expected = linalg.spsolve(m, B)

    def multiply(x):
        return scale["by"] * (a @ x)

    for given in m, linalg.aslinearoperator(m), m.toarray(), multiply:
        x, info = sparse.cg(given, b, rtol=1e-12)
        assert (info, x.sharding) == (0, b.sharding)
        assert_allclose(x, expected, atol=1e-10)
    operator = linalg.LinearOperator(m.shape, multiply, dtype=float)
    for scale["by"] in 2.0, 4.0:
        for given in multiply, operator:
            assert_allclose(sparse.cg(given, b, rtol=1e-12)[0], expected / scale["by"], atol=1e-10)


@both
def test_in_a_trace(name):
    @mrt.jit
    def solve(a, b, rtol):
        diagonal = a.diagonal()
        return getattr(sparse, name)(a, b, "Mb", rtol=rtol, M=lambda r: r / diagonal)

    x, info = solve(sparse.csr_array(MATRICES[name], device=P("x")), B, 1e-12)
    assert_array_equal(info, 0)
    assert_allclose(x, linalg.spsolve(MATRICES[name], B), atol=1e-10)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("cg", {}),
        ("gmres", {"callback_type": "x", "restart": 4}),
        ("gmres", {"callback_type": "pr_norm", "restart": 4}),
        ("gmres", {"callback_type": "legacy", "restart": 4, "maxiter": 6}),
    ],
)
def test_callbacks_get_what_scipys_do(name, options):
    ours, theirs, m = [], [], MATRICES[name]
    _, info = getattr(sparse, name)(m, B, callback=lambda x: ours.append(np.array(x)), **options)
    _, wanted = getattr(linalg, name)(
        m, B, callback=lambda x: theirs.append(np.array(x)), **options
    )
    assert info == wanted
    assert_allclose(ours, theirs, atol=1e-10)


def test_mistakes_are_explained():
    with pytest.raises(ValueError, match="must be square"):
        sparse.cg(np.ones((3, 2)), np.ones(3))
    with pytest.raises(ValueError, match="x0 has shape"):
        sparse.cg(np.eye(3), np.ones(3), np.ones(2))
    with pytest.raises(ValueError, match="not negative"):
        sparse.gmres(np.eye(3), np.ones(3), atol=-1)
    with pytest.raises(ValueError, match="Keep the shape"):
        sparse.cg(lambda x: x[1:], np.ones(3))
    with pytest.raises(TypeError, match="outside jit"):
        mrt.jit(lambda b: sparse.cg(np.eye(3), b, callback=print))(np.ones(3))
