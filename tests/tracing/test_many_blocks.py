"""With many blocks, data goes only to a device's partners."""

import numpy as np
import pytest

import minirt as mrt
import minirt.numpy as mnp
from minirt import P

VALUES = np.random.default_rng(0).integers(-9, 9, (403, 3))


@pytest.fixture(scope="module")
def wide():
    with mrt.Client(82) as client:
        yield mrt.NamedSharding(
            mrt.make_mesh((2, 41), ("y", "x"), devices=client.devices()), P("x", "y")
        )


def moved(xp, x):
    scans = xp.cumsum(x, 0), xp.maximum.accumulate(x - 20)
    return xp.roll(x, 177, 0), x[150:] + x[:-150], x[:20] + x[-20:], x.reshape(13, 31, 3), *scans


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("sizes", [None, {0: [0, 21, 7, 12] * 10 + [3]}], ids=["even", "ragged"])
def test_far_moves_and_scans_give_numpys_values(wide, is_traced, sizes):
    x = mrt.device_put(VALUES, wide, sizes=sizes)
    found = mrt.jit(lambda x: moved(mnp, x))(x) if is_traced else moved(mnp, x)
    for ours, expected in zip(found, moved(np, VALUES), strict=True):
        np.testing.assert_array_equal(np.asarray(ours), expected, strict=True)


def test_no_device_hears_from_all_the_others(wide):
    text = mrt.jit(lambda x: moved(mnp, x)).lower(mrt.device_put(VALUES, wide)).as_text()
    assert "exchange" in text and "all_to_all" not in text and "all_gather" not in text


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("shape", [(403, 3), (5, 100, 2), (60, 50), (0, 7)])
def test_a_reshard_to_another_dimension_keeps_the_values(wide, is_traced, shape):
    values = np.arange(np.prod(shape), dtype=np.float32).reshape(shape)
    rows, columns = (mrt.NamedSharding(wide.mesh, spec) for spec in (P(("y", "x")), P("y", "x")))
    x, y = mrt.device_put(values, rows), mrt.device_put(values, columns)

    def both_ways(x, y):
        return mnp.sort(-x, 0), x + y, y - 2 * x

    found = mrt.jit(both_ways)(x, y) if is_traced else both_ways(x, y)
    for ours, expected in zip(found, (np.sort(-values, 0), 2 * values, -values), strict=True):
        np.testing.assert_array_equal(np.asarray(ours), expected, strict=True)


@pytest.mark.parametrize("size", [1, 30, 41, 403, 1000])
def test_a_sort_of_short_blocks_is_stable_and_gathers_nothing(wide, size):
    values = np.random.default_rng(size).choice([-1.5, -0.0, 0.0, 2, 3, np.inf, np.nan], size)
    x = mrt.device_put(values, mrt.NamedSharding(wide.mesh, P("x")))
    order = np.argsort(values, stable=True)
    np.testing.assert_array_equal(np.asarray(mnp.argsort(x, stable=True)), order, strict=True)
    assert np.asarray(mnp.sort(x, stable=True)).tobytes() == values[order].tobytes()
    assert "all_gather" not in mrt.jit(mnp.sort).lower(x).as_text()
