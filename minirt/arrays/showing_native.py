"""An array's memory for code that minirt cannot see: as NumPy's array, or as a buffer.

Whatever is on that memory refers to the base's token, by which `Base.is_shown` counts them.
"""

from minirt.arrays.auto_shard import LARGE
from minirt.arrays.objects_native import (
    DECLINED,
    UNIT,
    WRITEABLE,
    ArrayObject,
    BaseObject,
    NumPyArray,
    Object,
    Raised,
    Slot,
    World,
    calling_site,
    drop,
    held,
    is_storable,
    kind_of,
    replace,
    size_of,
    the_world,
)
from minirt.native import cpython
from minirt.native.cpython import BufferView
from minirt.native.language.functions import external, native
from minirt.native.language.intrinsics import stack, zero_bytes
from minirt.native.language.structs import I32, WORD, Words

_ANY_BUFFER, _WRITABLE = 0x11C, 0x1
"""`PyBUF_FULL_RO`, with which NumPy and `memoryview` ask, and `PyBUF_WRITABLE`."""
_PAIR = 2 * WORD


@external
def PyArray_View(array: int, dtype: int, kind: int) -> int: ...


@native
def _token(world: World, x: ArrayObject) -> int:
    """A reference to it. `DECLINED`, or 0 if there is no memory. Nothing here runs other code."""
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
    return held(token)


@UNIT.function
def shown(world: World, x: ArrayObject) -> int:
    """As `View._show`: a NumPy view whose base is the token. Or `DECLINED`, or 0."""
    if (token := _token(world, x)) <= 0:
        return token
    view = NumPyArray(PyArray_View(x.data, 0, 0))
    if view.address == 0:
        return replace(token, 0)
    view.base = replace(view.base, token)
    return view.address


@native
def _describe(world: World, view: BufferView, data: NumPyArray, owner: int) -> None:
    """It takes over the reference to `owner`. `data` must live as long as the buffer."""
    view.data, view.owner, view.item_size = data.data, owner, data.dtype.size
    view.nbytes, view.is_read_only = (
        size_of(data) * view.item_size,
        int(data.flags & WRITEABLE == 0),
    )
    view.ndim, view.shape, view.strides = data.ndim, data.shape, data.strides
    view.format, view.suboffsets = world.formats[data.dtype.number], 0


@native
def _lend_at_once(world: World, x: ArrayObject, view: BufferView) -> int:
    """The buffer's owner, for an array that NumPy has worked on. Or `DECLINED`, or 0."""
    if x.kind != world.array or world.traces.length != 0 or x.data == 0 or x.data == world.none:
        return DECLINED
    if x.owner == world.scalar:
        copy = NumPyArray(cpython.PyObject_CallOneArg(world.asarray, x.data))
        if copy.address != 0 and not is_storable(copy):
            return replace(copy.address, DECLINED)
        if copy.address:
            _describe(world, view, copy, copy.address)
        return copy.address
    token = _token(world, x) if is_storable(NumPyArray(x.data)) else DECLINED
    if token > 0:
        _describe(world, view, NumPyArray(x.data), token)
        view.internal = held(x.data)
    return token


@native
def _forget(raised: Raised) -> None:
    kind, value, traceback = raised.kind, raised.value, raised.traceback
    zero_bytes(raised.address, Raised.SIZE)  # First, as a finalizer may ask for a buffer.
    drop(kind)
    drop(value)
    drop(traceback)


@native
def _remember_error(world: World) -> None:
    """The exception stays set."""
    raised = Words(stack(Raised.SIZE))
    cpython.PyErr_Fetch(raised.address, raised.address + WORD, raised.address + _PAIR)
    _forget(world.unreported)
    for index in range(3):
        Words(world.unreported.address)[index] = held(raised[index]) if raised[index] else 0
    world.unreported.site = calling_site()
    cpython.PyErr_Restore(raised[0], raised[1], raised[2])


@native
def raises_unreported(world: World) -> bool:
    """For `__array__`: set the exception that NumPy has just dropped, if there is one."""
    raised = world.unreported
    if raised.kind == 0 or raised.site != calling_site():
        return False
    cpython.PyErr_Restore(raised.kind, raised.value, raised.traceback)
    zero_bytes(raised.address, Raised.SIZE)
    return True


@UNIT.function
def get_buffer(x: ArrayObject, view: BufferView, flags: I32) -> I32:
    """`bf_getbuffer` of `Array`.

    NumPy asks for a buffer before it calls `__array__`, and drops any exception. One that would
    not be raised a second time, such as Ctrl-C's, is therefore kept for that call.
    """
    world, view.owner = the_world(), 0
    if world.unreported.kind:
        _forget(world.unreported)
    if flags == _ANY_BUFFER and (owner := _lend_at_once(world, x, view)) != DECLINED:
        return 0 if owner else -1
    given = Words(stack(_PAIR))
    given[0], given[1] = x.address, world.true if flags & _WRITABLE else world.false
    if (lent := cpython.PyObject_Vectorcall(world.lend, given, 2, 0)) == 0:
        if flags == _ANY_BUFFER:
            _remember_error(world)
        return -1
    status = -1
    if kind_of(lent) == world.ndarray:
        status = cpython.PyObject_GetBuffer(lent, view, flags)
    else:
        cpython.PyErr_SetObject(world.buffer_error, lent)
    drop(lent)
    return status


@UNIT.function
def release_buffer(owner: int, view: BufferView) -> None:
    """`bf_releasebuffer` of a token. That `Array` has it too tells NumPy to keep what it gets."""
    drop(view.internal)


@UNIT.function
def token_buffer(token: Slot, view: BufferView, flags: I32) -> I32:
    """NumPy asks for this before it makes an array writable again, as libraries have it do."""
    return cpython.PyObject_GetBuffer(token.value, view, flags)


@UNIT.function
def destroy_token(token: Slot) -> None:
    kind = token.kind
    drop(token.value)
    cpython.PyObject_Free(token.address)
    drop(kind)
