"""Refuses to read `keys()`, `values()` or `items()` after their dict has changed.

In Python they are views, which follow the dict. In a kernel they are tuples of what it held.
"""

import collections
import operator
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from numba import types
from numba.core import ir
from numba.core.compiler import StateDict
from numba.core.errors import TypingError

from minirt.compile.kernels.containers import aliasing
from minirt.compile.kernels.containers.dicts import with_item
from minirt.compile.kernels.containers.trees import loop_items
from minirt.compile.kernels.inference.context import rule_key
from minirt.compile.kernels.ir_tools import assignments, operation, read_by
from minirt.compile.kernels.numba_internals import call_unpacked
from minirt.compile.kernels.value_types import class_of
from minirt.core.tree_nodes import DictNode, keys_of

_METHODS = ("keys", "values", "items")
_IN_ORDER = (loop_items, zip, enumerate, iter)
_VIEWS = "view"
"""Marks, in `aliasing.Returned`, the structure of a dict of which a helper returns a view."""


class _View(NamedTuple):
    of: aliasing.Object
    has_values: bool
    kind: types.Type
    is_in_order: bool
    """Whether the variable has an item for each of the dict's, in the dict's order."""


def _is_dict(kind: types.Type) -> bool:
    return issubclass(class_of(kind), DictNode)


def _contains(kind: types.Type, part: types.Type) -> bool:
    inner = getattr(kind, "type", None) if isinstance(kind, types.Optional) else None
    items = kind if isinstance(kind, types.BaseTuple) else [inner] if inner else []
    return kind == part or any(_contains(item, part) for item in items)


class _Views:
    def __init__(self, state: StateDict, held: aliasing.Held, returned: aliasing.Returned) -> None:
        self._types, self._held, self._returned = state.typemap, held, returned
        self.of: dict[str, set[_View]] = collections.defaultdict(set)
        is_growing = True
        while is_growing:
            is_growing = False
            for assignment in assignments(state.func_ir):
                if (name := assignment.target.name) in self._types:
                    found = set(self._given_by(assignment, self._types[name]))
                    is_growing |= not found <= self.of[name]
                    self.of[name] |= found

    def _given_by(self, assignment: ir.Assign, kind: types.Type) -> Iterator[_View]:
        source, operands = assignment.value, read_by(assignment)
        given = [view for name in operands for view in self.of[name]]
        key = rule_key(self._types[source.func.name]) if operation(source) == "call" else None
        if isinstance(key, tuple) and key[-1] in _METHODS:
            for each in aliasing.itself(self._held, self._types, source.func.name):
                yield _View(each, key[-1] != "keys", kind, True)
        elif key in (*_IN_ORDER, reversed):
            for argument in source.args:
                if _is_dict(self._types[argument.name]):
                    for each in aliasing.itself(self._held, self._types, argument.name):
                        yield _View(each, False, kind, True)
            for view in given:
                yield view._replace(kind=kind, is_in_order=view.is_in_order and key is not reversed)
        elif isinstance(source, ir.Var) or operation(source) in ("phi", "cast", "getiter"):
            yield from given
        elif key not in (list, tuple):
            yield from (v._replace(is_in_order=False) for v in given if _contains(kind, v.kind))
            if key is not None and isinstance(kind, types.BaseTuple | types.Optional):
                yield from self._from_helper(self._types[source.func.name], operands, kind)

    def _from_helper(
        self, callee: types.Type, operands: list[str], kind: types.Type
    ) -> Iterator[_View]:
        returned = set[Hashable]()
        if isinstance(callee, types.Dispatcher):
            returned = self._returned.get(callee.dispatcher.py_func, returned)
        elif rule_key(callee) is call_unpacked or aliasing.calls_a_helper(callee):
            returned = returned.union(*self._returned.values())
        for each in (each for name in operands for each in self._held[name] if returned):
            if (_VIEWS, each.structure) in returned:
                yield _View(each, True, kind, False)


def _operand(change: ir.Assign) -> ir.Var:
    return change.value.args[0] if operation(change.value) == "call" else change.value.lhs


def _earlier_states(
    state: StateDict, held: aliasing.Held, sources: dict[str, str], name: str
) -> set[aliasing.Object]:
    """The dict in this variable, as it is and as it was before each change."""
    found: set[aliasing.Object] = set()
    pending = [name]
    while pending:
        new = aliasing.itself(held, state.typemap, pending.pop()) - found
        found |= new
        pending += [sources[each.origin] for each in new if each.origin in sources]
    return found


def _is_outdated(state: StateDict, change: ir.Assign, view: _View, reader: ir.Stmt) -> bool:
    call, kinds = change.value, state.typemap
    old, new = (keys_of(kinds[v.name].instance_class) for v in (_operand(change), change.target))
    if old != new or not view.has_values:
        return old != new
    # In `for key, value in d.items(): d[key] = ...`, later trips read other items.
    source = reader.value if isinstance(reader, ir.Assign) else None
    is_store = operation(call) == "call" and rule_key(kinds[call.func.name]) is with_item
    if view.is_in_order and is_store and old and source:
        is_item = operation(source) == "static_getitem" and isinstance(source.index, int)
        return not is_item or old[source.index] == kinds[call.args[1].name].literal_value
    return True


def refuse_outdated(state: StateDict, held: aliasing.Held, returned: aliasing.Returned) -> None:
    """After type inference. It also notes in `returned` whether this function returns a view."""
    function_ir, views = state.func_ir, _Views(state, held, returned).of
    holders = {name: found for name, found in views.items() if found}
    for block in function_ir.blocks.values() if holders else ():
        if isinstance(block.terminator, ir.Return):
            found = views[block.terminator.value.name]
            returned[state.func_id.func] |= {(_VIEWS, view.of.structure) for view in found}
        for node in block.find_exprs("binop"):
            is_view = (views[each.name] for each in (node.lhs, node.rhs))
            if node.fn is not operator.contains and any(v.is_in_order for s in is_view for v in s):
                raise TypingError(
                    "A kernel cannot compare or combine a dict's keys(), values() or items(). "
                    "Convert them with tuple first.",
                    loc=node.loc,
                )
    every = [*aliasing.changes(function_ir), *aliasing.operators_in_place(state)]
    sources = {change.target.name: _operand(change).name for *_, change in every}
    for label, index, change in every if holders else ():
        if not _is_dict(state.typemap[change.target.name]):
            continue
        changed = _earlier_states(state, held, sources, _operand(change).name)
        for name, view in ((holder, each) for holder in holders for each in holders[holder]):
            readers = aliasing.readers_after(function_ir, label, index, name)
            if view.of in changed and any(_is_outdated(state, change, view, r) for r in readers):
                raise TypingError(
                    "This changes a dict while a loop over it, or its keys(), values() or items(), "
                    "is still in use, and in a kernel they would miss the change. Call the method "
                    "again after the change, or loop over `list(d)` and read `d[key]`.",
                    loc=change.loc,
                )
