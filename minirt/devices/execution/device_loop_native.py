"""A stream's native loop: take a task, wait for its inputs, run it, finish the launch."""

from minirt.devices.execution import (
    kernel_support_native,  # noqa: F401  (defines symbols)
    slots_native,  # noqa: F401  (its functions are in CORE)
)
from minirt.devices.execution.arguments_native import hide_unit_dim, take_donation
from minirt.devices.execution.launch_native import (
    RAISED,
    RANDOM_GENERATORS,
    SUCCEEDED,
    UNDECIDED,
    Launch,
    Stream,
    Task,
    abort,
    fault,
    input_at,
    is_aborted,
    local_device,
    result_table,
)
from minirt.devices.execution.operation_totals_native import end_run
from minirt.devices.execution.recording_native import Recording, release_recording, resume_compute
from minirt.devices.execution.shape_checks_native import check_arguments, check_results
from minirt.devices.memory import host_messages_native as host_messages
from minirt.devices.memory.allocator_native import MemoryStats, free_all, open_allocator
from minirt.devices.memory.cache_native import give_back
from minirt.devices.memory.storage_native import (
    FAILING,
    OVER,
    Storage,
    empty_storage,
    release_event,
    release_storages,
    set_ready,
)
from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import (
    compare_exchange_acq_rel,
    fence_seq_cst,
    fetch_add_acq_rel,
    store_release,
)
from minirt.native.language.structs import Words
from minirt.native.strided_native import StridedArray
from minirt.native.threads import libc
from minirt.native.threads.affinity_native import migrate_after_task
from minirt.native.threads.clock_native import roughly_now
from minirt.native.threads.fiber_native import ResumeHook, yield_fiber
from minirt.native.threads.gate_native import enter_gate, leave_gate
from minirt.native.threads.process_state_native import count_awake, set_context
from minirt.native.threads.stack_native import set_stack_limit, thread_stack_floor
from minirt.native.threads.wait_native import (
    FOREVER,
    REACHED,
    advance,
    increment,
    interrupt,
    now,
    push,
    spin,
    take_all,
    value_of,
    wait_slowly,
    wait_unstoppably,
)


@native
def _await_inputs(task: Task) -> bool:
    """An input that failed fails this launch too, with the same failure."""
    launch, waiter = task.launch, task.waiter
    for index in range(launch.plan.argument_count):
        given = launch.inputs[index]
        if given.count == 0:
            task.arguments[index] = given.address
            continue
        # An input on other devices than the launch's is an Array, whose storages share one event.
        storage = input_at(given, task.position)
        task.arguments[index] = storage.address
        state = storage.event.state
        if (
            not spin(waiter, state, FAILING)
            and wait_slowly(waiter, state, FAILING, FOREVER) != REACHED
        ):
            return False
        if storage.event.failure.address:
            abort(launch, storage.event.failure)
            return False
    return not is_aborted(launch)


@native
def _prepare_arguments(task: Task) -> bool:
    launch = task.launch
    for index in range(launch.plan.argument_count):
        view = StridedArray(task.arguments[index])
        if launch.inputs[index].count and launch.inputs[index].is_donated and view.ndim:
            view = take_donation(task, Storage(view.address))
        if view.address != 0 and launch.plan.unit_dims[index] >= 0:
            view = hide_unit_dim(task, view, launch.plan.unit_dims[index])
        if view.address == 0:
            return False
        task.arguments[index] = view.address
    return True


@native
def _free_scratch(launch: Launch) -> None:
    for index in range(launch.plan.local_count):
        link = launch.tasks[index].scratch
        while link:
            following = Words(link)[0]
            give_back(link)
            link = following


@CORE.function
def finish(task: Task) -> None:
    """End the launch. Memory and in-flight slots are given back before any waiter can tell."""
    launch = task.launch
    plan, event, host_queue = launch.plan, launch.event, launch.plan.client.host_queue
    if plan.on_finish.address and plan.local_count != 0:
        plan.on_finish(launch)
    if plan.transport.address:
        plan.transport.close(task)
        for index in range(plan.local_count):
            free_all(launch.tasks[index].allocator)
    if plan.local_count != 0 and not is_aborted(launch):
        check_results(task)
    succeeded = compare_exchange_acq_rel(launch.status, UNDECIDED, SUCCEEDED)
    results, result_count = result_table(launch, 0), plan.results.count * plan.results.size
    if not succeeded:
        # Whoever won the status may still be announcing the failure.
        wait_unstoppably(task.waiter, event.state, FAILING)
        for index in range(result_count):
            empty_storage(Storage(results[index]), host_queue)
    release_storages(results, result_count, host_queue)
    for index in range(plan.argument_count):
        release_storages(launch.inputs[index].storages, launch.inputs[index].count, host_queue)
    _free_scratch(launch)
    if launch.attachment:
        host_messages.post(host_queue, host_messages.RELEASED, launch.attachment)
    if launch.recording:
        release_recording(Recording(launch.recording))
    for index in range(plan.local_count):
        increment(local_device(plan, index).completed)
    if succeeded:
        set_ready(event, OVER, host_queue)
    else:
        advance(event.state, OVER)
    store_release(launch.running, -1)
    release_event(event, 1, host_queue)
    advance(launch.is_over, 1)


