"""Small work goes straight to NumPy: take the arrays' memory out, call, and wrap the result.

A shortcut does what its Python function would do through `host.call`, in a twentieth of the time.
Whenever it is not sure of that, it calls the function instead. It holds the GIL except inside
NumPy, which orders all its accesses. `base.writers` tells other threads of a write in progress.
"""

from minirt.arrays.auto_shard import LARGE
from minirt.arrays.base import WRITER_SLOTS
from minirt.arrays.objects_native import (
    C_CONTIGUOUS,
    WRITEABLE,
    ArrayObject,
    BaseObject,
    NumPyArray,
    Object,
    Sequence,
    Ufunc,
    World,
    has_base,
    held,
    is_scalar_type,
    is_storable,
    kind_of,
    new_array,
    new_view,
    size_of,
)
from minirt.native import cpython
from minirt.native.language.functions import CompilationUnit, native
from minirt.native.language.intrinsics import stack
from minirt.native.language.structs import WORD, Struct, Words, inline

UNIT = CompilationUnit()

# What a call's work is measured by.
LARGEST, BROADCAST, PRODUCT, SELECTED = range(4)
# Options.
WRITES_FIRST, REFLECTED, BY_NAME, NO_ARRAYS = 1, 2, 4, 8

_MOST_ARGUMENTS, _MOST_ITEMS, _MOST_DIMS, _DEEPEST = 8, 32, 8, 2
_COUNT = 2**63 - 1
_TUPLE_ITEMS = Sequence.SIZE
_ARGUMENT_BYTES = _MOST_ARGUMENTS * WORD
_FRESH = C_CONTIGUOUS | WRITEABLE


class Shortcut(Object):
    vectorcall: int
    dictionary: int
    """It holds the references to the objects below."""
    world: World
    function: int
    """NumPy's, or with BY_NAME the name of a method of the first argument."""
    fallback: int
    keywords: int
    """A set of those that `function` takes, and does not write to."""
    least: int
    reads: int
    """How many arguments come before one that is written to. Negative until that is learnt."""
    measure: int
    limit: int
    options: int


class Scan(Struct):
    """What has been found in a call's arguments so far."""

    home: int
    largest: int
    product: int
    foreign: int
    """Whether some memory is not that of a plain argument's base."""
    written: int
    ndim: int
    dims: Words = inline(_MOST_DIMS * WORD)
    """Broadcast together, the last one first."""
    given: Words = inline(_ARGUMENT_BYTES)
    roots: Words = inline(_ARGUMENT_BYTES)
    """For each argument that is an array and no scalar. Else 0."""


@native
def _note(scan: Scan, x: NumPyArray) -> bool:
    if x.ndim > _MOST_DIMS:
        return False
    size = 1
    for dim in range(x.ndim):
        length = x.shape[x.ndim - 1 - dim]
        size *= length
        scan.dims[dim] = max(length, scan.dims[dim]) if dim < scan.ndim else length
    scan.ndim, scan.largest = max(scan.ndim, x.ndim), max(scan.largest, size)
    scan.product = min(scan.product, LARGE) * min(size, LARGE)
    return True


@native
def _elements(world: World, scan: Scan, x: ArrayObject, writes: bool) -> int:
    """Its NumPy array or scalar, if it can be used as it is. Else 0."""
    if x.data == 0 or x.data == world.none or (scan.home != 0 and scan.home != x.home):
        return 0
    if x.owner != world.scalar:
        if x.base != world.none:
            base = BaseObject(x.base)
            if x.root != (base.writable if writes else base.readable):
                return 0
        if not _note(scan, NumPyArray(x.data)):
            return 0
    scan.home = x.home
    return held(x.data)


@native
def _items(world: World, sequence: int) -> Words:
    first = Words(sequence + _TUPLE_ITEMS)
    return first if kind_of(sequence) == world.tuple_type else Words(first[0])


@native
def _is_simple(world: World, value: int) -> bool:
    kind = kind_of(value)
    return kind == world.int_type or kind == world.slice_type or kind == world.float_type


