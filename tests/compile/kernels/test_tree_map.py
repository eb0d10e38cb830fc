import collections

import numpy as np
import pytest

import minirt as mrt
from minirt import P, tree_map

Layer = collections.namedtuple("Layer", "weights bias")


def _scaled(leaf):
    return 2 * leaf


def _update(parameters, gradients, rate):
    averaged = mrt.tree_map(lambda g: mrt.pmean(g, "x"), gradients)
    return mrt.tree_map(_scaled, mrt.tree_map(lambda p, g: p - rate * g, parameters, averaged))


@pytest.mark.parametrize("interpret", [False, True])
def test_tree_map_in_a_kernel(interpret):
    parameters = {"layer": Layer(np.ones((2, 2)), 3.0), "scale": (np.ones(3), None)}
    gradients = {"scale": (np.arange(3.0), None), "layer": Layer(np.eye(2), 1.0)}
    found = mrt.shard_map(
        _update, mesh=mrt.make_mesh(2, "x"), in_specs=P(), out_specs=P(), interpret=interpret
    )(parameters, gradients, 0.5)
    assert found["layer"].weights.tolist() == [[1, 2], [2, 1]]
    assert float(found["layer"].bias) == 5
    assert found["scale"][0].tolist() == [2, 1, 0]
    assert found["scale"][1] is None


def test_tree_map_on_the_host():
    found = mrt.tree_map(pow, {"a": [2, 3], "b": Layer(4, None)}, {"b": (2, None), "a": [3, 2]})
    assert found == {"a": [8, 9], "b": Layer(16, None)}
    with pytest.raises(ValueError, match="one structure"):
        mrt.tree_map(pow, (1, 2), (1,))


def test_a_local_function_sees_variables_as_they_are_at_the_call():
    axis = "x"

    def kernel(tree, rate):
        offset = np.ones(1)

        def step(leaf):
            return _scaled(mrt.psum(leaf, axis)) * rate + offset[0]

        for _ in range(2):
            rate /= 2
            tree = tree_map(step, tree)
        return tree_map(lambda leaf: leaf + offset[0], tree)

    launch = mrt.shard_map(kernel, mesh=mrt.make_mesh(2, "x"), in_specs=P(), out_specs=P())
    assert list(map(float, launch((1.0, 2.0), 1.0))) == [5, 7]


def test_trees_that_differ_are_refused_in_a_kernel():
    with pytest.raises(mrt.CompileError, match="one structure"):
        mrt.kernel(lambda a, b: tree_map(lambda x, y: x + y, a, b))((1, 2), (1, 2, 3))
