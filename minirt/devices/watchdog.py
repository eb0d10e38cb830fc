"""Watches a launch in which someone has waited long: for deadlocks, timeouts and slow members."""

import graphlib
import os
from collections.abc import Iterable

from minirt.devices.failures import logger
from minirt.devices.launch import Launch
from minirt.devices.plan import Plan, Stall
from minirt.errors import DeadlineExceededError, DeadlockError, Error
from minirt.native.waiting import SECOND, now

_MOST_LINES = 16
_MOST_NAMES = 8


def _warning_seconds() -> float:
    return float(os.environ.get("MINIRT_SLOW_WARNING", "10"))


class Watch:
    def __init__(self, launch: Launch, plan: Plan, timeout: float | None) -> None:
        self.launch = launch
        self._plan = plan
        self._timeout = timeout
        self._has_warned = False

    def check(self) -> Error | None:
        """The error that should end the launch, if there is one by now."""
        stalls = self._look()
        if not stalls:
            return None
        name = self._plan.blueprint.name
        if _has_cycle(stalls.values()):
            # Members move on while we read. But one that is in the same wait, for the same
            # members, in a second look was there all the time in between.
            again = self._look()
            lasting = [stall for position, stall in stalls.items() if again.get(position) == stall]
            if _has_cycle(lasting):
                return DeadlockError(
                    f"Deadlock in kernel {name}: devices wait for each other in a cycle."
                    f"{self._describe(lasting)}\nMake all devices reach their groups' collectives "
                    "in one order."
                )
        waited = (now() - min(stall.since for stall in stalls.values())) / SECOND
        if self._timeout is not None and waited >= self._timeout:
            return DeadlineExceededError(
                f"A collective in kernel {name} passed collective_timeout={self._timeout} s."
                f"{self._describe(stalls.values())}\nBalance the work, or raise the timeout."
            )
        if not self._has_warned and waited >= _warning_seconds():
            self._has_warned = True
            logger.warning(
                "Kernel %s has waited %.1f s in a collective, and goes on waiting.%s",
                name,
                waited,
                self._describe(stalls.values()),
            )
        return None

    def _look(self) -> dict[int, Stall]:
        meeting = self._plan.blueprint.meeting
        return (
            {}
            if meeting is None
            else {stall.position: stall for stall in meeting.stalls(self.launch)}
        )

    def _describe(self, stalls: Iterable[Stall]) -> str:
        ids, lines = self._plan.device_ids, []
        for stall in sorted(stalls, key=lambda stall: stall.position):
            names = [f"device {ids[position]}" for position in sorted(stall.blockers)]
            awaited = ", ".join(_shortened(names, _MOST_NAMES))
            lines.append(f"device {ids[stall.position]} waits for {awaited} in {stall.what}")
        return "".join(f"\n  {line}" for line in _shortened(lines, _MOST_LINES))


def _shortened(items: list[str], most: int) -> list[str]:
    return items if len(items) <= most else [*items[:most], f"and {len(items) - most} more"]


def _has_cycle(stalls: Iterable[Stall]) -> bool:
    graph = {stall.position: stall.blockers for stall in stalls}
    try:
        graphlib.TopologicalSorter({who: graph.keys() & on for who, on in graph.items()}).prepare()
    except graphlib.CycleError:
        return True
    return False
