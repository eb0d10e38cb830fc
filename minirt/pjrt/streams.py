"""Which stream a launch takes, so that a host callback can wait for other work on its device.

A launch *follows a callback* if it has one, or if one of its inputs is the pending result of such
a launch. Those go to a side stream that belongs to the launching thread. So the main stream never
waits for a callback, and no thread's launches wait behind another's callbacks.
"""

import ctypes
import dataclasses
import threading
import time

from minirt.client import Client
from minirt.devices.execution.loaded_program import program_of
from minirt.devices.execution.python_context import this_thread
from minirt.errors import ResourceExhaustedError

# Users' stream ids are not negative, and the runtime's copies take -1.
_LOCAL_STREAM = -2
_SIDE_STREAMS = range(-3, -51, -1)
_POLL_SECONDS = 0.005  # no one signal stands for the end of any launch


@dataclasses.dataclass(frozen=True)
class Claim:
    """A thread's hold on a side stream. Another thread may take over a stream that is idle."""

    stream: int
    thread: threading.Thread
    is_launching: ctypes.c_int64 = dataclasses.field(default_factory=ctypes.c_int64)
    """Keeps the stream from looking idle until the launch is submitted. The thread then clears
    it, from native code too."""


class Streams:
    """In a job, launches that span processes must keep one order, so they all take stream 0, with
    callbacks or without. That is then the main thread's side stream, and not the main stream."""

    def __init__(self, client: Client) -> None:
        self._in_flight = client.scheduler.in_flight
        self._is_job = len(client.local_devices()) < client.device_count()
        self._claims: dict[int, Claim] = {}
        self._stream_zero = Claim(0, threading.main_thread())
        self._lock = threading.Lock()
        self._turn_to_poll = threading.RLock()  # a signal handler may launch too
        self.main = _LOCAL_STREAM if self._is_job else 0

    def claim_side_stream(self) -> Claim:
        """This thread's, for one launch. If all are busy it waits for one, unless it runs a
        callback, which they may all be waiting for."""
        thread = threading.current_thread()
        if self._is_job and thread is threading.main_thread():
            return self._stream_zero
        if claim := self._claim_for(thread):
            return claim
        if this_thread.runs_callbacks:
            raise ResourceExhaustedError(
                f"{len(_SIDE_STREAMS)} threads have unfinished launches with host callbacks, "
                "which is the limit. Nest callbacks less deeply, or launch from fewer threads."
            )
        with self._turn_to_poll:  # many pollers would keep the GIL from the callbacks
            while (claim := self._claim_for(thread)) is None:
                time.sleep(_POLL_SECONDS)
        return claim

    def _claim_for(self, thread: threading.Thread) -> Claim | None:
        """Best is a stream whose owner has ended, as a new one costs a thread for each device."""

        def cost(stream: int) -> int:
            claim = self._claims.get(stream)
            return 1 if claim is None else 2 * claim.thread.is_alive()

        with self._lock:
            claim = next((each for each in self._claims.values() if each.thread is thread), None)
            if claim is None:
                # In this order, as a launch counts in the second before it leaves the first.
                busy = {each.stream for each in self._claims.values() if each.is_launching}
                busy |= self.busy()
                idle = [stream for stream in _SIDE_STREAMS if stream not in busy]
                if (best := min(idle, key=cost, default=None)) is None:
                    return None
                claim = self._claims[best] = Claim(best, thread)
            claim.is_launching.value = 1
            return claim

    def busy(self, device_id: int | None = None) -> set[int]:
        """The streams that have unfinished launches, on one device or on any."""
        with self._in_flight.unfinished() as launches:
            programs = list(map(program_of, launches))
        return {p.stream for p in programs if device_id is None or device_id in p.device_ids}
