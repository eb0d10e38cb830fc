"""The threads under the fibers: a carrier for each run queue, and a monitor.

A carrier with nothing to run borrows a ready fiber from one that switches slowly, for one turn. The
monitor fires timers, wakes carriers that could borrow, and, as Go's runtime does, gives a queue to
a new thread if one fiber has computed or blocked for long. The old thread ends at that fiber's next
wait. All of these threads sleep while there is no work.
"""

import mmap

from minirt.native.language.functions import CompilationUnit, native
from minirt.native.language.intrinsics import (
    compare_exchange_acq_rel,
    exchange_acq_rel,
    fence_seq_cst,
    load_acquire,
    load_relaxed,
    pause,
    stack,
    store_relaxed,
    store_release,
    zero_bytes,
)
from minirt.native.language.structs import CACHE_LINE, WORD, Atomic, Struct, Words, inline, new_line
from minirt.native.threads import libc
from minirt.native.threads.affinity_native import migrate_if_sharing_core
from minirt.native.threads.clock_native import FOREVER, MICROSECOND, MILLISECOND, now
from minirt.native.threads.context_switch_native import new_stack
from minirt.native.threads.fiber_native import (
    FINISHED,
    MOVING,
    PARKING,
    SCHEDULING,
    VISITED,
    Body,
    Carrier,
    Fiber,
    RunQueue,
    empty_inbox,
    give_way,
    is_ready,
    join_ring,
    leave_ring,
    next_to_run,
    resume,
    start_running,
)
from minirt.native.threads.process_state_native import count_awake
from minirt.native.threads.signal_native import (
    bucket_of,
    increment,
    increment_and_leave,
    link_after,
    push,
    value_of,
)
from minirt.native.threads.stack_native import STACK_BYTES, set_stack_limit, start_thread
from minirt.native.threads.timers_native import Timers, fire_timers
from minirt.native.threads.waiter_native import (
    AWAKE_NS,
    BACKOFF_SPIN_NS,
    Waiter,
    announce_sleep,
    interrupt,
    sleep_thread,
    yield_core,
)

CARRIERS = CompilationUnit()

_GUARD_BYTES = 64 * 1024
# Stacks whose tops had equal low bits would share the same few sets of the caches and the TLB.
_STAGGER_BYTES = 4096 + 7 * CACHE_LINE
_STAGGERS = 128
_MAPPING_BYTES = _GUARD_BYTES + STACK_BYTES + 2**20

_TICK_NS = 2 * MILLISECOND
_HAND_OFF_NS = 8 * MILLISECOND
_IDLE_TICKS = 8
# A turn that is shorter than this costs more to move than to wait for.
_LONG_TURN_NS = 10 * MICROSECOND
_MOST_POLLS_OF_A_VISIT = 64
MOST_THREADS = 4096
_MOST_EXTRA_THREADS_IN_BLAS = 16
"""`gate_native.py` says why."""


class FiberPool(Struct):
    timers: Timers = inline(starts_line=True)
    queues: RunQueue = new_line()
    queue_count: int
    fibers_started: int
    fibers_finished: Atomic
    threads_started: int
    """Written by the monitor, once that runs."""
    threads_ended: Atomic
    is_stopping: Atomic
    is_monitor_idle: Atomic
    monitor: Waiter = inline(starts_line=True)


# Other threads' access to a queue whose carrier is running a fiber


@native
def _visit(queue: RunQueue) -> Fiber:
    """Lock the queue and return its running fiber, or null if it has none."""
    state = load_relaxed(queue.state)
    if state <= VISITED or not compare_exchange_acq_rel(queue.state, state, VISITED):
        return Fiber(0)
    if load_relaxed(queue.inbox) > 1:
        empty_inbox(queue)
    return Fiber(state)


@native
def _ready_after(running: Fiber) -> Fiber:
    fiber = running
    for _ in range(_MOST_POLLS_OF_A_VISIT):
        fiber = Fiber(fiber.next.address)
        if fiber.address == running.address:
            break
        if is_ready(fiber):
            return fiber
    return Fiber(0)


@native
def _borrow(lender: RunQueue) -> Fiber:
    running = _visit(lender)
    if running.address == 0:
        return running
    fiber = _ready_after(running)
    if fiber.address:
        leave_ring(lender, fiber)
    store_release(lender.state, running.address)
    return fiber


# Carriers


@native
def _sleep(pool: FiberPool, queue: RunQueue) -> None:
    """With an empty ring, until a fiber comes or the monitor calls."""
    sleep_thread(queue.waiter, queue.inbox, 1, FOREVER)
    exchange_acq_rel(queue.is_called, 0)
    fence_seq_cst()  # pairs with the monitor's: it sees that we are awake, or we that it is idle
    if load_relaxed(pool.is_monitor_idle):
        increment(pool.timers.changed)


