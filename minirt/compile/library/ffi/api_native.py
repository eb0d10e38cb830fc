"""The runtime's side of XLA's FFI, whose layouts are those of jaxlib's `xla/ffi/api/c_api.h`.

A handler gets a call frame, and through it a table of functions with which it makes errors and
asks about its call. Each of them takes one struct, which starts with its size and an extension.
"""

import functools

from minirt.devices.execution.launch_native import Task
from minirt.devices.execution.slots_native import Slot, reserve
from minirt.errors import StatusCode
from minirt.native.language.functions import CompilationUnit, external, native
from minirt.native.language.intrinsics import (
    compare_exchange_acq_rel,
    copy_bytes,
    load_acquire,
    stack,
    store_release,
)
from minirt.native.language.structs import I32, WORD, Arena, Atomic, Function, Struct, Words, inline
from minirt.native.threads import libc

VERSION = (0, 6)
_INSTANTIATE, EXECUTE = 0, 3

_UNIT = CompilationUnit()


@external
def strlen(text: int) -> int: ...


@external
def posix_memalign(result: Words, alignment: int, nbytes: int) -> I32: ...


class Error(Struct):
    """Its message and a zero byte follow it, in one `malloc`. Null means success."""

    status: int
    """The code as an `absl::Status` without a message, for which jaxlib's own handlers take it."""
    code: int
    size: int


class Future(Struct):
    mutex: int = inline(libc.PTHREAD_OBJECT_BYTES)
    condition: int = inline(libc.PTHREAD_OBJECT_BYTES)
    is_set: int
    error: Error


class Handler(Function):
    def __call__(self, frame: "CallFrame") -> Error: ...


class Site(Struct):
    """One call in a loaded program."""

    api: int
    execute: Handler
    instantiate: Handler
    """Null if the handler has no state."""
    mutex: int = inline(libc.PTHREAD_OBJECT_BYTES)
    is_instantiated: Atomic
    """Released after the next two are written."""
    state: int
    state_type: int


class Context(Struct):
    """One device's run of a site, in one call of the handler or in several at once."""

    site: Site
    task: Task
    """Null outside a launch."""
    replica_count: int
    partition_count: int
    user_data: int
    error: Atomic
    """The first `Error`."""


class _Arguments(Struct):
    struct_size: int
    extension_start: int


class CallFrame(_Arguments):
    api: int
    context: Context
    stage: int
    lists: int = inline(16 * WORD)
    """The operands, the results and the attributes."""
    future: Future


class _NewError(_Arguments):
    message: int
    code: I32


class _AboutError(_Arguments):
    error: Error
    message: int
    code: I32
    """Callers before version 0.6 do not have this field."""


class _AboutFuture(_Arguments):
    future: Future
    error: Error


class _Query(_Arguments):
    """Its other fields are `words`, or 32-bit numbers from `first` on."""

    context: Context
    words: Words = inline(3 * WORD)


class _DeviceQuery(_Arguments):
    context: Context
    first: I32
    partition: I32
    replica_count: I32
    partition_count: I32


class _Work(Function):
    def __call__(self, data: int) -> None: ...


@native
def _new_error(code: int, message: int, size: int) -> Error:
    error = Error(libc.calloc(1, Error.SIZE + size + 1))
    if error.address == 0:
        abort()  # as XLA does: null would say that the handler has succeeded
    error.status, error.code, error.size = 4 * code + 1, code, size
    copy_bytes(error.address + Error.SIZE, message, size)
    return error


@external
def abort() -> None: ...


@native
def _refuse(code: int) -> Error:
    return _new_error(code, 0, 0)


@_UNIT.function
def _create_error(args: _NewError) -> Error:
    return _new_error(args.code, args.message, strlen(args.message) if args.message else 0)


@_UNIT.function
def _describe_error(args: _AboutError) -> None:
    args.message = args.error.address + Error.SIZE
    if args.struct_size > 4 * WORD:
        args.code = args.error.code


@_UNIT.function
def _destroy_error(args: _AboutError) -> None:
    libc.free(args.error.address)


@_UNIT.function
def _unimplemented() -> Error:
    return _refuse(StatusCode.UNIMPLEMENTED)


@_UNIT.function
def _get_user_data(args: _Query) -> Error:
    args.words[1] = args.context.user_data
    return Error(0) if args.context.user_data else _refuse(StatusCode.NOT_FOUND)


@_UNIT.function
def _set_state(args: _Query) -> Error:
    site = args.context.site
    if site.state:
        return _refuse(StatusCode.FAILED_PRECONDITION)
    site.state_type, site.state = Words(args.words[1])[0], args.words[2]
    return Error(0)


@_UNIT.function
def _get_state(args: _Query) -> Error:
    site = args.context.site
    if site.state == 0 or site.state_type != Words(args.words[1])[0]:
        return _refuse(StatusCode.NOT_FOUND)
    args.words[2] = site.state
    return Error(0)


