"""`profile` and `annotate`."""

import contextlib
import dataclasses
import operator
import os
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

from minirt.core import deferral, host_recording
from minirt.core.config import logger
from minirt.core.validation import as_int64
from minirt.devices.execution.recording_native import (
    Recording,
    RecordingReference,
    drop_recording,
    start_recording,
    stop_recording,
)
from minirt.devices.scheduler import Scheduler
from minirt.devices.service import exit_and_fork
from minirt.errors import (
    ArgumentTypeError,
    FailedPreconditionError,
    ResourceExhaustedError,
)
from minirt.native.handles import Handle, fields_of
from minirt.native.threads.wait_native import SECOND
from minirt.profiler import chrome_trace, records
from minirt.profiler.network import Network
from minirt.profiler.operations import Operations, OperationTimes, merged, of_devices
from minirt.profiler.simulation import Simulation
from minirt.profiler.summary import DeviceTimes, Summary

_starting = threading.Lock()


class _RecordingHandle(Handle):
    _fields_ = fields_of(RecordingReference)
    recording: int


def _totals(scheduler: Scheduler) -> dict[int, tuple[int, ...]]:
    return {
        device_id: tuple(
            total.value
            for total in (state.computing_ns, state.waiting_ns, state.copying_ns, state.sent_bytes)
        )
        for device_id, state in scheduler.devices.items()
    }


class Profile:
    """Made by `profile`."""

    def __init__(self, path: Path | None, max_events: int, wait: float) -> None:
        self.path = path
        self._max_events, self._wait = max_events, wait
        self._before: dict[Scheduler, dict[int, tuple[int, ...]]] = {}
        self._summary: Summary | None = None
        self._launches: list[records.LaunchRecord] = []
        self._operations = self._host_operations = Operations()
        self._dropped = 0
        self._is_whole = False

    def summary(self) -> Summary:
        """A row for each device that ran something. It counts events that did not fit, too."""
        if self._summary is None:
            raise FailedPreconditionError("The profile has not ended. Ask after its `with` block.")
        return self._summary

    def operations(self) -> Operations:
        """A row for each operation that the devices ran, with its source line, slowest first."""
        self.summary()
        return self._operations

    def host_operations(self) -> Operations:
        """The same for the functions that `minirt.numpy` left to NumPy, small work apart."""
        self.summary()
        return self._host_operations

    def simulate(self, network: Network) -> Simulation:
        """Replay the launches as if each device had a core, and `network` joined the nodes."""
        if not isinstance(network, Network):
            raise ArgumentTypeError(f"network is {network!r}. Give a Network(latency, bandwidth).")
        self.summary()
        if self._dropped:
            needed = 2 * (self._max_events + self._dropped)
            raise FailedPreconditionError(
                f"The profile dropped {self._dropped:,} events, so it cannot be replayed. Profile "
                f"fewer steps, or pass max_events={needed} to profile()."
            )
        if not self._is_whole:
            raise FailedPreconditionError(
                "The profile ended while launches were running, so it cannot be replayed. Wait for "
                "the results inside its block, or pass a longer wait= to profile()."
            )
        if any(launch.spans_processes for launch in self._launches):
            raise FailedPreconditionError(
                "The profile has only this process's part of a job, so it cannot be replayed. Run "
                "the program in one process, with all the devices: Client(num_devices=...)."
            )
        return Simulation(self._launches, network)

    def _watch(self, scheduler: Scheduler) -> None:
        self._before.setdefault(scheduler, _totals(scheduler))

    def __enter__(self) -> Self:
        deferral.run_pending()
        with _starting:
            if host_recording.current is not None:
                raise FailedPreconditionError(
                    "A profile is running already. End that one first, or leave out --profile."
                )
            for scheduler in exit_and_fork.running.copy():
                assert isinstance(scheduler, Scheduler)
                self._watch(scheduler)
            programs = [loaded for each in self._before for loaded in each.programs]
            for loaded in programs:
                for totals in filter(None, (loaded.total, loaded.spec.operations)):
                    totals.take()  # what outlasted an earlier profile has added
            if self.path is not None:
                if process := max((each.process_index for each in self._before), default=0):
                    self.path = self.path.with_stem(f"{self.path.stem}.{process}")
                self.path.open("a").close()  # a bad path should not cost the run
            _RecordingHandle.destroy_with(drop_recording)
            self._start, self._handle = host_recording.clock(), _RecordingHandle()
            self._host = host_recording.HostRecording(
                self._max_events, self._watch, programs=programs
            )
            try:
                host_recording.current = self._host
                if not start_recording(RecordingReference(self._handle.address), self._max_events):
                    raise ResourceExhaustedError(
                        "There is no memory for the trace. Lower max_events."
                    )
            except BaseException:
                host_recording.current = None
                self._handle.release()
                raise
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            deferral.run_pending()
        finally:
            host_recording.current = None
        try:
            stop_recording(RecordingReference(self._handle.address))
            self._is_whole = False
            if kind is None:
                self._await_launches()
        finally:
            try:
                self._save(Recording(self._handle.recording))
            finally:
                self._handle.release()
                self._before.clear()
                del self._host

    def _save(self, recording: Recording) -> None:
        self._summary, self._dropped = self._summarize(), recording.dropped.value
        self._launches = records.read(recording, list(self._before), self._host)
        self._operations = merged(of_devices(self._host.programs, self._launches))
        self._host_operations = merged(
            OperationTimes(name, location, calls, time / SECOND, 0)
            for (name, location), (calls, time) in self._host.in_numpy.items()
        )
        if self.path is None:
            return
        details = {
            "operations": list(map(dataclasses.asdict, self._operations)),
            "summary": list(map(dataclasses.asdict, self._summary)),
            "dropped_events": self._dropped + self._host.dropped,
        }
        chrome_trace.write(self.path, self._launches, self._host.spans, self._start, details)

    def _await_launches(self) -> None:
        deadline, is_whole = time.monotonic() + self._wait, True
        for scheduler in self._before:
            scheduler.in_flight.synchronize(max(0.0, deadline - time.monotonic()))
            if time.monotonic() >= deadline and scheduler.in_flight.has_unfinished():
                logger.warning("The trace lacks launches that were still running when it ended.")
                is_whole = False
        self._is_whole = is_whole

    def _summarize(self) -> Summary:
        rows = Summary()
        for scheduler, before in self._before.items():
            for device_id, after in _totals(scheduler).items():
                compute, wait, copy, sent = map(operator.sub, after, before[device_id])
                if after != before[device_id]:
                    seconds = compute / SECOND, wait / SECOND, copy / SECOND
                    rows.append(DeviceTimes(device_id, *seconds, sent))
        return rows


def profile(
    path: str | os.PathLike[str] | None = None, *, max_events: int = 200_000, wait: float = 10
) -> Profile:
    """In a `with`, record all clients, and then write a Chrome trace to `path`, if one is given.

    The block's end waits up to `wait` seconds for queued launches. Events beyond `max_events` are
    only counted. In an MPI job, process 1 writes `trace.1.json` for `trace.json`, and so on.
    """
    if not isinstance(path, str | os.PathLike | None):
        raise ArgumentTypeError(f"path is {path!r}. Give a str or a Path.")
    max_events = min(as_int64(max_events, "max_events", 1), 2**40)
    return Profile(None if path is None else Path(path), max_events, float(wait))


@contextlib.contextmanager
def annotate(name: str) -> Iterator[None]:
    """Name a span of host code in the trace. It is also a decorator."""
    current, start = host_recording.current, host_recording.clock()
    try:
        yield
    finally:
        if current is not None:
            current.add(str(name), "annotation", start)
