"""NumPy's and SciPy's ufuncs, and their methods, on the devices."""

from __future__ import annotations

import functools
import inspect
import types
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.core.stores import with_stores_read
from minirt.errors import ArgumentTypeError
from minirt.numpy import dispatch, reductions, small_work
from minirt.numpy.arguments import Axes, DType, Operand, Out, check_cast, one_axis, some_axes, store
from minirt.numpy.conversion import asarray
from minirt.numpy.fallback import NotBuiltError
from minirt.numpy.indexing import updated
from minirt.numpy.ufunc_summaries import SUMMARIES
from minirt.tracing import Tracer
from minirt.tracing.rules.indexing import UPDATES

_REDUCTIONS: dict[np.ufunc, dispatch.Function] = {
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
_OPS: dict[np.ufunc, str] = {ufunc: op for op, ufunc in UPDATES.items()}
"""Those for which `accumulate` and `at` are built."""


@tr.operation("*operands")
def _apply_in(ufunc: np.ufunc, operands: list[Tracer], dtype: DType) -> Tracer:
    return tr.elementwise(ufunc, *operands, dtype=dtype)


@tr.operation("mask", "x", "y")
def choose_where(mask: Tracer, x: Tracer, y: Tracer) -> Tracer:
    return tr.where(tr.convert(mask, bool), x, y)


@tr.operation("mask", "x", "target")
def overlaid(mask: Tracer, x: Tracer, target: Tracer, casting: Any) -> Tracer:
    """`x` where `mask` holds, and elsewhere the very bits of `target`."""
    check_cast(tr.result_type(x, target) if x.weak else x.dtype, target.dtype, casting)
    return choose_where(mask, tr.convert(x, target.dtype), target)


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
    return tr.elementwise(ufunc, tr.reshape(x, x.shape + (1,) * y.ndim), tr.convert(y, y.dtype))


def _or_in_numpy(method: dispatch.Function) -> dispatch.Function:
    def either(self: Ufunc, *arguments: Any, **options: Any) -> Any:
        if type(out := options.get("out")) is tuple and len(out) == 1:
            (options["out"],) = out
        ours, theirs = types.MethodType(method, self), getattr(self._ufunc, kind)
        return dispatch.call(f"{self.__name__}.{kind}", ours, theirs, arguments, options)

    kind = method.__name__
    return dispatch.named(either, method, "minirt.numpy")


class Ufunc:
    """A function of elements, run on the devices. Its other attributes are those of NumPy's."""

    __slots__ = ("__call__", "__dict__", "__weakref__")  # Each has a shortcut of its own.
    __call__: dispatch.Function

    def __init__(self, ufunc: np.ufunc) -> None:
        self._ufunc = ufunc
        self.__call__ = small_work.of_function(self._call, ufunc)
        for name in ("accumulate", "outer", "reduce") * (ufunc.nin == 2):
            vars(self)[name] = small_work.of_function(getattr(self, name), getattr(ufunc, name))
        self.__name__ = self.__qualname__ = ufunc.__name__
        self.nin, self.nout = ufunc.nin, ufunc.nout
        self.__module__ = "minirt.numpy"
        self.__doc__ = (
            f"{SUMMARIES.get(ufunc.__name__, ufunc.__name__)}, element by element. Nothing moves "
            "between devices if the operands are sharded alike."
        )

    def __repr__(self) -> str:
        return repr(self._ufunc)

    def __get__(self, *_: object) -> Ufunc:
        """By this, `inspect` and the API reference take it for a function."""
        return self

    def __reduce__(self) -> Any:
        return self.__name__ if UFUNCS.get(self.__name__) is self else (Ufunc, (self._ufunc,))

    def __setstate__(self, state: dict[str, Any]) -> None:
        """For the pickles of 0.2.0."""
        Ufunc.__init__(self, state["_ufunc"])

    def __getattr__(self, name: str) -> Any:
        if name == "__signature__":
            return _signature(self.nin)
        if name.startswith("_"):
            raise AttributeError(f"A ufunc has no attribute {name!r}")
        return getattr(self._ufunc, name)

    def _call(self, *operands: Any, **options: Any) -> Any:
        return dispatch.call(self.__name__, self._apply, self._ufunc, operands, options)

    def _apply(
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
            operands, out = operands[: self.nin], (*operands[self.nin :], None)[: self.nout]
        if casting != "same_kind" and (casting != "unsafe" or dtype is not None):
            raise NotBuiltError(f"casting={casting!r}")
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
                value = overlaid(where, value, target, casting)
            stored.append(store(target, value, casting))
        return tuple(stored) if self.nout > 1 else stored[0]

    @_or_in_numpy
    def reduce(
        self,
        array: Operand,
        axis: Axes = 0,
        dtype: DType = None,
        out: Out = None,
        keepdims: bool = False,
        initial: Operand = None,
        where: Operand = None,
    ) -> Array:
        """Combine all elements along `axis`. It runs on the devices for sums, products, extremes
        and the logical and bitwise functions, as `sum` does."""
        given = {"dtype": dtype, "initial": initial, "where": None if where is True else where}
        options = {key: value for key, value in given.items() if value is not None}
        total = _REDUCTIONS.get(self._ufunc)
        if total and options.keys() <= total.__annotations__.keys():
            return total(array, axis, out=out, keepdims=keepdims, **options)
        if self._ufunc in _BITWISE and not options:
            return store(out, _fold_bits(array, _BITWISE[self._ufunc], axis, keepdims))
        raise NotBuiltError("this ufunc or these options")

    @_or_in_numpy
    def accumulate(
        self, array: Operand, axis: int = 0, dtype: DType = None, out: Out = None
    ) -> Array:
        """The running `reduce`. It runs on the devices for sums, products and extremes."""
        if self._ufunc not in _OPS:
            raise NotBuiltError("this ufunc")
        return store(out, _scan(array, _OPS[self._ufunc], axis, dtype))

    @_or_in_numpy
    def reduceat(
        self, array: Operand, indices: Operand, axis: int = 0, dtype: DType = None, out: Out = None
    ) -> Array:
        """`reduce` from each index to the next. It runs in NumPy."""
        raise NotBuiltError("any arguments")

    @_or_in_numpy
    def outer(self, a: Operand, b: Operand, /, *, out: Out = None) -> Array:
        """The function of each element of `a` with each of `b`."""
        return store(out, _outer(self._ufunc, a, b))

    @_or_in_numpy
    def at(self, a: Array, indices: Operand, b: Operand = None, /) -> None:
        """Update `a[indices]` in place, once for each time that an index occurs. It runs on the
        devices for sums, differences, products and extremes."""
        is_built = self._ufunc in (*_OPS, np.subtract) and isinstance(a, Array)
        if is_built and not isinstance(b, Array | int | float | complex):
            b = np.asarray(with_stores_read(b))
        if not is_built or (a.dtype.kind in "biu" and tr.result_type(a, b).kind != a.dtype.kind):
            raise NotBuiltError("this ufunc or these dtypes")
        if self._ufunc is np.subtract:
            a.assign(updated(a, indices, -asarray(b, a.dtype), "sum"))
        else:
            a.assign(updated(a, indices, b, _OPS[self._ufunc]))


@functools.cache
def _signature(count: int) -> inspect.Signature:
    make = inspect.Parameter
    names = ["x"] if count == 1 else [f"x{index + 1}" for index in range(count)]
    operands = [make(name, make.POSITIONAL_ONLY, annotation="ArrayLike") for name in names]
    options = list(dispatch.users_signature(Ufunc._apply).parameters.values())[2:]  # noqa: SLF001
    return inspect.Signature(operands + options, return_annotation="Array")


@functools.cache
def on_devices(ufunc: np.ufunc) -> Ufunc:
    return Ufunc(ufunc)


UFUNCS = {
    name: on_devices(ufunc)
    for name, ufunc in vars(np).items()
    if isinstance(ufunc, np.ufunc) and ufunc.signature is None
}
"""Under all of NumPy's spellings, which include the array API's."""
small_work.ufunc_calls.update({getattr(np, name): each for name, each in UFUNCS.items()})
