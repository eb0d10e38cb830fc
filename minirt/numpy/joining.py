"""Joining, splitting and padding."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.compile import ir
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.numpy import reductions
from minirt.numpy.arguments import Casting, DType, Out, ShapeLike, one_axis
from minirt.numpy.dispatch import public
from minirt.numpy.fallback import NotBuiltError
from minirt.numpy.shapes import atleast_3d, expand_dims, ravel, with_rank
from minirt.sharding.partition import Integers, split_evenly
from minirt.tracing import Tracer

__all__ = [
    "append", "array_split", "column_stack", "concat", "concatenate", "dstack", "hsplit", "hstack",
    "pad", "split", "stack", "unstack", "vsplit", "vstack",
]  # fmt: skip


@public("*arrays")
def concatenate(
    arrays: Sequence[Tracer],
    /,
    axis: int | None = 0,
    out: Out = None,
    *,
    dtype: DType = None,
    casting: Casting = "same_kind",
) -> Tracer:
    """The arrays joined along an axis that they have. Along a sharded one, the result is spread
    over the devices anew."""
    if not arrays:
        raise InvalidArgumentError("There are no arrays to join. Give at least one.")
    dtype = np.dtype(tr.result_type(*arrays) if dtype is None else dtype)
    if axis is None:
        arrays, axis = [ravel(tr.convert(x, dtype) if x.weak else x) for x in arrays], 0
    if not all(x.ndim for x in arrays):
        raise InvalidArgumentError("0-d arrays have no axis to be joined along. Use stack.")
    axis = one_axis(axis, arrays[0].ndim)
    for x in arrays:
        if not (x.weak or np.can_cast(x.dtype, dtype, casting) or ir.is_bfloat16(x.dtype)):
            raise ArgumentTypeError(f"{x.dtype} to {dtype} is no {casting!r} cast. Use astype.")
    return tr.concatenate([tr.convert(x, dtype) for x in arrays], axis)


concat = concatenate


@public("*arrays")
def stack(
    arrays: Sequence[Tracer], /, axis: int = 0, out: Out = None, *, dtype: DType = None
) -> Tracer:
    """Arrays of one shape, joined along a new axis, which is not sharded."""
    if len(shapes := {x.shape for x in arrays}) > 1:
        raise InvalidArgumentError(f"Stacked arrays need one shape, but have {sorted(shapes)}.")
    return concatenate([expand_dims(x, axis) for x in arrays], axis, dtype=dtype)


@public("*tup")
def vstack(tup: Sequence[Tracer], *, dtype: DType = None) -> Tracer:
    """`concatenate` along the first axis, with vectors as rows."""
    return concatenate([with_rank(x, 2) for x in tup], 0, dtype=dtype)


@public("*tup")
def hstack(tup: Sequence[Tracer], *, dtype: DType = None) -> Tracer:
    """`concatenate` along the second axis, or of vectors along their only one."""
    axis = int(any(x.ndim > 1 for x in tup))
    return concatenate([with_rank(x, 1) for x in tup], axis, dtype=dtype)


@public("*tup")
def dstack(tup: Sequence[Tracer]) -> Tracer:
    """`concatenate` along the third axis, after `atleast_3d`."""
    return concatenate([atleast_3d(x) for x in tup], 2)


@public("*tup")
def column_stack(tup: Sequence[Tracer]) -> Tracer:
    """`concatenate` along the second axis, with vectors as columns."""
    return concatenate([x if x.ndim > 1 else tr.reshape(x, (x.size, 1)) for x in tup], 1)


@public("arr", "values")
def append(arr: Tracer, values: Tracer, axis: int | None = None) -> Tracer:
    """`concatenate` of two arrays, which are flattened if there is no `axis`."""
    return concatenate([arr, values], axis)


@public()
def unstack(x: Tracer, /, *, axis: int = 0) -> tuple[Tracer, ...]:
    """The slices of `x` along `axis`, each without that axis."""
    axis = one_axis(axis, x.ndim)
    return tuple(x[(slice(None),) * axis + (index,)] for index in range(x.shape[axis]))


@public("ary")
def array_split(ary: Tracer, indices_or_sections: ShapeLike, axis: int = 0) -> list[Tracer]:
    """Slices along `axis`: between the given indices, or a given number of nearly equal ones."""
    axis = one_axis(axis, ary.ndim)
    if np.ndim(indices_or_sections):
        stops = list(map(operator.index, indices_or_sections))  # type: ignore[arg-type]
    elif (count := operator.index(indices_or_sections)) > 0:  # type: ignore[arg-type]
        stops = list(itertools.accumulate(split_evenly(ary.shape[axis], [count])[:-1]))
    else:
        raise InvalidArgumentError(f"An array cannot be split into {count} parts.")
    return [tr.slice_axis(ary, axis, *ends) for ends in itertools.pairwise([0, *stops, None])]


@public("ary")
def split(ary: Tracer, indices_or_sections: ShapeLike, axis: int = 0) -> list[Tracer]:
    """As `array_split`, but a number of parts must divide the length."""
    parts = array_split(ary, indices_or_sections, axis)
    if not np.ndim(indices_or_sections) and ary.shape[axis] % len(parts):
        raise InvalidArgumentError(
            f"A length of {ary.shape[axis]} has no {len(parts)} equal parts. Use array_split."
        )
    return parts


@public("ary")
def vsplit(ary: Tracer, indices_or_sections: ShapeLike) -> list[Tracer]:
    """`split` along the first axis."""
    one_axis(1, ary.ndim)  # A vector has no rows.
    return split(ary, indices_or_sections, 0)


@public("ary")
def hsplit(ary: Tracer, indices_or_sections: ShapeLike) -> list[Tracer]:
    """`split` along the second axis, or a vector's only one."""
    return split(ary, indices_or_sections, int(ary.ndim > 1))


