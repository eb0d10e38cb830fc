"""Signed division with NumPy's answers. numba's traps for the least integer over -1."""

from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.typing.templates import Signature


def _truncated_divmod(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    """C's `/` and `%`, with NumPy's answers where the CPU would trap: for `y` of 0 or -1."""
    zero, one = y.type(0), y.type(1)
    is_special = builder.icmp_unsigned("<=", builder.add(y, one), one)
    divisor = builder.select(is_special, one, y)
    quotient = builder.select(is_special, builder.mul(x, y), builder.sdiv(x, divisor))
    return quotient, builder.select(is_special, zero, builder.srem(x, divisor))


def _floored_divmod(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    quotient, remainder = _truncated_divmod(builder, x, y)
    signs_differ = builder.icmp_signed("<", builder.xor(remainder, y), y.type(0))
    rounds_down = builder.and_(signs_differ, builder.icmp_signed("!=", remainder, y.type(0)))
    return (
        builder.sub(quotient, builder.zext(rounds_down, y.type)),
        builder.select(rounds_down, builder.add(remainder, y), remainder),
    )


def _loop(divide: Callable[..., Sequence[ir.Value]], part: int | None) -> object:
    def loop(
        context: BaseContext, builder: ir.IRBuilder, sig: Signature, args: list[ir.Value]
    ) -> ir.Value:
        both = divide(builder, *args)
        return context.make_tuple(builder, sig.return_type, both) if part is None else both[part]

    return loop


SIGNED_LOOPS = {
    np.floor_divide: _loop(_floored_divmod, 0),
    np.remainder: _loop(_floored_divmod, 1),
    np.divmod: _loop(_floored_divmod, None),
    np.fmod: _loop(_truncated_divmod, 1),  # numba's takes the operands for unsigned
}


def scalar_divmod(
    context: BaseContext,
    builder: ir.IRBuilder,
    kind: types.Integer,
    x: ir.Value,
    y: ir.Value,
) -> tuple[ir.Value, ir.Value]:
    return _floored_divmod(builder, x, y)
