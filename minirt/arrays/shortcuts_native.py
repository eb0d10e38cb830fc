"""Small work goes straight to NumPy: take the arrays' memory out, call, and wrap the result.

A shortcut does what its Python function would do through `host.call`, in a twentieth of the time.
Whenever it is not sure of that, it calls the function instead. It holds the GIL except inside
NumPy, which orders all its accesses. `base.writers` tells other threads of a write in progress.
"""

from minirt.arrays.auto_shard import LARGE
from minirt.arrays.base import MEDIUM, SITE_SHIFT, SMALL, WRITER_SLOTS
from minirt.arrays.loops_native import MOST_ELEMENTS, apply_loop, reduce_by_loop
from minirt.arrays.objects_native import (
    C_CONTIGUOUS,
    DECLINED,
    TUPLE_ITEMS,
    UNIT,
    WRITEABLE,
    ArrayObject,
    BaseObject,
    NumPyArray,
    Object,
    Sequence,
    Slot,
    Ufunc,
    World,
    drop,
    held,
    integers_in,
    is_scalar_type,
    is_storable,
    items_of,
    kind_of,
    new_array,
    new_scalar,
    new_view,
    replace,
    shown,
    size_of,
)
from minirt.native import cpython
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import stack
from minirt.native.language.structs import WORD, Struct, Words, inline

# What a call's work is measured by.
LARGEST, BROADCAST, PRODUCT, SELECTED, MASK, STACK = range(6)
# Options. SHOWS is as for `host.call`, and the last three say what the loops are for.
WRITES_FIRST, REFLECTED, SHOWS, REDUCES, AVERAGES, SQUARES = 1, 2, 4, 8, 16, 32

_MOST_ARGUMENTS, _MOST_ITEMS, _MOST_DIMS, _DEEPEST = 8, 32, 8, 2
COUNT = 2**63 - 1
_ARGUMENT_BYTES = _MOST_ARGUMENTS * WORD
_HUGE = 2**30
"""A product of two such lengths still fits a word."""
_FRESH = C_CONTIGUOUS | WRITEABLE


class Shortcut(Object):
    vectorcall: int
    dictionary: int
    """It holds the references to the objects below."""
    world: World
    function: int
    """NumPy's."""
    method: int
    """Or 0. It does the same where the first argument is NumPy's array, and more quickly."""
    loops: int
    """Or 0. Those of the ufunc that it comes to."""
    fallback: int
    keywords: int
    """A set of those that `function` takes, and does not write to."""
    least: int
    reads: int
    """How many arguments come before one that is written to. Negative until that is learnt."""
    measure: int
    limit: int
    options: int
    arithmetic: int
    """For an operator: what it does to two float64s, or 0."""
    state: int
    """For an entry of a higher layer."""


class Scan(Struct):
    """What has been found in a call's arguments so far."""

    home: int
    largest: int
    product: int
    foreign: int
    """Whether some memory is not that of a plain argument's base."""
    has_options: int
    """Whether some argument may name an order of the elements."""
    shows: int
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
    scan.product = min(scan.product, _HUGE) * min(size, _HUGE)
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
    if scan.shows == 0 or x.owner == world.scalar:
        return held(x.data)
    scan.foreign = 1
    if (view := shown(world, x)) == 0:
        cpython.PyErr_Clear()
    return max(view, 0)


@native
def _is_simple(world: World, value: int) -> bool:
    kind = kind_of(value)
    return kind == world.int_type or kind == world.slice_type or kind == world.float_type


@native
def _is_plain(world: World, value: int) -> bool:
    kind = kind_of(value)
    return kind_of(kind) == world.dtype_meta or cpython.PySet_Contains(world.plain_types, kind) == 1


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
        while simple < count and _is_simple(world, items_of(world, value)[simple]):
            simple += 1
        if simple == count:
            return held(value)
        made = cpython.PyTuple_New(count) if kind == world.tuple_type else cpython.PyList_New(count)
        for index in range(count if made else 0):
            is_there = index < Sequence(value).length  # The collector may have run any code.
            item = (
                _unwrapped(world, scan, items_of(world, value)[index], writes, depth + 1)
                if is_there
                else 0
            )
            if item == 0:
                drop(made)
                return 0
            items_of(world, made)[index] = item
        if made == 0:
            cpython.PyErr_Clear()
        return made
    if kind == world.ndarray:
        scan.foreign = 1
        is_usable = is_storable(NumPyArray(value)) and _note(scan, NumPyArray(value))
        return held(value) if is_usable else 0
    if _is_simple(world, value) or is_scalar_type(world, kind):
        return held(value)
    scan.has_options = 1
    return held(value) if _is_plain(world, value) else 0


