"""`parallel_for`: one device's loop, shared with the workers on the cores that are idle.

Each thread of a shared loop has a seat, with a range of chunks. It takes them from the front, and
then steals the back half of another seat's, so no word is written by all. The seats form a tree:
each thread offers its children's seats to workers, and collects them before it leaves. The caller
has the root, and does whatever nobody else has begun.

A range is one word, changed by compare-and-exchange, and guards no other memory: an offer publishes
the loop, and the end of an errand publishes what its chunks wrote.
"""

from minirt.devices.execution.launch_native import LaunchPlan, Stream, Task, current_task
from minirt.devices.memory.allocator_native import (
    NO_LIMIT,
    MemoryStats,
    align_to_line,
    release_bytes,
    reserve_bytes,
)
from minirt.devices.memory.cache_native import Cache, cache_at, give_back, obtain
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import (
    compare_exchange_acq_rel,
    divide,
    fetch_max_relaxed,
    load_relaxed,
    stack,
    store_relaxed,
)
from minirt.native.language.structs import CACHE_LINE, Atomic, Function, Struct, inline, new_line
from minirt.native.strided_native import size_sum
from minirt.native.threads import libc
from minirt.native.threads.affinity_native import current_core, leave_core
from minirt.native.threads.clock_native import MICROSECOND, MILLISECOND, now, thread_time
from minirt.native.threads.process_state_native import CORE_COUNT, set_context
from minirt.native.threads.waiter_native import SPINS, Waiter
from minirt.native.threads.workers_native import (
    WORKERS,
    Errand,
    RunErrand,
    Worker,
    offer,
    recall,
    spare_cores,
)

_CHILDREN = 4
_MOST_SHARED_CHUNKS = 2**31 - 1
_LOW_HALF = 2**32 - 1

# A worker that loses its core to another process makes the caller wait for a time slice. Once that
# has cost a stream more than workers have saved it of late, it works alone for a multiple of the
# loss.
_MOST_CREDIT_NS = 4 * MILLISECOND
_ALONE_PER_LOSS = 32
_LONGEST_ALONE_NS = 200 * MILLISECOND
_SHORTER_THAN_A_SLICE_NS = 100 * MICROSECOND


class Workspace(Struct):
    """One thread's scratch memory, for one loop. It counts towards the device's limit."""

    memory_stats: MemoryStats
    """Null outside a task."""
    cache: Cache
    memory: int
    nbytes: int


class Chunk(Function):
    """A loop's body. It returns 0, or a code that says why it failed."""

    def __call__(self, arguments: int, chunk: int, workspace: Workspace) -> int: ...


class _Seat(Errand):
    loop: "_Loop"
    index: int
    tries: int
    """How many workers its parent has asked."""
    remaining: Atomic = new_line()
    """The first chunk in the high half, and the end in the low. Both count from `loop.first`."""
    # What it and the seats below it did.
    failed_chunk: int
    code: int
    flags: int
    helped_ns: int


class _Loop(Struct):
    function: Chunk = new_line()
    arguments: int
    first: int
    count: int
    plan: LaunchPlan
    memory_stats: MemoryStats
    local_index: int
    caller_core: int
    seat_count: int
    skipped: Atomic
    """How many chunks at the end need not run, as one before them has failed."""
    environment: int = inline(libc.FENV_BYTES)
    seats: _Seat = inline(CORE_COUNT * _Seat.SIZE, starts_line=True)


_LOOP_BYTES = _Loop.SIZE + CACHE_LINE


@native
def open_workspace(memory: int) -> Workspace:
    """An empty one at `memory`, for the running task if there is one."""
    task, workspace = current_task(), Workspace(memory)
    workspace.memory_stats = task.allocator.memory_stats if task.address else MemoryStats(0)
    workspace.cache = cache_at(workspace.memory_stats.cache if task.address else current_core())
    workspace.memory = workspace.nbytes = 0
    return workspace


@WORKERS.function
def empty_workspace(workspace: Workspace) -> None:
    if workspace.nbytes != 0 and workspace.memory_stats.address != 0:
        release_bytes(workspace.memory_stats, workspace.nbytes)
    give_back(workspace.memory)
    workspace.memory = workspace.nbytes = 0


