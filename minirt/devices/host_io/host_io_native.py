"""The native side of talking to a running kernel: infeed, outfeed, and calls to the host.

Values travel as feed items, which own a dense copy, so either side may leave at any time. A feed's
mutex guards its list and orders its feed items' contents; nobody holds it across a wait. A call is
published by its host message, and its answer by the `answered` signal.
"""

from minirt.devices.execution.launch_native import (
    DeviceState,
    Launch,
    LaunchPlan,
    Task,
    current_task,
    is_aborted,
    out_of_memory,
)
from minirt.devices.execution.recording_native import wait_for_host
from minirt.devices.memory import host_messages_native as host_messages
from minirt.devices.memory.allocator_native import align_to_line
from minirt.devices.memory.storage_native import Failure, release_failure
from minirt.native.language.functions import CompilationUnit, native
from minirt.native.language.intrinsics import (
    fetch_add_acq_rel,
    fetch_add_relaxed,
    stack,
    zero_bytes,
)
from minirt.native.language.structs import CACHE_LINE, WORD, Atomic, Struct, Words, inline
from minirt.native.operand_native import Operand
from minirt.native.strided_native import (
    SAME_DTYPE,
    StridedArray,
    byte_count,
    pack,
    unpack,
    view_dense,
)
from minirt.native.threads import libc
from minirt.native.threads.wait_native import FOREVER, advance, value_of

HOST_LINK = CompilationUnit()
"""Compiled only for a program that talks to the host."""

# A kernel that has put this much into its outfeed waits for a reader.
MAX_OUTFEED_BYTES = 256 * 2**20

USES_INFEED, USES_OUTFEED = 1, 2
SEND, RECV, WRONG_INFEED = range(3)


class FeedItem(Struct):
    """A value. Its shape, strides and data follow the struct."""

    next: "FeedItem"
    view: StridedArray = inline()
    dtype: int
    nbytes: int
    """Of the whole allocation."""
    sequence: int
    """In an outfeed, the launch that wrote it. In an infeed, the last launch that may read it."""
    tuple_length: int
    """In the first feed item of a tuple. Otherwise 0."""
    failure: Failure
    """If set, the feed item holds no value, but a reference to why its launch failed."""


class Feed(Struct):
    mutex: int = inline(libc.PTHREAD_OBJECT_BYTES, starts_line=True)
    first: FeedItem
    last: FeedItem
    added: Atomic
    """A signal: the bytes of all feed items that were ever added."""
    delivered: Atomic
    """A signal, for an outfeed: the bytes of those that readers are done with."""


class FeedPair(Struct):
    infeed: Feed = inline(starts_line=True)
    outfeed: Feed = inline(starts_line=True)


class ItemReference(Struct):
    """A handle on a chain of items."""

    item: FeedItem
    feed: Feed
    """Null, or the outfeed that they came from, whose writers may be waiting for room."""


class CallbackRequest(Struct):
    """What a device asks of the host. Both hold a reference, and the host one to the launch."""

    references: Atomic
    answered: Atomic
    launch: Launch
    position: int
    purpose: int
    channel: int
    item: FeedItem


@HOST_LINK.function
def open_feeds(feeds: FeedPair) -> None:
    libc.pthread_mutex_init(feeds.infeed.mutex, 0)
    libc.pthread_mutex_init(feeds.outfeed.mutex, 0)


@native
def _feeds_of(plan: LaunchPlan, position: int) -> FeedPair:
    return FeedPair(DeviceState(plan.results.memory_stats[position]).feeds)


@HOST_LINK.function
def new_feed_item(shape: Words, ndim: int, itemsize: int, dtype: int) -> FeedItem:
    """A feed item whose data is not filled in, or null."""
    head = FeedItem.SIZE + 2 * WORD * ndim
    nbytes = byte_count(shape, ndim, itemsize) + head + CACHE_LINE
    item = FeedItem(libc.malloc(nbytes))
    if item.address:
        zero_bytes(item.address, FeedItem.SIZE)
        item.dtype, item.nbytes, item.sequence = dtype, nbytes, FOREVER
        lengths = Words(item.address + FeedItem.SIZE)
        for dim in range(ndim):
            lengths[dim] = shape[dim]
        item.view.strides = Words(lengths.address + WORD * ndim)
        view_dense(item.view, align_to_line(item.address + head), lengths, ndim, itemsize)
    return item


