"""Refuses a change to a dict or list that a call has given a second name.

`rewriting.py` follows plain assignments, before the types are known. What a call's result shares
with its arguments takes types, so it is found here: by a points-to analysis of the SSA form, in
which an object is named by the variable that first held it and by its structure.
"""

import collections
import functools
import inspect
from collections.abc import Hashable, Iterator, Mapping
from typing import NamedTuple

from numba import types
from numba.core import ir
from numba.core.compiler import StateDict
from numba.core.errors import TypingError

from minirt.compile.kernels.containers.dicts import SHARED, appended, updated, with_item
from minirt.compile.kernels.containers.partials import CapturedPartial, PartialNode
from minirt.compile.kernels.containers.rewriting import is_rebinding
from minirt.compile.kernels.containers.trees import loop_items
from minirt.compile.kernels.inference.context import rule_key
from minirt.compile.kernels.ir_tools import assignments, operation, read_by
from minirt.compile.kernels.numba_internals import call_unpacked, merged_keywords
from minirt.compile.kernels.value_types import class_of
from minirt.core.python_code import package_of
from minirt.core.tree_nodes import DataclassNode, DictNode, ListNode

Returned = dict[object, set[Hashable]]
"""For each helper, the structures of the objects that it may be given and then return."""


class Object(NamedTuple):
    origin: str
    structure: Hashable


Held = dict[str, set[Object]]


@functools.lru_cache(maxsize=1024)
def _structure(kind: types.Type) -> Hashable:
    """What stays of a type when its leaves are widened or its keys are reordered."""
    if isinstance(kind, types.Optional):
        return _structure(kind.type)
    if not isinstance(kind, types.BaseTuple):
        return None
    keys = getattr(getattr(kind, "instance_class", None), "node_keys", None) or range(len(kind))
    return frozenset(zip(keys, map(_structure, kind), strict=True))


def _within(kind: types.Type) -> set[Hashable]:
    """The structures of the dicts and lists in a value, itself included."""
    if isinstance(kind, types.Optional):
        return _within(kind.type)
    if isinstance(kind, types.BoundFunction):
        return _within(kind.this)
    if not isinstance(kind, types.BaseTuple):
        return set()
    is_mutable = issubclass(class_of(kind), DictNode | ListNode)
    return set().union([_structure(kind)] * is_mutable, *map(_within, kind))


def itself(held: Held, kinds: Mapping[str, types.Type], name: str) -> set[Object]:
    """What the variable may be, as opposed to contain. For a method, that is its receiver."""
    structure = _structure(getattr(kinds[name], "this", kinds[name]))
    return {each for each in held[name] if each.structure == structure}


def calls_a_helper(callee: types.Type) -> bool:
    """For a callee that is no helper itself."""
    key = rule_key(callee)
    receiver = key[0] if isinstance(key, tuple) else object
    return isinstance(key, CapturedPartial) or issubclass(receiver, PartialNode | DataclassNode)


def _passed_on(callee: types.Type, result: types.Type, returned: Returned) -> set[Hashable]:
    """The structures of the objects that a call's result may share with its arguments."""
    key, within = rule_key(callee), _within(result)
    if isinstance(callee, types.Dispatcher):
        return within & returned.get(callee.dispatcher.py_func, within)
    method = key[-1] if isinstance(key, tuple) else None
    if isinstance(callee, types.RecursiveCall) or method == "get":
        return within
    if calls_a_helper(callee):
        return within & set().union(*returned.values())
    if key is call_unpacked:
        return (within & set().union(*returned.values())) | (within - {_structure(result)})
    if (
        inspect.isfunction(key)
        and package_of(key) == "minirt"
        and key not in (with_item, appended, updated, merged_keywords, loop_items)
    ):
        return set()  # collectives and tree_map build every level anew
    return within - {_structure(result)}


