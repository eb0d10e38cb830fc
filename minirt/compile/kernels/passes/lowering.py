"""Carries emitted calls from type inference through numba's lowering."""

from collections.abc import Mapping, Sequence

from llvmlite import ir as llvm_ir
from numba import types
from numba.core import ir
from numba.core.base import BaseContext
from numba.core.compiler import StateDict
from numba.core.extending import lower_cast
from numba.core.lowering import Lower
from numba.core.registry import cpu_target

from minirt.compile.kernels.ir_tools import EMITTED, assignments, operation, operator_of
from minirt.compile.kernels.library.emitted import CallSite, EmittedSignature
from minirt.compile.kernels.numba_internals import refresh_definitions
from minirt.compile.kernels.value_types import class_of
from minirt.core.tree_nodes import keys_of


def emitted_expression(
    signature: EmittedSignature,
    operands: list[list[ir.Var | int]],
    kind: types.Type,
    loc: ir.Loc,
    fn: object = None,
) -> ir.Expr:
    """`fn` is the operator that it stands for, if any."""
    return ir.Expr(EMITTED, loc, operands=operands, signature=signature, kind=kind, fn=fn)


def mark_emitted_calls(state: StateDict, types_before_erasing: Mapping[str, types.Type]) -> None:
    """Give each emitted call an expression of its own, which numba's later passes leave alone."""
    for assignment in assignments(state.func_ir):
        expression = assignment.value
        signature = state.calltypes.get(expression) if operation(expression) else None
        if operation(expression) == "getattr":
            owner = types_before_erasing[expression.value.name]
            attribute = state.typingctx.attribute(owner, expression.attr)
            signature = attribute and EmittedSignature(attribute, [owner])
        if isinstance(signature, EmittedSignature):
            operands, kind = _operands(expression, state), state.typemap[assignment.target.name]
            fn = operator_of(expression)
            assignment.value = emitted_expression(signature, operands, kind, expression.loc, fn)
    refresh_definitions(state.func_ir)


def _operands(expression: ir.Expr, state: StateDict) -> list[list[ir.Var | int]]:
    """In the call's order: a variable, followed by an index if the operand is one of its items."""
    variables: Sequence[ir.Var]
    match expression.op:
        case "call":
            callee, rest = expression.func, expression.vararg
            has_value = isinstance(
                state.typemap[callee.name], types.BoundFunction | types.BaseNamedTuple
            )
            return [
                *([variable] for variable in [callee] * has_value + list(expression.args)),
                *([rest, index] for index in range(len(state.typemap[rest.name]) if rest else 0)),
                *([variable] for _, variable in expression.kws),
            ]
        case "binop" | "inplace_binop":
            variables = expression.lhs, expression.rhs
        case "getitem":
            variables = expression.value, expression.index
        case "static_getitem":
            variables = expression.value, expression.index_var
        case _:
            variables = (expression.value,)
    return [[variable] for variable in variables]


def _lower(lowering: Lower, expression: ir.Expr) -> llvm_ir.Value:
    context, builder, signature = lowering.context, lowering.builder, expression.signature
    values = []
    for (variable, *index), wanted in zip(expression.operands, signature.args, strict=True):
        value, kind = lowering.loadvar(variable.name), lowering.typeof(variable.name)
        if index:
            value, kind = builder.extract_value(value, *index), kind[index[0]]
        if isinstance(kind, types.BoundFunction) and kind != wanted:
            kind = kind.this
        values.append(context.cast(builder, value, kind, wanted))
    result = signature.emitted.emit(CallSite(context, builder, values, expression.loc))
    return context.cast(builder, result, signature.emitted.kind, expression.kind)


cpu_target.target_context.special_ops[EMITTED] = _lower


@lower_cast(types.BaseNamedTuple, types.BaseNamedTuple)
@lower_cast(types.BaseNamedTuple, types.BaseAnonymousTuple)
def _cast_items(
    context: BaseContext,
    builder: llvm_ir.IRBuilder,
    source: types.BaseNamedTuple,
    target: types.BaseTuple,
    value: llvm_ir.Value,
) -> llvm_ir.Value:
    """numba converts only plain tuples, as it unifies no others."""
    keys, wanted = (keys_of(class_of(kind)) for kind in (source, target))
    order = map(keys.index, wanted) if keys and wanted else range(len(source))
    items = [
        context.cast(builder, builder.extract_value(value, index), source[index], kind)
        for index, kind in zip(order, target, strict=True)
    ]
    return context.make_tuple(builder, target, items)
