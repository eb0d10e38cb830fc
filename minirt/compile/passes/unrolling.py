"""Unrolls loops of elementwise work on large arrays, so that several passes fuse into one."""

from collections.abc import Sequence
from typing import NamedTuple

from minirt.compile import ir
from minirt.compile.ir import costs
from minirt.compile.ir.target import target
from minirt.compile.passes.rewriting import inline
from minirt.compile.passes.schedule import MOST_INSTRUCTIONS
from minirt.compile.passes.simplify import made_by, simplify

_ENOUGH_INSTRUCTIONS = 100
"""With so many in a pass, memory is no longer what it waits for."""


class Counted(NamedTuple):
    counter: ir.Value
    """The body's parameter that goes through `range(passes)`."""
    passes: int


def _integer(x: ir.Value) -> int | None:
    op = made_by(x, "constant")
    return int(op.attrs["value"]) if op and x.dtype.kind in "iu" else None


def counter_of(loop: ir.Op) -> Counted | None:
    condition, body = loop.regions
    test = made_by(condition.results[0], "compare")
    if not (test and test.attrs["direction"] == "LT" and test.operands[0] in condition.parameters):
        return None
    index = condition.parameters.index(test.operands[0])
    counter, step = body.parameters[index], made_by(body.results[index], "add")
    if step is None or step.operands[0] is not counter:
        return None
    start, stride, stop = map(_integer, (loop.operands[index], step.operands[1], test.operands[1]))
    return Counted(counter, stop) if (start, stride) == (0, 1) and stop and stop > 0 else None


def _is_large(x: ir.Value) -> bool:
    return x.dtype.itemsize * costs.static_size(x.shape, 1) > target().l1_bytes


def _instructions(body: ir.Region) -> int | None:
    """For each element of the large arrays. None unless each depends on its own past alone."""
    own, count = {*body.parameters, *(x for op in body.ops for x in op.results)}, 0
    for op in body.ops:
        form = ir.OPERATIONS[op.name].form
        moves_own = any(x in own and _is_large(x) for x in op.operands[:1]) and op.name != "reshape"
        if form is ir.Form.ELEMENTWISE:
            count += costs.instructions(op) * _is_large(op.result)
        elif moves_own or form not in (ir.Form.SOURCE, ir.Form.VIEW, ir.Form.INDIRECT):
            return None
    return count


def unroll_or_simplify(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value] | None:
    if op.name != "while":
        return simplify(b, op)
    (condition, body), counted = op.regions, counter_of(op)
    if op.has_effect or counted is None or not any(map(_is_large, op.operands)):
        return None
    size = _instructions(body)
    if not size or size >= _ENOUGH_INSTRUCTIONS:
        return None
    size = max(size, len(body.ops) // 2)
    is_whole = size * counted.passes <= MOST_INSTRUCTIONS
    factors = [k for k in range(2, _ENOUGH_INSTRUCTIONS // size + 2) if counted.passes % k == 0]

    def repeated(*state: ir.Value) -> Sequence[ir.Value]:
        values: Sequence[ir.Value] = state
        for _ in range(counted.passes if is_whole else factors[-1]):
            values = inline(b, body, values, simplify)
        return values

    if is_whole:
        return repeated(*op.operands)
    if not factors:
        return None
    return b.while_loop(lambda *state: inline(b, condition, state, simplify), repeated, op.operands)
