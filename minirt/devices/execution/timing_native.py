"""The native side of `clock`, `sleep` and `mark`."""

from minirt.devices.execution.launch_native import BAD_SLEEP, current_task, fault, is_aborted
from minirt.devices.execution.recording_native import (
    MARKED,
    SLEPT,
    Recording,
    device_of,
    end_event,
    new_task_event,
    pause_compute,
    resume_compute,
)
from minirt.devices.memory.host_messages_native import allocate_small
from minirt.native.language.functions import CompilationUnit
from minirt.native.language.intrinsics import copy_bytes, fetch_add_relaxed, stack, store_relaxed
from minirt.native.language.structs import WORD, Struct
from minirt.native.operand_native import Operand
from minirt.native.strided_native import StridedArray, pack
from minirt.native.threads.wait_native import FOREVER, SECOND, now, sleep_for

_TIMING = CompilationUnit()
_LONGEST_SECONDS = FOREVER / 4 / SECOND


class _Seconds(Struct):
    value: float


@_TIMING.function
def clock(operands: Operand, count: int) -> bool:
    _Seconds(operands.target.data).value = now() / float(SECOND)
    return True


@_TIMING.function
def sleep(operands: Operand, count: int) -> bool:
    task, given = current_task(), _Seconds(stack(_Seconds.SIZE))
    pack(given.address, operands.source, _Seconds.SIZE, operands.convert)
    launch, seconds = task.launch, given.value
    if not seconds >= 0:
        fault(task, BAD_SLEEP, seconds != seconds, 0, 0, 0)
        return False
    duration = int(min(seconds, _LONGEST_SECONDS) * SECOND + 0.5)
    start = time = pause_compute(task) if launch.recording else now()
    while time < start + duration and not is_aborted(launch):
        sleep_for(task.waiter, start + duration - time)
        time = now()
    if launch.recording:
        fetch_add_relaxed(device_of(task).waiting_ns, time - start)
        end_event(new_task_event(task, SLEPT, start, min(duration, time - start)), time)
        resume_compute(task)
    return not is_aborted(launch)


@_TIMING.function
def mark(operands: Operand, count: int, name: StridedArray) -> bool:
    """`name` is a C string, in whole words."""
    task = current_task()
    if task.launch.recording:
        time = pause_compute(task)
        event = new_task_event(task, MARKED, time, 0)
        if event.address:
            store_relaxed(Recording(task.launch.recording).has_marks, 1)
            event.subject = allocate_small(WORD * name.shape[0])
            copy_bytes(event.subject, name.data, WORD * name.shape[0])
        end_event(event, time)
        resume_compute(task)
    return True
