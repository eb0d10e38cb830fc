"""Floats of eight bits or fewer, to and from float32, rounded as ml_dtypes rounds them."""

import functools
from typing import NamedTuple

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.llvm.registers import FLOAT, I8, I32, filled, intrinsic, shaped_like

_MANTISSA, _BIAS = 23, 127
_INFINITY, _NAN, _SIGN = 0x7F800000, 0x7FC00000, -0x80000000
"""Bits of a float32."""


class _Format(NamedTuple):
    """A code is an element's bits. Those here are for positive numbers."""

    mantissa: int
    least_normal: float
    rebias: int
    """What turns the code of a normal number into the leading bits of a float32."""
    sign: int
    """The bit after the largest code, which is past the byte if the type has no sign."""
    largest: int
    overflow: int
    """Infinity if there is one, else NaN, else the largest number."""
    nan: int
    has_infinity: bool
    has_negative_zero: bool


@functools.cache
def _format(dtype: ir.DType) -> _Format:
    import ml_dtypes  # slow to import

    info = ml_dtypes.finfo(dtype)
    samples = np.array([info.max, np.inf, np.nan, -0.0], np.float32).astype(dtype)
    largest, overflow, nan, negative_zero = samples.view(np.uint8).tolist()
    sign = 1 << info.bits - bool(info.min < 0)
    return _Format(
        info.nmant,
        float(info.smallest_normal),
        _BIAS - 1 + info.minexp << info.nmant,
        sign,
        largest,
        overflow,
        nan,
        bool(np.isinf(samples[1])),
        negative_zero == sign,
    )


class _Words:
    """Arithmetic on as many 32-bit words as `like` has lanes. An int is a constant."""

    def __init__(self, builder: llvm.IRBuilder, like: llvm.Value) -> None:
        self._builder = builder
        self.type, self.floats = shaped_like(I32, like), shaped_like(FLOAT, like)

    def _word(self, x: llvm.Value | int) -> llvm.Value:
        return filled(self.type, x) if isinstance(x, int) else x

    def __call__(self, name: str, x: llvm.Value, y: llvm.Value | int) -> llvm.Value:
        if name.isidentifier():
            return getattr(self._builder, name)(x, self._word(y))
        return self._builder.icmp_unsigned(name, x, self._word(y))

    def select(self, test: llvm.Value, yes: llvm.Value | int, no: llvm.Value | int) -> llvm.Value:
        return self._builder.select(test, self._word(yes), self._word(no))


def decode(builder: llvm.IRBuilder, byte: llvm.Value, dtype: ir.DType) -> llvm.Value:
    f, op = _format(dtype), _Words(builder, byte)
    code, dropped = builder.zext(byte, op.type), _MANTISSA - f.mantissa
    if not f.mantissa:  # Powers of two, with float32's exponents. The least is subnormal there.
        bits = intrinsic(builder, "umax", op("shl", code, dropped), filled(op.type, 1 << 22))
        return builder.bitcast(op.select(op("==", code, f.nan), _NAN, bits), op.floats)
    size = op("and_", code, f.sign - 1)
    step = filled(op.floats, f.least_normal / 2**f.mantissa)
    subnormal = builder.bitcast(builder.fmul(builder.sitofp(size, op.floats), step), op.type)
    normal = op("shl", op("add", size, f.rebias), dropped)
    bits = op.select(op("<", size, 1 << f.mantissa), subnormal, normal)
    special = op("or_", op("shl", size, dropped), _INFINITY) if f.has_infinity else _NAN
    bits = op.select(op(">", size, f.largest), special, bits)
    bits = op("or_", bits, op("and_", op("shl", code, 32 - f.sign.bit_length()), _SIGN))
    if not f.has_negative_zero:
        bits = op.select(op("==", code, f.nan), _NAN, bits)
    return builder.bitcast(bits, op.floats)


def encode(builder: llvm.IRBuilder, x: llvm.Value, dtype: ir.DType) -> llvm.Value:
    f, op = _format(dtype), _Words(builder, x)
    bits, dropped = builder.bitcast(x, op.type), _MANTISSA - f.mantissa
    if not f.mantissa:  # Ties go up. There is no sign and no zero, and NaN is the last code.
        code = op("lshr", op("add", bits, 1 << dropped - 1), dropped)
        code = op.select(op("<", bits, 3 << dropped - 2), 0, code)
        code = op.select(op("<", op("sub", bits, 1), _INFINITY), code, f.nan)
        return builder.trunc(code, shaped_like(I8, x))
    size = op("and_", bits, ~_SIGN)
    leading = op("lshr", size, dropped)
    half = op("add", op("and_", leading, 1), (1 << dropped - 1) - 1)  # Ties go to even.
    normal = op("sub", op("lshr", op("add", size, half), dropped), f.rebias)
    # In a sum with this number, the last bit is worth one step between subnormals.
    anchor = filled(op.floats, f.least_normal * 2**dropped)
    magnitude = builder.bitcast(size, op.floats)
    steps = op("and_", builder.bitcast(builder.fadd(magnitude, anchor), op.type), 0xFF)
    is_subnormal = builder.fcmp_ordered("<", magnitude, filled(op.floats, f.least_normal))
    code = op.select(is_subnormal, steps, normal)
    code = op.select(op(">", code, f.largest), f.overflow, code)
    nan: llvm.Value | int = f.nan
    if f.has_infinity:  # There are several NaNs, and a copy must keep its own.
        payload = op("and_", leading, (1 << f.mantissa) - 1)
        nan = op.select(op("==", payload, 0), f.nan, op("or_", payload, f.overflow))
    sign = op.select(op("!=", bits, size), f.sign, 0)
    if not f.has_negative_zero:
        sign = op.select(op("==", code, 0), 0, sign)
    code = op("or_", op.select(op(">", size, _INFINITY), nan, code), sign)
    if f.sign > 0xFF:  # Negative numbers become NaN, however small they are.
        code = op.select(op(">", bits, _SIGN), f.nan, code)
    return builder.trunc(code, shaped_like(I8, x))
