"""Freed memory that is kept for the next launch, which would otherwise fault its pages in again.

`obtain` and `give_back` stand in for `malloc` and `free`. Large blocks are rounded up to a size
class, and return to the cache that they came from. There are several caches, so that cores do not
meet at one mutex. Each keeps its blocks by class, and by age. The oldest go back to the system:

- when a cache's blocks, used and kept, would come to much more than it ever had in use;
- when all caches together would pass the process's bound, or a device its `memory_limit`;
- when `malloc` fails;
- after a second or two without use. A thread sees to that, and exists only while blocks are kept.

A cache's mutex guards it and its kept blocks. The totals of the process are relaxed counters.
"""

import mmap

from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import (
    ProcessWide,
    exchange_acq_rel,
    fence_seq_cst,
    fetch_add_relaxed,
    load_relaxed,
    stack,
    store_relaxed,
    zero_bytes,
)
from minirt.native.language.structs import WORD, Atomic, Struct, Words, inline, new_line
from minirt.native.strided_native import size_sum
from minirt.native.threads import libc
from minirt.native.threads.clock_native import SECOND
from minirt.native.threads.fiber_native import Body
from minirt.native.threads.stack_native import start_thread
from minirt.native.threads.wait_native import wait_plainly

CACHE_COUNT = 64
_SMALLEST_LOG = 15
_LARGEST_LOG = 32
_STEPS_LOG = 3
"""A doubling has eight classes, so at most an eighth of a block is left untouched."""
_CLASS_COUNT = (_LARGEST_LOG - _SMALLEST_LOG) << _STEPS_LOG
# For a header, which would otherwise put each array of a round size into the next class.
_EXTRA_BYTES = 256
_LEAST_KEPT_BYTES = 8 * 2**20
_IDLE_NS = SECOND

# As in NumPy, large arrays ask for huge pages, which saves most of their page faults.
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", 0)
_HUGE_BYTES = 4 * 2**20


class _Header(Struct):
    """It lies before the caller's memory."""

    cache: "Cache"
    """Null if the block is not to be kept."""
    size_class: int


_MOST_SMALL_BYTES = (1 << _SMALLEST_LOG) + _EXTRA_BYTES - _Header.SIZE


class _Kept(_Header):
    newer: "_Kept"
    older: "_Kept"
    newer_alike: "_Kept"
    older_alike: "_Kept"
    is_stale: bool
    """Whether it was here at the last look for idle blocks."""


class Cache(Struct):
    mutex: int = inline(libc.PTHREAD_OBJECT_BYTES, starts_line=True)
    used: int
    most_used: int
    kept: int
    quota: int
    """Its part of the process's bound, which is at least `kept`. It changes seldom."""
    newest: _Kept
    oldest: _Kept
    newest_by_class: Words = inline(_CLASS_COUNT * WORD)


class _Caches(Struct):
    bound: int = new_line()
    has_sweeper: Atomic
    quotas: Atomic = new_line()
    first: Cache = inline(CACHE_COUNT * Cache.SIZE, starts_line=True)


@ProcessWide
def _caches() -> _Caches: ...


@CORE.function
def open_caches() -> None:
    """While no other thread uses them: at first use, and after a fork, which forgets the blocks."""
    caches = _caches()
    caches.has_sweeper.value = caches.quotas.value = 0
    zero_bytes(caches.first.address, CACHE_COUNT * Cache.SIZE)
    for index in range(CACHE_COUNT):
        libc.pthread_mutex_init(caches.first[index].mutex, 0)


@CORE.function
def set_bound(nbytes: int) -> None:
    _caches().bound = nbytes


@CORE.function
def kept_bytes() -> int:
    total = 0
    for index in range(CACHE_COUNT):
        cache = cache_at(index)
        libc.pthread_mutex_lock(cache.mutex)
        total += cache.kept
        libc.pthread_mutex_unlock(cache.mutex)
    return total


@native
def cache_at(index: int) -> Cache:
    return _caches().first[index & (CACHE_COUNT - 1)]


@native
def _class_of(nbytes: int) -> int:
    log = _SMALLEST_LOG
    while (nbytes - 1) >> (log + 1):
        log += 1
    step = ((nbytes - 1) >> (log - _STEPS_LOG)) - (1 << _STEPS_LOG)
    return ((log - _SMALLEST_LOG) << _STEPS_LOG) + step


@native
def _bytes_of(size_class: int) -> int:
    steps = (1 << _STEPS_LOG) + (size_class & ((1 << _STEPS_LOG) - 1)) + 1
    return steps << (_SMALLEST_LOG - _STEPS_LOG + (size_class >> _STEPS_LOG))


@native
def _advise(address: int, nbytes: int, advice: int) -> None:
    start = (address + mmap.PAGESIZE - 1) & -mmap.PAGESIZE
    libc.madvise(start, (address + nbytes - start) & -mmap.PAGESIZE, advice)


@native
def _remove(cache: Cache, block: _Kept) -> None:
    if block.newer.address:
        block.newer.older = block.older
    else:
        cache.newest = block.older
    if block.older.address:
        block.older.newer = block.newer
    else:
        cache.oldest = block.newer
    if block.newer_alike.address:
        block.newer_alike.older_alike = block.older_alike
    else:
        cache.newest_by_class[block.size_class] = block.older_alike.address
    if block.older_alike.address:
        block.older_alike.newer_alike = block.newer_alike
    cache.kept -= _bytes_of(block.size_class)


@native
def _insert(cache: Cache, block: _Kept) -> None:
    block.newer = block.newer_alike = _Kept(0)
    block.older, block.older_alike = cache.newest, _Kept(cache.newest_by_class[block.size_class])
    if block.older.address:
        block.older.newer = block
    else:
        cache.oldest = block
    if block.older_alike.address:
        block.older_alike.newer_alike = block
    cache.newest, cache.newest_by_class[block.size_class] = block, block.address
    block.is_stale = False
    cache.kept += _bytes_of(block.size_class)


