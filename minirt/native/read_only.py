"""Close the ways in which numba lets code write to a read-only array."""

from typing import Any

import numpy as np
from numba import types
from numba.core import ir
from numba.core.errors import TypingError
from numba.extending import overload

READ_ONLY_ADVICE = (
    "Blocks reach a kernel read-only. Write to a copy (`x = x.copy()`), or hand the argument over "
    "with donate_argnums."
)


def _is_read_only(kind: Any) -> bool:
    return isinstance(kind, types.Array) and not kind.mutable


def _ascontiguousarray(a: Any) -> Any:
    return np.ascontiguousarray(a)


def _asfortranarray(a: Any) -> Any:
    return np.asfortranarray(a)


@overload(_ascontiguousarray)
def _keep_rows_read_only(a):  # type: ignore[no-untyped-def]  # numba compares the signatures
    if not _is_read_only(a):
        return lambda a: np.ascontiguousarray(a)
    return (lambda a: a) if a.layout == "C" else (lambda a: a.copy())


@overload(_asfortranarray)
def _keep_columns_read_only(a):  # type: ignore[no-untyped-def]
    if not _is_read_only(a):
        return lambda a: np.asfortranarray(a)
    return (lambda a: a) if a.is_f_contig else (lambda a: a.T.copy().T)


SAFE_VERSIONS = {
    id(np.ascontiguousarray): _ascontiguousarray,
    id(np.asfortranarray): _asfortranarray,
}
"""numba's own versions return their argument with a writable type."""


def refuse_writes(function_ir: Any, typemap: Any) -> None:
    """Raise for the writes that type inference accepts."""
    for block in function_ir.blocks.values():
        for statement in block.body:
            written = None
            if isinstance(statement, ir.SetItem | ir.StaticSetItem):
                written = getattr(typemap[statement.target.name], "array_type", None)
            elif getattr(getattr(statement, "value", None), "op", None) == "inplace_binop":
                written = typemap[statement.value.lhs.name]
            if _is_read_only(written):
                raise TypingError("Cannot write to a readonly array.", loc=statement.loc)
