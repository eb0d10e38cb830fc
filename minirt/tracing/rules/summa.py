"""The product of two large sharded matrices, by SUMMA (van de Geijn and Watts).

Each device keeps one block of the result. Panels of the factors go round, one after the other.
"""

import itertools
import math

import numpy as np

from minirt.compile import ir
from minirt.sharding.partition import Partition, group_size
from minirt.tracing.rules.blocks import counted_loop, slice_block
from minirt.tracing.rules.resharding import reshard
from minirt.tracing.trace import Tracer, current_trace

_LEAST_ELEMENTS = 2**18
_WIDEST_PANEL = 1024


def _is_sharded(x: Tracer) -> bool:
    return x.partition.is_sharded(0) or x.partition.is_sharded(1)


def suits(a: Tracer, b: Tracer) -> bool:
    """Whether it is too much to give each device a whole factor, or a whole partial result."""
    if not (_is_sharded(a) and _is_sharded(b)):
        return False
    (rows, inner), (other_inner, columns) = a.partition.axes, b.partition.axes
    is_in_place = not (inner or other_inner) and set(rows).isdisjoint(columns)
    sizes = a.size, b.size, a.shape[0] * b.shape[1]
    devices = group_size(a.partition.mesh, a.partition.used_axes | b.partition.used_axes)
    return not is_in_place and min(sizes) >= max(_LEAST_ELEMENTS, max(sizes) // devices)


def _like(x: Tracer, axes: tuple[tuple[str, ...], ...]) -> Tracer:
    """A dimension that has its axes already keeps its block lengths."""
    even = Partition.even(x.partition.mesh, axes, x.shape)
    pairs = zip(x.partition.dims, even.dims, strict=True)
    dims = (own if own[0] == wanted[0] else wanted for own, wanted in pairs)
    return reshard(x, Partition.of_dims(even.mesh, dims))


def multiply(left: Tracer, right: Tracer, dtype: ir.DType) -> Tracer:
    """The rows are sharded as those of `left`, and if possible the columns as those of `right`."""
    trace = current_trace()
    b, rows = trace.builder, left.partition.axes[0]
    columns = tuple(name for name in right.partition.axes[1] if name not in rows)
    used = left.partition.used_axes | right.partition.used_axes
    rows += tuple(name for name in trace.mesh.axis_names if name in used - {*rows, *columns})
    left, right = _like(left, (rows, columns)), _like(right, (rows, columns))
    factors = (left, 1), (right, 0)
    ends = np.union1d(*(x.partition.edges(dim) for x, dim in factors))
    pieces = [
        np.linspace(start, stop, math.ceil((stop - start) / _WIDEST_PANEL), False, dtype=np.int64)
        for start, stop in itertools.pairwise(ends)
    ]
    starts = np.concatenate([*pieces, ends[-1:]])
    table, count = trace.vector(starts), len(starts) - 1

    def panel(x: Tracer, dim: int, start: ir.Value, stop: ir.Value) -> ir.Value:
        """It lies in one block. The other members give an empty part."""
        first, length = trace.integer(x.partition.starts(dim)), x.value.shape[dim]
        low, high = (
            b.size_min(b.size_max(b.size_sub(at, first), 0), length) for at in (start, stop)
        )
        if not x.partition.is_sharded(dim):
            return slice_block(b, x.value, dim, start, b.size_sub(stop, start))
        part = slice_block(b, x.value, dim, low, b.size_sub(high, low))
        return b.all_gather(part, dim, trace.group(x.partition.axes[dim]), b.size_sub(stop, start))

    def step(k: ir.Value, total: ir.Value) -> list[ir.Value]:
        start, stop = b.element(table, k), b.element(table, b.size_add(k, 1))
        x, y = (panel(*factor, start, stop) for factor in factors)
        return [b.elementwise("add", total, b.dot_general(x, y, ([1], [0]), dtype=dtype))]

    zeros = b.full((left.value.shape[0], right.value.shape[1]), 0, dtype)
    [block] = counted_loop(b, 0, trace.integer(count), step, zeros)
    dims = left.partition.dims[0], right.partition.dims[1]
    return Tracer(block, Partition.of_dims(trace.mesh, dims))
