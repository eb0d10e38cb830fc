"""Small pieces of one device's program that several rules use."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from minirt.compile import ir
from minirt.sharding.partition import Axes, Integers, group_size
from minirt.tracing.trace import Trace

T = TypeVar("T")

COMBINERS = {
    "sum": "add",
    "prod": "multiply",
    "min": "minimum",
    "max": "maximum",
    "and": "and",
    "or": "or",
    "xor": "xor",
}


def replaced(items: Sequence[T], index: int, item: T) -> tuple[T, ...]:
    return (*items[:index], item, *items[index + 1 :])


def combiner(op: str, dtype: ir.DType) -> str:
    """The IR's name for a reduction of this dtype."""
    if dtype == ir.BOOL:
        op = {"sum": "or", "max": "or", "prod": "and", "min": "and"}.get(op, op)
    return COMBINERS[op]


def identity(op: str, dtype: ir.DType) -> Any:
    """The element that leaves the bits of any other as they are. For a sum, that is -0.0."""
    kind = ir.kind(dtype)
    if op == "sum":
        return {"f": -0.0, "c": complex(-0.0, -0.0)}.get(kind, 0)
    if op == "and":
        return ~np.zeros((), dtype)
    if op not in ("min", "max"):
        return int(op == "prod")
    if kind in "iu":
        return np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min
    far = np.inf if op == "min" else -np.inf
    return {"b": op == "min", "f": far, "c": complex(far, far)}[kind]


def all_reduce(trace: Trace, block: ir.Value, axes: Axes, op: str) -> ir.Value:
    if group_size(trace.mesh, axes) == 1:
        return block
    b = trace.builder
    wide = b.convert(block, ir.widened(block.dtype))
    [total] = b.all_reduce([wide], trace.group(axes), combiner(op, wide.dtype))
    return b.convert(total, block.dtype)


def reduce_block(b: ir.Builder, block: ir.Value, axes: Sequence[int], op: str) -> ir.Value:
    init = b.constant(identity(op, block.dtype), block.dtype)
    return b.reduce([block], [init], axes, combiner(op, block.dtype))[0]


def count_block(b: ir.Builder, mask: ir.Value) -> ir.Value:
    return reduce_block(b, b.convert(mask, ir.INDEX), [0], "sum")


def slice_block(
    b: ir.Builder, block: ir.Value, dim: int, start: ir.Length, size: ir.Length, step: ir.Length = 1
) -> ir.Value:
    starts, steps = replaced([0] * block.ndim, dim, start), replaced([1] * block.ndim, dim, step)
    return b.slice(block, starts, replaced(block.shape, dim, size), steps)


def move_dims(
    b: ir.Builder, block: ir.Value, sources: Sequence[int], targets: Sequence[int]
) -> ir.Value:
    """As `np.moveaxis`."""
    order = [dim for dim in range(block.ndim) if dim not in sources]
    for target, source in sorted(zip(targets, sources, strict=True)):
        order.insert(target, source)
    return b.transpose(block, order)


def flatten_block(b: ir.Builder, block: ir.Value) -> ir.Value:
    return b.reshape(block, [b.size_mul(*block.shape)])


def counted_loop(
    b: ir.Builder,
    start: ir.Length,
    stop: ir.Length,
    body: Callable[..., Sequence[ir.Value]],
    *state: ir.Value,
    step: int = 1,
) -> tuple[ir.Value, ...]:
    """`state = body(k, *state)` for each `k` in the range."""
    return b.while_loop(
        lambda k, *_: b.compare("LT", k, b.size_value(stop)),
        lambda k, *rest: [b.size_value(b.size_add(k, step)), *body(k, *rest)],
        [b.size_value(start), *state],
    )[1:]


def owners(trace: Trace, indices: ir.Value, edges: Integers) -> ir.Value:
    """The block that holds each of a vector of indices."""
    b, inner = trace.builder, edges[1:-1]
    shape = len(inner), *indices.shape
    bounds = b.broadcast_in_dim(trace.vector(inner), shape, [0])
    is_past = b.compare("GE", b.broadcast_in_dim(indices, shape, [1]), bounds)
    return count_block(b, is_past)


def exchange_rows(
    trace: Trace, rows: ir.Value, counts: ir.Value, axes: Axes
) -> tuple[ir.Value, ir.Value]:
    """Send the next `counts[j]` rows to member `j`. Returns the rows received and their counts."""
    b, groups = trace.builder, trace.group(axes)
    received = b.all_to_all(counts, 0, 0, groups)
    total = reduce_block(b, received, [0], "sum")
    return b.ragged_all_to_all(rows, counts, groups, total), received


def pack_block(b: ir.Builder, x: ir.Value | None, mask: ir.Value, count: ir.Length) -> ir.Value:
    """`x[mask]`, which must have `count` elements. Without `x`, the positions where it holds."""
    operands, dtype = ([mask], ir.INDEX) if x is None else ([mask, x], x.dtype)
    return b.custom_call("pack", operands, [ir.Type(dtype, (count,))])[0]


def scatter_block(
    b: ir.Builder, block: ir.Value, indices: ir.Value, updates: ir.Value, dim: int, op: str
) -> ir.Value:
    """Update `block` along `dim` at a vector of indices. Those that lie outside are skipped."""
    return b.scatter(
        [block],
        indices,
        [updates],
        (lambda _, update: update) if op == "set" else combiner(op, block.dtype),
        update_window_dims=[other for other in range(block.ndim) if other != dim],
        inserted_window_dims=[dim],
        scatter_dims_to_operand_dims=[dim],
        index_vector_dim=1,
    )[0]
