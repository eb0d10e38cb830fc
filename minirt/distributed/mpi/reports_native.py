"""What processes tell each other at the end of a launch that has succeeded in them.

A process's *report* has a row of words for each of its devices: a checksum of each compared
argument, and then each result's shape and checksum. Reports are gathered backwards from a process's
own. A *run* of equal ones is kept and sent once, so where all agree the job's size costs nothing.
"""

from minirt.devices.execution.arguments_native import result_storage
from minirt.devices.execution.launch_native import (
    ASSERTION_FAILED,
    Launch,
    Task,
    fault,
    result_table,
)
from minirt.devices.memory.host_messages_native import allocate_small
from minirt.devices.memory.storage_native import Storage, add_shape_table
from minirt.distributed.mpi.launch_order_native import UNCOMPARED, checksum
from minirt.distributed.mpi.state_native import around, items_in, order_of, transport_of
from minirt.native.language.functions import native
from minirt.native.language.intrinsics import copy_bytes
from minirt.native.language.structs import WORD, Struct, Words
from minirt.native.threads import libc


class _Run(Struct):
    """The report follows."""

    processes: int
    nbytes: int
    """With this header."""


class Reports(Struct):
    """Those of 2^k processes, as one message. The runs follow."""

    digest: int
    nbytes: int
    """With this header."""
    balance: int
    """Summed over all processes this is 0, unless something that was sent was not expected."""
    partial_balance: int
    """Of the first n mod 2^k processes, for n in the launch. It lets the sum stop at n."""
    sender: int
    earlier: "Reports"
    """For their owner: null, or those that it made or received before. MPI may still be sending
    those that it made."""


@native
def _first_run(reports: Reports) -> _Run:
    return _Run(reports.address + Reports.SIZE)


@native
def _row_bytes(launch: Launch) -> int:
    results, words = launch.plan.results, transport_of(launch).checksum_columns
    for result in range(results.count):
        words += results.ndims[result] + 1
    return WORD * words


@native
def own_reports(launch: Launch, balance: int) -> Reports:
    plan, transport = launch.plan, transport_of(launch)
    nbytes = Reports.SIZE + _Run.SIZE + plan.local_count * _row_bytes(launch)
    reports = Reports(allocate_small(nbytes))
    reports.digest, reports.nbytes, reports.earlier = transport.digest, nbytes, Reports(0)
    reports.balance, reports.partial_balance, reports.sender = balance, 0, transport.job.process
    run = _first_run(reports)
    run.processes, run.nbytes = 1, nbytes - Reports.SIZE
    at, argument_bytes = run.address + _Run.SIZE, WORD * transport.checksum_columns
    for index in range(plan.local_count):
        copy_bytes(at, order_of(launch).checksums.address + index * argument_bytes, argument_bytes)
        at += argument_bytes
        for result in range(plan.results.count):
            storage = result_storage(launch.tasks[index], result)
            is_compared = transport.is_compared[result]
            storage.checksum = checksum(storage.data, storage.nbytes) if is_compared else UNCOMPARED
            copy_bytes(at, storage.shape.address, WORD * storage.ndim)
            Words(at)[storage.ndim] = storage.checksum
            at += WORD * (storage.ndim + 1)
    return reports


@native
def joined(held: Reports, arrived: Reports, is_in_partial: bool) -> Reports:
    """Twice as many. `is_in_partial` says whether all of `held` count in the partial balance."""
    both = Reports(allocate_small(held.nbytes + arrived.nbytes))
    copy_bytes(both.address, held.address, held.nbytes)
    both.earlier, both.balance = held, held.balance + arrived.balance
    if is_in_partial:
        both.partial_balance = held.balance + arrived.partial_balance
    last, following = _first_run(both), _first_run(arrived)
    while last.address + last.nbytes < both.address + both.nbytes:
        last = _Run(last.address + last.nbytes)
    if last.nbytes == following.nbytes and not libc.memcmp(
        last.address + _Run.SIZE, following.address + _Run.SIZE, last.nbytes - _Run.SIZE
    ):
        last.processes += following.processes
        following = _Run(following.address + following.nbytes)
    rest = arrived.address + arrived.nbytes - following.address
    copy_bytes(both.address + both.nbytes, following.address, rest)
    both.nbytes += rest
    return both


