"""`jit` gives what the plain function gives, or an error that names the cure."""

import copy
import dataclasses
import functools
import gc
import math
import random
import types
import weakref

import numba
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import minirt as mrt
import minirt.numpy as mnp
from minirt import P

X = np.arange(5.0)


def sharded(data=X):
    return mnp.asarray(data, device=P("x"))


@pytest.mark.parametrize("make", [np.array, sharded, mrt.device_put])
def test_the_class_of_an_argument_changes_nothing(make):
    def f(p):
        b = p["a"].copy()
        b -= b[1]
        return {"b": b * 0.5}

    data = X.astype(np.float32)
    found = mrt.jit(f)({"a": make(data)})
    assert_array_equal(np.asarray(found["b"]), f({"a": data})["b"], strict=True)


def _fills(x):
    out = np.zeros(5)
    out[0] = x[0]
    return out


def _fills_a_slice(x):
    out = np.zeros(5)
    out[1:] = x[:-1]
    return out


def _adds_in_place(x):
    out = np.zeros(5)
    out += x
    return out


@pytest.mark.parametrize(
    "f",
    [
        lambda x: sum(each for each in x if each > 2),
        lambda x: math.sqrt(x[1]),
        lambda x: mrt.psum(x),
        lambda x: numba.njit(lambda y: y)(x),
        lambda x: x + np.random.rand(),
        lambda x: x + random.random(),
        lambda x: np.zeros(x.argmax()),
        lambda x: {4: x}[x.argmax()],
        _fills,
        _fills_a_slice,
        _adds_in_place,
        lambda x: x + mrt.clock(),
        lambda x: mrt.sleep(0.001) or x,
    ],
)
def test_what_only_a_kernel_can_do_names_it(f):
    with pytest.raises(mrt.Error, match=r"minirt\.kernel"):
        mrt.jit(f)(X)


@pytest.mark.parametrize("option", ["fastmath", "interpret", "device", "trace", "semantics"])
def test_a_kernels_options_name_it(option):
    with pytest.raises(TypeError, match=rf"{option}.*minirt\.kernel"):
        mrt.jit(abs, **{option: True})


def test_a_kernel_can_be_traced_and_can_call_a_jit_function():
    double = mrt.jit(lambda x: 2 * x)

    @mrt.kernel(out_shapes=lambda x: x)
    def running(x):
        out = double(x)
        for i in range(1, len(x)):
            out[i] += out[i - 1]
        return out

    assert_array_equal(mrt.jit(lambda x: running(x + 1))(sharded()), 2 * np.cumsum(X + 1))
    total = mrt.kernel(lambda x: mrt.psum(x), out_shapes=lambda x: x)
    with pytest.raises(ValueError, match="Use shard_map"):
        mrt.jit(lambda x: total(x))(sharded())


def test_a_long_python_loop_gets_a_hint():
    def f(x):
        for _ in range(1500):
            x = x + 1
        return x

    with pytest.warns(UserWarning, match=r"(?s)x = x \+ 1.*fori_loop"):
        mrt.jit(f).lower(X)


@pytest.mark.filterwarnings("ignore:jit has traced")
def test_a_long_loop_over_elements_is_refused(monkeypatch):
    monkeypatch.setattr("minirt.tracing.function_trace._MOST_ELEMENTS", 100)

    def fill(x):
        for i in range(len(x)):
            x[i] = i

    for f in fill, lambda x: sum(x[i] for i in range(len(x))):
        with pytest.raises(ValueError, match=r"(?s)single elements.*minirt\.kernel"):
            mrt.jit(f)(np.ones(1000))


class Model:
    def __init__(self):
        self.w, self.scale = X.copy(), 2

    @property
    def scaled(self):
        return self.w * self.scale

    def __call__(self, x):
        return self.scaled + x


@pytest.mark.parametrize(
    "value", [Model(), [Model()], Model().__call__, np.random.default_rng(0), {1, 2}]
)
def test_an_object_argument_is_refused(value):
    with pytest.raises(TypeError, match=r"Argument 1 .*static_argnums"):
        mrt.jit(lambda x, _: x)(X, value)


