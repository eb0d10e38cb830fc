"""Windows that slide. `reduce_window` becomes a scan or a reduction over a view of all windows."""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.structured_builder import Axes, Combiner, Geometry
from minirt.compile.library.loops import (
    lanes_for,
    nest,
    offset_of,
    shared_rows,
    strides_of,
    vector_loop,
)
from minirt.compile.llvm import registers
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable
from minirt.compile.llvm.numbers import Number
from minirt.compile.llvm.registers import I1, I32, Register

_LONG_WINDOW = 128


def padded(
    b: ir.Builder,
    x: ir.Value,
    value: ir.Value,
    padding: Sequence[Sequence[int]],
    dilations: Sequence[int],
) -> ir.Value:
    low, high = ([pair[side] for pair in padding] for side in (0, 1))
    return b.pad(x, value, low, high, [dilation - 1 for dilation in dilations])


def sliding(
    b: ir.Builder,
    x: ir.Value,
    counts: ir.Shape,
    window: ir.Shape,
    strides: Sequence[int],
    dilations: Sequence[int],
) -> ir.Value:
    """A view with the axes `(*counts, *window)`, of windows that are promised to lie within `x`."""

    def span(n: ir.Length, step: int) -> ir.Length:
        return b.size_max(b.size_add(b.size_mul(n, step), 1 - step), 0)

    for axis, columns in enumerate(zip(counts, strides, window, dilations, strict=True)):
        x = b.windows(x, axis, span(*columns[:2]), span(*columns[2:]))
    return b.slice(x, (0,) * x.ndim, (*counts, *window), (*strides, *dilations))


def reduce_window(
    b: ir.Builder,
    operands: Sequence[ir.Value],
    inits: Sequence[ir.Value],
    body: Combiner,
    shape: ir.Shape,
    window: Axes,
    g: Geometry,
) -> Sequence[ir.Value]:
    """StableHLO's, given the `shape` of its results."""
    if scan := _as_scan(operands[0].shape, window, g):
        return b.cumulative(operands, scan[0], body, reverse=scan[1])
    name, dtype = ir.binary_name(b.combiner(operands, body)), operands[0].dtype
    if name in ("add", "multiply") and ir.is_narrow_float(dtype):  # Each result is rounded once.
        x, init = (b.convert(each, np.float32) for each in (*operands, *inits))
        return [b.convert(reduce_window(b, [x], [init], name, shape, window, g)[0], dtype)]
    pairs = zip(operands, inits, strict=True)
    arrays = [padded(b, x, init, g.padding, g.input_dilations) for x, init in pairs]
    axes = [axis for axis, n in enumerate(window) if n != 1]
    is_dense = {*g.strides, *g.kernel_dilations} == {1}
    if name and is_dense and len(axes) == 1 and max(window) >= _LONG_WINDOW:
        return [_long_window(b, arrays[0], inits[0], name, shape, axes[0], max(window))]
    views = [sliding(b, x, shape, (*window,), g.strides, g.kernel_dilations) for x in arrays]
    # Any other body may break ties by position, as JAX's do.
    return b.reduce(views, inits, range(len(shape), 2 * len(shape)), body, in_order=name is None)


def _as_scan(shape: ir.Shape, window: Axes, g: Geometry) -> tuple[int, bool] | None:
    """The axis, and whether it runs backwards, if the windows are all prefixes or all suffixes of
    one axis. JAX writes `cumsum` and its relatives that way."""
    axes = [i for i, n in enumerate(window) if n != 1 or g.padding[i] != (0, 0)]
    if len(axes) != 1 or {*g.strides, *g.input_dilations, *g.kernel_dilations} != {1}:
        return None
    (axis,) = axes
    n, padding = window[axis], g.padding[axis]
    if n != shape[axis] or padding not in ((n - 1, 0), (0, n - 1)):
        return None
    return axis, padding[0] == 0


def _long_window(
    b: ir.Builder, x: ir.Value, init: ir.Value, name: str, shape: ir.Shape, axis: int, width: int
) -> ir.Value:
    """A long window along one axis, in linear time (van Herk, 1992). With the axis cut into
    blocks as long as the window, a window is a suffix of one block and a prefix of the next.
    XLA's partitioner writes a `cumsum` along a sharded axis as such a window."""
    n, zeros = x.shape[axis], (0,) * x.ndim
    count = b.size_add(b.size_div(n, width), 1)
    length = b.size_mul(count, width)

    def along(items: ir.Shape, *new: ir.Length) -> ir.Shape:
        return (*items[:axis], *new, *items[axis + 1 :])

    filled = b.pad(x, init, zeros, along(zeros, b.size_sub(length, n)))
    blocks = b.reshape(filled, along(x.shape, count, width))
    shifted = b.pad(blocks, init, along(zeros, 0, 1), along(zeros, 0, -1))
    (suffixes,) = b.cumulative([blocks], axis + 1, name, reverse=True)
    (prefixes,) = b.cumulative([shifted], axis + 1, name)
    parts = (
        b.slice(b.reshape(scan, filled.shape), along(zeros, start), shape)
        for scan, start in ((suffixes, 0), (prefixes, width))
    )
    return b.elementwise(name, *parts)


