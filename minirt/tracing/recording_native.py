"""Put a step on the tape, if the tree already has its branch. See `deferred.py`.

This holds the GIL and the arrays' lock, and no signal can leave a step half recorded.
"""

from minirt.arrays.base import WRITER_SLOTS
from minirt.arrays.objects_native import (
    TUPLE_ITEMS,
    UNIT,
    WRITEABLE,
    ArrayObject,
    BaseObject,
    DType,
    Number,
    NumPyArray,
    Object,
    Sequence,
    World,
    held,
    integers_in,
    is_scalar_type,
    kind_of,
    new_array,
    new_base,
    new_view,
    replace,
)
from minirt.arrays.shortcuts_native import COUNT, REFLECTED, WRITES_FIRST, Shortcut, fall_back
from minirt.native import cpython
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import stack
from minirt.native.language.structs import WORD, Struct, Words, inline

MOST_OPERANDS = 32
_KEY_WORDS = 1024
_DECLINED = -1
_WHOLE, _VIEW, _NEW, _NUMBER, _INTEGER, _CONSTANT = -1, -2, -3, -4, -5, -6
"""What follows in a key."""
_FEW_WORDS = 4 * WORD
_LAST_INTEGER_DTYPE = 10
_HALF_MAX = 65504.0


class TapeObject(Object):
    """Python lays slots out in alphabetical order."""

    bases: Sequence
    branch: int
    children: int
    numbers: int
    offsets: int


class EdgeObject(Sequence):
    """A `tape_tree.Edge`."""

    branch: int
    children: int
    target: int
    array_type: int
    lengths: int
    data: int
    root: int
    owner: int


class LenientObject(Object):
    """The `steps.lenient`."""

    filters: int
    rules: int
    state: int


class Recorder(Struct):
    """The objects that recording needs."""

    local: int
    tape: int
    """The name of the thread's tape in `local`."""
    acquire: int
    release: int
    """The lock's methods."""
    error_state: int
    lenient: LenientObject
    warnings: int
    filters: int
    """That module's globals, and the name of its filters."""


class Draft(Struct):
    """A step that is being looked up. It borrows all its objects."""

    length: int
    new_count: int
    number_count: int
    offset_count: int
    new: Words = inline(MOST_OPERANDS * WORD)
    numbers: Words = inline(MOST_OPERANDS * WORD)
    offsets: Words = inline(MOST_OPERANDS * WORD)
    key: Words = inline(_KEY_WORDS * WORD)


@native
def _add(draft: Draft, word: int) -> None:
    if draft.length < _KEY_WORDS:
        draft.key[draft.length] = word
    draft.length += 1


@native
def _add_number(draft: Draft, number: int, tag: int, word: int) -> None:
    _add(draft, tag)
    _add(draft, word)
    draft.numbers[draft.number_count] = number
    draft.number_count += 1


@native
def _add_integer(draft: Draft, number: int) -> bool:
    """All Python ints of one sign and one such width fit the same dtypes."""
    value = cpython.PyLong_AsLongLong(number)
    if value == -1 and cpython.PyErr_Occurred() != 0:
        cpython.PyErr_Clear()
        return False
    size, width = value if value >= 0 else ~value, 8
    while width < 64 and size >> width != 0:
        width *= 2
    _add_number(draft, number, _INTEGER, 4 * width + 2 * (size >> (width - 1)) + int(value < 0))
    return True


@native
def _add_base(world: World, draft: Draft, tape: TapeObject, base: BaseObject) -> bool:
    """One that the tape does not have yet. False if `Tape.record` must prepare it."""
    for index in range(draft.new_count):
        if draft.new[index] == base.address:
            _add(draft, tape.bases.length + index)
            return True
    lengths = base.found_lengths if base.lengths == world.none else base.lengths
    has_value = base.storage != world.none or base.memory != world.none
    is_unseen = base.shown == world.none and world.writers[base.writable % WRITER_SLOTS] == 0
    if not (has_value and is_unseen and base.tape == world.none and lengths != world.none):
        return False
    _add(draft, _NEW)
    _add(draft, base.array_type)
    for dim in range(Sequence(lengths).length):
        along = Words(lengths + TUPLE_ITEMS)[dim]
        for block in range(Sequence(along).length):
            _add(draft, cpython.PyLong_AsLongLong(Words(along + TUPLE_ITEMS)[block]))
    draft.new[draft.new_count] = base.address
    draft.new_count += 1
    return True


