"""What becomes of a launch's communicators when a kernel returns, and when the last one has."""

from minirt.collectives.communicator_native import (
    MAILBOX_COUNT,
    SharedHeader,
    group_of,
    note_leftover,
    rank_entry,
    rank_table,
    report_leftover,
)
from minirt.collectives.ops import MISMATCH
from minirt.collectives.transport.inbox_native import close_inbox
from minirt.collectives.transport.shared_memory_native import counts_arrivals
from minirt.devices.execution.launch_native import Launch, Task, is_aborted
from minirt.native.language.functions import CORE, exported, native
from minirt.native.language.intrinsics import (
    fence_seq_cst,
    load_acquire,
    load_relaxed,
    store_release,
)
from minirt.native.threads.wait_native import FOREVER, wake_sleepers

RETURNED = FOREVER
"""What a member publishes when its kernel returns."""


@CORE.function
def mark_returned(task: Task) -> None:
    """Whoever waits for this task in a collective, now or later, will find that it never comes."""
    store_release(task.has_returned, 1)
    fence_seq_cst()  # pairs with the one in `mark_returned_again`
    for key_index in range(load_acquire(rank_table(task.launch).key_count)):
        entry = rank_entry(task, key_index)
        group = group_of(task.launch, entry)
        member = group.members[entry.local_rank]
        store_release(member.published, RETURNED)
        if counts_arrivals(entry.size, entry.span):
            store_release(group.has_returned_member, 1)
        fence_seq_cst()  # pairs with the one that a waiter makes before it sleeps
        for index in range(MAILBOX_COUNT):
            wake_sleepers(member.mailboxes[index].call)
        if counts_arrivals(entry.size, entry.span):
            wake_sleepers(group.released)


@exported
def mark_returned_again(launch: Launch) -> None:
    """For the tasks that returned before a group key was added to the running launch."""
    fence_seq_cst()
    for index in range(launch.plan.local_count):
        if load_acquire(launch.tasks[index].has_returned):
            mark_returned(launch.tasks[index])


@native
def _check_permutes(task: Task) -> None:
    """Nobody waits for a member that `perm` leaves out, so only this shows that it never called."""
    for key_index in range(load_acquire(rank_table(task.launch).key_count)):
        entry = rank_entry(task, key_index)
        first = group_of(task.launch, entry).members
        if first[entry.local_rank].permutes != first.permutes:
            note_leftover(task, MISMATCH, first[entry.local_rank].address, first.address, 0)


@CORE.function
def finish_communicators(launch: Launch) -> None:
    """Run by the last local task, whether or not the launch has failed."""
    header, count = SharedHeader(launch.shared), launch.plan.local_count
    # First, as a member that has left out a ppermute may have left out a receive for that reason.
    if load_relaxed(header.has_permutes) != 0 and not is_aborted(launch):
        for index in range(count):
            _check_permutes(launch.tasks[index])
    if load_relaxed(header.has_messages):
        for index in range(count):
            close_inbox(launch.tasks[index])
    # In a job that is left to the epilogue, as the cause may show first in another process.
    if launch.plan.transport.address == 0:
        report_leftover(launch)
