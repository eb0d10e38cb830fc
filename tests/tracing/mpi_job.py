"""Each process of an MPI job runs this: the same chains, a loop, and an index out of bounds."""

import functools
import sys

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from tracing_support import STEPS, check_chain, get_masked
from view_programs import check_program

import minirt as mrt
import minirt.numpy as mnp
from minirt import P, random

mrt.distributed.initialize(2)
meshes = [mrt.make_mesh((2, 2), ("a", "b")), mrt.make_mesh((4,), ("a",))]


@settings(
    max_examples=2,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
    phases=[Phase.generate],
)
@given(st.data())
def chains(data):
    for number, first in enumerate(STEPS):
        is_traced = data.draw(st.booleans()) and first is not get_masked
        check_chain(data.draw, meshes[number % 2], first, is_traced, mrt.process_allgather)


def diffuse(xp, u):
    def step(_, u):
        return u + 0.25 * (xp.roll(u, 1, 0) + xp.roll(u, -1, 0) - 2 * u)

    return mrt.fori_loop(0, 5, step, u)


chains()
for seed, spec in enumerate([P("a"), P("b", "a"), P(), P(None, "b")]):
    place = functools.partial(mnp.asarray, device=mrt.NamedSharding(meshes[0], spec))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINIRT_INTERPRET", "1")
        for shape in (6, 8), (300, 420):
            check_program(mnp, seed, shape, place, read=mrt.process_allgather, count=10)
grid = np.arange(33.0).reshape(11, 3) % 7
key, weights = random.key(1), mnp.asarray(grid[0])  # With no mesh, on each process's own device.
with mrt.set_mesh(meshes[1]):
    u = mnp.asarray(grid, device=P("a"))
    assert float(mrt.jit(diffuse, static_argnums=0)(mnp, u)[7, 1]) == diffuse(np, grid)[7, 1]
    assert float((u @ weights).sum()) == (grid @ grid[0]).sum()
    cut = random.uniform(key, (9,), device=P("a"))
    assert (mrt.process_allgather(cut) == np.asarray(random.uniform(random.key(1), (9,)))).all()
    with pytest.raises(IndexError, match="Index 11 is out of bounds"):
        u[mnp.asarray([0, 1, 2, 11], device=P("a"))].block_until_ready()
    total, row = u.sum(), u[9]
    if mrt.process_index() == 1:  # Reads are local.
        assert (float(total), row.tolist()) == (grid.sum(), grid[9].tolist())
    row -= 1
    assert float(u.sum()) == grid.sum() - 3
    with pytest.warns(UserWarning, match="trim_zeros"):
        trimmed = mnp.trim_zeros(mnp.asarray(np.arange(99_999.0), device=P("a")))
    assert float(trimmed[0]) == 1
    with pytest.raises(ValueError, match="read-only"):
        trimmed[0] = 5
sys.stdout.write("passed\n")
