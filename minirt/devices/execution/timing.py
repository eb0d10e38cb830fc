"""The functions with which a kernel reads the time, pauses, and names its phases."""

import time

from minirt.devices.execution.python_context import call_from_python, this_thread
from minirt.errors import FailedPreconditionError


def _refuse_under_jit(name: str) -> None:
    if this_thread.is_under_jit:
        raise FailedPreconditionError(
            f"{name} cannot be traced: jit would call it once, and not in each launch. Call it "
            "outside jit, or use minirt.kernel in place of jit."
        )


def clock() -> float:
    """Monotonic seconds, on one clock for the host and all devices of a machine."""
    _refuse_under_jit("clock")
    return time.clock_gettime(time.CLOCK_MONOTONIC)


def sleep(seconds: float) -> None:
    """Pause this device without using a core. The pause ends early if the launch fails."""
    _refuse_under_jit("sleep")
    if this_thread.context is None:
        return time.sleep(seconds)
    return call_from_python(sleep, locals())


def mark(name: str) -> None:
    """Start a phase on this device's track of a profile. It lasts until the next mark."""
    return call_from_python(mark, locals())
