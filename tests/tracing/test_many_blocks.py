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
    return xp.roll(x, 177, 0), x[150:] + x[:-150], xp.cumsum(x, 0), xp.maximum.accumulate(x - 20)


@pytest.mark.parametrize("is_traced", [False, True])
@pytest.mark.parametrize("sizes", [None, {0: [0, 21, 7, 12] * 10 + [3]}], ids=["even", "ragged"])
def test_far_moves_and_scans_give_numpys_values(wide, is_traced, sizes):
    x = mrt.device_put(VALUES, wide, sizes=sizes)
    found = mrt.jit(lambda x: moved(mnp, x))(x) if is_traced else moved(mnp, x)
    for ours, expected in zip(found, moved(np, VALUES), strict=True):
        np.testing.assert_array_equal(np.asarray(ours), expected, strict=True)


def test_no_device_hears_from_all_the_others(wide):
    text = mrt.jit(lambda x: moved(mnp, x)).lower(mrt.device_put(VALUES, wide)).as_text()
    assert "collective_permute" in text and "all_to_all" not in text and "all_gather" not in text
