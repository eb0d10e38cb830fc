"""The trace of a user's function, which also notes what `jit` must do or watch on the host."""

import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minirt.arrays.array import Array
from minirt.compile import ir
from minirt.core.python_code import users_location, users_stack_level
from minirt.errors import InvalidArgumentError
from minirt.sharding.partition import Partition
from minirt.tracing.diagnostics import users_line
from minirt.tracing.trace import Destination, Source, Trace, Tracer

_OPERATIONS_BEFORE_HINT = 2_500
_MOST_OPERATIONS = 300_000
_MOST_ELEMENTS = 5_000


class _CountingBuilder(ir.Builder):
    """A Python loop is unrolled as it is traced, and a long one takes long to compile."""

    _operations = _elements = 0

    def emit(self, name: str, *args: Any, **kwargs: Any) -> tuple[ir.Value, ...]:
        self.location = users_location()
        results = super().emit(name, *args, **kwargs)
        self._operations += 1
        if name in ("slice", "update_slice") and (op := results[0].op):
            part = op.result if name == "slice" else op.operands[1]
            self._elements += set(part.shape) == {1} and "depth" not in kwargs  # not a length
        if self._elements > _MOST_ELEMENTS:
            raise InvalidArgumentError(_unrolled(f"{_MOST_ELEMENTS:,} uses of single elements"))
        if self._operations > _MOST_OPERATIONS:
            raise InvalidArgumentError(_unrolled(f"{_MOST_OPERATIONS:,} operations"))
        if self._operations == _OPERATIONS_BEFORE_HINT:
            message = _unrolled(f"{self._operations:,} operations")
            warnings.warn(message, stacklevel=users_stack_level())
        return results


def _unrolled(what: str) -> str:
    return (
        f"jit has traced {what}, which are slow to compile. It unrolls each Python loop, and is "
        f"now here:\n  {users_line()}\nUse minirt.fori_loop or minirt.scan for a loop over steps, "
        "and minirt.kernel for a loop over elements."
    )


class NumberStep(NamedTuple):
    """An operator on Python numbers, which each call applies to get one more operand."""

    operator: Callable[..., object]
    sources: Sequence[Source]
    outcome: type
    """The class of its result, or of its exception, in the call that was traced."""


class FunctionTrace(Trace):
    def __init__(self, name: str, target: Destination, *, is_eager: bool) -> None:
        super().__init__(name, target, is_eager=is_eager)
        self.builder = _CountingBuilder(name)
        self.steps: list[NumberStep] = []
        self.values: list[Any] = []
        """The operands of the call that is traced, and then the result of each step."""
        self.captured: dict[int, Array] = {}

    def operand(self, value: Any, index: int | None) -> Tracer:
        if index is None and isinstance(value, Array):
            self.captured[id(value)] = value
        return super().operand(value, index)

    def on_host(self, operator: Callable[..., object], sources: Sequence[Source]) -> Tracer:
        """Python's own result for numbers that the host has in every call."""
        value = _apply(operator, sources, self.values)
        self.steps.append(NumberStep(operator, sources, type(value)))
        self.values.append(value)
        if isinstance(value, Exception):
            raise value
        source = Source(value, len(self.values) - 1)
        return Tracer(source, Partition(self.mesh, (), ()), np.dtype(type(value)), weak=True)


def _apply(operator: Callable[..., object], sources: Sequence[Source], values: list[Any]) -> object:
    try:
        x, y = sources[0], sources[-1]
        first = x.value if x.index is None else values[x.index]
        if len(sources) == 1:
            return operator(first)
        return operator(first, y.value if y.index is None else values[y.index])
    except (ArithmeticError, ValueError) as error:
        return error


def replay(steps: Sequence[NumberStep], operands: list[Any]) -> Hashable:
    """Add the steps' results to `operands`, and return None.

    But `2 ** n` may be an int or a float, and `1 / n` may raise. If a step has another outcome than
    it had, the call needs another trace: add nothing, and return a key for that one.
    """
    count = len(operands)
    for operator, sources, outcome in steps:
        operands.append(value := _apply(operator, sources, operands))
        if type(value) is not outcome:
            surprise: Any = len(operands), type(value)
            del operands[count:]
            return surprise
    return None
