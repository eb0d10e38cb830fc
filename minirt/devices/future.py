"""The future of a launch or a transfer."""

import concurrent.futures
import contextlib
import functools
import operator
import threading
from collections.abc import Callable, Generator
from typing import Any, Self

from minirt.core.interrupts import run_uninterrupted
from minirt.devices.execution.handles import EventHandle
from minirt.devices.execution.python_context import this_thread
from minirt.devices.scheduler import Scheduler
from minirt.errors import CancelledError


class _Condition(threading.Condition):
    """Enters its lock without a Python frame, in which Ctrl-C could leave the lock held."""

    __enter__: Any = property(operator.attrgetter("_lock.__enter__"))
    __exit__: Any = property(operator.attrgetter("_lock.__exit__"))


class Future(concurrent.futures.Future[None]):
    """A `concurrent.futures.Future` whose result is None, and that can also be awaited.

    Callbacks run on the client's callback thread, or at once if the future is already done.
    """

    _done_callbacks: list[object]

    def __init__(self, handle: EventHandle, scheduler: Scheduler, client: object) -> None:
        super().__init__()
        self._condition = _Condition()
        self._handle = handle
        self._scheduler = scheduler
        self._client = client  # a dropped client would cancel the launch
        if not self.done():
            if handle.in_flight.is_stale_after_fork:
                handle.in_flight.check_open()
            if not scheduler.start().listen(handle, self._resolve):
                self.done()

    def _resolve(self, error: BaseException | None) -> None:
        # The service thread and any waiter may each get here.
        with contextlib.suppress(concurrent.futures.InvalidStateError):
            if error is None:
                self.set_result(None)
            else:
                self.set_exception(error)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        """The error, or None. Ctrl-C ends the wait, and stops a launch that runs on for long."""
        error = self._handle.in_flight.outcome(self._handle.event, timeout)
        self.done()
        return error

    def result(self, timeout: float | None = None) -> None:
        if (error := self.exception(timeout)) is not None:
            try:
                raise error
            finally:
                del error

    def done(self) -> bool:
        if not super().done() and self._handle.in_flight.is_ready(self._handle.event):
            error = self._handle.in_flight.error_of(self._handle.event, mark_seen=False)
            with self._condition:
                is_awaited = bool(self._waiters or self._done_callbacks)
                if not is_awaited:
                    self._resolve(error)
            if is_awaited:  # Ctrl-C inside `set_result` would leave them waiting for good
                run_uninterrupted(functools.partial(self._resolve, error))
        return super().done()

    def running(self) -> bool:
        return not self.done()

    def cancel(self) -> bool:
        """Stop the launch at its next collective, unless it is done. Says if it is cancelled."""
        return self._handle.in_flight.cancel(self._handle.event) or self.cancelled()

    def cancelled(self) -> bool:
        return self.done() and isinstance(super().exception(), CancelledError)

    def add_done_callback(self, fn: Callable[[Self], object]) -> None:
        if self.done():
            super().add_done_callback(functools.partial(_call_unthrottled, fn))
        else:
            service = self._scheduler.start()
            super().add_done_callback(lambda _: service.call_soon(functools.partial(fn, self)))

    def __await__(self) -> Generator[Any, None, None]:
        import asyncio  # slow to import, and only a program that awaits needs it

        if not self.done():
            loop, ready = asyncio.get_running_loop(), asyncio.Event()

            def wake(_: object) -> None:
                with contextlib.suppress(RuntimeError):  # the loop has closed meanwhile
                    loop.call_soon_threadsafe(ready.set)

            super().add_done_callback(wake)
            yield from ready.wait().__await__()
        return self.result()


def _call_unthrottled(callback: Callable[[Any], object], future: Future) -> None:
    before, this_thread.runs_callbacks = this_thread.runs_callbacks, True
    try:
        callback(future)
    finally:
        this_thread.runs_callbacks = before
