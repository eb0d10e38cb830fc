"""Turns the dicts and lists that a kernel builds into `Node`s, if their keys or length are fixed.

A node is a value, so `d[key] = x` becomes `d = with_item(d, key, x)`. That is the same only while
no other name holds the dict, which is checked here and in `aliasing.py`. Any other dict or list
stays numba's own.
"""

import collections
import dataclasses
import operator
from collections.abc import Callable, Iterator, Mapping

from numba import types
from numba.core import analysis, ir, ir_utils
from numba.core.compiler import StateDict
from numba.core.errors import TypingError

from minirt.compile.kernels.containers.dicts import SHARED, appended, updated, with_item
from minirt.compile.kernels.containers.unrolling import Trips
from minirt.compile.kernels.inference.context import NODE_STORE
from minirt.compile.kernels.ir_tools import (
    assignments,
    call_of,
    definition,
    field,
    is_constant,
    operation,
    read_by,
    reads,
)
from minirt.compile.kernels.numba_internals import refresh_definitions
from minirt.compile.kernels.value_types import class_of
from minirt.core.tree_nodes import DictNode, ListNode, dict_class, node_class

_UNPACKED = "A kernel cannot unpack a dict. Write `a, b = p.values()`, or `p.keys()` for its keys."
_STORES = (ir.SetItem, ir.StaticSetItem)
_READING_METHODS = ("keys", "values", "items", "get", "copy")
_LITERALS = ("build_list", "build_map")
_HOLDERS = (*_LITERALS, "build_tuple")


@dataclasses.dataclass(frozen=True, eq=False)
class _Change:
    """A statement that may change the container in `variable`."""

    statement: ir.Stmt
    variable: ir.Var
    function: Callable[..., object] | None = None
    """What gives the changed node from the old one and `operands`. None if nothing can."""
    operands: tuple[ir.Var, ...] = ()


def _key(store: ir.Stmt) -> ir.Var:
    return store.index if isinstance(store, ir.SetItem) else store.index_var


def _join_names(function_ir: ir.FunctionIR) -> None:
    """Keep one variable for a literal that is given several at once, as a comprehension's is."""
    definitions, joined = ir_utils.build_definitions(function_ir.blocks), {}
    for block in function_ir.blocks.values():
        literals: dict[str, ir.Var] = {}
        for statement in block.find_insts(ir.Assign):
            name, source = statement.target.name, statement.value
            if len(definitions[name]) == 1 and operation(source) in _LITERALS:
                literals[name] = statement.target
            elif (
                len(definitions[name]) == 1
                and isinstance(source, ir.Var)
                and source.name in literals
            ):
                joined[name] = literals[name] = literals[source.name]
        block.body = [
            s for s in block.body if not (isinstance(s, ir.Assign) and s.target.name in joined)
        ]
    if joined:
        ir_utils.replace_vars(function_ir.blocks, joined)
    refresh_definitions(function_ir)


