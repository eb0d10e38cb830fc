"""Python's, NumPy's and minirt's objects as the shortcuts see them. All of this needs the GIL.

An object is its address. `shortcuts.py` checks each layout before any is relied on.
"""

from minirt.native import cpython
from minirt.native.language.functions import CompilationUnit, intrinsic, native
from minirt.native.language.intrinsics import symbol_address
from minirt.native.language.structs import I32, U8, WORD, Struct, Words, inline

UNIT = CompilationUnit()
"""All the shortcuts."""

C_CONTIGUOUS, WRITEABLE = 0x1, 0x400
_LONG_DOUBLE, _COMPLEX_DOUBLE, _HALF = 13, 15, 23
"""NumPy's numbers for dtypes. Those up to the second are bools, integers, floats and complex."""
_SWAPPED = ord(">")
SCALAR_TYPES = 16
SPARE_SCALARS = 16
DEAD_ARRAYS = "minirt_dead_arrays"
_MOST_DEAD = 32
_MANY = 2**16


class Object(Struct):
    references: int
    kind: int


class Sequence(Object):
    """A tuple or a list."""

    length: int


class Slot(Object):
    """An object with one slot."""

    value: int


class Number(Object):
    """Python's float, or NumPy's float64."""

    value: float


class DType(Object):
    scalar_type: int
    letter: U8
    code: U8
    byte_order: U8
    unused: U8
    number: I32
    flags: int
    size: int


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
    value: int


class Type(Sequence):
    name: int
    size: int
    item_size: int
    destroy: int


class DeadArrays(Struct):
    """The memory of some that were destroyed, for the next ones."""

    kind: int
    weak_references: int
    """The offset of an array's list of them."""
    count: int
    arrays: Words = inline(_MOST_DEAD * WORD)


@intrinsic(symbol_address(DEAD_ARRAYS))
def dead_arrays() -> DeadArrays: ...


class World(Struct):
    """The objects that the shortcuts compare with, and call."""

    array: int
    base: int
    ndarray: int
    none: int
    true: int
    false: int
    two: int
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
    calm_sites: int
    operators: int
    """A dict from some ufuncs to the operators that do the same to scalars, and more quickly."""
    spare_scalars: int
    """A list of arrays that were given out, and can be again once it has their only reference."""
    next_spare: int
    out: int
    call: int
    view: int
    """Those three are interned strings."""
    learn: int
    default_home: int
    adopt: int


_BASE_SLOTS = (BaseObject.SIZE - Object.SIZE) // WORD
_ARRAY_SLOTS = (ArrayObject.SIZE - Object.SIZE) // WORD
_HEADER = Object.SIZE
TUPLE_ITEMS = Sequence.SIZE


@native
def kind_of(address: int) -> int:
    return Object(address).kind


@native
def held(address: int) -> int:
    cpython.Py_IncRef(address)
    return address


@native
def replace(old: int, new: int) -> int:
    """For `field = replace(field, new)`, where dropping the old value runs no Python code."""
    cpython.Py_DecRef(old)
    return new


@native
def items_of(world: World, sequence: int) -> Words:
    first = Words(sequence + TUPLE_ITEMS)
    return first if kind_of(sequence) == world.tuple_type else Words(first[0])


@native
def integers_in(world: World, key: int) -> int:
    """How many Python ints a key has. Negative unless the rest are slices, None and `...`.

    It is more than any rank if there is such a rest.
    """
    is_tuple = kind_of(key) == world.tuple_type
    integers = 0
    for index in range(Sequence(key).length if is_tuple else 1):
        item = Words(key + TUPLE_ITEMS)[index] if is_tuple else key
        if kind_of(item) == world.int_type:
            integers += 1
        elif kind_of(item) == world.slice_type or item == world.none or item == world.ellipsis:
            integers += _MANY
        else:
            return -1
    return integers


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
    dead = dead_arrays()
    if dead.count:
        dead.count -= 1
        x = ArrayObject(cpython.PyObject_Init(dead.arrays[dead.count], world.array))
        cpython.PyObject_GC_Track(x.address)
    else:
        x = ArrayObject(cpython.PyType_GenericAlloc(world.array, 0))
    if x.address == 0:
        cpython.Py_DecRef(data)
        return 0
    x.data, x.root, x.base, x.owner, x.home = data, held(root), held(base), held(owner), held(home)
    return x.address


