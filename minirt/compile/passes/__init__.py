"""The passes between an array program's IR and its machine code."""

from collections.abc import Collection
from typing import NamedTuple

from minirt.compile import ir
from minirt.compile.passes import code_motion, fills, transposes, updates
from minirt.compile.passes.buffers import Buffers
from minirt.compile.passes.fusion import Fusion
from minirt.compile.passes.rewriting import Rule, rewrite
from minirt.compile.passes.schedule import ScheduledRegion, schedule
from minirt.compile.passes.simplify import simplify
from minirt.compile.passes.tiling import share_outer_loops
from minirt.compile.passes.unrolling import unroll_or_simplify


class ScheduledFunction(NamedTuple):
    """All that is decided about a function before its code is written."""

    function: ir.Function
    fusion: Fusion
    block: ScheduledRegion
    buffers: Buffers


def optimize(function: ir.Function, expand: Rule) -> ir.Function:
    """An equivalent function. `expand` replaces operations that have no code of their own."""
    function = rewrite(function, simplify)
    code_motion.remove_dead_code(function)
    code_motion.capture_constant_state(function)
    transposes.swap_transposed_products(function)
    function = rewrite(rewrite(function, expand), unroll_or_simplify)
    code_motion.remove_dead_code(function)
    transposes.transpose_points(function)
    code_motion.hoist_invariants(function)
    fills.fill_afresh(function)
    code_motion.remove_dead_code(function)
    code_motion.combine_collectives(function)
    updates.read_before_updating(function)
    return function


def plan(function: ir.Function, donated: Collection[int] = ()) -> ScheduledFunction:
    """Fuse, schedule and assign memory. The function may overwrite the `donated` parameters."""
    fusion = Fusion(function)
    block = schedule(function, fusion)
    share_outer_loops(block)
    return ScheduledFunction(function, fusion, block, Buffers(block, donated))
