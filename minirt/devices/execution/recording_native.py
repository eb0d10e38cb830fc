"""What devices record for the profiler.

A launch takes a reference to the current recording as it is submitted, under the GIL, so that
cannot be replaced meanwhile. An event's `end` is stored last, with release: until then it is 0.
"""

from minirt.devices.execution.launch_native import DeviceState, Launch, Task
from minirt.devices.memory.storage_native import PENDING, Storage
from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import (
    fetch_add_acq_rel,
    fetch_add_relaxed,
    load_relaxed,
    store_release,
)
from minirt.native.language.structs import Atomic, Struct, inline, new_line
from minirt.native.threads import libc
from minirt.native.threads.process_state_native import process
from minirt.native.threads.stopwatch_native import start_stopwatch, stop_stopwatch
from minirt.native.threads.wait_native import FOREVER, REACHED, now, spin, value_of, wait_slowly

# Kinds of event. A collective's kind is its operation, from 0 up.
SUBMITTED = -1
"""`subject` is the host's thread."""
RAN = -2
USED = -3
"""`subject` is the sequence number of a launch whose pending result this one takes."""
SLEPT = -4
"""`subject` is the nanoseconds that the kernel asked for."""
MARKED = -5
"""`subject` is the address of a C string, which the recording owns."""
FETCHED = -6
"""A reshard took `sent_bytes` from the device whose `DeviceState` is `subject`."""
OPERATED = -7
"""An array program ran the operation whose `Total` is `subject`."""

NO_PEER = -1


class RecordedEvent(Struct):
    kind: int
    plan: int
    sequence: int
    position: int
    start: int
    end: Atomic
    computed: int
    """For how long the task computed since its previous event."""
    subject: int
    """For a collective, its `RankEntry`."""
    wait_start: int
    waited: int
    nbytes: int
    """Of a collective's operands."""
    sent_bytes: int
    # For a call that involves only some ranks of its group. Otherwise NO_PEER.
    source: int
    target: int
    tag: int


class Recording(Struct):
    references: Atomic
    capacity: int
    operation_capacity: int
    """Operations have room of their own, so that they push nothing else out."""
    has_marks: Atomic
    taken: Atomic = new_line()
    operations: Atomic
    dropped: Atomic
    first: RecordedEvent = inline(starts_line=True)


class RecordingReference(Struct):
    recording: Recording


@CORE.function
def start_recording(handle: RecordingReference, capacity: int) -> bool:
    """Make a recording the current one. False if there is no memory for it."""
    room = capacity + (capacity >> 2)
    recording = Recording(libc.calloc(1, Recording.SIZE + room * RecordedEvent.SIZE))
    if recording.address:
        recording.references.value = 1
        recording.capacity, recording.operation_capacity = capacity, capacity >> 2
        process().recording = recording.address
        handle.recording = recording
    return recording.address != 0


@CORE.function
def stop_recording(handle: RecordingReference) -> None:
    if process().recording == handle.recording.address:
        process().recording = 0


@CORE.function
def release_recording(recording: Recording) -> None:
    if fetch_add_acq_rel(recording.references, -1) == 1:
        room = recording.capacity + recording.operation_capacity
        for index in range(min(recording.taken.value, room) * recording.has_marks.value):
            if recording.first[index].kind == MARKED:
                libc.free(recording.first[index].subject)
        libc.free(recording.address)


@CORE.function
def drop_recording(handle: RecordingReference) -> None:
    if handle.recording.address:
        stop_recording(handle)
        release_recording(handle.recording)
        handle.recording = Recording(0)


@CORE.function
def _new_event(launch: Launch, kind: int, start: int, subject: int) -> RecordedEvent:
    """Null if the recording is full. Its last quarter is left to launches."""
    recording = Recording(launch.recording)
    limit = recording.capacity - (0 if RAN <= kind <= SUBMITTED else recording.capacity >> 2)
    limit += min(load_relaxed(recording.operations), recording.operation_capacity)
    index = (
        fetch_add_relaxed(recording.taken, 1) if load_relaxed(recording.taken) < limit else limit
    )
    if index >= limit:
        fetch_add_relaxed(recording.dropped, 1)
        return RecordedEvent(0)
    event = recording.first[index]
    event.kind, event.start, event.subject = kind, start, subject
    event.plan, event.sequence = launch.plan.address, launch.sequence
    event.source = event.target = NO_PEER
    return event


@CORE.function
def new_task_event(task: Task, kind: int, start: int, subject: int) -> RecordedEvent:
    """Null if the recording is full. Call while the task's compute time is paused."""
    event = _new_event(task.launch, kind, start, subject)
    if event.address:
        event.position, event.computed = task.position, task.stream.computed
    task.stream.computed = 0
    return event


@native
def end_event(event: RecordedEvent, end: int) -> None:
    if event.address:
        store_release(event.end, end)


@native
def device_of(task: Task) -> DeviceState:
    return DeviceState(task.allocator.memory_stats.address)


@CORE.function
def pause_compute(task: Task) -> int:
    """In a profiled launch: what the task does from now is not its own work. Returns the time."""
    time = now()
    computed = stop_stopwatch(task.stream.stopwatch, time)
    task.stream.computed += computed
    fetch_add_relaxed(device_of(task).computing_ns, computed)
    return time


@CORE.function
def resume_compute(task: Task) -> None:
    start_stopwatch(task.stream.stopwatch)


@CORE.function
def wait_for_host(task: Task, signal: Atomic, target: int) -> bool:
    """False if the launch has failed."""
    start = pause_compute(task) if task.launch.recording else 0
    waiter = task.waiter
    reached = (
        spin(waiter, signal, target) or wait_slowly(waiter, signal, target, FOREVER) == REACHED
    )
    if start:
        fetch_add_relaxed(device_of(task).waiting_ns, now() - start)
        resume_compute(task)
    return reached


@CORE.function
def record_submission(launch: Launch) -> None:
    launch.recording, launch.event.producer = process().recording, launch.sequence
    fetch_add_relaxed(Recording(launch.recording).references, 1)
    time, latest = now(), 0
    for index in range(launch.plan.argument_count):
        given = launch.inputs[index]
        for entry in range(given.count):
            needed = Storage(given.storages[entry]).event
            if needed.producer and needed.producer != latest and value_of(needed.state) == PENDING:
                latest = needed.producer
                end_event(_new_event(launch, USED, time, latest), time)
    end_event(_new_event(launch, SUBMITTED, now(), libc.pthread_self()), now())


@CORE.function
def record_run(task: Task, start: int, end: int) -> None:
    event = new_task_event(task, RAN, start, 0)
    if event.address:
        event.sent_bytes = task.sent_bytes
    end_event(event, end)


@CORE.function
def record_fetch(task: Task, source: Storage, nbytes: int) -> None:
    holder = DeviceState(source.memory_stats.address)
    if holder.address != device_of(task).address:
        fetch_add_relaxed(holder.sent_bytes, nbytes)
        task.sent_bytes += nbytes
        time = pause_compute(task)
        event = new_task_event(task, FETCHED, time, holder.address)
        if event.address:
            event.sent_bytes = nbytes
        end_event(event, time)
        resume_compute(task)


@CORE.function
def record_operation(task: Task, total: int, start: int, end: int, sent: int) -> None:
    """One that does not fit is not missed: the totals count it anyway."""
    recording = Recording(task.launch.recording)
    if load_relaxed(recording.operations) < recording.operation_capacity:
        fetch_add_relaxed(recording.operations, 1)
        event = _new_event(task.launch, OPERATED, start, total)
        if event.address:
            event.position, event.sent_bytes = task.position, sent
        end_event(event, end)
