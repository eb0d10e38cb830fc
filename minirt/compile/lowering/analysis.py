"""What a function will cost on one device: its flops, its traffic to memory, and its memory."""

import math
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from minirt.compile import ir, passes
from minirt.compile.ir import costs
from minirt.compile.ir.interpreter import known_value
from minirt.compile.library import registry
from minirt.compile.passes.buffers import Slot
from minirt.compile.passes.code_motion import remove_dead_code
from minirt.compile.passes.constants import lift_constants
from minirt.compile.passes.rewriting import rewrite
from minirt.compile.passes.schedule import Kind, Stage


class Analysis(NamedTuple):
    """As in XLA, the body of a loop counts once, and so does each branch."""

    flops: float
    transcendentals: float
    """Evaluations of exp, log and the like, which are not among the flops."""
    bytes_accessed: float
    """Read and written by the stages that are left after fusion."""
    argument_bytes: int
    result_bytes: int
    alias_bytes: int
    """Of the results, what lies in the memory of donated arguments."""
    temporary_bytes: int
    """The most that is held at once in other arrays. A routine's own workspace is not counted."""


def analyze(
    function: ir.Function,
    donate: Collection[int] = (),
    arguments: Sequence[np.ndarray | tuple[int, ...]] | None = None,
) -> Analysis:
    """If lengths are not constants, give the first device's `arguments`: for each its
    shape or, if lengths are computed from it, its value. A length that is still unknown is 1."""
    function, _ = lift_constants(function)
    function = rewrite(function, lambda b, op: None)
    remove_dead_code(function)
    size = _sizes(function, arguments)
    flops = [0.0, 0.0]
    for op in _array_ops(function):
        is_function = op.name in ir.ELEMENTWISE and costs.is_transcendental(op)
        flops[is_function] += ir.OPERATIONS[op.name].flops(op, size)

    plan = passes.plan(passes.optimize(function, registry.expand), donate)
    size = _sizes(plan.function, arguments)
    slots, parameters = plan.buffers.slots, plan.function.parameters
    returned = {move.slot: move.value for move in plan.buffers.moves[plan.block]}
    donated = {slots[x] for x in parameters if x in slots}
    return Analysis(
        flops[0],
        flops[1],
        sum(_traffic(stage, plan.fusion.fused, size) for stage in plan.block.walk()),
        costs.nbytes(parameters, size),
        costs.nbytes(plan.function.results, size),
        costs.nbytes((x for slot, x in returned.items() if slot in donated), size),
        _peak(plan, {*returned, *donated}, size),
    )


def _array_ops(region: ir.Region) -> Iterable[ir.Op]:
    for op in region.ops:
        yield op
        for inner in op.regions if op.name in ir.CONTROL else ():
            yield from _array_ops(inner)


def _sizes(
    function: ir.Function, arguments: Sequence[np.ndarray | tuple[int, ...]] | None
) -> costs.Size:
    """Runs the operations on a few integers that lengths can come from."""
    given = dict(zip(function.parameters, arguments or (), strict=False))
    known = {x: item for x, item in given.items() if not isinstance(item, tuple)}
    for op in _array_ops(function):
        if op.name == "dimension" and (item := given.get(op.operands[0])) is not None:
            shape = item if isinstance(item, tuple) else item.shape
            known[op.result] = np.array(shape[op.attrs["axis"]])
        elif op.name in ("constant", "partition_id"):
            known[op.result] = op.attrs.get("value", np.array(0))
        elif op.results and op.results[0].dtype.kind in "biu":
            known_value(op.results[0], known, depth=0)
    return lambda shape: math.prod(n if isinstance(n, int) else int(known.get(n, 1)) for n in shape)


def _traffic(stage: Stage, fused: Collection[ir.Value], size: costs.Size) -> float:
    if stage.kind is Kind.OTHER:
        return ir.OPERATIONS[stage.ops[0].name].nbytes(stage.ops[0], size)
    if stage.kind in (Kind.SCALAR, Kind.ALIAS):
        return 0
    read = dict.fromkeys((x for x in stage.reads if x.ndim), 0)
    for op in stage.all_ops(fused):
        for index, x in enumerate(op.operands):
            if x in read:
                is_part = op.name in ("slice", "gather") and index == 0
                read[x] += size(op.result.shape if is_part else x.shape)
    reads = sum(min(count, size(x.shape)) * x.dtype.itemsize for x, count in read.items())
    return reads + costs.nbytes(stage.results, size)


def _peak(plan: passes.ScheduledFunction, others: Collection[Slot], size: costs.Size) -> int:
    buffers, held, total, peak = plan.buffers, dict.fromkeys(others, 0), 0, 0
    for outer in plan.block.stages:
        for stage in (outer, *(stage for block in outer.blocks for stage in block.walk())):
            filled = [(x, buffers.slots[x]) for x in stage.results if x in buffers.slots]
            filled += (move[:2] for block in stage.blocks for move in buffers.moves.get(block, ()))
            for x, slot in filled:
                if slot not in held:
                    held[slot] = costs.nbytes([x], size)
                    total += held[slot]
        peak = max(peak, total)
        total -= sum(held.pop(slot, 0) for slot in buffers.releases[outer])
    return peak
