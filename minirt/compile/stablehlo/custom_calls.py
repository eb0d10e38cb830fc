"""The rule for `custom_call`: annotations, top-k, linear algebra, and others' targets."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from minirt.compile import ir
from minirt.compile.library.ffi.calls import Call
from minirt.compile.library.top_k import top_k
from minirt.compile.stablehlo import collectives, ffi, linalg
from minirt.compile.stablehlo.nodes import Node, Rule
from minirt.compile.stablehlo.structured import first_along
from minirt.errors import InvalidArgumentError


@dataclasses.dataclass(frozen=True)
class CustomCall:
    """A `stablehlo.custom_call` whose operands have been read. Tuples are flattened."""

    target: str
    operands: Sequence[ir.Value]
    result_types: Sequence[ir.Type]
    attributes: Any
    """Its `backend_config`: a dict of plain values, or text."""
    as_ffi_call: Callable[[], Call]


Handler: TypeAlias = Callable[[ir.Builder, CustomCall], Sequence[ir.Value]]


def _config(node: Node) -> Any:
    return node.get("mhlo.backend_config") or node.get("backend_config") or {}


def _approximate_top_k(node: Node) -> Sequence[ir.Value]:
    """The exact answer, which is also what XLA gives on a CPU."""
    axis, (comparator,) = _config(node)["reduction_dim"], node["called_computations"]
    ordered = node.b.sort(node.operands[: len(node.operands) // 2], axis, node.call(comparator))
    return [first_along(node.b, x, axis, node.shape[axis]) for x in ordered]


def _sparse_product(node: Node) -> Sequence[ir.Value]:
    """A CSR matrix times a dense vector or matrix. Entries past the last row are padding."""
    b, (data, row_starts, columns, dense) = node.b, node.operands

    def add_at(shape: ir.Shape, places: ir.Value, terms: ir.Value) -> ir.Value:
        return b.scatter(
            [b.full(shape, 0, terms.dtype)],
            places,
            [terms],
            "add",
            update_window_dims=range(1, terms.ndim),
            inserted_window_dims=[0],
            scatter_dims_to_operand_dims=[0],
            index_vector_dim=1,
        )[0]

    ends = b.slice(row_starts, [1], node.shape[:1])
    (rows,) = b.cumulative([add_at(data.shape, ends, b.full(ends.shape, 1, ends.dtype))], 0, "add")
    taken = b.take(dense, columns, 0)
    products = b.elementwise("multiply", b.broadcast_in_dim(data, taken.shape, [0]), taken)
    return [add_at(node.shape, rows, products)]


def _shape_assertion(node: Node) -> Sequence[ir.Value]:
    ok, *details = node.operands
    escaped = node["error_message"].replace("{", "{{").replace("}", "}}")
    message = re.sub(r"\{(\{\d+\})\}", r"\1", escaped)
    node.b.check(ok, InvalidArgumentError, message, *(node.b.convert(x, ir.INDEX) for x in details))
    return []


def _has_lapacks_layout(node: Node) -> bool:
    """Only then does the call mean what its name says, of the matrix and not of its transpose."""
    order, last = ffi.orders(node, "operand_layouts", 1)[0], node.operands[0].ndim - 1
    return order in (None, (*range(last - 1), last, last - 1))


_ANNOTATIONS = (
    "Sharding",
    "LayoutConstraint",
    "annotate_device_placement",
    "MoveToHost",
    "MoveToDevice",
    "xla.sdy.FuncResultSharding",
)
_BUILT_IN: dict[str, Rule] = {
    **dict.fromkeys(_ANNOTATIONS, lambda node: node.operands),
    "dce_sink": lambda node: [node.b.full(shape, 0, dtype) for dtype, shape in node.types],
    "control_dep": lambda node: [],
    "ragged_all_to_all": collectives.ragged_all_to_all,
    "AllocateBuffer": lambda node: node.b.full(node.shape, 0, node.dtype),
    "TopK": lambda node: top_k(node.b, node.operands[0], node.shape[-1]),
    "mhlo.topk": lambda node: top_k(node.b, node.operands[0], node.shape[-1]),
    "mhlo.erf": lambda node: node.b.elementwise("erf", node.operands[0]),
    "ApproxTopK": _approximate_top_k,
    "cpu_csr_sparse_dense_ffi": _sparse_product,
    "shape_assertion": _shape_assertion,
}


def custom_call_rule(handlers: Mapping[str, Handler]) -> Rule:
    def rule(node: Node) -> ir.Value | Sequence[ir.Value]:
        target = node["call_target_name"]
        if target in handlers:
            describe = functools.partial(ffi.describe, node)
            call = CustomCall(target, node.operands, node.types, _config(node), describe)
            return handlers[target](node.b, call)
        if target in _BUILT_IN:
            return _BUILT_IN[target](node)
        if target in linalg.TARGETS and _has_lapacks_layout(node):
            return linalg.TARGETS[target](node, _config(node))
        return ffi.rule(node)

    return rule
