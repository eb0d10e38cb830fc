"""The methods of `ndarray`, and the protocols by which NumPy and other libraries reach them."""

import functools
import importlib
import inspect
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.arrays.array_methods import EXPLICIT_READS, defers_to
from minirt.errors import ArgumentTypeError, InvalidArgumentError, UnimplementedError
from minirt.numpy import data_types, elementwise, products, reductions, selection, shapes, sorting
from minirt.numpy.arguments import Operand, Place, store
from minirt.numpy.conversion import asarray
from minirt.numpy.fallback import on_host, to_host
from minirt.tracing import ndarray

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")

_MODULES = {name: "minirt." + name for name in ("numpy", "numpy.linalg", "numpy.fft")}


def _counterpart(function: Any) -> Callable[..., Any] | None:
    """The function of `minirt.numpy` that does what NumPy's `function` does."""
    module = _MODULES.get(getattr(function, "__module__", "numpy"))
    return vars(importlib.import_module(module)).get(function.__name__) if module else None


@functools.lru_cache(maxsize=4096)
def _accepts(function: Callable[..., Any], count: int, keywords: tuple[str, ...]) -> bool:
    try:
        inspect.signature(function).bind(*range(count), **dict.fromkeys(keywords))
    except TypeError:
        return False
    return True


def _dispatch(
    name: str,
    ours: Callable[..., Any] | None,
    theirs: Callable[..., Any],
    arguments: Sequence[object],
    options: Mapping[str, object],
) -> Any:
    options = {
        key: value for key, value in options.items() if not (key == "where" and value is True)
    }
    if ours is not None and _accepts(ours, len(arguments), tuple(options)):
        try:
            return ours(*arguments, **options)
        except UnimplementedError:
            name += " with these arguments"
    elif ours is not None:
        name += f" with {', '.join(options) or 'these arguments'}"
    return on_host(name, theirs, arguments, options)


def _is_foreign(x: Operand) -> bool:
    """Whether its class has its own meaning for ufuncs, as that of a masked array has."""
    is_plain = isinstance(x, Array) or type(x) in (np.ndarray, np.memmap)
    return not is_plain and hasattr(type(x), "__array_ufunc__")


@tr.extends(ndarray)
class _Protocols:
    def __array_namespace__(self, /, *, api_version: str | None = None) -> types.ModuleType:
        if api_version not in (None, *API_VERSIONS):
            raise InvalidArgumentError(
                f"api_version is {api_version!r}. Use one of {API_VERSIONS}."
            )
        return importlib.import_module("minirt.numpy")

    def __array_function__(
        self,
        function: Callable[..., Any],
        classes: Collection[type],
        arguments: Sequence[object],
        options: Mapping[str, object],
    ) -> Any:
        if not all(issubclass(kind, Array | np.ndarray) for kind in classes):
            return NotImplemented
        if function in EXPLICIT_READS:
            return function(*to_host(list(arguments), []), **to_host(dict(options), []))
        name = f"{function.__module__}.{function.__name__}"
        return _dispatch(name, _counterpart(function), function, arguments, options)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        foreign = list(filter(_is_foreign, inputs))
        if not all(isinstance(x, np.ndarray) for x in foreign):
            return NotImplemented
        if foreign:
            return on_host(name, getattr(ufunc, method), inputs, options)
        if ufunc.nout == 1 and "out" in options:
            (options["out"],) = options["out"]
        if ufunc.signature is not None:
            ours = _counterpart(ufunc) if method == "__call__" else None
        else:
            ours = getattr(elementwise.on_devices(ufunc), method, None)
        return _dispatch(name, ours, getattr(ufunc, method), inputs, options)


def _packed(values: tuple[Any, ...]) -> Any:
    """What a method was given as one sequence, or as its items."""
    return values[0] if len(values) == 1 else values


@tr.operation("x")
def _view(x: tr.Tracer, dtype: np.dtype[Any]) -> tr.Tracer:
    if "c" in (x.dtype.kind, dtype.kind) or x.dtype.itemsize != dtype.itemsize:
        raise UnimplementedError(f"view needs real dtypes of one size, not {x.dtype} and {dtype}.")
    return tr.bitcast(x, dtype)


@tr.extends(ndarray)
class _Methods:
    all, any, max, min = reductions.all, reductions.any, reductions.max, reductions.min
    sum, prod, mean = reductions.sum, reductions.prod, reductions.mean
    std, var, argmax, argmin = reductions.std, reductions.var, reductions.argmax, reductions.argmin
    cumsum, cumprod = reductions.cumsum, reductions.cumprod
    clip, round, dot = elementwise.clip, elementwise.round, products.dot
    ravel, flatten, squeeze, swapaxes = shapes.ravel, shapes.ravel, shapes.squeeze, shapes.swapaxes
    take, put, repeat, nonzero = selection.take, selection.put, selection.repeat, selection.nonzero
    diagonal, trace = selection.diagonal, selection.trace
    argsort, argpartition = sorting.argsort, sorting.argpartition
    searchsorted = sorting.searchsorted
    conj = conjugate = tr.operation("x")(elementwise.conjugate)

    T = property(shapes.transpose)
    mT = property(shapes.matrix_transpose)
    real = property(elementwise.real)
    imag = property(elementwise.imag)

    @property
    def itemsize(self: Any) -> int:
        return self.dtype.itemsize

    def astype(
        self: Any, dtype: DTypeLike, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
    ) -> ndarray:
        if not np.can_cast(self.dtype, dtype, casting):
            raise ArgumentTypeError(f"{self.dtype} to {np.dtype(dtype)} is no {casting!r} cast.")
        return data_types.astype(self, dtype, copy=copy)

    def view(self, dtype: DTypeLike) -> ndarray:
        """The same bits as another dtype, in a new array."""
        return _view(self, np.dtype(dtype))

    def copy(self, order: str = "C") -> ndarray:
        return asarray(self, copy=True)

    def to_device(self, device: Place, /, *, stream: None = None) -> ndarray:
        return asarray(self, device=device)

    def reshape(self, *shape: Any, order: str = "C", copy: bool | None = None) -> ndarray:
        return shapes.reshape(self, _packed(shape), order)

    def transpose(self, *axes: Any) -> ndarray:
        return shapes.transpose(self, _packed(axes) if axes else None)

    def compress(self, condition: Operand, axis: int | None = None) -> ndarray:
        return selection.compress(condition, self, axis)

    def fill(self: Any, value: Operand) -> None:
        self[...] = value

    def sort(self: Any, axis: int = -1, kind: str | None = None, **options: bool) -> None:
        self.assign(sorting.sort(self, axis, kind, **options))

    def partition(self: Any, kth: Any, axis: int = -1) -> None:
        self.sort(axis)

    def tobytes(self: Any, order: Any = "C") -> bytes:
        return np.asarray(self).tobytes(order)

    def __matmul__(self, other: Operand, /) -> Any:
        return NotImplemented if defers_to(other) else products.matmul(self, other)

    def __rmatmul__(self, other: Operand, /) -> ndarray:
        return products.matmul(other, self)

    def __imatmul__(self: Any, other: Operand, /) -> ndarray:
        return store(self, products.matmul(self, other))
