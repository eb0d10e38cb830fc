"""Relocations: variables of compiled code that get their values when a kernel is linked.

A helper is compiled without knowing its kernel, and may be loaded by numba where minirt's runtime
is absent. So it reaches the runtime's functions, and the index of a group, through variables that
are zero until `bind` defines them. A call that finds a zero raises an error that says so.
"""

import llvmlite.binding as llvm
from llvmlite import ir

from minirt.native.language.intrinsics import I64

_FUNCTION = "minirt.function."
_GROUP_KEY = "minirt.group_key."


def _load(builder: ir.IRBuilder, name: str) -> ir.Value:
    variable = builder.module.globals.get(name)
    if variable is None:
        variable = ir.GlobalVariable(builder.module, I64, name)
        variable.linkage = "common"
        variable.initializer = I64(0)
    return builder.load(variable)


def function_address(builder: ir.IRBuilder, symbol: str) -> ir.Value:
    return _load(builder, _FUNCTION + symbol)


def function(builder: ir.IRBuilder, symbol: str, arity: int) -> ir.Value:
    """A pointer to a function that takes and returns words."""
    kind = ir.FunctionType(I64, [I64] * arity)
    return builder.inttoptr(function_address(builder, symbol), kind.as_pointer())


def group_key_index(builder: ir.IRBuilder, key: str) -> ir.Value:
    """The position of `key` in the list that `bind` returns."""
    return _load(builder, _GROUP_KEY + key.encode().hex())  # hex keeps users' text out of the IR


def bind(module: llvm.ModuleRef) -> tuple[str, ...]:
    """Define the module's relocations, and return its group keys."""
    definitions = ir.Module()
    definitions.triple, definitions.data_layout = module.triple, module.data_layout
    group_keys: list[str] = []
    for name in sorted(variable.name for variable in module.global_variables):
        if name.startswith(_FUNCTION):
            signature = ir.FunctionType(I64, [I64], var_arg=True)
            value = ir.Function(definitions, signature, name.removeprefix(_FUNCTION)).ptrtoint(I64)
        elif name.startswith(_GROUP_KEY):
            value = I64(len(group_keys))
            group_keys.append(bytes.fromhex(name.removeprefix(_GROUP_KEY)).decode())
        else:
            continue
        variable = ir.GlobalVariable(definitions, I64, name)
        variable.global_constant = True
        variable.initializer = value
    module.link_in(llvm.parse_assembly(str(definitions)))
    return tuple(group_keys)
