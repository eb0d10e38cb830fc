"""The borrowed and unfused operations against NumPy and SciPy. Most have run-time lengths."""

import itertools

import numpy as np
import pytest
import scipy.signal
import scipy.special
from ir_running import assert_matches_interpreter, assert_same, build, geometry, run, window_sums

import minirt as mrt
from minirt.compile import ir
from minirt.compile.library.top_k import top_k
from minirt.core.numpy_internals import LINALG_LOOPS

LINALG = LINALG_LOOPS + "."
RNG = np.random.default_rng(1)


def sample(shape, dtype):
    """Small whole numbers, so that sums are exact in any order."""
    real, imag = RNG.integers(-3, 4, (2, *shape))
    return np.asarray(real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


def with_edges(shape, dtype):
    x = sample(shape, dtype)
    if ir.kind(x.dtype) in "fc":
        parts = x.view(x.real.dtype).reshape(-1)
        chosen = RNG.random(parts.size) < 0.3
        parts[chosen] = RNG.choice([np.nan, -np.nan, -0.0, np.inf, -np.inf, 1e-7], chosen.sum())
    elif x.dtype.kind != "b":
        x[RNG.random(shape) < 0.2] = np.iinfo(dtype).max
    return x


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "i1", "u4", "i8", "?", "f2"])
def test_products_of_any_lengths_and_transposes(client, dtype):
    def products(b, x, y, xt, yt):
        pairs = (x, y, 2, 1), (xt, y, 1, 1), (x, yt, 2, 2)
        return [b.dot_general(p, q, ([i], [j]), ([0], [0])) for p, q, i, j in pairs]

    function = build(products, *[sample((1, 1, 1), dtype)] * 4, dynamic=True)
    for m, k, n in [
        (7, 5, 19),
        (1, 9, 4),
        (6, 3, 1),
        (0, 2, 3),
        (3, 0, 2),
        (4, 1, 5),
        (13, 290, 200),
    ]:
        x, y = sample((2, m, k), dtype), sample((2, k, n), dtype)
        assert_same(run(client, function, x, y, x.mT, y.mT), [x @ y] * 3)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i4"])
def test_products_with_a_small_right_factor(client, dtype):
    def products(b, x, y, z):
        x = b.reshape(x, (*x.shape[:2], 9))
        y, z = b.reshape(y, (2, 9, 3)), b.reshape(z, (13, 9))
        return b.dot_general(x, y, ([2], [1]), ([0], [0])), b.dot_general(x, z, ([2], [1]))

    y, z = sample((2, 9, 3), dtype), sample((13, 9), dtype)
    function = build(products, y, y, z, dynamic=True)
    for rows in (0, 1, 50):
        x = sample((2, rows, 9), dtype)
        assert_same(run(client, function, x, y, z), [x @ y, x @ z.T])


@pytest.mark.parametrize("k", [1, 7, 70])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_top_k_prefers_the_lower_position(client, dtype, k):
    function = build(lambda b, x: top_k(b, x, k), np.zeros((1, 1), dtype), dynamic=True)
    for numbers in (sample((3, 2001), float), np.arange(90.0)[None], RNG.normal(size=(2, k))):
        x = numbers.astype(dtype)
        order = np.argsort(-x, stable=True)[:, :k].astype(np.int32)
        assert_same(run(client, function, x), [np.take_along_axis(x, order, 1), order])


def test_products_over_scattered_axes(client):
    x, y = sample((2, 3, 4, 5, 1), float), sample((5, 6, 4, 2), float)
    function = build(lambda b, x, y: b.dot_general(x, y, ([3, 0], [0, 3]), ([2], [2])), x, y)
    assert_same(run(client, function, x, y), [np.einsum("abcde,dfca->cbef", x, y)])


@pytest.mark.parametrize("dtype", ["f4", "f8", "c16", "i1", "u8", "i8", "?", "f2"])
def test_sorts_are_numpys_stable_ones(client, dtype):
    def sorts(b, x):
        positions = b.iota(np.int64, x.shape, 0)
        return b.sort([x], 1)[0], b.sort([x, positions], 0)[1]

    function = build(sorts, sample((1, 1), dtype), dynamic=True)
    for shape in [(70, 45), (2, 700), (0, 3), (3, 0), (9, 1)]:
        for x in (sample(shape, dtype), with_edges(shape, dtype)):
            values, order = run(client, function, x)
            assert values.tobytes() == np.sort(x, 1, stable=True).tobytes()
            np.testing.assert_array_equal(order, np.argsort(x, 0, stable=True))


def test_sort_with_a_comparator_that_has_no_key(client):
    def by_fraction(b, numerators, denominators):
        def precedes(p, r, q, s):
            return b.compare("LT", b.elementwise("multiply", p, s), b.elementwise("multiply", r, q))

        return b.sort([numerators, denominators], 0, precedes)

    function = build(by_fraction, *[np.zeros((1, 1), int)] * 2, dynamic=True)
    for n in (0, 1, 2, 16, 37):
        p, q = sample((n, 3), int), RNG.integers(1, 5, (n, 3))
        order = np.argsort(p / q, 0, stable=True)
        assert_same(run(client, function, p, q), [np.take_along_axis(x, order, 0) for x in (p, q)])
        assert_matches_interpreter(client, function, [[p, q]])


