"""The bytes of an executable.

They are the magic, the format version, the length of a JSON header, that header, a pickle, and the
SHA-256 of all that. The header says what the code needs. The pickle is opened only after every
other check, but the checksum finds accidents, not forgeries: loading is running code.
"""

import collections
import dataclasses
import functools
import hashlib
import io
import json
import pickle
import struct
from typing import Any

from minirt.compile.kernels.exceptions import placeholder_classes
from minirt.compile.program import Program
from minirt.core.validation import describe
from minirt.devices.placement.assignment import DeviceAssignment
from minirt.errors import (
    ArgumentTypeError,
    FailedPreconditionError,
    InvalidArgumentError,
)
from minirt.native.loader import toolchain

_MAGIC = b"minirt executable\n"
_VERSION = 1
_PREFIX = struct.Struct(f"<{len(_MAGIC)}sII")
_CHECKSUM_BYTES = hashlib.sha256().digest_size


@dataclasses.dataclass(frozen=True)
class Parts:
    """An executable apart from its client."""

    program: Program
    specs: tuple[Any, ...]
    donated: tuple[bool, ...]
    assignment: DeviceAssignment | None


@functools.cache
def _named_tuple(name: str, fields: tuple[str, ...]) -> type:
    make_class: Any = collections.namedtuple
    return make_class(name, fields, rename=True)


class _Pickler(pickle.Pickler):
    """Writes users' classes so that they load without the modules that define them."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, type) or value.__module__ == "builtins":
            return NotImplemented
        if issubclass(value, tuple) and hasattr(value, "_fields"):
            return _named_tuple, (value.__name__, value._fields)
        if dataclasses.is_dataclass(value) and not value.__module__.startswith("minirt"):
            return dataclasses.make_dataclass, (value.__name__, list(value.__dataclass_fields__))
        if issubclass(value, BaseException):
            bases = tuple(base for base in value.__bases__ if issubclass(base, BaseException))
            return placeholder_classes.class_named, (value.__module__, value.__qualname__, bases)
        return NotImplemented


def dumps(parts: Parts) -> bytes:
    assignment = None if parts.assignment is None else parts.assignment.serialize()
    body = io.BytesIO()
    _Pickler(body).dump((*parts.program.serializable(), parts.specs, parts.donated, assignment))
    header = json.dumps(toolchain.of_this_process()).encode()
    data = _PREFIX.pack(_MAGIC, _VERSION, len(header)) + header + body.getvalue()
    return data + hashlib.sha256(data).digest()


def loads(data: object) -> Parts:
    make, arguments, specs, donated, assignment = pickle.loads(_checked_body(data))
    assignment = None if assignment is None else DeviceAssignment.deserialize(assignment)
    return Parts(make(*arguments), specs, donated, assignment)


def _checked_body(given: object) -> bytes:
    if not isinstance(given, bytes | bytearray | memoryview):
        raise ArgumentTypeError(f"A serialized executable must be bytes, got {describe(given)}.")
    data = bytes(given)
    if len(data) < _PREFIX.size or not data.startswith(_MAGIC):
        raise InvalidArgumentError(
            "The bytes are not a minirt executable. Pass what Executable.serialize() returned."
        )
    _, version, header_bytes = _PREFIX.unpack_from(data)
    if version != _VERSION:
        raise InvalidArgumentError(
            f"The executable has format version {version}, and this minirt reads version "
            f"{_VERSION}. Compile the kernel again."
        )
    data, checksum = data[:-_CHECKSUM_BYTES], data[-_CHECKSUM_BYTES:]
    if hashlib.sha256(data).digest() != checksum:
        raise InvalidArgumentError(
            "The executable fails its checksum: it was cut short or altered. Serialize it again."
        )
    body_start = _PREFIX.size + header_bytes
    if unmet := toolchain.unmet(json.loads(data[_PREFIX.size : body_start])):
        raise FailedPreconditionError(
            f"The executable cannot run here: it needs {'; '.join(unmet)}. Compile the kernel "
            "again."
        )
    return data[body_start:]