@native
def _add_array(world: World, draft: Draft, tape: TapeObject, x: ArrayObject) -> bool:
    if x.owner == world.scalar and x.data != world.none:
        _add_number(draft, x.data, _NUMBER, kind_of(x.data))
        return True
    if x.base == world.none:
        return False
    base = BaseObject(x.base)
    if base.tape == tape.address:
        _add(draft, cpython.PyLong_AsLongLong(base.slot))
    elif not _add_base(world, draft, tape, base):
        return False
    if x.data == x.root:
        _add(draft, _WHOLE)
        return True
    data = NumPyArray(x.data)
    _add(draft, _VIEW)
    _add(draft, data.ndim * 1024 + data.dtype.number)
    for dim in range(data.ndim):
        _add(draft, data.shape[dim])
        _add(draft, data.strides[dim])
    draft.offsets[draft.offset_count] = data.data - NumPyArray(x.root).data
    draft.offset_count += 1
    return True


@native
def _add_operand(
    world: World, draft: Draft, tape: TapeObject, value: int, is_prepared: bool
) -> bool:
    kind = kind_of(value)
    if kind == world.array:
        return _add_array(world, draft, tape, ArrayObject(value))
    if kind == world.int_type:
        return _add_integer(draft, value)
    if kind == world.ndarray and is_prepared:
        constant = NumPyArray(value)
        _add_number(draft, value, _CONSTANT, constant.ndim * 1024 + constant.dtype.number)
        for dim in range(constant.ndim):
            _add(draft, constant.shape[dim])
        return True
    _add_number(draft, value, _NUMBER, kind)
    return is_prepared or kind == world.float_type or is_scalar_type(world, kind)


@native
def _enter(world: World, tape: TapeObject, base: BaseObject) -> None:
    base.slot = replace(base.slot, cpython.PyLong_FromLongLong(tape.bases.length))
    base.tape = replace(base.tape, held(tape.address))
    base.writable = replace(base.writable, held(world.false))
    cpython.PyList_Append(tape.bases.address, base.address)


@native
def _append(
    world: World, draft: Draft, tape: TapeObject, edge: EdgeObject, made: BaseObject
) -> None:
    """None of this runs Python code."""
    for index in range(draft.new_count):
        _enter(world, tape, BaseObject(draft.new[index]))
    for index in range(draft.number_count):
        cpython.PyList_Append(tape.numbers, draft.numbers[index])
    for index in range(draft.offset_count):
        offset = cpython.PyLong_FromLongLong(draft.offsets[index])
        cpython.PyList_Append(tape.offsets, offset)
        cpython.Py_DecRef(offset)
    if made.address:
        made.array_type = replace(made.array_type, held(edge.array_type))
        made.lengths = replace(made.lengths, held(edge.lengths))
        _enter(world, tape, made)
    slot = cpython.PyLong_AsLongLong(edge.target)
    target = BaseObject(cpython.PyList_GetItem(tape.bases.address, slot))
    target.is_written = replace(target.is_written, held(world.true))
    target.readable = replace(target.readable, held(world.false))
    tape.branch = replace(tape.branch, held(edge.branch))
    tape.children = replace(tape.children, held(edge.children))