def test_ufunc_loops_give_numpys_bits(client):
    def call(b, z, x):
        return (
            b.elementwise("tanh", z),
            *b.ufunc("numpy.frexp", [x], [x.type, ir.Type(np.dtype(np.intc), x.shape)]),
            *b.ufunc("scipy.special.gamma", [x], [x.type]),
        )

    function = build(call, np.zeros(1, np.complex64), np.zeros(1), dynamic=True)
    for n in (0, 1, 50):
        z, x = with_edges((n,), np.complex64), with_edges((n,), float)
        with np.errstate(all="ignore"):
            expected = [np.tanh(z), *np.frexp(x), scipy.special.gamma(x)]
        assert_same(run(client, function, z, x), expected)


def test_a_ufunc_without_such_a_loop_is_refused(client):
    z = np.zeros(2, complex)
    with pytest.raises(mrt.CompileError, match=r"numpy\.cbrt has no loop"):
        run(client, build(lambda b, z: b.ufunc("numpy.cbrt", [z], [z.type]), z), z)


def test_generalised_ufuncs(client):
    def factorise(b, a):
        shorter = ir.Type(a.dtype, (a.shape[0], a.shape[2]))
        packed, tau = b.ufunc(LINALG + "qr_r_raw", [a], [a.type, shorter])
        return (
            *b.ufunc(LINALG + "qr_reduced", [packed, tau], [a.type]),
            *b.ufunc(LINALG + "svd", [a], [shorter]),
            a,
        )

    function = build(factorise, np.zeros((1, 1, 1)), dynamic=True)
    for shape in [(3, 6, 4), (0, 2, 2)]:
        a = RNG.normal(size=shape)
        assert_same(run(client, function, a), [np.linalg.qr(a).Q, np.linalg.svdvals(a), a], 1e-12)
        assert_matches_interpreter(client, function, [[a]], rtol=1e-12)


def test_transforms_of_any_lengths(client):
    def transforms(b, x):
        half = b.fft(x, "RFFT", x.shape[1:])
        whole = b.fft(b.convert(x, np.complex64), "FFT", x.shape[1:])
        return half, b.fft(half, "IRFFT", x.shape[1:]), whole, b.fft(whole, "IFFT", x.shape[2:])

    function = build(transforms, np.zeros((1, 1, 1), np.float32), dynamic=True)
    for shape in [(2, 5, 6), (3, 4, 7), (0, 2, 2), (1, 1, 1)]:
        x = sample(shape, np.float32)
        expected = [np.fft.rfft2(x), x, np.fft.fft2(x), np.fft.fft(x, axis=1)]
        assert_same(run(client, function, x), expected, 1e-5)


@pytest.mark.parametrize("axis", [0, 1])
def test_gather_clamps_and_scatter_skips(client, axis):
    def index(b, x, i):
        taken = b.take(x, i, axis)
        return taken, *b.scatter(
            [x],
            i,
            [taken],
            "add",
            update_window_dims=[1 - axis],
            inserted_window_dims=[axis],
            scatter_dims_to_operand_dims=[axis],
            index_vector_dim=1,
        )

    function = build(index, np.zeros((1, 1), np.float32), np.zeros(1, int), dynamic=True)
    extremes = [np.iinfo(int).min, np.iinfo(int).max]
    for shape, i in itertools.product([(11, 19), (1, 1)], [[3, 0, 3, -1, 25, *extremes], []]):
        x, i = sample(shape, np.float32), np.array(i, int)
        fitting, added = i[(i >= 0) & (i < shape[axis])], x.copy()
        np.add.at(added.swapaxes(0, axis), fitting, x.swapaxes(0, axis)[fitting])
        assert_same(run(client, function, x, i), [x.take(i, axis, mode="clip"), added])


@pytest.mark.parametrize("width", [3, 130])
def test_moving_sums(client, width):
    def moving(b, x):
        return window_sums(b, x, (1, width, 1), None, padding)

    padding = (0, 0), (width - 1, 0), (0, 0)
    function = build(moving, np.zeros((1, 1, 1)), dynamic=True)
    for n in (1, 131, 300):
        x = sample((2, n, 5), float)
        views = np.lib.stride_tricks.sliding_window_view(np.pad(x, padding), width, 1)
        assert_same(run(client, function, x), [views.sum(-1)])


@pytest.mark.parametrize("features", [(1, 1), (3, 21)])
def test_convolution_of_any_lengths(client, features):
    def convolve(b, x, kernel):
        x = b.reshape(x, (*x.shape[:-1], features[0]))
        space = (b.size_add(b.size_sub(x.shape[i + 1], kernel.shape[i]), 1) for i in range(2))
        kernel = b.reshape(kernel, (*kernel.shape[:2], *features))
        return b.convolution(x, kernel, (x.shape[0], *space, features[1]), geometry(2))

    function = build(convolve, *[np.zeros((1, 1, 1, 1))] * 2, dynamic=True)
    for space, window in [((9, 23), (2, 3)), ((12, 12), (10, 11))]:
        x, kernel = sample((2, *space, features[0]), float), sample((*window, *features), float)
        planes = [
            scipy.signal.correlate(x, k[None], "valid", "direct")
            for k in kernel.transpose(3, 0, 1, 2)
        ]
        assert_same(run(client, function, x, kernel), [np.concatenate(planes, -1)])
