"""Rules for random bits. They are XLA's, bit for bit, as integer operations that fuse.

Both generators are from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3" (2011).
"""

import math
from collections.abc import Sequence

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from minirt.compile import ir
from minirt.compile.random import generators
from minirt.compile.random.generators import Key, apply, joined, threefry_2x32
from minirt.compile.stablehlo.hlo_ops import HloOp, Rule, static
from minirt.compile.stablehlo.structured import first_along

_PHILOX_MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
_PHILOX_KEY_STEPS = (0x9E3779B9, 0xBB67AE85)


def _split(b: ir.Builder, word: ir.Value) -> Key:
    """XLA puts the low half first."""
    return generators.words(b, word)[::-1]


def _interleave(b: ir.Builder, parts: Sequence[ir.Value], axis: int, length: int) -> ir.Value:
    shape = static(parts[0].shape)
    before, after = shape[:axis], shape[axis + 1 :]
    columns = [b.reshape(x, (*before, shape[axis], 1, *after)) for x in parts]
    joined = b.concatenate(columns, axis + 1)
    return first_along(
        b, b.reshape(joined, (*before, shape[axis] * len(parts), *after)), axis, length
    )


def _threefry(
    b: ir.Builder, state: Sequence[ir.Value], shape: tuple[int, ...], is_wide: bool
) -> tuple[list[ir.Value], ir.Value]:
    """A counter gives one wide word, or two narrow ones that are neighbours along one axis: the
    first of even length, or else the longest."""
    key, start, *rest = state
    counts = list(shape or (1,))
    axis = next((i for i, n in enumerate(counts) if n % 2 == 0), int(np.argmax(counts)))
    length = counts[axis]
    counts[axis] = length if is_wide else (length + 1) // 2
    counter = apply(b, "add", b.reshape(b.iota(np.uint64, [math.prod(counts)]), counts), start)
    words = threefry_2x32(b, _split(b, key), _split(b, counter))
    bits = joined(b, *words[::-1]) if is_wide else _interleave(b, words, axis, length)
    return [key, apply(b, "add", start, math.prod(counts)), *rest], b.reshape(bits, shape)


def _philox_4x32(b: ir.Builder, key: ir.Value, counter: Sequence[ir.Value]) -> list[ir.Value]:
    keys, x = [*_split(b, key)], [half for word in counter for half in _split(b, word)]
    for _ in range(10):
        (low0, high0), (low1, high1) = (
            _split(b, apply(b, "multiply", b.convert(word, np.uint64), multiplier))
            for word, multiplier in zip(x[::2], _PHILOX_MULTIPLIERS, strict=True)
        )
        first = apply(b, "xor", high1, x[1], keys[0])
        third = apply(b, "xor", high0, x[3], keys[1])
        x = [first, low1, third, low0]
        keys = [apply(b, "add", *pair) for pair in zip(keys, _PHILOX_KEY_STEPS, strict=True)]
    return x


def _philox(
    b: ir.Builder, state: Sequence[ir.Value], shape: tuple[int, ...], is_wide: bool
) -> tuple[list[ir.Value], ir.Value]:
    """The counter has two words. In a state of only two, the key is also its high word."""
    key, low, high = (*state, state[0])[:3]

    def advanced(steps: ir.Value | int) -> list[ir.Value]:
        total = apply(b, "add", low, steps)
        return [total, apply(b, "add", high, b.convert(b.compare("LT", total, low), np.uint64))]

    size = math.prod(shape)
    count = math.ceil(size / (2 if is_wide else 4))
    words = _philox_4x32(b, key, advanced(b.iota(np.uint64, [count])))
    if is_wide:
        words = [joined(b, words[1], words[0]), joined(b, words[3], words[2])]
    return [key, *advanced(count)][: len(state)], b.reshape(_interleave(b, words, 0, size), shape)


def _bit_generator(hlo: HloOp) -> Sequence[ir.Value]:
    b, (state,), (dtype, shape) = hlo.b, hlo.operands, hlo.types[1]
    is_threefry = stablehlo.RngAlgorithmAttr(hlo["rng_algorithm"]).value == "THREE_FRY"
    words = [b.element(state, i) for i in range(static(state.shape)[0])]
    generate = _threefry if is_threefry else _philox
    words, bits = generate(b, words, static(shape), dtype.itemsize == 8)
    new_state = b.concatenate([b.reshape(word, [1]) for word in words], 0)
    return [new_state, b.bitcast_convert(b.convert(bits, f"u{dtype.itemsize}"), dtype)]


def _rng(hlo: HloOp) -> ir.Value:
    """The generator without a state of its own. Each use takes a new key from the system."""
    b, (first, second, _), dtype = hlo.b, hlo.operands, hlo.dtype

    def draw() -> ir.Value:
        word = ir.Type(np.dtype(np.uint64))
        (key,) = b.custom_call("entropy", [], [word], effect=True)
        return _philox(b, [key, key], hlo.shape, is_wide=True)[1]

    def fraction() -> ir.Value:
        whole = b.convert(apply(b, "shift_right_logical", draw(), 11), np.float64)
        return apply(b, "multiply", whole, 2.0**-53)

    if ir.kind(dtype) != "f":
        low, high = (b.convert(x, np.uint64) for x in (first, second))
        offset = apply(b, "remainder", draw(), apply(b, "subtract", high, low))
        return b.convert(apply(b, "add", offset, low), dtype)
    low, high = (b.convert(x, np.float64) for x in (first, second))
    if stablehlo.RngDistributionAttr(hlo["rng_distribution"]).value == "NORMAL":  # Box-Muller
        log = b.elementwise("log_plus_one", b.elementwise("negate", fraction()))
        radius = apply(b, "multiply", b.elementwise("sqrt", apply(b, "multiply", log, -2)), high)
        cosine = b.elementwise("cosine", apply(b, "multiply", fraction(), 2 * math.pi))
        return b.convert(apply(b, "add", apply(b, "multiply", radius, cosine), low), dtype)
    offset = apply(b, "multiply", fraction(), apply(b, "subtract", high, low))
    result = b.convert(apply(b, "add", offset, low), dtype)
    return b.select(b.compare("LT", result, second), result, first)  # rounding may reach the end


RULES: dict[str, Rule] = {"rng_bit_generator": _bit_generator, "rng": _rng}
