"""Sorting, searching in sorted arrays, and sets."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minirt import tracing as tr
from minirt.compile import ir
from minirt.errors import InvalidArgumentError
from minirt.numpy.arguments import Operand, choice, one_axis
from minirt.numpy.conversion import asarray
from minirt.numpy.fallback import NotBuiltError, or_on_host
from minirt.numpy.joining import append
from minirt.numpy.reductions import cumsum
from minirt.numpy.sample_sort import search_vector, sort_vectors
from minirt.numpy.shapes import along, ravel, reshape
from minirt.tracing import Tracer, ndarray

__all__ = [
    "argpartition", "argsort", "digitize", "intersect1d", "isin", "lexsort", "partition",
    "searchsorted", "setdiff1d", "sort", "union1d", "unique", "unique_all", "unique_counts",
    "unique_inverse", "unique_values",
]  # fmt: skip


def sort_together(operands: Sequence[Tracer], axis: int, stable: bool) -> tuple[Tracer, ...]:
    """Sort arrays of one shape along `axis` by the first. They keep its cut."""
    key = operands[0]
    if not key.size:
        return tuple(operands)
    if key.partition.is_sharded(axis) and key.size == key.shape[axis]:
        results = sort_vectors(*map(ravel, operands), stable=stable)
        return tuple(tr.reshard(tr.reshape(x, key.shape), key.partition) for x in results)

    def piece(trace: tr.Trace, *blocks: ir.Value) -> tuple[ir.Value, ...]:
        return trace.builder.sort(blocks, axis, stable=stable)

    lines = tr.unshard_axis(key, axis)
    partitions = (lines.partition,) * len(operands)
    results = tr.per_device(piece, [lines, *operands[1:]], partitions, partitions)
    return tuple(tr.reshard(x, key.partition) for x in results)


@tr.operation("x")
def sort(
    x: Tracer,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool | None = None,
) -> Tracer:
    choice("kind", kind, (None, "quicksort", "heapsort", "mergesort", "stable"))
    x, axis = along(x, axis)
    stable = bool(stable) or kind in ("stable", "mergesort")
    if descending:
        return tr.flip(sort(tr.flip(x, axis) if stable else x, axis, stable=stable), axis)
    return sort_together([x], axis, stable)[0]


@tr.operation("x")
def argsort(
    x: Tracer,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool | None = None,
) -> Tracer:
    """It is always stable, so that the result does not depend on the cut."""
    x, axis = along(x, axis if x.ndim else None)
    operands = [x, tr.iota(x.partition, axis)]
    if descending:
        return tr.flip(sort_together([tr.flip(y, axis) for y in operands], axis, True)[1], axis)
    return sort_together(operands, axis, True)[1]


def partition(a: Operand, kth: Any, axis: int | None = -1) -> ndarray:
    """A sorted array is partitioned at every `kth`."""
    return sort(a, axis)


def argpartition(a: Operand, kth: Any, axis: int | None = -1) -> ndarray:
    return argsort(a, axis)


@tr.operation("*keys")
def lexsort(keys: Sequence[Tracer], axis: int = -1) -> Tracer:
    axis = one_axis(axis, keys[0].ndim)
    order = argsort(keys[0], axis)
    for key in keys[1:]:
        order = sort_together([tr.take_along_axis(key, order, axis), order], axis, True)[1]
    return order


@tr.operation("x1", "x2", "sorter")
def searchsorted(x1: Tracer, x2: Tracer, /, side: str = "left", sorter: Operand = None) -> Tracer:
    choice("side", side, ("left", "right"))
    if x1.ndim != 1:
        raise InvalidArgumentError(f"searchsorted searches a vector, not shape {x1.shape}.")
    x1 = x1 if sorter is None else tr.take(x1, sorter, 0)
    dtype = tr.result_type(x1.dtype, x2.dtype)
    return search_vector(tr.convert(x1, dtype), tr.convert(x2, dtype), side)


@tr.operation("x", "bins")
def digitize(x: Tracer, bins: Tracer, right: bool = False) -> Tracer:
    bins, side = tr.replicate(bins), "left" if right else "right"
    if len(bins) < 2:
        return searchsorted(bins, x, side)
    falls = bins[0] > bins[-1]
    bins = tr.where(falls, tr.flip(bins, 0), bins)
    tr.check(bins[:-1] <= bins[1:], InvalidArgumentError, "bins must rise or fall throughout.")
    found = searchsorted(bins, x, side)
    return tr.where(falls, len(bins) - found, found)


@tr.operation("element", "test_elements")
def isin(
    element: Tracer, test_elements: Tracer, assume_unique: bool = False, invert: bool = False
) -> Tracer:
    known = sort(test_elements, None)
    found = searchsorted(known, element, "right") > searchsorted(known, element)
    return (found & (element == element)) != bool(invert)


@tr.operation("x")
def _runs(
    x: Tracer, by_rows: bool, equal_nan: bool, needs_order: bool
) -> tuple[Tracer, Tracer, Tracer | None]:
    """`x` sorted, whether each element differs from the one before, and where each came from."""
    order = None
    if by_rows:
        columns = tr.reshape(x, (len(x), int(np.prod(x.shape[1:]))))
        order = lexsort([columns[:, j] for j in reversed(range(columns.shape[1]))])
        x = tr.take(x, order, 0)
    elif needs_order:
        x = ravel(x)
        x, order = sort_together([x, tr.iota(x.partition, 0)], 0, True)
    else:
        x = sort(x, None)
    before = tr.roll(x, 1, 0)
    differs = tr.reduce(x != before, "or", tuple(range(1, x.ndim))) if by_rows else x != before
    if equal_nan and not by_rows:
        differs = differs & (before == before)
    return x, differs | (tr.iota(differs.partition, 0) == 0), order


@tr.operation("is_first", "order")
def _inverse(is_first: Tracer, order: Tracer) -> Tracer:
    return tr.scatter(order, order, cumsum(is_first) - 1, 0)


@or_on_host
def unique(
    ar: Operand,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    x = asarray(ar)
    by_rows = axis is not None and x.ndim > 1
    if by_rows and (one_axis(axis or 0, x.ndim) or not x.size):
        raise NotBuiltError("an axis other than 0, or an empty array")
    ordered, is_first, order = _runs(x, by_rows, equal_nan, return_index or return_inverse)
    results = [tr.compress(ordered, is_first)]
    if return_index:
        results.append(tr.compress(order, is_first))
    if return_inverse:
        inverse = _inverse(is_first, order)
        results.append(inverse if by_rows else reshape(inverse, x.shape))
    if return_counts:
        results.append(_run_lengths(tr.flatnonzero(is_first), len(is_first)))
    return results[0] if len(results) == 1 else tuple(results)


@tr.operation("starts", "total")
def _run_lengths(starts: Tracer, total: Tracer) -> Tracer:
    is_last = tr.iota(starts.partition, 0) == len(starts) - 1
    return tr.where(is_last, total, tr.roll(starts, -1, 0)) - starts


class UniqueAllResult(NamedTuple):
    values: ndarray
    indices: ndarray
    inverse_indices: ndarray
    counts: ndarray


class UniqueCountsResult(NamedTuple):
    values: ndarray
    counts: ndarray


class UniqueInverseResult(NamedTuple):
    values: ndarray
    inverse_indices: ndarray


def unique_all(x: Operand, /) -> UniqueAllResult:
    return UniqueAllResult(*unique(x, True, True, True, equal_nan=False))


def unique_counts(x: Operand, /) -> UniqueCountsResult:
    return UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


def unique_inverse(x: Operand, /) -> UniqueInverseResult:
    return UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


def unique_values(x: Operand, /) -> ndarray:
    return unique(x, equal_nan=False)


def union1d(ar1: Operand, ar2: Operand) -> ndarray:
    return unique(append(ar1, ar2))


def intersect1d(ar1: Operand, ar2: Operand, assume_unique: bool = False) -> ndarray:
    values = unique(append(ar1, ravel(ar2)[:0]))  # in the dtype of both
    return tr.compress(values, isin(values, ar2))


def setdiff1d(ar1: Operand, ar2: Operand, assume_unique: bool = False) -> ndarray:
    values = ravel(ar1) if assume_unique else unique(ar1)
    return tr.compress(values, isin(values, ar2, invert=True))
