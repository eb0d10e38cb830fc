"""The shortcuts for indexing, scalars and `np.asarray`. Loops over elements spend their time here.

Each has the signature of a `vectorcall`, and leaves what is unusual to the general `call`.
"""

from minirt.arrays.auto_shard import LARGE
from minirt.arrays.objects_native import (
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
    blank_scalar,
    has_base,
    held,
    integers_in,
    is_scalar_type,
    kind_of,
    new_scalar,
    new_view,
    size_of,
)
from minirt.arrays.shortcuts_native import COUNT, REFLECTED, Shortcut, call, fall_back
from minirt.native import cpython
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import copy_bytes, stack
from minirt.native.language.structs import WORD, Words

ADD, SUBTRACT, MULTIPLY, DIVIDE = range(1, 5)
_PAIR = 2 * WORD
_VALUE = Slot.FIELDS["value"].offset
"""Where each of NumPy's scalars has its bytes."""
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
def _number(world: World, value: int, home: int) -> int:
    """What is in `value`, if it is a scalar on this mesh. Else itself."""
    x = ArrayObject(value)
    is_scalar = x.kind == world.array and x.owner == world.scalar and x.home == home
    return x.data if is_scalar else value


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
    other, double = _number(world, arguments[1], x.home), world.scalar_types[0]
    kind = kind_of(other)
    given, own = Words(stack(_PAIR)), int(shortcut.options & REFLECTED != 0)
    given[own], given[1 - own] = x.data, other
    is_double = kind_of(x.data) == double and (kind == double or kind == world.float_type)
    if is_double and shortcut.arithmetic != 0 and Number(given[1]).value != 0.0:
        value = _arithmetic(shortcut.arithmetic, Number(given[0]).value, Number(given[1]).value)
        size = value if value > 0.0 else -value
        if size > _LEAST and size < _GREATEST:  # Then NumPy would have nothing to warn of.
            made = blank_scalar(world, double, x.home)
            if made.address:
                Number(made.data).value = value
            return made.address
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


@native
def _element(world: World, x: NumPyArray, key: int) -> int:
    """Its address, for a key of one Python int for each dimension. 0 if that is out of bounds."""
    address = x.data
    for dim in range(x.ndim):
        item = Words(key + TUPLE_ITEMS)[dim] if kind_of(key) == world.tuple_type else key
        index = cpython.PyLong_AsLongLong(item)
        if index == -1 and cpython.PyErr_Occurred() != 0:
            cpython.PyErr_Clear()
            return 0
        index += x.shape[dim] if index < 0 else 0
        if index < 0 or index >= x.shape[dim]:
            return 0
        address += index * x.strides[dim]
    return address


@native
def _copy_element(target: int, source: int, size: int) -> None:
    if size == WORD:
        copy_bytes(target, source, WORD)
    else:
        copy_bytes(target, source, size)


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
    elif is_element and world.posing.value != world.true and data.dtype.number != 0:
        value, address = Words(stack(_PAIR)), _element(world, data, arguments[1])
        if address:
            size = data.dtype.size
            _copy_element(value.address, address, size)  # First, as allocating may run any code.
            made = blank_scalar(world, data.dtype.scalar_type, x.home)
            if made.address:
                _copy_element(made.data + _VALUE, value.address, size)
            return made.address
    root = held(x.root)
    result = cpython.PyObject_GetItem(held(data.address), arguments[1])
    if result:
        result = (
            new_scalar(world, result, x.home) if is_element else new_view(world, x, result, root)
        )
    cpython.Py_DecRef(data.address)
    cpython.Py_DecRef(root)
    return result


@UNIT.function
def set_item(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    world = shortcut.world
    x = _own(world, arguments, flags, keywords, 3)
    is_array = x.address != 0 and x.owner != world.scalar
    if is_array and (x.base == world.none or BaseObject(x.base).writable == x.root):
        data, value = NumPyArray(x.data), _number(world, arguments[2], x.home)
        kind = world.scalar_types[0] if kind_of(value) == world.float_type else kind_of(value)
        is_plain = kind == data.dtype.scalar_type and data.flags & WRITEABLE != 0
        if is_plain and integers_in(world, arguments[1]) == data.ndim:
            address = _element(world, data, arguments[1])
            if address:
                _copy_element(address, value + _VALUE, data.dtype.size)
                return held(world.none)
    return call(shortcut, arguments, flags, keywords)


@UNIT.function
def show(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """As `View._show`: a view of a NumPy view whose base is the token that counts such views.

    Only an array whose base is an array can be made writable again, as libraries do.
    """
    world = shortcut.world
    x = _own(world, arguments, flags, keywords, 1)
    if x.address != 0 and x.owner == world.scalar:
        return cpython.PyObject_CallOneArg(shortcut.function, x.data)
    if x.address == 0 or size_of(NumPyArray(x.root)) >= LARGE:
        return fall_back(shortcut, arguments, flags, keywords)
    token = Sequence(cpython.PyTuple_New(1))
    if token.address == 0 or not has_base(world, x):
        cpython.Py_DecRef(token.address)
        return 0
    base = BaseObject(x.base)
    if base.writable != x.root:
        cpython.Py_DecRef(token.address)
        return fall_back(shortcut, arguments, flags, keywords)
    if base.shown == world.none:
        Words(token.address + TUPLE_ITEMS)[0] = held(x.root)
        cpython.Py_DecRef(world.none)
        base.shown = held(token.address)
    cpython.Py_DecRef(token.address)
    given, spare = Words(stack(_PAIR)), held(base.shown)
    given[0] = x.data
    view = NumPyArray(cpython.PyObject_VectorcallMethod(world.view, given, 1, 0))
    if view.address:
        view.base, spare = spare, view.base
    cpython.Py_DecRef(spare)
    given[0] = view.address
    result = cpython.PyObject_VectorcallMethod(world.view, given, 1, 0) if view.address else 0
    cpython.Py_DecRef(view.address)
    return result
