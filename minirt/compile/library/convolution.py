"""`convolution`: a matrix product, one of whose factors is read from the padded input by offsets.

Vectors run along the output features. If there are few of those, they run along the input's
contiguous axis instead. A convolution of a dilated input first becomes dense ones.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.target import target
from minirt.compile.library import gemm, windows
from minirt.compile.library.loops import (
    offset_of,
    shared_rows,
    strides_of,
)
from minirt.compile.library.phases import by_phases
from minirt.compile.library.products import accumulator_dtype
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.numbers import Number


@dataclasses.dataclass(frozen=True)
class _Convolution:
    """Of real numbers, in the layout of `Builder.convolution`."""

    x: ir.Value
    kernel: ir.Value
    shape: ir.Shape
    strides: tuple[int, ...]
    padding: tuple[tuple[int, ...], ...]
    input_dilations: tuple[int, ...]
    kernel_dilations: tuple[int, ...]
    feature_groups: int
    batch_groups: int

    def padded(self, b: ir.Builder, axes: Sequence[int], extra: int = 0) -> ir.Value:
        """The padded input, whose axis `i` lies at `axes[i]`. The first spatial axis ends with
        `extra` more zeros."""
        padding = [(0, 0), *self.padding, (0, 0)]
        padding[1] = padding[1][0], padding[1][1] + extra
        holes, order = (1, *self.input_dilations, 1), _inverse(axes)
        x, zero = _transposed(b, self.x, order), b.constant(0, self.x.dtype)
        return windows.padded(b, x, zero, [padding[i] for i in order], [holes[i] for i in order])

    def call(
        self,
        b: ir.Builder,
        name: str,
        operands: Sequence[ir.Value],
        shape: ir.Shape,
        **more: object,
    ) -> ir.Value:
        names = "strides", "kernel_dilations", "feature_groups", "batch_groups"
        config = {name: getattr(self, name) for name in names} | more
        return b.custom_call(name, operands, [ir.Type(self.x.dtype, shape)], config)[0]


def _inverse(permutation: Sequence[int]) -> tuple[int, ...]:
    return tuple(np.argsort(permutation).tolist())


def _stored_axes(x: ir.Value) -> tuple[int, ...]:
    """Where each axis of `x` lies in the array that it is a transposition of."""
    while x.op and x.op.name == "convert":
        (x,) = x.op.operands
    return x.op.attrs["permutation"] if x.op and x.op.name == "transpose" else (*range(x.ndim),)


def _transposed(b: ir.Builder, x: ir.Value, order: Sequence[int]) -> ir.Value:
    """Inside any conversions, so that it can cancel another."""
    if x.op and x.op.name == "convert":
        return b.convert(_transposed(b, x.op.operands[0], order), x.dtype)
    return b.transpose(x, order)


def expand(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value]:
    dtype = accumulator_dtype(op.result.dtype)
    x, kernel = (b.convert(each, dtype) for each in op.operands)

    def real(x: ir.Value, kernel: ir.Value) -> ir.Value:
        return _real(b, _Convolution(x, kernel, op.result.shape, **op.attrs))

    if dtype.kind != "c":
        return [b.convert(real(x, kernel), op.result.dtype)]
    (xr, xi), (kr, ki) = (
        [b.elementwise(part, z) for part in ("real", "imag")] for z in (x, kernel)
    )
    real_part = b.elementwise("subtract", real(xr, kr), real(xi, ki))
    return [b.elementwise("complex", real_part, b.elementwise("add", real(xr, ki), real(xi, kr)))]


def _real(b: ir.Builder, c: _Convolution) -> ir.Value:
    features, lanes = c.shape[-1], target().lanes(c.x.dtype.itemsize)
    is_grouped, is_dilated = c.feature_groups * c.batch_groups > 1, set(c.input_dilations) - {1}
    lengths = *c.x.shape, *c.kernel.shape, *c.shape
    is_known = all(isinstance(n, int) and n > 0 for n in lengths)
    if is_dilated and is_known and not is_grouped and {*c.strides, *c.kernel_dilations} == {1}:

        def dense(
            kernel: ir.Value, padding: Sequence[tuple[int, int]], shape: ir.Shape
        ) -> ir.Value:
            changes = {"shape": shape, "padding": padding, "input_dilations": c.strides}
            return _real(b, dataclasses.replace(c, kernel=kernel, **changes))  # type: ignore[arg-type]

        return by_phases(b, c.x, c.kernel, c.shape, c.padding, c.input_dilations, dense)
    if c.batch_groups > 1 and c.batch_groups == features and c.shape[0] == 1:
        return _depthwise_gradient(b, c)
    if c.feature_groups > 1 and c.kernel.shape[-2:] == (1, c.feature_groups):
        return _depthwise(b, c)
    x_axes, kernel_axes = _stored_axes(c.x), _stored_axes(c.kernel)
    last = c.x.ndim - 1
    kernel_axes = kernel_axes if kernel_axes[-1] == last else (*range(c.x.ndim),)
    kernel = _transposed(b, c.kernel, _inverse(kernel_axes))
    if isinstance(features, int) and features <= lanes // 4 and not is_grouped and c.strides:
        if x_axes[0] == last and isinstance(c.shape[0], int) and c.shape[0] >= lanes:
            shape, operands = (*c.shape[1:], c.shape[0]), [c.padded(b, x_axes), kernel]
            result = c.call(b, "wide_convolution", operands, shape, axes=(x_axes, kernel_axes))
            return b.transpose(result, (last, *range(last)))
        channels = c.x.shape[-1]
        if x_axes[-1] == last and isinstance(channels, int) and channels >= 2 * lanes:
            return _by_dot_products(b, c, features)
        if set(c.strides) == {1} and all(isinstance(n, int) and n for n in c.shape[2:-1]):
            return _by_planes(b, c, kernel, kernel_axes)
    operands = [c.padded(b, x_axes), kernel]
    return c.call(b, "convolution", operands, c.shape, axes=(x_axes, kernel_axes))


def _by_planes(
    b: ir.Builder, c: _Convolution, kernel: ir.Value, kernel_axes: Sequence[int]
) -> ir.Value:
    """Each feature's plane counts as one long line. Windows that wrap around its edge are computed
    too, and dropped; the last of them reach into one more row."""
    rank = c.x.ndim
    x_axes = (0, *range(2, rank), 1)
    x = c.padded(b, x_axes, extra=int(rank > 3))
    shape = (c.shape[0], c.shape[-1], c.shape[1], *x.shape[3:])
    planes = c.call(b, "wide_convolution", [x, kernel], shape, axes=(x_axes, kernel_axes))
    return b.slice(b.transpose(planes, x_axes), (0,) * rank, c.shape)


def _windows(b: ir.Builder, c: _Convolution, channels: ir.Length) -> ir.Value:
    """The padded input with the axes of the result, and then those of a window."""
    geometry: Any = ((1, *each, 1) for each in (c.kernel.shape[:-2], c.strides, c.kernel_dilations))
    return windows.sliding(b, c.padded(b, range(c.x.ndim)), (*c.shape[:-1], channels), *geometry)


def _by_dot_products(b: ir.Builder, c: _Convolution, features: int) -> ir.Value:
    """Few features from many: vectors run along the input's, and all sums share one pass."""
    rank, x = c.x.ndim, _windows(b, c, c.x.shape[-1])
    order = (*range(rank - 1), *range(rank, 2 * rank), rank - 1)
    x = b.transpose(x, order)
    filters, sums = b.transpose(c.kernel, (rank - 1, *range(rank - 1))), []
    for feature in range(features):
        one = b.slice(filters, [feature, *[0] * (rank - 1)], [1, *filters.shape[1:]])
        weights = b.broadcast_in_dim(one, x.shape, (*range(rank - 1, 2 * rank - 2), 2 * rank - 1))
        terms = b.elementwise("multiply", x, weights)
        (total,) = b.reduce([terms], [b.constant(0, x.dtype)], range(rank - 1, 2 * rank), "add")
        sums.append(b.reshape(total, (*total.shape, 1)))
    return b.concatenate(sums, rank - 1)