@HOST_LINK.function
def free_feed_items(item: FeedItem) -> None:
    while item.address:
        following = item.next
        libc.free(item.address)
        item = following


@native
def _append(feed: Feed, item: FeedItem) -> None:
    """Add a chain of feed items. The caller holds the mutex."""
    if feed.first.address:
        feed.last.next = item
    else:
        feed.first = item
    added = value_of(feed.added)
    while item.address:
        added += item.nbytes
        feed.last = item
        item = item.next
    advance(feed.added, added)


@HOST_LINK.function
def put(feed: Feed, first: FeedItem) -> None:
    libc.pthread_mutex_lock(feed.mutex)
    _append(feed, first)
    libc.pthread_mutex_unlock(feed.mutex)


@HOST_LINK.function
def prepend_new_item(
    handle: ItemReference, shape: Words, ndim: int, itemsize: int, dtype: int
) -> bool:
    item = new_feed_item(shape, ndim, itemsize, dtype)
    if item.address:
        item.next = handle.item
        handle.item = item
    return item.address != 0


@HOST_LINK.function
def put_held(feed: Feed, handle: ItemReference) -> None:
    put(feed, handle.item)
    handle.item = FeedItem(0)


@HOST_LINK.function
def first_item(feed: Feed) -> FeedItem:
    libc.pthread_mutex_lock(feed.mutex)
    first = feed.first
    libc.pthread_mutex_unlock(feed.mutex)
    return first


@HOST_LINK.function
def hold_first_item(handle: ItemReference, feed: Feed) -> None:
    """Take the oldest item from a feed that has one."""
    libc.pthread_mutex_lock(feed.mutex)
    handle.item, handle.feed = feed.first, feed
    feed.first = handle.item.next
    libc.pthread_mutex_unlock(feed.mutex)
    handle.item.next = FeedItem(0)


@HOST_LINK.function
def drop_items(handle: ItemReference) -> None:
    """Runs with the GIL, which keeps the writers of `delivered` apart."""
    item = handle.item
    handle.item = FeedItem(0)
    while item.address:
        following = item.next
        if item.failure.address:
            release_failure(item.failure, host_messages.gil_queue())
        if handle.feed.address:
            advance(handle.feed.delivered, value_of(handle.feed.delivered) + item.nbytes)
        libc.free(item.address)
        item = following
    host_messages.release_python_objects()


@HOST_LINK.function
def drop_unread(feeds: FeedPair) -> None:
    """Once no launch can use the feeds any more."""
    handle = ItemReference(stack(ItemReference.SIZE))
    handle.item, handle.feed = feeds.infeed.first, Feed(0)
    drop_items(handle)
    handle.item = feeds.outfeed.first
    drop_items(handle)


@HOST_LINK.function
def on_failure(launch: Launch, failure: Failure) -> None:
    """Make the waiting infeed stale for later launches, and only then tell outfeed readers.

    Stale feed items stay queued, because an earlier launch that is still running may need them.
    """
    plan = launch.plan
    for position in range(plan.size if plan.feeds & USES_INFEED else 0):
        if plan.streams[position] == 0:
            continue
        feed = _feeds_of(plan, position).infeed
        libc.pthread_mutex_lock(feed.mutex)
        item = feed.first
        while item.address:
            item.sequence = min(item.sequence, launch.sequence)
            item = item.next
        libc.pthread_mutex_unlock(feed.mutex)
    for position in range(plan.size if plan.feeds & USES_OUTFEED else 0):
        if plan.streams[position] == 0:
            continue
        item = FeedItem(host_messages.allocate_small(FeedItem.SIZE))
        zero_bytes(item.address, FeedItem.SIZE)
        item.nbytes, item.sequence, item.failure = FeedItem.SIZE, launch.sequence, failure
        fetch_add_relaxed(failure.references, 1)
        put(_feeds_of(plan, position).outfeed, item)


@native
def _feed_item_like(task: Task, operand: Operand) -> FeedItem:
    """An unfilled feed item, or null after failing the launch."""
    view = operand.source
    item = new_feed_item(view.shape, view.ndim, view.itemsize, operand.dtype)
    if item.address == 0:
        out_of_memory(task, byte_count(view.shape, view.ndim, view.itemsize))
    return item


