"""Rewrite what a kernel's code captures, before numba types it."""

import inspect
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import numpy as np
from numba.core import ir
from numba.core.compiler import run_frontend

from minirt.compile.kernels import numba_internals
from minirt.compile.kernels.arguments import Constant, frozen
from minirt.compile.kernels.ir_tools import assignments, definition, drop_unread, operation, reads
from minirt.compile.kernels.numba_internals import refresh_definitions
from minirt.compile.kernels.runtime_calls.registry import RUNTIME_FUNCTIONS
from minirt.core.tree_nodes import is_dataclass_instance

_SEQUENCES = (list, tuple, range, np.ndarray)


class _UnknownError(Exception):
    """A variable's value depends on the run."""


def _is_captured_container(value: object) -> bool:
    return isinstance(value, tuple | dict) or is_dataclass_instance(value)


def _may_be_folded(assignment: ir.Assign) -> bool:
    """A list that was written in a call, or a captured container that was only looked into."""
    is_list = operation(assignment.value) == "build_list" and assignment.target.is_temp
    return is_list or isinstance(assignment.value, ir.Global | ir.FreeVar)


class CaptureRewriter:
    """Folds the constant arguments of runtime calls, and swaps globals for `replace(value)`."""

    def __init__(self, function_ir: ir.FunctionIR, replace: Callable[[object], object]) -> None:
        self._ir = function_ir
        self._replace = replace
        self._swaps: list[tuple[ir.Assign, ir.Global]] = []
        self._callers: tuple[FunctionType, ...] = ()
        refresh_definitions(self._ir)

    def run(self) -> None:
        for block in self._ir.blocks.values():
            body: list[ir.Stmt] = []
            for statement in block.body:
                if getattr(getattr(statement, "value", None), "op", None) == "call":
                    body += self._fold_arguments(statement.value, block.scope)
                body.append(statement)
            block.body = body
        for assignment in assignments(self._ir):
            self._swap_global(assignment)
        for assignment, replacement in self._swaps:
            assignment.value = replacement
        drop_unread(self._ir, _may_be_folded)

    def _swap_global(self, assignment: ir.Assign) -> None:
        source = assignment.value
        try:
            if isinstance(source, ir.Global | ir.FreeVar):
                name, value, is_folded = source.name, source.value, False
            elif operation(source) in ("getattr", "static_getitem"):
                owner = self._known(source.value)
                is_folded = _is_captured_container(owner) and self._is_captured(source.value)
                if not (is_folded or inspect.ismodule(owner)):
                    return
                name, value = "captured", self._known(source)
                if inspect.ismethod(value) or (
                    is_folded and inspect.isbuiltin(value) and value.__self__ is owner
                ):
                    return
            else:
                return
        except _UnknownError:
            return
        replacement = self._replace(value)
        if is_folded or replacement is not value:
            self._swaps.append((assignment, ir.Global(name, replacement, source.loc)))

    def _is_captured(self, variable: ir.Var) -> bool:
        source = definition(self._ir, variable)
        if operation(source) in ("getattr", "static_getitem"):
            return self._is_captured(source.value)
        return isinstance(source, ir.Global | ir.FreeVar)

    def _fold_arguments(self, call: ir.Expr, scope: ir.Scope) -> list[ir.Assign]:
        """Point the call's constant arguments at new variables, and return their assignments."""
        function, added = self._callee(call), []

        def fold(key: int | str, variable: ir.Var) -> ir.Var:
            try:
                value = self._known(variable)
                # numba itself hands a lone name or number to a helper as a constant.
                needs_help = function in RUNTIME_FUNCTIONS or isinstance(value, _SEQUENCES)
                if callable(value) or not (needs_help and self._takes_constant(function, key)):
                    return variable
                value = frozen(value)
                hash(value)
            except (_UnknownError, TypeError):
                return variable
            folded = scope.make_temp(call.loc)
            added.append(
                ir.Assign(ir.Global(str(key), Constant(value), call.loc), folded, call.loc)
            )
            return folded

        if function is not None:
            call.args = [fold(index, variable) for index, variable in enumerate(call.args)]
            call.kws = [(name, fold(name, variable)) for name, variable in call.kws]
        return added

    def _callee(self, call: ir.Expr) -> FunctionType | None:
        """The Python function that is called, or None."""
        try:
            function = self._known(call.func)
        except _UnknownError:
            return None
        function = getattr(function, "py_func", function)
        return function if inspect.isfunction(function) else None

    def _takes_constant(self, function: FunctionType | None, key: int | str) -> bool:
        """Whether a parameter is a collective's constant, or is only ever handed on to one."""
        if function is None or function in self._callers:
            return False
        code = function.__code__
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        name = key if isinstance(key, str) else names[key] if key < code.co_argcount else None
        if function in RUNTIME_FUNCTIONS:
            return name in RUNTIME_FUNCTIONS[function].constants
        if name is None or name not in names or self._replace(function) is function:
            return False  # not one of the user's helpers
        helper = CaptureRewriter(run_frontend(function), self._replace)
        helper._callers = (*self._callers, function)
        users = [user for user, _ in helper._uses(name)]
        is_rebound = len(numba_internals.definitions(helper._ir)[name]) > 1
        return bool(users) and not is_rebound and all(helper._hands_on(u, name) for u in users)

    def _hands_on(self, user: ir.Inst, name: str) -> bool:
        """Whether `user` is a call that takes the variable only as a constant."""
        if getattr(user, "op", None) != "call":
            return False
        keys = [key for key, given in (*enumerate(user.args), *user.kws) if given.name == name]
        return bool(keys) and all(self._takes_constant(self._callee(user), key) for key in keys)

    def _known(self, node: ir.Inst) -> Any:
        if isinstance(node, ir.Var):
            definitions = numba_internals.definitions(self._ir).get(node.name, ())
            if len(definitions) != 1:
                raise _UnknownError
            value = self._known(definitions[0])
            if isinstance(value, list) and self._may_change(node.name):
                raise _UnknownError
            return value
        if isinstance(node, ir.Const | ir.Global | ir.FreeVar):
            return node.value
        kind = operation(node)
        if kind in ("build_tuple", "build_list"):
            items = [self._known(item) for item in node.items]
            return items if kind == "build_list" else tuple(items)
        try:
            if kind == "getattr":
                return getattr(self._known(node.value), node.attr)
            if kind == "static_getitem":
                return self._known(node.value)[node.index]
        except (AttributeError, LookupError, TypeError):
            pass  # numba reports it, with the line
        raise _UnknownError

    def _uses(self, name: str) -> Iterator[tuple[ir.Inst, ir.Var]]:
        """Each expression or statement that reads the variable, and what it is assigned to."""
        return ((user, result) for read, user, result in reads(self._ir) if read == name)

    def _may_change(self, name: str) -> bool:
        """Whether a list is written to, under this name or through whatever holds it."""
        for user, result in self._uses(name):
            if isinstance(user, ir.Var) or operation(user) in ("build_tuple", "build_list"):
                if len(numba_internals.definitions(self._ir)[result.name]) > 1 or self._may_change(
                    result.name
                ):
                    return True
            elif not self._hands_on(user, name) and not (
                operation(user) == "call" and self._known(user.func) is len
            ):
                return True
        return False
