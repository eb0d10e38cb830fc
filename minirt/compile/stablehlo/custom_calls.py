"""The rule for `custom_call`: annotations, top-k, linear algebra, and others' targets."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from minirt.compile import ir
from minirt.compile.library.ffi.calls import Call
from minirt.compile.library.sort import take_in_rows
from minirt.compile.library.sort_keys import keys_of
from minirt.compile.library.top_k import top_k
from minirt.compile.stablehlo import collectives, ffi, linalg
from minirt.compile.stablehlo.hlo_ops import HloOp, Rule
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


def _config(hlo: HloOp) -> Any:
    return hlo.get("mhlo.backend_config") or hlo.get("backend_config") or {}


def _approximate_top_k(hlo: HloOp) -> Sequence[ir.Value]:
    """The exact answer, which is also what XLA gives on a CPU."""
    b, arrays = hlo.b, hlo.operands[: len(hlo.operands) // 2]
    axis, (comparator,) = _config(hlo)["reduction_dim"], hlo["called_computations"]
    ordered, k = b.sort(arrays, axis, hlo.call(comparator)), hlo.shape[axis]
    keys = keys_of(b, ordered[0].op) if ordered[0].op and axis == arrays[0].ndim - 1 else None
    if keys and len(keys) == 1:
        _, positions = top_k(b, keys[0].value, k, largest=keys[0].is_descending)
        return [take_in_rows(b, x, positions) for x in arrays]
    return [first_along(b, x, axis, k) for x in ordered]


def _sparse_product(hlo: HloOp) -> Sequence[ir.Value]:
    """A CSR matrix times a dense vector or matrix. Entries past the last row are padding."""
    data, row_starts, columns, dense = hlo.operands
    return hlo.b.custom_call("sparse_product", [row_starts, columns, data, dense], hlo.types)


def _shape_assertion(hlo: HloOp) -> Sequence[ir.Value]:
    ok, *details = hlo.operands
    escaped = hlo["error_message"].replace("{", "{{").replace("}", "}}")
    message = re.sub(r"\{(\{\d+\})\}", r"\1", escaped)
    hlo.b.check(ok, InvalidArgumentError, message, *(hlo.b.convert(x, ir.INDEX) for x in details))
    return []


def _has_lapacks_layout(hlo: HloOp) -> bool:
    """Only then does the call mean what its name says, of the matrix and not of its transpose."""
    order, last = ffi.orders(hlo, "operand_layouts", 1)[0], hlo.operands[0].ndim - 1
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
    **dict.fromkeys(_ANNOTATIONS, lambda hlo: hlo.operands),
    "dce_sink": lambda hlo: [hlo.b.full(shape, 0, dtype) for dtype, shape in hlo.types],
    "control_dep": lambda hlo: [],
    "ragged_all_to_all": collectives.ragged_all_to_all,
    "AllocateBuffer": lambda hlo: hlo.b.full(hlo.shape, 0, hlo.dtype),
    "TopK": lambda hlo: top_k(hlo.b, hlo.operands[0], hlo.shape[-1]),
    "mhlo.topk": lambda hlo: top_k(hlo.b, hlo.operands[0], hlo.shape[-1]),
    "mhlo.erf": lambda hlo: hlo.b.elementwise("erf", hlo.operands[0]),
    "ApproxTopK": _approximate_top_k,
    "cpu_csr_sparse_dense_ffi": _sparse_product,
    "shape_assertion": _shape_assertion,
}


def custom_call_rule(handlers: Mapping[str, Handler]) -> Rule:
    def rule(hlo: HloOp) -> ir.Value | Sequence[ir.Value]:
        target = hlo["call_target_name"]
        if target in handlers:
            describe = functools.partial(ffi.describe, hlo)
            call = CustomCall(target, hlo.operands, hlo.types, _config(hlo), describe)
            return handlers[target](hlo.b, call)
        if target in _BUILT_IN:
            return _BUILT_IN[target](hlo)
        if target in linalg.TARGETS and _has_lapacks_layout(hlo):
            return linalg.TARGETS[target](hlo, _config(hlo))
        return ffi.rule(hlo)

    return rule
