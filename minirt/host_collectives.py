"""Collectives that the host launches on buffers. One program serves any replica groups."""

import functools
from collections.abc import Sequence
from typing import Any

from minirt.collectives import api
from minirt.collectives.groups import GroupList, ReplicaGroups
from minirt.collectives.groups.resolve import group_key
from minirt.compile.executables.executable import ClientLike, Executable
from minirt.compile.kernels.kernel import Kernel
from minirt.core.dtypes import AbstractValue, check_kernel_dtype
from minirt.core.validation import as_tuple
from minirt.devices.buffer import Buffer
from minirt.devices.layout import ShapeSpec
from minirt.devices.placement.assignment import DeviceAssignment
from minirt.errors import ArgumentTypeError, InvalidArgumentError


@functools.cache
def reducer(op: str) -> Kernel:
    if op not in ("sum", "prod", "min", "max"):
        raise InvalidArgumentError(f"op is {op!r}. Use 'sum', 'prod', 'min' or 'max'.")

    def all_reduce(x: Any) -> Any:
        return api.all_reduce(x, None, op)

    return Kernel(all_reduce, {})


@functools.cache
def gatherer(tiled: bool) -> Kernel:
    def all_gather(x: Any) -> Any:
        return api.all_gather(x, None, tiled=tiled)

    return Kernel(all_gather, {})


def launch(
    client: ClientLike,
    kernel: Kernel,
    buffers: Sequence[Buffer],
    groups: GroupList | Sequence[Sequence[int]] | None,
) -> list[Buffer]:
    buffers = as_tuple(buffers, "buffers", of="Buffers")
    if not buffers or not all(isinstance(buffer, Buffer) for buffer in buffers):
        raise ArgumentTypeError(
            "buffers must be one Buffer for each device. Use client.buffer_from_host."
        )
    if groups is not None and not isinstance(groups, GroupList):
        groups = ReplicaGroups(groups)
    first = buffers[0]
    for index, buffer in enumerate(buffers):
        if (buffer.dtype, buffer.ndim) != (first.dtype, first.ndim):
            raise InvalidArgumentError(
                f"buffers[{index}] is {buffer.ndim}-d {buffer.dtype}, but buffers[0] is "
                f"{first.ndim}-d {first.dtype}. Give buffers of one dtype and rank."
            )
    if len({buffer.device for buffer in buffers}) < len(buffers):
        raise InvalidArgumentError(
            f"The buffers lie on devices {[buffer.device.id for buffer in buffers]}. Give one for "
            "each device, or move one with copy_to."
        )
    check_kernel_dtype(first.dtype, "The first buffer")
    value, key = AbstractValue(first.dtype, first.ndim), group_key(groups, None, False)
    device_ids = tuple(buffer.device.id for buffer in buffers)

    def make() -> Executable:
        spec = ShapeSpec([None] * value.ndim, value.dtype)
        assignment = DeviceAssignment([[device_id] for device_id in device_ids])
        return Executable(client, kernel.program((value,)), (spec,), [False], assignment, (key,))

    executable = client.interned.lookup((kernel, value, key, device_ids), make)
    return [result for [result] in executable.execute([[buffer] for buffer in buffers]).outputs]
