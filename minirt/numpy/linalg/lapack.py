"""NumPy's LAPACK loops on the devices, and the QR factorisation of a tall matrix cut by rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from minirt import tracing as tr
from minirt.compile import ir
from minirt.core.numpy_internals import LINALG_LOOPS
from minirt.errors import ArgumentTypeError
from minirt.numpy.arguments import inexact, real_dtype
from minirt.tracing import Tracer
from minirt.tracing.trace import current_trace

_LOOPS = LINALG_LOOPS + "."


def matrices(x: Tracer, *, square: bool = False) -> Tracer:
    """`x`, checked and in a dtype that LAPACK has."""
    if x.ndim < 2 or (square and x.shape[-1] != x.shape[-2]):
        what = "square matrix" if square else "matrix"
        raise LinAlgError(f"An array of shape {x.shape} is not a {what} or a stack of them.")
    x = inexact(x)
    if x.dtype.itemsize == 2:
        raise ArgumentTypeError(f"LAPACK has no {x.dtype}. Use astype(float32).")
    return x


def doubled(x: Tracer) -> Tracer:
    """As NumPy does, factorisations work in double precision."""
    return tr.convert(x, np.result_type(x.dtype, np.float64))


def narrowed(x: Tracer, model: Tracer) -> Tracer:
    """`x`, real or complex as it is, in the precision of `model`."""
    dtype = real_dtype(model.dtype)
    return tr.convert(x, np.result_type(dtype, np.complex64) if x.dtype.kind == "c" else dtype)


def call(
    name: str, operands: Sequence[Tracer], *results: tuple[Any, tuple[int, ...]]
) -> tuple[Tracer, ...]:
    """Run a loop on stacks of matrices. A stack may stay sharded, but each matrix is gathered.

    Each of `results` is a dtype, and the shape that follows the stack's.
    """
    stack = np.broadcast_shapes(*(x.shape[:-2] for x in operands))
    batch, cores = list(range(len(stack))), [[(i, 0), (i, 1)] for i in range(len(operands))]
    operands, alignment = tr.align(
        [doubled(tr.broadcast_to(x, stack + x.shape[-2:])) for x in operands],
        [[*batch, *core] for core in cores],
        whole=[label for core in cores for label in core],
    )
    stacks = alignment.partition(batch)
    partitions = tuple(
        tr.Partition.of_dims(stacks.mesh, [*stacks.dims, *(((), (n,)) for n in shape)])
        for _, shape in results
    )
    trace = current_trace()
    types = [
        ir.Type(np.dtype(dtype), trace.block_shape(partition))
        for (dtype, _), partition in zip(results, partitions, strict=True)
    ]
    blocks = trace.builder.ufunc(_LOOPS + name, [x.value for x in operands], types)
    return tuple(map(Tracer, blocks, partitions))


def check_success(result: Tracer, message: str, *operands: Tracer) -> None:
    """A loop that fails gives NaNs. They are no failure if they came in with `operands`."""
    ok = tr.reduce(result == result, "and", tuple(range(result.ndim)))
    for x in operands:
        ok = ok | ~tr.reduce(tr.elementwise(np.isfinite, x), "and", tuple(range(x.ndim)))
    tr.check(ok, LinAlgError, message)


def is_tall(x: Tracer) -> bool:
    return x.ndim == 2 and x.shape[0] > x.shape[1] and x.partition.is_sharded(0)


def _householder(
    b: ir.Builder, block: ir.Value, rank: ir.Length, wants_q: bool, loop: str = "qr_reduced"
) -> tuple[ir.Value, ...]:
    """R with `rank` rows, and then Q if it is wanted."""
    *stack, rows, columns = block.shape
    scales = ir.Type(block.dtype, (*stack, b.size_min(rows, columns)))
    packed = b.ufunc(_LOOPS + "qr_r_raw", [block], [block.type, scales])
    top = b.slice(packed[0], [0] * block.ndim, (*stack, rank, columns))
    row, column = (b.iota(np.int64, top.shape, top.ndim - back) for back in (2, 1))
    r = b.select(b.compare("LE", row, column), top, b.constant(0, block.dtype))
    if not wants_q:
        return (r,)
    return r, *b.ufunc(_LOOPS + loop, packed, [ir.Type(block.dtype, (*stack, rows, rank))])


def qr(x: Tracer, mode: str) -> tuple[Tracer, ...]:
    """R, and then Q unless `mode` is "r"."""
    x, (rows, columns), last = doubled(x), x.shape[-2:], x.ndim - 1
    is_complete = mode == "complete" and rows > columns
    if is_tall(x) and not is_complete:
        return _tall_qr(tr.replicate(x, [1]), mode != "r")
    x, rank = tr.replicate(x, [last - 1, last]), rows if is_complete else min(rows, columns)
    trace, loop = current_trace(), "qr_complete" if is_complete else "qr_reduced"
    blocks = _householder(trace.builder, x.value, trace.integer(rank), mode != "r", loop)
    partitions = x.partition.whole(last - 1, rank), x.partition.whole(last, rank)
    return tuple(map(Tracer, blocks, partitions))


def _tall_qr(x: Tracer, wants_q: bool) -> tuple[Tracer, ...]:
    """TSQR (Demmel and others): factor each block, then the stack of the blocks' triangles."""
    partition, columns = x.partition, x.shape[1]
    edges = np.cumsum([0, *(min(n, columns) for n in partition.lengths[0])])
    trace = current_trace()
    b, n = trace.builder, x.value.shape[1]
    rank = trace.integer(np.minimum(partition.sizes(0), columns))
    own = _householder(b, x.value, rank, wants_q)
    stacked = b.all_gather(own[0], 0, trace.group(partition.axes[0]), trace.integer(edges[-1]))
    joint = _householder(b, stacked, n, wants_q)
    r = Tracer(joint[0], tr.Partition.replicated(partition.mesh, (columns, columns)))
    if not wants_q:
        return (r,)
    share = b.slice(joint[1], [trace.integer(edges[partition.block_index(0)]), 0], [rank, n])
    return r, Tracer(b.dot_general(own[1], share, ([1], [0])), partition)
