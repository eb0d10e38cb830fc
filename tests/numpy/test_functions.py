"""The functions of `minirt.numpy` against NumPy, on uneven and empty blocks."""

import numpy as np
import pytest
from numpy_cases import CASES, VALUES, assert_same, check, tiled, uneven
from support import run_job

import minirt as mrt
import minirt.numpy as mnp
from minirt import P


@pytest.fixture
def mesh():
    with mrt.set_mesh(mrt.make_mesh((3,), ("x",))):
        yield mrt.get_mesh()


@pytest.mark.parametrize("case", CASES)
def test_on_uneven_blocks(case, mesh):
    check(case, uneven, mesh)


EXCHANGING = ("sort(a", "argsort(long", "sorted(xp.sort(long", "fft(a", ".fft(long", "svd(", "inv(")


@pytest.mark.parametrize("case", [c for c in CASES if any(name in c for name in EXCHANGING)])
def test_on_a_mesh_of_two_axes(case):
    check(case, tiled, mrt.make_mesh((2, 3), ("a", "b")))


def test_under_mpi():
    script = """
import minirt as mrt, numpy as np, pytest
from numpy_cases import *
mrt.distributed.initialize(num_local_devices=2)
mesh = mrt.make_mesh((4,), ("x",))
for case in CASES:
    if any(name in case for name in ("argsort(long", "unique(k,", ".fft(long", "lstsq")):
        check(case, uneven, mesh)
with pytest.warns(UserWarning, match="unwrap"):
    assert_same(np.unwrap(uneven(VALUES["v"], mesh)), np.unwrap(VALUES["v"]))
with pytest.raises(RuntimeError, match="process_allgather"):
    np.asarray(mrt.device_put(np.arange(8), mrt.NamedSharding(mesh, mrt.P("x"))))
"""
    done = run_job(2, "-c", script)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "function",
    [
        lambda x: mnp.sort(x[:, 0]),
        lambda x: mnp.fft.fft(x[:, 0]),
        lambda x: mnp.fft.fft(x[:-1, 0]),
        lambda x: mnp.fft.fft2(x),
        lambda x: mnp.searchsorted(x[:, 0], x[:, 1]),
        lambda x: mnp.percentile(x, 30),
        lambda x: mnp.histogram(x),
        lambda x: mnp.linalg.svd(x, full_matrices=False),
        lambda x: mnp.linalg.lstsq(x, x[:, 0]),
    ],
)
def test_no_device_gathers_a_long_dimension(function, mesh):
    x = mnp.zeros((9_240, 3), device=P("x"))  # One less is a prime.
    text = mrt.jit(function).lower(x).as_text()
    assert any(name in text for name in ("all_to_all", "all_reduce", "all_gather", "permute"))
    for line in text.splitlines():
        assert "all_gather" not in line or not any(n in line for n in ("9240", "9239", "27720"))


def test_a_tall_qr_is_orthonormal_even_without_full_rank(mesh):
    a = VALUES["a"] * [1, 0, 1, 0]
    q, r = mnp.linalg.qr(x := uneven(a, mesh))
    assert q.block_sizes(0) == x.block_sizes(0)
    assert_same((q @ r, q.T @ q, mnp.tril(r, -1)), (a, np.eye(4), np.zeros((4, 4))))