@WORKERS.function
def scratch(workspace: Workspace, nbytes: int) -> int:
    """Line-aligned memory for a chunk, until it returns or asks again. 0 if there is none."""
    if nbytes > workspace.nbytes or workspace.memory == 0:
        empty_workspace(workspace)
        stats = workspace.memory_stats
        if stats.address == 0 or reserve_bytes(stats, nbytes):
            room = stats.limit - load_relaxed(stats.in_use) if stats.address else NO_LIMIT
            workspace.memory = obtain(workspace.cache, size_sum(nbytes, CACHE_LINE), room)
            workspace.nbytes = nbytes
    return align_to_line(workspace.memory)


@native
def _length(remaining: int) -> int:
    return (remaining & _LOW_HALF) - (remaining >> 32)


@native
def _next_chunk(seat: _Seat) -> int:
    """-1 if all have been taken."""
    while _length(own := load_relaxed(seat.remaining)):
        if compare_exchange_acq_rel(seat.remaining, own, own + (1 << 32)):
            return own >> 32
    loop, index = seat.loop, seat.index
    for _ in range(loop.seat_count - 1):
        index = index + 1 if index + 1 < loop.seat_count else 0
        other = loop.seats[index].remaining
        while _length(seen := load_relaxed(other)):
            kept = seen - ((_length(seen) + 1) >> 1)
            if compare_exchange_acq_rel(other, seen, kept):
                chunk = kept & _LOW_HALF
                store_relaxed(seat.remaining, (chunk + 1) << 32 | seen & _LOW_HALF)
                return chunk
    return -1


@native
def _children_end(seat: _Seat) -> int:
    return min(_CHILDREN * (seat.index + 1) + 1, seat.loop.seat_count)


@native
def _recruit(seat: _Seat, is_first_time: bool) -> None:
    """The same seat goes to the same worker if it can, whose cache may hold its data."""
    loop = seat.loop
    spare = spare_cores(loop.plan.cores)
    for index in range(_CHILDREN * seat.index + 1, min(_children_end(seat), spare + 1)):
        child = loop.seats[index]
        if child.worker.address == 0:
            usual = divide(loop.local_index * spare, loop.plan.local_count) + index - 1
            for _ in range(spare if is_first_time else 1):
                if offer(child, (usual + child.tries) % spare):
                    break
                child.tries += 1


@native
def _note_failure(seat: _Seat, chunk: int, code: int) -> None:
    if code != 0 and (seat.code == 0 or chunk < seat.failed_chunk):
        seat.failed_chunk, seat.code = chunk, code


@native
def _run_chunks(seat: _Seat, workspace: Workspace, worker_index: int) -> None:
    """Until none is left, or a device wants this worker's core. The caller's index is -1."""
    loop, is_first_time = seat.loop, True
    while (worker_index < 0 or worker_index < spare_cores(loop.plan.cores)) and (
        chunk := _next_chunk(seat)
    ) >= 0:
        if is_first_time or _length(load_relaxed(seat.remaining)):
            _recruit(seat, is_first_time)
        is_first_time = False
        if chunk < loop.count - load_relaxed(loop.skipped):
            code = loop.function(loop.arguments, loop.first + chunk, workspace)
            if code:
                _note_failure(seat, chunk, code)
                fetch_max_relaxed(loop.skipped, loop.count - chunk)


@native
def _collect(seat: _Seat, waiter: Waiter) -> None:
    for index in range(_CHILDREN * seat.index + 1, _children_end(seat)):
        child = seat.loop.seats[index]
        if child.worker.address != 0 and recall(child, waiter):
            _note_failure(seat, child.failed_chunk, child.code)
            seat.flags |= child.flags
            seat.helped_ns += child.helped_ns


@WORKERS.function
def _help(errand: int, worker: Worker) -> None:
    seat, workspace = _Seat(errand), Workspace(stack(Workspace.SIZE))
    loop, blas = seat.loop, seat.loop.plan.blas
    if loop.caller_core >= 0 and current_core() == loop.caller_core:
        leave_core(loop.caller_core)  # Linux often wakes a thread on its waker's core
    start, start_on_core = now(), thread_time()
    workspace.cache, workspace.memory, workspace.nbytes = cache_at(~worker.index), 0, 0
    workspace.memory_stats = loop.memory_stats
    libc.fesetenv(loop.environment)
    if blas.address:
        blas.limit_this_thread(blas, 1)
    _run_chunks(seat, workspace, worker.index)
    empty_workspace(workspace)
    seat.flags, seat.helped_ns = libc.fetestexcept(libc.FE_ALL_EXCEPT), now() - start
    if seat.helped_ns > _SHORTER_THAN_A_SLICE_NS:
        seat.helped_ns = thread_time() - start_on_core
    _collect(seat, worker.waiter)