@UNIT.function
def _unwrapped(world: World, scan: Scan, value: int, writes: bool, depth: int) -> int:
    """A reference to what NumPy is to be given for `value`. 0, and no exception, to decline."""
    kind = kind_of(value)
    if kind == world.array:
        if depth and ArrayObject(value).owner != world.scalar:
            scan.foreign = 1
            if writes:
                return 0
        return _elements(world, scan, ArrayObject(value), writes)
    if kind == world.tuple_type or kind == world.list_type:
        count = Sequence(value).length
        if count > _MOST_ITEMS or depth == _DEEPEST:
            return 0
        simple = 0
        while simple < count and _is_simple(world, _items(world, value)[simple]):
            simple += 1
        if simple == count:
            return held(value)
        made = cpython.PyTuple_New(count) if kind == world.tuple_type else cpython.PyList_New(count)
        for index in range(count if made else 0):
            is_there = index < Sequence(value).length  # The collector may have run any code.
            item = (
                _unwrapped(world, scan, _items(world, value)[index], writes, depth + 1)
                if is_there
                else 0
            )
            if item == 0:
                cpython.Py_DecRef(made)
                return 0
            _items(world, made)[index] = item
        if made == 0:
            cpython.PyErr_Clear()
        return made
    if kind == world.ndarray:
        scan.foreign = 1
        is_usable = is_storable(NumPyArray(value)) and _note(scan, NumPyArray(value))
        return held(value) if is_usable else 0
    is_plain = (
        _is_simple(world, value)
        or is_scalar_type(world, kind)
        or kind_of(kind) == world.dtype_meta
        or cpython.PySet_Contains(world.plain_types, kind) == 1
    )
    return held(value) if is_plain else 0


@native
def _integers_in(world: World, key: int) -> int:
    """How many Python ints a key has. Negative unless the rest are slices, None and `...`.

    It is more than any rank if there is such a rest.
    """
    is_tuple = kind_of(key) == world.tuple_type
    integers = 0
    for index in range(Sequence(key).length if is_tuple else 1):
        item = _items(world, key)[index] if is_tuple else key
        if kind_of(item) == world.int_type:
            integers += 1
        elif kind_of(item) == world.slice_type or item == world.none or item == world.ellipsis:
            integers += LARGE
        else:
            return -1
    return integers


@native
def _selected(world: World, scan: Scan, limit: int) -> int:
    """How many elements an assignment writes, or for an index with arrays, a guess."""
    if scan.largest <= limit or scan.roots[0] == 0:
        return 0
    target, integers = NumPyArray(scan.given[0]), _integers_in(world, scan.given[1])
    if integers < 0:
        key = scan.given[1]
        is_mask = kind_of(key) == world.ndarray and NumPyArray(key).dtype.number == 0
        return scan.largest if is_mask else 0
    if integers == target.ndim:
        return 1
    part = cpython.PyObject_GetItem(target.address, scan.given[1])
    if part == 0:
        cpython.PyErr_Clear()
        return 0
    size = size_of(NumPyArray(part))
    cpython.Py_DecRef(part)
    return size


@native
def _work(shortcut: Shortcut, scan: Scan) -> int:
    if shortcut.measure == LARGEST:
        return scan.largest
    if shortcut.measure == SELECTED:
        return _selected(shortcut.world, scan, shortcut.limit)
    if shortcut.measure == PRODUCT:
        return scan.product
    size = 1
    for dim in range(scan.ndim):
        size = min(size, LARGE) * min(scan.dims[dim], LARGE)
    return size


@native
def _count_writers(world: World, scan: Scan, step: int) -> None:
    for index in range(scan.written):
        if scan.roots[index]:
            world.writers[scan.roots[index] % WRITER_SLOTS] += step


@native
def _is_view_of(x: NumPyArray, root: NumPyArray) -> bool:
    """NumPy gives a view of a view the base of that one."""
    return x.base != 0 and (x.base == root.address or x.base == root.base) and is_storable(x)


@native
def _wrapped(world: World, scan: Scan, arguments: Words, count: int, result: int) -> int:
    """As `host.adopt`, which it leaves the rare cases to. It takes over the reference."""
    kind = kind_of(result)
    is_scalar = is_scalar_type(world, kind)
    if is_scalar and world.posing.value == world.true:
        return result
    x, is_fresh = NumPyArray(result), False
    if kind == world.ndarray:
        is_fresh = (
            is_storable(x) and x.flags & _FRESH == _FRESH and (x.base == 0 or scan.foreign == 0)
        )
        for index in range(count):
            root = NumPyArray(scan.roots[index])
            if scan.given[index] == result:
                if root.address != 0 or index < scan.written:
                    cpython.Py_DecRef(result)
                    return held(arguments[index])
                is_fresh = False
            elif root.address != 0 and _is_view_of(x, root):
                return new_view(world, ArrayObject(arguments[index]), result, root.address)
        is_fresh = is_fresh and (world.auto.value == world.none or size_of(x) < LARGE)
    elif result == world.none or _is_simple(world, result):
        return result
    home = held(scan.home) if scan.home else cpython.PyObject_CallNoArgs(world.default_home)
    made = 0
    if home != 0 and home != world.none and (is_scalar or is_fresh):
        owner = world.scalar if is_scalar else world.none
        made = new_array(world, held(result), result, world.none, owner, home)
    elif home:
        call = Words(stack(_ARGUMENT_BYTES + _ARGUMENT_BYTES))
        call[0], call[1] = result, home
        for index in range(count):
            call[2 + index] = arguments[index]
        made = cpython.PyObject_Vectorcall(world.adopt, call, 2 + count, 0)
    cpython.Py_DecRef(home)
    cpython.Py_DecRef(result)
    return made