@native
def _depart(task: Task) -> None:
    """The count's acquire-release chain shows the last task what all the others wrote."""
    launch = task.launch
    # After a failure, the transport may be sending the task's arrays until the launch's epilogue.
    if launch.plan.transport.address == 0 or not is_aborted(launch):
        free_all(task.allocator)
    if fetch_add_acq_rel(launch.running, -1) == 1:
        finish(task)


@CORE.function
def _limit_blas_again(task: int) -> None:
    plan = Task(task).launch.plan
    plan.blas.limit_this_thread(plan.blas, plan.blas_threads)


@native
def _clock_for(task: Task, may_move: bool) -> int:
    """As exact as the task needs: two exact readings take a third of a fiber's shortest task."""
    if may_move:
        return now()
    return roughly_now() if task.local_index == 0 else 0


@native
def _call_entry(task: Task) -> int:
    plan, start = task.launch.plan, now() if task.launch.recording else 0
    set_context(task.address)
    if plan.blas.address:
        plan.blas.enter(plan.blas, plan.blas_threads)
        task.stream.fiber.on_resume = ResumeHook.of(_limit_blas_again)
        task.stream.fiber.calls_blas = True
        if plan.blas_gate_limit != 0 and task.waiter.fiber == 0 and not plan.needs_thread:
            enter_gate(plan.blas_gate_limit)
            task.waiter.gate_limit = plan.blas_gate_limit
    if start:
        resume_compute(task)
    may_move = plan.local_count > 1 and task.waiter.fiber == 0
    began = _clock_for(task, may_move)
    exit_code = plan.entry(task, task.arguments, task.exception)
    took = _clock_for(task, may_move) - began
    if task.local_index == 0 and took > plan.longest_run_ns and not is_aborted(task.launch):
        plan.longest_run_ns = took
    if may_move:
        migrate_after_task(task.waiter, took)
    if plan.blas.address:
        task.stream.fiber.on_resume, task.stream.fiber.calls_blas = ResumeHook(0), False
        if task.waiter.gate_limit:
            task.waiter.gate_limit = 0
            leave_gate()
        plan.blas.leave(plan.blas)
    if start:
        end_run(task, start)
    return exit_code


@native
def _run(stream: Stream, task: Task) -> None:
    launch, plan = task.launch, task.launch.plan
    task.stream, task.waiter = stream, stream.waiter
    stream.waiter.stop = launch.status.address
    stream.waiter.spins = plan.spins
    stream.waiter.threads_per_core = plan.threads_per_core
    open_allocator(
        task.allocator,
        MemoryStats(plan.results.memory_stats[task.position]),
        plan.client.host_queue,
    )
    may_start = plan.transport.address == 0 or plan.transport.enter(task)
    may_start = may_start and _await_inputs(task) and check_arguments(task)
    if may_start and plan.transport.address != 0:
        plan.transport.start(task)
    if may_start and _prepare_arguments(task):
        exit_code = _call_entry(task)
        if exit_code == 0:
            # One that has only caught the abort must not be blamed for returning early.
            if plan.on_return.address and not is_aborted(launch):
                plan.on_return(task)
        elif fault(task, RAISED, exit_code, 0, 0, 0):
            # The exception may point into this task's memory, which the next launch may need.
            wait_unstoppably(task.waiter, launch.event.failure.explained, 1)
        elif plan.discard_error.address:
            plan.discard_error(task.exception[0])
    if plan.on_failure.address and is_aborted(launch):
        # The next launch must not start before that hook has run.
        wait_unstoppably(task.waiter, launch.event.state, FAILING)
    _depart(task)


@native
def _delegate(stream: Stream, task: Task) -> None:
    """Have the fiber's thread for Python run the task, and wait until it has."""
    thread = stream.python_thread
    count = value_of(thread.tasks_run)
    push(thread.inbox, task.address)
    wait_unstoppably(stream.waiter, thread.tasks_run, count + 1)


@native
def _move_home(stream: Stream, task: Task) -> None:
    fiber, home = stream.fiber, task.launch.plan.homes[task.position]
    fiber.spins = stream.fiber_spins
    if home and home != fiber.inbox:
        fiber.inbox = home
        yield_fiber(fiber)


@native
def _await_task(stream: Stream) -> bool:
    """An idle stream does not spin, as the host may need its core. False after `dismiss`."""
    waiter = stream.waiter
    waiter.stop, waiter.spins, stream.fiber.spins = stream.stopping.address, 0, 0
    return spin(waiter, stream.inbox, 1) or wait_slowly(waiter, stream.inbox, 1, FOREVER) == REACHED


@CORE.blocking
def serve(stream: Stream) -> None:
    """Run tasks until `dismiss`, on a thread or a fiber."""
    is_fiber = stream.waiter.fiber != 0
    if not is_fiber:
        set_stack_limit(stream.waiter, thread_stack_floor())
        stream.waiter.is_device = True
        count_awake(1)
    while _await_task(stream):
        task = Task(take_all(stream.inbox))
        while task.address:
            following, needs_thread = task.next, task.launch.plan.needs_thread
            if is_fiber and needs_thread:
                _delegate(stream, task)
            else:
                if is_fiber:
                    _move_home(stream, task)
                _run(stream, task)
                if needs_thread:
                    increment(stream.tasks_run)
            task = following
    if not is_fiber:
        count_awake(-1)
    for generator in range(RANDOM_GENERATORS):
        libc.free(stream.random_states[generator])


@CORE.function
def dismiss(stream: Stream) -> None:
    store_release(stream.stopping, 1)
    fence_seq_cst()
    interrupt(stream.waiter)
