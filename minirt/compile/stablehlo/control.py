"""Rules for control flow, calls, tuples and tokens."""

from collections.abc import Sequence

from jaxlib.mlir import ir as mlir

from minirt.compile import ir
from minirt.compile.library.top_k import top_k
from minirt.compile.stablehlo.attributes import TOKEN, flat_types
from minirt.compile.stablehlo.nodes import Node, Rule
from minirt.errors import CompileError


def _case(node: Node) -> Sequence[ir.Value]:
    return node.b.case(node.operands[0], [node.body(i) for i in range(len(node.op.regions))])


def _composite(node: Node) -> ir.Value | Sequence[ir.Value]:
    name, attributes = node["name"], node.get("composite_attributes", {})
    if name == "chlo.erf":
        return node.b.elementwise("erf", node.operands[0])
    if name == "chlo.top_k":
        return top_k(node.b, node.operands[0], attributes["k"])
    return node.call(node["decomposition"])(*node.operands)


def _map(node: Node) -> ir.Value:
    """A body of elementwise operations means the same on whole arrays."""
    for op in list(node.op.regions[0].blocks[0].operations)[:-1]:
        name = op.operation.name.removeprefix("stablehlo.")
        if name not in ir.ELEMENTWISE and name not in ("constant", "clamp"):
            raise CompileError(f"The operation stablehlo.map cannot have {name} in its body.")
    (result,) = node.body()(*node.operands)
    return node.b.broadcast_in_dim(result, node.shape, range(result.ndim))


def _tuple_element(node: Node) -> Sequence[ir.Value]:
    whole = mlir.TupleType(node.op.operands[0].type)
    start = sum(len(flat_types(whole.get_type(i))) for i in range(node["index"]))
    return node.operands[start : start + len(node.types)]


def _token(node: Node) -> ir.Value:
    return node.b.full(TOKEN.shape, False, TOKEN.dtype)


_IDENTITIES = (
    "tuple",
    "optimization_barrier",
    "async_done",
    "mhlo.copy",
    "sdy.sharding_constraint",
    "sdy.reshard",
    "sdy.propagation_barrier",
)

RULES: dict[str, Rule] = {
    **dict.fromkeys(_IDENTITIES, lambda node: node.operands),
    "while": lambda node: node.b.while_loop(node.body(0), node.body(1), node.operands),
    "if": lambda node: node.b.case(node.operands[0], [node.body(1), node.body(0)]),
    "case": _case,
    "func.call": lambda node: node.call(node["callee"])(*node.operands),
    **dict.fromkeys(
        ("async_start", "sdy.named_computation"), lambda node: node.body()(*node.operands)
    ),
    "sdy.sharding_group": lambda node: [],
    "composite": _composite,
    "map": _map,
    "get_tuple_element": _tuple_element,
    "create_token": _token,
    "after_all": _token,
    "mhlo.add_dependency": lambda node: node.operands[:-1],
}
