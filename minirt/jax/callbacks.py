"""JAX's Python callbacks, over the runtime's `send` and `recv`.

Each call in the program has a channel. A device sends the operands there, and then receives the
results. Its first `recv` runs the function, and a call without results receives a flag instead.
"""

import collections
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minirt.compile import ir
from minirt.compile.library.ffi import calls as ffi
from minirt.compile.stablehlo import CustomCall
from minirt.core.dtypes import KERNEL_DTYPES
from minirt.devices.execution.launcher import Callbacks
from minirt.errors import FailedPreconditionError
from minirt.native.handles import python_object_at
from minirt.native.language.structs import U32, Arena, Struct, Words

_ON_BUFFERS = "xla_buffer_python_cpu_callback"
TARGETS = ("xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback", _ON_BUFFERS)


def _sent_as(dtype: ir.DType) -> ir.DType:
    return dtype if dtype in KERNEL_DTYPES else np.dtype(f"u{dtype.itemsize}")


class _HostCallbacks(Struct):
    """The user data of each launch by jaxlib: the program's Python functions."""

    functions: Words
    count: U32


@dataclasses.dataclass(frozen=True)
class _Call:
    index: int
    operand_dtypes: Sequence[ir.DType]
    result_types: Sequence[ir.Type]
    on_buffers: ffi.Call | None
    """For a `buffer_callback`, whose arguments only jaxlib's handler can make."""


class ProgramCallbacks:
    """The callbacks of one program, by channel."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []

    def emit(self, b: ir.Builder, call: CustomCall) -> list[ir.Value]:
        channel, results = len(self.calls), call.result_types
        dtypes = [x.dtype for x in call.operands]
        on_buffers = call.as_ffi_call() if call.target == _ON_BUFFERS else None
        self.calls.append(_Call(call.attributes["index"], dtypes, results, on_buffers))
        for x in call.operands:
            b.send(b.bitcast_convert(x, _sent_as(x.dtype)), channel)
        if not results:
            b.recv(ir.Type(ir.BOOL), channel)
        return [
            b.bitcast_convert(b.recv(ir.Type(_sent_as(dtype), shape), channel), dtype)
            for dtype, shape in results
        ]

    def for_launch(self, devices: Sequence[object], user_data: int) -> Callbacks:
        given = _HostCallbacks(user_data)
        addresses = given.functions.read(given.count) if user_data else ()
        exchange = _Exchange(list(map(python_object_at, addresses)))
        receivers = {
            channel: functools.partial(exchange.give_result, call)
            for channel, call in enumerate(self.calls)
        }
        return Callbacks(dict.fromkeys(receivers, exchange.take_operand), receivers, devices)


class _Exchange:
    """The values on their way, by device. A device is in one call at a time."""

    def __init__(self, functions: Sequence[Callable[..., Sequence[Any]]]) -> None:
        self._functions = functions
        self._operands: dict[object, list[np.ndarray]] = collections.defaultdict(list)
        self._results: dict[object, list[np.ndarray]] = {}

    def take_operand(self, device: object, value: np.ndarray) -> None:
        self._operands[device].append(value)

    def give_result(self, call: _Call, device: object) -> np.ndarray:
        if call.index >= len(self._functions):
            raise FailedPreconditionError(
                "The program has Python callbacks, which cannot be serialized. Compile it from "
                "its function in this process."
            )
        if not self._results.get(device):
            operands = zip(self._operands.pop(device, ()), call.operand_dtypes, strict=True)
            returned = self._run(call, [x.view(dtype) for x, dtype in operands])
            self._results[device] = [
                np.asarray(x).view(_sent_as(dtype))
                for x, (dtype, _) in zip(returned, call.result_types, strict=True)
            ]
        return self._results[device].pop(0) if call.result_types else np.array(True)

    def _run(self, call: _Call, operands: Sequence[np.ndarray]) -> Sequence[Any]:
        if call.on_buffers is None:
            return self._functions[call.index](*operands)
        arena = Arena()
        user_data = _HostCallbacks(arena.allocate(_HostCallbacks.SIZE))
        user_data.functions = arena.words(map(id, self._functions))
        user_data.count = len(self._functions)
        return ffi.call_from_host(call.on_buffers, operands, call.result_types, user_data.address)
