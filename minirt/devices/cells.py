"""The native side of buffers: cells, the event that makes them ready, and failures.

A cell is one value on one device. The cells that one launch or transfer makes share an allocation
with their event, which is followed by a table of cell addresses for each result, then by the
cells. Whoever fills the cells advances the event's signal afterwards, and readers wait for it.
References are dropped with acquire-release, so the last holder sees every other holder's writes.
"""

from minirt.devices import notes
from minirt.devices.heap import (
    Account,
    Block,
    align_to_line,
    charge,
    charged_block,
    refund,
    release_block,
)
from minirt.native import libc
from minirt.native.functions import CORE, native
from minirt.native.primitives import (
    exchange_acq_rel,
    fetch_add_acq_rel,
    fetch_add_relaxed,
    stack,
    zero_bytes,
)
from minirt.native.records import CACHE_LINE, WORD, Atomic, Record, Words, inline, new_line
from minirt.native.views import View, fill_dense_strides
from minirt.native.waiting import advance, take_all, wait_plainly

# An event is FAILING from the first fault until the launch's last member has stopped.
PENDING, FAILING, OVER = range(3)

SCALAR_BYTES = 16


class Failure(Record):
    """The first fault of a launch, shared with every result that depends on it."""

    references: Atomic
    explained: Atomic
    """A signal that turns 1 when Python has made an exception of it."""
    is_known: int
    """For Python only: whether the user has been given the error, or gave it."""
    launch: int
    position: int
    kind: int
    details: Words = inline(4 * WORD)


class Event(Record):
    state: Atomic = new_line()
    references: Atomic
    failure: Failure
    watched: Atomic
    """Exchanged by both the watcher and the producer. The second of them posts the note."""
    allocation: int


class Cell(View):
    """A dense value. Its shape and strides follow the record."""

    references: Atomic
    event: Event
    account: Account
    nbytes: int
    checksum: int
    """Stands for the data when copies in different processes are compared."""
    scalar: int = inline(SCALAR_BYTES)


class ResultLayout(Record):
    """What an event holds: `count` results, on each of `size` devices."""

    count: int
    size: int
    ndims: Words
    itemsizes: Words
    accounts: Words


@native
def cells_of(event: Event, size: int, result: int) -> Words:
    return Words(event.address + Event.SIZE + WORD * size * result)


@native
def _cell_bytes(ndim: int) -> int:
    return align_to_line(Cell.SIZE + 2 * WORD * ndim)


@CORE.function
def new_event(layout: ResultLayout, references: int) -> Event:
    """A pending event with empty cells that each have `references`, or null.

    The caller also holds one reference to the event itself.
    """
    head = align_to_line(Event.SIZE + WORD * layout.count * layout.size)
    nbytes = head
    for result in range(layout.count):
        nbytes += layout.size * _cell_bytes(layout.ndims[result])
    allocation = libc.malloc(nbytes + CACHE_LINE)
    if allocation == 0:
        return Event(0)
    event = Event(align_to_line(allocation))
    zero_bytes(event.address, nbytes)
    event.allocation = allocation
    event.references.value = 1 + layout.count * layout.size
    cell = Cell(event.address + head)
    for result in range(layout.count):
        ndim = layout.ndims[result]
        for position in range(layout.size):
            cells_of(event, layout.size, result)[position] = cell.address
            cell.references.value = references
            cell.event = event
            cell.account = Account(layout.accounts[position])
            cell.ndim = ndim
            cell.itemsize = layout.itemsizes[result]
            cell.shape = Words(cell.address + Cell.SIZE)
            cell.strides = Words(cell.shape.address + WORD * ndim)
            cell = Cell(cell.address + _cell_bytes(ndim))
    return event


@native
def set_shape(cell: Cell, shape: Words) -> int:
    """Shape an empty cell, and return the bytes that it needs."""
    for dim in range(cell.ndim):
        cell.shape[dim] = shape[dim]
    return fill_dense_strides(cell.strides, shape, cell.ndim, cell.itemsize)


@native
def hold_block(cell: Cell, block: Block) -> None:
    """Give the cell a reference to `block`, and the charge for it."""
    cell.owner = block.address
    cell.data = block.data
    cell.nbytes = block.nbytes


