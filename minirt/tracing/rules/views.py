"""Read and write the elements that NumPy's strides describe, by slices where that is possible."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from minirt.arrays.geometry import Geometry, dense_strides
from minirt.errors import UnimplementedError
from minirt.sharding.partition import Partition
from minirt.tracing.rules.alignment import sharded_as
from minirt.tracing.rules.elementwise import (
    convert,
    elementwise,
    full,
    imag,
    iota,
    make_complex,
    real,
)
from minirt.tracing.rules.gather_scatter import scatter_in_bounds, take_in_bounds
from minirt.tracing.rules.resharding import replicate
from minirt.tracing.rules.shapes import broadcast_to, expand_dims, reshape, squeeze, transpose
from minirt.tracing.rules.slicing import concatenate, flip, slice_ranges, update_ranges
from minirt.tracing.rules.windows import sliding_windows
from minirt.tracing.trace import Tracer, current_trace

Shape = tuple[int, ...]
Starts = Sequence[int | Tracer]
"""Along each dimension of a grid. Only for a replicated base may one be a traced number."""


class Run(NamedTuple):
    """Evenly spaced elements along one dimension of a grid."""

    dim: int
    length: int
    step: int

    @property
    def reach(self) -> int:
        return (self.length - 1) * self.step


@dataclasses.dataclass(frozen=True)
class Box:
    """A view as a slice of its base, once that is reshaped to `grid`."""

    grid: Shape
    runs: tuple[Run, ...]
    """Two along one dimension are overlapping windows."""
    dims: tuple[int, ...]
    """The view's dimensions that the runs become, in their order. A run may be split."""

    def starts(self, offset: int) -> list[int] | None:
        """For a view whose lowest element is at `offset`. None if it then leaves the grid."""
        starts = []
        for length in reversed(self.grid):
            offset, start = divmod(offset, length)
            starts.append(start)
        starts.reverse()
        ends = starts.copy()
        for run in self.runs:
            ends[run.dim] += run.reach
        return starts if not offset and all(map(int.__lt__, ends, self.grid)) else None

    @functools.cached_property
    def has_windows(self) -> bool:
        return len({run.dim for run in self.runs}) < len(self.runs)

    @functools.cached_property
    def unused(self) -> list[int]:
        return sorted({*range(len(self.grid))} - {run.dim for run in self.runs})

    def extents(self) -> tuple[list[int], list[int]]:
        """The slice's length and step along each dimension of the grid."""
        sizes, steps = [1] * len(self.grid), [1] * len(self.grid)
        for dim in {run.dim for run in self.runs}:
            first, *others = runs = [run for run in self.runs if run.dim == dim]
            sizes[dim] = 1 + sum(run.reach for run in runs) if others else first.length
            steps[dim] = 1 if others else first.step
        return sizes, steps


