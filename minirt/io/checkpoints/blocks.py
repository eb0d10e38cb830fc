"""A checkpoint's arrays: one `.npy` file for each distinct block."""

import dataclasses
import functools
import operator
import os
import zlib
from collections.abc import Mapping, Sequence

import numpy as np

from minirt.arrays.array import Array
from minirt.arrays.assembly import make_array_from_callback
from minirt.arrays.device_put import as_sharding
from minirt.core.dtypes import storage_dtype
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.io import npy
from minirt.io.checkpoints import manifest
from minirt.sharding.current_mesh import required_mesh
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition import Block, gather
from minirt.sharding.partition_spec import PartitionSpec


@dataclasses.dataclass(frozen=True)
class ArrayRecord:
    kind: str
    """"Array", "numpy.ndarray" or "numpy scalar". 0.2.0 also wrote "minirt.numpy.ndarray"."""
    dtype: str
    lengths: Sequence[Sequence[int]]
    """For each dimension, the length of each block."""
    spec: Sequence[Sequence[str] | str | None] = ()
    mesh: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """The sizes of its axes. Empty for an array on the host or on one device."""


def record_of(value: manifest.Stored) -> ArrayRecord:
    if isinstance(value, Array):
        spec, mesh = tuple(value.sharding.spec), dict(value.sharding.mesh.shape)
        return ArrayRecord("Array", _dtype_text(value.dtype), value.block_lengths(), spec, mesh)
    if isinstance(value, np.ma.MaskedArray) or not (
        value.dtype.kind in "biufcmMSU" or value.dtype.name == "bfloat16"
    ):
        raise ArgumentTypeError(
            f"A checkpoint cannot hold a {type(value).__name__} of {value.dtype}. Save its numbers "
            "as plain arrays."
        )
    kind = "numpy.ndarray" if isinstance(value, np.ndarray) else "numpy scalar"
    return ArrayRecord(kind, _dtype_text(value.dtype), [[length] for length in value.shape])


def _dtype_text(dtype: np.dtype) -> str:
    return dtype.name if dtype.name == "bfloat16" else dtype.str


def _stored_dtype(text: str) -> np.dtype:
    return np.dtype(np.uint16 if text == "bfloat16" else text)  # .npy has no bfloat16


def _real_dtype(text: str) -> np.dtype:
    if text != "bfloat16":
        return np.dtype(text)
    import ml_dtypes

    return np.dtype(ml_dtypes.bfloat16)


def file_name(prefix: str, number: int, block: Block) -> str:
    return f"{prefix}-{'-'.join(map(str, (number, *block)))}.npy"


def _checksum(values: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def write(path: str, values: np.ndarray) -> int:
    """Returns the checksum."""
    values = values.view(_stored_dtype(_dtype_text(values.dtype)))
    with open(path, "xb") as file:
        np.save(file, values, allow_pickle=False)
        file.flush()
        os.fsync(file.fileno())
    return _checksum(values)


class Reader:
    """Reads parts of one array from the files that have them, and checks each of those whole."""

    def __init__(
        self, folder: str, prefix: str, number: int, record: ArrayRecord, sums: Mapping[str, int]
    ) -> None:
        self._folder, self._record, self._checksums = folder, record, sums
        self._name_of = functools.partial(file_name, prefix, number)
        self._shape = list(map(sum, record.lengths))
        self._dtype = _real_dtype(record.dtype)
        self._checked: set[Block] = set()

    def _open(self, block: Block) -> np.ndarray:
        name = self._name_of(block)
        path = os.path.join(self._folder, name)
        try:
            values = npy.mapped(path)
        except FileNotFoundError:
            raise manifest.damaged(path, "it is missing") from None
        shape = tuple(map(operator.getitem, self._record.lengths, block))
        if (values.shape, values.dtype) != (shape, _stored_dtype(self._record.dtype)):
            raise manifest.damaged(
                path, f"it holds {values.dtype} of shape {values.shape}, unlike its manifest"
            )
        if block not in self._checked and _checksum(values) != self._checksums[name]:
            raise manifest.damaged(path, "its values are not those that were saved")
        self._checked.add(block)
        return values.view(self._dtype)

    def _part(self, index: tuple[slice, ...]) -> np.ndarray:
        box = [range(n)[span] for span, n in zip(index, self._shape, strict=True)]
        return gather(self._record.lengths, self._dtype, box, self._open)

    def read(self, mesh: Mesh | None) -> manifest.Stored:
        record, shape = self._record, self._shape
        if record.kind in ("numpy.ndarray", "numpy scalar"):
            whole = self._part((slice(None),) * len(shape))
            return whole if record.kind == "numpy.ndarray" else whole[()]
        sharding, sizes = self._sharding(mesh), None
        if dict(sharding.mesh.shape) == dict(record.mesh):
            sizes = dict(enumerate(record.lengths))
        dtype = storage_dtype(self._dtype, "An array of the checkpoint")
        return make_array_from_callback(shape, sharding, self._part, dtype, sizes=sizes)

    def _sharding(self, mesh: Mesh | None) -> NamedSharding:
        if not self._record.mesh:
            return as_sharding(mesh.client.local_devices()[0] if mesh else None)
        mesh = mesh or required_mesh("A checkpoint's sharded array", "pass mesh=")
        spec = PartitionSpec(*self._record.spec)
        used = {name for names in spec.axes() for name in names}
        if not used <= set(mesh.axis_names):
            raise InvalidArgumentError(
                f"The checkpoint in {self._folder!r} has an array that is cut along "
                f"{sorted(used)}, but the mesh has the axes {mesh.axis_names}. Load it on a mesh "
                f"with the axis names {tuple(self._record.mesh)}, of any sizes."
            )
        return NamedSharding(mesh, spec)
