"""Every collective against NumPy: dtypes, ranks, strides and tuples."""

import collections

import collective_models as model
import numpy as np
import pytest
from collective_models import DTYPES, assert_blocks, assert_same, from_blocks, on_line, random_array

import minirt as mrt
from minirt import P
from minirt.collectives.transport.limits import EAGER_LIMIT
from minirt.native.strided_native import NONTEMPORAL_BYTES

RING = [(0, 1), (1, 2), (2, 0)]
Pair = collections.namedtuple("Pair", "first second")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def columns(rng, dtypes, length):
    """For each dtype: three blocks, and the array that they make."""
    blocks = [[random_array(rng, length, dtype) for _ in range(3)] for dtype in dtypes]
    return blocks, tuple(map(from_blocks, blocks))


def test_sums_of_every_dtype(rng):
    @mrt.shard_map(mesh=model.line(3), in_specs=P("x"), out_specs=P("x"))
    def kernel(xs):
        return mrt.psum(xs), mrt.pmean(xs), mrt.exclusive_scan(xs), mrt.all_reduce(xs, "x", "prod")

    for length in (0, 1, 7, EAGER_LIMIT + 1):
        blocks, arrays = columns(rng, DTYPES, length)
        for given, total, mean, scan, product in zip(blocks, *kernel(arrays), strict=True):
            assert_blocks(total, [model.psum(given)] * 3)
            assert_blocks(scan, model.exclusive_scan(given))
            is_exact = given[0].dtype.kind in "biu"
            expected = model.psum([x.astype(float) if is_exact else x for x in given]) / 3
            np.testing.assert_allclose(mean, np.tile(expected, 3), rtol=1e-6, strict=True)
            expected = np.tile(model.fold(np.multiply, given), 3)
            if expected.dtype.kind == "c":  # NumPy may fuse the multiplications and additions
                np.testing.assert_allclose(product, expected, rtol=1e-5, strict=True)
            else:
                assert_same(product, expected)


def test_extremes_of_every_real_dtype_pass_nan_on(rng):
    kernel = on_line(lambda xs: (mrt.pmin(xs, "x"), mrt.pmax(xs, "x")), 3)
    for length in (4, EAGER_LIMIT):
        blocks, _ = columns(rng, DTYPES[:-2], length)
        for member in range(3):
            blocks[-1][member][member] = blocks[-2][member][member] = np.nan
        for given, low, high in zip(blocks, *kernel(tuple(map(from_blocks, blocks))), strict=True):
            assert_blocks(low, [model.fold(np.minimum, given)] * 3)
            assert_blocks(high, [model.fold(np.maximum, given)] * 3)


def test_moves_of_every_item_size(rng):
    def kernel(xs):
        return (
            mrt.all_gather(xs, "x", tiled=True),
            mrt.all_to_all(xs, "x", 0, 0, tiled=True),
            mrt.pbroadcast(xs, "x", 1),
            mrt.ppermute(xs, "x", RING),
            mrt.psum_scatter(xs, "x", tiled=True),
        )

    launch = on_line(kernel, 3)
    for length in (0, 2, 7, EAGER_LIMIT + 1):
        blocks, arrays = columns(rng, ["?", "i2", "f4", "u8", "c16"], length)
        for given, *found in zip(blocks, *launch(arrays), strict=True):
            assert_blocks(found[0], [np.concatenate(given)] * 3)
            assert_blocks(found[1], model.all_to_all(given, 0, 0))
            assert_blocks(found[2], [given[1]] * 3)
            assert_blocks(found[3], model.ppermute(given, RING))
            assert_blocks(found[4], np.array_split(model.psum(given), 3))


