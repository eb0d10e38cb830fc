"""The ways to say who takes part: names, group lists, axis_index_groups and perm."""

import functools

import collective_models as model
import numba
import numpy as np
import pytest
from collective_models import assert_blocks, assert_same, on_line

import minirt as mrt
from minirt import P

LISTED = [[2, 0], [1, 3]]
AXES = ("b", "a")


def members(groups):
    """What `all_gather` of each position gives."""
    size = sum(map(len, groups))
    return model.by_group(groups, range(size), lambda group: [np.array(group)] * len(group))


def on_grid(kernel, shape=(2, 2)):
    mesh = mrt.make_mesh(shape, ("a", "b"))
    return mrt.shard_map(kernel, mesh=mesh, in_specs=P(("a", "b")), out_specs=P(("a", "b")))


def test_every_form_of_group_list_is_an_axis_name():
    grid = mrt.AbstractMesh((2, 4), ("a", "b"))
    explicit = mrt.ReplicaGroups([[7], [2, 0, 5], [6, 4, 3, 1]])
    iota = mrt.IotaReplicaGroups(4, 2, (2, 4), (1, 0))
    of_mesh = mrt.MeshAxesReplicaGroups(mrt.make_mesh((2, 4), ("a", "b")), ["b"])
    sub_axis = mrt.MeshAxesReplicaGroups(grid, [mrt.AxisRef("b", 1, 2)])
    ordered = mrt.MeshAxesReplicaGroups(
        mrt.AbstractMesh((2, 4), ("a", "b"), range(7, -1, -1)), ["a"]
    )

    def kernel(x):
        return (
            mrt.all_gather(x[0], explicit),
            mrt.all_gather(x[0], iota),
            mrt.all_gather(x[0], of_mesh),
            mrt.all_gather(x[0], sub_axis),
            mrt.all_gather(x[0], ordered),
            np.array([mrt.axis_index(explicit), mrt.axis_size(explicit)]),
        )

    *gathered, places = on_line(kernel, 8)(np.arange(8))
    expected = [
        [[7], [2, 0, 5], [6, 4, 3, 1]],
        [[0, 4], [1, 5], [2, 6], [3, 7]],
        [[0, 1, 2, 3], [4, 5, 6, 7]],
        [[0, 2], [1, 3], [4, 6], [5, 7]],
        [[7, 3], [6, 2], [5, 1], [4, 0]],
    ]
    for found, groups in zip(gathered, expected, strict=True):
        assert_blocks(found, members(groups))
    assert_blocks(places, [[1, 3], [3, 4], [0, 3], [2, 4], [1, 4], [2, 3], [0, 4], [0, 1]])


def test_axis_index_groups_however_they_are_written():
    as_tuple, as_array, as_list = ((2, 0), (1, 3)), np.array(LISTED), mrt.ReplicaGroups(LISTED)

    def kernel(x):
        local = [[2, 0], [1, 3]]
        return (
            mrt.all_gather(x[0], "x", axis_index_groups=[[2, 0], [1, 3]]),
            mrt.all_gather(x[0], "x", axis_index_groups=((2, 0), (1, 3))),
            mrt.all_gather(x[0], "x", axis_index_groups=local),
            mrt.all_gather(x[0], "x", axis_index_groups=LISTED),
            mrt.all_gather(x[0], axis_index_groups=as_tuple),
            mrt.all_gather(x[0], ["x"], axis_index_groups=as_array),
            mrt.all_gather(x[0], "x", axis_index_groups=as_list),
        )

    for found in on_line(kernel, 4)(np.arange(4)):
        assert_blocks(found, members(LISTED))


def gather_plainly(x, name, groups=None):
    return mrt.all_gather(x[0], name, axis_index_groups=groups)


@numba.njit
def gather_jitted(x, name, groups):
    return gather_plainly(x, name, groups=groups)


def gather_by_default(x, name="b"):
    return mrt.all_gather(x[0], name)


def count_and_gather(x, names):
    return mrt.all_gather(x[0], names) + len(names) - 2


def test_names_and_groups_pass_through_helpers():
    pairs = mrt.ReplicaGroups(LISTED)

    def kernel(x):
        return (
            gather_plainly(x, "a"),
            gather_plainly(x, "b"),
            gather_by_default(x),
            gather_jitted(x, AXES, None),
            count_and_gather(x, ("b", "a")),
            gather_jitted(x, pairs, None),
            gather_jitted(x, None, LISTED),
            gather_plainly(x, ("a", "b"), [[2, 0], [1, 3]]),
        )

    down, across, turned = [[0, 2], [1, 3]], [[0, 1], [2, 3]], [[0, 2, 1, 3]]
    expected = [down, across, across, turned, turned, LISTED, LISTED, LISTED]
    for found, groups in zip(on_grid(kernel)(np.arange(4)), expected, strict=True):
        assert_blocks(found, members(groups))