def _depthwise(b: ir.Builder, c: _Convolution) -> ir.Value:
    """Each feature has a filter of its own, so no element is used often, and it is a reduction."""
    rank, x = c.x.ndim, _windows(b, c, c.shape[-1])
    weights = b.broadcast_in_dim(c.kernel, x.shape, (*range(rank + 1, 2 * rank), rank - 1))
    terms = b.elementwise("multiply", x, weights)
    return b.reduce([terms], [b.constant(0, x.dtype)], range(rank, 2 * rank), "add")[0]


def _depthwise_gradient(b: ir.Builder, c: _Convolution) -> ir.Value:
    """With a group for each image, it is a depthwise convolution in one more dimension."""
    last = c.x.ndim - 1
    x = _transposed(b, c.x, (last, *range(1, last), 0))
    kernel = _transposed(b, c.kernel, (last - 1, *range(last - 1), last))
    wider = _Convolution(
        b.reshape(x, (1, *x.shape)),
        b.reshape(kernel, (*kernel.shape[:-1], 1, kernel.shape[-1])),
        (1, *c.shape),
        (1, *c.strides),
        ((0, 0), *c.padding),
        (1, *c.input_dilations),
        (1, *c.kernel_dilations),
        c.batch_groups,
        1,
    )
    return b.reshape(_real(b, wider), c.shape)


