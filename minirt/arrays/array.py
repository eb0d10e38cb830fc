"""`Array`: a global array whose blocks lie on the devices of a mesh, with NumPy's interface."""

import dataclasses
import sys
import types
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self, SupportsIndex

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minirt.arrays.base import Base
from minirt.arrays.readable import Readable, posing
from minirt.arrays.view import BLOCK, SCALAR, Module
from minirt.devices.device import Device
from minirt.devices.execution.handles import ShardedStorage
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import ArrayType, NamedSharding, on_device
from minirt.sharding.partition import Lengths, Partition

if TYPE_CHECKING:
    from minirt.numpy.indexing import At, Flat
    from minirt.numpy.methods import Flags

Axes = int | Sequence[int] | None


_numpy, _conversion, _indexing, _methods, _operators = (
    Module("minirt.numpy" + name)
    for name in ("", ".conversion", ".indexing", ".methods", ".operators")
)


_new = object.__new__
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


class Array(Readable):
    """An array on the devices, with the operators, indexing and methods of NumPy's.

    It is made by `device_put`, by a launch or by a function of `minirt.numpy`, whose `ndarray` is
    this class. Its value may not be computed yet: reading it waits. As in NumPy,
    `Array(shape, dtype)` is an array whose elements are yet to be assigned.
    """

    __slots__ = ("__weakref__",)
    __hash__ = Readable.__hash__  # Python would drop it, as `__eq__` is defined here.
    __class_getitem__: Any = classmethod(types.GenericAlias)
    _numpys = np.ndarray
    """For the `match` statements that the runner rewrites."""
    _typ = "npy_extension"
    """By this pandas knows a wrapper of NumPy's array, which can be a mask and has `to_numpy`."""

    @property
    def __pandas_priority__(self) -> int:
        """pandas takes a matrix for a list of rows, so `frame + x` is left to `x`'s operator."""
        return sys.maxsize if self.ndim == 2 else 0

    def __init__(
        self, shape: int | Sequence[int], dtype: DTypeLike = float, *, order: str = "C"
    ) -> None:
        made = _numpy.empty(shape, dtype, order)
        self._base, self._data, self._root = made._based(), made._data, made._root
        self._owner, self._home = None, made._home

    def assign(self, other: "Array") -> None:
        """As `self[...] = other`, for one of the same shape and dtype, whose sharding it takes."""
        _indexing.assign(self, other)

    @property
    def base(self) -> "Array | None":
        """The array that it is a view of, if it is one."""
        return self._owner if isinstance(self._owner, Array) else None

    @property
    def strides(self) -> tuple[int, ...]:
        """The bytes from one element to the next along each axis, were the base in one piece."""
        return self._layout()[0].strides

    @property
    def flags(self) -> "Flags":
        """As NumPy's: `c_contiguous`, `f_contiguous`, `owndata`, `writeable` and `aligned`."""
        return _methods.Flags(self)

    def setflags(self, write: bool | None = None) -> None:
        """Forbid, or again allow, assignment through this array and its later views."""
        if write is not None and not self.is_scalar:
            data = self._layout()[0].view()
            data.flags.writeable = write
            self._data = data

    @property
    def flat(self) -> "Flat":
        """The elements in C order, to iterate over, index and assign to."""
        return _indexing.Flat(self)

    @flat.setter
    def flat(self, values: ArrayLike) -> None:
        self.flat[:] = values

    def addressable_data(self, index: int) -> "Array":
        """The block of the device at `index` among this process's."""
        return self.addressable_shards[index].data

    @property
    def addressable_shards(self) -> list[Shard]:
        """One for each device in this process, in the mesh's row-major order."""
        storage, tiling = self.ready_storage(), self.array_type.tiling
        indices = tiling.slices(self.block_lengths()) if tiling.local_positions else []
        shards = []
        for at in tiling.local_positions:
            device = tiling.mesh.flat_devices[at]
            kind = on_device(device).array_type(self.dtype, tiling.ndim, "")
            block = from_storage(storage.part(at), kind)
            block._owner = block._owner or BLOCK
            shards.append(Shard(device, indices[at], block))
        return shards

    def __copy__(self) -> "Array":
        return _numpy.copy(self) if posing.is_on and self.ndim > 1 else twin_of(self)

    def __deepcopy__(self, memo: Any) -> "Array":
        return self.__copy__()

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

    def __delitem__(self, key: Any) -> None:
        raise InvalidArgumentError("An array's elements cannot be deleted. Use np.delete(x, ...).")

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
        result = _methods.astype(self, dtype, casting, copy)
        return _numpy.asarray(result, order=order) if self.ndim > 1 and order != "K" else result

    def view(self, dtype: DTypeLike | None = None, type: Any = None) -> Self:
        """A view of all the elements, or of their bytes as another dtype."""
        return _methods.view(self, dtype, type)

    def copy(self, order: str = "C") -> Self:
        """An array with the same values and sharding. Assigning to one leaves the other alone."""
        return _conversion.copy_of(self) if order == "C" else _numpy.copy(self, order)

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
        return _methods.flatten(self, order)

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

    def resize(self, *shape: Any, refcheck: bool = True) -> None:
        """Change the shape in place, dropping elements or adding zeros at the end. Views that were
        taken before then keep the old elements."""
        resized = np.array(self)
        resized.resize(*shape, refcheck=False)
        if resized.size == self.size and self.flags.forc:
            self._redescribe(self._layout()[0].reshape(resized.shape, order="A"))
        elif self.base is not None:
            raise InvalidArgumentError("A view cannot be resized. Resize a copy of it.")
        else:
            made = _numpy.array(resized, device=None if posing.is_on else self.device)
            self._base, self._data, self._root = made._based(), made._data, made._root

    def byteswap(self, inplace: bool = False) -> Self:
        """The elements with the order of their bytes reversed."""
        swapped = _numpy.asarray(np.asarray(self._here()._read()).byteswap(), device=self.device)
        if inplace:
            self[...] = swapped
        return self if inplace else swapped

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
    """The array whose blocks `storage` holds, or will hold. Without dimensions it is a scalar.

    Look it up in this module where speed matters: `minirt.numpy` puts a shortcut in its place.
    """
    x = _new(Array)
    x._base = Base().of(storage, array_type, lengths)
    x._owner = None if array_type.tiling.ndim else SCALAR
    x._data = x._root = x._home = None
    return x


def from_memory(memory: np.ndarray, mesh: Mesh) -> Array:
    """The array that takes over memory in C order, and is replicated on `mesh`."""
    x = _new(Array)
    x._data = x._root = memory
    x._base, x._owner, x._home, x._shown = None, None, mesh, None
    return x


def from_scalar(value: np.generic, mesh: Mesh) -> Array:
    x = _new(Array)
    x._data = x._root = value
    x._base, x._owner, x._home, x._shown = None, SCALAR, mesh, None
    return x


def twin_of(x: Array) -> Array:
    """A copy in C order. It may have the same storage, until one of the two is written."""
    if x.is_scalar and x._data is not None:
        return from_scalar(x._data, x._home)
    is_in_memory = x._base is None or x._base.storage is None or x._geometry()
    if is_in_memory and x._suits_numpy() and not x.is_scalar:
        return from_memory(np.array(x._read(), order="C"), x._mesh())
    twin = from_storage(x.live_storage(), x.array_type, x.known_lengths)
    twin._owner = SCALAR if x.is_scalar else None
    return twin


def partition_of(x: Array) -> Partition:
    """For a ragged array or a kernel's result, this waits until the lengths are known."""
    tiling = x.array_type.tiling
    return Partition(tiling.mesh, tiling.axes, x.block_lengths())
