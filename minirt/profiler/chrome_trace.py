"""A recording in Chrome's trace event format. The host is one process, and each client another."""

import itertools
import json
import threading
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from minirt.core.host_recording import HostSpan
from minirt.profiler.records import Call, Fetch, LaunchRecord, Sleep, TaskRecord

_Event = dict[str, object]
_HOST = 1
_EVENTS_PER_WRITE = 1024


class _Events:
    def __init__(self, origin: int) -> None:
        self._origin = origin
        self._threads = {thread.ident: thread.name for thread in threading.enumerate()}
        self._tracks: dict[tuple[int, tuple[int, ...]], tuple[int, str]] = {}
        self._arrows = itertools.count(1)

    def _track(self, process: int, key: tuple[int, ...], name: str) -> _Event:
        number, _ = self._tracks.setdefault((process, key), (len(self._tracks) + 1, name))
        return {"pid": process, "tid": number}

    def _host_track(self, thread: int) -> _Event:
        return self._track(_HOST, (thread,), self._threads.get(thread, "a thread that has ended"))

    def _span(
        self, track: _Event, name: str, category: str, start: int, end: int, /, **details: object
    ) -> _Event:
        times = {"ts": (start - self._origin) / 1000, "dur": (end - start) / 1000}
        span = {"ph": "X", "name": name, "cat": category, **track, **times}
        return span | {"args": details} if details else span

    def of_host(self, span: HostSpan) -> _Event:
        track = self._host_track(span.thread)
        return self._span(track, span.name, span.category, span.start, span.end, **span.details)

    def of_launch(self, launch: LaunchRecord) -> Iterator[_Event]:
        number, submitted = launch.sequence, None
        if step := launch.submission:
            track, name = self._host_track(launch.host_thread), f"launch {launch.name}"
            yield (
                submitted := self._span(track, name, "host", step.start, step.end, launch=number)
            )
        for task in launch.tasks.values():
            title = f"device {task.device_id}" + f" stream {launch.stream}" * (launch.stream != 0)
            track = self._track(_HOST + 1 + launch.client, (task.device_id, launch.stream), title)
            yield from self._of_steps(task, track, launch.location)
            if not task.end:
                continue
            yield (
                ran := self._span(track, launch.name, "launch", task.start, task.end, launch=number)
            )
            if submitted:
                arrow = {"name": "launch", "cat": "flow", "id": next(self._arrows)}
                for at, phase in ((submitted, {"ph": "s"}), (ran, {"ph": "f", "bp": "e"})):
                    yield {**arrow, **phase, **{key: at[key] for key in ("pid", "tid", "ts")}}

    def _of_steps(self, task: TaskRecord, track: _Event, location: str) -> Iterator[_Event]:
        for phase, start, end in task.phases():
            yield self._span(track, phase, "mark", start, end)
        for name, lines, start, end, _ in task.operations:
            lines = lines or (location,) * bool(location)
            where = f"at {Path(lines[0]).name}" if lines else "step"
            yield self._span(track, f"{name} {where}", "operation", start, end, lines=lines)
        for step in task.steps:
            if isinstance(step, Call):
                yield from self._of_call(step, track)
            elif isinstance(step, Sleep):
                yield self._span(track, "sleep", "sleep", step.start, step.end)
            elif isinstance(step, Fetch):
                name = f"from device {step.device_id}"
                yield self._span(track, name, "reshard", step.start, step.end, bytes=step.nbytes)

    def _of_call(self, call: Call, track: _Event) -> Iterator[_Event]:
        """All of its waits are drawn as one, from where the first began."""
        details = {"bytes": call.nbytes, "group": call.group.name, "wait_us": call.waited / 1000}
        yield self._span(track, call.name, "collective", call.start, call.end, **details)
        wait_start = call.wait_start if call.waited else call.end
        edges = itertools.pairwise((call.start, wait_start, wait_start + call.waited, call.end))
        for phase, (begin, finish) in zip(("copy", "wait", "copy"), edges, strict=True):
            if finish > begin:
                yield self._span(track, phase, phase, begin, finish)

    def names(self) -> Iterator[_Event]:
        for process in sorted({process for process, _ in self._tracks}):
            name = "host" if process == _HOST else f"client {process - _HOST - 1}"
            yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": name}}
        for order, ((process, _), (number, name)) in enumerate(sorted(self._tracks.items())):
            track: _Event = {"ph": "M", "pid": process, "tid": number}
            yield track | {"name": "thread_name", "args": {"name": name}}
            yield track | {"name": "thread_sort_index", "args": {"sort_index": order}}


def write(
    path: Path,
    launches: Iterable[LaunchRecord],
    host_spans: Iterable[HostSpan],
    origin: int,
    details: Mapping[str, object],
) -> None:
    """Some events at a time, as the text is many times the size of the records."""
    events = _Events(origin)
    of_launches = itertools.chain.from_iterable(map(events.of_launch, launches))
    everything = itertools.chain(map(events.of_host, host_spans), of_launches, events.names())
    with path.open("w") as file:
        file.write(
            f'{{"displayTimeUnit": "ns", "otherData": {json.dumps(details)}, "traceEvents": ['
        )
        separator = "\n"
        while some := list(itertools.islice(everything, _EVENTS_PER_WRITE)):
            file.write(separator + json.dumps(some)[1:-1])
            separator = ",\n"
        file.write("\n]}\n")
