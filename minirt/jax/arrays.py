"""`to_jax` and `from_jax`: two arrays on the same device memory."""

from collections.abc import Sequence

import jax
import numpy as np

from minirt.arrays.array import Array
from minirt.arrays.assembly import make_array_from_single_device_arrays
from minirt.core.dtypes import storage_dtype
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.jax.installation import installed_plugin
from minirt.pjrt import buffers
from minirt.pjrt.state_native import state
from minirt.sharding.mesh import Mesh
from minirt.sharding.named_sharding import NamedSharding, on_device
from minirt.sharding.partition_spec import PartitionSpec


def to_jax(x: Array) -> jax.Array:
    """A `jax.Array` with the memory and the sharding of `x`, whose blocks must be of one shape.

    Unless JAX's 64-bit types are on, it converts those, as it does any array's.
    """
    if not isinstance(x, Array):
        raise ArgumentTypeError(f"to_jax takes a minirt.Array, but got a {type(x).__name__}.")
    mesh, client = x.sharding.mesh, installed_plugin().client
    if mesh.client is not client:
        raise InvalidArgumentError(
            "The array is on another client than JAX is. Make its mesh after minirt.jax.install()."
        )
    lengths = x.block_lengths()
    if any(len(set(line)) > 1 for line in lengths):
        raise InvalidArgumentError(
            f"The array's blocks have the lengths {lengths}, but JAX needs equal ones. Pad it to a "
            "multiple of the mesh's axes, or replicate it with device_put(x, P())."
        )
    by_id = {device.id: device for device in jax.devices()}
    devices = [by_id[device_id] for device_id in mesh.flat_ids]
    sharding: jax.sharding.Sharding = jax.sharding.make_single_device_sharding(devices[0])
    if mesh.axis_names:
        grid = np.reshape(devices, tuple(mesh.shape.values()))
        sharding = jax.NamedSharding(
            jax.sharding.Mesh(grid, mesh.axis_names), jax.P(*x.sharding.spec)
        )
    storage, blocks, dtype = x.live_storage(), [], jax.dtypes.canonicalize_dtype(x.dtype)
    placeholder = _placeholder([line[0] for line in lengths], x.dtype)
    with jax.enable_x64(True), jax.ensure_compile_time_eval():
        for position in x.array_type.tiling.local_positions:
            blocks.append(jax.device_put(placeholder, devices[position]))
            buffers.share_storage(_handle_of(blocks[-1]), storage.part(position))
        shared = jax.make_array_from_single_device_arrays(x.shape, sharding, blocks)
        return shared if dtype == x.dtype else shared.astype(dtype)


def from_jax(x: jax.Array) -> Array:
    """An `Array` with the memory and the sharding of `x`."""
    if not isinstance(x, jax.Array) or isinstance(x, jax.core.Tracer):
        raise ArgumentTypeError(
            f"from_jax takes a jax.Array that has its values, but got a {type(x).__name__}. Under "
            "jit, call numba code through minirt.jax.kernel."
        )
    client = installed_plugin().client
    if not x.sharding.device_set <= set(jax.devices()):
        raise InvalidArgumentError("The array is not on minirt's devices. Use jax.device_put.")
    storage_dtype(x.dtype, "The array")
    if isinstance(x.sharding, jax.NamedSharding):
        mesh = x.sharding.mesh
        devices = [client.lookup_device(device.id) for device in mesh.devices.flat]
        grid = np.reshape(np.array(devices, dtype=object), mesh.devices.shape)
        sharding = NamedSharding(Mesh(grid, mesh.axis_names), PartitionSpec(*x.sharding.spec))
    elif len(x.sharding.device_set) == 1:
        sharding = on_device(client.lookup_device(x.addressable_shards[0].device.id))
    else:
        raise InvalidArgumentError(
            f"The array has a {type(x.sharding).__name__}, which names no mesh. Give it a "
            "NamedSharding with jax.device_put."
        )
    handles = [_handle_of(shard.data) for shard in x.addressable_shards]
    if any(map(buffers.follows_callback, handles)):
        x.block_until_ready()  # or a kernel could wait for the callback, ahead of its work
    blocks = list(map(buffers.buffer_at, handles))
    return make_array_from_single_device_arrays(x.shape, sharding, blocks)


def _placeholder(shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """For this array the plugin makes a buffer, but allocates and copies nothing."""
    element = buffers.bytes_at(state().placeholder, dtype.itemsize)
    return np.broadcast_to(element.view(dtype).reshape(()), shape)


def _handle_of(block: jax.Array) -> int:
    with buffers.pointers_are_handles():
        return block.unsafe_buffer_pointer()
