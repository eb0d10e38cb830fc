"""Dicts, lists and dataclasses, and static and keyword arguments, compiled and interpreted."""

import collections
import dataclasses
import functools
import pickle

import numpy as np
import pytest

import minirt as mrt
from minirt import P, tree_map
from minirt.core import tree_util

both_modes = pytest.mark.parametrize("interpret", [False, True])
both_semantics = pytest.mark.parametrize("semantics", ["numba", "numpy"])


def on_two(kernel, in_specs=P(), out_specs=P(), **options):
    mesh = mrt.make_mesh(2, "x")
    return mrt.shard_map(kernel, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options)


def as_lists(tree):
    return tree_map(lambda leaf: np.asarray(leaf).tolist(), tree)


def _gradients(p):
    return {"b": 2 * p["b"], "layer/0": p["layer/0"] + 1}


def _train(p, steps):
    for _ in range(steps):
        p = tree_map(lambda w, g: w - 0.25 * g, p, mrt.psum(_gradients(p), "x"))
    return {"p": p, "known": ("b" in p, "c" in p, len(p))}


@both_modes
@both_semantics
def test_dicts_work_in_every_mode(semantics, interpret):
    start = {"layer/0": np.full((1, 2), 7.0), "b": np.ones(2)}
    found = on_two(_train, semantics=semantics, interpret=interpret)(start, 2)
    assert isinstance(found, dict)
    assert as_lists({**found["p"]}) == {"layer/0": [[1, 1]], "b": [0, 0]}
    assert as_lists(found["known"]) == (True, False, 2)


@both_modes
@both_semantics
def test_lists_and_overlapping_updates_mean_the_same_with_either_arithmetic(semantics, interpret):
    def kernel(items, x):
        a, b, grown = x.copy(), x.copy(), [items[0]]
        a[1:] += a[:-1]
        np.multiply(b[::-1], 2, b)
        grown.append(items[1])
        return grown, {"a": a, "b": b}, np.array([1, 2.5]), [sum(items)]

    arguments = [1.0, 2], np.arange(4, dtype=np.float32)
    found = on_two(kernel, semantics=semantics, interpret=interpret)(*arguments)
    assert as_lists(found) == as_lists(kernel(*arguments))


def test_flatten_gives_the_leaves_and_a_definition_that_rebuilds_the_tree():
    tree = {"b": [1, None, (2,)], 3: collections.defaultdict(list, c=collections.OrderedDict(d=4))}
    leaves, nesting = tree_util.flatten(tree)
    assert leaves == [1, 2, 4]
    assert repr(nesting.unflatten(leaves)) == repr(tree)
    assert nesting == tree_util.flatten(tree_map(str, tree))[1]
    trees = [0, None, [0], (0,), [[0], 0], [[0, 0]], [0, [0]], {1: 0}, {True: 0}, {"1": 0}]
    assert len({tree_util.flatten(each)[1] for each in trees}) == len(trees)


def _python_idioms(p, layers, x):
    for w, b in layers:
        x = x @ w + b
    p["count"] = p["count"] + 1
    scaled = {key: 2 * value for key, value in p.items()}
    moments = {}
    for key in scaled:
        moments[key] = scaled[key] * p[key]
    moments["w"] += 1
    sums = [w.sum() + b.sum() for w, b in reversed(layers)]
    return {**moments, "x": x, "sums": sums}, [p.get("absent", 5), dict(p, a=np.array([1.0, 2]))]


def test_python_idioms_mean_what_they_do_in_python():
    layers = [(np.ones((2, 3)), np.ones(3)), (np.ones((3, 1), np.float32), np.zeros(1))]

    def arguments():
        return {"w": np.arange(2.0), "count": 3}, layers, np.ones((1, 2))

    found = mrt.kernel(_python_idioms)(*arguments())
    assert as_lists(found) == as_lists(_python_idioms(*arguments()))


def test_reading_a_dicts_item_as_an_attribute_names_the_cure():
    with pytest.raises(mrt.CompileError, match=r'write `p\["w"\]`'):
        mrt.kernel(lambda p: p.w)({"w": 1.0})


