"""A client's two Python threads, which do what devices cannot do without the GIL.

The service thread reads the host queue and never runs users' callbacks, so it is always free to
explain a failure or to find a deadlock. The callback thread runs those, in order.
"""

import dataclasses
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any

from minirt.core.config import logger
from minirt.devices.execution import diagnostics
from minirt.devices.execution.handles import EventHandle
from minirt.devices.execution.in_flight import InFlight
from minirt.devices.execution.launch_native import UNDECIDED, Launch, release_launch
from minirt.devices.execution.python_context import this_thread
from minirt.devices.host_io import callbacks
from minirt.devices.host_io.host_io_native import CallbackRequest
from minirt.devices.memory import failures, handles_native
from minirt.devices.memory import host_messages_native as host_messages
from minirt.devices.memory.storage_native import Event, Failure, release_failure
from minirt.devices.service.watchdog import Watch
from minirt.errors import InternalError
from minirt.native.handles import python_object_at
from minirt.native.threads.wait_native import FOREVER, MILLISECOND, now

_WATCH_INTERVAL = 50 * MILLISECOND


class HostArray:
    """Held by the allocation that aliases `source`. `on_done` runs when that is freed."""

    on_done: Callable[[], object] | None = None

    def __init__(self, source: object) -> None:
        self.source = source

    def __del__(self) -> None:
        self.source = None
        if self.on_done:
            self.on_done()


@dataclasses.dataclass(frozen=True)
class _Listener:
    event: EventHandle
    notify: Callable[[BaseException | None], None]


class Service:
    def __init__(
        self,
        in_flight: InFlight,
        collective_timeout: float | None,
        on_shut_down: Callable[[], None],
        once_idle: Callable[[], None],
    ) -> None:
        """`on_shut_down` runs at SHUT_DOWN, and `once_idle` after it, when no launch is left."""
        self._in_flight = in_flight
        self._collective_timeout = collective_timeout
        self._on_shut_down, self._once_idle = on_shut_down, once_idle
        self._host_queue = in_flight.state.host_queue
        self._watches: list[Watch] = []
        self._next_look = 0
        self._is_closing = False
        self._callbacks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._has_ended = False
        self._ending = threading.RLock()
        self._server = threading.Thread(target=self._serve, name="minirt service", daemon=True)
        self._caller = threading.Thread(
            target=self._run_callbacks, name="minirt callbacks", daemon=True
        )
        self._server.start()
        self._caller.start()

    def join(self, callback_seconds: float) -> None:
        """Wait for the threads to end, after SHUT_DOWN and once no launch is left."""
        if threading.current_thread() is not self._server:
            self._server.join()
            if threading.current_thread() is not self._caller:
                self._caller.join(min(callback_seconds, threading.TIMEOUT_MAX))

    def call_soon(self, callback: Callable[[], object]) -> None:
        """Run it on the callback thread or, if that has been told to end, here."""
        with self._ending:
            if not self._has_ended:
                self._callbacks.put(callback)
                return
        _logging_errors(callback)

    def listen(self, event: EventHandle, notify: Callable[[BaseException | None], None]) -> bool:
        """Have the service thread call `notify(error)`. False if the event is ready already."""
        listener = _Listener(event, notify)
        return handles_native.listen(Event(event.event), id(listener))

    def _run_callbacks(self) -> None:
        this_thread.runs_callbacks = True
        while callback := self._callbacks.get():
            _logging_errors(callback)
            del callback  # it may hold the client's last reference

    def _serve(self) -> None:
        closing_interval = MILLISECOND
        while not self._is_closing or self._in_flight.has_unfinished():
            timeout = _WATCH_INTERVAL if self._watches else FOREVER
            if self._is_closing:
                timeout = closing_interval = min(2 * closing_interval, _WATCH_INTERVAL)
            self._read_messages(timeout)
            if self._watches and now() >= self._next_look:
                self._watches = [watch for watch in self._watches if self._keeps_watching(watch)]
                self._next_look = now() + _WATCH_INTERVAL // 2
        self._once_idle()
        while self._read_messages(0) or self._watches:
            for watch in self._watches:
                release_launch(watch.launch)
            self._watches.clear()
        with self._ending:
            self._has_ended = True
            self._callbacks.put(None)

    def _read_messages(self, timeout: int) -> bool:
        messages = host_messages.consume(host_messages.receive(self._host_queue, timeout).address)
        for kind, subject in messages:
            _logging_errors(functools.partial(self._handle, kind, subject))
        return bool(messages)

    def _handle(self, kind: int, subject: int) -> None:
        if kind == host_messages.FAILED:
            failure = Failure(subject)
            self._explain(failure)
            release_launch(Launch(failure.launch))
            release_failure(failure, self._host_queue)
        elif kind == host_messages.READY:
            self._notify(_take_python_object(subject))
        elif kind == host_messages.RELEASED:
            released = _take_python_object(subject)
            if isinstance(released, HostArray) and (on_done := released.on_done):
                released.source = released.on_done = None
                self.call_soon(on_done)
        elif kind == host_messages.STALLED:
            self._watches.append(Watch(Launch(subject), self._collective_timeout))
        elif kind == host_messages.CALLED:
            callbacks.answer_soon(self._in_flight, CallbackRequest(subject))
        elif kind == host_messages.SHUT_DOWN:
            self._is_closing = True
            self._on_shut_down()

    def _explain(self, failure: Failure) -> None:
        if failure.report:
            return
        try:
            make = diagnostics.explain(failure, self._in_flight.memory_limit)
        except Exception as error:
            make = failures.copies_of(
                InternalError(f"A launch failed in a way that cannot be read: {error!r}")
            )
        failures.set_error(failure, make)

    def _notify(self, listener: _Listener) -> None:
        failure, error = Event(listener.event.event).failure, None
        if failure.address:
            self._explain(failure)
            error = failures.error_of(failure, mark_seen=False)
        listener.notify(error)

    def _keeps_watching(self, watch: Watch) -> bool:
        if watch.launch.status.value != UNDECIDED:
            release_launch(watch.launch)
            return False
        _logging_errors(functools.partial(self._inspect, watch))
        return True

    def _inspect(self, watch: Watch) -> None:
        if error := watch.check():
            self._in_flight.abort([watch.launch], error, was_seen=False)


def _take_python_object(address: int) -> Any:
    taken = python_object_at(address)
    host_messages.release_python_object(address)
    return taken


def _logging_errors(work: Callable[[], object]) -> None:
    try:
        work()
    except BaseException:
        logger.exception("An exception was raised on a minirt thread, which goes on.")
