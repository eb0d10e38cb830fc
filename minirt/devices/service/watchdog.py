"""Watches a launch in which someone has waited long: for deadlocks, timeouts and slow tasks."""

import collections
import graphlib
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import TypeVar

from minirt.core.config import logger, slow_warning_seconds
from minirt.devices.execution.launch_native import Launch
from minirt.devices.execution.loaded_program import Stall, program_of
from minirt.errors import CollectiveMismatchError, DeadlineExceededError, DeadlockError, Error
from minirt.native.threads.wait_native import MILLISECOND, SECOND, now

_MOST_LINES = 16
_MOST_NAMES = 8

# A look holds the GIL and its cost grows with the launch, so a pause follows in proportion.
_PAUSE_PER_LOOK = 50
_LONGEST_PAUSE = 500 * MILLISECOND

_Node = TypeVar("_Node", bound=Hashable)


class Watch:
    def __init__(self, launch: Launch, timeout: float | None) -> None:
        self.launch = launch
        self._plan = program_of(launch)
        self._timeout = timeout
        self._has_warned = False
        self._next_look = 0

    def check(self) -> Error | None:
        """The error that should end the launch, if there is one by now."""
        start = now()
        if start < self._next_look:
            return None
        try:
            return self._diagnose()
        except (CollectiveMismatchError, DeadlockError) as error:
            return error
        finally:
            self._next_look = now() + min(_PAUSE_PER_LOOK * (now() - start), _LONGEST_PAUSE)

    def _diagnose(self) -> Error | None:
        communicators = self._plan.spec.communicators
        stalls = list(communicators.stalls(self.launch)) if communicators else []
        if not stalls:
            return None
        name, ids = self._plan.spec.name, self._plan.device_ids
        if is_deadlock(stalls):
            return deadlock(name, stalls, ids)
        waited = (now() - min(stall.since for stall in stalls)) / SECOND
        if self._timeout is not None and waited >= self._timeout:
            return DeadlineExceededError(
                f"A collective in kernel {name} passed collective_timeout={self._timeout} s."
                f"{_describe(stalls, ids)}\nBalance the work, or raise the timeout."
            )
        if not self._has_warned and waited >= slow_warning_seconds():
            self._has_warned = True
            logger.warning(
                "Kernel %s has waited %.1f s in a collective, and goes on waiting.%s",
                name,
                waited,
                _describe(stalls, ids),
            )
        return None


def deadlock(kernel: str, stalls: Iterable[Stall], device_ids: Sequence[int]) -> DeadlockError:
    return DeadlockError(
        f"Deadlock in kernel {kernel}: devices wait for each other in a cycle."
        f"{_describe(stalls, device_ids)}\nMake all devices reach their groups' collectives in one "
        "order, and send each message before waiting for what follows from it."
    )


def _describe(stalls: Iterable[Stall], device_ids: Sequence[int]) -> str:
    """One line for each set of devices that are in the same wait, so the odd one shows."""

    def name(positions: Iterable[int]) -> str:
        ids = [str(device_ids[position]) for position in sorted(positions)]
        return f"device{'s' * (len(ids) > 1)} {', '.join(_shortened(ids, _MOST_NAMES))}"

    crowds = collections.defaultdict(list)
    for stall in sorted(stalls, key=lambda stall: stall.position):
        crowds[stall.blockers, stall.what].append(stall.position)
    waits = {position: wait for wait, crowd in crowds.items() for position in crowd}
    graph = {wait: {waits[other] for other in wait[0] if other in waits} for wait in crowds}
    cycle = find_cycle(graph)  # it goes first, or the lines that are left out could hide the cause
    lines = [
        f"{name(crowd)} wait{'s' * (len(crowd) == 1)} for {name(awaited)} in {what}"
        for (awaited, what), crowd in sorted(crowds.items(), key=lambda pair: pair[0] not in cycle)
    ]
    return "".join(f"\n  {line}" for line in _shortened(lines, _MOST_LINES))


def find_cycle(graph: Mapping[_Node, Iterable[_Node]]) -> set[_Node]:
    """The nodes of one cycle, if there is any."""
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return set()


def _shortened(items: list[str], most: int) -> list[str]:
    return items if len(items) <= most else [*items[:most], f"and {len(items) - most} more"]


def is_deadlock(stalls: Iterable[Stall]) -> bool:
    """Whether some task still waits after all have gone on that could, one after the other."""
    # Tasks in the same wait are one node, so a large group costs its size and not the square.
    waiters = collections.defaultdict(list)
    for stall in stalls:
        waiters[stall.blockers, stall.needs_all].append(stall.position)
    stuck = {position for positions in waiters.values() for position in positions}
    missing, held_up = {}, collections.defaultdict(list)
    for wait in waiters:
        blockers, needs_all = wait
        missing[wait] = len(blockers & stuck) if needs_all else int(blockers <= stuck)
        for position in blockers & stuck:
            held_up[position].append(wait)
    over = [wait for wait, count in missing.items() if count == 0]
    while over:
        for position in waiters[over.pop()]:
            stuck.discard(position)
            for wait in held_up[position]:
                missing[wait] -= 1
                if missing[wait] == 0:
                    over.append(wait)
    return bool(stuck)
