"""How a launch that spans processes ends.

The processes in which it succeeded gather each other's reports with Bruck's algorithm, in
ceil(log2 n) messages each. No process can finish that unless all of them succeeded.

A process in which the launch failed sends a *fence* to every other instead, and so does each that
sees one. MPI keeps two processes' messages in order, so whatever comes before a fence is left over
from the failure, and is thrown away.
"""

from minirt.collectives.communicator_native import has_leftover, refuse_task, report_leftover
from minirt.collectives.ops import NEVER_RECEIVED, RECV_FROM
from minirt.collectives.transport.inbox_native import Payload
from minirt.collectives.transport.shared_memory_native import LONG_WAIT_NS, ask_for_watch
from minirt.devices.execution.launch_native import Launch, Task, is_aborted
from minirt.devices.memory.allocator_native import Allocation
from minirt.devices.memory.host_messages_native import allocate_small
from minirt.devices.memory.storage_native import retain_storages
from minirt.distributed.mpi.launch_order_native import is_broken
from minirt.distributed.mpi.messages_native import free_sent
from minirt.distributed.mpi.numbering_native import number_with, numbering_balance
from minirt.distributed.mpi.reports_native import (
    Reports,
    compare_arguments,
    fill_remote_results,
    free_reports,
    joined,
    own_reports,
)
from minirt.distributed.mpi.requests_native import (
    FENCE_TAG,
    FIRST_DEVICE_TAG,
    LANES,
    MESSAGES,
    RECEIVE,
    REPORT_TAG,
    SEND,
    Probed,
    count_sent,
    is_done,
    lane_of,
    pause_polling,
    probe,
    start,
)
from minirt.distributed.mpi.state_native import (
    NETWORK,
    Pool,
    ProgramTransport,
    Requests,
    around,
    endpoint_at,
    order_of,
    transport_of,
)
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import load_acquire, stack, zero_bytes
from minirt.native.language.structs import WORD, Struct, Words
from minirt.native.threads import libc
from minirt.native.threads.wait_native import MILLISECOND, advance, now, wait_unstoppably

AGREED, FAILED, UNBALANCED = range(3)

_PATIENCE_NS = MILLISECOND
"""How long a process waits for one report before it also looks at all other processes."""


class _Epilogue(Struct):
    task: Task
    launch: Launch
    transport: ProgramTransport
    requests: Requests
    since: int
    reports: Reports
    arrived: Reports
    """Null, or the last that came from another process."""


@native
def _tag(epilogue: _Epilogue, first: int, process: int) -> int:
    """A peer can be one launch ahead, and no more."""
    return first + (number_with(epilogue.launch, process) & 1)


@native
def _send(epilogue: _Epilogue, data: int, nbytes: int, process: int, first_tag: int) -> None:
    tag = _tag(epilogue, first_tag, process)
    start(epilogue.transport.job, epilogue.requests, SEND, data, nbytes, process, tag)
    count_sent(endpoint_at(epilogue.launch, 0), nbytes)


@native
def _pause(epilogue: _Epilogue, process: int) -> bool:
    """False if the job is broken."""
    order, waited = order_of(epilogue.launch), now() - epilogue.since
    order.epilogue_since, order.awaited = epilogue.since, process + 1
    if waited >= LONG_WAIT_NS:
        ask_for_watch(epilogue.launch)
    pause_polling(epilogue.task, waited, False)
    return not is_broken(epilogue.launch)


@native
def _receive(epilogue: _Epilogue, found: Probed) -> int:
    """The probed message, in new memory. 0 if the job is broken."""
    job, data = epilogue.transport.job, allocate_small(found.nbytes + 1)
    request = start(job, epilogue.requests, RECEIVE, data, found.nbytes, found.process, found.tag)
    while not is_done(job, request):
        if not _pause(epilogue, found.process):
            return 0
    epilogue.requests.count -= 1
    return data


@native
def _is_absent(epilogue: _Epilogue, process: int) -> bool:
    """Whether the process has closed its client without making this launch."""
    final = load_acquire(epilogue.transport.job.peers[process].final)
    return final < number_with(epilogue.launch, process)


