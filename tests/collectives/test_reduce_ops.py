"""The bitwise and locating ops, and users' own functions, in all three reductions."""

import itertools

import numpy as np
import pytest
from collective_models import assert_blocks, assert_same, from_blocks, on_line, random_array

import minirt as mrt
from minirt import P

UFUNCS = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
}


def identity(op, dtype):
    if dtype.kind == "b":
        return op in ("and", "prod", "min")
    if op in ("min", "max"):
        limits = (
            (np.inf, -np.inf) if dtype.kind == "f" else (np.iinfo(dtype).max, np.iinfo(dtype).min)
        )
        return limits[op == "max"]
    return np.array({"and": -1, "prod": 1}.get(op, 0)).astype(dtype)


@pytest.mark.parametrize(
    ("op", "dtype"),
    [
        *itertools.product(("and", "or", "xor"), ("?", "u2")),
        *(("min", "?"), ("min", "u1"), ("max", "f4"), ("max", "i8"), ("prod", "c16")),
    ],
)
@pytest.mark.parametrize("size", [3, 10])
def test_named_ops(op, dtype, size):
    def kernel(x):
        scattered = mrt.psum_scatter(x, "x", tiled=True, op=op)
        return mrt.all_reduce(x, "x", op), mrt.exclusive_scan(x, "x", op), scattered

    dtype, rng = np.dtype(dtype), np.random.default_rng(0)
    blocks = [random_array(rng, 13, dtype) for _ in range(size)]
    blocks = [np.round(block * 2) if dtype.kind == "c" else block for block in blocks]  # exact
    total, scan, scattered = on_line(kernel, size, interpret=True)(from_blocks(blocks))
    partial = list(itertools.accumulate(blocks, UFUNCS[op]))
    assert_blocks(total, partial[-1:] * size)
    assert_blocks(scan, [np.full(13, identity(op, dtype), dtype), *partial[:-1]])
    assert_same(scattered, partial[-1])


def test_unsigned_numbers_compare_and_convert_by_value():
    blocks = np.array([[0, 7, 2**63 + 1], [2**64 - 1, 8, 5]], np.uint64)
    reduce = on_line(lambda x: (mrt.pmin(x), mrt.pmax(x), mrt.pmean(x)), 2, interpret=True)
    expected = blocks.min(0), blocks.max(0), blocks.mean(0)
    for found, each in zip(reduce(from_blocks(list(blocks))), expected, strict=True):
        assert_blocks(found, [each] * 2)


def locate(values, indices):
    pair = values[0], indices[0]
    one = mrt.all_reduce((values[0, 0], indices[0, 0]), "x", "maxloc")
    return mrt.all_reduce(pair, "x", "minloc"), mrt.all_reduce(pair, "x", "maxloc"), one


@pytest.mark.parametrize(
    ("size", "length", "interpret"), [(4, 3000, False), (9, 40, False), (3, 40, True)]
)
def test_minloc_and_maxloc_agree_with_argmin_and_argmax(size, length, interpret):
    rng = np.random.default_rng(1)
    values = rng.choice(np.float32([0, 1, 2, np.nan]), (size, length), p=[0.3, 0.3, 0.3, 0.1])
    indices = rng.permutation(size * length).reshape(size, length)
    least, greatest, one = on_line(locate, size, out_specs=P(), interpret=interpret)(
        values, indices
    )
    order = np.argsort(indices, axis=0)  # so that NumPy's first is the lowest index
    values, indices = (np.take_along_axis(each, order, 0) for each in (values, indices))
    for found, best in ((least, values.argmin(0)), (greatest, values.argmax(0))):
        assert_same(found[0], values[best, range(length)])
        assert_same(found[1], indices[best, range(length)])
    assert_same(one[1], greatest[1][0])


def compose(first, second):
    """Of the maps x -> a * x + b, with a flag. Associative, and far from commuting."""
    (a, b), flag = first
    (c, d), other = second
    return (a * c, b * c + d), flag != other


def composing(a, b, flags):
    maps = (a[0, ::-1], b[0]), flags[0]
    total = mrt.all_reduce(maps, "x", compose)
    scan = mrt.exclusive_scan(maps, "x", op=compose)
    scattered = mrt.psum_scatter(maps, "x", tiled=True, op=compose)
    last = mrt.all_reduce(b[0, 0], "x", lambda left, right: right)
    return total, scan, scattered, last


def check_composing(run, size, length, gather=mrt.device_get):
    rng = np.random.default_rng(2)
    a, b = rng.integers(-3, 4, (2, size, length))
    a, flags = a.astype(np.int8) % 2 * 2 - 1, b > 0
    total, scan, scattered, last = gather(run(a, b, flags))
    partial = list(itertools.accumulate(zip(zip(a[:, ::-1], b), flags), compose))  # noqa: B905
    flat = [[*maps, flag] for maps, flag in partial]
    for found in (total, scattered):
        for leaf, expected in zip([*found[0], found[1]], flat[-1], strict=True):
            assert_same(leaf, expected)
    for index, leaf in enumerate([*scan[0], scan[1]]):
        zeros = np.zeros_like(flat[0][index])
        assert_same(leaf, np.concatenate([zeros, *(row[index] for row in flat[:-1])]))
    assert last == b[-1, 0]


COMPOSED_SPECS = P(), P("x"), P("x"), P()


@pytest.mark.parametrize(
    ("size", "length", "interpret"),
    [
        (1, 5, False),
        (3, 7, False),
        (3, 3001, False),
        (11, 30, False),
        (11, 3001, False),
        (3, 7, True),
    ],
)
def test_a_function_of_tuples_is_applied_in_rank_order(size, length, interpret):
    run = on_line(composing, size, out_specs=COMPOSED_SPECS, interpret=interpret)
    check_composing(run, size, length)


def picky(left, right):
    if right < 0:
        raise KeyError("negative")
    return mrt.psum(left, "x") if right == 7 else left + right


@pytest.mark.parametrize("interpret", [False, True])
def test_a_function_that_raises_or_communicates_fails_the_launch(interpret):
    run = on_line(lambda x: mrt.all_reduce(x, "x", picky), 3, interpret=interpret)
    with pytest.raises(KeyError, match="negative"):
        run(np.array([1, 2, -1])).block_until_ready()
    with pytest.raises(mrt.InvalidArgumentError, match="may not communicate"):
        run(np.array([1, 7, 1])).block_until_ready()
    assert run(np.array([1, 2, 3])).tolist() == [6, 6, 6]


@pytest.mark.parametrize(
    ("operand", "op", "text"),
    [
        (np.ones(2), "xor", "xor needs bools or integers"),
        (np.ones(2), "minloc", "a pair of a real value and an integer index"),
        ((np.ones(2), 1), "maxloc", "arrays of one shape"),
        ((np.ones(2), np.arange(3)), "maxloc", "length 2 in one and 3 in another"),
        (np.arange(1, 3), lambda a, b: a / b, "op must make a int64"),
        (np.ones(2), "median", "'and', 'or', 'xor', 'minloc', 'maxloc' or a function"),
    ],
)
def test_refusals(operand, op, text):
    def kernel(x):
        return mrt.all_reduce(operand, "x", op)

    with pytest.raises(mrt.Error, match=text):
        on_line(kernel, 2, out_specs=P(), interpret=True)(np.zeros(2))


def test_a_compiled_function_must_return_an_element():
    with pytest.raises(mrt.CompileError, match=r"op must make a int64 of two.*returns float64"):
        on_line(lambda x: mrt.all_reduce(x, "x", lambda a, b: a / b), 2)(np.arange(2))
