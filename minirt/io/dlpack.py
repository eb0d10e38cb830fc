"""`from_dlpack`: an `Array` on another library's memory."""

from minirt.arrays.array import Array, from_storage
from minirt.client import default_client
from minirt.core.dtypes import host_array
from minirt.devices.device import Device
from minirt.devices.transfer import transfers
from minirt.devices.transfer.dlpack import import_dlpack
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.sharding.named_sharding import on_device


def from_dlpack(x: object, device: Device | None = None, copy: bool | None = None) -> Array:
    """An array on one device that shares the memory of `x`, which must not change meanwhile.

    `x` is copied if it is not C-contiguous and aligned for its dtype, or if `copy` is True. With
    `copy=False` that is an error. minirt never writes to shared memory, even if it is donated.
    """
    device = default_client().local_devices()[0] if device is None else device
    if not isinstance(device, Device):
        raise ArgumentTypeError(
            f"device is {device!r}. Give a Device, and use device_put to shard the result."
        )
    source = host_array(import_dlpack(x), "x")
    kind = on_device(device).array_type(source.dtype, source.ndim, "x")
    is_dense = source.flags.c_contiguous and source.flags.aligned
    if copy is not None and not copy and not is_dense:
        raise InvalidArgumentError(
            f"x has the strides {source.strides} at address {source.ctypes.data:#x}, and only an "
            "aligned C-contiguous array can be shared. Leave copy=False out."
        )
    if is_dense and source.size and not copy:
        storage = transfers.alias(device.scheduler, device.id, source, False, None)
    else:
        storage = transfers.copy_block(device.scheduler, device.id, source)
    return from_storage(storage, kind)
