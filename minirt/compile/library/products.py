"""`dot_general`: a stack of matrix products, in one of three ways.

If the right factor is a small matrix of constant shape, the product is unrolled in place. Other
products of integers go to `gemm`, and those of floats to NumPy's BLAS.

The BLAS is reached through the loop of `numpy.matmul`, which picks gemm, gemv, syrk or dot from the
strides, and is already in the process: importing SciPy's takes longer than most compilations.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import numpy as np

from minirt.compile import ir
from minirt.compile.library import gemm
from minirt.compile.library.loops import (
    VECTOR_BYTES,
    Index,
    multiply_add,
    nest,
    offset_of,
    strides_of,
    times,
    vector_loop,
)
from minirt.compile.library.ufuncs import call_loop
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import I64

_MOST_THIN_BYTES = 128
_MOST_THIN_VECTORS = 64
"""Limits on a row of a small right factor, and on the whole. With more, packing A pays."""


def accumulator_dtype(dtype: ir.DType) -> ir.DType:
    """Narrow integers wrap to the same result in 32 bits."""
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.int32 if ir.kind(dtype) in "iu" else np.float32)


def _free_axes(x: ir.Value, *others: Sequence[int]) -> list[int]:
    return [axis for axis in range(x.ndim) if not any(axis in group for group in others)]


def _is_one_stride(x: ir.Value, axes: Sequence[int]) -> bool:
    """Whether `axes`, taken as one index, step evenly through memory."""
    long = [axis for axis, n in enumerate(x.shape) if n != 1]
    places = [long.index(axis) for axis in axes if axis in long]
    return places == list(range(places[0], places[0] + len(places))) if places else True


def _is_thin(dtype: ir.DType, k: ir.Length, n: ir.Length) -> bool:
    if dtype.kind == "c" or not (isinstance(k, int) and isinstance(n, int)):
        return False
    vectors = k * math.ceil(n * dtype.itemsize / VECTOR_BYTES)
    return n * dtype.itemsize <= _MOST_THIN_BYTES and 0 < vectors <= _MOST_THIN_VECTORS


def expand(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value]:
    """Copies an operand only if it is not a stack of strided matrices."""
    dtype, right = accumulator_dtype(op.result.dtype), op.operands[1]
    pairs = sorted(zip(*op.attrs["contracting"], strict=True))
    inner = op.attrs["contracting"][1]
    outer = _free_axes(right, inner, op.attrs["batch"][1])
    k, n = (b.size_mul(*(right.shape[axis] for axis in axes)) for axes in (inner, outer))
    is_thin = _is_thin(dtype, k, n)
    operands, layouts = [], []
    for side, x in enumerate(op.operands):
        summed, batch = [pair[side] for pair in pairs], op.attrs["batch"][side]
        free = _free_axes(x, summed, batch)
        groups: Sequence[Sequence[int]] = (batch, summed, free) if side else (batch, free, summed)
        if (side and is_thin) or not (_is_one_stride(x, free) and _is_one_stride(x, summed)):
            order = [axis for group in groups for axis in group]
            x, groups = b.transpose(x, order), [list(map(order.index, group)) for group in groups]
        operands.append(b.convert(x, dtype))
        layouts.append(tuple(map(tuple, groups)))
    target, types = "thin_matmul" if is_thin else "matmul", [ir.Type(dtype, op.result.shape)]
    (product,) = b.custom_call(target, operands, types, {"layouts": tuple(layouts)})
    return [b.convert(product, op.result.dtype)]


def _matrix(e: Emitter, x: ir.Value, *groups: Sequence[int]) -> list[tuple[Index, Index]]:
    """The length and the stride of each group of axes."""
    strides = strides_of(e, x.shape)
    return [
        (
            e.product([x.shape[axis] for axis in group]),
            next((strides[axis] for axis in reversed(group) if x.shape[axis] != 1), 0),
        )
        for group in groups
    ]


@contextlib.contextmanager
def _each_product(e: Emitter, op: ir.Op) -> Iterator[gemm.Problem]:
    """`layouts` has each operand's batch axes, those of its rows and those of its columns."""
    (x, y), z, layouts = op.operands, op.result, op.attrs["config"]["layouts"]
    stack = z.shape[: len(layouts[0][0])]
    (m, x_row), (_, x_column) = _matrix(e, x, *layouts[0][1:])
    (k, y_row), (n, y_column) = _matrix(e, y, *layouts[1][1:])
    has_elements = e.builder.icmp_signed("!=", e.size(z), I64(0))
    with e.builder.if_then(has_elements), nest(e, stack) as index:
        pointers = []
        for array, axes in ((x, layouts[0][0]), (y, layouts[1][0]), (z, range(len(stack)))):
            strides = strides_of(e, array.shape)
            offset = offset_of(e, index, [strides[axis] for axis in axes])
            pointers.append(e.at(e.pointer(array), offset, z.dtype))
        a, b, c = pointers
        yield gemm.Problem(m, n, k, a, x_row, x_column, b, y_row, y_column, c, n)


def emit(e: Emitter, op: ir.Op) -> None:
    dtype = op.result.dtype
    if dtype.kind in "iu":
        (k, _), (n, _) = _matrix(e, op.operands[1], *op.attrs["config"]["layouts"][1][1:])
        packed = gemm.workspace(e, n, k, dtype)
        with _each_product(e, op) as problem:
            gemm.multiply(e, dtype, problem, packed)
        return
    with _each_product(e, op) as p:
        strides = (0, 0, 0, p.a_row, p.a_column, p.b_row, p.b_column, p.c_row, 1)
        steps = [times(e, stride, dtype.itemsize) for stride in strides]
        call_loop(e, "numpy.matmul", [dtype] * 3, [p.a, p.b, p.c], [1, p.m, p.k, p.n], steps)


def emit_thin(e: Emitter, op: ir.Op) -> None:
    """A row of the result is a sum of multiples of the rows of B, which is dense and row-major."""
    builder, dtype = e.builder, op.result.dtype
    with _each_product(e, op) as p:
        # Several rows at a time make four chains of additions, which hide each other's latency.
        together = max(4 // math.ceil(p.n * dtype.itemsize / VECTOR_BYTES), 1)
        for first, count in vector_loop(e, p.m, together):
            rows = [builder.add(first, I64(i)) for i in range(count)]
            starts = [e.at(p.a, times(e, i, p.a_row), dtype) for i in rows]
            totals = [registers.splat(builder, registers.zero(dtype), p.n)] * count
            for t in range(p.k):
                row, column = e.load(p.b, t * p.n, dtype, p.n), times(e, t, p.a_column)
                for i, start in enumerate(starts):
                    factor = registers.splat(builder, e.load(start, column, dtype), p.n)
                    totals[i] = multiply_add(e, dtype, factor, row, totals[i])
            for index, total in zip(rows, totals, strict=True):
                e.store(total, p.c, times(e, index, p.n), dtype)
