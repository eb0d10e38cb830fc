"""`Readable`: the part of `Array` that describes it, and gives its elements to Python and NumPy."""

import math
import operator
import weakref
from typing import Any, Self

import numpy as np

from minirt.arrays.base import held_elsewhere
from minirt.arrays.view import SCALAR, Module, Switch, View
from minirt.arrays.visualize import as_html
from minirt.core import stores
from minirt.core.host_recording import recorded
from minirt.devices.device import Device
from minirt.devices.transfer.dlpack import DLPACK_CPU, export_dlpack
from minirt.errors import ArgumentTypeError, FailedPreconditionError, InvalidArgumentError
from minirt.sharding.named_sharding import ArrayDevice, NamedSharding
from minirt.sharding.partition_spec import PartitionSpec

_numpy, _indexing = Module("minirt.numpy"), Module("minirt.numpy.indexing")

posing = Switch()
_addressed: dict[int, np.ndarray] = {}
"""By `id`, for each living array whose address was given out, a view that keeps it shown."""


def pose_as_numpy() -> None:
    """For a script that knows nothing of minirt, and that all processes of a job run alike.

    From now on `repr` is NumPy's, scalar results are NumPy's, and a read gathers its array.
    """
    posing.is_on, stores.marks_arguments = True, False


class CopyNeededError(InvalidArgumentError, BufferError):
    """NumPy asks for a `ValueError` where `copy=False` cannot be met, and DLPack for this."""


