"""How long a call waited and copied, in a launch that is being profiled."""

from minirt.collectives.communicator_native import NOBODY, Member
from minirt.collectives.ops import HALO_EXCHANGE, PBROADCAST, PPERMUTE, RECV_FROM, SEND_TO
from minirt.devices.execution.launch_native import DeviceState
from minirt.devices.execution.recording_native import end_event, new_task_event, resume_compute
from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import fetch_add_relaxed
from minirt.native.threads.wait_native import now


@CORE.function
def count_wait(member: Member, start: int) -> None:
    timing = member.timing
    if timing.waited == 0:
        timing.wait_start = start
    timing.waited += now() - start


@native
def _is_other(member: Member, rank: int) -> bool:
    return NOBODY != rank != member.rank


@native
def _sent_bytes(member: Member) -> int:
    timing, operation = member.timing, member.operation
    if operation == HALO_EXCHANGE:  # `nbytes` is that of both faces
        faces = _is_other(member, timing.source) + _is_other(member, timing.target)
        return faces * (timing.nbytes >> 1)
    if operation == PBROADCAST:
        return timing.nbytes if timing.source == member.rank and member.size > 1 else 0
    if (operation == PPERMUTE) | (operation == SEND_TO) | (operation == RECV_FROM):
        return timing.nbytes if _is_other(member, timing.target) else 0
    return timing.nbytes if member.size > 1 else 0


@CORE.function
def _record_call(member: Member) -> None:
    task, timing, end = member.task, member.timing, now()
    device = DeviceState(task.allocator.memory_stats.address)
    fetch_add_relaxed(device.waiting_ns, timing.waited)
    fetch_add_relaxed(device.copying_ns, end - timing.started - timing.waited)
    sent = _sent_bytes(member)
    fetch_add_relaxed(device.sent_bytes, sent)
    task.sent_bytes += sent
    event = new_task_event(task, member.operation, timing.started, member.entry.address)
    if event.address:
        event.wait_start, event.waited = timing.wait_start, timing.waited
        event.nbytes, event.sent_bytes = timing.nbytes, sent
        event.source, event.target, event.tag = timing.source, timing.target, timing.tag
    end_event(event, end)
    resume_compute(task)


@native
def end_call(member: Member) -> None:
    if member.timing.started:
        _record_call(member)
