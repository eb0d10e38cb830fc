"""A device thread's native loop: take a member, wait for its inputs, run it, finish the launch."""

from minirt.devices.cells import (
    FAILING,
    OVER,
    Cell,
    cells_of,
    empty_cell,
    release_cells,
    release_event,
    settle,
)
from minirt.devices.checks import check_arguments, check_results
from minirt.devices.handover import hide_unit_dim, take_donation
from minirt.devices.heap import Account, open_heap, sweep
from minirt.devices.intervals import Trace, release_trace, trace_run
from minirt.devices.launch import (
    RAISED,
    SUCCEEDED,
    UNDECIDED,
    DeviceState,
    Launch,
    Member,
    Worker,
    abort,
    fault,
    is_aborted,
)
from minirt.native import libc, raised
from minirt.native.functions import CORE, native
from minirt.native.primitives import (
    call,
    compare_exchange_acq_rel,
    fence_seq_cst,
    fetch_add_acq_rel,
    smaller,
    store_release,
)
from minirt.native.process import set_context
from minirt.native.records import Words
from minirt.native.views import View
from minirt.native.waiting import (
    FOREVER,
    REACHED,
    advance,
    increment,
    interrupt,
    now,
    spin,
    take_all,
    wait_plainly,
    wait_slowly,
)


@native
def _await_inputs(member: Member) -> bool:
    """An input that failed fails this launch too, with the same failure."""
    launch, waiter = member.launch, member.waiter
    for index in range(launch.plan.argument_count):
        given = launch.inputs[index]
        if given.count == 0:
            member.arguments[index] = given.address
            continue
        # An input whose count is not the launch's size is an Array, whose cells share one event.
        cell = Cell(given.cells[smaller(member.position, given.count - 1)])
        member.arguments[index] = cell.address
        state = cell.event.state
        if (
            not spin(waiter, state, FAILING)
            and wait_slowly(waiter, state, FAILING, FOREVER) != REACHED
        ):
            return False
        if cell.event.failure.address:
            abort(launch, cell.event.failure)
            return False
    return not is_aborted(launch)


@native
def _prepare_arguments(member: Member) -> bool:
    launch = member.launch
    for index in range(launch.plan.argument_count):
        view = View(member.arguments[index])
        if launch.inputs[index].count and launch.inputs[index].is_donated and view.ndim:
            view = take_donation(member, Cell(view.address))
        if view.address != 0 and launch.plan.unit_dims[index] >= 0:
            view = hide_unit_dim(member, view, launch.plan.unit_dims[index])
        if view.address == 0:
            return False
        member.arguments[index] = view.address
    return True


@native
def _free_scratch(launch: Launch) -> None:
    for position in range(launch.plan.size):
        link = launch.members[position].scratch
        while link:
            following = Words(link)[0]
            libc.free(link)
            link = following


@CORE.function
def finish(member: Member) -> None:
    """End the launch. Memory and throttle units are given back before any waiter can tell."""
    launch = member.launch
    plan, event, mailbox = launch.plan, launch.event, launch.plan.client.mailbox
    if plan.transport.address:
        call(plan.transport.close, member.address)
        for position in range(plan.size):
            sweep(launch.members[position].heap)
    if plan.local_count != 0 and not is_aborted(launch):
        check_results(member)
    succeeded = compare_exchange_acq_rel(launch.verdict, UNDECIDED, SUCCEEDED)
    results, result_count = cells_of(event, plan.size, 0), plan.results.count * plan.size
    if not succeeded:
        wait_plainly(event.state, FAILING, FOREVER)  # whoever won the verdict may still be at it
        for index in range(result_count):
            empty_cell(Cell(results[index]), mailbox)
    release_cells(results, result_count, mailbox)
    for index in range(plan.argument_count):
        release_cells(launch.inputs[index].cells, launch.inputs[index].count, mailbox)
    _free_scratch(launch)
    if launch.trace:
        release_trace(Trace(launch.trace))
    for position in range(plan.size):
        increment(DeviceState(plan.results.accounts[position]).retired)
    if succeeded:
        settle(event, OVER, mailbox)
    else:
        advance(event.state, OVER)
    release_event(event, 1, mailbox)
    advance(launch.is_over, 1)


@native
def _depart(member: Member) -> None:
    """The count's acquire-release chain shows the last member what all the others wrote."""
    launch = member.launch
    # After a failure, the transport may be sending from the heap until it has closed the launch.
    if launch.plan.transport.address == 0 or not is_aborted(launch):
        sweep(member.heap)
    if fetch_add_acq_rel(launch.running, -1) == 1:
        finish(member)


@native
def _call_entry(member: Member) -> int:
    plan, start = member.launch.plan, now() if member.launch.trace else 0
    set_context(member.address)
    if plan.blas.address:
        call(plan.blas.enter, plan.blas.address, plan.blas_threads)
    status = call(plan.entry, member.address, member.arguments.address, member.exception.address)
    if plan.blas.address:
        call(plan.blas.leave, plan.blas.address)
    if start:
        trace_run(member, start)
    return status


@native
def _run(worker: Worker, member: Member) -> None:
    launch, plan = member.launch, member.launch.plan
    member.waiter = worker.waiter
    worker.waiter.stop = launch.verdict.address
    worker.waiter.spins = plan.spins
    worker.waiter.crowding = plan.crowding
    open_heap(member.heap, Account(plan.results.accounts[member.position]), plan.client.mailbox)
    may_start = plan.transport.address == 0 or call(plan.transport.enter, member.address) != 0
    may_start = may_start and _await_inputs(member) and check_arguments(member)
    if may_start and _prepare_arguments(member):
        status = _call_entry(member)
        if status == 0:
            # One that has only caught the abort must not be blamed for returning early.
            if plan.on_return != 0 and not is_aborted(launch):
                call(plan.on_return, member.address)
        elif fault(member, RAISED, status, 0, 0, 0):
            # The exception may point into this member's memory, which the next launch may need.
            wait_plainly(launch.event.failure.explained, 1, FOREVER)
        else:
            raised.discard(member.exception[0])
    if plan.on_failure != 0 and is_aborted(launch):
        wait_plainly(launch.event.state, FAILING, FOREVER)  # the next launch must not overtake it
    _depart(member)


@CORE.blocking
def serve(worker: Worker) -> None:
    """Run until `dismiss`. An idle worker does not spin, as the host may need its core."""
    while True:
        worker.waiter.stop = worker.stopping.address
        if wait_slowly(worker.waiter, worker.inbox, 1, FOREVER) != REACHED:
            return
        member = Member(take_all(worker.inbox))
        while member.address:
            following = member.next
            _run(worker, member)
            member = following


@CORE.function
def dismiss(worker: Worker) -> None:
    store_release(worker.stopping, 1)
    fence_seq_cst()
    interrupt(worker.waiter)
