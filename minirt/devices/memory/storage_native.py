"""The native side of buffers: storages, the event that makes them ready, and failures.

A `Storage` is one value on one device. Those that one launch or transfer makes share one `malloc`
with their event, which is followed by a table of their addresses for each result, and then by the
structs. Whoever fills them advances the event's state afterwards, and readers wait for it.

A table has an entry for each position, unless some devices are in other processes. It is then
*sparse*: the first entry, which has shapes but no data, stands for all of those, and the local
devices follow in order. `positions` gives each entry's position, and is null for a full table.
In an argument that is joined from buffers, the first local storage is that entry too: a second
reference to it would keep a donation from reusing its memory.

References are dropped with acquire-release, so the last holder sees every other holder's writes.
"""

from minirt.devices.memory import host_messages_native as host_messages
from minirt.devices.memory.allocator_native import (
    Allocation,
    MemoryStats,
    align_to_line,
    obtain_for,
    release_allocation,
    release_bytes,
    reserve_allocation,
    reserve_bytes,
)
from minirt.devices.memory.host_messages_native import HostMessage
from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import (
    compare_exchange_acq_rel,
    copy_bytes,
    exchange_acq_rel,
    fetch_add_acq_rel,
    fetch_add_relaxed,
    load_acquire,
    zero_bytes,
)
from minirt.native.language.structs import CACHE_LINE, WORD, Atomic, Struct, Words, inline, new_line
from minirt.native.strided_native import StridedArray, fill_dense_strides
from minirt.native.threads import libc
from minirt.native.threads.wait_native import advance, push, wait_plainly

# An event is FAILING from the first fault until the launch's last task has stopped.
PENDING, FAILING, OVER = range(3)

SCALAR_BYTES = 16
CLOSED = -1


class Failure(Struct):
    """The first fault of a launch, shared with every result that depends on it."""

    references: Atomic
    explained: Atomic
    """A signal that turns 1 once `report` is set."""
    report: int
    """A reference to the Python object that makes its exception."""
    is_known: int
    """For Python only: whether the user has been given the error, or gave it."""
    launch: int
    position: int
    kind: int
    details: Words = inline(4 * WORD)


class Event(Struct):
    state: Atomic = new_line()
    references: Atomic
    failure: Failure
    listeners: Atomic
    """READY and NOTIFY messages, pushed with release. `set_ready` exchanges them for CLOSED."""
    malloc_address: int
    producer: int
    """The sequence number of its launch, if that is profiled."""


class Storage(StridedArray):
    """A dense value. Its shape and strides follow the struct."""

    references: Atomic
    event: Event
    memory_stats: MemoryStats
    nbytes: int
    checksum: int
    """Stands for the data when copies in different processes are compared."""
    shape_step: int
    """0, unless the devices that share the storage differ. Then `shape` is the start of a table
    in `owner`, with this many bytes for each position: a shape, and then a checksum."""
    scalar: int = inline(SCALAR_BYTES)


class ResultLayout(Struct):
    """What an event holds: `count` results, each with a table of `size` entries."""

    count: int
    size: int
    ndims: Words
    itemsizes: Words
    positions: Words
    memory_stats: Words
    """By position."""


@native
def storages_of(event: Event, size: int, result: int) -> Words:
    return Words(event.address + Event.SIZE + WORD * size * result)


@native
def positions_of(event: Event, layout: ResultLayout) -> Words:
    """The event's own copy, as a result can outlive its layout."""
    return storages_of(event, layout.size, layout.count) if layout.positions.address else Words(0)


@native
def local_entry(layout: ResultLayout, local_index: int) -> int:
    return local_index + int(layout.positions.address != 0)


@native
def first_entry_from(positions: Words, count: int, position: int) -> int:
    """In a sparse table: the first entry after 0 that is not before `position`, or `count`."""
    low, high = 1, count
    while low < high:
        middle = (low + high) >> 1
        if positions[middle] < position:
            low = middle + 1
        else:
            high = middle
    return low


@native
def entry_of(positions: Words, count: int, position: int) -> int:
    """A full table's last entry stands for all later positions."""
    if positions.address == 0:
        return min(position, count - 1)
    entry = first_entry_from(positions, count, position)
    return entry if entry < count and positions[entry] == position else 0


@native
def add_shape_table(storage: Storage, device_count: int) -> None:
    """Let the devices that share a storage differ: see `shape_step`."""
    storage.shape_step = WORD * (storage.ndim + 1)
    nbytes = Allocation.SIZE + device_count * storage.shape_step
    while (table := Allocation(obtain_for(storage.memory_stats, nbytes))).address == 0:
        libc.sched_yield()  # there is no way to report it
    zero_bytes(table.address, nbytes)
    table.references.value, storage.owner = 1, table.address
    storage.shape = Words(table.address + Allocation.SIZE)


@native
def shape_at(storage: Storage, position: int) -> Words:
    return Words(storage.shape.address + position * storage.shape_step)


@native
def checksum_at(storage: Storage, position: int) -> int:
    return shape_at(storage, position)[storage.ndim] if storage.shape_step else storage.checksum


@native
def _storage_bytes(ndim: int) -> int:
    return align_to_line(Storage.SIZE + 2 * WORD * ndim)


