"""Ufuncs, and the other functions that treat each element alone."""

import functools
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.errors import ArgumentTypeError, UnimplementedError
from minirt.numpy import reductions
from minirt.numpy.arguments import (
    Axes,
    DType,
    Operand,
    Out,
    inexact,
    kind_of,
    one_axis,
    some_axes,
    store,
    with_out,
)
from minirt.numpy.data_types import finfo
from minirt.tracing import Tracer, ndarray

__all__ = [
    "allclose", "angle", "around", "array_equal", "clip", "fix", "imag", "isclose", "iscomplex",
    "isneginf", "isposinf", "isreal", "nan_to_num", "polyval", "real", "round", "select", "sinc",
]  # fmt: skip

_REDUCTIONS = {
    np.add: reductions.sum,
    np.multiply: reductions.prod,
    np.minimum: reductions.min,
    np.maximum: reductions.max,
    np.fmin: reductions.nanmin,
    np.fmax: reductions.nanmax,
    np.logical_and: reductions.all,
    np.logical_or: reductions.any,
}
_BITWISE = {np.bitwise_and: "and", np.bitwise_or: "or", np.bitwise_xor: "xor"}
_SCANS = {np.add: "sum", np.multiply: "prod", np.minimum: "min", np.maximum: "max"}
_UPDATES = {np.add: "add", np.multiply: "multiply", np.minimum: "min", np.maximum: "max"}


@tr.operation("*operands")
def _apply_in(ufunc: np.ufunc, operands: list[Tracer], dtype: DType) -> Tracer:
    return tr.elementwise(ufunc, *operands, dtype=dtype)


@tr.operation("mask", "x", "y")
def choose_where(mask: Tracer, x: Tracer, y: Tracer) -> Tracer:
    return tr.where(tr.convert(mask, bool), x, y)


@tr.operation("x")
def _fold_bits(x: Tracer, op: str, axis: Axes, keepdims: bool = False) -> Tracer:
    return tr.reduce(x, op, some_axes(axis, x.ndim), keepdims)


@tr.operation("x")
def _scan(x: Tracer, op: str, axis: int, dtype: DType) -> Tracer:
    if op in ("sum", "prod") or dtype is not None:
        x = tr.convert(x, reductions.total_dtype(x, dtype))
    return tr.cumulative(x, op, one_axis(axis, x.ndim))


@tr.operation("x", "y")
def _outer(ufunc: np.ufunc, x: Tracer, y: Tracer) -> Tracer:
    return tr.elementwise(ufunc, tr.reshape(x, x.shape + (1,) * y.ndim), y)


class Ufunc:
    """A ufunc of NumPy or SciPy, run on the devices."""

    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc = ufunc
        self.__name__, self.nin, self.nout = ufunc.__name__, ufunc.nin, ufunc.nout
        self.identity = ufunc.identity

    def __repr__(self) -> str:
        return f"<minirt.numpy ufunc {self.__name__!r}>"

    def __call__(
        self,
        *operands: Operand,
        out: Out | tuple[Out, ...] = None,
        where: Operand = True,
        dtype: DType = None,
        casting: str = "same_kind",
    ) -> Any:
        if len(operands) != self.nin:
            if out is not None or not self.nin < len(operands) <= self.nin + self.nout:
                raise ArgumentTypeError(
                    f"{self.__name__} takes {self.nin} operand(s), but got {len(operands)}."
                )
            operands, out = operands[: self.nin], operands[self.nin :]
        if dtype is None:
            result = tr.apply_ufunc(self._ufunc, *operands)
        else:
            result = _apply_in(self._ufunc, operands, dtype)
        if out is None:
            return result
        stored = []
        for target, value in zip(
            out if isinstance(out, tuple) else (out,),
            result if self.nout > 1 else (result,),
            strict=True,
        ):
            if where is not True and target is not None:
                value = choose_where(where, value, target)
            stored.append(store(target, value, casting))
        return tuple(stored) if self.nout > 1 else stored[0]

    def _missing(self, method: str) -> UnimplementedError:
        name = f"{self.__name__}.{method}"
        return UnimplementedError(f"{name} is not on the devices. numpy.{name} runs on the host.")

    def reduce(
        self, array: Operand, axis: Axes = 0, dtype: DType = None, out: Out = None, **options: Any
    ) -> ndarray:
        options |= {} if dtype is None else {"dtype": dtype}
        takes_dtype = self._ufunc in (np.add, np.multiply)
        if self._ufunc in _REDUCTIONS and (takes_dtype or dtype is None):
            return _REDUCTIONS[self._ufunc](array, axis, out=out, **options)
        if self._ufunc in _BITWISE and options.keys() <= {"keepdims"}:
            return store(out, _fold_bits(array, _BITWISE[self._ufunc], axis, **options))
        raise self._missing("reduce")

    def accumulate(
        self, array: Operand, axis: int = 0, dtype: DType = None, out: Out = None
    ) -> ndarray:
        if self._ufunc not in _SCANS:
            raise self._missing("accumulate")
        return store(out, _scan(array, _SCANS[self._ufunc], axis, dtype))

    def outer(self, a: Operand, b: Operand, /, *, out: Out = None) -> ndarray:
        return store(out, _outer(self._ufunc, a, b))

    def at(self, a: Any, indices: Operand, b: Operand = None, /) -> None:
        ufunc, b = (np.add, np.negative(b)) if self._ufunc is np.subtract else (self._ufunc, b)
        if ufunc not in _UPDATES or not isinstance(a, ndarray):
            raise self._missing("at")
        a.assign(getattr(a.at[indices], _UPDATES[ufunc])(b))


