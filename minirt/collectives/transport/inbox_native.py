"""Each device's queue of messages: many senders, one receiver, and no lock.

The queue always ends in an empty `Message`, on whose signal the receiver waits. A sender exchanges
the tail for a new empty one (acquire-release, which orders the senders), fills the one that it got,
and advances its signal (release). So a short message costs one cache line's trip between cores.
A signal counts how often its message was filled, which lets one be reused without a write to it.
"""

# mypy: disable-error-code=empty-body

from minirt.collectives.communicator_native import SharedHeader, note_leftover, rank_table
from minirt.collectives.ops import BAD_ARGUMENT, NEVER_RECEIVED, RECV_FROM
from minirt.devices.execution.launch_native import Launch, Task, out_of_memory
from minirt.devices.memory.allocator_native import MemoryStats, release_bytes, reserve_bytes
from minirt.native.language.functions import external, native
from minirt.native.language.intrinsics import exchange_acq_rel, store_relaxed
from minirt.native.language.structs import (
    CACHE_LINE,
    I32,
    U8,
    WORD,
    Atomic,
    Struct,
    Words,
    inline,
    new_line,
)
from minirt.native.threads import libc
from minirt.native.threads.wait_native import advance, value_of

SHORT_BYTES = 64
IN_PAYLOAD = 255
"""As a `Message`'s dtype: its data is the address of a `Payload`."""

_SPARES = 3
_MOST_FILLS = 2**30


class Leaf(Struct):
    dtype: int
    elements: int


class Payload(Struct):
    """A message of any size, as it also travels between processes.

    A `Leaf` for each array follows, and then the arrays' data, each in whole words.
    """

    charged: MemoryStats
    nbytes: int
    group_id: int
    tag: int
    source: int
    sender: int
    leaf_count: int


class Message(Struct):
    filled: Atomic = new_line()
    next: "Message"
    group_id: int
    tag: int
    next_filled: I32
    """The value that `next`'s signal reaches when it is filled."""
    source: I32
    """A rank."""
    sender: I32
    """A position."""
    dtype: U8
    elements: U8
    data: Words = inline(SHORT_BYTES)
    later: "Message"
    """The next unmatched message."""
    charged: MemoryStats
    """Null if the message is part of an `Inbox`."""


class Inbox(Struct):
    tail: Atomic = new_line()
    """The address of the empty message, or 0 while that is `first`."""

    # The rest is the owner's alone.
    head: Message = new_line()
    head_filled: int
    oldest_unmatched: Message
    newest_unmatched: Message
    spare_count: I32
    waits: I32
    """Numbers the waits that were shown to the watchdog."""
    spares: Words = inline(_SPARES * WORD)
    first: Message = inline(starts_line=True)


@external
def aligned_alloc(alignment: int, nbytes: int) -> int: ...


@native
def inbox_at(launch: Launch, position: int) -> Inbox:
    return Inbox(launch.shared + SharedHeader.SIZE)[rank_table(launch).local_indices[position]]


@native
def own_inbox(task: Task) -> Inbox:
    inbox = Inbox(task.launch.shared + SharedHeader.SIZE)[task.local_index]
    if inbox.head.address == 0:
        inbox.head, inbox.head_filled = inbox.first, 1
        store_relaxed(SharedHeader(task.launch.shared).has_messages, 1)
    return inbox


@native
def _allocate_charged(task: Task, nbytes: int) -> int:
    """Memory that counts towards the device's limit, or 0 after failing the launch."""
    memory_stats, address = task.allocator.memory_stats, 0
    if reserve_bytes(memory_stats, nbytes):
        address = aligned_alloc(CACHE_LINE, (nbytes + CACHE_LINE - 1) & -CACHE_LINE)
        if address == 0:
            release_bytes(memory_stats, nbytes)
    if address == 0:
        out_of_memory(task, nbytes)
    return address


@native
def new_payload(task: Task, nbytes: int) -> Payload:
    """Null after failing the launch."""
    payload = Payload(_allocate_charged(task, nbytes))
    if payload.address:
        payload.charged, payload.nbytes = task.allocator.memory_stats, nbytes
    return payload


@native
def free_payload(payload: Payload) -> None:
    release_bytes(payload.charged, payload.nbytes)
    libc.free(payload.address)


@native
def leaves_of(payload: Payload) -> Leaf:
    return Leaf(payload.address + Payload.SIZE)


@native
def new_message(task: Task, inbox: Inbox) -> Message:
    """Null after failing the launch."""
    if inbox.spare_count:
        inbox.spare_count -= 1
        return Message(inbox.spares[inbox.spare_count])
    message = Message(_allocate_charged(task, Message.SIZE))
    if message.address:
        message.filled.value, message.charged = 0, task.allocator.memory_stats
    return message


@native
def _free_message(message: Message) -> None:
    if message.charged.address:
        release_bytes(message.charged, Message.SIZE)
        libc.free(message.address)


@native
def recycle(inbox: Inbox, message: Message) -> None:
    """Be done with a message that was received."""
    if message.dtype == IN_PAYLOAD:
        free_payload(Payload(message.data[0]))
    if inbox.spare_count < _SPARES and value_of(message.filled) < _MOST_FILLS:
        inbox.spares[inbox.spare_count] = message.address
        inbox.spare_count += 1
    else:
        _free_message(message)


@native
def point_to_payload(message: Message, payload: Payload) -> None:
    message.group_id, message.tag = payload.group_id, payload.tag
    message.source, message.sender = payload.source, payload.sender
    message.dtype, message.data[0] = IN_PAYLOAD, payload.address


@native
def claim(inbox: Inbox, empty: Message) -> Message:
    """Take the queue's last place, which the caller must fill and `deliver` without waiting."""
    empty_filled = value_of(empty.filled) + 1  # read while no other sender can fill it
    message = Message(exchange_acq_rel(inbox.tail, empty.address) or inbox.first.address)
    message.next, message.next_filled = empty, empty_filled
    return message


@native
def deliver(message: Message) -> None:
    advance(message.filled, value_of(message.filled) + 1)


@native
def has_arrival(inbox: Inbox) -> bool:
    return value_of(inbox.head.filled) >= inbox.head_filled


@native
def take_arrival(inbox: Inbox) -> Message:
    message = inbox.head
    inbox.head, inbox.head_filled = message.next, message.next_filled
    return message


@native
def keep_unmatched(inbox: Inbox, message: Message) -> None:
    message.later = Message(0)
    if inbox.oldest_unmatched.address:
        inbox.newest_unmatched.later = message
    else:
        inbox.oldest_unmatched = message
    inbox.newest_unmatched = message


@native
def remove_unmatched(inbox: Inbox, previous: Message, message: Message) -> None:
    if previous.address:
        previous.later = message.later
    else:
        inbox.oldest_unmatched = message.later
    if message.later.address == 0:
        inbox.newest_unmatched = previous


@native
def close_inbox(task: Task) -> None:
    """Once all local tasks have ended: free the messages. Any that is left is a fault."""
    inbox = own_inbox(task)
    while has_arrival(inbox):
        keep_unmatched(inbox, take_arrival(inbox))
    while (message := inbox.oldest_unmatched).address:
        note_leftover(task, BAD_ARGUMENT + NEVER_RECEIVED, RECV_FROM, message.tag, message.sender)
        inbox.oldest_unmatched = message.later
        recycle(inbox, message)
    for index in range(inbox.spare_count):
        _free_message(Message(inbox.spares[index]))
    _free_message(inbox.head)
