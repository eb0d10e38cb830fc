"""What happens to running clients when the process exits or forks."""

import atexit
import ctypes
import os
import time
from typing import Protocol

from minirt.devices import blas, failures, timeline
from minirt.native import objects, process

DEFAULT_GRACE_SECONDS = 2.0


class Running(Protocol):
    def close(self, grace: float | None) -> None: ...
    def orphan(self) -> None: ...


running: set[Running] = set()
"""Schedulers whose threads have started and not yet ended."""

_initialized_in = 0


def register(scheduler: Running) -> None:
    """Call under the compiler lock, before the scheduler's first native call."""
    global _initialized_in
    if _initialized_in != os.getpid():
        process.initialize()
        _initialized_in = os.getpid()
    running.add(scheduler)
    if timeline.current is not None:
        timeline.current.on_scheduler(scheduler)


def _at_exit() -> None:
    deadline = time.monotonic() + DEFAULT_GRACE_SECONDS
    try:
        for scheduler in list(running):
            scheduler.close(max(0.0, deadline - time.monotonic()))
    finally:
        failures.log_unseen()
        if running:
            _skip_c_exit_handlers()


def _skip_c_exit_handlers() -> None:
    """A kernel is still running, and BLAS's exit handlers would free memory under it.

    The handler registered last runs first, after Python has finished, with the script's status.
    """
    libc = ctypes.CDLL(None)
    if hasattr(libc, "on_exit"):  # glibc has it, macOS does not
        libc.on_exit(libc._exit, None)


def _in_forked_child() -> None:
    global _initialized_in
    failures.mark_all_seen()  # they are the parent's to report
    if _initialized_in:
        process.initialize()  # another thread may have held a bell
        blas.reset_after_fork()
        _initialized_in = os.getpid()
    for scheduler in running:
        scheduler.orphan()
    _orphans.extend(running)  # freeing them here could only do harm
    running.clear()


_orphans: list[Running] = []

atexit.register(_at_exit)
# A fork waits for another thread's compilation, which would hold the lock for good in the child.
os.register_at_fork(
    before=objects.compiler_lock.acquire,
    after_in_parent=objects.compiler_lock.release,
    after_in_child=objects.compiler_lock.release,
)
os.register_at_fork(after_in_child=_in_forked_child)
