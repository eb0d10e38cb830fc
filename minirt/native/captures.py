"""Rewrite what a kernel's code captures, before numba types it."""

import inspect
import types as python_types
from collections.abc import Callable
from typing import Any

import numpy as np
from numba.core import ir, ir_utils

from minirt.native.sites import CONSTANT_PARAMETERS, Constant

# numba unrolls tuples, so a longer captured list compiles far faster as an array.
_LONGEST_TUPLE = 64


class _UnknownError(Exception):
    """A variable's value depends on the run."""


def _frozen(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic):
        return _frozen(value.tolist())
    if isinstance(value, list | tuple | range):
        return tuple(_frozen(item) for item in value)
    return value


def _captured_list(items: list[Any]) -> Any:
    if len(items) > _LONGEST_TUPLE and len({np.shape(item) for item in items}) == 1:
        table = np.array(items)
        if table.dtype.kind in "biufc":
            return table
    return tuple(_captured_list(item) if isinstance(item, list) else item for item in items)


class CaptureRewriter:
    """Folds the constant arguments of kernel functions, and swaps globals for `replace(value)`."""

    def __init__(self, function_ir: Any, replace: Callable[[Any], Any]) -> None:
        self._ir = function_ir
        self._replace = replace
        self._ir._definitions = ir_utils.build_definitions(function_ir.blocks)

    def run(self) -> None:
        for block in self._ir.blocks.values():
            body: list[Any] = []
            for statement in block.body:
                if getattr(getattr(statement, "value", None), "op", None) == "call":
                    body += self._fold_arguments(statement.value, block.scope)
                body.append(statement)
            block.body = body
        for block in self._ir.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                self._swap_global(assignment)
        self._ir._definitions = ir_utils.build_definitions(self._ir.blocks)

    def _swap_global(self, assignment: Any) -> None:
        source = assignment.value
        try:
            if isinstance(source, ir.Global | ir.FreeVar):
                value = source.value
            elif getattr(source, "op", None) == "getattr" and inspect.ismodule(
                self._known(source.value)
            ):
                value = self._known(source)
            else:
                return
        except _UnknownError:
            return
        replacement = _captured_list(value) if type(value) is list else self._replace(value)
        if replacement is not value:
            name = source.attr if isinstance(source, ir.Expr) else source.name
            assignment.value = ir.Global(name, replacement, source.loc)

    def _fold_arguments(self, call: Any, scope: Any) -> list[Any]:
        """Point the call's constant arguments at new variables, and return their assignments."""
        try:
            function = self._known(call.func)
        except _UnknownError:
            return []
        if (
            not isinstance(function, python_types.FunctionType)
            or function not in CONSTANT_PARAMETERS
        ):
            return []
        assignments = []

        def fold(name: str, variable: Any) -> Any:
            if name not in CONSTANT_PARAMETERS[function]:
                return variable
            try:
                value = _frozen(self._known(variable))
                hash(value)
            except (_UnknownError, TypeError):
                return variable
            folded = scope.make_temp(call.loc)
            assignments.append(
                ir.Assign(ir.Global(name, Constant(value), call.loc), folded, call.loc)
            )
            return folded

        names = list(inspect.signature(function).parameters)
        call.args = [*map(fold, names, call.args), *call.args[len(names) :]]
        call.kws = [(name, fold(name, variable)) for name, variable in call.kws]
        return assignments

    def _known(self, node: Any) -> Any:
        if isinstance(node, ir.Var):
            definitions = self._ir._definitions.get(node.name, ())
            if len(definitions) != 1:
                raise _UnknownError
            value = self._known(definitions[0])
            if isinstance(value, list) and self._may_change(node):
                raise _UnknownError
            return value
        if isinstance(node, ir.Const | ir.Global | ir.FreeVar):
            return node.value
        operation = getattr(node, "op", None)
        if operation in ("build_tuple", "build_list"):
            items = [self._known(item) for item in node.items]
            return items if operation == "build_list" else tuple(items)
        try:
            if operation == "getattr":
                return getattr(self._known(node.value), node.attr)
            if operation == "static_getitem":
                return self._known(node.value)[node.index]
        except (AttributeError, LookupError, TypeError):
            pass  # numba reports it, with the line
        raise _UnknownError

    def _may_change(self, variable: Any) -> bool:
        """Whether a list is used for more than building other values and calling minirt."""
        for block in self._ir.blocks.values():
            for statement in block.body:
                value = getattr(statement, "value", None)
                if isinstance(statement, ir.Assign) and not isinstance(value, ir.Expr):
                    continue
                user = value if isinstance(statement, ir.Assign) else statement
                if variable.name not in {used.name for used in user.list_vars()}:  # type: ignore[union-attr]
                    continue
                if not self._only_reads(user):
                    return True
        return False

    def _only_reads(self, user: Any) -> bool:
        operation = getattr(user, "op", None)
        if operation != "call":
            return operation in ("build_tuple", "build_list")
        function = self._known(user.func)
        return any(function is known for known in (len, *CONSTANT_PARAMETERS))
