import copy
import pickle

import numpy as np
import pytest
import scipy.sparse as sp
from numpy.testing import assert_allclose, assert_array_equal

import minirt as mrt
import minirt.numpy as mnp
from minirt import P
from minirt.core.tree_util import tree_map
from minirt.sparse import csr_array


def rows_of(count):
    return mrt.NamedSharding(mrt.make_mesh((count,), ("x",)), P("x"))


def untidy(shape, dtype=float, entries=60):
    """With duplicates, unsorted 64-bit indices, and no entry in the first third of the rows."""
    rng = np.random.default_rng(0)
    rows = np.sort(rng.integers(shape[0] // 3, shape[0], entries))
    data = rng.integers(-4, 5, entries) + 1j * rng.integers(-4, 5, entries)
    data = data if np.dtype(dtype).kind == "c" else data.real.astype(dtype)
    offsets = np.searchsorted(rows, np.arange(shape[0] + 1))
    return sp.csr_array((data, rng.integers(0, shape[1], entries), offsets), shape)


@pytest.mark.parametrize("devices", [1, 5])
@pytest.mark.parametrize(
    "m",
    [
        untidy((17, 17)),
        sp.csr_array(np.arange(1.0, 43).reshape(6, 7)),
        untidy((3, 11)),
        untidy((13, 2)),
        sp.eye_array(7),
        sp.csr_array((4, 6)),
    ],
    ids=["square", "full", "wide", "tall", "no ghosts", "no entries"],
)
def test_everything_is_scipys(m, devices):
    a, m = csr_array(m, device=rows_of(devices)), sp.csr_array(m)
    for ours, theirs in (a, m), (a.T, m.T):
        assert (ours.shape, ours.dtype, ours.nnz) == (theirs.shape, theirs.dtype, theirs.nnz)
        x = np.arange(3.0 * theirs.shape[1]).reshape(-1, 3)
        assert_array_equal(ours @ x[:, 1], theirs @ x[:, 1])
        assert_array_equal(ours @ x, theirs @ x)
        assert_array_equal(x.T @ ours.T, x.T @ theirs.T)
        assert_array_equal(ours.toarray(), theirs.toarray())
        assert_array_equal(ours.to_scipy().toarray(), theirs.toarray())
        for k in 0, 1, -2, 40:
            assert_array_equal(ours.diagonal(k), theirs.toarray().diagonal(k))
        for axis in None, 0, -1:
            assert_array_equal(ours.sum(axis), theirs.toarray().sum(axis))
        for factor in 2, np.float64(0.5), x[:, 0], np.arange(1.0 * theirs.shape[0])[:, None]:
            assert_array_equal((factor * ours).toarray(), factor * theirs.toarray())
        assert_array_equal((-ours / 4).toarray(), -theirs.toarray() / 4)


@pytest.mark.parametrize(
    ("own", "other"), [("c16", "f8"), ("f4", "f4"), ("i1", "i1"), ("?", "?"), ("i8", "c8")]
)
def test_dtypes_are_scipys(own, other):
    m, x = untidy((9, 9), own), (np.arange(9) % 4).astype(other)
    a = csr_array(m, device=rows_of(3))
    assert_array_equal(np.asarray(a @ x), m @ x, strict=True)
    assert_array_equal(np.asarray(a.sum(1)), m.sum(1), strict=True)


LARGE = {
    "banded": lambda n: sp.diags_array([1.0, 2, 3, 4, 5], offsets=[-9, -1, 0, 1, 2], shape=(n, n)),
    "scattered": lambda n: untidy((1500, n), entries=20 * n),
}


@pytest.mark.parametrize(("devices", "n"), [(1, 2**16), (1, 2**16 + 1), (2, 2**17 - 2)])
@pytest.mark.parametrize("name", LARGE)
def test_large_products_around_the_limit_of_short_indices(name, devices, n):
    m = sp.csr_array(LARGE[name](n))
    a = csr_array(m, device=rows_of(devices))
    for ours, theirs in (a, m), (a.T, m.T):
        x = np.arange(1.0 * theirs.shape[1]) % 1001
        assert_array_equal(ours @ x, theirs @ x)


@pytest.mark.parametrize("interpret", ["0", "1"])
@pytest.mark.parametrize(("columns", "dtype"), [(0, "f8"), (1, "f8"), (19, "c8"), (77, "f4")])
def test_several_right_hand_sides(monkeypatch, interpret, columns, dtype):
    monkeypatch.setenv("MINIRT_INTERPRET", interpret)
    n = 400 + int(interpret)  # so that the two share no trace
    m = sp.csr_array(LARGE["banded"](n), dtype="f4")
    a, x = csr_array(m, device=rows_of(2)), untidy((n, 77), dtype, 9000).toarray()[:, :columns]
    for ours, theirs in (a, m), (a.T, m.T):
        assert_array_equal(np.asarray(ours @ x), theirs @ x, strict=True)
    assert_array_equal(a.sum(1), m.sum(1))


def test_arithmetic_on_all_leaves_reaches_no_other_memory():
    a = tree_map(lambda x: x * 9999, csr_array(np.triu(np.ones((5, 5)), 1)))
    assert_array_equal(a @ np.ones(5), 0)  # Every column is now out of range.
    assert_array_equal(a.T @ np.ones(5), 0)


def test_data_of_another_length_is_refused():
    a = csr_array(np.eye(3))
    a.data = np.ones(2)
    with pytest.raises(ValueError, match="3 stored values"):
        a @ np.ones(3)


def test_an_infinity_reaches_only_the_rows_that_read_it():
    m, x = untidy((17, 17), entries=20), np.ones(17)
    x[[0, 16]] = np.inf
    assert_array_equal(csr_array(m, device=rows_of(3)) @ x, m @ x)


def test_every_form_of_input():
    m = untidy((6, 5))
    coo, dense = m.tocoo(copy=True), m.toarray()
    for given in (
        *(m.copy().asformat(name) for name in ("coo", "csc", "dia", "lil", "dok", "bsr")),
        *(sp.csr_matrix(m), dense, dense.astype(">f8"), dense.tolist(), mnp.asarray(dense)),
        *((m.data, m.indices, m.indptr), (coo.data, coo.coords), csr_array(m.T).T),
    ):
        assert_array_equal(csr_array(given, shape=(6, 5), device=rows_of(2)).toarray(), dense)
    local = csr_array.from_local_rows(m, (6, 5), device=rows_of(4))
    assert_array_equal(local.toarray(), dense)
    assert (csr_array((0, 3), device=rows_of(2)) @ np.ones(3)).shape == (0,)
    assert_array_equal(csr_array((3, 0), device=rows_of(2)) @ np.ones(0), np.zeros(3))


def test_it_holds_a_copy():
    m = untidy((6, 6))
    a, dense = csr_array(m), m.toarray()
    twin = copy.deepcopy(a)
    m.data[:] = 0
    a.data *= 2
    assert_array_equal(a.toarray(), 2 * dense)
    assert_array_equal(pickle.loads(pickle.dumps(twin)).toarray(), dense)


def test_device_put_plans_anew():
    m = untidy((6, 6))
    [a] = mrt.device_put([csr_array(m)], rows_of(4))
    assert (a @ np.ones(6)).block_sizes(0) == (2, 2, 1, 1)
    assert_array_equal(a.toarray(), m.toarray())


def test_a_product_sends_only_the_ghosts(tmp_path):
    n, sharding = 4000, rows_of(4)
    a = csr_array(sp.diags_array([1.0, 2, 3], offsets=[-1, 0, 1], shape=(n, n)), device=sharding)
    x = mnp.ones(n, device=sharding)
    assert (a @ x).sharding == a.sharding == sharding
    assert a._structure.sent.block_sizes(0) == (1, 2, 2, 1)
    text = mrt.jit(lambda a, x: a @ x).lower(a, x).as_text()
    assert text.count("ragged_all_to_all") == 1
    assert "all_gather" not in text


def test_on_a_mesh_of_two_axes():
    m, x = untidy((17, 14)), np.arange(70.0).reshape(14, 5)
    with mrt.set_mesh(mrt.make_mesh((2, 3), ("x", "y"))):
        for spec in P("y"), P(("y", "x"), None), P():
            y = csr_array(m, device=spec) @ mnp.asarray(x, device=P("y", "x"))
            assert_array_equal(y, m @ x)


def test_in_a_trace():
    m, x, traces = untidy((17, 17)), np.arange(17.0), []
    a = csr_array(m, device=rows_of(3))

    @mrt.jit
    def f(state, x, scale):
        traces.append(None)
        b = scale * state["a"]
        return b, mrt.fori_loop(0, 2, lambda _, x: b.T @ (b @ x) + b.diagonal(), b @ x)

    for scale in 2.0, 3.0:
        b, y = f({"a": csr_array(m, device=rows_of(3))}, x, scale)
        n = scale * m.toarray()
        assert_array_equal(b.toarray(), n)
        assert_allclose(y, n.T @ n @ (n.T @ n @ n @ x + n.diagonal()) + n.diagonal())
    assert len(traces) == 1
    captured = mrt.jit(lambda x: a @ x)
    assert_array_equal(captured(x), m @ x)
    a.data *= 2
    assert_array_equal(captured(x), 2 * m @ x)


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32, complex, float])
def test_astype_adds_duplicates_in_the_new_dtype(dtype):
    m = 30.7 * untidy((9, 7))
    a = csr_array(m, device=rows_of(3))
    for ours, theirs in (a.astype(dtype), m.astype(dtype)), (a.T.astype(dtype), m.T.astype(dtype)):
        assert (ours.dtype, ours.nnz, ours.sharding) == (theirs.dtype, theirs.nnz, a.sharding)
        x = np.arange(1.0 * theirs.shape[1])
        assert_allclose(ours @ x, theirs @ x, 1e-6)


