"""`PJRT_Buffer_Type`. Types narrower than a byte take a whole one here, as they do in NumPy."""

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

_NAMES = """
    - bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 bfloat16
    complex64 complex128 float8_e5m2 float8_e4m3fn float8_e4m3b11fnuz float8_e5m2fnuz
    float8_e4m3fnuz int4 uint4 - int2 uint2 float8_e4m3 float8_e3m4 float8_e8m0fnu float4_e2m1fn
    - - float6_e2m3fn float6_e3m2fn float8_e5m3fnu
"""

DTYPES = {
    number: np.dtype(getattr(ml_dtypes, name, name))
    for number, name in enumerate(_NAMES.split())
    if hasattr(ml_dtypes, name) or hasattr(np, name)
}
COUNT = max(DTYPES) + 1
_NUMBERS = {dtype: number for number, dtype in DTYPES.items()}


def element_type_of(dtype: DTypeLike) -> int:
    return _NUMBERS[np.dtype(dtype)]
