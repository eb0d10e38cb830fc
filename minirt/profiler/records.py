"""A recording as Python objects, which outlive it and its clients. Times are in nanoseconds."""

import bisect
import ctypes
import dataclasses
import functools
import typing
from collections.abc import Iterable, Sequence

import numpy as np

from minirt.collectives.communicator import CommunicatorSet
from minirt.collectives.communicator_native import RankEntry
from minirt.collectives.ops import COLLECTIVES
from minirt.core.host_recording import HostRecording
from minirt.devices.execution.loaded_program import LoadedProgram
from minirt.devices.execution.recording_native import (
    FETCHED,
    MARKED,
    OPERATED,
    RAN,
    SLEPT,
    SUBMITTED,
    USED,
    RecordedEvent,
    Recording,
)
from minirt.devices.scheduler import Scheduler

_EVENT = np.dtype([(name, np.int64) for name in RecordedEvent.FIELDS])


@dataclasses.dataclass(frozen=True, eq=False)
class Group:
    name: str
    device_ids: tuple[int, ...]


@dataclasses.dataclass(slots=True)
class Interval:
    """What a task does after computing for a while."""

    computed: int
    start: int
    end: int


@dataclasses.dataclass(slots=True)
class Call(Interval):
    """A collective, or one end of a message."""

    name: str
    group: Group
    rank: int
    wait_start: int
    waited: int
    nbytes: int
    sent_bytes: int
    source: int
    """A rank, or NO_PEER. In a halo exchange this and `target` are the two neighbours."""
    target: int
    tag: int


@dataclasses.dataclass(slots=True)
class Sleep(Interval):
    duration: int


@dataclasses.dataclass(slots=True)
class Mark(Interval):
    name: str


@dataclasses.dataclass(slots=True)
class Fetch(Interval):
    """A reshard's copy from another device."""

    device_id: int
    nbytes: int


class OperationRecord(typing.NamedTuple):
    name: str
    lines: tuple[str, ...]
    start: int
    end: int
    sent_bytes: int


@dataclasses.dataclass
class TaskRecord:
    device_id: int
    start: int = 0
    end: int = 0
    """0 if the task had not ended when the profile did."""
    steps: list[Interval] = dataclasses.field(default_factory=list)
    """The last is a bare `Interval`: the return."""
    operations: list[OperationRecord] = dataclasses.field(default_factory=list)
    """Those that an array program ran."""
    sent_bytes: int = 0

    def phases(self) -> list[tuple[str, int, int]]:
        """The name, start and end of each."""
        marks = [step for step in self.steps if isinstance(step, Mark)]
        ends = [*(mark.start for mark in marks[1:]), *(step.end for step in self.steps[-1:])]
        return [(mark.name, mark.start, end) for mark, end in zip(marks, ends, strict=False)]


@dataclasses.dataclass
class LaunchRecord:
    client: int
    sequence: int
    name: str
    stream: int
    spans_processes: bool
    is_kernel: bool
    """Whether it has a line of its own, which defined it."""
    has_operations: bool
    location: str = ""
    """The line that made the launch."""
    submission: Interval | None = None
    host_thread: int = 0
    follows_agreement: bool = False
    producers: list[int] = dataclasses.field(default_factory=list)
    """The launches whose results it was given before they were ready."""
    tasks: dict[int, TaskRecord] = dataclasses.field(default_factory=dict)
    """By position."""