@HOST_LINK.function
def release_call(call: CallbackRequest) -> None:
    if fetch_add_acq_rel(call.references, -1) == 1:
        free_feed_items(call.item)
        libc.free(call.address)


@native
def _call_host(operand: Operand, purpose: int, channel: int, attachment: FeedItem) -> bool:
    """Wait until the host has answered, or the launch has failed."""
    task = current_task()
    launch = task.launch
    item = FeedItem(0) if is_aborted(launch) else _feed_item_like(task, operand)
    if item.address == 0:
        free_feed_items(attachment)
        return False
    if purpose == SEND:
        pack(item.view.data, operand.source, operand.source.itemsize, SAME_DTYPE)
    item.next = attachment
    call = CallbackRequest(host_messages.allocate_small(CallbackRequest.SIZE))
    call.references.value = 2
    call.answered.value = 0
    call.launch, call.position, call.item = launch, task.position, item
    call.purpose, call.channel = purpose, channel
    fetch_add_relaxed(launch.references, 1)
    host_messages.post(launch.plan.client.host_queue, host_messages.CALLED, call.address)
    is_answered = wait_for_host(task, call.answered, 1)
    if is_answered and purpose == RECV:
        unpack(operand.target, item.view.data)
    release_call(call)
    return is_answered


@HOST_LINK.function
def send(operands: Operand, count: int, channel: int) -> bool:
    return _call_host(operands, SEND, channel, FeedItem(0))


@HOST_LINK.function
def recv(operands: Operand, count: int, channel: int) -> bool:
    return _call_host(operands, RECV, channel, FeedItem(0))


@native
def _next_infeed(task: Task) -> FeedItem:
    """Wait for a feed item that is not stale. Null if the launch has failed."""
    launch = task.launch
    feed = _feeds_of(launch.plan, task.position).infeed
    while True:
        libc.pthread_mutex_lock(feed.mutex)
        # Read under the mutex, so that a failed launch never takes what was fed after its error.
        item = FeedItem(0) if is_aborted(launch) else feed.first
        if item.address:
            feed.first = item.next
            item.next = FeedItem(0)
        added = value_of(feed.added)
        libc.pthread_mutex_unlock(feed.mutex)
        if item.address == 0:
            if not wait_for_host(task, feed.added, added + 1):
                return item
        elif item.sequence >= launch.sequence:
            return item
        else:
            free_feed_items(item)


@native
def _fits(item: FeedItem, operand: Operand) -> bool:
    if item.dtype != operand.dtype or item.view.ndim != operand.source.ndim:
        return False
    differing = 0
    for dim in range(item.view.ndim):
        differing |= item.view.shape[dim] ^ operand.source.shape[dim]
    return differing == 0


@HOST_LINK.function
def infeed(operands: Operand, count: int) -> bool:
    for index in range(count):
        item = _next_infeed(current_task())
        if item.address == 0:
            return False
        if not _fits(item, operands[index]):
            return _call_host(operands[index], WRONG_INFEED, 0, item)
        unpack(operands[index].target, item.view.data)
        free_feed_items(item)
    return True


@HOST_LINK.function
def outfeed(operands: Operand, count: int, is_tuple: int) -> bool:
    task = current_task()
    launch = task.launch
    feed = _feeds_of(launch.plan, task.position).outfeed
    backlog = value_of(feed.added) - MAX_OUTFEED_BYTES
    if not wait_for_host(task, feed.delivered, backlog):
        return False
    first = FeedItem(0)
    for index in range(count):
        operand = operands[count - 1 - index]
        item = _feed_item_like(task, operand)
        if item.address == 0:
            free_feed_items(first)
            return False
        pack(item.view.data, operand.source, operand.source.itemsize, SAME_DTYPE)
        item.next, item.sequence = first, launch.sequence
        first = item
    first.tuple_length = count if is_tuple else 0
    libc.pthread_mutex_lock(feed.mutex)
    is_running = not is_aborted(launch)  # under the mutex, so that no value follows the failure
    if is_running:
        _append(feed, first)
    libc.pthread_mutex_unlock(feed.mutex)
    if not is_running:
        free_feed_items(first)
    return is_running
