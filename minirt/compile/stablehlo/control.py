"""Rules for control flow, calls, tuples and tokens."""

from collections.abc import Sequence

from jaxlib.mlir import ir as mlir

from minirt.compile import ir
from minirt.compile.library.top_k import top_k
from minirt.compile.stablehlo.attributes import TOKEN, flat_types
from minirt.compile.stablehlo.hlo_ops import HloOp, Rule
from minirt.errors import CompileError


def _case(hlo: HloOp) -> Sequence[ir.Value]:
    return hlo.b.case(hlo.operands[0], [hlo.body(i) for i in range(len(hlo.op.regions))])


def _composite(hlo: HloOp) -> ir.Value | Sequence[ir.Value]:
    name, attributes = hlo["name"], hlo.get("composite_attributes", {})
    if name == "chlo.erf":
        return hlo.b.elementwise("erf", hlo.operands[0])
    if name == "chlo.top_k":
        return top_k(hlo.b, hlo.operands[0], attributes["k"])
    return hlo.call(hlo["decomposition"])(*hlo.operands)


def _map(hlo: HloOp) -> ir.Value:
    """A body of elementwise operations means the same on whole arrays."""
    for op in list(hlo.op.regions[0].blocks[0].operations)[:-1]:
        name = op.operation.name.removeprefix("stablehlo.")
        if name not in ir.ELEMENTWISE and name not in ("constant", "clamp"):
            raise CompileError(f"The operation stablehlo.map cannot have {name} in its body.")
    (result,) = hlo.body()(*hlo.operands)
    return hlo.b.broadcast_in_dim(result, hlo.shape, range(result.ndim))


def _tuple_element(hlo: HloOp) -> Sequence[ir.Value]:
    whole = mlir.TupleType(hlo.op.operands[0].type)
    start = sum(len(flat_types(whole.get_type(i))) for i in range(hlo["index"]))
    return hlo.operands[start : start + len(hlo.types)]


def _token(hlo: HloOp) -> ir.Value:
    return hlo.b.full(TOKEN.shape, False, TOKEN.dtype)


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
    **dict.fromkeys(_IDENTITIES, lambda hlo: hlo.operands),
    "while": lambda hlo: hlo.b.while_loop(hlo.body(0), hlo.body(1), hlo.operands),
    "if": lambda hlo: hlo.b.case(hlo.operands[0], [hlo.body(1), hlo.body(0)]),
    "case": _case,
    "func.call": lambda hlo: hlo.call(hlo["callee"])(*hlo.operands),
    **dict.fromkeys(
        ("async_start", "sdy.named_computation"), lambda hlo: hlo.body()(*hlo.operands)
    ),
    "sdy.sharding_group": lambda hlo: [],
    "composite": _composite,
    "map": _map,
    "get_tuple_element": _tuple_element,
    "create_token": _token,
    "after_all": _token,
    "mhlo.add_dependency": lambda hlo: hlo.operands[:-1],
}