@UNIT.function
def _record(
    world: World,
    tape: TapeObject,
    step: int,
    operands: Words,
    count: int,
    writes: bool,
    is_prepared: bool,
) -> int:
    """The step's result, or `_DECLINED`. For a prepared step that has no branch yet, its key."""
    result = world.none
    if not writes:  # First, as allocating may run any code.
        made = new_base(world)
        result = (
            new_array(world, held(world.none), world.none, made.address, world.none, world.none)
            if made.address
            else 0
        )
        cpython.Py_DecRef(made.address)
        if result == 0:
            return 0
    else:
        held(result)
    draft, is_known = Draft(stack(Draft.SIZE)), tape.children != world.none
    draft.length = draft.new_count = draft.number_count = draft.offset_count = 0
    _add(draft, step)
    for index in range(count):
        is_known = is_known and _add_operand(world, draft, tape, operands[index], is_prepared)
    if not is_known or draft.length > _KEY_WORDS:
        cpython.Py_DecRef(result)
        return _DECLINED
    key = cpython.PyBytes_FromStringAndSize(draft.key.address, draft.length * WORD)
    edge = EdgeObject(cpython.PyDict_GetItem(tape.children, key) if key else 0)
    if edge.address == 0 or edge.kind != world.tuple_type:
        cpython.Py_DecRef(result)
        if is_prepared or key == 0:
            return key
        cpython.Py_DecRef(key)
        return _DECLINED
    cpython.Py_DecRef(key)
    held(edge.address)
    x = ArrayObject(result)
    _append(world, draft, tape, edge, BaseObject(0 if writes else x.base))
    if not writes:
        x.data, x.root = replace(x.data, held(edge.data)), replace(x.root, held(edge.root))
        x.owner = replace(x.owner, held(edge.owner))
    cpython.Py_DecRef(edge.address)
    return result