@native
def _written(shortcut: Shortcut, count: int, keywords: int, reads: int) -> int:
    """How many of the first arguments may be written to. Negative for a keyword not known."""
    named = Sequence(keywords).length if keywords else 0
    written = count + named if count > reads else shortcut.options & WRITES_FIRST
    for index in range(named):
        name = Words(keywords + _TUPLE_ITEMS)[index]
        if name == shortcut.world.out:
            written = count + named
        elif cpython.PySet_Contains(shortcut.keywords, name) != 1:
            return -1
    return written


@UNIT.function
def _attempt(
    shortcut: Shortcut, function: int, arguments: Words, count: int, keywords: int, reads: int
) -> int:
    """The result, or 0 with an exception, or -1 to decline."""
    world, scan = shortcut.world, Scan(stack(Scan.SIZE))
    total = count + (Sequence(keywords).length if keywords else 0)
    scan.written = _written(shortcut, count, keywords, reads)
    if (
        world.traces.length != 0
        or total > _MOST_ARGUMENTS
        or total < shortcut.least
        or scan.written < 0
    ):
        return -1
    scan.home = scan.largest = scan.foreign = scan.ndim = 0
    scan.product = 1
    taken = 0
    while taken < total:
        value = arguments[taken]
        scan.given[taken] = _unwrapped(world, scan, value, taken < scan.written, 0)
        if scan.given[taken] == 0:
            break
        has_root = kind_of(value) == world.array and ArrayObject(value).owner != world.scalar
        scan.roots[taken] = held(ArrayObject(value).root) if has_root else 0
        taken += 1
    result = -1
    is_placed = scan.home != 0 or world.auto.value == world.none
    is_allowed = scan.largest == 0 or shortcut.options & NO_ARRAYS == 0
    if taken == total and is_placed and is_allowed:
        _count_writers(world, scan, 1)
        if _work(shortcut, scan) <= shortcut.limit:
            given = scan.given
            if shortcut.options & REFLECTED:
                given = Words(stack(_ARGUMENT_BYTES))
                given[0], given[1] = scan.given[1], scan.given[0]
            if shortcut.options & BY_NAME:
                result = cpython.PyObject_VectorcallMethod(function, given, count, keywords)
            else:
                result = cpython.PyObject_Vectorcall(function, given, count, keywords)
        _count_writers(world, scan, -1)
        if result > 0:
            result = _wrapped(world, scan, arguments, total, result)
    for index in range(taken):
        cpython.Py_DecRef(scan.given[index])
        cpython.Py_DecRef(scan.roots[index])
    return result


@native
def _or_fallback(
    result: int, shortcut: Shortcut, arguments: Words, flags: int, keywords: int
) -> int:
    if result >= 0:
        return result
    return cpython.PyObject_Vectorcall(shortcut.fallback, arguments, flags, keywords)


