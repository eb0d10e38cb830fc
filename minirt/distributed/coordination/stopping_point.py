"""Ctrl-C in a job: all processes get their `KeyboardInterrupt` just before the same launch.

Each would otherwise stop where the signal found it, and their arrays would be of different steps.
So they tell each other how many launches they have made, and all go on as far as the furthest.
"""

import signal
import threading
import time

from minirt.devices.execution import signal_handlers
from minirt.devices.execution.in_flight import InFlight
from minirt.devices.execution.signal_handlers import Timing
from minirt.distributed.coordination.messages import ControlChannel

PATIENCE_SECONDS = 2.0
"""How long a process waits for the others to get the signal, and then to come to the launch."""
_PAUSE_SECONDS = 0.002


class StoppingPoint:
    def __init__(self, in_flight: InFlight, channel: ControlChannel, process_count: int) -> None:
        self._in_flight, self._channel, self._process_count = in_flight, channel, process_count
        self._reports: dict[int, tuple[int, float]] = {}
        """By process: its count of launches, and when that came."""
        self._is_agreeing = False
        self._timers: list[threading.Timer] = []
        """One while the signal is put off. Whoever takes it out delivers the signal."""
        self._due: list[Timing] = []
        channel.handlers["interrupted"] = self._on_report
        in_flight.on_stop = lambda: self._deliver(Timing.NOW)
        signal_handlers.job_timing.append(self._on_signal)
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal_handlers.wrap(signal.SIGINT)

    def _on_report(self, source: int, launches: int) -> None:
        self._reports[source] = launches, time.monotonic()

    def _on_signal(self) -> Timing:
        if self._due:
            return self._due.pop()
        if self._lift() or self._is_agreeing or self._in_flight.is_closed:
            return Timing.ANY  # A second press does not wait.
        self._is_agreeing = True
        try:
            furthest = self._most_launches()
        finally:
            self._is_agreeing = False
        if furthest is None:
            return Timing.ANY
        timer = threading.Timer(PATIENCE_SECONDS, self._deliver, [Timing.ANY])
        timer.daemon = True
        self._timers.append(timer)
        self._in_flight.state.stop_before = furthest + 1
        timer.start()
        return Timing.LATER

    def _most_launches(self) -> int | None:
        """None unless every process gets the signal at about this time."""
        start = time.monotonic()
        for process in range(self._process_count):
            self._channel.send(process, "interrupted", self._in_flight.state.job_launches)
        while time.monotonic() < start + PATIENCE_SECONDS:
            reports = self._reports.copy().values()
            counts = [count for count, came in reports if came > start - PATIENCE_SECONDS]
            if len(counts) == self._process_count:
                self._reports.clear()
                return max(counts)
            time.sleep(_PAUSE_SECONDS)
        return None

    def _lift(self) -> bool:
        """Let launches pass again. Says whether a signal was put off."""
        self._in_flight.state.stop_before = 0
        try:
            self._timers.pop().cancel()
        except IndexError:
            return False
        return True

    def _deliver(self, timing: Timing) -> None:
        if self._lift():
            self._due.append(timing)
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGINT)