@native
def _own_balance(epilogue: _Epilogue) -> int:
    balance = int(has_leftover(epilogue.launch))  # like a message that was sent and not fetched
    for local_index in range(epilogue.launch.plan.local_count):
        balance += endpoint_at(epilogue.launch, local_index).balance
    return balance + numbering_balance(epilogue.launch)


@native
def _reports_from(epilogue: _Epilogue, index: int) -> Reports:
    """Those that have come from the process at this index in the roster, or null."""
    reports = epilogue.arrived
    while reports.address != 0 and reports.sender != epilogue.transport.processes[index]:
        reports = reports.earlier
    return reports


@native
def _collect(epilogue: _Epilogue, index: int) -> bool:
    """Take the reports from a process, if they have come. False if they are another program's."""
    job, found = epilogue.transport.job, Probed(stack(Probed.SIZE))
    process = epilogue.transport.processes[index]
    if _reports_from(epilogue, index).address or not probe(
        job, process, _tag(epilogue, REPORT_TAG, process), found
    ):
        return True
    reports = Reports(_receive(epilogue, found))
    if reports.address == 0:
        return False
    reports.earlier, epilogue.arrived = epilogue.arrived, reports
    return reports.digest == epilogue.transport.digest


@native
def _has_fenced_early(epilogue: _Epilogue, process: int) -> bool:
    """A fence that follows all of its sender's reports has a word in it. It must not stop the
    gathering, from which this process too has to learn that something is left over."""
    found, tag = Probed(stack(Probed.SIZE)), _tag(epilogue, FENCE_TAG, process)
    return probe(epilogue.transport.job, process, tag, found) and found.nbytes == 0


@native
def _may_still_succeed(epilogue: _Epilogue) -> bool:
    transport = epilogue.transport
    for index in range(transport.roster.count):
        process = transport.processes[index]
        if index != transport.roster.own and (
            _is_absent(epilogue, process)
            or _has_fenced_early(epilogue, process)
            or not _collect(epilogue, index)
        ):
            return False
    return True


@native
def _await_reports(epilogue: _Epilogue, index: int) -> bool:
    """An abort does not end this: the others may succeed, and then would never send a fence."""
    while _collect(epilogue, index):
        if _reports_from(epilogue, index).address:
            return True
        is_suspicious = is_aborted(epilogue.launch) or now() - epilogue.since > _PATIENCE_NS
        if is_suspicious and not _may_still_succeed(epilogue):
            return False
        if not _pause(epilogue, epilogue.transport.processes[index]):
            return False
    return False


@native
def _gather_reports(epilogue: _Epilogue) -> int:
    transport, roster = epilogue.transport, epilogue.transport.roster
    held = epilogue.reports = own_reports(epilogue.launch, _own_balance(epilogue))
    distance = 1
    while distance < roster.count:
        source = around(roster, roster.own - distance)
        target = transport.processes[around(roster, roster.own + distance)]
        _send(epilogue, held.address, held.nbytes, target, REPORT_TAG)
        if not _await_reports(epilogue, source):
            return FAILED
        arrived = _reports_from(epilogue, source)
        held = epilogue.reports = joined(held, arrived, roster.count & distance != 0)
        distance *= 2
    balance = held.balance if distance == roster.count else held.partial_balance
    return UNBALANCED if balance else AGREED