@native
def _mask_size(world: World, key: int) -> int:
    is_mask = kind_of(key) == world.ndarray and NumPyArray(key).dtype.number == 0
    return size_of(NumPyArray(key)) if is_mask else 0


@native
def _selected(world: World, scan: Scan, limit: int) -> int:
    """How many elements an assignment writes, or for an index with arrays, a guess."""
    if scan.largest <= limit or scan.roots[0] == 0:
        return 0
    target, integers = NumPyArray(scan.given[0]), integers_in(world, scan.given[1])
    if integers < 0:
        return _mask_size(world, scan.given[1]) if kind_of(scan.given[2]) != world.ndarray else 0
    if integers == target.ndim:
        return 1
    part = cpython.PyObject_GetItem(target.address, scan.given[1])
    if part == 0:
        cpython.PyErr_Clear()
        return 0
    size = size_of(NumPyArray(part))
    drop(part)
    return size


@native
def _work(shortcut: Shortcut, scan: Scan) -> int:
    if shortcut.measure == LARGEST:
        return scan.largest
    if shortcut.measure == SELECTED:
        return _selected(shortcut.world, scan, shortcut.limit)
    if shortcut.measure == MASK:
        return _mask_size(shortcut.world, scan.given[1])
    if shortcut.measure == STACK:
        return scan.largest if scan.ndim > 2 or scan.written != 0 else 0
    if shortcut.measure == PRODUCT:
        return scan.product
    size = 1
    for dim in range(scan.ndim):
        size = min(size, _HUGE) * min(scan.dims[dim], _HUGE)
    return size


@native
def _is_profiled(world: World) -> bool:
    return cpython.PyDict_GetItem(world.host_recording, world.recording) != world.none


@native
def _is_taken(shortcut: Shortcut, scan: Scan) -> bool:
    """What is neither small nor a view is left to the function in a profile, which counts it."""
    work = _work(shortcut, scan)
    if work > shortcut.limit:
        return work <= MEDIUM and _is_calm(shortcut.world) and not _is_profiled(shortcut.world)
    is_small = (scan.largest if shortcut.measure == STACK else work) <= SMALL
    return is_small or shortcut.limit > _HUGE or not _is_profiled(shortcut.world)


@native
def _is_calm(world: World) -> bool:
    """Whether the caller's instruction is in `calm_sites`, as `site_of` numbers it."""
    frame = cpython.PyEval_GetFrame()
    if frame == 0:
        return False
    code = cpython.PyFrame_GetCode(frame)
    drop(code)
    site = cpython.PyLong_FromLongLong(code ^ (cpython.PyFrame_GetLasti(frame) << SITE_SHIFT))
    is_calm = site != 0 and cpython.PyDict_GetItem(world.calm_sites, site) != 0
    drop(site)
    return is_calm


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
def _is_alone(world: World, x: NumPyArray) -> bool:
    """Whether nothing else refers to it, or to its memory."""
    owner = NumPyArray(x.base if x.base else x.address)
    return x.references == owner.references == 1 and owner.kind == world.ndarray and owner.base == 0


@native
def _has_simple_items(world: World, scan: Scan, count: int, result: int) -> bool:
    """Whether it is a new tuple or list, of which no two items could get bases on one memory."""
    kind = kind_of(result)
    is_sequence = kind == world.list_type or cpython.PyType_IsSubtype(kind, world.tuple_type) != 0
    if not is_sequence or Object(result).references != 1:
        return False
    for item in range(Sequence(result).length):
        x = NumPyArray(items_of(world, result)[item])
        is_array = x.kind == world.ndarray
        is_simple = _is_alone(world, x) if is_array else is_scalar_type(world, x.kind)
        for index in range(count if is_array else 0):
            root = NumPyArray(scan.roots[index])
            is_simple = is_simple or (root.address != 0 and _is_view_of(x, root))
        if not is_simple:
            return False
    return True


@native
def _default_home(world: World) -> int:
    """A reference to what `world.default_home` gives, which is the same for the same context."""
    context = world.auto.value
    if context == world.none:
        context = cpython.PyObject_GetAttr(world.current, world.mesh)
        drop(context)
    if context == world.none:
        context = Slot(world.defaults).value
    last = items_of(world, world.last_home)
    seen, home = cpython.PyObject_CallNoArgs(last[0]), cpython.PyObject_CallNoArgs(last[1])
    drop(seen)
    if context == 0 or (seen == context and seen != world.none and home != world.none):
        return home if context else replace(home, 0)
    drop(home)
    return cpython.PyObject_CallNoArgs(world.default_home)


