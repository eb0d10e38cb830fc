"""The tracing `jit`: arguments, results, the program that it makes, and its errors."""

import collections
import dataclasses
import enum
import gc
import inspect
import logging
import pickle
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import minirt as mrt
import minirt.numpy as mnp
from minirt import P, ShapeSpec

DATA = np.arange(40.0).reshape(10, 4) % 7


def rows(data=DATA):
    return mnp.asarray(data, device=P("x"))


def collectives(f, *args):
    text = mrt.jit(f).lower(*args).as_text()
    names = "collective_permute", "all_reduce", "all_gather", "all_to_all"
    return {name: text.count(name) for name in names if name in text}


def test_traces_once_for_each_shape_and_static_value_but_not_for_each_number():
    traces = []

    @mrt.jit(static_argnames="power")
    def f(x, scale, power=1):
        traces.append(x.shape)
        return scale * x**power

    assert_array_equal(f(rows(), 2.0, 2), 2 * DATA**2)
    assert_array_equal(f(rows(), 3.0, 2), 3 * DATA**2)
    assert_array_equal(f(rows(), 3.0, power=3), 3 * DATA**3)
    assert_array_equal(f(rows(DATA[:7]), 3.0, 2), 3 * DATA[:7] ** 2)
    assert traces == [(10, 4), (10, 4), (7, 4)]


def test_python_numbers_stay_weak_through_arithmetic():
    def f(x, dt):
        dt *= 0.25 * ((dt > 0) + (dt < 1))
        return x * (1 - dt) + 2 + abs(4 * dt) ** -1

    x = DATA.astype(np.float32)
    assert_array_equal(np.asarray(mrt.jit(f)(rows(x), 0.25)), f(x, 0.25), strict=True)


@dataclasses.dataclass(frozen=True)
class Layer:
    weights: object
    activation: str


Pair = collections.namedtuple("Pair", "first second")


def test_pytrees_come_back_as_the_classes_that_went_in():
    tree = {"layer/0": Layer(rows(), "relu"), "more": [Pair(np.ones(4), None), 3]}
    found = mrt.jit(lambda tree: tree)(tree)
    assert (type(found["layer/0"]), found["layer/0"].activation) == (Layer, "relu")
    assert (type(found["more"]), type(found["more"][0])) == (list, Pair)
    assert type(found["more"][0].first) is type(found["more"][1]) is mnp.ndarray
    assert_array_equal(found["layer/0"].weights, DATA)
    assert (int(found["more"][1]), found["more"][0].second) == (3, None)


def test_ordered_and_default_dicts_stay_what_they_are():
    def f(tree):
        return mrt.fori_loop(0, 2, lambda _, state: state, tree)

    trees = [{"w": rows()}, collections.OrderedDict(w=rows())]
    trees += (collections.defaultdict(factory, w=rows()) for factory in (int, list))
    for run in f, mrt.jit(f), mrt.jit(f, out_shardings=P()):
        found = [*map(run, trees)]
        assert [*map(type, found)] == [*map(type, trees)]
        assert (found[2]["missing"], found[3]["missing"]) == (0, [])
        assert_array_equal(found[1]["w"], DATA)


def test_assignment_changes_the_callers_array_and_no_other_as_without_jit():
    def f(x):
        before = +x
        x[1:3] = -1
        return before, x

    for run in f, mrt.jit(f):
        x = rows()
        twin = mnp.asarray(x, copy=True)
        before, after = run(x)
        assert_array_equal(x, f(DATA.copy())[1])
        assert_array_equal(after, x)
        assert_array_equal(before, DATA)
        assert_array_equal(twin, DATA)


