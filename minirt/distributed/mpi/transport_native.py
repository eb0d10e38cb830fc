"""The three verbs that the algorithms between processes are written in: isend, irecv and wait.

They address the members of a group by rank. A receive of unknown length is preceded by `peek`.
Every wait ends if the launch fails, and the caller must then `abandon` what it has posted.
"""

from minirt.collectives.communicator_native import Member, rank_table
from minirt.collectives.recording_native import count_wait
from minirt.collectives.transport.shared_memory_native import LONG_WAIT_NS, report_long_wait
from minirt.devices.execution.launch_native import Task, is_aborted
from minirt.devices.memory.allocator_native import pin
from minirt.distributed.mpi.requests_native import (
    BULK,
    RECEIVE,
    SEND,
    Probed,
    count_sent,
    device_tag,
    is_done,
    pause_polling,
    probe,
    start,
)
from minirt.distributed.mpi.state_native import NETWORK, endpoint_of, transport_of
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import stack, store_release
from minirt.native.language.structs import Atomic, Struct
from minirt.native.threads.wait_native import now

CHUNK_BYTES = 16 * 2**20  # far below MPI's 32-bit counts
_POLLS_PER_SPIN = 8


class Polling(Struct):
    """One wait, which spins, then yields, and then naps and is shown to the watchdog."""

    spins: int
    since: int
    is_reported: int


@native
def start_polling(member: Member, polling: Polling) -> None:
    polling.spins = _POLLS_PER_SPIN * member.task.waiter.spins
    polling.since = polling.is_reported = 0


@native
def keep_polling(
    member: Member, polling: Polling, call: int, signal: Atomic, target: int, rank: int
) -> bool:
    """False if the launch has failed. The last four are for `report_long_wait`."""
    if polling.spins:
        polling.spins -= 1
        return True
    if is_aborted(member.task.launch):
        return False
    polling.since = polling.since or now()
    waited = now() - polling.since
    if waited >= LONG_WAIT_NS and not polling.is_reported:
        report_long_wait(member, call, signal, target, rank)
        polling.is_reported = 1
    pause_polling(member.task, waited, True)
    return True


@native
def stop_polling(member: Member, polling: Polling) -> None:
    if polling.is_reported:
        store_release(member.long_wait.signal, 0)


@native
def _keep_polling_for(member: Member, polling: Polling, rank: int) -> bool:
    # The member's own `finished` stays short of the call for as long as the wait lasts.
    return keep_polling(member, polling, member.calls, member.finished, member.calls, rank)


@native
def process_at(member: Member, rank: int) -> int:
    return transport_of(member.task.launch).owners[member.entry.positions[rank]]


@native
def local_index_at(member: Member, rank: int) -> int:
    return rank_table(member.task.launch).local_indices[member.entry.positions[rank]]


@native
def _post(member: Member, kind: int, data: int, nbytes: int, rank: int, at: int, lane: int) -> None:
    job, endpoint = transport_of(member.task.launch).job, endpoint_of(member.task)
    process, tag = process_at(member, rank), device_tag(local_index_at(member, at), lane)
    while nbytes > 0:
        length = min(nbytes, CHUNK_BYTES) if lane >= BULK else nbytes
        start(job, endpoint.requests, kind, data, length, process, tag).rank = rank
        if kind == SEND:
            count_sent(endpoint, length)
        data += length
        nbytes -= length


@NETWORK.function
def isend(member: Member, data: int, nbytes: int, target: int, lane: int) -> None:
    """Start to send to a member in another process. Nothing is sent for 0 bytes."""
    _post(member, SEND, data, nbytes, target, target, lane)


@NETWORK.function
def irecv(member: Member, data: int, nbytes: int, source: int, target: int, lane: int) -> None:
    """Start to receive the next that `source`'s process sends to the local member `target`."""
    _post(member, RECEIVE, data, nbytes, source, target, lane)


@native
def posted(member: Member) -> int:
    return endpoint_of(member.task).requests.count


@NETWORK.function
def wait(member: Member, first: int) -> bool:
    """Wait for all but the `first` of what was `posted`. False if the launch has failed."""
    job, requests = transport_of(member.task.launch).job, endpoint_of(member.task).requests
    since, polling = now() if member.timing.started else 0, Polling(stack(Polling.SIZE))
    for index in range(first, requests.count):
        request = requests.items[index]
        start_polling(member, polling)
        while not is_done(job, request):
            if not _keep_polling_for(member, polling, request.rank):
                return False
        stop_polling(member, polling)
    requests.count = first
    if since:
        count_wait(member, since)
    return not is_aborted(member.task.launch)


@NETWORK.function
def peek(member: Member, source: int, target: int, lane: int) -> int:
    """Wait for what `irecv` would get, and return its length, or 0 if the launch has failed."""
    job, found = transport_of(member.task.launch).job, Probed(stack(Probed.SIZE))
    process, tag = process_at(member, source), device_tag(local_index_at(member, target), lane)
    since, polling = now() if member.timing.started else 0, Polling(stack(Polling.SIZE))
    start_polling(member, polling)
    while not probe(job, process, tag, found):
        if not _keep_polling_for(member, polling, source):
            return 0
    stop_polling(member, polling)
    if since:
        count_wait(member, since)
    return found.nbytes


@NETWORK.function
def abandon(task: Task) -> None:
    """The launch has failed. Receives end now. Sends end in the epilogue, and until then the
    task's arrays are kept, since this member or another may have been sending them."""
    job, requests = transport_of(task.launch).job, endpoint_of(task).requests
    pin(task.allocator)
    since = now()
    for index in range(requests.count):
        request = requests.items[index]
        if not request.is_send and not request.is_done:
            job.MPI_Cancel(request.address)
            while not is_done(job, request):
                pause_polling(task, now() - since, False)
