"""Replay recorded launches as if each device had a core, and a network lay between the nodes.

Launches are replayed one by one, as each depends only on earlier ones. Within a launch, a task is a
generator that yields the key of what it waits for. All times are in nanoseconds.
"""

import bisect
import collections
import dataclasses
import itertools
import os
from collections.abc import Generator, Hashable, Iterator, Sequence
from pathlib import Path

from minirt.collectives.transport.limits import EAGER_LIMIT
from minirt.devices.execution.recording_native import NO_PEER
from minirt.errors import InvalidArgumentError
from minirt.native.threads.clock_native import SECOND
from minirt.profiler import chrome_trace
from minirt.profiler.links import Links
from minirt.profiler.network import Network
from minirt.profiler.records import Call, Fetch, Group, Interval, LaunchRecord, Sleep, TaskRecord
from minirt.profiler.summary import DeviceTimes, Summary

_ORIGIN = 1  # a task that ends at 0 counts as unfinished
_Outcome = Generator[Hashable, None, tuple[int, int]]
"""Gives when the last party to a call was ready, and when the call ended."""


class _LaunchReplay:
    def __init__(self, links: Links) -> None:
        self._links = links
        self._times: dict[Hashable, tuple[int, int]] = {}
        """When each collective or message could start, and when it ended or arrived."""
        self._waiting: dict[Hashable, list[Iterator[Hashable]]] = collections.defaultdict(list)
        self._ready: collections.deque[Iterator[Hashable]] = collections.deque()
        self._counts: collections.Counter[Hashable] = collections.Counter()
        self._arrivals: dict[Hashable, list[tuple[int, int, int]]] = collections.defaultdict(list)

    def run(self, tasks: Sequence[tuple[TaskRecord, TaskRecord]]) -> None:
        """Fill the second of each pair. A task of a failed launch ends where its peers left it."""
        self._ready.extend(self._task(*pair) for pair in tasks)
        while self._ready:
            task = self._ready.popleft()
            for key in task:
                if key not in self._times:
                    self._waiting[key].append(task)
                    break
        ids = [task.device_id for _, task in tasks]
        if self._links.cross(ids):  # The nodes end a launch by gathering each other's reports.
            end = self._links.barrier(ids, max(task.end for _, task in tasks))
            for _, record in tasks:
                record.end = end

    def _resolve(self, key: Hashable, start: int, end: int) -> None:
        self._times[key] = start, end
        self._ready.extend(self._waiting.pop(key, ()))

    def _next(self, *counter: Hashable) -> int:
        self._counts[counter] += 1
        return self._counts[counter]

    def _task(self, recorded: TaskRecord, task: TaskRecord) -> Iterator[Hashable]:
        for original in recorded.steps:
            step = dataclasses.replace(original)
            step.start = step.end = task.end + step.computed
            if isinstance(step, Call):
                ready, step.end = yield from self._call(step)
                step.wait_start, step.waited = step.start, ready - step.start
            elif isinstance(step, Sleep):
                step.end += step.duration
            elif isinstance(step, Fetch):
                arrival = self._links.send(step.device_id, task.device_id, step.nbytes, task.start)
                step.end = max(step.start, arrival)
            task.steps.append(step)
            task.end = step.end

    def _call(self, call: Call) -> _Outcome:
        if call.name == "halo_exchange":
            neighbours = [rank for rank in (call.source, call.target) if rank != NO_PEER]
            return self._exchange(call, neighbours, neighbours)
        if call.name in ("ppermute", "send_to", "recv_from", "probe"):
            sources, targets = ([rank] * (rank != NO_PEER) for rank in (call.source, call.target))
            return self._exchange(call, sources, targets)
        return self._collective(call)

    def _post(self, call: Call, channel: Hashable, target: int, nbytes: int, time: int) -> None:
        pair, ids = (call.group, call.rank, target, channel), call.group.device_ids
        arrival = self._links.send(ids[call.rank], ids[target], nbytes, time)
        self._resolve((pair, self._next("sent", pair)), call.start, arrival)

    def _hear(self, call: Call, channel: Hashable, sources: Sequence[int]) -> _Outcome:
        ready = end = call.start
        for source in sources:
            pair = call.group, source, call.rank, channel
            key = pair, self._counts["received", pair] + 1
            self._counts["received", pair] += call.name != "probe"
            yield key
            ready, end = max(ready, self._times[key][0]), max(end, self._times[key][1])
        return ready, end

    def _exchange(self, call: Call, sources: Sequence[int], targets: Sequence[int]) -> _Outcome:
        """Neighbours first trade envelopes, which carry small data. Messages need none."""
        is_message = call.name not in ("halo_exchange", "ppermute")
        partners = [] if is_message else list(dict.fromkeys([*sources, *targets]))
        channel, ids = call.tag if is_message else call.name, call.group.device_ids
        for partner in partners:
            self._post(call, "envelope", partner, 0, call.start)
        ready, heard = yield from self._hear(call, "envelope", partners)
        for target in targets:
            nbytes = call.sent_bytes // len(targets)
            waits = nbytes > EAGER_LIMIT and self._links.cross([ids[call.rank], ids[target]])
            self._post(call, channel, target, nbytes, heard if waits else call.start)
        sent, end = yield from self._hear(call, channel, sources)
        return max(ready, sent), max(heard, end)

    def _collective(self, call: Call) -> _Outcome:
        key: tuple[Group, int] = call.group, self._next(call.group, call.rank)
        arrivals = self._arrivals[key]
        arrivals.append((call.start, call.group.device_ids[call.rank], call.nbytes))
        if len(arrivals) == len(call.group.device_ids):
            times, device_ids, sizes = zip(*self._arrivals.pop(key), strict=True)
            start = max(times)
            self._resolve(key, start, self._links.collective(call.name, device_ids, sizes, start))
        yield key
        return self._times[key]