@UNIT.function
def call(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """Each entry has the signature of a `vectorcall`."""
    if shortcut.reads < 0:
        learnt = cpython.PyObject_CallOneArg(shortcut.world.learn, shortcut.address)
        if learnt == 0:
            return 0
        cpython.Py_DecRef(learnt)
    result = _attempt(
        shortcut, shortcut.function, arguments, flags & _COUNT, keywords, shortcut.reads
    )
    return _or_fallback(result, shortcut, arguments, flags, keywords)


@native
def _own(world: World, arguments: Words, flags: int, keywords: int, count: int) -> ArrayObject:
    """The first of `count` plain arguments, if it is an array that has its `data`. Else null."""
    if keywords != 0 or flags & _COUNT != count or world.traces.length != 0:
        return ArrayObject(0)
    x = ArrayObject(arguments[0])
    is_usable = x.kind == world.array and x.data != 0 and x.data != world.none
    return x if is_usable else ArrayObject(0)


@UNIT.function
def operate(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """A binary operator. Loops over elements spend most of their time on two scalars."""
    world = shortcut.world
    x = _own(world, arguments, flags, keywords, 2)
    if x.address == 0 or x.owner != world.scalar:
        return call(shortcut, arguments, flags, keywords)
    other = arguments[1]
    if kind_of(other) == world.array:
        y = ArrayObject(other)
        other = y.data if y.owner == world.scalar and y.home == x.home else world.none
    kind = kind_of(other)
    if not (kind == world.int_type or kind == world.float_type or is_scalar_type(world, kind)):
        return call(shortcut, arguments, flags, keywords)
    given, own = Words(stack(_ARGUMENT_BYTES)), int(shortcut.options & REFLECTED != 0)
    given[own], given[1 - own] = x.data, other
    result = cpython.PyObject_Vectorcall(shortcut.function, given, 2, 0)
    if (
        result == 0
        or world.posing.value == world.true
        or not is_scalar_type(world, kind_of(result))
    ):
        return result
    return new_array(world, result, result, world.none, world.scalar, x.home)


@UNIT.function
def convert(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """From a scalar to one of Python's values."""
    x = _own(shortcut.world, arguments, flags, keywords, 1)
    if x.address != 0 and x.owner == shortcut.world.scalar:
        return cpython.PyObject_CallOneArg(shortcut.function, x.data)
    return _or_fallback(-1, shortcut, arguments, flags, keywords)


@UNIT.function
def get_item(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """A view reads nothing, so it can be taken wherever the base's elements are."""
    world = shortcut.world
    x = _own(world, arguments, flags, keywords, 2)
    integers = (
        _integers_in(world, arguments[1]) if x.address != 0 and x.owner != world.scalar else -1
    )
    if integers < 0:
        return call(shortcut, arguments, flags, keywords)
    is_open = x.base == world.none or BaseObject(x.base).readable == x.root
    is_element = integers == NumPyArray(x.data).ndim
    if not is_open and (is_element or world.job.value == world.true):
        return _or_fallback(-1, shortcut, arguments, flags, keywords)
    data, root = held(x.data), held(x.root)
    result = cpython.PyObject_GetItem(data, arguments[1])
    if result != 0 and not is_element:
        result = new_view(world, x, result, root)
    elif result != 0 and world.posing.value != world.true:
        result = new_array(world, result, result, world.none, world.scalar, x.home)
    cpython.Py_DecRef(data)
    cpython.Py_DecRef(root)
    return result


@UNIT.function
def array_ufunc(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """Its arguments are an array, a ufunc, the name of that one's method, and the inputs."""
    count, result = flags & _COUNT, -1
    is_ufunc = count > 3 and kind_of(arguments[1]) == shortcut.function
    name = shortcut.world.call
    if is_ufunc and cpython.PyObject_RichCompareBool(arguments[2], name, cpython.EQUAL) == 1:
        inputs, reads = Words(arguments.address + 3 * WORD), Ufunc(arguments[1]).nin
        result = _attempt(shortcut, arguments[1], inputs, count - 3, keywords, reads)
    return _or_fallback(result, shortcut, arguments, flags, keywords)


@UNIT.function
def show(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """As `View._show`: a NumPy view whose base is the token that counts such views."""
    world = shortcut.world
    x = _own(world, arguments, flags, keywords, 1)
    if x.address == 0 or x.owner == world.scalar or size_of(NumPyArray(x.root)) >= LARGE:
        return _or_fallback(-1, shortcut, arguments, flags, keywords)
    token = cpython.PyTuple_New(1)
    if token == 0 or not has_base(world, x):
        cpython.Py_DecRef(token)
        return 0
    base = BaseObject(x.base)
    if base.writable != x.root:
        cpython.Py_DecRef(token)
        return _or_fallback(-1, shortcut, arguments, flags, keywords)
    if base.shown == world.none:
        Words(token + _TUPLE_ITEMS)[0] = held(x.root)
        cpython.Py_DecRef(world.none)
        base.shown = held(token)
    else:
        cpython.Py_DecRef(token)
        token = held(base.shown)
    given = Words(stack(_ARGUMENT_BYTES))
    given[0] = x.data
    view = NumPyArray(cpython.PyObject_VectorcallMethod(world.view, given, 1, 0))
    if view.address:
        view.base, token = token, view.base
    cpython.Py_DecRef(token)
    return view.address


@UNIT.function
def bind(shortcut: int, instance: int, owner: int) -> int:
    """A method's `__get__`."""
    return cpython.PyMethod_New(shortcut, instance) if instance else held(shortcut)