def test_astype_in_a_trace():
    m, x = untidy((9, 7)), np.arange(7.0)
    product = mrt.jit(lambda a, dtype: a.astype(dtype) @ x, static_argnums=1)
    assert_array_equal(product(csr_array(m), np.float32), m.astype(np.float32) @ x)
    with pytest.raises(ValueError, match="sum_duplicates"):
        product(csr_array(m), bool)
    m.sum_duplicates()
    assert_array_equal(product(csr_array(m[:, ::-1]), bool), m[:, ::-1].astype(bool) @ x)


@pytest.mark.parametrize("devices", [1, 3, 7])
def test_a_checkpoint_loads_on_any_mesh(tmp_path, devices):
    m, x = untidy((17, 12), complex), np.arange(12.0)
    a = csr_array(m, device=rows_of(3))
    mrt.save_checkpoint(tmp_path, {"a": a, "others": [a.T, csr_array(m)]})
    state = mrt.load_checkpoint(tmp_path, mesh=rows_of(devices).mesh)
    assert state["a"].sharding == rows_of(devices)
    for found in state["a"], state["others"][0].T, state["others"][1]:
        assert found.nnz == m.nnz
        assert_array_equal(found @ x, m @ x)


def test_mistakes_are_explained():
    a = csr_array(untidy((4, 5)), device=rows_of(2))
    with pytest.raises(ValueError, match="with 5 rows"):
        a @ np.ones(4)
    with pytest.raises(TypeError, match="Two sparse matrices"):
        a @ a.T
    with pytest.raises(ValueError, match="For a product, write @"):
        a * np.ones((4, 5))
    with pytest.raises(ValueError, match="indices must be < 2"):
        csr_array(([1.0], [2], [0, 1]), shape=(1, 2))
    with pytest.raises(ValueError, match="by rows only"):
        csr_array(np.eye(2), device=mrt.NamedSharding(a.sharding.mesh, P(None, "x")))
    with pytest.raises(ValueError, match=r"gave \[2\] rows"):
        csr_array.from_local_rows(np.eye(2), (3, 2), device=a.sharding)
    with pytest.raises(ValueError, match="Move it with"):
        a @ mnp.ones(5, device=rows_of(3))
