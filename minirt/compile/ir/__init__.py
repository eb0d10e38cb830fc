"""The array IR: one device's program in SSA form, with explicit collectives."""

from minirt.compile.ir.accumulation import widened_op
from minirt.compile.ir.builder import Builder
from minirt.compile.ir.dtypes import (
    BOOL,
    INDEX,
    DType,
    bit_width,
    is_bfloat16,
    is_narrow_float,
    kind,
    widened,
)
from minirt.compile.ir.elementwise import ARITHMETIC, ELEMENTWISE
from minirt.compile.ir.operations import COLLECTIVES, CONTROL, OPERATIONS, PIECEWISE, VIEWS, Form
from minirt.compile.ir.text import digest, to_text
from minirt.compile.ir.values import (
    Callee,
    Function,
    Groups,
    Length,
    Op,
    Region,
    Shape,
    Type,
    Value,
    binary_name,
)
from minirt.compile.ir.verifier import verify

__all__ = [
    "ARITHMETIC",
    "BOOL",
    "COLLECTIVES",
    "CONTROL",
    "ELEMENTWISE",
    "INDEX",
    "OPERATIONS",
    "PIECEWISE",
    "VIEWS",
    "Builder",
    "Callee",
    "DType",
    "Form",
    "Function",
    "Groups",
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
    "widened_op",
]
