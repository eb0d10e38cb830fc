"""Elementwise operations on registers. `compile/ir/elementwise.py` defines their edge cases."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.target import target
from minirt.compile.llvm import conversions, division, vector_math
from minirt.compile.llvm.registers import (
    FLOAT,
    I1,
    Complex,
    Register,
    any_lane,
    declare,
    each_part,
    element_of,
    filled,
    intrinsic,
    lanes_of,
    pack_lanes,
    shaped_like,
    splat,
    width_of,
)
from minirt.compile.llvm.vector_math.reals import Real
from minirt.errors import InternalError

_PREDICATES = {"EQ": "==", "NE": "!=", "LT": "<", "LE": "<=", "GT": ">", "GE": ">="}
_INTEGER_INSTRUCTIONS = {
    "add": "add",
    "subtract": "sub",
    "multiply": "mul",
    "and": "and_",
    "or": "or_",
    "xor": "xor",
}
_BOOL_SYNONYMS = {"add": "or", "maximum": "or", "multiply": "and", "minimum": "and"}
_FLOAT_INSTRUCTIONS = {
    "add": "fadd",
    "subtract": "fsub",
    "multiply": "fmul",
    "divide": "fdiv",
    "negate": "fneg",
}
_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "floor": "floor",
    "ceil": "ceil",
    "round_nearest_even": "roundeven",
    "round_nearest_afz": "round",
    "sqrt": "sqrt",
    "fma": "fma",
}


def compute(builder: llvm.IRBuilder, op: ir.Op, operands: Sequence[Register]) -> Register:
    dtype, result = op.operands[-1].dtype, op.result.dtype
    return elementwise(builder, op.name, dtype, operands, op.attrs, result)


def elementwise(
    builder: llvm.IRBuilder,
    name: str,
    dtype: ir.DType,
    operands: Sequence[Register],
    attrs: Mapping[str, Any],
    result: ir.DType,
) -> Register:
    """Apply `name` to operands of `dtype`. Scalars are widened only if they meet a vector."""
    width = max(map(width_of, operands))
    x = [splat(builder, operand, width) for operand in operands]
    match name:
        case "select":
            return each_part(lambda yes, no: builder.select(x[0], yes, no), x[1], x[2])
        case "compare":
            return _compare(builder, dtype, x[0], x[1], **attrs)
        case "convert":
            return conversions.convert(builder, x[0], dtype, result)
        case "bitcast_convert":
            return conversions.bitcast(builder, x[0], dtype, result)
        case "reduce_precision":
            reduced = conversions.reduce_precision(builder, x[0], **attrs)
            return conversions.rounded(builder, reduced, result)
        case "complex":
            return Complex(*x)
    if dtype.kind == "c":
        return _complex(builder, name, dtype, *x)
    if ir.kind(dtype) == "f":
        return conversions.rounded(builder, _float(builder, name, *x), result)
    name = _BOOL_SYNONYMS.get(name, name) if dtype == ir.BOOL else name
    return _integer(builder, name, ir.kind(dtype) == "i", *x)


def _compare(
    builder: llvm.IRBuilder,
    dtype: ir.DType,
    x: Register,
    y: Register,
    direction: str,
    total_order: bool = False,
) -> llvm.Value:
    predicate = _PREDICATES[direction]
    if ir.kind(dtype) not in "fc":
        compare = builder.icmp_signed if ir.kind(dtype) == "i" else builder.icmp_unsigned
        return compare(predicate, x, y)
    compare = builder.fcmp_unordered if direction == "NE" else builder.fcmp_ordered
    if isinstance(x, Complex):
        is_tied = builder.fcmp_ordered("==", x.real, y.real)
        return builder.select(is_tied, *(compare(predicate, x[i], y[i]) for i in (1, 0)))
    if total_order:
        return builder.icmp_signed(predicate, _order_key(builder, x), _order_key(builder, y))
    return compare(predicate, x, y)


def _order_key(builder: llvm.IRBuilder, x: llvm.Value) -> llvm.Value:
    """An integer that orders floats from -NaN to NaN, with -0 before 0."""
    width = 32 if element_of(x.type) == FLOAT else 64
    bits = builder.bitcast(x, shaped_like(llvm.IntType(width), x))
    sign = builder.ashr(bits, filled(bits.type, width - 1))
    return builder.xor(bits, builder.lshr(sign, filled(bits.type, 1)))


def _integer(builder: llvm.IRBuilder, name: str, is_signed: bool, *x: llvm.Value) -> llvm.Value:
    if name in _INTEGER_INSTRUCTIONS:
        return getattr(builder, _INTEGER_INSTRUCTIONS[name])(*x)
    kind, prefix = x[0].type, "s" if is_signed else "u"
    zero, one, ones = (filled(kind, number) for number in (0, 1, -1))
    match name:
        case "negate":
            return builder.sub(zero, x[0])
        case "not":
            return builder.xor(x[0], ones)
        case "abs":
            return intrinsic(builder, "abs", x[0], I1(0)) if is_signed else x[0]
        case "sign":
            capped = intrinsic(builder, prefix + "min", x[0], one)
            return intrinsic(builder, "smax", capped, ones) if is_signed else capped
        case "maximum" | "minimum":
            return intrinsic(builder, prefix + name[:3], *x)
        case "popcnt":
            return intrinsic(builder, "ctpop", x[0])
        case "count_leading_zeros":
            return intrinsic(builder, "ctlz", x[0], I1(0))
        case "divide" | "remainder":
            return division.divide(builder, name, is_signed, *x)
        case "power":
            return _integer_power(builder, is_signed, *x)
    last = filled(kind, element_of(kind).width - 1)
    if name == "shift_right_arithmetic":
        return builder.ashr(x[0], intrinsic(builder, "umin", x[1], last))
    shifted = builder.shl(*x) if name == "shift_left" else builder.lshr(*x)
    return builder.select(builder.icmp_unsigned(">", x[1], last), zero, shifted)


def _integer_power(
    builder: llvm.IRBuilder, is_signed: bool, x: llvm.Value, y: llvm.Value
) -> llvm.Value:
    """Powers by squaring. A negative exponent gives 0, unless the base is 1 or -1."""
    first, zero, one = (filled(x.type, number) for number in (1, 0, 1))
    if is_signed:
        is_unit = builder.icmp_signed("==", intrinsic(builder, "abs", x, I1(0)), one)
        first = builder.zext(builder.or_(is_unit, builder.icmp_signed(">=", y, zero)), x.type)
    entry, loop, done = builder.block, builder.append_basic_block(), builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    product, base, exponent = state = [builder.phi(x.type) for _ in range(3)]
    is_odd = builder.trunc(exponent, shaped_like(I1, x))
    result = builder.select(is_odd, builder.mul(product, base), product)
    following = result, builder.mul(base, base), (rest := builder.lshr(exponent, one))
    for phi, initial, value in zip(state, (first, x, y), following, strict=True):
        phi.add_incoming(initial, entry)
        phi.add_incoming(value, loop)
    builder.cbranch(any_lane(builder, builder.icmp_unsigned("!=", rest, zero)), loop, done)
    builder.position_at_end(done)
    return result


def _float(builder: llvm.IRBuilder, name: str, *x: llvm.Value) -> llvm.Value:
    if name in _FLOAT_INSTRUCTIONS:
        return getattr(builder, _FLOAT_INSTRUCTIONS[name])(*x)
    if name in _FLOAT_INTRINSICS:
        return intrinsic(builder, _FLOAT_INTRINSICS[name], *x)
    kind = x[0].type
    match name:
        case "maximum" | "minimum":
            is_first = builder.fcmp_ordered(">" if name == "maximum" else "<", *x)
            is_nan = builder.fcmp_unordered("uno", x[0], x[0])
            return builder.select(is_nan, x[0], builder.select(is_first, *x))
        case "sign":
            unit = intrinsic(builder, "copysign", filled(kind, 1), x[0])
            return builder.select(builder.fcmp_ordered("!=", x[0], filled(kind, 0)), unit, x[0])
        case "is_finite":
            return builder.fcmp_ordered("<", _float(builder, "abs", *x), filled(kind, math.inf))
        case "rsqrt":
            return builder.fdiv(filled(kind, 1), _float(builder, "sqrt", *x))
        case "real":
            return x[0]
        case "imag":
            return filled(kind, 0)
    if name not in vector_math.NEED_FMA or target().has("fma") or target().has("neon"):
        return vector_math.FUNCTIONS[name](*(Real(builder, y) for y in x)).value
    element = element_of(kind)
    symbol = vector_math.NEED_FMA[name] + "f" * (element == FLOAT)
    function = declare(builder.module, symbol, element, [element] * len(x))
    columns = zip(*(lanes_of(builder, operand) for operand in x), strict=True)
    return pack_lanes(builder, [builder.call(function, column) for column in columns])


def _complex(builder: llvm.IRBuilder, name: str, dtype: ir.DType, *x: Complex) -> Register:
    match name:
        case "add" | "subtract" | "negate":
            return each_part(lambda *parts: _float(builder, name, *parts), *x)
        case "real" | "imag":
            return getattr(x[0], name)
        case "abs":
            return _float(builder, "hypot", *x[0])
        case "sign":
            size = _float(builder, "hypot", *x[0])
            is_zero = builder.fcmp_ordered("==", size, filled(size.type, 0))
            return each_part(lambda p: builder.select(is_zero, p, builder.fdiv(p, size)), x[0])
        case "maximum" | "minimum":
            is_first = _compare(builder, dtype, x[0], x[1], "GE" if name == "maximum" else "LE")
            is_first = builder.or_(is_first, builder.fcmp_unordered("uno", *x[0]))
            return each_part(lambda a, b: builder.select(is_first, a, b), *x)
        case "multiply":
            (a, b), (c, d) = x
            real = builder.fsub(builder.fmul(a, c), builder.fmul(b, d))
            return Complex(real, builder.fadd(builder.fmul(a, d), builder.fmul(b, c)))
        case "divide":
            return _complex_divide(builder, *x)
    raise InternalError(f"{name} of complex numbers should have been expanded.")


def _complex_divide(builder: llvm.IRBuilder, x: Complex, y: Complex) -> Complex:
    """Smith's method, which scales by the larger part of `y` so that nothing overflows early."""
    sizes = [_float(builder, "abs", part) for part in y]
    is_wide = builder.fcmp_ordered(">=", *sizes)
    large, small = builder.select(is_wide, *y), builder.select(is_wide, *y[::-1])
    a, b = builder.select(is_wide, *x), builder.select(is_wide, *x[::-1])
    ratio = builder.fdiv(small, large)
    scale = builder.fadd(large, builder.fmul(small, ratio))
    real = builder.fdiv(builder.fadd(a, builder.fmul(b, ratio)), scale)
    product = builder.fmul(a, ratio)
    imag = builder.select(is_wide, builder.fsub(b, product), builder.fsub(product, b))
    quotient = Complex(real, builder.fdiv(imag, scale))
    by_zero = builder.fcmp_ordered("==", builder.fadd(*sizes), filled(large.type, 0))
    zero = filled(large.type, 0)
    return each_part(lambda p, q: builder.select(by_zero, builder.fdiv(p, zero), q), x, quotient)
