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
        if details[1]:
            rank = (details[1] - seats.address) // Seat.SIZE
        else:
            rank = next(r for r in range(seat.size) if seats[r].published.value == RETURNED)
        peer, other = seats[rank], self._device_ids[table.members[rank]]
        if peer.published.value == RETURNED and peer.calls < seat.calls:
            return DeadlockError(
                f"Device {other} returned while device {device} waits for it in "
                f"{describe_call(seat)}, call {seat.calls} over {table.name}. Every member of a "
                "group must make the same calls: look for an early return, or a loop whose length "
                "differs between devices."
            )
        sides = sorted([(device, seat), (other, peer)], key=lambda side: side[0])
        lines = "".join(
            f"\n  device {who}, call {at.calls}: {describe_call(at)}" for who, at in sides
        )
        return CollectiveMismatchError(
            f"The members of {table.name} disagree on a collective:{lines}\nEvery member of a "
            "group must make the same calls in the same order, with matching dtypes and shapes."
        )

    def stalls(self, launch: Launch) -> Iterator[Stall]:
        """The members that have been waiting for a while, and still have to."""
        for table in self._tables.values():
            seats = table.seats(launch)
            absent: dict[int, frozenset[int]] = {}
            for rank, position in enumerate(table.members):
                seat = seats[rank]
                signal = seat.stalled_signal.value
                if not signal:
                    continue
                call, awaited = seat.stalled_call, seat.stalled_for
                is_meeting = seat.slot < 2 and seat.last_meeting == call
                if is_meeting and call not in absent:
                    slots = (seats[r].slots[seat.slot] for r in range(len(table.members)))
                    pairs = zip(table.members, slots, strict=True)
                    absent[call] = frozenset(
                        member for member, slot in pairs if peek(slot.call) < call
                    )
                blockers = absent[call] if is_meeting else frozenset()
                if not blockers and awaited != EVERYONE:
                    blockers = frozenset([table.members[awaited]])
                if blockers and peek(Atomic(signal)) < seat.stalled_target:
                    what = f"{describe_call(seat)} over {table.name}"
                    yield Stall(position, (signal, call), what, blockers, seat.stalled_since)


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
