"""Small work, which native code hands to NumPy."""

import gc
import operator
import sys
import warnings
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


def test_several_results_keep_their_class():
    x = mnp.asarray(DATA)
    assert type(mnp.meshgrid(x[0], x[1])) is list
    factors = mnp.linalg.qr(x)
    assert type(factors.Q) is type(factors.R) is mrt.Array
    assert_array_equal(factors.R, np.linalg.qr(DATA).R)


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


UFUNCS = sorted({f.__name__ for f in vars(np).values() if type(f) is np.ufunc and not f.signature})
OPERATORS = "add sub mul truediv floordiv mod pow and or xor lshift rshift".split()  # noqa: SIM905
NUMBERS = 2, -1, 0, 300, 2**63, 2**70, 0.5, 1e-60, 1e300, True, 1j, np.float64(3), np.int8(3)


def _outcome(function, *arguments):
    """All that a caller can tell."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result = function(*arguments)
        except Exception as error:
            return type(error).__mro__[-4:], ()
    results = map(np.asarray, [*(result if type(result) is tuple else [result]), *arguments])
    values = [(x.dtype, x.shape, x.tobytes()) for x in results if x.dtype != object]
    return values, [(each.category, str(each.message)) for each in caught]


def _samples(dtype):
    values = np.random.default_rng(0).normal(0, 30, 150)
    values[:6] = 0, -0.0, -1, 1e-40, 6e4, 2
    values = values + 1j * values[::-1] if dtype in "FD" else values
    return values.astype(np.int64 if dtype in "BLQ" else values.dtype).astype(dtype)


@pytest.mark.parametrize("dtype", "?bBiLqefdFD")
def test_ufuncs_give_numpys_bits_warnings_and_errors(dtype):
    data = _samples(dtype)
    for name in UFUNCS:
        calls = ["f(x)", "f(x[::3])", "f(x[::-1])", "f(x[1:], x[:-1])", "f(x[:9], out=x[9:18])"]
        if getattr(np, name).nin == 2:
            calls += ["f(x[::2], x[75:])", "f(x[:-1], x[:-1], x[1:])", "f(x, x, out=x)"]
            calls += ["f(x.reshape(10, 15), x.reshape(15, 10).T)", "f(x[:1], x)", "f(x[7], x)"]
            calls += [f"f(x, n[{at}])" for at in range(len(NUMBERS))]
        for call in [*calls, "f(x[7])", "f(0.0)", "f(2, 0.0)"]:
            ours, theirs = (
                eval(f"lambda x: {call}", {"f": getattr(xp, name), "n": NUMBERS})
                for xp in (mnp, np)
            )
            assert _outcome(ours, mnp.asarray(data)) == _outcome(theirs, data.copy()), (name, call)


@pytest.mark.parametrize("dtype", "?bBiLqefdFD")
def test_operators_and_reductions_give_numpys_bits_warnings_and_errors(dtype):
    data, others = _samples(dtype), ["x", "x[::-1]", "x[3]"]
    others += [f"n[{at}]" for at in range(len(NUMBERS))]
    calls = ["-x", "~x", "abs(x)", "-x[7]", "o.__iadd__(x[1:], x[:-1])"]
    for name in OPERATORS:
        for other in others:
            calls += [f"o.__{name}__(x, {other})", f"o.__i{name}__(x, {other})"]
            calls += [f"o.__{name}__({other}, x)"] * (other not in ("n[11]", "n[12]"))
    calls += [f"x {sign} {other}" for sign in ("==", "<") for other in others]
    for name in "sum", "mean", "prod", "max", "min", "any", "all":
        parts = "x", "x[1:2]", "x[6::3]", "x.reshape(10, 15)", "x.reshape(10, 15).T", "x[:0]"
        calls += [f"{part}.{name}()" for part in parts]
    for call in calls:
        function = eval(f"lambda x: {call}", {"o": operator, "n": NUMBERS})
        assert _outcome(function, mnp.asarray(data)) == _outcome(function, data.copy()), call


def test_errstate_and_a_read_only_array_are_heeded():
    x = mnp.asarray(DATA)
    with np.errstate(divide="raise"), pytest.raises(FloatingPointError, match="in log"):
        mnp.log(x)
    with np.errstate(under="raise"), pytest.raises(FloatingPointError, match="underflow"):
        mnp.array([5e-324, 0, 0]).mean()
    x.setflags(write=False)
    with pytest.raises(ValueError, match="read-only"):
        x += 1


def test_a_third_argument_of_pow_is_not_written_to():
    x, modulus = mnp.arange(4), mnp.full(4, 7)
    with pytest.raises(TypeError):
        pow(x, 2, modulus)
    assert modulus.tolist() == [7] * 4


def test_a_number_that_overflows_warns_once():
    with pytest.warns(RuntimeWarning, match="overflow encountered in cast") as caught:
        1e50 * mnp.ones(4, "f4")[::-1]
    assert len(caught) == 1
