"""Elementwise code against the interpreter, on values at the edges, in vectors and in tails."""

import ml_dtypes
import numpy as np
import pytest
from ir_running import assert_same, build, run
from ml_dtypes import bfloat16

from minirt.compile import ir
from minirt.compile.ir.interpreter import interpret

DTYPES = [
    np.dtype(code)
    for code in ["?", "i1", "u1", "i2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]
]
DTYPES.append(np.dtype(bfloat16))
EXACT = (
    "fma add subtract negate maximum minimum floor ceil round_nearest_even round_nearest_afz real"
)


def edge_values(dtype):
    if dtype == ir.BOOL:
        return np.array([False, True, True])
    if dtype.kind in "iu":
        info = np.iinfo(dtype)
        numbers = [0, 1, 2, 3, 7, info.bits - 1, info.bits, 100, info.max, info.min]
        return np.array(numbers + [-1, -2, -7] * (dtype.kind == "i"), dtype)
    if dtype.kind == "c":
        return np.array([1, -1j, 2.5 + 1j, -3 + 0.25j, 0.5 - 7j], dtype)
    big = float(ml_dtypes.finfo(dtype).max)
    return np.array([0, -0.0, 1, -1, 0.5, 2.5, -3.5, 0.1, 300, big, np.inf, -np.inf, np.nan], dtype)


def pairs(dtype):
    return [grid.ravel() for grid in np.meshgrid(edge_values(dtype), edge_values(dtype))]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_operation(client, dtype):
    names = [name for name, (_, kinds) in ir.ARITHMETIC.items() if ir.kind(dtype) in kinds]
    if dtype.kind == "c":  # The others are NumPy's own loops.
        names = [
            "add",
            "subtract",
            "multiply",
            "divide",
            "negate",
            "abs",
            "sign",
            "real",
            "imag",
            "maximum",
            "minimum",
        ]
    if dtype.itemsize == 2:
        names = [name for name in names if name != "complex"]

    def body(b, x, y):
        results = [b.elementwise(name, *(x, y, x)[: ir.ARITHMETIC[name][0]]) for name in names]
        results += (b.compare(way, x, y) for way in ("EQ", "NE", "LT", "LE", "GT", "GE"))
        if ir.kind(dtype) == "f":
            results += [b.compare("LT", x, y, total_order=True), b.reduce_precision(x, 5, 3)]
        return results

    function = build(body, *pairs(dtype), dynamic=True)
    actual, expected = run(client, function, *pairs(dtype)), interpret(function, pairs(dtype))
    epsilon = float(ml_dtypes.finfo(dtype).eps) if ir.kind(dtype) in "fc" else 0
    for index, name in enumerate([*names, *["comparison"] * (len(actual) - len(names))]):
        tolerance = 0 if name in EXACT.split() else 4 * epsilon
        assert_same([actual[index]], [expected[index]], tolerance, name)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_conversion(client, dtype):
    x = edge_values(dtype)
    alike = [other for other in DTYPES[1:] if other.itemsize == dtype.itemsize and dtype != ir.BOOL]

    def body(b, x):
        there = [b.bitcast_convert(x, other) for other in alike if ir.kind(other) != "f"]
        back = [b.bitcast_convert(y, dtype) for y in there]
        return [*(b.convert(x, other) for other in DTYPES), *there, *back]

    function = build(body, x)
    assert_same(run(client, function, x), interpret(function, [x]))


def test_a_double_is_rounded_once_to_half_precision(client):
    halves = np.arange(0x7BFF, dtype=np.uint16).view(np.float16).astype(np.float64)
    ties = (halves[:-1] + halves[1:]) / 2
    x = np.concatenate([ties, np.nextafter(ties, 0), -np.nextafter(ties, np.inf)])
    (result,) = run(client, build(lambda b, x: b.convert(x, np.float16), x), x)
    np.testing.assert_array_equal(result, x.astype(np.float16))


def test_only_fma_skips_a_rounding(client):
    def body(b, x, z):
        return b.elementwise("fma", x, x, z), b.elementwise(
            "add", b.elementwise("multiply", x, x), z
        )

    x, z = np.full(9, 1 + 2.0**-30), np.full(9, -1 - 2.0**-29)
    fused, plain = run(client, build(body, x, z), x, z)
    assert (set(fused), set(plain)) == ({2.0**-60}, {0})


def test_bfloat16_keeps_the_bits_of_its_nans(client):
    x = np.arange(2**16, dtype=np.uint16).view(np.dtype(bfloat16))
    nans = np.array([0x7F800001, 0xFFFFFFFF], np.uint32).view(np.float32)
    function = build(lambda b, x, y: (b.reverse(x, [0]), b.convert(y, np.dtype(bfloat16))), x, nans)
    moved, narrowed = run(client, function, x, nans)
    np.testing.assert_array_equal(moved.view(np.uint16), x.view(np.uint16)[::-1])
    assert narrowed.view(np.uint16).tolist() == [0x7F81, 0xFFFF]


@pytest.mark.parametrize("dtype", ["i2", "u2", "i4", "u4", "i8", "u8"])
def test_integer_quotients_are_exact_next_to_a_multiple(client, dtype):
    rng, top = np.random.default_rng(0), int(np.iinfo(dtype).max)
    limits = [min(top, 2**bits) for bits in (15, 31, 50, 51, 52, 53, 54, 64) for _ in range(64)]
    y = [int(rng.integers(1, 2 ** int(rng.integers(1, 15)) + 1)) for _ in limits]
    x = [n // k * k - int(rng.integers(2)) for n, k in zip(limits, y, strict=True)]
    function = build(
        lambda b, x, y: [b.elementwise(name, x, y) for name in ("divide", "remainder")],
        *(arrays := [np.array(x, dtype), np.array(y, dtype)]),
    )
    quotients, remainders = (found.tolist() for found in run(client, function, *arrays))
    assert list(zip(quotients, remainders, strict=True)) == list(map(divmod, x, y))
