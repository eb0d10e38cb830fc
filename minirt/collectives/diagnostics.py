"""What a launch's communicators say about a fault, or about a wait that goes on."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence

from minirt.collectives.communicator_native import (
    EVERYONE,
    MAILBOX_COUNT,
    GroupState,
    Member,
    SharedHeader,
)
from minirt.collectives.completion_native import RETURNED
from minirt.collectives.descriptions import (
    Lag,
    LastCall,
    describe_call,
    describe_receive,
    disagreement,
    early_return,
    lag_in,
    never_answered,
)
from minirt.collectives.groups.resolve import Group
from minirt.collectives.ops import ANY, ARGUMENT_ERRORS, BAD_ARGUMENT, COLLECTIVES
from minirt.collectives.transport.inbox_native import Inbox
from minirt.core.dtypes import KERNEL_DTYPES
from minirt.devices.execution.launch_native import Launch
from minirt.devices.execution.loaded_program import Stall
from minirt.devices.memory.storage_native import Failure
from minirt.errors import CollectiveMismatchError, Error
from minirt.native.language.structs import Atomic
from minirt.native.threads.wait_native import peek


@dataclasses.dataclass(frozen=True)
class Communicator:
    """One group of a loaded program."""

    offset: int
    """Of its `GroupState`, in a launch's shared memory."""
    positions: Group
    local_ranks: tuple[int, ...]
    """The ranks of its members in this process."""
    name: str

    def members(self, launch: Launch) -> dict[int, Member]:
        """The local ones, by rank."""
        first = GroupState(launch.shared + self.offset).members
        return {rank: first[index] for index, rank in enumerate(self.local_ranks)}


def explain(failure: Failure, communicators: Sequence[Communicator], ids: Sequence[int]) -> Error:
    """The error for a fault that a collective found."""
    first, *numbers = failure.details.read(4)
    if failure.kind >= BAD_ARGUMENT:
        error = ARGUMENT_ERRORS[failure.kind - BAD_ARGUMENT]
        text = error.text.format(
            *numbers,
            dtype=[KERNEL_DTYPES[number % len(KERNEL_DTYPES)] for number in numbers],
            device=[ids[number % len(ids)] for number in numbers],
        )
        return error.kind(f"{COLLECTIVES[first].name} on device {ids[failure.position]}: {text}.")
    launch = Launch(failure.launch)
    before = (found for found in communicators if launch.shared + found.offset <= first)
    group = GroupInLaunch(max(before, key=lambda found: found.offset), communicators, launch, ids)
    return group.explain_mismatch(first, numbers[0])


def long_wait_of(member: Member) -> int | None:
    """The number of the call that the member has waited long in, if it still has to."""
    wait = member.long_wait
    signal, call = wait.signal.value, wait.call
    if not signal:
        return None
    if call > 0:
        return call if peek(Atomic(signal)) < wait.target else None
    # The signal is in a message, which may have been freed. The queue's tail tells as much.
    task = member.task
    inbox = Inbox(task.launch.shared + SharedHeader.SIZE)[task.local_index]
    is_empty = (inbox.tail.value or inbox.first.address) == signal
    return call if is_empty and (wait.signal.value, wait.call) == (signal, call) else None


