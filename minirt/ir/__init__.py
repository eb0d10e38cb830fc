"""The array IR: one device's program in SSA form, with explicit collectives."""

from minirt.ir.builder import Builder
from minirt.ir.dtypes import (
    BOOL,
    INDEX,
    DType,
    bit_width,
    is_bfloat16,
    is_narrow_float,
    kind,
    widened,
)
from minirt.ir.elementwise import ARITHMETIC, ELEMENTWISE
from minirt.ir.text import digest, to_text
from minirt.ir.values import (
    COLLECTIVES,
    Function,
    Groups,
    Kernel,
    Length,
    Op,
    Region,
    Shape,
    Type,
    Value,
    binary_name,
)
from minirt.ir.verifier import verify

__all__ = [
    "ARITHMETIC",
    "BOOL",
    "COLLECTIVES",
    "ELEMENTWISE",
    "INDEX",
    "Builder",
    "DType",
    "Function",
    "Groups",
    "Kernel",
    "Length",
    "Op",
    "Region",
    "Shape",
    "Type",
    "Value",
    "binary_name",
    "bit_width",
    "digest",
    "is_bfloat16",
    "is_narrow_float",
    "kind",
    "to_text",
    "verify",
    "widened",
]
