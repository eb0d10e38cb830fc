"""Device memory: counted blocks, each device's account, and the heap of a running kernel."""

import mmap

from minirt.devices import notes
from minirt.native import libc
from minirt.native.functions import CORE, native
from minirt.native.primitives import (
    fetch_add_acq_rel,
    fetch_add_relaxed,
    fetch_max_relaxed,
    load_relaxed,
)
from minirt.native.records import CACHE_LINE, Atomic, Record, new_line

NO_LIMIT = 1 << 56
OWNED, PINNED_MUTABLE, PINNED_IMMUTABLE = range(3)

# As in NumPy, large arrays ask for huge pages, which saves most of their page faults.
_HUGE_PAGES = getattr(mmap, "MADV_HUGEPAGE", 0)
_HUGE_BYTES = 4 * 2**20
_PAGE_BYTES = mmap.PAGESIZE


class Account(Record):
    """The bytes that one device's buffers and kernels hold. Relaxed: it guards no other memory."""

    in_use: Atomic = new_line()
    peak: Atomic
    limit: int
    is_remote: int
    """If so, the device is in another process, and its cells here have shapes but no data."""


class Block(Record):
    """Array memory. The first six fields are numba's MemInfo, so kernels count references to it."""

    references: Atomic
    destructor: int
    destructor_argument: int
    data: int
    nbytes: int
    heap: int
    """The `Heap` that lists it, or 0. numba sees its external allocator here."""
    previous: "Block"
    next: "Block"
    origin: int
    """OWNED, or PINNED_* if `data` is a host array that a Python thread must let go of."""


class Heap(Record):
    """The live blocks of one kernel on one device. Only that device's thread touches the list.

    numba leaks arrays when an exception passes through a frame, so whatever is still listed at
    the end is freed. The first four fields are numba's external allocator.
    """

    unused_malloc: int
    unused_realloc: int
    free: int
    unused_argument: int
    account: Account
    first: Block
    outbox: int
    refused: int
    """The size of the last allocation that failed, or 0."""


@native
def align_to_line(address: int) -> int:
    return (address + (CACHE_LINE - 1)) & -CACHE_LINE


@native
def refund(account: Account, nbytes: int) -> None:
    fetch_add_relaxed(account.in_use, -nbytes)


@native
def charge(account: Account, nbytes: int) -> bool:
    if nbytes < 0 or nbytes > account.limit:
        return False
    in_use = fetch_add_relaxed(account.in_use, nbytes) + nbytes
    if in_use > account.limit:
        refund(account, nbytes)
        return False
    if in_use > load_relaxed(account.peak):
        fetch_max_relaxed(account.peak, in_use)
    return True


@CORE.function
def new_block(nbytes: int) -> Block:
    """An unlisted, uncharged block with one reference, or null."""
    block = Block(libc.malloc(Block.SIZE + CACHE_LINE + nbytes))
    if block.address:
        block.references.value = 1
        block.destructor = 0
        block.destructor_argument = 0
        block.data = align_to_line(block.address + Block.SIZE)
        block.nbytes = nbytes
        block.heap = 0
        block.origin = OWNED
        if _HUGE_PAGES != 0 and nbytes >= _HUGE_BYTES:
            start = (block.data + _PAGE_BYTES - 1) & -_PAGE_BYTES
            libc.madvise(start, block.data + nbytes - start, _HUGE_PAGES)
    return block


@native
def charged_block(account: Account, nbytes: int) -> Block:
    if not charge(account, nbytes):
        return Block(0)
    block = new_block(nbytes)
    if block.address == 0:
        refund(account, nbytes)
    return block


@native
def _destroy(block: Block, outbox: Atomic) -> None:
    if block.origin == OWNED:
        libc.free(block.address)
    else:
        notes.post(outbox, notes.UNPINNED, block.address)


@native
def release_block(block: Block, outbox: Atomic) -> None:
    if fetch_add_acq_rel(block.references, -1) == 1:
        _destroy(block, outbox)


@native
def enlist(heap: Heap, block: Block) -> None:
    """Give a charged block to the heap."""
    block.heap = heap.address
    block.previous = Block(0)
    block.next = heap.first
    if heap.first.address:
        heap.first.previous = block
    heap.first = block


@native
def delist(heap: Heap, block: Block) -> None:
    """Take a block, with its charge, from the heap."""
    if block.previous.address:
        block.previous.next = block.next
    else:
        heap.first = block.next
    if block.next.address:
        block.next.previous = block.previous
    block.heap = 0


@CORE.function
def allocate(heap: Heap, nbytes: int) -> Block:
    block = charged_block(heap.account, nbytes)
    if block.address:
        enlist(heap, block)
    else:
        heap.refused = nbytes
    return block


@CORE.function
def free_listed(block: Block) -> None:
    heap = Heap(block.heap)
    delist(heap, block)
    refund(heap.account, block.nbytes)
    _destroy(block, Atomic(heap.outbox))


@native
def open_heap(heap: Heap, account: Account, outbox: Atomic) -> None:
    heap.free = free_listed.address
    heap.account = account
    heap.outbox = outbox.address


@native
def pin(heap: Heap) -> None:
    """Keep the blocks until the sweep, even if the kernel lets go of them."""
    block = heap.first
    while block.address:
        fetch_add_relaxed(block.references, 1)
        block = block.next


@native
def sweep(heap: Heap) -> None:
    while heap.first.address:
        free_listed(heap.first)