@native
def _seat_chunks(loop: _Loop) -> None:
    """Seats beyond the spare cores start empty, for cores that come free later."""
    cores = loop.plan.cores
    loop.seat_count = min(loop.count, cores)
    filled = max(1, min(loop.seat_count, spare_cores(cores) + 1))
    start = 0
    for index in range(loop.seat_count):
        seat, end = loop.seats[index], divide(loop.count * min(index + 1, filled), filled)
        seat.run, seat.cores, seat.worker = RunErrand.of(_help), cores, Worker(0)
        seat.loop, seat.index, seat.remaining.value = loop, index, start << 32 | end
        seat.tries = seat.failed_chunk = seat.code = seat.flags = seat.helped_ns = 0
        start = end


@native
def _settle_credit(stream: Stream, helped_ns: int, waiting_since: int) -> None:
    time = now()
    stream.help_credit = min(
        stream.help_credit + helped_ns - (time - waiting_since), _MOST_CREDIT_NS
    )
    if stream.help_credit < -_SHORTER_THAN_A_SLICE_NS:
        stream.alone_until = time + min(-stream.help_credit * _ALONE_PER_LOSS, _LONGEST_ALONE_NS)
        stream.help_credit = 0


@native
def _share(
    task: Task, function: Chunk, arguments: int, first: int, end: int, workspace: Workspace
) -> int:
    loop, stream = _Loop(align_to_line(stack(_LOOP_BYTES))), task.stream
    loop.function, loop.arguments, loop.first, loop.count = function, arguments, first, end - first
    loop.plan, loop.local_index, loop.skipped.value = task.launch.plan, task.local_index, 0
    loop.caller_core, loop.memory_stats = current_core(), workspace.memory_stats
    libc.fegetenv(loop.environment)
    _seat_chunks(loop)
    root = loop.seats[0]
    _run_chunks(root, workspace, -1)
    waiting_since, stream.loop_waiter.spins = now(), SPINS
    _collect(root, stream.loop_waiter)
    if not loop.plan.always_shares:
        _settle_credit(stream, root.helped_ns, waiting_since)
    # A worker that gave its core back may have left chunks that it had stolen.
    loop.seat_count, seat_count = 1, loop.seat_count
    for index in range(1, seat_count):
        root.remaining.value = loop.seats[index].remaining.value
        _run_chunks(root, workspace, -1)
    if raised := root.flags & ~libc.fetestexcept(libc.FE_ALL_EXCEPT):
        libc.feraiseexcept(raised)
    return root.code


@native
def _may_share(task: Task) -> bool:
    cores, stream = task.launch.plan.cores, task.stream
    if cores < 2 or spare_cores(cores) <= 0:
        return False
    if stream.alone_until != 0 and now() >= stream.alone_until:
        stream.alone_until = 0
    return stream.alone_until == 0


@WORKERS.function
def parallel_for(function: Chunk, arguments: int, chunks: int) -> int:
    """Call `function(arguments, chunk, workspace)` for each chunk, in any order and on any thread.

    Returns 0, or the code of the first chunk that fails; later ones may then be skipped. A chunk
    has no task, so it cannot allocate arrays or communicate, and a loop inside it is not shared. It
    has the caller's floating-point modes, and one thread of BLAS. The caller gets its flags.
    """
    task, workspace = current_task(), open_workspace(stack(Workspace.SIZE))
    plan = task.launch.plan if task.address else LaunchPlan(0)
    narrows_blas = plan.address != 0 and plan.blas_threads > 1
    if narrows_blas:
        plan.blas.narrow(plan.blas, 1, 1)
    set_context(0)
    code = 0
    for chunk in range(chunks):
        if task.address != 0 and 1 < chunks - chunk <= _MOST_SHARED_CHUNKS and _may_share(task):
            code = _share(task, function, arguments, chunk, chunks, workspace)
            break
        if code := function(arguments, chunk, workspace):
            break
    set_context(task.address)
    if narrows_blas:
        plan.blas.narrow(plan.blas, -1, plan.blas_threads)
    empty_workspace(workspace)
    return code


@WORKERS.function
def usable_cores() -> int:
    """About how many threads a loop would get now. No result may depend on it."""
    task = current_task()
    if task.address == 0 or not _may_share(task):
        return 1
    return 1 + max(0, spare_cores(task.launch.plan.cores))
