"""The values of native code, and Python's operators on them.

An `int` is a signed 64-bit word that wraps. A `Number` has a dtype, and follows NumPy's rules.
Nothing is converted implicitly if that could change its value by more than rounding or wrapping.
"""

import ast
import dataclasses
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from minirt.native.language.intrinsics import I64
from minirt.native.language.structs import Pointer

Kind = type | np.dtype[Any]
"""`int`, `bool`, a `Pointer` class or a dtype."""


@dataclasses.dataclass(slots=True)
class Value:
    """What is known only at run time. Anything else stays the Python object that it is."""

    kind: Kind
    code: ir.Value


FLOAT = np.dtype(np.float64)
_UINT64 = np.dtype(np.uint64)
_BIT = ir.IntType(1)
_OPERATORS = {  # on constants, on integers, on floats
    ast.Add: (operator.add, "add", "fadd"),
    ast.Sub: (operator.sub, "sub", "fsub"),
    ast.Mult: (operator.mul, "mul", "fmul"),
    ast.Div: (operator.truediv, None, "fdiv"),
    ast.FloorDiv: (operator.floordiv, None, None),
    ast.Mod: (operator.mod, None, None),
    ast.Pow: (operator.pow, None, None),
    ast.BitAnd: (operator.and_, "and_", None),
    ast.BitOr: (operator.or_, "or_", None),
    ast.BitXor: (operator.xor, "xor", None),
    ast.LShift: (operator.lshift, "shl", None),
    ast.RShift: (operator.rshift, "ashr", None),
}
_COMPARISONS: dict[type, tuple[Callable[..., bool], str]] = {
    ast.Eq: (operator.eq, "=="),
    ast.NotEq: (operator.ne, "!="),
    ast.Lt: (operator.lt, "<"),
    ast.LtE: (operator.le, "<="),
    ast.Gt: (operator.gt, ">"),
    ast.GtE: (operator.ge, ">="),
}


def name_of(kind: Kind) -> str:
    return kind.__name__ if isinstance(kind, type) else str(kind)


def is_pointer(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Pointer)


def _letter(kind: Kind) -> str:
    """As `dtype.kind`."""
    if isinstance(kind, np.dtype):
        return kind.kind
    if is_pointer(kind):
        raise TypeError(f"a {kind.__name__} is not a number. Use its address")
    return "b" if kind is bool else "i"


def _is_uint64(kind: Kind) -> bool:
    return isinstance(kind, np.dtype) and kind == _UINT64


def llvm_type(kind: Kind) -> ir.Type:
    if not isinstance(kind, np.dtype):
        return _BIT if kind is bool else I64
    if kind.kind == "c":
        return ir.LiteralStructType([llvm_type(np.finfo(kind).dtype)] * 2)
    if kind.kind == "f":
        return {4: ir.FloatType(), 8: ir.DoubleType()}[kind.itemsize]
    return ir.IntType(8 * kind.itemsize)


def as_value(value: object, beside: object = None) -> Value:
    """A constant takes the dtype of the `Value` beside it, as a Python number does in NumPy."""
    if isinstance(value, Value):
        return value
    if isinstance(value, bool):
        return Value(bool, _BIT(value))
    if isinstance(value, Pointer) and value.address == 0:
        return Value(type(value), I64(0))
    other = beside.kind if isinstance(beside, Value) else int
    if isinstance(value, float):
        kind = other if _letter(other) == "f" else FLOAT
        return Value(kind, llvm_type(kind)(value))
    if not isinstance(value, int | np.integer):
        raise TypeError(f"{value!r} is not a value of native code")
    if _is_uint64(other) and 0 <= value < 2**64:
        return Value(_UINT64, I64(int(value)))
    if not -(2**63) <= value < 2**63:
        raise TypeError(f"{value} does not fit in a 64-bit int")
    return Value(int, I64(int(value)))


def convert(builder: ir.IRBuilder, given: object, kind: Kind, *, cast: bool = False) -> ir.Value:
    """The code of `given` as a `kind`. Only a `cast` may drop a fraction or gain a sign."""
    value = as_value(given)
    if isinstance(kind, type) and is_pointer(kind):
        if not (isinstance(value.kind, type) and issubclass(value.kind, kind)):
            raise TypeError(f"a {name_of(value.kind)} is not a {kind.__name__}")
        return value.code
    source, target, wanted = _letter(value.kind), _letter(kind), llvm_type(kind)
    is_lossy = (source == "f" and target in "iu") or (_is_uint64(value.kind) and target == "i")
    if is_lossy and not cast:
        raise TypeError(f"a {value.kind} is not an integer of type {name_of(kind)}. Use int()")
    if value.code.type == wanted:
        return value.code
    if "c" in (source, target):
        raise TypeError(f"{name_of(value.kind)} cannot be converted to {name_of(kind)}")
    if target == "b":
        return as_value(compare(builder, ast.NotEq(), value, 0)).code
    if source == target == "f":
        return (builder.fpext if wanted == ir.DoubleType() else builder.fptrunc)(value.code, wanted)
    if source == "f":
        return (builder.fptosi if target == "i" else builder.fptoui)(value.code, wanted)
    if target == "f":
        return (builder.sitofp if source == "i" else builder.uitofp)(value.code, wanted)
    if wanted.width < value.code.type.width:
        return builder.trunc(value.code, wanted)
    return _extend(builder, value, wanted)


def _extend(builder: ir.IRBuilder, value: Value, wanted: ir.Type) -> ir.Value:
    return (builder.sext if _letter(value.kind) == "i" else builder.zext)(value.code, wanted)


