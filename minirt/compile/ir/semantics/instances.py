"""What the interpreter's rules are given."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from minirt.compile.ir.values import Op
from minirt.errors import InternalError

Array: TypeAlias = np.ndarray
Body: TypeAlias = Callable[..., list[Array]]
"""A region of scalars, applied to arrays element by element."""


@dataclasses.dataclass(slots=True)
class Instance:
    """An operation that is about to run. Every length in `attrs` and `shapes` is a number."""

    op: Op
    operands: list[Array]
    attrs: Mapping[str, Any]
    shapes: list[tuple[int, ...]]
    bodies: list[Body]
    position: int = 0
    members: Mapping[int, Sequence[Array]] = dataclasses.field(default_factory=dict)
    """For a collective: the operands of the group's members by their positions in the launch, in
    the group's order."""

    def require(self, condition: bool, promise: str) -> None:
        """Check what compiled code takes on trust."""
        if not condition:
            raise InternalError(
                f"The operation {self.op.name} of shapes {[x.shape for x in self.operands]} with "
                f"{dict(self.attrs)} breaks its promise that {promise}."
            )


Rule: TypeAlias = Callable[[Instance], Array | Sequence[Array]]
