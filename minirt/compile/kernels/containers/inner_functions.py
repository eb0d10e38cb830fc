"""Functions that are defined inside a kernel, with their arguments bound as in Python.

One that is called by name is inlined. One that is passed on becomes a helper.
"""

import inspect
from inspect import Parameter
from types import CellType, FunctionType

from numba.core import ir, ir_utils
from numba.core.errors import TypingError

from minirt.compile.kernels import numba_internals
from minirt.compile.kernels.ir_tools import (
    assignments,
    definition,
    is_constant,
    operation,
    temporary,
)
from minirt.compile.kernels.numba_internals import refresh_definitions
from minirt.core.tree_nodes import dict_class


def bind_call(function_ir: ir.FunctionIR, block: ir.Block, index: int, made: ir.Inst) -> int:
    """See `numba_internals.BindCall`."""
    call = block.body[index].value
    ir_utils.require(operation(made) == "make_function" and call.vararg is None)
    if made.code.co_flags & inspect.CO_GENERATOR:
        raise TypingError(
            "A kernel cannot define a generator. Write a generator expression as a list, as "
            "in `sum([x for x in xs])`.",
            loc=call.loc,
        )
    before: list[ir.Assign] = []
    call.args, call.kws = _arguments(call, made, block.scope, before), []
    block.body[index:index] = before
    for statement in before:
        numba_internals.definitions(function_ir)[statement.target.name] = [statement.value]
    return index + len(before)


def _arguments(
    call: ir.Expr, made: ir.Expr, scope: ir.Scope, before: list[ir.Assign]
) -> list[ir.Var]:
    """A variable for each parameter. The assignments that they need are added to `before`."""

    def variable(value: ir.Inst) -> ir.Var:
        before.append(temporary(value, scope))
        return before[-1].target

    signature = inspect.signature(_function(made, {}, None, made.default_values))
    try:
        bound = signature.bind(*call.args, **dict(call.kws))
    except TypeError as error:
        message = f"{made.code.co_name} cannot take this call: {error}."
        raise TypingError(message, loc=call.loc) from None
    bound.apply_defaults()
    found = []
    for name, value in bound.arguments.items():
        kind = signature.parameters[name].kind
        if kind is Parameter.VAR_POSITIONAL:
            value = variable(ir.Expr.build_tuple(list(value), call.loc))
        elif kind is Parameter.VAR_KEYWORD:
            make = variable(ir.Global("dict", dict_class(value), call.loc))
            value = variable(ir.Expr.call(make, list(value.values()), (), call.loc))
        found.append(value)
    return found


def _function(
    made: ir.Expr,
    scope: dict[str, object],
    captured: list[object] | None,
    defaults: dict[str, object],
) -> FunctionType:
    code = made.code
    cells = [CellType() for _ in code.co_freevars] if captured is None else map(CellType, captured)
    function = FunctionType(code, scope, closure=tuple(cells))
    positional = code.co_varnames[: code.co_argcount]
    function.__defaults__ = tuple(defaults[name] for name in positional if name in defaults) or None
    function.__kwdefaults__ = {name: defaults[name] for name in defaults if name not in positional}
    return function


def make_helpers(function_ir: ir.FunctionIR) -> None:
    """Turn each inner function that is left, and captures only constants, into a plain function."""
    refresh_definitions(function_ir)
    for assignment in assignments(function_ir):
        made = assignment.value
        if operation(made) != "make_function":
            continue
        cells = definition(function_ir, made.closure).items if made.closure else []
        captured = [definition(function_ir, variable) for variable in cells]
        defaults = {name: definition(function_ir, v) for name, v in made.default_values.items()}
        if not all(map(is_constant, defaults.values())):
            raise TypingError(
                f"{made.code.co_name} is passed on, so its default values must be constants.",
                loc=made.loc,
            )
        if all(map(is_constant, captured)):
            function = _function(
                made,
                function_ir.func_id.func.__globals__,
                [constant.value for constant in captured],
                {name: constant.value for name, constant in defaults.items()},
            )
            assignment.value = ir.Global(made.code.co_name, function, made.loc)
            refresh_definitions(function_ir)
