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
    assert_like_numpy(kernel, X, X[0].T.copy(), X.reshape(3, 5, 4))
    assert_like_numpy(lambda m, x: (m @ x, m[0] @ x, np.dot(m, x)), X[0, :2, :4] > 0.5, X > 0.5)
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


def test_the_lengths_and_axes_of_several_transforms():
    def kernel(x, n):
        return np.fft.fftn(x, (-1, 3), (0, 2)), np.fft.irfft2(x, (2, n)), np.fft.rfft2(x, (n, n))

    assert_like_numpy(kernel, X, -1)
    with pytest.raises(mrt.CompileError, match="axes is empty"):
        mrt.kernel(lambda x: np.fft.fftn(x, axes=()))(X)


def test_axes_lengths_and_widths_that_are_known_only_at_run_time():
    def kernel(x, axis, n, widths):
        strided = x[::-1, :, ::2]
        return (
            *(np.fft.rfft(strided, n, axis), np.fft.irfft(x, n, axis), np.fft.fftshift(x, axis)),
            *(np.cumsum(strided, axis), np.cumsum(x > 0.5, axis), np.fft.fftfreq(n)),
            np.pad(strided, widths, constant_values=widths[0]),
            *(np.pad(x, (n, 1), "reflect"), np.pad(x[:1], widths, "symmetric")),
        )

    compiled = mrt.kernel(kernel)
    for axis, n in ((0, 2), (1, 7), (-1, 4), (-3, 1)):
        arguments = X, axis, n, np.array([[0, 1], [2, 0], [1, n]])
        for ours, theirs in zip(compiled(*arguments), kernel(*arguments), strict=True):
            np.testing.assert_allclose(ours, theirs, 1e-12, 1e-12, strict=True)
    for axis, n, widths, error, message in [
        (3, 2, [[1]], np.exceptions.AxisError, "out of bounds"),
        (0, 0, [[1]], ValueError, "Invalid number of FFT"),
        (0, -(2**40), [[1]], ValueError, "Invalid number of FFT"),
        (0, 2, [[1, -9]], ValueError, "negative widths"),
        (0, 2, [[1], [2]], ValueError, "one pair for each axis"),
    ]:
        with pytest.raises(error, match=message):
            compiled(X, axis, n, np.array(widths))[0].block_until_ready()


def test_a_cumulative_sum_or_product_rounds_as_numpys_does():
    x = np.random.default_rng(1).normal(1, 0.01, (2, 3000)).astype(np.float32)
    assert_like_numpy(lambda x: (x.cumsum(axis=1), x.T.cumprod(axis=0)), x, rtol=0)


def test_a_kernel_can_catch_a_routines_error_and_its_loops_free_their_arrays():
    def kernel(x, width):
        total = 0.0
        for _ in range(200):
            total += np.pad(x, 1)[1]
        try:
            return total + np.pad(x, width, "wrap")[0]
        except Exception:
            return -total

    with mrt.Client(1, memory_limit=2**22) as client:
        compiled = mrt.kernel(kernel, device=client.devices()[0])
        assert [float(compiled(np.ones(2**15), width)) for width in (1, -1)] == [201, -200]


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


def test_a_read_only_block_in_either_layout():
    def kernel(x):
        rows, columns = np.ascontiguousarray(x[:, ::2]), np.asfortranarray(x)
        rows[0] += 1
        columns[0] += 1
        return rows, columns, np.asfortranarray(x.T), np.array(rows.strides + columns.strides)

    x = np.arange(12.0).reshape(3, 4)
    for found, expected in zip(mrt.kernel(kernel)(x), kernel(x), strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)
