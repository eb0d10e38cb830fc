"""How elements are held in LLVM values, one at a time or in vectors.

A bool is an i1, narrow floats are widened to float, and a complex number is a pair.
"""

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir

I1, I8, I16, I32, I64 = (llvm.IntType(bits) for bits in (1, 8, 16, 32, 64))
FLOAT, DOUBLE = llvm.FloatType(), llvm.DoubleType()
POINTER, VOID = llvm.PointerType(), llvm.VoidType()


class Complex(NamedTuple):
    real: llvm.Value
    imag: llvm.Value


Register: TypeAlias = llvm.Value | Complex


class Literal(llvm.FormattedConstant):
    """A constant in LLVM's own syntax. llvmlite would make an object for each lane of a vector."""

    def __init__(self, kind: llvm.Type, text: str) -> None:
        self.type, self.constant = kind, text


def part_dtype(dtype: ir.DType) -> ir.DType:
    """The dtype of a complex number's parts, or any other dtype itself."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


@functools.cache
def register_type(dtype: ir.DType) -> llvm.Type:
    """The scalar type of an element, or of each part of a complex one."""
    if ir.kind(dtype) in "fc":
        return DOUBLE if part_dtype(dtype).itemsize == 8 else FLOAT
    return I1 if dtype == ir.BOOL else llvm.IntType(ir.bit_width(dtype))


def memory_type(dtype: ir.DType) -> llvm.Type:
    return llvm.IntType(8 * dtype.itemsize) if dtype.itemsize < 4 else register_type(dtype)


def parts(x: Register) -> tuple[llvm.Value, ...]:
    return x if isinstance(x, Complex) else (x,)


def from_parts(values: Iterable[llvm.Value]) -> Register:
    first, *rest = values
    return Complex(first, *rest) if rest else first


def each_part(function: Callable[..., llvm.Value], *operands: Register) -> Register:
    return from_parts(map(function, *map(parts, operands)))


def width_of(x: Register) -> int:
    """The number of lanes. One lane is always a scalar, never a vector."""
    kind = parts(x)[0].type
    return int(kind.count) if isinstance(kind, llvm.VectorType) else 1


def padded_width(count: int) -> int:
    """The least power of two that is no less than `count`."""
    return 1 << max(count - 1, 0).bit_length()


def vector_of(element: llvm.Type, width: int) -> llvm.Type:
    return element if width == 1 else llvm.VectorType(element, width)


def element_of(kind: llvm.Type) -> llvm.Type:
    return kind.element if isinstance(kind, llvm.VectorType) else kind


def shaped_like(element: llvm.Type, x: llvm.Value) -> llvm.Type:
    return vector_of(element, width_of(x))


def filled(kind: llvm.Type, number: float) -> llvm.Value:
    """A constant with `number` in every lane."""
    scalar = llvm.Constant(element_of(kind), number)
    if scalar.type is kind:
        return scalar
    return Literal(kind, f"splat ({scalar})")


def integers(element: llvm.Type, numbers: Sequence[int]) -> llvm.Value:
    text = ", ".join(f"{element} {number}" for number in numbers)
    return Literal(llvm.VectorType(element, len(numbers)), f"<{text}>")


def constant(array: np.ndarray) -> Register:
    """The one element of `array`."""
    kind = register_type(array.dtype)
    if array.dtype.kind == "c":
        return Complex(constant(array.real), constant(array.imag))
    if ir.kind(array.dtype) == "f":
        return llvm.Constant(kind, float(array.item()))
    return llvm.Constant(kind, int(array.item()))


def zero(dtype: ir.DType) -> Register:
    return constant(np.zeros((), dtype))


def splat(builder: llvm.IRBuilder, x: Register, width: int) -> Register:
    """`x` in `width` lanes, if it is a scalar."""
    if width_of(x) == width:
        return x
    if isinstance(x, Complex):
        return Complex(splat(builder, x.real, width), splat(builder, x.imag, width))
    kind = llvm.VectorType(x.type, width)
    if isinstance(x, llvm.Constant):
        return Literal(kind, f"splat ({x})")
    first = builder.insert_element(Literal(kind, "poison"), x, I32(0))
    return shuffle(builder, first, [0] * width)


def shuffle(
    builder: llvm.IRBuilder, x: llvm.Value, lanes: Sequence[int], y: llvm.Value | None = None
) -> llvm.Value:
    """The chosen lanes of `x` followed by `y`."""
    if len(lanes) == 1:
        return builder.extract_element(x, I32(lanes[0]))
    y = Literal(x.type, "poison") if y is None else y
    kind = llvm.VectorType(x.type.element, len(lanes))
    instruction = _Shuffle(builder.block, kind, "shufflevector", [x, y, integers(I32, lanes)])
    builder._insert(instruction)
    return instruction


class _Shuffle(llvm.Instruction):
    """llvmlite's own instruction needs an object for each lane of the mask, which is slow."""

    def descr(self, text: list[str]) -> None:
        operands = ", ".join(f"{x.type} {x.get_reference()}" for x in self.operands)
        text.append(f"shufflevector {operands}\n")