def _points_to(state: StateDict, returned: Returned) -> tuple[Held, set[Object]]:
    """What each variable may hold, and the objects that have gone into a call or a method."""
    held: Held = collections.defaultdict(set)
    flows = []
    for assignment in assignments(state.func_ir):
        name, source = assignment.target.name, assignment.value
        kind = state.typemap.get(name)
        if not (kept := _within(kind)):
            continue
        is_call = operation(source) in ("call", "binop", "inplace_binop")
        if is_call or not (operands := read_by(assignment)):
            held[name] |= {Object(name, structure) for structure in kept}
            operands = read_by(assignment)
        if operation(source) == "call":
            kept = _passed_on(state.typemap[source.func.name], kind, returned)
        elif is_call:
            kept -= {_structure(kind)}
        flows.append((name, operands, kept, is_call or isinstance(kind, types.BoundFunction)))
    through_calls: set[Object] = set()
    is_growing = True
    while is_growing:
        is_growing = False
        for name, operands, kept, is_passed in flows:
            given = {each for one in operands for each in held[one] if each.structure in kept}
            is_growing |= not given <= held[name]
            held[name] |= given
            if is_passed:
                through_calls |= given
    return held, through_calls


def readers_after(
    function_ir: ir.FunctionIR, label: int, index: int, name: str
) -> Iterator[ir.Stmt]:
    pending = [(label, label, index + 1)]
    seen: set[tuple[int, int, int]] = set()
    while pending:
        previous, label, start = pending.pop()
        for statement in function_ir.blocks[label].body[start:]:
            source = statement.value if isinstance(statement, ir.Assign) else None
            if source and operation(source) == "phi":
                edges = zip(source.incoming_blocks, source.incoming_values, strict=True)
                if any(at == previous and getattr(v, "name", None) == name for at, v in edges):
                    yield statement
            elif name in read_by(statement):
                yield statement
            if source is not None and statement.target.name == name:
                break
        else:
            steps = {(label, to, 0) for to in function_ir.blocks[label].terminator.get_targets()}
            pending += steps - seen
            seen |= steps


def _stored(state: StateDict) -> Iterator[str]:
    """The variables that are put into numba's own lists and dicts, which are not followed."""
    for block in state.func_ir.blocks.values():
        for statement in block.body:
            if isinstance(statement, ir.SetItem | ir.StaticSetItem):
                yield statement.value.name
        for call in block.find_exprs("call"):
            callee = state.typemap[call.func.name]
            if isinstance(getattr(callee, "this", None), types.List | types.DictType):
                yield from (each.name for each in call.args)


def changes(function_ir: ir.FunctionIR) -> Iterator[tuple[int, int, ir.Assign]]:
    """The calls that `rewriting.py` has put in place of changes, with their places."""
    for label, block in function_ir.blocks.items():
        for index, statement in enumerate(block.body):
            if is_rebinding(function_ir, statement):
                yield label, index, statement


def operators_in_place(state: StateDict) -> Iterator[tuple[int, int, ir.Assign]]:
    """`d |= other` and `items += more`, which numba turns into making a new one."""
    for label, block in state.func_ir.blocks.items():
        for index, statement in enumerate(block.body):
            if isinstance(statement, ir.Assign) and operation(statement.value) == "inplace_binop":
                kind = state.typemap[statement.value.lhs.name]
                if issubclass(class_of(kind), DictNode | ListNode):
                    yield label, index, statement


def refuse_changes_to_shared(state: StateDict, returned: Returned) -> Held:
    """After type inference. It also adds this function to `returned`, for its callers."""
    function_ir = state.func_ir
    held, through_calls = _points_to(state, returned)
    parameters = {a.target.name for a in assignments(function_ir) if isinstance(a.value, ir.Arg)}
    returned.setdefault(state.func_id.func, set()).update(
        each.structure
        for block in function_ir.blocks.values()
        if isinstance(block.terminator, ir.Return)
        for each in held[block.terminator.value.name]
        if each.origin in parameters
    )
    stored = {each for name in _stored(state) for each in held[name]}

    def is_read(label: int, index: int, statement: ir.Assign, objects: set[Object]) -> bool:
        others = {other for other in held if objects & held[other]} if objects else set()
        names = others - {statement.target.name}
        return any(next(readers_after(function_ir, label, index, name), None) for name in names)

    for label, index, statement in changes(function_ir):
        changed = itself(held, state.typemap, statement.value.args[0].name)
        if changed & stored or is_read(label, index, statement, changed & through_calls):
            raise TypingError(SHARED, loc=statement.loc)
    for label, index, statement in operators_in_place(state):
        changed = itself(held, state.typemap, statement.value.lhs.name)
        is_callers = not state.is_kernel and any(each.origin in parameters for each in changed)
        if is_callers or changed & stored or is_read(label, index, statement, changed):
            raise TypingError(SHARED, loc=statement.loc)
    return held