@UNIT.function
def destroy_array(x: ArrayObject) -> None:
    """`tp_dealloc` of `Array`. Python's own takes as long as NumPy does for a small slice."""
    dead, kind, slots = dead_arrays(), x.kind, Words(x.address + _HEADER)
    cpython.PyObject_GC_UnTrack(x.address)
    if Words(x.address + dead.weak_references)[0]:
        cpython.PyObject_ClearWeakRefs(x.address)
    for index in range(_ARRAY_SLOTS):
        value, slots[index] = slots[index], 0
        cpython.Py_DecRef(value)
    if kind == dead.kind and dead.count < _MOST_DEAD:
        dead.arrays[dead.count] = x.address
        dead.count += 1
    else:
        cpython.PyObject_GC_Del(x.address)
    cpython.Py_DecRef(kind)


@native
def _spare_scalar(world: World, home: int) -> ArrayObject:
    """A reference to a scalar on `home` that nobody else has, or to a new one that holds None."""
    spares = items_of(world, world.spare_scalars)
    for _ in range(SPARE_SCALARS // 4):
        world.next_spare = (world.next_spare + 1) & (SPARE_SCALARS - 1)
        x = ArrayObject(spares[world.next_spare])
        is_free = x.references == 1 and x.kind == world.array and x.base == world.none
        if is_free and x.home == home and Words(x.address + dead_arrays().weak_references)[0] == 0:
            return ArrayObject(held(x.address))
    made = new_array(world, held(world.none), world.none, world.none, world.scalar, home)
    if made:
        old, spares[world.next_spare] = spares[world.next_spare], held(made)
        cpython.Py_DecRef(old)
    return ArrayObject(made)


@native
def _fill_scalar(x: ArrayObject, value: int) -> None:
    x.data, x.root = replace(x.data, value), replace(x.root, held(value))


@native
def new_scalar(world: World, value: int, home: int) -> int:
    """A result for NumPy's scalar, whose reference it takes over. 0 if there is no memory."""
    if world.posing.value == world.true:
        return value
    x = _spare_scalar(world, home)
    if x.address:
        _fill_scalar(x, value)
    else:
        cpython.Py_DecRef(value)
    return x.address


@native
def blank_scalar(world: World, kind: int, home: int) -> ArrayObject:
    """A scalar whose `data`, of this class, the caller is to fill. Null if there is no memory."""
    x = _spare_scalar(world, home)
    if x.address != 0 and (kind_of(x.data) != kind or Object(x.data).references != 2):
        value = cpython.PyType_GenericAlloc(kind, 0)
        if value == 0:
            cpython.Py_DecRef(x.address)
            return ArrayObject(0)
        _fill_scalar(x, value)
    return x


@native
def new_base(world: World) -> BaseObject:
    """With None in each slot. Null if there is no memory."""
    base = cpython.PyType_GenericAlloc(world.base, 0)
    for index in range(_BASE_SLOTS if base else 0):
        Words(base + _HEADER)[index] = held(world.none)
    return BaseObject(base)


@native
def has_base(world: World, x: ArrayObject) -> bool:
    """Give an array that is alone on its memory a base. False if there is no memory for that."""
    if x.base != world.none:
        return True
    base = new_base(world)
    if base.address == 0:
        return False
    base.memory = replace(base.memory, held(x.root))
    base.readable = replace(base.readable, held(x.root))
    base.writable = replace(base.writable, held(x.root))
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
