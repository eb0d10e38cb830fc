"""`Array`: a global array whose blocks lie on the devices of a mesh."""

import contextlib
import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from minirt.arrays.array_methods import NumpyMethods
from minirt.arrays.host_indexing import bounding_box
from minirt.arrays.transfer_guard import note_transfer
from minirt.arrays.visualize import as_html
from minirt.core.host_trace import traced
from minirt.devices.device import Device
from minirt.devices.execution.handles import DeviceValue, ShardedStorage
from minirt.devices.transfer.dlpack import DLPACK_CPU, export_dlpack
from minirt.errors import ArgumentTypeError, FailedPreconditionError, InvalidArgumentError
from minirt.sharding.named_sharding import ArrayType, NamedSharding, on_device
from minirt.sharding.tiling import Lengths, edges


@dataclasses.dataclass(frozen=True)
class Shard:
    """One device's block: `data` is `array[index]`."""

    device: Device
    index: tuple[slice, ...]
    data: "Array"


class CopyNeededError(InvalidArgumentError, BufferError):
    """NumPy asks for a `ValueError` where `copy=False` cannot be met, and DLPack for this."""


def _held_elsewhere() -> FailedPreconditionError:
    return FailedPreconditionError(
        "Blocks of this array lie only in other processes. To go on computing on the devices, use "
        "minirt.numpy.asarray(x). To read it, call minirt.process_allgather(x) in every process, "
        "or use x.addressable_shards."
    )


