"""MLIR's types, attributes and constants as IR types and plain Python values."""

import re
from typing import Any

import ml_dtypes
import numpy as np
from jaxlib.mlir import ir as mlir
from jaxlib.mlir.dialects import stablehlo

from minirt.compile import ir
from minirt.errors import CompileError

TOKEN = ir.Type(ir.BOOL, (0,))
"""A token carries nothing: the IR keeps operations with effects in the program's order."""

_DTYPES: dict[str, ir.DType] = {
    "i1": ir.BOOL,
    "bf16": np.dtype(ml_dtypes.bfloat16),
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (2, 4, 8, 16, 32, 64)},
    **{f"ui{bits}": np.dtype(f"uint{bits}") for bits in (2, 4, 8, 16, 32, 64)},
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"complex<f{bits}>": np.dtype(f"complex{2 * bits}") for bits in (32, 64)},
    **{
        name.replace("_", "").upper().replace("FLOAT", "f"): np.dtype(name)
        for name in dir(ml_dtypes)
        if name.startswith("float")
    },
}
_LITERAL = re.compile(r"dense<([^>]*)>")
_NUMBER = re.compile(r"[^\s\[\](),]+")


def element_dtype(type: mlir.Type) -> ir.DType | None:
    return _DTYPES.get(str(type))


def flat_types(type: mlir.Type) -> list[ir.Type]:
    """One type for a tensor or a token, and one for each leaf of a tuple."""
    if isinstance(type, mlir.RankedTensorType):
        if not type.has_static_shape:
            raise CompileError(
                f"The type {type} has a dynamic shape. Refine the program's shapes first."
            )
        if dtype := element_dtype(type.element_type):
            return [ir.Type(dtype, tuple(type.shape))]
    elif isinstance(type, mlir.TupleType):
        return [leaf for i in range(type.num_types) for leaf in flat_types(type.get_type(i))]
    elif str(type) in ("!stablehlo.token", "!mhlo.token"):
        return [TOKEN]
    elif isinstance(type, stablehlo.FutureType):  # An asynchronous operation ends where it starts.
        return [leaf for part in type.types for leaf in flat_types(part)]
    raise CompileError(
        f"The type {type} is not supported. Elements may be bool, integers of 2 to 64 bits, "
        "floats of 4 to 64 bits, complex64 or complex128."
    )


def plain(attribute: mlir.Attribute) -> Any:
    """Numbers, text, arrays, tuples and dicts. A dialect's own attribute stays as it is."""
    if isinstance(attribute, mlir.DictAttr):
        entries = (attribute[i] for i in range(len(attribute)))
        return {entry.name: plain(entry.attr) for entry in entries}
    if isinstance(attribute, mlir.ArrayAttr):
        return tuple(map(plain, attribute))
    if isinstance(attribute, mlir.DenseI64ArrayAttr | mlir.DenseBoolArrayAttr):
        return tuple(attribute)
    if isinstance(attribute, mlir.DenseElementsAttr):
        return np.array(attribute)
    if isinstance(attribute, mlir.UnitAttr):
        return True
    return getattr(attribute, "value", attribute)


def constant_of(op: mlir.Operation, dtype: ir.DType) -> np.ndarray:
    """The elements of a constant operation, flat. There is just one if they are all the same."""
    if dtype.kind != "c" and dtype.type.__module__ == "numpy":
        dense = mlir.DenseElementsAttr(op.attributes["value"])
        view = np.asarray(dense)
        return view.flat[:1] if dense.is_splat else view.flatten()
    # The bindings have no buffer for these dtypes, but the text is exact.
    text = _LITERAL.findall(str(op.get_asm(use_local_scope=True, assume_verified=True)))[-1]
    if text.startswith('"'):
        return np.frombuffer(bytes.fromhex(text[3:-1]), dtype)
    part = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    parse = int if ir.kind(dtype) in "iu" else float
    numbers = [
        np.array(int(word, 16), f"u{part.itemsize}").view(part) if "x" in word else parse(word)
        for word in _NUMBER.findall(text)
    ]
    return np.array(numbers, part).view(dtype)
