"""The operations that only move elements."""

import math
from collections.abc import Sequence

import numpy as np

from minirt.compile.ir.semantics.instances import Array, Instance


def iota(given: Instance) -> Array:
    (shape,), axis = given.shapes, given.attrs["axis"]
    line = np.arange(shape[axis]).astype(given.op.result.dtype)
    return np.broadcast_to(line.reshape(-1, *(1,) * (len(shape) - axis - 1)), shape)


def broadcast_in_dim(given: Instance) -> Array:
    (x,), (shape,), axes = given.operands, given.shapes, given.attrs["axes"]
    placed = [1] * len(shape)
    for declared, n, axis in zip(given.op.operands[0].shape, x.shape, axes, strict=True):
        given.require(declared == 1 or n == shape[axis], "only a constant 1 is stretched")
        placed[axis] = n
    return np.broadcast_to(x.transpose(np.argsort(axes)).reshape(placed), shape)


def reshape(given: Instance) -> Array:
    given.require(given.operands[0].size == math.prod(given.shapes[0]), "the size stays")
    return given.operands[0].reshape(given.shapes[0])


def reinterpret(given: Instance) -> Array:
    flat = np.ascontiguousarray(given.operands[0]).reshape(-1)
    return flat.view(given.op.result.dtype).reshape(given.shapes[0])


def _window(given: Instance, sizes: Sequence[int]) -> tuple[slice, ...]:
    columns = (given.operands[0].shape, sizes, given.attrs["starts"], given.attrs["strides"])
    window = []
    for n, size, start, stride in zip(*columns, strict=True):
        last = start + (size - 1) * stride
        given.require(size == 0 or (start >= 0 and stride >= 0 and last < n), "the slice fits")
        window.append(slice(start, last + 1, stride or 1) if size else slice(0, 0))
    return tuple(window)


def take_slice(given: Instance) -> Array:
    return np.broadcast_to(given.operands[0][_window(given, given.shapes[0])], given.shapes[0])


def update_slice(given: Instance) -> Array:
    x, update = given.operands
    result = x.copy()
    result[_window(given, update.shape)] = update
    return result


def pad(given: Instance) -> Array:
    (x, value), widths = given.operands, (given.attrs[name] for name in ("low", "high", "interior"))
    shape, targets, sources = [], [], []
    for n, before, after, between in zip(x.shape, *widths, strict=True):
        length = max(n + max(n - 1, 0) * between + before + after, 0)
        places = before + np.arange(n) * (between + 1)
        kept = np.flatnonzero((places >= 0) & (places < length))
        shape.append(length)
        targets.append(places[kept])
        sources.append(kept)
    result = np.full(shape, value, x.dtype)
    result[np.ix_(*targets)] = x[np.ix_(*sources)]
    return result


def constant(given: Instance) -> Array:
    return given.attrs["value"]


def dimension(given: Instance) -> Array:
    return np.array(given.operands[0].shape[given.attrs["axis"]], np.int64)


def transpose(given: Instance) -> Array:
    return given.operands[0].transpose(given.attrs["permutation"])


def reverse(given: Instance) -> Array:
    return np.flip(given.operands[0], given.attrs["axes"])


def windows(given: Instance) -> Array:
    (x,), (shape,), axis = given.operands, given.shapes, given.attrs["axis"]
    places = np.arange(shape[axis])[:, None] + np.arange(shape[-1])
    given.require(places.max(initial=-1) < x.shape[axis], "the windows fit")
    return np.moveaxis(np.take(x, places, axis), axis + 1, -1)


def concatenate(given: Instance) -> Array:
    return np.concatenate(given.operands, given.attrs["axis"])


def empty(given: Instance) -> Array:
    return np.zeros(given.shapes[0], given.op.result.dtype)
