"""The values of native code, and Python's operators on them.

An `int` is a signed 64-bit word that wraps, and a `float` is a double.
Nothing is converted implicitly if that could change its value by more than rounding or wrapping.
"""

import ast
import dataclasses
import operator
from collections.abc import Callable

import numpy as np
from llvmlite import ir

from minirt.native.language.intrinsics import I64
from minirt.native.language.structs import Pointer


@dataclasses.dataclass(slots=True)
class Value:
    """What is known only at run time. Anything else stays the Python object that it is."""

    kind: type
    """`bool`, `int`, `float` or a `Pointer` class."""
    code: ir.Value


_NUMBERS: dict[type, ir.Type] = {bool: ir.IntType(1), int: I64, float: ir.DoubleType()}
"""Each can hold those before it."""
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


def is_pointer(kind: object) -> bool:
    return isinstance(kind, type) and issubclass(kind, Pointer)


def _number(kind: type) -> type:
    if is_pointer(kind):
        raise TypeError(f"a {kind.__name__} is not a number. Use its address")
    return kind


def llvm_type(kind: type) -> ir.Type:
    return _NUMBERS.get(kind, I64)


def as_value(value: object) -> Value:
    if isinstance(value, Value):
        return value
    if isinstance(value, Pointer) and value.address == 0:
        return Value(type(value), I64(0))
    if isinstance(value, bool | float):
        kind = bool if isinstance(value, bool) else float
        return Value(kind, llvm_type(kind)(value))
    if not isinstance(value, int | np.integer):
        raise TypeError(f"{value!r} is not a value of native code")
    if not -(2**63) <= value < 2**63:
        raise TypeError(f"{value} does not fit in a 64-bit int")
    return Value(int, I64(int(value)))


def convert(builder: ir.IRBuilder, given: object, kind: type, *, cast: bool = False) -> ir.Value:
    """The code of `given` as a `kind`. Only a `cast` may drop a fraction."""
    value = as_value(given)
    if is_pointer(kind) and not issubclass(value.kind, kind):
        raise TypeError(f"a {value.kind.__name__} is not a {kind.__name__}")
    if is_pointer(kind) or _number(value.kind) is kind:
        return value.code
    if kind is bool:
        return as_value(compare(builder, ast.NotEq(), value, 0)).code
    if value.kind is not float:
        word = builder.zext(value.code, I64)
        return builder.sitofp(word, llvm_type(kind)) if kind is float else word
    if not cast:
        raise TypeError("a float is not an integer. Use int()")
    return builder.fptosi(value.code, I64)


def common_kind(a: type, b: type) -> type:
    """What can hold both kinds."""
    if is_pointer(a) and is_pointer(b):
        return a if issubclass(b, a) else b
    return max(_number(a), _number(b), key=list(_NUMBERS).index)


def aligned(
    builder: ir.IRBuilder, left: object, right: object, least: type = bool
) -> tuple[type, ir.Value, ir.Value]:
    """Both operands as numbers of their common kind, which is at least `least`."""
    kind = common_kind(common_kind(as_value(left).kind, least), as_value(right).kind)
    return kind, convert(builder, left, kind), convert(builder, right, kind)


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
    kind, a, b = aligned(builder, left, right, int)
    on_floats = builder.fcmp_unordered if sign == "!=" else builder.fcmp_ordered
    return Value(bool, (on_floats if kind is float else builder.icmp_signed)(sign, a, b))


def combine(builder: ir.IRBuilder, operation: ast.operator, left: object, right: object) -> object:
    if type(operation) not in _OPERATORS:
        raise TypeError(f"native code has no {type(operation).__name__}")
    on_constants, on_integers, on_floats = _OPERATORS[type(operation)]
    if _are_constants(left, right):
        return on_constants(left, right)
    is_bitwise = isinstance(operation, ast.BitAnd | ast.BitOr | ast.BitXor)
    kind, a, b = aligned(builder, left, right, bool if is_bitwise else int)
    if kind is int and isinstance(operation, ast.FloorDiv | ast.Mod):
        return Value(int, floored_divmod(builder, a, b)[isinstance(operation, ast.Mod)])
    if (name := on_floats if kind is float else on_integers) is None:
        raise TypeError(f"native code has no {type(operation).__name__} for {kind.__name__}")
    return Value(kind, getattr(builder, name)(a, b))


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
