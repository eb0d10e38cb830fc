"""Integer division. No CPU divides vectors of integers, but floats give the same quotients."""

from llvmlite import ir as llvm

from minirt.compile.ir.target import target
from minirt.compile.llvm.registers import (
    DOUBLE,
    FLOAT,
    any_lane,
    either,
    element_of,
    filled,
    shaped_like,
    width_of,
)

_EXACT = 2**51
"""Below this, a rounded quotient of doubles never reaches the next integer."""


def divide(
    builder: llvm.IRBuilder, name: str, is_signed: bool, x: llvm.Value, y: llvm.Value
) -> llvm.Value:
    """The operation `divide` or `remainder`."""
    zero, one, ones = (filled(x.type, number) for number in (0, 1, -1))
    bits = element_of(x.type).width
    traps = by_zero = builder.icmp_unsigned("==", y, zero)
    if is_signed:
        least = filled(x.type, -1 << bits - 1)
        overflows = [builder.icmp_signed("==", x, least), builder.icmp_signed("==", y, ones)]
        traps = builder.or_(by_zero, builder.and_(*overflows))
    safe = builder.select(traps, one, y)
    # LLVM multiplies for a constant divisor, in vectors if the lanes have at most 32 bits.
    is_known = isinstance(y, llvm.Constant)
    if width_of(x) == 1 or (is_known if bits < 64 else not target().has("avx512dq")):
        quotient = (builder.sdiv if is_signed else builder.udiv)(x, safe)
    elif bits < 64:
        quotient = _as_floats(builder, is_signed, x, safe)
    else:
        quotient = _wide_quotient(builder, is_signed, x, safe)
    if name == "divide":
        return builder.select(by_zero, ones, quotient)
    return builder.select(by_zero, x, builder.sub(x, builder.mul(quotient, safe)))


def _as_floats(
    builder: llvm.IRBuilder, is_signed: bool, x: llvm.Value, y: llvm.Value
) -> llvm.Value:
    kind = shaped_like(FLOAT if element_of(x.type).width <= 16 else DOUBLE, x)
    there, back = (
        (builder.sitofp, builder.fptosi) if is_signed else (builder.uitofp, builder.fptoui)
    )
    return back(builder.fdiv(there(x, kind), there(y, kind)), x.type)


def _wide_quotient(
    builder: llvm.IRBuilder, is_signed: bool, x: llvm.Value, y: llvm.Value
) -> llvm.Value:
    """A divisor that is too large for a double gives 0 all the same."""
    shifted = builder.add(x, filled(x.type, _EXACT)) if is_signed else x
    is_large = builder.icmp_unsigned(">=", shifted, filled(x.type, 2 * _EXACT))
    return either(
        builder,
        any_lane(builder, is_large),
        lambda: (builder.sdiv if is_signed else builder.udiv)(x, y),
        lambda: _as_floats(builder, is_signed, x, y),
        likely=False,
    )
