"""Each random element, in the IR, as a function of the key and of its own flat index alone."""

import functools
from collections.abc import Callable

import numpy as np

from minirt.compile import ir
from minirt.compile.random.constants import KEY_PARITY, QUANTILES, ROTATIONS

Key = tuple[ir.Value, ir.Value]
"""Its two uint32 words."""
Generator = Callable[..., ir.Value]
"""From a builder, a key, uint64 indices, a dtype and its own parameters, to the elements."""


def apply(b: ir.Builder, name: str, first: ir.Value, *rest: ir.Value | float) -> ir.Value:
    """Fold the operands with `name`. Numbers take the dtype of the first."""
    others = (x if isinstance(x, ir.Value) else b.constant(x, first.dtype) for x in rest)
    return functools.reduce(lambda x, y: b.elementwise(name, x, y), others, first)


def words(b: ir.Builder, x: ir.Value) -> tuple[ir.Value, ir.Value]:
    """The high and low halves of a uint64."""
    return b.convert(apply(b, "shift_right_logical", x, 32), np.uint32), b.convert(x, np.uint32)


def seed_words(b: ir.Builder, seed: ir.Value) -> Key:
    """As in JAX, a narrow seed's sign does not reach the high word."""
    return words(b, b.convert(b.convert(seed, f"u{seed.dtype.itemsize}"), np.uint64))


def key_words(b: ir.Builder, key: ir.Value) -> Key:
    return b.element(key, 0), b.element(key, 1)


def joined(b: ir.Builder, high: ir.Value, low: ir.Value) -> ir.Value:
    """The uint64 of two halves."""
    shifted = apply(b, "shift_left", b.convert(high, np.uint64), 32)
    return apply(b, "or", shifted, b.convert(low, np.uint64))


def threefry(b: ir.Builder, key: Key, index: ir.Value) -> Key:
    return threefry_2x32(b, key, words(b, index))


def threefry_2x32(b: ir.Builder, key: Key, counter: Key) -> Key:
    keys = [*key, apply(b, "xor", *key, KEY_PARITY)]
    x, y = (apply(b, "add", word, k) for word, k in zip(counter, keys, strict=False))
    for step in range(1, 6):
        for distance in ROTATIONS[(step - 1) % 2]:
            x = apply(b, "add", x, y)
            wrapped = apply(b, "shift_right_logical", y, 32 - distance)
            y = apply(b, "xor", apply(b, "or", apply(b, "shift_left", y, distance), wrapped), x)
        x = apply(b, "add", x, keys[step % 3])
        y = apply(b, "add", y, apply(b, "add", keys[(step + 1) % 3], step))
    return x, y


def stack_words(b: ir.Builder, pair: tuple[ir.Value, ir.Value]) -> ir.Value:
    return b.concatenate([b.reshape(x, (*x.shape, 1)) for x in pair], pair[0].ndim)


def keys(b: ir.Builder, key: Key, index: ir.Value, dtype: ir.DType) -> ir.Value:
    """A new key for each index, along a last axis."""
    return stack_words(b, threefry(b, key, index))


def bits(b: ir.Builder, key: Key, index: ir.Value, dtype: ir.DType) -> ir.Value:
    x, y = threefry(b, key, index)
    return b.convert(apply(b, "xor", x, y), dtype) if dtype.itemsize < 8 else joined(b, x, y)


def _unit(b: ir.Builder, key: Key, index: ir.Value, dtype: ir.DType) -> ir.Value:
    """In [0, 1): random bits as the mantissa of a float in [1, 2). JAX draws 8 for a bfloat16."""
    mantissa = 7 if ir.is_bfloat16(dtype) else np.finfo(dtype).nmant
    unsigned = np.dtype(f"u{dtype.itemsize}")
    drawn = np.dtype(np.uint8) if mantissa < 8 else unsigned
    x = b.convert(bits(b, key, index, drawn), unsigned)
    x = apply(b, "shift_right_logical", x, 8 * drawn.itemsize - mantissa)
    x = apply(b, "or", x, int(np.ones((), dtype).view(unsigned)))
    return apply(b, "subtract", b.bitcast_convert(x, dtype), 1)


