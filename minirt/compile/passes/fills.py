"""Arrays of one number, from which updates and loops start."""

import dataclasses

import numpy as np

from minirt.compile import ir
from minirt.compile.ir.interpreter import known_value
from minirt.compile.passes.code_motion import control_regions, users_of
from minirt.compile.passes.simplify import made_by
from minirt.compile.passes.unrolling import counter_of

_MOST_PASSES = 2**20
"""The rows of a loop are worked out for each of its passes."""


def is_fill(x: ir.Value) -> bool:
    op = made_by(x, "broadcast_in_dim")
    return op is not None and x.ndim > 0 and op.operands[0].ndim == 0


def fill_afresh(function: ir.Function) -> None:
    """Each operation that overwrites such an array gets its own, where a shared one would be stored
    and then copied. If a loop replaces every row, as of a scan's output, it is not filled."""
    users = users_of(function) if any(op.name == "while" for op in function.walk()) else {}
    for region in control_regions(function):
        ops = []
        for op in region.ops:
            overwrites = ir.OPERATIONS[op.name].consumes or op.name == "update_slice"
            operands = list(op.operands)
            for index, x in enumerate(operands[: len(op.results)] if overwrites else ()):
                if x.op and is_fill(x):
                    ops.append(fill := dataclasses.replace(x.op))
                    if op.name == "while" and _replaces_all_rows(op, index, users):
                        fill.name, fill.operands, fill.attrs = "empty", (), {}
                    fill.results = (ir.Value(x.dtype, x.shape, fill),)
                    operands[index] = fill.result
            op.operands = tuple(operands)
            ops.append(op)
        region.ops = ops


def _replaces_all_rows(loop: ir.Op, index: int, users: dict[ir.Value, set[ir.Op | None]]) -> bool:
    (condition, body), shape = loop.regions, loop.operands[index].shape
    update = made_by(body.results[index], "update_slice")
    if update is None or update.operands[0] is not body.parameters[index]:
        return False
    is_unread = users[update.operands[0]] == {update} and users[update.result] == {None}
    if not is_unread or users[condition.parameters[index]] or body.results.count(update.result) > 1:
        return False
    if update.operands[0] in update.operands[1:] or update.operands[1].shape != (1, *shape[1:]):
        return False
    counted, start = counter_of(loop), update.attrs["starts"][0]
    if counted is None or counted.passes > _MOST_PASSES or not isinstance(start, ir.Value):
        return False
    known = {counted.counter: np.arange(counted.passes, dtype=counted.counter.dtype)}
    rows = known_value(start, known, depth=16)
    is_exact = all(x.dtype.kind in "biu" for x in known)  # Compiled code may round otherwise.
    return rows is not None and is_exact and len(np.unique(rows)) == shape[0]
