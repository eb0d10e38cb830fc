"""Calls of the collectives and host channels. `collectives/calls.py` has the convention."""

import zlib
from collections.abc import Sequence

import numpy as np
from llvmlite import ir as llvm

from minirt.collectives import calls, ops, reduce_ops_native
from minirt.collectives.communicator_native import NOBODY
from minirt.collectives.groups import ReplicaGroups
from minirt.collectives.groups.resolve import group_key
from minirt.compile import ir
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Number, as_i64
from minirt.compile.llvm.registers import I8, I64, POINTER
from minirt.compile.passes.code_motion import builtin_reduction
from minirt.core.dtypes import KERNEL_DTYPES
from minirt.devices.host_io import host_io_native
from minirt.native.language.functions import NativeFunction
from minirt.native.operand_native import Operand
from minirt.native.strided_native import StridedArray

_ALL_DEVICES = group_key(None, None, False)
_Function = NativeFunction[..., bool]


def describe(emitter: Emitter, view: llvm.Value, x: ir.Value, data: llvm.Value) -> llvm.Value:
    """Fill the `StridedArray` at `view` for a dense array like `x`, and return it."""
    lengths = [n if isinstance(n, int) else emitter.length(n) for n in x.shape]
    strides: list[Number] = [x.dtype.itemsize]
    for n in reversed(lengths[1:]):
        if isinstance(n, int) and isinstance(strides[0], int):
            strides.insert(0, min(n * strides[0], 2**62))
        else:
            strides.insert(0, emitter.builder.mul(as_i64(n), as_i64(strides[0])))
    layout = emitter.words([*lengths, *strides])
    emitter.write(
        StridedArray,
        view,
        data=data,
        ndim=x.ndim,
        itemsize=x.dtype.itemsize,
        shape=layout,
        strides=emitter.offset(layout, 8 * x.ndim),
        owner=0,
    )
    return view


def new_view(emitter: Emitter, x: ir.Value, data: llvm.Value) -> llvm.Value:
    return describe(emitter, emitter.shared_stack("view", StridedArray.SIZE), x, data)


