"""Arrays that are gathered from the processes of a job, or put together from their parts."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from minirt.arrays.array import Array
from minirt.arrays.device_put import Place, as_sharding, snapshot
from minirt.arrays.filling import from_blocks, own_blocks
from minirt.arrays.host_exchange import is_alone, run_and_gather, together
from minirt.client import default_client
from minirt.core.dtypes import host_array
from minirt.core.stores import with_stores_read
from minirt.core.tree_util import Tree, tree_map
from minirt.core.validation import as_int64s
from minirt.errors import InvalidArgumentError
from minirt.sharding.partition import Block, Lengths, Tiling, block_slices, split_evenly

_Part = tuple[np.dtype, list[dict[int, int]]]
"""A process's data: its dtype and, for each dimension, the lengths of the blocks that it has."""


def process_allgather(x: Tree, tiled: bool = False) -> Tree:
    """The whole of an `Array`, as a NumPy array in every process. All processes must call this.

    Of a host value, or in a job of several processes an `Array` of which each has one of its own,
    all processes' values: stacked or, if `tiled`, concatenated. Trees are gathered leaf by leaf.
    """
    return tree_map(lambda leaf: _gathered(leaf, tiled), x)


def _joined(values: Sequence[np.ndarray], tiled: bool) -> np.ndarray:
    return np.concatenate(list(map(np.atleast_1d, values))) if tiled else np.stack(values)


def _gathered(x: object, tiled: bool) -> np.ndarray:
    if not isinstance(x, Array):
        values = run_and_gather(
            default_client(), "process_allgather", lambda: np.asarray(with_stores_read(x))
        )
        return _joined(values, tiled)
    tiling, client = x.array_type.tiling, x.sharding.mesh.client
    if is_alone(client):
        return snapshot(x)
    with together(client, "process_allgather") as reports:
        # The whole array if this process has all its devices, and otherwise its blocks.
        reports.append((snapshot(x), {}) if x.is_fully_addressable else (None, own_blocks(x)))
    wholes = [whole for whole, _ in reports if whole is not None]
    if len(wholes) == len(reports):
        return _joined(wholes, tiled)
    shares = [blocks for _, blocks in reports]
    if len(wholes) == 1 and not any(shares):
        return wholes[0]
    if wholes or not all(
        block in shares[tiling.mesh.flat_devices[at].process_index]
        for block, at in tiling.holders.items()
    ):
        raise InvalidArgumentError(
            "The processes gave process_allgather differently placed arrays."
        )
    nested = np.empty(tiling.counts, object)
    for block, position in tiling.holders.items():
        nested[block] = shares[tiling.mesh.flat_devices[position].process_index][block]
    return np.block(nested.tolist()) if tiling.ndim else np.array(nested[()])


def make_array_from_process_local_data(
    sharding: Place, local_data: ArrayLike, global_shape: Sequence[int] | None = None
) -> Array:
    """An array of which each process gives the part that its own devices hold.

    Along a sharded dimension the parts may have any lengths. Each is cut evenly among its process's
    blocks. Where `local_data` is as long as `global_shape` says, it is the whole dimension instead.
    """
    named = as_sharding(sharding)
    with together(named.mesh.client, "make_array_from_process_local_data") as reports:
        data = host_array(local_data, "local_data")
        tiling = named.tiling(data.ndim, "local_data")
        shape = None if global_shape is None else as_int64s(global_shape, "global_shape", 0)
        if shape is not None and len(shape) != data.ndim:
            raise InvalidArgumentError(
                f"local_data has shape {data.shape}, but global_shape is {shape}. Give one rank."
            )
        own = [_own_lengths(tiling, dim, data.shape, shape) for dim in range(data.ndim)]
        reports.append((data.dtype, own))
    lengths = _agreed_lengths(tiling, reports)
    shape = tuple(map(sum, lengths))
    if global_shape is not None and shape != tuple(global_shape):
        raise InvalidArgumentError(
            f"The processes' parts make an array of shape {shape}, but global_shape is "
            f"{tuple(global_shape)}. Make them equal, or leave it out."
        )
    # For each dimension: where each of this process's blocks lies in its part.
    spans = [dict(zip(along, block_slices([*along.values()]), strict=True)) for along in own]

    def own_block(block: Block) -> np.ndarray:
        return data[*(along[index] for along, index in zip(spans, block, strict=True))]

    return from_blocks(named, lengths, data.dtype, own_block)


def _own_lengths(
    tiling: Tiling, dim: int, shape: tuple[int, ...], global_shape: tuple[int, ...] | None
) -> dict[int, int]:
    """The length of each block along `dim` that this process has data for."""
    indices = sorted({tiling.blocks[position][dim] for position in tiling.local_positions})
    if not indices:
        return {}
    is_whole = global_shape is not None and global_shape[dim] == shape[dim]
    if is_whole or len(indices) == tiling.counts[dim]:
        return dict(enumerate(split_evenly(shape[dim], tiling.factors[dim])))
    return dict(zip(indices, split_evenly(shape[dim], [len(indices)]), strict=True))


def _agreed_lengths(tiling: Tiling, reports: list[_Part]) -> Lengths:
    kinds = {(dtype, len(lengths)) for dtype, lengths in reports}
    if len(kinds) > 1:
        raise InvalidArgumentError(
            f"The processes' local_data have the dtypes and ranks {kinds}. Make them equal."
        )
    merged: list[dict[int, int]] = [{} for _ in range(tiling.ndim)]
    for process, (_, lengths) in enumerate(reports):
        for dim, own in enumerate(lengths):
            for index, length in own.items():
                if merged[dim].setdefault(index, length) != length:
                    raise InvalidArgumentError(
                        f"The processes' local_data do not tile an array: block {index} of "
                        f"dimension {dim} has length {length} in process {process}, and "
                        f"{merged[dim][index]} in an earlier one."
                    )
    return tuple(tuple(along[index] for index in range(len(along))) for along in merged)
