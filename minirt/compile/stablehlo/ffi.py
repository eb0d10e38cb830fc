"""A `custom_call` of a handler for XLA's FFI: its attributes, layouts and aliases."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir as mlir
from jaxlib.mlir.dialects import stablehlo

from minirt.compile import ir
from minirt.compile.ir.costs import factorisation_cycles
from minirt.compile.library.ffi import calls, targets
from minirt.compile.library.ffi.calls import Attributes, Buffer, Call
from minirt.compile.stablehlo.attributes import element_dtype, flat_types
from minirt.compile.stablehlo.hlo_ops import HloOp, static
from minirt.errors import CompileError

_ARRAYS: dict[Any, str] = {
    mlir.DenseI8ArrayAttr: "int8",
    mlir.DenseI16ArrayAttr: "int16",
    mlir.DenseI32ArrayAttr: "int32",
    mlir.DenseI64ArrayAttr: "int64",
    mlir.DenseF32ArrayAttr: "float32",
    mlir.DenseF64ArrayAttr: "float64",
}
_ELEMENTWISE = ("cpu_lgamma_ffi", "cpu_digamma_ffi")
_ELEMENT_CYCLES = 10


def describe(hlo: HloOp) -> Call:
    op, target = hlo.op, hlo["call_target_name"]
    names = (name for name in ("mhlo.backend_config", "backend_config") if name in op.attributes)
    config = next((op.attributes[name] for name in names), None)
    aliases = map(stablehlo.OutputOperandAlias, hlo.get("output_operand_aliases", ()))
    return Call(
        target,
        _attributes(config, target) if isinstance(config, mlir.DictAttr) else (),
        list(_buffers(x.type for x in op.operands)),
        list(_buffers(x.type for x in op.results)),
        [([*alias.output_tuple_indices, 0][0], alias.operand_index) for alias in aliases],
        (hlo.context.num_replicas, hlo.context.num_partitions),
    )


def orders(hlo: HloOp, name: str, count: int) -> list[tuple[int, ...] | None]:
    """For each operand or result, its axes from the slowest in memory to the fastest, if given."""
    if name not in hlo.op.attributes:
        return [None] * count
    layouts: Any = hlo.op.attributes[name]
    return [tuple(layout)[::-1] for layout in layouts]


def rule(hlo: HloOp) -> Sequence[ir.Value]:
    b, call = hlo.b, _shared_among_cores(describe(hlo))
    targets.handler_of(call.target)  # so that it is refused before any code is written
    if targets.is_lapack(call.target) and call.operands and all(0 in x.dims for x in call.operands):
        # jaxlib's handlers may abort on an empty matrix. Its factors are empty, and its status 0.
        return [b.full(shape, 0, dtype) for dtype, shape in hlo.types]
    given = zip(hlo.operands, orders(hlo, "operand_layouts", len(hlo.operands)), strict=True)
    operands = [b.transpose(x, order) if order else x for x, order in given]
    wanted = orders(hlo, "result_layouts", len(hlo.types))
    types = [
        ir.Type(dtype, tuple(shape[axis] for axis in order) if order else shape)
        for (dtype, shape), order in zip(hlo.types, wanted, strict=True)
    ]
    results = calls.add_call(b, call, operands, types, hlo.get("has_side_effect", False))
    return [
        b.transpose(x, np.argsort(order).tolist()) if order else x
        for x, order in zip(results, wanted, strict=True)
    ]


def _shared_among_cores(call: Call) -> Call:
    """jaxlib's own handlers treat the items of a stack alike, and so can take any part of it."""
    if call.target in _ELEMENTWISE:
        ndim = len(call.operands[0].dims)
        return dataclasses.replace(call, stack_ndim=ndim, item_cycles=_ELEMENT_CYCLES)
    if targets.is_lapack(call.target) and call.operands:
        *stack, m, n = (1, 1, *max((x.dims for x in call.operands), key=len))
        stack = stack[2:]
        if all(x.dims[: len(stack)] == tuple(stack) for x in (*call.operands, *call.results)):
            cycles = factorisation_cycles(max(m, n), min(m, n))
            return dataclasses.replace(call, stack_ndim=len(stack), item_cycles=cycles)
    return call


def _buffers(types: Iterable[mlir.Type]) -> Iterator[Buffer]:
    for type in types:
        if isinstance(type, mlir.TupleType):
            yield from _buffers(map(type.get_type, range(type.num_types)))
        elif isinstance(type, mlir.RankedTensorType):
            ((dtype, shape),) = flat_types(type)
            yield Buffer(dtype.name, static(shape))
        else:
            yield Buffer("token", ())


def _attributes(entries: mlir.DictAttr, target: str) -> Attributes:
    named = sorted((entries[i].name.encode(), i) for i in range(len(entries)))
    return tuple((name, _value(entries[i].attr, name.decode(), target)) for name, i in named)


def _value(attribute: Any, name: str, target: str) -> Any:
    if isinstance(attribute, mlir.DictAttr):
        return _attributes(attribute, target)
    if isinstance(attribute, mlir.StringAttr):
        return attribute.value_bytes
    if isinstance(attribute, mlir.BoolAttr):
        return np.bool_(attribute.value)
    if type(attribute) in _ARRAYS:
        return np.array(list(attribute), _ARRAYS[type(attribute)])
    is_dense = isinstance(attribute, mlir.DenseElementsAttr)
    if is_dense or isinstance(attribute, mlir.IntegerAttr | mlir.FloatAttr):
        dtype = element_dtype(attribute.type.element_type if is_dense else attribute.type)
        if dtype is not None and dtype.kind in "biuf" and dtype.type.__module__ == "numpy":
            return np.array(attribute).ravel() if is_dense else dtype.type(attribute.value)
    raise CompileError(
        f"Unsupported attribute type for attribute: {name}, of the custom call {target}. Give "
        "numbers, NumPy arrays, text, or dicts of them."
    )
