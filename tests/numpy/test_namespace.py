"""The names of `minirt.numpy`: how they present themselves, and those that NumPy does for it."""

import copy
import inspect
import pickle
import types
import typing
import warnings

import numpy as np
import pandas as pd
import pytest
from numpy_cases import VALUES, assert_same, uneven
from scipy import stats

import minirt as mrt
import minirt.numpy as mnp

A = VALUES["a"]
each_module = pytest.mark.parametrize("module", [mnp, mnp.linalg, mnp.fft, mrt.random])


def built(module):
    values = (value for name, value in vars(module).items() if name[0] != "_")
    return [f for f in values if callable(f) and not isinstance(f, type) and not borrowed(f)]


def borrowed(function):
    return getattr(function, "__wrapped__", None) is not None


@pytest.fixture
def mesh():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*does not run on the devices")
        yield mrt.make_mesh((3,), ("x",))


@each_module
def test_functions_document_themselves_in_the_users_types(module):
    assert len(built(module)) >= 9
    for function in built(module):
        assert len(function.__doc__.split()) >= 4, function
        assert "Tracer" not in str(inspect.signature(function))
        if inspect.isfunction(function):
            assert "Tracer" not in str(typing.get_type_hints(function))


@each_module
def test_functions_pickle_by_their_public_names(module):
    for function in built(module):
        assert function.__module__ in (module.__name__, "minirt.numpy")
        assert pickle.loads(pickle.dumps(function)) is function


@each_module
def test_supporting_modules_are_hidden(module):
    found = {name for name, value in vars(module).items() if isinstance(value, types.ModuleType)}
    assert all(hasattr(np, name) for name in found if name[0] != "_")


@pytest.mark.parametrize("path", ["", "linalg", "fft", "random", "lib", "ma", "polynomial"])
def test_every_name_of_numpy_is_there(path):
    ours, theirs = (getattr(module, path) if path else module for module in (mnp, np))
    assert set(theirs.__all__) <= set(dir(ours))
    assert all(hasattr(ours, name) for name in theirs.__all__ if name != "f2py")


def test_submodules_are_imported_as_numpys_are(mesh):
    from minirt.numpy.lib.stride_tricks import sliding_window_view

    assert_same(sliding_window_view(mnp.arange(4), 3), [[0, 1, 2], [1, 2, 3]])
    for value in (sliding_window_view, mnp.vander, mnp.r_, mnp.random.rand):
        assert pickle.loads(pickle.dumps(value)) is value
    with pytest.raises(ModuleNotFoundError):
        import minirt.numpy.absent  # noqa: F401
    with pytest.raises(AttributeError, match="float64"):
        _ = mnp.float_


@pytest.mark.parametrize(
    "case",
    [
        "xp.mgrid[0:2, 0:1:3j], xp.ogrid[:3, :2], xp.r_[x[0], 1:3], xp.c_[x, x]",
        "xp.vectorize(lambda p, q: max(p, q))(x, 0), xp.add.reduceat(x, [0, 3])",
        "xp.ma.masked_less(x, 0).filled(1) + x, xp.polynomial.legendre.legval(x, [1, 2])",
        "xp.transpose(a=x), xp.eye(2, order='C', like=None), xp.zeros_like(x, subok=False)",
        "xp.cross(x[:, :3].T, x[:, 1:].T, axisa=0, axisb=0), xp.add(x, 1, order='K')",
        "xp.pad(x, xp.array([1, 2]), 'edge'), xp.roll(x, xp.array([1, 2]), xp.array([0, 1]))",
        "xp.split(x, xp.array([2, 5])), xp.frexp(x, x * 0, None, subok=True)",
        "xp.subtract.reduce(x, 1), xp.add.reduce(x, 0, None, None, True)",
    ],
)
def test_what_is_not_built_gives_numpys_answer(case, mesh):
    assert_same(eval(case, {"xp": mnp, "x": uneven(A, mesh)}), eval(case, {"xp": np, "x": A}))


@pytest.mark.parametrize(
    "case",
    [
        "xp.array(['b', 'a']), xp.sort(['b', 'a']), xp.full(2, None), xp.unique(['a', 'a'])",
        "xp.zeros(2, [('p', 'i4')]), xp.arange('2020-01', '2020-04', dtype='datetime64[M]')",
        "xp.arange(6, dtype=np.longdouble), xp.indices((2,), np.longdouble), xp.eye(2, dtype='O')",
        "xp.zeros(2, 'S3'), xp.empty(1, object), xp.zeros_like(x, 'U1'), xp.empty_like(x, object)",
        "xp.where(x[0] > 0, 'up', 'down'), xp.square(np.ma.masked_less([4.0, -1], 0))",
    ],
)
def test_what_devices_cannot_hold_is_numpys_array(case, mesh):
    found = eval(case, {"xp": mnp, "np": np, "x": uneven(A, mesh)})
    assert repr(found) == repr(eval(case, {"xp": np, "np": np, "x": A}))


def test_functions_that_run_in_numpy_write_through(mesh):
    def change(xp, x):
        xp.putmask(x, x > 1, x * x)
        xp.place(x, x < -1, [7, 8])
        xp.hypot.at(x, [1, 1], 2.0)
        xp.put(x, [30], 5, mode="wrap")
        xp.random.RandomState(0).shuffle(x)
        assert xp.logaddexp.accumulate(x, 1, None, x) is x
        return xp.choose(x > 1, [x, 0], out=x)

    x = uneven(A, mesh)
    assert change(mnp, x) is x
    assert_same(x, change(np, A.copy()))


@pytest.mark.parametrize(
    "case",
    [
        "xp.zeros((2, 3), order='F')",
        "xp.asfortranarray(x)",
        "xp.array(x, order='F')",
    ],
)
def test_fortran_order_is_given_when_it_is_asked_for(case, mesh):
    expected = eval(case, {"xp": np, "x": A})
    for x in mnp.asarray(A), uneven(A, mesh):
        found = eval(case, {"xp": mnp, "x": x})
        assert found.strides == expected.strides
        assert_same((found, found.ravel("K")), (expected, expected.ravel("K")))


def test_pandas_takes_our_masks_and_functions():
    frame = pd.DataFrame(A)
    pd.testing.assert_frame_equal(frame[mnp.asarray(A)[:, 0] > 0], frame[A[:, 0] > 0])
    pd.testing.assert_series_equal(frame.apply(mnp.sum), frame.apply(np.sum))


def test_grids_come_in_lists_as_the_array_api_asks(mesh):
    for x in mnp.arange(3), uneven(A[0], mesh):
        assert type(mnp.meshgrid(x, x)) is type(mnp.broadcast_arrays(x, x)) is list


def test_random_numbers_are_numpys_for_a_seed():
    def draws(random):
        random.seed(5)
        new, old = random.default_rng(1), random.RandomState(2)
        found = [random.rand(3), random.randint(0, 9, 4), random.permutation(5), old.randn(3)]
        found += [new.normal(size=(2, 3)), new.choice(9, 4, replace=False), old.choice(5, 2)]
        twins = pickle.loads(pickle.dumps(old)), copy.deepcopy(new), *new.spawn(2)
        return found + [twin.normal(size=2) for twin in twins]

    assert_same(draws(mnp.random), draws(np.random))
    assert type(mnp.random.default_rng().random()) is float


@pytest.mark.parametrize("make", ["default_rng", "RandomState"])
def test_a_library_draws_numpys_arrays_from_our_generator(make):
    found, expected = (
        stats.norm.rvs(size=3, random_state=getattr(xp.random, make)(0)) for xp in (mnp, np)
    )
    assert repr(found) == repr(expected)
