"""Sorting, searching in sorted arrays, and sets."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.errors import InvalidArgumentError
from minirt.numpy.arguments import Operand, ShapeLike, choice, integers, one_axis
from minirt.numpy.conversion import asarray
from minirt.numpy.dispatch import public
from minirt.numpy.fallback import NotBuiltError
from minirt.numpy.joining import append
from minirt.numpy.ranks import is_long_vector, partitioned
from minirt.numpy.reductions import cumsum
from minirt.numpy.sample_sort import search_vector, sort_vectors
from minirt.numpy.shapes import along, moveaxis, ravel, reshape
from minirt.tracing import Tracer
from minirt.tracing.trace import current_trace

__all__ = [
    "argpartition", "argsort", "digitize", "intersect1d", "isin", "lexsort", "partition",
    "searchsorted", "setdiff1d", "sort", "union1d", "unique", "unique_all", "unique_counts",
    "unique_inverse", "unique_values",
]  # fmt: skip


def sort_together(
    operands: Sequence[Tracer], axis: int, stable: bool, first: int = 0
) -> tuple[Tracer, ...]:
    """Sort arrays of one shape along `axis` by the first. They keep its block lengths.

    The results start with operand `first`.
    """
    key = operands[0]
    if not key.size:
        return tuple(operands[first:])
    if key.partition.is_sharded(axis) and key.size == key.shape[axis]:
        results = sort_vectors(
            *(tr.reshape(x, (x.size,)) for x in operands), stable=stable, first=first
        )
        return tuple(tr.reshard(tr.reshape(x, key.shape), key.partition) for x in results)
    lines = tr.unshard_axis(key, axis)
    blocks = [tr.reshard(x, lines.partition).value for x in (lines, *operands[1:])]
    ordered = current_trace().builder.sort(blocks, axis, stable=stable)
    return tuple(tr.reshard(Tracer(x, lines.partition), key.partition) for x in ordered[first:])


@tr.operation("x", "ranks")
def select_ranks(x: Tracer, ranks: Tracer, axis: int) -> Tracer:
    """`x` with the elements of a vector of ranks where `sort` would put them along `axis`."""
    from minirt.compile.library.sort import select  # The compiler is slow to import.

    if not x.size or (x.partition.is_sharded(axis) and x.size == x.shape[axis]):
        return sort_together([x], axis, False)[0]
    lines, ranks = moveaxis(tr.unshard_axis(x, axis), axis, -1), tr.replicate(ranks)
    parted = Tracer(select(current_trace().builder, lines.value, ranks.value), lines.partition)
    return tr.reshard(moveaxis(parted, -1, axis), x.partition)


@public("x")
def sort(
    x: Tracer,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool | None = None,
) -> Tracer:
    """A sorted copy, with NaNs last and the sharding of `x`.

    A sharded vector has a sample sort. Any other array moves its sharding to another axis and back.
    """
    choice("kind", kind, (None, "quicksort", "heapsort", "mergesort", "stable"))
    x, axis = along(x, axis)
    stable = bool(stable) or kind in ("stable", "mergesort")
    if descending:
        return tr.flip(sort(tr.flip(x, axis) if stable else x, axis, stable=stable), axis)
    return sort_together([x], axis, stable)[0]


@public("x")
def argsort(
    x: Tracer,
    /,
    axis: int | None = -1,
    kind: str | None = None,
    *,
    descending: bool = False,
    stable: bool | None = None,
) -> Tracer:
    """The indices that sort `x`, found as `sort` does. It is always stable, so that the result does
    not depend on the sharding."""
    x, axis = along(x, axis if x.ndim else None)
    operands = [x, tr.iota(x.partition, axis)]
    if descending:
        return tr.flip(sort_together([tr.flip(y, axis) for y in operands], axis, True, 1)[0], axis)
    return sort_together(operands, axis, True, 1)[0]


@tr.operation("x", "ranks")
def _partitioned(x: Tracer, ranks: Tracer, gives_order: bool) -> Tracer:
    return partitioned(x, ranks, *[tr.iota(x.partition, 0)] * gives_order)[-1]


def _partition(a: Operand, kth: ShapeLike, axis: int | None, gives_order: bool) -> Array:
    x, axis = along(asarray(a), axis if np.ndim(a) else None)
    n, wanted = x.shape[axis], np.asarray(kth)
    if wanted.dtype.kind == "b":
        raise InvalidArgumentError("kth holds bools. Give the places of elements.")
    ranks = [k + n * (k < 0) for k in integers(kth)]
    if x.size and not all(0 <= k < n for k in ranks):
        raise InvalidArgumentError(f"kth is {kth}, which is out of bounds for a length of {n}.")
    is_local = not gives_order and len(x.sharding.device_set) == 1
    if is_long_vector(x) and not is_local and ranks and max(ranks) - min(ranks) <= n // 64:
        return _partitioned(x, np.array([min(ranks), max(ranks)]), gives_order)
    return argsort(x, axis) if gives_order else select_ranks(x, np.array(ranks, np.int64), axis)


@public()
def partition(a: Operand, kth: ShapeLike, axis: int | None = -1) -> Array:
    """A copy in which element `kth` is where a sort would put it, with no greater one before it and
    no smaller one after. The order of the others may differ from NumPy's."""
    return _partition(a, kth, axis, False)


