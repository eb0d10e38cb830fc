"""What happens to running clients when the process exits or forks."""

import atexit
import ctypes
import os
import threading
import time
from typing import Protocol

from minirt.core import host_recording
from minirt.devices.execution import blas_threads_native as blas_threads
from minirt.devices.memory import cache_native, failures
from minirt.native.threads import process_state_native as process_state

DEFAULT_GRACE_SECONDS = 2.0


class Running(Protocol):
    def close(self, grace: float | None) -> None: ...
    def invalidate_after_fork(self) -> None: ...


running: set[Running] = set()
"""Schedulers whose threads have started and not yet ended."""

_initialized_in = 0


_initializing = threading.Lock()


def register(scheduler: Running) -> None:
    """Call before the scheduler's first native call."""
    global _initialized_in
    with _initializing:
        if _initialized_in != os.getpid():
            process_state.initialize()
            cache_native.open_caches()
            _initialized_in = os.getpid()
    running.add(scheduler)
    if host_recording.current is not None:
        host_recording.current.on_scheduler(scheduler)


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
    global _initialized_in, _initializing
    _initializing = threading.Lock()
    failures.mark_all_seen()  # they are the parent's to report
    if _initialized_in:
        process_state.initialize()  # another thread may have held a parking bucket's mutex
        cache_native.open_caches()
        blas_threads.reset_after_fork()
        _initialized_in = os.getpid()
    for scheduler in running:
        scheduler.invalidate_after_fork()
    _inherited.extend(running)  # freeing them here could only do harm
    running.clear()


_inherited: list[Running] = []

atexit.register(_at_exit)
os.register_at_fork(after_in_child=_in_forked_child)