def _box(grid: Shape, lines: list[tuple[int, int]], dims: list[int]) -> Box:
    """`lines` are lengths and strides in elements, the widest stride first."""
    strides, runs = dense_strides(grid, 1), []
    for length, stride in lines:
        dim = next(
            (dim for dim, n in enumerate(grid) if n > 1 and stride % strides[dim] == 0),
            len(grid) - 1,
        )
        runs.append(Run(dim, length, stride // strides[dim]))
    return Box(grid, tuple(runs), tuple(dims))


def _with_unit_dims(box: Box, shape: Shape, strides: Shape) -> Box:
    """A slice of length 1 keeps its dimension, and with it its sharding."""
    pairs, dense = list(zip(box.runs, box.dims, strict=True)), dense_strides(box.grid, 1)
    for own in (dim for dim, n in enumerate(shape) if n == 1):
        free = {*range(len(dense))} - {run.dim for run, _ in pairs}
        if matches := sorted(dim for dim in free if dense[dim] == strides[own]):
            pairs.append((Run(matches[0], 1, 1), own))
    pairs.sort(key=lambda pair: pair[0].dim)
    return Box(box.grid, tuple(run for run, _ in pairs), tuple(dim for _, dim in pairs))


def _finer_grid(size: int, lines: list[tuple[int, int]]) -> Shape:
    grid = []
    for _, stride in lines:
        inner = math.gcd(size, stride)
        grid.append(size // inner)
        size = inner
    return (*grid, size) if size > 1 or not grid else tuple(grid)


@functools.lru_cache(maxsize=4096)
def _boxes(base: Shape, shape: Shape, strides: Shape) -> list[Box]:
    """The ways that may serve for a view with these strides in elements, the cheapest first."""
    dims = [dim for dim, n in enumerate(shape) if n > 1 and strides[dim]]
    dims.sort(key=lambda dim: -abs(strides[dim]))
    lines = [(shape[dim], abs(strides[dim])) for dim in dims]
    merged: list[tuple[int, int]] = []
    for length, stride in lines:
        is_joined = bool(merged) and merged[-1][1] == length * stride
        merged.append((length * (merged.pop()[0] if is_joined else 1), stride))
    size, grid = math.prod(base), base or (1,)
    boxes = [
        _with_unit_dims(_box(grid, lines, dims), shape, strides),
        _box(_finer_grid(size, lines), lines, dims),
        _box(grid, merged, dims),
        _box(_finer_grid(size, merged), merged, dims),
    ]
    return sorted(boxes, key=lambda box: box.has_windows)


def find_box(base: Shape, view: Geometry) -> tuple[Box, list[int]] | None:
    """The view of a base of its own dtype as a slice, with its starts. None if it is no slice."""
    size = view.dtype.itemsize
    strides = tuple([stride // size for stride in view.strides])
    lowest = view.offset // size
    for length, stride in zip(view.shape, strides, strict=True):
        if stride < 0:
            lowest += (length - 1) * stride
    for box in _boxes(base, view.shape, strides):
        if (starts := box.starts(lowest)) is not None:
            return box, starts
    return None


def _lengths(starts: Starts) -> list[Any]:
    return [start.value if isinstance(start, Tracer) else start for start in starts]


def _ranges(box: Box, starts: Sequence[Any]) -> list[range]:
    columns = zip(starts, *box.extents(), strict=True)
    return [range(start, start + (n - 1) * step + 1, step) for start, n, step in columns]


def read_box(x: Tracer, view: Geometry, box: Box, starts: Starts) -> Tracer:
    x = reshape(x, box.grid)
    if any(isinstance(start, Tracer) for start in starts):
        sizes, steps = box.extents()
        block = current_trace().builder.slice(x.value, _lengths(starts), sizes, steps)
        x = Tracer(block, Partition.replicated(x.partition.mesh, sizes))
    else:
        x = slice_ranges(x, _ranges(box, starts))
    axes = [run.dim for run in box.runs]
    if box.has_windows:
        for index, run in enumerate(box.runs):
            if run.dim in axes[:index]:
                x, axes[index] = sliding_windows(x, run.dim, run.reach + 1), x.ndim
        picked = [range(n) for n in x.shape]
        for axis, run in zip(axes, box.runs, strict=True):
            picked[axis] = range(0, run.reach + 1, run.step)
        x = slice_ranges(x, picked)
    x = transpose(squeeze(x, box.unused), [*map(sorted(axes).index, axes)])
    x = reshape(x, [view.shape[dim] for dim in box.dims])
    for axis, dim in enumerate(box.dims):
        x = flip(x, axis) if view.strides[dim] < 0 else x
    x = transpose(x, np.argsort(box.dims).tolist())
    x = expand_dims(x, [dim for dim in range(len(view.shape)) if dim not in box.dims])
    return broadcast_to(x, view.shape)


def write_box(x: Tracer, view: Geometry, box: Box, starts: Starts, value: Tracer) -> Tracer:
    if value.ndim:
        value = expand_dims(value, range(len(view.shape) - value.ndim))
        others = [dim for dim in range(value.ndim) if dim not in box.dims]
        if any(value.shape[dim] > 1 for dim in others):  # With a stride of 0, the last write wins.
            last = [range(n - 1 if dim in others else 0, n) for dim, n in enumerate(value.shape)]
            value = slice_ranges(value, last)
        value = transpose(squeeze(value, others), [*map(sorted(box.dims).index, box.dims)])
        for axis, dim in enumerate(box.dims):
            value = flip(value, axis) if view.strides[dim] < 0 and value.shape[axis] > 1 else value
        if len(box.runs) < len(box.dims):
            value = broadcast_to(value, [view.shape[dim] for dim in box.dims])
            value = reshape(value, [run.length for run in box.runs])
        value = expand_dims(value, box.unused)
    grid = reshape(x, box.grid)
    if any(isinstance(start, Tracer) for start in starts):
        sizes, steps = box.extents()
        part = replicate(broadcast_to(value, sizes)).value
        block = current_trace().builder.update_slice(grid.value, part, _lengths(starts), steps)
        return _shaped_as(x, Tracer(block, grid.partition))
    return _shaped_as(x, update_ranges(grid, value, _ranges(box, starts)))


def _shaped_as(x: Tracer, result: Tracer) -> Tracer:
    return sharded_as(reshape(result, x.shape), x)


def _flat_indices(view: Geometry) -> Tracer:
    partition, size = Partition.replicated(current_trace().mesh, view.shape), view.dtype.itemsize
    indices = full(partition, view.offset // size, np.int64)
    for dim, stride in enumerate(view.strides):
        steps = elementwise(np.multiply, iota(partition, dim), stride // size)
        indices = elementwise(np.add, indices, steps)
    return indices


def _as_dtype(x: Tracer, dtype: np.dtype[Any]) -> Tracer:
    """The same bytes, in some shape."""
    if x.dtype == dtype:
        return x
    if x.dtype.kind == "c":
        parts = [expand_dims(part(x), [x.ndim]) for part in (real, imag)]
        return _as_dtype(concatenate(parts, x.ndim), dtype)
    if x.size * x.dtype.itemsize % dtype.itemsize:
        raise UnimplementedError(f"This view as {dtype} splits its base unevenly. View a copy.")
    if dtype.kind == "c":
        pairs = reshape(_as_dtype(x, np.finfo(dtype).dtype), (x.nbytes // dtype.itemsize, 2))
        return make_complex(
            *(slice_ranges(pairs, [range(len(pairs)), r]) for r in (range(1), range(1, 2)))
        )
    if x.dtype.kind == "b":
        return _as_dtype(convert(x, np.uint8), dtype)
    if dtype.kind == "b":
        return convert(_as_dtype(x, np.dtype(np.uint8)), dtype)
    b = current_trace().builder
    if pieces := x.dtype.itemsize // dtype.itemsize:
        added = [((), (pieces,))] if pieces > 1 else []
        partition = Partition.of_dims(x.partition.mesh, [*x.partition.dims, *added])
        return Tracer(b.bitcast_convert(x.value, dtype), partition)
    pieces = dtype.itemsize // x.dtype.itemsize
    x = replicate(reshape(x, (x.size // pieces, pieces)), [1])
    block = b.slice(x.value, [0, 0], [x.value.shape[0], pieces])
    return Tracer(b.bitcast_convert(block, dtype), x.partition.select([0]))


def _complex_part(x: Tracer, view: Geometry) -> tuple[bool, Geometry] | None:
    """If the view has only real or only imaginary parts: which, and its place among them."""
    size = x.dtype.itemsize
    if x.dtype.kind != "c" or view.dtype != np.finfo(x.dtype).dtype:
        return None
    if any(stride % size for stride in view.strides):
        return None
    strides, offset = tuple(stride // 2 for stride in view.strides), view.offset // size * size // 2
    return view.offset % size > 0, Geometry(view.shape, strides, view.dtype, offset)


def _check_aligned(view: Geometry) -> None:
    if any(step % view.dtype.itemsize for step in (*view.strides, view.offset)):
        raise UnimplementedError(f"This view's {view.dtype} elements are not aligned. View a copy.")


def read_view(x: Tracer, view: Geometry) -> Tracer:
    """The view's elements, of the base `x`."""
    if 0 in view.shape:
        return full(Partition.replicated(x.partition.mesh, view.shape), 0, view.dtype)
    if part := _complex_part(x, view):
        return read_view(imag(x) if part[0] else real(x), part[1])
    _check_aligned(view)
    x = _as_dtype(x, view.dtype)
    if found := find_box(x.shape, view):
        return read_box(x, view, *found)
    return take_in_bounds(reshape(x, (x.size,)), _flat_indices(view), 0)


def write_view(x: Tracer, view: Geometry, value: Tracer) -> Tracer:
    """The base `x` with `value`, which has the view's dtype and is broadcast, in the view."""
    if 0 in view.shape:
        return x
    if part := _complex_part(x, view):
        parts = [real(x), imag(x)]
        parts[part[0]] = write_view(parts[part[0]], part[1], value)
        return _shaped_as(x, make_complex(*parts))
    _check_aligned(view)
    if x.dtype != view.dtype:
        return _shaped_as(x, _as_dtype(write_view(_as_dtype(x, view.dtype), view, value), x.dtype))
    if (found := find_box(x.shape, view)) and not found[0].has_windows:
        return write_box(x, view, *found, value)
    flat = reshape(x, (x.size,))
    return _shaped_as(x, scatter_in_bounds(flat, _flat_indices(view), value, 0, "set"))
