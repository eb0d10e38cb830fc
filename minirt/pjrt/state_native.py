"""What the native slots share: the plugin's state, its errors, and how a slot is declared."""

import enum
from collections.abc import Callable
from typing import TypeVar

from minirt.devices.memory.storage_native import Event
from minirt.native import cpython
from minirt.native.language.functions import CompilationUnit, NativeFunction, native
from minirt.native.language.intrinsics import ProcessWide
from minirt.native.language.structs import I32, Atomic, Field, Function, Struct, Words, inline
from minirt.native.threads import libc
from minirt.pjrt import abi

_Args = TypeVar("_Args", bound=abi.Extensible)

PJRT = CompilationUnit()


class Error(Struct):
    """`PJRT_Error`. Its message follows it in one `malloc`, and null means success."""

    vtable: int
    code: I32
    size: int


NATIVE_SLOTS: dict[str, NativeFunction[..., Error]] = {}


class Upcall(enum.IntEnum):
    """What native code leaves to Python, with the two arguments of each."""

    REFUSE = 0
    """A `Refusal`, and a number for its message."""
    AWAIT = 1
    """An event to wait for, and whether a call that has donated waits. Gives the event's error."""
    AWAIT_ROOM = 2
    """A plan, and its `Submission` that was refused: wait for a while, or lift the limit."""
    LOAD_ON_SIDE_STREAM = 3
    """An executable, and two words to write: its plan for a launch that follows a callback, and the
    address of `Claim.is_launching`."""
    ATTACH_CALLBACKS = 4
    """An executable, and two words: its launch that is about to be queued, and its user data."""


class Refusal(enum.IntEnum):
    SHORT_STRUCT = 0
    NO_MEMORY = 1
    DELETED_BUFFER = 2
    DELETED_EXECUTABLE = 3
    ELEMENT_TYPE = 4
    RANK = 5
    NO_DESTINATION = 6
    WRONG_COUNTS = 7
    WRONG_ARGUMENT = 8
    NOT_REFERENCED = 9


class Chore(enum.IntEnum):
    """What the plugin's own thread does for threads that must not take the GIL."""

    REPORT_FAILURE = 0
    FORGET_HANDLE = 1


class UpcallFunction(Function):
    def __call__(self, upcall: int, first: int, second: int) -> Error: ...


class PluginState(Struct):
    mutex: int = inline(libc.PTHREAD_OBJECT_BYTES)
    """Guards each buffer's storage and external references. It is never held across a wait."""
    upcall: UpcallFunction
    last_resort: Error
    """The error for when no other can be made. It is never freed."""
    error_vtable: int
    chores: Atomic
    host_queue: int
    """The address of the client's."""
    float_environment: int = inline(libc.FENV_BYTES)
    """That of the thread that made the plugin."""
    item_sizes: Words
    """By element type, with 0 for those that devices cannot hold."""
    layout_texts: Words
    """By rank: an address and a length."""
    no_deleter: int
    placeholder: int = inline(16)
    """A host array at this address makes a buffer whose storage is empty, and replaced later."""
    ready: Event = inline(starts_line=True)
    """An event that has succeeded, and that keeps a reference to itself."""
    deleted: Event = inline(starts_line=True)
    """Like `ready`, but it has failed: the event of every deleted buffer."""


@ProcessWide
def state() -> PluginState: ...


@PJRT.function
def initialize() -> None:
    libc.pthread_mutex_init(state().mutex, 0)
    libc.fegetenv(state().float_environment)


@native
def call_python(upcall: int, first: int, second: int) -> Error:
    if cpython.Py_IsInitialized() == 0:  # the process is exiting
        return state().last_resort
    return state().upcall(upcall, first, second)


@native
def refuse(refusal: int, detail: int) -> Error:
    return call_python(Upcall.REFUSE, refusal, detail)


def native_slot(*names: str) -> Callable[[Callable[[_Args], Error]], None]:
    """Make a function the slot of these names, behind a check of its struct's size."""

    def declare(source: Callable[[_Args], Error]) -> None:
        kind = source.__annotations__["args"]
        body, least = native(source), abi.least_size(kind)

        def checked(args: abi.Extensible) -> Error:
            if args.struct_size < least:
                return refuse(Refusal.SHORT_STRUCT, args.struct_size)
            return body(kind(args.address))

        NATIVE_SLOTS.update(dict.fromkeys(names, NativeFunction(checked, PJRT, variant=names[0])))

    return declare


def field_slot(name: str, query: type[abi.HandleArgs], field: Field) -> None:
    """Make the slot of this name answer with a word of the struct that its handle points to."""
    offset = field.offset

    @native_slot(name)
    def answer(args: query) -> Error:  # type: ignore[valid-type]
        args.answer = Words(args.handle + offset)[0]  # type: ignore[attr-defined]
        return Error(0)


@PJRT.function
def allocate_error(size: int) -> Error:
    return Error(libc.malloc(Error.SIZE + size))


@PJRT.function
def destroy_error(error: Error) -> None:
    if error.address != state().last_resort.address:
        libc.free(error.address)


@PJRT.function
def error_message(error: Error, text: Words, size: Words) -> None:
    text[0], size[0] = error.address + Error.SIZE, error.size


@PJRT.function
def error_code(error: Error) -> int:
    return error.code


@PJRT.function
def do_nothing() -> Error:
    """For a deleter or a slot that has nothing to do, whatever its arguments."""
    return Error(0)


NATIVE_SLOTS.update(
    dict.fromkeys(
        # The client and its topology last as long as the process, and a layout is just a number.
        ("Client_Destroy", "TopologyDescription_Destroy", "Layouts_MemoryLayout_Destroy"),
        do_nothing,
    ),
    Client_UpdateGlobalProcessInfo=do_nothing,  # a job notices a lost process by itself
    Error_ForEachPayload=do_nothing,
    Plugin_Initialize=do_nothing,
)


@native_slot("Error_Destroy")
def _error_destroy(args: abi.HandleArgs) -> Error:
    destroy_error(Error(args.handle))
    return Error(0)


@native_slot("Error_Message")
def _error_message(args: abi.ArrayQuery) -> Error:
    args.items, args.count = args.handle + Error.SIZE, Error(args.handle).size
    return Error(0)


@native_slot("Error_GetCode")
def _error_get_code(args: abi.IntQuery) -> Error:
    args.answer = Error(args.handle).code
    return Error(0)
