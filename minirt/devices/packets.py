"""The native side of talking to a running kernel: infeed, outfeed, and calls to the host.

Values travel as packets, which own a dense copy, so either side may leave at any time. A feed's
mutex guards its list and orders its packets' contents; nobody holds it across a wait. A call is
published by its note, and its answer by the `answered` signal.
"""

from minirt.devices import notes
from minirt.devices.cells import Failure
from minirt.devices.heap import align_to_line
from minirt.devices.launch import (
    DeviceState,
    Launch,
    Member,
    Plan,
    current_member,
    is_aborted,
    out_of_memory,
)
from minirt.native import libc
from minirt.native.functions import Library, native
from minirt.native.primitives import fetch_add_acq_rel, fetch_add_relaxed, smaller, zero_bytes
from minirt.native.records import CACHE_LINE, WORD, Atomic, Record, Words, inline
from minirt.native.sites import Operand
from minirt.native.views import View, element_count, pack, unpack, view_dense
from minirt.native.waiting import FOREVER, REACHED, advance, value_of, wait_slowly

HOST_LINK = Library()
"""Compiled only for a program that talks to the host."""

# A kernel that has put this much into its outfeed waits for a reader.
MAX_OUTFEED_BYTES = 256 * 2**20

USES_INFEED, USES_OUTFEED = 1, 2
SEND, RECV, WRONG_INFEED = range(3)


class Packet(Record):
    """A value. Its shape, strides and data follow the record."""

    next: "Packet"
    view: View = inline()
    dtype: int
    nbytes: int
    """Of the whole allocation."""
    sequence: int
    """In an outfeed, the launch that wrote it. In an infeed, the last launch that may read it."""
    tuple_length: int
    """In the first packet of a tuple. Otherwise 0."""
    failure: Failure
    """If set, the packet holds no value, but a reference to why its launch failed."""


class Feed(Record):
    mutex: int = inline(libc.PTHREAD_OBJECT_BYTES, starts_line=True)
    first: Packet
    last: Packet
    added: Atomic
    """A signal: the bytes of all packets that were ever added."""
    delivered: Atomic
    """A signal, for an outfeed: the bytes of those that readers are done with."""


class FeedPair(Record):
    infeed: Feed = inline(starts_line=True)
    outfeed: Feed = inline(starts_line=True)


class Call(Record):
    """What a device asks of the host. Both hold a reference, and the host one to the launch."""

    references: Atomic
    answered: Atomic
    launch: Launch
    position: int
    purpose: int
    channel: int
    packet: Packet


@HOST_LINK.function
def open_feeds(feeds: FeedPair) -> None:
    libc.pthread_mutex_init(feeds.infeed.mutex, 0)
    libc.pthread_mutex_init(feeds.outfeed.mutex, 0)


@native
def _feeds_of(plan: Plan, position: int) -> FeedPair:
    return FeedPair(DeviceState(plan.results.accounts[position]).feeds)


@HOST_LINK.function
def new_packet(shape: Words, ndim: int, itemsize: int, dtype: int) -> Packet:
    """A packet whose data is not filled in, or null."""
    head, nbytes = Packet.SIZE + 2 * WORD * ndim, itemsize
    for dim in range(ndim):
        nbytes *= shape[dim]
    nbytes += head + CACHE_LINE
    packet = Packet(libc.malloc(nbytes))
    if packet.address:
        zero_bytes(packet.address, Packet.SIZE)
        packet.dtype, packet.nbytes, packet.sequence = dtype, nbytes, FOREVER
        lengths = Words(packet.address + Packet.SIZE)
        for dim in range(ndim):
            lengths[dim] = shape[dim]
        packet.view.strides = Words(lengths.address + WORD * ndim)
        view_dense(packet.view, align_to_line(packet.address + head), lengths, ndim, itemsize)
    return packet


@HOST_LINK.function
def free_packets(packet: Packet) -> None:
    while packet.address:
        following = packet.next
        libc.free(packet.address)
        packet = following


@native
def _append(feed: Feed, packet: Packet) -> None:
    """Add a chain of packets. The caller holds the mutex."""
    if feed.first.address:
        feed.last.next = packet
    else:
        feed.first = packet
    added = value_of(feed.added)
    while packet.address:
        added += packet.nbytes
        feed.last = packet
        packet = packet.next
    advance(feed.added, added)


@HOST_LINK.function
def put(feed: Feed, first: Packet) -> None:
    libc.pthread_mutex_lock(feed.mutex)
    _append(feed, first)
    libc.pthread_mutex_unlock(feed.mutex)


@HOST_LINK.function
def take_everything(feed: Feed) -> Packet:
    libc.pthread_mutex_lock(feed.mutex)
    first = feed.first
    feed.first = Packet(0)
    libc.pthread_mutex_unlock(feed.mutex)
    return first


