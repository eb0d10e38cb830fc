"""The engine of one client: it starts the threads, loads programs, and shuts down.

It does not refer to the `Client` or its `Device`s, so those can be collected while it winds down.
"""

import functools
import math
import threading
import uuid
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from minirt.core import config, host_recording
from minirt.core.caching import BoundedCache
from minirt.core.cores import usable_cores, usable_memory
from minirt.core.dtypes import AbstractValue
from minirt.core.interrupts import run_to_completion, run_uninterrupted
from minirt.devices.execution import blas_threads_native as blas_threads
from minirt.devices.execution import submit_native
from minirt.devices.execution.handles import EventHandle, ShardedStorage
from minirt.devices.execution.in_flight import HeldLaunches, InFlight
from minirt.devices.execution.launch_native import MAX_DEVICES_ALONE, FailureHook
from minirt.devices.execution.launcher import Launcher, PendingLaunch
from minirt.devices.execution.loaded_program import LoadedProgram, Needs, ProgramSpec, fill_layout
from minirt.devices.execution.thread_pool import Carriers, ThreadPool
from minirt.devices.host_io import host_io_native as host_io
from minirt.devices.host_io.feeds import Feeds
from minirt.devices.memory import cache_native, handles_native
from minirt.devices.memory import host_messages_native as host_messages
from minirt.devices.memory.allocator_native import NO_LIMIT
from minirt.devices.memory.failures import HostFailure
from minirt.devices.memory.storage_native import ResultLayout
from minirt.devices.service import exit_and_fork
from minirt.devices.service.service import Service
from minirt.errors import CancelledError, InvalidArgumentError, ResourceExhaustedError
from minirt.native.language.structs import Arena
from minirt.native.loader import object_code
from minirt.native.threads.gate_native import MOST_THREADS_IN_BLAS
from minirt.native.threads.process_state_native import CORE_COUNT
from minirt.native.threads.waiter_native import SPINS

# How long `close` gives cancelled kernels to reach a collective.
STOP_SECONDS = 0.5
_CACHE_ENTRIES = 256
_MEMORY_PER_KEPT_BYTE = 8


def _bind_destructors() -> None:
    """This loads the runtime, and compiles it if the cache lacks it."""
    ShardedStorage.destroy_with(handles_native.drop_storages)
    EventHandle.destroy_with(handles_native.drop_event)
    HostFailure.destroy_with(handles_native.drop_failure)
    HeldLaunches.destroy_with(submit_native.drop_launches)
    PendingLaunch.destroy_with(submit_native.enqueue)
    Launcher.destroy_with(submit_native.drop_plan)


