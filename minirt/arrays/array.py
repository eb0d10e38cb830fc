"""`Array`: a global array whose blocks lie on the devices of a mesh."""

import contextlib
import copy
import dataclasses
import importlib
import itertools
import math
import operator
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minirt.arrays.visualize import as_html
from minirt.core.host_recording import recorded
from minirt.devices.device import Device
from minirt.devices.execution.handles import DeviceValue, ShardedStorage
from minirt.devices.transfer.dlpack import DLPACK_CPU, export_dlpack
from minirt.errors import ArgumentTypeError, FailedPreconditionError, InvalidArgumentError
from minirt.sharding.named_sharding import ArrayDevice, ArrayType, NamedSharding, on_device
from minirt.sharding.partition import Partition
from minirt.sharding.tiling import Lengths, edges

if TYPE_CHECKING:
    from minirt.numpy.indexing import At

Axes = int | Sequence[int] | None


class _Module:
    """A module that is imported when one of its names is first used.

    Methods are made of operations, which return arrays: this is the package's one upward import.
    A program of kernels alone never makes it.
    """

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        value = vars(self)[name] = getattr(importlib.import_module(self._name), name)
        return value


_numpy, _indexing, _methods, _operators = (
    _Module("minirt.numpy" + name) for name in ("", ".indexing", ".methods", ".operators")
)

_Binary = Callable[["Array", Any], Any]
"""The result is an `Array`, unless the other operand's class gives the operator a meaning."""


def _unary(ufunc: np.ufunc) -> Callable[["Array"], Any]:
    return lambda self: _operators.apply(ufunc, self)


def _binary(ufunc: np.ufunc) -> _Binary:
    return lambda self, other: _operators.binary(ufunc, self, other)


def _arithmetic(ufunc: np.ufunc) -> tuple[_Binary, _Binary, _Binary]:
    """The operator, its reflection, and its form in place."""
    return (
        _binary(ufunc),
        lambda self, other: _operators.reflected(ufunc, self, other),
        lambda self, other: _operators.in_place(ufunc, self, other),
    )


def _packed(values: tuple[Any, ...]) -> Any:
    """What a method was given as one sequence, or as its items."""
    return values[0] if len(values) == 1 else values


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
        "Blocks of this array lie only in other processes. To read it, call "
        "minirt.process_allgather(x) in every process, or use x.addressable_shards."
    )


