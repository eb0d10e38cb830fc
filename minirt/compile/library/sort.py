"""`sort`, in the fastest of three ways that its operands and its comparator allow.

One array of plain numbers goes to NumPy's vectorised sort. Other keys become unsigned digits, and
each digit is joined with its element's position and given to that same sort, from the least
significant digit up. A comparator that compares no keys gets a merge sort.
"""

import itertools
from collections.abc import Sequence

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.ir.index_maps import Windows
from minirt.compile.library import sort_native
from minirt.compile.library.loops import call_routine, lanes_for, record, shared_rows, vector_loop
from minirt.compile.library.merge import merge_sort
from minirt.compile.library.partition import partition
from minirt.compile.library.sort_keys import Key, digits_of, keys_of
from minirt.compile.llvm import parallel, registers, symbols
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable
from minirt.compile.llvm.numbers import Number
from minirt.compile.llvm.registers import I1, I64
from minirt.core import numpy_internals
from minirt.errors import InvalidArgumentError

_POSITION_BITS = 32


@symbols.finder("sort")
def _numpy_sort(dtype: str, kind: str) -> int:
    return numpy_internals.sort_function(np.dtype(dtype), kind)


def expand(b: ir.Builder, op: ir.Op) -> Sequence[ir.Value]:
    """Every sort that remains is along the last axis."""
    first, axis = op.operands[0], op.attrs["axis"]
    last = first.ndim - 1
    swap = [last if i == axis else axis if i == last else i for i in range(first.ndim)]
    rows, keys = (
        [b.transpose(x, swap) for x in op.operands],
        None if "runs" in op.attrs else keys_of(b, op),
    )
    if keys is None:
        results = b.emit(
            "sort", rows, [x.type for x in rows], {**op.attrs, "axis": last}, op.regions
        )
    elif len(rows) == 1 and keys == [Key(first)] and _numpy_sorts(first.dtype):
        results = b.sort(rows, last, stable=op.attrs["stable"])
    else:
        order = _order(b, [b.transpose(digit, swap) for key in keys for digit in digits_of(b, key)])
        results = tuple(
            b.convert(order, x.dtype) if _counts_along(x, axis) else take_in_rows(b, row, order)
            for x, row in zip(op.operands, rows, strict=True)
        )
    return [b.transpose(x, swap) for x in results]


def _numpy_sorts(dtype: ir.DType) -> bool:
    return dtype.kind != "c" and ir.widened(dtype) == dtype


def _counts_along(x: ir.Value, axis: int) -> bool:
    return x.op is not None and x.op.name == "iota" and x.op.attrs["axis"] == axis


def take_in_rows(b: ir.Builder, x: ir.Value, order: ir.Value) -> ir.Value:
    last, rows = (x.ndim - 1,), tuple(range(x.ndim - 1))
    return b.gather(x, order, order.shape, Windows((), last, last, x.ndim, rows, rows))


def _order(b: ir.Builder, digits: Sequence[ir.Value]) -> ir.Value:
    """The stable order of each row, as uint32s."""
    shape, order = digits[0].shape, None
    if not isinstance(shape[-1], int) or shape[-1] > 2**_POSITION_BITS:
        fits = b.compare("LE", b.size_value(shape[-1]), b.size_value(2**_POSITION_BITS))
        b.check(fits, InvalidArgumentError, "One device can sort at most 2**32 keys in a row.")
    for digit in reversed(digits):
        current = digit if order is None else take_in_rows(b, digit, order)
        if digit.dtype.itemsize == 8:
            places = b.convert(_order_of_long_keys(b, current), np.uint32)
        else:
            places = b.convert(sorted_rows(b, with_positions(b, current)), np.uint32)
        order = places if order is None else take_in_rows(b, order, places)
    assert order is not None
    return order


def with_positions(b: ir.Builder, high: ir.Value, width: ir.Value | None = None) -> ir.Value:
    """uint64s with each element's position in their low bits, 32 or `width` of them."""
    width = width or b.constant(_POSITION_BITS, np.uint64)
    shifted = b.elementwise("shift_left", b.convert(high, np.uint64), width)
    return b.elementwise("or", shifted, b.iota(np.uint64, high.shape, high.ndim - 1))


def sorted_rows(b: ir.Builder, x: ir.Value) -> ir.Value:
    return b.sort([x], x.ndim - 1, stable=False)[0]


def _order_of_long_keys(b: ir.Builder, keys: ir.Value) -> ir.Value:
    """Sorts by as many of the bits in which keys differ as fit beside a position. That leaves few
    ties, if any, for the other bits to break."""
    op, word = b.elementwise, b.constant(64, np.uint64)

    def bits_of(x: ir.Value) -> ir.Value:
        return op("subtract", word, op("count_leading_zeros", x))

    least, most = (
        b.reduce([keys], [b.constant(init, np.uint64)], range(keys.ndim), name)[0]
        for name, init in (("minimum", 2**64 - 1), ("maximum", 0))
    )
    width = bits_of(
        b.convert(b.size_value(b.size_max(b.size_sub(keys.shape[-1], 1), 0)), np.uint64)
    )
    needed = op("add", bits_of(op("subtract", most, least)), width)
    dropped = op("subtract", op("maximum", needed, word), word)
    high = op("shift_right_logical", op("subtract", keys, least), dropped)
    words = sorted_rows(b, with_positions(b, high, width))
    return b.custom_call("break_ties", [words, keys, least, dropped, width], [keys.type])[0]


def select(b: ir.Builder, x: ir.Value, ranks: ir.Value) -> ir.Value:
    """`np.partition` along the last axis, for a vector of int64 `ranks` that count from 0."""
    if not _numpy_sorts(x.dtype):
        return sorted_rows(b, x)
    return b.custom_call("select", [x, ranks], [x.type])[0]


