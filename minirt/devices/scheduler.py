"""The engine of one client: its threads, its plans, and the host's side of every launch.

It does not refer to the `Client` or its `Device`s, so those can be collected while it winds down.
"""

import contextlib
import ctypes
import math
import os
import threading
import time
import uuid
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence

from minirt.devices import admission, failures, handles, lifetime, notes, packets
from minirt.devices.cells import (
    FAILING,
    OVER,
    Event,
    Failure,
    ResultLayout,
    await_success,
    drop_cells,
    drop_failure,
)
from minirt.devices.feeds import Feeds, feeds_used_by
from minirt.devices.handles import Cells, EventHandle
from minirt.devices.heap import NO_LIMIT
from minirt.devices.launch import ClientState, DeviceState, Launch, Worker, abort, release_launch
from minirt.devices.plan import Blueprint, Plan, fill_layout
from minirt.devices.service import Service, this_thread
from minirt.devices.worker import dismiss, serve
from minirt.errors import (
    CancelledError,
    DeadlineExceededError,
    FailedPreconditionError,
    ResourceExhaustedError,
)
from minirt.native import objects
from minirt.native.records import WORD, Arena, Atomic, Words
from minirt.native.value_types import ValueType
from minirt.native.waiting import MILLISECOND, SECOND, peek, wait_plainly

MAX_STREAMS = 64

