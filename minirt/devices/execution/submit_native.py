"""Submitting a launch: the in-flight limit, its structs, and one order for all queues."""

from minirt.devices.execution.device_loop_native import finish
from minirt.devices.execution.launch_native import (
    ClientState,
    Input,
    Launch,
    LaunchPlan,
    Stream,
    Task,
    local_device,
    release_launch,
    release_launch_to,
    release_plan,
)
from minirt.devices.execution.recording_native import record_submission
from minirt.devices.memory import host_messages_native as host_messages
from minirt.devices.memory.allocator_native import align_to_line
from minirt.devices.memory.handles_native import Argument, EventReference, hold_event, hold_result
from minirt.devices.memory.storage_native import (
    FAILING,
    PENDING,
    SCALAR_BYTES,
    Failure,
    new_event,
    retain_storages,
    set_ready,
)
from minirt.native import cpython
from minirt.native.builtin_native import data_of
from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import (
    copy_bytes,
    fetch_add_relaxed,
    load_relaxed,
    store_relaxed,
    zero_bytes,
)
from minirt.native.language.structs import CACHE_LINE, WORD, Struct, Words
from minirt.native.threads import libc
from minirt.native.threads.clock_native import roughly_now
from minirt.native.threads.process_state_native import process
from minirt.native.threads.wait_native import push, value_of

SUBMITTED, CLOSED, NO_MEMORY, THROTTLED, STOPPED = range(5)

_REAP_ALL_EVERY = 256


class Submission(Struct):
    """The options of one launch, and what the caller learns of it."""

    launch_id: int
    skips_throttle: int
    donated: Words
    """Null, or a flag for each argument."""
    attachment: int
    """0, or a Python object for the launch to hold. The caller then needs the GIL."""
    event: EventReference
    """Null, or a handle to fill with the launch's event."""
    throttled_position: int
    """After THROTTLED: a device that is at its limit."""
    has_donated: int
    """After SUBMITTED: whether any of `donated` is set."""
    pending: Launch
    """After SUBMITTED: the launch, which holds its inputs but does not start before `enqueue`."""


class PlanReference(Struct):
    plan: LaunchPlan


class LaunchTable(Struct):
    table: Words
    count: int


@CORE.function
def open_client(client: ClientState) -> None:
    libc.pthread_mutex_init(client.mutex, 0)


@native
def _reap(client: ClientState, all_of_them: bool) -> None:
    """Free launches that are over. Freeing here keeps the devices off the client's mutex."""
    launch, kept = client.oldest, Launch(0)
    while launch.address:
        newer = launch.newer
        if value_of(launch.is_over):
            if kept.address:
                kept.newer = newer
            else:
                client.oldest = newer
            release_launch(launch)
        elif all_of_them:
            kept = launch
        else:
            return
        launch = newer
    client.newest = kept


@native
def _new_launch(plan: LaunchPlan, arguments: Argument) -> Launch:
    argument_bytes = align_to_line(WORD * plan.argument_count)
    task_count = max(plan.local_count, 1)
    head = Launch.SIZE + task_count * Task.SIZE + plan.shared_bytes
    nbytes = head + task_count * argument_bytes + plan.argument_count * Input.SIZE
    for index in range(plan.argument_count):
        if arguments[index].table.address:
            copies = 2 if arguments[index].positions.address else 1
            nbytes += copies * WORD * arguments[index].count
    malloc_address = libc.malloc(nbytes + CACHE_LINE)
    if malloc_address == 0:
        return Launch(0)
    event = new_event(plan.results, 2)  # each storage is held by the launch and by the caller
    if event.address == 0:
        libc.free(malloc_address)
        return Launch(0)

    launch = Launch(align_to_line(malloc_address))
    zero_bytes(launch.address, head)
    launch.malloc_address = malloc_address
    launch.plan = plan
    fetch_add_relaxed(plan.references, 1)
    launch.event = event
    launch.running.value = plan.local_count
    launch.references.value = 1
    launch.tasks = Task(launch.address + Launch.SIZE)
    launch.shared = launch.tasks[task_count].address
    for index in range(task_count):
        task = launch.tasks[index]
        task.launch = launch
        task.position, task.local_index = plan.local_positions[index], index
        task.arguments = Words(launch.address + head + index * argument_bytes)
    launch.inputs = Input(launch.address + head + task_count * argument_bytes)
    table = launch.inputs[plan.argument_count].address
    for index in range(plan.argument_count):
        argument, given = arguments[index], launch.inputs[index]
        given.is_donated = 0
        if argument.table.address:
            given.storages = Words(table)
            given.count = argument.count
            copy_bytes(table, argument.table.address, WORD * argument.count)
            retain_storages(given.storages, argument.count)
            table += WORD * argument.count
            given.positions = Words(table if argument.positions.address else 0)
            if given.positions.address:
                copy_bytes(table, argument.positions.address, WORD * argument.count)
                table += WORD * argument.count
        else:
            given.count = given.ndim = 0
            given.data = given.scalar.address
            copy_bytes(given.data, argument.scalar.address, SCALAR_BYTES)
    return launch


@native
def _throttled_position(plan: LaunchPlan) -> int:
    """A device that has no in-flight slot left, or -1."""
    for index in range(plan.local_count):
        device = local_device(plan, index)
        if device.submitted - value_of(device.completed) >= plan.client.inflight_limit:
            return plan.local_positions[index]
    return -1


@native
def _register(launch: Launch) -> None:
    """Take the in-flight slots, and the launch's place in the client's order."""
    plan, client = launch.plan, launch.plan.client
    for index in range(plan.local_count):
        local_device(plan, index).submitted += 1
    client.submitted += 1
    client.job_launches += int(plan.spans_job)
    launch.sequence = client.submitted
    if client.newest.address:
        client.newest.newer = launch
    else:
        client.oldest = launch
    client.newest = launch
    if process().recording:
        record_submission(launch)