class GroupInLaunch:
    """A look at one communicator, whose members may be running meanwhile."""

    def __init__(
        self,
        communicator: Communicator,
        communicators: Sequence[Communicator],
        launch: Launch,
        ids: Sequence[int],
    ) -> None:
        self._communicators, self._launch = communicators, launch
        self._name, self._positions = communicator.name, communicator.positions
        self._members = communicator.members(launch)
        self._ids = ids
        self._absent: dict[int, frozenset[int]] = {}
        self._running: frozenset[int] | None = None

    def _device(self, rank: int) -> str:
        return str(self._ids[self._positions[rank]])

    def _has_returned(self, rank: int) -> bool:
        return rank in self._members and self._members[rank].published.value == RETURNED

    def explain_mismatch(self, address: int, peer_address: int) -> Error:
        """For the member that noticed, and for its peer, or 0 if some member has returned."""
        ranks = {member.address: rank for rank, member in self._members.items()}
        own, member = ranks[address], Member(address)
        other = ranks[peer_address] if peer_address else self._first_to_return(member)
        is_behind = self._members[other].calls < member.calls
        if self._has_returned(other) and is_behind and not self._has_returned(own):
            what = describe_call(LastCall.of(member), self._name)
            return early_return(self._device(other), self._device(own), what, self._lags([other]))
        return self._disagreement(own, other)

    def _lags(self, ranks: Iterable[int]) -> list[Lag]:
        """In any group, of the devices of those of these members that have returned."""
        returned, lags = {self._device(rank) for rank in ranks if self._has_returned(rank)}, []
        for group in self._communicators:
            calls = {
                str(self._ids[group.positions[rank]]): LastCall(each.calls, permutes=each.permutes)
                for rank, each in group.members(self._launch).items()
            }
            lags += lag_in(group.name, calls, returned)
        return lags

    def _first_to_return(self, waiting: Member) -> int:
        """Others may have returned since, by catching the abort."""
        members = self._members
        return min(
            filter(self._has_returned, members),
            key=lambda rank: (members[rank].last_rendezvous >= waiting.calls, members[rank].calls),
        )

    def _disagreement(self, *ranks: int) -> CollectiveMismatchError:
        sides = [(self._device(rank), LastCall.of(self._members[rank])) for rank in sorted(ranks)]
        return disagreement(self._name, sides)

    def stalls(self) -> Iterator[Stall]:
        texts: dict[int, str] = {}
        for rank, member in self._members.items():
            call = long_wait_of(member)
            if call is None:
                continue
            signal = member.long_wait.signal.value
            if call < 0:
                blockers, text = self._possible_senders(member), describe_receive(member)
            else:
                blockers = self._blockers(rank, member, call)
                if (signature := member.signature) not in texts:
                    texts[signature] = LastCall.of(member).text
                text = texts[signature]
            position, source = self._positions[rank], member.long_wait.awaited
            # Whoever was seen to have returned sent its messages before this second look.
            if long_wait_of(member) != call:
                continue
            what = f"{text} over {self._name}"
            if call < 0 and blockers <= {position}:
                raise self._unanswered(rank, source, what)
            if blockers:
                since = member.long_wait.since
                yield Stall(position, (signal, call), what, blockers, since, needs_all=call > 0)

    def _unanswered(self, rank: int, source: int, what: str) -> Error:
        if source == ANY:
            return never_answered(self._device(rank), what, None, self._lags(self._members))
        return never_answered(self._device(rank), what, self._device(source), self._lags([source]))

    def _possible_senders(self, member: Member) -> frozenset[int]:
        source = member.long_wait.awaited
        if source != ANY:
            return frozenset(() if self._has_returned(source) else [self._positions[source]])
        if self._running is None:
            self._running = frozenset(
                at for rank, at in enumerate(self._positions) if not self._has_returned(rank)
            )
        return self._running

    def _blockers(self, rank: int, member: Member, call: int) -> frozenset[int]:
        """Raises if the member waits for a peer that made another kind of call."""
        # Not `member.mailbox`, which is the next call's if the wait has ended meanwhile.
        awaited, mailbox = member.long_wait.awaited, _mailbox_of(member, call)
        blockers: frozenset[int] = frozenset()
        if mailbox is not None and member.last_rendezvous == call:
            if call not in self._absent:
                self._absent[call] = self._not_arrived(rank, mailbox, call)
            blockers = self._absent[call]
        if awaited == EVERYONE:
            return blockers
        if awaited in self._members:
            # A call has the same mailbox on all members. Nothing wakes a sleeper when its peer
            # fills another one, and in a large group that peer does not look at the sleeper.
            used = {mailbox, _mailbox_of(self._members[awaited], call)}
            if len(used - {None}) > 1:
                raise self._disagreement(rank, awaited)
        return blockers or frozenset([self._positions[awaited]])

    def _not_arrived(self, waiter: int, mailbox: int, call: int) -> frozenset[int]:
        """If all local members have, it is not known here which of the others have not."""
        members = self._members
        # First, as a member fills its mailbox before it says that it has published.
        passed = {rank for rank in members if call <= members[rank].published.value < RETURNED}
        late = [rank for rank in members if peek(members[rank].mailboxes[mailbox].call) < call]
        if others := passed.intersection(late):
            raise self._disagreement(waiter, min(others))
        remote = (rank for rank in range(len(self._positions)) if rank not in members)
        return frozenset(self._positions[rank] for rank in late or remote)


def _mailbox_of(member: Member, call: int) -> int | None:
    indices = range(MAILBOX_COUNT)
    return next((index for index in indices if peek(member.mailboxes[index].call) == call), None)
