"""Conversions between dtypes, and between an element's forms in memory and in registers."""

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.llvm import small_floats
from minirt.compile.llvm.registers import (
    DOUBLE,
    FLOAT,
    I16,
    I32,
    Complex,
    Register,
    element_of,
    filled,
    intrinsic,
    memory_type,
    part_dtype,
    register_type,
    shaped_like,
)


def from_memory(builder: llvm.IRBuilder, bits: llvm.Value, dtype: ir.DType) -> llvm.Value:
    if dtype == ir.BOOL:
        return builder.icmp_unsigned("!=", bits, filled(bits.type, 0))
    if ir.is_bfloat16(dtype):
        wide = builder.zext(bits, shaped_like(I32, bits))
        return builder.bitcast(builder.shl(wide, filled(wide.type, 16)), shaped_like(FLOAT, bits))
    if dtype == np.float16:
        half = builder.bitcast(bits, shaped_like(llvm.HalfType(), bits))
        return builder.fpext(half, shaped_like(FLOAT, bits))
    if ir.is_narrow_float(dtype):
        return small_floats.decode(builder, bits, dtype)
    return builder.trunc(bits, shaped_like(register_type(dtype), bits))


def to_memory(builder: llvm.IRBuilder, x: llvm.Value, dtype: ir.DType) -> llvm.Value:
    if ir.is_bfloat16(dtype):
        exact = builder.bitcast(x, shaped_like(I32, x))
        # Rounding could turn a NaN into a number. Its low bits only have to keep it a NaN.
        low = builder.and_(exact, filled(exact.type, 0xFFFF))
        nan = builder.or_(exact, builder.add(low, filled(exact.type, 0xFFFF)))
        bits = builder.select(_is_nan(builder, x), nan, _round_mantissa(builder, exact, 16))
        return builder.trunc(builder.lshr(bits, filled(bits.type, 16)), shaped_like(I16, x))
    if dtype == np.float16:
        half = builder.fptrunc(x, shaped_like(llvm.HalfType(), x))
        return builder.bitcast(half, shaped_like(I16, x))
    if ir.is_narrow_float(dtype):
        return small_floats.encode(builder, x, dtype)
    return builder.zext(x, shaped_like(memory_type(dtype), x))


def rounded(builder: llvm.IRBuilder, x: llvm.Value, dtype: ir.DType) -> llvm.Value:
    """A float result with only the precision of `dtype`."""
    if not ir.is_narrow_float(dtype):
        return x
    return from_memory(builder, to_memory(builder, x, dtype), dtype)


def _is_nan(builder: llvm.IRBuilder, x: llvm.Value) -> llvm.Value:
    return builder.fcmp_unordered("uno", x, x)


def _round_mantissa(builder: llvm.IRBuilder, bits: llvm.Value, dropped: int) -> llvm.Value:
    """Clear the last `dropped` bits of a float, rounding to nearest and ties to even."""
    last_kept = builder.and_(builder.lshr(bits, filled(bits.type, dropped)), filled(bits.type, 1))
    bias = builder.add(last_kept, filled(bits.type, (1 << dropped - 1) - 1))
    return builder.and_(builder.add(bits, bias), filled(bits.type, -1 << dropped))


def convert(builder: llvm.IRBuilder, x: Register, source: ir.DType, target: ir.DType) -> Register:
    if source == target:
        return x
    if isinstance(x, Complex):
        real = convert(builder, x.real, part_dtype(source), part_dtype(target))
        if target.kind not in "bc":
            return real
        imag = convert(builder, x.imag, part_dtype(source), part_dtype(target))
        return builder.or_(real, imag) if target == ir.BOOL else Complex(real, imag)
    kind = shaped_like(register_type(target), x)
    if target.kind == "c":
        return Complex(convert(builder, x, source, part_dtype(target)), filled(kind, 0))
    if ir.kind(source) == "f":
        return _from_float(builder, x, target, kind)
    if target == ir.BOOL:
        return builder.icmp_unsigned("!=", x, filled(x.type, 0))
    if ir.kind(target) == "f":
        if source == ir.BOOL:
            return builder.select(x, filled(kind, 1), filled(kind, 0))
        to_float = builder.sitofp if ir.kind(source) == "i" else builder.uitofp
        return rounded(builder, to_float(x, kind), target)
    if element_of(kind).width <= element_of(x.type).width:
        return builder.trunc(x, kind)
    return builder.sext(x, kind) if ir.kind(source) == "i" else builder.zext(x, kind)


