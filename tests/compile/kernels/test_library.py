"""NumPy functions that numba lacks, against NumPy."""

import itertools

import numpy as np
import pytest

import minirt as mrt

X = np.random.default_rng(0).random((3, 4, 5))


def assert_like_numpy(kernel, *arguments, rtol=1e-12, **options):
    found = mrt.kernel(kernel, **options)(*arguments)
    for index, (ours, theirs) in enumerate(zip(found, kernel(*arguments), strict=True)):
        assert (index, ours.dtype, ours.shape) == (index, theirs.dtype, theirs.shape)
        np.testing.assert_allclose(ours, theirs, rtol, rtol, err_msg=str(index))


def test_products_of_integers_and_mixed_dtypes():
    def kernel(a, v, f, m):
        return a @ a.T, a @ v, v @ v, np.dot(v, a.T), np.matmul(a, f), m @ m.T

    a = np.arange(100, 106, dtype=np.int8).reshape(2, 3)
    assert_like_numpy(kernel, a, np.arange(3, dtype=np.int8), np.ones((3, 2), np.float32), a > 102)


def test_float_products_and_whole_extremes():
    def kernel(x, with_nan):
        own = x[:3].copy()
        products = x @ own.T, own @ own.T, x @ own[0], np.dot(own[0], x[0])
        return *products, x.max(), np.min(own[:, ::2]), with_nan.max(), (x > 2).max()

    assert_like_numpy(kernel, X[0], np.float32([1, np.nan, 2]))


def test_products_of_stacks():
    def kernel(x, w, stack):
        return x @ w, x @ stack

    assert_like_numpy(kernel, X, X[0].T.copy(), X.ravel()[:20].reshape(2, 1, 5, 2))
    assert_like_numpy(kernel, X[:, :0].copy(), X[0].T.copy(), X.reshape(2, 3, 5, 2))
    with pytest.raises(ValueError, match="cannot be broadcast"):
        mrt.kernel(kernel)(X, X[0].T.copy(), X.reshape(3, 2, 5, 2))[1].block_until_ready()


def test_dynamic_slices_in_a_kernel_and_in_a_trace():
    def windows(x, start):
        return mrt.dynamic_slice_in_dim(x, start, 2), mrt.dynamic_slice_in_dim(x, start, 3, -1)

    ways = windows, mrt.kernel(windows), mrt.jit(windows)
    for way, start in itertools.product(ways, (-9, -3, 1, 9)):
        # JAX counts a negative start from the end, and then moves the window into the array.
        row, column = {-9: (0, 0), -3: (1, 2), 1: (1, 1), 9: (2, 2)}[start]
        rows, columns = way(X[0], start)
        np.testing.assert_array_equal(rows, X[0, row : row + 2])
        np.testing.assert_array_equal(columns, X[0, :, column : column + 3])
    with pytest.raises(ValueError, match="slice_size"):
        windows(X[0, :1], 0)


@pytest.mark.parametrize("transform", [mrt.kernel, mrt.kernel(interpret=True), mrt.jit])
def test_a_dynamic_slice_starts_at_any_integer_and_no_float(transform):
    window, x = transform(lambda x, at: mrt.dynamic_slice_in_dim(x, at, 2)), np.arange(300)
    for start, first in ((np.uint64(3), 3), (np.uint64(2**64 - 1), 298), (np.int8(-3), 297)):
        np.testing.assert_array_equal(window(x, start), [first, first + 1])
    with pytest.raises((TypeError, mrt.CompileError)):
        np.asarray(window(x, 2.5))


def test_pad():
    def kernel(x):
        modes = np.pad(x, 4, "edge"), np.pad(x, 5, "wrap"), np.pad(x, 7, mode="reflect")
        uneven = np.pad(x, ((1, 0), (2, 3)), constant_values=(5, 6))
        return np.pad(x, 1), uneven, np.pad(x, 7, "symmetric"), *modes

    assert_like_numpy(kernel, X[0])


def test_fft():
    def kernel(x):
        spectrum = np.fft.rfftn(x)
        return (
            *(np.fft.fft(x), np.fft.ifft(x, 7, 0, "ortho"), np.fft.rfft(x, axis=1), spectrum),
            *(np.fft.irfftn(spectrum, x.shape, (0, 1, 2)), np.fft.fft2(x, norm="forward")),
        )

    assert_like_numpy(kernel, X.astype(np.float32), rtol=1e-5)


def test_frequencies_shifts_and_cumulative_sums():
    def kernel(x):
        frequencies = np.fft.fftfreq(5, 0.1), np.fft.rfftfreq(6)
        return (
            *frequencies,
            np.fft.fftshift(x),
            np.fft.ifftshift(x, 2),
            x.cumsum(axis=1),
            np.cumprod(x, -1),
        )

    assert_like_numpy(kernel, X)


@pytest.mark.parametrize("interpret", [False, True])
def test_with_halo_on_several_axes(interpret):
    found = mrt.kernel(lambda x: mrt.with_halo(x, 2, axis=(0, -1)), interpret=interpret)(X)
    np.testing.assert_array_equal(found, np.pad(X, ((2, 2), (0, 0), (2, 2))))
