"""The protocols by which NumPy and other libraries reach an `Array`, and its longer methods."""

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
from minirt.errors import ArgumentTypeError, InvalidArgumentError, UnimplementedError
from minirt.numpy import data_types, elementwise
from minirt.numpy.arguments import Operand
from minirt.numpy.fallback import on_host, to_host

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")

_EXPLICIT_READS = {
    np.array2string, np.array_repr, np.array_str, np.save, np.savetxt, np.savez, np.savez_compressed
}  # fmt: skip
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


def namespace(api_version: str | None) -> types.ModuleType:
    if api_version not in (None, *API_VERSIONS):
        raise InvalidArgumentError(f"api_version is {api_version!r}. Use one of {API_VERSIONS}.")
    return importlib.import_module("minirt.numpy")


def array_function(
    function: Callable[..., Any],
    classes: Collection[type],
    arguments: Sequence[object],
    options: Mapping[str, object],
) -> Any:
    if not all(issubclass(kind, Array | np.ndarray) for kind in classes):
        return NotImplemented
    if function in _EXPLICIT_READS:
        return function(*to_host(list(arguments), []), **to_host(dict(options), []))
    name = f"{function.__module__}.{function.__name__}"
    return _dispatch(name, _counterpart(function), function, arguments, options)


def array_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]
) -> Any:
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


@tr.operation("x")
def view(x: tr.Tracer, dtype: np.dtype[Any]) -> tr.Tracer:
    if "c" in (x.dtype.kind, dtype.kind) or x.dtype.itemsize != dtype.itemsize:
        raise UnimplementedError(f"view needs real dtypes of one size, not {x.dtype} and {dtype}.")
    return tr.bitcast(x, dtype)


def astype(x: Array, dtype: DTypeLike, casting: Any, copy: bool) -> Array:
    if not np.can_cast(x.dtype, dtype, casting):
        raise ArgumentTypeError(f"{x.dtype} to {np.dtype(dtype)} is no {casting!r} cast.")
    return data_types.astype(x, dtype, copy=copy)