@pytest.mark.parametrize("devices", [2, 5, 8])
def test_sorts_merge_runs_of_any_lengths(devices):
    rng, mesh = np.random.default_rng(devices), mrt.make_mesh((devices,), ("x",))
    for n in (1, 2, 7, 64, 5000):
        keys = rng.choice([np.nan, -0.0, *np.arange(n // 3)], n)
        for x in (keys, np.sort(keys), np.sort(keys)[::-1]):
            sizes = {0: rng.multinomial(n, rng.dirichlet([0.5] * devices))}
            placed = mrt.device_put(x, mrt.NamedSharding(mesh, P("x")), sizes=sizes)
            assert_same(mnp.argsort(placed), np.argsort(x, stable=True))


@pytest.mark.parametrize("disorder", [0, 3, 500, 10**6])
def test_a_nearly_sorted_vector_is_sorted_stably(disorder, mesh):
    n = 60_001
    x = (np.arange(n) + np.random.default_rng(0).integers(0, disorder + 1, n)) // 4 * 1.0
    x[[19_999, -1]] = np.nan
    assert_same(mnp.argsort(mnp.asarray(x, device=P("x"))), np.argsort(x, stable=True))
    x[19_999] = x[20_003]
    assert_same(mnp.argsort(mnp.asarray(x, device=P("x"))), np.argsort(x, stable=True))


def long_vectors():
    rng, n = np.random.default_rng(0), 40_001
    misleading = np.where(np.arange(n) % 35, rng.normal(size=n), 9)  # The sample has only nines.
    gaps = np.where(rng.random(n) < 0.3, np.nan, rng.normal(size=n))
    return [rng.normal(size=n), misleading, -misleading, gaps, rng.integers(0, 3, n).astype("i2")]


@pytest.mark.parametrize("x", long_vectors())
def test_ranks_in_a_long_vector_are_found_without_sorting_it(x, mesh):
    placed, ordered = uneven(x, mesh), np.sort(x)
    for kth in (0, 10, [20_000, 20_003], -2):
        order = np.asarray(mnp.argpartition(placed, kth))
        np.testing.assert_array_equal(np.sort(order), np.arange(len(x)))
        for found in (np.asarray(mnp.partition(placed, kth)), x[order]):
            parts = np.split(found, np.sort(np.add.outer(np.mod(kth, len(x)), [0, 1]), None))
            np.testing.assert_array_equal(np.concatenate([*map(np.sort, parts)]), ordered)
    for name, *q in ("median",), ("nanmedian",), ("nanpercentile", 99.9):
        assert_same(getattr(mnp, name)(placed, *q), getattr(np, name)(x, *q))


@pytest.mark.parametrize("dtype", ["?", "i2", "f4", "f8", "c16"])
def test_a_mask_selects_from_long_blocks(dtype, mesh):
    x = np.random.default_rng(0).integers(0, 9, 300_007).astype(dtype)
    placed = uneven(x, mesh)
    assert_same((placed[placed != 1], mnp.flatnonzero(placed)), (x[x != 1], np.flatnonzero(x)))


@pytest.mark.parametrize(
    "case",
    [
        "xp.sort(x), x[x > 0], x[i], xp.cumsum(i), xp.nonzero(i)",
        "xp.median(x), xp.fft.rfft(x), xp.unique(i), xp.histogram(x, 'auto')",
    ],
)
def test_large_calls_agree_before_and_after_they_are_compiled(case):
    rng = np.random.default_rng(0)
    values = {"x": rng.normal(size=2**21), "i": rng.integers(-9, 9, 2**21)}
    placed = {name: mnp.asarray(x) for name, x in values.items()}
    expected = eval(case, {"xp": np, **values})
    for _ in range(2):
        assert_same(eval(case, {"xp": mnp, **placed}), expected)


def test_many_indices_into_a_short_array(mesh):
    index, total = np.random.default_rng(0).integers(-11, 11, 5000), VALUES["v"].copy()
    placed = uneven(total, mesh)
    for xp, x, at in (mnp, placed, uneven(index, mesh)), (np, total, index):
        xp.add.at(x, at, x[at])
    assert_same(placed, total)
    assert placed.block_sizes(0) == uneven(total, mesh).block_sizes(0)


def test_descending_sorts_are_stable(mesh):
    ties = VALUES["ties"]
    assert_same(mnp.argsort(uneven(ties, mesh), descending=True), np.argsort(-ties, stable=True))
    assert_same(mnp.sort(uneven(ties, mesh), descending=True), np.sort(ties)[::-1])


@pytest.mark.parametrize("taps", [1, 3, 32, 100, 1200])
@pytest.mark.parametrize("mode", ["full", "same", "valid"])
def test_a_convolution_spreads_an_odd_value_no_further_than_numpys(mesh, taps, mode):
    x, kernel = VALUES["long"].copy(), VALUES["long"][:taps].copy()
    x[[10, 700]] = np.nan, np.inf
    assert_same(mnp.convolve(uneven(x, mesh), kernel, mode), np.convolve(x, kernel, mode))
    x, kernel[0] = VALUES["long"], np.inf
    assert_same(mnp.convolve(uneven(x, mesh), kernel, mode), np.convolve(x, kernel, mode))


def test_a_large_value_costs_a_convolutions_other_results_no_digits(mesh):
    x, kernel = np.r_[1e30, np.ones(999)], np.ones(200)
    found = np.asarray(mnp.convolve(uneven(x, mesh), kernel))
    np.testing.assert_array_equal(found[200:], np.convolve(x, kernel)[200:])


def test_writing_in_place(mesh):
    def change(xp, x):
        xp.add(x, 1, out=x, where=x > 0)
        xp.cumsum(x, 0, None, x)
        xp.fill_diagonal(x, 5)
        xp.add.at(x, [1, 1, 6], 2.0)
        xp.put(x, [0, 27], -1)
        xp.put_along_axis(x, xp.argmax(x, 1, keepdims=True), 0, 1)
        xp.copyto(x, 3, where=x < -1)
        x @= VALUES["s"]
        x.sort(0)
        return x

    x = uneven(VALUES["a"], mesh)
    before = x.copy()
    assert change(mnp, x) is x
    assert_same((x, before), (change(np, VALUES["a"].copy()), VALUES["a"]))


@pytest.mark.parametrize(
    ("case", "error", "message"),
    [
        ("a.reshape(5, -1)", ValueError, "cannot be reshaped"),
        ("a.sum(2)", np.exceptions.AxisError, "out of bounds"),
        ("a @ a", ValueError, "cannot be multiplied"),
        ("xp.concatenate([a, t])", ValueError, "cannot be joined"),
        ("xp.add(k, 0.5, out=k)", TypeError, "cannot hold"),
        ("xp.einsum('ij,jk', a, a)", ValueError, "shape"),
        ("xp.take(v, [11])", IndexError, "bounds"),
        ("xp.linalg.inv(s * 0)", np.linalg.LinAlgError, "Singular"),
        ("xp.linalg.cholesky(-s)", np.linalg.LinAlgError, "positive definite"),
        ("xp.linalg.det(a)", np.linalg.LinAlgError, "square"),
        ("xp.percentile(v, 101)", ValueError, "from 0 to 100"),
        ("xp.histogram(gaps)[0]", ValueError, "finite"),
        ("xp.bincount(i - 1)", ValueError, "negative"),
        ("xp.nanargmin(holes, 0)", ValueError, "only NaNs"),
        ("xp.fft.rfft(z)", TypeError, "complex128"),
    ],
)
def test_what_numpy_refuses_is_refused(case, error, message, mesh):
    with pytest.raises(error):
        eval(case, {"xp": np}, {name: x.copy() for name, x in VALUES.items()})
    with pytest.raises(error, match=message):
        np.asarray(eval(case, {"xp": mnp}, {name: uneven(x, mesh) for name, x in VALUES.items()}))


@pytest.mark.parametrize("order", [*"cfakA", None])
def test_an_order_may_be_in_lower_case(order, mesh):
    def flattened(x):
        views = x, x.T, x.T[::2]
        shaped = [] if order == "k" else [y.reshape(2, -1, order=order) for y in views]
        return *(y.ravel(order) for y in views), *(y.flatten(order) for y in views), *shaped

    a = np.arange(24.0).reshape(6, 4)
    for function in flattened, mrt.jit(flattened):
        for found, expected in zip(function(mrt.device_put(a, P("x"))), flattened(a), strict=True):
            np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize(
    ("function", "dtype"),
    [
        (np.angle, bool),
        (np.angle, np.int8),
        (np.fft.irfft, np.float16),
        (np.fft.hfft, np.float16),
        (np.fft.irfft2, np.float16),
    ],
)
def test_narrow_dtypes_give_numpys_dtype(function, dtype, mesh):
    a = (np.arange(24).reshape(6, 4) % 3).astype(dtype)
    found, expected = np.asarray(function(mrt.device_put(a, P("x")))), function(a)
    np.testing.assert_allclose(found, expected, atol=1e-2, strict=True)