def test_a_static_or_captured_object_is_never_stale():
    model = Model()
    static, bound = mrt.jit(Model.__call__, static_argnums=0), mrt.jit(model)
    for run in functools.partial(static, model), bound:
        model.__init__()
        assert_array_equal(run(1), 2 * X + 1)
        model.scale = 3
        assert_array_equal(run(1), 3 * X + 1)
        model.w = model.w * 2
        assert_array_equal(run(1), 6 * X + 1)


def test_a_static_object_that_keeps_state_goes_on_or_is_refused():
    class Stepper:
        def __init__(self):
            self.steps, self.total = 0, X

        @mrt.jit(static_argnums=0)
        def scale(self, x):
            self.steps += 1
            return x * self.steps

        @mrt.jit(static_argnums=0)
        def add(self, x):
            self.total = self.total + x

    stepper = Stepper()
    assert [float(stepper.scale(2.0)) for _ in range(3)] == [2, 4, 6]
    with pytest.raises(RuntimeError, match=r"argument 0\.total.*Return"):
        stepper.add(X)
    assert stepper.total is X


def test_captured_values_are_current_and_others_cost_no_trace():
    w, table, rate, traces = sharded(), X.copy(), 1.0, []
    state, options = {"used": 1, "unused": 0}, types.SimpleNamespace(shift=0, other=0)

    def helper(x):
        return x * rate + options.shift

    def f(x):
        traces.append(1)
        return helper(x) + w + table + state["used"]

    def check():
        assert_array_equal(traced(X), helper(X) + np.asarray(w) + table + state["used"])

    traced = mrt.jit(f)
    check()
    state["unused"], options.other, rate = 1, 1, float("1")
    check()
    assert len(traces) == 1
    w[2] = 7
    check()
    w = w + 1
    check()
    table[3] = -1
    check()
    state["used"], options.shift = 5, 2
    check()
    rate = 0.5
    check()


@pytest.mark.parametrize(
    "view", [np.asarray, np.transpose, lambda x: x[::2], lambda x: np.broadcast_to(x, x.shape)]
)
def test_a_write_to_one_element_of_a_large_captured_array_is_seen(view):
    table = np.zeros((300, 301))
    seen = view(table)
    traced = mrt.jit(lambda x: x + seen.sum() + len(seen))
    for total, index in enumerate([(2, 7), (298, 299), (156, 1)]):
        assert_array_equal(traced(X), X + total + len(seen))
        table[index] = 1


def test_the_last_of_many_captured_values_is_watched():
    rates = [0.0] * 5000
    traced = mrt.jit(lambda x: x + rates[-1])
    assert_array_equal(traced(X), X)
    rates[-1] = 2.0
    assert_array_equal(traced(X), X + 2)


def test_only_elements_that_can_matter_are_compared(caplog):
    data, frozen, traces = np.zeros(2**21 + 1), np.zeros(2**21 + 1), []
    frozen.flags.writeable = False

    @mrt.jit
    def traced(x):
        traces.append(1)
        return x + len(data) + data.shape[0] + frozen[0]

    traced(X)
    data[:] = 1
    traced(X)
    assert len(traces) == 1 and not caplog.text
    data = data[1:]
    assert_array_equal(traced(X), X + 2**22)
    data = data.base
    mrt.jit(lambda x: x + data[0])(X)
    assert "captures data, which jit must compare" in caplog.text


def test_an_object_that_holds_its_own_jit_is_freed():
    model = Model()
    model.step = mrt.jit(model.__call__)
    model.step(X)
    gone = weakref.ref(model)
    del model
    gc.collect()
    assert gone() is None


@dataclasses.dataclass
class State:
    u: object
    time: float
    history: list


