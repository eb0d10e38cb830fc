"""Rows that are long enough to be split, against NumPy."""

import numpy as np
import pytest
from ir_running import assert_same, build, run

from minirt.compile.library.sort import select

RNG = np.random.default_rng(5)


def rows(n, dtype):
    """Random, sorted, nearly sorted, reversed, constant, few values, and clusters with outliers."""
    ramp, is_float = np.arange(n), np.dtype(dtype).kind == "f"
    clusters = RNG.integers(0, 9, n) * 2**40 + RNG.integers(0, 999, n) + 2**52
    found = [RNG.integers(-(2**62), 2**62, n), ramp, ramp + RNG.integers(0, 3, n), -ramp]
    found = np.array([*found, 0 * ramp + 5, RNG.integers(0, 2, n), clusters]).astype(dtype)
    found[-1, :2] = [np.nan, -np.inf] if is_float else [np.iinfo(dtype).max, np.iinfo(dtype).min]
    if is_float:
        found[-2, RNG.random(n) < 0.7] = np.nan
    return found


@pytest.mark.parametrize("dtype", ["f4", "f8", "i2", "i8", "u8"])
def test_sort_argsort_and_select(client, dtype):
    def everything(b, x, ranks):
        order = b.sort([x, b.iota(np.int64, x.shape, 1)], 1)[1]
        return b.sort([x], 1)[0], order, select(b, x, ranks)

    function = build(everything, rows(2, dtype), np.zeros(1, int), dynamic=True)
    short, long = rows(300, dtype), rows(70_001, dtype)
    for x in (short, long, *long[:, None]):
        ranks = np.array([10, x.shape[1] // 2, x.shape[1] // 2 + 1, x.shape[1] - 1])
        *found, parted = run(client, function, x, ranks)
        expected = np.sort(x)
        assert_same(found, [expected, np.argsort(x, stable=True)])
        pieces = np.split(parted, sorted([*ranks, *ranks + 1]), 1)
        assert_same([np.concatenate([np.sort(piece) for piece in pieces], 1)], [expected])
