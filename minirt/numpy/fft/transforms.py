"""Discrete Fourier transforms.

Along a sharded axis, the devices shard another axis in its place. A lone vector is first folded
into a matrix, so that it has another axis.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from minirt import tracing as tr
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.numpy.arguments import (
    Axes,
    DType,
    Out,
    Place,
    choice,
    positions,
    real_dtype,
    some_axes,
    widened,
)
from minirt.numpy.dispatch import public, public_as
from minirt.numpy.elementwise import conjugate
from minirt.numpy.shapes import moveaxis, ravel, roll
from minirt.tracing import Tracer
from minirt.tracing.trace import current_trace

__all__ = [
    "fft", "fft2", "fftfreq", "fftn", "fftshift", "hfft", "ifft", "ifft2", "ifftn", "ifftshift",
    "ihfft", "irfft", "irfft2", "irfftn", "rfft", "rfft2", "rfftfreq", "rfftn",
]  # fmt: skip

_SHORT = 64
"""A vector up to this long is not worth folding: each device transforms all of it."""


def _as_complex(x: Tracer) -> Tracer:
    return tr.convert(x, np.result_type(x.dtype, np.complex64))


def _resized(x: Tracer, axis: int, n: int) -> Tracer:
    if x.shape[axis] >= n:
        return tr.slice_axis(x, axis, 0, n)
    widths = [(0, (n - length) * (dim == axis)) for dim, length in enumerate(x.shape)]
    return tr.pad(x, widths, tr.convert(0, x.dtype))


def _spread(x: Tracer, axes: tuple[str, ...]) -> Tracer:
    """`x` with its first dimension sharded evenly over `axes`, and no other."""
    return tr.reshard(x, tr.Partition.even(x.partition.mesh, (axes, *[()] * (x.ndim - 1)), x.shape))


def _root_of_unity(power: Tracer, n: int, dtype: np.dtype[Any]) -> Tracer:
    """`exp(-2j * pi * power / n)`"""
    angle = (power % n) * (-2 * np.pi / n)
    parts = (tr.convert(tr.elementwise(f, angle), real_dtype(dtype)) for f in (np.cos, np.sin))
    return tr.make_complex(*parts)


def _transform_lines(x: Tracer, kind: str, axis: int, n: int) -> Tracer:
    """Each device transforms whole lines."""
    x, trace = moveaxis(tr.unshard_axis(x, axis), axis, -1), current_trace()
    length = trace.integer(n) if kind == "IRFFT" else x.value.shape[-1]
    partition = x.partition.whole(x.ndim - 1, n // 2 + 1 if kind == "RFFT" else n)
    return moveaxis(Tracer(trace.builder.fft(x.value, kind, [length]), partition), -1, axis)


def _four_step(x: Tracer, rows: int) -> Tracer:
    """Bailey's FFT of a vector: transform the columns of a matrix, twist, transform the rows."""
    n, (axes,) = len(x), x.partition.axes
    x = _transform_lines(_spread(tr.reshape(x, (rows, n // rows)), axes), "FFT", 0, rows)
    x = x * _root_of_unity(tr.iota(x.partition, 0) * tr.iota(x.partition, 1), n, x.dtype)
    return _spread(ravel(_spread(_transform_lines(x, "FFT", 1, n // rows).T, axes)), axes)


def _transform_vector(x: Tracer) -> Tracer:
    n, (axes,), members = len(x), x.partition.axes, len(x.partition.lengths[0])
    rows = next(d for d in range(math.isqrt(n), 0, -1) if n % d == 0)
    if rows >= min(members, math.isqrt(n) // 2):
        return _four_step(x, rows)
    # Too few rows for the devices. Bluestein's algorithm makes it a convolution of any length.
    size = 1 << (2 * n - 2).bit_length()
    rows = 1 << size.bit_length() // 2
    x = _spread(_resized(x, 0, size), axes)
    index = positions(x, 0)
    distance = tr.elementwise(np.minimum, index, size - index)
    chirp = _root_of_unity(distance * distance, 2 * n, x.dtype)
    product = _four_step(x * chirp, rows) * _four_step(conjugate(chirp), rows)
    return _spread((conjugate(_four_step(conjugate(product), rows)) * chirp / size)[:n], axes)


def _transform(x: Tracer, kind: str, axis: int, n: int) -> Tracer:
    """One axis, with the inverse kinds divided by `n`."""
    x = _resized(
        x if kind == "RFFT" else _as_complex(x), axis, n // 2 + 1 if kind == "IRFFT" else n
    )
    if not x.partition.is_sharded(axis) or x.size != x.shape[axis] or n <= _SHORT:
        return _transform_lines(x, kind, axis, n)
    line = _spread(_as_complex(ravel(x)), x.partition.axes[axis])
    if kind == "IRFFT":
        line = tr.concatenate([line, tr.flip(conjugate(line[1 : (n + 1) // 2]), 0)], 0)
    if kind in ("FFT", "RFFT"):
        line = _transform_vector(line)[: n // 2 + 1 if kind == "RFFT" else n]
    else:
        line = conjugate(_transform_vector(conjugate(line))) / n
    line = tr.real(line) if kind == "IRFFT" else line
    return tr.reshape(line, (*x.shape[:axis], len(line), *x.shape[axis + 1 :]))


def _transform_all(
    x: Tracer, kind: str, lengths: Sequence[int | None] | None, axes: Axes, norm: str | None
) -> Tracer:
    """A real kind applies to the last of `axes`. The result lies along the same mesh axes."""
    choice("norm", norm, (None, "backward", "ortho", "forward"))
    if kind == "RFFT" and x.dtype.kind == "c":
        raise ArgumentTypeError(f"A real transform cannot take {x.dtype}. Use fft, or x.real.")
    if axes is None:
        axes = range(x.ndim) if lengths is None else range(-len(lengths), 0)
    dims = normalize_axis_tuple(axes, x.ndim, allow_duplicate=True)
    is_inverse, partition, steps = kind.startswith("I"), x.partition, []
    for at, (dim, n) in enumerate(
        zip(dims, [None] * len(dims) if lengths is None else lengths, strict=True), 1
    ):
        own = kind if at == len(dims) else kind.replace("R", "")
        if n is None or (n == -1 and own != "IRFFT"):
            n = 2 * (x.shape[dim] - 1) if own == "IRFFT" else x.shape[dim]
        elif n == -1:
            n = x.shape[dim]
        if n < 1:
            raise InvalidArgumentError(f"A transform needs at least 1 point, but has {n}.")
        steps.append((own, dim, n))
    stays_half = x.dtype == np.float16 and kind == "IRFFT" and len(steps) == 1  # as in NumPy
    x = widened(x)
    for step in steps if kind == "IRFFT" else reversed(steps):
        x = _transform(x, *step)
    exponent = {"ortho": 0.5, "forward": 1.0}.get(norm or "", 0) * (1 if is_inverse else -1)
    x = x * math.prod(n for *_, n in steps) ** exponent if exponent else x
    x = tr.convert(x, np.float16) if stays_half else x
    is_alike = x.shape == partition.shape
    return tr.reshard(
        x, partition if is_alike else tr.Partition.even(partition.mesh, partition.axes, x.shape)
    )


_SUMMARIES = {
    "FFT": "The discrete Fourier transform",
    "IFFT": "The inverse discrete Fourier transform",
    "RFFT": "The transform of real numbers, without the redundant negative frequencies,",
    "IRFFT": "The real numbers whose transform starts with these frequencies",
}


def _family(kind: str) -> list[Callable[..., Any]]:
    def of_one(
        x: Tracer, /, n: int | None = None, axis: int = -1, norm: str | None = None, out: Out = None
    ) -> Tracer:
        return _transform_all(x, kind, [n if n is None else max(n, 0)], axis, norm)

    def of_two(
        x: Tracer, /, s: Any = None, axes: Axes = (-2, -1), norm: str | None = None, out: Out = None
    ) -> Tracer:
        return _transform_all(x, kind, s, axes, norm)

    def of_any(
        x: Tracer, /, s: Any = None, axes: Axes = None, norm: str | None = None, out: Out = None
    ) -> Tracer:
        return _transform_all(x, kind, s, axes, norm)

    how = (
        "A sharded axis trades its sharding with another and back, and a sharded vector is folded "
        "into a matrix for that."
    )
    members = ("", "one axis", of_one), ("2", "two axes", of_two), ("n", "any axes", of_any)
    return [
        public_as(kind.lower() + suffix, f"{_SUMMARIES[kind]} along {axes}. {how}", function, "x")
        for suffix, axes, function in members
    ]


fft, fft2, fftn = _family("FFT")
ifft, ifft2, ifftn = _family("IFFT")
rfft, rfft2, rfftn = _family("RFFT")
irfft, irfft2, irfftn = _family("IRFFT")

_OPPOSITE = {None: "forward", "backward": "forward", "forward": "backward"}


@public("x")
def hfft(x: Tracer, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tracer:
    """The real spectrum of a signal with Hermitian symmetry, from its first half, as by `irfft`."""
    return irfft(conjugate(x), n, axis, _OPPOSITE.get(norm, norm))


@public("x")
def ihfft(x: Tracer, /, n: int | None = None, axis: int = -1, norm: str | None = None) -> Tracer:
    """The inverse of `hfft`, as by `rfft`."""
    return conjugate(rfft(x, n, axis, _OPPOSITE.get(norm, norm)))


@public("d")
def fftfreq(n: int, /, d: Any = 1.0, *, dtype: DType = None, device: Place = None) -> Tracer:
    """The frequency of each of `fft`'s `n` results, for samples `d` apart."""
    index = tr.iota(tr.partition_for((n,), device), 0)
    return tr.convert(tr.where(index < (n + 1) // 2, index, index - n) / (n * d), np.dtype(dtype))


@public("d")
def rfftfreq(n: int, /, d: Any = 1.0, *, dtype: DType = None, device: Place = None) -> Tracer:
    """The frequency of each of `rfft`'s results, for `n` samples `d` apart."""
    return tr.convert(
        tr.iota(tr.partition_for((n // 2 + 1,), device), 0) / (n * d), np.dtype(dtype)
    )


@public("x")
def fftshift(x: Tracer, /, axes: Axes = None) -> Tracer:
    """`roll` a spectrum, so that frequency 0 is in the middle."""
    dims = some_axes(axes, x.ndim)
    return roll(x, [x.shape[dim] // 2 for dim in dims], dims)


@public("x")
def ifftshift(x: Tracer, /, axes: Axes = None) -> Tracer:
    """`roll` a spectrum back from `fftshift`."""
    dims = some_axes(axes, x.ndim)
    return roll(x, [-(x.shape[dim] // 2) for dim in dims], dims)
