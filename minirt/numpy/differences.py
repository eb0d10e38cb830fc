"""Functions of neighbouring elements. Devices exchange only the edges of their blocks."""

from __future__ import annotations

import numpy as np

from minirt import tracing as tr
from minirt.compile import ir
from minirt.errors import InvalidArgumentError
from minirt.numpy import reductions
from minirt.numpy.arguments import Axes, Operand, choice, inexact, one_axis, some_axes
from minirt.numpy.dispatch import public
from minirt.numpy.elementwise import conjugate
from minirt.numpy.fallback import NotBuiltError
from minirt.numpy.joining import concatenate
from minirt.numpy.shapes import moveaxis, with_rank
from minirt.numpy.sliding_sums import sliding_sums
from minirt.numpy.sorting import searchsorted
from minirt.tracing import Tracer

__all__ = ["convolve", "correlate", "diff", "gradient", "interp", "trapezoid"]


@public("x", "prepend", "append")
def diff(
    x: Tracer, /, n: int = 1, axis: int = -1, prepend: Operand = None, append: Operand = None
) -> Tracer:
    """The differences of order `n` of neighbours along `axis`. Devices exchange the edges of their
    blocks."""
    if n < 0:
        raise InvalidArgumentError(f"The order of a difference cannot be {n}.")
    axis = one_axis(axis, x.ndim)
    layer = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    parts = [y for y in (prepend, x, append) if y is not None]
    if n and len(parts) > 1:
        x = concatenate([y if y.ndim else tr.broadcast_to(y, layer) for y in parts], axis)
    for _ in range(n):
        later, earlier = tr.slice_axis(x, axis, 1, None), tr.slice_axis(x, axis, None, -1)
        x = later != earlier if x.dtype == bool else later - earlier
    return x


def _slope(f: Tracer, spacing: Tracer, axis: int, edge_order: int) -> Tracer:
    n = f.shape[axis]
    if n <= edge_order:
        raise InvalidArgumentError(f"Axis {axis} of shape {f.shape} is too short for a gradient.")
    if spacing.shape not in ((), (n,)):
        raise InvalidArgumentError(f"Axis {axis} needs a spacing or {n} coordinates.")

    def part(x: Tracer, start: int | None, stop: int | None) -> Tracer:
        return tr.slice_axis(x, axis, start, stop) if x.ndim else x

    def parabola(start: int, stop: int | None, at: int) -> Tracer:
        """Through each three neighbours in a range, with its slope at number `at` of them."""
        ys, hs = part(f, start, stop), part(steps, start, stop and stop - 1)
        y0, y1, y2 = part(ys, None, -2), part(ys, 1, -1), part(ys, 2, None)
        h0, h1 = part(hs, None, -1), part(hs, 1, None)
        if at == 1:
            even = (y2 - y0) / (2.0 * h0)
            if not steps.ndim:
                return even
            uneven = -h1 / (h0 * (h0 + h1)) * y0 + (h1 - h0) / (h0 * h1) * y1
            return tr.where(is_even, even, uneven + h0 / (h1 * (h0 + h1)) * y2)
        if at == 2:
            y0, y2, h0, h1 = y2, y0, -h1, -h0
        near = -(2.0 * h0 + h1) / (h0 * (h0 + h1)) * y0 + (h0 + h1) / (h0 * h1) * y1
        return near - h0 / (h1 * (h0 + h1)) * y2

    steps = spacing
    if spacing.ndim:
        steps = diff(inexact(spacing))
        is_even = reductions.all(steps == steps[0])  # Then the middle point is left out.
        steps = tr.reshape(steps, tuple(n - 1 if dim == axis else 1 for dim in range(f.ndim)))
    if edge_order == 2:
        first, last = parabola(0, 3, 0), parabola(n - 3, None, 2)
    else:
        first = (part(f, 1, 2) - part(f, 0, 1)) / part(steps, 0, 1)
        last = (part(f, -1, None) - part(f, -2, -1)) / part(steps, -1, None)
    joined = concatenate([first, parabola(0, None, 1), last], axis, dtype=f.dtype, casting="unsafe")
    return tr.reshard(joined, f.partition)


