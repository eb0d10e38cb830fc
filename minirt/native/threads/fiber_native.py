"""Fibers, and how one gives way to the next.

A *carrier* thread runs the fibers of one run queue, which is a ring. A fiber that waits stays in
the ring at first, and whoever gives way polls its signal, so a writer does nothing for it. One that
has waited for long leaves the ring and parks in its signal's bucket, as a thread would sleep there.

A queue's `state` is its lock. It is taken with acquire and given up with release, and is held
across a switch, so nobody can resume a fiber before its registers are saved. A fiber that leaves
the ring switches to its carrier's own stack, and is made visible to others only from there.
"""

from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import (
    compare_exchange_acq_rel,
    load_acquire,
    load_relaxed,
    prefetch_for_write,
    store_relaxed,
    store_release,
)
from minirt.native.language.structs import (
    CACHE_LINE,
    U8,
    WORD,
    Atomic,
    Function,
    Struct,
    Words,
    inline,
    new_line,
)
from minirt.native.threads import libc
from minirt.native.threads.clock_native import FOREVER, now
from minirt.native.threads.context_switch_native import switch_stack
from minirt.native.threads.process_state_native import Sleeper, current_context, set_context
from minirt.native.threads.signal_native import link_after, take_all, unlink, value_of
from minirt.native.threads.timers_native import Timer, Timers, start_timer, stop_timer
from minirt.native.threads.waiter_native import Waiter

# A queue's state, when it is not the address of the running fiber.
SCHEDULING, VISITED = 0, 1
"""Locked by its carrier; or by another thread, while a fiber runs."""

# Why a fiber switches to its carrier's own stack.
NOTHING_READY, MOVING, PARKING, FINISHED = range(4)

_MISSES_PER_CLOCK = 128
_FIBERS_IN_CACHE = 32
_PREFETCHED_BYTES = 10 * CACHE_LINE
# About what it costs to park a fiber and wake it. A long ring waits that much longer for each.
_PARKING_NS = 1000


class Body(Function):
    def __call__(self, argument: int) -> None: ...


class ResumeHook(Function):
    def __call__(self, context: int) -> None: ...


class Carrier(Struct):
    """It lies on its thread's stack."""

    stack_pointer: Words = inline(WORD)
    reason: int
    leaving: "Fiber"
    is_replaced: bool
    """Whether its queue was given to another thread while it ran one fiber for long."""


class RunQueue(Struct):
    inbox: Atomic = new_line()
    """A stack of fibers that are to join the ring."""
    state: Atomic = new_line()
    switches: Atomic
    cursor: Sleeper
    """The fiber that runs or ran last, or the one before it. Null if the ring is empty."""
    length: int
    carrier: Carrier
    misses: int
    clock: int
    """A recent time."""
    patience: int
    """How long a fiber may wait in a short ring."""
    spins: int
    """Those of the fiber that ran last."""
    waiter: Waiter = inline(starts_line=True)
    is_called: Atomic
    """The waiter's stop word."""
    pool: int
    lender_index: int
    """The queue from which it will next try to borrow a fiber."""
    # The monitor's.
    seen_switches: int
    seen_since: int


class Fiber(Sleeper):
    is_woken: U8
    """Whether it is to run whatever its signal says."""
    target: int
    missed_since: int
    """When a poll first found its signal short of `target`, or 0."""
    stack_pointer: Words = inline(WORD)
    queue: RunQueue
    """Where it runs. Its home is the queue that `inbox` belongs to."""
    spins: int
    """How many polls its carrier should make for it before yielding the core."""
    on_resume: ResumeHook
    """If not null, it is called after each switch to the fiber, which may be on a new thread."""
    calls_blas: bool
    old_carrier: Carrier
    """The thread that runs it, once its queue has been given to another."""
    waiter: Waiter
    timers: Timers
    timer: Timer = inline()
    body: Body
    argument: int
    stack_base: int


@native
def join_ring(queue: RunQueue, fiber: Fiber) -> None:
    """It comes next after the cursor."""
    fiber.queue = queue
    queue.length += 1
    if queue.cursor.address:
        link_after(queue.cursor, fiber)
    else:
        queue.cursor = fiber.next = fiber.previous = fiber


@native
def leave_ring(queue: RunQueue, fiber: Fiber) -> None:
    if queue.cursor.address == fiber.address:
        queue.cursor = Sleeper(0) if fiber.next.address == fiber.address else fiber.previous
    unlink(fiber)
    queue.length -= 1


