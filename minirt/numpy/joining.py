"""Joining, splitting and padding."""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.errors import InvalidArgumentError
from minirt.numpy import reductions
from minirt.numpy.arguments import DType, Out, ShapeLike, kind_of, one_axis, with_out
from minirt.numpy.fallback import NotBuiltError, or_on_host
from minirt.numpy.shapes import atleast_3d, expand_dims, ravel, with_rank
from minirt.sharding.tiling import split_evenly
from minirt.tracing import Tracer

__all__ = [
    "append", "array_split", "column_stack", "concat", "concatenate", "dstack", "hsplit", "hstack",
    "pad", "split", "stack", "unstack", "vsplit", "vstack",
]  # fmt: skip


@with_out
@tr.operation("*arrays")
def concatenate(
    arrays: Sequence[Tracer], /, axis: int | None = 0, out: Out = None, *, dtype: DType = None
) -> Tracer:
    if not arrays:
        raise InvalidArgumentError("There are no arrays to join. Give at least one.")
    if axis is None:
        arrays, axis = [ravel(x) for x in arrays], 0
    if not all(x.ndim for x in arrays):
        raise InvalidArgumentError("0-d arrays have no axis to be joined along. Use stack.")
    axis = one_axis(axis, arrays[0].ndim)
    if len({(x.ndim, *x.shape[:axis], *x.shape[axis + 1 :]) for x in arrays}) > 1:
        shapes = [x.shape for x in arrays]
        raise InvalidArgumentError(f"To be joined, {shapes} may differ only along axis {axis}.")
    return tr.concatenate(
        [tr.convert(x, x.dtype if dtype is None else dtype) for x in arrays], axis
    )


concat = concatenate


@with_out
@tr.operation("*arrays")
def stack(
    arrays: Sequence[Tracer], /, axis: int = 0, out: Out = None, *, dtype: DType = None
) -> Tracer:
    if len(shapes := {x.shape for x in arrays}) > 1:
        raise InvalidArgumentError(f"Stacked arrays need one shape, but have {sorted(shapes)}.")
    return concatenate([expand_dims(x, axis) for x in arrays], axis, dtype=dtype)


@tr.operation("*tup")
def vstack(tup: Sequence[Tracer], *, dtype: DType = None) -> Tracer:
    return concatenate([with_rank(x, 2) for x in tup], 0, dtype=dtype)


@tr.operation("*tup")
def hstack(tup: Sequence[Tracer], *, dtype: DType = None) -> Tracer:
    axis = int(any(x.ndim > 1 for x in tup))
    return concatenate([with_rank(x, 1) for x in tup], axis, dtype=dtype)


@tr.operation("*tup")
def dstack(tup: Sequence[Tracer]) -> Tracer:
    return concatenate([atleast_3d(x) for x in tup], 2)


@tr.operation("*tup")
def column_stack(tup: Sequence[Tracer]) -> Tracer:
    return concatenate([x if x.ndim > 1 else tr.reshape(x, (x.size, 1)) for x in tup], 1)


@tr.operation("arr", "values")
def append(arr: Tracer, values: Tracer, axis: int | None = None) -> Tracer:
    return concatenate([arr, values], axis)


def unstack(x: Tracer, /, *, axis: int = 0) -> tuple[Tracer, ...]:
    axis = one_axis(axis, x.ndim)
    return tuple(x[(slice(None),) * axis + (index,)] for index in range(x.shape[axis]))


@tr.operation("ary")
def array_split(ary: Tracer, indices_or_sections: ShapeLike, axis: int = 0) -> list[Tracer]:
    axis = one_axis(axis, ary.ndim)
    if np.ndim(indices_or_sections):
        stops = list(map(operator.index, indices_or_sections))  # type: ignore[arg-type]
    elif (count := operator.index(indices_or_sections)) > 0:  # type: ignore[arg-type]
        stops = list(itertools.accumulate(split_evenly(ary.shape[axis], [count])[:-1]))
    else:
        raise InvalidArgumentError(f"An array cannot be split into {count} parts.")
    return [tr.slice_axis(ary, axis, *ends) for ends in itertools.pairwise([0, *stops, None])]


