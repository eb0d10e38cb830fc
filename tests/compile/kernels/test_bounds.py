"""A bad index or an unbound variable gives the error that Python gives."""

import itertools
import math
import re

import numba
import numpy as np
import pytest
from numba import njit
from numba.extending import overload

import minirt as mrt
from minirt import P
from minirt.native.loader import object_code

X = np.arange(12.0).reshape(3, 4)
TABLE = np.arange(5.0)
ROWS = [2, 1]


def outcome(function, *arguments):
    try:
        return mrt.tree_map(lambda x: np.asarray(x).tolist(), function(*arguments))
    except (IndexError, UnboundLocalError, ValueError) as error:
        return type(error), str(error)


def assert_like_python(function, cases, *, messages=True, **options):
    kernel, kinds = mrt.kernel(function, **options), set()
    for case in cases:
        found, expected = outcome(kernel, *case), outcome(function, *case)
        fails = isinstance(expected, tuple) and isinstance(expected[0], type)
        kinds.add(fails)
        if fails and not messages:
            found, expected = found[:1], expected[:1]
        assert (case, found) == (case, expected)
    assert kinds == {False, True}


@njit
def _read(x, i):
    return x[i]


def _basic(x, which, i):
    y = x.copy()
    match which:
        case 0:
            return x[i, 1]
        case 1:
            return x[1, i]
        case 2:
            return x[i][0]
        case 3:
            return x[None, ..., i][0, 0]
        case 4:
            y[0, i] = 7
        case 5:
            y[1:, i] = 7
        case 6:
            y[i] += 1
        case 7:
            return x.T[np.int8(i), np.uint8(0)]
        case 8:
            return x.T.flat[3 * i]
        case 9:
            y.flat[3 * i] = 7
        case 10:
            return TABLE[i]
    return y.sum()


def test_integers_give_numpys_value_or_its_message():
    assert_like_python(_basic, itertools.product([X], range(11), [-6, -4, -3, -1, 0, 2, 3, 4, 5]))


def _masks(x, which, mask):
    y = x.copy()
    if which == 0:
        return x[mask].sum()
    if which == 1:
        return x[1:, mask].sum()
    if which == 3:
        return x[mask, np.array([True, False, True, False])][-1]
    if which == 4:
        return x.reshape(2, 2, 3)[1, :, mask][0, 1]
    y[mask] = 1
    return y.sum()


def test_a_mask_must_have_the_axis_length():
    masks = [np.arange(n) % 2 == 0 for n in (2, 3, 4, 5)] + [np.zeros(9, bool)]
    assert_like_python(_masks, itertools.product([X], range(5), masks))


def _wide_masks(x, mask):
    y, stack = x.copy(), np.stack((x, -x), 2)
    y[mask] = 0
    y[y > 9] += x[mask][:1].sum()
    return y, x.T[mask.T], stack[mask]


@pytest.mark.parametrize("boundscheck", [True, False])
def test_a_mask_may_have_several_dimensions(boundscheck):
    masks = [X % 3 == 1, X < 0, X[:2] > 1, np.zeros((3, 5), bool)]
    cases = itertools.product([X], masks)
    assert_like_python(_wide_masks, cases, messages=False, boundscheck=boundscheck)


def _fancy(x, which, i):
    y, indices = x.copy(), np.array([0, i])
    match which:
        case 0:
            return x[indices].sum()
        case 1:
            y[:, indices] = 0
        case 2:
            return np.take(x, indices).sum()
        case 3:
            return x.take(indices, axis=1).sum()
        case 4:
            return np.take_along_axis(x, indices.reshape(1, 2), 1).sum()
        case 5:
            y[0, :2] = x[1, :i]
        case 6:
            return x[[0, i]].sum() + x[ROWS].sum() + x[[True, False, i > 0]].sum()
        case 7:
            y[1:, [i, 1]] = 0
        case 8:
            y[[0, 2]] += x[i]
        case 9:
            return np.delete(x, indices).sum() + np.delete(x, [i, 1]).sum()
    return y.sum()


