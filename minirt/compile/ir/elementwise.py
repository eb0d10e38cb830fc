"""The elementwise operations. Their names and meanings are StableHLO's, but for `erf`, `asin`,
`acos` and `fma`, which is `x * y + z` with one rounding.

Where StableHLO leaves a result open it is XLA's: an integer `x / 0` is -1 (all ones) and `x % 0`
is `x`; the least integer over -1 is itself; a shift by the width or more gives 0 (or the sign); a
float converts to an integer by truncating and saturating, with NaN as 0. `maximum` and `minimum`
pass a NaN on, and may give either of 0 and -0. Anything converts to bool by comparing with zero.
"""

import numpy as np

from minirt.compile.ir.dtypes import BOOL, DType

_BY_SIGNATURE = {
    (2, "biufc"): "add multiply maximum minimum",
    (2, "iufc"): "subtract divide power",
    (2, "iuf"): "remainder",
    (2, "biu"): "and or xor",
    (2, "iu"): "shift_left shift_right_arithmetic shift_right_logical",
    (2, "f"): "atan2 complex",
    (3, "f"): "fma",
    (1, "iufc"): "negate abs sign",
    (1, "biu"): "not",
    (1, "iu"): "popcnt count_leading_zeros",
    (1, "f"): "floor ceil round_nearest_even round_nearest_afz is_finite erf rsqrt cbrt logistic "
    "asin acos",
    (1, "fc"): "sqrt exponential exponential_minus_one log log_plus_one sine cosine tan tanh "
    "real imag",
}

ARITHMETIC = {name: key for key, names in _BY_SIGNATURE.items() for name in names.split()}
"""For each name that `Builder.elementwise` takes: its number of operands, and their kinds."""

ELEMENTWISE = frozenset(
    {*ARITHMETIC, "compare", "select", "convert", "bitcast_convert", "reduce_precision"}
)
"""All operations whose operands and result have one shape, and whose elements are independent."""

DIRECTIONS = ("EQ", "NE", "LT", "LE", "GT", "GE")


def result_dtype(name: str, dtype: DType) -> DType:
    """The dtype that the arithmetic operation `name` gives for operands of `dtype`."""
    if name == "is_finite":
        return BOOL
    if name == "complex":
        return np.dtype(f"c{2 * dtype.itemsize}")
    if name in ("abs", "real", "imag") and dtype.kind == "c":
        return np.dtype(f"f{dtype.itemsize // 2}")
    return dtype
