"""`Topology`: a description of a client's devices that needs no client."""

import dataclasses
import json
import types
from collections.abc import Iterable, Mapping
from typing import Any, Self

from minirt.core.validation import MAX_IDS, as_int64, as_tuple, describe
from minirt.devices.options import OptionValue, plain_values
from minirt.errors import ArgumentTypeError, InvalidArgumentError

_FORMAT = "minirt.Topology"
_VERSION = 1
_MAX_BYTES = 4 * MAX_IDS


def _check_text(value: object, what: str) -> None:
    if not isinstance(value, str):
        raise ArgumentTypeError(f"{what} must be a str, but it is {describe(value)}.")


@dataclasses.dataclass(frozen=True)
class DeviceDescription:
    """What can be known about a device from any process. Attributes are PJRT named values."""

    id: int
    process_index: int
    device_kind: str
    attributes: Mapping[str, OptionValue] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        for name in ("id", "process_index"):
            object.__setattr__(self, name, as_int64(getattr(self, name), name, 0))
        _check_text(self.device_kind, "device_kind")
        attributes = types.MappingProxyType(plain_values(self.attributes))
        object.__setattr__(self, "attributes", attributes)

    def _fields(self) -> dict[str, Any]:
        return vars(self) | {"attributes": dict(self.attributes)}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), tuple(self._fields().values())


@dataclasses.dataclass(frozen=True, init=False)
class Topology:
    """A platform and its devices."""

    platform: str
    platform_version: str
    device_descriptions: tuple[DeviceDescription, ...]

    def __init__(
        self, platform: str, platform_version: str, device_descriptions: Iterable[DeviceDescription]
    ) -> None:
        _check_text(platform, "platform")
        _check_text(platform_version, "platform_version")
        devices = as_tuple(device_descriptions, "device_descriptions", of="DeviceDescriptions")
        if not all(isinstance(device, DeviceDescription) for device in devices):
            raise ArgumentTypeError("device_descriptions must hold DeviceDescriptions only.")
        if len({device.id for device in devices}) < len(devices):
            raise InvalidArgumentError("Two device descriptions have one id. Give each its own.")
        vars(self).update(
            platform=platform, platform_version=platform_version, device_descriptions=devices
        )

    @property
    def process_indices(self) -> tuple[int, ...]:
        """The processes that have devices, in order."""
        return tuple(sorted({device.process_index for device in self.device_descriptions}))

    def serialize(self) -> bytes:
        """JSON with a format version. Equal topologies give equal bytes."""
        fields = {
            "format": _FORMAT,
            "version": _VERSION,
            "platform": self.platform,
            "platform_version": self.platform_version,
            "devices": [device._fields() for device in self.device_descriptions],
        }
        return json.dumps(fields, sort_keys=True, separators=(",", ":")).encode()

    @classmethod
    def deserialize(cls, data: bytes) -> Self:
        """The topology that `serialize` made these bytes from."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ArgumentTypeError(f"A serialized Topology must be bytes, got {describe(data)}.")
        if len(data) > _MAX_BYTES:
            raise InvalidArgumentError(
                f"Got a Topology of {len(data):,} bytes, but the limit is {_MAX_BYTES:,}."
            )
        try:
            fields = json.loads(bytes(data))
            if fields["format"] != _FORMAT:
                raise ValueError(f"its format is {describe(fields['format'])}")
            if (version := fields["version"]) == _VERSION:
                devices = [DeviceDescription(**device) for device in fields["devices"]]
                return cls(fields["platform"], fields["platform_version"], devices)
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise InvalidArgumentError(
                f"The bytes are not what Topology.serialize() returns: {error!r}"
            ) from None
        raise InvalidArgumentError(
            f"The Topology has format version {describe(version)}, and this minirt reads version "
            f"{_VERSION}. Use the minirt that wrote it."
        )

    def __repr__(self) -> str:
        return (
            f"Topology({self.platform}, {len(self.device_descriptions)} device(s) in "
            f"{len(self.process_indices)} process(es))"
        )
