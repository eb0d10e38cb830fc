"""What each collective gives, written in NumPy on a list with one block for each member."""

import functools

import numpy as np

import minirt as mrt

DTYPES = [
    np.dtype(code)
    for code in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8", "c8", "c16"]
]


def random_array(rng, shape, dtype=np.float64):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if dtype.kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    imaginary = 1j * rng.normal(size=shape) if dtype.kind == "c" else 0
    return np.asarray(rng.normal(size=shape) + imaginary, dtype)


def assert_same(found, expected):
    np.testing.assert_array_equal(np.asarray(found), np.asarray(expected), strict=True)


def assert_blocks(array, expected):
    for found, wanted in zip(blocks_of(array), expected, strict=True):
        assert_same(found, wanted)


def blocks_of(array):
    return [np.asarray(shard.data) for shard in array.addressable_shards]


def line(size):
    return mrt.make_mesh((size,), ("x",))


def on_line(kernel, size, in_specs=mrt.P("x"), out_specs=mrt.P("x"), **options):
    return mrt.shard_map(kernel, mesh=line(size), in_specs=in_specs, out_specs=out_specs, **options)


def from_blocks(blocks):
    """An array on a line of devices, each of which holds one of `blocks`."""
    sharding = mrt.NamedSharding(line(len(blocks)), mrt.P("x"))
    return mrt.device_put(np.concatenate(blocks), sharding, sizes={0: list(map(len, blocks))})


def nested_split(x, factors, axis=0):
    pieces = [x]
    for parts in factors:
        pieces = [part for piece in pieces for part in np.array_split(piece, parts, axis)]
    return pieces


def fold(function, blocks):
    return functools.reduce(function, blocks)


def _counted(blocks):
    return [block.astype(np.int32) if block.dtype == bool else block for block in blocks]


def psum(blocks):
    return fold(np.add, _counted(blocks))


def exclusive_scan(blocks):
    blocks = _counted(blocks)
    return [np.zeros_like(blocks[0]), *(psum(blocks[:stop]) for stop in range(1, len(blocks)))]


def all_to_all(blocks, split_axis, concat_axis):
    pieces = [np.array_split(block, len(blocks), split_axis) for block in blocks]
    return [np.concatenate(column, concat_axis) for column in zip(*pieces, strict=True)]


def ragged_all_to_all(blocks, counts):
    pieces = [np.split(x, np.cumsum(row)[:-1]) for x, row in zip(blocks, counts, strict=True)]
    return [np.concatenate(column) for column in zip(*pieces, strict=True)]


def ppermute(blocks, perm):
    received = {target: blocks[source] for source, target in perm}
    return [received.get(rank, np.zeros_like(block)) for rank, block in enumerate(blocks)]


def halo_exchange(blocks, width, periodic):
    """Along the first axis."""
    filled = [block.copy() for block in blocks]
    for rank, block in enumerate(filled if width else ()):
        if periodic or rank > 0:
            block[:width] = blocks[rank - 1][-2 * width : -width]
        if periodic or rank < len(blocks) - 1:
            block[-width:] = blocks[(rank + 1) % len(blocks)][width : 2 * width]
    return filled


def by_group(groups, blocks, model):
    """`model` of each group's blocks, put back in the order of the positions."""
    results = {}
    for group in groups:
        results.update(zip(group, model([blocks[member] for member in group]), strict=True))
    return [results[position] for position in sorted(results)]
