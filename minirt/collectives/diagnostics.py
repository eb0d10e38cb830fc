"""What the tasks of a launch wait for, and why a collective has failed.

It serves both one process's look at its own tasks, and those that process 0 has been sent. Each
conclusion holds however stale they are. A task waits for another only if that one, in its own wait,
had not yet got to the call or sent the message; so its wait cannot end before the other's does.
"""

import collections
import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence

from minirt.collectives import descriptions
from minirt.collectives.ops import ARGUMENT_ERRORS, BAD_ARGUMENT, COLLECTIVES
from minirt.collectives.progress import Communicator, TaskState, Wait
from minirt.core.dtypes import KERNEL_DTYPES
from minirt.devices.execution.launch_native import process_of
from minirt.devices.execution.loaded_program import Stall
from minirt.devices.memory.storage_native import Failure
from minirt.errors import Error


def bad_argument(failure: Failure, ids: Sequence[int]) -> Error:
    operation, *numbers = failure.details.read(4)
    error = ARGUMENT_ERRORS[failure.kind - BAD_ARGUMENT]
    text = error.text.format(
        *numbers,
        dtype=[KERNEL_DTYPES[number % len(KERNEL_DTYPES)] for number in numbers],
        device=[ids[number % len(ids)] for number in numbers],
    )
    return error.kind(f"{COLLECTIVES[operation].name} on device {ids[failure.position]}: {text}.")


class Diagnosis:
    """Of the known `tasks` of one launch, by position. Only if it `spans` do they lie apart."""

    def __init__(self, tasks: Mapping[int, TaskState], ids: Sequence[int], spans: bool) -> None:
        self._tasks, self._ids, self._spans = tasks, ids, spans
        self._returned = {at for at, state in tasks.items() if state.has_returned}
        self._groups = dict.fromkeys(group for state in tasks.values() for group in state.calls)
        # What waiters have in common is found once, so a group costs its size and not the square.
        self._senders: dict[tuple[Communicator, int | None], frozenset[int]] = {}
        self._late: dict[tuple[Communicator, int], frozenset[int]] = {}

    def _name(self, position: int) -> str:
        device_id = self._ids[position]
        return f"{device_id} of process {process_of(device_id)}" if self._spans else str(device_id)

    def stalls(self) -> Iterator[Stall]:
        """Raises the launch's error if a task can be seen to wait in vain."""
        for position, state in self._tasks.items():
            if wait := state.wait:
                what = f"{wait.receive or state.call_in(wait.group).text} over {wait.group.name}"
                if wait.receive:
                    blockers = self._possible_senders(position, wait, what)
                else:
                    blockers = self._blockers(position, wait)
                if blockers:
                    yield Stall(position, what, blockers, wait.since, not wait.receive)

    def _possible_senders(self, waiter: int, wait: Wait, what: str) -> frozenset[int]:
        """Empty if the answer may be on its way from another process."""
        others = wait.group.positions if wait.awaited is None else (wait.awaited,)
        if any(sender in others for sender in self._in_transit.get(waiter, ())):
            return frozenset()
        if (key := (wait.group, wait.awaited)) not in self._senders:
            self._senders[key] = frozenset(others) - self._returned
        if self._senders[key] <= {waiter}:
            sender = None if wait.awaited is None else self._name(wait.awaited)
            raise descriptions.never_answered(self._name(waiter), what, sender, self._lags(others))
        return self._senders[key]

    @functools.cached_property
    def _in_transit(self) -> dict[int, list[int]]:
        """For each task, the others whose messages it has yet to fetch."""
        tasks, senders = self._tasks, collections.defaultdict(list)
        for sender, state in tasks.items():
            for at in filter(tasks.__contains__, state.traffic):
                if state.traffic[at].sent > tasks[at].traffic_with(sender).fetched:
                    senders[at].append(sender)
        return senders

    def _blockers(self, waiter: int, wait: Wait) -> frozenset[int]:
        if not wait.is_for_all:
            return self._absent(waiter, wait, () if wait.awaited is None else (wait.awaited,))
        if (key := (wait.group, wait.call)) not in self._late or wait.is_disputed:
            self._late[key] = self._absent(waiter, wait, wait.group.positions)
        return self._late[key]

    def _absent(self, waiter: int, wait: Wait, others: Sequence[int]) -> frozenset[int]:
        """Those that are known not to have come, or else those that may yet end the wait."""
        tasks = self._tasks
        absent = frozenset(at for at in others if at in tasks and self._holds_up(waiter, wait, at))
        if wait.is_for_all and not self._spans:
            return absent  # If all have come, the last is reducing, and holds nobody up.
        return absent or frozenset(at for at in others if at not in tasks or tasks[at].is_running)

    def _holds_up(self, waiter: int, wait: Wait, other: int) -> bool:
        own, peer = self._tasks[waiter], self._tasks[other]
        ours, theirs = own.call_in(wait.group), peer.call_in(wait.group)
        if wait.is_disputed and other == wait.awaited:
            has_come = False
        elif wait.is_for_all:
            has_come = theirs.last_rendezvous >= wait.call
        elif self._spans and process_of(self._ids[other]) != process_of(self._ids[waiter]):
            has_come = peer.traffic_with(waiter).phases >= own.traffic_with(other).phases
        else:
            has_come = False  # a wait within one process, seen not to be over
        if has_come:
            return False
        # Nothing wakes a sleeper when its peer makes another kind of call, in another mailbox.
        if min(theirs.published, theirs.number) >= wait.call and theirs.signature != ours.signature:
            raise self._disagreement(wait.group, waiter, other)
        if peer.has_returned:
            raise self._early_return(wait.group, waiter, other)
        return True

    def mismatch(self, group: Communicator, own: int, other: int | None) -> Error:
        """For the task that noticed it, and its peer, or None if some member has returned."""
        calls = {at: self._tasks[at].call_in(group) for at in group.positions if at in self._tasks}
        if other is None:  # Others may have returned since the first, by catching the abort.
            other = min(
                (at for at in calls if at in self._returned),
                key=lambda at: (calls[at].last_rendezvous >= calls[own].number, calls[at].number),
            )
        is_behind = calls[other].number < calls[own].number
        if other in self._returned and is_behind and own not in self._returned:
            return self._early_return(group, own, other)
        return self._disagreement(group, own, other)

    def check_call_counts(self) -> None:
        """If all have returned, one that a ppermute leaves out may have done so without it."""
        for group in self._groups if len(self._returned) == len(self._ids) else ():
            first, *others = group.positions
            for other in others:
                if len({self._tasks[at].call_in(group).number for at in (first, other)}) > 1:
                    raise self._disagreement(group, first, other)

    def _disagreement(self, group: Communicator, *positions: int) -> Error:
        sides = [(self._name(at), self._tasks[at].call_in(group)) for at in sorted(positions)]
        return descriptions.disagreement(group.name, sides)

    def _early_return(self, group: Communicator, waiter: int, other: int) -> Error:
        call, lags = self._tasks[waiter].call_in(group), self._lags([other])
        what = f"{call.text}, call {call.number} over {group.name}"
        return descriptions.early_return(self._name(other), self._name(waiter), what, lags)

    def _lags(self, positions: Iterable[int]) -> list[descriptions.Lag]:
        """In any group, of those of these tasks that have returned."""
        returned, lags = {self._name(at) for at in self._returned.intersection(positions)}, []
        for group in self._groups:
            known = (at for at in group.positions if at in self._tasks)
            calls = {self._name(at): self._tasks[at].call_in(group) for at in known}
            lags += descriptions.lag_in(group.name, calls, returned)
        return lags
