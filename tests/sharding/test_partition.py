"""Block geometry, against NumPy's own splitting."""

import numpy as np

import minirt as mrt
from minirt import P
from minirt.sharding.partition import Partition


def test_a_partition_and_its_sharding_agree_with_array_split():
    with mrt.Client(6) as client:
        mesh = mrt.make_mesh((2, 3), ("a", "b"), devices=client.devices())
        partition = Partition.even(mesh, [("b", "a"), ()], (17, 4))
        blocks = [
            np.array_split(np.array_split(range(17), 3)[b], 2)[a] for a, b in np.ndindex(2, 3)
        ]
        assert partition.starts(0).tolist() == [block[0] for block in blocks]
        assert partition.sizes(0).tolist() == [len(block) for block in blocks]
        indices = mrt.NamedSharding.of(partition).devices_indices_map((17, 4))
        assert [*indices.values()] == [(slice(b[0], b[-1] + 1), slice(None)) for b in blocks]


def test_many_block_lengths_are_shared_so_that_keys_compare_by_identity():
    with mrt.Client(40) as client:
        sharding = mrt.NamedSharding(mrt.make_mesh(40, "x", devices=client.devices()), P("x"))
        x = mrt.device_put(np.arange(10_001.0), sharding)
        y = mrt.jit(lambda x: x + 1)(x)
        assert x.block_lengths() is y.block_lengths()
        plain = (tuple(map(len, np.array_split(range(10_001), 40))),)
        assert (y.block_lengths(), hash(y.block_lengths())) == (plain, hash(plain))
