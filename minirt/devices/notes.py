"""Notes: how native code asks a Python thread to do what needs the GIL.

A note goes to an *outbox*, a stack in a signal. For a device that is its client's mailbox, which
the service thread reads. A host call uses a stack of its own and returns the notes to its caller.
"""

from minirt.native import libc
from minirt.native.functions import CORE, native
from minirt.native.records import Atomic, Record
from minirt.native.waiting import push, take_all, wait_plainly

FAILED, FORGOTTEN, SETTLED, UNPINNED, STALLED, CALLED, SHUT_DOWN = range(7)


class Note(Record):
    next: "Note"
    kind: int
    subject: int


@native
def allocate_small(nbytes: int) -> int:
    """Memory for a record that reports trouble, and so has no way to report its own."""
    address = libc.malloc(nbytes)
    while address == 0:
        libc.sched_yield()
        address = libc.malloc(nbytes)
    return address


@CORE.function
def post(outbox: Atomic, kind: int, subject: int) -> None:
    note = Note(allocate_small(Note.SIZE))
    note.kind = kind
    note.subject = subject
    push(outbox, note.address)


@CORE.blocking
def receive(mailbox: Atomic, timeout: int) -> Note:
    """The waiting notes, oldest first, or null after `timeout`."""
    wait_plainly(mailbox, 1, timeout)
    return Note(take_all(mailbox))


@CORE.function
def free_record(address: int) -> None:
    libc.free(address)


def consume(first: int) -> list[tuple[int, int]]:
    """Free a chain of notes, and return their kinds and subjects."""
    found = []
    while first:
        note = Note(first)
        found.append((note.kind, note.subject))
        first = note.next.address
        free_record(note.address)
    return found
