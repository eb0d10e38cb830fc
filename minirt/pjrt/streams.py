"""Which stream a launch takes, so that a host callback can wait for other work on its device.

A launch *follows a callback* if it has one, or if one of its inputs is the pending result of such
a launch. Those go to a side stream that belongs to the launching thread. So the main stream never
waits for a callback, and no thread's launches wait behind another's callbacks.
"""

import threading
import time

from minirt.client import Client
from minirt.devices.execution.in_flight import this_thread
from minirt.devices.execution.loaded_program import program_of
from minirt.errors import ResourceExhaustedError

# Users' stream ids are not negative, and the runtime's copies take -1.
_LOCAL_STREAM = -2
_SIDE_STREAMS = range(-3, -51, -1)
_POLL_SECONDS = 0.005  # no one signal stands for the end of any launch


class Streams:
    """In a job, launches that span processes must keep one order, so they all take stream 0, with
    callbacks or without. That is then the main thread's side stream, and not the main stream."""

    def __init__(self, client: Client) -> None:
        self._in_flight = client.scheduler.in_flight
        self._is_job = len(client.local_devices()) < client.device_count()
        self._owners: dict[int, threading.Thread] = {}
        self._lock = threading.Lock()
        self.main = _LOCAL_STREAM if self._is_job else 0

    def side_stream(self) -> int:
        """This thread's. If all are busy it waits for one, unless it runs a callback, which they
        may all be waiting for."""
        thread = threading.current_thread()
        if self._is_job and thread is threading.main_thread():
            return 0
        while (stream := self._claim_for(thread)) is None:
            if this_thread.runs_callbacks:
                raise ResourceExhaustedError(
                    f"{len(_SIDE_STREAMS)} threads have unfinished launches with host callbacks, "
                    "which is the limit. Nest callbacks less deeply, or launch from fewer threads."
                )
            time.sleep(_POLL_SECONDS)
        return stream

    def _claim_for(self, thread: threading.Thread) -> int | None:
        """Best is a stream whose owner has ended, as a new one costs a thread for each device."""

        def cost(stream: int) -> int:
            owner = self._owners.get(stream)
            return 1 if owner is None else 2 * owner.is_alive()

        with self._lock:
            for stream, owner in self._owners.items():
                if owner is thread:
                    return stream
            busy = self.busy()
            idle = [stream for stream in _SIDE_STREAMS if stream not in busy]
            if (best := min(idle, key=cost, default=None)) is not None:
                self._owners[best] = thread
            return best

    def busy(self, device_id: int | None = None) -> set[int]:
        """The streams that have unfinished launches, on one device or on any."""
        with self._in_flight.unfinished() as launches:
            programs = list(map(program_of, launches))
        return {p.stream for p in programs if device_id is None or device_id in p.device_ids}
