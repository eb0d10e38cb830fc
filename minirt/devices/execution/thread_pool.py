"""What runs one client's streams: a thread for each or, if devices outnumber cores, a fiber."""

import dataclasses
import resource
import threading
from collections.abc import Sequence

from minirt.devices.execution.device_loop_native import dismiss, serve
from minirt.devices.execution.launch_native import Stream
from minirt.errors import ResourceExhaustedError
from minirt.native.language.structs import Arena
from minirt.native.threads.carrier_native import FiberPool, start_fiber, start_pool, stop_pool
from minirt.native.threads.fiber_native import Body, RunQueue
from minirt.native.threads.stack_native import STACK_BYTES
from minirt.native.threads.waiter_native import SPINS

MAX_STREAMS = 64


@dataclasses.dataclass(frozen=True)
class Carriers:
    count: int
    threads_per_core: int
    """Above 1 if other processes of the job crowd the machine."""


def _refused(what: str) -> ResourceExhaustedError:
    return ResourceExhaustedError(
        f"The system refuses {what}. Use fewer devices or streams, or raise the limits on threads, "
        "address space and memory mappings."
    )


def _start_with_full_stack(thread: threading.Thread) -> None:
    """Python has one stack size for all new threads, so it is put back."""
    chosen = threading.stack_size()  # which also resets it
    threading.stack_size(max(chosen, STACK_BYTES, resource.getrlimit(resource.RLIMIT_STACK)[0]))
    try:
        thread.start()
    finally:
        threading.stack_size(chosen)


class ThreadPool:
    """Its owner serialises calls, and keeps the arena alive until `stop` has returned."""

    def __init__(self, arena: Arena, device_count: int, carriers: Carriers | None) -> None:
        self._arena, self._device_count, self._carriers = arena, device_count, carriers
        self._streams: dict[int, dict[int, Stream]] = {}
        self._threads: list[tuple[Stream, threading.Thread]] = []
        self._fibers: FiberPool | None = None

    def stream(self, device_id: int, stream_id: int, *, runs_python: bool) -> Stream:
        """It starts on first use."""
        streams = self._streams.setdefault(device_id, {})
        name = f"device {device_id} stream {stream_id}"
        if stream_id not in streams:
            if len(streams) == MAX_STREAMS:
                raise ResourceExhaustedError(
                    f"Device {device_id} already has {MAX_STREAMS} streams, which is the limit, as "
                    "each has a stack. Reuse a stream_id."
                )
            streams[stream_id] = (self._start_fiber if self._carriers else self._start_thread)(name)
        stream = streams[stream_id]
        if runs_python and self._carriers and not stream.python_thread.address:
            stream.python_thread = self._start_thread(name)
        return stream

    def homes(self, count: int) -> Sequence[int]:
        """The inbox of the run queue for each of a launch's `count` local tasks, or 0 for any.

        Neighbours share a carrier, as they talk to each other most.
        """
        pool = self._fibers
        if pool is None or count < pool.queue_count:
            return [0] * count
        inboxes = [pool.queues[index].inbox.address for index in range(pool.queue_count)]
        return [inboxes[index * len(inboxes) // count] for index in range(count)]

    def _start_thread(self, name: str) -> Stream:
        stream = Stream(self._arena.allocate(Stream.SIZE))
        thread = threading.Thread(
            target=serve.raw, args=[stream.address], name=f"minirt {name}", daemon=True
        )
        try:
            _start_with_full_stack(thread)
        except RuntimeError as error:
            raise _refused(f"a thread for {name}") from error
        self._threads.append((stream, thread))
        return stream

    def _start_carriers(self, carriers: Carriers) -> FiberPool:
        pool = FiberPool(self._arena.allocate(FiberPool.SIZE))
        pool.queues = RunQueue(self._arena.allocate(carriers.count * RunQueue.SIZE))
        pool.queue_count = carriers.count
        for index in range(carriers.count):
            pool.queues[index].waiter.threads_per_core = carriers.threads_per_core
        if not start_pool(pool, self._device_count * MAX_STREAMS):
            stop_pool(pool)
            raise _refused(f"{carriers.count} threads for the devices")
        return pool

    def _start_fiber(self, name: str) -> Stream:
        assert self._carriers is not None
        self._fibers = self._fibers or self._start_carriers(self._carriers)
        stream = Stream(self._arena.allocate(Stream.SIZE))
        stream.fiber_spins = SPINS if self._carriers.threads_per_core == 1 else 0
        if not start_fiber(
            self._fibers, stream.fiber, stream.waiter, Body(serve.address), stream.address
        ):
            raise _refused(f"a stack for {name}")
        return stream

    def stop(self) -> None:
        """End the threads and fibers. No launch may be left, or be added."""
        if self._fibers is not None:
            for streams in self._streams.values():
                for stream in streams.values():
                    dismiss(stream)
            stop_pool(self._fibers)
        for stream, _ in self._threads:
            dismiss(stream)
        for _, thread in self._threads:
            thread.join()
