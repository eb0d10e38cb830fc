"""`x[mask]` in a trace, where its length is not known. It is enough for `x[mask] += 1`.

Ufuncs work on all the elements, selected or not, and an assignment under the same mask keeps the
selected ones. Any other use needs the length, and is refused.
"""

import copy
from collections.abc import Sequence
from typing import Any, NoReturn

from minirt.arrays.array import Array
from minirt.tracing.diagnostics import data_dependent_shape_error
from minirt.tracing.trace import Tracer, lift


class Masked(Array):
    __slots__ = ("_error", "elements", "selected")

    def __init__(self, elements: Tracer, selected: Tracer) -> None:
        self._owner = None
        self.elements = copy.copy(elements)
        """All the elements, with the mask's dimensions as one."""
        self.selected = copy.copy(selected)
        """The mask as that dimension, and then a length of 1 for each that follows it."""
        self._error = data_dependent_shape_error("what a mask selects")

    def holding(self, elements: Tracer) -> "Masked":
        return Masked(elements, self.selected)

    def lined_up(self, operand: Any) -> Tracer:
        """`operand` as it combines with all the elements."""
        if isinstance(operand, Masked):
            if operand.selected.value is not self.selected.value:
                operand.refuse()
            return operand.elements
        x, rank = lift(operand), self.selected.ndim
        if x.ndim >= rank and x.shape[-rank] != 1:
            self.refuse()
        return x

    def refuse(self) -> NoReturn:
        raise self._error

    def __getattr__(self, name: str) -> NoReturn:
        """Reached when one of `Array`'s methods looks for the shape or the data."""
        if name.startswith("__"):
            raise AttributeError(name)
        self.refuse()

    def __repr__(self) -> str:
        return f"Traced({self.elements.dtype}, selected by a mask)"


def first_masked(operands: Sequence[Any]) -> Masked | None:
    return next((x for x in operands if isinstance(x, Masked)), None)
