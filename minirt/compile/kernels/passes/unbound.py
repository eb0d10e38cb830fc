"""Makes the read of a variable that has no value raise `UnboundLocalError`. numba reads 0."""

import dis
from types import CodeType

from llvmlite import ir as llvm_ir
from numba import types
from numba.core import analysis, ir

from minirt.compile.kernels.arguments import Argument
from minirt.compile.kernels.ir_tools import assignments, call_of, read_by, temporary
from minirt.compile.kernels.library.emitted import CallSite, Emitted, Typing, compiled_only
from minirt.compile.kernels.numba_internals import refresh_definitions


@compiled_only
def check_bound(typing: Typing, is_bound: Argument, name: Argument) -> Emitted:
    message = (
        f"cannot access local variable {name.constant()!r} where it is not associated with a value"
    )

    def emit(code: CallSite) -> llvm_ir.Value:
        is_unbound = code.builder.not_(code.value(is_bound, types.boolean))
        code.raise_if(is_unbound, UnboundLocalError, message)
        return code.context.get_dummy_value()

    return Emitted(types.none, emit)


def _saved_by_comprehensions(code: CodeType) -> set[str]:
    """Since Python 3.12, a comprehension reads its variables' earlier values, bound or not."""
    own = {i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_FAST_AND_CLEAR"}
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return own.union(*map(_saved_by_comprehensions, inner))


def _unbound_at_starts(function_ir: ir.FunctionIR, names: set[str]) -> dict[int, set[str]]:
    blocks = function_ir.blocks
    assigned = analysis.compute_use_defs(blocks).defmap
    found, pending = {min(blocks): names}, [min(blocks)]
    while pending:
        left = found[label := pending.pop()] - assigned[label]
        for target in blocks[label].terminator.get_targets():
            if not left <= found.setdefault(target, set()):
                found[target] = found[target] | left
                pending.append(target)
    return found


def check_reads(function_ir: ir.FunctionIR) -> None:
    """Before SSA. A variable that some path reads before assigning it gets a flag."""
    variables = {a.target.name: a.target for a in assignments(function_ir) if not a.target.is_temp}
    saved = _saved_by_comprehensions(function_ir.func_id.func.__code__)
    names = {name for name, variable in variables.items() if variable.unversioned_name not in saved}
    doubtful: dict[int, list[str]] = {}
    for label, unbound in _unbound_at_starts(function_ir, names).items():
        for statement in function_ir.blocks[label].body:
            if read := [name for name in read_by(statement) if name in unbound]:
                doubtful[id(statement)] = read
            unbound = unbound - {*read, _target(statement)}
    if not doubtful:
        return
    first = function_ir.blocks[min(function_ir.blocks)]
    scope, checked = first.scope, sorted(set().union(*doubtful.values()))
    flags = {name: scope.redefine(f"{name}$is_bound", first.loc) for name in checked}

    def check(name: str, loc: ir.Loc) -> list[ir.Assign]:
        text = temporary(ir.Const(variables[name].unversioned_name, loc), scope)
        return [text, *call_of(check_bound, [flags[name], text.target], scope.make_temp(loc), loc)]

    for block in function_ir.blocks.values():
        body: list[ir.Stmt] = []
        for statement in block.body:
            for name in doubtful.get(id(statement), ()):
                body += check(name, statement.loc)
            body.append(statement)
            if flag := flags.get(_target(statement)):
                body.append(ir.Assign(ir.Const(True, statement.loc), flag, statement.loc))
        block.body = body
    first.body[:0] = [ir.Assign(ir.Const(False, f.loc), f, f.loc) for f in flags.values()]
    refresh_definitions(function_ir)


def _target(statement: ir.Stmt) -> str:
    return statement.target.name if isinstance(statement, ir.Assign) else ""
