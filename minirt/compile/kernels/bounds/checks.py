"""The code of one check, and of the `IndexError` that it raises."""

import functools
import itertools
from collections.abc import Sequence

from llvmlite import ir
from numba import types
from numba.core import callconv, cgutils
from numba.core.base import BaseContext
from numba.core.lowering import Lower

from minirt.compile.kernels import numba_internals
from minirt.compile.kernels.exceptions.decoding import ExceptionRecord
from minirt.native.language.intrinsics import I64
from minirt.native.language.structs import WORD


def axes_of(kinds: Sequence[types.Type], ndim: int) -> list[int] | None:
    """The first axis that each item of an index takes. None for an index that is not NumPy's."""
    counts: list[int | None] = []
    for kind in kinds:
        if isinstance(kind, types.Integer | types.SliceType | types.Array):
            counts.append(kind.ndim if is_mask(kind) else 1)
        elif isinstance(kind, types.NoneType | types.EllipsisType):
            counts.append(0 if kind == types.none else None)
        else:
            return None
    rest = ndim - sum(filter(None, counts))
    filled = [rest if count is None else count for count in counts]
    return [sum(filled[:position]) for position in range(len(kinds))]


def is_mask(kind: types.Type) -> bool:
    return isinstance(kind, types.Array) and isinstance(kind.dtype, types.Boolean)


def wrapped(builder: ir.IRBuilder, index: ir.Value, length: ir.Value) -> ir.Value:
    return builder.select(cgutils.is_neg_int(builder, index), builder.add(index, length), index)


def checked_index(
    lower: Lower, index: ir.Value, is_signed: bool, length: ir.Value, axis: int | None
) -> ir.Value:
    """`index` counted from the start. One comparison finds both a negative and a large one."""
    builder, before = lower.builder, lower.builder.block
    where = "size" if axis is None else f"axis {axis} with size"
    with cgutils.if_unlikely(builder, builder.icmp_unsigned(">=", index, length)):
        from_end = wrapped(builder, index, length) if is_signed else index
        is_outside = builder.icmp_unsigned(">=", from_end, length)
        _raise_if(lower, is_outside, f"index {{}} is out of bounds for {where} {{}}", index, length)
        after = builder.block
    found = builder.phi(I64)
    found.add_incoming(index, before)
    found.add_incoming(from_end, after)
    return found


def check_mask(lower: Lower, own: ir.Value, length: ir.Value, axis: int) -> None:
    message = (
        f"boolean index did not match indexed array along axis {axis}; size of axis is {{}} but "
        "size of corresponding boolean axis is {}"
    )
    _raise_if(lower, lower.builder.icmp_signed("!=", own, length), message, length, own)


def check_broadcast(lower: Lower, shapes: Sequence[Sequence[ir.Value]]) -> None:
    """Of the arrays in one index."""
    builder = lower.builder
    message = (
        "shape mismatch: indexing arrays could not be broadcast together with lengths {} and {}"
    )
    for first, second in itertools.combinations(shapes, 2):
        for a, b in zip(reversed(first), reversed(second), strict=False):
            differ = (builder.icmp_signed("!=", *p) for p in [(a, b), (a, I64(1)), (b, I64(1))])
            _raise_if(lower, functools.reduce(builder.and_, differ), message, a, b)


def _raise_if(lower: Lower, condition: ir.Value, message: str, *numbers: ir.Value) -> None:
    """numba's own way to put numbers into an exception is slow to compile, and leaks if caught."""
    builder = lower.builder
    with cgutils.if_unlikely(builder, condition):
        if numba_internals.is_in_try_block(builder):
            lower.return_exception(IndexError, loc=lower.loc)
        else:
            lower.set_exception(IndexError, (message,), loc=lower.loc)
            slot = builder.function.args[1]
            builder.call(_add_numbers(lower.context, builder.module), [slot, *numbers])
            builder.ret(callconv.RETCODE_USEREXC)


def _add_numbers(context: BaseContext, module: ir.Module) -> ir.Function:
    """Replaces the exception record in a slot by a copy, which the launch frees, with numbers."""
    kind = ir.FunctionType(ir.VoidType(), [callconv.excinfo_ptr_t.as_pointer(), I64, I64])
    function = cgutils.get_or_insert_function(module, kind, "minirt.add_numbers")
    if not function.is_declaration:
        return function
    function.linkage = "linkonce_odr"
    for attribute in ("noinline", "cold", "nounwind"):
        function.attributes.add(attribute)
    builder, (slot, *numbers) = ir.IRBuilder(function.append_basic_block()), function.args
    nrt, nbytes = context.nrt, I64(ExceptionRecord.SIZE)
    owner = nrt.meminfo_alloc_aligned_unchecked(builder, nbytes, WORD)
    with builder.if_then(cgutils.is_not_null(builder, owner)):
        copy = builder.bitcast(nrt.meminfo_data(builder, owner), callconv.excinfo_ptr_t)
        builder.store(builder.load(builder.load(slot)), copy)
        words = builder.bitcast(copy, I64.as_pointer())
        for name, value in zip(
            ("box_arguments", "first", "second"), (I64(1), *numbers), strict=True
        ):
            word = ExceptionRecord.FIELDS[name].offset // WORD
            builder.store(value, builder.gep(words, [I64(word)]))
        builder.store(copy, slot)
    builder.ret_void()
    return function