# The host returns to Python this often while it waits, which is when Ctrl-C can get through.
SLICE_NS = 50 * MILLISECOND
# After a fault, members that wait stop at once and the launch's memory is freed. One that is busy
# computing is not waited for longer than this.
_DRAIN_NS = 50 * MILLISECOND
_JOIN_SECONDS = 0.5
_SPINS = 100


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Scheduler:
    def __init__(
        self,
        device_ids: Sequence[int],
        inflight_limit: int,
        asynchronous: bool,
        memory_limit: int | None,
        collective_timeout: float | None,
    ) -> None:
        self.token = uuid.uuid4().hex
        self.asynchronous = asynchronous
        self.memory_limit = memory_limit
        self.collective_timeout = collective_timeout
        self._arena = Arena()
        self.state = ClientState(self._arena.allocate(ClientState.SIZE))
        self.state.inflight_limit = inflight_limit
        states = DeviceState(self._arena.allocate(DeviceState.SIZE * len(device_ids)))
        self.devices = {device_id: states[index] for index, device_id in enumerate(device_ids)}
        for device in self.devices.values():
            device.limit = NO_LIMIT if memory_limit is None else min(memory_limit, NO_LIMIT)
        self._workers: dict[int, dict[int, tuple[Worker, threading.Thread]]] = {}
        self._plans: dict[Hashable, Plan] = {}
        self._plans_by_address: dict[int, Plan] = {}
        self._layouts: dict[Hashable, ResultLayout] = {}
        self._feeds: dict[int, Feeds] = {}
        self._lock = threading.RLock()
        self._service: Service | None = None
        self._closed_because = ""
        self.is_orphan = False
        self.on_close: set[Callable[[], None]] = set()
        """Each is called when no launch can be added any more, to end the host's part."""

    def start(self) -> Service:
        """Load the runtime and start the service threads, if that has not happened yet."""
        if self._service is None:
            with objects.compiler_lock, self._lock:
                self.check_open()
                if self._service is None:
                    lifetime.register(self)
                    admission.open_client(self.state)
                    self.drop_cells = drop_cells.raw
                    self.try_submit = admission.submit.raw
                    self._enqueue = admission.enqueue.raw
                    self._await_success = await_success.raw
                    self._service = Service(self)
        return self._service

    @property
    def is_closed(self) -> bool:
        return bool(self._closed_because)

    def check_open(self) -> None:
        if self._closed_because:
            raise FailedPreconditionError(self._closed_because)

    def plan(
        self,
        key: Hashable,
        device_ids: tuple[int, ...],
        stream: int,
        draft: Callable[[], Blueprint],
    ) -> Plan:
        """The plan for `key` on these devices. `draft` runs only if there is none yet."""
        self.check_open()
        if (key, device_ids, stream) not in self._plans:
            blueprint = draft()
            self.start()
            if used_feeds := feeds_used_by(blueprint.imports):
                for device_id in device_ids:
                    self.feeds(device_id)
            with self._lock:
                self.check_open()
                accounts = [self.devices[device_id].address for device_id in device_ids]
                workers = [self._worker(device_id, stream).address for device_id in device_ids]
                plan = Plan(blueprint, device_ids, accounts, workers)
                plan.record.client = self.state
                plan.record.crowding = -(-len(device_ids) // usable_cores())
                plan.record.spins = _SPINS if plan.record.crowding == 1 else 0
                if used_feeds:
                    plan.record.feeds = used_feeds
                    plan.record.on_failure = packets.on_failure.address
                self._plans_by_address[plan.address] = plan
                self._plans.setdefault((key, device_ids, stream), plan)
        return self._plans[key, device_ids, stream]

    def layout(self, device_ids: tuple[int, ...], value: ValueType) -> ResultLayout:
        """The layout of an event that holds one value on each of the devices."""
        self.check_open()
        if (device_ids, value) not in self._layouts:
            self.start()
            layout = ResultLayout(self._arena.allocate(ResultLayout.SIZE))
            accounts = [self.devices[device_id].address for device_id in device_ids]
            fill_layout(layout, self._arena, [value], accounts)
            self._layouts[device_ids, value] = layout
        return self._layouts[device_ids, value]

    def feeds(self, device_id: int) -> Feeds:
        """The device's infeed and outfeed, which are made on first use."""
        if device_id not in self._feeds or self.is_orphan:
            self.check_open()
            self.start()
            with objects.compiler_lock:
                if device_id not in self._feeds:
                    feeds = Feeds(device_id)
                    self.devices[device_id].feeds = feeds.pair.address
                    self._feeds[device_id] = feeds
        return self._feeds[device_id]

    def plan_of(self, launch: Launch) -> Plan:
        return self._plans_by_address[launch.plan.address]

    def _worker(self, device_id: int, stream: int) -> Worker:
        streams = self._workers.setdefault(device_id, {})
        if stream not in streams:
            if len(streams) == MAX_STREAMS:
                raise ResourceExhaustedError(
                    f"Device {device_id} already has {MAX_STREAMS} streams, which is the limit, as "
                    "each is a thread. Reuse a stream_id."
                )
            worker = Worker(self._arena.allocate(Worker.SIZE))
            name = f"minirt device {device_id} stream {stream}"
            thread = threading.Thread(
                target=serve.raw, args=[worker.address], name=name, daemon=True
            )
            try:
                thread.start()
            except RuntimeError as error:
                raise ResourceExhaustedError(
                    f"The system refuses a thread for device {device_id}. Use fewer devices, or "
                    "raise the limit on threads."
                ) from error
            except KeyboardInterrupt:
                dismiss(worker)  # its thread may be running, and nothing else would end it
                raise
            streams[stream] = worker, thread
        return streams[stream][0]

    def submit(self, plan: Plan, request: bytes, options: int = 0) -> int:
        """As `admission.submit`, but this waits at the throttle and raises for a refusal."""
        while (result := self.try_submit(plan.address, request, options)) < 0:
            self.check_open()
            if result == admission.NO_MEMORY:
                raise ResourceExhaustedError("There is no memory left for a launch's records.")
            if this_thread.runs_callbacks:
                options |= admission.UNTHROTTLED
            elif result <= admission.FULL:
                device = self.devices[plan.device_ids[admission.FULL - result]]
                with self._cancelling_on_interrupt(devices=plan.device_ids):
                    wait_plainly(
                        device.retired, device.admitted - self.state.inflight_limit + 1, SLICE_NS
                    )
        return result

    def run(self, plan: Plan, request: bytes) -> list[Cells]:
        """Queue a launch that donates nothing and has results, and return those."""
        event = self.submit(plan, request)
        results = [Cells(self, event, event + offset, plan.size) for offset in plan.table_offsets]
        self.wait_if_synchronous(event)
        return results

    def launch(
        self,
        plan: Plan,
        request: bytes,
        *,
        launch_id: int = 0,
        once_admitted: Callable[[Launch], None] | None = None,
    ) -> tuple[EventHandle, list[int]]:
        """Queue a launch. Returns its event, and the cell table of each result.

        The caller takes over one reference to each result cell. `once_admitted` runs when the
        launch holds its inputs but cannot start yet, which is the moment to give up donated ones.
        """
        # Ctrl-C can discard any call's result, and a launch that was admitted but never queued
        # would never end. So it is written to a ticket, and queued without a Python frame.
        ticket = ctypes.c_int64()
        try:
            launch = Launch(self.submit(plan, request, ctypes.addressof(ticket)))
            event = EventHandle(self, launch.event.address, adopt=True)
            launch.launch_id = launch_id
            if once_admitted is not None:
                once_admitted(launch)
        finally:
            if ticket.value:
                self._enqueue(ticket.value)
        return event, [event.event + offset for offset in plan.table_offsets]

    def wait_if_synchronous(self, event: int) -> None:
        # A callback that waited could be holding up the very launch that it waits for.
        if not self.asynchronous and not this_thread.runs_callbacks:
            self.wait(event)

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
            if not self._wait_for(record.state, FAILING, timeout):
                raise DeadlineExceededError(f"The result was not ready within {timeout} s.")
            error = self.error_of(event)
            wait_plainly(record.state, OVER, _DRAIN_NS)
            return error
        except KeyboardInterrupt:
            self._cancel_for_interrupt(event, ())
            raise

    def error_of(self, event: int, *, mark_seen: bool = True) -> BaseException | None:
        """The error of an event that has settled."""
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
            if self.is_orphan:
                self.check_open()
            if left <= SLICE_NS:
                return False

    def is_settled(self, event: int) -> bool:
        return peek(Event(event).state) >= FAILING

    @contextlib.contextmanager
    def unfinished(self) -> Iterator[list[Launch]]:
        """The launches that are not over, oldest first. They stay readable inside the block."""
        launches: list[Launch] = []
        capacity = 0
        while self._service is not None and not self.is_orphan:
            arena = Arena()
            found = Words(arena.allocate(WORD * capacity))
            count = admission.list_unfinished(self.state, found, capacity)
            if count <= capacity:
                launches = list(map(Launch, found.read(count)))
                break
            capacity = 2 * count
        try:
            yield launches
        finally:
            for launch in launches:
                release_launch(launch)

    def has_unfinished(self) -> bool:
        with self.unfinished() as launches:
            return bool(launches)

    def abort(
        self, launches: Iterable[Launch], error: BaseException, *, was_seen: bool = True
    ) -> bool:
        """Fail those of the launches that have no verdict yet. Says whether there was one."""
        failure = failures.from_error(error, was_seen=was_seen)
        failure.is_known = was_seen
        hits = [abort(launch, failure) for launch in launches]
        if not any(hits):
            failures.error_of(failure)  # nothing failed, so there is nothing to report
        handles.act_on(drop_failure(failure))
        return any(hits)

    def cancel(self, event: int) -> bool:
        with self.unfinished() as launches:
            mine = [launch for launch in launches if launch.event.address == event]
            return bool(mine) and self.abort(mine, CancelledError("The launch was cancelled."))

    @contextlib.contextmanager
    def _cancelling_on_interrupt(self, devices: Iterable[int]) -> Iterator[None]:
        try:
            yield
        except KeyboardInterrupt:
            self._cancel_for_interrupt(0, devices)
            raise

    def _cancel_for_interrupt(self, event: int, devices: Iterable[int]) -> None:
        """Cancel the awaited launch, and the earlier ones that could be holding it up."""
        held_up = set(devices)
        with self.unfinished() as launches:
            doomed = []
            for launch in reversed(launches):
                used = self.plan_of(launch).device_ids
                if launch.event.address == event or not held_up.isdisjoint(used):
                    held_up.update(used)
                    doomed.append(launch)
            self.abort(doomed, CancelledError("The launch was cancelled by Ctrl-C."))

    def synchronize(self, timeout: float | None = None) -> None:
        """Wait until the launches made so far are over, or until `timeout` has passed."""
        deadline = None if timeout is None else time.monotonic() + timeout
        with self._cancelling_on_interrupt(self.devices), self.unfinished() as launches:
            for launch in launches:
                self._wait_for(launch.is_over, 1, deadline and deadline - time.monotonic())

    def close(self, grace: float | None) -> None:
        self._refuse_work("The client is closed. Make a new one.")
        if self._service is None or self.is_orphan:
            return
        try:
            self.synchronize(grace)
        finally:
            self.abandon()
            self.cancel_everything()
        for thread in self._service.threads:
            if thread is not threading.current_thread():
                # A kernel that never reaches a collective keeps its thread, and these, alive.
                thread.join(_JOIN_SECONDS)

    def _refuse_work(self, reason: str) -> None:
        with self._lock:
            self._closed_because = self._closed_because or reason
        if self._service is not None:
            admission.close_client(self.state)
        for end in self.on_close.copy():
            end()

    def abandon(self) -> None:
        """Have the service thread wind the client down. Safe inside the garbage collector."""
        if self in lifetime.running:
            notes.post(self.state.mailbox, notes.SHUT_DOWN, 0)

    def cancel_everything(self) -> None:
        self._refuse_work("The client is closed. Make a new one.")
        with self.unfinished() as launches:
            self.abort(
                launches,
                CancelledError(
                    "The client was closed before this launch finished. Wait for results, or call "
                    "synchronize(), before closing it."
                ),
            )

    def stop_workers(self) -> None:
        workers = [entry for streams in self._workers.values() for entry in streams.values()]
        for worker, _ in workers:
            dismiss(worker)
        for _, thread in workers:
            thread.join()
        lifetime.running.discard(self)

    def orphan(self) -> None:
        """In a forked child, which has none of the threads."""
        self.is_orphan = True
        self.state.is_closed = 1
        self._lock = threading.RLock()
        self.on_close.clear()
        self._closed_because = (
            "This client's devices stayed in the parent process when it forked. Make a new Client, "
            "and new meshes, in the child."
        )
