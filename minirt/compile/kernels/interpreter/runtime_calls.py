"""A runtime call made from Python, by the same typing rule as in compiled code."""

import ctypes
import functools
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from numba import typeof

from minirt.compile.kernels.arguments import Argument, CallTypeError, Constant, IntegerTable, frozen
from minirt.compile.kernels.runtime_calls.call import (
    AllocatedResult,
    GroupKey,
    OperandSpec,
    RuntimeCall,
)
from minirt.compile.kernels.runtime_calls.joint_ops import JointOp
from minirt.compile.kernels.runtime_calls.registry import RUNTIME_FUNCTIONS
from minirt.core.dtypes import KERNEL_DTYPES
from minirt.core.tree_util import leaves, normalize, restore
from minirt.devices.execution.python_context import LaunchAbortedError
from minirt.devices.memory.allocator_native import Allocation, free_tracked
from minirt.errors import ArgumentTypeError
from minirt.native.language.structs import Arena
from minirt.native.operand_native import Convert, Operand, ReduceOp
from minirt.native.strided import as_numpy, fill_dimensions, fill_view, new_view


class Device(Protocol):
    """What a call needs of the device that makes it."""

    def group_key_index(self, text: str) -> int: ...
    def fail(self, error: BaseException) -> None: ...


def call(context: Device, function: Callable[..., object], given: Mapping[str, object]) -> Any:
    """`given` has a value for each parameter."""
    name, kind = function.__name__, RUNTIME_FUNCTIONS[function]
    values = [
        _as_constant(given[key]) if key in kind.constants else normalize(given[key])
        for key in kind.parameters.parameters
    ]
    try:
        call = kind.call_for(map(typeof, values))
    except (CallTypeError, ValueError, NotImplementedError) as error:  # also from `typeof`
        raise ArgumentTypeError(f"{name}: {str(error).rstrip('.')}.") from None
    return _Call(context, values).make(call)


def _as_constant(value: object) -> Constant | None:
    return None if value is None else Constant(frozen(value))


class _Call:
    def __init__(self, context: Device, values: list[Any]) -> None:
        self._context, self._values = context, values
        self._arena = Arena()
        self._held: list[np.ndarray] = []

    def make(self, call: RuntimeCall) -> object:
        first = Operand(self._arena.allocate(Operand.SIZE * len(call.operands)))
        operands = {spec: first[index] for index, spec in enumerate(call.operands)}
        for spec, operand in operands.items():
            self._describe(spec, operand)
        words = [first.address, len(operands), *map(self._word, call.words)]
        without_gil = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * len(words))
        if not without_gil(call.function.address)(*words):
            raise LaunchAbortedError
        results = (self._result(spec, operands[spec]) for spec in leaves(call.result))
        return restore(call.result, results)

    def _value(self, argument: Argument) -> Any:
        return functools.reduce(tuple.__getitem__, argument.path, tuple(self._values))

    def _hold(self, array: np.ndarray) -> np.ndarray:
        self._held.append(array)
        return array

    def _describe(self, spec: OperandSpec, operand: Operand) -> None:
        if spec.source is not None:
            dtype = spec.source.value_type().dtype
            source = self._hold(np.asarray(self._value(spec.source), dtype))
            fill_view(operand.source, source, self._arena)
            operand.dtype = KERNEL_DTYPES.index(dtype)
        target, operand.has_target = spec.target, 1
        if isinstance(target, Argument):
            fill_view(operand.target, self._value(target), self._arena)
        elif target is not None and target.is_array:
            operand.has_target, operand.target.itemsize = 0, target.dtype.itemsize
            fill_dimensions(operand.target, [0] * target.ndim, [0] * target.ndim, self._arena)
        elif target is not None:
            fill_view(operand.target, self._hold(np.empty((), target.dtype)), self._arena)
        if isinstance(spec.reduce_op, JointOp):
            self._combine = spec.reduce_op.callback(self._context.fail)
            operand.reduce_op = ReduceOp(self._combine.value or 0)
        else:
            operand.reduce_op = ReduceOp(spec.reduce_op.address if spec.reduce_op else 0)
        operand.convert = Convert(spec.convert.address if spec.convert else 0)

    def _word(self, word: int | Argument | GroupKey | IntegerTable) -> int:
        if isinstance(word, GroupKey):
            return self._context.group_key_index(word.text)
        if isinstance(word, IntegerTable):
            rows = self._value(word.rows) if isinstance(word.rows, Argument) else word.rows
            return new_view(self._hold(np.array(rows, np.int64, ndmin=1)), self._arena).address
        return int(self._value(word)) if isinstance(word, Argument) else word

    def _result(self, spec: OperandSpec, operand: Operand) -> object:
        if not isinstance(spec.target, AllocatedResult):
            assert spec.target is not None
            return self._value(spec.target)
        result = as_numpy(operand.target, spec.target.dtype).copy()
        if spec.target.is_array:
            free_tracked(Allocation(operand.target.owner))
            return result
        is_numpy = spec.source is not None and isinstance(self._value(spec.source), np.generic)
        return result[()] if is_numpy else result.item()