@native
def _drain(epilogue: _Epilogue, process: int, blames_messages: bool) -> bool:
    """Throw away what has come from the process. Returns whether that ended with its fence."""
    transport, found = epilogue.transport, Probed(stack(Probed.SIZE))
    while probe(transport.job, process, transport.job.any_tag, found):
        payload = Payload(_receive(epilogue, found))
        if payload.address != 0 and blames_messages and lane_of(found.tag) == MESSAGES:
            receiver = epilogue.launch.tasks[(found.tag - FIRST_DEVICE_TAG) // LANES]
            refuse_task(receiver, RECV_FROM, NEVER_RECEIVED, payload.tag, payload.sender, 0)
        libc.free(payload.address)
        if payload.address == 0 or found.tag == _tag(epilogue, FENCE_TAG, process):
            return True
    return _is_absent(epilogue, process)


@native
def _fence(epilogue: _Epilogue, is_unbalanced: bool) -> None:
    """All are polled in turn: one may be held up by a send that only our draining completes."""
    transport, count = epilogue.transport, 0
    pending = Words(allocate_small(WORD * transport.roster.count))
    for index in range(transport.roster.count):
        if index != transport.roster.own:
            pending[count] = transport.processes[index]
            nbytes = WORD if is_unbalanced else 0  # any word will do that outlives the send
            _send(epilogue, transport.job.address, nbytes, pending[count], FENCE_TAG)
            count += 1
    while count > 0:
        for index in range(count - 1, -1, -1):
            if _drain(epilogue, pending[index], is_unbalanced):
                count -= 1
                pending[index] = pending[count]
        if count > 0 and not _pause(epilogue, pending[0]):
            break
    libc.free(pending.address)


@native
def _await_all(epilogue: _Epilogue, requests: Requests) -> None:
    for index in range(requests.first, requests.count):
        while not is_done(epilogue.transport.job, requests.items[index]):
            if not _pause(epilogue, -1):
                return


@native
def _empty_endpoints(epilogue: _Epilogue) -> None:
    order_of(epilogue.launch).has_ended = 1
    for local_index in range(epilogue.launch.plan.local_count):
        endpoint = endpoint_at(epilogue.launch, local_index)
        _await_all(epilogue, endpoint.requests)
        _await_all(epilogue, endpoint.messages)
        if is_broken(epilogue.launch):
            return
        free_sent(epilogue.transport.job, endpoint, True)
        endpoint.requests.count = endpoint.neighbour_count = endpoint.balance = 0
        zero_bytes(endpoint.pool.address, Pool.SIZE)
        while (early := endpoint.early).address:
            endpoint.early = early.next
            libc.free(early.address)


@native
def _leak_what_may_be_sent(launch: Launch) -> None:
    """Nobody will complete the sends, and MPI may read their memory at any time."""
    is_sending = False
    for local_index in range(launch.plan.local_count):
        requests = endpoint_at(launch, local_index).requests
        is_sending = is_sending or requests.count != 0
        requests.count = 0
    if is_sending:
        for local_index in range(launch.plan.local_count):
            task = launch.tasks[local_index]
            task.scratch, task.allocator.first = 0, Allocation(0)
        for index in range(launch.plan.argument_count):
            retain_storages(launch.inputs[index].storages, launch.inputs[index].count)


@native
def _agree_on_the_outcome(epilogue: _Epilogue) -> None:
    launch = epilogue.launch
    epilogue.reports = epilogue.arrived = Reports(0)
    outcome = FAILED if is_aborted(launch) else _gather_reports(epilogue)
    if outcome == AGREED:
        fill_remote_results(launch, epilogue.reports)
        compare_arguments(epilogue.task, epilogue.reports)
    elif not is_broken(launch):
        if outcome == UNBALANCED:
            report_leftover(launch)
        _fence(epilogue, outcome == UNBALANCED)
        while not is_aborted(launch) and _pause(epilogue, -1):
            pass  # the control thread brings the cause
    _empty_endpoints(epilogue)
    free_reports(epilogue.arrived)
    if not is_broken(launch):
        free_reports(epilogue.reports)


@NETWORK.function
def close(task: Task) -> None:
    launch, transport = task.launch, transport_of(task.launch)
    ticket, epilogue = order_of(launch).ticket.value, _Epilogue(stack(_Epilogue.SIZE))
    wait_unstoppably(task.waiter, transport.job.served, ticket - 1)
    if not is_broken(launch):
        epilogue.task, epilogue.launch, epilogue.transport = task, launch, transport
        epilogue.requests, epilogue.since = endpoint_at(launch, 0).requests, now()
        _agree_on_the_outcome(epilogue)
    if is_broken(launch):
        _leak_what_may_be_sent(launch)
    advance(transport.job.served, ticket)