@native
def _apply(options: Submission, launch: Launch) -> None:
    launch.launch_id = options.launch_id
    for index in range(launch.plan.argument_count if options.donated.address else 0):
        launch.inputs[index].is_donated = options.donated[index]
        options.has_donated |= options.donated[index]
    if options.has_donated:
        store_relaxed(process().last_donation, roughly_now())
    if options.attachment:
        cpython.Py_IncRef(options.attachment)
        launch.attachment = options.attachment
    if options.event.address:
        hold_event(options.event, launch.event)
    options.pending = launch


@native
def _push_tasks(launch: Launch) -> None:
    plan = launch.plan
    if plan.transport.address:
        plan.transport.number(launch)
    for index in range(plan.local_count):
        task = launch.tasks[index]
        push(Stream(plan.streams[task.position]).inbox, task.address)
    if plan.local_count == 0:
        finish(launch.tasks)


@native
def _submit(plan: LaunchPlan, arguments: Argument, results: Words, options: Submission) -> int:
    client = plan.client
    if client.is_closed:
        return CLOSED
    if plan.spans_job and client.stop_before == client.job_launches + 1:
        return STOPPED
    position = (
        -1 if options.address != 0 and options.skips_throttle != 0 else _throttled_position(plan)
    )
    if position >= 0:
        if options.address:
            options.throttled_position = position
        return THROTTLED
    launch = _new_launch(plan, arguments)
    if launch.address == 0:
        return NO_MEMORY
    _register(launch)
    for index in range(plan.results.count):
        hold_result(Argument(results[index]), launch.event, plan.results, index)
    if options.address:
        _apply(options, launch)
    else:
        _push_tasks(launch)
    _reap(client, client.submitted & (_REAP_ALL_EVERY - 1) == 0)
    return SUBMITTED


@CORE.function
def submit(plan: LaunchPlan, arguments: Argument, results: Words, options: Submission) -> int:
    """Make a launch, and fill the empty handles whose addresses are in `results`.

    With null `options` it is queued at once. Otherwise that is left to `enqueue`, so that the
    caller can first drop what it donates. This never waits.
    """
    libc.pthread_mutex_lock(plan.client.mutex)
    outcome = _submit(plan, arguments, results, options)
    libc.pthread_mutex_unlock(plan.client.mutex)
    return outcome


@CORE.function
def submit_from_python(
    plan: LaunchPlan, arguments: Argument, handles: int, options: Submission
) -> int:
    """`submit`, for a list of `handles` that skipped `Handle.__init__`, which is slow to call."""
    results = Words(host_messages.allocate_small(WORD * (plan.results.count + 1)))
    for index in range(plan.results.count):
        handle = cpython.PyList_GetItem(handles, index)
        cpython.PyObject_GC_UnTrack(handle)
        results[index] = data_of(handle)
    outcome = submit(plan, arguments, results, options)
    libc.free(results.address)
    return outcome


@CORE.function
def enqueue(options: Submission) -> None:
    """Queue the pending launch, if there is one."""
    launch = options.pending
    if launch.address:
        options.pending = Launch(0)
        client = launch.plan.client
        libc.pthread_mutex_lock(client.mutex)
        _push_tasks(launch)
        libc.pthread_mutex_unlock(client.mutex)


@CORE.function
def hold_plan(handle: PlanReference, plan: LaunchPlan, loaded_program: int) -> None:
    """Take the first reference to a new plan."""
    cpython.Py_IncRef(loaded_program)
    plan.loaded_program = loaded_program
    plan.references.value = 1
    handle.plan = plan


@CORE.function
def drop_plan(handle: PlanReference) -> None:
    plan = handle.plan
    if plan.address:
        handle.plan = LaunchPlan(0)
        release_plan(plan, host_messages.gil_queue())
        host_messages.release_python_objects()


@CORE.function
def hold_unfinished(handle: LaunchTable, client: ClientState) -> None:
    """Retain and list the launches that are not over, oldest first."""
    libc.pthread_mutex_lock(client.mutex)
    _reap(client, True)
    count = 0
    launch = client.oldest
    while launch.address:
        count += 1
        launch = launch.newer
    handle.table = Words(host_messages.allocate_small(WORD * (count + 1)))
    handle.count = count
    launch = client.oldest
    for index in range(count):
        fetch_add_relaxed(launch.references, 1)
        handle.table[index] = launch.address
        launch = launch.newer
    libc.pthread_mutex_unlock(client.mutex)


@CORE.function
def drop_launches(handle: LaunchTable) -> None:
    for index in range(handle.count):
        # Not to the client's queue, as its service thread may have ended.
        release_launch_to(Launch(handle.table[index]), host_messages.gil_queue())
    libc.free(handle.table.address)
    handle.table = Words(0)
    handle.count = 0
    host_messages.release_python_objects()


@CORE.function
def time_since_donation() -> int:
    return roughly_now() - load_relaxed(process().last_donation)


@CORE.function
def fail_pending_results(client: ClientState, failure: Failure) -> None:
    """In a forked child, whose only thread this is. The client's mutex may be held for good."""
    launch = client.oldest
    while launch.address:
        if launch.running.value >= 0 and value_of(launch.event.state) == PENDING:
            fetch_add_relaxed(failure.references, 1)
            launch.event.failure = failure
            set_ready(launch.event, FAILING, client.host_queue)
        launch = launch.newer


@CORE.function
def close_client(client: ClientState) -> None:
    libc.pthread_mutex_lock(client.mutex)
    client.is_closed = 1
    libc.pthread_mutex_unlock(client.mutex)