def _sorter(e: Emitter, dtype: ir.DType) -> llvm.Value:
    # For the narrow integers, the stable sort is a radix sort and the faster one.
    symbol = _numpy_sort(dtype, "stable" if dtype.itemsize <= 2 else "quick")
    fields: dict[str, Number] = {"itemsize": dtype.itemsize, "sort": e.address(symbol)}
    fields["is_uint64"] = int(dtype == np.uint64)
    if dtype.itemsize > 2:
        fields["partition"] = e.address(partition(dtype, "LT"))
        fields["partition_ties"] = e.address(partition(dtype, "LE"))
    return record(e, sort_native.Sorter, fields)


def _sort_numbers(e: Emitter, dtype: ir.DType, row: llvm.Value, n: llvm.Value) -> None:
    call_routine(e, sort_native.sort_row, "A sort", _sorter(e, dtype), row, n)


def _workspaces(e: Emitter, sizes: Sequence[Number]) -> list[llvm.Value]:
    """A chunk may ask for memory only once."""
    ends = list(itertools.accumulate((e.round_up(size, 64) for size in sizes), e.add))
    memory = e.scratch(ends[-1])
    return [e.offset(memory, start) for start in (0, *ends[:-1])]


def emit(e: Emitter, op: ir.Op) -> None:
    """The results already hold the operands' elements."""
    *outer, length = op.results[0].shape
    n = e.length(length)
    cycles = e.multiply(e.product([length]), 100 if op.regions else 12)
    with parallel.ranges(e, e.product(outer), cycles) as (first, last):
        if op.regions:
            sizes = [e.product([length, x.dtype.itemsize]) for x in op.results]
            *spare, edges = _workspaces(e, [*sizes, 8 * (op.attrs.get("runs", 0) + 1)])
        with e.loop(last, first) as i:
            rows = [e.at(e.pointer(x), e.multiply(i, n), x.dtype) for x in op.results]
            if op.regions:
                merge_sort(e, op, rows, spare, edges)
            elif op.result.dtype.kind == "f":  # Else the order of ties would depend on the cores.
                _sort_floats_stably(e, op.result, rows[0], n)
            else:
                _sort_numbers(e, op.result.dtype, rows[0], n)


def emit_select(e: Emitter, op: ir.Op) -> None:
    (x, ranks), y = op.operands, op.result
    parallel.copy(e, e.pointer(y), e.pointer(x), e.nbytes(x))
    n, count = e.product(x.shape[-1:]), e.product(x.shape[:-1])
    with parallel.ranges(e, count, e.multiply(n, 4)) as (first, last), e.loop(last, first) as i:
        arguments = (
            e.at(e.pointer(y), e.multiply(i, n), y.dtype),
            n,
            e.pointer(ranks),
            e.size(ranks),
        )
        call_routine(e, sort_native.select_in_row, "A sort", _sorter(e, y.dtype), *arguments)


def emit_break_ties(e: Emitter, op: ir.Op) -> None:
    (words, keys, *bits), n = op.operands, e.product(op.result.shape[-1:])
    numbers = e.words([e.scalars[x] for x in bits])
    with shared_rows(e, [e.product(keys.shape[:-1]), n], 2) as ((row,), start, stop):
        rows = (e.at(e.pointer(x), e.multiply(row, n), x.dtype) for x in (op.result, words, keys))
        arguments = _sorter(e, keys.dtype), *rows, n, start, stop, numbers
        call_routine(e, sort_native.break_ties, "A sort", *arguments)


def _sort_floats_stably(e: Emitter, array: ir.Value, row: llvm.Value, n: llvm.Value) -> None:
    """Only zeros and NaNs can tie with other bits. If the row has a -0 or a NaN, they are set
    aside before the unstable sort, zeros from the front and NaNs from the back, and put back."""
    builder, dtype, integer = e.builder, array.dtype, np.dtype(f"i{array.dtype.itemsize}")
    minus_zero = registers.constant(np.array(-0.0, dtype).view(integer))
    found, last = Variable(e, I1(0)), builder.sub(n, I64(1))
    for i, width in vector_loop(e, n, lanes_for([array])):
        x, bits = e.load(row, i, dtype, width), e.load(row, i, integer, width)
        mask = builder.icmp_signed("==", bits, registers.splat(builder, minus_zero, width))
        mask = builder.or_(mask, builder.fcmp_unordered("uno", x, x))
        found.set(builder.or_(found.get(), registers.any_lane(builder, mask)))
    with builder.if_else(found.get()) as (with_ties, plain):
        with plain:
            _sort_numbers(e, dtype, row, n)
        with with_ties:
            aside = e.scratch(e.product([array.shape[-1], dtype.itemsize]))
            negatives, zeros, nans = counts = [Variable(e, I64(0)) for _ in range(3)]
            with e.loop(n) as i:
                x = e.load(row, i, dtype)
                e.store(x, aside, zeros.get(), dtype)
                e.store(x, aside, builder.sub(last, nans.get()), dtype)
                kinds = [
                    builder.fcmp_ordered(test, x, registers.zero(dtype)) for test in ("<", "==")
                ]
                kinds.append(builder.fcmp_unordered("uno", x, x))
                for count, is_counted in zip(counts, kinds, strict=True):
                    count.set(builder.add(count.get(), builder.zext(is_counted, I64)))
            _sort_numbers(e, dtype, row, n)
            e.copy(
                e.at(row, negatives.get(), dtype), aside, e.multiply(zeros.get(), dtype.itemsize)
            )
            with e.loop(nans.get()) as i:
                nan = e.load(aside, builder.sub(last, i), dtype)
                e.store(nan, row, builder.add(builder.sub(n, nans.get()), i), dtype)