@UNIT.function
def _wrapped(world: World, scan: Scan, arguments: Words, count: int, result: int) -> int:
    """As `host.adopt`, which it leaves the rare cases to. It takes over the reference."""
    x, is_fresh, is_scalar = NumPyArray(result), False, False
    if x.kind == world.ndarray:
        is_fresh = scan.foreign == 0 or _is_alone(world, x)
        for index in range(count):
            root = NumPyArray(scan.roots[index])
            if scan.given[index] == result:
                if root.address != 0 or index < scan.written:
                    drop(result)
                    return held(arguments[index])
                is_fresh = False
            elif root.address != 0 and _is_view_of(x, root):
                return new_view(world, ArrayObject(arguments[index]), result, root.address)
        is_fresh = is_fresh and is_storable(x)
        is_fresh = is_fresh and (world.auto.value == world.none or size_of(x) < LARGE)
        if is_fresh and x.flags & _FRESH != _FRESH:
            is_free = scan.has_options == 0 and world.posing.value != world.true
            is_fresh = is_free and _is_alone(world, x)
            if (
                is_fresh
                and (result := replace(result, cpython.PyObject_CallOneArg(world.copy, result)))
                == 0
            ):
                return 0
    elif result == world.none or _is_simple(world, result):
        return result
    elif is_scalar := is_scalar_type(world, x.kind):
        if world.posing.value == world.true:
            return result
    elif _is_plain(world, result):
        return result
    elif _has_simple_items(world, scan, count, result):
        for index in range(Sequence(result).length):
            items = items_of(world, result)
            item, items[index] = items[index], held(world.none)
            if (item := _wrapped(world, scan, arguments, count, item)) == 0:
                return replace(result, 0)
            items[index] = replace(items[index], item)
        return result
    home = held(scan.home) if scan.home else _default_home(world)
    made = 0
    if home != 0 and home != world.none and is_scalar:
        made = new_scalar(world, held(result), home)
    elif home != 0 and home != world.none and is_fresh:
        made = new_array(world, held(result), result, world.none, world.none, home)
    elif home:
        call = Words(stack(_ARGUMENT_BYTES + _ARGUMENT_BYTES))
        call[0], call[1] = result, home
        for index in range(count):
            call[2 + index] = arguments[index]
        made = cpython.PyObject_Vectorcall(world.adopt, call, 2 + count, 0)
    drop(home)
    drop(result)
    return made


@native
def _written(shortcut: Shortcut, count: int, keywords: int, reads: int) -> int:
    """How many of the first arguments may be written to. Negative for a keyword not known."""
    named = Sequence(keywords).length if keywords else 0
    written = count + named if count > reads else shortcut.options & WRITES_FIRST
    for index in range(named):
        name = Words(keywords + TUPLE_ITEMS)[index]
        if name == shortcut.world.out:
            written = count + named
        elif cpython.PySet_Contains(shortcut.keywords, name) != 1:
            return -1
    return written


@native
def _by_loop(shortcut: Shortcut, given: Words, count: int, total: int, keywords: int) -> int:
    world, loops, reads = shortcut.world, shortcut.loops, shortcut.reads
    if shortcut.options & REDUCES:
        x, averages = NumPyArray(given[0]), shortcut.options & AVERAGES != 0
        return reduce_by_loop(world, loops, x, averages) if total == count == 1 else DECLINED
    out = given[0] if shortcut.options & WRITES_FIRST else 0
    if total == reads + 1 and (count == total or Words(keywords + TUPLE_ITEMS)[0] == world.out):
        out = given[reads]
    elif total != reads:
        return DECLINED
    if count < reads:
        return DECLINED
    if shortcut.options & SQUARES != 0 and (given[1] != world.two or total != reads):
        return DECLINED  # A third argument of `pow` is no `out`.
    return apply_loop(
        world, loops, given, 1 if shortcut.options & SQUARES else reads, NumPyArray(out)
    )


