"""Finds the views, such as `row = a[i]` in a loop, that need no reference to their memory.

numba removes a view's atomic reference counting only if nothing can raise while it lives, and each
check can.
"""

import collections
from collections.abc import Iterable, Iterator, Mapping

from numba import types
from numba.core import ir
from numba.core.controlflow import Loop

from minirt.compile.kernels.ir_tools import operation, read_by

_PLAIN = (types.Number, types.Boolean, types.NoneType, types.Dummy, types.SliceType)


def _holds(kind: types.Type, classes: tuple[type, ...]) -> bool:
    """Whether it has only values of these classes, at any depth of tuples."""
    if isinstance(kind, types.BaseTuple):
        return all(_holds(item, classes) for item in kind)
    if isinstance(kind, types.BoundFunction):
        return _holds(kind.this, classes)
    return isinstance(kind, classes)


def borrowed_views(
    function_ir: ir.FunctionIR, kinds: Mapping[str, types.Type], loops: Iterable[Loop]
) -> Iterator[ir.Expr]:
    """The views of an array that outlives a loop, which that loop alone gets to see."""
    mentions: dict[str, list[tuple[int, ir.Stmt]]] = collections.defaultdict(list)
    for label, block in function_ir.blocks.items():
        for statement in block.body:
            for name in {*read_by(statement), _changed(statement)} - {""}:
                mentions[name].append((label, statement))

    def stays_within(loop: Loop, view: str) -> bool:
        pending, seen = [view], {view}
        while pending:
            for label, statement in mentions[pending.pop()]:
                if isinstance(statement, ir.Del):
                    continue
                # Anything else, such as a list, could keep the view.
                operands = (kinds[name] for name in read_by(statement))
                may_keep = not all(_holds(kind, (types.Array, *_PLAIN)) for kind in operands)
                if may_keep or label not in loop.body:
                    return False
                if (name := _changed(statement)) and not (
                    name in seen or _holds(kinds[name], _PLAIN)
                ):
                    seen.add(name)
                    pending.append(name)
        return True

    for loop in loops:
        for assignment in (
            a for at in loop.body for a in function_ir.blocks[at].find_insts(ir.Assign)
        ):
            view, source = assignment.target.name, assignment.value
            if operation(source) in ("getitem", "static_getitem") and isinstance(
                kinds[view], types.Array
            ):
                base = source.value.name
                changes = (at for at, each in mentions[base] if _changed(each) == base)
                if loop.body.isdisjoint(changes) and stays_within(loop, view):
                    yield source


def _changed(statement: ir.Stmt) -> str:
    """The variable that it assigns or deletes, if any."""
    if isinstance(statement, ir.Del):
        return statement.value
    return statement.target.name if isinstance(statement, ir.Assign) else ""
