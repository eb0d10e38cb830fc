"""XLA's proto messages. The protobuf library is imported when the first one is used."""

import functools
from typing import Any

from minirt.core.validation import MAX_IDS, describe
from minirt.errors import ArgumentTypeError, InvalidArgumentError

_PACKAGE = "minirt.xla"

# Message name -> field name -> (field number, type). A type that ends in [] is repeated.
_SCHEMA: dict[str, dict[str, tuple[int, str]]] = {
    "DeviceAssignmentProto": {
        "replica_count": (1, "int32"),
        "computation_count": (2, "int32"),
        "computation_devices": (3, "ComputationDevice[]"),
    },
    "ComputationDevice": {"replica_device_ids": (1, "int64[]")},
    "CollectiveDeviceListProto": {
        "replica_groups": (1, "ReplicaGroup[]"),
        "iota_replica_group_list": (2, "IotaReplicaGroupListProto"),  # older XLA only
    },
    "ReplicaGroup": {"replica_ids": (1, "int64[]")},
    "IotaReplicaGroupListProto": {
        "num_replica_groups": (1, "int64"),
        "num_devices_per_group": (2, "int64"),
        "iota_reshape_dims": (3, "int64[]"),
        "iota_transpose_perm": (4, "int32[]"),
    },
    "MeshAxesReplicaGroupListProto": {"mesh": (1, "MeshProto"), "axes": (2, "AxisRefProto[]")},
    "MeshProto": {
        "axes": (1, "MeshAxis[]"),
        "device_ids": (2, "int64[]"),
        "iota_transform": (3, "IotaTransform"),
    },
    "MeshAxis": {"name": (1, "string"), "size": (2, "int64")},
    "IotaTransform": {"reshape_dims": (1, "int64[]"), "transpose_perm": (2, "int64[]")},
    "AxisRefProto": {"mesh_axis_index": (1, "int64"), "sub_axis_info": (2, "SubAxis")},
    "SubAxis": {"pre_size": (1, "int64"), "size": (2, "int64")},
    "CompileOptionsProto": {"executable_build_options": (3, "ExecutableBuildOptionsProto")},
    "ExecutableBuildOptionsProto": {"debug_options": (3, "DebugOptions")},
    "DebugOptions": {
        "xla_disable_hlo_passes": (30, "string[]"),
        "xla_disable_all_hlo_passes": (104, "int32"),  # a bool, which is encoded alike
        "xla_enable_hlo_passes_only": (124, "string[]"),
    },
    "HloModuleProto": {
        "name": (1, "string"),
        "computations": (3, "HloComputationProto[]"),
        "spmd_output_sharding": (12, "OpSharding"),
        "spmd_parameters_shardings": (14, "OpSharding[]"),
    },
    "OpSharding": {"type": (1, "int32"), "tuple_shardings": (5, "OpSharding[]")},
    "HloComputationProto": {"instructions": (2, "HloInstructionProto[]")},
    "HloInstructionProto": {
        "replica_groups": (49, "ReplicaGroup[]"),  # older XLA only
        "collective_device_list": (87, "CollectiveDeviceListProto"),
        "iota_collective_device_list": (92, "IotaReplicaGroupListProto"),
        "mesh_axes_replica_group_list": (93, "MeshAxesReplicaGroupListProto"),
    },
    "XSpace": {"planes": (1, "XPlane[]")},
    "XPlane": {
        "name": (2, "string"),
        "lines": (3, "XLine[]"),
        "event_metadata": (4, "XEventMetadataEntry[]"),
    },
    "XLine": {
        "id": (1, "int64"),
        "name": (2, "string"),
        "timestamp_ns": (3, "int64"),
        "events": (4, "XEvent[]"),
    },
    "XEvent": {"metadata_id": (1, "int64"), "offset_ps": (2, "int64"), "duration_ps": (3, "int64")},
    "XEventMetadataEntry": {"key": (1, "int64"), "value": (2, "XEventMetadata")},
    "XEventMetadata": {"id": (1, "int64"), "name": (2, "string")},
}

# An id takes at most ten bytes, and four more when it is alone in its group.
_MAX_BYTES = 14 * MAX_IDS


def encode(message_name: str, fields: dict[str, Any]) -> bytes:
    """The wire bytes of a message. In `fields`, a nested message is a dict."""
    return _message_classes()[message_name](**fields).SerializeToString()


def decode(message_name: str, data: bytes | bytearray | memoryview) -> Any:
    """The message in `data`. Fields that a newer XLA may have added are skipped."""
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    if not isinstance(data, bytes | bytearray | memoryview):
        raise ArgumentTypeError(f"A serialized {message_name} must be bytes, got {describe(data)}.")
    if len(data) > _MAX_BYTES:
        raise InvalidArgumentError(
            f"Got a {message_name} of {len(data):,} bytes, but the limit is {_MAX_BYTES:,}, "
            f"which is enough for {MAX_IDS:,} ids. Describe fewer devices."
        )
    advice = "Pass all the bytes that serialize() returned, to the class that made them."
    try:
        message = _message_classes()[message_name].FromString(bytes(data))
    except (DecodeError, UnicodeDecodeError) as error:
        raise InvalidArgumentError(f"The bytes are no valid {message_name}. {advice}") from error
    # protobuf also skips a known field of the wrong type, and so would read the bytes of
    # another message as an empty one of this kind.
    skipped = {field.field_number for field in UnknownFieldSet(message)}
    for name, (number, _) in _SCHEMA[message_name].items():
        if number in skipped:
            raise InvalidArgumentError(
                f"The bytes are no valid {message_name}: field {number} ({name}) has the wrong "
                f"type. {advice}"
            )
    return message


def message_class(message_name: str) -> Any:
    """For trusted bytes of any size. A message keeps the fields that the schema leaves out."""
    return _message_classes()[message_name]


@functools.cache
def _message_classes() -> dict[str, Any]:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    Field = descriptor_pb2.FieldDescriptorProto
    scalars = {"int32": Field.TYPE_INT32, "int64": Field.TYPE_INT64, "string": Field.TYPE_STRING}
    file = descriptor_pb2.FileDescriptorProto(name="xla.proto", package=_PACKAGE, syntax="proto3")
    for message_name, fields in _SCHEMA.items():
        message = file.message_type.add(name=message_name)
        for name, (number, declared) in fields.items():
            element = declared.removesuffix("[]")
            label = Field.LABEL_OPTIONAL if element == declared else Field.LABEL_REPEATED
            field = message.field.add(name=name, number=number, label=label)
            if element in scalars:
                field.type = scalars[element]
            else:
                field.type = Field.TYPE_MESSAGE
                field.type_name = f".{_PACKAGE}.{element}"
    # A pool of our own cannot clash with XLA's descriptors in the same process.
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {
        name: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{_PACKAGE}.{name}"))
        for name in _SCHEMA
    }
