"""A kernel and its helpers as plain Python, for interpret mode.

The functions are copies that see other globals: an `@njit` helper is its Python function, as its
machine code could not reach the collectives, and `np.random` has a state for each thread, as it
has in numba. The user's own functions and modules are left as they are.
"""

import functools
import inspect
import operator
import threading
from types import FunctionType
from typing import Any

import numpy as np

from minirt.core.python_code import (
    ModuleView,
    Wrapper,
    is_device_array,
    is_library,
    numpys_own,
    package_of,
    with_captures,
)
from minirt.core.tree_util import rebuild

_DATA = (int, float, str, np.ndarray)


class _Random(threading.local):
    """`np.random` with a state for each thread."""

    _state: "np.random.RandomState | None" = None

    def __getattr__(self, name: str) -> object:
        if self._state is None:
            self._state = np.random.RandomState()
        return getattr(self._state if hasattr(self._state, name) else np.random, name)


_random = _Random()


class Unjit:
    """Gives the plain Python form of a value.

    Use one for each thread: to allow recursion, a copy is recorded before it is complete.
    """

    def __init__(self) -> None:
        self._copies: dict[FunctionType, FunctionType] = {}
        self._open: set[int] = set()

    def __call__(self, value: Any) -> Any:
        value = numpys_own(value)
        if isinstance(value, Wrapper):
            return self(value.as_helper()[0])
        if is_device_array(value):
            return np.asarray(value)
        if isinstance(value, functools.partial):
            keywords = {name: self(item) for name, item in value.keywords.items()}
            return functools.partial(self(value.func), *map(self, value.args), **keywords)
        if isinstance(value, tuple) and (type(value) is tuple or hasattr(value, "_fields")):
            items = list(map(self, value))
            return value if all(map(operator.is_, value, items)) else rebuild(value, items)
        if type(value) in (dict, list) and id(value) not in self._open:
            return self._container(value)
        if package_of(type(value)) == "numba" and hasattr(value, "py_func"):  # under `@njit`
            value = value.py_func
        if inspect.isfunction(value) and not is_library(value):
            return self._copies.get(value) or with_captures(value, self, self._copies)
        if not inspect.ismodule(value):
            return value
        if value.__name__ == "numpy.random":
            return _random
        return value if value is not np and is_library(value) else ModuleView(value, self)

    def _container(self, original: Any) -> object:
        """The very same one if its items need nothing, so that a kernel can still fill it."""
        self._open.add(id(original))
        old = list(original.values() if type(original) is dict else original)
        new = [item if isinstance(item, _DATA) else self(item) for item in old]
        self._open.remove(id(original))
        if all(map(operator.is_, old, new)):
            return original
        return dict(zip(original, new, strict=True)) if type(original) is dict else new
