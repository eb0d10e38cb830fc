"""Rules for reductions, windows, indexing, sorting and products."""

from collections.abc import Sequence

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from minirt.compile import ir
from minirt.compile.ir.index_maps import Windows
from minirt.compile.ir.structured_builder import Geometry
from minirt.compile.library import windows
from minirt.compile.library.top_k import top_k
from minirt.compile.stablehlo.hlo_ops import HloOp, Rule


def _operands_and_inits(hlo: HloOp) -> tuple[list[ir.Value], list[ir.Value]]:
    count = len(hlo.operands) // 2
    return hlo.promoted(hlo.operands[:count]), hlo.promoted(hlo.operands[count:])


def _reduce(hlo: HloOp) -> Sequence[ir.Value]:
    return hlo.b.reduce(*_operands_and_inits(hlo), hlo["dimensions"], hlo.body())


def _geometry(hlo: HloOp, rank: int, *dilations: str) -> Geometry:
    strides, *steps = (hlo.get(name, (1,) * rank) for name in ("window_strides", *dilations))
    padding = tuple((int(low), int(high)) for low, high in hlo.get("padding", [(0, 0)] * rank))
    return Geometry(strides, padding, *steps)


def _window(hlo: HloOp) -> tuple[tuple[int, ...], Geometry]:
    window = hlo.get("window_dimensions", (1,) * hlo.operands[0].ndim)
    return window, _geometry(hlo, len(window), "base_dilations", "window_dilations")


def _reduce_window(hlo: HloOp) -> Sequence[ir.Value]:
    operands, inits = _operands_and_inits(hlo)
    return windows.reduce_window(hlo.b, operands, inits, hlo.body(), hlo.shape, *_window(hlo))


def _select_and_scatter(hlo: HloOp) -> ir.Value:
    b, (x, *rest) = hlo.b, hlo.operands
    source, init = (b.convert(each, hlo.dtype) for each in rest)
    return b.select_and_scatter(x, source, init, hlo.body(0), hlo.body(1), *_window(hlo))


def _gather(hlo: HloOp) -> ir.Value:
    n, (x, indices) = stablehlo.GatherDimensionNumbers(hlo["dimension_numbers"]), hlo.operands
    axes = n.offset_dims, n.collapsed_slice_dims, n.start_index_map
    batching = n.operand_batching_dims, n.start_indices_batching_dims
    return hlo.b.gather(x, indices, hlo.shape, Windows.of(axes, n.index_vector_dim, batching))


def _scatter(hlo: HloOp) -> Sequence[ir.Value]:
    numbers = stablehlo.ScatterDimensionNumbers(hlo["scatter_dimension_numbers"])
    count = len(hlo.operands) // 2
    return hlo.b.scatter(
        hlo.promoted(hlo.operands[:count]),
        hlo.operands[count],
        hlo.promoted(hlo.operands[count + 1 :]),
        hlo.body(),
        update_window_dims=numbers.update_window_dims,
        inserted_window_dims=numbers.inserted_window_dims,
        scatter_dims_to_operand_dims=numbers.scattered_dims_to_operand_dims,
        index_vector_dim=numbers.index_vector_dim,
        input_batching_dims=numbers.input_batching_dims,
        scatter_indices_batching_dims=numbers.scatter_indices_batching_dims,
    )


def _sort(hlo: HloOp) -> Sequence[ir.Value]:
    axis = hlo.get("dimension", -1) % hlo.operands[0].ndim
    return hlo.b.sort(hlo.operands, axis, hlo.body(), stable=hlo.get("is_stable", False))


def first_along(b: ir.Builder, x: ir.Value, axis: int, count: ir.Length) -> ir.Value:
    return b.slice(x, (0,) * x.ndim, (*x.shape[:axis], count, *x.shape[axis + 1 :]))


def _top_k(hlo: HloOp) -> Sequence[ir.Value]:
    return top_k(hlo.b, hlo.operands[0], hlo["k"], largest=hlo.get("largest", True))


def _factors(hlo: HloOp) -> list[ir.Value]:
    """The operands of a product, in the widest of their dtypes and the result's."""
    dtypes = [hlo.dtype, *(x.dtype for x in hlo.operands)]
    if len(set(dtypes)) > 1:  # Of two narrow floats, neither may hold the other.
        dtypes = list(map(ir.widened, dtypes))
    widest = max(dtypes, key=lambda d: ("biufc".index(ir.kind(d).replace("u", "i")), d.itemsize))
    return [hlo.b.convert(x, widest) for x in hlo.operands]


def _dot_general(hlo: HloOp) -> ir.Value:
    numbers = stablehlo.DotDimensionNumbers(hlo["dot_dimension_numbers"])
    contracting = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
    x, y = _factors(hlo)
    return hlo.b.convert(hlo.b.dot_general(x, y, contracting, batch), hlo.dtype)


def _dot(hlo: HloOp) -> ir.Value:
    x, y = _factors(hlo)
    return hlo.b.convert(hlo.b.dot_general(x, y, ([x.ndim - 1], [0])), hlo.dtype)


def _convolution(hlo: HloOp) -> ir.Value:
    b, n = hlo.b, stablehlo.ConvDimensionNumbers(hlo["dimension_numbers"])
    x, kernel = _factors(hlo)
    x_axes = n.input_batch_dimension, *n.input_spatial_dimensions, n.input_feature_dimension
    features = n.kernel_input_feature_dimension, n.kernel_output_feature_dimension
    kernel = b.transpose(kernel, (*n.kernel_spatial_dimensions, *features))
    axes = n.output_batch_dimension, *n.output_spatial_dimensions, n.output_feature_dimension
    result = b.convolution(
        b.transpose(x, x_axes),
        b.reverse(kernel, np.flatnonzero(hlo.get("window_reversal", ())).tolist()),
        tuple(hlo.shape[axis] for axis in axes),
        _geometry(hlo, x.ndim - 2, "lhs_dilation", "rhs_dilation"),
        (hlo["feature_group_count"], hlo["batch_group_count"]),
    )
    return b.convert(b.transpose(result, np.argsort(axes).tolist()), hlo.dtype)


def _fft(hlo: HloOp) -> ir.Value:
    kind = stablehlo.FftTypeAttr(hlo["fft_type"]).value
    return hlo.b.fft(hlo.operands[0], kind, hlo["fft_length"])


RULES: dict[str, Rule] = {
    "reduce": _reduce,
    "reduce_window": _reduce_window,
    "select_and_scatter": _select_and_scatter,
    "gather": _gather,
    "scatter": _scatter,
    "sort": _sort,
    "mhlo.topk": _top_k,
    "chlo.top_k": _top_k,
    "dot_general": _dot_general,
    "dot": _dot,
    "convolution": _convolution,
    "fft": _fft,
}
