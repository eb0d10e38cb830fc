"""The rendezvous of a group's members in one process: reserve, publish, wait, and leave.

A member fills a mailbox and then advances its signal (release); a peer that has seen the signal
(acquire) may read the mailbox and whatever it points to. Mailboxes alternate, and a member cannot
pass one rendezvous before everyone has left the previous one, so one for each call is enough.

Peers are named by their local ranks throughout.
"""

from minirt.collectives.communicator_native import (
    EVERYONE,
    MAILBOX_BYTES,
    NOBODY,
    GroupLocality,
    Mailbox,
    Member,
    peer_of,
)
from minirt.collectives.ops import MISMATCH
from minirt.collectives.recording_native import count_wait, end_call
from minirt.collectives.transport.limits import EAGER_LIMIT
from minirt.devices.execution.launch_native import Launch, allocate_scratch, fault, is_aborted
from minirt.devices.memory import host_messages_native as host_messages
from minirt.native.language.functions import CORE, native
from minirt.native.language.intrinsics import (
    exchange_acq_rel,
    fetch_add_acq_rel,
    fetch_add_relaxed,
    fetch_or_acq_rel,
    prefetch_for_write,
    store_relaxed,
    store_release,
)
from minirt.native.language.structs import CACHE_LINE, WORD, Atomic, Words
from minirt.native.threads.affinity_native import migrate_if_sharing_core
from minirt.native.threads.wait_native import (
    FOREVER,
    MILLISECOND,
    PEER_PASSED,
    REACHED,
    TIMED_OUT,
    advance,
    now,
    spin,
    value_of,
    wait_slowly,
    wait_unstoppably,
)

# Each has its own pair of mailboxes.
WHOLE_GROUP, NEIGHBOURS = 0, 1
# What `arrive` returns.
FAILED, RELEASED, LAST = range(3)

# Up to here members watch each other's mailboxes. Larger groups count arrivals, and the last to
# arrive checks all the signatures, so that a rendezvous costs O(size) in all. So do groups that
# span processes, in which the last local member talks to the other processes.
SMALL_GROUP = 8
_TEAM = 8

LONG_WAIT_NS = 20 * MILLISECOND


@CORE.function
def ask_for_watch(launch: Launch) -> None:
    if exchange_acq_rel(launch.is_watched, 1) == 0:
        fetch_add_relaxed(launch.references, 1)
        host_messages.post(launch.plan.client.host_queue, host_messages.STALLED, launch.address)


@native
def counts_arrivals(size: int, span: GroupLocality) -> bool:
    return size > SMALL_GROUP or span.address != 0


@CORE.function
def report_long_wait(member: Member, call: int, signal: Atomic, target: int, rank: int) -> None:
    """Show the wait to the watchdog, which looks for deadlocks and timeouts from Python."""
    wait = member.long_wait
    if wait.call != call:
        wait.call, wait.since = call, now() - LONG_WAIT_NS
    wait.awaited, wait.target = rank, target
    store_release(wait.signal, signal.address)
    ask_for_watch(member.task.launch)


@CORE.function
def wait_watched(member: Member, call: int, signal: Atomic, target: int, rank: int) -> int:
    """The slow part of any wait on a signal, with `wait_slowly`'s outcome."""
    waiter = member.task.waiter
    migrate_if_sharing_core(waiter)
    outcome = wait_slowly(waiter, signal, target, LONG_WAIT_NS)
    if outcome == TIMED_OUT:
        report_long_wait(member, call, signal, target, rank)
        outcome = wait_slowly(waiter, signal, target, FOREVER)
        store_release(member.long_wait.signal, 0)
    return outcome


