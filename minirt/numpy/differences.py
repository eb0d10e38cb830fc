"""Functions of neighbouring elements. Devices exchange only the edges of their blocks."""

from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.errors import InvalidArgumentError
from minirt.numpy import fft, reductions
from minirt.numpy.arguments import Axes, Operand, choice, inexact, one_axis, some_axes
from minirt.numpy.elementwise import conjugate
from minirt.numpy.fallback import NotBuiltError, or_on_host
from minirt.numpy.joining import concatenate
from minirt.numpy.shapes import moveaxis, with_rank
from minirt.numpy.sorting import searchsorted
from minirt.tracing import Tracer

__all__ = ["convolve", "correlate", "diff", "gradient", "interp", "trapezoid"]

_DIRECT_TAPS = 64
"""A convolution with a longer kernel, unless it is of integers, goes through the FFT."""


@tr.operation("x", "prepend", "append")
def diff(
    x: Tracer, /, n: int = 1, axis: int = -1, prepend: Operand = None, append: Operand = None
) -> Tracer:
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
    if f.shape[axis] <= edge_order:
        raise InvalidArgumentError(f"Axis {axis} of shape {f.shape} is too short for a gradient.")
    y = moveaxis(f, axis, -1)
    slopes = diff(y) / (diff(spacing) if spacing.ndim else spacing)
    first, last = slopes[..., :1], slopes[..., -1:]
    if spacing.ndim:  # Each neighbour counts by the distance to the other.
        steps = diff(inexact(spacing))
        share = steps[:-1] / (steps[:-1] + steps[1:])
        inside = slopes[..., :-1] * (1 - share) + slopes[..., 1:] * share
    else:
        inside = (y[..., 2:] - y[..., :-2]) / (2.0 * spacing)
    if edge_order == 2:  # The slope of a parabola is linear.
        first, last = 2 * first - inside[..., :1], 2 * last - inside[..., -1:]
    joined = concatenate([first, inside, last], -1, dtype=f.dtype)
    return tr.reshard(moveaxis(joined, -1, axis), f.partition)


@tr.operation("f", "*varargs")
def gradient(f: Tracer, *varargs: Tracer, axis: Axes = None, edge_order: int = 1) -> Any:
    choice("edge_order", edge_order, (1, 2))
    axes = some_axes(axis, f.ndim)
    spacings = list(varargs or [tr.lift(1.0)])
    spacings *= len(axes) if len(spacings) == 1 and not spacings[0].ndim else 1
    if len(spacings) != len(axes):
        raise InvalidArgumentError(f"Give one spacing, or one for each of the {len(axes)} axes.")
    found = [_slope(inexact(f), h, dim, edge_order) for h, dim in zip(spacings, axes, strict=True)]
    return found[0] if len(found) == 1 else tuple(found)


@tr.operation("y", "x", "dx")
def trapezoid(y: Tracer, x: Operand = None, dx: Operand = 1.0, axis: int = -1) -> Tracer:
    steps = dx if x is None else diff(moveaxis(x, axis, -1) if x.ndim > 1 else x)
    y = moveaxis(y, axis, -1)
    return reductions.sum(steps * (y[..., 1:] + y[..., :-1]) / 2.0, -1)


@or_on_host
@tr.operation("x", "xp", "fp", "left", "right")
def interp(
    x: Tracer,
    xp: Tracer,
    fp: Tracer,
    left: Operand = None,
    right: Operand = None,
    period: float | None = None,
) -> Tracer:
    if period is not None:
        raise NotBuiltError("a period")
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise InvalidArgumentError(f"xp and fp need one length, but are {xp.shape} and {fp.shape}.")
    x, xp = tr.convert(x, np.float64), tr.convert(xp, np.float64)
    fp, after = tr.convert(fp, np.result_type(fp.dtype, np.float64)), searchsorted(xp, x, "right")
    x0, x1, f0, f1 = (tr.take(z, at, 0, "clip") for z in (xp, fp) for at in (after - 1, after))
    y = tr.where(x == x0, f0, (f1 - f0) / (x1 - x0) * (x - x0) + f0)
    y = tr.where(x < x0, f0 if left is None else left, y)
    return tr.where(x > x1, f1 if right is None else right, y)


@or_on_host
@tr.operation("a", "v")
def convolve(a: Tracer, v: Tracer, mode: str = "full") -> Tracer:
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
    if taps > _DIRECT_TAPS:
        if dtype.kind in "biu":
            raise NotBuiltError(f"integers and more than {_DIRECT_TAPS} taps")
        size = 1 << (n + taps - 2).bit_length()
        found = fft.ifft(fft.fft(a, size) * fft.fft(v, size))[start : start + length]
        return tr.convert(found if dtype.kind == "c" else found.real, dtype)
    a, v = tr.pad(a, [(taps - 1, taps - 1)], tr.convert(0, a.dtype)), tr.replicate(v)
    terms = [a[start + k : start + k + length] * v[taps - 1 - k] for k in range(taps)]
    return sum(terms[1:], terms[0])


@or_on_host
@tr.operation("a", "v")
def correlate(a: Tracer, v: Tracer, mode: str = "valid") -> Tracer:
    if a.size < v.size:
        return tr.flip(conjugate(correlate(v, a, mode)), 0)
    return convolve(a, tr.flip(conjugate(v), 0), mode)
