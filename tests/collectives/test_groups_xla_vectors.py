"""Replica groups against the values observed in XLA."""

import math

import pytest
from xla_vectors import each_case

from minirt.collectives.groups import (
    AbstractMesh,
    AxisRef,
    IotaReplicaGroups,
    MeshAxesReplicaGroups,
    ReplicaGroups,
    parse_replica_groups,
)
from minirt.errors import InvalidArgumentError, StatusCode

MESSAGE_FOR_REASON = {
    "product_mismatch": "whose product is",
    "not_a_permutation": "not a permutation",
    "sub_axis_does_not_divide": "divides",
    "sub_axis_is_whole_axis": "is the whole axis",
    "pre_size_below_1": "pre_size .* at least 1",
    "axes_overlap_or_incompatible": "overlap",
    "unknown_axis": "but the mesh has",
    "duplicate_axis_name": "its own name",
    "device_ids_not_a_permutation": "not a permutation",
    "negative_device_id": "at least 0",
    "device_ids_are_identity": "is the default",
}


def iota_of(case):
    return IotaReplicaGroups(
        case["num_groups"], case["group_size"], case["reshape_dims"], case["transpose_perm"]
    )


def mesh_axes_of(case):
    fields = case["mesh"]
    mesh = AbstractMesh(
        fields["sizes"],
        fields["names"],
        fields.get("device_ids"),
        reshape_dims=fields.get("iota_reshape_dims"),
        transpose_perm=fields.get("iota_transpose_perm"),
    )
    return MeshAxesReplicaGroups(mesh, [AxisRef(**axis) for axis in case["axes"]])


def assert_matches(groups, case):
    assert str(groups) == case["text"]
    assert parse_replica_groups(case["text"]) == groups
    assert groups.serialize().hex() == case["proto_hex"]
    assert type(groups).deserialize(bytes.fromhex(case["proto_hex"])) == groups
    if "num_groups" in case:
        assert (groups.num_groups, groups.group_size) == (case["num_groups"], case["group_size"])
    if "groups" in case:
        arrange = sorted if case.get("groups_any_order") else list
        assert arrange(groups.groups()) == arrange(case["groups"])
    if "iota_text" in case:
        assert str(groups.to_iota()) == case["iota_text"]


@each_case("explicit")
def test_explicit(case):
    assert_matches(ReplicaGroups(case["groups"]), case)


@each_case("iota")
def test_iota(case):
    assert_matches(iota_of(case), case)


@each_case("mesh_axes")
def test_mesh_axes(case):
    assert_matches(mesh_axes_of(case), case)


@each_case("invalid_iota")
def test_invalid_iota(case):
    with pytest.raises(InvalidArgumentError, match=MESSAGE_FOR_REASON.get(case["reason"])) as info:
        iota_of(case)
    assert info.value.code == StatusCode[case["code"]]


@each_case("invalid_mesh_axes")
def test_invalid_mesh_axes(case):
    if case["reason"] == "one_device_per_group":  # only older XLA refuses these
        assert mesh_axes_of(case).group_size == 1
        return
    with pytest.raises(InvalidArgumentError, match=MESSAGE_FOR_REASON.get(case["reason"])):
        mesh_axes_of(case)


@each_case("invalid_text")
def test_invalid_text(case):
    with pytest.raises(InvalidArgumentError):
        parse_replica_groups(case["text"])


@each_case("sub_axis_pairs")
def test_sub_axis_pairs(case):
    first, second = AxisRef("x", **case["first"]), AxisRef("x", **case["second"])
    length = 2 * math.lcm(first.pre_size * first.size, second.pre_size * second.size)
    mesh = AbstractMesh((length, 2), ("x", "y"))
    # With "y" between them, the rule against neighbours that could be merged does not apply.
    for axes in [(first, "y", second), (second, "y", first)]:
        if case["coexist_without_overlap"]:
            assert MeshAxesReplicaGroups(mesh, axes).group_size == first.size * 2 * second.size
        else:
            with pytest.raises(InvalidArgumentError, match="overlap"):
                MeshAxesReplicaGroups(mesh, axes)
