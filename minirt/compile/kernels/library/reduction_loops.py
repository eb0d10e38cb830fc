"""The code of a reduction over any axes of a strided array, which it reads once and in place."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.np.numpy_support import as_dtype

from minirt.compile.kernels.arguments import Argument
from minirt.compile.kernels.library import loops
from minirt.compile.kernels.library.emitted import CallSite, Emitted
from minirt.compile.kernels.library.loops import INDEX, Strided, equal
from minirt.compile.kernels.library.pairwise_sum import DOUBLE, Term, row_sum
from minirt.compile.kernels.views import array_at


class Reduction:
    """Makes *accumulators*: arrays of the input's shape, with stride 0 along the reduced axes."""

    def __init__(self, code: CallSite, array: Argument, axes: Sequence[Argument] | None) -> None:
        self.code, self.builder = code, code.builder
        self.input = Strided.of(code, array.kind, code.value(array))
        self._is_total = axes is None or len(axes) == array.kind.ndim
        self._reduced = self._reduced_dimensions(axes)
        pairs = list(zip(self._reduced, self.input.shape, strict=True))
        self._kept_shape = [self.builder.select(reduced, INDEX(1), n) for reduced, n in pairs]
        self.count = loops.product(self.builder, [self.builder.select(*p, INDEX(1)) for p in pairs])
        """How many elements go into each result."""
        self._size = INDEX(1) if self._is_total else loops.product(self.builder, self._kept_shape)
        self._temporaries: list[tuple[types.Array, ir.Value]] = []

    def _reduced_dimensions(self, axes: Sequence[Argument] | None) -> list[ir.Value]:
        builder, ndim = self.builder, len(self.input.shape)
        reduced = [ir.IntType(1)(axes is None)] * ndim
        for argument in axes or ():
            axis = self.code.value(argument, types.int64)
            axis = builder.select(
                cgutils.is_neg_int(builder, axis), builder.add(axis, INDEX(ndim)), axis
            )
            is_outside = builder.icmp_unsigned(">=", axis, INDEX(ndim))
            message = f"axis is out of bounds for an array of dimension {ndim}"
            self.code.raise_if(is_outside, np.exceptions.AxisError, message)
            for dim in range(ndim):
                is_repeated = builder.and_(reduced[dim], equal(builder, axis, dim))
                self.code.raise_if(is_repeated, ValueError, "duplicate value in 'axis'")
                reduced[dim] = builder.or_(reduced[dim], equal(builder, axis, dim))
        return [cgutils.true_bit] * ndim if self._is_total else reduced

    def accumulator(self, dtype: types.Type, initial: ir.Value | None) -> Strided:
        code, builder = self.code, self.builder
        if self._is_total:
            data = cgutils.alloca_once(builder, code.context.get_data_type(dtype))
        else:
            kind = types.Array(dtype, 1, "C")
            self._temporaries.append((kind, array := loops.allocate(code, kind, [self._size])))
            data = Strided.of(code, kind, array).data
        dense = loops.contiguous_strides(builder, self._kept_shape, INDEX(as_dtype(dtype).itemsize))
        strides = [
            builder.select(r, INDEX(0), s) for r, s in zip(self._reduced, dense, strict=True)
        ]
        made = Strided(dtype, builder.bitcast(data, loops.BYTES), self.input.shape, strides)
        if initial is not None:
            with self.results(made) as [address]:
                made.store(code, address, initial)
        return made

    @contextlib.contextmanager
    def results(self, *accumulators: Strided) -> Iterator[list[ir.Value]]:
        """Loops over the results, and gives their addresses in these accumulators."""
        flat = [dataclasses.replace(each, strides=[each.itemsize]) for each in accumulators]
        with loops.positions(self.builder, [self._size], flat) as addresses:
            yield addresses

    @contextlib.contextmanager
    def _rows(self, *arrays: Strided) -> Iterator[tuple[ir.Value, list[Strided], list[ir.Value]]]:
        """Loops over the input's rows, which run along its densest dimension.

        Gives a row's length, the arrays in that order of dimensions, and where their rows start.
        """
        builder = self.builder
        shape = list(self.input.shape) or [INDEX(1)]
        strides = [list(array.strides) or [INDEX(0)] for array in arrays]

        def distance(dim: int) -> ir.Value:
            stride = strides[0][dim]
            size = builder.select(cgutils.is_neg_int(builder, stride), builder.neg(stride), stride)
            return builder.select(equal(builder, shape[dim], 1), INDEX(-1), size)

        for dim in range(len(shape) - 1):
            is_denser = builder.icmp_unsigned("<", distance(dim), distance(-1))
            for row in (shape, *strides):
                pair = row[dim], row[-1]
                row[-1], row[dim] = (builder.select(is_denser, *p) for p in (pair, pair[::-1]))
        loops.merge_into_last(builder, shape, strides)
        moved = [dataclasses.replace(a, strides=s) for a, s in zip(arrays, strides, strict=True)]
        with loops.positions(builder, shape[:-1], moved) as starts:
            yield shape[-1], moved, starts

    @contextlib.contextmanager
    def _when_row_is(self, target: Strided, *, reduced: bool) -> Iterator[None]:
        is_reduced = equal(self.builder, target.strides[-1], 0)
        with self.builder.if_then(is_reduced if reduced else self.builder.not_(is_reduced)):
            yield

    def parts(self) -> list[Strided]:
        """The input as arrays of real numbers: itself, or its real and imaginary parts."""
        if not isinstance(self.input.dtype, types.Complex):
            return [self.input]
        real = dataclasses.replace(self.input, dtype=self.input.dtype.underlying_float)
        return [real, dataclasses.replace(real, data=self.builder.gep(real.data, [real.itemsize]))]

    def sum(self, source: Strided, term: Term, center: Strided | None = None) -> Strided:
        """An accumulator of float64 sums. `center` is one too, and goes with squared deviations."""
        code, builder = self.code, self.builder
        total = self.accumulator(types.float64, DOUBLE(0.0))
        with self._rows(source, total, *filter(None, [center])) as (length, arrays, starts):

            def add(addresses: Sequence[ir.Value], value: ir.Value) -> None:
                total.store(code, addresses[1], builder.fadd(total.load(code, addresses[1]), value))

            def center_at(addresses: Sequence[ir.Value]) -> ir.Value:
                return center.load(code, addresses[2]) if center else DOUBLE(0.0)

            with self._when_row_is(arrays[1], reduced=True):
                stride = arrays[0].strides[-1]
                add(starts, row_sum(builder, term, starts[0], length, stride, center_at(starts)))
            if not self._is_total:
                with self._when_row_is(arrays[1], reduced=False):
                    for at in loops.row_elements(builder, length, arrays, starts):
                        add(at, term.of(builder, term.load(builder, at[0]), center_at(at)))
        return total

    def fold(self, ufunc: np.ufunc, dtype: types.Type, initial: object) -> Strided:
        """An accumulator of the elements, converted to `dtype` and combined one by one."""
        code, builder, source = self.code, self.builder, self.input
        total = self.accumulator(dtype, code.context.get_constant_generic(builder, dtype, initial))

        def combine(so_far: ir.Value, address: ir.Value) -> ir.Value:
            element = code.cast(source.load(code, address), source.dtype, dtype)
            return loops.apply_ufunc(code, ufunc, [dtype, dtype], [so_far, element])

        with self._rows(source, total) as (length, arrays, starts):
            with self._when_row_is(arrays[1], reduced=True):
                running = cgutils.alloca_once_value(builder, total.load(code, starts[1]))
                for [address] in loops.row_elements(builder, length, arrays[:1], starts[:1]):
                    builder.store(combine(builder.load(running), address), running)
                total.store(code, starts[1], builder.load(running))
            if not self._is_total:
                with self._when_row_is(arrays[1], reduced=False):
                    for address, target in loops.row_elements(builder, length, arrays, starts):
                        total.store(code, target, combine(total.load(code, target), address))
        return total

    def map_lanes(self, function: Emitted, lane: types.Array) -> Strided:
        """An accumulator of `function` of each 1-d `lane` along the one reduced axis."""
        code, builder, source = self.code, self.builder, self.input
        total, stride = self.accumulator(function.kind, None), INDEX(0)
        for is_reduced, step in zip(self._reduced, source.strides, strict=True):
            stride = builder.select(is_reduced, step, stride)
        with loops.positions(builder, self._kept_shape, [source, total]) as (start, target):
            view = array_at(code.context, builder, lane, start, [self.count], [stride])
            total.store(code, target, code.call(function, [view]))
        return total

    def finish(
        self, kind: types.Type, compute: Callable[..., ir.Value], *accumulators: Strided
    ) -> ir.Value:
        """The result, of type `kind`. `compute` makes each element from the accumulators'."""
        code = self.code

        def element(addresses: Sequence[ir.Value]) -> ir.Value:
            return compute(
                *(a.load(code, at) for a, at in zip(accumulators, addresses, strict=True))
            )

        if isinstance(kind, types.Array):
            result = loops.allocate(code, kind, self._result_shape(kind.ndim))
            target = Strided.of(code, kind, result)
            with self.results(target, *accumulators) as (address, *sources):
                target.store(code, address, element(sources))
        else:
            result = element([each.data for each in accumulators])
        for temporary in self._temporaries:
            code.release(*temporary)
        return result

    def _result_shape(self, ndim: int) -> list[ir.Value]:
        if ndim == len(self._kept_shape):
            return self._kept_shape
        builder, shape, position = self.builder, [INDEX(1)] * ndim, INDEX(0)
        for is_reduced, length in zip(self._reduced, self.input.shape, strict=True):
            is_kept = builder.not_(is_reduced)
            for dim in range(ndim):
                goes_here = builder.and_(is_kept, equal(builder, position, dim))
                shape[dim] = builder.select(goes_here, length, shape[dim])
            position = builder.add(position, builder.zext(is_kept, INDEX))
        return shape
