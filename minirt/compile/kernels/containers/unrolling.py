"""Unrolls the loops over dicts and over tuples or lists whose items differ in type.

Only type inference can tell which loops those are. It raises `UnrollNeeded`, and the function goes
through the pipeline again.
"""

import copy
import dataclasses
from collections.abc import Callable, Mapping

from numba import types
from numba.core import analysis, ir, ir_utils, postproc
from numba.core.controlflow import Loop

from minirt.compile.kernels import numba_internals
from minirt.compile.kernels.containers.trees import loop_items
from minirt.compile.kernels.ir_tools import assignments, call_of, definition, field, operation
from minirt.compile.kernels.numba_internals import refresh_definitions
from minirt.compile.kernels.value_types import class_of
from minirt.core.tree_nodes import DictNode, ListNode


@dataclasses.dataclass(frozen=True)
class Trips:
    count: int
    has_keys: bool
    """Whether the items hold strings, which may then be the keys of a dict."""


class UnrollNeeded(Exception):
    def __init__(self, loops: Mapping[str, Trips]) -> None:
        self.loops = loops


def _has_strings(kind: types.Type) -> bool:
    if isinstance(kind, types.BaseTuple):
        return any(map(_has_strings, kind))
    return isinstance(kind, types.StringLiteral)


def has_keys(kind: types.Type | None) -> bool:
    """Whether a loop over this gets strings. More inference cannot change that."""
    is_dict = issubclass(class_of(kind), DictNode)
    return is_dict or (isinstance(kind, types.BaseTuple) and _has_strings(kind))


def request(
    function_ir: ir.FunctionIR,
    type_of: Callable[[str], types.Type | None],
    *,
    is_early: bool = False,
) -> None:
    """While `is_early`, types may still widen."""
    loops = {}
    for assignment in assignments(function_ir):
        node = assignment.value
        if operation(node) != "getiter" or not field(node, "loop_name"):
            continue
        kind = type_of(node.value.name)
        if isinstance(kind, types.BaseTuple) and (has_keys(kind) or not is_early):
            container = class_of(kind)
            is_mixed = len({types.unliteral(item) for item in kind}) > 1
            if has_keys(kind) or is_mixed or (issubclass(container, ListNode) and node.appends):
                loops[node.loop_name] = Trips(len(kind), has_keys(kind))
    if loops:
        raise UnrollNeeded(loops)


def _loops(function_ir: ir.FunctionIR) -> list[tuple[Loop, ir.Expr]]:
    """Each `for` loop with its `getiter`, in an order that is the same on each pass."""
    refresh_definitions(function_ir)
    found = []
    loops = analysis.compute_cfg_from_blocks(function_ir.blocks).loops()
    for header in sorted(loops):
        for step in function_ir.blocks[header].find_exprs("iternext"):
            start = definition(function_ir, step.value)
            if operation(start) == "getiter":
                found.append((loops[header], start))
    return found


def unroll(function_ir: ir.FunctionIR, wanted: Mapping[str, Trips]) -> dict[int, Trips]:
    """Also names the other loops. Returns the labels of the unrolled blocks, with their loops."""
    for number, (loop, start) in enumerate(_loops(function_ir)):
        reads = (e for label in loop.body for e in function_ir.blocks[label].find_exprs("getattr"))
        start.loop_name, start.appends = str(number), any(e.attr == "append" for e in reads)
    unrolled: dict[int, Trips] = {}
    while chosen := [each for each in _loops(function_ir) if field(each[1], "loop_name") in wanted]:
        loop, start = max(chosen, key=lambda each: len(each[0].body))  # the outer ones first
        trips = wanted[start.loop_name]
        labels = _unroll_loop(function_ir, loop, start, trips.count)
        gets_keys = trips.has_keys or getattr(unrolled.get(loop.header), "has_keys", False)
        unrolled |= dict.fromkeys(labels, Trips(trips.count, gets_keys))
    if unrolled:
        for label in analysis.compute_cfg_from_blocks(function_ir.blocks).dead_nodes():
            del function_ir.blocks[label]
        postproc.PostProcessor(function_ir).run()
    return unrolled


def _unroll_loop(function_ir: ir.FunctionIR, loop: Loop, start: ir.Expr, count: int) -> list[int]:
    blocks, scope = function_ir.blocks, function_ir.blocks[loop.header].scope
    uses = analysis.compute_use_defs(blocks)
    live = analysis.compute_live_map(analysis.compute_cfg_from_blocks(blocks), blocks, *uses)
    shared = set().union(*(live[label] for label in (loop.header, *loop.exits)))
    own = set().union(*(uses.defmap[label] for label in loop.body)) - shared
    items = _take_items(function_ir, start)
    body = {label: blocks.pop(label) for label in sorted(loop.body)}
    base = max(*blocks, *body, ir_utils.next_label()) + 1
    headers = [loop.header, *range(base, base + count)]
    labels = iter(range(base + count, base + count * (len(body) + 1)))
    made: list[int] = []
    for trip, header in enumerate(headers):
        part = body if trip < count else {loop.header: body[loop.header]}
        clone = copy.deepcopy(part, {id(scope): scope})
        names = {name: scope.redefine(name, start.loc).name for name in sorted(own)}
        ir_utils.replace_var_names(clone, names)
        _enter(clone[loop.header], items, trip if trip < count else None)
        moved = {label: header if label == loop.header else next(labels) for label in clone}
        targets = moved | {loop.header: headers[min(trip + 1, count)]}
        for label, block in clone.items():
            _retarget(block.terminator, targets)
            for inner in block.find_exprs("getiter"):
                if field(inner, "loop_name"):
                    inner.loop_name = f"{inner.loop_name}/{trip}"
            blocks[moved[label]] = block
        made += moved.values()
    numba_internals.reserve_labels_up_to(max(blocks))
    return made


def _take_items(function_ir: ir.FunctionIR, start: ir.Expr) -> ir.Var:
    """Replace the iterator by a tuple of what it would yield."""
    for block in function_ir.blocks.values():
        for index, statement in enumerate(block.body):
            if isinstance(statement, ir.Assign) and statement.value is start:
                statement.value, items = ir.Const(None, start.loc), block.scope.make_temp(start.loc)
                block.body[index:index] = call_of(loop_items, [start.value], items, start.loc)
                return items
    raise AssertionError("the loop's iterator is defined nowhere")


def _enter(header: ir.Block, items: ir.Var, trip: int | None) -> None:
    """Make a copy of the loop's header take this item or, for None, leave the loop."""
    for statement in header.find_insts(ir.Assign):
        if operation(statement.value) == "pair_first" and trip is not None:
            statement.value = ir.Expr.static_getitem(items, trip, None, statement.loc)
        elif operation(statement.value) in ("iternext", "pair_first", "pair_second"):
            statement.value = ir.Const(None, statement.loc)
    branch = header.terminator
    header.body[-1] = ir.Jump(branch.falsebr if trip is None else branch.truebr, branch.loc)


def _retarget(terminator: ir.Stmt, labels: Mapping[int, int]) -> None:
    for name in ("target", "truebr", "falsebr"):
        if (old := getattr(terminator, name, -1)) in labels:
            setattr(terminator, name, labels[old])
