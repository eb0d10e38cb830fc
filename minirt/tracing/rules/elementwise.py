"""Operations whose elements are independent: ufuncs, selection, conversion, and filling."""

import math
import platform
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minirt.compile import ir
from minirt.core.dtypes import storage_dtype
from minirt.sharding.partition import Partition
from minirt.tracing.masked import first_masked
from minirt.tracing.promotion import loop_dtypes, result_type
from minirt.tracing.rules.alignment import broadcast_blocks, broadcast_partition
from minirt.tracing.rules.blocks import reduce_block
from minirt.tracing.rules.ufuncs import emit_ufunc
from minirt.tracing.trace import Tracer, current_trace, lift

SIMPLE_EXPONENTS = frozenset({-1, 0.5, 1, 2, 3, 4})
"""The constant exponents for which `power` needs no call of `pow`."""
_IS_X86 = platform.machine() == "x86_64"
"""There NaN, and a float that is too large, convert to the least integer."""
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)


def elementwise(ufunc: np.ufunc, *operands: Any, dtype: DTypeLike | None = None) -> Any:
    """`ufunc(*operands, dtype=dtype)`."""
    if (masked := first_masked(operands)) is not None:
        xs = [*map(masked.lined_up, operands)]
        if ufunc is np.power and xs[1].ndim:  # An exponent that is not selected must raise nothing.
            xs[1] = where(masked.selected, xs[1], xs[1].dtype.type(1))
        found = elementwise(ufunc, *xs, dtype=dtype)
        return tuple(map(masked.holding, found)) if ufunc.nout > 1 else masked.holding(found)
    xs = [*map(lift, operands)]
    if ufunc in _COMPARISONS and all(x.dtype.kind in "biu" for x in xs):
        xs = [_as_comparable(x) for x in xs]
    dtypes = loop_dtypes(ufunc, xs, None if dtype is None else np.dtype(dtype))
    if ufunc is np.power and (simple := _simple_power(xs[0], xs[1], dtypes[0])) is not None:
        return simple
    xs = [*map(convert, xs, dtypes)]
    partition = broadcast_partition(xs)
    b = current_trace().builder
    blocks = emit_ufunc(b, ufunc, broadcast_blocks(xs, partition), dtypes[ufunc.nin :])
    results = tuple(Tracer(block, partition) for block in blocks)
    return results if ufunc.nout > 1 else results[0]


def _as_comparable(x: Tracer) -> Tracer:
    """NumPy compares integers with any Python int, even one that their dtype cannot hold."""
    if not x.weak:
        return x
    number = x.literal
    if number is not None and not -(2**63) <= number < 2**64:
        return lift(np.float64(math.inf if number > 0 else -math.inf))
    fits_all = number is not None and 0 <= number < 128 and not current_trace().is_eager
    return x if fits_all else convert(x, x.dtype)


def _simple_power(base: Tracer, exponent: Tracer, dtype: ir.DType) -> Tracer | None:
    power = exponent.literal
    if not exponent.weak or power not in SIMPLE_EXPONENTS:
        return None
    if power == -1 and dtype.kind in "iu":
        return None
    x = convert(base, dtype)
    if power in (-1, 0.5, 1):
        return elementwise({-1: np.reciprocal, 0.5: np.sqrt, 1: np.positive}[power], x)
    square = elementwise(np.square, x)
    return square if power == 2 else elementwise(np.multiply, square, x if power == 3 else square)


def where(condition: Any, x: Any, y: Any) -> Tracer:
    x, y = lift(x), lift(y)
    dtype = result_type(x, y)
    operands = [convert(x, dtype), convert(y, dtype), convert(condition, ir.BOOL)]
    partition = broadcast_partition([operands[2], *operands[:2]])
    on_true, on_false, chosen = broadcast_blocks(operands, partition)
    return Tracer(current_trace().builder.select(chosen, on_true, on_false), partition)


def convert(x: Any, dtype: DTypeLike) -> Tracer:
    """As `astype`. The result is never weak."""
    x, dtype = lift(x), storage_dtype(dtype, "The result")
    if x.weak and (source := x.unplaced) is not None:
        return Tracer(source, x.partition, dtype)  # The host converts it, and refuses an overflow.
    if x.dtype == dtype and not x.weak:
        return x
    return Tracer(convert_block(current_trace().builder, x.value, dtype), x.partition)


def convert_block(b: ir.Builder, block: ir.Value, dtype: ir.DType) -> ir.Value:
    if block.dtype.kind == "c" and dtype.kind not in "cb":
        block = b.elementwise("real", block)
    if ir.kind(block.dtype) != "f" or dtype.kind not in "iu":
        return b.convert(block, dtype)
    if dtype == np.uint64 and not _IS_X86:
        return b.convert(block, dtype)
    # As in NumPy, it goes through the processor's signed conversion, and then wraps.
    signed = np.dtype(np.int64 if dtype.itemsize == 8 or dtype == np.uint32 else np.int32)
    whole = b.convert(block, signed)
    if _IS_X86:
        least = -(2 ** (8 * signed.itemsize - 1))
        wide = np.float64 if block.dtype == np.float64 else np.float32
        block, limit = b.convert(block, wide), b.constant(-float(least), wide)
        whole = b.select(b.compare("LT", block, limit), whole, b.constant(least, signed))
        if dtype == np.uint64:
            is_large = b.compare("GE", block, limit)
            return b.select(is_large, b.convert(block, dtype), b.convert(whole, dtype))
    return b.convert(whole, dtype)


def real(x: Any) -> Tracer:
    x = lift(x)
    if x.dtype.kind != "c":
        return x
    return Tracer(current_trace().builder.elementwise("real", x.value), x.partition)


def imag(x: Any) -> Tracer:
    x = lift(x)
    if x.dtype.kind != "c":
        return full(x.partition, 0, x.dtype)
    return Tracer(current_trace().builder.elementwise("imag", x.value), x.partition)


def make_complex(real_part: Any, imaginary_part: Any) -> Tracer:
    parts = [lift(real_part), lift(imaginary_part)]
    parts = [convert(x, result_type(*parts, np.float32)) for x in parts]
    partition = broadcast_partition(parts)
    b = current_trace().builder
    return Tracer(b.elementwise("complex", *broadcast_blocks(parts, partition)), partition)


def full(partition: Partition, value: Any, dtype: DTypeLike) -> Tracer:
    [block] = broadcast_blocks([convert(value, dtype)], partition)
    return Tracer(block, partition)


def iota(partition: Partition, axis: int, dtype: DTypeLike = np.int64) -> Tracer:
    """Each element's global index along `axis`."""
    trace = current_trace()
    b = trace.builder
    block = b.iota(ir.INDEX, trace.block_shape(partition), axis)
    if partition.is_sharded(axis):
        block = b.elementwise("add", block, trace.scalar(partition.starts(axis)))
    result = Tracer(b.convert(block, dtype), partition)
    result.is_iota = partition.ndim == 1 and result.dtype in (np.int32, np.int64)
    return result


def check(ok: Any, error: type[Exception], message: str) -> None:
    """Fail the launch unless all of `ok` holds."""
    b, block = current_trace().builder, convert(ok, ir.BOOL).value
    text = message.replace("{", "{{").replace("}", "}}")
    b.check(reduce_block(b, block, range(block.ndim), "and") if block.ndim else block, error, text)
