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
from minirt.compile.kernels.library.loops import Strided, apply_ufunc, equal
from minirt.compile.kernels.library.reduction_loops import Fold, Reduction
from minirt.compile.kernels.value_types import describe

DOUBLE = ir.DoubleType()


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

    def sum(self, **options: Any) -> Fold:
        """Floats are always added in double precision."""
        return Fold(
            np.add, from_dtype(np.result_type(self.dtype, float)), 0, self.skips_nan, **options
        )

    def result_dtype(self, given: Argument | None) -> np.dtype:
        if given is None or given.is_none:
            return self.function(np.ones(1, self.dtype)).dtype
        if isinstance(given.kind, types.DTypeSpec):
            return as_dtype(given.kind.dtype)
        return np.dtype(getattr(given.kind, "typing_key", None) or given.constant())

    def emitted(self, dtype: np.dtype, reduce: Callable[[Reduction], Strided]) -> Emitted:
        """`reduce` gives an accumulator of the results, which are converted to `dtype`."""
        ndim = self.array.kind.ndim
        if not self.keepdims:
            ndim -= ndim if self.axes is None else len(self.axes)
        kind = types.Array(from_dtype(dtype), ndim, "C") if ndim else from_dtype(dtype)

        def emit(code: CallSite) -> ir.Value:
            reduction = Reduction(code, self.array, self.axes)
            return reduction.finish(kind, reduce(reduction))

        return Emitted(kind, emit)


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


def _fold(call: _Call, ufunc: np.ufunc, dtype: np.dtype, initial: object) -> Emitted:
    def reduce(reduction: Reduction) -> Strided:
        if ufunc.identity is None:
            message = (
                f"zero-size array to reduction operation {ufunc.__name__} which has no identity"
            )
            is_empty = equal(reduction.builder, reduction.count, 0)
            reduction.code.raise_if(is_empty, ValueError, message)
        return reduction.fold(Fold(ufunc, from_dtype(dtype), initial, call.skips_nan))

    return call.emitted(dtype, reduce)


@_reduction(np.sum, np.nansum)
def _sum(call: _Call, dtype: Argument | None = None) -> Emitted:
    if (result := call.result_dtype(dtype)).kind not in "fc":
        return _fold(call, np.add, result, 0)
    return call.emitted(result, lambda reduction: reduction.fold(call.sum()))


def _one(code: CallSite, dtype: types.Type, x: ir.Value, center: ir.Value) -> ir.Value:
    return code.cast(DOUBLE(1.0), types.float64, dtype)


def _squared_deviation(code: CallSite, dtype: types.Type, x: ir.Value, mean: ir.Value) -> ir.Value:
    d = apply_ufunc(code, np.subtract, dtype, x, mean)
    return apply_ufunc(code, np.multiply, dtype, d, apply_ufunc(code, np.conjugate, dtype, d))


def _means_and_counts(call: _Call, reduction: Reduction) -> tuple[Strided, Strided]:
    code, sums = reduction.code, reduction.fold(call.sum())
    if call.skips_nan:
        counts = reduction.fold(call.sum(term=_one))
    else:
        counts = reduction.accumulator(
            sums.dtype, code.cast(reduction.count, types.int64, sums.dtype)
        )
    divide = functools.partial(apply_ufunc, code, np.true_divide, sums.dtype)
    return reduction.update(sums, divide, sums, counts), counts


def _statistic_dtype(call: _Call, dtype: Argument | None) -> np.dtype:
    is_numbas = call.function is not np.mean and call.is_plain and not call.typing.follows_numpy
    return np.dtype(np.float64) if is_numbas and not _is_given(dtype) else call.result_dtype(dtype)


@_reduction(np.mean, np.nanmean)
def _mean(call: _Call, dtype: Argument | None = None) -> Emitted:
    return call.emitted(_statistic_dtype(call, dtype), lambda r: _means_and_counts(call, r)[0])


@_reduction(np.var, np.std, np.nanvar, np.nanstd)
def _variance(
    call: _Call, dtype: Argument | None = None, *, ddof: Argument | None = None
) -> Emitted:
    def reduce(reduction: Reduction) -> Strided:
        code, builder = reduction.code, reduction.builder
        means, counts = _means_and_counts(call, reduction)
        squares = reduction.fold(call.sum(term=_squared_deviation), means)

        def divide(*sums: ir.Value) -> ir.Value:
            total, count = (x if x.type == DOUBLE else builder.extract_value(x, 0) for x in sums)
            freedom = builder.fsub(count, code.value(ddof, types.float64) if ddof else DOUBLE(0.0))
            is_free = builder.fcmp_ordered(">", freedom, DOUBLE(0.0))
            least = DOUBLE(np.nan if call.skips_nan else 0.0)
            value = builder.fdiv(total, builder.select(is_free, freedom, least))
            is_root = call.function in (np.std, np.nanstd)
            return apply_ufunc(code, np.sqrt, types.float64, value) if is_root else value

        return reduction.update(reduction.accumulator(types.float64, None), divide, squares, counts)

    return call.emitted(_statistic_dtype(call, dtype), reduce)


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
            as_dtype(whole.kind), lambda r: r.accumulator(whole.kind, whole.emit(r.code))
        )
    if len(call.axes) != 1:
        return None
    lane = types.Array(a.kind.dtype, 1, "A", readonly=True)
    inner = typing.call(function, lane)
    return call.emitted(as_dtype(inner.kind), lambda r: r.map_lanes(inner, lane))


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