class Readable(View):
    __slots__ = ()

    @property
    def is_scalar(self) -> bool:
        """Whether it stands where NumPy gives a scalar. It is then hashable, and never changes."""
        return self._owner is SCALAR

    @property
    def size(self) -> int:
        """The number of elements."""
        data = self._data
        return math.prod(self.shape) if data is None else data.size

    @property
    def nbytes(self) -> int:
        """The bytes of all its elements, not counting copies on other devices."""
        return self.size * self.dtype.itemsize

    @property
    def sharding(self) -> NamedSharding:
        """Its mesh, and along which of the mesh's axes each dimension is sharded."""
        return self.array_type.sharding

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return self.dtype.itemsize

    @property
    def device(self) -> NamedSharding:
        """Its sharding, which is what `device=` takes. Those of arrays on one mesh are equal."""
        return ArrayDevice(self.sharding.mesh, self.sharding.spec)

    def devices(self) -> set[Device]:
        """The devices that hold its blocks."""
        return self.sharding.device_set

    def block_sizes(self, dim: int) -> tuple[int, ...]:
        """The length of each block along `dim`."""
        return self.block_lengths()[self.array_type.tiling.checked_dim(dim, "dim")]

    @property
    def is_fully_addressable(self) -> bool:
        """Whether all its devices are in this process."""
        return len(self.array_type.tiling.local_positions) == self.sharding.mesh.size

    @property
    def is_fully_replicated(self) -> bool:
        """Whether each device holds all of it."""
        return self.sharding.is_fully_replicated

    def _is_held_here(self) -> bool:
        tiling = self.array_type.tiling
        return len(tiling.local_holders) == len(tiling.holders)

    def _here(self) -> Self:
        """Itself, or for a script that all processes run alike, all of it in each of them."""
        if posing.is_on and not self._is_held_here():
            return _numpy.asarray(self, device=NamedSharding(self.sharding.mesh, PartitionSpec()))
        return self

    @recorded("device to host", "transfer", lambda whole, *_: {"bytes": whole.nbytes})
    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        """It shares this array's memory, as a view does, unless it is a copy or read-only."""
        x = self._here()
        if not x._is_held_here():
            raise held_elsewhere()
        if copy is False and not x._is_open_to_read():
            raise CopyNeededError(
                "The array lies in several blocks, so joining them takes a copy. Leave out "
                "copy=False."
            )
        if copy or (dtype is not None and dtype != x.dtype):
            return np.array(x._read(), dtype, copy=copy if x._is_open_to_read() else None)
        return x._show() if x is self else x._snapshot()

    def item(self, *index: Any) -> Any:
        """The only element, or that at an index or a flat index, as a Python number."""
        if index:
            return _indexing.item(self, index)
        if self.size != 1:
            raise ArgumentTypeError(
                "Only an array of one element converts to a Python scalar, but this one has shape "
                f"{self.shape}."
            )
        return self._here()._read().item()

    def to_numpy(self) -> np.ndarray:
        """`np.asarray(self)`, under the name that matplotlib and other libraries look for."""
        return np.asarray(self)

    def tolist(self) -> Any:
        """The elements as nested lists of Python numbers."""
        return self._here()._read().tolist()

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

    def __hash__(self) -> int:
        if not self.is_scalar:
            raise ArgumentTypeError("unhashable type: 'Array'. Only a scalar result has a hash.")
        return hash(self._read())

    def __len__(self) -> int:
        if not self.ndim:
            raise ArgumentTypeError("A 0-d array has no length.")
        return self.shape[0]

    def __format__(self, format_spec: str) -> str:
        return format(self._here()._read(), format_spec)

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

    def __reduce__(self) -> tuple[Any, ...]:
        """Devices do not travel, so it unpickles as NumPy's array or scalar."""
        if self.is_scalar:
            return operator.getitem, (np.array(self._read()), ())
        return np.asarray, (np.array(self._here()._read()),)

    def __str__(self) -> str:
        can_read = not self.is_deleted() and (posing.is_on or self._is_held_here())
        return str(self._here()._read()) if can_read else repr(self)

    def _failure(self) -> Exception | None:
        try:
            self.block_until_ready()
        except Exception as error:
            return error
        return None

    def _repr_html_(self) -> str | None:
        has_blocks = self.array_type.tiling.local_positions and not self._failure()
        return as_html(self) if has_blocks else None

    def __repr__(self) -> str:
        if self.is_deleted():
            return f"Array(deleted, dtype={self.dtype})"
        if posing.is_on:
            return repr(self._here()._read())
        if (error := self._failure()) is not None:
            return f"Array(failed with {error!r}, dtype={self.dtype})"
        if self._is_held_here():
            values = np.array2string(np.asarray(self._read()), separator=", ", prefix="Array(")
        else:
            values = (
                f"shape={self.shape}" if self.array_type.tiling.local_positions else "elsewhere"
            )
        return f"Array({values}, dtype={self.dtype}, spec={self.sharding.spec})"

    def tobytes(self, order: Any = "C") -> bytes:
        """The elements' bytes."""
        return self._here()._read().tobytes(order)

    def __bytes__(self) -> bytes:
        """Python would otherwise take each integer element for one byte."""
        return bytes(self._here()._read())

    def tofile(self, fid: Any, sep: str = "", format: str = "%s") -> None:
        """Write the elements' bytes, or with `sep` their text, to a file."""
        np.asarray(self._here()._read()).tofile(fid, sep, format)

    def dumps(self) -> bytes:
        """The pickle of the elements, which loads as NumPy's array."""
        return np.array(self).dumps()

    def dump(self, file: Any) -> None:
        """Write `dumps` to a file."""
        np.array(self).dump(file)

    @property
    def data(self) -> memoryview:
        """The memory of `np.asarray(self)`."""
        return np.asarray(self).data

    @property
    def ctypes(self) -> Any:
        """That of `np.asarray(self)`. A bare address may be kept, so from now on the elements
        stay where they are, and no work on them is put off."""
        shown, owner = np.asarray(self), self._owner if isinstance(self._owner, View) else self
        if not (self.is_fully_addressable or shown.flags.writeable or self.is_scalar):
            raise FailedPreconditionError(
                "This array lies in several processes, so it has no one address, and what "
                "C wrote there would be lost. Run on one process, or use a NumPy copy of it."
            )
        if id(owner) not in _addressed:
            weakref.finalize(owner, _addressed.pop, id(owner))
        _addressed[id(owner)] = shown  # After `resize`, the last one is on other memory.
        return shown.ctypes

    def is_integer(self) -> bool:
        """Whether a scalar is a whole number."""
        return float(self).is_integer()

    def __trunc__(self) -> int:
        return math.trunc(self.item())

    def __floor__(self) -> int:
        return math.floor(self.item())

    def __ceil__(self) -> int:
        return math.ceil(self.item())
