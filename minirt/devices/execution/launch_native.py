"""The structs of a launch, and how one fails.

A `LaunchPlan` is what all launches of one program on the same devices share. A `Launch` has one
`Task` for each local device. Its status is set once, by compare-and-exchange: by the first fault,
or else by the last task to finish.
"""

from minirt.devices.execution.blas_threads_native import Pools
from minirt.devices.memory import host_messages_native as host_messages
from minirt.devices.memory.allocator_native import Allocator, MemoryStats, align_to_line, obtain_for
from minirt.devices.memory.storage_native import (
    FAILING,
    Event,
    Failure,
    ResultLayout,
    Storage,
    entry_of,
    new_failure,
    release_event,
    set_ready,
    storages_of,
)
from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import (
    compare_exchange_acq_rel,
    fence_seq_cst,
    fetch_add_acq_rel,
    fetch_add_relaxed,
    load_acquire,
)
from minirt.native.language.structs import (
    CACHE_LINE,
    WORD,
    Atomic,
    Function,
    Struct,
    Words,
    inline,
    new_line,
)
from minirt.native.strided_native import StridedArray, size_sum
from minirt.native.threads import libc
from minirt.native.threads.fiber_native import Fiber
from minirt.native.threads.process_state_native import current_context
from minirt.native.threads.stopwatch_native import Stopwatch
from minirt.native.threads.wait_native import Waiter, interrupt

MAX_DEVICES = 2048
"""In each process of a job, whose process p numbers its devices from p times this."""
MAX_DEVICES_ALONE = 16384

UNDECIDED, ABORTED, SUCCEEDED = 0, 1, -1

# Kinds of fault. Higher layers number theirs from FIRST_FREE_KIND.
RAISED, OUT_OF_MEMORY, ASSERTION_FAILED, BAD_SLEEP, FIRST_FREE_KIND = range(5)


class DeviceState(MemoryStats):
    submitted: int = new_line()
    """Launches that ever took an in-flight slot. Written under the client's mutex."""
    completed: Atomic = new_line()
    """A signal: launches that ever gave theirs back."""
    feeds: int
    """The address of a `FeedPair`, from before the first plan that uses one."""
    # Totals over profiled launches.
    computing_ns: Atomic
    waiting_ns: Atomic
    copying_ns: Atomic
    sent_bytes: Atomic


RANDOM_GENERATORS = 3


class Stream(Struct):
    """The queue of one stream on one device, and the thread or fiber that runs it."""

    inbox: Atomic = new_line()
    waiter: Waiter = inline(starts_line=True)
    stopping: Atomic
    fiber: Fiber = inline(starts_line=True)
    fiber_spins: int
    python_thread: "Stream"
    """For a fiber, from before its first Python program: the thread that runs those for it."""
    tasks_run: Atomic
    """A signal, in a `python_thread`."""
    random_states: Words = inline(RANDOM_GENERATORS * WORD)
    stopwatch: Stopwatch = inline()
    computed: int
    """The compute time that no recorded event has yet."""
    # For `parallel_for`.
    loop_waiter: Waiter = inline()
    """It waits for workers as a thread, also on a fiber."""
    help_credit: int
    """The time that workers have saved of late, less the time spent waiting for them."""
    alone_until: int


class ClientState(Struct):
    mutex: int = inline(libc.PTHREAD_OBJECT_BYTES, starts_line=True)
    """Orders launches. Only host threads take it, and never across a wait."""
    oldest: "Launch"
    newest: "Launch"
    submitted: int
    inflight_limit: int
    is_closed: int
    job_launches: int
    """How many launches have spanned all the processes of a job."""
    stop_before: int
    """0, or after Ctrl-C the number of the first such launch that is refused."""
    host_queue: Atomic = new_line()


class Assertion(Struct):
    """A check on a launch's arguments or results. `shape_checks_native` explains the fields."""

    kind: int
    value: int
    dim: int
    position: int
    other: int
    other_dim: int
    line: Words
    line_length: int


class Entry(Function):
    """A program's code. It returns 0, or the status of an exception that it has stored."""

    def __call__(self, task: "Task", arguments: Words, exception: Words) -> int: ...


class LaunchHook(Function):
    def __call__(self, launch: "Launch") -> None: ...


class TaskHook(Function):
    def __call__(self, task: "Task") -> None: ...


class TaskGate(Function):
    """Says whether the task may go on."""

    def __call__(self, task: "Task") -> bool: ...


