"""The table of where a profile's time went, by operation and source line."""

import collections
import dataclasses
import os
from collections.abc import Iterable, Iterator

from minirt.devices.execution.loaded_program import LoadedProgram
from minirt.devices.execution.operation_totals_native import OperationTotals
from minirt.native.threads.clock_native import SECOND
from minirt.profiler.records import LaunchRecord, OperationRecord

AROUND = "starting and ending launches"
_MOST_ROWS = 25


@dataclasses.dataclass(frozen=True)
class OperationTimes:
    """One loop nest, routine, collective or kernel, over all its calls in a profile."""

    name: str
    location: str
    """The `file:line` of its costliest part, or "" if that is not known."""
    calls: int
    seconds: float
    """The mean over the devices that ran it."""
    bytes_sent: int
    """By all devices together."""
    fused_with: tuple[str, ...] = ()
    """The other lines whose work it does."""


class Operations(list[OperationTimes]):
    def __str__(self) -> str:
        total = sum(row.seconds for row in self) or 1
        lines = [f"{'ms':>10} {'%':>5} {'calls':>9} {'bytes sent':>14}  {'operation':<36} line"]
        for row in self[:_MOST_ROWS]:
            places = " ".join(map(os.path.basename, (row.location, *row.fused_with[:3])))
            lines.append(
                f"{row.seconds * 1e3:>10.3f} {100 * row.seconds / total:>5.1f} {row.calls:>9,} "
                f"{row.bytes_sent:>14,}  {row.name:<36} {places}".rstrip()
            )
        if rest := self[_MOST_ROWS:]:
            lines.append(f"{sum(row.seconds for row in rest) * 1e3:>10.3f} in {len(rest):,} more")
        return "\n".join(lines)


def merged(rows: Iterable[OperationTimes]) -> Operations:
    """One row for each name and line, the slowest first."""
    found: dict[tuple[str, str], OperationTimes] = {}
    for row in rows:
        old = found.get(key := (row.name, row.location), OperationTimes(*key, 0, 0, 0))
        found[key] = OperationTimes(
            *key,
            old.calls + row.calls,
            old.seconds + row.seconds,
            old.bytes_sent + row.bytes_sent,
            tuple(dict.fromkeys(old.fused_with + row.fused_with)),
        )
    kept = (row for row in found.values() if row.calls)
    return Operations(sorted(kept, key=lambda row: -row.seconds))


def of_devices(
    programs: Iterable[LoadedProgram], launches: Iterable[LaunchRecord]
) -> Iterator[OperationTimes]:
    """An array program's operations, and each other program's launches as wholes.

    The figures are the programs' totals. The launches, of which some may have been dropped, only
    say which lines they belong to.
    """
    calls, around = 0, 0.0
    for loaded in programs:
        if loaded.spec.operations is None:
            yield from _taken(loaded.total)
            continue
        for row in _taken(loaded.total):
            calls, around = calls + row.calls, around + row.seconds
        for row in _taken(loaded.spec.operations):
            around -= row.seconds
            yield row
    places = collections.Counter[str]()
    for launch in launches:
        yield from _on_their_callers_line(launch)
        if launch.has_operations:
            ran = (each for task in launch.tasks.values() for each in task.operations)
            places[launch.location or next((line for each in ran for line in each.lines), "")] += 1
    if around > 0:
        yield OperationTimes(
            AROUND, max(places, key=places.__getitem__, default=""), calls, around, 0
        )


def _taken(totals: OperationTotals) -> Iterator[OperationTimes]:
    for (name, lines), (calls, time, sent) in zip(totals.labels, totals.take(), strict=True):
        if calls:
            location, *others = lines or [""]
            yield OperationTimes(name, location, calls, time / SECOND, sent, tuple(others))


def _on_their_callers_line(launch: LaunchRecord) -> Iterator[OperationTimes]:
    """An eager program or a reshard serves many lines, so it names none. This moves one launch's
    share of its totals to the line that made the launch."""
    tasks = [task for task in launch.tasks.values() if task.end and not launch.is_kernel]
    for number, task in enumerate(tasks):
        whole = OperationRecord(launch.name, (), task.start, task.end, task.sent_bytes)
        for name, lines, start, end, sent in task.operations if launch.has_operations else [whole]:
            if not lines:
                calls, seconds = int(number == 0), (end - start) / len(tasks) / SECOND
                yield OperationTimes(name, launch.location, calls, seconds, sent)
                yield OperationTimes(name, "", -calls, -seconds, -sent)
