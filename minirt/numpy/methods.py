"""The protocols by which NumPy and other libraries reach an `Array`, and its longer methods."""

import importlib
import types
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minirt.arrays.array import Array
from minirt.core.dtypes import is_storable
from minirt.errors import ArgumentTypeError, InvalidArgumentError
from minirt.numpy import data_types, dispatch, products, routes, shapes, ufuncs, views
from minirt.numpy.fallback import on_host

API_VERSIONS = ("2021.12", "2022.12", "2023.12", "2024.12")

_EXPLICIT_READS = {
    np.array2string, np.array_repr, np.array_str, np.save, np.savetxt, np.savez, np.savez_compressed
}  # fmt: skip
_MODULES = {name: "minirt." + name for name in ("numpy", "numpy.linalg", "numpy.fft")}


def namespace(api_version: str | None) -> types.ModuleType:
    if api_version not in (None, *API_VERSIONS):
        raise InvalidArgumentError(f"api_version is {api_version!r}. Use one of {API_VERSIONS}.")
    return importlib.import_module("minirt.numpy")


def _listed(x: object) -> object:
    """A deque, a named tuple or a column that holds arrays, as a list. If they stayed hidden in
    it, NumPy would find them again, and call back without end."""
    if type(x) in (list, tuple) or isinstance(x, str | bytes | range | Mapping):
        return x
    may_hold = isinstance(x, Collection) and getattr(x, "dtype", object) == object  # noqa: E721
    is_sequence = may_hold and getattr(x, "ndim", 1) == 1
    return [*x] if is_sequence and any(isinstance(item, Array) for item in x) else x  # type: ignore[attr-defined, misc]


def array_function(
    function: Callable[..., Any],
    classes: Collection[type],
    arguments: Sequence[object],
    options: Mapping[str, object],
) -> Any:
    if not all(issubclass(kind, Array | np.ndarray) for kind in classes):
        return NotImplemented
    arguments = [*map(_listed, arguments)]
    options = {name: _listed(value) for name, value in options.items()}
    if function in _EXPLICIT_READS:
        return on_host(None, function, arguments, options)
    module, name = getattr(function, "__module__", "numpy"), function.__name__
    if module in _MODULES and (
        ours := getattr(importlib.import_module(_MODULES[module]), name, None)
    ):
        return ours(*arguments, **options)
    return dispatch.in_numpy(f"{module}.{name}", function, tuple(arguments), options)


def array_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], options: dict[str, Any]
) -> Any:
    others = (x for x in inputs if not isinstance(x, Array | np.ndarray))
    if any(hasattr(type(x), "__array_ufunc__") for x in others):
        return NotImplemented  # That class has its own meaning for ufuncs.
    if ufunc.signature is None:
        return getattr(ufuncs.on_devices(ufunc), method)(*inputs, **options)
    if ufunc.nout == 1 and "out" in options:
        (options["out"],) = options["out"]
    if method == "__call__" and ufunc is getattr(np, ufunc.__name__, None):
        return getattr(products, ufunc.__name__)(*inputs, **options)
    return dispatch.in_numpy(ufunc.__name__, getattr(ufunc, method), tuple(inputs), options)


def view(x: Array, dtype: Any, kind: Any) -> Any:
    if isinstance(dtype, type) and issubclass(dtype, Array | np.ndarray):
        dtype, kind = None, dtype
    dtype = x.dtype if dtype is None else np.dtype(dtype)
    if kind not in (None, Array) or not is_storable(dtype):
        return np.asarray(x).view(dtype, np.ndarray if kind in (None, Array) else kind)
    if x.is_scalar:
        return view(routes.as_array(x), dtype, None)[()]
    data, root = x._layout()
    return views.make_view(x, data.view(dtype), root)


def astype(x: Array, dtype: DTypeLike, casting: Any, copy: bool) -> Array:
    if casting != "unsafe" and not np.can_cast(x.dtype, dtype, casting):
        raise ArgumentTypeError(f"{x.dtype} to {np.dtype(dtype)} is no {casting!r} cast.")
    result = data_types.astype(x, dtype) if copy else data_types.astype(x, dtype, copy=False)
    return result if x.is_scalar or x.ndim else routes.as_array(result)


def flatten(x: Array, order: str) -> Array:
    flat = shapes.ravel(x, order)
    return flat if flat.base is None else flat.copy()


class Flags:
    """An array's `flags`. As in NumPy, each is an attribute and, in capitals, a key."""

    __slots__ = ("_x",)
    _SHORT = {"C": "c_contiguous", "F": "f_contiguous", "O": "owndata", "W": "writeable"}  # noqa: RUF012
    _PRINTED = (*_SHORT.values(), "aligned", "writebackifcopy")
    _NAMES = (*_PRINTED, "contiguous", "fortran", "forc", "fnc")

    def __init__(self, x: Array) -> None:
        self._x = x

    def __getattr__(self, name: str) -> bool:
        if name not in self._NAMES:
            raise AttributeError(f"An array has no flag {name!r}")
        x = self._x
        if name == "owndata":
            return x.base is None
        return bool(getattr(x._layout()[0].flags, name)) and not (
            name == "writeable" and x.is_scalar
        )

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "writeable":
            self._x.setflags(write=value)
        else:
            super().__setattr__(name, value)

    def __getitem__(self, key: str) -> bool:
        return self.__getattr__(self._SHORT.get(key, key.lower()))

    def __setitem__(self, key: str, value: bool) -> None:
        setattr(self, self._SHORT.get(key, key.lower()), value)

    def __repr__(self) -> str:
        return "".join(f"  {name.upper()} : {self[name]}\n" for name in self._PRINTED)