class ContainerRewriter:
    def __init__(
        self, function_ir: ir.FunctionIR, unrolled: Mapping[int, Trips], is_kernel: bool
    ) -> None:
        self._ir, self._unrolled, self._is_kernel = function_ir, unrolled, is_kernel
        _join_names(function_ir)
        self._definitions: dict[str, list[ir.Assign]] = collections.defaultdict(list)
        for assignment in assignments(function_ir):
            self._definitions[assignment.target.name].append(assignment)
        self._uses: dict[str, list[tuple[ir.Inst, ir.Var]]] = collections.defaultdict(list)
        for name, user, result in reads(function_ir):
            self._uses[name].append((user, result))
        self._places = {
            id(statement): (label, index)
            for label, block in function_ir.blocks.items()
            for index, statement in enumerate(block.body)
        }

    def run(self) -> bool:
        """Returns whether anything was rewritten."""
        changes = list(self._changes())
        origins = {c: self._origins(c) for c in changes if c.function}
        stuck = {change.variable.name for change in changes if not origins.get(change)}
        literals = [each for each in assignments(self._ir) if self._can_be_node(each)]
        nodes = {
            id(each): each for each in literals if stuck.isdisjoint(self._names_for(each.target))
        }
        new: dict[int, list[ir.Stmt]] = {key: self._node(each) for key, each in nodes.items()}
        for change, sources in origins.items():
            is_node = [id(each) in nodes for each in sources if operation(each.value) in _LITERALS]
            if sources and all(is_node):
                new |= self._rebinding(change)
        for block in self._ir.blocks.values():
            block.body = [part for old in block.body for part in new.get(id(old), [old])]
        refresh_definitions(self._ir)
        return bool(new)

    def _string(self, variable: ir.Var) -> str | None:
        source = definition(self._ir, variable)
        return source.value if is_constant(source) and type(source.value) is str else None

    def _can_be_node(self, assignment: ir.Assign) -> bool:
        literal, names = assignment.value, self._names_for
        if operation(literal) == "build_list":
            users = (user for name in names(assignment.target) for user, _ in self._uses[name])
            return bool(literal.items) or any(field(u, "attr") == "append" for u in users)
        is_dict = operation(literal) == "build_map"
        return is_dict and all(self._string(key) is not None for key, _ in literal.items)

    def _names_for(self, variable: ir.Var) -> set[str]:
        """The variable, and all that it is copied to."""
        names, pending = set(), [variable.name]
        while pending:
            names.add(name := pending.pop())
            pending += {r.name for user, r in self._uses[name] if isinstance(user, ir.Var)} - names
        return names

    def _changes(self) -> Iterator[_Change]:
        loops = analysis.compute_cfg_from_blocks(self._ir.blocks).loops().values()

        def store(statement: ir.Stmt, owner: ir.Var, key: ir.Var, value: ir.Var) -> _Change:
            trips = self._unrolled.get(self._places[id(statement)][0])
            is_fixed = self._string(key) is not None or (trips and trips.has_keys)
            return _Change(statement, owner, with_item if is_fixed else None, (key, value))

        for label, block in self._ir.blocks.items():
            for statement in block.body:
                node = statement.value if isinstance(statement, ir.Assign) else None
                method = (
                    definition(self._ir, node.func) if operation(node) == "call" and node else None
                )
                if isinstance(statement, _STORES):
                    yield store(statement, statement.target, _key(statement), statement.value)
                elif isinstance(statement, ir.DelItem):
                    yield _Change(statement, statement.target)
                elif node and operation(node) in ("inplace_binop", "binop"):
                    if node.fn in (operator.iadd, operator.imul, operator.mul):
                        yield from (_Change(statement, each) for each in (node.lhs, node.rhs))
                elif node and method and operation(method) == "getattr":
                    is_once = label in self._unrolled or not any(
                        label in each.body for each in loops
                    )
                    if method.attr == "__setitem__" and len(node.args) == 2:  # in a comprehension
                        yield store(statement, method.value, *node.args)
                    elif method.attr == "update" and node.vararg is None:
                        yield _Change(statement, method.value, updated, tuple(node.args))
                    elif method.attr == "append" and is_once:
                        yield _Change(statement, method.value, appended, tuple(node.args))
                    elif method.attr not in _READING_METHODS:
                        yield _Change(statement, method.value)

    def _origins(self, change: _Change) -> list[ir.Assign]:
        """Where the container comes from. Empty unless its variable alone holds it."""
        name = change.variable.name
        if self._is_shared_at(change.statement, name):
            return []
        origins = self._sole_origins(name, set())
        kinds = {operation(each.value) for each in origins}
        if change.function is appended:
            return origins if kinds == {"build_list"} else []
        return [] if "build_list" in kinds else origins

    def _is_shared_at(self, statement: ir.Stmt, name: str) -> bool:
        """Whether another variable or a container may have been given this one's value by then."""
        for other in assignments(self._ir):
            holds = isinstance(other.value, ir.Var) or operation(other.value) in _HOLDERS
            shares = holds and name in read_by(other) and other.target.name != name
            is_before = shares and any(each is statement for each in self._after(other, name))
            if is_before and not self._is_finished_with(other, statement):
                return True
        return False

    def _is_finished_with(self, copy: ir.Assign, statement: ir.Stmt) -> bool:
        """Whether a second name is last read before `statement`, as a comprehension's is."""
        return isinstance(copy.value, ir.Var) and not any(
            any(operation(user) in _HOLDERS for user, _ in self._uses[name])
            or any(name in read_by(each) for each in (statement, *self._after(statement, name)))
            for name in self._names_for(copy.target)
        )

    def _sole_origins(self, name: str, seen: set[str]) -> list[ir.Assign]:
        seen.add(name)
        found = []
        for assignment in self._definitions[name]:
            source = assignment.value
            if isinstance(source, ir.Var):
                if source.name in seen:
                    continue
                is_shared = self._is_shared_at(assignment, source.name) or any(
                    source.name in read_by(s) for s in self._after(assignment, source.name)
                )
                if is_shared or not (earlier := self._sole_origins(source.name, seen)):
                    return []
                found += earlier
            elif self._is_new(source):
                found.append(assignment)
            else:
                return []
        return found

    def _is_new(self, source: ir.Inst) -> bool:
        if operation(source) == "call":
            return field(definition(self._ir, source.func), "attr") != "get"
        is_own_argument = isinstance(source, ir.Arg) and self._is_kernel
        return is_own_argument or operation(source) in (*_LITERALS, "binop")

    def _after(self, start: ir.Stmt, name: str) -> Iterator[ir.Stmt]:
        """The statements that can run after `start`, until the variable is assigned again."""
        label, index = self._places[id(start)]
        pending = [self._ir.blocks[label].body[index + 1 :]]
        seen: set[int] = set()
        while pending:
            for statement in (statements := pending.pop()):
                yield statement
                if isinstance(statement, ir.Assign) and statement.target.name == name:
                    break
            else:
                targets = set(statements[-1].get_targets()) - seen
                seen |= targets
                pending += [self._ir.blocks[target].body for target in targets]

    def _node(self, assignment: ir.Assign) -> list[ir.Stmt]:
        literal = assignment.value
        if literal.op == "build_list":
            kind, items = node_class(ListNode, len(literal.items)), literal.items
        else:
            entries = {self._string(key): value for key, value in literal.items}
            kind, items = dict_class(entries), list(entries.values())
        return call_of(kind, items, assignment.target, assignment.loc)

    def _rebinding(self, change: _Change) -> dict[int, list[ir.Stmt]]:
        statement, variable = change.statement, change.variable
        operands = [variable, *change.operands]
        new = call_of(change.function, operands, variable, statement.loc)
        if not isinstance(statement, ir.Assign):
            return {id(statement): new}
        new[-1].value.kws = statement.value.kws
        [lookup] = self._definitions[statement.value.func.name]  # of the method
        return {
            id(lookup): [ir.Assign(ir.Const(None, lookup.loc), lookup.target, lookup.loc)],
            id(statement): [
                *new,
                ir.Assign(ir.Const(None, lookup.loc), statement.target, lookup.loc),
            ],
        }