class Scheduler:
    process_index = 0
    ids_per_process = MAX_DEVICES_ALONE

    def __init__(
        self,
        device_ids: Sequence[int],
        inflight_limit: int,
        asynchronous: bool,
        memory_limit: int | None,
        collective_timeout: float | None,
    ) -> None:
        self.token = uuid.uuid4().hex
        self.device_ids = device_ids
        self.collective_timeout = collective_timeout
        self.in_flight = in_flight = InFlight(device_ids, asynchronous, memory_limit)
        in_flight.state.inflight_limit = inflight_limit
        self.devices = in_flight.devices
        self._uses_fibers, self._cores = config.uses_fibers(), usable_cores()
        for device_id, device in self.devices.items():
            device.is_remote = not self.is_local(device_id)
            device.limit = NO_LIMIT if memory_limit is None else min(memory_limit, NO_LIMIT)
        self.programs: weakref.WeakSet[LoadedProgram] = weakref.WeakSet()
        self.on_close: weakref.WeakKeyDictionary[Any, Callable[[Any], None]]
        self.on_close = weakref.WeakKeyDictionary()
        """Each value is called with its key when no launch can be added any more."""
        self._loop_threads = config.num_threads(CORE_COUNT)
        self._thread_pool: ThreadPool | None = None
        self._streams: dict[tuple[int, int, bool], int] = {}
        """By device, stream and whether it is ready for Python programs."""
        self._built_ins: BoundedCache[Hashable, Launcher] = BoundedCache(_CACHE_ENTRIES)
        self._layouts: BoundedCache[Hashable, tuple[ResultLayout, Arena]]
        self._layouts = BoundedCache(_CACHE_ENTRIES)
        self._feeds: dict[int, Feeds] = {}
        self._lock = threading.RLock()
        self._service: Service | None = None

    def process_of(self, device_id: int) -> int:
        return device_id // self.ids_per_process

    def is_local(self, device_id: int) -> bool:
        return device_id // self.ids_per_process == self.process_index

    def check_local(self, device_id: int) -> None:
        if not self.is_local(device_id):
            raise InvalidArgumentError(
                f"Device {device_id} is in process {self.process_of(device_id)}, and this is "
                f"process {self.process_index}. Use one of local_devices()."
            )

    def start(self) -> Service:
        """Load the runtime and start the service threads, if that has not happened yet."""
        if self._service is None:
            self.in_flight.check_open()
            _bind_destructors()
            return run_uninterrupted(self._start_service)
        return self._service

    def _start_service(self) -> Service:
        with self._lock:
            self.in_flight.check_open()
            if self._service is None:
                exit_and_fork.register(self)
                self._assign_memory_caches()
                self.in_flight.open()
                self._service = Service(
                    self.in_flight, self.collective_timeout, self._cancel_all, self._stop_streams
                )
            return self._service

    def _assign_memory_caches(self) -> None:
        """Neighbouring devices share a carrier, and so the memory that is warm on its core."""
        cache_native.set_bound(self._memory_share() // _MEMORY_PER_KEPT_BYTE)
        local = list(filter(self.is_local, self.devices))
        for index, device_id in enumerate(local):
            self.devices[device_id].cache = index * min(self._own_cores, len(local)) // len(local)

    def load(self, spec: ProgramSpec, device_ids: Sequence[int], stream: int = 0) -> Launcher:
        """Place a program on one stream of each of these devices."""
        self.in_flight.check_open()
        self.start()
        loaded = self._place(spec, tuple(device_ids), stream)
        self.programs.add(loaded)
        if host_recording.current is not None:
            host_recording.current.programs.append(loaded)
        return Launcher(self.in_flight, loaded)

    def load_built_in(
        self,
        key: Hashable,
        make_spec: Callable[[], ProgramSpec],
        device_ids: tuple[int, ...],
        stream: int = 0,
    ) -> Launcher:
        """As `load`, for a program that no object owns. `key` must not refer to the client."""
        return self._built_ins.lookup(
            (key, device_ids, stream), lambda: self.load(make_spec(), device_ids, stream)
        )

    def _place(self, spec: ProgramSpec, device_ids: tuple[int, ...], stream: int) -> LoadedProgram:
        local = list(filter(self.is_local, device_ids))
        runs_python = Needs.PYTHON in spec.needs
        if any((device_id, stream, runs_python) not in self._streams for device_id in local):
            run_uninterrupted(lambda: self._start_streams(local, stream, runs_python))
        streams = [self._streams.get((id, stream, runs_python), 0) for id in device_ids]
        loaded = LoadedProgram(spec, device_ids, self._memory_stats(device_ids), streams, stream)
        plan, (threads, cores) = loaded.plan, self._threads_and_cores(device_ids)
        plan.client, plan.needs_thread = self.in_flight.state, runs_python
        homes = iter(self._thread_pool.homes(len(local)) if self._thread_pool else ())
        plan.homes = loaded.arena.words(address and next(homes) for address in streams)
        plan.threads_per_core = -(-threads // cores)
        plan.cores = self._loop_threads or min(self._own_cores, CORE_COUNT)
        plan.always_shares = plan.cores > self._cores
        plan.spins = SPINS if plan.threads_per_core == 1 else 0
        if spec.needs & (Needs.INFEED | Needs.OUTFEED):
            for device_id in local:
                self.feeds(device_id)
            plan.feeds = host_io.USES_INFEED * (Needs.INFEED in spec.needs)
            plan.feeds |= host_io.USES_OUTFEED * (Needs.OUTFEED in spec.needs)
            plan.on_failure = FailureHook.of(host_io.on_failure)
        if Needs.BLAS in spec.needs:
            with object_code.compiler_lock:
                plan.blas = blas_threads.pools()
            plan.blas_threads = max(1, min(cores // threads, plan.cores))
            most = max(MOST_THREADS_IN_BLAS, self._cores)
            plan.blas_gate_limit = most if len(self.devices) > most else 0
        return loaded

    def _start_streams(self, device_ids: Sequence[int], stream: int, runs_python: bool) -> None:
        with self._lock:
            self.in_flight.check_open()
            self._thread_pool = pool = self._thread_pool or self._new_thread_pool()
            for device_id in device_ids:
                started = pool.stream(device_id, stream, runs_python=runs_python)
                self._streams[device_id, stream, runs_python] = started.address

    @functools.cached_property
    def _own_cores(self) -> int:
        """This process's share of the cores, by its share of the machine's devices."""
        competitors, cores = self._threads_and_cores(list(self.devices))
        return max(1, cores * sum(map(self.is_local, self.devices)) // competitors)

    def _new_thread_pool(self) -> ThreadPool:
        local = sum(map(self.is_local, self.devices))
        competitors, cores = self._threads_and_cores(list(self.devices))
        own_cores = self._own_cores
        carriers = Carriers(own_cores, -(-competitors * own_cores // (local * cores)))
        uses_fibers = self._uses_fibers and local > own_cores
        return ThreadPool(self.in_flight.arena, local, carriers if uses_fibers else None)

    def _memory_share(self) -> int:
        return usable_memory()

    def _memory_stats(self, device_ids: Sequence[int]) -> list[int]:
        return [self.devices[device_id].address for device_id in device_ids]

    def _threads_and_cores(self, device_ids: Sequence[int]) -> tuple[int, int]:
        """How many of the devices compete for how many cores."""
        return len(device_ids), self._cores

    def new_storage(self, device_ids: tuple[int, ...], value: AbstractValue) -> ShardedStorage:
        """An empty storage on each device, with a pending event."""

        def make_layout() -> tuple[ResultLayout, Arena]:
            self.start()
            arena = Arena()
            layout = ResultLayout(arena.allocate(ResultLayout.SIZE))
            local = [at for at, device_id in enumerate(device_ids) if self.is_local(device_id)]
            fill_layout(layout, arena, [value], self._memory_stats(device_ids), local)
            return layout, arena

        self.in_flight.check_open()
        layout, _arena = self._layouts.lookup((device_ids, value), make_layout)
        storage = ShardedStorage.empty(self.in_flight)
        handle = handles_native.Argument(storage.address)
        if not handles_native.hold_new_storages(handle, layout, len(device_ids)):
            raise ResourceExhaustedError("There is no memory left to make a buffer.")
        return storage

    def feeds(self, device_id: int) -> Feeds:
        """The device's infeed and outfeed, which are made on first use."""
        if device_id not in self._feeds or self.in_flight.is_stale_after_fork:
            self.in_flight.check_open()
            self.check_local(device_id)
            self.start()
            self._feeds.setdefault(device_id, Feeds(self.in_flight, device_id))
        feeds = self._feeds[device_id]
        self.devices[device_id].feeds = feeds.pair.address
        return feeds

    def close(self, grace: float | None) -> None:
        in_flight = self.in_flight
        self._refuse_work()
        if self._service is None or in_flight.is_stale_after_fork:
            return
        try:
            in_flight.synchronize(grace, skip_failed=True)
        finally:
            run_to_completion(self.abandon)
            self._cancel_all()
        in_flight.synchronize(STOP_SECONDS)
        # A kernel that never reaches a collective keeps all the threads alive.
        if not in_flight.has_unfinished():
            self._service.join(math.inf if grace is None else max(grace, STOP_SECONDS))

    def _refuse_work(self) -> None:
        in_flight = self.in_flight
        with self._lock:
            reason = in_flight.closed_because or "The client is closed. Make a new one."
            in_flight.closed_because = reason
        if self._service is not None and not in_flight.is_stale_after_fork:
            submit_native.close_client(in_flight.state)
        for owner, end in self.on_close.copy().items():
            end(owner)

    def abandon(self) -> None:
        """Have the service thread wind the client down. Safe inside the garbage collector."""
        if self in exit_and_fork.running:
            host_messages.post(self.in_flight.state.host_queue, host_messages.SHUT_DOWN, 0)

    def _cancel_all(self) -> None:
        self._refuse_work()
        error = CancelledError(
            "The client was closed before this launch finished. Wait for results, or call "
            "synchronize(), before closing it."
        )
        with self.in_flight.unfinished() as launches:
            self.in_flight.abort(launches, error)

    def _stop_streams(self) -> None:
        if self._thread_pool is not None:
            self._thread_pool.stop()
        exit_and_fork.running.discard(self)

    def invalidate_after_fork(self) -> None:
        """In a forked child, which has none of the threads."""
        self.in_flight.is_stale_after_fork = True
        self.in_flight.state.is_closed = 1
        self.in_flight.closed_because = (
            "This client's devices stayed in the parent process when it forked. Make a new Client, "
            "and new meshes, in the child."
        )
        self._lock = threading.RLock()
        self.on_close.clear()
        if self._service is not None:
            self.in_flight.fail_after_fork()
