"""The seats of a plan: where each group's lie in a launch, and what they say about a fault."""

import dataclasses
import reprlib
from collections.abc import Iterator, Mapping, Sequence

from minirt.collectives.labels import Group, describe_label, groups_of, outer_factors
from minirt.collectives.operations import (
    ALL_REDUCE,
    BAD_ARGUMENT,
    COMPLAINT_COUNT,
    COMPLAINTS,
    OPERATIONS,
    REDUCTIONS,
)
from minirt.collectives.rendezvous import EVERYONE, RETURNED, close_seats
from minirt.collectives.seats import FREE_LENGTH, LOG_WORDS, Route, Seat
from minirt.devices.cells import Failure
from minirt.devices.launch import Launch
from minirt.devices.plan import Stall
from minirt.errors import CollectiveMismatchError, DeadlockError, Error, InvalidArgumentError
from minirt.native.records import WORD, Atomic
from minirt.native.value_types import KERNEL_DTYPES
from minirt.native.waiting import peek

_SHORT = reprlib.Repr()
_SHORT.maxlist = 8


@dataclasses.dataclass(frozen=True)
class _Table:
    """The seats of one group."""

    offset: int
    members: Group
    name: str

    def seats(self, launch: Launch) -> Seat:
        return Seat(launch.shared + self.offset)


class Seating:
    """Labels that mean the same group share its seats, however each spells it."""

    def __init__(
        self, labels: Sequence[str], axes: Mapping[str, int], device_ids: Sequence[int]
    ) -> None:
        self._device_ids = device_ids
        self._tables: dict[Group, _Table] = {}
        self.shared_bytes = 0
        self.routes = [len(labels)]
        factors_at = 1 + len(labels) * len(device_ids) * Route.SIZE // WORD
        factors: list[int] = []
        for label in labels:
            places, cut = {}, factors_at + len(factors)
            for group in groups_of(label, axes):
                if group not in self._tables:
                    devices = _SHORT.repr([device_ids[position] for position in group])
                    name = f"{describe_label(label)} (devices {devices})"
                    self._tables[group] = _Table(self.shared_bytes, group, name)
                    self.shared_bytes += len(group) * Seat.SIZE
                for rank, position in enumerate(group):
                    places[position] = (self._tables[group].offset, rank, len(group), cut, 0)
            self.routes += [word for position in sorted(places) for word in places[position]]
            outer = outer_factors(label, axes)
            factors += [len(outer), *outer]
        self.routes += factors

    @property
    def on_return(self) -> int:
        return close_seats.address if self._tables else 0

    def explain(self, failure: Failure) -> Error:
        details, device = failure.details.read(4), self._device_ids[failure.position]
        if failure.kind == BAD_ARGUMENT:
            operation, complaint = divmod(details[0], COMPLAINT_COUNT)
            text = COMPLAINTS[complaint].format(*details[1:])
            return InvalidArgumentError(f"{OPERATIONS[operation][0]} on device {device}: {text}.")
        launch, seat = Launch(failure.launch), Seat(details[0])
        table = next(
            t for t in self._tables.values() if t.seats(launch).address == seat.group.address
        )
        seats = table.seats(launch)
        rank = (details[1] - seats.address) // Seat.SIZE if details[1] else _deserter(seats, seat)
        peer = seats[rank]
        if peer.published.value == RETURNED and peer.calls < seat.calls:
            return DeadlockError(
                f"Device {self._device_ids[table.members[rank]]} returned while device {device} "
                f"waits for it in {describe_call(seat)}, call {seat.calls} over {table.name}. "
                "Every member of a group must make the same calls: look for an early return, or a "
                "loop whose length differs between devices."
            )
        return self._mismatch(table, seats, seat.rank, rank)

    def _mismatch(self, table: _Table, seats: Seat, *ranks: int) -> CollectiveMismatchError:
        lines = "".join(
            f"\n  device {self._device_ids[table.members[rank]]}, call {seats[rank].calls}: "
            f"{describe_call(seats[rank])}"
            for rank in sorted(ranks)
        )
        return CollectiveMismatchError(
            f"The members of {table.name} disagree on a collective:{lines}\nEvery member of a "
            "group must make the same calls in the same order, with matching dtypes and shapes."
        )

    def stalls(self, launch: Launch) -> Iterator[Stall]:
        """The members that have been waiting for a while, and still have to.

        Raises `CollectiveMismatchError` if one waits for a peer that made another kind of call.
        """
        for table in self._tables.values():
            yield from self._stalls_at(table, table.seats(launch))

    def _stalls_at(self, table: _Table, seats: Seat) -> Iterator[Stall]:
        absent: dict[int, frozenset[int]] = {}
        texts: dict[int, str] = {}
        for rank, position in enumerate(table.members):
            seat = seats[rank]
            signal = seat.stalled_signal.value
            if not signal:
                continue
            call, awaited, slot = seat.stalled_call, seat.stalled_for, seat.slot
            blockers: frozenset[int] = frozenset()
            if slot < 2 and seat.last_meeting == call:
                if call not in absent:
                    absent[call] = frozenset(
                        member
                        for other, member in enumerate(table.members)
                        if peek(seats[other].slots[slot].call) < call
                    )
                blockers = absent[call]
            if awaited != EVERYONE:
                # A call has the same slot on all members. Nothing wakes a sleeper when its peer
                # fills another one, and in a large group that peer does not look at the sleeper.
                if len({_slot_of(seat, call), _slot_of(seats[awaited], call)} - {None}) > 1:
                    raise self._mismatch(table, seats, rank, awaited)
                blockers = blockers or frozenset([table.members[awaited]])
            if blockers and peek(Atomic(signal)) < seat.stalled_target:
                if (signature := seat.signature) not in texts:
                    texts[signature] = f"{describe_call(seat)} over {table.name}"
                yield Stall(
                    position, (signal, call), texts[signature], blockers, seat.stalled_since
                )


def _slot_of(seat: Seat, call: int) -> int | None:
    return next((index for index in range(4) if peek(seat.slots[index].call) == call), None)


def _deserter(seats: Seat, waiting: Seat) -> int:
    """The member of a large group that returned. Others may have since, by catching the abort."""
    returned = (rank for rank in range(waiting.size) if seats[rank].published.value == RETURNED)
    return min(
        returned,
        key=lambda rank: (seats[rank].last_meeting >= waiting.calls, seats[rank].calls),
    )


def describe_call(seat: Seat) -> str:
    """The call in the seat's log, which its owner may be rewriting, or may have cut short."""
    words = iter(seat.log.read(min(seat.log_length, LOG_WORDS)))
    operation = next(words, None)
    if operation is None:
        return "no collective"
    name, parameters = OPERATIONS[operation]
    settings = []
    for parameter, value in zip(parameters, words, strict=False):
        if operation == ALL_REDUCE:
            settings.append(f"op={REDUCTIONS[value % len(REDUCTIONS)]!r}")
        elif parameter == "perm":
            settings.append(f"perm with hash {value & 0xFFFF:04x}")
        else:
            settings.append(
                f"{parameter}={bool(value) if parameter in ('tiled', 'periodic') else value}"
            )
    operands = []
    for dtype, ndim in zip(words, words, strict=False):
        lengths = [length for _, length in zip(range(ndim), words, strict=False)]
        shape = ", ".join("any" if length == FREE_LENGTH else str(length) for length in lengths)
        operands.append(f"{KERNEL_DTYPES[dtype % len(KERNEL_DTYPES)]}[{shape}]")
    cut_short = ["..."] * (seat.log_length == LOG_WORDS)
    return f"{name}({', '.join(operands + cut_short + settings)})"
