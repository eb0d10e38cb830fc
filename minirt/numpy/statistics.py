"""Quantiles, histograms and covariances."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.compile import ir
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.numpy import reductions
from minirt.numpy.arguments import (
    Axes,
    DType,
    Operand,
    Out,
    inexact,
    some_axes,
    widened,
)
from minirt.numpy.conversion import asarray
from minirt.numpy.creation import linspace
from minirt.numpy.dispatch import public, public_as
from minirt.numpy.elementwise import clip, conjugate
from minirt.numpy.fallback import NotBuiltError
from minirt.numpy.joining import concatenate
from minirt.numpy.ranks import is_long_vector, of_ranks
from minirt.numpy.selection import diagonal
from minirt.numpy.shapes import moveaxis, ravel, squeeze, with_rank
from minirt.numpy.sorting import searchsorted, select_ranks, sort
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition_spec import PartitionSpec
from minirt.tracing import Tracer

__all__ = [
    "bincount", "corrcoef", "cov", "histogram", "histogram_bin_edges", "median", "nanmedian",
    "nanpercentile", "nanquantile", "percentile", "quantile",
]  # fmt: skip

_PLOTTING_POSITIONS = {
    "interpolated_inverted_cdf": (0, 1),
    "hazen": (1 / 2, 1 / 2),
    "weibull": (0, 0),
    "median_unbiased": (1 / 3, 1 / 3),
    "normal_unbiased": (3 / 8, 3 / 8),
}
"""Hyndman and Fan's alpha and beta."""
_ROUNDINGS = {"lower": np.floor, "higher": np.ceil, "nearest": np.rint}
_WHOLE_RANKS = "averaged_inverted_cdf", "interpolated_inverted_cdf", "weibull"
_HOW = [
    f"{nans}. It moves what `sort` does, or for one value of a vector, far less."
    for nans in ("", ", passing over NaNs")
]


class _Ranked:
    """The elements that are reduced together, along a last axis."""

    def __init__(
        self, x: Tracer, axis: Axes, keepdims: bool, skips_nan: bool, is_one: bool
    ) -> None:
        """`is_one` says that only one rank is wanted, or two neighbours."""
        axes = sorted(some_axes(axis, x.ndim))
        kept = tuple(n for dim, n in enumerate(x.shape) if dim not in axes)
        self.shape = (
            tuple(1 if d in axes else n for d, n in enumerate(x.shape)) if keepdims else kept
        )
        n = math.prod(x.shape[dim] for dim in axes)
        lines = tr.reshape(moveaxis(x, axes, list(range(len(kept), x.ndim))), (*kept, n))
        self.is_sorted = not (is_one and is_long_vector(lines))
        if not n:
            lines = tr.pad(inexact(lines), [(0, 0)] * len(kept) + [(0, 1)], np.nan)
        self.lines = sort(lines) if self.is_sorted and n and skips_nan else lines
        self.selects = not skips_nan  # as all lines want the same ranks
        self.skips_nan = skips_nan or ir.kind(self.lines.dtype) not in "fc"
        if skips_nan:
            self.count = reductions.sum(lines == lines, -1, keepdims=True)
        else:
            self.count = tr.convert(n, np.int64)

    def at(self, *ranks: Tracer) -> list[Tracer]:
        """For ranks of one shape, in one exchange. Unless they are skipped, NaNs spread to all."""
        axis = self.lines.ndim - 1
        parts = [with_rank(tr.convert(rank, np.int64), axis + 1) for rank in ranks]
        width, last = parts[0].shape[axis], with_rank(self.count - 1, axis + 1)
        if not self.is_sorted:
            pair = clip(clip(tr.concatenate([parts[0], parts[-1]], 0), None, last), 0)
            found = of_ranks(self.lines, pair)
            if not self.skips_nan:
                found = tr.where(reductions.any(self.lines != self.lines), np.nan, found)
            return [found[:1], found[1:]][: len(ranks)]
        wanted = clip(tr.concatenate([*parts, last], axis), None, last)
        wanted = clip(wanted, 0)
        lines = select_ranks(self.lines, ravel(wanted), axis) if self.selects else self.lines
        found = tr.take_along_axis(lines, wanted, axis)
        if not self.skips_nan:
            found = tr.where(found[..., -1:] != found[..., -1:], np.nan, found)
        return [found[..., k * width : (k + 1) * width] for k in range(len(ranks))]


