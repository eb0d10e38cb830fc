"""The native side of the handles on storages, events and failures: see `native/handles.py`.

All of these functions run with the GIL, which also keeps them from running at the same time.
"""

from minirt.devices.memory import host_messages_native as host_messages
from minirt.devices.memory.host_messages_native import gil_queue, release_python_objects
from minirt.devices.memory.storage_native import (
    OVER,
    PENDING,
    SCALAR_BYTES,
    Event,
    Failure,
    ResultLayout,
    Storage,
    add_listener,
    add_shape_table,
    entry_of,
    first_entry_from,
    new_event,
    new_failure,
    positions_of,
    release_event,
    release_failure,
    release_storages,
    retain_storages,
    set_ready,
    storages_of,
)
from minirt.native import cpython
from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import (
    fetch_add_relaxed,
)
from minirt.native.language.structs import WORD, Atomic, Struct, Words, inline
from minirt.native.threads import libc
from minirt.native.threads.wait_native import advance, value_of


class Argument(Struct):
    """An argument or a result of a launch: a storage for each device, or one scalar for all."""

    table: Words
    """The addresses of the storages. Null for a scalar, and in an empty handle."""
    count: int
    positions: Words
    """Null, unless the table is sparse."""
    event: Event
    scalar: Words = inline(SCALAR_BYTES)


class EventReference(Struct):
    event: Event


class FailureReference(Struct):
    failure: Failure


class TransferReference(Struct):
    """A pending transfer. If nothing else has ended it, dropping this handle makes it fail."""

    event: Event
    failure: Failure
    host_queue: int


@CORE.function
def storage_in(handle: Argument, position: int) -> Storage:
    return Storage(handle.table[entry_of(handle.positions, handle.count, position)])


@native
def hold_result(handle: Argument, event: Event, layout: ResultLayout, result: int) -> None:
    """Give the handle references that the caller has, to one result on all devices."""
    handle.table = storages_of(event, layout.size, result)
    handle.count = layout.size
    handle.positions = positions_of(event, layout)
    handle.event = event


@CORE.function
def hold_new_storages(handle: Argument, layout: ResultLayout, device_count: int) -> bool:
    """Empty storages with a pending event. False if there is no memory."""
    event = new_event(layout, 1)
    if event.address == 0:
        return False
    event.references.value -= 1  # the storages keep it alive
    hold_result(handle, event, layout, 0)
    if handle.positions.address:
        add_shape_table(Storage(handle.table[0]), device_count)
    return True


@CORE.function
def hold_storages(handle: Argument, source: Argument, start: int, count: int) -> None:
    """Some of the source's positions: the first, or only local ones."""
    if source.positions.address:
        stop = first_entry_from(source.positions, source.count, start + count)
        start = first_entry_from(source.positions, source.count, start)
        if stop - start < count:
            start, count, handle.positions = 0, stop, source.positions
    handle.table = Words(source.table.address + WORD * start)
    handle.count = count
    handle.event = source.event
    retain_storages(handle.table, count)


@CORE.function
def drop_storages(handle: Argument) -> None:
    table = handle.table
    if table.address:
        handle.table = Words(0)
        release_storages(table, handle.count, gil_queue())
        release_python_objects()


@CORE.function
def hold_event(handle: EventReference, event: Event) -> None:
    fetch_add_relaxed(event.references, 1)
    handle.event = event


@CORE.function
def drop_event(handle: EventReference) -> None:
    event = handle.event
    if event.address:
        handle.event = Event(0)
        release_event(event, 1, gil_queue())
        release_python_objects()


@CORE.function
def listen(event: Event, listener: int) -> bool:
    """Have a READY message sent for a Python object. False if the event is ready already."""
    message = host_messages.new_message(host_messages.READY, listener)
    if add_listener(event, message):
        cpython.Py_IncRef(listener)  # in time, as the message's reader needs the GIL
        return True
    libc.free(message.address)
    return False


@CORE.function
def end_transfer(event: Event, failure: Failure, host_queue: Atomic) -> None:
    """Make a transfer's event ready, unless it is. `failure` is null for a success."""
    if value_of(event.state) == PENDING:
        if failure.address:
            fetch_add_relaxed(failure.references, 1)
        event.failure = failure
        set_ready(event, OVER, host_queue)


@CORE.function
def set_report(failure: Failure, report: int) -> None:
    cpython.Py_IncRef(report)
    failure.report = report
    advance(failure.explained, 1)


@CORE.function
def hold_new_failure(handle: FailureReference, report: int) -> None:
    handle.failure = new_failure()
    set_report(handle.failure, report)


@CORE.function
def drop_failure(handle: FailureReference) -> None:
    failure = handle.failure
    if failure.address:
        handle.failure = Failure(0)
        release_failure(failure, gil_queue())
        release_python_objects()


@CORE.function
def hold_transfer(
    handle: TransferReference, event: Event, failure: Failure, host_queue: Atomic
) -> None:
    fetch_add_relaxed(event.references, 1)
    fetch_add_relaxed(failure.references, 1)
    handle.event, handle.failure, handle.host_queue = event, failure, host_queue.address


@CORE.function
def drop_transfer(handle: TransferReference) -> None:
    event = handle.event
    if event.address:
        handle.event = Event(0)
        end_transfer(event, handle.failure, Atomic(handle.host_queue))
        release_failure(handle.failure, gil_queue())
        release_event(event, 1, gil_queue())
        release_python_objects()
