"""The typing of `clock`, `sleep` and `mark`."""

import numpy as np

from minirt.collectives.reduce_ops_native import converter
from minirt.compile.kernels.arguments import Argument, CallTypeError, IntegerTable
from minirt.compile.kernels.runtime_calls.call import AllocatedResult, OperandSpec, RuntimeCall
from minirt.compile.kernels.runtime_calls.registry import typing_rule
from minirt.devices.execution import timing_native
from minirt.devices.execution.timing import clock, mark, sleep
from minirt.native.language.structs import WORD, round_up


@typing_rule(clock)
def _clock() -> RuntimeCall:
    seconds = OperandSpec(None, AllocatedResult(np.dtype(np.float64), 0, is_array=False))
    return RuntimeCall(timing_native.clock, [seconds], [], seconds)


@typing_rule(sleep)
def _sleep(seconds: Argument) -> RuntimeCall:
    is_scalar = not seconds.is_tuple and seconds.value_type().ndim == 0
    if not is_scalar or seconds.value_type().dtype.kind not in "iuf":
        raise CallTypeError(f"seconds must be a real number, but it is {seconds.kind}")
    convert = converter(seconds.value_type().dtype, np.dtype(np.float64))
    return RuntimeCall(timing_native.sleep, [OperandSpec(seconds, convert=convert)], [])


@typing_rule(mark, constants=["name"])
def _mark(name: Argument) -> RuntimeCall:
    if not isinstance(text := name.constant(), str):
        raise CallTypeError(f"name must be a string, but it is {text!r}")
    encoded = text.replace("\0", " ").encode(errors="replace")
    words = np.frombuffer(encoded.ljust(round_up(len(encoded) + 1, WORD), b"\0"), np.int64)
    return RuntimeCall(timing_native.mark, [], [IntegerTable(words, 1)])