def test_a_dict_with_two_names_is_not_changed_behind_the_other():
    def shared(x):
        first = {"a": x}
        second = first if x > 0 else {"a": 0.0}
        first["a"] = x + 1
        return second["a"]

    def by_helper(p):
        _overwrite(p)
        return p["a"]

    assert float(mrt.kernel(shared)(1.0)) == 2
    with pytest.raises(mrt.CompileError, match="may have other names"):
        mrt.kernel(by_helper)({"a": 1.0})


def _overwrite(p):
    p["a"] = 2.0


def _clipped(p, limit=9.0):
    return p if p["a"] < limit else {"a": limit}


def _wrapped(p):
    return {"inner": _clipped(p)}


def _changes_the_argument(p):
    q = _clipped(p)
    p["a"] = 2.0
    return q


def _changes_the_result(p):
    q = functools.partial(_clipped, limit=5.0)(p)
    q["a"] = 2.0
    return p


def _changes_a_part_of_the_result(p):
    q = _wrapped(p)
    for _ in range(2):
        p["a"] = p["a"] + 1
    return q


def _changes_a_field(p):
    state = State(p)
    p["a"] = 2.0
    return state


def _changes_a_stored_item(p):
    q = {}
    q["inner"] = p
    p["a"] = 2.0
    return q


def _changes_an_appended_item(p):
    history = []
    history.append(p)
    p["a"] = 2.0
    return history


def _changes_an_item_of_a_growing_list(p):
    history = []
    for _ in range(3):
        p["a"] = p["a"] + 1
        history.append(p)
    return history[0]


@pytest.mark.parametrize(
    "kernel",
    [
        _changes_the_argument,
        _changes_the_result,
        _changes_a_part_of_the_result,
        _changes_a_field,
        _changes_a_stored_item,
        _changes_an_appended_item,
        _changes_an_item_of_a_growing_list,
    ],
)
def test_a_dict_that_a_call_has_shared_is_not_changed(kernel):
    with pytest.raises(mrt.CompileError, match="may have other names"):
        mrt.kernel(kernel)({"a": 1.0})


def _doubled(p):
    return {key: 2 * p[key] for key in p}


def test_a_dict_that_calls_leave_with_one_name_can_be_changed():
    def kernel(p):
        for _ in range(3):
            p = _clipped(p)
            new, copy, mapped = _doubled(p), {**p}, tree_map(lambda x: x + 1, p)
            for key in p:
                p[key] = p[key] + 1
            p["a"] = p["a"] + new["a"] + copy["a"] + mapped["a"]
        return p

    assert as_lists(mrt.kernel(kernel)({"a": 1.0})) == kernel({"a": 1.0})


def test_a_recursive_function_without_a_name_to_import_pickles():
    @mrt.kernel
    def factorial(n):
        return 1 if n < 2 else n * factorial(n - 1)

    @mrt.kernel
    def power(n, base=2):
        return 1 if n < 1 else base * power(n - 1)

    copies = pickle.loads(pickle.dumps([factorial, power]))
    assert [int(copy(5)) for copy in copies] == [120, 32]
    negate = mrt.kernel(lambda x: -x)
    twice = mrt.kernel(lambda x: negate(negate(x)), interpret=True)
    assert int(pickle.loads(pickle.dumps([twice, negate]))[0](3)) == 3


def test_numbas_own_dicts_still_work():
    def kernel(x):
        counts, named = {}, {"a": 1.0, "b": 2.0}
        for value in x:
            counts[value] = 2
        _overwrite(named)
        return counts[1] + named["a"]

    assert float(mrt.kernel(kernel)(np.array([1, 2, 1]))) == 4


@dataclasses.dataclass
class State:
    weights: np.ndarray
    count: int = 0
    name: str = "state"

    @property
    def total(self):
        return self.weights.sum()

    def stepped(self, by=1):
        return dataclasses.replace(self, count=self.count + by)


def _advance(state):
    for _ in range(2):
        state = tree_map(lambda leaf: 2 * leaf, state.stepped(by=3))
    return state, State(mrt.psum(state.weights, "x"), name="sum"), mrt.psum(state.total, "x")


@both_modes
def test_dataclasses_are_pytrees(interpret):
    cut = State(P("x"), P())
    start = mrt.device_put(State(np.arange(2.0)), mrt.devices()[0])
    found = on_two(_advance, (cut,), (cut, P(), P()), interpret=interpret)(start)
    assert as_lists(found) == (State([0, 4], 18), State([4], 0, "sum"), 4)


