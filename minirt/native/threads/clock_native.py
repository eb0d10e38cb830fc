"""Clocks, in nanoseconds."""

import sys
import time

from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import stack
from minirt.native.threads import libc

FOREVER = 1 << 61
SECOND = 1_000_000_000
MILLISECOND = 1_000_000
MICROSECOND = 1_000
_COARSE_CLOCK = 6 if sys.platform == "linux" else time.CLOCK_MONOTONIC


@native
def read_clock(clock: int) -> int:
    reading = libc.Timespec(stack(libc.Timespec.SIZE))
    libc.clock_gettime(clock, reading)
    return reading.seconds * SECOND + reading.nanoseconds


@CORE.function
def now() -> int:
    return read_clock(time.CLOCK_MONOTONIC)


@native
def roughly_now() -> int:
    """Up to some milliseconds behind `now`, and several times as quick."""
    return read_clock(_COARSE_CLOCK)


@native
def thread_time() -> int:
    """How long this thread has been on a core. Unlike `now`, it is a system call."""
    return read_clock(time.CLOCK_THREAD_CPUTIME_ID)