@UNIT.function
def _attempt(
    shortcut: Shortcut, function: int, arguments: Words, count: int, keywords: int, reads: int
) -> int:
    """The result, or 0 with an exception, or `DECLINED`."""
    world, scan = shortcut.world, Scan(stack(Scan.SIZE))
    total = count + (Sequence(keywords).length if keywords else 0)
    scan.written = _written(shortcut, count, keywords, reads)
    if (
        world.traces.length != 0
        or total > _MOST_ARGUMENTS
        or total < shortcut.least
        or scan.written < 0
    ):
        return DECLINED
    scan.home = scan.largest = scan.foreign = scan.has_options = scan.ndim = 0
    scan.product, scan.shows = 1, shortcut.options & SHOWS
    if scan.shows != 0 and _is_profiled(world):
        return DECLINED  # A profile counts these calls.
    taken = 0
    while taken < total:
        value = arguments[taken]
        scan.given[taken] = _unwrapped(world, scan, value, taken < scan.written, 0)
        if scan.given[taken] == 0:
            break
        has_root = kind_of(value) == world.array and ArrayObject(value).owner != world.scalar
        scan.roots[taken] = held(ArrayObject(value).root) if has_root else 0
        taken += 1
    result = DECLINED
    is_placed = scan.home != 0 or world.auto.value == world.none
    if taken == total and is_placed:
        _count_writers(world, scan, 1)
        if _is_taken(shortcut, scan):
            given = scan.given
            if shortcut.options & REFLECTED:
                given = Words(stack(_ARGUMENT_BYTES))
                given[0], given[1] = scan.given[1], scan.given[0]
            if count > 0 and count <= reads and kind_of(given[0]) == world.ndarray:
                function = shortcut.method if shortcut.method else function
            if shortcut.loops != 0 and scan.largest <= MOST_ELEMENTS:
                result = _by_loop(shortcut, given, count, total, keywords)
            if result == DECLINED:
                result = cpython.PyObject_Vectorcall(function, given, count, keywords)
        _count_writers(world, scan, -1)
        if result > 0:
            result = _wrapped(world, scan, arguments, total, result)
    for index in range(taken):
        drop(scan.given[index])
        drop(scan.roots[index])
    return result


@native
def fall_back(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    return cpython.PyObject_Vectorcall(shortcut.fallback, arguments, flags, keywords)


@UNIT.function
def call(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """Each entry has the signature of a `vectorcall`."""
    if shortcut.reads < 0:
        learnt = cpython.PyObject_CallOneArg(shortcut.world.learn, shortcut.address)
        if learnt == 0:
            return 0
        drop(learnt)
    result = _attempt(
        shortcut, shortcut.function, arguments, flags & COUNT, keywords, shortcut.reads
    )
    return result if result >= 0 else fall_back(shortcut, arguments, flags, keywords)


@native
def _are_arrays_or_numbers(world: World, values: Words, count: int) -> bool:
    for index in range(count):
        kind = kind_of(values[index])
        if not (kind == world.array or kind == world.float_type or is_scalar_type(world, kind)):
            return False
    return True


@UNIT.function
def array_ufunc(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """Its arguments are an array, a ufunc, the name of that one's method, and the inputs.

    `state` is a dict of minirt's own for each ufunc, which has the shortcuts for larger work.
    """
    count, result = flags & COUNT, DECLINED
    is_ufunc = count > 3 and kind_of(arguments[1]) == shortcut.function
    name = shortcut.world.call
    if is_ufunc and cpython.PyObject_RichCompareBool(arguments[2], name, cpython.EQUAL) == 1:
        inputs, reads = Words(arguments.address + 3 * WORD), Ufunc(arguments[1]).nin
        function = arguments[1]
        if count == 5 and keywords == 0 and is_scalar_type(shortcut.world, kind_of(inputs[0])):
            y = ArrayObject(inputs[1])  # NumPy's scalar on the left of an operator comes here.
            if y.kind == shortcut.world.array and y.owner == shortcut.world.scalar:
                quicker = cpython.PyDict_GetItem(shortcut.world.operators, function)
                function = quicker if quicker else function
        result = _attempt(shortcut, function, inputs, count - 3, keywords, reads)
        ours = cpython.PyDict_GetItem(shortcut.state, arguments[1]) if result < 0 else 0
        if (
            ours != 0
            and keywords == 0
            and _are_arrays_or_numbers(shortcut.world, inputs, count - 3)
        ):
            return cpython.PyObject_Vectorcall(ours, inputs, count - 3, 0)
    return result if result >= 0 else fall_back(shortcut, arguments, flags, keywords)


@UNIT.function
def bind(shortcut: int, instance: int, owner: int) -> int:
    """A method's `__get__`."""
    return cpython.PyMethod_New(shortcut, instance) if instance else held(shortcut)
