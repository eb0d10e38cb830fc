"""NumPy's reductions with `axis` and `keepdims`, and sums that keep their accuracy.

numba adds one element after another in the array's own precision, which is 9% off for 40 million
float32 values.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.extending import register_jitable
from numba.np.numpy_support import as_dtype

from minirt.compile.kernels.arguments import Argument, CallTypeError
from minirt.compile.kernels.library.emitted import (
    CallSite,
    Emitted,
    Rule,
    Typing,
    accepts,
    forward,
    rule_for,
)
from minirt.compile.kernels.library.loops import Strided, equal
from minirt.compile.kernels.library.pairwise_sum import DOUBLE, Term
from minirt.compile.kernels.library.reduction_loops import Reduction
from minirt.compile.kernels.value_types import describe


@dataclasses.dataclass(frozen=True)
class _Call:
    """What all reductions are given."""

    typing: Typing
    function: Callable[..., Any]
    array: Argument
    axes: list[Argument] | None
    keepdims: bool

    @property
    def dtype(self) -> np.dtype:
        return as_dtype(self.array.kind.dtype)

    @property
    def is_plain(self) -> bool:
        return self.axes is None and not self.keepdims

    @property
    def skips_nan(self) -> bool:
        return self.function.__name__.startswith("nan")

    def result_dtype(self, given: Argument | None) -> np.dtype:
        if given is None or given.is_none:
            return self.function(np.ones(1, self.dtype)).dtype
        if isinstance(given.kind, types.DTypeSpec):
            return as_dtype(given.kind.dtype)
        return np.dtype(getattr(given.kind, "typing_key", None) or given.constant())

    def emitted(
        self, dtype: np.dtype, emit: Callable[[Reduction, types.Type], ir.Value]
    ) -> Emitted:
        ndim = self.array.kind.ndim
        if not self.keepdims:
            ndim -= ndim if self.axes is None else len(self.axes)
        kind = types.Array(from_dtype(dtype), ndim, "C") if ndim else from_dtype(dtype)
        return Emitted(kind, lambda code: emit(Reduction(code, self.array, self.axes), kind))


def _is_given(argument: Argument | None) -> bool:
    return argument is not None and not argument.is_none


def _rule(
    reduce: Callable[..., Emitted | None],
    function: Callable[..., Any],
    typing: Typing,
    a: Argument,
    axis: Argument | None = None,
    *others: Argument,
    keepdims: Argument | None = None,
    **named: Argument,
) -> Emitted | None:
    """What is no array of numbers is left to numba, as are arguments that `reduce` lacks."""
    if not a.is_array or describe(a.kind) is None or not accepts(reduce, None, *others, **named):
        return None
    axes = None
    if axis is not None and not axis.is_none:
        axes = axis.items() if axis.is_tuple else [axis]
        if not all(isinstance(each.kind, types.Integer) for each in axes):
            raise CallTypeError(
                f"axis must be an integer or a tuple of them, but it is {axis.kind}"
            )
        if len(axes) > a.kind.ndim:
            raise CallTypeError(f"{len(axes)} axes are too many for {a.kind.ndim} dimension(s)")
    call = _Call(typing, function, a, axes, keepdims is not None and bool(keepdims.constant()))
    emitted = reduce(call, *others, **named)
    if emitted is None and call.is_plain and (axis or keepdims) and not (others or named):
        return forward(typing, function, a)  # numba's takes neither, even if they change nothing
    return emitted


def _reduction(*functions: Callable[..., Any]) -> Callable[[Rule], Rule]:
    """For a function of a `_Call` and of the arguments that follow `axis`."""

    def register(reduce: Rule) -> Rule:
        for each in functions:
            rule_for(each, (types.Array, each.__name__))(functools.partial(_rule, reduce, each))
        return reduce

    return register


def _element(kind: types.Type) -> types.Type:
    return getattr(kind, "dtype", kind)


def _number(code: CallSite, kind: types.Type, parts: list[ir.Value]) -> ir.Value:
    """A float64, or the complex number of two, as an element of `kind`."""
    if len(parts) == 1:
        return code.cast(parts[0], types.float64, _element(kind))
    wide = cgutils.make_anonymous_struct(code.builder, parts)
    return code.cast(wide, types.complex128, _element(kind))


def _fold(call: _Call, ufunc: np.ufunc, dtype: np.dtype, initial: object) -> Emitted:
    def emit(reduction: Reduction, kind: types.Type) -> ir.Value:
        if ufunc.identity is None:
            message = (
                f"zero-size array to reduction operation {ufunc.__name__} which has no identity"
            )
            is_empty = equal(reduction.builder, reduction.count, 0)
            reduction.code.raise_if(is_empty, ValueError, message)
        total = reduction.fold(ufunc, from_dtype(dtype), dtype.type(initial).item())
        return reduction.finish(kind, lambda value: value, total)

    return call.emitted(dtype, emit)


def _sums(reduction: Reduction, skips_nan: bool) -> list[Strided]:
    return [reduction.sum(part, Term(part.dtype, "value", skips_nan)) for part in reduction.parts()]


def _counts(reduction: Reduction, skips_nan: bool) -> Strided:
    if skips_nan:
        return reduction.sum(reduction.input, Term(reduction.input.dtype, "one", True))
    return reduction.accumulator(types.float64, reduction.builder.sitofp(reduction.count, DOUBLE))


@_reduction(np.sum, np.nansum)
def _sum(call: _Call, dtype: Argument | None = None) -> Emitted | None:
    skips_nan, result = call.skips_nan, call.result_dtype(dtype)
    if skips_nan and call.dtype.kind == "c":
        return None
    if result.kind not in "fc":
        return None if skips_nan and call.dtype.kind == "f" else _fold(call, np.add, result, 0)

    def emit(reduction: Reduction, kind: types.Type) -> ir.Value:
        totals = _sums(reduction, skips_nan)
        return reduction.finish(kind, lambda *p: _number(reduction.code, kind, list(p)), *totals)

    return call.emitted(result, emit)


def _statistic_dtype(call: _Call, dtype: Argument | None) -> np.dtype:
    is_numbas = call.function is not np.mean and call.is_plain and not call.typing.follows_numpy
    return np.dtype(np.float64) if is_numbas and not _is_given(dtype) else call.result_dtype(dtype)


@_reduction(np.mean, np.nanmean)
def _mean(call: _Call, dtype: Argument | None = None) -> Emitted | None:
    if (skips_nan := call.skips_nan) and call.dtype.kind == "c":
        return None

    def emit(reduction: Reduction, kind: types.Type) -> ir.Value:
        def divide(count: ir.Value, *parts: ir.Value) -> ir.Value:
            return _number(reduction.code, kind, [reduction.builder.fdiv(p, count) for p in parts])

        counts = _counts(reduction, skips_nan)
        return reduction.finish(kind, divide, counts, *_sums(reduction, skips_nan))

    return call.emitted(_statistic_dtype(call, dtype), emit)


@_reduction(np.var, np.std, np.nanvar, np.nanstd)
def _variance(
    call: _Call, dtype: Argument | None = None, *, ddof: Argument | None = None
) -> Emitted | None:
    if (skips_nan := call.skips_nan) and call.dtype.kind == "c":
        return None

    def emit(reduction: Reduction, kind: types.Type) -> ir.Value:
        code, builder = reduction.code, reduction.builder
        counts, squares = _counts(reduction, skips_nan), []
        for part, means in zip(reduction.parts(), _sums(reduction, skips_nan), strict=True):
            with reduction.results(means, counts) as (mean, count):
                means.store(
                    code, mean, builder.fdiv(means.load(code, mean), counts.load(code, count))
                )
            term = Term(part.dtype, "squared_deviation", skips_nan)
            squares.append(reduction.sum(part, term, means))

        def divide(count: ir.Value, *parts: ir.Value) -> ir.Value:
            freedom = builder.fsub(count, code.value(ddof, types.float64) if ddof else DOUBLE(0.0))
            least = DOUBLE(np.nan if skips_nan else 0.0)
            freedom = builder.select(
                builder.fcmp_ordered(">", freedom, DOUBLE(0.0)), freedom, least
            )
            value = builder.fdiv(functools.reduce(builder.fadd, parts), freedom)
            if call.function in (np.std, np.nanstd):
                value = builder.call(
                    builder.module.declare_intrinsic("llvm.sqrt", [DOUBLE]), [value]
                )
            return _number(code, kind, [value])

        return reduction.finish(kind, divide, counts, *squares)

    return call.emitted(_statistic_dtype(call, dtype), emit)


@_reduction(np.prod)
def _product(call: _Call, dtype: Argument | None = None) -> Emitted | None:
    if call.is_plain and not _is_given(dtype) and not call.typing.follows_numpy:
        return None
    return _fold(call, np.multiply, call.result_dtype(dtype), 1)


@_reduction(np.any, np.all)
def _logical(call: _Call) -> Emitted | None:
    """Over a whole array, numba's own stop early."""
    ufunc = np.logical_or if call.function is np.any else np.logical_and
    return None if call.is_plain else _fold(call, ufunc, np.dtype(np.bool_), ufunc.identity)


