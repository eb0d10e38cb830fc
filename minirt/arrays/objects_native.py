"""Python's, NumPy's and minirt's objects as the shortcuts see them. All of this needs the GIL.

An object is its address. `shortcuts.py` checks each layout before any is relied on.
"""

from minirt.native import cpython
from minirt.native.language.functions import native
from minirt.native.language.structs import I32, U8, WORD, Struct, Words, inline

C_CONTIGUOUS, WRITEABLE = 0x1, 0x400
_LONG_DOUBLE, _COMPLEX_DOUBLE, _HALF = 13, 15, 23
"""NumPy's numbers for dtypes. Those up to the second are bools, integers, floats and complex."""
_SWAPPED = ord(">")
SCALAR_TYPES = 16


class Object(Struct):
    references: int
    kind: int


class Sequence(Object):
    """A tuple or a list."""

    length: int


class Slot(Object):
    """An object with one slot."""

    value: int


class DType(Object):
    scalar_type: int
    letter: U8
    code: U8
    byte_order: U8
    unused: U8
    number: I32


class NumPyArray(Object):
    data: int
    ndim: I32
    shape: Words
    strides: Words
    base: int
    dtype: DType
    flags: I32


class Ufunc(Object):
    nin: I32


class BaseObject(Object):
    """Python lays slots out in alphabetical order."""

    array_type: int
    failure: int
    found_lengths: int
    is_written: int
    lengths: int
    memory: int
    pin: int
    readable: int
    reader: int
    shown: int
    slot: int
    storage: int
    tape: int
    writable: int


class ArrayObject(Object):
    unused_storage: int
    base: int
    data: int
    home: int
    owner: int
    root: int


class World(Struct):
    """The objects that the shortcuts compare with, and call."""

    array: int
    base: int
    ndarray: int
    none: int
    true: int
    ellipsis: int
    scalar: int
    """The owner of a scalar."""
    int_type: int
    float_type: int
    slice_type: int
    tuple_type: int
    list_type: int
    dtype_meta: int
    plain_types: int
    """A set of the other classes whose objects NumPy can be given as they are."""
    scalar_types: Words = inline(SCALAR_TYPES * WORD)
    traces: Sequence
    posing: Slot
    auto: Slot
    job: Slot
    writers: Words
    out: int
    call: int
    view: int
    """Those three are interned strings."""
    learn: int
    default_home: int
    adopt: int


_BASE_SLOTS = (BaseObject.SIZE - Object.SIZE) // WORD
_HEADER = Object.SIZE


@native
def kind_of(address: int) -> int:
    return Object(address).kind


@native
def held(address: int) -> int:
    cpython.Py_IncRef(address)
    return address


@native
def is_scalar_type(world: World, kind: int) -> bool:
    for index in range(SCALAR_TYPES):  # noqa: SIM110
        if world.scalar_types[index] == kind:
            return True
    return False


@native
def is_storable(x: NumPyArray) -> bool:
    number = x.dtype.number
    is_number = (number <= _COMPLEX_DOUBLE and number != _LONG_DOUBLE) or number == _HALF
    return is_number and x.dtype.byte_order != _SWAPPED


@native
def size_of(x: NumPyArray) -> int:
    size = 1
    for dim in range(x.ndim):
        size *= x.shape[dim]
    return size


@native
def new_array(world: World, data: int, root: int, base: int, owner: int, home: int) -> int:
    """It takes over the caller's reference to `data`. 0 if there is no memory."""
    x = ArrayObject(cpython.PyType_GenericAlloc(world.array, 0))
    if x.address == 0:
        cpython.Py_DecRef(data)
        return 0
    x.data, x.root, x.base, x.owner, x.home = data, held(root), held(base), held(owner), held(home)
    return x.address


@native
def has_base(world: World, x: ArrayObject) -> bool:
    """Give an array that is alone on its memory a base. False if there is no memory for that."""
    if x.base != world.none:
        return True
    base = BaseObject(cpython.PyType_GenericAlloc(world.base, 0))
    if base.address == 0:
        return False
    base.memory, base.readable, base.writable = held(x.root), held(x.root), held(x.root)
    slots = Words(base.address + _HEADER)
    for index in range(_BASE_SLOTS):
        if slots[index] == 0:
            slots[index] = held(world.none)
    if x.base != world.none:  # The allocation has run the collector, and that other threads.
        cpython.Py_DecRef(base.address)
    else:
        cpython.Py_DecRef(world.none)
        x.base = base.address
    return True


@native
def new_view(world: World, x: ArrayObject, data: int, root: int) -> int:
    """As `View._viewed`. It takes over the caller's reference to `data`."""
    if not has_base(world, x):
        cpython.Py_DecRef(data)
        return 0
    return new_array(
        world, data, root, x.base, x.address if x.owner == world.none else x.owner, x.home
    )
