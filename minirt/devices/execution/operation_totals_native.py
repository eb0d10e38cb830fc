"""What each program, and each operation of an array program, has taken while a profile runs.

The totals belong to the program, so a loop of any length needs no more memory. All its devices add
to them, relaxed: they are read only once the launches have ended.
"""

from collections.abc import Sequence

import numpy as np

from minirt.devices.execution.launch_native import Task
from minirt.devices.execution.recording_native import pause_compute, record_operation, record_run
from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import fetch_add_relaxed
from minirt.native.language.structs import Atomic, Struct
from minirt.native.threads.wait_native import now

ONE = 2**24
"""A call, in fixed point: each of a launch's local devices adds a share, and they sum to one."""
_NANOSECOND = 2**10


class Total(Struct):
    calls: Atomic
    time: Atomic
    sent_bytes: Atomic


@native
def _add_call(task: Task, total: Total, time: int, sent: int) -> None:
    devices = task.launch.plan.local_count
    fetch_add_relaxed(total.calls, (ONE + task.local_index) // devices)
    fetch_add_relaxed(total.time, time * _NANOSECOND // devices)
    fetch_add_relaxed(total.sent_bytes, sent)


@CORE.function
def end_run(task: Task, start: int) -> None:
    """For a task of a profiled launch, whose entry point has returned."""
    end = pause_compute(task)
    _add_call(task, Total(task.launch.plan.total), end - start, task.sent_bytes)
    record_run(task, start, end)


@CORE.function
def end_operation(task: Task, total: Total) -> None:
    """Add what the task has done since its previous call. With a null `total`, only begin."""
    time, sent = now(), task.sent_bytes - task.operation_sent
    if total.address:
        _add_call(task, total, time - task.operation_start, sent)
        record_operation(task, total.address, task.operation_start, time, sent)
    task.operation_start, task.operation_sent = time, task.sent_bytes


class OperationTotals:
    """A `Total` for each of a program's operations, with its name and its source lines."""

    def __init__(self, labels: Sequence[tuple[str, tuple[str, ...]]]) -> None:
        self.labels = labels
        self._words = np.zeros((len(labels), len(Total.FIELDS)), np.int64)
        self.address = self._words.ctypes.data

    def label_at(self, address: int) -> tuple[str, tuple[str, ...]]:
        return self.labels[(address - self.address) // Total.SIZE]

    def take(self) -> list[tuple[int, int, int]]:
        """Each one's calls, nanoseconds and bytes. They start from 0 again."""
        rows, self._words[:] = self._words.tolist(), 0
        return [(round(calls / ONE), time // _NANOSECOND, sent) for calls, time, sent in rows]
