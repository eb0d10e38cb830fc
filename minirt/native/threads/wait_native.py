"""How native code waits for a signal to reach a value, on a thread or on a fiber.

A wait has two stages. In `spin`, a thread spins and a fiber lets others run. In `wait_slowly`, a
thread yields and then sleeps, and a fiber parks. Code on a device must wait through its task's
`Waiter`, and with no mutex held: its peers may be fibers on the same thread, and it may resume on
another.
"""

from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import pause, stack, zero_bytes
from minirt.native.language.structs import Atomic
from minirt.native.threads import libc
from minirt.native.threads.clock_native import FOREVER, MILLISECOND, SECOND, now
from minirt.native.threads.fiber_native import Fiber, park, poll, yield_fiber
from minirt.native.threads.gate_native import enter_gate, leave_gate
from minirt.native.threads.signal_native import (
    advance,
    increment,
    peek,
    push,
    take_all,
    value_of,
    wake_sleepers,
)
from minirt.native.threads.waiter_native import (
    PEER_PASSED,
    REACHED,
    STOPPED,
    TIMED_OUT,
    Waiter,
    interrupt,
    outcome_of,
    sleep_thread,
    wait_as_thread,
)

__all__ = [
    "FOREVER",
    "MILLISECOND",
    "PEER_PASSED",
    "REACHED",
    "SECOND",
    "STOPPED",
    "TIMED_OUT",
    "Waiter",
    "advance",
    "increment",
    "interrupt",
    "now",
    "peek",
    "push",
    "relax",
    "sleep_for",
    "spin",
    "take_all",
    "value_of",
    "wait_plainly",
    "wait_slowly",
    "wait_unstoppably",
    "wake_sleepers",
]


@native
def spin(waiter: Waiter, signal: Atomic, target: int) -> bool:
    """The first stage of a wait, which is short. If it fails, `wait_slowly` goes on."""
    spins = waiter.spins
    while value_of(signal) < target:
        if waiter.fiber:
            poll(Fiber(waiter.fiber), signal, target)
            return value_of(signal) >= target
        if spins == 0:
            return False
        spins -= 1
        pause()
    return True


@CORE.function
def wait_slowly(waiter: Waiter, signal: Atomic, target: int, timeout: int) -> int:
    """Returns REACHED, STOPPED, PEER_PASSED or TIMED_OUT."""
    if waiter.fiber == 0:
        return wait_as_thread(waiter, signal, target, timeout)
    deadline = now() + timeout
    while (outcome := outcome_of(waiter, signal, target)) == TIMED_OUT and now() < deadline:
        park(Fiber(waiter.fiber), signal, target, deadline)
    return outcome


@CORE.blocking
def wait_plainly(signal: Atomic, target: int, timeout: int) -> bool:
    """Wait with no spinning and no stop word. For host threads: on a fiber it holds the carrier."""
    if value_of(signal) >= target:
        return True
    waiter = Waiter(stack(Waiter.SIZE))
    zero_bytes(waiter.address, Waiter.SIZE)
    return wait_slowly(waiter, signal, target, timeout) == REACHED


@CORE.function
def wait_unstoppably(waiter: Waiter, signal: Atomic, target: int) -> None:
    """Wait, whatever the stop word says. A host thread gives a null waiter."""
    if waiter.address == 0:
        wait_plainly(signal, target, FOREVER)
    elif not spin(waiter, signal, target):
        stop, waiter.stop = waiter.stop, 0
        wait_slowly(waiter, signal, target, FOREVER)
        waiter.stop = stop


@CORE.function
def relax(waiter: Waiter) -> None:
    """Let others run, between two polls of something that is not a signal."""
    if waiter.gate_limit:
        leave_gate()
        libc.sched_yield()
        enter_gate(waiter.gate_limit)
    elif waiter.fiber == 0 or not yield_fiber(Fiber(waiter.fiber)):
        libc.sched_yield()


@CORE.function
def sleep_for(waiter: Waiter, duration: int) -> None:
    """Sleep for at most `duration`. The stop word ends it early."""
    nothing = Atomic(stack(Atomic.SIZE))
    nothing.value = 0
    if waiter.fiber:
        park(Fiber(waiter.fiber), nothing, 1, now() + duration)
    else:
        sleep_thread(waiter, nothing, 1, duration)
