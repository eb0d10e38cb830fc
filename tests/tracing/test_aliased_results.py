"""Results that are arguments, or views of them or of each other, in every order."""

import itertools
import random

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minirt as mrt
import minirt.numpy as mnp
from minirt import P

VIEWS = {
    "whole": lambda x: x,
    "tail": lambda x: x[1:],
    "head": lambda x: x[:-20],
    "rows": lambda x: x.reshape(-1, 10),
}
BASES = {
    "x": lambda x, y: x,
    "y": lambda x, y: y,
    "sum": lambda x, y: x + y,
    "loop": lambda x, y: mrt.fori_loop(0, 2, lambda _, s: 2 * s, x),
}


def check(picks, donated, spec):
    def f(x, y):
        bases = {name: BASES[name](x, y) for name, _ in picks}
        return [VIEWS[view](bases[name]) for name, view in picks]

    data = np.arange(3000.0), np.ones(3000)
    found = mrt.jit(f, donate_argnums=donated)(*(mnp.asarray(x, device=spec) for x in data))
    while found:  # Each result outlives the others in turn, while memory is used again.
        mrt.device_put(np.full(3000, -1.0), spec).block_until_ready()
        for x, expected in zip(found, f(*data), strict=False):
            assert_array_equal(x, expected)
        found.pop()


@pytest.mark.parametrize("base", ["x", "sum"])
@pytest.mark.parametrize("views", [*itertools.permutations(["whole", "tail", "rows"])])
def test_views_of_one_donated_array(base, views):
    check([(base, view) for view in views], 0, P("x"))


@pytest.mark.parametrize("seed", range(12))
def test_random_results(seed):
    rng = random.Random(seed)
    picks = rng.choices([*itertools.product(BASES, VIEWS)], k=5)
    check(picks, rng.choice([(), 0, 1, (0, 1)]), rng.choice([P(), P("x")]))
