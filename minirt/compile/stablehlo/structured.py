"""Rules for reductions, windows, indexing, sorting and products."""

from collections.abc import Sequence

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from minirt.compile import ir
from minirt.compile.library.top_k import top_k
from minirt.compile.stablehlo.nodes import Node, Rule


def _operands_and_inits(node: Node) -> tuple[list[ir.Value], list[ir.Value]]:
    count = len(node.operands) // 2
    return node.promoted(node.operands[:count]), node.promoted(node.operands[count:])


def _reduce(node: Node) -> Sequence[ir.Value]:
    return node.b.reduce(*_operands_and_inits(node), node["dimensions"], node.body())


def _reduce_window(node: Node) -> Sequence[ir.Value]:
    optional = map(node.get, ("window_strides", "padding", "base_dilations", "window_dilations"))
    window = node["window_dimensions"]
    return node.b.reduce_window(*_operands_and_inits(node), node.body(), window, *optional)


def _select_and_scatter(node: Node) -> ir.Value:
    x, source, init = node.operands
    return node.b.select_and_scatter(
        x,
        node.b.convert(source, node.dtype),
        node.b.convert(init, node.dtype),
        node.body(0),
        node.body(1),
        node.get("window_dimensions", (1,) * x.ndim),
        node.get("window_strides"),
        node.get("padding"),
    )


def _gather(node: Node) -> ir.Value:
    numbers = stablehlo.GatherDimensionNumbers(node["dimension_numbers"])
    x, indices = node.operands
    return node.b.gather(
        x,
        indices,
        offset_dims=numbers.offset_dims,
        collapsed_slice_dims=numbers.collapsed_slice_dims,
        start_index_map=numbers.start_index_map,
        index_vector_dim=numbers.index_vector_dim,
        slice_sizes=node["slice_sizes"],
        operand_batching_dims=numbers.operand_batching_dims,
        start_indices_batching_dims=numbers.start_indices_batching_dims,
    )


def _scatter(node: Node) -> Sequence[ir.Value]:
    numbers = stablehlo.ScatterDimensionNumbers(node["scatter_dimension_numbers"])
    count = len(node.operands) // 2
    return node.b.scatter(
        node.promoted(node.operands[:count]),
        node.operands[count],
        node.promoted(node.operands[count + 1 :]),
        node.body(),
        update_window_dims=numbers.update_window_dims,
        inserted_window_dims=numbers.inserted_window_dims,
        scatter_dims_to_operand_dims=numbers.scattered_dims_to_operand_dims,
        index_vector_dim=numbers.index_vector_dim,
        input_batching_dims=numbers.input_batching_dims,
        scatter_indices_batching_dims=numbers.scatter_indices_batching_dims,
    )


def _sort(node: Node) -> Sequence[ir.Value]:
    axis = node.get("dimension", -1) % node.operands[0].ndim
    return node.b.sort(node.operands, axis, node.body(), stable=node.get("is_stable", False))


def first_along(b: ir.Builder, x: ir.Value, axis: int, count: ir.Length) -> ir.Value:
    return b.slice(x, (0,) * x.ndim, (*x.shape[:axis], count, *x.shape[axis + 1 :]))


def _top_k(node: Node) -> Sequence[ir.Value]:
    return top_k(node.b, node.operands[0], node["k"], largest=node.get("largest", True))


def _factors(node: Node) -> list[ir.Value]:
    """The operands of a product, in the widest of their dtypes and the result's."""
    dtypes = [node.dtype, *(x.dtype for x in node.operands)]
    if len(set(dtypes)) > 1:  # Of two narrow floats, neither may hold the other.
        dtypes = list(map(ir.widened, dtypes))
    widest = max(dtypes, key=lambda d: ("biufc".index(ir.kind(d).replace("u", "i")), d.itemsize))
    return [node.b.convert(x, widest) for x in node.operands]


def _dot_general(node: Node) -> ir.Value:
    numbers = stablehlo.DotDimensionNumbers(node["dot_dimension_numbers"])
    contracting = numbers.lhs_contracting_dimensions, numbers.rhs_contracting_dimensions
    batch = numbers.lhs_batching_dimensions, numbers.rhs_batching_dimensions
    x, y = _factors(node)
    return node.b.convert(node.b.dot_general(x, y, contracting, batch), node.dtype)


def _dot(node: Node) -> ir.Value:
    x, y = _factors(node)
    return node.b.convert(node.b.dot_general(x, y, ([x.ndim - 1], [0])), node.dtype)


def _convolution(node: Node) -> ir.Value:
    b, n = node.b, stablehlo.ConvDimensionNumbers(node["dimension_numbers"])
    x, kernel = _factors(node)
    x_axes = n.input_batch_dimension, *n.input_spatial_dimensions, n.input_feature_dimension
    features = n.kernel_input_feature_dimension, n.kernel_output_feature_dimension
    kernel = b.transpose(kernel, (*n.kernel_spatial_dimensions, *features))
    result = b.convolution(
        b.transpose(x, x_axes),
        b.reverse(kernel, np.flatnonzero(node.get("window_reversal", ())).tolist()),
        strides=node.get("window_strides"),
        padding=node.get("padding"),
        input_dilations=node.get("lhs_dilation"),
        kernel_dilations=node.get("rhs_dilation"),
        feature_groups=node["feature_group_count"],
        batch_groups=node["batch_group_count"],
    )
    axes = n.output_batch_dimension, *n.output_spatial_dimensions, n.output_feature_dimension
    return b.convert(b.transpose(result, np.argsort(axes).tolist()), node.dtype)


def _fft(node: Node) -> ir.Value:
    kind = stablehlo.FftTypeAttr(node["fft_type"]).value
    return node.b.fft(node.operands[0], kind, node["fft_length"])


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
