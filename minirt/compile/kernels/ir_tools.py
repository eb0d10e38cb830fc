"""Small queries on numba's IR that the passes share."""

import operator
from collections.abc import Callable, Iterator, Mapping

from numba import types
from numba.core import ir, ir_utils

from minirt.compile.kernels.numba_internals import fields, refresh_definitions
from minirt.compile.kernels.numba_internals import operation as operation

EMITTED = "minirt_emitted"
"""The operation of an expression whose `signature` is an `EmittedSignature`."""


def assignments(function_ir: ir.FunctionIR) -> list[ir.Assign]:
    return [each for block in function_ir.blocks.values() for each in block.find_insts(ir.Assign)]


def application(node: ir.Inst, kinds: Mapping[str, types.Type]) -> tuple[object, list[ir.Var]]:
    """The operator or library function that an expression applies, and its operands."""
    if operation(node) in ("binop", "inplace_binop"):
        return operator_of(node), [node.lhs, node.rhs]
    if operation(node) == EMITTED and node.fn:
        return node.fn, [variable for variable, *_ in node.operands]
    if operation(node) == "call" and not (node.kws or node.vararg):
        return getattr(kinds[node.func.name], "typing_key", None), node.args
    return None, []


def operator_of(node: ir.Expr) -> object:
    """For `+=` it is that of `+`."""
    is_item = node.op in ("getitem", "static_getitem")
    return operator.getitem if is_item else field(node, "immutable_fn") or field(node, "fn")


def is_constant(node: ir.Inst | None) -> bool:
    return isinstance(node, ir.Const | ir.Global | ir.FreeVar)


def definition(function_ir: ir.FunctionIR, variable: ir.Var) -> ir.Inst:
    """What the variable is assigned, through any copies. None if it is assigned more than once."""
    return ir_utils.guard(ir_utils.get_definition, function_ir, variable)


def temporary(value: ir.Inst, scope: ir.Scope) -> ir.Assign:
    return ir.Assign(value, scope.make_temp(value.loc), value.loc)


def call_of(
    function: object, operands: list[ir.Var], target: ir.Var, loc: ir.Loc
) -> list[ir.Assign]:
    """The statements of `target = function(*operands)`."""
    callee = temporary(ir.Global("function", function, loc), target.scope)
    return [callee, ir.Assign(ir.Expr.call(callee.target, operands, (), loc), target, loc)]


def drop_unread(function_ir: ir.FunctionIR, may_go: Callable[[ir.Assign], bool]) -> None:
    """Assigns None in place of those values that nothing reads, as numba may fail to type them."""
    while True:
        used = {name for name, _, _ in reads(function_ir)}
        unread = (each for each in assignments(function_ir) if each.target.name not in used)
        if not (dropped := list(filter(may_go, unread))):
            return refresh_definitions(function_ir)
        for assignment in dropped:
            assignment.value = ir.Const(None, assignment.loc)


def _reader(statement: ir.Stmt) -> ir.Inst:
    return statement.value if isinstance(statement, ir.Assign) else statement


def read_by(statement: ir.Stmt) -> list[str]:
    if isinstance(reader := _reader(statement), ir.Var):
        return [reader.name]
    return [each.name for each in reader.list_vars()] if isinstance(reader, ir.Inst) else []


def reads(function_ir: ir.FunctionIR) -> Iterator[tuple[str, ir.Inst, ir.Var | None]]:
    """Each read of a variable: its name, the reader, and the variable that the reader defines."""
    for block in function_ir.blocks.values():
        for statement in block.body:
            target = statement.target if isinstance(statement, ir.Assign) else None
            yield from ((name, _reader(statement), target) for name in read_by(statement))


def field(node: ir.Inst | None, name: str) -> object:
    """A field of an expression, or None. numba's `getattr` would raise `KeyError`."""
    return fields(node).get(name) if isinstance(node, ir.Expr) else None
