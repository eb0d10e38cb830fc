"""What a process tells process 0 about a launch in which it has waited for long.

A status may be stale when it is read, so it says only what stays true: which call a task waited
in, or that it had returned, and how far it had got with each group and neighbour by then.
"""

import dataclasses
from collections.abc import Mapping, Sequence

from minirt.collectives.communicator_native import EVERYONE, Member
from minirt.collectives.descriptions import LastCall, describe_receive
from minirt.collectives.diagnostics import Communicator, long_wait_of
from minirt.collectives.groups.resolve import Group
from minirt.devices.execution.launch_native import Launch
from minirt.distributed.mpi.state_native import Endpoint


@dataclasses.dataclass(frozen=True)
class Progress:
    """One member's, in one group."""

    call: LastCall = dataclasses.field(default_factory=LastCall)
    last_rendezvous: int = 0
    signature: int = 0
    group_name: str = ""


@dataclasses.dataclass(frozen=True)
class Traffic:
    """A copy of a `Neighbour`."""

    sent: int = 0
    fetched: int = 0
    phases: int = 0


@dataclasses.dataclass(frozen=True)
class Wait:
    communicator: Communicator
    call: int
    is_for_all: bool
    awaited: int | None
    """A position."""
    is_disputed: bool
    receive: str | None
    """The call in words, if it waits for a message."""


@dataclasses.dataclass(frozen=True)
class TaskState:
    wait: Wait | None
    """None if the task has returned."""
    progress: dict[Group, Progress]
    traffic: dict[int, Traffic]
    """By the neighbour's position."""

    def traffic_with(self, position: int) -> Traffic:
        return self.traffic.get(position, Traffic())


@dataclasses.dataclass(frozen=True)
class Status:
    process: int
    others: tuple[int, ...]
    numbers: tuple[int, ...]
    digest: int
    name: str
    device_ids: tuple[int, ...]
    tasks: dict[int, TaskState]
    """By position. Those that are computing are left out."""


_Memberships = Sequence[tuple[Communicator, Member]]


def look_at_tasks(
    communicators: Sequence[Communicator], launch: Launch, endpoints: Mapping[int, Endpoint]
) -> dict[int, TaskState]:
    """A task that is in one wait before and after was in it while its progress was read."""
    members: dict[int, list[tuple[Communicator, Member]]] = {at: [] for at in endpoints}
    for communicator in communicators:
        for rank, member in communicator.members(launch).items():
            members[communicator.positions[rank]].append((communicator, member))
    returned = {at for index, at in enumerate(endpoints) if launch.tasks[index].has_returned.value}
    before = {at: _wait_of(members[at]) for at in endpoints}
    states = {
        at: TaskState(
            None if at in returned else before[at],
            _progress_of(members[at]),
            _traffic_of(endpoints[at]),
        )
        for at in endpoints
        if at in returned or before[at]
    }
    return {at: state for at, state in states.items() if state.wait == _wait_of(members[at])}


def _wait_of(memberships: _Memberships) -> Wait | None:
    for communicator, member in memberships:
        if (call := long_wait_of(member)) is not None:
            rank = member.long_wait.awaited
            return Wait(
                communicator,
                call,
                member.last_rendezvous == call,
                None if rank == EVERYONE else communicator.positions[rank],
                bool(member.long_wait.is_disputed),
                describe_receive(member) if call < 0 else None,
            )
    return None


def _progress_of(memberships: _Memberships) -> dict[Group, Progress]:
    return {
        communicator.positions: Progress(
            LastCall.of(member), member.last_rendezvous, member.signature, communicator.name
        )
        for communicator, member in memberships
        if member.calls
    }


def _traffic_of(endpoint: Endpoint) -> dict[int, Traffic]:
    count = endpoint.neighbour_count  # first: a table is replaced before it is outgrown
    table = endpoint.neighbours
    return {
        table[index].position: Traffic(table[index].sent, table[index].fetched, table[index].phases)
        for index in range(count)
    }
