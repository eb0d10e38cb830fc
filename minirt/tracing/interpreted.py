"""Run a traced program in NumPy, on the devices' threads and with their collectives."""

import math
from collections.abc import Sequence

import numpy as np

from minirt.collectives import api
from minirt.compile import ir
from minirt.compile.ir.interpreter import interpret
from minirt.compile.kernels.interpreter.python_program import PythonProgram
from minirt.core.dtypes import AbstractValue
from minirt.devices.execution.launcher import PythonTask


class InterpretedFunction(PythonProgram):
    def __init__(self, function: ir.Function, device_count: int) -> None:
        ir.verify(function)
        super().__init__(
            function.name,
            ir.digest(function),
            len(function.parameters),
            tuple(AbstractValue(result.dtype, result.ndim) for result in function.results),
            spare_group_keys=sum(map(_group_keys_needed, function.walk())),
        )
        self._function, self._device_count = function, device_count

    def python_task(self) -> PythonTask:
        return PythonTask(self._run, [parameter.dtype for parameter in self._function.parameters])

    def _run(self, position: int, arguments: list[np.ndarray]) -> list[np.ndarray]:
        results = interpret(
            self._function,
            arguments,
            position=position,
            device_count=self._device_count,
            exchange=_exchange,
            call=_call,
        )
        return [np.array(result, order="C") for result in results]


def _group_keys_needed(op: ir.Op) -> int:
    if op.name == "call_kernel":
        return op.attrs["kernel"].program.spare_group_keys
    return op.name in ir.COLLECTIVES


def _call(
    op: ir.Op, operands: Sequence[np.ndarray], types: Sequence[ir.Type], position: int
) -> Sequence[np.ndarray]:
    if op.name != "call_kernel":
        from minirt.compile.library import registry  # slow to import

        return registry.interpret_custom_call(op, operands, types, position)
    return op.attrs["kernel"](operands, types, position)


def _exchange(
    op: ir.Op, groups: ir.Groups, operands: Sequence[np.ndarray]
) -> list[list[np.ndarray]]:
    """Each member's operands."""
    by_operand = []
    for x in operands:
        shapes = api.all_gather(np.array([1, *x.shape]), axis_index_groups=groups)[:, 1:]
        own = np.ascontiguousarray(x).reshape(-1).view(np.uint8)
        joined = api.all_gather(own, tiled=True, axis_index_groups=groups).view(x.dtype)
        pieces = np.split(joined, np.cumsum([math.prod(shape) for shape in shapes])[:-1])
        by_operand.append([*map(np.reshape, pieces, shapes)])
    return [list(own) for own in zip(*by_operand, strict=True)]