@native
def _find_work(pool: FiberPool, queue: RunQueue) -> Fiber:
    """Wait for a fiber to run, which is then in the ring. Null if the pool is stopping."""
    waiter, most_misses = queue.waiter, queue.misses + queue.spins
    fiber = next_to_run(queue)
    while fiber.address == 0 and queue.length and queue.misses < most_misses:
        pause()
        fiber = next_to_run(queue)
    if fiber.address:
        return fiber
    waiter.spins = queue.spins
    migrate_if_sharing_core(waiter)
    start = watched_since = latest = now()
    has_waited = queue.carrier.reason == PARKING  # for that fiber, while it was in the ring
    lender = pool.queues[queue.lender_index]
    lender_switches = load_relaxed(lender.switches)
    while not load_acquire(pool.is_stopping):
        backs_off = latest < waiter.backoff_until
        spin_ns = BACKOFF_SPIN_NS if queue.spins else 0
        queue.clock, queue.patience = latest, spin_ns if backs_off else AWAKE_NS
        if (fiber := next_to_run(queue)).address:
            return fiber
        if latest - watched_since >= _LONG_TURN_NS:
            if load_relaxed(lender.switches) - lender_switches <= 1:
                fiber = _borrow(lender)
            if fiber.address:
                join_ring(queue, fiber)
                return fiber
            queue.lender_index = (queue.lender_index + 1) % pool.queue_count
            lender = pool.queues[queue.lender_index]
            lender_switches, watched_since = load_relaxed(lender.switches), latest
        if queue.length == 0 and (has_waited or latest - start >= queue.patience):
            _sleep(pool, queue)
            start = latest = now()
            has_waited = False
        else:
            latest = now() if backs_off else yield_core(waiter, latest)
    return Fiber(0)


@native
def _park(fiber: Fiber) -> None:
    bucket, deadline = bucket_of(fiber.signal), fiber.timer.deadline
    libc.pthread_mutex_lock(bucket.mutex)
    must_wait = announce_sleep(fiber.waiter, Atomic(fiber.signal), fiber.target)
    fiber.is_parked = must_wait = must_wait and (deadline >= FOREVER or now() < deadline)
    if must_wait:
        link_after(bucket.parked.previous, fiber)
    libc.pthread_mutex_unlock(bucket.mutex)
    if not must_wait:
        push(Atomic(fiber.inbox), fiber.address)


@CARRIERS.function
def _carry(address: int) -> None:
    queue, carrier = RunQueue(address), Carrier(stack(Carrier.SIZE))
    pool = FiberPool(queue.pool)
    zero_bytes(carrier.address, Carrier.SIZE)
    while load_acquire(queue.state) != SCHEDULING:  # the monitor is still handing the queue over
        libc.sched_yield()
    queue.carrier = carrier
    count_awake(1)
    while not carrier.is_replaced and (fiber := _find_work(pool, queue)).address:
        resume(queue, fiber, carrier.stack_pointer)
        fiber = carrier.leaving
        if carrier.reason == MOVING:
            push(Atomic(fiber.inbox), fiber.address)
        elif carrier.reason == PARKING:
            _park(fiber)
        elif carrier.reason == FINISHED:
            libc.munmap(fiber.stack_base, _MAPPING_BYTES)
            increment(pool.fibers_finished)
    count_awake(-1)
    increment_and_leave(pool.threads_ended)


@native
def _start_thread(pool: FiberPool, body: Body, argument: int) -> bool:
    pool.threads_started += 1
    if not start_thread(body.address, argument):
        pool.threads_started -= 1
        return False
    return True


# The monitor


@native
def _call_sleeper(pool: FiberPool) -> None:
    for index in range(pool.queue_count):
        queue = pool.queues[index]
        if load_relaxed(queue.waiter.asleep_on) and exchange_acq_rel(queue.is_called, 1) == 0:
            fence_seq_cst()
            interrupt(queue.waiter)
            return


@native
def _inspect(pool: FiberPool, queue: RunQueue, time: int) -> None:
    switches = load_relaxed(queue.switches)
    is_slow = switches - queue.seen_switches < _TICK_NS // _LONG_TURN_NS
    if switches != queue.seen_switches:
        queue.seen_switches, queue.seen_since = switches, time
    if not is_slow or (running := _visit(queue)).address == 0:
        return
    is_stuck = load_relaxed(queue.switches) == switches and time - queue.seen_since >= _HAND_OFF_NS
    most = pool.queue_count + _MOST_EXTRA_THREADS_IN_BLAS if running.calls_blas else MOST_THREADS
    if (
        is_stuck
        and running.next.address != running.address
        and pool.threads_started - value_of(pool.threads_ended) < most
        and _start_thread(pool, Body.of(_carry), queue.address)
    ):
        leave_ring(queue, running)
        running.old_carrier = queue.carrier
        store_release(queue.state, SCHEDULING)
        return
    has_backlog = _ready_after(running).address != 0
    store_release(queue.state, running.address)
    if has_backlog:
        _call_sleeper(pool)