class _Reader:
    def __init__(self, schedulers: Sequence[Scheduler], programs: Iterable[LoadedProgram]) -> None:
        clients = {each.in_flight.state.address: index for index, each in enumerate(schedulers)}
        self._programs = {
            loaded.address: (clients.get(loaded.plan.client.address, 0), loaded)
            for loaded in programs
        }
        self._device_ids = {
            state.address: device_id
            for scheduler in schedulers
            for device_id, state in scheduler.devices.items()
        }
        self._groups: dict[tuple[int, int], Group] = {}
        self._place_of = functools.cache(self._find_place)
        self.launches: dict[tuple[int, int], LaunchRecord] = {}

    def _find_place(self, plan: int, address: int) -> tuple[Group, int]:
        entry, loaded = RankEntry(address), self._programs[plan][1]
        if (plan, entry.group_offset) not in self._groups:
            communicators = typing.cast(CommunicatorSet, loaded.spec.communicators)
            found = communicators.communicator_at(entry.group_offset)
            ids = tuple(loaded.device_ids[position] for position in found.positions)
            self._groups[plan, entry.group_offset] = Group(found.name, ids)
        return self._groups[plan, entry.group_offset], entry.rank

    def add(
        self, kind: int, plan: int, sequence: int, position: int, start: int, end: int, *rest: int
    ) -> None:
        computed, subject, *details = rest
        if plan not in self._programs:  # another thread loaded it just as the profile ended
            return
        client, loaded = self._programs[plan]
        if (client, sequence) not in self.launches:
            spans = loaded.plan.local_count < loaded.size
            spec = loaded.spec
            record = LaunchRecord(
                client,
                sequence,
                spec.name,
                loaded.stream,
                spans,
                bool(spec.location),
                bool(spec.operations),
            )
            self.launches[client, sequence] = record
        launch, times = self.launches[client, sequence], (computed, start, end)
        if kind == SUBMITTED:
            launch.submission, launch.host_thread = Interval(*times), subject
            return
        if kind == USED:
            launch.producers.append(subject)
            return
        if position not in launch.tasks:
            launch.tasks[position] = TaskRecord(loaded.device_ids[position])
        task, (_, _, _, sent_bytes, *_) = launch.tasks[position], details
        if kind == RAN:
            task.start, task.end, task.sent_bytes = start, end, sent_bytes
            task.steps.append(Interval(computed, end, end))
        elif kind == OPERATED:
            assert loaded.spec.operations
            label = loaded.spec.operations.label_at(subject)
            task.operations.append(OperationRecord(*label, start, end, sent_bytes))
        elif kind == SLEPT:
            task.steps.append(Sleep(*times, subject))
        elif kind == MARKED:
            task.steps.append(Mark(*times, ctypes.string_at(subject).decode()))
        elif kind == FETCHED:
            task.steps.append(Fetch(*times, self._device_ids[subject], sent_bytes))
        else:
            place = self._place_of(plan, subject)
            task.steps.append(Call(*times, COLLECTIVES[kind].name, *place, *details))


def _locate(launches: Iterable[LaunchRecord], notes: list[tuple[int, int, str]]) -> None:
    """A note is for its thread's next launch. JAX makes launches that have none."""
    notes, used = sorted(notes), set()
    for launch in launches:
        if launch.submission:
            at = bisect.bisect(notes, (launch.host_thread, launch.submission.end)) - 1
            if at >= 0 and notes[at][0] == launch.host_thread and at not in used:
                used.add(at)
                launch.location = notes[at][2]


def read(
    recording: Recording, schedulers: Sequence[Scheduler], host: HostRecording
) -> list[LaunchRecord]:
    """The launches, in the order of their submission. Devices may still be adding events."""
    count = min(recording.taken.value, recording.capacity + recording.operation_capacity)
    memory = (ctypes.c_char * (count * RecordedEvent.SIZE)).from_address(recording.first.address)
    events = np.frombuffer(memoryview(memory), _EVENT)
    reader = _Reader(schedulers, host.programs)
    for event in events[events["end"] != 0].tolist():  # `end` is read before the other fields
        reader.add(*event)
    _locate(reader.launches.values(), host.launches)
    launches = list(reader.launches.values())
    submitted = [(each.submission.start, each) for each in launches if each.submission]
    for time in host.agreements:
        at = bisect.bisect(submitted, time, key=lambda pair: pair[0])
        for _, launch in submitted[at : at + 1]:
            launch.follows_agreement = True
    return launches