def test_arrays_of_indices_and_assignments_are_checked():
    cases = itertools.product([X], range(10), [-13, -5, -4, -1, 2, 3, 4, 12])
    assert_like_python(_fancy, cases, messages=False)


def _paired(x, which, n):
    y, columns = x.copy(), np.arange(n)
    if which == 0:
        return x[np.arange(2), columns]
    if which == 1:
        return x[np.array([True, False, True]), columns]
    y[np.arange(6).reshape(2, 3) % 3, columns] = -1
    return y.ravel()


def test_arrays_in_one_index_must_broadcast():
    assert_like_python(_paired, itertools.product([X], range(3), range(5)), messages=False)


def _overloaded(x, i):
    return x[i]


overload(_overloaded)(lambda x, i: lambda x, i: x[i])


@numba.guvectorize("(n),()->()")
def _gufunc(x, i, out):
    out[0] = x[i]


def _through_gufunc(x, i):
    out = np.zeros(1)
    _gufunc(x.reshape(1, -1), np.array([i]), out)
    return out


@pytest.mark.parametrize("helper", [_read, _read.py_func, _overloaded, _through_gufunc])
def test_helpers_are_checked(helper):
    kernel = mrt.kernel(lambda x, i: helper(x, i))
    assert np.asarray(kernel(TABLE, -1)) == 4
    with pytest.raises(IndexError, match="out of bounds"):
        np.asarray(kernel(TABLE, 5))


def test_the_error_names_the_line_and_can_be_caught():
    def kernel(x):
        try:
            first = x[len(x)] + _read(x, 99)
        except Exception:
            first = -1.0
        return x[int(first) * 9]

    launch = mrt.shard_map(kernel, mesh=mrt.make_mesh(2, "x"), in_specs=P(), out_specs=P())
    with pytest.raises(
        IndexError, match="index -9 is out of bounds for axis 0 with size 5"
    ) as info:
        float(launch(TABLE))
    assert f"line {kernel.__code__.co_firstlineno + 5}" in "".join(info.value.__notes__)


def test_the_error_reaches_a_traced_caller():
    mesh = mrt.make_mesh(2, "x")
    read = mrt.shard_map(
        lambda x: x[7], mesh=mesh, in_specs=P(), out_specs=P(), out_shapes=mrt.ShapeSpec((), float)
    )
    with pytest.raises(IndexError, match="index 7 is out of bounds for axis 0 with size 5"):
        float(
            mrt.jit(lambda x: read(x + 1) * 2)(
                mrt.numpy.asarray(TABLE, device=mrt.NamedSharding(mesh, P()))
            )
        )


@pytest.mark.parametrize("helper", [False, True])
def test_checks_can_be_turned_off(helper):
    def beyond(x):
        return x[:2][3]

    inner = njit(beyond, boundscheck=False if helper else None)
    kernel = mrt.kernel(lambda x: inner(x), **({} if helper else {"boundscheck": False}))
    assert float(kernel(TABLE)) == 3


