"""The direct sums of a convolution, written in the per-device IR."""

import numpy as np

from minirt import tracing as tr
from minirt.compile import ir
from minirt.tracing import Tracer
from minirt.tracing.rules.blocks import combiner, counted_loop, reduce_block
from minirt.tracing.trace import current_trace

_TAPS_AT_ONCE = 32
"""This many products are added in each pass over the result."""


def sliding_sums(a: Tracer, v: Tracer, start: int, length: int) -> Tracer:
    """For each `i` below `length`, the sum of `v[k] * a[start + i + k]` where that is in `a`."""
    n, taps, mesh, (axes,) = len(a), len(v), a.partition.mesh, a.partition.axes
    padded = tr.pad(a, [(-start, length + taps + start - n)], tr.convert(0, a.dtype))
    partition = tr.Partition.even(mesh, (axes,), (length,))
    ends = partition.edges(0)[1:]
    if len(ends) > 1:  # Each block needs the elements that follow it.
        halos = tr.Partition.even(mesh, (axes,), (len(ends) * taps,))
        index = tr.iota(halos, 0)
        halo = tr.take(padded, tr.take(ends, index // taps, 0, "clip") + index % taps, 0, "clip")
        parts = [tr.reshard(padded[:length], partition), tr.reshard(halo, halos)]
    else:
        parts = [padded]

    trace, weights = current_trace(), tr.replicate(v).value
    b, shape = trace.builder, trace.block_shape(partition)
    line = b.concatenate([part.value for part in parts], 0)
    origin = trace.scalar(partition.starts(0) + start)
    add, multiply = (combiner(op, a.dtype) for op in ("sum", "prod"))

    def added(total: ir.Value, first: ir.Length, count: int, is_careful: bool) -> ir.Value:
        for k in (b.size_add(first, k) for k in range(count)):
            term = b.elementwise(multiply, b.slice(line, [k], shape), b.element(weights, k))
            if is_careful:
                at = b.elementwise("add", origin, b.size_value(k))
                at = b.convert(b.elementwise("add", b.iota(ir.INDEX, shape), at), np.uint64)
                is_within = b.compare("LT", at, b.convert(trace.scalar(n), np.uint64))
                term = b.select(is_within, term, b.constant(0, a.dtype))
            total = b.elementwise(add, total, term)
        return total

    def summed(count: int, is_careful: bool) -> tuple[ir.Value, ...]:
        def step(k: ir.Value, total: ir.Value) -> list[ir.Value]:
            return [added(total, k, count, is_careful)]

        first = added(b.full(shape, 0, a.dtype), 0, taps % count, is_careful)
        return counted_loop(b, taps % count, trace.integer(taps), step, first, step=count)

    if a.dtype.kind not in "fc":
        return Tracer(summed(min(taps, _TAPS_AT_ONCE), False)[0], partition)
    # The zeros beyond the ends would turn a weight that is not finite into NaNs.
    spoilt = b.elementwise("subtract", weights, weights)
    has_nan = reduce_block(b, b.compare("NE", spoilt, spoilt), [0], "or")
    ways = [lambda: summed(min(taps, _TAPS_AT_ONCE), False), lambda: summed(1, True)]
    return Tracer(b.case(b.convert(has_nan, np.int32), ways)[0], partition)