@CORE.function
def _keep_waiting(member: Member, signal: Atomic, target: int, awaited: int) -> bool:
    waiter, peer, rank = member.task.waiter, Member(0), awaited
    if awaited == EVERYONE:
        waiter.peer_progress, waiter.peer_limit = member.group.has_returned_member.address, 1
    else:
        rank = member.span.ranks[awaited] if member.span.address else awaited
        if signal.address != peer_of(member, awaited).finished.address:
            # If the peer publishes this call or a later one in another mailbox, or returns, then
            # it will never fill this one.
            peer = peer_of(member, awaited)
            waiter.peer_progress, waiter.peer_limit = peer.published.address, target
    outcome = wait_watched(member, member.calls, signal, target, rank)
    waiter.peer_progress = 0
    if outcome == PEER_PASSED:
        fault(member.task, MISMATCH, member.address, peer.address, 0, 0)
    return outcome == REACHED


@native
def await_signal(member: Member, signal: Atomic, target: int, awaited: int) -> bool:
    """Wait for a signal that one peer, or EVERYONE, must act for. False if the launch failed."""
    start = now() if member.timing.started else 0
    waiter = member.task.waiter
    reached = spin(waiter, signal, target) or _keep_waiting(member, signal, target, awaited)
    if start:
        count_wait(member, start)
    return reached


@native
def mailbox_of(member: Member, peer: int) -> Mailbox:
    """The peer's mailbox for the current call."""
    return peer_of(member, peer).mailboxes[member.mailbox]


@native
def next_mailbox(member: Member, channel: int) -> None:
    member.channel_calls[channel] += 1
    member.mailbox = 2 * channel + (member.channel_calls[channel] & 1)


@native
def reserve(member: Member, nbytes: int) -> int:
    """Room for this call's message, or 0 after failing the launch."""
    mailbox, outgoing = member.mailboxes[member.mailbox], member.outgoing[member.mailbox]
    if nbytes <= MAILBOX_BYTES:
        body = mailbox.room
    else:
        if nbytes > outgoing.capacity:
            outgoing.capacity = max(nbytes, 2 * outgoing.capacity)
            outgoing.staging = allocate_scratch(member.task, outgoing.capacity)
        body = outgoing.staging
    mailbox.body = body
    member.message_bytes = nbytes
    return body


@native
def reclaim_lines(member: Member) -> None:
    """Start to take back the cache lines that the next message will need, from its last readers."""
    outgoing = member.outgoing[member.mailbox ^ 1]
    for offset in range(0, min(member.message_bytes, outgoing.capacity), CACHE_LINE):
        prefetch_for_write(outgoing.staging + offset)


@native
def publish(member: Member) -> None:
    mailbox = member.mailboxes[member.mailbox]
    mailbox.signature = member.signature
    advance(mailbox.call, member.calls)
    store_release(member.published, member.calls)


@native
def _agrees(member: Member, peer: int) -> bool:
    if mailbox_of(member, peer).signature == member.signature:
        return True
    fault(member.task, MISMATCH, member.address, peer_of(member, peer).address, 0, 0)
    return False


@native
def wait_for_peer(member: Member, peer: int) -> bool:
    """Wait until the peer has published the same call."""
    signal = mailbox_of(member, peer).call
    return await_signal(member, signal, member.calls, peer) and _agrees(member, peer)


@native
def _is_last_of(counter: Atomic, count: int) -> bool:
    """The counter's acquire-release chain shows the last what all the others wrote."""
    if fetch_add_acq_rel(counter, 1) + 1 < count:
        return False
    store_relaxed(counter, 0)  # nobody arrives again before the release
    return True