def is_rebinding(function_ir: ir.FunctionIR, statement: ir.Stmt) -> bool:
    """Whether it stands for a change to the container that is its call's first argument."""
    if not isinstance(statement, ir.Assign) or operation(statement.value) != "call":
        return False
    callee = definition(function_ir, statement.value.func)
    return isinstance(callee, ir.Global) and any(
        callee.value is f for f in (with_item, appended, updated)
    )


def refuse_unpacking(function_ir: ir.FunctionIR, type_of: Callable[[str], types.Type]) -> None:
    """Before type inference reports its own errors, which would not name the cause."""
    for assignment in assignments(function_ir):
        node = assignment.value
        source = field(node, "value" if operation(node) == "exhaust_iter" else "vararg")
        if isinstance(source, ir.Var) and issubclass(class_of(type_of(source.name)), DictNode):
            raise TypingError(_UNPACKED, loc=assignment.loc)


def check_stores_to_nodes(state: StateDict) -> None:
    """After type inference. Only `d[key] += array` may store, as that changes nothing."""
    function_ir = state.func_ir
    for block in function_ir.blocks.values():
        for statement in list(block.body):
            if not isinstance(statement, _STORES) or state.calltypes[statement] is not NODE_STORE:
                continue
            update = definition(function_ir, statement.value)
            item = (
                definition(function_ir, update.lhs)
                if operation(update) == "inplace_binop"
                else None
            )
            is_array = isinstance(state.typemap[statement.value.name], types.Array)
            if not (is_array and item and operation(item) in ("getitem", "static_getitem")) or (
                item.value.name != statement.target.name
            ):
                raise TypingError(SHARED, loc=statement.loc)
            block.body = [each for each in block.body if each is not statement]
