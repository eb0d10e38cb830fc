"""Find the faults that no one process can see, in the statuses that process 0 has been sent.

Each conclusion holds however stale the statuses are. A task waits for another only if that one, in
its own wait, had not yet got to the call or sent the message; so its wait cannot end before the
other's does.
"""

from collections.abc import Iterator, Mapping, Sequence, Set

from minirt.collectives.descriptions import (
    Lag,
    describe_call,
    disagreement,
    early_return,
    lag_in,
    never_answered,
)
from minirt.devices.execution.launch_native import process_of
from minirt.devices.execution.loaded_program import Stall
from minirt.devices.service.watchdog import deadlock, find_cycle, is_deadlock
from minirt.distributed.coordination.progress import Progress, Status, TaskState, Wait
from minirt.errors import CollectiveMismatchError, DeadlockError, Error

_SAME_ORDER = (
    "Processes must make the same launches, on the same meshes, in the same order. That includes "
    "resharding, array operations, process_allgather, save and load."
)


def same_launch(status: Status, statuses: Mapping[int, Status]) -> list[Status]:
    """`status`, and those of the other processes that have the same place in the order."""
    others = (statuses[process] for process in status.others if process in statuses)
    return [status] + [
        other
        for other in others
        if status.process in other.others
        and other.numbers[status.process] == status.numbers[other.process]
    ]


def fault_in(launch: Sequence[Status]) -> Error | None:
    first = launch[0]
    for other in launch:
        if other.digest != first.digest:
            sides = sorted((first, other), key=lambda status: status.process)
            return CollectiveMismatchError(
                f"The processes made different launches:{_list(sides)}\n{_SAME_ORDER}"
            )
    tasks = {at: state for status in launch for at, state in status.tasks.items()}
    try:
        stalls = list(_Diagnosis(tasks, first.device_ids).stalls())
    except Error as error:
        return error
    return deadlock(first.name, stalls, first.device_ids) if is_deadlock(stalls) else None


def cycle_of_processes(statuses: Mapping[int, Status]) -> Error | None:
    """Each is in a launch that needs the next, which has not got to that launch."""
    graph = {
        process: [
            other
            for other in status.others
            if other in statuses and statuses[other].numbers[process] < status.numbers[other]
        ]
        for process, status in statuses.items()
    }
    if stuck := [statuses[process] for process in sorted(find_cycle(graph))]:
        return DeadlockError(
            f"Deadlock: processes wait for each other in different launches.{_list(stuck)}\n"
            f"{_SAME_ORDER} No later launch of this client can span processes."
        )
    return None


def _list(statuses: Sequence[Status]) -> str:
    return "".join(
        f"\n  process {status.process}: {status.name} on devices {list(status.device_ids)}"
        for status in statuses
    )


class _Diagnosis:
    """What the known tasks of one launch wait for."""

    def __init__(self, tasks: Mapping[int, TaskState], ids: Sequence[int]) -> None:
        self._tasks, self._ids = tasks, ids

    def _name(self, position: int) -> str:
        return f"{self._ids[position]} of process {process_of(self._ids[position])}"

    def stalls(self) -> Iterator[Stall]:
        """Raises the launch's error if a task can be seen to wait in vain."""
        waits = {at: state.wait for at, state in self._tasks.items() if state.wait}
        if not waits and len(self._tasks) == len(self._ids):
            self._check_call_counts()
        absent: dict[tuple[int, int], frozenset[int]] = {}  # the same for a rendezvous's waiters
        for position, wait in waits.items():
            group, key = wait.communicator.positions, (id(wait.communicator), wait.call)
            if wait.receive:
                what = f"{wait.receive} over {wait.communicator.name}"
                if senders := self._possible_senders(position, wait, what):
                    yield Stall(position, key, what, senders, 0, needs_all=False)
                continue
            if not wait.is_for_all or wait.is_disputed or key not in absent:
                others = group if wait.is_for_all else [wait.awaited]
                known = (other for other in others if other is not None and other in self._tasks)
                absent[key] = frozenset(at for at in known if self._holds_up(position, wait, at))
            if absent[key]:
                text = self._tasks[position].progress[group].call.text
                yield Stall(position, key, f"{text} over {wait.communicator.name}", absent[key], 0)

    def _possible_senders(self, waiter: int, wait: Wait, what: str) -> frozenset[int] | None:
        """The waiting tasks that could answer a receive, or None if it may be answered anyway."""
        tasks, candidates = self._tasks, wait.communicator.positions
        candidates = candidates if wait.awaited is None else (wait.awaited,)
        for other in candidates:
            if other not in tasks:
                return None
            if tasks[other].traffic_with(waiter).sent > tasks[waiter].traffic_with(other).fetched:
                return None
        senders = frozenset(other for other in candidates if tasks[other].wait)
        if senders <= {waiter}:
            sender = None if wait.awaited is None else self._name(wait.awaited)
            raise never_answered(
                self._name(waiter), what, sender, self._lags({*candidates} - senders)
            )
        return senders

    def _holds_up(self, waiter: int, wait: Wait, other: int) -> bool:
        tasks, name = self._tasks, wait.communicator.name
        ours, theirs = (self._progress(at, wait.communicator.positions) for at in (waiter, other))
        if wait.is_disputed and other == wait.awaited:
            has_come = False
        elif wait.is_for_all:
            has_come = theirs.last_rendezvous >= wait.call
        elif process_of(self._ids[other]) != process_of(self._ids[waiter]):
            expected = tasks[waiter].traffic_with(other).phases
            has_come = tasks[other].traffic_with(waiter).phases >= expected
        else:
            return tasks[other].wait is not None  # a wait within one process, seen not to be over
        if has_come:
            return False
        differs = theirs.call.number == wait.call and theirs.signature != ours.signature
        if differs or theirs.call.number > wait.call:
            raise self._disagreement(name, {waiter: ours, other: theirs})
        if tasks[other].wait is None:
            what = describe_call(ours.call, name)
            raise early_return(self._name(other), self._name(waiter), what, self._lags({other}))
        return True

    def _lags(self, returned: Set[int]) -> list[Lag]:
        names, lags = set(map(self._name, returned)), []
        for group, caller in self._callers().items():
            known = (at for at in group if at in self._tasks)
            calls = {self._name(at): self._progress(at, group).call for at in known}
            lags += lag_in(self._progress(caller, group).group_name, calls, names)
        return lags

    def _callers(self) -> dict[tuple[int, ...], int]:
        """For each group that has been used, a task that has made a call in it."""
        return {group: at for at, state in self._tasks.items() for group in state.progress}

    def _progress(self, position: int, group: tuple[int, ...]) -> Progress:
        return self._tasks[position].progress.get(group, Progress())

    def _disagreement(self, group_name: str, sides: Mapping[int, Progress]) -> Error:
        return disagreement(group_name, [(self._name(at), sides[at].call) for at in sorted(sides)])

    def _check_call_counts(self) -> None:
        """All have returned. A member that a ppermute leaves out may have done so without it."""
        for group, caller in self._callers().items():
            ours = self._progress(caller, group)
            for other in group:
                if (theirs := self._progress(other, group)).call.number != ours.call.number:
                    raise self._disagreement(ours.group_name, {caller: ours, other: theirs})
