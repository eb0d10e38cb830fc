"""The host's view of one client's launches: wait for them, read their errors, cancel them."""

import contextlib
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import TracebackType

from minirt.devices.execution import submit_native
from minirt.devices.execution.launch_native import ABORTED, ClientState, DeviceState, Launch, abort
from minirt.devices.execution.python_context import this_thread
from minirt.devices.execution.stopping import Stopper
from minirt.devices.execution.submit_native import LaunchTable
from minirt.devices.memory import failures
from minirt.devices.memory.storage_native import FAILING, OVER, Event, Failure, await_success
from minirt.errors import CancelledError, DeadlineExceededError, FailedPreconditionError
from minirt.native.builtin_native import as_builtin
from minirt.native.handles import Handle, fields_of
from minirt.native.language.structs import Arena, Atomic, Words
from minirt.native.threads.wait_native import MILLISECOND, SECOND, peek, wait_plainly

# The host returns to Python this often while it waits, which is when Ctrl-C can get through.
SLICE_NS = 50 * MILLISECOND
# After a fault, tasks that wait stop at once and the launch's memory is freed. One that is busy
# computing is not waited for longer than this.
_DRAIN_NS = 50 * MILLISECOND


class HeldLaunches(Handle):
    """In a `with`, a list of launches that stay readable inside the block."""

    _fields_ = fields_of(LaunchTable)
    table: int
    count: int

    def __enter__(self) -> list[Launch]:
        return list(map(Launch, Words(self.table).read(self.count))) if self.count else []

    def __exit__(self, *_: object) -> None:
        self.release()


