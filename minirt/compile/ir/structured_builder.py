"""The builder's reductions, windows, indexing, sorting and products."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from minirt.compile.ir.array_builder import ArrayBuilder, common_shape
from minirt.compile.ir.index_maps import Windows
from minirt.compile.ir.scopes import Body, as_shape
from minirt.compile.ir.values import Length, Region, Shape, Type, Value

Combiner: TypeAlias = Body | str
"""A function of scalars: all the left operands, then all the right. Or an elementwise name."""
Axes: TypeAlias = Sequence[int]


class Geometry(NamedTuple):
    """How a window slides over an array, with an item for each axis along which it does."""

    strides: tuple[int, ...]
    padding: tuple[tuple[int, int], ...]
    input_dilations: tuple[int, ...]
    kernel_dilations: tuple[int, ...]


def _ints(items: Iterable[int]) -> tuple[int, ...]:
    return tuple(map(int, items))


class StructuredBuilder(ArrayBuilder):
    def combiner(self, operands: Sequence[Value], body: Combiner) -> Region:
        build = (lambda x, y: self.elementwise(body, x, y)) if isinstance(body, str) else body
        return self.region([Type(x.dtype) for x in operands] * 2, build, isolated=True)

    def reduce(
        self,
        operands: Sequence[Value],
        inits: Sequence[Value],
        axes: Axes,
        body: Combiner,
        in_order: bool = False,
    ) -> tuple[Value, ...]:
        """Fold `axes` away, using the scalars `inits` any number of times. Elements come in any
        order, unless the body is only associative and asks for them `in_order`."""
        axes = _ints(sorted(axes))
        lengths = common_shape(x.shape for x in operands)
        shape = tuple(n for axis, n in enumerate(lengths) if axis not in axes)
        types = [Type(x.dtype, shape) for x in operands]
        region = self.combiner(operands, body)
        attrs = {"axes": axes} | ({"in_order": True} if in_order else {})
        return self.emit("reduce", [*operands, *inits], types, attrs, [region])

    def cumulative(
        self,
        operands: Sequence[Value],
        axis: int,
        body: Combiner,
        *,
        reverse: bool = False,
        widens: bool = True,
    ) -> tuple[Value, ...]:
        """The inclusive scan: each element is `body(previous result, element)`. Unless it
        `widens`, floats are rounded to their own dtype at each step, as in NumPy."""
        attrs = {"axis": axis, "reverse": reverse} | ({} if widens else {"widens": False})
        region = self.combiner(operands, body)
        return self.emit("cumulative", operands, [x.type for x in operands], attrs, [region])

    def select_and_scatter(
        self,
        x: Value,
        source: Value,
        init: Value,
        select: Body,
        scatter: Combiner,
        window: Axes,
        geometry: Geometry,
    ) -> Value:
        attrs = {"window": _ints(window), "strides": geometry.strides, "padding": geometry.padding}
        regions = [self.combiner([x], select), self.combiner([source], scatter)]
        types = [Type(source.dtype, x.shape)]
        return self.emit("select_and_scatter", [x, source, init], types, attrs, regions)[0]

    def gather(self, x: Value, indices: Value, shape: Iterable[Length], windows: Windows) -> Value:
        """StableHLO's gather, given its result's shape. Each start is moved so that it fits."""
        return self._one("gather", [x, indices], x.dtype, as_shape(shape), **windows._asdict())

    def take(self, x: Value, indices: Value, axis: int) -> Value:
        """`np.take(x, indices, axis, mode="clip")`, as a gather."""
        shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
        dims = (*range(axis), *range(axis + indices.ndim, len(shape)))
        return self.gather(x, indices, shape, Windows(dims, (axis,), (axis,), indices.ndim))

    def scatter(
        self,
        operands: Sequence[Value],
        indices: Value,
        updates: Sequence[Value],
        body: Combiner,
        *,
        update_window_dims: Axes,
        inserted_window_dims: Axes,
        scatter_dims_to_operand_dims: Axes,
        index_vector_dim: int,
        input_batching_dims: Axes = (),
        scatter_indices_batching_dims: Axes = (),
    ) -> tuple[Value, ...]:
        """StableHLO's scatter, with `body(old, update)`. Updates apply in their row-major order,
        and a window that does not fit is skipped."""
        axes = update_window_dims, inserted_window_dims, scatter_dims_to_operand_dims
        batching = input_batching_dims, scatter_indices_batching_dims
        attrs = Windows.of(axes, index_vector_dim, batching)._asdict()
        types = [x.type for x in operands]
        region = self.combiner(operands, body)
        return self.emit("scatter", [*operands, indices, *updates], types, attrs, [region])

    def sort(
        self,
        operands: Sequence[Value],
        axis: int,
        comparator: Body | None = None,
        *,
        num_keys: int = 1,
        stable: bool = True,
    ) -> tuple[Value, ...]:
        """Sort together. `comparator(x0, y0, x1, y1, ...)` says whether x goes before y. Without
        it, the first `num_keys` operands ascend in NumPy's order: NaNs last, and -0 equal to 0."""
        pairs = [Type(x.dtype) for x in operands for _ in range(2)]
        regions = [self.region(pairs, comparator, isolated=True)] if comparator else []
        attrs = {"axis": axis, "num_keys": num_keys, "stable": stable}
        return self.emit("sort", operands, [x.type for x in operands], attrs, regions)

    def merge(
        self, operands: Sequence[Value], axis: int, comparator: Body, runs: int
    ) -> tuple[Value, ...]:
        """A stable `sort` of lines that are promised to consist of at most `runs` sorted runs."""
        region = self.region(
            [Type(x.dtype) for x in operands for _ in "xy"], comparator, isolated=True
        )
        attrs = {"axis": axis, "num_keys": 1, "stable": True, "runs": runs}
        return self.emit("sort", operands, [x.type for x in operands], attrs, [region])

    def dot_general(
        self,
        x: Value,
        y: Value,
        contracting: tuple[Axes, Axes],
        batch: tuple[Axes, Axes] = ((), ()),
        dtype: DTypeLike | None = None,
    ) -> Value:
        """The result has the batch axes, then the free axes of `x`, then those of `y`. The
        operands are first converted to `dtype`, which defaults to that of `x`."""
        dtype = x.dtype if dtype is None else np.dtype(dtype)
        operands = [self.convert(x, dtype), self.convert(y, dtype)]
        shape = [x.shape[axis] for axis in batch[0]]
        for z, summed, shared in zip(operands, contracting, batch, strict=True):
            shape += (n for axis, n in enumerate(z.shape) if axis not in (*summed, *shared))
        attrs = {"contracting": tuple(map(_ints, contracting)), "batch": tuple(map(_ints, batch))}
        return self._one("dot_general", operands, dtype, tuple(shape), **attrs)

    def convolution(
        self, x: Value, kernel: Value, shape: Shape, geometry: Geometry, groups: Axes = (1, 1)
    ) -> Value:
        """StableHLO's convolution in one layout: `x` and the result are (batch, *space, feature),
        and `kernel` is (*space, input feature, output feature). Transpose to and from others.
        `shape` is the result's, and `groups` counts those of the features and of the batch."""
        attrs = geometry._asdict() | {"feature_groups": groups[0], "batch_groups": groups[1]}
        return self._one("convolution", [x, kernel], x.dtype, shape, **attrs)

    def fft(self, x: Value, kind: str, lengths: Iterable[Length]) -> Value:
        """FFT, IFFT, RFFT or IRFFT over the last axes. `lengths` are those of the full signal."""
        lengths = as_shape(lengths)
        dtype = x.dtype
        shape: Shape = x.shape
        if kind == "RFFT":
            dtype = np.dtype(f"c{2 * dtype.itemsize}")
            half = self.size_add(self.size_div(lengths[-1], 2), 1)
            shape = (*shape[:-1], 0 if lengths[-1] == 0 else half)
        elif kind == "IRFFT":
            dtype, shape = np.dtype(f"f{dtype.itemsize // 2}"), (*shape[:-1], lengths[-1])
        return self._one("fft", [x], dtype, shape, kind=kind, lengths=lengths)
