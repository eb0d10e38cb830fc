"""The machine code of a runtime call: describe the operands, call, and pick up the results."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import callconv, cgutils

from minirt.compile.kernels import relocations
from minirt.compile.kernels.arguments import Argument, IntegerTable
from minirt.compile.kernels.library.emitted import CallSite
from minirt.compile.kernels.runtime_calls.call import (
    AllocatedResult,
    GroupKey,
    OperandSpec,
    RuntimeCall,
)
from minirt.compile.kernels.runtime_calls.joint_ops import JointOp
from minirt.compile.kernels.value_types import make_tuple, numba_type
from minirt.compile.kernels.views import ViewBuilder
from minirt.core.dtypes import KERNEL_DTYPES
from minirt.core.tree_util import tree_map
from minirt.devices.execution.python_context import LaunchAbortedError, outside_kernel_message
from minirt.errors import FailedPreconditionError
from minirt.native.language.functions import NativeFunction
from minirt.native.language.intrinsics import I64
from minirt.native.language.structs import WORD
from minirt.native.operand_native import Operand
from minirt.native.strided_native import StridedArray

_SOURCE = Operand.FIELDS["source"].offset
_TARGET = Operand.FIELDS["target"].offset


def target_type(operand: OperandSpec) -> types.Type:
    target = operand.target
    if not isinstance(target, AllocatedResult):
        return target and target.kind
    number = from_dtype(target.dtype)
    return types.Array(number, target.ndim, "C") if target.is_array else number


def result_type(call: RuntimeCall) -> types.Type:
    return numba_type(tree_map(target_type, call.result))


def _integers_as_array(items: Sequence[int]) -> np.ndarray:
    table = np.empty(len(items), np.int64)
    for index, item in enumerate(items):
        table[index] = item
    return table


def _pairs_as_array(items: Sequence[tuple[int, int]]) -> np.ndarray:
    table = np.empty((len(items), 2), np.int64)
    for index, (first, second) in enumerate(items):
        table[index, 0] = first
        table[index, 1] = second
    return table


class CallEmitter(ViewBuilder):
    def __init__(self, code: CallSite) -> None:
        super().__init__(code.context, code.builder)
        self._code, self._value = code, code.value
        self._temporaries: list[tuple[types.Type, ir.Value]] = []

    def emit(self, call: RuntimeCall, name: str) -> ir.Value:
        builder, message = self.builder, outside_kernel_message(name)
        function = relocations.function(builder, call.function.symbol, 2 + len(call.words))
        self._code.raise_if(cgutils.is_null(builder, function), FailedPreconditionError, message)
        first = self.reserve(Operand.SIZE * len(call.operands))
        addresses = {
            operand: self.offset(first, Operand.SIZE * index)
            for index, operand in enumerate(call.operands)
        }
        for operand, address in addresses.items():
            self._write_operand(operand, address)
        words = [first, I64(len(addresses)), *(self._word(word) for word in call.words)]
        succeeded = builder.call(function, words)
        for kind, value in self._temporaries:
            self._code.release(kind, value)
        with cgutils.if_unlikely(builder, builder.icmp_unsigned("==", succeeded, I64(0))):
            # A bare return, so that no `except` in this frame can swallow the abort.
            self.context.call_conv.set_static_user_exc(builder, LaunchAbortedError)
            builder.ret(callconv.RETCODE_USEREXC)
        return self._result(call.result, addresses)

    def _write_operand(self, operand: OperandSpec, address: ir.Value) -> None:
        if operand.source is not None:
            source = operand.source
            self.write_view(self.offset(address, _SOURCE), source.kind, self._value(source))
            self.fill(Operand, address, dtype=KERNEL_DTYPES.index(source.value_type().dtype))
        target, view = operand.target, self.offset(address, _TARGET)
        if isinstance(target, Argument):
            self.write_view(view, target.kind, self._value(target))
        elif target is not None:
            self.prepare_result(view, target.dtype, target.ndim, target.is_array)
        reduce_op, convert = map(self._address, (operand.reduce_op, operand.convert))
        allocates = isinstance(target, AllocatedResult) and target.is_array
        self.fill(
            Operand, address, has_target=int(not allocates), reduce_op=reduce_op, convert=convert
        )

    def _address(self, function: NativeFunction[..., Any] | JointOp | None) -> ir.Value:
        if isinstance(function, JointOp):
            return function.emit(self.context, self.builder.module)
        return relocations.function_address(self.builder, function.symbol) if function else I64(0)

    def _word(self, word: int | Argument | GroupKey | IntegerTable) -> ir.Value:
        if isinstance(word, GroupKey):
            return relocations.group_key_index(self.builder, word.text)
        if isinstance(word, IntegerTable):
            return self._table(word.rows, word.ndim)
        if isinstance(word, Argument):
            plain = types.unliteral(word.kind)
            return self._code.cast(self._value(word, plain), plain, types.int64)
        return I64(word)

    def _table(self, argument: Argument | np.ndarray, ndim: int) -> ir.Value:
        view, table = self.reserve(StridedArray.SIZE), types.Array(types.int64, ndim, "C")
        if isinstance(argument, np.ndarray):
            self.write_view(
                view, table, self.context.make_constant_array(self.builder, table, argument)
            )
            return view
        kind = argument.kind
        row = types.int64 if ndim == 1 else types.UniTuple(types.int64, 2)
        strides = [2 * WORD, WORD][-ndim:]
        if argument.is_tuple or isinstance(kind, types.Integer | types.Boolean):
            rows = argument.items() if argument.is_tuple else [argument]
            items = rows if ndim == 1 else [item for pair in rows for item in pair.items()]
            data = self.words([self._word(item) for item in items])
            self.fill_view(view, data, WORD, [len(rows), 2][:ndim], strides)
        elif isinstance(kind, types.List) and kind.dtype == row:
            from numba.cpython.listobj import ListInstance  # slow to import

            instance = ListInstance(self.context, self.builder, kind, self._value(argument))
            self.fill_view(view, instance.data, WORD, [instance.size, 2][:ndim], strides)
        elif argument.is_array and kind.dtype == types.int64:
            self.write_view(view, kind, self._value(argument))
        else:
            convert = _integers_as_array if ndim == 1 else _pairs_as_array
            value = self.context.compile_internal(
                self.builder, convert, table(kind), [self._value(argument)]
            )
            self._temporaries.append((table, value))
            self.write_view(view, table, value)
        return view

    def _result(self, tree: Any, addresses: dict[OperandSpec, ir.Value]) -> ir.Value:
        if tree is None:
            return self.context.get_dummy_value()
        if isinstance(tree, tuple):
            items = (self._result(item, addresses) for item in tree)
            kind = numba_type(tree_map(target_type, tree))
            return make_tuple(self.context, self.builder, kind, items)
        if isinstance(tree.target, Argument):
            return self._code.owned(tree.target)
        return self.read_view(self.offset(addresses[tree], _TARGET), target_type(tree), owned=True)