class FailureHook(Function):
    def __call__(self, launch: "Launch", failure: Failure) -> None: ...


class Transport(Struct):
    """What a launch calls in the course of its life if it spans processes."""

    number: LaunchHook
    """Called under the client's mutex, as the launch is queued."""
    enter: TaskGate
    """Called before a task starts."""
    start: TaskHook
    """Called when a task's inputs are ready."""
    fail: FailureHook
    """Called by whoever aborts the launch."""
    close: TaskHook
    """Called by the last local task. Brings in the statuses and remote shapes."""
    release: LaunchHook
    """Called before the launch's memory is freed."""


class DiscardError(Function):
    def __call__(self, record: int) -> None: ...


class LaunchPlan(Struct):
    client: ClientState
    size: int
    streams: Words
    """0 for a position in another process."""
    local_count: int
    local_positions: Words
    homes: Words
    """For each position: 0, or the inbox of the run queue on which its fiber should run."""
    needs_thread: bool
    """Whether the program runs Python code, which cannot move between stacks or threads."""
    transport: Transport
    spans_job: bool
    spins: int
    threads_per_core: int
    cores: int
    """How many this process's devices and workers may use between them."""
    always_shares: bool
    """Whether more were asked for than there are, so that waiting for workers is expected."""
    entry: Entry
    argument_count: int
    copies_arguments: bool
    """Whether a result never shares memory with an argument that lives on."""
    results: ResultLayout = inline()
    unit_dims: Words
    """For each argument, then each result: a dimension of length 1 that the kernel does not see,
    or -1."""
    argument_assertions: Assertion
    argument_assertion_count: int
    result_assertions: Assertion
    result_assertion_count: int
    shared_bytes: int
    """Zeroed memory that each launch sets aside for its tasks to meet in."""
    on_return: TaskHook
    """If not null, it runs when a task's kernel has returned."""
    on_finish: LaunchHook
    """If not null, it runs when all local tasks have ended, also after a failure."""
    rank_table: int
    """0, or the address of the communicators' `RankTable`."""
    feeds: int
    """Which of its devices' feeds the program uses."""
    on_failure: FailureHook
    """If not null, it runs before anyone can see the results fail."""
    blas: Pools
    """Null, unless the program calls BLAS, which then gets `blas_threads`."""
    blas_threads: int
    blas_gate_limit: int
    """0, unless the client has more devices than may be in BLAS at once."""
    program_data: int
    """The address of a struct of the program's own."""
    discard_error: DiscardError
    """Null, or what frees an error record that nobody will decode."""
    loaded_program: int
    """A reference to the Python object that owns this struct, until `references` is 0."""
    total: int
    """The address of the `Total` of its profiled launches."""
    longest_run_ns: int
    """Roughly, of its first local task, in a launch that was not aborted. It orders nothing."""
    references: Atomic = new_line()
    """One for the `Launcher`, and one for each launch. The last is dropped with acquire-release."""


class Input(StridedArray):
    """One argument. With a `count` of 0 it is a scalar for all tasks, and this is its view."""

    storages: Words
    count: int
    positions: Words
    """Null, unless the table is sparse."""
    is_donated: int
    scalar: Words = inline(16)


class TakeResult(Function):
    def __call__(self, task: "Task", index: int, view: StridedArray) -> None: ...


class ResultTaker(Struct):
    take_result: TakeResult


class Task(Struct):
    next: "Task" = new_line()
    launch: "Launch"
    position: int
    local_index: int
    arguments: Words
    stream: Stream
    waiter: Waiter
    scratch: int
    """A chain of allocations that peers may read until the whole launch is over."""
    has_returned: Atomic
    caller: ResultTaker
    """Null, unless a program is running another, whose results then go to this."""
    first_group_key: int
    """Where the group keys of the code that is running start among the launch's."""
    is_in_reduce_op: int
    sent_bytes: int
    """In a profile: what it has given to other devices, or taken from them in a reshard."""
    operation_start: int
    """In a profile: the time, and `sent_bytes`, before this operation."""
    operation_sent: int
    exception: Words = inline(8)
    allocator: Allocator = inline()


class Launch(Struct):
    status: Atomic = new_line()
    plan: LaunchPlan
    event: Event
    inputs: Input
    tasks: Task
    """By local index. A launch with no local device has one all the same, for `finish`."""
    shared: int
    recording: int
    """The profiler's `Recording`, or 0."""
    is_watched: Atomic
    program_state: Atomic
    """A word for the program's own use."""
    running: Atomic = new_line()
    """The tasks that have not ended, and then -1 once the launch has let go of its event."""
    is_over: Atomic
    """A signal. After it turns 1, no device touches the launch."""
    references: Atomic = new_line()
    newer: "Launch"
    sequence: int
    """Its place among the client's launches, from 1."""
    launch_id: int
    attachment: int
    """0, or a reference to the Python `Attachment`, until the launch is over."""
    malloc_address: int