@_UNIT.function
def _allocate(args: _Query) -> Error:
    data = Words(stack(WORD))
    if posix_memalign(data, max(args.words[1], WORD), max(args.words[0], 1)):
        return _refuse(StatusCode.RESOURCE_EXHAUSTED)
    args.words[2] = data[0]
    return Error(0)


@_UNIT.function
def _free(args: _Query) -> Error:
    libc.free(args.words[1])
    return Error(0)


@_UNIT.function
def _schedule(args: _Query) -> Error:
    """The thread pool is the caller itself, since that may go on to wait for the work."""
    _Work(args.words[0])(args.words[1])
    return Error(0)


@_UNIT.function
def _count_threads(args: _Query) -> Error:
    Words(args.words[0])[0] = 1
    return Error(0)


@_UNIT.function
def _create_future(args: _AboutFuture) -> Error:
    future = Future(libc.calloc(1, Future.SIZE))
    if future.address == 0:
        return _refuse(StatusCode.RESOURCE_EXHAUSTED)
    libc.pthread_mutex_init(future.mutex, 0)
    libc.pthread_cond_init(future.condition, 0)
    args.future = future
    return Error(0)


@native
def _complete(future: Future, error: Error) -> Error:
    libc.pthread_mutex_lock(future.mutex)
    future.is_set, future.error = 1, error
    libc.pthread_cond_broadcast(future.condition)
    libc.pthread_mutex_unlock(future.mutex)
    return Error(0)


@_UNIT.function
def _set_available(args: _AboutFuture) -> Error:
    return _complete(args.future, Error(0))


@_UNIT.function
def _set_error(args: _AboutFuture) -> Error:
    return _complete(args.future, args.error)


@_UNIT.function
def _get_run_id(args: _Query) -> Error:
    task = args.context.task
    args.words[0] = task.launch.launch_id if task.address else 0
    return Error(0)


@_UNIT.function
def _get_device_ordinal(args: _DeviceQuery) -> Error:
    task = args.context.task
    args.first = task.local_index if task.address else 0
    return Error(0)


@_UNIT.function
def _find_nothing(args: _Query) -> Error:
    args.words[1] = 0
    return Error(0)


@_UNIT.function
def _get_logical_device(args: _DeviceQuery) -> Error:
    context = args.context
    position = context.task.position if context.task.address else 0
    args.replica_count, args.partition_count = context.replica_count, context.partition_count
    args.first = position // context.partition_count
    args.partition = position % context.partition_count
    return Error(0)


@native
def _call(handler: Handler, frame: CallFrame, stage: int) -> Error:
    """Returns when the handler is done, even if it finishes on a thread of its own."""
    frame.stage, frame.future = stage, Future(0)
    error = handler(frame)
    future = frame.future
    if future.address:
        libc.pthread_mutex_lock(future.mutex)
        while future.is_set == 0:
            libc.pthread_cond_wait(future.condition, future.mutex)
        libc.pthread_mutex_unlock(future.mutex)
        error = future.error
        libc.free(future.address)
    return error


@_UNIT.function
def prepare_site(site: Site) -> None:
    libc.pthread_mutex_init(site.mutex, 0)


@_UNIT.blocking
def invoke(frame: CallFrame) -> None:
    """Run the handler, after making its state if no call has yet."""
    site, error = frame.context.site, Error(0)
    frame.api = site.api
    if site.instantiate.address != 0 and load_acquire(site.is_instantiated) == 0:
        libc.pthread_mutex_lock(site.mutex)
        if load_acquire(site.is_instantiated) == 0:
            error = _call(site.instantiate, frame, _INSTANTIATE)
            store_release(site.is_instantiated, int(error.address == 0))
        libc.pthread_mutex_unlock(site.mutex)
    if error.address == 0:
        error = _call(site.execute, frame, EXECUTE)
    if error.address != 0 and not compare_exchange_acq_rel(frame.context.error, 0, error.address):
        libc.free(error.address)


@_UNIT.function
def keep_error(task: Task, slot: Slot, error: Error) -> int:
    """Move the error into memory that the launch frees. Gives 0 if there is none."""
    kept = reserve(task, slot, Error.SIZE + error.size)
    if kept:
        copy_bytes(kept, error.address, Error.SIZE + error.size)
    libc.free(error.address)
    return kept


@_UNIT.function
def free_error(error: Error) -> None:
    libc.free(error.address)


_arena = Arena()


@functools.cache
def api() -> int:
    """The address of an `XLA_FFI_Api`."""
    functions = (
        *(_create_error, _describe_error, _destroy_error),
        *(_unimplemented,) * 3,  # registering a handler, a GPU's stream, and registering a type
        *(_get_user_data, _set_state, _get_state, _allocate, _free, _schedule, _count_threads),
        *(_create_future, _set_available, _set_error, _get_run_id, _get_device_ordinal),
        _find_nothing,  # extensions
        _unimplemented,  # custom options
        _get_logical_device,
    )
    major, minor = VERSION
    rest = [0, 3 * WORD, 0, major | minor << 32, 0, *(each.address for each in functions)]
    return _arena.words([WORD * (1 + len(rest)), *rest]).address