def _mixes_signs(a: Kind, b: Kind) -> bool:
    """Whether no 64-bit integer holds both kinds."""
    return (_is_uint64(a) and _letter(b) == "i") or (_is_uint64(b) and _letter(a) == "i")


def common_kind(a: Kind, b: Kind) -> Kind:
    """What can hold both kinds."""
    if isinstance(a, type) and isinstance(b, type) and is_pointer(a) and is_pointer(b):
        return a if issubclass(b, a) else b
    letters = {_letter(a), _letter(b)}
    if _mixes_signs(a, b):
        raise TypeError(f"no integer holds both {name_of(a)} and {name_of(b)}. Use int()")
    numbers = [kind for kind in (a, b) if isinstance(kind, np.dtype)]
    if not numbers:
        return bool if letters == {"b"} else int
    is_with_int = len(numbers) == 1 and letters <= {"i", "u"}
    return int if is_with_int else np.result_type(*numbers)


def aligned(
    builder: ir.IRBuilder, left: object, right: object, least: Kind = bool
) -> tuple[Kind, ir.Value, ir.Value]:
    """Both operands in their common kind. Two bools become `least`."""
    a, b = as_value(left, right), as_value(right, left)
    kind = common_kind(a.kind, b.kind)
    kind = least if kind is bool else kind
    return kind, convert(builder, a, kind), convert(builder, b, kind)


def _are_constants(*operands: object) -> bool:
    """Python may then apply the operator. It must not see what has a value only at run time."""
    for operand in operands:
        if isinstance(operand, tuple):
            if not _are_constants(*operand):
                raise TypeError("native code has no operators on tuples")
        elif not isinstance(operand, Value | int | float | str | np.number):
            raise TypeError(f"{operand!r} is not a value of native code")
    return not any(isinstance(operand, Value) for operand in operands)


def compare(builder: ir.IRBuilder, operation: ast.cmpop, left: object, right: object) -> object:
    if type(operation) not in _COMPARISONS:
        raise TypeError(f"native code has no {type(operation).__name__}")
    on_constants, sign = _COMPARISONS[type(operation)]
    if _are_constants(left, right):
        return on_constants(left, right)
    pair = as_value(left, right), as_value(right, left)
    if _mixes_signs(pair[0].kind, pair[1].kind):
        wide = (_extend(builder, value, ir.IntType(128)) for value in pair)
        return Value(bool, builder.icmp_signed(sign, *wide))
    kind, a, b = aligned(builder, *pair, int)
    if _letter(kind) == "c":
        raise TypeError("native code does not compare complex numbers")
    emit = {
        "i": builder.icmp_signed,
        "u": builder.icmp_unsigned,
        "f": builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered,
    }[_letter(kind)]
    return Value(bool, emit(sign, a, b))


def combine(builder: ir.IRBuilder, operation: ast.operator, left: object, right: object) -> object:
    if type(operation) not in _OPERATORS:
        raise TypeError(f"native code has no {type(operation).__name__}")
    on_constants, on_integers, on_floats = _OPERATORS[type(operation)]
    if _are_constants(left, right):
        return on_constants(left, right)
    is_bitwise = isinstance(operation, ast.BitAnd | ast.BitOr | ast.BitXor)
    kind, a, b = aligned(builder, left, right, bool if is_bitwise else int)
    letter = _letter(kind)
    if letter == "c" and isinstance(operation, ast.Mult):
        return Value(kind, _complex_product(builder, a, b))
    if kind is int and isinstance(operation, ast.FloorDiv | ast.Mod):
        return Value(int, floored_divmod(builder, a, b)[isinstance(operation, ast.Mod)])
    name = on_floats if letter == "f" else on_integers if letter != "c" else None
    if name is None:
        raise TypeError(f"native code has no {type(operation).__name__} for {name_of(kind)}")
    return Value(kind, getattr(builder, "lshr" if (name, letter) == ("ashr", "u") else name)(a, b))


def truncated_divmod(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    """C's `/` and `%`, with NumPy's answers where the CPU would trap: for `y` of 0 or -1."""
    zero, one = y.type(0), y.type(1)
    is_special = builder.icmp_unsigned("<=", builder.add(y, one), one)
    divisor = builder.select(is_special, one, y)
    quotient = builder.select(is_special, builder.mul(x, y), builder.sdiv(x, divisor))
    return quotient, builder.select(is_special, zero, builder.srem(x, divisor))


def floored_divmod(builder: ir.IRBuilder, x: ir.Value, y: ir.Value) -> tuple[ir.Value, ir.Value]:
    """As `truncated_divmod`, but rounded down, as in Python."""
    quotient, remainder = truncated_divmod(builder, x, y)
    signs_differ = builder.icmp_signed("<", builder.xor(remainder, y), y.type(0))
    rounds_down = builder.and_(signs_differ, builder.icmp_signed("!=", remainder, y.type(0)))
    return (
        builder.sub(quotient, builder.zext(rounds_down, y.type)),
        builder.select(rounds_down, builder.add(remainder, y), remainder),
    )


def _complex_product(builder: ir.IRBuilder, left: ir.Value, right: ir.Value) -> ir.Value:
    a, b, c, d = (builder.extract_value(z, part) for z in (left, right) for part in (0, 1))
    real = builder.fsub(builder.fmul(a, c), builder.fmul(b, d))
    imaginary = builder.fadd(builder.fmul(a, d), builder.fmul(b, c))
    return builder.insert_value(builder.insert_value(left, real, 0), imaginary, 1)