class InFlight:
    """It owns the client's native state, so whatever points into that holds this object."""

    def __init__(
        self, device_ids: Sequence[int], asynchronous: bool, memory_limit: int | None
    ) -> None:
        self.arena = Arena()
        self.state = ClientState(self.arena.allocate(ClientState.SIZE))
        states = DeviceState(self.arena.allocate(DeviceState.SIZE * len(device_ids)))
        self.devices = {device_id: states[index] for index, device_id in enumerate(device_ids)}
        self.asynchronous = asynchronous
        self.memory_limit = memory_limit
        self.is_stale_after_fork = False
        self.closed_because = ""
        self._stopper = Stopper()
        self.on_stop: Callable[[], None] | None = None
        """In a job: lifts `stop_before`, and delivers the Ctrl-C that was put off until then."""

    def open(self) -> None:
        """Call once, before the first launch or transfer."""
        submit_native.open_client(self.state)
        self._await_success = as_builtin(await_success)

    @property
    def is_closed(self) -> bool:
        return bool(self.closed_because)

    def check_open(self) -> None:
        if self.closed_because:
            raise FailedPreconditionError(self.closed_because)

    def wait_for_slot(self, device_id: int, launching_on: Iterable[int]) -> None:
        """Wait a while for a device to have room for another launch."""
        device = self.devices[device_id]
        with self._noting_interrupt(launching_on):
            target = device.submitted - self.state.inflight_limit + 1
            wait_plainly(device.completed, target, SLICE_NS)

    def stop(self, launching_on: Iterable[int]) -> None:
        """For a launch that `stop_before` has refused."""
        assert self.on_stop is not None
        with self._noting_interrupt(launching_on):
            self.on_stop()

    def wait(self, event: int, timeout: float | None = None) -> None:
        """Return when the event has succeeded, or raise its error."""
        if (error := self.outcome(event, timeout)) is not None:
            try:
                raise error
            finally:
                del error  # or this frame, in its traceback, would hold it in a cycle

    def outcome(self, event: int, timeout: float | None = None) -> BaseException | None:
        """Wait for the event, and return its error if it has one."""
        try:
            if timeout is None and self._await_success(event, SLICE_NS):
                return None
            record = Event(event)
            self._refuse_to_wait_behind_this_kernel(event)
            if not self._wait_for(record.state, FAILING, timeout):
                raise DeadlineExceededError(f"The result was not ready within {timeout} s.")
            error = self.error_of(event)
            wait_plainly(record.state, OVER, _DRAIN_NS)
            return error
        except KeyboardInterrupt:
            self.interrupt(event)
            raise

    def _refuse_to_wait_behind_this_kernel(self, event: int) -> None:
        """An interpreted kernel can launch, but what it launches may need its own device."""
        context = this_thread.context
        if context is None or context.launch.plan.client.address != self.state.address:
            return
        with self.unfinished() as launches:
            later = [launch for launch in launches if launch.sequence >= context.launch.sequence]
            if any(launch.event.address == event for launch in later):
                raise FailedPreconditionError(
                    "A kernel cannot wait for a launch that was made after its own. Pass the array "
                    "as an argument, or use np.asarray(x) before computing with it."
                )

    def error_of(self, event: int, *, mark_seen: bool = True) -> BaseException | None:
        """The error of an event that has become ready."""
        self._wait_for(Event(event).state, FAILING, None)  # for its acquire
        failure = Event(event).failure
        return self.error_behind(failure, mark_seen=mark_seen) if failure.address else None

    def error_behind(self, failure: Failure, *, mark_seen: bool = True) -> BaseException:
        self._wait_for(failure.explained, 1, None)
        if mark_seen:
            failure.is_known = 1
        return failures.error_of(failure, mark_seen=mark_seen)

    def wait_briefly(self, signal: Atomic, target: int, seconds: float) -> bool:
        """Wait for a signal, but no longer than Ctrl-C may be kept waiting."""
        return wait_plainly(signal, target, int(min(seconds * SECOND, SLICE_NS)))

    def _wait_for(self, signal: Atomic, target: int, timeout: float | None) -> bool:
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            left = max(0.0, deadline - time.monotonic()) * SECOND
            if wait_plainly(signal, target, int(min(left, SLICE_NS))):
                return True
            if self.is_stale_after_fork:
                self.check_open()
            if left <= SLICE_NS:
                return False

    def is_ready(self, event: int) -> bool:
        return peek(Event(event).state) >= FAILING

    def unfinished(self) -> HeldLaunches:
        """The launches that are not over, oldest first."""
        held = HeldLaunches()
        if self.state.submitted and not self.is_stale_after_fork:
            submit_native.hold_unfinished(LaunchTable(held.address), self.state)
        return held

    def has_unfinished(self) -> bool:
        with self.unfinished() as launches:
            return bool(launches)

    def abort(
        self,
        launches: Iterable[Launch],
        error: BaseException,
        *,
        was_seen: bool = True,
        traceback: TracebackType | None = None,
    ) -> bool:
        """Fail those of the launches that have no status yet. Says whether there was one."""
        failure = failures.HostFailure(error, was_seen=was_seen, traceback=traceback)
        failure.struct.is_known = was_seen
        hits = [abort(launch, failure.struct) for launch in launches]
        if not any(hits):
            failure.report.was_seen = True  # nothing failed, so there is nothing to log
        return any(hits)

    def cancel(self, event: int) -> bool:
        with self.unfinished() as launches:
            mine = [launch for launch in launches if launch.event.address == event]
            return bool(mine) and self.abort(mine, CancelledError("The launch was cancelled."))

    @contextlib.contextmanager
    def _noting_interrupt(self, devices: Iterable[int]) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self.interrupt(devices=devices)
            raise

    def interrupt(self, event: int = 0, devices: Iterable[int] = ()) -> None:
        """Ctrl-C has come in a wait for an event, for some devices or, with neither, for all."""
        if (held := self.unfinished()).count:
            self._stopper.watch(
                held, self.abort, event, devices if event or devices else self.devices
            )

    def fail_after_fork(self) -> None:
        """In the child, where no pending result will ever come."""
        failure = failures.HostFailure(FailedPreconditionError(self.closed_because))
        submit_native.fail_pending_results(self.state, failure.struct)

    def synchronize(self, timeout: float | None = None, *, skip_failed: bool = False) -> None:
        """Wait until the launches made so far are over, or until `timeout` has passed."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with self._noting_interrupt(self.devices), self.unfinished() as launches:
            for launch in launches:
                if not (skip_failed and launch.status.value == ABORTED):
                    self._wait_for(launch.is_over, 1, deadline - time.monotonic())
