"""Call the inner loop of one of NumPy's ufuncs, where that is all that NumPy would come to.

To find that out takes NumPy longer than it takes to add a thousand numbers. Here all arrays have
one shape, one dtype and one stride each. Results, warnings and errors are NumPy's own. It keeps
the GIL, and so is only for few elements.
"""

from minirt.arrays.objects_native import (
    C_CONTIGUOUS,
    DECLINED,
    SCALAR_VALUE,
    UNIT,
    WRITEABLE,
    DType,
    Number,
    NumPyArray,
    Sequence,
    Slot,
    World,
    copy_element,
    held,
    kind_of,
    replace,
    size_of,
)
from minirt.native import cpython
from minirt.native.language.functions import external, native
from minirt.native.language.intrinsics import stack
from minirt.native.language.structs import I32, U8, WORD, Function, Struct, Words, inline

MOST_ELEMENTS = 2**12
_ALIGNED = 0x100
_WIDEST = 2 * WORD
_TINY = 1e-300
_BOOL, _FLOAT, _COMPLEX = ord("b"), ord("f"), ord("c")


@external
def PyArray_NewFromDescr(
    kind: int, dtype: int, ndim: I32, shape: Words, strides: int, data: int, flags: I32, like: int
) -> int: ...


@external
def PyArray_Pack(dtype: DType, address: int, value: int) -> I32: ...


@external
def PyArray_Scalar(address: int, dtype: DType, base: int) -> int: ...


@external
def PyUFunc_getfperr() -> I32: ...


@external
def PyUFunc_GiveFloatingpointErrors(name: int, errors: I32) -> I32: ...


class _Inner(Function):
    def __call__(self, context: int, data: Words, count: Words, steps: Words, own: int) -> I32: ...


class _CallInfo(Struct):
    """What `numpy_internals.inner_loop` gives."""

    function: _Inner
    context: int
    own: int
    needs_python: U8
    has_no_errors: U8


class Loop(Sequence):
    """An entry of `shortcuts.Loops`."""

    dtype: DType
    result: DType
    call_info: Slot
    """An int64 of NumPy's."""
    name: int
    identity: int


class _Call(Struct):
    count: Words = inline(WORD)
    data: Words = inline(3 * WORD)
    steps: Words = inline(3 * WORD)
    values: int = inline(3 * _WIDEST)
    """Room for each operand that is not an array."""


@native
def _loop_for(world: World, loops: int, dtype: int) -> Loop:
    """Null if there is none. Then there may be an exception."""
    loop = Loop(cpython.PyDict_GetItem(loops, dtype))
    if loop.address == 0:
        loop = Loop(cpython.PyObject_GetItem(loops, dtype))
        cpython.Py_DecRef(loop.address)
    is_found = loop.address != 0 and loop.address != world.none and loop.dtype.address == dtype
    return loop if is_found else Loop(0)


@native
def _set_array(call: _Call, index: int, x: NumPyArray, like: NumPyArray, dtype: DType) -> bool:
    if x.dtype.address != dtype.address or x.ndim != like.ndim or x.flags & _ALIGNED == 0:
        return False
    for dim in range(x.ndim):
        if x.shape[dim] != like.shape[dim]:
            return False
    call.data[index], call.steps[index] = x.data, x.strides[0] if x.ndim == 1 else dtype.size
    is_dense = x.flags & C_CONTIGUOUS != 0
    return (x.ndim == 1 or is_dense) and call.steps[index] > 0


@native
def _set_number(world: World, call: _Call, index: int, value: int, dtype: DType) -> bool:
    """False unless it leaves the result's dtype to the arrays."""
    kind, address = kind_of(value), call.values + index * _WIDEST
    call.data[index], call.steps[index] = address, 0
    if kind == dtype.scalar_type or (kind == world.float_type and dtype.address == world.double):
        copy_element(address, value + SCALAR_VALUE, dtype.size)
        return True
    is_inexact = dtype.letter == _FLOAT or dtype.letter == _COMPLEX
    is_weak = (
        dtype.letter != _BOOL if kind == world.int_type else kind == world.float_type and is_inexact
    )
    if is_weak and PyArray_Pack(dtype, address, value) < 0:
        cpython.PyErr_Clear()
        return False
    return is_weak


