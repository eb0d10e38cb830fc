import dataclasses
import functools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

import minirt as mrt
import minirt.numpy as mnp
from minirt import P

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def mesh():
    with mrt.set_mesh(mrt.make_mesh((3, 2), ("x", "y"))):
        yield


@pytest.mark.parametrize("boundary", ["reflect", "mirror", "nearest", "wrap", "constant", 2.5])
@pytest.mark.parametrize(
    ("shape", "spec", "depth"),
    [((11, 9), P("x", "y"), (5, 1)), ((4, 3), P(("y", "x")), 5), ((1, 5), P("y", "x"), (2, 0))],
)
def test_a_filter_gives_what_it_gives_for_the_whole(shape, spec, depth, boundary):
    values = rng.integers(9, size=shape).astype(float)
    weights = rng.integers(9, size=2 * np.broadcast_to(depth, 2) + 1)
    mode = {"mode": boundary} if isinstance(boundary, str) else {"mode": "constant", "cval": 2.5}
    x = mnp.asarray(values, device=spec)
    f = functools.partial(ndimage.correlate, weights=weights)
    y = mrt.map_overlap(f, x, depth, boundary=boundary)
    assert y.sharding == x.sharding
    assert_array_equal(y, f(values, **mode))


def test_the_function_may_write_to_its_block_and_change_the_dtype():
    def rises(block):
        block[1:] -= block[:-1].copy()
        return block > 0

    values = rng.integers(9, size=10)
    x = mrt.device_put(values, P("x"), sizes={0: [7, 0, 3]})
    y = mrt.map_overlap(rises, x, {-1: 1}, boundary=0)
    assert y.block_sizes(0) == (7, 0, 3)
    assert_array_equal(np.asarray(y), np.diff(values, prepend=0) > 0, strict=True)
    assert_array_equal(x, values)
    assert mrt.map_overlap(rises, np.ones((0, 2)), 1).shape == (0, 2)


def test_mistakes_are_explained():
    x = mnp.ones(6, device=P("x"))
    with pytest.raises(ValueError, match="keep the shape"):
        mrt.map_overlap(np.diff, x, 1)
    with pytest.raises(ValueError, match="one for each"):
        mrt.map_overlap(np.sin, x, (1, 1))
    with pytest.raises(ValueError, match="depth"):
        mrt.map_overlap(np.sin, x, -1)
    with pytest.raises(ValueError, match="'nearest'"):
        mrt.map_overlap(np.sin, x, 1, boundary="edge")
    with pytest.raises(ValueError, match="cannot hold the boundary"):
        mrt.map_overlap(np.sin, x.astype(int), 1, boundary=np.nan)
    with pytest.raises(TypeError, match="outside jit"):
        mrt.jit(lambda x: mrt.map_overlap(np.sin, x, 1))(x)


def test_the_functions_exception_comes_out_as_it_is():
    @dataclasses.dataclass(frozen=True)
    class Frozen(Exception):
        code: int

    def fail(block):
        raise Frozen(1)

    with pytest.raises(Frozen):
        mrt.map_overlap(fail, mnp.ones(8), 1)
