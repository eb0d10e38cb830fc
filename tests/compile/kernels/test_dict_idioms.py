"""Views of dicts, `update` and `**` at a call: Python's result, or an error."""

import dataclasses

import numpy as np
import pytest

import minirt as mrt
from minirt import P, tree_map


def compiled(kernel):
    mesh = mrt.make_mesh(2, "x")
    return mrt.shard_map(kernel, mesh=mesh, in_specs=P(), out_specs=P())


def as_lists(tree):
    return tree_map(lambda leaf: np.asarray(leaf).tolist(), tree)


@dataclasses.dataclass
class Pair:
    a: float
    b: float


def _weighted(x, a, b=5.0, *, c=7.0, **rest):
    return x + 10 * a + 100 * b + 1000 * c + len(rest)


def _values_of(p):
    return p.values()


def _widened(p):
    p |= {"c": 1.0}
    return len(p)


def _updated(p):
    p.update({"a": 0.0})


def _allowed(p):
    for key, value in p.items():
        p[key] = 2 * value
    before, keys = list(p.values()), p.keys()
    p["a"] = 9.0
    count = len(keys)
    p.update({"c": 3.0}, b=4.0)
    p.update({"d": 5.0}.items())
    p |= {"e": 6.0}
    pair = {"b": p["b"], "a": p["a"]}
    calls = (
        _weighted(1.0, **p),
        _weighted(*before, c=0.5, b=0.25),
        _weighted(c=1.0, **pair, x=2.0 if count else 3.0),
        Pair(**pair).a,
        np.ones((2, 3)).sum(axis=0),
    )
    return p, before, count, calls


def test_views_updates_and_unpacked_keywords_mean_what_they_do_in_python():
    expected = _allowed({"a": 1.0, "b": 2.0})
    assert as_lists(compiled(_allowed)({"a": 1.0, "b": 2.0})) == as_lists(expected)


def _clipped(p):
    total = sum([p[key] for key in p])
    p["a"] = p["a"] / total
    digits = 0.0
    for key in sorted(p):
        digits = 10 * digits + p[key]
    return dict(zip(p, [2 * value for value in p.values()])), digits  # noqa: B905


def test_comprehensions_sorted_keys_and_dicts_of_pairs():
    assert as_lists(compiled(_clipped)({"b": 3.0, "a": 1.0})) == ({"b": 6.0, "a": 0.5}, 5.5)


def test_the_builtin_sum_keeps_pythons_dtypes():
    def kernel(p):
        x, first = p["a"], p["a"][0]
        of_numbers = sum([p[key].sum() for key in p]), sum((1, first, 0.5)), sum((1, 2)) * first
        at_run_time = sum([x[i] for i in range(len(x))]), sum(x, 0.5), sum(range(3)) * x
        return *of_numbers, *at_run_time, sum(p.values()), sum([x, x], start=np.float64(1))

    p = {"a": np.arange(1, 4, dtype=np.float32), "b": np.ones((2, 3), np.float32)}
    for found, expected in zip(compiled(kernel)(p), kernel(p), strict=True):
        np.testing.assert_array_equal(np.asarray(found), expected, strict=True)


def _name_from_last_trip(p):
    total, last = 0.0, p.copy()
    for _ in range(2):
        p["a"] = p["a"] + 1
        total += last["a"]
        last = p
    return total


def _held_method(p):
    get = p.get
    p["a"] = 5.0
    return get("a")


def _held_view(p):
    values = p.values()
    p["a"] = 5.0
    return sum(values)


def _helpers_view(p):
    values = _values_of(p)
    p.update(a=5.0)
    return sum(values)


def _later_item(p):
    total = 0.0
    for key, value in p.items():
        p[key] = 0.0
        p["b"] = 5.0
        total += value
    return total


def _loop_over_values(p):
    total = 0.0
    for value in p.values():
        p["b"] = 5.0
        total += value
    return total


def _growing(p):
    for _ in p:
        p["c"] = 5.0
    return p


def _second_name(p):
    other = p
    p |= {"a": 5.0}
    return other


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (_held_view, "would miss the change"),
        (_helpers_view, "would miss the change"),
        (_later_item, "would miss the change"),
        (_loop_over_values, "would miss the change"),
        (_growing, "would miss the change"),
        (_second_name, "may have other names"),
        (_held_method, "may have other names"),
        (_name_from_last_trip, "may have other names"),
        (lambda p: _widened(p), "may have other names"),
        (lambda p: _updated(p), "may have other names"),
        (lambda p: p.pop("a"), "fixed when the kernel is compiled"),
        (lambda p: max(p), r"Give it the keys\(\) or the values\(\)"),
        (lambda p: _weighted(*p), r"unpack a dict. Write `a, b = p.values\(\)`"),
        (lambda p: [a + b for a, b in (p, p)], r"unpack a dict. Write `a, b = p.values\(\)`"),
        (lambda p: p == {"b": p["a"], "a": p["b"]}, "the same keys"),
        (lambda p: p.values() == p.values(), "cannot compare"),
        (lambda p: _weighted(1.0, a=1.0, **p), "multiple values for the keyword 'a'"),
    ],
)
def test_what_a_kernel_cannot_do_as_python_does_is_refused(kernel, message):
    with pytest.raises(mrt.CompileError, match=message):
        compiled(kernel)({"a": 1.0, "b": 2.0})