@native
def _overlaps(call: _Call, index: int, out: int, size: int) -> bool:
    """Whether the loop could write an operand's element before it reads it."""
    ours, theirs, last = call.data[out], call.data[index], call.count[0] - 1
    if ours == theirs and call.steps[out] == call.steps[index]:
        return False
    is_before = ours + last * call.steps[out] + size <= theirs
    return not (is_before or theirs + last * call.steps[index] + size <= ours)


@native
def _run(loop: Loop, call: _Call) -> bool:
    """False with an exception."""
    info = _CallInfo(loop.call_info.value)
    PyUFunc_getfperr()  # It clears them.
    status = info.function(info.context, call.data, call.count, call.steps, info.own)
    errors = 0 if info.has_no_errors else PyUFunc_getfperr()
    if status < 0 or cpython.PyErr_Occurred() != 0:
        return False
    name = cpython.PyBytes_AsString(loop.name) if errors else 0
    return errors == 0 or PyUFunc_GiveFloatingpointErrors(name, errors) == 0


@UNIT.function
def apply_loop(world: World, loops: int, given: Words, count: int, out: NumPyArray) -> int:
    """A ufunc of `count` operands, into `out` unless that is null. Or `DECLINED`, or 0."""
    like = NumPyArray(given[0] if kind_of(given[0]) == world.ndarray else given[count - 1])
    has_array = like.kind == world.ndarray
    if has_array:
        if like.ndim == 0 or size_of(like) == 0:
            return DECLINED
    elif out.address != 0 or (like.kind != world.float64 and like.kind != world.float_type):
        return DECLINED
    loop = _loop_for(world, loops, like.dtype.address if has_array else world.double)
    if loop.address == 0:
        return 0 if cpython.PyErr_Occurred() else DECLINED
    call = _Call(stack(_Call.SIZE))
    call.count[0] = size_of(like) if has_array else 1
    call.data[count], call.steps[count] = call.values + count * _WIDEST, loop.result.size
    if out.address:
        is_usable = out.kind == world.ndarray and out.flags & WRITEABLE != 0
        if not (is_usable and _set_array(call, count, out, like, loop.result)):
            return DECLINED
    size = max(loop.dtype.size, loop.result.size)
    for index in range(count):
        x = NumPyArray(given[index])
        if x.kind == world.ndarray:
            is_usable = _set_array(call, index, x, like, loop.dtype)
            if not is_usable or (out.address != 0 and _overlaps(call, index, count, size)):
                return DECLINED
    for index in range(count):  # Last, as a conversion may warn, and NumPy would do so again.
        is_number = kind_of(given[index]) != world.ndarray
        if is_number and not _set_number(world, call, index, given[index], loop.dtype):
            return DECLINED
    if not has_array:
        return PyArray_Scalar(call.data[count], loop.result, 0) if _run(loop, call) else 0
    if out.address:
        held(out.address)
    else:
        dtype = held(loop.result.address)
        out = NumPyArray(PyArray_NewFromDescr(like.kind, dtype, like.ndim, like.shape, 0, 0, 0, 0))
        if out.address == 0:
            return 0
        call.data[count] = out.data
    return out.address if _run(loop, call) else replace(out.address, 0)


@UNIT.function
def reduce_by_loop(world: World, loops: int, x: NumPyArray, averages: bool) -> int:
    """All the elements, in NumPy's order. Or `DECLINED`, or 0. Only float64s are averaged."""
    if x.kind != world.ndarray or x.ndim == 0 or size_of(x) < 2:
        return DECLINED
    if averages and x.dtype.address != world.double:
        return DECLINED
    loop, call = _loop_for(world, loops, x.dtype.address), _Call(stack(_Call.SIZE))
    if loop.address == 0 or not _set_array(call, 1, x, x, loop.dtype):
        return 0 if cpython.PyErr_Occurred() else DECLINED
    call.data[0] = call.data[2] = call.values
    call.steps[0], call.steps[2], call.count[0] = 0, 0, size_of(x)
    if loop.identity == world.none:
        copy_element(call.values, x.data, loop.dtype.size)
        call.data[1] += call.steps[1]
        call.count[0] -= 1
    else:
        copy_element(call.values, loop.identity + SCALAR_VALUE, loop.dtype.size)
    if not _run(loop, call):
        return 0
    if averages:
        total = Number(call.values - SCALAR_VALUE)
        if total.value != 0.0 and total.value > -_TINY and total.value < _TINY:
            return DECLINED  # NumPy may have to report an underflow.
        total.value /= float(size_of(x))
    return PyArray_Scalar(call.values, loop.dtype, 0)
