"""`reduce_window` and `select_and_scatter`, with vectors along the last axis."""

import dataclasses
import functools
from collections.abc import Iterator, Sequence

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.library import accumulators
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
from minirt.compile.llvm.registers import I1, I32, I64, Register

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


@dataclasses.dataclass
class Sliding:
    """A window that slides over an array of `shape`, to `counts` places along each axis."""

    e: Emitter
    shape: ir.Shape
    counts: ir.Shape
    window: ir.Shape
    strides: Sequence[int]
    dilations: Sequence[int]

    def results(self, lanes: int, shared: int | None = None) -> Iterator[tuple[list[Number], int]]:
        """As `vector_loop`, over all places. Cores share all axes, or only the first `shared`."""
        e, rank = self.e, len(self.counts)
        if not rank:
            yield [], 1
            return
        shared, lanes = rank if shared is None else shared, lanes if self.strides[-1] <= 2 else 1
        work = e.product([*self.counts[shared:], *self.window])
        cycles = work / min(lanes, 8) if isinstance(work, int) else work
        lengths = [e.product([n]) for n in self.counts[:shared] or (1,)]
        with shared_rows(e, lengths, cycles) as (outer, start, stop):
            if shared == rank:
                for last, width in vector_loop(e, e.subtract(stop, start), lanes):
                    yield [*outer, e.add(start, last)], width
                return
            with e.loop(stop, start) as index, nest(e, self.counts[shared:-1]) as inner:
                for last, width in vector_loop(e, e.product(self.counts[-1:]), lanes):
                    yield [*[*outer, index][:shared], *inner, last], width

    def load(self, x: ir.Value, place: Number, width: int) -> Register:
        """One tap of `width` neighbouring windows."""
        e = self.e
        if width == 1 or self.strides[-1] == 1:
            return e.load(e.pointer(x), place, x.dtype, width)
        # The two vectors overlap, so that nothing after the last tap is read.
        halves = (e.load(e.pointer(x), e.add(place, i), x.dtype, width) for i in (0, width - 1))
        lanes = [2 * lane + (2 * lane >= width) for lane in range(width)]
        return registers.each_part(lambda a, b: registers.shuffle(e.builder, a, lanes, b), *halves)

    def coordinates(self, index: Sequence[Number], tap: Sequence[Number]) -> list[llvm.Value]:
        factors = zip(self.strides, self.dilations, strict=True)
        return [
            offset_of(self.e, pair, steps) for *pair, steps in zip(index, tap, factors, strict=True)
        ]

    def source(self, index: Sequence[Number], tap: Sequence[Number]) -> llvm.Value:
        return offset_of(self.e, self.coordinates(index, tap), strides_of(self.e, self.shape))

    def target(self, index: Sequence[Number]) -> llvm.Value:
        return offset_of(self.e, index, strides_of(self.e, self.counts))


def _as_scan(op: ir.Op) -> tuple[int, bool] | None:
    """The axis, and whether it runs backwards, if the windows are all prefixes or all suffixes of
    one axis. JAX writes `cumsum` and its relatives that way."""
    attrs, shape = op.attrs, op.operands[0].shape
    steps = (*attrs["strides"], *attrs["base_dilations"], *attrs["window_dilations"])
    axes = [i for i, n in enumerate(attrs["window"]) if n != 1 or attrs["padding"][i] != (0, 0)]
    if len(axes) != 1 or set(steps) != {1}:
        return None
    (axis,) = axes
    n, padding = attrs["window"][axis], attrs["padding"][axis]
    if n != shape[axis] or padding not in ((n - 1, 0), (0, n - 1)):
        return None
    return axis, padding[0] == 0


def _long_window(b: ir.Builder, op: ir.Op, x: ir.Value, init: ir.Value) -> ir.Value | None:
    """A long window along one axis, in linear time (van Herk, 1992). With the axis cut into
    blocks as long as the window, a window is a suffix of one block and a prefix of the next.
    XLA's partitioner writes a `cumsum` along a sharded axis as such a window."""
    name, window = ir.binary_name(op.regions[0]), op.attrs["window"]
    axes = [axis for axis, n in enumerate(window) if n != 1]
    steps = {*op.attrs["strides"], *op.attrs["window_dilations"]}
    if name is None or len(axes) != 1 or steps != {1} or window[axes[0]] < _LONG_WINDOW:
        return None
    (axis,), zeros = axes, (0,) * x.ndim
    n, width = x.shape[axis], window[axis]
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
        b.slice(b.reshape(scan, filled.shape), along(zeros, start), op.result.shape)
        for scan, start in ((suffixes, 0), (prefixes, width))
    )
    return b.elementwise(name, *parts)


def expand_reduce_window(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value]:
    if scan := _as_scan(op):
        attrs, types = {"axis": scan[0], "reverse": scan[1]}, [x.type for x in op.results]
        return b.emit("cumulative", op.operands[: len(types)], types, attrs, op.regions)
    return accumulators.expand(b, op, _unpadded_window) or _unpadded_window(b, op)


