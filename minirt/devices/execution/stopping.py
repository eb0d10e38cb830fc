"""What becomes of the launches that were unfinished at Ctrl-C.

They go on, as the program's arrays are their results. Only one that shows no sign of ending is
cancelled, or one that the user interrupts twice.
"""

import math
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager

from minirt.core.config import logger
from minirt.core.interrupts import SECOND_PRESS_SECONDS
from minirt.devices.execution.launch_native import UNDECIDED, Launch
from minirt.devices.execution.loaded_program import program_of
from minirt.errors import CancelledError
from minirt.native.threads.wait_native import MILLISECOND, SECOND, wait_plainly

GRACE_SECONDS = 5.0
"""How long each launch may go on, unless its program is known to need longer and to end."""
_GRACE_PER_LONGEST_RUN = 3
_LOOK_NS = 20 * MILLISECOND


_Unfinished = AbstractContextManager[list[Launch]]
_Abort = Callable[[Iterable[Launch], BaseException], object]


class Stopper:
    def __init__(self) -> None:
        self._watched_since: dict[int, float] = {}
        """By a launch's sequence number."""

    def watch(
        self, unfinished: _Unfinished, abort: _Abort, event: int, devices: Iterable[int]
    ) -> None:
        """Watch the event's launch, those on the devices, and all that could hold these up."""
        arguments = unfinished, abort, event, set(devices)
        threading.Thread(None, self._watch, "minirt interrupt", arguments, daemon=True).start()

    def _watch(self, unfinished: _Unfinished, abort: _Abort, event: int, held_up: set[int]) -> None:
        with unfinished as launches:
            watched: list[Launch] = []
            for launch in reversed(launches):
                used = program_of(launch).device_ids
                if launch.event.address == event or not held_up.isdisjoint(used):
                    held_up.update(used)
                    watched.insert(0, launch)
            for launch in watched:
                if (reason := self._reason_to_stop(launch)) and launch.status.value == UNDECIDED:
                    # The program's other launches would most likely take as long.
                    alike = [each for each in watched if each.plan.address == launch.plan.address]
                    abort(alike, CancelledError(f"The launch was cancelled by {reason}."))
                self._watched_since.pop(launch.sequence, None)

    def _reason_to_stop(self, launch: Launch) -> str:
        """Wait for the launch, whose time starts now that those before it have ended."""
        start = time.monotonic()
        if start - self._watched_since.setdefault(launch.sequence, start) >= SECOND_PRESS_SECONDS:
            return "a second Ctrl-C"
        if _ends_by(launch, start + GRACE_SECONDS):
            return ""
        grace = _grace_of(launch)
        if grace > GRACE_SECONDS:
            logger.warning(
                "%s goes on after Ctrl-C, as it is expected to end. Press Ctrl-C again to cancel "
                "it and lose its results.",
                program_of(launch).spec.name,
            )
        return "" if _ends_by(launch, start + grace) else f"Ctrl-C, after {grace:.3g} s more"


def _grace_of(launch: Launch) -> float:
    may_wait_for_good = launch.attachment or launch.plan.transport.address  # a callback, a process
    if program_of(launch).spec.always_ends and not may_wait_for_good:
        return math.inf
    return max(GRACE_SECONDS, _GRACE_PER_LONGEST_RUN * launch.plan.longest_run_ns / SECOND)


def _ends_by(launch: Launch, deadline: float) -> bool:
    while launch.status.value == UNDECIDED:
        if time.monotonic() >= deadline:
            return False
        wait_plainly(launch.is_over, 1, _LOOK_NS)
    return True
