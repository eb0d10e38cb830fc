"""What the IR needs to know of dtypes, those of ml_dtypes included.

They are told by name: importing ml_dtypes takes longer than importing numba. As in NumPy, an
element narrower than a byte takes a whole one, and lies in its low bits.
"""

import functools
import re
from typing import Any, TypeAlias

import numpy as np

DType: TypeAlias = np.dtype[Any]

BOOL = np.dtype(np.bool_)
INDEX = np.dtype(np.int64)

_NAME = re.compile(r"b?(float|int|uint)(\d+)")


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def kind(dtype: DType) -> str:
    """NumPy's kind ("b", "i", "u", "f" or "c"). NumPy itself has "V" for most of ml_dtypes'."""
    if dtype.kind == "V" and (name := _NAME.match(dtype.type.__name__)):
        return name[1][0]
    return dtype.kind


@functools.cache
def bit_width(dtype: DType) -> int:
    name = _NAME.match(dtype.type.__name__)
    return int(name[2]) if name else 8 * dtype.itemsize


def is_narrow_float(dtype: DType) -> bool:
    """Whether its arithmetic is that of float32, rounded."""
    return dtype.itemsize < 4 and kind(dtype) == "f"


def widened(dtype: DType) -> DType:
    """float32 for a narrower float, a byte for a narrower integer, and else `dtype` itself."""
    if is_narrow_float(dtype):
        return np.dtype(np.float32)
    return np.dtype(f"{kind(dtype)}1") if bit_width(dtype) < 8 else dtype