def _unpadded_window(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value]:
    count, attrs = len(op.results), op.attrs
    operands, inits = op.operands[:count], op.operands[count:]
    types = [x.type for x in op.results]
    arrays = [
        padded(b, x, init, attrs["padding"], attrs["base_dilations"])
        for x, init in zip(operands, inits, strict=True)
    ]
    if count == 1 and (result := _long_window(b, op, arrays[0], inits[0])):
        return [result]
    rank = operands[0].ndim
    plain = {**attrs, "padding": ((0, 0),) * rank, "base_dilations": (1,) * rank}
    return b.emit(op.name, [*arrays, *inits], types, plain, op.regions)


def _splat(e: Emitter, scalar: ir.Value, width: int) -> Register:
    return registers.splat(e.builder, e.scalars[scalar], width)


def emit_reduce_window(e: Emitter, op: ir.Op) -> None:
    """The operands are already padded."""
    count, attrs = len(op.results), op.attrs
    operands, inits = op.operands[:count], op.operands[count:]
    geometry = attrs["window"], attrs["strides"], attrs["window_dilations"]
    sliding = Sliding(e, operands[0].shape, op.results[0].shape, *geometry)
    for index, width in sliding.results(lanes_for(operands)):
        totals = [Variable(e, _splat(e, init, width)) for init in inits]
        with nest(e, sliding.window) as tap:
            place = sliding.source(index, tap)
            elements = [sliding.load(x, place, width) for x in operands]
            values = e.apply(op.regions[0], [*(total.get() for total in totals), *elements])
            for total, value in zip(totals, values, strict=True):
                total.set(value)
        for total, result in zip(totals, op.results, strict=True):
            e.store(total.get(), e.pointer(result), sliding.target(index), result.dtype)


def emit_select_and_scatter(e: Emitter, op: ir.Op) -> None:
    """One pass over a window finds the winning tap of each lane, and a second one updates it."""
    (x, source, init), y, attrs, builder = op.operands, op.result, op.attrs, e.builder
    select, scatter = op.regions
    with shared_rows(e, [e.product(y.shape)], 0.2) as (_, start, stop):
        for place, width in vector_loop(e, e.subtract(stop, start), lanes_for([y])):
            e.store(_splat(e, init, width), e.pointer(y), e.add(start, place), y.dtype)
    sliding = Sliding(e, x.shape, source.shape, attrs["window"], attrs["strides"], (1,) * x.ndim)

    def taps(index: Sequence[Number], width: int) -> Iterator[tuple[llvm.Value, Register]]:
        """The place and the number of each tap that is not in the padding."""
        with nest(e, sliding.window) as tap:
            coordinates = [
                builder.sub(coordinate, I64(low))
                for coordinate, (low, _) in zip(
                    sliding.coordinates(index, tap), attrs["padding"], strict=True
                )
            ]
            checks = [
                builder.icmp_unsigned("<", coordinate, n)
                for coordinate, n, pair in zip(
                    coordinates, e.shape(x), attrs["padding"], strict=True
                )
                if pair != (0, 0)
            ]
            with builder.if_then(functools.reduce(builder.and_, checks, I1(1))):
                number = builder.trunc(offset_of(e, tap, strides_of(e, sliding.window)), I32)
                place = offset_of(e, coordinates, strides_of(e, x.shape))
                yield place, registers.splat(builder, number, width)

    def choose(condition: llvm.Value, first: Register, second: Register) -> Register:
        return registers.each_part(functools.partial(builder.select, condition), first, second)

    is_lanewise = attrs["window"][-1:] == attrs["strides"][-1:] == (1,)
    is_lanewise = is_lanewise and attrs["padding"][-1] == (0, 0)
    # Windows that overlap update the same elements, so one core takes them all, in order.
    overlaps = [
        *(n > step for n, step in zip(attrs["window"], attrs["strides"], strict=True)),
        True,
    ]
    for index, width in sliding.results(
        lanes_for([x, y]) if is_lanewise else 1, overlaps.index(True)
    ):
        nobody = registers.splat(builder, I32(-1), width)
        winner = Variable(e, nobody)
        best = Variable(e, registers.splat(builder, registers.zero(x.dtype), width))
        for place, number in taps(index, width):
            element = e.load(e.pointer(x), place, x.dtype, width)
            (keeps,) = e.apply(select, [best.get(), element])
            keeps = builder.and_(keeps, builder.icmp_signed("!=", winner.get(), nobody))
            best.set(choose(keeps, best.get(), element))
            winner.set(choose(keeps, winner.get(), number))
        update = e.load(e.pointer(source), sliding.target(index), y.dtype, width)
        for place, number in taps(index, width):
            old = e.load(e.pointer(y), place, y.dtype, width)
            (new,) = e.apply(scatter, [old, update])
            has_won = builder.icmp_signed("==", winner.get(), number)
            e.store(choose(has_won, new, old), e.pointer(y), place, y.dtype)
