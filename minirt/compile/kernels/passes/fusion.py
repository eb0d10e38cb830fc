"""Joins the elementwise operations of one expression into one loop, with no array between them."""

import collections
import math

from numba import types
from numba.core import ir
from numba.core.compiler import StateDict

from minirt.compile.kernels.ir_tools import EMITTED, is_constant, operation, reads
from minirt.compile.kernels.library.elementwise import (
    Elementwise,
    Expression,
    Operation,
    elementwise,
    substitute,
)
from minirt.compile.kernels.library.emitted import EmittedSignature
from minirt.compile.kernels.passes.lowering import emitted_expression
from minirt.core.python_code import package_of

_READ_ONLY = ("getattr", "getitem", "static_getitem", "build_tuple", "binop", "unary")


def _elementwise_of(node: ir.Inst) -> Elementwise | None:
    emitted = node.signature.emitted if operation(node) == EMITTED else None
    is_simple = isinstance(emitted, Elementwise) and all(len(each) == 1 for each in node.operands)
    return emitted if is_simple else None


def _writes_nothing(statement: ir.Stmt, state: StateDict) -> bool:
    """Whether an operation can be put off until after this statement."""
    if not isinstance(statement, ir.Assign) or not statement.target.is_temp:
        return False
    node = statement.value
    if operation(node) == "call":
        callee = state.typemap[node.func.name]
        function = getattr(callee, "typing_key", None)
        is_pure = function in (len, slice, float, int) or package_of(function) == math.__name__
        return is_pure or isinstance(callee, types.NumberClass)
    if operation(node) == EMITTED:
        return (found := _elementwise_of(node)) is not None and found.out is None
    operands = (state.typemap[variable.name] for variable in getattr(node, "list_vars", list)())
    has_methods = any(isinstance(kind, types.ClassInstanceType) for kind in operands)
    return is_constant(node) or (operation(node) in _READ_ONLY and not has_methods)


def fuse(state: StateDict) -> None:
    read_counts = collections.Counter(name for name, _, _ in reads(state.func_ir))
    for block in state.func_ir.blocks.values():
        pending: dict[str, ir.Assign] = {}
        absorbed: list[ir.Assign] = []
        for statement in block.body:
            found = _elementwise_of(statement.value) if isinstance(statement, ir.Assign) else None
            is_array = found is not None and isinstance(found.kind, types.Array)
            if is_array:
                statement.value = _fused(statement.value, pending, absorbed)
            if not _writes_nothing(statement, state):
                pending.clear()
            elif is_array and read_counts[statement.target.name] == 1:
                pending[statement.target.name] = statement
        gone = set(map(id, absorbed))
        block.body = [statement for statement in block.body if id(statement) not in gone]


def _fused(node: ir.Expr, pending: dict[str, ir.Assign], absorbed: list[ir.Assign]) -> ir.Expr:
    """`node` with the pending operations that it reads put into it, and each variable read once."""
    variables: list[ir.Var] = []
    kinds: list[types.Type] = []

    def position(variable: ir.Var, kind: types.Type) -> int:
        if variable not in variables:
            variables.append(variable)
            kinds.append(kind)
        return variables.index(variable)

    def expanded(node: ir.Expr) -> list[Expression]:
        parts: list[Expression] = []
        for index, ([variable], kind) in enumerate(
            zip(node.operands, node.signature.args, strict=True)
        ):
            if variable.name in pending and index != node.signature.emitted.out:
                absorbed.append(producer := pending.pop(variable.name))
                inner = producer.value
                parts.append(substitute(inner.signature.emitted.expression, expanded(inner)))
            else:
                parts.append(position(variable, kind))
        return parts

    old, parts = node.signature.emitted, expanded(node)
    expression, out = substitute(old.expression, parts), None if old.out is None else parts[old.out]
    assert isinstance(expression, Operation) and not isinstance(out, Operation)
    signature = EmittedSignature(elementwise(expression, kinds, out, old.kind), kinds)
    return emitted_expression(signature, [[v] for v in variables], node.kind, node.loc)
