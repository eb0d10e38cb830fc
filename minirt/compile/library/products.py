"""`dot_general`: a stack of matrix products.

If the right factor is a small matrix of constant shape, the product is unrolled in place. Others
go to `gemm`.
"""

import math
from collections.abc import Sequence

import numpy as np

from minirt.compile import ir
from minirt.compile.ir.target import target
from minirt.compile.library import gemm, small_matrices
from minirt.compile.library.gemm_kernels import DOT_PRODUCTS
from minirt.compile.library.loops import (
    multiply_add,
    offset_of,
    shared_rows,
    strides_of,
    vector_loop,
)
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.numbers import Number

_MOST_THIN_BYTES = 128
_MOST_THIN_VECTORS = 32
"""Limits on a row of a small right factor, and on the whole."""
_LEAST_PACKED_ROWS = 32
"""With fewer, putting B into words takes longer than the dot-product instructions save."""

_Axes = Sequence[int]


def accumulator_dtype(dtype: ir.DType) -> ir.DType:
    """Narrow integers wrap to the same result in 32 bits."""
    if dtype.itemsize >= 4:
        return dtype
    return np.dtype(np.int32 if ir.kind(dtype) in "iu" else np.float32)


class _Factor:
    """An operand, with its axes in three groups."""

    def __init__(self, b: ir.Builder, x: ir.Value, batch: _Axes, summed: _Axes) -> None:
        self._b, self.x, self.batch, self.summed = b, x, batch, summed
        self.free: _Axes = [axis for axis in range(x.ndim) if axis not in (*batch, *summed)]

    def size(self, axes: _Axes) -> ir.Length:
        return self._b.size_mul(*(self.x.shape[axis] for axis in axes))

    def narrowest(self) -> ir.Value:
        """The operand, or what it was widened from."""
        op = self.x.op
        if op and op.name == "convert" and op.operands[0].dtype.itemsize <= 2:
            is_exact = np.can_cast(op.operands[0].dtype, self.x.dtype)
            return op.operands[0] if is_exact and op.operands[0].dtype != ir.BOOL else self.x
        return self.x

    def is_strided(self) -> bool:
        """Whether it is a stack of matrices whose rows or columns are contiguous."""
        long = [axis for axis, n in enumerate(self.x.shape) if n != 1]
        groups = [[long.index(a) for a in axes if a in long] for axes in (self.free, self.summed)]
        is_even = all(group == list(range(group[0], group[-1] + 1)) for group in groups if group)
        return is_even and not (long and long[-1] in self.batch)

    def reorder(self, *groups: _Axes) -> None:
        order = [axis for group in groups for axis in group]
        self.x = self._b.transpose(self.x, order)
        self.batch, self.free, self.summed = (
            [order.index(axis) for axis in axes] for axes in (self.batch, self.free, self.summed)
        )

    def dense(self, *groups: _Axes) -> ir.Value:
        """With one axis for each of `groups`."""
        x = self._b.transpose(self.x, [axis for group in groups for axis in group])
        return self._b.reshape(x, map(self.size, groups))


def _is_thin(dtype: ir.DType, k: ir.Length, n: ir.Length) -> bool:
    if dtype.kind == "c" or not (isinstance(k, int) and isinstance(n, int)):
        return False
    vectors = k * math.ceil(n * dtype.itemsize / target().vector_bytes)
    return n * dtype.itemsize <= _MOST_THIN_BYTES and 0 < vectors <= _MOST_THIN_VECTORS


def _is_below(n: ir.Length, limit: int) -> bool:
    return isinstance(n, int) and n < limit