def test_scalars_keep_their_dtype_and_tuples_their_class():
    @mrt.pmap
    def kernel(small, real, flag):
        total = mrt.psum(Pair(small, (real, None, flag)))
        return (
            total,
            mrt.psum(1),
            mrt.all_gather(small),
            mrt.ppermute(real, None, [(0, 2)]),
            mrt.pbroadcast(flag, None, 1),
            mrt.exclusive_scan(total.first),
            mrt.psum_scatter(np.arange(3) * small),
            mrt.psum(np.array(real)),
            mrt.psum(()),
        )

    small, real = np.int8([100, 20, 3]), np.float32([0.5, 1, 2])
    total, count, gathered, moved, flag, scan, part, zero_d, empty = kernel(
        small, real, np.array([True, False, True])
    )
    assert type(total) is Pair and total.second[1] is None and empty == ()
    assert_same(total.first, np.int8([123] * 3))
    assert_same(total.second[0], np.float32([3.5] * 3))
    assert_same(total.second[2], np.int32([2] * 3))
    assert_same(count, [3] * 3)
    assert_same(gathered, [small] * 3)
    assert_same(moved, np.float32([0, 0, 0.5]))
    assert_same(flag, [False] * 3)
    assert_same(scan, np.int8([0, 123, -10]))
    assert_same(part, [0, 123, 246])
    assert_same(zero_d, np.float32([3.5] * 3))


def test_every_axis_of_a_cube(rng):
    def kernel(x, a, b):
        return (
            mrt.all_gather(x, axis=a),
            mrt.all_gather(x, axis=a, tiled=True),
            mrt.all_to_all(x, None, a, b),
            mrt.all_to_all(x, None, a, b, tiled=True),
            mrt.psum_scatter(x, scatter_dimension=a),
            mrt.psum_scatter(x, scatter_dimension=b, tiled=True),
            mrt.with_halo(x, 2, axis=b),
        )

    launch = mrt.pmap(kernel, in_axes=(0, None, None))
    for a in range(-3, 3):
        for b in range(-3, 3):
            shape = [6, 9, 12]
            shape[a] = 3
            x = random_array(rng, (3, *shape), np.int16)
            found, blocks, total = launch(x, a, b), list(x), model.psum(list(x))
            assert_same(found[0], [np.stack(blocks, a)] * 3)
            assert_same(found[1], [np.concatenate(blocks, a)] * 3)
            assert_same(found[2], [np.stack([y.take(j, a) for y in x], b) for j in range(3)])
            assert_same(found[3], model.all_to_all(blocks, a, b))
            assert_same(found[4], np.moveaxis(total, a, 0))
            assert_same(found[5], np.split(total, 3, b))
            assert_same(found[6], np.pad(x, [(0, 0)] + [(2 * (d == b % 3),) * 2 for d in range(3)]))


def window(memory, layout):
    """A 2-d view of any strides. The kernel and the model both take theirs through this."""
    offset, rows, columns, row_step, column_step = layout
    return np.lib.stride_tricks.as_strided(
        memory[offset:], (rows, columns), (8 * row_step, 8 * column_step)
    )


