"""BLAS and LAPACK routines that update windows of arrays in place, as blocked algorithms need."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from minirt.compile.ir.builder import Builder
from minirt.compile.ir.values import Length, Value

Argument: TypeAlias = bytes | int | tuple[int, int]
"""A constant, the number of an integer operand, or those of a window's array and offset."""


class Window(NamedTuple):
    """The address of an element of a dense array. Fortran reads the array's rows as columns."""

    array: Value
    offset: Length = 0


def call(
    b: Builder,
    routine: str,
    written: Sequence[Value],
    *arguments: str | float | Length | Window,
) -> tuple[Value, ...]:
    """The arrays `written` after the routine for the first one's dtype has run.

    Each letter of a string is an argument. A length becomes a 32-bit integer, and a float a number
    of that dtype. The caller promises that the routine stays within its windows.
    """
    dtype, operands = written[0].dtype, list(written)
    plan: list[Argument] = []

    def number_of(x: Length) -> int:
        if (value := b.size_value(x)) not in operands:
            operands.append(value)
        return operands.index(value)

    for x in arguments:
        if isinstance(x, Window):
            plan.append((number_of(x.array), number_of(x.offset)))
        elif isinstance(x, str):
            plan += (letter.encode() for letter in x)
        elif isinstance(x, float):
            plan.append(dtype.type(x).tobytes())
        else:
            plan.append(number_of(x))
    config = {"routine": routine, "arguments": tuple(plan)}
    attrs = {"target": "blas_windows", "config": config}
    return b.emit("custom_update", operands, [x.type for x in written], attrs)
