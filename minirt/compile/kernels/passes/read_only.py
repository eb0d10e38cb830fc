"""Close the ways in which numba lets code write to a read-only array."""

import functools
from collections.abc import Mapping

import numpy as np
from numba import types
from numba.core import ir
from numba.core.errors import TypingError

from minirt.compile.kernels.arguments import Argument
from minirt.compile.kernels.library.elementwise import converted
from minirt.compile.kernels.library.emitted import Emitted, Typing, as_emitted, rule_for

READ_ONLY_WRITE = "Cannot write to a readonly array."

# Functions that numba lets write to a read-only argument, with its position and name.
_WRITERS = {
    np.fill_diagonal: (0, "a"),
    np.dot: (2, "out"),
    np.nan_to_num: (0, "x"),  # unless it copies
}


def _is_read_only(kind: types.Type) -> bool:
    return isinstance(kind, types.Array) and not kind.mutable


def _in_layout(layout: str, typing: Typing, a: Argument) -> Emitted | None:
    """numba's own would return its argument with a writable type."""
    if not _is_read_only(a.kind):
        return None
    if a.kind.is_c_contig if layout == "C" else a.kind.is_f_contig:
        return as_emitted(a)
    return converted(a, a.kind.copy(layout=layout, readonly=False))


rule_for(np.ascontiguousarray)(functools.partial(_in_layout, "C"))
rule_for(np.asfortranarray)(functools.partial(_in_layout, "F"))


def refuse_writes(function_ir: ir.FunctionIR, typemap: Mapping[str, types.Type]) -> None:
    """Raise for the writes that type inference accepts."""
    iterates_read_only = any(
        isinstance(kind, types.NumpyNdIterType) and any(map(_is_read_only, kind.arrays))
        for kind in typemap.values()
    )
    for block in function_ir.blocks.values():
        for statement in block.body:
            written, operation = None, getattr(getattr(statement, "value", None), "op", None)
            if isinstance(statement, ir.SetItem | ir.StaticSetItem):
                target = typemap[statement.target.name]
                written = getattr(target, "array_type", None)
                if iterates_read_only and isinstance(target, types.Array) and target.ndim == 0:
                    written = target.copy(readonly=True)  # np.nditer's views are all writable
            elif operation == "inplace_binop":
                written = typemap[statement.value.lhs.name]
            elif operation == "call":
                written = _written_by(statement.value, typemap)
            if _is_read_only(written):
                raise TypingError(READ_ONLY_WRITE, loc=statement.loc)


def _written_by(call: ir.Expr, typemap: Mapping[str, types.Type]) -> types.Type | None:
    function = getattr(typemap[call.func.name], "typing_key", None)
    if not callable(function) or function not in _WRITERS:
        return None

    def argument(position: int, name: str) -> types.Type | None:
        variable = call.args[position] if position < len(call.args) else dict(call.kws).get(name)
        return variable and typemap[variable.name]

    if function is np.nan_to_num and argument(1, "copy") in (None, types.literal(True)):
        return None
    return argument(*_WRITERS[function])
