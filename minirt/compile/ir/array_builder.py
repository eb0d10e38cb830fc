"""The builder's elementwise operations, and those that only move elements."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minirt.compile.ir.dtypes import BOOL, INDEX, DType
from minirt.compile.ir.elementwise import result_dtype
from minirt.compile.ir.scopes import ScopedBuilder, as_shape
from minirt.compile.ir.values import Length, Shape, Type, Value


def common_shape(shapes: Iterable[Shape]) -> Shape:
    """The shape that all of `shapes` are promised to be, with constant lengths preferred."""
    return tuple(
        next((n for n in lengths if isinstance(n, int)), lengths[0])
        for lengths in zip(*shapes, strict=True)
    )


class ArrayBuilder(ScopedBuilder):
    def _one(
        self, name: str, operands: Iterable[Value], dtype: DType, shape: Shape, **attrs: object
    ) -> Value:
        return self.emit(name, operands, [Type(dtype, shape)], attrs)[0]

    def _map(self, name: str, operands: Sequence[Value], dtype: DType, **attrs: object) -> Value:
        shape = common_shape(x.shape for x in operands if x.shape)
        operands = [x if x.shape else self.broadcast_in_dim(x, shape, ()) for x in operands]
        return self._one(name, operands, dtype, shape, **attrs)

    def elementwise(self, name: str, *operands: Value) -> Value:
        """One of `ARITHMETIC`, on operands of one dtype and shape. Here, and in `compare` and
        `select`, a scalar operand is broadcast."""
        return self._map(name, operands, result_dtype(name, operands[0].dtype))

    def compare(self, direction: str, x: Value, y: Value, *, total_order: bool = False) -> Value:
        """EQ, NE, LT, LE, GT or GE. Complex numbers are ordered by real, then imaginary part."""
        return self._map("compare", [x, y], BOOL, direction=direction, total_order=total_order)

    def select(self, condition: Value, on_true: Value, on_false: Value) -> Value:
        return self._map("select", [condition, on_true, on_false], on_true.dtype)

    def clamp(self, low: Value, x: Value, high: Value) -> Value:
        return self.elementwise("minimum", self.elementwise("maximum", x, low), high)

    def convert(self, x: Value, dtype: DTypeLike) -> Value:
        return x if x.dtype == dtype else self._map("convert", [x], np.dtype(dtype))

    def bitcast_convert(self, x: Value, dtype: DTypeLike) -> Value:
        """The same bytes. A narrower dtype adds a last axis, and a wider one consumes it: that
        operation is named `reinterpret`, as it is not elementwise. An element narrower than a byte
        counts as the low bits of one."""
        dtype = np.dtype(dtype)
        if dtype.itemsize == x.dtype.itemsize:
            return x if x.dtype == dtype else self._map("bitcast_convert", [x], dtype)
        pieces = x.dtype.itemsize // dtype.itemsize
        return self._one("reinterpret", [x], dtype, (*x.shape, pieces) if pieces else x.shape[:-1])

    def reduce_precision(self, x: Value, exponent_bits: int, mantissa_bits: int) -> Value:
        bits = {"exponent_bits": exponent_bits, "mantissa_bits": mantissa_bits}
        return self._map("reduce_precision", [x], x.dtype, **bits)

    def full(self, shape: Iterable[Length], value: ArrayLike, dtype: DTypeLike) -> Value:
        return self.broadcast_in_dim(self.constant(value, dtype), shape, ())

    def iota(self, dtype: DTypeLike, shape: Iterable[Length], axis: int = 0) -> Value:
        return self._one("iota", [], np.dtype(dtype), as_shape(shape), axis=axis)

    def broadcast_in_dim(self, x: Value, shape: Iterable[Length], axes: Iterable[int]) -> Value:
        """Axis `i` of `x` becomes axis `axes[i]`. Only a constant length of 1 is stretched."""
        shape, axes = as_shape(shape), tuple(axes)
        if shape == x.shape and axes == tuple(range(x.ndim)):
            return x
        return self._one("broadcast_in_dim", [x], x.dtype, shape, axes=axes)

    def reshape(self, x: Value, shape: Iterable[Length]) -> Value:
        shape = as_shape(shape)
        return x if shape == x.shape else self._one("reshape", [x], x.dtype, shape)

    def transpose(self, x: Value, permutation: Iterable[int]) -> Value:
        permutation = tuple(permutation)
        if permutation == tuple(range(x.ndim)):
            return x
        shape = tuple(x.shape[axis] for axis in permutation)
        return self._one("transpose", [x], x.dtype, shape, permutation=permutation)

    def reverse(self, x: Value, axes: Iterable[int]) -> Value:
        axes = tuple(sorted(axes))
        return self._one("reverse", [x], x.dtype, x.shape, axes=axes) if axes else x

    def windows(self, x: Value, axis: int, count: Length, width: Length) -> Value:
        """The first `count` runs of `width` elements along `axis`, which a new last axis goes
        through. They are promised to exist."""
        shape = as_shape([*x.shape[:axis], count, *x.shape[axis + 1 :], width])
        return self._one("windows", [x], x.dtype, shape, axis=axis)

    def slice(
        self,
        x: Value,
        starts: Iterable[Length],
        sizes: Iterable[Length],
        strides: Iterable[Length] | None = None,
    ) -> Value:
        """`sizes` elements (not limits) from `starts`, in positive steps, all promised to exist.

        A step that is 0 at run time repeats one element.
        """
        starts, sizes = as_shape(starts), as_shape(sizes)
        strides = (1,) * x.ndim if strides is None else as_shape(strides)
        if sizes == x.shape and starts == (0,) * x.ndim and strides == (1,) * x.ndim:
            return x
        return self._one("slice", [x], x.dtype, sizes, starts=starts, strides=strides)

    def update_slice(
        self,
        x: Value,
        update: Value,
        starts: Iterable[Length],
        strides: Iterable[Length] | None = None,
    ) -> Value:
        """`x` with `update` in place of the elements that `slice` would read."""
        strides = (1,) * x.ndim if strides is None else as_shape(strides)
        attrs = {"starts": as_shape(starts), "strides": strides}
        return self._one("update_slice", [x, update], x.dtype, x.shape, **attrs)

    def dynamic_slice(self, x: Value, starts: Iterable[Length], sizes: Iterable[Length]) -> Value:
        """A `slice` whose starts, of any integer dtype, are first moved so that it fits."""
        sizes = as_shape(sizes)
        return self.slice(x, self._clamped(starts, sizes, x.shape), sizes)

    def dynamic_update_slice(self, x: Value, update: Value, starts: Iterable[Length]) -> Value:
        return self.update_slice(x, update, self._clamped(starts, update.shape, x.shape))

    def _clamped(self, starts: Iterable[Length], sizes: Shape, shape: Shape) -> list[Length]:
        clamped: list[Length] = []
        for start, size, n in zip(starts, sizes, shape, strict=True):
            room = self.size_sub(n, size)
            if isinstance(start, Value):
                if start.dtype == np.uint64:
                    start = self.elementwise("minimum", start, self.constant(2**62, np.uint64))
                start = self.convert(start, INDEX)
            clamped.append(0 if room == 0 else self.size_min(self.size_max(start, 0), room))
        return clamped

    def element(self, x: Value, *index: Length) -> Value:
        """The scalar `x[index]`, such as a length in a table."""
        return self.reshape(self.slice(x, index, (1,) * x.ndim), ())

    def pad(
        self,
        x: Value,
        value: Value,
        low: Iterable[Length],
        high: Iterable[Length],
        interior: Iterable[int] | None = None,
    ) -> Value:
        """`x` with the scalar `value` around and between its elements. An edge may be negative."""
        low, high = as_shape(low), as_shape(high)
        interior = (0,) * x.ndim if interior is None else tuple(map(int, interior))
        if all(n == 0 for n in (*low, *high, *interior)):
            return x
        shape = []
        for n, before, after, between in zip(x.shape, low, high, interior, strict=True):
            gaps = self.size_mul(self.size_max(self.size_sub(n, 1), 0), between) if between else 0
            shape.append(self.size_add(n, before, after, gaps))
        attrs = {"low": low, "high": high, "interior": interior}
        return self._one("pad", [x, value], x.dtype, tuple(shape), **attrs)

    def concatenate(self, operands: Sequence[Value], axis: int) -> Value:
        operands = [x for x in operands if x.shape[axis] != 0] or operands[:1]
        if len(operands) == 1:
            return operands[0]
        shape = list(common_shape(x.shape for x in operands))
        shape[axis] = self.size_add(*(x.shape[axis] for x in operands))
        return self._one("concatenate", operands, operands[0].dtype, tuple(shape), axis=axis)
