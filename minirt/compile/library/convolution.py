"""`convolution`: a matrix product whose left factor is read from the padded input by offsets."""

from collections.abc import Sequence

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.library import gemm, windows
from minirt.compile.library.loops import (
    Index,
    lanes_for,
    multiply_add,
    nest,
    offset_of,
    strides_of,
    times,
)
from minirt.compile.library.products import accumulator_dtype
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable
from minirt.compile.llvm.registers import I64


def expand(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value]:
    dtype = accumulator_dtype(op.result.dtype)
    x, kernel = (b.convert(each, dtype) for each in op.operands)
    if dtype.kind != "c":
        return [b.convert(_real(b, op, x, kernel), op.result.dtype)]
    (xr, xi), (kr, ki) = (
        [b.elementwise(part, z) for part in ("real", "imag")] for z in (x, kernel)
    )
    real = b.elementwise("subtract", _real(b, op, xr, kr), _real(b, op, xi, ki))
    imag = b.elementwise("add", _real(b, op, xr, ki), _real(b, op, xi, kr))
    return [b.elementwise("complex", real, imag)]


def _real(b: ir.Builder, op: ir.Op, x: ir.Value, kernel: ir.Value) -> ir.Value:
    attrs, shape = op.attrs, op.result.shape
    padding, holes = ((0, 0), *attrs["padding"], (0, 0)), (1, *attrs["input_dilations"], 1)
    x = windows.padded(b, x, b.constant(0, x.dtype), padding, holes)
    config = {
        name: attrs[name]
        for name in ("strides", "kernel_dilations", "feature_groups", "batch_groups")
    }
    is_depthwise = kernel.shape[-2:] == (1, attrs["feature_groups"]) and attrs["batch_groups"] == 1
    target = "depthwise_convolution" if is_depthwise else "convolution"
    return b.custom_call(target, [x, kernel], [ir.Type(x.dtype, shape)], config)[0]


def _offset_table(e: Emitter, shape: ir.Shape, strides: Sequence[Index]) -> llvm.Value:
    table = e.scratch(e.product([*shape, ir.INDEX.itemsize]))
    with nest(e, shape) as index:
        place = offset_of(e, index, strides_of(e, shape))
        e.store(offset_of(e, index, strides), table, place, ir.INDEX)
    return table


def emit(e: Emitter, op: ir.Op) -> None:
    (x, kernel), y, config = op.operands, op.result, op.attrs["config"]
    batch, *space, _ = strides_of(e, x.shape)
    steps, taps = (
        [times(e, *pair) for pair in zip(space, config[name], strict=True)]
        for name in ("strides", "kernel_dilations")
    )
    rows = _offset_table(e, y.shape[:-1], [batch, *steps])
    columns = _offset_table(e, kernel.shape[:-1], [*taps, 1])
    groups, features = config["feature_groups"] * config["batch_groups"], e.product(y.shape[-1:])
    m, k = e.product(y.shape[:-1]), e.product(kernel.shape[:-1])
    n = features // groups if isinstance(features, int) else e.builder.sdiv(features, I64(groups))
    if config["batch_groups"] > 1:
        group_stride = times(e, e.length(y.shape[0]), batch)
    else:
        group_stride = e.length(kernel.shape[-2])
    packed = gemm.workspace(e, n, k, y.dtype)
    with e.loop(groups) as group:
        a, b, c = (
            e.at(e.pointer(array), times(e, group, stride), y.dtype)
            for array, stride in ((x, group_stride), (kernel, n), (y, n))
        )
        problem = gemm.Problem(m, n, k, a, 0, 0, b, features, 1, c, features, rows, columns)
        gemm.multiply(e, y.dtype, problem, packed)


def emit_depthwise(e: Emitter, op: ir.Op) -> None:
    """Each feature has a filter of its own. Vectors run along the features or, if there is only
    one, along the last spatial axis."""
    (x, kernel), y, config, builder = op.operands, op.result, op.attrs["config"], e.builder
    dtype, is_single = y.dtype, y.shape[-1] == 1 and y.ndim > 2
    rank = y.ndim - is_single
    window = (1, *kernel.shape[:-2], 1)[:rank]
    strides, dilations = ((1, *config[name], 1)[:rank] for name in ("strides", "kernel_dilations"))
    kernel_strides = (0, *strides_of(e, kernel.shape)[:-2], 0)[:rank]
    sliding = windows.Sliding(e, x.shape[:rank], y.shape[:rank], window, strides, dilations)
    for index, width in sliding.results(lanes_for([y])):
        total = Variable(e, registers.splat(builder, registers.zero(dtype), width))
        with nest(e, window) as tap:
            place = offset_of(e, tap, kernel_strides)
            if is_single:
                weight = registers.splat(builder, e.load(e.pointer(kernel), place, dtype), width)
            else:
                weight = e.load(e.pointer(kernel), builder.add(place, index[-1]), dtype, width)
            element = e.load(e.pointer(x), sliding.source(index, tap), dtype, width)
            total.set(multiply_add(e, dtype, element, weight, total.get()))
        e.store(total.get(), e.pointer(y), sliding.target(index), dtype)