@_reduction(np.min, np.amin, np.max, np.amax)
def _extreme(call: _Call) -> Emitted | None:
    ufunc = np.minimum if call.function in (np.min, np.amin) else np.maximum
    if call.is_plain and not call.typing.follows_numpy:
        return None
    if call.dtype.kind in "iu":
        limits: tuple[object, object] = np.iinfo(call.dtype).min, np.iinfo(call.dtype).max
    elif call.dtype.kind == "c":
        limits = complex(-np.inf, -np.inf), complex(np.inf, np.inf)
    else:
        limits = (False, True) if call.dtype.kind == "b" else (-np.inf, np.inf)
    return _fold(call, ufunc, call.dtype, limits[ufunc is np.minimum])


@_reduction(np.argmin, np.argmax, np.ptp, np.median, np.count_nonzero)
@_reduction(np.nanmin, np.nanmax, np.nanmedian, np.nanprod)
def _by_lanes(call: _Call) -> Emitted | None:
    """Gives `axis` and `keepdims` to a function that numba has for a whole array."""
    typing, function, a = call.typing, call.function, call.array
    if call.is_plain:
        return None
    if call.axes is None:
        whole = forward(typing, function, a)
        return call.emitted(
            as_dtype(whole.kind), lambda r, kind: r.finish(kind, lambda: whole.emit(r.code))
        )
    if len(call.axes) != 1:
        return None
    lane = types.Array(a.kind.dtype, 1, "A", readonly=True)
    inner = typing.call(function, lane)
    return call.emitted(
        as_dtype(inner.kind), lambda r, kind: r.finish(kind, lambda x: x, r.map_lanes(inner, lane))
    )


