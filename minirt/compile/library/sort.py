"""`sort`, in the fastest of three ways that its operands and its comparator allow.

One array of plain numbers goes to NumPy's vectorised sort. Keys of any other kind are cut into
digits, and each digit is joined with its element's position and given to that same sort, from the
least significant digit up. A comparator that compares no keys gets a merge sort.
"""

from collections.abc import Sequence

import numpy as np
from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.library.loops import lanes_for, smaller, times, vector_loop
from minirt.compile.library.merge import merge_runs
from minirt.compile.library.sort_keys import DIGIT_BITS, Key, digits_of, keys_of
from minirt.compile.llvm import registers, symbols
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Variable, as_i64
from minirt.compile.llvm.registers import I1, I32, I64, POINTER
from minirt.core import numpy_internals
from minirt.errors import InvalidArgumentError, ResourceExhaustedError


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
    last = x.ndim - 1
    return b.gather(
        x,
        order,
        offset_dims=(),
        collapsed_slice_dims=[last],
        start_index_map=[last],
        index_vector_dim=x.ndim,
        slice_sizes=(1,) * x.ndim,
        operand_batching_dims=range(last),
        start_indices_batching_dims=range(last),
    )


def _order(b: ir.Builder, digits: Sequence[ir.Value]) -> ir.Value:
    """The stable order of each row, as uint32s."""
    shape, order = digits[0].shape, None
    if not isinstance(shape[-1], int) or shape[-1] > 2**DIGIT_BITS:
        fits = b.compare("LE", b.size_value(shape[-1]), b.size_value(2**DIGIT_BITS))
        b.check(fits, InvalidArgumentError, "One device can sort at most 2**32 keys in a row.")
    for digit in reversed(digits):
        current = b.convert(digit if order is None else take_in_rows(b, digit, order), np.uint64)
        shifted = b.elementwise("shift_left", current, b.constant(DIGIT_BITS, np.uint64))
        joined = b.elementwise("or", shifted, b.iota(np.uint64, shape, len(shape) - 1))
        places = b.convert(b.sort([joined], len(shape) - 1, stable=False)[0], np.uint32)
        order = places if order is None else take_in_rows(b, order, places)
    assert order is not None
    return order


def emit(e: Emitter, op: ir.Op) -> None:
    """The results already hold the operands' elements."""
    shape = op.results[0].shape
    n = e.length(shape[-1])
    if runs := op.attrs.get("runs"):
        spare = [e.scratch(e.product([shape[-1], x.dtype.itemsize])) for x in op.results]
        edges = e.scratch(I64(8 * (runs + 1)))
    elif op.regions:
        scratch = [e.scratch(e.product([shape[-1], 16])) for _ in range(2)]
    with e.loop(e.product(shape[:-1])) as i:
        rows = [e.at(e.pointer(x), times(e, i, n), x.dtype) for x in op.results]
        if runs:
            merge_runs(e, op, rows, spare, edges)
        elif op.regions:
            _merge_sort(e, op, rows, n, *scratch)
        elif op.attrs["stable"] and op.result.dtype.kind == "f":
            _sort_floats_stably(e, op.result, rows[0], n)
        else:
            _sort_numbers(e, op.result.dtype, rows[0], n)


def _sort_numbers(e: Emitter, dtype: ir.DType, row: llvm.Value, n: llvm.Value) -> None:
    # For the narrow integers, the stable sort is a radix sort and the faster one.
    symbol = _numpy_sort(dtype, "stable" if dtype.itemsize <= 2 else "quick")
    with e.builder.if_then(e.builder.icmp_signed(">", n, I64(1))):
        failed = e.builder.icmp_signed("<", e.call(symbol, I32, [row, n, POINTER(None)]), I32(0))
        e.fail_if(failed, ResourceExhaustedError, "A sort could not allocate its workspace.")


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
            e.copy(e.at(row, negatives.get(), dtype), aside, times(e, zeros.get(), dtype.itemsize))
            with e.loop(nans.get()) as i:
                nan = e.load(aside, builder.sub(last, i), dtype)
                e.store(nan, row, builder.add(builder.sub(n, nans.get()), i), dtype)


def _merge_sort(
    e: Emitter,
    op: ir.Op,
    rows: Sequence[llvm.Value],
    n: llvm.Value,
    first: llvm.Value,
    second: llvm.Value,
) -> None:
    """Merges runs of positions, of doubling width, and then moves each row's elements."""
    builder, dtypes = e.builder, [x.dtype for x in op.results]
    with e.loop(n) as i:
        e.store(i, first, i, ir.INDEX)
    source, target = Variable(e, first), Variable(e, second)
    passes = builder.sub(I64(64), builder.ctlz(builder.sub(n, I64(1)), I1(0)))
    with e.loop(builder.select(builder.icmp_signed(">", n, I64(1)), passes, I64(0))) as level:
        width = builder.shl(I64(1), level)
        pairs = builder.add(
            builder.lshr(builder.sub(n, I64(1)), builder.add(level, I64(1))), I64(1)
        )
        with e.loop(pairs) as pair:
            start = builder.mul(pair, builder.add(width, width))
            middle = smaller(e, builder.add(start, width), n)
            end = smaller(e, builder.add(middle, width), n)
            left, right = Variable(e, start), Variable(e, middle)
            with e.loop(end, start) as i:
                x, y = (
                    e.load(source.get(), smaller(e, head.get(), builder.sub(end, I64(1))), ir.INDEX)
                    for head in (left, right)
                )
                elements = [
                    e.load(row, place, dtype)
                    for row, dtype in zip(rows, dtypes, strict=True)
                    for place in (y, x)
                ]
                (overtakes,) = e.apply(op.regions[0], elements)
                takes_right = builder.or_(
                    builder.icmp_signed("==", left.get(), middle),
                    builder.and_(builder.icmp_signed("<", right.get(), end), overtakes),
                )
                e.store(builder.select(takes_right, y, x), target.get(), i, ir.INDEX)
                right.set(builder.add(right.get(), builder.zext(takes_right, I64)))
                left.set(builder.add(left.get(), builder.zext(builder.not_(takes_right), I64)))
        merged = target.get()
        target.set(source.get())
        source.set(merged)
    for row, dtype in zip(rows, dtypes, strict=True):
        with e.loop(n) as i:
            element = e.at(row, e.load(source.get(), i, ir.INDEX), dtype)
            e.copy(e.at(target.get(), i, dtype), element, dtype.itemsize)
        e.copy(row, target.get(), as_i64(times(e, n, dtype.itemsize)))
