"""What ends a wait, and how a thread waits: it yields its core for a while, and then sleeps."""

import time

from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import (
    divide,
    fence_seq_cst,
    fetch_or_acq_rel,
    load_acquire,
    load_relaxed,
    stack,
    store_relaxed,
)
from minirt.native.language.structs import Atomic, Struct
from minirt.native.threads import libc
from minirt.native.threads.clock_native import FOREVER, MICROSECOND, SECOND, now, read_clock
from minirt.native.threads.gate_native import enter_gate, leave_gate
from minirt.native.threads.process_state_native import count_awake
from minirt.native.threads.signal_native import bucket_of, value_of, wake

REACHED, STOPPED, PEER_PASSED, TIMED_OUT = range(4)

SPINS = 100
"""How often a thread that has a core to itself polls before it yields."""

# Waking a sleeper takes tens of microseconds. Staying awake several times as long keeps two
# threads from putting each other to sleep at every rendezvous.
AWAKE_NS = 200 * MICROSECOND
_MIN_YIELDS = 4

# Yielding to a busy thread costs a whole time slice, while a woken sleeper gets the core at once.
# So after a yield that took this long, and more for each of our own threads on the core, a waiter
# backs off: it spins briefly and sleeps. The back-off doubles as long as yields stay slow.
_SLOW_YIELD_NS = 600 * MICROSECOND
_TURN_NS = 20 * MICROSECOND
_LONGEST_BACKOFF_NS = SECOND // 2
BACKOFF_SPIN_NS = 30 * MICROSECOND


class Waiter(Struct):
    """How one thread or fiber waits, and what else ends its waits."""

    fiber: int
    """The address of its `Fiber`, or 0 for a thread."""
    is_device: bool
    """Whether its thread runs devices, and so leaves a core to the workers when it sleeps."""
    gate_limit: int
    """0, unless its thread is inside the gate for BLAS."""
    spins: int
    threads_per_core: int
    """About how many of our own threads share a core."""
    stop: int
    """The address of an `Atomic` that ends a wait by turning positive, or 0."""
    peer_progress: int
    """The address of a peer's progress counter, or 0. If it reaches `peer_limit` before the
    signal reaches its target, the peer has gone past this wait, or has exited."""
    peer_limit: int
    backoff_until: int
    backoff_ns: int
    shared_core_waits: int
    """How often in a row it has found another of our threads waiting on its core."""
    asleep_on: Atomic
    stack_limit: int
    """The address below which its stack is nearly used up."""


@native
def interrupt(waiter: Waiter) -> None:
    """Make a waiter read its stop word again. Change that and fence first."""
    address = load_relaxed(waiter.asleep_on)
    if address:
        wake(address)


@native
def outcome_of(waiter: Waiter, signal: Atomic, target: int) -> int:
    """Why the wait is over, or TIMED_OUT if only the clock could end it now."""
    # The peer's progress is read first: a peer that writes the signal does so before it moves on.
    has_passed = (
        waiter.peer_progress and load_acquire(Atomic(waiter.peer_progress)) >= waiter.peer_limit
    )
    if value_of(signal) >= target:
        return REACHED
    if waiter.stop != 0 and load_acquire(Atomic(waiter.stop)) > 0:
        return STOPPED
    return PEER_PASSED if has_passed else TIMED_OUT


@native
def announce_sleep(waiter: Waiter, signal: Atomic, target: int) -> bool:
    """Call under the bucket's mutex. If it is True, whoever ends the wait will call `wake`."""
    store_relaxed(waiter.asleep_on, signal.address)
    fetch_or_acq_rel(signal, 1)
    fence_seq_cst()  # pairs with the fence before `wake_sleepers` and `interrupt`
    return outcome_of(waiter, signal, target) == TIMED_OUT


@CORE.function
def sleep_thread(waiter: Waiter, signal: Atomic, target: int, duration: int) -> None:
    """Sleep once. It may end early, for another signal of the same bucket."""
    bucket = bucket_of(signal.address)
    if waiter.gate_limit:
        leave_gate()
    libc.pthread_mutex_lock(bucket.mutex)
    if announce_sleep(waiter, signal, target):
        if waiter.is_device:
            count_awake(-1)
        if duration > FOREVER >> 1:
            libc.pthread_cond_wait(bucket.condition, bucket.mutex)
        else:
            end = read_clock(time.CLOCK_REALTIME) + duration
            deadline = libc.Timespec(stack(libc.Timespec.SIZE))
            deadline.seconds = divide(end, SECOND)
            deadline.nanoseconds = end - deadline.seconds * SECOND
            libc.pthread_cond_timedwait(bucket.condition, bucket.mutex, deadline)
        if waiter.is_device:
            count_awake(1)
    libc.pthread_mutex_unlock(bucket.mutex)
    store_relaxed(waiter.asleep_on, 0)
    if waiter.gate_limit:
        enter_gate(waiter.gate_limit)


@native
def yield_core(waiter: Waiter, start: int) -> int:
    """Yield at time `start`, back off if that was slow, and return the time."""
    libc.sched_yield()
    end = now()
    if end - start > _SLOW_YIELD_NS + _TURN_NS * waiter.threads_per_core:
        is_again = start - waiter.backoff_until < waiter.backoff_ns + (end - start)
        backoff = 2 * waiter.backoff_ns if is_again else end - start
        waiter.backoff_ns = min(backoff, _LONGEST_BACKOFF_NS)
        waiter.backoff_until = end + waiter.backoff_ns
    return end


@native
def wait_as_thread(waiter: Waiter, signal: Atomic, target: int, timeout: int) -> int:
    start = latest = now()
    yields = 0
    while True:
        outcome = outcome_of(waiter, signal, target)
        elapsed = latest - start
        if outcome != TIMED_OUT or elapsed >= timeout:
            return outcome
        if latest >= waiter.backoff_until and (yields < _MIN_YIELDS or elapsed < AWAKE_NS):
            latest = yield_core(waiter, latest)
            yields += 1
            continue
        if waiter.spins == 0 or elapsed >= BACKOFF_SPIN_NS:
            sleep_thread(waiter, signal, target, timeout - elapsed)
        latest = now()
