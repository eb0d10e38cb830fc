"""The functions with which a running kernel talks to the host, and their typing."""

from typing import Any

from minirt.devices import packets
from minirt.native.read_only import READ_ONLY_ADVICE
from minirt.native.site_calls import call_from_python
from minirt.native.sites import (
    Argument,
    OperandPlan,
    Site,
    SiteError,
    planner_of,
)


def infeed(out: Any) -> Any:
    """Wait for the next `transfer_to_infeed` on this device, fill `out` with it, and return `out`.

    A tuple of arrays takes one value for each.
    """
    return call_from_python(infeed, locals())


def outfeed(x: Any) -> None:
    """Queue a copy of a scalar, an array or a flat tuple of them for `transfer_from_outfeed`."""
    return call_from_python(outfeed, locals())


def send(x: Any, channel: int) -> None:
    """Give a copy of a scalar or an array to the channel's send callback, and wait for it."""
    return call_from_python(send, locals())


def recv(out: Any, channel: int) -> Any:
    """Fill the array `out` from the channel's recv callback, and return `out`."""
    return call_from_python(recv, locals())


def _single(value: Argument) -> Argument:
    if value.is_tuple:
        raise SiteError(f"{value.name} is a tuple. Make one call for each of its items")
    value.value_type()
    return value


def _items(value: Argument) -> list[Argument]:
    items = value.items() if value.is_tuple else [value]
    if not items:
        raise SiteError(f"{value.name} is an empty tuple")
    return [_single(item) for item in items]


def _filled(out: Argument) -> OperandPlan:
    if not out.is_array:
        raise SiteError(
            f"{out.name} must be an array, but it is {out.kind}. For one number, use np.empty(())"
        )
    if not out.value_type().writable:
        raise SiteError(f"{out.name} is read-only. {READ_ONLY_ADVICE}")
    return OperandPlan(out, out)


@planner_of(infeed)
def _infeed(out: Argument) -> Site:
    operands = tuple(map(_filled, _items(out)))
    return Site(packets.infeed, operands, [], operands if out.is_tuple else operands[0])


@planner_of(outfeed)
def _outfeed(x: Argument) -> Site:
    return Site(packets.outfeed, [OperandPlan(item) for item in _items(x)], [int(x.is_tuple)])


@planner_of(send)
def _send(x: Argument, channel: Argument) -> Site:
    return Site(packets.send, [OperandPlan(_single(x))], [channel.integer()])


@planner_of(recv)
def _recv(out: Argument, channel: Argument) -> Site:
    operand = _filled(_single(out))
    return Site(packets.recv, [operand], [channel.integer()], operand)
