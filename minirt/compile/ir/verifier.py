"""Checks that a function is well formed."""

from minirt.compile.ir.checks import Violation, require
from minirt.compile.ir.dtypes import INDEX, kind
from minirt.compile.ir.operations import OPERATIONS
from minirt.compile.ir.values import Function, Region, Type, Value
from minirt.errors import CompileError


def verify(function: Function) -> None:
    """Raise `CompileError`, naming the operation and the rule that it breaks."""
    _region(function, set())


def _region(region: Region, visible: set[Value]) -> None:
    visible.update(region.parameters)
    for op in region.ops:
        try:
            require(visible.issuperset(op.operands), "an operand is not defined before it")
            for n in op.lengths():
                require(n in visible, "a length is not defined before it")
                require(n.type == Type(INDEX), "a length is not an int64 scalar")
            for result in op.results:
                require(kind(result.dtype) in "biufc", f"{result.dtype} is not supported")
                is_negative = any(isinstance(n, int) and n < 0 for n in result.shape)
                require(not is_negative, "a length is negative")
            require(op.name in OPERATIONS, "there is no such operation")
            OPERATIONS[op.name].verify(op)
        except Violation as violation:
            raise CompileError(
                f"The operation {op.name} of {list(op.operands)} with {dict(op.attrs)} is "
                f"malformed: {violation}."
            ) from None
        for inner in op.regions:
            _region(inner, visible)
        visible.update(op.results)
    if not visible.issuperset(region.results):
        raise CompileError("A region returns a value that is not defined in or around it.")
    visible.difference_update(region.parameters, *(op.results for op in region.ops))