@tr.operation("ary")
def split(ary: Tracer, indices_or_sections: ShapeLike, axis: int = 0) -> list[Tracer]:
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and ary.shape[axis] % len(parts):
        raise InvalidArgumentError(
            f"A length of {ary.shape[axis]} has no {len(parts)} equal parts. Use array_split."
        )
    return parts


@tr.operation("ary")
def vsplit(ary: Tracer, indices_or_sections: ShapeLike) -> list[Tracer]:
    return split(ary, indices_or_sections, 0)


@tr.operation("ary")
def hsplit(ary: Tracer, indices_or_sections: ShapeLike) -> list[Tracer]:
    return split(ary, indices_or_sections, int(ary.ndim > 1))


_STATISTICS = {"maximum": reductions.max, "minimum": reductions.min, "mean": reductions.mean}


@or_on_host
@tr.operation("array", "constant_values")
def pad(
    array: Tracer, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Tracer:
    if isinstance(pad_width, dict):
        given = {one_axis(axis, array.ndim): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(given.get(axis, 0), 2) for axis in range(array.ndim)]
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        raise InvalidArgumentError(f"pad_width is {pad_width}. Give integers of at least 0.")
    pairs = [(before, after) for before, after in widths.tolist()]
    if mode in ("constant", "empty"):
        return _pad_with_constants(array, pairs, tr.convert(tr.lift(constant_values), array.dtype))
    if mode not in ("edge", "wrap", "reflect", "symmetric", *_STATISTICS):
        raise NotBuiltError(f"mode={mode!r}")
    for axis, (before, after) in enumerate(pairs):
        n = array.shape[axis]
        if (before or after) and not n:
            raise InvalidArgumentError(f"Axis {axis} is empty, so only constants can pad it.")
        parts = [_border(array, axis, mode, -before, 0)] if before else []
        parts += [array, _border(array, axis, mode, n, n + after)] if after else [array]
        array = tr.concatenate(parts, axis)
    return array


def _pad_with_constants(x: Tracer, pairs: list[tuple[int, int]], values: Tracer) -> Tracer:
    if not values.ndim:
        return tr.pad(x, pairs, values)
    values = tr.broadcast_to(values, (x.ndim, 2))
    for axis, (before, after) in enumerate(pairs):
        for side, pair in enumerate([(before, 0), (0, after)]):
            alone = [pair if dim == axis else (0, 0) for dim in range(x.ndim)]
            x = tr.pad(x, alone, values[axis, side])
    return x


def _border(x: Tracer, axis: int, mode: str, start: int, stop: int) -> Tracer:
    """What `mode` puts at the positions from `start` to `stop`, which lie beyond one end."""
    n, shape = x.shape[axis], (*x.shape[:axis], stop - start, *x.shape[axis + 1 :])
    if mode in _STATISTICS:
        line = _STATISTICS[mode](x, axis, keepdims=True)
        is_rounded = kind_of(x.dtype) in "iu" and mode == "mean"
        line = tr.elementwise(np.rint, line) if is_rounded else line
        return tr.broadcast_to(tr.convert(line, x.dtype), shape)
    if mode == "edge" or n == 1:
        at = 0 if start < 0 else n - 1
        return tr.broadcast_to(tr.slice_axis(x, axis, at, at + 1), shape)
    period = {"wrap": n, "symmetric": 2 * n, "reflect": 2 * n - 2}[mode]
    sources = np.arange(start, stop) % period
    sources = np.where(sources < n, sources, period - sources - (mode == "symmetric"))
    low, high = int(sources.min()), int(sources.max()) + 1
    if not set(np.diff(sources).tolist()) <= {1 if mode == "wrap" else -1}:
        return tr.take(x, sources, axis, "clip")
    edge = tr.slice_axis(x, axis, low, high)
    return edge if mode == "wrap" else tr.flip(edge, axis)