def _loops(p, x, which, start, stop, step, c):
    out, total, k = np.zeros(6), 0.0, c
    if which == 0:
        for i in range(start, stop, step):
            out[i] += p["w"][i + c] + x[c, 1]
    elif which == 1:
        for i in range(start, stop, step):
            total += TABLE[c - i] + x[-1][i // 2] + p["w"][i * c]
    elif which == 2:
        for i in range(start, stop, step):
            out[k] = TABLE[i % (len(x) + 3)] + x[min(i, x.shape[0] - 1), max(c, i)]
            k += step
    elif which == 3:
        for i, value in enumerate(TABLE[start:stop], c):
            out[i] = value
    elif which == 4:
        for i in range(start, stop, step):
            if i == c:
                break
            if i > 0:
                out[i] = TABLE[i - 1]
    elif which == 5:
        row = out
        for i in range(start, stop, step):
            total += row[i]
            row = row[1:]
    else:
        for i in range(start, stop, step):
            k += 1
            if i % 2:
                continue
            out[k] = 1 + TABLE[k - 1]
            k += 1
    return out, total


@pytest.mark.parametrize("semantics", ["numpy", "numba"])
def test_loops_fail_at_the_element_at_which_python_does(semantics):
    spans = [(a, b, s) for a in (-7, -1, 0, 1, 5, 6) for b in (-8, -1, 0, 3, 4, 7) for s in (1, -2)]
    cases = itertools.product(range(7), spans, (-1, 0, 1, 3))
    cases = [({"w": TABLE}, X, which, *span, c) for which, span, c in cases]
    assert_like_python(_loops, cases, semantics=semantics)


def test_an_index_that_wraps_round_is_not_taken_for_inside():
    def kernel(x, trips, start, step):
        total, k = 0.0, np.int8(start)
        for i in range(trips):
            total += x[4 * i] + x[k]
            k += np.int8(step)
        return total

    x = np.arange(300.0)
    with np.errstate(over="ignore"):
        assert_like_python(kernel, [(x, 2**62 + 1, 0, 0), (x, 4, 126, 1)])


def test_a_loop_with_hoisted_checks_is_vectorised(monkeypatch):
    texts, emit = [], object_code.emit
    monkeypatch.setattr(
        object_code, "emit", lambda m, *a, **k: texts.append(str(m)) or emit(m, *a, **k)
    )

    def stencil(p, start):
        for i in range(start, len(p["a"]) - 1):
            p["b"][i] = p["a"][i - 1] + p["a"][i + 1]
        return p["b"]

    found = mrt.kernel(stencil, donate_argnums=0, cache=False)({"a": TABLE, "b": 0 * TABLE}, 1)
    assert found.tolist() == [0, 2, 4, 6, 0]
    assert re.search(r"fadd <\d+ x double>", "".join(texts))


def test_a_view_that_leaves_its_loop_keeps_its_memory():
    def kernel(n):
        kept, total, last = [np.zeros(n)], 0.0, np.zeros(n)
        for step in range(1, 4):
            first, second = np.full((2, n), 1.0 * step), np.full((2, n), 10.0 * step)
            for i in range(2):
                kept.append(first[i])
                total += last[n - 1] + first[i][1:][0] + first[np.arange(1)][0, 0]
                last = second[i][:]
        return total, last[0], [each[n - 1] for each in kept][1]

    assert mrt.device_get(mrt.kernel(kernel)(100_000)) == kernel(100_000)


def _integers(which, n):
    a, b = 0, 1
    match which:
        case 0:
            for i in range(1, n):
                b *= i
        case 1:
            for _ in range(2 * n):
                a, b = b, a + b
        case 2:
            b = (-3) ** n
        case 3:
            b = 5 << n
        case 4:
            for i in range(n):
                b = i * i * 2**52 - a
        case 5:
            b = int(-(2.0**n)) + math.floor(n / 2)
        case 6:
            for _ in range(n):
                a = (a * 6364136223846793005 + b) & 0xFFFFFFFFFFFF
                b = (b * 6364136223846793005 + a) % 2**32
    return b


def test_a_python_integer_is_right_or_raises():
    kernel = mrt.kernel(_integers)
    for case in itertools.product(range(7), [0, 5, 21, 22, 39, 40, 45, 46, 47, 60, 61, 64, 70]):
        if -(2**63) <= (expected := _integers(*case)) < 2**63:
            assert (case, int(kernel(*case))) == (case, expected)
        else:
            with pytest.raises(OverflowError, match="64 bits"):
                int(kernel(*case))
    with pytest.raises(ValueError, match="NaN"):
        int(mrt.kernel(lambda x: int(x))(math.nan))


def _unbound(x, which, n):
    if which == 0:
        if n:
            value = x[0]
        return value
    if which == 1:
        for i in range(n):  # noqa: B007
            row = x * 2
        return row[i]
    total = 0.0
    for j in range(3):
        if j == 2 - n:
            last = x[j]
        if j:
            total += last
    return total


@pytest.mark.parametrize("semantics", ["numpy", "numba"])
def test_an_unbound_variable_raises(semantics):
    cases = itertools.product([TABLE], range(3), range(3))
    assert_like_python(_unbound, cases, semantics=semantics)
