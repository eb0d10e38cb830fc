"""Arrays made one block at a time, so that the whole is never in one place."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from minirt.arrays.array import Array, from_storage
from minirt.arrays.device_put import Place, as_sharding
from minirt.arrays.filling import from_blocks
from minirt.core.dtypes import AbstractValue, host_array, storage_dtype
from minirt.core.validation import as_int64s, as_tuple
from minirt.devices.buffer import Buffer
from minirt.devices.device import Device
from minirt.devices.execution.arguments_native import pass_through
from minirt.devices.execution.handles import JoinedStorage
from minirt.devices.execution.loaded_program import ProgramSpec
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.sharding.named_sharding import NamedSharding
from minirt.sharding.partition import Block, Sizes


def make_array_from_callback(
    shape: Sequence[int],
    sharding: Place,
    data_callback: Callable[[tuple[slice, ...]], ArrayLike],
    dtype: DTypeLike | None = None,
    *,
    sizes: Sizes | None = None,
) -> Array:
    """An array whose block at `index` is `data_callback(index)`. The whole is never on the host."""
    shape, sharding = as_int64s(shape, "shape", 0), as_sharding(sharding)
    tiling = sharding.tiling(len(shape), "The shape")
    lengths = tiling.block_lengths(shape, sizes)
    found = None if dtype is None else storage_dtype(dtype, "The array")
    indices, shapes = tiling.slices(lengths), tiling.shapes(lengths)

    def fetch(block: Block) -> np.ndarray:
        position = tiling.local_holders[block]
        index = indices[position]
        data = host_array(data_callback(index), f"The callback's block for {index}")
        data = data if dtype is None else data.astype(found, copy=False)
        if (data.shape, data.dtype) != (shapes[position], found or data.dtype):
            raise InvalidArgumentError(
                f"For index {index} the callback gave {data.dtype} of shape {data.shape}, but "
                f"that block is {found or data.dtype} of shape {shapes[position]}."
            )
        return data

    first = {block: fetch(block) for block in [*tiling.local_holders][:1]}
    found = found or next((data.dtype for data in first.values()), None)
    if found is None:
        raise InvalidArgumentError("This process holds no block of the array. Pass its dtype.")
    return from_blocks(
        sharding, lengths, found, lambda at: first.pop(at) if at in first else fetch(at)
    )


def make_array_from_single_device_arrays(
    shape: Sequence[int], sharding: NamedSharding, arrays: Sequence[Array | Buffer]
) -> Array:
    """An array of the given blocks, without a copy. They may be unequal, if they tile `shape`.

    `arrays` has a `Buffer` or a one-device `Array` for each of the sharding's devices in this
    process, in any order.
    """
    shape, sharding = as_int64s(shape, "shape", 0), as_sharding(sharding)
    tiling, mesh = sharding.tiling(len(shape), "The shape"), sharding.mesh
    given = as_tuple(arrays, "arrays", of="arrays")
    by_device = {_sole_device(block, index): block for index, block in enumerate(given)}
    local = [mesh.flat_devices[position] for position in tiling.local_positions]
    if not given or len(given) != len(local) or by_device.keys() != set(local):
        raise InvalidArgumentError(
            f"The arrays lie on devices {[device.id for device in by_device]}, but the sharding "
            f"has {[device.id for device in local]} in this process. Give one array on each."
        )
    # At a position in another process, any one will do.
    blocks = [by_device.get(device, given[0]) for device in mesh.flat_devices]
    dtypes = {block.dtype for block in blocks}
    if len(dtypes) > 1 or any(block.ndim != len(shape) for block in blocks):
        raise InvalidArgumentError(
            f"All arrays must have one dtype and {len(shape)} dimension(s), but they are {blocks}."
        )
    value, scheduler = AbstractValue(dtypes.pop(), len(shape)), mesh.client.scheduler
    launcher = scheduler.load_built_in(
        ("assemble", value),
        lambda: ProgramSpec("assemble", pass_through.address, 1, [value]),
        mesh.flat_ids,
    )
    parts = {at: (blocks[at].live_storage("One of the arrays"), 0) for at in tiling.local_positions}
    [storage] = launcher.launch([JoinedStorage(parts)])
    is_local = len(local) == mesh.size
    if not is_local:
        scheduler.in_flight.wait(storage.event)  # for the other processes' shapes
    shapes = [block.shape if is_local else storage.shape(at) for at, block in enumerate(blocks)]
    lengths = tuple(tuple(shapes[at][dim] for at in tiling.line(dim)) for dim in range(tiling.ndim))
    if tuple(map(sum, lengths)) != shape or tiling.shapes(lengths) != shapes:
        raise InvalidArgumentError(
            f"Blocks of shapes {shapes} do not tile an array of shape {shape} under "
            f"{sharding.spec}."
        )
    return from_storage(storage, sharding.array_type(value.dtype, value.ndim, "The shape"), lengths)


def _sole_device(block: object, index: int) -> Device:
    if isinstance(block, Buffer):
        return block.device
    if isinstance(block, Array) and block.sharding.mesh.size == 1:
        return block.sharding.mesh.flat_devices[0]
    raise ArgumentTypeError(
        f"arrays[{index}] does not lie on one device. Use device_put(block, device)."
    )
