"""Calls and disagreements in words, for error messages."""

import dataclasses
import functools
from collections.abc import Container, Mapping, Sequence
from typing import NamedTuple

from minirt.collectives.communicator_native import FREE_LENGTH, LOG_WORDS, Member
from minirt.collectives.ops import ALL_REDUCE, ANY, COLLECTIVES, REDUCTIONS
from minirt.core.dtypes import KERNEL_DTYPES
from minirt.errors import CollectiveMismatchError, DeadlockError


class LastCall(NamedTuple):
    """A member's latest collective in one group. It may be making the next while this is read."""

    published: int = 0
    """Up to this call, the signature is complete."""
    number: int = 0
    signature: int = 0
    last_rendezvous: int = 0
    permutes: int = 0
    """How many of its calls so far were ppermutes."""
    log: tuple[int, ...] = ()

    @classmethod
    def of(cls, member: Member) -> "LastCall":
        """The fields are read in order, so `last_rendezvous` is no older than the signature."""
        call = member.published.value, member.calls, member.signature, member.last_rendezvous
        log = member.log
        return cls(*call, member.permutes, tuple(log.words.read(min(log.length, LOG_WORDS))))

    @property
    def text(self) -> str:
        return _describe_log(self.log)


@functools.lru_cache(maxsize=64)
def _describe_log(log: tuple[int, ...]) -> str:
    """The member may have been rewriting its log, or may have had to cut it short."""
    words = iter(log)
    operation = next(words, None)
    if operation is None:
        return "no collective"
    collective, settings = COLLECTIVES[operation], []
    for parameter, value in zip(collective.parameters, words, strict=False):
        if parameter == "op":
            op = REDUCTIONS[value % len(REDUCTIONS)]
            if op != "sum" or operation == ALL_REDUCE:
                settings.append(f"op={op!r}")
        elif parameter == "perm":
            settings.append(f"perm with hash {value & 0xFFFF:04x}")
        else:
            is_flag = parameter in ("tiled", "periodic")
            settings.append(f"{parameter}={bool(value) if is_flag else value}")
    operands = []
    for dtype, ndim in zip(words, words, strict=False):
        lengths = [length for _, length in zip(range(ndim), words, strict=False)]
        shape = ", ".join("any" if length == FREE_LENGTH else str(length) for length in lengths)
        operands.append(f"{KERNEL_DTYPES[dtype % len(KERNEL_DTYPES)]}[{shape}]")
    cut_short = ["..."] * (len(log) == LOG_WORDS)
    return f"{collective.name}({', '.join(operands + cut_short + settings)})"


def describe_receive(member: Member) -> str:
    """The call in which the member has waited long for a message."""
    source, tag = (
        "ANY" if n == ANY else n for n in (member.long_wait.awaited, member.long_wait.tag)
    )
    return f"{COLLECTIVES[member.operation].name}(source={source}, tag={tag})"


@dataclasses.dataclass(frozen=True)
class Lag:
    """A group in which a device has returned after fewer calls than another has made."""

    group: str
    returned: str
    own: LastCall
    leader: str
    ahead: LastCall


def lag_in(group: str, calls: Mapping[str, LastCall], returned: Container[str]) -> list[Lag]:
    """That of the `returned` device that is furthest behind, or none. `calls` is by device."""
    order = sorted(calls, key=lambda device: (calls[device].permutes, calls[device].number))
    last, first = next((device for device in order if device in returned), order[-1]), order[-1]
    is_behind = calls[last].number < calls[first].number
    return [Lag(group, last, calls[last], first, calls[first])] if is_behind else []


def _skipped_permute(lags: Sequence[Lag]) -> str:
    """A further line, or none. Members that a ppermute does not hold up go on to later calls."""
    for lag in lags:
        if lag.own.permutes < lag.ahead.permutes:
            sides = (lag.returned, lag.own), (lag.leader, lag.ahead)
            return f"\n{_partial_permute(lag.group, sides)}"
    return ""


def early_return(returned: str, waiter: str, what: str, lags: Sequence[Lag]) -> DeadlockError:
    return DeadlockError(
        f"Device {returned} returned while device {waiter} waits for it in {what}. Every member of "
        "a group must make the same calls: look for an early return, or a loop whose length "
        f"differs between devices.{_skipped_permute(lags)}"
    )


def _partial_permute(group: str, sides: Sequence[tuple[str, LastCall]]) -> str:
    (first, ours), (second, theirs) = sides
    return (
        f"Only some members called ppermute over {group}: device {first} has called it "
        f"{ours.permutes} time(s), and device {second} {theirs.permutes}. Every member must, also "
        "one that perm leaves out. For a message between two members, use send_to and recv_from."
    )


def disagreement(group: str, sides: Sequence[tuple[str, LastCall]]) -> CollectiveMismatchError:
    """Each of the two sides is a device and its call."""
    lines = "".join(
        f"\n  device {device}, call {call.number}: {call.text}" for device, call in sides
    )
    advice = (
        "Every member of a group must make the same calls in the same order, with matching dtypes "
        "and shapes."
    )
    if len({call.permutes for _, call in sides}) > 1:
        advice = _partial_permute(group, sides)
    return CollectiveMismatchError(
        f"The members of {group} disagree on a collective:{lines}\n{advice}"
    )


def never_answered(
    waiter: str, receive: str, sender: str | None, lags: Sequence[Lag]
) -> DeadlockError:
    """`sender` is None if any member's message would do. `lags` are those of all that could."""
    if sender is not None and lags:
        return early_return(sender, waiter, receive, lags)
    reason = (
        "no other member is still running"
        if sender is None
        else "it is its own source"
        if sender == waiter
        else f"device {sender} has returned"
    )
    return DeadlockError(
        f"Device {waiter} waits in {receive}, which can never be answered: no such message was "
        f"sent, and {reason}. Give each receive a send_to with that target and tag."
        f"{_skipped_permute(lags)}"
    )
