"""Random programs of views against NumPy, in each of the ways in which they can run.

`MINIRT_TEST_SCALE=10` tries ten times as many.
"""

import os

import pytest
from view_programs import check_program

import minirt as mrt
import minirt.numpy as mnp
from minirt import P
from minirt.tracing import replay

SCALE = int(os.environ.get("MINIRT_TEST_SCALE", "1"))
SMALL, LARGE = [(12,), (6, 8), (4, 5, 6)], [(150_000,), (300, 420), (40, 50, 60)]
SPECS = [P("a"), P(("a", "b")), P(), P("b", "a"), P(None, "b")]


def check(seeds, shapes, is_sharded=False, **options):
    mesh = mrt.make_mesh((3, 2), ("a", "b"))
    for seed in range(seeds * SCALE):
        shape = shapes[seed % len(shapes)]
        spec = P(*list(SPECS[seed % len(SPECS)])[: len(shape)])
        device = mrt.NamedSharding(mesh, spec) if is_sharded else None
        check_program(mnp, seed, shape, lambda x, at=device: mnp.asarray(x, device=at), **options)


@pytest.fixture
def interpreted(monkeypatch):
    monkeypatch.setenv("MINIRT_INTERPRET", "1")


@pytest.fixture
def fused(monkeypatch):
    """Every tape is compiled at first sight."""
    for name in "_TO_COMPILE", "_TO_COMPILE_A_STEP", "_TO_FUSE":
        monkeypatch.setattr(replay, name, 0)


def test_small():
    check(200, SMALL)


def test_large_call_by_call():
    check(40, LARGE)


def test_large_and_fused(fused, interpreted):
    check(30, LARGE)


def test_large_and_compiled(fused):
    check(4, LARGE)


def test_small_and_sharded(interpreted):
    check(30, SMALL, is_sharded=True)


def test_large_and_sharded(interpreted):
    check(6, LARGE, is_sharded=True)


def test_sharded_and_fused(fused, interpreted):
    check(6, LARGE, is_sharded=True)


def test_sharded_and_compiled():
    check(2, SMALL[1:], is_sharded=True)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_traced(is_sharded, interpreted):
    check(30, SMALL, is_sharded, jit=mrt.jit)