def test_static_values_that_compare_equal_are_told_apart():
    x = rows(np.arange(4, dtype=np.int32))
    by_field = mrt.jit(lambda x, layer: x * layer.weights, static_argnums=1)
    by_member = mrt.jit(lambda x, numbers: x * max(numbers), static_argnums=1)
    by_key = mrt.jit(lambda tree: sum(x * key for key, x in tree.items()))
    for number, dtype in (1, np.int32), (1.0, np.float64):
        assert by_field(x, Layer(number, "")).dtype == dtype
        assert by_member(x, frozenset([number])).dtype == by_key({number: x}).dtype == dtype
    Mode = enum.IntEnum("Mode", "keep")
    assert_array_equal(mrt.jit(lambda x, mode: x if mode is Mode.keep else -x)(x, Mode.keep), x)


def test_lists_of_traced_values_are_arrays():
    def f(x, n):
        x[[n, 0], :2] = [x[1, 1], n**-1]
        return x * [x[2, 0], 1, 2, 3]

    assert_array_equal(mrt.jit(f)(rows(), 4), f(DATA.copy(), 4))
    assert "float64[10,4]" in mrt.jit(f).lower(ShapeSpec((10, 4), float), 4).as_text().replace(
        " ", ""
    )


def test_assigning_to_a_captured_or_repeated_array_is_refused():
    captured = rows()
    with pytest.raises(RuntimeError, match="captured"):
        mrt.jit(lambda x: captured.__iadd__(x))(rows())
    with pytest.raises(ValueError, match="passed to it twice"):
        mrt.jit(lambda x, y: x.__iadd__(1) + y)(captured, captured)
    assert_array_equal(captured, DATA)


def test_a_donated_array_is_deleted_and_its_copies_are_not_overwritten():
    x = rows()
    twin = mnp.asarray(x, copy=True)
    step = mrt.jit(lambda x, y: x.at[2].add(y), donate_argnums=0)
    result = step(x, 1.0)
    assert x.is_deleted()
    assert_array_equal(result, DATA + (np.arange(10) == 2)[:, None])
    assert_array_equal(twin, DATA)
    with pytest.raises(mrt.DeletedError):
        step(x, 1.0)


def test_out_shardings_and_constraints():
    f = mrt.jit(lambda x: (x + 1, {"a": x, "b": x}), out_shardings=(P(None, "x"), P()))
    first, rest = f(rows())
    assert (first.sharding.spec, first.block_sizes(1)) == (P(None, "x"), (2, 1, 1))
    assert rest["a"].is_fully_replicated and rest["b"].is_fully_replicated
    assert_array_equal(first, DATA + 1)
    assert_array_equal(rest["b"], DATA)


def test_the_mesh_comes_from_captured_arrays_and_specs_too(mesh):
    captured, alone = rows(), mnp.asarray(DATA, device=mrt.devices()[5])
    with mrt.set_mesh(None):
        total = mrt.jit(lambda x: x + captured)(alone)
    assert total.sharding == captured.sharding
    assert_array_equal(total, 2 * DATA)
    spread = mrt.jit(lambda x: mrt.with_sharding_constraint(-x, P("x")))(alone)
    assert spread.block_sizes(0) == (4, 3, 3)
    assert_array_equal(spread, -DATA)
    with pytest.raises(ValueError, match="One launch has one mesh"):
        mrt.jit(lambda x: mnp.asarray(x, device=mrt.devices()[5]))(captured)


def test_jit_keeps_a_sharding_where_a_kernel_gathers():
    x = mrt.device_put(DATA, P("x"))
    traced = mrt.jit(lambda x: x[1:] * 2)(x)
    assert (type(traced), traced.sharding.spec) == (mnp.ndarray, P("x"))
    with pytest.raises(RuntimeError, match="gathers a sharded Array"):
        mrt.kernel(lambda x: x * 2)(x)