def expand(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value]:
    pairs = sorted(zip(*op.attrs["contracting"], strict=True))
    left, right = (
        _Factor(b, x, op.attrs["batch"][side], [pair[side] for pair in pairs])
        for side, x in enumerate(op.operands)
    )
    dtype = accumulator_dtype(op.result.dtype)
    m, k, n = left.size(left.free), right.size(right.summed), right.size(right.free)
    packed = _packed_dtype(left.narrowest().dtype, right.narrowest().dtype, dtype)
    if _is_thin(dtype, k, n):
        right.reorder(right.batch, right.summed, right.free)
        product = _product(b, "thin_matmul", left, right, dtype)
    elif packed and not _is_below(m, _LEAST_PACKED_ROWS):
        product = b.reshape(_packed_product(b, left, right, packed, dtype), op.result.shape)
    elif _is_below(n, target().lanes(dtype.itemsize) // 4 + 1) and not _is_below(m, 32):
        # Vectors run along the rows of the result, so its transpose wastes fewer lanes.
        product = _product(b, "matmul", right, left, dtype)
        stack, split = len(left.batch), len(left.batch) + len(right.free)
        order = [*range(stack), *range(split, product.ndim), *range(stack, split)]
        product = b.transpose(product, order)
    else:
        product = _product(b, "matmul", left, right, dtype)
    return [b.convert(product, op.result.dtype)]


def _product(b: ir.Builder, name: str, left: _Factor, right: _Factor, dtype: ir.DType) -> ir.Value:
    """Copies an operand only if it is not a stack of strided matrices."""
    is_same = left.x is right.x
    left.x = b.convert(left.x, dtype)
    converts = name == "matmul" and not gemm.is_borrowed(dtype) and not is_same
    right.x = right.narrowest() if converts else b.convert(right.x, dtype)
    if not left.is_strided():
        left.reorder(left.batch, left.free, left.summed)
    if not right.is_strided():
        right.reorder(right.batch, right.summed, right.free)
    shape = [left.x.shape[axis] for axis in (*left.batch, *left.free)]
    shape += (right.x.shape[axis] for axis in right.free)
    groups = (left.batch, left.free, left.summed), (right.batch, right.summed, right.free)
    config: dict[str, object] = {
        "layouts": tuple(tuple(map(tuple, layout)) for layout in groups),
        "packed": "",
    }
    config["row_axes"] = _row_axes(left, right)
    return b.custom_call(name, [left.x, right.x], [ir.Type(dtype, tuple(shape))], config)[0]


def _row_axes(left: _Factor, right: _Factor) -> tuple[int, int]:
    """How many of its first axes each factor shares with the product."""
    count, rows = 0, (*left.batch, *left.free)
    while (
        count < len(rows)
        and rows[count] == count
        and set(right.batch[count : count + 1]) <= {count}
    ):
        count += 1
    return count, min(count, len(right.batch))


def _packed_dtype(x: ir.DType, y: ir.DType, accumulator: ir.DType) -> str | None:
    """A key of `DOT_PRODUCTS` that holds both factors, if this CPU has its instruction."""
    is_own = x == y and accumulator == {"bfloat16": np.float32, "int8": np.int32}.get(x.name, bool)
    if is_own and target().has(DOT_PRODUCTS[x.name][0]):
        return x.name
    fits = accumulator == np.int32 and {x.name, y.name} <= {"int8", "uint8", "int16"}
    return "int16" if fits and target().has("avx2") and target().vector_bytes == 32 else None


def _words(b: ir.Builder, x: ir.Value, axis: int) -> ir.Value:
    """Each run of elements along `axis` as one uint32, with zeros after the last element."""
    count, zeros = 4 // x.dtype.itemsize, [0] * x.ndim
    words = b.size_div(b.size_add(x.shape[axis], count - 1), count)
    extra = b.size_sub(b.size_mul(words, count), x.shape[axis])
    x = b.bitcast_convert(x, f"u{x.dtype.itemsize}")
    x = b.pad(x, b.constant(0, x.dtype), zeros, [*zeros[:axis], extra, *zeros[axis + 1 :]])
    shape = (*x.shape[:axis], words, *x.shape[axis + 1 :])
    if axis == x.ndim - 1:
        return b.bitcast_convert(b.reshape(x, (*shape, count)), np.uint32)
    word = b.full(shape, 0, np.uint32)
    for i in range(count):
        part = b.convert(b.slice(x, (0, i, 0), shape, (1, count, 1)), np.uint32)
        part = b.elementwise("shift_left", part, b.constant(32 // count * i, np.uint32))
        word = b.elementwise("or", word, part)
    return word


def _packed_product(
    b: ir.Builder, left: _Factor, right: _Factor, packed: str, dtype: ir.DType
) -> ir.Value:
    left.x, right.x = (b.convert(each.narrowest(), packed) for each in (left, right))
    x = left.dense(left.batch, left.free, left.summed)
    y = right.dense(right.batch, right.summed, right.free)
    is_shifted, shape = packed == "int8", (*x.shape[:2], y.shape[2])
    # The instruction for int8 takes the left factor as unsigned, so 128 is added to it.
    shifted = b.elementwise("xor", x, b.constant(-128, x.dtype)) if is_shifted else x
    operands = [_words(b, shifted, 2), _words(b, y, 1)]
    config = {"layouts": (((0,), (1,), (2,)),) * 2, "packed": packed}
    (product,) = b.custom_call("matmul", operands, [ir.Type(dtype, shape)], config)
    if not is_shifted:
        return product
    (sums,) = b.reduce([b.convert(y, dtype)], [b.constant(0, dtype)], [1], "add")
    excess = b.elementwise("multiply", sums, b.constant(128, dtype))
    return b.elementwise("subtract", product, b.broadcast_in_dim(excess, shape, (0, 2)))


def _matrices(
    e: Emitter, x: ir.Value, batch: _Axes, *groups: _Axes
) -> tuple[gemm.Matrices, list[Number]]:
    """Also the number of rows and of columns."""
    strides = strides_of(e, x.shape)
    steps = [
        next((strides[axis] for axis in reversed(group) if x.shape[axis] != 1), 1)
        for group in groups
    ]
    lengths = [e.product([x.shape[axis] for axis in group]) for group in groups]
    return gemm.Matrices(x, [strides[axis] for axis in batch], *steps), lengths


def _problem(e: Emitter, op: ir.Op) -> gemm.Problem:
    """`layouts` has each operand's batch axes, those of its rows and those of its columns."""
    config, z = op.attrs["config"], op.result
    (a, (m, _)), (b, (k, n)) = (
        _matrices(e, x, *layout) for x, layout in zip(op.operands, config["layouts"], strict=True)
    )
    rank = len(a.stack)
    c = gemm.Matrices(z, strides_of(e, z.shape)[:rank], n, 1)
    stack = [e.product([length]) for length in z.shape[:rank]]
    return gemm.Problem(stack, m, n, k, a, b, c, config["packed"])


def emit(e: Emitter, op: ir.Op) -> None:
    p, (x, y) = _problem(e, op), op.operands
    stack = tuple(range(len(p.stack)))
    dense = (stack, (len(stack),), (len(stack) + 1,))
    if (
        not stack
        or op.attrs["config"]["layouts"] != (dense, dense)
        or {x.dtype, y.dtype} != {op.result.dtype}
    ):
        gemm.multiply(e, p)
        return
    count, arrays = e.product(op.result.shape[:-2]), [x, y, op.result]
    with small_matrices.unless_small(e, "matmul", "", count, [p.m, p.k, p.n], arrays, most=8):
        gemm.multiply(e, p)


def emit_thin(e: Emitter, op: ir.Op) -> None:
    """A row of the result is a sum of multiples of the rows of B, which is dense and row-major."""
    builder, dtype, p = e.builder, op.result.dtype, _problem(e, op)
    assert isinstance(p.n, int) and isinstance(p.k, int)
    vectors = math.ceil(p.n * dtype.itemsize / target().vector_bytes)
    # Several rows at a time make four chains of additions, which hide each other's latency.
    together = p.m if isinstance(p.m, int) and 0 < p.m * vectors <= 8 else max(4 // vectors, 1)
    with shared_rows(e, [*p.stack, p.m], vectors * (p.k / 2 + 2)) as (index, start, stop):
        a, b, c = (
            e.at(e.pointer(x.array), offset_of(e, index, x.stack), dtype) for x in (p.a, p.b, p.c)
        )
        for first, count in vector_loop(e, e.subtract(stop, start), together):
            rows = [e.add(e.add(start, first), i) for i in range(count)]
            starts = [e.at(a, e.multiply(i, p.a.row), dtype) for i in rows]
            totals = [registers.splat(builder, registers.zero(dtype), p.n)] * count
            for t in range(p.k):
                row, column = e.load(b, t * p.n, dtype, p.n), e.multiply(t, p.a.column)
                for i, source in enumerate(starts):
                    factor = registers.splat(builder, e.load(source, column, dtype), p.n)
                    totals[i] = multiply_add(e, dtype, factor, row, totals[i])
            for i, total in zip(rows, totals, strict=True):
                e.store(total, c, e.multiply(i, p.n), dtype)
