"""Signed division with NumPy's answers. numba's traps for the least integer over -1."""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing.templates import Signature

from minirt.native.language.operators import floored_divmod, truncated_divmod


def _loop(divide: Callable[..., Sequence[ir.Value]], part: int | None) -> object:
    def loop(
        context: BaseContext, builder: ir.IRBuilder, sig: Signature, args: list[ir.Value]
    ) -> ir.Value:
        both = divide(builder, *args)
        return context.make_tuple(builder, sig.return_type, both) if part is None else both[part]

    return loop


SIGNED_LOOPS = {
    np.floor_divide: _loop(floored_divmod, 0),
    np.remainder: _loop(floored_divmod, 1),
    np.divmod: _loop(floored_divmod, None),
    np.fmod: _loop(truncated_divmod, 1),  # numba's takes the operands for unsigned
}


def scalar_divmod(
    context: BaseContext,
    builder: ir.IRBuilder,
    kind: types.Integer,
    x: ir.Value,
    y: ir.Value,
) -> tuple[ir.Value, ir.Value]:
    return floored_divmod(builder, x, y)
