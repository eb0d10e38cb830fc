"""Loops over arrays of any strides, in LLVM IR."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.np import ufunc_db
from numba.np.numpy_support import as_dtype, ufunc_find_matching_loop

from minirt.compile.kernels import numba_internals
from minirt.compile.kernels.library.emitted import CallSite

INDEX = ir.IntType(64)
BYTES = ir.IntType(8).as_pointer()


@dataclasses.dataclass(frozen=True)
class Strided:
    """Elements in memory. Strides are in bytes, and 0 along a dimension that is broadcast."""

    dtype: types.Type
    data: ir.Value
    shape: Sequence[ir.Value]
    strides: Sequence[ir.Value]

    @classmethod
    def of(cls, code: CallSite, kind: types.Array, value: ir.Value) -> Self:
        builder = code.builder
        array = code.context.make_array(kind)(code.context, builder, value)
        shape = cgutils.unpack_tuple(builder, array.shape, kind.ndim)
        strides = cgutils.unpack_tuple(builder, array.strides, kind.ndim)
        if kind.layout in "CF" and kind.ndim:  # a constant lets LLVM drop the strided loop
            strides[-1 if kind.layout == "C" else 0] = INDEX(as_dtype(kind.dtype).itemsize)
        return cls(kind.dtype, builder.bitcast(array.data, BYTES), shape, strides)

    @property
    def itemsize(self) -> ir.Value:
        return INDEX(as_dtype(self.dtype).itemsize)

    def load(self, code: CallSite, address: ir.Value) -> ir.Value:
        return code.context.unpack_value(code.builder, self.dtype, self._typed(code, address), 1)

    def store(self, code: CallSite, address: ir.Value, value: ir.Value) -> None:
        code.context.pack_value(code.builder, self.dtype, value, self._typed(code, address), 1)

    def _typed(self, code: CallSite, address: ir.Value) -> ir.Value:
        return code.builder.bitcast(address, code.context.get_data_type(self.dtype).as_pointer())


def advance(
    builder: ir.IRBuilder, address: ir.Value, index: ir.Value, stride: ir.Value
) -> ir.Value:
    return builder.gep(address, [builder.mul(index, stride)], inbounds=True)


def product(builder: ir.IRBuilder, lengths: Sequence[ir.Value]) -> ir.Value:
    total = INDEX(1)
    for length in lengths:
        total = builder.mul(total, length)
    return total


def equal(builder: ir.IRBuilder, left: ir.Value, right: ir.Value | int) -> ir.Value:
    return builder.icmp_signed("==", left, INDEX(right) if isinstance(right, int) else right)


def every(builder: ir.IRBuilder, conditions: Sequence[ir.Value]) -> ir.Value:
    found = cgutils.true_bit
    for condition in conditions:
        found = builder.and_(found, condition)
    return found


def allocate(code: CallSite, kind: types.Array, shape: Sequence[ir.Value]) -> ir.Value:
    return numba_internals.empty_array(code.context, code.builder, kind, shape)


def contiguous_strides(
    builder: ir.IRBuilder, shape: Sequence[ir.Value], itemsize: ir.Value
) -> list[ir.Value]:
    return [product(builder, [itemsize, *shape[dim + 1 :]]) for dim in range(len(shape))]


def merge_into_last(
    builder: ir.IRBuilder, shape: list[ir.Value], strides: Sequence[Sequence[ir.Value]]
) -> None:
    """Lengthen the last dimension by each earlier one that continues it in all of the arrays."""
    for dim in reversed(range(len(shape) - 1)):
        continues = every(
            builder, [equal(builder, s[dim], builder.mul(s[-1], shape[-1])) for s in strides]
        )
        shape[-1] = builder.select(continues, builder.mul(shape[-1], shape[dim]), shape[-1])
        shape[dim] = builder.select(continues, INDEX(1), shape[dim])


@contextlib.contextmanager
def positions(
    builder: ir.IRBuilder, shape: Sequence[ir.Value], arrays: Sequence[Strided]
) -> Iterator[list[ir.Value]]:
    """Loops over `shape`, the arrays' leading dimensions. Gives each array's current address."""
    with contextlib.ExitStack() as loops:
        addresses = [array.data for array in arrays]
        for dim, length in enumerate(shape):
            index = loops.enter_context(cgutils.for_range(builder, length)).index
            addresses = [
                advance(builder, address, index, array.strides[dim])
                for address, array in zip(addresses, arrays, strict=True)
            ]
        yield addresses


def row_elements(
    builder: ir.IRBuilder, length: ir.Value, arrays: Sequence[Strided], starts: Sequence[ir.Value]
) -> Iterator[list[ir.Value]]:
    """Loops over one row of each array, and gives the addresses of the current elements.

    The body of the `for` that takes them is emitted twice: LLVM vectorises the one for dense rows.
    """
    is_dense = every(builder, [equal(builder, a.strides[-1], a.itemsize) for a in arrays])
    with builder.if_else(is_dense, likely=True) as branches:
        steps = [a.itemsize for a in arrays], [a.strides[-1] for a in arrays]
        for branch, strides in zip(branches, steps, strict=True):
            with branch, cgutils.for_range(builder, length) as loop:
                pairs = zip(starts, strides, strict=True)
                yield [advance(builder, start, loop.index, stride) for start, stride in pairs]


def apply_ufunc(code: CallSite, ufunc: np.ufunc, kind: types.Type, *values: ir.Value) -> ir.Value:
    """One element of the ufunc's loop for operands of exactly this type."""
    loop = ufunc_find_matching_loop(ufunc, kinds := [kind] * len(values))
    signature = from_dtype(np.dtype(loop.ufunc_sig[-1]))(*kinds)
    implementation = ufunc_db.get_ufunc_info(ufunc)[loop.ufunc_sig]
    return implementation(code.context, code.builder, signature, values)


def advise(latch: ir.Block, *options: Sequence[object]) -> None:
    """Gives LLVM options for the loop that this block's last instruction repeats."""
    nodes = [latch.module.add_metadata([f"llvm.loop.{name}", *rest]) for name, *rest in options]
    identity = ir.MDValue(latch.module, nodes, str(len(latch.module.metadata)))
    identity.operands = (identity, *nodes)
    latch.terminator.set_metadata("llvm.loop", identity)
