"""The arguments of `Executable.execute`: from what users pass to checked buffers."""

import collections
from collections.abc import Sequence

import numpy as np

from minirt.core import tree_util
from minirt.core.dtypes import host_array
from minirt.core.tree_nodes import keys_of
from minirt.core.tree_util import Tree, leaves
from minirt.devices.buffer import Buffer
from minirt.devices.device import Device
from minirt.devices.layout import ShapeSpec
from minirt.errors import ArgumentTypeError, InvalidArgumentError


def flatten(row: object, specs: tuple[Tree, ...], position: int) -> list[object]:
    """One device's arguments, in the order of the specs' leaves. They may be flat already."""
    if not isinstance(row, list | tuple):
        raise ArgumentTypeError(
            f"args_per_device[{position}] is {row!r}. Give a list of arguments for each device."
        )
    if all(type(argument) is Buffer for argument in row):
        return list(row)
    return list(leaves(_ordered_like(specs, tree_util.normalize(row), position)))


def _ordered_like(specs: Tree, value: Tree, position: int) -> Tree:
    """Dicts and namedtuples are matched by key, not by the order in which they were written."""
    if not (isinstance(specs, tuple) and isinstance(value, tuple)):
        return value
    ordered = tree_util.in_order_of(specs, value)
    if ordered is None:
        raise InvalidArgumentError(
            f"An argument in args_per_device[{position}] has the keys {keys_of(value)}, but the "
            f"executable was compiled for {keys_of(specs)}. Make them equal."
        )
    value = ordered
    if len(specs) != len(value):
        return value
    return tuple(_ordered_like(*pair, position) for pair in zip(specs, value, strict=True))


def as_buffer(argument: object, spec: ShapeSpec, index: int, device: Device) -> Buffer:
    """Lengths that are not known yet are checked by the device."""
    if not isinstance(argument, Buffer):
        scalar = _as_scalar(argument, spec, _name(index, device))
        return device.client.buffer_from_host(scalar, device)
    if argument.device is not device:
        owner = "" if argument.device.client is device.client else " of another client"
        raise InvalidArgumentError(
            f"{_name(index, device)} is on device {argument.device.id}{owner}. Move it with "
            "copy_to."
        )
    known = argument.known_shape or (None,) * argument.ndim
    fits = len(known) == spec.ndim and all(
        None in lengths or lengths[0] == lengths[1]
        for lengths in zip(known, spec.shape, strict=True)
    )
    if argument.dtype != spec.dtype or not fits:
        raise InvalidArgumentError(
            f"{_name(index, device)} has dtype {argument.dtype} and shape {known}, but the "
            f"executable was compiled for {spec.dtype} and {spec.shape}."
        )
    return argument


def _name(index: int, device: Device) -> str:
    return f"Argument {index} for device {device.id}"


def _as_scalar(argument: object, spec: ShapeSpec, what: str) -> np.ndarray:
    value = None if spec.ndim else host_array(argument, what)
    if value is None or value.ndim:
        raise ArgumentTypeError(
            f"{what} must be a Buffer of shape {spec.shape}, but it is a "
            f"{type(argument).__name__}. Use client.buffer_from_host."
        )
    if value.dtype.kind in "biu" and spec.dtype.kind in "iu":
        fits = value.astype(spec.dtype) == value
    else:
        with np.errstate(over="ignore"):
            fits = np.can_cast(value.dtype, spec.dtype, "same_kind") and (
                np.isfinite(value.astype(spec.dtype)) == np.isfinite(value)
            )
    if not fits:
        raise InvalidArgumentError(
            f"{what} is {argument!r}, which {spec.dtype} cannot hold. Convert it, or compile for "
            "its dtype."
        )
    return value.astype(spec.dtype)


def donated_buffers(columns: Sequence[list[Buffer]], is_donated: Sequence[bool]) -> list[Buffer]:
    pairs = zip(columns, is_donated, strict=True)
    donated = [buffer for column, gives in pairs if gives for buffer in column]
    if donated:
        uses = collections.Counter(id(buffer) for column in columns for buffer in column)
        if any(uses[id(buffer)] > 1 for buffer in donated):
            raise InvalidArgumentError(
                "A buffer is passed twice in a call that donates it. Pass a copy_to of it the "
                "second time."
            )
    return donated