def _weighted_mean(a: np.ndarray, weights: np.ndarray) -> object:
    if a.shape != weights.shape:
        raise TypeError("Axis must be specified when shapes of a and weights differ.")
    total = weights.sum()
    if total == 0:
        raise ZeroDivisionError("Weights sum to zero, can't be normalized.")
    return np.multiply(a, weights).sum() / total


@rule_for(np.average)
def _average(
    typing: Typing,
    a: Argument,
    axis: Argument | None = None,
    weights: Argument | None = None,
    *,
    keepdims: Argument | None = None,
) -> Emitted | None:
    if weights is None or weights.is_none:
        return _rule(_mean, np.mean, typing, a, axis, keepdims=keepdims)
    is_alike = a.is_array and weights.is_array and a.kind.ndim == weights.kind.ndim
    if not is_alike or _is_given(axis) or keepdims is not None:
        return None
    return forward(typing, _weighted_mean, a, weights)


@register_jitable
def _median_or_nan(a: np.ndarray) -> object:
    """numba's takes a NaN for a large number."""
    for each in a.flat:
        if each != each:
            return each
    return a.dtype.type(np.median(a))


@rule_for(np.median)
def _median(typing: Typing, a: Argument) -> Emitted | None:
    has_floats = a.is_array and isinstance(a.kind.dtype, types.Float)
    return forward(typing, _median_or_nan, a) if has_floats else None


def _euclidean_norm(x: np.ndarray) -> object:
    return np.linalg.norm(x)


@rule_for(np.linalg.norm)
def _norm(
    typing: Typing,
    x: Argument,
    ord: Argument | None = None,
    axis: Argument | None = None,
    keepdims: Argument | None = None,
) -> Emitted | None:
    if _is_given(ord) and ord is not None and getattr(ord.kind, "literal_value", None) != 2:
        return None
    if _is_given(ord) and not _is_given(axis):  # of a matrix, that is the spectral norm
        return None
    return _rule(_by_lanes, _euclidean_norm, typing, x, axis, keepdims=keepdims)