def _median(skips_nan: bool) -> Callable[..., Any]:
    def median(
        a: Tracer,
        axis: Axes = None,
        out: Out = None,
        overwrite_input: bool = False,
        keepdims: bool = False,
    ) -> Tracer:
        ranked = _Ranked(a, axis, keepdims, skips_nan, True)
        low, high = map(widened, ranked.at((ranked.count - 1) // 2, ranked.count // 2))
        middle = tr.where(ranked.count % 2 == 1, low, (low + high) / 2)
        return tr.reshape(tr.convert(middle, inexact(a).dtype), ranked.shape)

    doc = f"The middle value along `axis`{_HOW[skips_nan]}"
    return public_as("nan" * skips_nan + "median", doc, median, "a")


median, nanmedian = _median(False), _median(True)


def _quantiles(ranked: _Ranked, q: Tracer, method: str, dtype: np.dtype[Any]) -> Tracer:
    n = ranked.count
    if method in _ROUNDINGS:
        return ranked.at(tr.elementwise(_ROUNDINGS[method], (n - 1) * q))[0]
    if method == "inverted_cdf":
        return ranked.at(tr.elementwise(np.ceil, n * q - 1))[0]
    if method in _PLOTTING_POSITIONS:
        alpha, beta = _PLOTTING_POSITIONS[method]
        rank = n * q + (alpha + q * (1 - alpha - beta)) - 1
    elif method in ("linear", "midpoint", "averaged_inverted_cdf"):
        rank = n * q - 1 if method == "averaged_inverted_cdf" else (n - 1) * q
    else:
        raise NotBuiltError(f"method={method!r}")
    below = tr.elementwise(np.floor, rank)
    part = rank - below
    if method in ("midpoint", "averaged_inverted_cdf"):
        part = tr.where(part == 0, *((0.0, 0.5) if method == "midpoint" else (0.5, 1.0)))
    low, high, part = (tr.convert(x, dtype) for x in (*ranked.at(below, below + 1), part))
    return tr.where(part < 0.5, low + (high - low) * part, high - (high - low) * (1 - part))


def _quantile(name: str, whole: int, skips_nan: bool) -> Callable[..., Any]:
    def quantile(
        a: Tracer,
        q: Tracer,
        axis: Axes = None,
        out: Out = None,
        overwrite_input: bool = False,
        method: str = "linear",
        keepdims: bool = False,
    ) -> Tracer:
        if a.dtype.kind == "c":
            raise ArgumentTypeError(f"{name} needs real numbers, not {a.dtype}.")
        tr.check((q >= 0) & (q <= whole), InvalidArgumentError, f"q must be from 0 to {whole}.")
        ranked, dtype = (
            _Ranked(a, axis, keepdims, skips_nan, q.size == 1),
            tr.result_type(inexact(a), q),
        )
        shares = tr.replicate(ravel(tr.convert(q, np.float64))) / whole
        # NumPy does not interpolate where integers alone give it the rank.
        keeps_integers = method in _WHOLE_RANKS and not q.weak and ir.kind(a.dtype) in "iu"
        is_end = whole == 1 and q.dtype.kind in "biu" and (method == "linear" or keeps_integers)
        found = moveaxis(_quantiles(ranked, shares, "lower" if is_end else method, dtype), -1, 0)
        found = tr.convert(found, tr.result_type(a, q)) if is_end and keeps_integers else found
        return tr.reshape(found, q.shape + ranked.shape)

    doc = f"The value at `q`, from 0 for the least to {whole}{_HOW[skips_nan]}"
    return public_as("nan" * skips_nan + name, doc, quantile, "a", "q")


quantile, nanquantile = _quantile("quantile", 1, False), _quantile("quantile", 1, True)
percentile, nanpercentile = _quantile("percentile", 100, False), _quantile("percentile", 100, True)


def _tally(bins: Tracer, weights: Tracer | None, length: int) -> Tracer:
    """Each device counts its own block. What lies outside `range(length)` is left out."""
    if weights is not None and weights.shape != bins.shape:
        raise InvalidArgumentError(f"weights has shape {weights.shape}, and needs {bins.shape}.")
    dtype = np.int64 if weights is None else np.result_type(weights.dtype, np.float64)
    zeros = tr.full(tr.Partition.replicated(bins.partition.mesh, (length,)), 0, dtype)
    return tr.scatter(zeros, bins, 1 if weights is None else weights, 0, "sum", "drop")


@tr.operation("x", "weights")
def _bincount(x: Tracer, weights: Tracer | None, length: int) -> Tracer:
    tr.check(x >= 0, InvalidArgumentError, "bincount cannot count negative numbers.")
    return _tally(tr.convert(x, np.int64), weights, length)


@public()
def bincount(
    x: Operand, /, weights: Operand = None, minlength: int = 0, *, length: int | None = None
) -> Array:
    """How often each integer from 0 occurs, or the sum of its weights. Devices add their counts.

    With `length`, as in JAX, larger values are left out, and the call can be traced.
    """
    x = asarray(x)
    if minlength < 0:
        raise InvalidArgumentError(f"minlength is {minlength}. Give at least 0.")
    if x.ndim != 1:
        raise InvalidArgumentError(f"bincount takes a vector, not shape {x.shape}.")
    if x.dtype.kind not in "biu" and x.size:
        raise ArgumentTypeError(f"bincount counts integers, not {x.dtype}. Use astype(int).")
    if length is None and isinstance(x, Tracer):
        raise InvalidArgumentError("Inside jit, bincount's length must be known. Give length=.")
    if length is None:
        length = max(operator.index(minlength), int(x.max()) + 1 if x.size else 0)
    return _bincount(x, weights, length)


@tr.operation("x", "*ends")
def _even_edges(x: Tracer, count: int, ends: list[Tracer]) -> Tracer:
    if count < 1:
        raise InvalidArgumentError(f"bins is {count}. Give at least 1.")
    if not ends:
        ends = [reductions.min(x), reductions.max(x)] if x.size else [tr.lift(0), tr.lift(1)]
    dtype = tr.result_type(*ends, inexact(x))
    low, high = (tr.convert(end, dtype) for end in ends)
    fits = tr.elementwise(np.isfinite, low) & tr.elementwise(np.isfinite, high) & (low <= high)
    tr.check(fits, InvalidArgumentError, "A histogram's range must be finite, and must not fall.")
    margin = tr.convert(low == high, dtype) / 2
    whole = NamedSharding(x.partition.mesh, PartitionSpec())
    edges = linspace(low - margin, high + margin, count + 1, device=whole)
    tr.check(
        ~fits | (edges[:-1] < edges[1:]),
        InvalidArgumentError,
        "The range is too narrow for so many bins.",
    )
    return edges


def _edges(a: Operand, bins: Operand, range: Any) -> Array:
    if isinstance(bins, str):
        raise NotBuiltError(f"bins={bins!r}")
    if np.ndim(bins):
        return asarray(bins, copy=True)
    return _even_edges(a, operator.index(bins), [] if range is None else list(range))


@public()
def histogram_bin_edges(
    a: Operand, bins: Operand = 10, range: Any = None, weights: Operand = None
) -> Array:
    """The edges that `histogram` would use. A rule's name for `bins` runs in NumPy."""
    return _edges(a, bins, range)


@tr.operation("x", "edges", "weights")
def _histogram(
    x: Tracer, edges: Tracer, weights: Tracer | None, is_even: bool, density: bool
) -> Tracer:
    edges, count = tr.replicate(edges), len(edges) - 1
    widths = edges[1:] - edges[:-1]
    tr.check(edges[1:] >= edges[:-1], InvalidArgumentError, "The edges of bins must not fall.")
    if is_even:  # Rounding can put the estimate one bin off.
        scaled = (tr.convert(x, edges.dtype) - edges[0]) / (edges[-1] - edges[0]) * count
        bins = clip(tr.convert(scaled, np.int64), 0, count - 1)
        low, high = (tr.take(edges, index, 0, "clip") for index in (bins, bins + 1))
        bins = bins - (x < low) + (x >= high)
    else:
        bins = searchsorted(edges, x, "right") - 1
    bins = tr.where(x == edges[-1], count - 1, tr.where(x == x, bins, -1))
    counts = _tally(bins, weights, count)
    if density:
        return counts / tr.convert(widths, np.float64) / reductions.sum(counts)
    return counts if weights is None else tr.convert(counts, weights.dtype)


@public()
def histogram(
    a: Operand,
    bins: Operand = 10,
    range: Any = None,
    density: bool | None = None,
    weights: Operand = None,
) -> tuple[Array, Array]:
    """The counts in each bin, and the bins' edges. Each device counts its block, and the results
    are replicated. A rule's name for `bins` runs in NumPy."""
    edges = _edges(a, bins, range)
    return _histogram(a, edges, weights, not np.ndim(bins), bool(density)), edges


@public("m", "y", "fweights", "aweights")
def cov(
    m: Tracer,
    y: Operand = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
    fweights: Operand = None,
    aweights: Operand = None,
    *,
    dtype: DType = None,
) -> Tracer:
    """The covariance matrix of the rows, or without `rowvar` of the columns. Where the observations
    are sharded, devices add partial products."""
    given = [m] if y is None else [m, y]
    if any(x.ndim > 2 for x in given):
        raise InvalidArgumentError(
            f"cov takes vectors or matrices, not {[x.shape for x in given]}."
        )
    dtype = tr.result_type(*given, np.float64) if dtype is None else dtype
    rows = [with_rank(x, 2) if rowvar or x.ndim < 2 else x.T for x in given]
    x = concatenate(rows, 0, dtype=dtype, casting="unsafe")
    lost = int(not bias) if ddof is None else ddof
    factors = [tr.convert(w, np.float64) for w in (fweights, aweights) if w is not None]
    if factors:
        weights = math.prod(factors[1:], start=factors[0])
        total = reductions.sum(weights)
        x = x - reductions.sum(x * weights, 1, keepdims=True) / total
        count = total - lost * (1 if aweights is None else (weights * aweights).sum() / total)
    else:
        x, count = x - reductions.mean(x, 1, keepdims=True), tr.lift(x.shape[1] - lost)
    product = tr.dot_general(x, conjugate(x * weights if factors else x), ((1,), (1,)), ((), ()))
    return squeeze(tr.convert(product / tr.elementwise(np.maximum, count, 0), dtype))


@public("x", "y")
def corrcoef(x: Tracer, y: Operand = None, rowvar: bool = True, *, dtype: DType = None) -> Tracer:
    """Pearson's correlation matrix: `cov`, scaled to ones on the diagonal."""
    c = cov(x, y, rowvar, dtype=dtype)
    if not c.ndim:
        return c / c
    spread = tr.elementwise(np.sqrt, diagonal(c).real)
    c = c / spread[:, None] / spread
    if c.dtype.kind == "c":
        return tr.make_complex(clip(c.real, -1, 1), clip(c.imag, -1, 1))
    return clip(c, -1, 1)