@public("f", "*varargs")
def gradient(
    f: Tracer, *varargs: Tracer, axis: Axes = None, edge_order: int = 1
) -> Tracer | tuple[Tracer, ...]:
    """The slope along each axis, by central differences, from spacings or coordinates. Devices
    exchange the edges of their blocks."""
    choice("edge_order", edge_order, (1, 2))
    axes = some_axes(axis, f.ndim)
    spacings = list(varargs or [tr.lift(1.0)])
    spacings *= len(axes) if len(spacings) == 1 and not spacings[0].ndim else 1
    if len(spacings) != len(axes):
        raise InvalidArgumentError(f"Give one spacing, or one for each of the {len(axes)} axes.")
    found = [_slope(inexact(f), h, dim, edge_order) for h, dim in zip(spacings, axes, strict=True)]
    return found[0] if len(found) == 1 else tuple(found)


@public("y", "x", "dx")
def trapezoid(y: Tracer, x: Operand = None, dx: Operand = 1.0, axis: int = -1) -> Tracer:
    """The integral along `axis` by the trapezoid rule. Devices exchange edges and partial sums."""
    steps = dx if x is None else diff(moveaxis(x, axis, -1) if x.ndim > 1 else x)
    y = moveaxis(y, axis, -1)
    return reductions.sum(steps * (y[..., 1:] + y[..., :-1]) / 2.0, -1)


@public("x", "xp", "fp", "left", "right")
def interp(
    x: Tracer,
    xp: Tracer,
    fp: Tracer,
    left: Operand = None,
    right: Operand = None,
    period: float | None = None,
) -> Tracer:
    """The broken line through the points `xp` and `fp`, at each of `x`. It is sharded as `x` is."""
    if period is not None:
        raise NotBuiltError("a period")
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise InvalidArgumentError(f"xp and fp need one length, but are {xp.shape} and {fp.shape}.")
    x, xp = tr.convert(x, np.float64), tr.convert(xp, np.float64)
    fp, after = tr.convert(fp, np.result_type(fp.dtype, np.float64)), searchsorted(xp, x, "right")
    after = tr.where((xp[0] != xp[0]) & (after == 0), 1, after)  # Nothing lies before a NaN.
    x0, x1, f0, f1 = (tr.take(z, at, 0, "clip") for z in (xp, fp) for at in (after - 1, after))

    def between(f0: Tracer, f1: Tracer) -> Tracer:
        slope = (f1 - f0) / (x1 - x0)
        y = slope * (x - x0) + f0
        y = tr.where(y == y, y, slope * (x - x1) + f1)  # From an infinite end, the other serves.
        return tr.where((x == x0) | (y != y) & (f0 == f1) & ((x == x) | (len(xp) == 1)), f0, y)

    if fp.dtype.kind == "c":
        y = tr.make_complex(between(f0.real, f1.real), between(f0.imag, f1.imag))
    else:
        y = between(f0, f1)
    y = tr.where(x < x0, f0 if left is None else left, y)
    return tr.convert(tr.where(x > x1, f1 if right is None else right, y), fp.dtype)


@public("a", "v")
def convolve(a: Tracer, v: Tracer, mode: str = "full") -> Tracer:
    """The convolution of two vectors, by direct sums. The shorter is gathered, and devices exchange
    as much of the longer as it overlaps."""
    choice("mode", mode, ("full", "same", "valid"))
    a, v = sorted((with_rank(a, 1), with_rank(v, 1)), key=len, reverse=True)
    if a.ndim > 1 or v.ndim > 1 or not v.size:
        raise InvalidArgumentError(f"convolve takes full vectors, not {a.shape} and {v.shape}.")
    n, taps, dtype = len(a), len(v), tr.result_type(a, v)
    start, length = {
        "full": (0, n + taps - 1),
        "same": ((taps - 1) // 2, n),
        "valid": (taps - 1, n - taps + 1),
    }[mode]
    wide = ir.widened(dtype)
    a, v = tr.convert(a, wide), tr.flip(tr.replicate(tr.convert(v, wide)), 0)
    return tr.convert(sliding_sums(a, v, start - taps + 1, length), dtype)


@public("a", "v")
def correlate(a: Tracer, v: Tracer, mode: str = "valid") -> Tracer:
    """`convolve` with `v` reversed and conjugated."""
    a, v = with_rank(a, 1), with_rank(v, 1)
    if a.size < v.size:
        return tr.flip(conjugate(correlate(v, a, mode)), 0)
    return convolve(a, tr.flip(conjugate(v), 0), mode)