class Array(DeviceValue):
    """An array on the devices, with the operators, indexing and methods of NumPy's.

    It is made by `device_put`, by a launch or by a function of `minirt.numpy`, whose `ndarray` is
    this class. Its value may not be computed yet: reading it waits. As in NumPy,
    `Array(shape, dtype)` is an array whose elements are yet to be assigned.
    """

    __slots__ = ("__weakref__", "_found_lengths", "array_type", "known_lengths")
    array_type: ArrayType
    known_lengths: Lengths | None
    """Only if the host knew them from the start, and so the same in every process."""
    is_traced = False

    def __init__(self, shape: int | Sequence[int], dtype: DTypeLike = float) -> None:
        self.assign(_numpy.empty(shape, dtype))

    def assign(self, other: "Array") -> None:
        """Hold the value of `other`, which has the same shape and dtype, from now on."""
        if other.is_traced:
            raise FailedPreconditionError(
                "A traced function assigns to an array that it has captured. Pass that array as an "
                "argument, or assign to a copy of it."
            )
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
    def device(self) -> NamedSharding:
        """Its sharding, which is what `device=` takes. Those of arrays on one mesh are equal."""
        return ArrayDevice(self.sharding.mesh, self.sharding.spec)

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
                from_storage(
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

    @recorded("device to host", "transfer", lambda whole, *_: {"bytes": whole.nbytes})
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

    def __copy__(self) -> "Array":
        return from_storage(self.live_storage(), self.array_type, self.known_lengths)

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

    def __array_namespace__(self, /, *, api_version: str | None = None) -> types.ModuleType:
        return _methods.namespace(api_version)

    def __array_function__(
        self,
        function: Callable[..., object],
        classes: Collection[type],
        arguments: Sequence[object],
        options: Mapping[str, object],
    ) -> Any:
        return _methods.array_function(function, classes, arguments, options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _methods.array_ufunc(ufunc, method, inputs, options)

    def __getitem__(self, key: Any) -> Self:
        return _indexing.get(self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        _indexing.put(self, key, value)

    def __iter__(self) -> Iterator[Self]:
        if not self.ndim:
            raise ArgumentTypeError("A 0-d array cannot be iterated over.")
        return map(self.__getitem__, range(len(self)))

    def __contains__(self, value: object) -> bool:
        return bool(np.any(self == value))

    @property
    def at(self) -> "At":
        """`x.at[key].set(values)` is a changed copy. So are `add`, `multiply`, `min` and `max`."""
        return _indexing.At(self)

    __add__, __radd__, __iadd__ = _arithmetic(np.add)
    __sub__, __rsub__, __isub__ = _arithmetic(np.subtract)
    __mul__, __rmul__, __imul__ = _arithmetic(np.multiply)
    __matmul__, __rmatmul__, __imatmul__ = _arithmetic(np.matmul)
    __truediv__, __rtruediv__, __itruediv__ = _arithmetic(np.true_divide)
    __floordiv__, __rfloordiv__, __ifloordiv__ = _arithmetic(np.floor_divide)
    __mod__, __rmod__, __imod__ = _arithmetic(np.remainder)
    __pow__, __rpow__, __ipow__ = _arithmetic(np.power)
    __and__, __rand__, __iand__ = _arithmetic(np.bitwise_and)
    __or__, __ror__, __ior__ = _arithmetic(np.bitwise_or)
    __xor__, __rxor__, __ixor__ = _arithmetic(np.bitwise_xor)
    __lshift__, __rlshift__, __ilshift__ = _arithmetic(np.left_shift)
    __rshift__, __rrshift__, __irshift__ = _arithmetic(np.right_shift)
    __divmod__, __rdivmod__ = _arithmetic(np.divmod)[:2]
    __eq__: Callable[[Any, Any], Any] = _binary(np.equal)
    __ne__: Callable[[Any, Any], Any] = _binary(np.not_equal)
    __lt__, __le__ = _binary(np.less), _binary(np.less_equal)
    __gt__, __ge__ = _binary(np.greater), _binary(np.greater_equal)
    __neg__, __pos__ = _unary(np.negative), _unary(np.positive)
    __abs__, __invert__ = _unary(np.absolute), _unary(np.invert)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.item()) if digits is None else self.round(digits)

    @property
    def T(self) -> Self:
        """The array with its axes reversed."""
        return _numpy.transpose(self)

    @property
    def mT(self) -> Self:
        """The array with its last two axes swapped."""
        return _numpy.matrix_transpose(self)

    @property
    def real(self) -> Self:
        """The real parts."""
        return _numpy.real(self)

    @real.setter
    def real(self, value: ArrayLike) -> None:
        self.real[...] = value

    @property
    def imag(self) -> Self:
        """The imaginary parts."""
        return _numpy.imag(self)

    @imag.setter
    def imag(self, value: ArrayLike) -> None:
        self.imag[...] = value

    def astype(
        self,
        dtype: DTypeLike,
        order: str = "K",
        casting: str = "unsafe",
        subok: bool = True,
        copy: bool = True,
    ) -> Self:
        """The elements converted to `dtype`, if `casting` allows that."""
        return _methods.astype(self, dtype, casting, copy)

    def view(self, dtype: DTypeLike) -> Self:
        """The same bits as another dtype."""
        return _methods.view(self, np.dtype(dtype))

    def copy(self, order: str = "C") -> Self:
        """An array with the same values and sharding. Assigning to one leaves the other alone."""
        return copy.copy(self)

    def to_device(self, device: NamedSharding | Device, /, *, stream: None = None) -> Self:
        """The array with another sharding, or on another device."""
        return _numpy.asarray(self, device=device)

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> Self:
        """The same elements in another shape, given as a tuple or as its lengths."""
        return _numpy.reshape(self, _packed(shape), order, copy=copy)

    def transpose(self, *axes: Any) -> Self:
        """The array with its axes in this order, or reversed."""
        return _numpy.transpose(self, _packed(axes) if axes else None)

    def flatten(self, order: str = "C") -> Self:
        """A copy with one dimension."""
        return _numpy.ravel(self, order).copy()

    def conj(self) -> Self:
        """The complex conjugates. An array of real numbers gives itself."""
        return _numpy.conjugate(self) if self.dtype.kind == "c" else self

    conjugate = conj

    def compress(self, condition: ArrayLike, axis: int | None = None) -> Self:
        """The slices along `axis` for which `condition` holds."""
        return _numpy.compress(condition, self, axis)

    def fill(self, value: ArrayLike) -> None:
        """Assign `value` to every element."""
        self[...] = value

    def sort(self, axis: int = -1, kind: str | None = None, **options: object) -> None:
        """Sort along `axis`, in place."""
        self[...] = _numpy.sort(self, axis, kind, **options)

    def partition(self, kth: int | Sequence[int], axis: int = -1, **options: object) -> None:
        """Move the elements at `kth` to where sorting would put them, in place."""
        self[...] = _numpy.partition(self, kth, axis, **options)

    def put(self, indices: ArrayLike, values: ArrayLike, **options: object) -> None:
        """Assign `values` at these indices of the flattened array."""
        _numpy.put(self, indices, values, **options)

    def tobytes(self, order: Any = "C") -> bytes:
        """The elements' bytes."""
        return np.asarray(self).tobytes(order)

    # Each of the rest is the function of `minirt.numpy` that has its name, and takes its arguments.

    def all(self, axis: Axes = None, *more: object, **options: object) -> Self:
        """Whether all elements along `axis` are true."""
        return _numpy.all(self, axis, *more, **options)

    def any(self, axis: Axes = None, *more: object, **options: object) -> Self:
        """Whether any element along `axis` is true."""
        return _numpy.any(self, axis, *more, **options)

    def max(self, axis: Axes = None, *more: object, **options: object) -> Self:
        """The largest element along `axis`."""
        return _numpy.max(self, axis, *more, **options)

    def min(self, axis: Axes = None, *more: object, **options: object) -> Self:
        """The smallest element along `axis`."""
        return _numpy.min(self, axis, *more, **options)

    def sum(self, axis: Axes = None, *more: object, **options: object) -> Self:
        """The sum along `axis`."""
        return _numpy.sum(self, axis, *more, **options)

    def prod(self, axis: Axes = None, *more: object, **options: object) -> Self:
        """The product along `axis`."""
        return _numpy.prod(self, axis, *more, **options)

    def mean(self, axis: Axes = None, *more: object, **options: object) -> Self:
        """The mean along `axis`."""
        return _numpy.mean(self, axis, *more, **options)

    def std(self, axis: Axes = None, *more: object, **options: object) -> Self:
        """The standard deviation along `axis`."""
        return _numpy.std(self, axis, *more, **options)

    def var(self, axis: Axes = None, *more: object, **options: object) -> Self:
        """The variance along `axis`."""
        return _numpy.var(self, axis, *more, **options)

    def argmax(self, axis: int | None = None, *more: object, **options: object) -> Self:
        """The index of the first largest element along `axis`."""
        return _numpy.argmax(self, axis, *more, **options)

    def argmin(self, axis: int | None = None, *more: object, **options: object) -> Self:
        """The index of the first smallest element along `axis`."""
        return _numpy.argmin(self, axis, *more, **options)

    def cumsum(self, axis: int | None = None, *more: object, **options: object) -> Self:
        """The running sums along `axis`."""
        return _numpy.cumsum(self, axis, *more, **options)

    def cumprod(self, axis: int | None = None, *more: object, **options: object) -> Self:
        """The running products along `axis`."""
        return _numpy.cumprod(self, axis, *more, **options)

    def argsort(self, axis: int | None = -1, *more: object, **options: object) -> Self:
        """The indices that would sort it along `axis`."""
        return _numpy.argsort(self, axis, *more, **options)

    def argpartition(self, kth: int | Sequence[int], *more: object, **options: object) -> Self:
        """The indices that would partition it at `kth`."""
        return _numpy.argpartition(self, kth, *more, **options)

    def searchsorted(self, v: ArrayLike, *more: object, **options: object) -> Self:
        """Where the values `v` belong in this sorted vector."""
        return _numpy.searchsorted(self, v, *more, **options)

    def clip(
        self,
        min: ArrayLike | None = None,
        max: ArrayLike | None = None,
        *more: object,
        **options: object,
    ) -> Self:
        """The elements, limited to lie between `min` and `max`."""
        return _numpy.clip(self, min, max, *more, **options)

    def round(self, decimals: int = 0, *more: object, **options: object) -> Self:
        """The elements rounded to `decimals` places, with halves going to even digits."""
        return _numpy.round(self, decimals, *more, **options)

    def dot(self, b: ArrayLike, *more: object, **options: object) -> Self:
        """The dot product with `b`."""
        return _numpy.dot(self, b, *more, **options)

    def take(self, indices: ArrayLike, *more: object, **options: object) -> Self:
        """The elements at `indices`, of the flattened array or along an `axis`."""
        return _numpy.take(self, indices, *more, **options)

    def choose(self, choices: ArrayLike, *more: object, **options: object) -> Self:
        """For each element, the entry of `choices` that it is the index of."""
        return _numpy.choose(self, choices, *more, **options)

    def repeat(self, repeats: ArrayLike, axis: int | None = None) -> Self:
        """Each element, or each slice along `axis`, `repeats` times."""
        return _numpy.repeat(self, repeats, axis)

    def nonzero(self) -> tuple["Array", ...]:
        """The indices of the elements that are not zero, as one array for each axis."""
        return _numpy.nonzero(self)

    def trace(self, offset: int = 0, *more: object, **options: object) -> Self:
        """The sum along a diagonal."""
        return _numpy.trace(self, offset, *more, **options)

    def diagonal(self, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Self:
        """The diagonal that lies `offset` above the main one."""
        return _numpy.diagonal(self, offset, axis1, axis2)

    def ravel(self, order: str = "C") -> Self:
        """The elements in one dimension."""
        return _numpy.ravel(self, order)

    def squeeze(self, axis: Axes = None) -> Self:
        """The array without these axes of length 1, or without any."""
        return _numpy.squeeze(self, axis)

    def swapaxes(self, axis1: SupportsIndex, axis2: SupportsIndex) -> Self:
        """The array with two axes swapped."""
        return _numpy.swapaxes(self, axis1, axis2)


def from_storage(
    storage: ShardedStorage, array_type: ArrayType, lengths: Lengths | None = None
) -> Array:
    """The array whose blocks `storage` holds, or will hold."""
    x = object.__new__(Array)
    x.storage, x.array_type, x.known_lengths = storage, array_type, lengths
    return x


def partition_of(x: Array) -> Partition:
    """For a ragged array or a kernel's result, this waits until the lengths are known."""
    tiling = x.array_type.tiling
    return Partition(tiling.mesh, tiling.axes, x.block_lengths())
