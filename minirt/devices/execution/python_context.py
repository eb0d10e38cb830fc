"""What a device offers to the Python code that runs on it."""

import threading
from collections.abc import Callable, Mapping
from typing import Any, Protocol

from minirt.devices.execution.launch_native import Launch
from minirt.errors import FailedPreconditionError


class LaunchAbortedError(Exception):
    """Unwinds a kernel whose launch has failed. The caller gets the real cause instead."""


class Context(Protocol):
    launch: Launch

    def call(self, function: Callable[..., Any], given: Mapping[str, Any]) -> Any:
        """Make the runtime call that `function` stands for in a compiled kernel."""


class _Thread(threading.local):
    context: Context | None = None
    is_under_jit = False
    """Whether `jit` is tracing a user's function, which it runs once for many calls."""
    runs_callbacks = False
    """A callback's launches skip the throttle, which could be waiting for that very callback."""


this_thread = _Thread()


def outside_kernel_message(name: str) -> str:
    return (
        f"{name} was called outside a kernel. It works in a function that runs on devices through "
        "minirt.kernel, shard_map, pmap or client.compile, and in that function's helpers."
    )


def call_from_python(function: Callable[..., Any], given: Mapping[str, Any]) -> Any:
    """The body of a function that kernels call. `given` has a value for each parameter."""
    if this_thread.context is None:
        raise FailedPreconditionError(outside_kernel_message(function.__name__))
    return this_thread.context.call(function, given)