@UNIT.function
def record_prepared(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """For `Tape.record`. It takes the tape, the step, whether that writes, and operands."""
    world, operands = shortcut.world, Words(arguments.address + 3 * WORD)
    writes, count = arguments[2] == world.true, (flags & COUNT) - 3
    result = _record(world, TapeObject(arguments[0]), arguments[1], operands, count, writes, True)
    return fall_back(shortcut, arguments, flags, keywords) if result == _DECLINED else result


@native
def _attempt(shortcut: Shortcut, step: int, operands: Words, count: int, writes: bool) -> int:
    """Only a tape that has begun is gone on with here. `defer` does all else."""
    world, recorder, found = shortcut.world, Recorder(shortcut.state), Words(stack(_FEW_WORDS))
    if writes:
        x = ArrayObject(operands[0])
        if x.kind != world.array or x.owner == world.scalar:
            return _DECLINED
        if x.data != world.none and NumPyArray(x.data).flags & WRITEABLE == 0:
            return _DECLINED
    if world.traces.length != 0 or cpython.PyContextVar_Get(recorder.error_state, 0, found) != 0:
        return _DECLINED
    cpython.Py_DecRef(found[0])
    lenient, filters = recorder.lenient, cpython.PyDict_GetItem(recorder.warnings, recorder.filters)
    if found[0] != lenient.state or filters != lenient.filters:
        return _DECLINED
    if cpython.PyObject_RichCompareBool(filters, lenient.rules, cpython.EQUAL) != 1:
        return _DECLINED
    tape = TapeObject(cpython.PyObject_GetAttr(recorder.local, recorder.tape))
    if tape.address == 0:
        return 0
    result = _DECLINED
    if tape.children != world.none:
        is_locked = cpython.PyObject_CallOneArg(recorder.acquire, world.false)
        cpython.Py_DecRef(is_locked)
        if is_locked == world.true:
            result = _record(world, tape, step, operands, count, writes, False)
            cpython.Py_DecRef(cpython.PyObject_CallNoArgs(recorder.release))
    cpython.Py_DecRef(tape.address)
    return result


@UNIT.function
def record_operator(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """Or a ufunc. `function` is a pair of steps: its own, and that for an exponent of 2 or None."""
    world, count, steps = shortcut.world, flags & COUNT, Words(shortcut.function + TUPLE_ITEMS)
    result, operands, step = _DECLINED, Words(stack(_FEW_WORDS)), steps[0]
    if keywords == 0 and count == shortcut.least:
        for index in range(count):
            operands[count - 1 - index if shortcut.options & REFLECTED else index] = arguments[
                index
            ]
        last = operands[count - 1]
        if steps[1] != world.none and last == world.two:
            step, count = steps[1], 1
        elif steps[1] != world.none and (
            kind_of(last) == world.int_type or kind_of(last) == world.float_type
        ):
            step = 0  # It may be another simple exponent.
        writes = shortcut.options & WRITES_FIRST != 0
        result = _attempt(shortcut, step, operands, count, writes) if step else _DECLINED
        if writes and result > 0:
            result = replace(result, held(arguments[0]))
    return fall_back(shortcut, arguments, flags, keywords) if result == _DECLINED else result


@UNIT.function
def record_again(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """It takes a step that gives a result, and the operands."""
    operands, count = Words(arguments.address + WORD), (flags & COUNT) - 1
    result = _attempt(shortcut, arguments[0], operands, count, False)
    return fall_back(shortcut, arguments, flags, keywords) if result == _DECLINED else result


@native
def _is_same_view(world: World, x: ArrayObject, y: ArrayObject) -> bool:
    if y.kind != world.array or y.base != x.base or y.data == world.none or y.owner == world.scalar:
        return False
    ours, theirs = NumPyArray(x.data), NumPyArray(y.data)
    is_same = ours.ndim == theirs.ndim and ours.dtype.number == theirs.dtype.number
    for dim in range(ours.ndim if is_same else 0):
        is_same = (
            is_same
            and ours.shape[dim] == theirs.shape[dim]
            and ours.strides[dim] == theirs.strides[dim]
        )
    is_at_same = ours.data - NumPyArray(x.root).data == theirs.data - NumPyArray(y.root).data
    return is_same and is_at_same and ours.flags & WRITEABLE != 0


@native
def _assignable(world: World, value: int, dtype: DType) -> int:
    """A reference to the operand that `indexing.put` would make of it. 0 if that might warn."""
    kind = kind_of(value)
    if kind == world.array or kind == dtype.scalar_type:
        return held(value)
    is_real = kind == world.float_type or kind == world.float64
    number = Number(value).value if is_real else 0.0
    is_inexact = dtype.number > _LAST_INTEGER_DTYPE
    if kind == world.int_type:
        number = float(cpython.PyLong_AsLongLong(value))
    fits = (kind == world.int_type or (is_real and is_inexact)) and -_HALF_MAX < number < _HALF_MAX
    made = 0
    if fits and cpython.PyErr_Occurred() == 0:
        made = cpython.PyObject_CallOneArg(dtype.scalar_type, value)
    cpython.PyErr_Clear()
    return made


@UNIT.function
def record_assignment(shortcut: Shortcut, arguments: Words, flags: int, keywords: int) -> int:
    """`x[key] = value` for a key of slices."""
    world, x = shortcut.world, ArrayObject(arguments[0])
    is_plain = keywords == 0 and flags & COUNT == 3 and x.kind == world.array
    if not (
        is_plain
        and x.data != world.none
        and x.owner != world.scalar
        and world.job.value != world.true
    ):
        return fall_back(shortcut, arguments, flags, keywords)
    integers = integers_in(world, arguments[1])
    if integers < 0 or integers == NumPyArray(x.data).ndim or world.traces.length != 0:
        return fall_back(shortcut, arguments, flags, keywords)
    if (value := _assignable(world, arguments[2], NumPyArray(x.data).dtype)) == 0:
        return fall_back(shortcut, arguments, flags, keywords)
    root, operands = held(x.root), Words(stack(_FEW_WORDS))
    part = cpython.PyObject_GetItem(x.data, arguments[1])
    operands[0], operands[1] = new_view(world, x, part, root) if part else 0, value
    cpython.Py_DecRef(root)
    if operands[0] == 0:
        result = 0
    elif _is_same_view(world, ArrayObject(operands[0]), ArrayObject(value)):
        result = held(world.none)
    else:
        result = _attempt(shortcut, shortcut.function, operands, 2, True)
    cpython.Py_DecRef(operands[0])
    cpython.Py_DecRef(value)
    return fall_back(shortcut, arguments, flags, keywords) if result == _DECLINED else result
