"""Operations that accumulate floats hold their running totals in more bits than their arrays.

A total stops growing once its terms fall below its last bit: after 256 ones in bfloat16, and 17
million in float32. So floats narrower than float32 are accumulated in float32. A scan, which adds
one term at a time, accumulates in float64. Each result is rounded once.
"""

from collections.abc import Callable

import numpy as np

from minirt.compile.ir.dtypes import DType, is_narrow_float, kind
from minirt.compile.ir.elementwise import ARITHMETIC
from minirt.compile.ir.values import Op, Region, Value, binary_name

ACCUMULATING = frozenset(
    ["reduce", "cumulative", "select_and_scatter", "scatter", "all_reduce", "reduce_scatter"]
)
_AT_ANY_WIDTH = frozenset({*ARITHMETIC, "compare", "select", "constant"})


def _for_scan(dtype: DType) -> DType:
    return np.dtype({"f": np.float64, "c": np.complex128}.get(kind(dtype), dtype))


def _for_fold(dtype: DType) -> DType:
    return np.dtype(np.float32) if is_narrow_float(dtype) else dtype


def widened_op(op: Op) -> Op | None:
    """What `op` means, as an operation on wider operands that gives wider results. None if it
    accumulates in its own dtypes. The operands of the answer only stand for types."""
    if op.name not in ACCUMULATING or not op.attrs.get("widens", True):
        return None
    wide = _for_scan if op.name == "cumulative" else _for_fold
    if all(wide(x.dtype) == x.dtype for x in op.results):
        return None
    names = {each.name for body in op.regions for each in body.ops}
    if not names <= _AT_ANY_WIDTH or names.isdisjoint({"add", "subtract", "multiply"}):
        return None
    if op.name == "scatter" and binary_name(op.regions[0]) is None:
        return None  # such a body is a function to apply, whose every step rounds
    operands = tuple(Value(wide(x.dtype), x.shape) for x in op.operands)
    regions = tuple(_widened_body(body, wide) for body in op.regions)
    return _with_results(Op(op.name, operands, op.attrs, regions), op.results, wide)


def _with_results(op: Op, like: tuple[Value, ...], wide: Callable[[DType], DType]) -> Op:
    op.results = tuple(Value(wide(x.dtype), x.shape, op) for x in like)
    return op


def _widened_body(body: Region, wide: Callable[[DType], DType]) -> Region:
    new = {x: Value(wide(x.dtype), ()) for x in body.parameters}
    region = Region(list(new.values()))

    def add(op: Op, like: Value) -> None:
        region.ops.append(_with_results(op, (like,), wide))
        new[like] = op.result

    for x in body.captures():
        if wide(x.dtype) != x.dtype:
            add(Op("convert", (x,), {}), x)
    for op in body.ops:
        attrs = dict(op.attrs)
        if op.name == "constant":
            attrs["value"] = attrs["value"].astype(wide(op.result.dtype))
        add(Op(op.name, tuple(new.get(x, x) for x in op.operands), attrs), op.result)
    region.results = tuple(new.get(x, x) for x in body.results)
    return region
