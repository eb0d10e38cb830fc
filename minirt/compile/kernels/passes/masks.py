"""Replaces a mask of several dimensions, as an index, by the indices that it selects."""

import numpy as np
from numba import types
from numba.core import ir
from numba.core.compiler import StateDict
from numba.extending import register_jitable

from minirt.compile.kernels.inference.list_indices import is_wide_mask
from minirt.compile.kernels.ir_tools import operation, temporary
from minirt.compile.kernels.library.emitted import EmittedSignature
from minirt.compile.kernels.numba_internals import refresh_definitions
from minirt.compile.kernels.passes.lowering import emitted_expression


@register_jitable
def _selected(a: np.ndarray, mask: np.ndarray) -> tuple[np.ndarray, ...]:
    for axis in range(mask.ndim):
        if mask.shape[axis] != a.shape[axis]:
            raise IndexError("boolean index did not match the shape of the indexed array")
    return np.nonzero(mask)


def expand(state: StateDict) -> None:
    """After type inference, which has already taken each such mask for its indices."""
    for block in state.func_ir.blocks.values():
        for statement in list(block.body):
            if isinstance(statement, ir.SetItem):
                access, array = statement, statement.target
            elif isinstance(statement, ir.Assign) and operation(statement.value) == "getitem":
                access, array = statement.value, statement.value.value
            else:
                continue
            kinds = state.typemap[array.name], state.typemap[access.index.name]
            if isinstance(kinds[0], types.Array) and is_wide_mask(kinds[1]):
                call = state.typingctx.call(_selected, *kinds)
                signature, operands = EmittedSignature(call, kinds), [[array], [access.index]]
                value = emitted_expression(signature, operands, call.kind, statement.loc)
                indices = temporary(value, block.scope)
                state.typemap[indices.target.name], access.index = call.kind, indices.target
                position = [*map(id, block.body)].index(id(statement))
                block.body.insert(position, indices)
    refresh_definitions(state.func_ir)