@dataclasses.dataclass(frozen=True)
class Config:
    power: int = 2
    activation: str = "square"


def _configured(x, config, mode="sum", scale=1.0, *, shift=0.0):
    y = x**config.power if config.activation == "square" else x
    return mrt.all_reduce(y.sum(), None, mode) * scale + shift


@both_modes
def test_static_and_keyword_arguments(interpret):
    x, linear = np.arange(4.0), Config(activation="none")
    by_number = on_two(
        _configured, (P("x"),), static_argnums=1, static_argnames="mode", interpret=interpret
    )
    assert float(by_number(x, Config())) == 14
    assert float(by_number(x, mode="max", config=linear, shift=0.5)) == 5.5
    by_spec = on_two(_configured, (P("x"), None, None, P()), interpret=interpret)
    assert float(by_spec(x, Config(3), "min")) == 1
    assert float(by_spec(x, linear, scale=2.0)) == 12
    mapped = mrt.pmap(_configured, static_broadcasted_argnums=(1, 2), interpret=interpret)
    assert mapped(x.reshape(2, 2), linear, "max", shift=np.arange(2.0)).tolist() == [5, 6]


def test_bad_static_and_keyword_arguments_are_refused():
    with pytest.raises(mrt.ArgumentTypeError, match="must be hashable"):
        mrt.kernel(_configured, static_argnums=1)(1.0, [1])
    with pytest.raises(mrt.ArgumentTypeError, match="unexpected keyword argument 'shfit'"):
        mrt.kernel(_configured, static_argnums=1)(1.0, Config(), shfit=1.0)
    with pytest.raises(mrt.InvalidArgumentError, match="static_argnames has"):
        on_two(_configured, static_argnames="cofnig")


def test_equal_static_values_of_different_types_are_different_kernels():
    plus = mrt.kernel(lambda x, by: x + by, static_argnums=1)
    assert [plus(1, by).dtype for by in (1, 1.0)] == [np.int64, np.float64]


def test_a_donated_keyword_argument_is_deleted():
    def kernel(x, scale=2.0, *, into):
        into += scale * x
        return into

    target = mrt.device_put(np.ones(2))
    assert mrt.kernel(kernel, donate_argnums=2)(np.ones(2), into=target).tolist() == [3, 3]
    assert target.is_deleted()


def _affine(x, scale, shift=0.0):
    return scale * x + shift


@both_modes
def test_partials_jit_functions_and_arrays_can_be_captured(interpret):
    double, total = (
        functools.partial(_affine, scale=2.0),
        functools.partial(mrt.psum, axis_name="x"),
    )
    negate, table = mrt.kernel(lambda x: -x), mrt.device_put(np.arange(2.0)) + 1
    settings = {"rate": 3.0, "steps": (double, negate)}

    def kernel(x):
        local = functools.partial(_affine, scale=x[0], shift=settings["rate"])
        return tree_map(total, (double(x, shift=1.0), settings["steps"][1](x) + table)), local(x)

    found = on_two(kernel, interpret=interpret)(np.array([1.0, 2.0]))
    assert as_lists(found) == (([6, 10], [0, 0]), [4, 5])


def test_jaxs_spellings(client):
    mesh = mrt.make_mesh(axis_shapes=(2, 1), axis_names=("x", "y"))
    with mesh as entered:
        assert entered is mrt.get_mesh() is mesh
        x = mrt.device_put(np.arange(12.0, dtype=np.float32).reshape(4, 3), device=P("x"))
        unchecked = mrt.shard_map(lambda x: x, out_specs=P(), check_rep=False)(x)
    assert mrt.get_mesh() is None
    assert unchecked.shape == x.sharding.shard_shape(x.shape) == (2, 3)
    assert (x.device, x.itemsize, x.mT.tolist()) == (x.sharding, 4, np.asarray(x).T.tolist())
    block = x.addressable_data(1)
    assert (block.devices(), block.tolist()) == ({mesh.devices[1, 0]}, x[2:].tolist())
    with pytest.raises(ValueError, match="differ"):
        x.sharding.shard_shape((3, 3))