@native
def free_reports(reports: Reports) -> None:
    while reports.address:
        earlier = reports.earlier
        libc.free(reports.address)
        reports = earlier


@native
def _common_part(launch: Launch, reports: Reports, offset: int, nbytes: int) -> int:
    """The address of this part of a row if it is the same in all rows, or else 0."""
    run, row_bytes = _first_run(reports), _row_bytes(launch)
    first = run.address + _Run.SIZE + offset
    while run.address < reports.address + reports.nbytes:
        for row in range(run.address + _Run.SIZE, run.address + run.nbytes, row_bytes):
            if libc.memcmp(row + offset, first, nbytes):
                return 0
        run = _Run(run.address + run.nbytes)
    return first


@native
def _fill_table(launch: Launch, reports: Reports, offset: int, nbytes: int, table: int) -> None:
    """Copy this part of each row to its device's position."""
    roster, row_bytes = transport_of(launch).roster, _row_bytes(launch)
    run, used = _first_run(reports), 0
    for back in range(roster.count):
        if used == run.processes:
            run, used = _Run(run.address + run.nbytes), 0
        used += 1
        index = around(roster, roster.own - back)
        for row in range(items_in(roster, index)):
            source = run.address + _Run.SIZE + row * row_bytes + offset
            copy_bytes(table + roster.items[roster.starts[index] + row] * nbytes, source, nbytes)


@native
def fill_remote_results(launch: Launch, reports: Reports) -> None:
    plan, offset = launch.plan, WORD * transport_of(launch).checksum_columns
    for result in range(plan.results.count):
        storage = Storage(result_table(launch, result)[0])
        nbytes = WORD * (storage.ndim + 1)
        if common := _common_part(launch, reports, offset, nbytes):
            copy_bytes(storage.shape.address, common, WORD * storage.ndim)
            storage.checksum = Words(common)[storage.ndim]
        else:
            add_shape_table(storage, plan.size)
            _fill_table(launch, reports, offset, nbytes, storage.shape.address)
        offset += nbytes


@native
def _checksums_agree(launch: Launch, reports: Reports, column: int) -> bool:
    """A device that did not sum the argument has 0."""
    run, row_bytes, first = _first_run(reports), _row_bytes(launch), 0
    while run.address < reports.address + reports.nbytes:
        for row in range(run.address + _Run.SIZE, run.address + run.nbytes, row_bytes):
            found = Words(row)[column]
            if found != 0 and found != UNCOMPARED:
                first = first or found
                if found != first:
                    return False
        run = _Run(run.address + run.nbytes)
    return True


@native
def compare_arguments(task: Task, reports: Reports) -> None:
    plan, transport = task.launch.plan, transport_of(task.launch)
    columns, agreeing = transport.checksum_columns, 0
    while agreeing < columns and _checksums_agree(task.launch, reports, agreeing):
        agreeing += 1
    if agreeing == columns:
        return
    checksums = Words(allocate_small(WORD * columns * plan.size))
    _fill_table(task.launch, reports, 0, WORD * columns, checksums.address)
    for index in range(transport.copy_assertion_count):
        assertion = transport.copy_assertions[index]
        first = checksums[assertion.position * columns + assertion.dim]
        second = checksums[assertion.other * columns + assertion.dim]
        if first != second and first != UNCOMPARED and second != UNCOMPARED:
            number = plan.argument_assertion_count + plan.result_assertion_count + index
            fault(task, ASSERTION_FAILED, number, 0, 0, 0)
    libc.free(checksums.address)
