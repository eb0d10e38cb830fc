"""A checkpoint's arrays: one `.npy` file for each distinct block."""

import dataclasses
import functools
import itertools
import os
import zlib
from collections.abc import Iterator, Mapping, Sequence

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
from minirt.sharding.partition import edges
from minirt.sharding.partition_spec import PartitionSpec

_Block = tuple[int, ...]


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


def file_name(prefix: str, number: int, block: _Block) -> str:
    return f"{prefix}-{'-'.join(map(str, (number, *block)))}.npy"


def _checksum(values: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(values).reshape(-1).view(np.uint8).data)


def own_blocks(value: manifest.Stored, is_first: bool) -> Iterator[tuple[_Block, np.ndarray]]:
    """The blocks whose first holder is in this process. The first process has the host's."""
    if not isinstance(value, Array):
        if is_first:
            yield (0,) * value.ndim, np.asarray(value)
        return
    tiling = value.array_type.tiling
    for block, position in tiling.holders.items():
        if tiling.mesh.flat_devices[position].is_addressable:
            yield block, value.ready_storage().view(position, value.dtype)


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
        self._edges = list(map(edges, record.lengths))
        self._dtype = _real_dtype(record.dtype)
        self._checked: set[_Block] = set()

    def _open(self, block: _Block) -> np.ndarray:
        name = self._name_of(block)
        path = os.path.join(self._folder, name)
        try:
            values = npy.mapped(path)
        except FileNotFoundError:
            raise manifest.damaged(path, "it is missing") from None
        shape = tuple(
            along[index] for along, index in zip(self._record.lengths, block, strict=True)
        )
        if (values.shape, values.dtype) != (shape, _stored_dtype(self._record.dtype)):
            raise manifest.damaged(
                path, f"it holds {values.dtype} of shape {values.shape}, unlike its manifest"
            )
        if block not in self._checked and _checksum(values) != self._checksums[name]:
            raise manifest.damaged(path, "its values are not those that were saved")
        self._checked.add(block)
        return values.view(self._dtype)

    def _part(self, index: tuple[slice, ...]) -> np.ndarray:
        box = [span.indices(along[-1])[:2] for span, along in zip(index, self._edges, strict=True)]
        part = np.empty([stop - start for start, stop in box], self._dtype)
        overlaps = [  # for each dimension: a block, and the overlap in it and in the part
            [
                (number, slice(low - first, high - first), slice(low - start, high - start))
                for number, (first, last) in enumerate(itertools.pairwise(along))
                if (low := max(start, first)) < (high := min(stop, last))
            ]
            for (start, stop), along in zip(box, self._edges, strict=True)
        ]
        for choice in itertools.product(*overlaps):
            values = self._open(tuple(number for number, _, _ in choice))
            part[tuple(each[2] for each in choice)] = values[tuple(each[1] for each in choice)]
        return part

    def read(self, mesh: Mesh | None) -> manifest.Stored:
        record, shape = self._record, [along[-1] for along in self._edges]
        if record.kind in ("numpy.ndarray", "numpy scalar"):
            whole = self._part((slice(None),) * len(shape))
            return whole if record.kind == "numpy.ndarray" else whole[()]
        sharding, sizes = self._sharding(mesh), None
        if dict(sharding.mesh.shape) == dict(record.mesh):
            sizes = dict(enumerate(record.lengths))
        dtype = storage_dtype(self._dtype, "An array of the checkpoint")
        return make_array_from_callback(shape, sharding, self._part, dtype, sizes=sizes)

    def _sharding(self, mesh: Mesh | None) -> NamedSharding:
        entries = [tuple(item) if isinstance(item, list) else item for item in self._record.spec]
        if not self._record.mesh:
            return as_sharding(mesh.client.local_devices()[0] if mesh else None)
        mesh = mesh or required_mesh("A checkpoint's sharded array", "pass mesh=")
        used = {name for item in entries if item for name in np.ravel(item).tolist()}
        if not used <= set(mesh.axis_names):
            raise InvalidArgumentError(
                f"The checkpoint in {self._folder!r} has an array that is cut along "
                f"{sorted(used)}, but the mesh has the axes {mesh.axis_names}. Load it on a mesh "
                f"with the axis names {tuple(self._record.mesh)}, of any sizes."
            )
        return NamedSharding(mesh, PartitionSpec(*entries))
