"""The shortcuts for indexing, views, scalars, `np.asarray` and a launch's results.

Each has the signature of a `vectorcall`, and leaves what is unusual to the general `call`.
"""

from minirt.arrays.objects_native import (
    C_CONTIGUOUS,
    DECLINED,
    SCALAR_VALUE,
    TUPLE_ITEMS,
    UNIT,
    WRITEABLE,
    ArrayObject,
    BaseObject,
    Number,
    NumPyArray,
    Sequence,
    Slot,
    World,
    copy_element,
    drop,
    held,
    integers_in,
    is_scalar_type,
    kind_of,
    new_array,
    new_base,
    new_scalar,
    new_view,
    number_in,
    replace,
    scalar_at,
    shown,
    the_world,
)
from minirt.arrays.shortcuts_native import COUNT, REFLECTED, Shortcut, call, fall_back
from minirt.native import cpython
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import stack
from minirt.native.language.structs import I32, WORD, Words

ADD, SUBTRACT, MULTIPLY, DIVIDE = range(1, 5)
_PAIR = 2 * WORD
_LEAST, _GREATEST = 1e-300, 1e300


@native
def _own(world: World, arguments: Words, flags: int, keywords: int, count: int) -> ArrayObject:
    """The first of `count` plain arguments, if it is an array that has its `data`. Else null."""
    if keywords != 0 or flags & COUNT != count or world.traces.length != 0:
        return ArrayObject(0)
    x = ArrayObject(arguments[0])
    is_usable = x.kind == world.array and x.data != 0 and x.data != world.none
    return x if is_usable else ArrayObject(0)


@native
def _arithmetic(operation: int, left: float, right: float) -> float:
    if operation == ADD:
        return left + right
    if operation == SUBTRACT:
        return left - right
    return left * right if operation == MULTIPLY else left / right


