"""`ndarray`, the array of `minirt.numpy`. Its operators and methods are added there."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from minirt.arrays.array import Array
from minirt.errors import FailedPreconditionError
from minirt.sharding.named_sharding import ArrayType, NamedSharding
from minirt.sharding.partition import Partition

_Class = TypeVar("_Class", bound=type)


class ArrayDevice(NamedSharding):
    """A sharding as the array API's device. Two of them are equal if they have one mesh.

    Libraries compare devices to ask whether arrays can be used together, and those on one mesh can.
    """

    def __eq__(self, other: object) -> bool:
        return self.mesh == other.mesh if isinstance(other, ArrayDevice) else super().__eq__(other)

    __hash__ = NamedSharding.__hash__  # Caches must still tell the specs apart.

    def array_type(self, *arguments: Any, **options: Any) -> ArrayType:
        return NamedSharding(self.mesh, self.spec).array_type(*arguments, **options)


class ndarray(Array):
    """An `Array` whose every operation, index and method runs on the devices and gives another.

    Assignment changes this array and no other: there are no views.
    """

    __module__ = "minirt.numpy"
    __slots__ = ()
    is_traced = False

    @property
    def device(self) -> NamedSharding:
        """Its sharding, which is what `device=` takes."""
        return ArrayDevice(self.sharding.mesh, self.sharding.spec)

    def assign(self, other: "ndarray") -> None:
        """Hold `other`'s value from now on."""
        if other.is_traced:
            raise FailedPreconditionError(
                "A traced function assigns to an array that it has captured. Pass that array as an "
                "argument, or assign to a copy of it."
            )
        self.take_over(other)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...


def extends(target: type) -> Callable[[_Class], _Class]:
    """Give `target` the functions and properties of the decorated class.

    The methods are made of operations, which return arrays. So the class cannot import them.
    """

    def add_methods(methods: _Class) -> _Class:
        for name, member in vars(methods).items():
            if callable(member) or isinstance(member, property):
                setattr(target, name, member)
        return methods

    return add_methods


def load_methods() -> None:
    """For `jit`, which can make an `ndarray` in a program that never imported `minirt.numpy`."""
    importlib.import_module("minirt.numpy")


def partition_of(x: Array) -> Partition:
    """For a ragged array or a kernel's result, this waits until the lengths are known."""
    tiling = x.array_type.tiling
    return Partition(tiling.mesh, tiling.axes, x.block_lengths())