@native
def current_task() -> Task:
    return Task(current_context())


@native
def local_device(plan: LaunchPlan, local_index: int) -> DeviceState:
    return DeviceState(plan.results.memory_stats[plan.local_positions[local_index]])


@native
def input_at(given: Input, position: int) -> Storage:
    return Storage(given.storages[entry_of(given.positions, given.count, position)])


@native
def result_table(launch: Launch, result: int) -> Words:
    return storages_of(launch.event, launch.plan.results.size, result)


@native
def result_at(launch: Launch, result: int, position: int) -> Storage:
    layout = launch.plan.results
    return Storage(result_table(launch, result)[entry_of(layout.positions, layout.size, position)])


@native
def is_aborted(launch: Launch) -> bool:
    return load_acquire(launch.status) > 0


@native
def _announce_failure(launch: Launch, failure: Failure) -> None:
    """After winning the status: wake the tasks, then fail the results."""
    plan, event = launch.plan, launch.event
    fetch_add_relaxed(failure.references, 1)
    fetch_add_relaxed(event.references, 1)
    event.failure = failure
    fence_seq_cst()
    for index in range(plan.local_count):
        stream = Stream(plan.streams[plan.local_positions[index]])
        is_delegated = plan.needs_thread and stream.python_thread.address != 0
        interrupt((stream.python_thread if is_delegated else stream).waiter)
    if plan.transport.address:
        plan.transport.fail(launch, failure)
    if plan.on_failure.address:
        plan.on_failure(launch, failure)
    set_ready(event, FAILING, plan.client.host_queue)
    release_event(event, 1, plan.client.host_queue)


@CORE.function
def abort(launch: Launch, failure: Failure) -> bool:
    """Fail the launch with a failure from elsewhere, unless its status is in."""
    if not compare_exchange_acq_rel(launch.status, UNDECIDED, ABORTED):
        return False
    _announce_failure(launch, failure)
    return True


@CORE.function
def fault(task: Task, kind: int, a: int, b: int, c: int, d: int) -> bool:
    """Fail the launch for something that this task found, unless its status is in."""
    launch = task.launch
    if not compare_exchange_acq_rel(launch.status, UNDECIDED, ABORTED):
        return False
    failure = new_failure()
    failure.launch = launch.address
    failure.position = task.position
    failure.kind = kind
    failure.details[0] = a
    failure.details[1] = b
    failure.details[2] = c
    failure.details[3] = d
    fetch_add_relaxed(launch.references, 1)  # for the message, as is the failure's first reference
    _announce_failure(launch, failure)
    host_messages.post(launch.plan.client.host_queue, host_messages.FAILED, failure.address)
    return True


@native
def out_of_memory(task: Task, nbytes: int) -> None:
    fault(task, OUT_OF_MEMORY, nbytes, 0, 0, 0)


@CORE.function
def allocate_scratch(task: Task, nbytes: int) -> int:
    """Line-aligned memory that lasts until the launch is over. Fails the launch and gives 0 if
    there is none."""
    link = Words(obtain_for(task.allocator.memory_stats, size_sum(nbytes, 2 * CACHE_LINE)))
    if link.address == 0:
        out_of_memory(task, nbytes)
        return 0
    link[0] = task.scratch
    task.scratch = link.address
    return align_to_line(link.address + WORD)


@native
def release_plan(plan: LaunchPlan, host_queue: Atomic) -> None:
    if fetch_add_acq_rel(plan.references, -1) == 1:
        host_messages.post(host_queue, host_messages.RELEASED, plan.loaded_program)


@native
def release_launch_to(launch: Launch, host_queue: Atomic) -> None:
    if fetch_add_acq_rel(launch.references, -1) == 1:
        if launch.plan.transport.address:
            launch.plan.transport.release(launch)
        release_plan(launch.plan, host_queue)
        libc.free(launch.malloc_address)


@CORE.function
def release_launch(launch: Launch) -> None:
    release_launch_to(launch, launch.plan.client.host_queue)


def process_of(device_id: int) -> int:
    """In a job of several processes."""
    return device_id // MAX_DEVICES
