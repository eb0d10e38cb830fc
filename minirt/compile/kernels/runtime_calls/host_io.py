"""The typing of the functions with which a kernel talks to the host."""

from minirt.collectives.host_api import infeed, outfeed, recv, send
from minirt.compile.kernels.arguments import READ_ONLY_ADVICE, Argument, CallTypeError
from minirt.compile.kernels.runtime_calls.call import OperandSpec, RuntimeCall
from minirt.compile.kernels.runtime_calls.registry import typing_rule
from minirt.devices.host_io import host_io_native as host_io


def _single(value: Argument) -> Argument:
    if value.is_tuple:
        raise CallTypeError(f"{value.name} is a tuple. Make one call for each of its items")
    value.value_type()
    return value


def _items(value: Argument) -> list[Argument]:
    items = value.items() if value.is_tuple else [value]
    if not items:
        raise CallTypeError(f"{value.name} is an empty tuple")
    return [_single(item) for item in items]


def _filled(out: Argument) -> OperandSpec:
    if not out.is_array:
        raise CallTypeError(
            f"{out.name} must be an array, but it is {out.kind}. For one number, use np.empty(())"
        )
    if not out.value_type().writable:
        raise CallTypeError(f"{out.name} is read-only. {READ_ONLY_ADVICE}")
    return OperandSpec(out, out)


@typing_rule(infeed)
def _infeed(out: Argument) -> RuntimeCall:
    operands = tuple(map(_filled, _items(out)))
    return RuntimeCall(host_io.infeed, operands, [], operands if out.is_tuple else operands[0])


@typing_rule(outfeed)
def _outfeed(x: Argument) -> RuntimeCall:
    return RuntimeCall(
        host_io.outfeed, [OperandSpec(item) for item in _items(x)], [int(x.is_tuple)]
    )


@typing_rule(send)
def _send(x: Argument, channel: Argument) -> RuntimeCall:
    return RuntimeCall(host_io.send, [OperandSpec(_single(x))], [channel.integer()])


@typing_rule(recv)
def _recv(out: Argument, channel: Argument) -> RuntimeCall:
    operand = _filled(_single(out))
    return RuntimeCall(host_io.recv, [operand], [channel.integer()], operand)