@HOST_LINK.function
def on_failure(launch: Launch, failure: Failure) -> None:
    """Make the waiting infeed stale for later launches, and only then tell outfeed readers.

    Stale packets stay queued, because an earlier launch that is still running may need them.
    """
    plan = launch.plan
    for position in range(plan.size if plan.feeds & USES_INFEED else 0):
        if plan.workers[position] == 0:
            continue
        feed = _feeds_of(plan, position).infeed
        libc.pthread_mutex_lock(feed.mutex)
        packet = feed.first
        while packet.address:
            packet.sequence = smaller(packet.sequence, launch.sequence)
            packet = packet.next
        libc.pthread_mutex_unlock(feed.mutex)
    for position in range(plan.size if plan.feeds & USES_OUTFEED else 0):
        if plan.workers[position] == 0:
            continue
        packet = Packet(notes.allocate_small(Packet.SIZE))
        zero_bytes(packet.address, Packet.SIZE)
        packet.nbytes, packet.sequence, packet.failure = Packet.SIZE, launch.sequence, failure
        fetch_add_relaxed(failure.references, 1)
        put(_feeds_of(plan, position).outfeed, packet)


@native
def _packet_like(member: Member, operand: Operand) -> Packet:
    """An unfilled packet, or null after failing the launch."""
    view = operand.source
    packet = new_packet(view.shape, view.ndim, view.itemsize, operand.dtype)
    if packet.address == 0:
        out_of_memory(member, element_count(view) * view.itemsize)
    return packet


@HOST_LINK.function
def release_call(call: Call) -> None:
    if fetch_add_acq_rel(call.references, -1) == 1:
        free_packets(call.packet)
        libc.free(call.address)


@native
def _call_host(operand: Operand, purpose: int, channel: int, attachment: Packet) -> bool:
    """Wait until the host has answered, or the launch has failed."""
    member = current_member()
    launch = member.launch
    packet = Packet(0) if is_aborted(launch) else _packet_like(member, operand)
    if packet.address == 0:
        free_packets(attachment)
        return False
    if purpose == SEND:
        pack(packet.view.data, operand.source, operand.source.itemsize, 0)
    packet.next = attachment
    call = Call(notes.allocate_small(Call.SIZE))
    call.references.value = 2
    call.answered.value = 0
    call.launch, call.position, call.packet = launch, member.position, packet
    call.purpose, call.channel = purpose, channel
    fetch_add_relaxed(launch.references, 1)
    notes.post(launch.plan.client.mailbox, notes.CALLED, call.address)
    is_answered = wait_slowly(member.waiter, call.answered, 1, FOREVER) == REACHED
    if is_answered and purpose == RECV:
        unpack(operand.target, packet.view.data)
    release_call(call)
    return is_answered


@HOST_LINK.function
def send(operands: Operand, count: int, channel: int) -> bool:
    return _call_host(operands, SEND, channel, Packet(0))


@HOST_LINK.function
def recv(operands: Operand, count: int, channel: int) -> bool:
    return _call_host(operands, RECV, channel, Packet(0))


@native
def _next_infeed(member: Member) -> Packet:
    """Wait for a packet that is not stale. Null if the launch has failed."""
    launch = member.launch
    feed = _feeds_of(launch.plan, member.position).infeed
    while True:
        libc.pthread_mutex_lock(feed.mutex)
        # Read under the mutex, so that a failed launch never takes what was fed after its error.
        packet = Packet(0) if is_aborted(launch) else feed.first
        if packet.address:
            feed.first = packet.next
            packet.next = Packet(0)
        added = value_of(feed.added)
        libc.pthread_mutex_unlock(feed.mutex)
        if packet.address == 0:
            if wait_slowly(member.waiter, feed.added, added + 1, FOREVER) != REACHED:
                return packet
        elif packet.sequence >= launch.sequence:
            return packet
        else:
            free_packets(packet)


@native
def _fits(packet: Packet, operand: Operand) -> bool:
    if packet.dtype != operand.dtype or packet.view.ndim != operand.source.ndim:
        return False
    differing = 0
    for dim in range(packet.view.ndim):
        differing |= packet.view.shape[dim] ^ operand.source.shape[dim]
    return differing == 0


@HOST_LINK.function
def infeed(operands: Operand, count: int) -> bool:
    for index in range(count):
        packet = _next_infeed(current_member())
        if packet.address == 0:
            return False
        if not _fits(packet, operands[index]):
            return _call_host(operands[index], WRONG_INFEED, 0, packet)
        unpack(operands[index].target, packet.view.data)
        free_packets(packet)
    return True


@HOST_LINK.function
def outfeed(operands: Operand, count: int, is_tuple: int) -> bool:
    member = current_member()
    launch = member.launch
    feed = _feeds_of(launch.plan, member.position).outfeed
    backlog = value_of(feed.added) - MAX_OUTFEED_BYTES
    if wait_slowly(member.waiter, feed.delivered, backlog, FOREVER) != REACHED:
        return False
    first = Packet(0)
    for index in range(count):
        operand = operands[count - 1 - index]
        packet = _packet_like(member, operand)
        if packet.address == 0:
            free_packets(first)
            return False
        pack(packet.view.data, operand.source, operand.source.itemsize, 0)
        packet.next, packet.sequence = first, launch.sequence
        first = packet
    first.tuple_length = count if is_tuple else 0
    libc.pthread_mutex_lock(feed.mutex)
    is_running = not is_aborted(launch)  # under the mutex, so that no value follows the failure
    if is_running:
        _append(feed, first)
    libc.pthread_mutex_unlock(feed.mutex)
    if not is_running:
        free_packets(first)
    return is_running
