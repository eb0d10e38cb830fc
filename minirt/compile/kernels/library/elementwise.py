"""The code of an elementwise expression: one loop, with each operation in its own dtype."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from llvmlite import ir
from numba import types
from numba.core import cgutils

from minirt.compile.kernels.arguments import Argument
from minirt.compile.kernels.library import loops
from minirt.compile.kernels.library.emitted import CallSite, Emitted, applied
from minirt.compile.kernels.library.loops import INDEX, Strided, equal
from minirt.compile.kernels.weak_types import python_class


@dataclasses.dataclass(frozen=True)
class Operation:
    apply: Callable[[CallSite, Sequence[ir.Value]], ir.Value]
    inputs: Sequence[types.Type]
    """What its operands are converted to."""
    result: types.Type
    operands: Sequence["Expression"]


Expression: TypeAlias = Operation | int
"""An integer is the position of one of the call's arguments."""


def substitute(expression: Expression, replacements: Sequence[Expression]) -> Expression:
    if isinstance(expression, int):
        return replacements[expression]
    operands = [substitute(operand, replacements) for operand in expression.operands]
    return dataclasses.replace(expression, operands=operands)


def _positions(expression: Expression) -> Iterator[int]:
    if isinstance(expression, int):
        yield expression
    else:
        for operand in expression.operands:
            yield from _positions(operand)


@dataclasses.dataclass(frozen=True)
class Elementwise(Emitted):
    expression: Operation
    out: int | None
    """The position of the array that takes the result."""


def elementwise(
    expression: Operation,
    kinds: Sequence[types.Type],
    out: int | None = None,
    kind: types.Type | None = None,
) -> Elementwise:
    """`kinds` are those of the call's arguments. `kind` is the result's, if that is known."""
    arrays = [each for each in kinds if isinstance(each, types.Array) and each.ndim]
    result = expression.result if out is None else kinds[out]
    if kind is not None:
        result = kind
    elif arrays and out is None:
        ndim = max(each.ndim for each in arrays)
        is_fortran = ndim > 1 and all(each.layout == "F" for each in arrays if each.ndim > 1)
        result = types.Array(result, ndim, "F" if is_fortran else "C")
    emit = functools.partial(_emit, expression, kinds, result, out)
    return Elementwise(result, emit, expression, out)


def converted(given: Argument | Emitted, kind: types.Type) -> Emitted:
    """A number, or a new array, of this type."""
    number = getattr(kind, "dtype", kind)
    source = getattr(given.kind, "dtype", given.kind)
    cast = Operation(
        lambda code, values: code.cast(values[0], source, number), [source], number, [0]
    )
    return applied(elementwise(cast, [given.kind], kind=kind), [given])


def _evaluate(
    code: CallSite, expression: Expression, elements: dict[int, tuple[ir.Value, types.Type]]
) -> tuple[ir.Value, types.Type]:
    if isinstance(expression, int):
        return elements[expression]
    pairs = zip(expression.operands, expression.inputs, strict=True)
    values = [convert(code, *_evaluate(code, operand, elements), kind) for operand, kind in pairs]
    return expression.apply(code, values), expression.result


def convert(code: CallSite, value: ir.Value, source: types.Type, target: types.Type) -> ir.Value:
    """Only a Python integer can be too large for the dtype that an operation has chosen."""
    if (
        isinstance(source, types.Integer)
        and isinstance(target, types.Integer)
        and python_class(source)
    ):
        builder, wide = code.builder, code.cast(value, source, types.int64)
        if target != types.int64:
            is_outside = builder.or_(
                builder.icmp_signed("<", wide, INDEX(target.minval)),
                builder.icmp_signed(">", wide, INDEX(min(target.maxval, 2**63 - 1))),
            )
            code.raise_if(is_outside, OverflowError, f"Python integer out of bounds for {target}")
    return code.cast(value, source, target)