def test_names_and_groups_may_be_bound_with_partial():
    kernel = functools.partial(gather_plainly, name=AXES, groups=[[0, 3], [2, 1]])
    assert_blocks(on_grid(kernel)(np.arange(4)), members([[0, 3], [1, 2]]))


def test_perm_however_it_is_written():
    listed, table = [(0, 1), (1, 2)], np.int32([[0, 1], [1, 2]])

    def kernel(x, given):
        grown = [(0, 1)]
        alias = grown
        alias.append((1, 2))
        last = mrt.axis_size("x") - 1
        return (
            mrt.ppermute(x, "x", [(0, 1), (1, 2)]),
            mrt.ppermute(x, "x", perm=listed),
            mrt.ppermute(x, "x", table),
            mrt.ppermute(x, "x", ((0, 1), (1, last))),
            mrt.ppermute(x, "x", [(j, j + 1) for j in range(last)]),
            mrt.ppermute(x, "x", grown),
            mrt.ppermute(x, "x", given),
            mrt.ppermute(x, "x", given.T),
        ), (mrt.ppermute(x, "x", ()), mrt.ppermute(x, "x", given[:0]))

    shifted, dropped = on_line(kernel, 3, (P("x"), P()))(np.arange(1, 4), table.astype(np.uint8))
    assert_same(shifted, [[0, 1, 2]] * 8)
    assert_same(dropped, [[0, 0, 0]] * 2)


def test_a_tuple_of_axes_cuts_as_its_partition_spec_does():
    def kernel(x, whole):
        return (
            np.array(mrt.block_range(len(whole), ("a", "b"))),
            mrt.psum_scatter(whole, ("a", "b"), tiled=True),
            mrt.all_to_all(whole, ("a", "b"), 0, 0, tiled=True),
            np.array(mrt.block_range(len(whole))),
            x,
        )

    both = P(("a", "b"))
    mesh = mrt.make_mesh((2, 3), ("a", "b"))
    launch = mrt.shard_map(kernel, mesh=mesh, in_specs=(both, P()), out_specs=both)
    for length in range(14):
        whole = np.arange(length)
        ranges, scattered, exchanged, unnamed, x = launch(whole, whole)
        blocks = model.nested_split(whole, (2, 3))
        assert_blocks(x, blocks)
        assert [stop for _, stop in model.blocks_of(ranges)] == list(np.cumsum(x.block_sizes(0)))
        for (start, stop), block in zip(model.blocks_of(ranges), blocks, strict=True):
            assert_same(whole[start:stop], block)
        assert_same(unnamed, ranges)
        assert_blocks(scattered, [6 * block for block in blocks])
        assert_blocks(exchanged, [np.tile(block, 6) for block in blocks])


def test_overlapping_groups_interleave_and_disjoint_ones_go_their_own_way():
    def kernel(x):
        value = x[0]
        for _ in range(50):
            value = mrt.psum(mrt.psum(value, "a") % 1009 + x[0], "b") % 1009
            value = (mrt.pmax(value + x[0]) * x[0] + value) % 1009
        for _ in range(1 + 20 * mrt.axis_index("a")):  # the rows make different numbers of calls
            value = mrt.psum(value, "b") % 1009
            mrt.barrier("b")
        return np.full(1, value)

    value = x = np.arange(12).reshape(3, 4)
    for _ in range(50):
        value = (value.sum(0) % 1009 + x).sum(1, keepdims=True) % 1009
        value = ((value + x).max() * x + value) % 1009
    expected = [int(row.sum()) * 4 ** (20 * a) % 1009 for a, row in enumerate(value)]
    assert_same(on_grid(kernel, (3, 4))(x.ravel()), np.repeat(expected, 4))


@pytest.mark.parametrize(
    ("name", "within", "message"),
    [
        (mrt.ReplicaGroups([[0, 1], [2]]), None, "leaves out 3"),
        (mrt.IotaReplicaGroups(2, 3), None, "names 4, which is not there"),
        (mrt.IotaReplicaGroups(1000, 1000), None, "name 1000000 devices"),
        ("x", [[0, 1], [1, 2, 3]], "repeats 1"),
        ("y", None, r"axis 'y', but the launch has the axes \('x',\)"),
        (("x", "x"), None, "Name each once"),
    ],
)
def test_bad_groups_are_refused_before_anything_runs(name, within, message):
    x = mrt.device_put(np.ones(4), mrt.NamedSharding(model.line(4), P("x")))
    launch = on_line(lambda x: mrt.psum(x, name, axis_index_groups=within), 4, donate_argnums=0)
    with pytest.raises(mrt.InvalidArgumentError, match=message):
        launch(x)
    assert not x.is_deleted()


def test_a_collective_on_one_device_with_no_axes():
    assert float(mrt.kernel(lambda x: mrt.psum(x[1]), interpret=True)(np.arange(6.0))) == 1
