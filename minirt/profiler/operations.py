"""The table of where a profile's time went, by operation and source line."""

import collections
import dataclasses
import os
from collections.abc import Iterable, Iterator

from minirt.devices.execution.loaded_program import LoadedProgram
from minirt.native.threads.clock_native import SECOND
from minirt.profiler.records import LaunchRecord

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
    """An array program's operations, and each other program's launches as wholes."""
    unexplained, places = 0.0, collections.Counter[str]()
    for totals in dict.fromkeys(filter(None, (each.spec.operations for each in programs))):
        for (name, lines), (calls, time, sent) in zip(totals.labels, totals.take(), strict=True):
            if calls:
                location, *others = lines or [""]
                unexplained -= time / SECOND
                yield OperationTimes(name, location, calls, time / SECOND, sent, tuple(others))
    for launch in launches:
        tasks = [task for task in launch.tasks.values() if task.end]
        if not tasks:
            continue
        seconds = sum(task.end - task.start for task in tasks) / len(tasks) / SECOND
        if launch.has_operations:
            unexplained += seconds
            own_lines = (line for _, lines, *_ in tasks[0].operations for line in lines)
            places[launch.location or next(own_lines, "")] += 1
            yield from _on_their_callers_line(launch)
        else:
            sent = sum(task.bytes_sent(task.start, task.end) for task in tasks)
            yield OperationTimes(launch.name, launch.location, 1, seconds, sent)
    if unexplained > 0:
        [(location, _)] = places.most_common(1)
        yield OperationTimes(AROUND, location, places.total(), unexplained, 0)


def _on_their_callers_line(launch: LaunchRecord) -> Iterator[OperationTimes]:
    """An eager program serves many lines, so it names none. This moves one launch's share of its
    totals to the line that made the launch."""
    for number, task in enumerate(launch.tasks.values()):
        for name, lines, start, end in task.operations:
            if not lines:
                calls, seconds = int(number == 0), (end - start) / len(launch.tasks) / SECOND
                sent = task.bytes_sent(start, end)
                yield OperationTimes(name, launch.location, calls, seconds, sent)
                yield OperationTimes(name, "", -calls, -seconds, -sent)
