"""Emits the code that moves values between numba's form and `StridedArray` structs."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.np.numpy_support import as_dtype

from minirt.compile.kernels.numba_internals import struct_value
from minirt.compile.kernels.value_types import make_tuple
from minirt.compile.kernels.weak_types import strong
from minirt.native.language.intrinsics import I64, word_pointer
from minirt.native.language.structs import WORD, Struct
from minirt.native.strided_native import StridedArray

_VIEWS_PER_BLOCK = 8
_MOST_VISIBLE_WORDS = 256


def failure(builder: ir.IRBuilder, status: Any) -> tuple[ir.Value, ir.Value]:
    """numba's status as two words: its code, and the exception's record or 0."""
    record = builder.select(status.is_user_exc, builder.ptrtoint(status.excinfoptr, I64), I64(0))
    return builder.sext(status.code, I64), record


def array_at(
    context: BaseContext,
    builder: ir.IRBuilder,
    kind: types.Array,
    data: ir.Value,
    shape: Sequence[ir.Value],
    strides: Sequence[ir.Value],
    owner: ir.Value | None = None,
) -> ir.Value:
    """numba's value for memory that is there already."""
    from numba.np.arrayobj import populate_array  # slow to import, and a warm start emits none

    array = context.make_array(kind)(context, builder)
    data, itemsize = builder.bitcast(data, array.data.type), as_dtype(kind.dtype).itemsize
    populate_array(array, data, shape, strides, itemsize, owner)
    return struct_value(array)


class ViewBuilder:
    """Addresses are 64-bit integers here, as in the runtime's own language."""

    def __init__(self, context: BaseContext, builder: ir.IRBuilder) -> None:
        self.context = context
        self.builder = builder
        self.view_count = 0

    def _count_view(self) -> None:
        """Ends the basic block after every few views, by a branch that LLVM cannot see through.

        Its instruction selector and schedulers take time quadratic in a block's length.
        """
        self.view_count += 1
        if self.view_count % _VIEWS_PER_BLOCK == 0:
            builder = self.builder
            zero = builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [I64(0)], side_effect=True)
            with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, zero)):
                trap = ir.FunctionType(ir.VoidType(), [])
                builder.call(cgutils.get_or_insert_function(builder.module, trap, "llvm.trap"), [])

    def reserve(self, nbytes: int, *, zeroed: bool = True) -> ir.Value:
        builder, words = self.builder, max(1, -(-nbytes // WORD))
        with builder.goto_entry_block():
            area = builder.alloca(ir.ArrayType(I64, words))
            if zeroed:
                cgutils.memset(builder, area, I64(WORD * words), 0)
        address = builder.ptrtoint(area, I64)
        if words <= _MOST_VISIBLE_WORDS:
            return address
        # At each use of a stack slot, LLVM would look at all its other uses.
        return builder.asm(ir.FunctionType(I64, [I64]), "", "=r,0", [address], side_effect=True)

    def offset(self, address: ir.Value, nbytes: int) -> ir.Value:
        return self.builder.ptrtoint(self._field(address, nbytes), I64)

    def load(self, address: ir.Value, nbytes: int) -> ir.Value:
        return self.builder.load(self._field(address, nbytes))

    def _field(self, address: ir.Value, nbytes: int) -> ir.Value:
        if getattr(address, "opname", None) == "ptrtoint":  # LLVM is slow to see through integers
            start = self.builder.bitcast(address.operands[0], I64.as_pointer())
        else:
            start = word_pointer(self.builder, address)
        return self.builder.gep(start, [I64(nbytes // WORD)])

    def store(self, address: ir.Value, nbytes: int, value: ir.Value) -> None:
        if isinstance(value, int):
            value = I64(value)
        elif isinstance(value.type, ir.PointerType):
            value = self.builder.ptrtoint(value, I64)
        self.builder.store(value, self._field(address, nbytes))

    def fill(self, struct: type[Struct], address: ir.Value, **fields: ir.Value | int) -> None:
        for name, value in fields.items():
            self.store(address, struct.FIELDS[name].offset, value)

    def words(self, values: Sequence[ir.Value]) -> ir.Value:
        address = self.reserve(WORD * len(values), zeroed=False)
        for index, value in enumerate(values):
            self.store(address, WORD * index, value)
        return address

    def fill_view(
        self,
        view: ir.Value,
        data: ir.Value,
        itemsize: int,
        shape: Sequence[ir.Value],
        strides: Sequence[ir.Value],
        owner: ir.Value = 0,
    ) -> None:
        self._count_view()
        self.fill(StridedArray, view, data=data, ndim=len(shape), itemsize=itemsize, owner=owner)
        sizes = self.words([*shape, *strides]) if shape else 0
        steps = self.offset(sizes, WORD * len(shape)) if shape else 0
        self.fill(StridedArray, view, shape=sizes, strides=steps)

    def write_view(self, view: ir.Value, kind: types.Type, value: ir.Value) -> None:
        """Make `view` describe a scalar or an array. It borrows the value."""
        if isinstance(kind, types.Array):
            array = self.context.make_array(kind)(self.context, self.builder, value)
            shape = cgutils.unpack_tuple(self.builder, array.shape, kind.ndim)
            strides = cgutils.unpack_tuple(self.builder, array.strides, kind.ndim)
            itemsize = as_dtype(kind.dtype).itemsize
            self.fill_view(view, array.data, itemsize, shape, strides, array.meminfo)
        else:
            number = types.unliteral(kind)
            slot = cgutils.alloca_once(self.builder, self.context.get_data_type(number))
            if isinstance(kind, types.Literal):  # numba can cast a bool only within a function
                value = self.context.get_constant_generic(self.builder, number, kind.literal_value)
            else:
                value = self.context.cast(self.builder, value, kind, number)
            self.context.pack_value(self.builder, number, value, slot)
            self.fill_view(view, slot, as_dtype(number).itemsize, (), ())

    def prepare_result(self, view: ir.Value, dtype: np.dtype, ndim: int, is_array: bool) -> None:
        """Give `view` room for a scalar, or for the shape of an array that a callee allocates."""
        data = 0 if is_array else self.reserve(dtype.itemsize)
        self.fill_view(view, data, dtype.itemsize, [0] * ndim, [0] * ndim)

    def read(self, kind: types.Type, views: Iterator[ir.Value], *, owned: bool) -> ir.Value:
        """As `read_view`, for nested tuples with a view for each leaf."""
        if isinstance(kind, types.BaseTuple):
            items = (self.read(item, views, owned=owned) for item in kind)
            return make_tuple(self.context, self.builder, kind, items, on_stack=not owned)
        if isinstance(kind, types.Omitted | types.NoneType):
            return self.context.get_constant_null(kind)
        return self.read_view(next(views), strong(kind), owned=owned)

    def read_view(self, view: ir.Value, kind: types.Type, *, owned: bool) -> ir.Value:
        """The value that `view` describes. An owned array takes over a reference to its memory."""

        def field(name: str) -> ir.Value:
            return self.load(view, StridedArray.FIELDS[name].offset)

        self._count_view()
        number = getattr(kind, "dtype", kind)
        data = self.builder.inttoptr(field("data"), self.context.get_data_type(number).as_pointer())
        if not isinstance(kind, types.Array):
            return self.context.unpack_value(self.builder, number, data)
        shape, strides = (
            [self.load(field(name), WORD * dim) for dim in range(kind.ndim)]
            for name in ("shape", "strides")
        )
        owner = self.builder.inttoptr(field("owner"), cgutils.voidptr_t) if owned else None
        return array_at(self.context, self.builder, kind, data, shape, strides, owner)
