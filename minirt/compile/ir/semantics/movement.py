"""The operations that only move elements."""

import math
from collections.abc import Sequence

import numpy as np

from minirt.compile.ir.semantics.steps import Array, Step


def iota(step: Step) -> Array:
    (shape,), axis = step.shapes, step.attrs["axis"]
    line = np.arange(shape[axis]).astype(step.op.result.dtype)
    return np.broadcast_to(line.reshape(-1, *(1,) * (len(shape) - axis - 1)), shape)


def broadcast_in_dim(step: Step) -> Array:
    (x,), (shape,), axes = step.operands, step.shapes, step.attrs["axes"]
    placed = [1] * len(shape)
    for declared, n, axis in zip(step.op.operands[0].shape, x.shape, axes, strict=True):
        step.require(declared == 1 or n == shape[axis], "only a constant 1 is stretched")
        placed[axis] = n
    return np.broadcast_to(x.transpose(np.argsort(axes)).reshape(placed), shape)


def reshape(step: Step) -> Array:
    step.require(step.operands[0].size == math.prod(step.shapes[0]), "the size stays")
    return step.operands[0].reshape(step.shapes[0])


def reinterpret(step: Step) -> Array:
    flat = np.ascontiguousarray(step.operands[0]).reshape(-1)
    return flat.view(step.op.result.dtype).reshape(step.shapes[0])


def _window(step: Step, sizes: Sequence[int]) -> tuple[slice, ...]:
    columns = (step.operands[0].shape, sizes, step.attrs["starts"], step.attrs["strides"])
    window = []
    for n, size, start, stride in zip(*columns, strict=True):
        last = start + (size - 1) * stride
        step.require(size == 0 or (start >= 0 and stride >= 0 and last < n), "the slice fits")
        window.append(slice(start, last + 1, stride or 1) if size else slice(0, 0))
    return tuple(window)


def take_slice(step: Step) -> Array:
    return np.broadcast_to(step.operands[0][_window(step, step.shapes[0])], step.shapes[0])


def update_slice(step: Step) -> Array:
    x, update = step.operands
    result = x.copy()
    result[_window(step, update.shape)] = update
    return result


def pad(
    x: Array, value: Array, low: Sequence[int], high: Sequence[int], interior: Sequence[int]
) -> Array:
    shape, targets, sources = [], [], []
    for n, before, after, between in zip(x.shape, low, high, interior, strict=True):
        length = max(n + max(n - 1, 0) * between + before + after, 0)
        places = before + np.arange(n) * (between + 1)
        kept = np.flatnonzero((places >= 0) & (places < length))
        shape.append(length)
        targets.append(places[kept])
        sources.append(kept)
    result = np.full(shape, value, x.dtype)
    result[np.ix_(*targets)] = x[np.ix_(*sources)]
    return result


def padded(step: Step) -> Array:
    return pad(step.operands[0], step.operands[1], **step.attrs)


def constant(step: Step) -> Array:
    return step.attrs["value"]


def dimension(step: Step) -> Array:
    return np.array(step.operands[0].shape[step.attrs["axis"]], np.int64)


def transpose(step: Step) -> Array:
    return step.operands[0].transpose(step.attrs["permutation"])


def reverse(step: Step) -> Array:
    return np.flip(step.operands[0], step.attrs["axes"])


def windows(step: Step) -> Array:
    (x,), (shape,), axis = step.operands, step.shapes, step.attrs["axis"]
    places = np.arange(shape[axis])[:, None] + np.arange(shape[-1])
    step.require(places.max(initial=-1) < x.shape[axis], "the windows fit")
    return np.moveaxis(np.take(x, places, axis), axis + 1, -1)


def concatenate(step: Step) -> Array:
    return np.concatenate(step.operands, step.attrs["axis"])


def empty(step: Step) -> Array:
    return np.zeros(step.shapes[0], step.op.result.dtype)
