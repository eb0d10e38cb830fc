"""What JAX refuses, against NumPy: uneven, empty and ragged blocks."""

import functools
import math

import collective_models as model
import numpy as np
from collective_models import assert_blocks, assert_same, from_blocks, on_line
from hypothesis import given, settings
from hypothesis import strategies as st

import minirt as mrt
from minirt import P

seeded = settings(max_examples=80, deadline=None, derandomize=True, database=None)


def cuts(total, parts):
    points = st.lists(st.integers(0, total), min_size=parts - 1, max_size=parts - 1)
    return points.map(lambda inner: np.diff([0, *sorted(inner), total]).tolist())


@st.composite
def placements(draw, shape):
    """A sharding, `sizes`, and the block lengths that they must give."""
    sizes = draw(st.lists(st.integers(1, 3), min_size=1, max_size=2))
    devices = draw(st.permutations(mrt.devices()[:10]))
    mesh = mrt.make_mesh(sizes, ("a", "b")[: len(sizes)], devices=devices)
    entries = [[] for _ in range(len(shape) + 1)]
    for name in draw(st.permutations(mesh.axis_names)):
        entries[draw(st.integers(0, len(shape)))].append(name)
    chosen, lengths = {}, []
    for dim, (length, names) in enumerate(zip(shape, entries, strict=False)):
        factors = [mesh.shape[name] for name in names]
        if draw(st.booleans()):
            chosen[dim] = draw(cuts(length, math.prod(factors)))
        lengths.append(
            chosen.get(dim) or list(map(len, model.nested_split(np.empty(length), factors)))
        )
    return (
        mrt.NamedSharding(mesh, P(*(tuple(names) or None for names in entries[:-1]))),
        chosen,
        lengths,
    )


@seeded
@given(st.data(), st.lists(st.integers(0, 7), max_size=3))
def test_resharding_keeps_the_values_and_gives_the_cut(data, shape):
    x = array = np.arange(math.prod(shape), dtype=np.int16).reshape(shape)
    for _ in range(3):
        sharding, sizes, lengths = data.draw(placements(shape))
        array = mrt.device_put(array, sharding, sizes=sizes)
        assert [list(array.block_sizes(dim)) for dim in range(len(shape))] == lengths
        for shard in array.addressable_shards:
            assert_same(shard.data, x[shard.index])
    assert_same(array, x)


def _ragged(x, counts, perm):
    rows, received = mrt.ragged_all_to_all(x, counts[0], "x")
    return (
        mrt.all_gather(x, "x", tiled=True),
        mrt.ppermute(x, "x", perm),
        rows,
        received,
        np.array([mrt.exclusive_scan(len(x), "x"), *mrt.block_range(mrt.psum(len(x), "x"), "x")]),
    )


def _uneven(x):
    return mrt.psum_scatter(x, "x", tiled=True), mrt.all_to_all(x, "x", 0, 1, tiled=True)


@functools.cache
def launcher(kernel, size, *specs):
    return on_line(kernel, size, in_specs=specs or P("x"), check_vma=False)


@seeded
@given(st.data(), st.lists(st.integers(0, 6), min_size=1, max_size=10), st.integers(0, 3))
def test_collectives_on_ragged_blocks(data, lengths, width):
    size, rng = len(lengths), np.random.default_rng(0)
    blocks = [rng.normal(size=(length, width)) for length in lengths]
    counts = np.array([data.draw(cuts(length, size)) for length in lengths])
    perm = list(enumerate(data.draw(st.permutations(range(size)))))[
        data.draw(st.integers(0, size)) :
    ]
    gathered, permuted, rows, received, places = launcher(_ragged, size, P("x"), P("x"), P())(
        from_blocks(blocks), counts, np.array(perm, int).reshape(-1, 2)
    )
    assert_blocks(gathered, [np.concatenate(blocks)] * size)
    assert_blocks(permuted, model.ppermute(blocks, perm))
    assert_blocks(rows, model.ragged_all_to_all(blocks, counts))
    assert_blocks(received, counts.T)
    even = np.cumsum([0, *map(len, np.array_split(np.empty(sum(lengths)), size))])
    assert_blocks(places, np.stack([np.cumsum(lengths) - lengths, even[:-1], even[1:]], 1))


@seeded
@given(st.integers(1, 10), st.integers(0, 12), st.integers(0, 3))
def test_collectives_that_cut_unevenly(size, length, width):
    blocks = list(np.random.default_rng(0).normal(size=(size, length, width)))
    scattered, exchanged = launcher(_uneven, size)(from_blocks(blocks))
    assert_blocks(scattered, np.array_split(model.psum(blocks), size))
    assert_blocks(exchanged, model.all_to_all(blocks, 0, 1))
