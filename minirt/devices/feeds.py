"""The host's end of one device's infeed and outfeed."""

import collections
import ctypes
import math
import threading
import time
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from minirt.devices import handles, packets
from minirt.devices.cells import announce, drop_failure
from minirt.devices.launch import UNDECIDED
from minirt.devices.packets import USES_INFEED, USES_OUTFEED, FeedPair, Packet
from minirt.errors import DeadlineExceededError, ResourceExhaustedError
from minirt.native.records import Arena
from minirt.native.value_types import KERNEL_DTYPES
from minirt.native.waiting import peek

if TYPE_CHECKING:
    from minirt.devices.scheduler import Scheduler


def feeds_used_by(imports: Sequence[str]) -> int:
    uses_infeed, uses_outfeed = packets.infeed.symbol in imports, packets.outfeed.symbol in imports
    return USES_INFEED * uses_infeed | USES_OUTFEED * uses_outfeed


def contents(packet: Packet) -> np.ndarray:
    """A writable view, which is valid until the packet is freed."""
    view = packet.view
    shape = view.shape.read(view.ndim)
    memory: Any = (ctypes.c_char * (math.prod(shape) * view.itemsize)).from_address(view.data)
    return np.ndarray(shape, KERNEL_DTYPES[packet.dtype], memory)


def _unlinked(packet: Packet) -> list[Packet]:
    found = []
    while packet.address:
        found.append(packet)
        packet = packet.next
        found[-1].next = Packet(0)
    return found


def _free(packet: Packet) -> None:
    if packet.failure.address:
        handles.act_on(drop_failure(packet.failure))
    packets.free_packets(packet)


def _free_unread(_: Arena, pair: FeedPair, *held: Sequence[Packet]) -> None:
    queued = [_unlinked(packets.take_everything(feed)) for feed in (pair.infeed, pair.outfeed)]
    for group in (*queued, *held):
        for packet in group:
            _free(packet)


class Feeds:
    """It lives as long as its scheduler, and so longer than any launch."""

    def __init__(self, device_id: int) -> None:
        arena = Arena()
        self.pair = FeedPair(arena.allocate(FeedPair.SIZE))
        packets.open_feeds(self.pair)
        self._device_id = device_id
        self._lock = threading.Lock()
        # What was taken from the native outfeed, and not read yet.
        self._values: collections.deque[Packet] = collections.deque()
        self._failures: list[Packet] = []
        self._newest_writer = 0
        held = self._values, self._failures
        weakref.finalize(self, _free_unread, arena, self.pair, *held).atexit = False

    def write(self, values: Sequence[np.ndarray]) -> None:
        """Add copies to the infeed, all or none."""
        first = Packet(0)
        try:
            for value in reversed(values):
                shape: Any = (ctypes.c_int64 * value.ndim)(*value.shape)
                dtype = KERNEL_DTYPES.index(value.dtype)
                packet = packets.new_packet(shape, value.ndim, value.itemsize, dtype)
                if not packet.address:
                    raise ResourceExhaustedError(
                        f"There is no memory left for {value.nbytes:,} bytes of infeed."
                    )
                packet.next, first = first, packet
                contents(packet)[...] = value
        except BaseException:
            packets.free_packets(first)
            raise
        packets.put(self.pair.infeed, first)

    def read(self, scheduler: "Scheduler", timeout: float | None) -> Any:
        """The outfeed's next value, or the error of the launch that should have written it."""
        added = self.pair.outfeed.added
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        with self._lock:
            self._collect()
            self._drop_superseded(scheduler)
        while True:
            has_ended = scheduler.is_closed and not scheduler.has_unfinished()
            seen = peek(added)
            with self._lock:
                self._collect()
                if failed := self._due_failure(scheduler):
                    self._failures.remove(failed)
                    try:
                        raise scheduler.error_behind(failed.failure)
                    finally:
                        self._retire(failed)
                if self._values:
                    length = self._values[0].tuple_length
                    return tuple(self._pop() for _ in range(length)) if length else self._pop()
            if has_ended:
                scheduler.check_open()
            left = deadline - time.monotonic()
            if left <= 0:
                raise DeadlineExceededError(
                    f"Device {self._device_id} put nothing into its outfeed within {timeout} s."
                )
            scheduler.wait_briefly(added, seen + 1, left)

    def _collect(self) -> None:
        for packet in _unlinked(packets.take_everything(self.pair.outfeed)):
            (self._failures if packet.failure.address else self._values).append(packet)
            self._newest_writer = max(self._newest_writer, packet.sequence)

    def _running_writers(self, scheduler: "Scheduler") -> list[int]:
        """The launches that may still write. What the others wrote is collected."""
        with scheduler.unfinished() as launches:
            running = [
                launch.sequence
                for launch in launches
                if launch.plan.feeds & USES_OUTFEED
                and launch.verdict.value == UNDECIDED
                and self._device_id in scheduler.plan_of(launch).device_ids
            ]
        self._collect()
        return running

    def _drop_superseded(self, scheduler: "Scheduler") -> None:
        """Whoever has seen a launch's error and has launched again wants the new values."""
        known = [packet for packet in self._failures if packet.failure.is_known]
        if not known:
            return
        newest = max([*self._running_writers(scheduler), self._newest_writer])
        superseded = {packet.sequence for packet in known if packet.sequence < newest}
        for held in (self._failures, self._values):
            everything = list(held)
            held.clear()
            for packet in everything:
                if packet.sequence in superseded:
                    self._retire(packet)
                else:
                    held.append(packet)

    def _due_failure(self, scheduler: "Scheduler") -> Packet | None:
        """The oldest failure, unless values are still to come before it."""
        if not self._failures:
            return None
        running = self._running_writers(scheduler)
        oldest = min(self._failures, key=lambda packet: packet.sequence)
        if self._values and self._values[0].sequence <= oldest.sequence:
            return None
        return None if any(sequence < oldest.sequence for sequence in running) else oldest

    def _pop(self) -> np.ndarray:
        value = contents(self._values[0]).copy()
        self._retire(self._values.popleft())
        return value

    def _retire(self, packet: Packet) -> None:
        delivered = self.pair.outfeed.delivered
        announce(delivered, peek(delivered) + packet.nbytes)
        _free(packet)
