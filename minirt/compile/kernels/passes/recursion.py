"""Makes a recursion that is too deep raise `RecursionError`, where it would overrun the stack."""

from llvmlite import ir as llvm_ir
from numba import types
from numba.core import cgutils, ir
from numba.core.compiler import StateDict

from minirt.compile.kernels import relocations
from minirt.compile.kernels.ir_tools import operation, temporary
from minirt.compile.kernels.library.emitted import CallSite, Emitted, EmittedSignature
from minirt.compile.kernels.passes.lowering import emitted_expression
from minirt.devices.execution.kernel_support_native import stack_is_exhausted


def _check_stack(code: CallSite) -> llvm_ir.Value:
    builder = code.builder
    function = relocations.function(builder, stack_is_exhausted.symbol, 0)
    with builder.if_then(cgutils.is_not_null(builder, function), likely=True):
        is_exhausted = cgutils.is_not_null(builder, builder.call(function, []))
        code.raise_if(is_exhausted, RecursionError, "maximum recursion depth exceeded in a kernel")
    return code.context.get_dummy_value()


def check_recursive_calls(state: StateDict) -> None:
    """Every cycle of calls has one that numba has typed as recursive."""
    check = EmittedSignature(Emitted(types.none, _check_stack), ())
    for block in state.func_ir.blocks.values():
        body: list[ir.Stmt] = []
        for statement in block.body:
            call = getattr(statement, "value", None)
            callee = state.typemap[call.func.name] if call and operation(call) == "call" else None
            if isinstance(callee, types.RecursiveCall):
                expression = emitted_expression(check, [], types.none, statement.loc)
                body.append(temporary(expression, block.scope))
                state.typemap[body[-1].target.name] = types.none
            body.append(statement)
        block.body = body
