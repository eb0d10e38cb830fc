"""`np.fft`, by the array compiler's transforms."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Any

import numpy as np

from minirt.compile.kernels.arguments import CallTypeError
from minirt.compile.kernels.library.array_rules import (
    along,
    array_rule,
    as_integer,
    choose,
    holds,
    is_array,
)
from minirt.compile.kernels.library.arrays import extended

if TYPE_CHECKING:
    from minirt.compile import ir

_NORMS = {None: 0.0, "backward": 0.0, "ortho": 0.5, "forward": 1.0}
"""The power of the length that a forward transform is divided by."""


def _transform(
    name: str,
    b: ir.Builder,
    a: ir.Value,
    n: Any = None,
    axis: Any = -1,
    norm: str | None = None,
    *,
    is_from_s: bool = False,
) -> ir.Value | None:
    """In the `s` of `fftn` and its kin, -1 stands for the input's length."""
    if not is_array(a):
        return None
    if norm not in _NORMS:
        raise CallTypeError(f"norm is {norm!r}. Use 'backward', 'ortho' or 'forward'")
    if name == "rfft" and a.dtype.kind == "c":
        raise CallTypeError("its input must be real. Use np.fft.fft")
    whole = np.result_type(a.dtype, 1j)

    def of_lines(x: ir.Value) -> ir.Value:
        size, order = x.shape[1], (0, 2, 1) if x.ndim == 3 else (0, 1)
        length = b.size_add(size, size, -2) if name == "irfft" else size
        length = length if n is None else as_integer(b, n)
        length = choose(b, length, -1, size, length) if is_from_s else length
        b.check(
            holds(b, length, "GE", 1), ValueError, "Invalid number of FFT data points specified."
        )
        if n is not None:
            length = b.size_max(length, 1)
            kept = b.size_add(b.size_div(length, 2), 1) if name == "irfft" else length
            added = (0, b.size_sub(kept, size), 0)[: x.ndim]
            x = b.pad(x, b.constant(0, x.dtype), [0] * x.ndim, added)
        y = b.transpose(b.fft(b.transpose(x, order), name.upper(), [length]), order)
        if not (power := _NORMS[norm] if name[0] == "i" else -_NORMS[norm]):
            return y
        factor = b.elementwise("power", b.convert(b.size_value(length), float), b.constant(power))
        return b.elementwise("multiply", y, b.convert(factor, y.dtype))

    return along(
        b, b.convert(a, np.finfo(whole).dtype if name == "rfft" else whole), axis, of_lines
    )


def _transform_several(
    name: str,
    count: int | None,
    b: ir.Builder,
    a: Any,
    s: Any = None,
    axes: Any = None,
    norm: str | None = None,
) -> ir.Value | None:
    """One axis at a time. Only that of the last is a real transform."""
    if not is_array(a) or not all(isinstance(each, tuple | None) for each in (s, axes)):
        return None
    if axes == ():
        raise CallTypeError("axes is empty. Name at least one, or leave it out for all")
    axes = axes or range(-(count or len(s or a.shape)), 0)
    if s and len(s) != len(axes):
        raise CallTypeError("s and axes differ in length")
    names = [*[name.replace("r", "")] * (len(axes) - 1), name]
    steps = list(zip(names, s or [None] * len(axes), axes, strict=True))
    for each, n, axis in steps if name == "irfft" else reversed(steps):
        a = _transform(each, b, a, n, axis, norm, is_from_s=s is not None)
    return a


def _frequencies(is_real: bool, b: ir.Builder, n: Any, d: Any = 1) -> ir.Value:
    n = b.size_value(as_integer(b, n))
    b.check(holds(b, n, "GE", 0), ValueError, "negative dimensions not allowed")
    spacing = b.convert(b.constant(d) if isinstance(d, int) else d, float)
    period = b.elementwise("multiply", b.convert(n, float), spacing)
    b.check(b.compare("NE", period, b.constant(0.0)), ZeroDivisionError, "division by zero")
    half = b.size_div(b.size_max(n, 0), 2)
    k = b.iota(np.int64, [b.size_add(half, 1) if is_real else b.size_max(n, 0)])
    if not is_real:
        k = b.select(holds(b, k, "LT", b.size_sub(n, half)), k, b.elementwise("subtract", k, n))
    step = b.elementwise("divide", b.constant(1.0), period)
    return b.elementwise("multiply", b.convert(k, float), step)


def _shift(sign: int, b: ir.Builder, x: ir.Value, axes: Any = None) -> ir.Value | None:
    if not is_array(x):
        return None

    def rolled(x: ir.Value) -> ir.Value:
        return extended(b, x, 1, b.size_mul(b.size_div(x.shape[1], 2), sign), x.shape[1], "wrap")

    for axis in range(x.ndim) if axes is None else axes if isinstance(axes, tuple) else [axes]:
        x = along(b, x, axis, rolled)
    return x


array_rule(np.fft.fftfreq)(functools.partial(_frequencies, False))
array_rule(np.fft.rfftfreq)(functools.partial(_frequencies, True))
array_rule(np.fft.fftshift)(functools.partial(_shift, 1))
array_rule(np.fft.ifftshift)(functools.partial(_shift, -1))
for _name in ("fft", "ifft", "rfft", "irfft"):
    array_rule(getattr(np.fft, _name))(functools.partial(_transform, _name))
    array_rule(getattr(np.fft, f"{_name}2"))(functools.partial(_transform_several, _name, 2))
    array_rule(getattr(np.fft, f"{_name}n"))(functools.partial(_transform_several, _name, None))