@CORE.function
def reserve_data(cell: Cell, nbytes: int) -> bool:
    if cell.ndim == 0:
        if not charge(cell.account, nbytes):
            return False
        cell.data = cell.scalar
        cell.nbytes = nbytes
        return True
    block = charged_block(cell.account, nbytes)
    if block.address:
        hold_block(cell, block)
    return block.address != 0


@CORE.function
def share_block(cell: Cell, block: Block) -> bool:
    """Cells never change, so several can hold one block. Each is charged for it."""
    if not charge(cell.account, block.nbytes):
        return False
    fetch_add_relaxed(block.references, 1)
    hold_block(cell, block)
    return True


@native
def empty_cell(cell: Cell, outbox: Atomic) -> None:
    if cell.nbytes:
        refund(cell.account, cell.nbytes)
        cell.nbytes = 0
    if cell.owner:
        release_block(Block(cell.owner), outbox)
        cell.owner = 0


@CORE.function
def new_failure() -> Failure:
    failure = Failure(notes.allocate_small(Failure.SIZE))
    zero_bytes(failure.address, Failure.SIZE)
    failure.references.value = 1
    return failure


@CORE.function
def release_failure(failure: Failure, outbox: Atomic) -> None:
    if fetch_add_acq_rel(failure.references, -1) == 1:
        notes.post(outbox, notes.FORGOTTEN, failure.address)


@CORE.function
def release_event(event: Event, count: int, outbox: Atomic) -> None:
    if fetch_add_acq_rel(event.references, -count) == count:
        if event.failure.address:
            release_failure(event.failure, outbox)
        libc.free(event.allocation)


@CORE.function
def release_cells(cells: Words, count: int, outbox: Atomic) -> None:
    """Drop a reference to each cell. The table may lie in the allocation that this frees."""
    event = Event(0)
    emptied = 0
    for index in range(count):
        cell = Cell(cells[index])
        if fetch_add_acq_rel(cell.references, -1) == 1:
            empty_cell(cell, outbox)
            if cell.event.address != event.address and emptied:
                release_event(event, emptied, outbox)
                emptied = 0
            event = cell.event
            emptied += 1
    if emptied:
        release_event(event, emptied, outbox)


@CORE.function
def retain_cells(cells: Words, count: int) -> None:
    for index in range(count):
        fetch_add_relaxed(Cell(cells[index]).references, 1)


@CORE.function
def retain(references: Atomic) -> None:
    fetch_add_relaxed(references, 1)


@CORE.function
def announce(signal: Atomic, value: int) -> None:
    advance(signal, value)


@CORE.function
def watch(event: Event) -> bool:
    """Ask for a SETTLED note. Returns False if there will be none, since the event has settled."""
    return exchange_acq_rel(event.watched, 1) == 0


@native
def settle(event: Event, state: int, outbox: Atomic) -> None:
    """Take the event out of PENDING, once. The caller holds a reference."""
    advance(event.state, state)
    if exchange_acq_rel(event.watched, 1):
        notes.post(outbox, notes.SETTLED, event.address)


@CORE.function
def drop_cells(cells: Words, count: int) -> int:
    """`release_cells` for the host. Returns the chain of notes that it must act on."""
    outbox = Atomic(stack(WORD))
    outbox.value = 0
    release_cells(cells, count, outbox)
    return take_all(outbox) if outbox.value else 0


@CORE.function
def drop_event(event: Event) -> int:
    outbox = Atomic(stack(WORD))
    outbox.value = 0
    release_event(event, 1, outbox)
    return take_all(outbox) if outbox.value else 0


@CORE.function
def settle_from_host(event: Event, failure: Failure, outbox: Atomic) -> None:
    """End a transfer. The event takes over the caller's reference to `failure`, if there is one."""
    event.failure = failure
    settle(event, OVER, outbox)


@CORE.function
def drop_failure(failure: Failure) -> int:
    outbox = Atomic(stack(WORD))
    outbox.value = 0
    release_failure(failure, outbox)
    return take_all(outbox) if outbox.value else 0


@CORE.blocking
def await_success(event: Event, timeout: int) -> bool:
    return wait_plainly(event.state, FAILING, timeout) and event.failure.address == 0
