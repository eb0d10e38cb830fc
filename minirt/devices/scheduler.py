"""The engine of one client: its plans, the host's side of making a launch, and its shutdown.

It does not refer to the `Client` or its `Device`s, so those can be collected while it winds down.
"""

import ctypes
import math
import os
import threading
import uuid
from collections.abc import Callable, Hashable, Sequence

from minirt.devices import admission, blas, lifetime, notes, packets
from minirt.devices.cells import ResultLayout, await_success, drop_cells
from minirt.devices.crew import Crew
from minirt.devices.feeds import Feeds, feeds_used_by
from minirt.devices.handles import Cells, EventHandle
from minirt.devices.heap import NO_LIMIT
from minirt.devices.launch import MAX_DEVICES, ClientState, DeviceState, Launch
from minirt.devices.plan import Blueprint, Plan, fill_layout
from minirt.devices.service import Service, this_thread
from minirt.devices.tracker import SLICE_NS, Tracker
from minirt.errors import CancelledError, InvalidArgumentError, ResourceExhaustedError
from minirt.native import objects
from minirt.native.records import Arena
from minirt.native.value_types import ValueType
from minirt.native.waiting import wait_plainly

# How long `close` gives cancelled kernels to reach a collective.
STOP_SECONDS = 0.5
_SPINS = 100


def usable_core_ids() -> set[int]:
    if hasattr(os, "sched_getaffinity"):
        return os.sched_getaffinity(0)
    return set(range(os.cpu_count() or 1))


def usable_cores() -> int:
    return len(usable_core_ids())


class Scheduler(Tracker):
    process_index = 0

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
        states = DeviceState(self._arena.allocate(DeviceState.SIZE * len(device_ids)))
        super().__init__(
            ClientState(self._arena.allocate(ClientState.SIZE)),
            {device_id: states[index] for index, device_id in enumerate(device_ids)},
        )
        self.state.inflight_limit = inflight_limit
        for device_id, device in self.devices.items():
            device.is_remote = not self.is_local(device_id)
            device.limit = NO_LIMIT if memory_limit is None else min(memory_limit, NO_LIMIT)
        self._crew = Crew(self._arena)
        self._plans: dict[Hashable, Plan] = {}
        self._layouts: dict[Hashable, ResultLayout] = {}
        self._feeds: dict[int, Feeds] = {}
        self._lock = threading.RLock()
        self._service: Service | None = None
        self.on_close: set[Callable[[], None]] = set()
        """Each is called when no launch can be added any more, to end the host's part."""

    def is_local(self, device_id: int) -> bool:
        return device_id // MAX_DEVICES == self.process_index

    def check_local(self, device_id: int) -> None:
        if not self.is_local(device_id):
            raise InvalidArgumentError(
                f"Device {device_id} is in process {device_id // MAX_DEVICES}, and this is process "
                f"{self.process_index}. Use one of local_devices()."
            )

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
            plan = self._place(blueprint, device_ids, stream)
            self._plans_by_address[plan.address] = plan
            self._plans.setdefault((key, device_ids, stream), plan)
        return self._plans[key, device_ids, stream]

    def _place(self, blueprint: Blueprint, device_ids: tuple[int, ...], stream: int) -> Plan:
        with self._lock:
            self.check_open()
            workers = [
                self._crew.worker(device_id, stream).address if self.is_local(device_id) else 0
                for device_id in device_ids
            ]
        accounts = [self.devices[device_id].address for device_id in device_ids]
        plan = Plan(blueprint, device_ids, accounts, workers, stream)
        record, (threads, cores) = plan.record, self._threads_and_cores(device_ids)
        record.client = self.state
        record.crowding = -(-threads // cores)
        record.spins = _SPINS if record.crowding == 1 else 0
        if used_feeds := feeds_used_by(blueprint.imports):
            for device_id in filter(self.is_local, device_ids):
                self.feeds(device_id)
            record.feeds = used_feeds
            record.on_failure = packets.on_failure.address
        if blas.is_used_by(blueprint.imports):
            with objects.compiler_lock:
                record.blas = blas.pools()
            record.blas_threads = max(1, cores // threads)
        return plan

    def _threads_and_cores(self, device_ids: Sequence[int]) -> tuple[int, int]:
        """How many of the devices compete for how many cores."""
        return len(device_ids), usable_cores()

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
            self.check_local(device_id)
            self.start()
            with objects.compiler_lock:
                if device_id not in self._feeds:
                    feeds = Feeds(device_id)
                    self.devices[device_id].feeds = feeds.pair.address
                    self._feeds[device_id] = feeds
        return self._feeds[device_id]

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

    def close(self, grace: float | None) -> None:
        self._refuse_work("The client is closed. Make a new one.")
        if self._service is None or self.is_orphan:
            return
        try:
            self.synchronize(grace, skip_failed=True)
        finally:
            self.abandon()
            self.cancel_everything()
        self.synchronize(STOP_SECONDS)
        # A kernel that never reaches a collective keeps all the threads alive.
        if not self.has_unfinished():
            self._service.join(math.inf if grace is None else max(grace, STOP_SECONDS))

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
        self._crew.stop()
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