def joined(builder: llvm.IRBuilder, vectors: Sequence[llvm.Value]) -> llvm.Value:
    """The lanes of equally long vectors in one. The last repeats, up to a power of two of them."""
    if len(vectors) == 1:
        return vectors[0]
    pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]], strict=False)
    return joined(builder, [shuffle(builder, x, range(2 * width_of(x)), y) for x, y in pairs])


def pack_lanes(builder: llvm.IRBuilder, scalars: Sequence[llvm.Value]) -> llvm.Value:
    if len(scalars) == 1:
        return scalars[0]
    vector = Literal(llvm.VectorType(scalars[0].type, len(scalars)), "poison")
    for lane, scalar in enumerate(scalars):
        vector = builder.insert_element(vector, scalar, I32(lane))
    return vector


def lanes_of(builder: llvm.IRBuilder, x: llvm.Value) -> list[llvm.Value]:
    width = width_of(x)
    return [x] if width == 1 else [builder.extract_element(x, I32(i)) for i in range(width)]


def any_lane(builder: llvm.IRBuilder, mask: llvm.Value) -> llvm.Value:
    bits = llvm.IntType(width_of(mask))
    return builder.icmp_unsigned("!=", builder.bitcast(mask, bits), bits(0))


def count_lanes(builder: llvm.IRBuilder, mask: llvm.Value) -> llvm.Value:
    """How many are set, as an int64."""
    return builder.ctpop(builder.zext(builder.bitcast(mask, llvm.IntType(width_of(mask))), I64))


def either(
    builder: llvm.IRBuilder,
    condition: llvm.Value,
    *arms: Callable[[], Register],
    likely: bool | None = None,
) -> Register:
    """As `select`, but only the chosen one of the two arms is computed."""
    found = []
    with builder.if_else(condition, likely) as branches:
        for branch, arm in zip(branches, arms, strict=True):
            with branch:
                found.append((arm(), builder.block))

    def join(*incoming: llvm.Value) -> llvm.Value:
        phi = builder.phi(incoming[0].type)
        for value, (_, block) in zip(incoming, found, strict=True):
            phi.add_incoming(value, block)
        return phi

    return each_part(join, *(value for value, _ in found))


def declare(
    module: llvm.Module, symbol: str, result: llvm.Type, arguments: Iterable[llvm.Type]
) -> llvm.Function:
    found = module.globals.get(symbol)
    return found or llvm.Function(module, llvm.FunctionType(result, list(arguments)), symbol)


def intrinsic(builder: llvm.IRBuilder, name: str, *operands: llvm.Value) -> llvm.Value:
    """Call an intrinsic whose result has the type of its first operand."""
    kinds = [x.type for x in operands]
    function = declare(builder.module, f"llvm.{name}.{suffix(kinds[0])}", kinds[0], kinds)
    return builder.call(function, operands)


def suffix(kind: llvm.Type) -> str:
    """The type, as the names of intrinsics have it."""
    if isinstance(kind, llvm.VectorType):
        return f"v{kind.count}{kind.element.intrinsic_name}"
    return str(kind.intrinsic_name)
