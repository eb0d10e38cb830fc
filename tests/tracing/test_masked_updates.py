"""In a trace, what a mask selects can be updated, though its length is not known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import minirt as mrt
import minirt.numpy as mnp
from minirt import P

X = np.random.default_rng(0).normal(size=(7, 4, 5))
Y = np.random.default_rng(1).integers(-3, 4, X.shape)


def run(statement, xp, x, y):
    exec(statement, {"np": np, "xp": xp, "x": x, "y": y})
    return x, y


@pytest.mark.parametrize("spec", [P(), P("x"), P(None, "x")], ids=str)
@pytest.mark.parametrize(
    "statement",
    [
        "x[x < 0] += 10",
        "m = y > 0; x[m] *= x.max() - y[m]; y[m] //= 2",
        "x[x > 0] = xp.sqrt(x[x > 0]) + np.log(x[x > 0])",
        "y[y > 0] **= y[y > 0]",
        "x[y[:, 0, 0] > 0] -= x[0]",
        "x[1:, y[0, :, 0] > 0] /= np.arange(1, 6)",
        "x[2, :, y[0, 0] > 0] += np.arange(4)",
        "m = x < 0; kept = x[m]; x += 1; y[m] = -3 * kept",
    ],
)
def test_against_numpy(statement, spec):
    traced = mrt.jit(run, static_argnums=0)
    found = traced(statement, mnp, mnp.asarray(X, device=spec), mnp.asarray(Y, device=spec))
    for x, expected in zip(found, run(statement, np, X.copy(), Y.copy()), strict=True):
        assert_allclose(np.asarray(x), expected, strict=True)


@pytest.mark.parametrize(
    "statement",
    [
        "x[x < 0] = x[x > 0]",
        "x[x < 0] += x[x > 0]",
        "x[x < 0] += np.arange(140)",
        "x[x < 0] -= x[x < 0].mean()",
        "x += x[x < 0]",
        "len(x[x < 0])",
        "m = x < 0; kept = x[m]; m[0] = True; x[m] = kept",
    ],
)
def test_what_needs_the_length_is_refused(statement):
    with pytest.raises(TypeError, match="depends on the data"):
        mrt.jit(run, static_argnums=0).lower(statement, mnp, X, Y)


def test_an_update_in_place_keeps_its_kind():
    with pytest.raises(TypeError, match="in place"):
        mrt.jit(run, static_argnums=0).lower("y[y > 0] += 0.5", mnp, X, Y)
