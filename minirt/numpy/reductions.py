"""Sums, extremes, moments and running totals, with their NaN-aware forms."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.compile import ir
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.numpy.arguments import (
    Axes,
    DType,
    Operand,
    Out,
    inexact,
    one_axis,
    real_dtype,
    some_axes,
    widened,
)
from minirt.numpy.dispatch import public, public_as
from minirt.numpy.shapes import along, with_rank
from minirt.tracing import Tracer

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "average", "count_nonzero", "cumprod",
    "cumsum", "cumulative_prod", "cumulative_sum", "max", "mean", "min", "nanargmax", "nanargmin",
    "nancumprod", "nancumsum", "nanmax", "nanmean", "nanmin", "nanprod", "nanstd", "nansum",
    "nanvar", "prod", "ptp", "std", "sum", "var",
]  # fmt: skip

Function = Callable[..., Any]


def _named(name: str, summary: str, function: Function, *operands: str) -> Function:
    doc = (
        f"{summary}{', passing over NaNs' * name.startswith('nan')}. Along a sharded axis, devices "
        "exchange one partial result for each line."
    )
    return public_as(name, doc, function, "x", *operands)


_WORDS = {"sum": "sum", "prod": "product", "min": "least element", "max": "greatest element"}


def total_dtype(x: Tracer, dtype: DType) -> np.dtype[Any]:
    """The dtype of a sum or product: bools and integers grow to 64 bits."""
    grown = {"b": np.int64, "i": np.int64, "u": np.uint64}.get(x.dtype.kind, x.dtype)
    return np.dtype(grown if dtype is None else dtype)


def _counted(x: Tracer, where: Operand, skips_nan: bool) -> Tracer | None:
    """Which elements take part. None stands for all."""
    mask = None if where is None else tr.convert(where, bool)
    if skips_nan and ir.kind(x.dtype) in "fc":
        return x == x if mask is None else mask & (x == x)
    return mask


def _masked(x: Tracer, mask: Tracer | None, otherwise: Operand) -> Tracer:
    return x if mask is None else tr.where(mask, x, tr.convert(otherwise, x.dtype))


def _total(op: str, ufunc: np.ufunc, skips_nan: bool) -> Function:
    def total(
        x: Tracer,
        /,
        axis: Axes = None,
        dtype: DType = None,
        out: Out = None,
        keepdims: bool = False,
        initial: Operand = None,
        where: Operand = None,
    ) -> Tracer:
        dtype = total_dtype(x, dtype)
        terms = tr.convert(_masked(x, _counted(x, where, skips_nan), ufunc.identity), dtype)
        result = tr.reduce(terms, op, some_axes(axis, x.ndim), keepdims)
        if initial is None:
            return result
        return tr.elementwise(ufunc, result, tr.convert(initial, dtype))

    summary = f"The {_WORDS[op]} along `axis`, in another order than NumPy's"
    return _named("nan" * skips_nan + op, summary, total, "initial", "where")


sum, nansum = _total("sum", np.add, False), _total("sum", np.add, True)
prod, nanprod = _total("prod", np.multiply, False), _total("prod", np.multiply, True)


def _extreme(op: str, skips_nan: bool) -> Function:
    ufunc, loser = {"min": (np.minimum, np.inf), "max": (np.maximum, -np.inf)}[op]

    def extreme(
        x: Tracer,
        /,
        axis: Axes = None,
        out: Out = None,
        keepdims: bool = False,
        initial: Operand = None,
        where: Operand = None,
    ) -> Tracer:
        axes, mask = some_axes(axis, x.ndim), _counted(x, where, skips_nan)
        if initial is not None:
            initial = tr.convert(initial, x.dtype)
            widths = [(0, int(dim in axes and not n)) for dim, n in enumerate(x.shape)]
            terms = tr.pad(_masked(x, mask, initial), widths, initial)
            return tr.elementwise(ufunc, tr.reduce(terms, op, axes, keepdims), initial)
        if where is not None:
            raise InvalidArgumentError(f"{op} with where= needs initial=, for lines left empty.")
        result = tr.reduce(_masked(x, mask, loser), op, axes, keepdims)
        if mask is None:
            return result
        return _masked(result, tr.reduce(mask, "or", axes, keepdims), np.nan)

    summary = f"The {_WORDS[op]} along `axis`"
    return _named("nan" * skips_nan + op, summary, extreme, "initial", "where")


min, nanmin = _extreme("min", False), _extreme("min", True)
max, nanmax = _extreme("max", False), _extreme("max", True)
amin, amax = min, max


def _position(op: str, skips_nan: bool) -> Function:
    def position(
        x: Tracer, /, axis: int | None = None, out: Out = None, *, keepdims: bool = False
    ) -> Tracer:
        axis = None if axis is None else one_axis(axis, x.ndim)
        mask = _counted(x, None, skips_nan)
        if mask is not None:
            has_number = tr.reduce(mask, "or", some_axes(axis, x.ndim))
            tr.check(has_number, InvalidArgumentError, f"nanarg{op} met a line of only NaNs.")
        loser = np.inf if op == "min" else -np.inf
        return tr.arg_reduce(_masked(x, mask, loser), op, axis, keepdims)

    summary = f"The index of the first {_WORDS[op]} along `axis`, or in the flattened array"
    return _named("nan" * skips_nan + "arg" + op, summary, position)


argmin, nanargmin = _position("min", False), _position("min", True)
argmax, nanargmax = _position("max", False), _position("max", True)


def _truth(name: str, op: str) -> Function:
    def truth(
        x: Tracer,
        /,
        axis: Axes = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        where: Operand = None,
    ) -> Tracer:
        terms = _masked(tr.convert(x, bool), _counted(x, where, False), op == "and")
        return tr.reduce(terms, op, some_axes(axis, x.ndim), keepdims)

    return _named(name, f"Whether {name} of the elements along `axis` are true", truth, "where")


all, any = _truth("all", "and"), _truth("any", "or")


@public("x")
def count_nonzero(x: Tracer, /, axis: Axes = None, *, keepdims: bool = False) -> Tracer:
    """The number of elements that are not 0. Along a sharded axis, devices add their counts."""
    return sum(tr.convert(x, bool), axis, keepdims=keepdims)


@public("a")
def ptp(a: Tracer, axis: Axes = None, out: Out = None, keepdims: bool = False) -> Tracer:
    """The greatest element less the least. Along a sharded axis, devices exchange their
    extremes."""
    return max(a, axis, keepdims=keepdims) - min(a, axis, keepdims=keepdims)


def _average(
    x: Tracer, mask: Tracer | None, axes: tuple[int, ...], keepdims: bool, lost: float = 0
) -> Tracer:
    """The sum over the count, from which `lost` degrees of freedom are taken."""
    total = tr.reduce(_masked(x, mask, 0), "sum", axes, keepdims)
    if mask is None:
        return total / float(np.maximum(math.prod(x.shape[dim] for dim in axes) - lost, 0))
    count = sum(tr.broadcast_to(mask, x.shape), axes, keepdims=keepdims)
    return total / tr.convert(tr.elementwise(np.maximum, count - lost, 0), real_dtype(x.dtype))


def _mean(skips_nan: bool) -> Function:
    def mean(
        x: Tracer,
        /,
        axis: Axes = None,
        dtype: DType = None,
        out: Out = None,
        keepdims: bool = False,
        *,
        where: Operand = None,
    ) -> Tracer:
        mask = _counted(x, where, skips_nan)
        x = inexact(x) if dtype is None else tr.convert(x, dtype)
        return tr.convert(_average(widened(x), mask, some_axes(axis, x.ndim), keepdims), x.dtype)

    return _named("nan" * skips_nan + "mean", "The mean along `axis`", mean, "where")


mean, nanmean = _mean(False), _mean(True)


def squared_magnitude(x: Tracer) -> Tracer:
    return tr.real(x) ** 2 + tr.imag(x) ** 2 if x.dtype.kind == "c" else x * x


def _spread(name: str, skips_nan: bool) -> Function:
    def spread(
        x: Tracer,
        /,
        axis: Axes = None,
        dtype: DType = None,
        out: Out = None,
        ddof: float = 0,
        keepdims: bool = False,
        *,
        where: Operand = None,
        mean: Operand = None,
        correction: float | None = None,
    ) -> Tracer:
        if correction is not None and ddof:
            raise InvalidArgumentError("ddof and correction mean the same. Give one of them.")
        axes, mask = some_axes(axis, x.ndim), _counted(x, where, skips_nan)
        dtype = real_dtype(inexact(x).dtype) if dtype is None else np.dtype(dtype)
        dtype = real_dtype(dtype) if x.dtype.kind == "c" else dtype
        x = widened(x)
        x = tr.convert(x, np.promote_types(x.dtype, dtype))
        centre = _average(x, mask, axes, True) if mean is None else mean
        lost = correction or ddof
        result = _average(squared_magnitude(x - centre), mask, axes, keepdims, lost)
        if skips_nan and mask is not None:
            result = _masked(result, sum(mask, axes, keepdims=keepdims) > lost, np.nan)
        return tr.convert(tr.elementwise(np.sqrt, result) if name == "std" else result, dtype)

    what = "standard deviation" if name == "std" else "variance"
    summary = f"The {what} along `axis`, with `ddof` taken from the count"
    return _named("nan" * skips_nan + name, summary, spread, "where", "mean")


var, nanvar = _spread("var", False), _spread("var", True)
std, nanstd = _spread("std", False), _spread("std", True)


@public("a", "weights")
def average(
    a: Tracer,
    axis: Axes = None,
    weights: Operand = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Tracer | tuple[Tracer, Tracer]:
    """The mean, weighted if `weights` is given. Along a sharded axis, devices add partial sums."""
    axes = some_axes(axis, a.ndim)
    if weights is None:
        result = mean(a, axes, keepdims=keepdims)
        total = tr.convert(math.prod(a.shape[dim] for dim in axes), result.dtype)
    else:
        if weights.shape != a.shape:
            if axis is None:
                raise ArgumentTypeError(
                    f"weights of shape {weights.shape} need an axis to lie along."
                )
            if weights.shape != tuple(a.shape[dim] for dim in axes):
                raise InvalidArgumentError(
                    f"weights of shape {weights.shape} do not fit axis {axis} of shape {a.shape}."
                )
            weights = tr.transpose(weights, tuple(np.argsort(axes).tolist()))
            shape = tuple(n if dim in axes else 1 for dim, n in enumerate(a.shape))
            weights = tr.reshape(weights, shape)
        weights = tr.convert(weights, tr.result_type(inexact(a), weights))
        total = sum(weights, axes, keepdims=keepdims)
        tr.check(total != 0, ZeroDivisionError, "The weights of average add up to 0.")
        result = sum(a * weights, axes, keepdims=keepdims) / total
    return (result, tr.broadcast_to(total, result.shape)) if returned else result


def _running(op: str, skips_nan: bool) -> Function:
    def running(
        x: Tracer, /, axis: int | None = None, dtype: DType = None, out: Out = None
    ) -> Tracer:
        x, axis = along(with_rank(x, 1), axis)
        x = _masked(x, _counted(x, None, skips_nan), int(op == "prod"))
        return tr.cumulative(tr.convert(x, total_dtype(x, dtype)), op, axis)

    summary = f"The running {_WORDS[op]} along `axis`, or of the flattened array"
    return _named("nan" * skips_nan + "cum" + op, summary, running)


cumsum, nancumsum = _running("sum", False), _running("sum", True)
cumprod, nancumprod = _running("prod", False), _running("prod", True)


def _cumulative(op: str, running: Function) -> Function:
    def cumulative(
        x: Tracer,
        /,
        *,
        axis: int | None = None,
        dtype: DType = None,
        out: Out = None,
        include_initial: bool = False,
    ) -> Tracer:
        if axis is None and x.ndim > 1:
            raise InvalidArgumentError(f"cumulative_{op} of shape {x.shape} needs an axis.")
        result = running(x, axis, dtype)
        if not include_initial:
            return result
        axis = one_axis(axis or 0, result.ndim)
        widths = [(int(dim == axis), 0) for dim in range(result.ndim)]
        return tr.pad(result, widths, tr.convert(int(op == "prod"), result.dtype))

    summary = f"`cum{op}`, which with `include_initial` starts at the empty {_WORDS[op]}"
    return _named("cumulative_" + op, summary, cumulative)


cumulative_sum, cumulative_prod = _cumulative("sum", cumsum), _cumulative("prod", cumprod)
