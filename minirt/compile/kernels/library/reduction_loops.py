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
from minirt.compile.kernels.library.loops import BYTES, INDEX, Strided, apply_ufunc, equal
from minirt.compile.kernels.views import array_at

_LANES = 16
_BLOCK = 16 * _LANES  # no partial sum takes more than 16 terms in a row, as in NumPy
_IN_LANES = (
    ("vectorize.width", cgutils.int32_t(4)),
    ("interleave.count", cgutils.int32_t(_LANES // 4)),
)


def _itself(code: CallSite, dtype: types.Type, x: ir.Value, center: ir.Value) -> ir.Value:
    return x


@dataclasses.dataclass(frozen=True)
class Fold:
    """How elements make a total: `total = ufunc(total, term(element, center))`, all in `dtype`."""

    ufunc: np.ufunc
    dtype: types.Type
    initial: object
    skips_nan: bool = False
    term: Callable[..., ir.Value] = _itself

    def start(self, code: CallSite) -> ir.Value:
        value = as_dtype(self.dtype).type(self.initial).item()
        return code.context.get_constant_generic(code.builder, self.dtype, value)

    def step(
        self, code: CallSite, total: ir.Value, array: Strided, at: ir.Value, center: ir.Value
    ) -> ir.Value:
        x = array.load(code, at)
        term = self.term(code, self.dtype, code.cast(x, array.dtype, self.dtype), center)
        if self.skips_nan:
            is_nan = apply_ufunc(code, np.isnan, array.dtype, x)
            term = code.builder.select(is_nan, self.start(code), term)
        return apply_ufunc(code, self.ufunc, self.dtype, total, term)

    def row(self, code: CallSite, total: ir.Value, row: Strided, center: ir.Value) -> ir.Value:
        """`total` with a 1-d array folded into it. Floats are added pairwise, as in NumPy."""
        builder, result = code.builder, cgutils.alloca_once(code.builder, total.type)
        if self.ufunc is not np.add or as_dtype(self.dtype).kind not in "fc":
            return self._in_turn(code, total, row, center)
        with builder.if_else(builder.icmp_signed("<", *row.shape, INDEX(_LANES))) as (short, long):
            with short:  # spares a loop over points in 3-D the cost of a call
                builder.store(self._in_turn(code, self.start(code), row, center), result)
            with long:
                arguments = row.data, *row.shape, builder.neg(*row.strides), center
                builder.store(builder.call(self._pairwise(code, row.dtype), arguments), result)
        return apply_ufunc(code, np.add, self.dtype, total, builder.load(result))

    def _in_turn(
        self,
        code: CallSite,
        total: ir.Value,
        row: Strided,
        center: ir.Value,
        *advice: Sequence[object],
    ) -> ir.Value:
        builder, running, latches = code.builder, cgutils.alloca_once_value(code.builder, total), []
        for [at] in loops.row_elements(builder, row.shape[0], [row], [row.data]):
            builder.store(self.step(code, builder.load(running), row, at, center), running)
            latches.append(builder.block)
        for latch in latches if advice else ():
            loops.advise(latch, *advice)
        return builder.load(running)

    def _pairwise(self, caller: CallSite, element: types.Type) -> ir.Function:
        """It takes the stride negated. LLVM would vectorise a plain one only for a stride of 1."""
        number = caller.context.get_value_type(self.dtype)
        function = cgutils.get_or_insert_function(
            caller.builder.module,
            ir.FunctionType(number, [BYTES, INDEX, INDEX, number]),
            f"minirt.sum.{element}.{self.dtype}.{self.term.__name__}.{self.skips_nan}",
        )
        if not function.is_declaration:
            return function
        function.linkage = "linkonce_odr"
        function.attributes.add("noinline")
        builder = ir.IRBuilder(function.append_basic_block())
        code, (start, length, back, center) = CallSite(caller.context, builder, ()), function.args
        stride = builder.neg(back)
        with builder.if_then(builder.icmp_signed(">", length, INDEX(_BLOCK))):
            half = builder.and_(builder.lshr(length, INDEX(1)), INDEX(-_LANES))
            rest = loops.advance(builder, start, half, stride), builder.sub(length, half)
            sums = [builder.call(function, [*row, back, center]) for row in ((start, half), rest)]
            builder.ret(apply_ufunc(code, np.add, self.dtype, *sums))
        row = Strided(element, start, [length], [stride])
        builder.ret(self._in_turn(code, self.start(code), row, center, *_IN_LANES))
        return function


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
        made = Strided(dtype, builder.bitcast(data, BYTES), self.input.shape, strides)
        return made if initial is None else self.update(made, lambda: initial)

    def update(
        self, target: Strided, compute: Callable[..., ir.Value], *sources: Strided
    ) -> Strided:
        """Sets each result in `target` from those in the accumulators `sources`."""
        flat = [dataclasses.replace(a, strides=[a.itemsize]) for a in (target, *sources)]
        with loops.positions(self.builder, [self._size], flat) as (address, *places):
            values = (a.load(self.code, at) for a, at in zip(sources, places, strict=True))
            target.store(self.code, address, compute(*values))
        return target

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

    def fold(self, fold: Fold, centers: Strided | None = None) -> Strided:
        """An accumulator of the totals. `centers` is one too, for a term that needs them."""
        code, builder = self.code, self.builder
        totals = self.accumulator(fold.dtype, fold.start(code))
        with self._rows(self.input, totals, centers or totals) as (length, arrays, starts):
            source, is_reduced = arrays[0], equal(builder, arrays[1].strides[-1], 0)
            with builder.if_then(is_reduced):
                total, center = (totals.load(code, at) for at in starts[1:])
                row = Strided(source.dtype, starts[0], [length], source.strides[-1:])
                totals.store(code, starts[1], fold.row(code, total, row, center))
            if not self._is_total:
                with builder.if_then(builder.not_(is_reduced)):
                    for at, *places in loops.row_elements(builder, length, arrays, starts):
                        total, center = (totals.load(code, place) for place in places)
                        totals.store(code, places[0], fold.step(code, total, source, at, center))
        return totals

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

    def finish(self, kind: types.Type, totals: Strided) -> ir.Value:
        """The accumulator as a result of type `kind`."""
        code = self.code
        if isinstance(kind, types.Array):
            result = loops.allocate(code, kind, self._result_shape(kind.ndim))
            target = Strided.of(code, kind, result)
            self.update(target, lambda x: code.cast(x, totals.dtype, kind.dtype), totals)
        else:
            result = code.cast(totals.load(code, totals.data), totals.dtype, kind)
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