on_devices = functools.lru_cache(maxsize=1024)(Ufunc)

UFUNCS = {
    name: on_devices(ufunc)
    for name, ufunc in vars(np).items()
    if isinstance(ufunc, np.ufunc) and ufunc.signature is None and ufunc is not np.isnat
}
"""Under all of NumPy's spellings, which include the array API's."""


@tr.operation("x")
def real(x: Tracer, /) -> Tracer:
    return tr.real(x) if x.dtype.kind == "c" else x


@tr.operation("x")
def imag(x: Tracer, /) -> Tracer:
    return tr.imag(x) if x.dtype.kind == "c" else tr.full(x.partition, 0, x.dtype)


def conjugate(x: Tracer) -> Tracer:
    """Unlike the ufunc, it keeps bools as they are."""
    return tr.elementwise(np.conjugate, x) if x.dtype.kind == "c" else x


@tr.operation("z")
def angle(z: Tracer, deg: bool = False) -> Tracer:
    radians = tr.elementwise(np.arctan2, imag(z), real(z))
    return radians * (180 / np.pi) if deg else radians


@tr.operation("x")
def iscomplex(x: Tracer) -> Tracer:
    return imag(x) != 0


@tr.operation("x")
def isreal(x: Tracer) -> Tracer:
    return imag(x) == 0


@tr.operation("x")
def isposinf(x: Tracer) -> Tracer:
    return x == np.inf


@tr.operation("x")
def isneginf(x: Tracer) -> Tracer:
    return x == -np.inf


@tr.operation("x", "low", "high")
def _clip(x: Tracer, low: Tracer | None, high: Tracer | None) -> Tracer:
    x = tr.convert(x, x.dtype)
    x = x if low is None else tr.elementwise(np.maximum, x, low)
    return x if high is None else tr.elementwise(np.minimum, x, high)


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
    low, high = a_min if min is None else min, a_max if max is None else max
    if hasattr(x, "dtype") and x.dtype.kind in "iu":  # A bound beyond the dtype bounds nothing.
        low = None if type(low) is int and low <= np.iinfo(x.dtype).min else low
        high = None if type(high) is int and high >= np.iinfo(x.dtype).max else high
    return store(out, _clip(x, low, high))


@with_out
@tr.operation("x")
def round(x: Tracer, /, decimals: int = 0, out: Out = None) -> Tracer:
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
    if kind_of(x.dtype) != "f":
        return x
    largest = finfo(x.dtype).max
    high = tr.convert(largest if posinf is None else posinf, x.dtype)
    low = tr.convert(-largest if neginf is None else neginf, x.dtype)
    bounded = tr.where(x == np.inf, high, tr.where(x == -np.inf, low, x))
    return tr.where(x != x, tr.convert(nan, x.dtype), bounded)


def nan_to_num(
    x: Operand, copy: bool = True, nan: float = 0.0, posinf: Operand = None, neginf: Operand = None
) -> ndarray:
    is_in_place = not copy and isinstance(x, ndarray)
    return store(x if is_in_place else None, _nan_to_num(x, nan, posinf, neginf))


@tr.operation("a", "b", "rtol", "atol")
def isclose(
    a: Tracer, b: Tracer, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Tracer:
    b = b * 1.0 if b.weak else inexact(b)
    close = (abs(a - b) <= atol + rtol * abs(b)) & tr.elementwise(np.isfinite, b) | (a == b)
    return close | (a != a) & (b != b) if equal_nan else close


@tr.operation("a", "b", "rtol", "atol")
def allclose(
    a: Tracer, b: Tracer, rtol: Operand = 1e-5, atol: Operand = 1e-8, equal_nan: bool = False
) -> Tracer:
    return reductions.all(isclose(a, b, rtol, atol, equal_nan))


@tr.operation("a1", "a2")
def array_equal(a1: Tracer, a2: Tracer, equal_nan: bool = False) -> Tracer:
    if a1.shape != a2.shape:
        return tr.full(a1.partition.select([]), False, bool)
    return reductions.all((a1 == a2) | (a1 != a1) & (a2 != a2) if equal_nan else a1 == a2)


@tr.operation("*condlist", "*choicelist", "default")
def select(condlist: list[Tracer], choicelist: list[Tracer], default: Operand = 0) -> Tracer:
    for condition, value in zip(reversed(condlist), reversed(choicelist), strict=True):
        default = tr.where(condition, value, default)
    return default


@tr.operation("x")
def sinc(x: Tracer) -> Tracer:
    angle = np.pi * inexact(x)
    return tr.where(angle == 0, 1, tr.elementwise(np.sin, angle) / angle)


@tr.operation("p", "x")
def polyval(p: Tracer, x: Tracer) -> Tracer:
    p, result = tr.replicate(p), tr.full(x.partition, 0, tr.result_type(p, x))
    for index in range(len(p)):
        result = result * x + p[index]
    return result
