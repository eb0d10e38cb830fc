"""Python's, NumPy's and minirt's objects as the shortcuts see them. All of this needs the GIL.

An object is its address. `shortcuts.py` checks each layout before any is relied on.
"""

from minirt.arrays.auto_shard import LARGE
from minirt.native import cpython
from minirt.native.language.functions import CompilationUnit, external, native
from minirt.native.language.intrinsics import ProcessWide, copy_bytes
from minirt.native.language.structs import I32, U8, WORD, Struct, Words, inline

UNIT = CompilationUnit()
"""All the shortcuts."""

C_CONTIGUOUS, WRITEABLE = 0x1, 0x400
_LONG_DOUBLE, _COMPLEX_DOUBLE, _HALF = 13, 15, 23
"""NumPy's numbers for dtypes. Those up to the second are bools, integers, floats and complex."""
_SWAPPED = ord(">")
SCALAR_TYPES = 16
SPARE_SCALARS = 16
_MOST_DEAD = 32
_MANY = 2**16


class Object(Struct):
    references: I32
    """The lower half of the count. From Python 3.12 on it is negative if the object never dies."""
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
    shown: int
    value: int


class MappingSlots(Struct):
    length: int
    get_item: int
    set_item: int


class Type(Sequence):
    name: int
    size: int
    item_size: int
    destroy: int
    others: Words = inline(7 * WORD)
    mapping: MappingSlots


class Pool(Struct):
    """Objects of one class that were destroyed, for the next ones. Each slot holds None."""

    kind: int
    slots: int
    weak_references: int
    """The offset of an object's list of them, or 0."""
    count: int
    dead: Words = inline(_MOST_DEAD * WORD)


@external
def PyArray_View(array: int, dtype: int, kind: int) -> int: ...


class World(Struct):
    """The objects that the shortcuts compare with, and call."""

    array: int
    arrays: Pool = inline()
    bases: Pool = inline()
    token: int
    """The class of `Base.shown`, if a shortcut makes that."""
    ndarray: int
    double: int
    """The dtype."""
    none: int
    true: int
    false: int
    two: int
    ellipsis: int
    scalar: int
    """The owner of a scalar."""
    int_type: int
    float_type: int
    int64: int
    float64: int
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
    host_recording: int
    """That module's globals."""
    current: int
    defaults: int
    last_home: int
    """Those three tell where an array lies that is made from no other: see `_default_home`."""
    out: int
    call: int
    mesh: int
    recording: int
    """Those four are interned strings."""
    learn: int
    default_home: int
    adopt: int
    copy: int
    delete_item: int
    get_item: int
    set_item: int
    """`Array`'s methods, of which the last two are shortcuts."""


@ProcessWide
def the_world() -> World: ...


_HEADER = Object.SIZE
TUPLE_ITEMS = Sequence.SIZE
SCALAR_VALUE = Object.SIZE
"""Where each of NumPy's scalars has its bytes."""
DECLINED = -1


@native
def kind_of(address: int) -> int:
    return Object(address).kind


@native
def held(address: int) -> int:
    if Object(address).references >= 0:
        Object(address).references += 1
    return address


@native
def drop(address: int) -> None:
    """As `Py_DecRef`, of which a call takes longer than the work. It may be null."""
    if address != 0 and Object(address).references > 1:
        Object(address).references -= 1
    else:
        cpython.Py_DecRef(address)


@native
def replace(old: int, new: int) -> int:
    """For `field = replace(field, new)`, where dropping the old value runs no Python code."""
    drop(old)
    return new


@native
def items_of(world: World, sequence: int) -> Words:
    first = Words(sequence + TUPLE_ITEMS)
    return Words(first[0]) if kind_of(sequence) == world.list_type else first


@native
def number_in(world: World, value: int) -> int:
    """NumPy's scalar, if `value` is an array that stands for one and has been read. Else itself."""
    x = ArrayObject(value)
    is_known = x.kind == world.array and x.owner == world.scalar and x.data != world.none
    return x.data if is_known else value


@native
def integers_in(world: World, key: int) -> int:
    """How many ints and int64s a key has. Negative unless the rest are slices, None and `...`.

    It is more than any rank if there is such a rest.
    """
    is_tuple = kind_of(key) == world.tuple_type
    integers = 0
    for index in range(Sequence(key).length if is_tuple else 1):
        item = Words(key + TUPLE_ITEMS)[index] if is_tuple else key
        if kind_of(item) == world.slice_type or item == world.none or item == world.ellipsis:
            integers += _MANY
        elif kind_of(item) == world.int_type or kind_of(number_in(world, item)) == world.int64:
            integers += 1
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
def copy_element(target: int, source: int, size: int) -> None:
    if size == WORD:
        copy_bytes(target, source, WORD)
    else:
        copy_bytes(target, source, size)


@native
def size_of(x: NumPyArray) -> int:
    size = 1
    for dim in range(x.ndim):
        size *= x.shape[dim]
    return size


@UNIT.function
def _new(world: World, pool: Pool) -> int:
    """With None in each slot. 0 if there is no memory."""
    if pool.count:
        pool.count -= 1
        made = cpython.PyObject_Init(pool.dead[pool.count], pool.kind)
        cpython.PyObject_GC_Track(made)
        return made
    made = cpython.PyType_GenericAlloc(pool.kind, 0)
    for index in range(pool.slots if made else 0):
        Words(made + _HEADER)[index] = held(world.none)
    return made