@native
def new_event(layout: ResultLayout, references: int) -> Event:
    """A pending event with empty storages that each have `references`, or null.

    The caller also holds one reference to the event itself.
    """
    is_sparse = layout.positions.address != 0
    nbytes = head = align_to_line(Event.SIZE + WORD * (layout.count + int(is_sparse)) * layout.size)
    for result in range(layout.count):
        nbytes += layout.size * _storage_bytes(layout.ndims[result])
    malloc_address = libc.malloc(nbytes + CACHE_LINE)
    if malloc_address == 0:
        return Event(0)
    event = Event(align_to_line(malloc_address))
    zero_bytes(event.address, nbytes)
    event.malloc_address = malloc_address
    event.references.value = 1 + layout.count * layout.size
    if is_sparse:
        positions = positions_of(event, layout)
        copy_bytes(positions.address, layout.positions.address, WORD * layout.size)
    storage = Storage(event.address + head)
    for result in range(layout.count):
        ndim, table = layout.ndims[result], storages_of(event, layout.size, result)
        for entry in range(layout.size):
            table[entry] = storage.address
            storage.references.value = references
            storage.event = event
            position = layout.positions[entry] if is_sparse else entry
            storage.memory_stats = MemoryStats(layout.memory_stats[position])
            storage.ndim = ndim
            storage.itemsize = layout.itemsizes[result]
            storage.shape = Words(storage.address + Storage.SIZE)
            storage.strides = Words(storage.shape.address + WORD * ndim)
            storage = Storage(storage.address + _storage_bytes(ndim))
    return event


@native
def set_shape(storage: Storage, shape: Words) -> int:
    """Shape an empty storage, and return the bytes that it needs."""
    for dim in range(storage.ndim):
        storage.shape[dim] = shape[dim]
    return fill_dense_strides(storage.strides, shape, storage.ndim, storage.itemsize)


@native
def hold_allocation(storage: Storage, allocation: Allocation) -> None:
    """Give the storage a reference to `allocation`, whose bytes are reserved already."""
    storage.owner = allocation.address
    storage.data = allocation.data
    storage.nbytes = allocation.nbytes


@CORE.function
def reserve_data(storage: Storage, nbytes: int) -> bool:
    if storage.ndim == 0:
        if not reserve_bytes(storage.memory_stats, nbytes):
            return False
        storage.data = storage.scalar
        storage.nbytes = nbytes
        return True
    allocation = reserve_allocation(storage.memory_stats, nbytes)
    if allocation.address:
        hold_allocation(storage, allocation)
    return allocation.address != 0


@CORE.function
def share_allocation(storage: Storage, allocation: Allocation) -> bool:
    """Values never change, so several can hold one allocation. Each reserves its bytes."""
    if not reserve_bytes(storage.memory_stats, allocation.nbytes):
        return False
    fetch_add_relaxed(allocation.references, 1)
    hold_allocation(storage, allocation)
    return True


@CORE.function
def is_alone(storage: Storage) -> bool:
    """Whether the caller's is the only reference to its memory.

    The acquire loads order the caller's writes after the reads of everyone who has let go.
    """
    if load_acquire(storage.references) != 1:
        return False
    return storage.owner == 0 or load_acquire(Allocation(storage.owner).references) == 1


@native
def empty_storage(storage: Storage, host_queue: Atomic) -> None:
    if storage.nbytes:
        release_bytes(storage.memory_stats, storage.nbytes)
        storage.nbytes = 0
    if storage.owner:
        release_allocation(Allocation(storage.owner), host_queue)
        storage.owner = 0


@native
def new_failure() -> Failure:
    failure = Failure(host_messages.allocate_small(Failure.SIZE))
    zero_bytes(failure.address, Failure.SIZE)
    failure.references.value = 1
    return failure


@CORE.function
def release_failure(failure: Failure, host_queue: Atomic) -> None:
    if fetch_add_acq_rel(failure.references, -1) == 1:
        host_messages.post(host_queue, host_messages.RELEASED, failure.report)
        libc.free(failure.address)


@CORE.function
def release_event(event: Event, count: int, host_queue: Atomic) -> None:
    if fetch_add_acq_rel(event.references, -count) == count:
        if event.failure.address:
            release_failure(event.failure, host_queue)
        libc.free(event.malloc_address)


@CORE.function
def release_storages(storages: Words, count: int, host_queue: Atomic) -> None:
    """Drop a reference to each storage. The table may lie in the allocation that this frees."""
    event, emptied = Event(0), 0
    for index in range(count):
        storage = Storage(storages[index])
        if fetch_add_acq_rel(storage.references, -1) == 1:
            empty_storage(storage, host_queue)
            if storage.event.address != event.address and emptied:
                release_event(event, emptied, host_queue)
                emptied = 0
            event = storage.event
            emptied += 1
    if emptied:
        release_event(event, emptied, host_queue)


@native
def retain_storages(storages: Words, count: int) -> None:
    for index in range(count):
        fetch_add_relaxed(Storage(storages[index]).references, 1)


@CORE.function
def announce(signal: Atomic, value: int) -> None:
    advance(signal, value)


@native
def add_listener(event: Event, message: HostMessage) -> bool:
    """For an event that was pending. False if it has become ready, and will send no message."""
    while (top := load_acquire(event.listeners)) != CLOSED:
        message.next = HostMessage(top)
        if compare_exchange_acq_rel(event.listeners, top, message.address):
            return True
    return False


@native
def set_ready(event: Event, state: int, host_queue: Atomic) -> None:
    """Take the event out of PENDING, once. The caller holds a reference."""
    advance(event.state, state)
    message = HostMessage(exchange_acq_rel(event.listeners, CLOSED))
    while message.address:
        following = message.next
        if message.kind == host_messages.NOTIFY:
            host_messages.Notify(message.subject)(message)
        else:
            push(host_queue, message.address)
        message = following


@CORE.blocking
def await_success(event: Event, timeout: int) -> bool:
    return wait_plainly(event.state, FAILING, timeout) and event.failure.address == 0
