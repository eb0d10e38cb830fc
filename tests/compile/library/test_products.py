"""Products and convolutions at sizes that take each way of splitting and packing them."""

import jax
import ml_dtypes
import numpy as np
import pytest
from ir_running import assert_same, build, run
from jax import lax

from minirt.compile.stablehlo import read_module

RNG = np.random.default_rng(2)


def sample(shape, dtype="f4", limit=3):
    """Small whole numbers, so that sums are exact in any order."""
    real, imag = RNG.integers(-limit, limit, (2, *shape))
    return np.asarray(real + 1j * imag if np.dtype(dtype).kind == "c" else real).astype(dtype)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "i4"])
def test_large_products_of_every_form(client, dtype):
    def products(b, x, y, xt, yt):
        pairs = (x, y, 1, 0), (xt, y, 0, 0), (x, yt, 1, 1), (x, x, 1, 1), (y, y, 0, 0)
        return [b.dot_general(p, q, ([i], [j])) for p, q, i, j in pairs]

    function = build(products, *[sample((1, 1), dtype)] * 4, dynamic=True)
    for m, k, n in [(401, 300, 290), (3, 700, 520), (70, 9000, 20), (13, 2100, 129), (800, 17, 1)]:
        x, y = sample((m, k), dtype), sample((k, n), dtype)
        p, q = (z.astype(np.result_type(z, float)) for z in (x, y))
        expected = [z.astype(dtype) for z in (*[p @ q] * 3, p @ p.T, q.T @ q)]
        assert_same(run(client, function, x, y, x.T, y.T), expected)


@pytest.mark.parametrize(
    ("left", "right", "wide"),
    [
        ("i1", "i1", "i4"),
        ("u1", "i2", "i4"),
        (*[ml_dtypes.bfloat16] * 2, "f4"),
        ("f4", "i1", "f4"),
        ("f2", "f2", "f4"),
    ],
)
@pytest.mark.parametrize(("m", "k", "n"), [(50, 131, 70), (5, 64, 48), (40, 90, 3), (3, 500, 2)])
def test_products_of_narrow_factors(client, left, right, wide, m, k, n):
    def products(b, x, y, yt):
        pairs = (y, 1), (yt, 2)
        return [b.dot_general(x, z, ([2], [axis]), ([0], [0]), wide) for z, axis in pairs]

    x, y = sample((2, m, k), left, 128), sample((2, k, n), right, 128)
    expected = (x.astype(float) @ y.astype(float)).astype(wide)
    assert_same(run(client, build(products, x, y, y.mT), x, y, y.mT), [expected] * 2)


def convolve(x, w, strides=None, padding="VALID", **options):
    space = "XYZ"[: x.ndim - 2]
    layout = f"N{space}C", f"{space}IO", f"N{space}C"
    strides = strides or (1,) * len(space)
    return lax.conv_general_dilated(x, w, strides, padding, dimension_numbers=layout, **options)


def run_jax(client, function, *arguments):
    return run(client, read_module(jax.jit(function).lower(*arguments).as_text()), *arguments)


@pytest.mark.parametrize(
    ("image", "kernel", "options"),
    [
        ((2, 9, 8, 5), (3, 4, 5, 7), {"lhs_dilation": (2, 3), "padding": ((2, 1), (-1, 5))}),
        ((1, 20, 6), (2, 6, 1), {"lhs_dilation": (5,), "padding": ((7, 0),)}),
        ((2, 7, 6, 3), (2, 3, 3, 1), {"lhs_dilation": (1, 2), "padding": ((0, 0), (2, 2))}),
        ((3, 30, 41, 6), (3, 3, 6, 2), {"padding": ((1, -1), (1, 1)), "rhs_dilation": (1, 2)}),
        ((2, 11, 9, 37), (3, 2, 37, 2), {"padding": ((1, -1), (0, 2)), "strides": (2, 1)}),
        ((3, 50, 64), (4, 64, 1), {"rhs_dilation": (3,)}),
        ((5, 40), (40, 2), {}),
        ((1, 5, 6, 7, 1), (2, 2, 3, 1, 1), {}),
        ((1, 9000, 1), (300, 1, 1), {}),
        ((20, 12, 12, 9), (10, 10, 9, 1), {"padding": ((1, 1), (0, 0)), "strides": (1, 2)}),
        ((19, 12, 12, 4), (5, 5, 4, 19), {"batch_group_count": 19, "rhs_dilation": (2, 2)}),
        ((4, 40, 40, 70), (3, 3, 1, 70), {"feature_group_count": 70, "strides": (2, 1)}),
        ((4, 20, 20, 32), (3, 3, 16, 48), {"feature_group_count": 2}),
    ],
)
def test_convolutions_in_any_layout(client, image, kernel, options):
    last = len(image) - 1
    x_order, kernel_order = (last, *range(1, last), 0), (last - 1, *range(last - 1), last)

    def convolutions(x, w, xt, wt):
        xt, wt = xt.transpose(np.argsort(x_order)), wt.transpose(np.argsort(kernel_order))
        return convolve(x, w, **options), convolve(xt, wt, **options)

    x, w = sample(image), sample(kernel)
    arguments = [x, w, x.transpose(x_order), w.transpose(kernel_order)]
    expected = np.asarray(convolve(x, w, **options))
    assert_same(run_jax(client, convolutions, *arguments), [expected] * 2)


def test_a_nan_reaches_only_its_own_windows_of_a_transposed_convolution(client):
    x, w = sample((1, 9, 9, 2)), sample((3, 3, 2, 5))
    x[0, 4, 4, 0] = np.nan
    options = {"lhs_dilation": (2, 2), "padding": ((2, 2), (2, 2))}
    (y,) = run_jax(client, lambda x, w: convolve(x, w, **options), x, w)
    assert np.isnan(y).sum() == 3 * 3 * 5
