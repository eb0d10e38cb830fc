"""Find the faults that no one process can see, in the statuses that process 0 has been sent."""

import dataclasses
from collections.abc import Mapping, Sequence

from minirt.collectives.diagnostics import Diagnosis
from minirt.collectives.progress import TaskState
from minirt.devices.service.watchdog import deadlock, find_cycle, is_deadlock
from minirt.errors import CollectiveMismatchError, DeadlockError, Error

_SAME_ORDER = (
    "Processes must make the same launches, on the same meshes, in the same order. That includes "
    "resharding, array operations, process_allgather, save and load."
)


@dataclasses.dataclass(frozen=True)
class Status:
    """What a process tells process 0 about a launch in which it has waited for long."""

    process: int
    others: tuple[int, ...]
    numbers: tuple[int, ...]
    digest: int
    name: str
    device_ids: tuple[int, ...]
    tasks: dict[int, TaskState]
    """By position. Those that are running are left out."""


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
    diagnosis = Diagnosis(tasks, first.device_ids, spans=True)
    try:
        diagnosis.check_call_counts()
        stalls = list(diagnosis.stalls())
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
