"""Takes large constants out of a function, so that they are in neither its code nor its key."""

from collections.abc import Sequence

import numpy as np

from minirt.compile import ir
from minirt.compile.ir.constants import is_large, is_uniform
from minirt.compile.passes.rewriting import rewrite


def _is_lifted(op: ir.Op) -> bool:
    return (
        op.name == "constant" and is_large(op.attrs["value"]) and not is_uniform(op.attrs["value"])
    )


def lift_constants(function: ir.Function) -> tuple[ir.Function, list[np.ndarray]]:
    """The function with a numbered `buffer` in place of each large constant, and their arrays."""
    arrays: list[np.ndarray] = []

    def lift(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value] | None:
        if not _is_lifted(op):
            return None
        arrays.append(op.attrs["value"])
        return b.emit("buffer", [], [op.result.type], {"number": len(arrays) - 1})

    return (rewrite(function, lift) if any(map(_is_lifted, function.walk())) else function), arrays