@CORE.function
def empty_inbox(queue: RunQueue) -> None:
    """The newcomers go first, in their order."""
    cursor, fiber = queue.cursor, Fiber(take_all(queue.inbox))
    while fiber.address:
        following = Fiber(fiber.next.address)
        join_ring(queue, fiber)
        queue.cursor = fiber
        fiber = following
    if cursor.address:
        queue.cursor = cursor


@native
def is_ready(fiber: Fiber) -> bool:
    return fiber.is_woken != 0 or value_of(Atomic(fiber.signal)) >= fiber.target


@native
def next_to_run(queue: RunQueue) -> Fiber:
    """Go once round the ring, for a fiber that is ready or has waited too long. Null if none."""
    if load_relaxed(queue.inbox) > 1:
        empty_inbox(queue)
    last = fiber = Fiber(queue.cursor.address)
    while fiber.address:
        fiber = Fiber(fiber.next.address)
        if is_ready(fiber):
            return fiber
        queue.misses += 1
        if queue.misses % _MISSES_PER_CLOCK == 0:
            queue.clock = now()
        if fiber.missed_since == 0:
            fiber.missed_since = queue.clock
        elif queue.clock - fiber.missed_since > queue.patience + _PARKING_NS * queue.length:
            return fiber
        if fiber.address == last.address:
            break
    return Fiber(0)


@native
def resume(queue: RunQueue, fiber: Fiber, saved: Words) -> None:
    queue.cursor = fiber
    # In a long ring, the next fiber's frames have left the cache since its last turn.
    if queue.length > _FIBERS_IN_CACHE:
        frames = Fiber(fiber.next.address).stack_pointer[0]
        for offset in range(0, _PREFETCHED_BYTES, CACHE_LINE):
            prefetch_for_write(frames + offset)
        prefetch_for_write(fiber.next.next.address)
        prefetch_for_write(fiber.next.next.address + CACHE_LINE)
    switch_stack(fiber.address, saved, fiber.stack_pointer[0])


@native
def start_running(fiber: Fiber) -> None:
    """Unlock the queue, on the fiber that was switched to."""
    queue = fiber.queue
    store_relaxed(queue.switches, load_relaxed(queue.switches) + 1)
    store_release(queue.state, fiber.address)


@native
def _lock_queue(fiber: Fiber) -> bool:
    """False if the queue has been given to another thread."""
    state = fiber.queue.state
    while not compare_exchange_acq_rel(state, fiber.address, SCHEDULING):
        seen = load_acquire(state)
        if seen == VISITED:
            libc.sched_yield()
        elif seen != fiber.address:
            return False
    return True


@CORE.function
def give_way(fiber: Fiber, reason: int) -> bool:
    """Run other fibers until this one is resumed. Returns False if it never stopped running."""
    queue, context = fiber.queue, current_context()
    fiber.missed_since = 0
    following = Fiber(0)
    if _lock_queue(fiber):
        carrier, queue.spins = queue.carrier, fiber.spins
        if reason == NOTHING_READY and fiber.inbox == queue.inbox.address:
            following = next_to_run(queue)
        else:
            leave_ring(queue, fiber)
            reason = max(reason, MOVING)
    else:
        carrier, reason = fiber.old_carrier, max(reason, MOVING)
        carrier.is_replaced = True
    if following.address == 0:
        carrier.reason, carrier.leaving = reason, fiber
        switch_stack(0, fiber.stack_pointer, carrier.stack_pointer[0])
    elif following.address != fiber.address:
        resume(queue, following, fiber.stack_pointer)
    start_running(fiber)
    set_context(context)
    if fiber.on_resume.address:
        fiber.on_resume(context)
    return following.address != fiber.address


@native
def poll(fiber: Fiber, signal: Atomic, target: int) -> None:
    """Wait in the ring, until the signal reaches the target or the queue's patience ends."""
    fiber.signal, fiber.target, fiber.is_woken = signal.address, target, False
    give_way(fiber, NOTHING_READY)


@native
def yield_fiber(fiber: Fiber) -> bool:
    """Let the fibers that are ready run first. Returns whether there were any."""
    fiber.is_woken = True
    return give_way(fiber, NOTHING_READY)


@CORE.function
def park(fiber: Fiber, signal: Atomic, target: int, deadline: int) -> None:
    """Sleep once, outside the ring."""
    fiber.signal, fiber.target, fiber.timer.deadline = signal.address, target, deadline
    if deadline < FOREVER:
        start_timer(fiber.timers, fiber.timer)
    fiber.is_woken = True  # it will be in no ring until it is
    give_way(fiber, PARKING)
    if deadline < FOREVER:
        stop_timer(fiber.timers, fiber.timer)
    store_relaxed(fiber.waiter.asleep_on, 0)
