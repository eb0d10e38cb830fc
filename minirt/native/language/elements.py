"""Intrinsics on the elements of arrays, whose dtypes the language itself does not have."""

from collections.abc import Callable

import numpy as np
from llvmlite import ir

from minirt.native.language.declarations import intrinsic

_INSTRUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "and": "and_", "or": "or_"}


def _type_of(dtype: np.dtype) -> ir.Type:
    if dtype.kind == "c":
        return ir.LiteralStructType([_type_of(np.finfo(dtype).dtype)] * 2)
    if dtype.kind == "f":
        return ir.FloatType() if dtype.itemsize == 4 else ir.DoubleType()
    return ir.IntType(8 * dtype.itemsize)


def _element(b: ir.IRBuilder, dtype: np.dtype, array: ir.Value, index: ir.Value) -> ir.Value:
    return b.gep(b.inttoptr(array, _type_of(dtype).as_pointer()), [index], inbounds=True)


def _combined(b: ir.IRBuilder, dtype: np.dtype, op: str, x: ir.Value, y: ir.Value) -> ir.Value:
    if dtype.kind == "c":  # a product
        p, q, r, s = (b.extract_value(z, part) for z in (x, y) for part in (0, 1))
        real, imaginary = b.fsub(b.fmul(p, r), b.fmul(q, s)), b.fadd(b.fmul(p, s), b.fmul(q, r))
        return b.insert_value(b.insert_value(x, real, 0), imaginary, 1)
    if (sign := {"min": "<", "max": ">"}.get(op)) is None:
        return getattr(b, "f" * (dtype.kind == "f") + _INSTRUCTIONS.get(op, op))(x, y)
    if dtype.kind == "f":  # a NaN on either side wins
        return b.select(b.or_(b.fcmp_ordered(sign, x, y), b.fcmp_unordered("uno", x, x)), x, y)
    return b.select((b.icmp_signed if dtype.kind == "i" else b.icmp_unsigned)(sign, x, y), x, y)


def combiner(dtype: np.dtype, op: str) -> Callable[[int, int, int, int], None]:
    """`target[index] = op(left[index], right[index])`, for one of the collectives' ops."""

    def emit(b: ir.IRBuilder, *words: ir.Value) -> None:
        target, *sources = (_element(b, dtype, array, words[3]) for array in words[:3])
        b.store(_combined(b, dtype, op, *(b.load(x, align=1) for x in sources)), target, align=1)

    @intrinsic(emit)
    def combine(target: int, left: int, right: int, index: int) -> None: ...

    return combine


def divider(dtype: np.dtype) -> Callable[[int, int, int], None]:
    """`array[index] /= divisor`. It leaves all but floats alone."""

    def emit(b: ir.IRBuilder, array: ir.Value, divisor: ir.Value, index: ir.Value) -> None:
        if dtype.kind == "f":
            x = b.load(place := _element(b, dtype, array, index), align=1)
            b.store(b.fdiv(x, b.sitofp(divisor, x.type)), place, align=1)

    @intrinsic(emit)
    def divide(array: int, divisor: int, index: int) -> None: ...

    return divide


def widener(given: np.dtype, wanted: np.dtype) -> Callable[[int, int], None]:
    """Copies a bool to an integer, or a real number to a float64."""
    name = "zext" if wanted.kind == "i" else {"f": "fpext", "i": "sitofp"}.get(given.kind, "uitofp")

    def emit(b: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
        x = b.load(b.inttoptr(source, _type_of(given).as_pointer()), align=1)
        wide = getattr(b, name)(x, _type_of(wanted))
        b.store(wide, b.inttoptr(target, wide.type.as_pointer()), align=1)

    @intrinsic(emit)
    def widen(target: int, source: int) -> None: ...

    return widen