def test_stencils_exchange_one_edge_for_each_shift():
    def by_slices(u):
        u[1:-1, 1:-1] = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        return u

    def by_rolls(u):
        return mnp.roll(u, 1, 0) + mnp.roll(u, -1, 0) + mnp.roll(u, 1, 1) - mnp.roll(u, 1, 0)

    def by_padding(u):
        padded = mnp.pad(u, 1)
        return u + padded[2:, 1:-1] + padded[:-2, 1:-1]

    def in_place(u):
        v = 4 * u
        v[1:] -= u[:-1]
        return v.at[:-1].add(u[1:])

    for f in by_slices, by_rolls, by_padding, in_place:
        assert collectives(f, rows(np.ones((100, 8)))) == {"collective_permute": 2}


def test_reshapes_and_gathers_never_bring_the_whole_array_together():
    x, order = rows(np.ones((30, 4))), np.arange(30)[::-1]
    for f in (lambda x: x.reshape(8, 15), lambda x: x.T.reshape(-1), lambda x: x[order]):
        assert "all_gather" not in collectives(f, x)
        assert not mrt.jit(f)(x).is_fully_replicated
    labels = rows(np.arange(30) % 4)
    assert collectives(lambda x, y: x[np.arange(30), y], x, labels) == {}


@pytest.mark.parametrize(
    ("f", "cure"),
    [
        (lambda x: x if x[0, 0] > 0 else -x, "minirt.cond"),
        (lambda x: float(x[0, 0]), "return it"),
        (lambda x: x[: (x[0, 0] > 0) + 1], "static_argnums"),
        (lambda x: x[x > 0], "mnp.where"),
        (lambda x: np.asarray(x), "minirt.numpy"),
        (lambda x: mrt.shard_map(abs_kernel, out_specs=P("x"))(x), "out_shapes"),
    ],
)
def test_needing_a_traced_value_names_the_line_and_the_cure(f, cure):
    with pytest.raises(TypeError) as caught:
        mrt.jit(f)(rows())
    [line], number = inspect.getsourcelines(f)
    assert f'{__file__}", line {number}\n    {line.strip()}' in str(caught.value)
    assert cure in str(caught.value)


def test_a_traced_value_that_escapes_is_refused():
    kept = []
    mrt.jit(lambda x: kept.append(x + 1) or x)(rows())
    with pytest.raises(RuntimeError, match="outside the jit function"):
        kept[0] + 1
    with pytest.raises(RuntimeError, match="outside the jit function"):
        mrt.jit(lambda x: x + kept[0])(rows())


def abs_kernel(x):
    return np.abs(x)


def centre(x, scale):
    total = mrt.psum(x.sum(), "x")
    return scale * (x - total / 40), total


@pytest.mark.parametrize("interpret", [False, True])
def test_a_kernel_runs_inside_a_traced_loop_on_ragged_blocks(interpret):
    kernel = mrt.shard_map(
        centre,
        in_specs=(P("x"), P()),
        out_specs=(P("x"), P()),
        out_shapes=lambda x, scale: (x, ShapeSpec((), x.dtype)),
        interpret=interpret,
    )

    def f(x):
        return mrt.fori_loop(0, 3, lambda _, x: (r := kernel(x + 1, 2.0))[0] + r[1] / 100, x)

    expected = DATA
    for _ in range(3):
        expected = 2 * (expected - expected.mean()) + (expected + 1).sum() / 100
    x = mnp.asarray(mrt.device_put(DATA, P("x"), sizes={0: [7, 0, 3]}))
    for result in f(x), mrt.jit(f)(x):
        assert (type(result), result.block_sizes(0)) == (mnp.ndarray, (7, 0, 3))
        assert_allclose(np.asarray(result), expected, atol=1e-12)