def _from_float(
    builder: llvm.IRBuilder, x: llvm.Value, target: ir.DType, kind: llvm.Type
) -> llvm.Value:
    if target == ir.BOOL:
        return builder.fcmp_unordered("!=", x, filled(x.type, 0))
    if ir.kind(target) in "iu":
        return _saturated(builder, x, ir.kind(target) == "i", kind)
    if element_of(kind) == DOUBLE:
        return builder.fpext(x, kind)
    narrow = builder.fptrunc(x, kind)
    # ml_dtypes and XLA do round twice on the way to bfloat16.
    if element_of(x.type) == DOUBLE and ir.is_narrow_float(target) and not ir.is_bfloat16(target):
        narrow = _rounded_to_odd(builder, x, narrow)
    return rounded(builder, narrow, target)


def _saturated(
    builder: llvm.IRBuilder, x: llvm.Value, is_signed: bool, kind: llvm.Type
) -> llvm.Value:
    """LLVM's own saturating conversion goes lane by lane."""
    result = builder.fptosi(x, kind) if is_signed else builder.fptoui(x, kind)
    end = 1 << element_of(kind).width - is_signed
    least = -end if is_signed else 0
    for predicate, bound, limit in ((">=", end, end - 1), ("<", least, least)):
        is_beyond = builder.fcmp_ordered(predicate, x, filled(x.type, float(bound)))
        result = builder.select(is_beyond, filled(kind, limit), result)
    return builder.select(_is_nan(builder, x), filled(kind, 0), result)


def _rounded_to_odd(builder: llvm.IRBuilder, exact: llvm.Value, nearest: llvm.Value) -> llvm.Value:
    """The float beside `exact` whose last bit is set: rounding that again makes no second error."""
    back = builder.fpext(nearest, exact.type)
    bits = builder.bitcast(nearest, shaped_like(I32, exact))
    magnitudes = (intrinsic(builder, "fabs", x) for x in (back, exact))
    toward_zero = builder.add(bits, builder.sext(builder.fcmp_ordered(">", *magnitudes), bits.type))
    is_inexact = builder.zext(builder.fcmp_ordered("!=", back, exact), bits.type)
    return builder.bitcast(builder.or_(toward_zero, is_inexact), nearest.type)


def bitcast(builder: llvm.IRBuilder, x: Register, source: ir.DType, target: ir.DType) -> Register:
    if isinstance(x, Complex):
        low, high = (builder.bitcast(part, shaped_like(I32, part)) for part in x)
        low, high = (builder.zext(part, shaped_like(llvm.IntType(64), low)) for part in (low, high))
        bits = builder.or_(low, builder.shl(high, filled(high.type, 32)))
    else:
        bits = to_memory(builder, x, source)
    if target.kind != "c":
        stored = builder.bitcast(bits, shaped_like(memory_type(target), bits))
        return from_memory(builder, stored, target)
    low = builder.bitcast(bits, shaped_like(llvm.IntType(64), bits))
    halves = (low, builder.lshr(low, filled(low.type, 32)))
    words = (builder.trunc(half, shaped_like(I32, low)) for half in halves)
    return Complex(*(builder.bitcast(word, shaped_like(FLOAT, low)) for word in words))


def reduce_precision(
    builder: llvm.IRBuilder, x: llvm.Value, exponent_bits: int, mantissa_bits: int
) -> llvm.Value:
    """Round to a narrower format without subnormals, and keep the register's own."""
    width, mantissa, exponent = (64, 52, 11) if element_of(x.type) == DOUBLE else (32, 23, 8)
    result = x
    if mantissa_bits < mantissa:
        bits = builder.bitcast(x, shaped_like(llvm.IntType(width), x))
        result = builder.bitcast(_round_mantissa(builder, bits, mantissa - mantissa_bits), x.type)
    if exponent_bits < exponent:
        bias = 2 ** (exponent_bits - 1) - 1
        size = intrinsic(builder, "fabs", result)
        is_huge = builder.fcmp_ordered(">=", size, filled(x.type, 2.0 ** (bias + 1)))
        is_tiny = builder.fcmp_ordered("<", size, filled(x.type, 2.0 ** (1 - bias)))
        size = builder.select(is_huge, filled(x.type, np.inf), size)
        size = builder.select(is_tiny, filled(x.type, 0), size)
        result = intrinsic(builder, "copysign", size, x)
    return builder.select(_is_nan(builder, x), x, result)
