"""`minirt.random` against `jax.random`, and the same on any sharding and in a kernel."""

import jax
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import stats

import minirt as mrt
import minirt.numpy as mnp
from minirt import P, random

SHAPE = (7, 90)


@pytest.fixture(autouse=True)
def _mesh():
    with mrt.set_mesh(mrt.make_mesh((3,), ("x",))), mrt.transfer_guard("disallow"):
        yield


def assert_same(found, expected):
    assert_array_equal(np.asarray(found), np.asarray(expected), strict=True)


@pytest.mark.parametrize("seed", [0, 7, 2**40 + 5, -3])
def test_keys_are_jaxs(seed):
    ours, theirs = random.key(seed), jax.random.PRNGKey(seed)
    assert_same(ours, theirs)
    assert_same(random.split(ours, 5), jax.random.split(theirs, 5))
    assert_same(random.fold_in(ours, 12), jax.random.fold_in(theirs, 12))


@pytest.mark.parametrize(
    ("name", "dtype", "bounds"),
    [
        ("bits", np.uint64, ()),
        ("bits", np.uint32, ()),
        ("bits", np.uint8, ()),
        ("uniform", np.float64, ()),
        ("uniform", np.float64, (-0.3, 2.9)),
        ("uniform", np.float32, (-0.3, 2.9)),
        ("uniform", np.float16, (-0.3, 2.9)),
        ("uniform", ml_dtypes.bfloat16, (-0.3, 2.9)),
    ],
)
def test_bits_and_uniform_are_jaxs_on_any_sharding(name, dtype, bounds):
    expected = getattr(jax.random, name)(jax.random.key(3), SHAPE, dtype, *bounds)

    def draw(key, spec):
        return getattr(random, name)(key, SHAPE, dtype, *bounds, device=spec)

    assert_same(draw(random.key(3), P("x")), expected)
    assert_same(mrt.jit(draw, static_argnums=1)(random.key(3), P(None, "x")), expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-11), (np.float32, 2e-6)])
def test_normal_is_the_quantile_of_uniform(dtype, tolerance):
    key, shape = random.key(1), (200_000,)
    unit = np.asarray(random.uniform(key, shape, dtype), float) + np.finfo(dtype).epsneg / 2
    found = np.asarray(random.normal(key, shape, dtype, device=P("x")))
    assert found.dtype == dtype
    assert_allclose(found, stats.norm.ppf(unit), rtol=tolerance, atol=tolerance)


def test_randint_and_bernoulli_are_unbiased():
    key, n = random.key(2), (30_000,)
    small = np.asarray(random.randint(key, n, -3, 4, np.int8, device=P("x")))
    assert (small.dtype, small.min(), small.max()) == (np.int8, -3, 3)
    assert stats.chisquare(np.bincount(small + 3)).pvalue > 0.001
    huge = np.asarray(random.randint(key, n, 0, 3 * 2**62, np.uint64))
    assert stats.chisquare(np.bincount((huge >> 62).astype(int))).pvalue > 0.001
    assert len(np.unique(np.asarray(random.randint(key, n, -5, 300, np.uint8)))) == 256
    assert_same(random.randint(key, (2,), mnp.asarray([5, 9]), mnp.asarray([6, 2])), [5, 9])
    assert_same(random.bernoulli(key, 0.3, n), jax.random.bernoulli(jax.random.key(2), 0.3, n))


def test_permutation():
    key = random.key(4)
    order = np.asarray(random.permutation(key, 100))
    assert_same(np.sort(order), np.arange(100))
    assert abs(stats.spearmanr(order, np.arange(100)).statistic) < 0.3
    data = np.arange(200).reshape(100, 2)
    shuffled = mrt.jit(random.permutation)(key, mnp.asarray(data, device=P("x")))
    assert shuffled.sharding.spec == P("x")
    assert_same(shuffled, data[order])


def draw_all(key, shape, start):
    first, second = random.split(key)
    return (
        random.bits(random.fold_in(key, 9), shape, np.uint16, offset=start),
        random.uniform(first, shape, minval=-0.3, maxval=2.9, offset=start),
        random.uniform(second, shape, np.float32, offset=start),
        random.randint(key, shape, -5, 1000, offset=start),
        random.bernoulli(key, 0.2, shape, offset=start),
        random.normal(key, shape, offset=start),
    )


def blocks_of_rows(seed):
    start, stop = mrt.block_range(7, "x")
    key = random.key(seed)
    return draw_all(key, (stop - start, 90), 90 * start), random.uniform(key)


@pytest.mark.parametrize("interpret", [False, True])
def test_a_kernel_draws_its_block_of_the_global_array(interpret):
    kernel = mrt.shard_map(blocks_of_rows, out_specs=(P("x"), P()), interpret=interpret)
    (*exact, normal), scalar = kernel(5)
    *expected, expected_normal = draw_all(random.key(5), SHAPE, 0)
    for found, wanted in zip(exact, expected, strict=True):
        assert_same(found, wanted)
    assert_allclose(np.asarray(normal), np.asarray(expected_normal), rtol=1e-14)
    assert_same(scalar, jax.random.uniform(jax.random.key(5)))


def test_a_kernel_takes_narrow_seeds_wide_bounds_and_strided_keys():
    def draws(seed, low):
        keys = random.split(random.key(seed), 3)
        return (
            random.randint(keys[2], [2, 9], low, 2**40, np.uint8),
            random.randint(keys[:2, 1], 9, np.int8(5), low),
            random.bernoulli(keys[0], np.float32(0.5), (9,)),
            random.normal(keys[1], 9, np.float32),
        )

    for found, wanted in zip(
        mrt.kernel(draws)(np.int8(-3), -7), draws(np.int8(-3), -7), strict=True
    ):
        assert_same(found, wanted)
    with pytest.raises(mrt.CompileError, match="two uint32s"):
        mrt.kernel(lambda: random.uniform(7))()
    with pytest.raises(mrt.CompileError, match="does not work in a kernel"):
        mrt.kernel(lambda: random.permutation(random.key(0), 4))()


def test_bad_keys_and_dtypes_are_refused():
    with pytest.raises(TypeError, match="two uint32s"):
        random.uniform(7, (3,))
    with pytest.raises(TypeError, match="floating-point"):
        random.normal(random.key(0), (3,), int)
    with pytest.raises(TypeError, match="one integer"):
        random.key(1.5)
