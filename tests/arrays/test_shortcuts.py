"""Small work, which native code hands to NumPy."""

import gc
import sys
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minirt as mrt
import minirt.numpy as mnp
from benchmarks.one_device import small_calls

DATA = np.arange(24.0).reshape(6, 4)
_clear_caches = getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache
"""Python keeps the names of up to 4,096 attributes that it has looked up."""


def test_everyday_calls_give_numpys_bits():
    for work in small_calls.STATEMENTS:
        [found], [right] = (small_calls.trial(work, xp).blocks().values() for xp in (mnp, np))
        assert_array_equal(found, right, work, strict=True)


def test_everyday_calls_leak_nothing():
    trials = [small_calls.trial(work, mnp) for work in small_calls.STATEMENTS]

    def usage(calls):
        for trial, work in zip(trials, small_calls.STATEMENTS, strict=True):
            trial.advance(0, calls if work.endswith(small_calls.READ_BACK) else 1)
        gc.collect()
        _clear_caches()
        counts = [sys.getrefcount(x) for x in (None, mrt.Array, mnp.ones(1).sharding.mesh)]
        return np.array([sys.getallocatedblocks(), *counts])

    before, after = usage(100), usage(300)
    assert max(abs(after - before)) < 200, (before, after)


@pytest.mark.parametrize("show", [np.asarray, mnp.ma.asarray, lambda x: x.__array__()])
@pytest.mark.parametrize("is_viewed", [False, True])
def test_a_launch_sees_later_writes_to_a_result_that_was_shown(show, is_viewed):
    x, negative = mnp.asarray(DATA) + 0, mrt.jit(lambda x: -x)
    seen = show(x)[1:]
    first = negative(x[:] if is_viewed else x)
    seen.setflags(write=False)
    seen.setflags(write=True)
    seen[...] = 0
    assert_array_equal(first, -DATA)
    assert_array_equal(negative(x), -DATA * (np.arange(6) == 0)[:, None])


def test_a_dtype_and_a_copy_can_be_asked_for():
    x = mnp.asarray(DATA)
    assert np.shares_memory(np.asarray(x, float, copy=False), np.asarray(x))
    assert not np.shares_memory(np.array(x), np.asarray(x))
    assert_array_equal(np.asarray(x, np.int8), DATA.astype(np.int8), strict=True)
    with pytest.raises(ValueError, match="copy"):
        np.asarray(x, np.int8, copy=False)


def test_each_of_several_results_is_an_array_or_a_view():
    x = mnp.asarray(DATA)
    for function, given in ("nonzero", ()), ("split", (2,)), ("histogram", ()), ("frexp", ()):
        found, right = getattr(mnp, function)(x, *given), getattr(np, function)(DATA, *given)
        assert type(found) is type(right)
        for ours, theirs in zip(found, right, strict=True):
            assert type(ours) is mrt.Array
            assert (ours.base is x) == (function == "split")
            assert_array_equal(mrt.jit(lambda x: x + 0)(ours), theirs)


def test_integers_of_any_class_are_indices():
    x, [one, last, beyond] = mnp.asarray(DATA), mnp.array([1, -1, 6])
    x[one, np.int64(2)] = x[last, last]
    x[one][0] = -1
    assert x[1].tolist() == [-1, 5, 23, 7]
    assert x[one, 1:].base is x
    with pytest.raises(IndexError):
        x[beyond, one]
    with pytest.raises(ValueError, match="cannot be deleted"):
        del x[0]


def test_out_may_be_given_by_position():
    mask, out = mnp.asarray(DATA > 2), mnp.zeros(4, bool)
    assert mnp.all(mask, 0, out) is out
    assert out.tolist() == [False, False, False, True]


def test_a_new_array_follows_the_current_mesh_and_client():
    first = mnp.zeros(3).sharding.mesh
    with mrt.set_mesh(mrt.make_mesh((2,), ("x",))) as mesh:
        assert mnp.zeros(3).sharding.mesh == mnp.random.rand(3).sharding.mesh == mesh
    assert mnp.zeros(3).sharding.mesh == first
    with mrt.Client(1) as other:
        mrt.set_default_client(other)
        try:
            assert mnp.zeros(3).sharding.mesh.client is other
        finally:
            mrt.set_default_client(first.client)


def test_a_dead_array_stays_dead_when_its_memory_is_used_again():
    x = mnp.asarray(DATA)
    references = [weakref.ref(each) for each in (x + 1, x[1], x.T)]
    kept = [x + 1, x[1], x.T]
    assert [each() for each in references] == [None] * len(kept)


@pytest.mark.parametrize(
    "code",
    [
        "x - n",
        "n - x",
        "x * (n + 0.5)",
        "x - y if n % 2 else x - x",
        "x**n",
        "x ** (n / 2)",
        "n**x",
        "np.maximum(n, x)",
        "x.sum(axis=n % 2)",
        "x.max(0, keepdims=n > 1)",
        "np.where(x > n, n, y)",
        "np.roll(x, n, 0)",
        "np.clip(x, n, 3)",
        "np.round(x / 7, n)",
        "(x.__iadd__(n), x - 1)[1]",
    ],
)
def test_a_repeated_call_on_sharded_arrays_uses_its_own_arguments(code):
    sharding = mrt.NamedSharding(mrt.make_mesh((3,), ("x",)), mrt.P("x"))
    theirs = {"np": np, "x": DATA.copy(), "y": DATA[::-1]}
    ours = {"np": mnp} | {name: mnp.asarray(theirs[name], device=sharding) for name in "xy"}
    for n in 2, 2, 1, 1, 3, 2, 1:
        np.testing.assert_allclose(eval(code, ours, {"n": n}), eval(code, theirs, {"n": n}), 1e-13)


def test_a_repeated_call_still_raises():
    sharding = mrt.NamedSharding(mrt.make_mesh((3,), ("x",)), mrt.P("x"))
    x, small = (mnp.asarray(DATA, dtype, device=sharding) for dtype in (float, np.int8))
    for _ in range(2):
        assert_array_equal(small + 1, DATA + 1)
        assert_array_equal(x / 2.0, DATA / 2)
    with pytest.raises(OverflowError):
        small + 300
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        x / 0.0
    x.delete()
    with pytest.raises(mrt.DeletedError):
        x / 2.0
