"""A look at the tasks of a launch in one process, which may be running meanwhile.

It may be stale when it is read, so it says only what stays true: which call a task waited in, or
that it had returned, and how far it had got with each group and neighbour by then.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from minirt.collectives.communicator_native import EVERYONE, GroupState, Member, SharedHeader
from minirt.collectives.descriptions import LastCall, describe_receive
from minirt.collectives.groups.resolve import Group
from minirt.collectives.transport.inbox_native import Inbox
from minirt.devices.execution.launch_native import Launch
from minirt.native.language.structs import Atomic
from minirt.native.threads.wait_native import peek


@dataclasses.dataclass(frozen=True)
class Communicator:
    """One group of a loaded program. It equals that of the same group in another process."""

    offset: int = dataclasses.field(compare=False)
    """Of its `GroupState`, in a launch's shared memory."""
    positions: Group
    local_ranks: tuple[int, ...] = dataclasses.field(compare=False)
    """The ranks of its members in this process."""
    name: str = dataclasses.field(compare=False)

    def __hash__(self) -> int:
        return self.positions[0]  # It is hashed for each member, so this must not grow with them.

    def members(self, launch: Launch) -> dict[int, Member]:
        """The local ones, by position."""
        first = GroupState(launch.shared + self.offset).members
        return {self.positions[rank]: first[index] for index, rank in enumerate(self.local_ranks)}


class Traffic(NamedTuple):
    """What a task has exchanged with one in another process: a copy of a `Neighbour`."""

    sent: int = 0
    fetched: int = 0
    phases: int = 0


class Wait(NamedTuple):
    group: Communicator
    call: int
    signal: int
    """It tells the waits of one call apart."""
    since: int
    is_for_all: bool
    awaited: int | None
    """A position."""
    is_disputed: bool
    receive: str | None
    """The call in words, if it waits for a message."""


class TaskState(NamedTuple):
    wait: Wait | None
    has_returned: bool
    calls: Mapping[Communicator, LastCall]
    traffic: Mapping[int, Traffic]
    """By the neighbour's position."""

    @property
    def is_running(self) -> bool:
        return not (self.wait or self.has_returned)

    def call_in(self, group: Communicator) -> LastCall:
        return self.calls.get(group) or LastCall()

    def traffic_with(self, position: int) -> Traffic:
        return self.traffic.get(position) or Traffic()


def look_at_tasks(
    communicators: Sequence[Communicator],
    launch: Launch,
    positions: Sequence[int],
    traffic_of: Callable[[int], Mapping[int, Traffic]] = lambda position: {},
) -> dict[int, TaskState]:
    """By position, for all the local `positions`.

    The waits are read before and after all the progress. So the tasks that are in one wait both
    times were in those at the same moment, and after the others had got as far as this says.
    """
    members: dict[int, dict[Communicator, Member]] = {at: {} for at in positions}
    for group in communicators:
        for at, member in group.members(launch).items():
            members[at][group] = member
    returned = {at for index, at in enumerate(positions) if launch.tasks[index].has_returned.value}
    waits = {at: wait for at in positions if at not in returned and (wait := _wait_of(members[at]))}
    calls = {
        at: {group: LastCall.of(member) for group, member in own.items() if member.calls}
        for at, own in members.items()
    }
    traffic = {at: traffic_of(at) for at in (*returned, *waits)}
    waits = {at: wait for at, wait in waits.items() if wait == _wait_of(members[at])}
    return {
        at: TaskState(waits.get(at), at in returned, calls[at], traffic.get(at, {}))
        for at in positions
    }


def _wait_of(members: Mapping[Communicator, Member]) -> Wait | None:
    for group, member in members.items():
        if (call := long_wait_of(member)) is not None:
            wait = member.long_wait
            return Wait(
                group,
                call,
                wait.signal.value,
                wait.since,
                member.last_rendezvous == call,
                None if (rank := wait.awaited) == EVERYONE else group.positions[rank],
                bool(wait.is_disputed),
                describe_receive(member) if call < 0 else None,
            )
    return None


def long_wait_of(member: Member) -> int | None:
    """The number of the call that the member has waited long in, if it still has to."""
    wait = member.long_wait
    signal, call = wait.signal.value, wait.call
    if not signal:
        return None
    if call > 0:
        return call if peek(Atomic(signal)) < wait.target else None
    # The signal is in a message, which may have been freed. The queue's tail tells as much.
    task = member.task
    inbox = Inbox(task.launch.shared + SharedHeader.SIZE)[task.local_index]
    is_empty = (inbox.tail.value or inbox.first.address) == signal
    return call if is_empty and (wait.signal.value, wait.call) == (signal, call) else None