class Array(DeviceValue, NumpyMethods):
    """Immutable, and perhaps not computed yet. Made by `device_put` or by a launch."""

    __slots__ = ("__weakref__", "_found_lengths", "array_type", "known_lengths")

    def __init__(
        self, storage: ShardedStorage, array_type: ArrayType, lengths: Lengths | None = None
    ) -> None:
        self.storage = storage
        self.array_type = array_type
        self.known_lengths = lengths
        """Only if the host knew them from the start, and so the same in every process."""

    def take_over(self, other: "Array") -> None:
        """Become `other`'s value. For subclasses that can be assigned to."""
        parts = other.live_storage(), other.array_type, other.known_lengths
        with contextlib.suppress(AttributeError):
            del self._found_lengths
        self.storage, self.array_type, self.known_lengths = parts

    def block_lengths(self) -> Lengths:
        if self.known_lengths is not None:
            return self.known_lengths
        if not hasattr(self, "_found_lengths"):
            tiling = self.array_type.tiling
            if tiling.ndim and not tiling.local_positions:
                raise _held_elsewhere()
            storage = self.ready_storage() if tiling.ndim else None
            self._found_lengths: Lengths = tuple(
                tuple(storage.shape(position)[dim] for position in tiling.line(dim))  # type: ignore[union-attr]
                for dim in range(tiling.ndim)
            )
        return self._found_lengths

    @property
    def shape(self) -> tuple[int, ...]:
        """A launch's result has its shape only when it is ready, so this may wait."""
        return tuple(map(sum, self.block_lengths()))

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.array_type.dtype

    @property
    def ndim(self) -> int:
        return self.array_type.tiling.ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def sharding(self) -> NamedSharding:
        return self.array_type.sharding

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def device(self) -> Device | NamedSharding:
        """As in JAX: its device if it has only one, and else its sharding."""
        mesh = self.sharding.mesh
        return mesh.flat_devices[0] if mesh.size == 1 else self.sharding

    def addressable_data(self, index: int) -> "Array":
        """The block of the `index`th device in this process."""
        return self.addressable_shards[index].data

    def devices(self) -> set[Device]:
        return self.sharding.device_set

    def block_sizes(self, dim: int) -> tuple[int, ...]:
        """The length of each block along `dim`."""
        return self.block_lengths()[self.array_type.tiling.checked_dim(dim, "dim")]

    @property
    def addressable_shards(self) -> list[Shard]:
        """One for each device in this process, in the mesh's row-major order."""
        storage, tiling = self.ready_storage(), self.array_type.tiling
        indices = tiling.slices(self.block_lengths()) if tiling.local_positions else []
        return [
            Shard(
                device,
                indices[position],
                Array(
                    storage.part(position),
                    on_device(device).array_type(self.dtype, tiling.ndim, ""),
                ),
            )
            for position, device in enumerate(tiling.mesh.flat_devices)
            if device.is_addressable
        ]

    @property
    def is_fully_addressable(self) -> bool:
        """Whether all its devices are in this process."""
        return len(self.array_type.tiling.local_positions) == self.sharding.mesh.size

    @property
    def is_fully_replicated(self) -> bool:
        return self.sharding.is_fully_replicated

    def _is_held_here(self) -> bool:
        return len(self.array_type.tiling.local_holders) == len(self.array_type.tiling.holders)

    @traced("device to host", "transfer", lambda whole, *_: {"bytes": whole.nbytes})
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """Read-only, as in JAX, unless it is converted or `np.array` asks for a copy."""
        storage, tiling = self.ready_storage(), self.array_type.tiling
        if not self._is_held_here():
            raise _held_elsewhere()
        if len(tiling.holders) == 1:
            view = storage.view(tiling.local_positions[0], self.dtype)
            return np.array(view, dtype=dtype, copy=copy)
        if copy is False:
            raise CopyNeededError(
                "The array lies in several blocks, so joining them takes a copy. Leave out "
                "copy=False."
            )
        whole = self._read_box(list(map(range, self.shape)))
        whole.flags.writeable = bool(copy)
        return np.asarray(whole, dtype)

    def _read_box(self, box: list[range]) -> np.ndarray:
        storage, tiling = self.ready_storage(), self.array_type.tiling
        found = np.empty(list(map(len, box)), self.dtype)
        overlaps = [
            [
                (
                    index,
                    slice(low - start, high - start),
                    slice(low - wanted.start, high - wanted.start),
                )
                for index, (start, stop) in enumerate(itertools.pairwise(edges(along)))
                if (low := max(start, wanted.start)) < (high := min(stop, wanted.stop))
            ]
            for along, wanted in zip(self.block_lengths(), box, strict=True)
        ]
        for overlap in itertools.product(*overlaps):
            block, source, target = zip(*overlap, strict=True) if overlap else ((), (), ())
            if block not in tiling.local_holders:
                raise _held_elsewhere()
            found[target] = storage.view(tiling.local_holders[block], self.dtype)[source]
        return found

    def __getitem__(self, key: Any) -> Any:
        """A NumPy value. Integers and slices copy only the part that they read."""
        note_transfer("Indexing a plain Array runs on the host")
        if len(self.array_type.tiling.holders) == 1:
            return self.__array__()[key]
        box, key = bounding_box(key, self.shape)
        part = self._read_box(box)
        part.flags.writeable = False
        return part[key]

    def item(self) -> Any:
        if self.size != 1:
            raise ArgumentTypeError(
                "Only an array of one element converts to a Python scalar, but this one has shape "
                f"{self.shape}."
            )
        return self.__array__().item()

    def tolist(self) -> Any:
        return self.__array__().tolist()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def __complex__(self) -> complex:
        return complex(self.item())

    def __index__(self) -> int:
        if self.ndim or self.dtype.kind not in "iu":
            raise ArgumentTypeError(
                f"Only a 0-d integer array is an index, but this is {self.ndim}-d {self.dtype}."
            )
        return operator.index(self.item())

    def __bool__(self) -> bool:
        if self.size != 1:
            raise InvalidArgumentError(
                f"An array of shape {self.shape} has no single truth value. Use np.any or np.all."
            )
        return bool(self.item())

    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentTypeError("A 0-d array has no length.")
        return self.shape[0]

    def __format__(self, format_spec: str) -> str:
        return format(self.__array__(), format_spec)

    def __dlpack__(
        self,
        *,
        stream: None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        options = {"stream": stream, "max_version": max_version, "dl_device": dl_device}
        return export_dlpack(self.__array__(copy=copy), {**options, "copy": copy})

    def __dlpack_device__(self) -> tuple[int, int]:
        return DLPACK_CPU

    def __copy__(self) -> Self:
        return type(self)(self.live_storage(), self.array_type, self.known_lengths)

    def __deepcopy__(self, memo: Any) -> "Array":
        return self.__copy__()

    def __reduce__(self) -> tuple[Any, ...]:
        """Devices do not travel, so an array unpickles as a NumPy array."""
        return np.asarray, (self.__array__(copy=True),)

    def __str__(self) -> str:
        return str(self.__array__()) if self.storage and self._is_held_here() else repr(self)

    def _repr_html_(self) -> str | None:
        storage = self.storage
        has_blocks = (
            storage
            and self.array_type.tiling.local_positions
            and not storage.in_flight.outcome(storage.event)
        )
        return as_html(self) if has_blocks else None

    def __repr__(self) -> str:
        storage = self.storage
        if storage is None:
            return f"Array(deleted, dtype={self.dtype})"
        if (error := storage.in_flight.outcome(storage.event)) is not None:
            return f"Array(failed with {error!r}, dtype={self.dtype})"
        if self._is_held_here():
            values = np.array2string(self.__array__(), separator=", ", prefix="Array(")
        else:
            values = (
                f"shape={self.shape}" if self.array_type.tiling.local_positions else "elsewhere"
            )
        return f"Array({values}, dtype={self.dtype}, spec={self.sharding.spec})"


def result_class(arguments: Iterable[object]) -> type[Array]:
    """The most derived class of the arrays among `arguments`."""
    found = Array
    for argument in arguments:
        if isinstance(argument, found):
            found = type(argument)
    return found
