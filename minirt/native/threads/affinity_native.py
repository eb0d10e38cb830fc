"""Move apart two device threads that share a core although each could have its own.

Linux often wakes both on the core that the host is not using, and takes many milliseconds to
notice, as they keep yielding to each other. Nothing depends on this but speed.
"""

import sys

from minirt.native.language.functions import native
from minirt.native.language.intrinsics import copy_bytes, exchange_acq_rel, stack, store_relaxed
from minirt.native.language.structs import WORD, Atomic, Words
from minirt.native.threads import libc
from minirt.native.threads.clock_native import MICROSECOND
from minirt.native.threads.process_state_native import CORE_COUNT, process
from minirt.native.threads.waiter_native import Waiter

_CAN_MOVE = sys.platform == "linux"
_MASK_BYTES = CORE_COUNT // 8
# A short launch is over before a move would pay.
_WAITS_BEFORE_MOVING = 24
_LONG_TASK_NS = 100 * MICROSECOND


@native
def current_core() -> int:
    """-1 where a thread cannot be moved."""
    return libc.sched_getcpu() & (CORE_COUNT - 1) if _CAN_MOVE else -1


@native
def leave_core(core: int) -> None:
    """The thread's affinity is as before when this returns."""
    allowed, others = stack(_MASK_BYTES), Words(stack(_MASK_BYTES))
    if _CAN_MOVE and libc.sched_getaffinity(0, _MASK_BYTES, allowed) == 0:
        copy_bytes(others.address, allowed, _MASK_BYTES)
        others[core >> 6] &= ~(1 << (core & 63))
        libc.sched_setaffinity(0, _MASK_BYTES, others.address)
        libc.sched_setaffinity(0, _MASK_BYTES, allowed)


@native
def _note_core(waiter: Waiter, waits: int) -> bool:
    if not _CAN_MOVE or waiter.spins == 0 or waiter.fiber:
        return False
    core = current_core()
    last_waiter = Atomic(process().last_waiters + WORD * core)
    previous = exchange_acq_rel(last_waiter, waiter.address)
    if previous == waiter.address or previous == 0:
        waiter.shared_core_waits = 0
    elif waiter.shared_core_waits < _WAITS_BEFORE_MOVING:
        waiter.shared_core_waits += waits
    else:
        waiter.shared_core_waits = 0
        # The other has counted as far. If it followed, the two would share each core in turn.
        store_relaxed(last_waiter, 0)
        leave_core(core)
        return True
    return False


@native
def migrate_if_sharing_core(waiter: Waiter) -> bool:
    """Call when spinning for a peer was in vain. Says whether it chose to move."""
    return _note_core(waiter, 1)


@native
def migrate_after_task(waiter: Waiter, took: int) -> bool:
    """Waits alone miss a launch with one rendezvous, where only the first to arrive waits."""
    return took > _LONG_TASK_NS and _note_core(waiter, _WAITS_BEFORE_MOVING)
