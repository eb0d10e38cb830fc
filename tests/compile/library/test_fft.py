"""Transforms in lanes, folded ones and borrowed ones, against NumPy's in double precision."""

import numpy as np
import pytest
from ir_running import build, run

RNG = np.random.default_rng(3)
SHAPES = [
    *((19, n) for n in (1, 2, 4, 6, 16, 22, 32, 35, 70, 128, 400, 1024)),
    *((1, n) for n in (8, 512, 1024, 1029, 1031, 2 * 3**7, 2**15)),
    (5, 20_000),
    (300, 26),
]


def assert_close(found, expected):
    assert found.shape == expected.shape
    error = np.linalg.norm(found - expected) / np.linalg.norm(expected)
    assert error < 5 * np.finfo(found.dtype).eps, found.shape


@pytest.mark.parametrize("real", ["f4", "f8"])
def test_transforms_of_any_length(client, real):
    def transforms(b, x, z, columns):
        n = x.shape[1]
        spectrum = b.slice(z, (0, 0), (z.shape[0], b.size_add(b.size_div(n, 2), 1)))
        rows = b.transpose(columns, (0, 2, 1))
        return [
            *(b.fft(y, kind, [n]) for y in (z, rows) for kind in ("FFT", "IFFT")),
            b.fft(x, "RFFT", [n]),
            b.fft(spectrum, "IRFFT", [n]),
        ]

    def arguments(shape):
        x, y = RNG.standard_normal((2, *shape), real)
        return x, x + 1j * y, np.stack([x.T - 1j * y.T, y.T])

    function = build(transforms, *arguments((1, 1)), dynamic=True)
    for shape in SHAPES:
        given = arguments(shape)
        x, z, columns = (y.astype(np.result_type(y, float)) for y in given)
        expected = [f(y) for y in (z, columns.mT) for f in (np.fft.fft, np.fft.ifft)]
        expected += np.fft.rfft(x), np.fft.irfft(z, shape[1])
        for found, wanted in zip(run(client, function, *given), expected, strict=True):
            assert_close(found, wanted)


@pytest.mark.parametrize("n", [11 * 13 * 2, 23 * 16, 1009, 2 * 101])
def test_constant_lengths_with_large_prime_factors(client, n):
    def transforms(b, x, z):
        return b.fft(z, "FFT", [n]), b.fft(z, "IFFT", z.shape), b.fft(x, "RFFT", [n])

    x, y = RNG.standard_normal((2, 29, n))
    z = x + 1j * y
    expected = np.fft.fft(z), np.fft.ifft2(z), np.fft.rfft(x)
    for found, wanted in zip(run(client, build(transforms, x, z), x, z), expected, strict=True):
        assert_close(found, wanted)


def test_a_nan_stays_in_its_own_signal(client):
    x = RNG.standard_normal((21, 64))
    x[[3, 20], 5] = np.nan
    (y,) = run(client, build(lambda b, x: b.fft(x, "RFFT", [64]), x), x)
    assert np.flatnonzero(np.isnan(y).any(1)).tolist() == [3, 20]
