"""Seeded random meshes, specs, axes and dtypes give what real JAX gives."""

import math
import random

import jax
import numpy as np
import pytest
from jax import lax

import minirt as mrt

NAMES = ("a", "b", "c")
SHAPES = [(4,), (5,), (2, 3), (4, 2), (1, 3), (3, 4), (2, 2, 2), (2, 3, 2), (2, 1, 3)]
DTYPES = ["int8", "uint16", "int32", "int64", "uint64", "float32", "float64"]


def random_meshes(pick):
    shape = pick.choice(SHAPES)
    names, ids = NAMES[: len(shape)], pick.sample(range(12), math.prod(shape))
    ours = mrt.Mesh(np.array([mrt.devices()[i] for i in ids]).reshape(shape), names)
    theirs = jax.sharding.Mesh(np.array([jax.devices()[i] for i in ids]).reshape(shape), names)
    return ours, theirs


def random_entries(pick, names, rank):
    entries = [[] for _ in range(rank)]
    for name in pick.sample(names, pick.randint(0, len(names))):
        pick.choice(entries).append(name)
    return [tuple(entry) or None for entry in entries]


@pytest.mark.parametrize("seed", range(60))
def test_devices_hold_the_same_indices(seed):
    pick = random.Random(seed)
    ours, theirs = random_meshes(pick)
    shape = [ours.size * pick.randint(1, 2) for _ in range(pick.randint(1, 3))]
    entries = random_entries(pick, ours.axis_names, pick.randint(1, len(shape)))
    sharding = mrt.NamedSharding(ours, mrt.P(*entries))
    expected = jax.NamedSharding(theirs, jax.P(*entries)).devices_indices_map(tuple(shape))
    expected = {device.id: index for device, index in expected.items()}
    assert {d.id: index for d, index in sharding.devices_indices_map(shape).items()} == expected
    x = np.arange(math.prod(shape)).reshape(shape)
    for shard in mrt.device_put(x, sharding).addressable_shards:
        np.testing.assert_array_equal(shard.data, x[expected[shard.device.id]])


def collectives(api, axes, perm, groups, split, concat, full, permuted):
    """The same text for both libraries."""

    def kernel(x):
        return (
            api.psum(x, axes),
            api.pmin(x, axes),
            api.pmax(x, axes, axis_index_groups=groups),
            api.all_gather(x, axes, axis=concat, tiled=True),
            api.all_gather(x, axes, axis=split, axis_index_groups=groups)[0],
            api.psum_scatter(x, axes, scatter_dimension=split, tiled=True),
            api.all_to_all(x, axes, split, concat, tiled=True),
            api.ppermute(x, permuted, perm),
            full((1, 1), api.axis_index(axes) * 100 + api.axis_size(axes), np.int64),
        )

    return kernel


# Compiling is slow, and interpret mode calls the same native collectives.
@pytest.mark.parametrize(("seed", "interpret"), [(seed, seed >= 8) for seed in range(48)])
def test_collectives_give_the_same_blocks(seed, interpret):
    pick = random.Random(seed)
    ours, theirs = random_meshes(pick)
    axes = tuple(pick.sample(ours.axis_names, pick.randint(1, len(ours.axis_names))))
    size = math.prod(ours.shape[name] for name in axes)
    perm = list(zip(*(pick.sample(range(size), size) for _ in "st"), strict=True))[
        pick.randrange(2) :
    ]
    order = pick.sample(range(size), size)
    groups = [order[: size // 2], order[size // 2 :]] if size % 2 == 0 and len(axes) == 1 else None
    settings = axes, perm or [(0, 0)], groups, pick.randrange(2), pick.randrange(2)
    given = random_entries(pick, ours.axis_names, 2)
    everywhere = tuple(pick.sample(ours.axis_names, len(ours.axis_names)))
    x = (
        np.random.default_rng(seed)
        .integers(0, 10, (ours.size * size,) * 2)
        .astype(pick.choice(DTYPES))
    )

    found = mrt.shard_map(
        collectives(mrt, *settings, np.full, axes),
        mesh=ours,
        in_specs=mrt.P(*given),
        out_specs=mrt.P(everywhere),
        interpret=interpret,
    )(x)
    reference = jax.shard_map(
        # JAX 0.10 reads the axes of ppermute in the mesh's order, and later ones insist on that.
        collectives(lax, *settings, jax.numpy.full, tuple(sorted(axes))),
        mesh=theirs,
        in_specs=jax.P(*given),
        out_specs=jax.P(everywhere),
        check_vma=False,
    )
    for result, expected in zip(found, jax.jit(reference)(x), strict=True):
        np.testing.assert_array_equal(np.asarray(result), np.asarray(expected), strict=True)


def test_pmap_maps_and_stacks_alike():
    x, y = np.arange(24.0).reshape(2, 4, 3), np.arange(3.0)
    options = {"axis_name": "i", "in_axes": (1, None), "out_axes": 2}
    found = mrt.pmap(lambda x, y: x * y - mrt.pmean(x, "i"), **options)(x, y)
    expected = jax.pmap(lambda x, y: x * y - lax.pmean(x, "i"), **options)(x, y)
    np.testing.assert_array_equal(np.asarray(found), np.asarray(expected), strict=True)