def test_writes_to_containers_and_numpy_arrays_reach_the_caller():
    def step(state, p, out, dt):
        state.u = state.u * 2
        state.time += dt
        state.history[0], state.history[1] = state.history[1], state.history[0]
        p["w"] *= 2
        p["t"] += 1
        p["scalar"] += 1
        p["last"] = [p.pop("last")[0] + 1]
        out[1:] = state.u[1:] + p["t"]

    def arguments(make):
        p = {"w": make(X), "t": 0, "scalar": np.float32(1), "last": [X.copy()], "kept": {"a": 1}}
        return State(make(X), 0.0, [X.copy(), X + 1]), p, np.zeros(5)

    expected, found, traced = arguments(copy.copy), arguments(sharded), mrt.jit(step)
    w, kept, first = found[1]["w"], found[1]["kept"], found[0].history[0]
    for dt in 0.5, 0.25, 2.0:
        step(*expected, dt)
        traced(*found, dt)
        mrt.tree_map(assert_array_equal, found, expected)
    assert found[1]["w"] is w and found[1]["kept"] is kept and found[0].history[1] is first
    assert (type(found[0].time), type(found[1]["t"])) == (float, int)


def test_a_donated_dict_gets_its_new_items():
    def step(p):
        p["old"], p["w"] = p["w"], p["w"] + 1

    p = {"w": sharded(), "old": sharded()}
    mrt.jit(step, donate_argnums=0)(p)
    assert_array_equal(p["old"], X)
    assert_array_equal(p["w"], X + 1)


def test_a_write_to_what_the_function_also_sees_by_another_name_is_refused():
    x, p = X.copy(), {"t": 0}
    for f, arguments in [
        (lambda a, b: a.__iadd__(1) + b, (x[1:], x[:-1])),
        (lambda a, b: a.update(t=1) or b["t"], (p, p)),
        (lambda a: a.__iadd__(1) + x, (x,)),
    ]:
        with pytest.raises(ValueError, match="Pass a copy"):
            mrt.jit(f)(*arguments)
    assert_array_equal(x, X)


def _or_zero(x, n):
    try:
        return x + 1 / n
    except ZeroDivisionError:
        return x


@pytest.mark.parametrize(
    ("f", "values"),
    [
        (lambda x, n: x / n**4, [3, 100_000]),
        (lambda x, n: x * 2**n, [3, 70, -2, 5]),
        (lambda x, n: x + 7 // n + divmod(n, 3)[1], [2, 0, -2]),
        (lambda x, n: x + (1 << n) % 1000, [2, 100, -1]),
        (lambda x, n: x.astype(np.int8) + n * 2, [2, 100]),
        (lambda x, t: x * t**0.5 / (1 / t), [4.0, -4.0, 0.0]),
        (lambda x, flag: x + (flag + flag), [True, False]),
        (lambda x, flag: x * 2 if flag is True else x, [True, False]),
        (lambda x, n: mrt.cond(n != 0, lambda: x + 8 // n, lambda: x), [2, 0]),
        (lambda x, n: mrt.fori_loop(0, n, lambda i, s: s + 6 // (2 - i), x), [2, 3]),
        (_or_zero, [0, 2, 0]),
    ],
)
def test_python_numbers_mean_what_they_do_in_python(f, values):
    traced, x = mrt.jit(f), X.astype(np.float32)
    for value in values:
        try:
            expected = f(x, value)
        except (ArithmeticError, ValueError) as error:
            with pytest.raises(type(error)):
                traced(x, value).block_until_ready()
        else:
            found = np.asarray(traced(x, value))
            np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


def test_a_python_int_in_a_loop_does_not_wrap():
    power = mrt.jit(lambda n: mrt.fori_loop(0, n, lambda _, s: s * 3, 1))
    assert int(power(39)) == 3**39
    with pytest.raises(OverflowError, match="64 bits"):
        int(power(40))


@pytest.mark.parametrize("number", [3, 0.5, 1j, np.float32(2)])
def test_a_traced_number_is_an_instance_of_its_class(number):
    def scaled(x, n):
        classes = int, float, complex, bool
        kinds = [isinstance(each, kind) for each in (n, n * 2, n == 3, x) for kind in classes]
        return x * n, sum(is_so << at for at, is_so in enumerate(kinds))

    for found, expected in zip(mrt.jit(scaled)(X, number), scaled(X, number), strict=True):
        assert_array_equal(found, expected)


def test_a_traced_python_number_is_a_scalar():
    assert mrt.jit(lambda n: n if np.isscalar(n) else n[0])(0.5) == 0.5