class _Layout:
    """The strides in the padded input from one image, window, tap and feature to the next."""

    def __init__(self, e: Emitter, op: ir.Op) -> None:
        (self.x, self.kernel), config = op.operands, op.attrs["config"]
        x_axes, self._kernel_axes = config["axes"]
        self._e, strides = e, strides_of(e, self.x.shape)
        self.image, *space, self.feature = (strides[axis] for axis in x_axes)
        self.windows, self._taps = (
            [e.multiply(*pair) for pair in zip(space, config[name], strict=True)]
            for name in ("strides", "kernel_dilations")
        )
        self.given_features = e.product([self.kernel.shape[self._kernel_axes[-2]]])

    def table(self, shape: ir.Shape, strides: Sequence[Number]) -> llvm.Value:
        """The offset in bytes of each index of `shape`."""
        e, lengths = self._e, [self._e.product([n]) for n in shape]
        table = e.scratch(e.product([*shape, ir.INDEX.itemsize]))
        with shared_rows(e, lengths, 1) as (outer, start, stop), e.loop(stop, start) as last:
            offset = e.multiply(offset_of(e, [*outer, last], strides), self.x.dtype.itemsize)
            e.store(offset, table, offset_of(e, [*outer, last], strides_of(e, shape)), ir.INDEX)
        return table

    def terms(self) -> llvm.Value:
        """The table of a window's elements, in the order of the kernel's."""
        strides = [*self._taps, self.feature]
        return self.table(
            self.kernel.shape[:-1], [strides[i] for i in _inverse(self._kernel_axes)[:-1]]
        )


def emit(e: Emitter, op: ir.Op) -> None:
    """A row of A is a window, and B is the kernel. The groups are a stack."""
    layout, y, config = _Layout(e, op), op.result, op.attrs["config"]
    groups, features = config["feature_groups"] * config["batch_groups"], e.product(y.shape[-1:])
    m, k = e.product(y.shape[:-1]), e.product(layout.kernel.shape[:-1])
    n, rank = e.divide(features, groups), int(groups > 1)
    if config["batch_groups"] > 1:
        group = e.multiply(e.length(y.shape[0]), layout.image)
    else:
        group = e.multiply(layout.given_features, layout.feature)
    rows = layout.table(y.shape[:-1], [layout.image, *layout.windows])
    a = gemm.Matrices(layout.x, [group] * rank, rows=rows, columns=layout.terms())
    b, c = (gemm.Matrices(array, [n] * rank, features, 1) for array in (layout.kernel, y))
    gemm.multiply(e, gemm.Problem([groups] * rank, m, n, k, a, b, c))


def emit_wide(e: Emitter, op: ir.Op) -> None:
    """A is the transposed kernel, and a row of B is one tap of many windows: those of a plane, or
    those at one place in all images."""
    layout, y = _Layout(e, op), op.result
    is_planar = op.attrs["config"]["axes"][0][0] == 0
    rank, strides = (1, [layout.image]) if is_planar else (y.ndim - 2, layout.windows)
    m, n = e.product([y.shape[rank]]), e.product(y.shape[rank + 1 :])
    a = gemm.Matrices(layout.kernel, [0] * rank, 1, m)
    b = gemm.Matrices(layout.x, strides, 0, 1, rows=layout.terms())
    c = gemm.Matrices(y, strides_of(e, y.shape)[:rank], n, 1)
    stack, k = [e.product([each]) for each in y.shape[:rank]], e.product(layout.kernel.shape[:-1])
    gemm.multiply(e, gemm.Problem(stack, m, n, k, a, b, c))