def uniform(
    b: ir.Builder, key: Key, index: ir.Value, dtype: ir.DType, low: ir.Value, high: ir.Value
) -> ir.Value:
    low, high = b.convert(low, dtype), b.convert(high, dtype)
    unit, span = _unit(b, key, index, dtype), apply(b, "subtract", high, low)
    if dtype.itemsize == 2:
        return apply(b, "maximum", apply(b, "add", apply(b, "multiply", unit, span), low), low)
    # JAX rounds once, on any CPU that has a fused multiply-add.
    return apply(b, "maximum", b.elementwise("fma", unit, span, low), low)


def bernoulli(b: ir.Builder, key: Key, index: ir.Value, dtype: ir.DType, p: ir.Value) -> ir.Value:
    """`dtype` is that of the comparison."""
    return b.compare("LT", _unit(b, key, index, dtype), b.convert(p, dtype))


def normal(b: ir.Builder, key: Key, index: ir.Value, dtype: ir.DType) -> ir.Value:
    wide = np.dtype(f"f{max(dtype.itemsize, 4)}")
    quantile, above_minus_one = QUANTILES[wide.itemsize], float(np.finfo(wide).epsneg) - 1
    u = apply(b, "add", apply(b, "multiply", _unit(b, key, index, wide), 2), above_minus_one)
    rest = apply(b, "multiply", apply(b, "add", u, 1), apply(b, "subtract", b.constant(1, wide), u))
    w = b.elementwise("negate", b.elementwise("log", rest))
    is_central = b.compare("LT", w, b.constant(quantile.boundary, wide))
    t = b.select(
        is_central,
        apply(b, "subtract", w, quantile.boundary / 2),
        apply(b, "subtract", b.elementwise("sqrt", w), quantile.tail_origin),
    )
    terms = [
        b.select(is_central, b.constant(central, wide), b.constant(outer, wide))
        for central, outer in zip(quantile.centre, quantile.tail, strict=True)
    ]
    total = functools.reduce(lambda p, c: b.elementwise("fma", p, t, c), terms)
    return b.convert(apply(b, "multiply", total, u), dtype)


def high_product(b: ir.Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """The upper half of the full product of two integers, from the products of their halves."""
    half = ir.bit_width(x.dtype) // 2
    shift = "shift_right_arithmetic" if ir.kind(x.dtype) == "i" else "shift_right_logical"

    def halves(z: ir.Value) -> tuple[ir.Value, ir.Value]:
        return apply(b, shift, z, half), apply(b, "and", z, 2**half - 1)

    def multiply_add(p: ir.Value, q: ir.Value, *added: ir.Value) -> ir.Value:
        return apply(b, "add", apply(b, "multiply", p, q), *added)

    (x1, x0), (y1, y0) = halves(x), halves(y)
    lowest = apply(b, "shift_right_logical", multiply_add(x0, y0), half)
    carry, middle = halves(multiply_add(x1, y0, lowest))
    return multiply_add(x1, y1, carry, halves(multiply_add(x0, y1, middle))[0])


def randint(
    b: ir.Builder, key: Key, index: ir.Value, dtype: ir.DType, low: ir.Value, last: ir.Value
) -> ir.Value:
    """From `low` to `last`, inclusive. A fraction of 128 bits scales the span without a division
    or a bias that could be measured."""
    unsigned = np.dtype(np.uint64)
    first = b.convert(low, unsigned)
    span = apply(b, "add", apply(b, "subtract", b.convert(last, unsigned), first), 1)
    upper = bits(b, key, index, unsigned)
    lower = bits(b, key, b.elementwise("not", index), unsigned)
    fraction = apply(b, "multiply", upper, span)
    carry = b.compare("LT", apply(b, "add", fraction, high_product(b, lower, span)), fraction)
    offset = apply(b, "add", high_product(b, upper, span), b.convert(carry, unsigned))
    offset = b.select(b.compare("EQ", span, b.constant(0, unsigned)), upper, offset)
    return b.convert(apply(b, "add", first, offset), dtype)