@UNIT.function
def operate(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """A binary operator."""
    world = shortcut.world
    x = _own(world, arguments, flags, keywords, 2)
    if x.address == 0 or x.owner != world.scalar:
        return call(shortcut, arguments, flags, keywords)
    other, double = number_in(world, arguments[1]), world.float64
    kind = kind_of(other)
    if other != arguments[1] and ArrayObject(arguments[1]).home != x.home:
        return call(shortcut, arguments, flags, keywords)
    given, own = Words(stack(_PAIR)), int(shortcut.options & REFLECTED != 0)
    given[own], given[1 - own] = x.data, other
    is_double = kind_of(x.data) == double and (kind == double or kind == world.float_type)
    if is_double and shortcut.arithmetic != 0 and Number(given[1]).value != 0.0:
        value = _arithmetic(shortcut.arithmetic, Number(given[0]).value, Number(given[1]).value)
        size = value if value > 0.0 else -value
        if size > _LEAST and size < _GREATEST:  # Then NumPy would have nothing to warn of.
            made = Number(stack(Number.SIZE))
            made.value = value
            return scalar_at(world, double, made.address + SCALAR_VALUE, WORD, x.home)
    if not (kind == world.int_type or kind == world.float_type or is_scalar_type(world, kind)):
        return call(shortcut, arguments, flags, keywords)
    result = cpython.PyObject_Vectorcall(shortcut.function, given, 2, 0)
    if result == 0 or not is_scalar_type(world, kind_of(result)):
        return result
    return new_scalar(world, result, x.home)


@UNIT.function
def convert(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """From a scalar to one of Python's values."""
    x = _own(shortcut.world, arguments, flags, keywords, 1)
    if x.address != 0 and x.owner == shortcut.world.scalar:
        return cpython.PyObject_CallOneArg(shortcut.function, x.data)
    return fall_back(shortcut, arguments, flags, keywords)


@UNIT.function
def measure(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """What follows from the shape of an array that has dimensions."""
    x = _own(shortcut.world, arguments, flags, keywords, 1)
    if x.address != 0 and x.owner != shortcut.world.scalar and NumPyArray(x.data).ndim != 0:
        return cpython.PyObject_CallOneArg(shortcut.function, x.data)
    return fall_back(shortcut, arguments, flags, keywords)


@UNIT.function
def as_it_is(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """`asarray`."""
    x = _own(shortcut.world, arguments, flags, keywords, 1)
    is_array = x.address != 0 and x.owner != shortcut.world.scalar
    return held(x.address) if is_array else call(shortcut, arguments, flags, keywords)


@UNIT.function
def rearrange(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """For a `method` that takes integers, and always gives a view of an array in C order."""
    world, count = shortcut.world, flags & COUNT
    x = _own(world, arguments, 1, keywords, 1) if count > 0 and count <= 4 else ArrayObject(0)
    is_usable = x.address != 0 and x.owner != world.scalar
    is_usable = is_usable and (x.base == world.none or BaseObject(x.base).readable == x.root)
    given = Words(stack(_PAIR + _PAIR))
    for index in range(1, count if is_usable else 0):
        given[index] = arguments[index]
        is_usable = is_usable and integers_in(world, arguments[index]) >= 0
    if not is_usable or NumPyArray(x.data).flags & C_CONTIGUOUS == 0:
        return call(shortcut, arguments, flags, keywords)
    given[0], root = held(x.data), held(x.root)
    if result := cpython.PyObject_Vectorcall(shortcut.method, given, count, 0):
        result = new_view(world, x, result, root)
    drop(given[0])
    drop(root)
    return result


@native
def _element(world: World, x: NumPyArray, key: int) -> int:
    """Its address, for a key of one integer for each dimension. 0 if that is out of bounds."""
    address = x.data
    for dim in range(x.ndim):
        item = Words(key + TUPLE_ITEMS)[dim] if kind_of(key) == world.tuple_type else key
        if kind_of(item) != world.int_type:
            index = Slot(number_in(world, item)).value
        elif (index := cpython.PyLong_AsLongLong(item)) == -1 and cpython.PyErr_Occurred() != 0:
            cpython.PyErr_Clear()
            return 0
        index += x.shape[dim] if index < 0 else 0
        if index < 0 or index >= x.shape[dim]:
            return 0
        address += index * x.strides[dim]
    return address


@UNIT.function
def get_item(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """A view reads nothing, so it can be taken wherever the base's elements are."""
    world = shortcut.world
    x = _own(world, arguments, flags, keywords, 2)
    is_array = x.address != 0 and x.owner != world.scalar
    integers = integers_in(world, arguments[1]) if is_array else -1
    if integers < 0:
        return call(shortcut, arguments, flags, keywords)
    data = NumPyArray(x.data)
    is_element = integers == data.ndim
    readable = x.root if x.base == world.none else BaseObject(x.base).readable
    if readable != x.root:
        has_moved = kind_of(readable) == world.ndarray  # Then Python brings `x` up to date.
        if is_element or has_moved or world.job.value == world.true:
            return fall_back(shortcut, arguments, flags, keywords)
    elif is_element and data.dtype.number != 0 and (address := _element(world, data, arguments[1])):
        value, dtype = stack(_PAIR), data.dtype
        copy_element(value, address, dtype.size)  # First, as allocating may run any code.
        return scalar_at(world, dtype.scalar_type, value, dtype.size, x.home)
    root = held(x.root)
    result = cpython.PyObject_GetItem(held(data.address), arguments[1])
    if result:
        result = (
            new_scalar(world, result, x.home) if is_element else new_view(world, x, result, root)
        )
    drop(data.address)
    drop(root)
    return result


@UNIT.function
def set_item(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    world = shortcut.world
    x = _own(world, arguments, flags, keywords, 3)
    is_array = x.address != 0 and x.owner != world.scalar
    if is_array and (x.base == world.none or BaseObject(x.base).writable == x.root):
        data, value = NumPyArray(x.data), number_in(world, arguments[2])
        kind = world.float64 if kind_of(value) == world.float_type else kind_of(value)
        is_plain = kind == data.dtype.scalar_type and data.flags & WRITEABLE != 0
        if is_plain and integers_in(world, arguments[1]) == data.ndim:
            address = _element(world, data, arguments[1])
            if address:
                copy_element(address, value + SCALAR_VALUE, data.dtype.size)
                return held(world.none)
    return call(shortcut, arguments, flags, keywords)


@UNIT.function
def get_item_slot(x: int, key: int) -> int:
    """`mp_subscript`. Python's own looks the method up, which takes as long as the work."""
    given = Words(stack(_PAIR))
    given[0], given[1] = x, key
    return get_item(Shortcut(the_world().get_item), given, 2, 0)


@UNIT.function
def set_item_slot(x: int, key: int, value: int) -> I32:
    """`mp_ass_subscript`. For `del x[key]` there is no value."""
    given = Words(stack(_PAIR + WORD))
    given[0], given[1], given[2] = x, key, value
    if value:
        result = set_item(Shortcut(the_world().set_item), given, 3, 0)
    else:
        result = cpython.PyObject_Vectorcall(the_world().delete_item, given, 2, 0)
    drop(result)
    return 0 if result else -1


@UNIT.function
def show(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """`__array__`. NumPy's `asarray` sees to a `dtype` and a `copy`."""
    world, count, given = shortcut.world, flags & COUNT, Words(stack(_PAIR + WORD))
    total = count + (Sequence(keywords).length if keywords else 0)
    x = (
        _own(world, arguments, 1, 0, 1)
        if count > 0 and count <= 2 and total <= 3
        else ArrayObject(0)
    )
    given[0] = DECLINED
    if x.address:
        given[0] = held(x.data) if x.owner == world.scalar else shown(world, x)
    if given[0] == DECLINED:
        return fall_back(shortcut, arguments, flags, keywords)
    if given[0] == 0 or (total == 1 and x.owner != world.scalar):
        return given[0]
    for index in range(1, total):
        given[index] = arguments[index]
    result = cpython.PyObject_Vectorcall(shortcut.function, given, count, keywords)
    drop(given[0])
    return result


@UNIT.function
def from_storage(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """`function` gives the rank of an `ArrayType`."""
    world, none = shortcut.world, shortcut.world.none
    if keywords != 0 or flags & COUNT != 3:
        return fall_back(shortcut, arguments, flags, keywords)
    rank = cpython.PyObject_CallOneArg(shortcut.function, arguments[1])
    base = new_base(world) if rank else BaseObject(0)
    if base.address == 0:
        return replace(rank, 0)
    base.storage = replace(none, held(arguments[0]))
    base.array_type = replace(none, held(arguments[1]))
    base.lengths = replace(none, held(arguments[2]))
    base.readable = replace(none, held(world.false))
    base.writable = replace(none, held(world.false))
    base.is_written = replace(none, held(world.false))
    owner = none if cpython.PyLong_AsLongLong(rank) else world.scalar
    drop(rank)
    return replace(base.address, new_array(world, held(none), none, base.address, owner, none))