def _end_of(launch: LaunchRecord) -> int:
    return max((task.end for task in launch.tasks.values()), default=_ORIGIN)


def _replay(recorded: Sequence[LaunchRecord], network: Network) -> list[LaunchRecord]:
    links: dict[int, Links] = collections.defaultdict(lambda: Links(network))
    replayed: dict[tuple[int, int], LaunchRecord] = {}
    ends: dict[tuple[int, int], int] = {}
    free_at: dict[tuple[int, int, int], int] = {}
    unseen: list[tuple[int, tuple[int, int]]] = []  # by recorded end
    host_time = _ORIGIN
    for launch in recorded:
        # The host may have waited for whatever had ended when it made this launch.
        seen = bisect.bisect(unseen, (launch.submission.start if launch.submission else 0,))
        host_time = max([host_time, *(ends[key] for _, key in unseen[:seen])])
        del unseen[:seen]
        inputs = (ends.get((launch.client, number), 0) for number in launch.producers)
        earliest, tasks = max([host_time, *inputs]), {}
        ids, own = [task.device_id for task in launch.tasks.values()], links[launch.client]
        if launch.follows_agreement and own.cross(ids):  # That is a launch of one small gather.
            idle = max(free_at.get((launch.client, each, launch.stream), 0) for each in ids)
            earliest = own.barrier(ids, own.barrier(ids, max(earliest, idle)))
        for position, task in sorted(launch.tasks.items()):
            start = max(earliest, free_at.get((launch.client, task.device_id, launch.stream), 0))
            tasks[position] = TaskRecord(task.device_id, start, start)
        _LaunchReplay(own).run([(launch.tasks[at], tasks[at]) for at in tasks])
        for task in tasks.values():
            free_at[launch.client, task.device_id, launch.stream] = task.end
        key = launch.client, launch.sequence
        replayed[key] = dataclasses.replace(launch, submission=None, tasks=tasks)
        ends[key] = max(earliest, _end_of(replayed[key]))
        bisect.insort(unseen, (_end_of(launch), key))
    return list(replayed.values())


def _waited(step: Interval) -> int:
    return (
        step.waited if isinstance(step, Call) else step.duration if isinstance(step, Sleep) else 0
    )


class Simulation:
    """Made by `Profile.simulate`."""

    def __init__(self, recorded: Sequence[LaunchRecord], network: Network) -> None:
        self.network = network
        self._launches = _replay(recorded, network)
        self.seconds = (max(map(_end_of, self._launches), default=_ORIGIN) - _ORIGIN) / SECOND
        """From the start of the first launch to the end of the last."""

    def __repr__(self) -> str:
        return f"<Simulation of {self.seconds:.6g} s on {self.network}>"

    def seconds_of(self, phase: str) -> float:
        """The time in the phases of a `mark`: each from its last device's start to the last end."""
        total, is_known = 0, False
        for launch in self._launches:
            named = (
                [(start, end) for name, start, end in task.phases() if name == phase]
                for task in launch.tasks.values()
            )
            for spans in itertools.zip_longest(*named):
                starts, ends = zip(*filter(None, spans), strict=True)
                total, is_known = total + max(ends) - max(starts), True
        if not is_known:
            raise InvalidArgumentError(f"No kernel in the profile called mark({phase!r}).")
        return total / SECOND

    def summary(self) -> Summary:
        """As a profile's. `copy` is the time on the network, and `wait` that for late peers."""
        totals: dict[tuple[int, int], collections.Counter[str]]
        totals = collections.defaultdict(collections.Counter)
        for launch in self._launches:
            for task in launch.tasks.values():
                own = totals[launch.client, task.device_id]
                for step in task.steps:
                    own["compute"] += step.computed
                    own["wait"] += _waited(step)
                    own["copy"] += step.end - step.start - _waited(step)
                    if isinstance(step, Call):
                        own["bytes"] += step.sent_bytes
                    elif isinstance(step, Fetch):
                        totals[launch.client, step.device_id]["bytes"] += step.nbytes
        return Summary(
            DeviceTimes(
                device_id,
                own["compute"] / SECOND,
                own["wait"] / SECOND,
                own["copy"] / SECOND,
                own["bytes"],
            )
            for (_, device_id), own in sorted(totals.items())
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace of the simulated run."""
        summary = list(map(dataclasses.asdict, self.summary()))
        details = {"summary": summary, "network": repr(self.network), "seconds": self.seconds}
        chrome_trace.write(Path(path), self._launches, (), _ORIGIN, details)