_STATISTICS = {"maximum": reductions.max, "minimum": reductions.min, "mean": reductions.mean}


@public("array", "constant_values")
def pad(
    array: Tracer, pad_width: Any, mode: str = "constant", *, constant_values: Any = 0
) -> Tracer:
    """`array` with borders of `pad_width`. Along a sharded axis, only edges of blocks move. The
    modes `linear_ramp` and `median`, and functions, run in NumPy."""
    if isinstance(pad_width, dict):
        given = {one_axis(axis, array.ndim): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(given.get(axis, 0), 2) for axis in range(array.ndim)]
    widths = np.broadcast_to(pad_width, (array.ndim, 2))
    if widths.dtype.kind not in "iu" or (widths < 0).any():
        error = InvalidArgumentError if widths.dtype.kind == "i" else ArgumentTypeError
        raise error(f"pad_width is {pad_width}. Give integers of at least 0.")
    pairs = [(before, after) for before, after in widths.tolist()]
    if mode in ("constant", "empty"):
        values = tr.lift(constant_values)
        if array.dtype.kind == "u" and values.dtype.kind == "i":
            values = tr.convert(values, values.dtype)  # Here NumPy lets -1 wrap around.
        return _pad_with_constants(array, pairs, tr.convert(values, array.dtype))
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
        is_rounded = ir.kind(x.dtype) in "iu" and mode == "mean"
        line = tr.elementwise(np.rint, line) if is_rounded else line
        return tr.broadcast_to(tr.convert(line, x.dtype), shape)
    if mode == "edge" or n == 1:
        at = 0 if start < 0 else n - 1
        return tr.broadcast_to(tr.slice_axis(x, axis, at, at + 1), shape)
    sources = stand_ins(np.arange(start, stop), n, mode)
    low, high = int(sources.min()), int(sources.max()) + 1
    if not set(np.diff(sources).tolist()) <= {1 if mode == "wrap" else -1}:
        return tr.take(x, sources, axis, "clip")
    edge = tr.slice_axis(x, axis, low, high)
    return edge if mode == "wrap" else tr.flip(edge, axis)


def stand_ins(places: Integers, n: int, mode: str) -> Integers:
    """The element of `n` that `pad`'s `mode` puts at each place, however far beyond the ends."""
    if mode in ("edge", "constant"):
        return places.clip(0, n - 1)
    if mode == "wrap":
        return places % n
    period = 2 * n if mode == "symmetric" else max(2 * n - 2, 1)
    return np.minimum(places % period, period - (mode == "symmetric") - places % period)
