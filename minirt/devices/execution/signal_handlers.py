"""Keep Ctrl-C from falling between a donation and the assignment of its results.

In `state = step(state)`, a `KeyboardInterrupt` after the launch and before the assignment would
lose both the old state and the new. So Python's own handler is wrapped, and just after a donation
the signal is put off until the caller's loop comes round, or for a moment at most.
"""

import _signal  # type: ignore[import-not-found]  # `signal`'s wrappers take 30 times as long
import _thread
import dis
import enum
import signal
import sys
import threading
import time
import traceback
from collections.abc import Callable
from types import FrameType

from minirt.devices.execution.in_flight import InFlight
from minirt.devices.execution.submit_native import time_since_donation
from minirt.native.threads.wait_native import SECOND

# On a busy machine the caller may lose its core for long, between a launch and its assignment. So
# a donation stays recent for a while, and one such stall uses up only one tick of the moment.
_RECENT_SECONDS = 2
_TICK_SECONDS, _TICKS_PER_MOMENT = 0.02, 5
_SCAN_EVERY_SECONDS = 0.01
_SIGNALS = sorted(map(int, signal.valid_signals()))
_LIBRARIES = {"minirt", "jax", "jaxlib", "numpy", *sys.stdlib_module_names}

_signal_later: Callable[..., None] = _thread.interrupt_main
_next_scan = 0.0
_handlers_that_wait: list["_Handler"] = []
on_interrupt: list[Callable[[], None]] = []
"""Called when a wrapped handler raises."""


class Timing(enum.Enum):
    ANY, NOW, LATER = range(3)


job_timing: list[Callable[[], Timing]] = []
"""For the client of a job: says when a Ctrl-C is to be raised. After LATER, it signals again."""


class _Handler:
    def __init__(self, number: int, previous: Callable[[int, FrameType | None], object]) -> None:
        self._number, self._previous = number, previous
        self._deadline: float | None = None
        """The end of the tick, while a signal is put off."""
        self._ticks_left = self._moments = 0
        self._passed_on_at = 0.0

    def __call__(self, number: int, frame: FrameType | None) -> None:
        is_default, timing = self._previous is signal.default_int_handler, Timing.ANY
        if is_default and number == signal.SIGINT and self._deadline is None and job_timing:
            timing = job_timing[-1]()
        if timing is Timing.LATER:
            return
        if is_default and timing is Timing.ANY and frame is not None:
            if self._waits_for_launch(frame):
                return
            if self._puts_off(frame):
                # Python calls the handler again at its next check. A plain call would be one.
                [*map(_signal_later, [number])]
                return
        self._deadline, self._passed_on_at = None, time.monotonic()
        try:
            self._previous(number, frame)
        except BaseException:
            for callback in on_interrupt:
                callback()
            raise

    def _waits_for_launch(self, innermost: FrameType) -> bool:
        for frame, _ in traceback.walk_stack(innermost):
            if frame.f_code is _wait.__code__:
                frame.f_locals["in_flight"].interrupt(frame.f_locals["event"])
                self._deadline = None
                _handlers_that_wait[:] = [self]
                return True
        return False

    def _puts_off(self, frame: FrameType) -> bool:
        if self._deadline is None:
            # A donation before the last interrupt is settled. The tick allows for a rough clock.
            unsettled = time.monotonic() - self._passed_on_at + _TICK_SECONDS
            if time_since_donation() > min(unsettled, _RECENT_SECONDS) * SECOND:
                return False
            self.start_moment()
        if (now := time.monotonic()) >= (self._deadline or 0):
            self._deadline, self._ticks_left = now + _TICK_SECONDS, self._ticks_left - 1
        return self._ticks_left > 0 and not _is_between_passes(frame)

    def start_moment(self) -> None:
        self._ticks_left, self._moments = _TICKS_PER_MOMENT, self._moments + 1
        self._deadline = time.monotonic() + _TICK_SECONDS
        _thread.start_new_thread(self._end_blocking_call, (self._moments,))

    def _end_blocking_call(self, moment: int) -> None:
        """Only a real signal does that. A handler that is being called needs none."""
        main = threading.main_thread().ident or 0
        while True:
            time.sleep(_TICK_SECONDS)
            overdue = time.monotonic() - _TICK_SECONDS / 2
            if self._deadline is None or self._moments != moment:
                return
            if self._deadline < overdue:
                signal.pthread_kill(main, self._number)

    def resume(self) -> None:
        self.start_moment()
        signal.raise_signal(self._number)


def _is_between_passes(frame: FrameType) -> bool:
    """Of a loop in the caller's own code."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    instruction = dis.opname[frame.f_code.co_code[frame.f_lasti]]
    return package not in _LIBRARIES and "JUMP_BACKWARD" in instruction


def wrap(number: int) -> None:
    """Only the main thread can, and only a handler that is Python code."""
    previous = _signal.getsignal(number)
    is_main = threading.current_thread() is threading.main_thread()
    if is_main and callable(previous) and not isinstance(previous, _Handler):
        signal.signal(number, _Handler(number, previous))


def wrap_default_handlers() -> None:
    """Call before a donation. Once is not enough: Jupyter sets the handler for each cell."""
    global _next_scan
    if (now := time.monotonic()) >= _next_scan:
        _next_scan = now + _SCAN_EVERY_SECONDS
        for number in _SIGNALS:
            if _signal.getsignal(number) is signal.default_int_handler:
                wrap(number)


def _wait(in_flight: InFlight, event: int) -> None:
    """A handler finds this frame, and reads its arguments."""
    in_flight.outcome(event)


def await_donation(in_flight: InFlight, event: int) -> None:
    """For a call that returns a launch's results only when they are ready. Ctrl-C waits for it."""
    try:
        _wait(in_flight, event)
    finally:
        if _handlers_that_wait and threading.current_thread() is threading.main_thread():
            _handlers_that_wait.pop().resume()
