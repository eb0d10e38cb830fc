"""What each operation of an array program has taken, while a profile runs.

The totals belong to the program, so a loop of any length needs no more memory. All its devices add
to them, relaxed: they are read only once the launches have ended.
"""

from collections.abc import Sequence

import numpy as np

from minirt.devices.execution.launch_native import Task
from minirt.devices.execution.recording_native import device_of, record_operation
from minirt.native.language.functions import CORE
from minirt.native.language.intrinsics import fetch_add_relaxed, load_relaxed
from minirt.native.language.structs import Atomic, Struct
from minirt.native.threads.wait_native import now

ONE = 2**24
"""A call, in fixed point: each of a launch's local devices adds its share of one."""
_NANOSECOND = 2**10


class Total(Struct):
    calls: Atomic
    time: Atomic
    sent_bytes: Atomic


@CORE.function
def end_operation(task: Task, total: Total) -> None:
    """Add what the task has done since its previous call. With a null `total`, only begin."""
    time, sent = now(), load_relaxed(device_of(task).sent_bytes)
    if total.address:
        devices = task.launch.plan.local_count
        fetch_add_relaxed(total.calls, (ONE + devices // 2) // devices)
        fetch_add_relaxed(total.time, (time - task.operation_start) * _NANOSECOND // devices)
        fetch_add_relaxed(total.sent_bytes, sent - task.operation_sent)
        record_operation(task, total.address, task.operation_start, time)
    task.operation_start, task.operation_sent = time, sent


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
