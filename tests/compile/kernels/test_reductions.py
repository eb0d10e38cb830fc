"""Reductions and integer division in kernels, against NumPy."""

import numpy as np
import pytest

import minirt as mrt


def assert_like_numpy(kernel, *arguments, rtol=1e-6, **options):
    found = mrt.kernel(kernel, **options)(*arguments)
    for index, (ours, theirs) in enumerate(zip(found, kernel(*arguments), strict=True)):
        ours, theirs = np.asarray(ours), np.asarray(theirs)
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), index
        np.testing.assert_allclose(ours, theirs, rtol=rtol, err_msg=str(index))


def _long_sums(x):
    pairs = x.reshape(-1, 2)
    sums = x.sum(), np.sum(x[::-1]), np.nansum(x), 2 * x[::2].sum(), 2 * pairs.sum(axis=0)[1]
    means = x.mean(), np.mean(pairs.T), np.nanmean(x), np.average(x), np.average(x, weights=x)
    return sums, means, (x.var(), np.std(x))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_long_sums_are_accurate(dtype):
    x = np.full(4_000_000, 0.1, dtype)
    sums, means, spreads = mrt.device_get(mrt.kernel(_long_sums)(x))
    exact, eps = float(x[0]), np.finfo(dtype).eps
    np.testing.assert_allclose(sums[:4], exact * len(x), rtol=4 * eps)
    np.testing.assert_allclose(means, exact, rtol=4 * eps)
    assert abs(sums[4] / 2 - exact * len(x) / 2) <= abs(x.reshape(-1, 2).sum(0)[1] - exact * 2e6)
    assert max(spreads) < eps
    assert [each.dtype for each in (sums[0], means[0], spreads[0])] == [dtype] * 3


def _with_axes(x, axis):
    view = x.transpose(2, 0, 1)[::-1, :, 1:]
    return (
        *(x.sum(axis), view.sum(axis=axis, keepdims=True), np.sum(view, (axis, 1))),
        *(np.mean(x, axis), view.mean(keepdims=True), x.var(axis), np.std(view, axis, ddof=1)),
        *(x.max(axis), np.min(view, axis=(1, axis), keepdims=True), x[:2, :2, :2].prod(axis)),
        *(x.any(axis), np.all(view, axis=axis), x[0, 0].sum(axis=0), x.sum(axis=None)),
    )


@pytest.mark.parametrize("dtype", [np.float32, np.int8, np.complex128])
def test_axis_and_keepdims(dtype):
    x = np.random.default_rng(0).integers(0, 100, (3, 19, 300))
    x = x + 1j * x[::-1] if dtype is np.complex128 else x
    for axis in (0, 2, -1):
        assert_like_numpy(_with_axes, x.astype(dtype), axis, rtol=1e-5)


def test_reductions_by_lanes_and_with_nan():
    def kernel(x, holes):
        return (
            *(x.argmax(axis=0), np.argmin(x, axis=1, keepdims=True), x.argmax(keepdims=True)),
            *(np.ptp(x, axis=1), np.linalg.norm(x, axis=1, keepdims=True), x.sum(dtype=np.float32)),
            *(np.nansum(holes, 0), np.nanmean(holes, 1), np.nanstd(holes, 1), holes.max(1)),
        )

    x = np.random.default_rng(1).random((5, 40))
    assert_like_numpy(kernel, x, np.where(x > 0.97, np.nan, x))


def test_complex_numbers_and_integer_sums_skip_nan():
    def kernel(x, z):
        return np.nansum(z, 1), np.nanmean(z), np.nanvar(z, 0), np.nansum(x, 1, np.int64)

    x = np.random.default_rng(2).random((5, 300)) * 100
    x[x > 97] = np.nan
    assert_like_numpy(kernel, x, (x + 1j * x[::-1]).astype(np.complex64), rtol=1e-5)


def test_empty_arrays_and_bad_axes():
    reduce = mrt.kernel(lambda x, axis: (x.sum(axis), x.max(axis)))
    assert [each.shape for each in reduce(np.ones((0, 3)), 1)] == [(0,), (0,)]
    with pytest.raises(ValueError, match="zero-size array"):
        np.asarray(reduce(np.ones((0, 3)), 0)[0])
    with pytest.raises(np.exceptions.AxisError):
        np.asarray(reduce(np.ones((2, 3)), -3)[0])


def _divisions(x, y):
    z = x.copy()
    z %= y
    return z, x % y, x // y, np.mod(x, y), np.fmod(x, y), *np.divmod(x, y), np.mod(x[0], y[0])


def test_the_least_integer_divided_by_minus_one():
    dtype = np.int64
    least = np.iinfo(dtype).min
    x = np.array([least, least, -7, 7, -7, 7, 5], dtype)
    y = np.array([-1, 1, 2, -2, -2, -1, 0], dtype)
    with np.errstate(all="ignore"):
        assert_like_numpy(_divisions, x, y, rtol=0)
    assert int(mrt.kernel(lambda a, b: a % b)(least, -1)) == 0


def test_a_nan_makes_the_median_nan():
    def medians(x):
        return np.median(x), np.median(x[1]), np.median(x, axis=1)

    x = np.float32([[1, np.nan, 2], [3, 5, 4]])
    for found, expected in zip(mrt.device_get(mrt.kernel(medians)(x)), medians(x), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
