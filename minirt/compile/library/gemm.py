"""Calls the matrix product of `gemm_native.py`, with the kernels that suit it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.target import target
from minirt.compile.library import gemm_kernels, gemm_native
from minirt.compile.library.loops import call_routine, record
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.numbers import Number
from minirt.compile.llvm.registers import I64, padded_width
from minirt.compile.llvm.ufunc_loops import call_info_symbol


class Matrices(NamedTuple):
    """A stack of matrices in an array. Strides count elements."""

    array: ir.Value
    stack: Sequence[Number]
    """The stride along each axis of the stack."""
    row: Number = 0
    column: Number = 0
    rows: llvm.Value | None = None
    """A table with the offset of each row in bytes, in place of the stride. `columns` is alike."""
    columns: llvm.Value | None = None


class Problem(NamedTuple):
    """C[i, j] = sum over t of A[i, t] * B[t, j]. Either stride of B is the constant 1."""

    stack: Sequence[Number]
    m: Number
    n: Number
    k: Number
    a: Matrices
    b: Matrices
    c: Matrices
    packed: str = ""
    """If A and B are words of a narrower dtype, for one of `DOT_PRODUCTS`: that dtype's name."""


def is_borrowed(dtype: ir.DType) -> bool:
    """Whether plain products go to NumPy's BLAS. Our kernels are tuned for x86's wide vectors."""
    return dtype.kind == "c" or (dtype.kind == "f" and not target().has("fma"))


def _width(n: int, lanes: int) -> int:
    """The vectors in a tile, so that few lanes are idle. A narrow tile loads more for its sums."""

    def cost(width: int) -> float:
        return -(-n // (width * lanes)) * (width + (0.3 if width > 1 else 0.5))

    return min(range(gemm_kernels.widest_tile(), 0, -1), key=cost)


def _kernels(e: Emitter, p: Problem) -> dict[str, Number]:
    dtype, given = np.dtype(p.c.array.dtype.name.removeprefix("u")), p.b.array.dtype
    given = dtype if p.packed or given == p.c.array.dtype else given
    lanes, widest = target().lanes(dtype.itemsize), gemm_kernels.widest_tile()
    order = "rows" if isinstance(p.b.column, int) and p.b.column == 1 else "columns"
    # Two rows that are left over would wait for their own sums, so a few rows go in fours.
    is_few = isinstance(p.m, int) and p.m in (0, 1, 2, 3, 4, 7, 8, 15, 16)
    height = min(padded_width(p.m), 4) if is_few else ""

    def kernel(width: int) -> llvm.Value:
        return e.address(gemm_kernels.multiply_panel(dtype, width, p.packed, height))

    if isinstance(p.n, int):
        width: Number = _width(p.n, lanes)
        multiply_panel = kernel(_width(p.n, lanes))
    else:
        width = e.choose(p.n, "<=", widest * lanes // 2, 1, widest)
        multiply_panel = e.choose(width, "==", 1, kernel(1), kernel(widest))
    return {
        "is_b_ready": int(order == "rows" and given == dtype),
        "strip": e.multiply(width, lanes),
        "multiply_panel": multiply_panel,
        "pack_panel": e.address(gemm_kernels.pack_panel(dtype, given, order)),
        "add_row": e.address(gemm_kernels.add_row(dtype)),
    }


def multiply(e: Emitter, p: Problem) -> None:
    """A has the dtype of C: a float, an integer of 32 or 64 bits, or a complex number. Unless the
    product is borrowed, B may have any dtype that converts to it."""
    dtype, has_tables = p.c.array.dtype, bool(p.a.rows or p.b.rows)
    fields: dict[str, Number] = {"m": p.m, "n": p.n, "k": p.k, "itemsize": dtype.itemsize}
    strides = []
    for name, x in (("a", p.a), ("b", p.b), ("c", p.c)):
        row, column, *stack = (
            e.multiply(stride, x.array.dtype.itemsize) for stride in (x.row, x.column, *x.stack)
        )
        fields |= {name: e.pointer(x.array), f"{name}_row": row, f"{name}_column": column}
        fields |= {f"{name}_rows": x.rows or 0, f"{name}_columns": x.columns or 0}
        strides.append(stack)
    axes = [word for axis in zip(p.stack, *strides, strict=True) for word in axis]
    fields |= {"rank": len(p.stack), "axes": e.words(axes) if axes else 0}
    if is_borrowed(dtype) and not has_tables:
        loop = e.address(call_info_symbol("numpy.matmul", dtype, dtype, dtype))
        fields |= {"borrowed": loop, "strip": 128}
    else:
        fields |= _kernels(e, p)
    with e.builder.if_then(e.builder.icmp_signed("!=", e.size(p.c.array), I64(0))):
        call_routine(e, gemm_native.multiply, "A product", record(e, gemm_native.Product, fields))
