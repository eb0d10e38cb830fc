"""NumPy's rules for dtypes, with weak Python numbers, and bfloat16 treated as float16 is."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minirt.arrays.array import Array
from minirt.compile import ir
from minirt.errors import ArgumentTypeError
from minirt.tracing.trace import WEAK_DTYPES, Tracer

FLOAT16, FLOAT32 = np.dtype(np.float16), np.dtype(np.float32)
_WEAK_TYPES = {"i": int, "u": int, "f": float, "c": complex}


def _described(x: Any) -> Any:
    """A dtype or, for a weak operand, the class of Python number."""
    if isinstance(x, Tracer) and x.weak:
        return _WEAK_TYPES.get(x.dtype.kind, x.dtype)
    if type(x) in WEAK_DTYPES:
        return type(x)
    if isinstance(x, Array | np.ndarray | np.generic):
        return x.dtype
    return ir.BOOL if isinstance(x, bool) else np.dtype(x)


def _without_bfloat16(types: Sequence[Any]) -> tuple[list[Any], ir.DType]:
    """Stand-ins that NumPy can promote, and the dtype that float16 then means."""
    dtypes = {t for t in types if isinstance(t, np.dtype)}
    half = next(filter(ir.is_bfloat16, dtypes), FLOAT16)
    stand_in = FLOAT32 if half != FLOAT16 and FLOAT16 in dtypes else FLOAT16
    return [stand_in if isinstance(t, np.dtype) and t == half else t for t in types], half


def result_type(*operands: Any) -> ir.DType:
    """As `np.result_type`, of arrays, numbers and dtypes."""
    types, half = _without_bfloat16([*map(_described, operands)])
    found = np.result_type(*(t() if isinstance(t, type) else t for t in types))
    return half if found == FLOAT16 else found


def loop_dtypes(
    ufunc: np.ufunc, operands: Sequence[Tracer], dtype: ir.DType | None
) -> list[ir.DType]:
    """The dtypes of the operands and results of the loop that NumPy would run."""
    (*types, wanted), half = _without_bfloat16([*map(_described, operands), dtype])
    if all(isinstance(t, type) for t in types):
        types = [x.dtype for x in operands]
    signature = (None,) * ufunc.nin + (wanted,) * ufunc.nout
    try:
        found = ufunc.resolve_dtypes((*types, *[None] * ufunc.nout), signature=signature)
    except TypeError as error:
        raise ArgumentTypeError(str(error)) from None
    return [half if t == FLOAT16 else t for t in found]