def _places(
    e: Emitter, counts: ir.Shape, shared: int, lanes: int, taps: int
) -> Iterator[tuple[list[Number], int]]:
    """As `vector_loop`, over the index of each window. Cores share only the first `shared` axes."""
    lengths = [e.product([n]) for n in (1, *counts)]
    work = e.product([*counts[shared:], taps])
    cycles = work / min(lanes, 8) if isinstance(work, int) else work
    with shared_rows(e, lengths[: shared + 1], cycles) as (outer, start, stop):
        if shared == len(counts):
            for last, width in vector_loop(e, e.subtract(stop, start), lanes):
                yield [*outer, e.add(start, last)][1:], width
            return
        with e.loop(stop, start) as index, nest(e, counts[shared:-1]) as inner:
            for last, width in vector_loop(e, lengths[-1], lanes):
                yield [*outer, index, *inner, last][1:], width


def emit_select_and_scatter(e: Emitter, op: ir.Op) -> None:
    """One pass over a window finds the winning tap of each lane, and a second one updates it."""
    (x, source, init), y, attrs, builder = op.operands, op.result, op.attrs, e.builder
    select, scatter = op.regions
    with shared_rows(e, [e.product(y.shape)], 0.2) as (_, start, stop):
        for place, width in vector_loop(e, e.subtract(stop, start), lanes_for([y])):
            inits = registers.splat(builder, e.scalars[init], width)
            e.store(inits, e.pointer(y), e.add(start, place), y.dtype)
    window, strides, padding = attrs["window"], attrs["strides"], attrs["padding"]
    shape = e.shape(x)

    def taps(index: Sequence[Number], width: int) -> Iterator[tuple[llvm.Value, Register]]:
        """The place and the number of each tap that is not in the padding."""
        with nest(e, window) as tap:
            coordinates, is_inside = [], I1(1)
            for i, t, stride, edges, n in zip(index, tap, strides, padding, shape, strict=True):
                coordinates.append(at := e.add(e.subtract(e.multiply(i, stride), edges[0]), t))
                if edges != (0, 0):
                    is_inside = builder.and_(is_inside, builder.icmp_unsigned("<", at, n))
            with builder.if_then(is_inside):
                number = builder.trunc(offset_of(e, tap, strides_of(e, window)), I32)
                place = offset_of(e, coordinates, strides_of(e, x.shape))
                yield place, registers.splat(builder, number, width)

    def choose(condition: llvm.Value, first: Register, second: Register) -> Register:
        return registers.each_part(functools.partial(builder.select, condition), first, second)

    is_lanewise = window[-1:] == strides[-1:] == (1,) and padding[-1] == (0, 0)
    lanes = lanes_for([x, y]) if is_lanewise else 1
    # Windows that overlap update the same elements, so one core takes them all, in order.
    overlaps = [*(n > step for n, step in zip(window, strides, strict=True)), True]
    for index, width in _places(e, source.shape, overlaps.index(True), lanes, math.prod(window)):
        nobody = registers.splat(builder, I32(-1), width)
        winner = Variable(e, nobody)
        best = Variable(e, registers.splat(builder, registers.zero(x.dtype), width))
        for place, number in taps(index, width):
            element = e.load(e.pointer(x), place, x.dtype, width)
            (keeps,) = e.apply(select, [best.get(), element])
            keeps = builder.and_(keeps, builder.icmp_signed("!=", winner.get(), nobody))
            best.set(choose(keeps, best.get(), element))
            winner.set(choose(keeps, winner.get(), number))
        own = offset_of(e, index, strides_of(e, source.shape))
        update = e.load(e.pointer(source), own, y.dtype, width)
        for place, number in taps(index, width):
            old = e.load(e.pointer(y), place, y.dtype, width)
            (new,) = e.apply(scatter, [old, update])
            has_won = builder.icmp_signed("==", winner.get(), number)
            e.store(choose(has_won, new, old), e.pointer(y), place, y.dtype)
