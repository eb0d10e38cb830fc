"""Arrays whose blocks the host writes, or reads, in the devices' own memory."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minirt.arrays import host
from minirt.arrays.array import Array, from_storage
from minirt.arrays.auto_shard import sharding_for
from minirt.arrays.device_put import Place, as_sharding
from minirt.core.host_recording import recorded
from minirt.devices.transfer import transfers
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition import Block, Lengths
from minirt.sharding.partition_spec import PartitionSpec

Blocks = dict[Block, np.ndarray]


def sharding_of_new(shape: Sequence[int], device: Place) -> NamedSharding:
    """Where `minirt.numpy` puts a new array."""
    if device is not None:
        return as_sharding(device)
    mesh = host.default_mesh()
    return sharding_for(shape, mesh) or NamedSharding(mesh, PartitionSpec())


@recorded("host to device", "transfer", lambda x, *_: {"bytes": x.nbytes})
def filled(
    sharding: NamedSharding, lengths: Lengths, dtype: DTypeLike, fill: Callable[[Blocks], object]
) -> Array:
    """The array that `fill` writes. It gets each of this process's distinct blocks, unset."""
    kind, mesh = sharding.array_type(np.dtype(dtype), len(lengths), "The array"), sharding.mesh
    tiling, dtype = kind.tiling, np.dtype(dtype)
    shapes = tiling.shapes(lengths)
    storage = transfers.reserve_blocks(mesh.client.scheduler, mesh.flat_ids, shapes, dtype)
    views = {
        at: storage.view(at, dtype, writable=True, shape=shapes[at])
        for at in tiling.local_positions
    }
    try:
        fill({block: views[at] for block, at in tiling.local_holders.items()})
        for at, view in views.items():
            if (first := tiling.local_holders[tiling.blocks[at]]) != at:
                view[...] = views[first]
    finally:
        transfers.mark_ready(storage)
    return from_storage(storage, kind, lengths)


def from_blocks(
    sharding: NamedSharding,
    lengths: Lengths,
    dtype: DTypeLike,
    values: Callable[[Block], ArrayLike],
) -> Array:
    def fill(blocks: Blocks) -> None:
        for block, view in blocks.items():
            view[...] = values(block)

    return filled(sharding, lengths, dtype, fill)


def local_blocks(x: Array) -> Blocks:
    """This process's distinct blocks, once they are ready. They cannot be written."""
    storage, holders = x.ready_storage(), x.array_type.tiling.local_holders
    return {block: storage.view(at, x.dtype) for block, at in holders.items()}


def own_blocks(x: Array | np.ndarray | np.generic, is_first: bool = False) -> Blocks:
    """Those whose first holder is in this process, so each is one process's to write or send.

    A value on the host is one block, which is the own of the process that `is_first`.
    """
    if not isinstance(x, Array):
        return {(0,) * x.ndim: np.asarray(x)} if is_first else {}
    tiling, blocks = x.array_type.tiling, local_blocks(x)
    return {b: blocks[b] for b, at in tiling.local_holders.items() if tiling.holders[b] == at}
