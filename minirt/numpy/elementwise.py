"""The functions that treat each element alone, but are not ufuncs."""

from __future__ import annotations

from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.compile import ir
from minirt.numpy import reductions
from minirt.numpy.arguments import (
    Operand,
    Out,
    inexact,
    store,
)
from minirt.numpy.data_types import finfo
from minirt.numpy.dispatch import public
from minirt.numpy.ufuncs import UFUNCS
from minirt.numpy.ufuncs import Ufunc as Ufunc  # Pickles of 0.2.0 look for it here.
from minirt.tracing import Tracer

__all__ = [
    "allclose", "angle", "around", "array_equal", "clip", "fix", "imag", "isclose", "iscomplex",
    "isneginf", "isposinf", "isreal", "nan_to_num", "polyval", "real", "round", "select", "sinc",
]  # fmt: skip


@public("x")
def real(x: Tracer, /) -> Tracer:
    """The real part of each element."""
    return tr.real(x)


@public("x")
def imag(x: Tracer, /) -> Tracer:
    """The imaginary part of each element, which is 0 for a real dtype."""
    return tr.imag(x)


def conjugate(x: Tracer) -> Tracer:
    """Unlike the ufunc, it keeps bools as they are."""
    return tr.elementwise(np.conjugate, x) if x.dtype.kind == "c" else x


@public("z")
def angle(z: Tracer, deg: bool = False) -> Tracer:
    """The phase of each complex number, in radians, or with `deg` in degrees."""
    radians = tr.elementwise(np.arctan2, imag(z) if z.dtype.kind == "c" else 0, real(z))
    return radians * (180 / np.pi) if deg else radians


@public("x")
def iscomplex(x: Tracer) -> Tracer:
    """Whether each element has an imaginary part other than 0."""
    return imag(x) != 0


@public("x")
def isreal(x: Tracer) -> Tracer:
    """Whether each element's imaginary part is 0."""
    return imag(x) == 0


@public("x")
def isposinf(x: Tracer) -> Tracer:
    """Whether each element is positive infinity."""
    return tr.elementwise(np.isinf, x) & ~tr.elementwise(np.signbit, x)


@public("x")
def isneginf(x: Tracer) -> Tracer:
    """Whether each element is negative infinity."""
    return tr.elementwise(np.isinf, x) & tr.elementwise(np.signbit, x)


@tr.operation("x", "low", "high")
def _clip(x: Tracer, low: Tracer | None, high: Tracer | None) -> Tracer:
    x = tr.convert(x, x.dtype)
    x = x if low is None else tr.elementwise(np.maximum, x, low)
    return x if high is None else tr.elementwise(np.minimum, x, high)


@public()
def clip(
    x: Operand,
    /,
    min: Operand = None,
    max: Operand = None,
    out: Out = None,
    *,
    a_min: Operand = None,
    a_max: Operand = None,
) -> Any:
    """Each element, moved into the range from `min` to `max`. A bound of None bounds nothing."""
    low, high = a_min if min is None else min, a_max if max is None else max
    if hasattr(x, "dtype") and x.dtype.kind in "iu":  # A bound beyond the dtype bounds nothing.
        low = None if type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x.dtype).max else high
    return store(out, _clip(x, low, high))


@public("x")
def round(x: Tracer, /, decimals: int = 0, out: Out = None) -> Tracer:
    """Each element rounded to `decimals` places, with halves going to the even digit."""
    if x.dtype.kind in "iu" and decimals >= 0:
        return x
    if x.dtype.kind == "c":
        return tr.make_complex(round(tr.real(x), decimals), round(tr.imag(x), decimals))
    if decimals == 0:
        return tr.elementwise(np.rint, x)
    scale = 10.0 ** abs(decimals)
    if decimals > 0:
        return tr.elementwise(np.rint, x * scale) / scale
    return tr.convert(tr.elementwise(np.rint, x / scale) * scale, x.dtype)


around, fix = round, UFUNCS["trunc"]


@tr.operation("x", "nan", "posinf", "neginf")
def _nan_to_num(x: Tracer, nan: Operand, posinf: Operand, neginf: Operand) -> Tracer:
    if x.dtype.kind == "c":
        return tr.make_complex(*(_nan_to_num(p(x), nan, posinf, neginf) for p in (real, imag)))
    if ir.kind(x.dtype) != "f":
        return x
    largest = finfo(x.dtype).max
    high = tr.convert(largest if posinf is None else posinf, x.dtype)
    low = tr.convert(-largest if neginf is None else neginf, x.dtype)
    bounded = tr.where(x == np.inf, high, tr.where(x == -np.inf, low, x))
    return tr.where(x != x, tr.convert(nan, x.dtype), bounded)


@public()
def nan_to_num(
    x: Operand, copy: bool = True, nan: float = 0.0, posinf: Operand = None, neginf: Operand = None
) -> Array:
    """`x` with NaNs replaced by `nan`, and infinities by the given or the largest numbers."""
    is_in_place = not copy and isinstance(x, Array)
    return store(x if is_in_place else None, _nan_to_num(x, nan, posinf, neginf))


@public("a", "b", "rtol", "atol")
def isclose(
    a: Tracer, b: Tracer, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Tracer:
    """For each pair of elements, whether `abs(a - b) <= atol + rtol * abs(b)`."""
    b = b * 1.0 if b.weak else inexact(b)
    close = (abs(a - b) <= atol + rtol * abs(b)) & tr.elementwise(np.isfinite, b) | (a == b)
    return close | (a != a) & (b != b) if equal_nan else close


@public("a", "b", "rtol", "atol")
def allclose(
    a: Tracer, b: Tracer, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Tracer:
    """Whether `isclose` holds for all elements. Devices exchange one bool each."""
    return reductions.all(isclose(a, b, rtol, atol, equal_nan))


@public("a1", "a2")
def array_equal(a1: Tracer, a2: Tracer, equal_nan: bool = False) -> Tracer:
    """Whether the shapes and all elements are equal. Devices exchange one bool each."""
    if a1.shape != a2.shape:
        return tr.full(a1.partition.select([]), False, bool)
    return reductions.all((a1 == a2) | (a1 != a1) & (a2 != a2) if equal_nan else a1 == a2)


@public("*condlist", "*choicelist", "default")
def select(condlist: list[Tracer], choicelist: list[Tracer], default: Operand = 0) -> Tracer:
    """For each element, the choice whose condition is the first to hold, or `default`."""
    for condition, value in zip(reversed(condlist), reversed(choicelist), strict=True):
        default = tr.where(condition, value, default)
    return default


@public("x")
def sinc(x: Tracer) -> Tracer:
    """`sin(pi * x) / (pi * x)` of each element, which is 1 at 0."""
    angle = np.pi * inexact(x)
    return tr.where(angle == 0, 1, tr.elementwise(np.sin, angle) / angle)


@public("p", "x")
def polyval(p: Tracer, x: Tracer) -> Tracer:
    """The polynomial with coefficients `p`, highest power first, at each element. `p` is
    gathered."""
    p, result = tr.replicate(p), tr.full(x.partition, 0, tr.result_type(p, x))
    for index in range(len(p)):
        result = result * x + p[index]
    return result