class RuntimeCalls:
    def __init__(self, emitter: Emitter, group_keys: list[str]) -> None:
        self._emitter = emitter
        self.group_keys = group_keys

    def emit(self, op: ir.Op) -> None:
        """A collective, `send` or `recv`."""
        emitter, attrs = self._emitter, op.attrs
        match op.name:
            case "all_reduce":
                number, functions = self._reduction(op)
                self._move(calls.all_reduce, op, number, reduce_ops=functions)
            case "reduce_scatter":
                number, functions = self._reduction(op)
                self._move(calls.psum_scatter, op, attrs["axis"], 1, number, reduce_ops=functions)
            case "all_gather":
                self._move(calls.all_gather, op, attrs["axis"], 1)
            case "all_to_all":
                self._move(calls.all_to_all, op, attrs["split_axis"], attrs["concat_axis"], 1)
            case "collective_broadcast":
                self._move(calls.pbroadcast, op, emitter.length(attrs["source"]))
            case "collective_permute":
                self._permute(op)
            case "ragged_all_to_all":
                self._ragged_all_to_all(op)
            case "exchange":
                self._exchange(op)
            case _:
                (x,) = (*op.operands, *op.results)
                transfer = host_io_native.send if op.name == "send" else host_io_native.recv
                self._call(transfer, [(x, x)], [attrs["channel"]])

    def _key_index(self, op: ir.Op) -> int:
        groups = op.attrs.get("groups")
        is_everyone = groups is None or groups == (tuple(range(len(groups[0]))),)
        if is_everyone and op.name != "reduce_scatter":  # That key cuts axis by axis.
            key = _ALL_DEVICES
        else:
            key = group_key(ReplicaGroups(op.attrs["groups"]), None, False)
        if key not in self.group_keys:
            self.group_keys.append(key)
        return self.group_keys.index(key)

    def _call(
        self,
        function: _Function,
        pairs: Sequence[tuple[ir.Value, ir.Value]],
        words: Sequence[Number],
        reduce_ops: Sequence[Number] = (),
    ) -> None:
        """Each pair is an operand's source and target."""
        emitter = self._emitter
        operands = emitter.shared_stack("operands", Operand.SIZE * len(pairs))
        for index, (source, target) in enumerate(pairs):
            operand = emitter.offset(operands, Operand.SIZE * index)
            for name, x in (("source", source), ("target", target)):
                describe(emitter, emitter.field(Operand, operand, name), x, emitter.pointer(x))
            dtype = source.dtype
            dtype = dtype if dtype in KERNEL_DTYPES else np.dtype(f"u{dtype.itemsize}")
            emitter.write(
                Operand,
                operand,
                has_target=1,
                dtype=KERNEL_DTYPES.index(dtype),
                reduce_op=reduce_ops[index] if reduce_ops else 0,
                convert=0,
            )
        status = emitter.call(function.symbol, I64, [operands, *map(as_i64, (len(pairs), *words))])
        emitter.abort_if(emitter.builder.icmp_unsigned("==", status, I64(0)))

    def _move(
        self, function: _Function, op: ir.Op, *words: Number, reduce_ops: Sequence[Number] = ()
    ) -> None:
        pairs = list(zip(op.operands, op.results, strict=True))
        self._call(function, pairs, [self._key_index(op), *words], reduce_ops)

    def _reduction(self, op: ir.Op) -> tuple[int, list[Number]]:
        """The runtime's number for the body, and the function for each operand."""
        if name := builtin_reduction(op):
            functions = [reduce_ops_native.reduce_op_for(x.dtype, name) for x in op.operands]
            return ops.REDUCTIONS.index(name), [self._emitter.address(f.symbol) for f in functions]
        combine = self._emitter.address(_combine_records(self._emitter.module, op.regions[0]).name)
        return ops.CUSTOM, [combine] * len(op.operands)

    def _ragged_all_to_all(self, op: ir.Op) -> None:
        emitter, (rows, counts) = self._emitter, op.operands
        received = ir.Value(counts.dtype, counts.shape)
        emitter.pointers[received] = emitter.scratch(emitter.nbytes(counts))
        words = [self._key_index(op), new_view(emitter, counts, emitter.pointer(counts))]
        self._call(calls.ragged_all_to_all, [(rows, op.result), (received, received)], words)

    def _exchange(self, op: ir.Op) -> None:
        emitter, (x, *tables) = self._emitter, op.operands
        words: list[Number] = [self._key_index(op), op.attrs["split_axis"], op.attrs["concat_axis"]]
        for table in tables:
            words += [emitter.pointer(table), emitter.length(table.shape[0])]
        self._call(calls.exchange, [(x, op.result)], words)

    def _permute(self, op: ir.Op) -> None:
        sources, targets = np.array(op.attrs["pairs"], np.int64).reshape(-1, 2).T
        partners = np.full((np.max([sources, targets], initial=-1) + 1, 2), NOBODY, np.int64)
        partners[targets, 0], partners[sources, 1] = sources, targets
        table = partners.tobytes()
        words = self._emitter.data(table), len(partners), zlib.crc32(table)
        self._move(calls.ppermute_by_table, op, *words)


def _combine_records(module: llvm.Module, body: ir.Region) -> llvm.Function:
    """`combine(left, right, count)`, which folds records with an element of each operand."""
    kind = llvm.FunctionType(I64, [POINTER, POINTER, I64])
    function = llvm.Function(module, kind, module.get_unique_name("combine"))
    code, (left, right, count) = Emitter(function), function.args
    dtypes = [x.dtype for x in body.results]
    offsets, size = reduce_ops_native.record_layout([dtype.itemsize for dtype in dtypes])
    with code.loop(count) as index:
        record = llvm.ArrayType(I8, size)
        starts = [code.builder.gep(side, [index], source_etype=record) for side in (left, right)]
        fields = [code.offset(start, offset) for start in starts for offset in offsets]
        elements = [code.load(at, 0, dtype) for at, dtype in zip(fields, dtypes * 2, strict=True)]
        for x, at, dtype in zip(code.apply(body, elements), fields, dtypes, strict=False):
            code.store(x, at, 0, dtype)
    code.builder.ret(I64(0))
    return function
