"""How native code asks a Python thread to do what needs the GIL.

A message goes to a *host queue*, a stack in a signal. A device uses its client's, which the service
thread reads. A handle's destructor holds the GIL already, so it reads a queue of its own.
"""

from minirt.native import cpython
from minirt.native.language.functions import CORE, native
from minirt.native.language.structs import Atomic, Function, Struct
from minirt.native.threads import libc
from minirt.native.threads.process_state_native import process
from minirt.native.threads.wait_native import push, take_all, wait_plainly

FAILED = 0
"""The subject is a `Failure` that needs its exception."""
READY = 1
"""The subject is the Python listener of an event that has become ready."""
RELEASED = 2
"""The subject is a Python object that native code no longer needs."""
STALLED = 3
"""The subject is a launch in which a task has waited long."""
CALLED = 4
"""The subject is a `CallbackRequest`."""
SHUT_DOWN = 5
NOTIFY = 6
"""In an event's listeners only. The subject is a `Notify`, to call with the message itself."""


class HostMessage(Struct):
    next: "HostMessage"
    kind: int
    subject: int


class Notify(Function):
    """Runs on the thread that makes an event ready, which may be a device. It must not wait."""

    def __call__(self, message: HostMessage) -> None: ...


@native
def allocate_small(nbytes: int) -> int:
    """Memory for a struct that reports trouble, and so has no way to report its own."""
    address = libc.malloc(nbytes)
    while address == 0:
        libc.sched_yield()
        address = libc.malloc(nbytes)
    return address


@native
def new_message(kind: int, subject: int) -> HostMessage:
    message = HostMessage(allocate_small(HostMessage.SIZE))
    message.kind = kind
    message.subject = subject
    return message


@CORE.function
def post(host_queue: Atomic, kind: int, subject: int) -> None:
    push(host_queue, new_message(kind, subject).address)


@CORE.blocking
def receive(host_queue: Atomic, timeout: int) -> HostMessage:
    """The waiting messages, oldest first, or null after `timeout`."""
    wait_plainly(host_queue, 1, timeout)
    return HostMessage(take_all(host_queue))


@native
def gil_queue() -> Atomic:
    """For the RELEASED messages of code that has the GIL, and then calls the next function."""
    return process().gil_queue


@CORE.function
def release_python_objects() -> None:
    """This can run any Python code, other destructors included."""
    message = HostMessage(take_all(gil_queue()) if gil_queue().value else 0)
    while message.address:
        following, subject = message.next, message.subject
        libc.free(message.address)
        cpython.Py_DecRef(subject)
        message = following


@CORE.function
def release_python_object(address: int) -> None:
    cpython.Py_DecRef(address)


@CORE.function
def free_record(address: int) -> None:
    libc.free(address)


def consume(first: int) -> list[tuple[int, int]]:
    """Free a chain of messages, and return their kinds and subjects."""
    found = []
    while first:
        message = HostMessage(first)
        found.append((message.kind, message.subject))
        first = message.next.address
        free_record(message.address)
    return found
