"""The algorithms that a group brings with it if it spans processes.

A collective checks and logs its arguments, and then hands a spanning group over to one of these.
They are reached through pointers so that a program of one process never compiles them.
"""

from minirt.collectives.communicator_native import Member
from minirt.collectives.transport.inbox_native import Payload
from minirt.native.language.functions import native
from minirt.native.language.structs import Atomic, Function, Struct
from minirt.native.operand_native import Operand
from minirt.native.strided_native import StridedArray

# The ways to divide an operand among the members.
WHOLE, EVENLY, BY_COUNTS = range(3)


class Division(Struct):
    """How a collective divides each operand into pieces, and joins the pieces that arrive."""

    kind: int
    split_axis: int
    concat_axis: int
    is_tiled: int
    counts: StridedArray


class Reduction(Function):
    def __call__(self, member: Member, operands: Operand, count: int) -> bool: ...


class Redistribution(Function):
    def __call__(
        self, member: Member, operands: Operand, count: int, division: Division
    ) -> bool: ...


class Broadcast(Function):
    def __call__(self, member: Member, operands: Operand, count: int, source: int) -> bool: ...


class Permute(Function):
    def __call__(
        self, member: Member, operands: Operand, count: int, source: int, target: int
    ) -> bool: ...


class HaloExchange(Function):
    def __call__(
        self,
        member: Member,
        operands: Operand,
        count: int,
        before: int,
        after: int,
        axis: int,
        width: int,
    ) -> bool: ...


class Send(Function):
    def __call__(self, member: Member, payload: Payload, target: int) -> bool: ...


class FreeDelivered(Function):
    def __call__(self, member: Member) -> None: ...


class Fetch(Function):
    def __call__(self, member: Member) -> Payload: ...


class AwaitMessage(Function):
    def __call__(
        self, member: Member, call: int, signal: Atomic, target: int, source: int
    ) -> None: ...


class SpanningAlgorithms(Struct):
    # These make the whole call, from the rendezvous to `leave`.
    all_reduce: Reduction
    exclusive_scan: Reduction
    reduce_scatter: Redistribution
    redistribute: Redistribution
    broadcast: Broadcast
    """With no operands, it is a barrier."""

    # These exchange with those of the two partners that are in other processes.
    permute: Permute
    halo_exchange: HaloExchange

    send: Send
    """It takes the payload over, also if it fails."""
    free_delivered: FreeDelivered
    fetch: Fetch
    """A message that has come for the member's device, in any group, or null."""
    await_message: AwaitMessage
    """It returns once there is something to fetch, the signal is reached, or the launch fails."""


@native
def spanning(member: Member) -> SpanningAlgorithms:
    return SpanningAlgorithms(member.span.algorithms)


@native
def divided(room: int, kind: int, split_axis: int, concat_axis: int, is_tiled: bool) -> Division:
    """Fill in a `Division` at the address `room`, but for its counts."""
    division = Division(room)
    division.kind, division.is_tiled = kind, is_tiled
    division.split_axis, division.concat_axis = split_axis, concat_axis
    return division
