"""Finds where, with `semantics="numba"`, a Python number turns float32 into float64."""

from collections.abc import Iterator

import numpy as np
from numba import types
from numba.core import ir
from numba.core.compiler import StateDict

from minirt.compile.kernels.exceptions.source_map import Location
from minirt.compile.kernels.passes.ir_tools import assignments, is_constant, operation

_NARROW = (types.float32, types.complex64)
_WIDE = (types.float64, types.complex128)
_COUNTS = ("shape", "size", "ndim")


def widenings(state: StateDict) -> Iterator[tuple[Location, bool]]:
    """Each place, and whether its number is a Python number only if an argument is."""
    values = {each.target.name: each.value for each in assignments(state.func_ir)}

    def dtype(variable: ir.Var) -> types.Type:
        kind = state.typemap[variable.name]
        return getattr(kind, "dtype", kind)

    def function(call: ir.Expr) -> object:
        return getattr(state.typemap[call.func.name], "typing_key", None)

    def origins(node: ir.Inst | None, seen: set[str]) -> set[str]:
        """Some of "python", "argument" and "numpy"."""
        if isinstance(node, ir.Var):
            if node.name in seen:
                return set()
            seen.add(node.name)
            is_array = isinstance(state.typemap[node.name], types.Array)
            return {"numpy"} if is_array else origins(values.get(node.name), seen)
        if is_constant(node):
            return {
                "python" if type(getattr(node, "value", 0)) in (int, float, complex) else "numpy"
            }
        if not isinstance(node, ir.Expr):
            return {"argument"}
        if node.op == "phi":  # such as an accumulator that starts from 0.0
            found = [
                origins(each, seen) for each in node.incoming_values if isinstance(each, ir.Var)
            ]
            return next((each for each in found if each and "numpy" not in each), {"numpy"})
        if node.op in ("binop", "inplace_binop", "unary"):
            return set().union(*(origins(each, seen) for each in node.list_vars()))
        if node.op == "static_getitem" or (node.op == "getattr" and node.attr not in _COUNTS):
            is_module = isinstance(state.typemap[node.value.name], types.Module)
            return {"python"} if is_module else origins(node.value, seen)
        is_python = node.op == "getattr" or (
            node.op == "call" and function(node) in (len, float, int)
        )
        return {"python" if is_python else "numpy"}

    for assignment in assignments(state.func_ir):
        node = assignment.value
        if operation(node) in ("binop", "inplace_binop"):
            operands = [node.lhs, node.rhs]
        elif operation(node) == "call" and isinstance(function(node), np.ufunc):
            operands = node.args
        elif operation(node) == "call" and function(node) in (np.where, min, max):
            operands = node.args[function(node) is np.where :]
        else:
            continue
        others = [each for each in operands if dtype(each) not in _NARROW]
        if dtype(assignment.target) in _WIDE and 0 < len(others) < len(operands):
            found = set().union(*(origins(each, set()) for each in others))
            if "numpy" not in found:
                place = state.func_id.func_name, state.func_id.filename, assignment.loc.line
                yield place, "argument" in found