@UNIT.function
def destroy(x: Object) -> None:
    """`tp_dealloc` of `Array` and `Base`. Python's own takes as long as NumPy does for a slice."""
    world, kind, slots = the_world(), x.kind, Words(x.address + _HEADER)
    pool, none = world.bases if kind == world.bases.kind else world.arrays, world.none
    cpython.PyObject_GC_UnTrack(x.address)
    if pool.weak_references != 0 and Words(x.address + pool.weak_references)[0] != 0:
        cpython.PyObject_ClearWeakRefs(x.address)
    for index in range(pool.slots):
        if (value := slots[index]) != none:
            slots[index] = held(none)
            drop(value)
    if kind == pool.kind and pool.count < _MOST_DEAD:
        pool.dead[pool.count] = x.address
        pool.count += 1
    else:
        for _ in range(pool.slots):
            drop(none)
        cpython.PyObject_GC_Del(x.address)
    drop(kind)


@native
def new_array(world: World, data: int, root: int, base: int, owner: int, home: int) -> int:
    """It takes over the caller's reference to `data`. 0 if there is no memory."""
    x = ArrayObject(_new(world, world.arrays))
    if x.address == 0:
        drop(data)
        return 0
    x.data, x.root, x.base, x.owner, x.home = data, held(root), held(base), held(owner), held(home)
    if Object(world.none).references > 0:
        Object(world.none).references -= 5
    return x.address


@native
def _spare_scalar(world: World, home: int) -> ArrayObject:
    """A reference to a scalar on `home` that nobody else has, or to a new one that holds None."""
    spares = items_of(world, world.spare_scalars)
    for _ in range(SPARE_SCALARS // 4):
        world.next_spare = (world.next_spare + 1) & (SPARE_SCALARS - 1)
        x = ArrayObject(spares[world.next_spare])
        is_free = x.references == 1 and x.kind == world.array and x.base == world.none
        if is_free and x.home == home and Words(x.address + world.arrays.weak_references)[0] == 0:
            return ArrayObject(held(x.address))
    made = new_array(world, held(world.none), world.none, world.none, world.scalar, home)
    if made:
        old, spares[world.next_spare] = spares[world.next_spare], held(made)
        drop(old)
    return ArrayObject(made)


@native
def _fill_scalar(x: ArrayObject, value: int) -> None:
    x.data, x.root = replace(x.data, value), replace(x.root, held(value))


@native
def new_scalar(world: World, value: int, home: int) -> int:
    """A result for NumPy's scalar, whose reference it takes over. 0 if there is no memory."""
    if value == 0 or world.posing.value == world.true:
        return value
    x = _spare_scalar(world, home)
    if x.address:
        _fill_scalar(x, value)
    else:
        drop(value)
    return x.address


@native
def scalar_at(world: World, kind: int, address: int, size: int, home: int) -> int:
    """As `new_scalar`, for one of this class that has these bytes. They must not move."""
    x = ArrayObject(0) if world.posing.value == world.true else _spare_scalar(world, home)
    is_reused = x.address != 0 and kind_of(x.data) == kind and Object(x.data).references == 2
    value = x.data if is_reused else cpython.PyType_GenericAlloc(kind, 0)
    if not is_reused and cpython.PyErr_Occurred() != 0:
        return replace(x.address, replace(value, 0))
    copy_element(value + SCALAR_VALUE, address, size)
    if x.address != 0 and not is_reused:
        _fill_scalar(x, value)
    return x.address if x.address else value


@native
def new_base(world: World) -> BaseObject:
    """With None in each slot. Null if there is no memory."""
    return BaseObject(_new(world, world.bases))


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
        drop(base.address)
    else:
        x.base = replace(x.base, base.address)
        base.shown, x.shown = x.shown, base.shown
    return True


@native
def new_view(world: World, x: ArrayObject, data: int, root: int) -> int:
    """As `View._viewed`. It takes over the caller's reference to `data`."""
    if not has_base(world, x):
        drop(data)
        return 0
    return new_array(
        world, data, root, x.base, x.address if x.owner == world.none else x.owner, x.home
    )


@UNIT.function
def shown(world: World, x: ArrayObject) -> int:
    """As `View._show`: a NumPy view whose base is the token that counts such views.

    It is `DECLINED`, or 0 if there is no memory. Nothing here runs other code.
    """
    base = BaseObject(x.base)
    is_alone = x.base == world.none
    token = x.shown if is_alone else base.shown
    if not (is_alone or base.writable == x.root) or size_of(NumPyArray(x.root)) >= LARGE:
        return DECLINED
    if kind_of(token) != world.token:
        if token != world.none and Object(token).references > 1:
            return DECLINED
        if (token := cpython.PyType_GenericAlloc(world.token, 0)) == 0:
            return 0
        Slot(token).value = held(x.root)
        if is_alone:
            x.shown = replace(x.shown, token)
        else:
            base.shown = replace(base.shown, token)
    view = NumPyArray(PyArray_View(x.data, 0, 0))
    if view.address:
        view.base = replace(view.base, held(token))
    return view.address


@UNIT.function
def token_buffer(token: Slot, view: cpython.BufferView, flags: I32) -> I32:
    """NumPy asks for this before it makes an array writable again, as libraries have it do."""
    return cpython.PyObject_GetBuffer(token.value, view, flags)


@UNIT.function
def destroy_token(token: Slot) -> None:
    kind = token.kind
    drop(token.value)
    cpython.PyObject_Free(token.address)
    drop(kind)