def test_any_strides_as_input_and_as_out_even_overlapping(rng):
    def kernel(start, which, source, target):
        memory = start.copy()
        x, out = window(memory, source), window(memory, target)
        if which == 0:
            result = mrt.psum(x, out=out)
        elif which == 1:
            result = mrt.exclusive_scan(x, out=out)
        elif which == 2:
            result = mrt.pbroadcast(x, None, 2, out=out)
        elif which == 3:
            result = mrt.ppermute(x, None, ((0, 1), (1, 2)), out=out)
        elif which == 4:
            result = mrt.all_to_all(x, None, 0, 0, out=out)
        elif which == 5:
            result = mrt.all_gather(x[:1], tiled=True, out=out)
        elif which == 6:
            result = mrt.psum_scatter(x, tiled=True, out=out[:1])
        else:
            result, _ = mrt.ragged_all_to_all(x, (1, 1, 1), out=out)
        if result.ctypes.data != out.ctypes.data:
            raise ValueError("the result is not out")
        return memory

    models = [
        lambda xs: [model.psum(xs)] * 3,
        model.exclusive_scan,
        lambda xs: [xs[2]] * 3,
        lambda xs: model.ppermute(xs, [(0, 1), (1, 2)]),
        lambda xs: model.all_to_all(xs, 0, 0),
        lambda xs: [np.concatenate([x[:1] for x in xs])] * 3,
        lambda xs: np.split(model.psum(xs), 3),
        lambda xs: model.all_to_all(xs, 0, 0),
    ]
    launch = mrt.pmap(kernel, in_axes=(0, None, None, None))
    for n in (1, 5, EAGER_LIMIT // 8 + 3):
        layouts = [
            (0, 3, n, n, 1),
            (1, 3, n, n, 1),
            (6 * n, 3, n, n, 1),
            (0, 3, n, 1, 3),
            (3 * n - 1, 3, n, -n, -1),
            (3 * n, 3, n, 2 * n, 2),
        ]
        start = random_array(rng, (3, 9 * n))
        for which, results_of in enumerate(models):
            for source in [*layouts, (2, 3, n, 0, 1)]:
                results = results_of([window(row, source).copy() for row in start])
                for target in layouts:
                    expected = start.copy()
                    for row, result in zip(expected, results, strict=True):
                        window(row, target)[: len(result)] = result
                    found = np.asarray(launch(start, which, source, target))
                    assert np.array_equal(found, expected), (n, which, source, target)


def test_out_takes_tuples_that_swap_the_inputs_and_converted_views(rng):
    def kernel(x, y, flags):
        mrt.psum((x, y), out=(y, x))
        counts = np.zeros((len(flags), 2), np.int32)
        mrt.psum(flags[::-1], out=counts[:, 1])
        received = np.zeros(6, np.int64)
        mrt.ragged_all_to_all(
            x[:3], [0, 3, 0], out=(np.empty(9 * (mrt.axis_index() == 1)), received[::2])
        )
        return x, y, counts, received

    launch = mrt.pmap(kernel, donate_argnums=(0, 1))
    for length in (3, EAGER_LIMIT):
        x, y = random_array(rng, (2, 3, length))
        flags = random_array(rng, (3, length), bool)
        found = launch(x, y, flags)
        assert_same(found[0], [model.psum(list(y))] * 3)
        assert_same(found[1], [model.psum(list(x))] * 3)
        assert_same(np.asarray(found[2])[..., 1], [model.psum(list(flags))[::-1]] * 3)
        assert_same(found[3], [[0] * 6, [3, 0] * 3, [0] * 6])


def test_halos_of_overlapping_blocks_do_not_depend_on_their_size():
    @mrt.shard_map(mesh=model.line(3), in_specs=(P("x"), P()), out_specs=P("x"))
    def kernel(x, length):
        block = x.reshape(-1, 1) + np.zeros(length)
        mrt.halo_exchange((block, block[1:-1]), axis=0, periodic=True)
        return block[:, 0].copy()

    expected = kernel(np.arange(24.0), 1).tolist()
    for _ in range(20):
        assert kernel(np.arange(24.0), EAGER_LIMIT).tolist() == expected


def test_very_long_copies_have_exact_ends_at_any_alignment(rng):
    @mrt.shard_map(mesh=model.line(2), in_specs=P("x"), out_specs=P("x"), interpret=True)
    def kernel(x):
        block, moved = x.copy(), np.zeros_like(x)
        mrt.ppermute(x[1, 2:], "x", [(0, 1), (1, 0)], out=moved[1, 1:-1])
        mrt.halo_exchange(block[:, 1:-1], axis=0, periodic=True)
        return block, moved

    x = rng.integers(1, 256, (6, NONTEMPORAL_BYTES + 37), np.uint8)
    halos, moved = x.copy(), np.zeros_like(x)
    halos[[0, 2, 3, 5], 1:-1], moved[[1, 4], 1:-1] = x[[4, 4, 1, 1], 1:-1], x[[4, 1], 2:]
    assert all(map(np.array_equal, kernel(x), (halos, moved)))


def test_one_halo_exchange_for_each_axis_fills_the_corners(rng):
    @mrt.shard_map(
        mesh=mrt.make_mesh((2, 3), ("a", "b")),
        in_specs=(P("a", "b"), P(), P()),
        out_specs=P("a", "b"),
    )
    def kernel(x, width, periodic):
        padded = mrt.with_halo(x, width)
        mrt.halo_exchange(padded, "a", axis=0, width=width, periodic=periodic)
        mrt.halo_exchange(padded.T, "b", axis=0, width=width, periodic=periodic)
        return padded

    x = random_array(rng, (7, 8), np.float32)
    for width in range(3):
        for periodic in (False, True):
            whole = np.pad(x, width, "wrap" if periodic else "constant")
            expected = [
                whole[top : bottom + 2 * width, left : right + 2 * width]
                for top, bottom in [(0, 4), (4, 7)]
                for left, right in [(0, 3), (3, 6), (6, 8)]
            ]
            assert_blocks(kernel(x, width, periodic), expected)
    with pytest.raises(mrt.InvalidArgumentError, match="thinner"):
        kernel(x, 3, False).block_until_ready()


def test_bad_run_time_arguments_fail_the_launch():
    def kernel(x, which, table):
        if which == 0:
            mrt.psum(x, out=np.empty(5))
        elif which == 1:
            mrt.all_gather(x, axis=2)
        elif which == 2:
            mrt.psum_scatter(x)
        elif which == 3:
            mrt.pbroadcast(x, "x", 3)
        elif which == 4:
            mrt.ppermute(x, "x", table)
        elif which == 5:
            mrt.ragged_all_to_all(x, table[0])
        else:
            mrt.block_range(-1)
        return x

    launch = on_line(kernel, 3, (P("x"), P(), P()))
    for which, table, message in [
        (0, [[0]], "out= has length 5"),
        (1, [[0]], "axis 2 is out of range"),
        (2, [[0]], "tiled=True"),
        (3, [[0]], "source is 3"),
        (4, [[0, 3]], "names member 3"),
        (4, [[0, 1], [0, 2]], "source twice"),
        (4, [[0, 1], [2, 1]], "target twice"),
        (4, [[0, 1, 2]], "pairs"),
        (5, [[1, 1]], "2 entries"),
        (5, [[3, -1, 0]], "2 rows of x are left"),
        (5, [[1, 0, 0]], "adds up to 1"),
        (6, [[0]], "negative"),
    ]:
        with pytest.raises(mrt.InvalidArgumentError, match=message):
            launch(np.ones(6), which, np.array(table)).block_until_ready()


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (lambda x: mrt.pmax(x[0] * 1j), "needs ordered values"),
        (lambda x: mrt.all_reduce(x, "x", "xor"), "op is 'xor'"),
        (lambda x: mrt.psum("text"), "x must be a number"),
        (lambda x: mrt.psum(x, out=x), "read-only"),
        (lambda x: mrt.pmean(len(x), out=(x,)), "out must be an array"),
        (lambda x: mrt.psum(x, 0), "axis_name must be a name"),
        (lambda x: mrt.psum(x, [[0, 1]]), "ReplicaGroups"),
        (lambda x: mrt.all_gather(x, tiled=len(x) > 1), "known when the kernel is compiled"),
        (lambda x: mrt.all_to_all(x, "x", 0), "concat_axis is missing"),
        (lambda x: mrt.all_gather(x[0], tiled=True), "no dimension"),
        (lambda x: mrt.ppermute(x, "x", (0, 1)), "pairs of integers"),
        (lambda x: mrt.psum(x, axis="x"), "unexpected keyword"),
    ],
)
def test_bad_types_are_refused_at_the_call(kernel, message):
    with pytest.raises(mrt.CompileError, match=message):
        on_line(kernel, 2)(np.ones(4))


def test_a_collective_outside_a_kernel_says_so():
    with pytest.raises(mrt.FailedPreconditionError, match="psum was called outside a kernel"):
        mrt.psum(1.0, "x")