def _emit(
    expression: Operation,
    kinds: Sequence[types.Type],
    result_kind: types.Type,
    out: int | None,
    code: CallSite,
) -> ir.Value:
    builder, elements, arrays = code.builder, {}, {}
    for position in dict.fromkeys(_positions(expression)):
        kind, value = kinds[position], code.values[position]
        if not isinstance(kind, types.Array):
            elements[position] = value, kind
        elif (array := Strided.of(code, kind, value)).shape:
            arrays[position] = array
        else:
            elements[position] = array.load(code, array.data), kind.dtype
    if not isinstance(result_kind, types.Array):
        return _evaluate(code, expression, elements)[0]

    copies = []
    if out is None:
        result = loops.allocate(code, result_kind, _common_shape(code, list(arrays.values())))
        target = Strided.of(code, result_kind, result)
    else:
        result, target = code.values[out], Strided.of(code, result_kind, code.values[out])
        for position in arrays.keys() - {out}:
            arrays[position], owner = _copied_if_overlapping(code, arrays[position], target)
            copies.append(owner)
    # With one address for an array that is read and written, LLVM can vectorise the loop.
    sources = {p: _broadcast(code, array, target) for p, array in arrays.items() if p != out}
    for at, *addresses in _each_element(code, [target, *sources.values()], result_kind.layout):
        for (position, array), address in zip(sources.items(), addresses, strict=True):
            elements[position] = array.load(code, address), array.dtype
        if out in arrays:
            elements[out] = target.load(code, at), target.dtype
        target.store(code, at, code.cast(*_evaluate(code, expression, elements), target.dtype))
    for owner in copies:
        code.release(types.MemInfoPointer(types.voidptr), owner)
    if out is not None:
        code.context.nrt.incref(builder, result_kind, result)
    return result


def _each_element(code: CallSite, arrays: list[Strided], layout: str) -> Iterator[list[ir.Value]]:
    """Loops over the first array's shape, in the order of this layout."""
    step = -1 if layout == "F" else 1
    shape = list(arrays[0].shape)[::step] or [INDEX(1)]
    arrays = [dataclasses.replace(a, strides=list(a.strides)[::step] or [INDEX(0)]) for a in arrays]
    loops.merge_into_last(code.builder, shape, [array.strides for array in arrays])
    with loops.positions(code.builder, shape[:-1], arrays) as starts:
        yield from loops.row_elements(code.builder, shape[-1], arrays, starts)


def _common_shape(code: CallSite, arrays: list[Strided]) -> list[ir.Value]:
    shape = [INDEX(1)] * max(len(array.shape) for array in arrays)
    for array in arrays:
        for dim in range(-len(array.shape), 0):
            is_one = equal(code.builder, array.shape[dim], 1)
            shape[dim] = code.builder.select(is_one, shape[dim], array.shape[dim])
    return shape


def _broadcast(code: CallSite, array: Strided, target: Strided) -> Strided:
    builder, strides, fit = code.builder, [INDEX(0)] * len(target.shape), []
    for dim in range(-len(array.shape), 0):
        is_equal = equal(builder, array.shape[dim], target.shape[dim])
        fit.append(builder.or_(is_equal, equal(builder, array.shape[dim], 1)))
        strides[dim] = builder.select(is_equal, array.strides[dim], INDEX(0))
    misfit = builder.not_(loops.every(builder, fit))
    code.raise_if(misfit, ValueError, "operands could not be broadcast together")
    return dataclasses.replace(array, strides=strides)


def _extent(builder: ir.IRBuilder, array: Strided) -> tuple[ir.Value, ir.Value]:
    low = builder.ptrtoint(array.data, INDEX)
    high = builder.add(low, array.itemsize)
    for length, stride in zip(array.shape, array.strides, strict=True):
        reach = builder.mul(builder.sub(length, INDEX(1)), stride)
        is_backward = cgutils.is_neg_int(builder, reach)
        low = builder.select(is_backward, builder.add(low, reach), low)
        high = builder.select(is_backward, high, builder.add(high, reach))
    return low, high


def _copied_if_overlapping(
    code: CallSite, array: Strided, target: Strided
) -> tuple[Strided, ir.Value]:
    """As in NumPy, `a[1:] += a[:-1]` reads the old values. Also returns the copy's owner."""
    builder, before = code.builder, code.builder.block
    (low, high), (target_low, target_high) = _extent(builder, array), _extent(builder, target)
    overlaps = builder.and_(
        builder.icmp_unsigned("<", low, target_high), builder.icmp_unsigned("<", target_low, high)
    )
    with cgutils.if_unlikely(builder, overlaps):
        kind = types.Array(array.dtype, len(array.shape), "C")
        value = loops.allocate(code, kind, array.shape)
        copy = Strided.of(code, kind, value)
        owner = code.context.make_array(kind)(code.context, builder, value).meminfo
        with loops.positions(builder, array.shape, [copy, array]) as (to, source):
            copy.store(code, to, array.load(code, source))
        copied = builder.block

    def either(original: ir.Value, of_copy: ir.Value) -> ir.Value:
        merged = builder.phi(original.type)
        merged.add_incoming(original, before)
        merged.add_incoming(of_copy, copied)
        return merged

    data, strides = either(array.data, copy.data), list(map(either, array.strides, copy.strides))
    return Strided(array.dtype, data, array.shape, strides), either(owner.type(None), owner)