@native
def _is_last_to_arrive(member: Member) -> bool:
    """Neighbours count in teams first. As fibers they share a core, and so the counter's line."""
    first, count = member.local_rank & -_TEAM, member.local_count
    is_last_of_team = _is_last_of(peer_of(member, first).team_arrivals, min(_TEAM, count - first))
    return is_last_of_team and _is_last_of(member.group.arrivals, (count + _TEAM - 1) // _TEAM)


@native
def arrive(member: Member) -> int:
    """Publish, and wait for all local members. One that gets LAST must `release` the others."""
    publish(member)
    member.last_rendezvous = member.calls
    if not counts_arrivals(member.size, member.span):
        # Downwards: among fibers, that meets the last to publish early, and so saves switches.
        peer = member.rank
        for _ in range(member.size - 1):
            peer = (peer or member.size) - 1
            if not wait_for_peer(member, peer):
                return FAILED
        if member.task.waiter.fiber:  # all have done with our other mailbox: take its line back
            prefetch_for_write(member.mailboxes[member.mailbox ^ 1].address)
        return RELEASED
    if member.local_count == 1:
        return LAST
    group = member.group
    # The last to arrive has read our other mailbox. Take its line back while we wait.
    prefetch_for_write(member.mailboxes[member.mailbox ^ 1].address)
    if not _is_last_to_arrive(member):
        return RELEASED if await_signal(member, group.released, member.calls, EVERYONE) else FAILED
    for peer in range(member.local_count):
        if not _agrees(member, peer):
            return FAILED
    return LAST


@native
def last_arrivers_table(member: Member) -> Words:
    """A word for each local member, until `release`. Null after failing the launch."""
    group = member.group
    if group.sources.address == 0:
        group.sources = Words(allocate_scratch(member.task, WORD * member.local_count))
    return group.sources


@native
def release(member: Member) -> None:
    advance(member.group.released, member.calls)


@CORE.function
def rendezvous(member: Member) -> bool:
    """After this, all messages of the call may be read, until `leave`."""
    outcome = arrive(member)
    if outcome == LAST:
        release(member)
    return outcome != FAILED and not is_aborted(member.task.launch)


@native
def await_reader(member: Member, peer: int) -> None:
    """Wait until the peer no longer uses our arrays, even if the launch has failed."""
    finished = peer_of(member, peer).finished
    if not is_aborted(member.task.launch) and await_signal(member, finished, member.calls, peer):
        return
    # A peer that has published may be using our memory, and will finish soon. One that has not
    # will acquire this read-modify-write when it does, and so see the abort.
    if fetch_or_acq_rel(mailbox_of(member, peer).call, 0) >> 1 >= member.calls:
        wait_unstoppably(member.task.waiter, finished, member.calls)


@CORE.function
def leave(member: Member, succeeded: bool, reader: int) -> bool:
    """End a published call. If it was zero-copy, wait for the `reader`, or for EVERYONE."""
    advance(member.finished, member.calls)
    if not member.is_zero_copy:
        if member.message_bytes <= EAGER_LIMIT:
            reclaim_lines(member)
    elif reader != EVERYONE:
        await_reader(member, reader)
    else:
        for peer in range(member.local_count):
            if peer != member.local_rank:
                await_reader(member, peer)
    end_call(member)
    return succeeded and not is_aborted(member.task.launch)


@CORE.function
def next_neighbour_mailbox(member: Member, first: int, second: int) -> bool:
    """Take a mailbox for an exchange with two peers or NOBODY, once its last readers are done."""
    next_mailbox(member, NEIGHBOURS)
    old = member.outgoing[member.mailbox].readers
    previous = member.outgoing[member.mailbox ^ 1].readers
    old_call = value_of(member.mailboxes[member.mailbox].call)
    for index in range(2):
        reader = old[index]
        # Usually we have seen the reader publish a later call, which proves that it is done.
        has_moved_on = (
            member.last_rendezvous > old_call or reader == previous[0] or reader == previous[1]
        )
        if reader == 0 or has_moved_on:
            continue
        if not await_signal(member, peer_of(member, reader - 1).finished, old_call, reader - 1):
            return False
    old[0], old[1] = first + 1, second + 1
    return True


@native
def wait_for_partners(member: Member, first: int, second: int) -> bool:
    """After this, the messages of two peers or NOBODY may be read, until `leave`."""
    return (
        (first == NOBODY or wait_for_peer(member, first))
        and (second == NOBODY or wait_for_peer(member, second))
        and not is_aborted(member.task.launch)
    )
