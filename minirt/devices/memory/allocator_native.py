"""Device memory: counted allocations, their statistics, and the allocator of a running task."""

from minirt.devices.memory import host_messages_native as host_messages
from minirt.devices.memory.cache_native import cache_at, give_back, obtain
from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import (
    fetch_add_acq_rel,
    fetch_add_relaxed,
    fetch_max_relaxed,
    load_relaxed,
)
from minirt.native.language.structs import CACHE_LINE, Atomic, Struct, new_line

NO_LIMIT = 1 << 56
OWNED, PINNED_MUTABLE, PINNED_IMMUTABLE = range(3)


class MemoryStats(Struct):
    """The bytes that one device's buffers and kernels hold. Relaxed: it guards no other memory."""

    in_use: Atomic = new_line()
    peak: Atomic
    limit: int
    cache: int
    """The index of the cache that keeps its freed memory."""
    is_remote: int
    """If so, the device is in another process, and its storages here have shapes but no data."""


class Allocation(Struct):
    """Array memory. The first six fields are numba's MemInfo, so kernels count references to it."""

    references: Atomic
    destructor: int
    destructor_argument: int
    data: int
    nbytes: int
    allocator: int
    """The `Allocator` that tracks it, or 0. numba sees its external allocator here."""
    previous: "Allocation"
    next: "Allocation"
    origin: int
    """OWNED, or PINNED_* if `data` lies in a host array."""
    host_array: int
    """If pinned, a reference to the Python object that keeps that array alive."""


class Allocator(Struct):
    """The live allocations of one kernel on one device. Only its task touches the list.

    numba leaks arrays when an exception passes through a frame, so whatever is still tracked at
    the end is freed. The first four fields are numba's external allocator.
    """

    unused_malloc: int
    unused_realloc: int
    free: int
    unused_argument: int
    memory_stats: MemoryStats
    first: Allocation
    host_queue: int
    refused: int
    """The size of the last allocation that failed, or 0."""


@native
def align_to_line(address: int) -> int:
    return (address + (CACHE_LINE - 1)) & -CACHE_LINE


@native
def release_bytes(memory_stats: MemoryStats, nbytes: int) -> None:
    fetch_add_relaxed(memory_stats.in_use, -nbytes)


@native
def reserve_bytes(memory_stats: MemoryStats, nbytes: int) -> bool:
    if nbytes < 0 or nbytes > memory_stats.limit:
        return False
    in_use = fetch_add_relaxed(memory_stats.in_use, nbytes) + nbytes
    if in_use > memory_stats.limit:
        release_bytes(memory_stats, nbytes)
        return False
    if in_use > load_relaxed(memory_stats.peak):
        fetch_max_relaxed(memory_stats.peak, in_use)
    return True


@native
def obtain_for(memory_stats: MemoryStats, nbytes: int) -> int:
    """What the device has in use and what its cache keeps stay within its limit together."""
    room = memory_stats.limit - load_relaxed(memory_stats.in_use)
    return obtain(cache_at(memory_stats.cache), nbytes, room)


@CORE.function
def new_allocation(memory_stats: MemoryStats, nbytes: int) -> Allocation:
    """An allocation with one reference, neither tracked nor counted in any statistics. Or null."""
    allocation = Allocation(obtain_for(memory_stats, Allocation.SIZE + CACHE_LINE + nbytes))
    if allocation.address:
        allocation.references.value = 1
        allocation.destructor = 0
        allocation.destructor_argument = 0
        allocation.data = align_to_line(allocation.address + Allocation.SIZE)
        allocation.nbytes = nbytes
        allocation.allocator = 0
        allocation.origin = OWNED
    return allocation


@native
def reserve_allocation(memory_stats: MemoryStats, nbytes: int) -> Allocation:
    if not reserve_bytes(memory_stats, nbytes):
        return Allocation(0)
    allocation = new_allocation(memory_stats, nbytes)
    if allocation.address == 0:
        release_bytes(memory_stats, nbytes)
    return allocation


@native
def _destroy(allocation: Allocation, host_queue: Atomic) -> None:
    if allocation.origin != OWNED:
        host_messages.post(host_queue, host_messages.RELEASED, allocation.host_array)
    give_back(allocation.address)


@native
def release_allocation(allocation: Allocation, host_queue: Atomic) -> None:
    if fetch_add_acq_rel(allocation.references, -1) == 1:
        _destroy(allocation, host_queue)


@native
def track(allocator: Allocator, allocation: Allocation) -> None:
    """Give the allocator an allocation whose bytes are reserved."""
    allocation.allocator = allocator.address
    allocation.previous = Allocation(0)
    allocation.next = allocator.first
    if allocator.first.address:
        allocator.first.previous = allocation
    allocator.first = allocation


@native
def untrack(allocator: Allocator, allocation: Allocation) -> None:
    """Take an allocation from the allocator. Its bytes stay reserved."""
    if allocation.previous.address:
        allocation.previous.next = allocation.next
    else:
        allocator.first = allocation.next
    if allocation.next.address:
        allocation.next.previous = allocation.previous
    allocation.allocator = 0


@CORE.function
def allocate(allocator: Allocator, nbytes: int) -> Allocation:
    allocation = reserve_allocation(allocator.memory_stats, nbytes)
    if allocation.address:
        track(allocator, allocation)
    else:
        allocator.refused = nbytes
    return allocation


@CORE.function
def free_tracked(allocation: Allocation) -> None:
    allocator = Allocator(allocation.allocator)
    untrack(allocator, allocation)
    release_bytes(allocator.memory_stats, allocation.nbytes)
    _destroy(allocation, Atomic(allocator.host_queue))


@native
def open_allocator(allocator: Allocator, memory_stats: MemoryStats, host_queue: Atomic) -> None:
    allocator.free = free_tracked.address
    allocator.memory_stats = memory_stats
    allocator.host_queue = host_queue.address


@native
def pin(allocator: Allocator) -> None:
    """Keep the allocations until `free_all`, even if the kernel lets go of them."""
    allocation = allocator.first
    while allocation.address:
        fetch_add_relaxed(allocation.references, 1)
        allocation = allocation.next


@native
def free_all(allocator: Allocator) -> None:
    while allocator.first.address:
        free_tracked(allocator.first)
