"""Let a lambda that is given to `tree_map` use the kernel's variables.

numba can pass on a local function only if all that it captures is constant. So the call gets
a `functools.partial` instead, of a function that takes the captured values as its first argument.
"""

import functools
from types import CodeType, FunctionType

from numba.core import ir

from minirt.compile.kernels.ir_tools import call_of, definition, drop_unread, temporary
from minirt.compile.kernels.numba_internals import refresh_definitions
from minirt.core.tree_util import tree_map

_FACTORY = """
def make({constants}):
    def {name}(minirt_captured, {leaves}):
        [{variables}] = minirt_captured
        return (lambda {leaves}: ({constants}{variables}))({leaves})
    return {name}
"""


def lift_tree_map_closures(function_ir: ir.FunctionIR) -> None:
    refresh_definitions(function_ir)
    lifted = set()
    for block in function_ir.blocks.values():
        for statement in list(block.find_insts(ir.Assign)):
            call = statement.value
            if getattr(call, "op", None) != "call" or len(call.args) < 2 or call.vararg:
                continue
            made = definition(function_ir, call.args[0])
            is_closure = getattr(made, "op", None) == "make_function" and made.closure is not None
            if is_closure and not made.default_values and _is_tree_map(function_ir, call.func):
                at = next(index for index, each in enumerate(block.body) if each is statement)
                block.body[at:at] = _rewrite(function_ir, call, made, block.scope)
                lifted.add(id(made))

    def is_lifted(assignment: ir.Assign) -> bool:
        value = assignment.value
        return id(definition(function_ir, value) if isinstance(value, ir.Var) else value) in lifted

    drop_unread(function_ir, is_lifted)


def _is_tree_map(function_ir: ir.FunctionIR, variable: ir.Var) -> bool:
    found = definition(function_ir, variable)
    if getattr(found, "op", None) == "getattr":
        owner = getattr(definition(function_ir, found.value), "value", None)
        return getattr(owner, found.attr, None) is tree_map
    return getattr(found, "value", None) is tree_map


def _rewrite(
    function_ir: ir.FunctionIR, call: ir.Expr, made: ir.Expr, scope: ir.Scope
) -> list[ir.Assign]:
    """Change the call, and return the assignments that must precede it."""
    constants, variables = {}, {}
    cells = definition(function_ir, made.closure).items
    for name, variable in zip(made.code.co_freevars, cells, strict=True):
        found = definition(function_ir, variable)
        if isinstance(found, ir.Const | ir.Global | ir.FreeVar):
            constants[name] = found.value
        else:
            variables[name] = variable
    function = _lifted(
        made.code,
        function_ir.func_id.func.__globals__,
        constants,
        list(variables),
        len(call.args) - 1,
    )
    captured = ir.Expr.build_tuple(list(variables.values()), call.loc)
    given = [temporary(each, scope) for each in (ir.Global("f", function, call.loc), captured)]
    call.args[0] = scope.make_temp(call.loc)
    return given + call_of(functools.partial, [x.target for x in given], call.args[0], call.loc)


def _lifted(
    code: CodeType,
    scope: dict[str, object],
    constants: dict[str, object],
    variables: list[str],
    leaves: int,
) -> FunctionType:
    """The template's lambda has the same free variables as `code`, which takes its place."""
    text = _FACTORY.format(
        name="minirt_lifted",
        constants="".join(f"{name}, " for name in constants),
        variables="".join(f"{name}, " for name in variables),
        leaves=", ".join(f"minirt_leaf{index}" for index in range(leaves)),
    )

    def with_code(template: CodeType) -> CodeType:
        if template.co_name == "<lambda>":
            return code
        inner = [with_code(c) if isinstance(c, CodeType) else c for c in template.co_consts]
        return template.replace(co_consts=tuple(inner))

    [factory] = (
        c for c in compile(text, "unknown location", "exec").co_consts if isinstance(c, CodeType)
    )
    return FunctionType(with_code(factory), scope)(*constants.values())