@pytest.mark.parametrize("interpret", [False, True])
def test_a_kernel_in_a_trace_takes_dicts_and_static_arguments(interpret):
    @mrt.shard_map(
        out_specs=P("x"),
        out_shapes=lambda p, n: {"whole": p["w"], "part": ShapeSpec((10, n), p["w"].dtype)},
        static_argnums=1,
        interpret=interpret,
    )
    def kernel(p, n):
        return {"part": p["w"][:, :n].copy(), "whole": p["rate"] * p["w"]}

    data = DATA.astype(np.float32)
    found = mrt.jit(lambda w: kernel({"w": w, "rate": 0.5}, 2))(rows(data))
    assert_array_equal(np.asarray(found["whole"]), 0.5 * data, strict=True)
    assert_array_equal(found["part"], data[:, :2])


@pytest.mark.parametrize("interpret", [False, True])
def test_out_shapes_and_copies_are_checked(interpret):
    options = {"in_specs": P("x"), "interpret": interpret}
    wrong = mrt.shard_map(
        abs_kernel, out_specs=P("x"), out_shapes=ShapeSpec((9, 4), float), **options
    )
    for f in wrong, mrt.jit(lambda x: wrong(x)):
        with pytest.raises(ValueError, match="out_shapes"):
            f(rows()).block_until_ready()
    forgot = mrt.shard_map(
        abs_kernel, out_specs=P(), out_shapes=ShapeSpec((3, 4), float), **options
    )
    with pytest.raises(ValueError, match="differs along"):
        mrt.jit(lambda x: forgot(x))(rows(DATA[:9])).block_until_ready()


def test_the_guard_logs_or_refuses_but_lets_explicit_reads_pass(caplog):
    x, first_row = mrt.device_put(DATA, P("x")), mrt.kernel(lambda x: x[0], interpret=True)
    assert_array_equal(np.asarray(x), mrt.device_get(x))
    with pytest.raises(RuntimeError, match="transfer_guard"):
        first_row(x)
    with mrt.transfer_guard("log"), caplog.at_level(logging.WARNING, "minirt"):
        assert_array_equal(first_row(x), DATA[0])
    assert "gathers a sharded Array" in caplog.text
    with pytest.raises(ValueError, match="disallow"), mrt.transfer_guard("forbid"):
        pass


def test_cached_traces_keep_no_client_alive():
    double = mrt.jit(lambda x: 2 * x)
    client = mrt.Client(num_devices=2)
    sharding = mrt.NamedSharding(mrt.Mesh(client.devices(), "x"), P("x"))
    assert_array_equal(double(mnp.asarray(DATA, device=sharding)[1:] + 1), 2 * DATA[1:] + 2)
    gone = weakref.ref(client)
    del client, sharding
    gc.collect()
    assert gone() is None


def test_a_lowered_function_has_the_costs_of_its_first_device():
    x, w = rows(np.ones((1000, 40))), np.ones((40, 50))  # That device has 334 rows.
    lowered = mrt.jit(lambda x, w: mnp.tanh(x @ w) @ w.T).lower(x, w)
    costs, memory = lowered.cost_analysis(), lowered.memory_analysis()
    assert (costs["flops"], costs["transcendentals"]) == (4 * 334 * 40 * 50, 334 * 50)
    assert memory.output_size_in_bytes == 334 * 40 * 8
    assert 0 <= memory.argument_size_in_bytes - (334 + 50) * 40 * 8 < 100
    assert costs["bytes accessed"] > memory.argument_size_in_bytes + memory.output_size_in_bytes
    donating = mrt.jit(lambda x: x + 1, donate_argnums=0).lower(x).memory_analysis()
    assert (donating.alias_size_in_bytes, donating.temp_size_in_bytes) == (334 * 40 * 8, 0)


def test_a_jit_function_pickles_with_its_options():
    head = mrt.jit(lambda x, n: x[:n], static_argnames="n")
    head_of_kernel = mrt.jit(mrt.kernel(lambda x, n: x[:n], interpret=True), static_argnums=1)
    for f in head, head_of_kernel:
        assert_array_equal(f(DATA, 2), DATA[:2])
        assert_array_equal(pickle.loads(pickle.dumps(f))(DATA, 3), DATA[:3])