@native
def _all_asleep(pool: FiberPool) -> bool:
    for index in range(pool.queue_count):
        if load_relaxed(pool.queues[index].waiter.asleep_on) == 0:
            return False
    return True


@CARRIERS.function
def _monitor(address: int) -> None:
    pool, next_tick, idle_ticks = FiberPool(address), 0, 0
    while True:
        changes, time = value_of(pool.timers.changed), now()
        if load_acquire(pool.is_stopping):
            break
        if time >= next_tick:
            for index in range(pool.queue_count):
                _inspect(pool, pool.queues[index], time)
            next_tick, idle_ticks = time + _TICK_NS, idle_ticks + 1
        store_relaxed(pool.is_monitor_idle, idle_ticks >= _IDLE_TICKS)
        fence_seq_cst()
        if not _all_asleep(pool):
            store_relaxed(pool.is_monitor_idle, idle_ticks := 0)
        wake_at = fire_timers(
            pool.timers, time, FOREVER if idle_ticks >= _IDLE_TICKS else next_tick
        )
        sleep_thread(pool.monitor, pool.timers.changed, changes + 1, max(0, wake_at - now()))
    increment_and_leave(pool.threads_ended)


# The pool's owner


@CARRIERS.function
def start_pool(pool: FiberPool, most_fibers: int) -> bool:
    """The caller has set `queues` and their count. Call `stop_pool` even if this fails."""
    libc.pthread_mutex_init(pool.timers.mutex, 0)
    pool.timers.heap = Words(libc.malloc(WORD * (most_fibers + 1)))
    for index in range(pool.queue_count):
        queue = pool.queues[index]
        queue.pool, queue.waiter.stop = pool.address, queue.is_called.address
        queue.waiter.is_device = True
        queue.clock, queue.patience, queue.lender_index = now(), AWAKE_NS, index
    for index in range(pool.queue_count):
        if not _start_thread(pool, Body.of(_carry), pool.queues[index].address):
            return False
    return pool.timers.heap.address != 0 and _start_thread(pool, Body.of(_monitor), pool.address)


@CARRIERS.function
def _fiber_main(fiber: Fiber) -> None:
    start_running(fiber)
    set_stack_limit(fiber.waiter, fiber.stack_base + _GUARD_BYTES)
    fiber.body(fiber.argument)
    give_way(fiber, FINISHED)


@CARRIERS.function
def start_fiber(pool: FiberPool, fiber: Fiber, waiter: Waiter, body: Body, argument: int) -> bool:
    """Run `body(argument)`, which waits with `waiter`. False if the system refuses a stack."""
    base = libc.mmap(0, _MAPPING_BYTES, mmap.PROT_READ | mmap.PROT_WRITE, libc.STACK_MAPPING, -1, 0)
    if base == -1:
        return False
    if libc.mprotect(base, _GUARD_BYTES, 0) != 0:
        libc.munmap(base, _MAPPING_BYTES)
        return False
    if libc.NO_HUGE_PAGES:
        libc.madvise(base, _MAPPING_BYTES, libc.NO_HUGE_PAGES)
    number = pool.fibers_started
    pool.fibers_started += 1
    top = base + _MAPPING_BYTES - (number % _STAGGERS) * _STAGGER_BYTES
    fiber.stack_pointer[0] = new_stack(top, _fiber_main.address)
    fiber.stack_base, fiber.body, fiber.argument = base, body, argument
    fiber.waiter, fiber.timers, fiber.timer.sleeper = waiter, pool.timers, fiber
    fiber.inbox, fiber.is_woken = pool.queues[number % pool.queue_count].inbox.address, True
    waiter.fiber = fiber.address
    push(Atomic(fiber.inbox), fiber.address)
    return True


@CARRIERS.blocking
def stop_pool(pool: FiberPool) -> None:
    """Wait until all fibers have returned, and end the threads."""
    waiter = Waiter(stack(Waiter.SIZE))
    zero_bytes(waiter.address, Waiter.SIZE)
    while value_of(pool.fibers_finished) < pool.fibers_started:
        sleep_thread(waiter, pool.fibers_finished, pool.fibers_started, FOREVER)
    store_release(pool.is_stopping, 1)
    increment(pool.timers.changed)
    for index in range(pool.queue_count):
        exchange_acq_rel(pool.queues[index].is_called, 1)
        fence_seq_cst()
        interrupt(pool.queues[index].waiter)
    # No thread is added now: that takes two fibers.
    while value_of(pool.threads_ended) < pool.threads_started:
        sleep_thread(waiter, pool.threads_ended, pool.threads_started, FOREVER)
    libc.free(pool.timers.heap.address)
