"""Wide trees, which compiled code keeps in memory, against the same functions in Python."""

import gc

import numpy as np
import pytest

import minirt as mrt
from minirt import P, tree_map
from minirt.compile.kernels import compiler, value_types
from minirt.compile.kernels.containers import boxes


def _swapping(p):
    for _ in range(5):
        before, a = p.copy(), p["a"]
        p["a"] = p["b"] + 1
        p["b"] = a * 2 + before["a"]
    p["new"] = p["a"][:1]
    return p, before


def _nested(p):
    state = {"velocity": tree_map(np.zeros_like, p), "weights": p, "step": 0}
    for _ in range(4):
        state["velocity"] = tree_map(lambda v, w: 0.5 * v + w, state["velocity"], state["weights"])
        state["weights"] = mrt.pmean(state["velocity"], "x")
        state["step"] += 1
    return state


def _as_sequence(p):
    items, total = tuple(p.values()), 0.0
    for index in range(len(items)):
        total += items[index][1] * index
    doubled = [2 * item for item in p.values()]
    return total, items[1:], items[-1], doubled


def _raising(p):
    p = tree_map(np.copy, p)
    p["d"] = p["a"] + 1
    if p["d"][0] > 0:
        raise ValueError(p["d"][2])
    return p


def _reordered(p):
    for _ in range(2):
        p = {"c": p["c"], **p}
    return p["c"], p["a"]


def outcome(kernel, mesh, **options):
    run = mrt.shard_map(kernel, mesh=mesh, in_specs=P(), out_specs=P(), **options)
    try:
        result = run({"a": np.arange(3.0), "b": np.ones(3), "c": 5 * np.arange(3.0)})
        return tree_map(lambda leaf: np.asarray(leaf).tolist(), result)
    except ValueError as error:
        return error.args


@pytest.mark.parametrize(
    ("kernel", "stays_boxed"),
    [
        (_swapping, True),
        (_nested, True),
        (_as_sequence, True),
        (_raising, True),
        (_reordered, False),
    ],
)
def test_boxes_change_no_value_and_leak_nothing(monkeypatch, kernel, stays_boxed):
    monkeypatch.setattr(boxes, "_MOST_WORDS_UNBOXED", 14)  # so that three vectors are wide
    boxings, attempts = [], compiler._attempts
    monkeypatch.setattr(
        compiler,
        "_attempts",
        lambda *a: boxings.append(value_types._representation.get()) or attempts(*a),
    )
    with mrt.Client(num_devices=2) as client:
        mesh = mrt.Mesh(client.devices(), ("x",))
        assert outcome(kernel, mesh, cache=False) == outcome(kernel, mesh, interpret=True)
        assert boxings[0].is_used
        assert (boxings[-1] is not None) == stays_boxed
        gc.collect()
        assert [device.memory_stats()["bytes_in_use"] for device in client.devices()] == [0, 0]