@public()
def argpartition(a: Operand, kth: ShapeLike, axis: int | None = -1) -> Array:
    """The indices that `partition` the array. Their order may differ from NumPy's."""
    return _partition(a, kth, axis, True)


@public("*keys")
def lexsort(keys: Sequence[Tracer], axis: int = -1) -> Tracer:
    """The indices that sort by the last key, then by the one before it, and so on."""
    if not keys[0].ndim:
        return tr.convert(0, np.int64)
    axis = one_axis(axis, keys[0].ndim)
    order = argsort(keys[0], axis)
    for key in keys[1:]:
        order = sort_together([tr.take_along_axis(key, order, axis), order], axis, True, 1)[0]
    return order


@public("x1", "x2", "sorter")
def searchsorted(x1: Tracer, x2: Tracer, /, side: str = "left", sorter: Operand = None) -> Tracer:
    """Where each of `x2` would go in the sorted vector `x1`, sharded as `x2` is.

    Devices add their counts. If both are sharded, the blocks of `x1` go round a ring.
    """
    choice("side", side, ("left", "right"))
    if x1.ndim != 1:
        raise InvalidArgumentError(f"searchsorted searches a vector, not shape {x1.shape}.")
    x1 = x1 if sorter is None else tr.take(x1, sorter, 0)
    dtype = tr.result_type(x1.dtype, x2.dtype)
    return search_vector(tr.convert(x1, dtype), tr.convert(x2, dtype), side)


@public("x", "bins")
def digitize(x: Tracer, bins: Tracer, right: bool = False) -> Tracer:
    """The index of the bin that each element falls in. `bins` rise or fall, and are gathered."""
    bins, side = tr.replicate(bins), "left" if right else "right"
    if len(bins) < 2:
        return searchsorted(bins, x, side)
    falls = bins[0] > bins[-1]
    bins = tr.where(falls, tr.flip(bins, 0), bins)
    tr.check(bins[:-1] <= bins[1:], InvalidArgumentError, "bins must rise or fall throughout.")
    found = searchsorted(bins, x, side)
    return tr.where(falls, len(bins) - found, found)


@public("element", "test_elements")
def isin(
    element: Tracer, test_elements: Tracer, assume_unique: bool = False, invert: bool = False
) -> Tracer:
    """Whether each element is among `test_elements`, which are sorted and then searched."""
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


@public()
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
    """The distinct elements, sorted, and on request their first indices, the inverse and their
    counts.

    Each device keeps its part of a sample sort. The length depends on the data, so `jit` cannot
    trace it.
    """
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
    values: Array
    indices: Array
    inverse_indices: Array
    counts: Array


class UniqueCountsResult(NamedTuple):
    values: Array
    counts: Array


class UniqueInverseResult(NamedTuple):
    values: Array
    inverse_indices: Array


@public()
def unique_all(x: Operand, /) -> UniqueAllResult:
    """`unique` with first indices, inverse and counts. No NaN equals another."""
    return UniqueAllResult(*unique(x, True, True, True, equal_nan=False))


@public()
def unique_counts(x: Operand, /) -> UniqueCountsResult:
    """`unique` with counts. No NaN equals another."""
    return UniqueCountsResult(*unique(x, return_counts=True, equal_nan=False))


@public()
def unique_inverse(x: Operand, /) -> UniqueInverseResult:
    """`unique` with the indices that rebuild `x`. No NaN equals another."""
    return UniqueInverseResult(*unique(x, return_inverse=True, equal_nan=False))


@public()
def unique_values(x: Operand, /) -> Array:
    """`unique`, but no NaN equals another. Unlike NumPy's, the result is sorted."""
    return unique(x, equal_nan=False)


@public()
def union1d(ar1: Operand, ar2: Operand) -> Array:
    """The distinct elements of either array, sorted as by `unique`."""
    return unique(append(ar1, ar2))


@public()
def intersect1d(ar1: Operand, ar2: Operand, assume_unique: bool = False) -> Array:
    """The distinct elements that both arrays hold, sorted as by `unique`."""
    values = unique(append(ar1, ravel(ar2)[:0]))  # in the dtype of both
    return tr.compress(values, isin(values, ar2))


@public()
def setdiff1d(ar1: Operand, ar2: Operand, assume_unique: bool = False) -> Array:
    """The distinct elements of `ar1` that are not in `ar2`, sorted as by `unique`."""
    values = ravel(ar1) if assume_unique else unique(ar1)
    return tr.compress(values, isin(values, ar2, invert=True))