@CORE.function
def _unlock_and_trim(cache: Cache, most_kept: int, is_sweep: bool) -> None:
    """Free the oldest blocks, down to `most_kept` bytes. A sweep also frees the stale ones."""
    doomed = _Kept(0)
    while (block := cache.oldest).address and (
        cache.kept > most_kept or (is_sweep and block.is_stale)
    ):
        _remove(cache, block)
        block.older, doomed = doomed, block
    if is_sweep:
        while block.address:
            block.is_stale, block = True, block.newer
        fetch_add_relaxed(_caches().quotas, cache.kept - cache.quota)
        cache.quota = cache.kept
        if doomed.address != 0 and cache.kept == 0:
            cache.most_used = cache.used
    libc.pthread_mutex_unlock(cache.mutex)
    while (block := doomed).address:
        doomed = block.older
        if is_sweep:  # `free` alone may leave the pages in the process
            _advise(block.address, _bytes_of(block.size_class), mmap.MADV_DONTNEED)
        libc.free(block.address)


@native
def _sweep(most_kept: int) -> None:
    for index in range(CACHE_COUNT):
        libc.pthread_mutex_lock(cache_at(index).mutex)
        _unlock_and_trim(cache_at(index), most_kept, True)


@CORE.function
def _sweep_while_needed(_: int) -> None:
    caches, never = _caches(), Atomic(stack(Atomic.SIZE))
    never.value = 0
    while True:
        wait_plainly(never, 1, _IDLE_NS)
        _sweep(caches.bound)
        if load_relaxed(caches.quotas) == 0:
            store_relaxed(caches.has_sweeper, 0)
            fence_seq_cst()  # a cache sees that there is no sweeper, or we see its new quota
            if load_relaxed(caches.quotas) == 0 or exchange_acq_rel(caches.has_sweeper, 1):
                return


@native
def _raise_quota(cache: Cache, nbytes: int) -> None:
    """As far as the bound allows, and only if there is a thread to give the memory back."""
    caches, more = _caches(), nbytes - cache.quota
    excess = fetch_add_relaxed(caches.quotas, more) + more - caches.bound
    fence_seq_cst()
    if exchange_acq_rel(caches.has_sweeper, 1) == 0 and not start_thread(
        Body.of(_sweep_while_needed).address, 0
    ):
        store_relaxed(caches.has_sweeper, 0)
        excess = more
    excess = max(0, min(excess, more))
    fetch_add_relaxed(caches.quotas, -excess)
    cache.quota += more - excess


@native
def _from_system(nbytes: int) -> _Header:
    block = _Header(libc.malloc(nbytes))
    if block.address == 0:
        _sweep(0)
        block = _Header(libc.malloc(nbytes))
    if _HUGE_PAGES != 0 and block.address != 0 and nbytes >= _HUGE_BYTES:
        _advise(block.address, nbytes, _HUGE_PAGES)
    return block


@native
def _take_or_make_room(cache: Cache, size_class: int, room: int) -> _Header:
    libc.pthread_mutex_lock(cache.mutex)
    cache.used += _bytes_of(size_class)
    cache.most_used = max(cache.most_used, cache.used)
    block = _Kept(cache.newest_by_class[size_class])
    if block.address:
        _remove(cache, block)
    else:
        room = min(room, 2 * cache.most_used + _LEAST_KEPT_BYTES - cache.used)
    _unlock_and_trim(cache, room, False)
    return block


@CORE.function
def _obtain_large(cache: Cache, nbytes: int, room: int) -> _Header:
    if nbytes - _EXTRA_BYTES > min(1 << _LARGEST_LOG, _caches().bound):
        _sweep(0)  # it is a large part of the machine's memory
        if (block := _from_system(nbytes)).address:
            block.cache = Cache(0)
        return block
    size_class = _class_of(nbytes - _EXTRA_BYTES)
    block = _take_or_make_room(cache, size_class, room)
    if block.address == 0:
        block = _from_system(_bytes_of(size_class) + _EXTRA_BYTES)
    if block.address:
        block.cache, block.size_class = cache, size_class
    else:
        libc.pthread_mutex_lock(cache.mutex)
        cache.most_used = cache.used = cache.used - _bytes_of(size_class)
        libc.pthread_mutex_unlock(cache.mutex)
    return block


@CORE.function
def _keep(block: _Kept) -> None:
    cache = block.cache
    libc.pthread_mutex_lock(cache.mutex)
    cache.used = max(0, cache.used - _bytes_of(block.size_class))  # a fork forgets the count
    _insert(cache, block)
    if cache.kept > cache.quota:
        _raise_quota(cache, cache.kept)
    _unlock_and_trim(cache, cache.quota, False)


@native
def obtain(cache: Cache, nbytes: int, room: int) -> int:
    """Memory as from `malloc`, or 0. If it is large, at most `room` bytes stay in the cache."""
    block = _Header(libc.malloc(nbytes + _Header.SIZE) if nbytes <= _MOST_SMALL_BYTES else 0)
    if block.address:
        block.cache = Cache(0)
    else:  # also if `malloc` has failed, as giving the kept blocks back may help
        block = _obtain_large(
            cache, size_sum(max(nbytes, _MOST_SMALL_BYTES + 1), _Header.SIZE), room
        )
    return block.address + _Header.SIZE if block.address else 0


@native
def give_back(address: int) -> None:
    """As `free`, for what `obtain` gave."""
    if address:
        block = _Kept(address - _Header.SIZE)
        if block.cache.address:
            _keep(block)
        else:
            libc.free(block.address)
