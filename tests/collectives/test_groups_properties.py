"""Random replica group lists against NumPy and XLA's parser, and damaged input to ours."""

import itertools
import math
import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from minirt.collectives.groups import (
    AbstractMesh,
    AxisRef,
    IotaReplicaGroups,
    MeshAxesReplicaGroups,
    ReplicaGroups,
    parse_replica_groups,
)
from minirt.errors import InvalidArgumentError

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
any_names = st.text(st.sampled_from("'\"\\\n\0 ,]{/*01xé\u2028😀"), max_size=4)
plain_names = st.sampled_from(["x", "y", "data", "a b", "é"])


def transposed(dims, perm):
    return np.arange(math.prod(dims)).reshape(dims).transpose(perm)


@st.composite
def iota_arguments(draw):
    dims = draw(st.lists(st.integers(1, 4), min_size=1, max_size=5))
    total = math.prod(dims)
    size = draw(st.sampled_from([n for n in range(1, total + 1) if total % n == 0]))
    return total // size, size, dims, draw(st.permutations(range(len(dims))))


@st.composite
def mesh_lists(draw, names=any_names):
    """A list over a mesh whose axes are products of small factors, and NumPy's groups for it."""
    axis_names = draw(st.lists(names, min_size=1, max_size=3, unique=True))
    factors = {
        name: draw(st.lists(st.integers(2, 3), max_size=6 // len(axis_names)))
        for name in axis_names
    }
    pieces = [(name, i) for name in axis_names for i in range(len(factors[name]))]
    piece_sizes = [factors[name][i] for name, i in pieces]
    sizes = [math.prod(factors[name]) for name in axis_names]

    ids, order = np.arange(math.prod(sizes)), {}
    kind = draw(st.sampled_from(["iota", "default", "listed"]))
    if kind == "iota":
        dims = draw(st.permutations(piece_sizes))
        perm = draw(st.permutations(range(len(dims))))
        ids, order = transposed(dims, perm), {"reshape_dims": dims, "transpose_perm": perm}
    elif kind == "listed" and ids.size > 1:
        ids = np.roll(ids, draw(st.integers(1, ids.size - 1)))
        order = {"device_ids": ids.reshape(sizes)}

    chosen = draw(st.permutations(range(len(pieces))))[draw(st.integers(0, len(pieces))) :]
    axes = []
    for name, i in (pieces[index] for index in chosen):
        pre_size, size = math.prod(factors[name][:i]), factors[name][i]
        last = axes[-1] if axes else None
        if last and last.name == name and last.pre_size * last.size == pre_size:
            pre_size, size = last.pre_size, axes.pop().size * size
        axes.append(AxisRef(name, pre_size, size))
    axes = [ref.name if ref.size == math.prod(factors[ref.name]) else ref for ref in axes]

    expected = np.moveaxis(ids.reshape(piece_sizes), chosen, range(-len(chosen), 0))
    expected = expected.reshape(-1, math.prod(piece_sizes[index] for index in chosen))
    return MeshAxesReplicaGroups(AbstractMesh(sizes, axis_names, **order), axes), expected.tolist()


def group_lists(names=any_names):
    ids = st.integers(-(2**63), 2**63 - 1) | st.integers(0, 9)
    return st.one_of(
        mesh_lists(names).map(lambda pair: pair[0]),
        iota_arguments().map(lambda arguments: IotaReplicaGroups(*arguments)),
        st.lists(st.lists(ids, max_size=3), max_size=3).map(ReplicaGroups),
    )


def damaged(data, original, insertions):
    start = data.draw(st.integers(0, len(original)))
    return (
        original[:start] + data.draw(insertions) + original[start + data.draw(st.integers(0, 3)) :]
    )


@seeded
@given(iota_arguments())
def test_iota_groups_match_numpy(arguments):
    num_groups, group_size, dims, perm = arguments
    expected = transposed(dims, perm).reshape(num_groups, group_size).tolist()
    assert IotaReplicaGroups(*arguments).groups() == expected


def test_iota_lists_are_equal_exactly_when_their_groups_are():
    lists_by_order = {}
    for dims in set(itertools.permutations([1, 2, 2, 3])) | {(4, 3), (2, 6), (6, 2), (12,)}:
        for perm in itertools.permutations(range(len(dims))):
            order = tuple(transposed(dims, perm).flat)
            lists_by_order.setdefault(order, set()).add(IotaReplicaGroups(1, 12, dims, perm))
    assert {len(lists) for lists in lists_by_order.values()} == {1}
    assert len(set.union(*lists_by_order.values())) == len(lists_by_order)


@settings(seeded, max_examples=200)
@given(mesh_lists())
def test_mesh_groups_match_numpy(pair):
    groups, expected = pair
    assert groups.groups() == groups.to_explicit().groups() == expected
    assert (groups.num_groups, groups.group_size) == np.shape(expected)
    try:
        assert groups.to_iota().groups() == expected
    except InvalidArgumentError:
        assert groups.mesh.device_ids or groups.mesh.reshape_dims


@seeded
@given(group_lists())
def test_every_spelling_gives_the_list_back(groups):
    copies = [
        parse_replica_groups(str(groups)),
        type(groups).deserialize(groups.serialize()),
        pickle.loads(pickle.dumps(groups)),
        eval(repr(groups)),
    ]
    assert set(copies) == {groups}
    assert {str(copy) for copy in copies} == {str(groups)}


@settings(seeded, max_examples=200)
@given(group_lists(), st.data())
def test_damaged_text_is_parsed_or_refused(groups, data):
    insertions = st.text("0123456789-,{}[]()'\"\\:=T<x é\ud800", max_size=3)
    try:
        parsed = parse_replica_groups(damaged(data, str(groups), insertions))
    except InvalidArgumentError as error:
        assert str(error).endswith(".")
    else:
        assert parse_replica_groups(str(parsed)) == parsed


@settings(seeded, max_examples=200)
@given(group_lists(), st.data())
def test_damaged_bytes_are_read_or_refused(groups, data):
    damaged_bytes = damaged(data, groups.serialize(), st.binary(max_size=3))
    for form in [ReplicaGroups, IotaReplicaGroups, MeshAxesReplicaGroups]:
        try:
            parsed = form.deserialize(damaged_bytes)
        except InvalidArgumentError as error:
            assert str(error).endswith(".")
        else:
            assert form.deserialize(parsed.serialize()) == parsed


MODULE = """HloModule module
add {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}
ENTRY main {
  x = f32[] parameter(0)
  ROOT y = f32[] all-reduce(x), replica_groups=GROUPS, to_apply=add
}"""


def test_xla_prints_and_serializes_lists_as_we_do():
    hlo = pytest.importorskip("jaxlib._hlo")

    @seeded
    @given(group_lists(plain_names).filter(lambda groups: groups.group_size > 1))
    def compare(groups):
        module = hlo.hlo_module_from_text(MODULE.replace("GROUPS", str(groups)))
        assert f"replica_groups={groups}, " in module.to_string()
        assert groups.serialize() in module.as_serialized_hlo_module_proto()

    compare()
