"""Floats of at most 8 bits against ml_dtypes, and those and integers of 2 and 4 against XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from ir_running import build, run
from jax import lax

from minirt.compile import ir
from minirt.compile.ir.interpreter import interpret
from minirt.compile.library.registry import interpret_custom_call
from minirt.compile.stablehlo import read_module

FLOATS = [name for name in dir(jnp) if name.startswith(("float4", "float6_", "float8"))]
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def every(dtype):
    return np.arange(2 ** ir.bit_width(np.dtype(dtype)), dtype=np.uint8).view(dtype)


def assert_same_numbers(found, expected, context=""):
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape), context
    found, expected = (np.asarray(x).astype(np.float64) for x in (found, expected))
    np.testing.assert_array_equal(found, expected, err_msg=context)


@pytest.mark.parametrize("name", FLOATS)
def test_floats_convert_as_in_ml_dtypes(client, name):
    codes = every(name)
    numbers = np.unique(codes.astype(np.float64))
    ties = np.float32([*(numbers[1:] + numbers[:-1]) / 2, *numbers * 1.03125, *numbers * 1.125])
    edges = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 3e38, -1e-45, 1e-45])
    x = np.concatenate([edges, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])

    def body(b, bits, x):
        codes = b.bitcast_convert(bits, name)
        copied = b.bitcast_convert(b.reverse(codes, [0]), np.uint8)
        return b.convert(codes, np.float32), copied, b.bitcast_convert(b.convert(x, name), np.uint8)

    bits = codes.view(np.uint8)
    decoded, copied, encoded = run(client, build(body, bits, x), bits, x)
    assert_same_numbers(decoded, codes.astype(np.float32))
    np.testing.assert_array_equal(copied, bits[::-1])
    is_number = ~np.isnan(x)
    np.testing.assert_array_equal(encoded[is_number], x.astype(name).view(np.uint8)[is_number])
    assert_same_numbers(encoded.view(name), x.astype(name))


def in_common(x, y):
    table = x[:16].reshape(4, 4)
    return [
        *(f(x, y) for f in (lax.add, lax.mul, lax.div, lax.max, lax.lt)),
        x.astype(np.float16),
        (y.astype(np.float32) * 1.7).astype(x.dtype),
        lax.iota(x.dtype, 4),
        lax.select(x > y, x, jnp.asarray(np.resize([1, 0], x.shape), x.dtype)),
        lax.dot(table[:, :1], table[:1]),
        table.at[jnp.array([3, 0])].max(table[jnp.array([1, 1])]),
        lax.bitcast_convert_type(x.reshape(-1, 16 // ir.bit_width(x.dtype)), np.uint16),
    ]


def of_integers(x, y):
    return lax.rem(x, y), x << y, lax.shift_right_logical(x, y), ~x


def of_floats(x, y):
    return lax.sqrt(x), lax.floor(x), lax.is_finite(x), lax.neg(x), lax.nextafter(x, y)


@pytest.mark.parametrize("name", ["int4", "uint2", "float8_e5m2", "float4_e2m1fn"])
def test_programs_give_xlas_results(client, name):
    def program(i, j):
        x, y = (lax.convert_element_type(z, name) for z in (i, j))
        return in_common(x, y), (of_floats if "float" in name else of_integers)(x, y)

    numbers = every(name).astype(np.float32)
    i, j = np.random.default_rng(0).choice(numbers[~np.isnan(numbers)], (2, 304))
    lowered = jax.jit(program).lower(i, j)
    expected = jax.tree.leaves(lowered.compile()(i, j))
    function = read_module(lowered.as_text())
    for found in (
        run(client, function, i, j),
        interpret(function, [i, j], call=interpret_custom_call),
    ):
        for position, (x, y) in enumerate(zip(found, expected, strict=True)):
            assert_same_numbers(x, y, f"result {position}")


@pytest.mark.parametrize("name", ["int4", "float8_e4m3b11fnuz", "float4_e2m1fn"])
def test_sorts_and_products_give_numpys_results(client, name):
    """For types narrower than a byte, XLA refuses these or gets them wrong."""
    bits = ir.bit_width(np.dtype(name))

    def program(i, word):
        x = i.astype(name)
        product = lax.dot(x, x.T, preferred_element_type=np.float32)
        pieces = lax.bitcast_convert_type(word, name)
        return lax.sort(x), jnp.argsort(x), lax.top_k(x, 2)[0], product, x.astype(np.int8), pieces

    i = np.random.default_rng(0).integers(-6, 7, (5, 19)).astype(name).astype(np.float32)
    word, ordered = np.uint16(0x4321), np.sort(i)
    pieces = np.uint8([word >> place & 2**bits - 1 for place in range(0, 16, bits)]).view(name)
    expected = [
        ordered.astype(name),
        np.argsort(i, stable=True),
        ordered[:, :-3:-1].astype(name),
        i @ i.T,
        i.astype(np.int8),
        pieces,
    ]
    found = run(client, read_module(jax.jit(program).lower(i, word).as_text()), i, word)
    for position, (x, y) in enumerate(zip(found, expected, strict=True)):
        assert_same_numbers(x, y, f"result {position}")


def test_bits_are_counted_within_the_width(client):
    """XLA counts those of a byte."""
    x = np.arange(16, dtype=np.uint8)

    def body(b, x):
        x = b.convert(x, "uint4")
        shifted = b.elementwise("shift_right_arithmetic", x, b.constant(1, "uint4"))
        return b.elementwise("count_leading_zeros", x), b.elementwise("popcnt", x), shifted

    function = build(body, x)
    for zeros, ones, shifted in run(client, function, x), interpret(function, [x]):
        assert zeros.tolist() == [4 - n.bit_length() for n in range(16)]
        assert ones.tolist() == [n.bit_count() for n in range(16)]
        assert shifted.tolist() == [n >> 1 | n & 8 for n in range(16)]
