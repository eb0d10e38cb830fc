"""A library that the script calls gets NumPy's arrays, as many take no other kind.

They share the memory of the script's arrays, so what the library writes to one is not lost.
"""

import builtins
import functools
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from minirt.arrays.array import Array
from minirt.core.python_code import is_installed

BYTE_READERS = frozenset(
    {"base64", "binascii", "bz2", "ctypes", "gzip", "hashlib", "io", "lzma", "socket", "struct"}
    | {"tempfile", "wave", "zipfile", "zlib", "blake2", "md5", "sha3"}
)
"""The modules of the standard library that take an array for its bytes."""
_HOLDERS = frozenset({Array, list, tuple, dict})
_DEEPEST = 3


def bind(function: Any, /, *arguments: Any, **options: Any) -> Callable[[], Any]:
    """The call, ready to be made. The script makes it, so that no frame comes between."""
    given = (*arguments, *options.values()) if options else arguments
    if not _HOLDERS.isdisjoint(map(type, given)) and _wants_numpys(function):
        arguments, options = _for_numpy(arguments), _for_numpy(options)
    # What cannot be called must fail in Python's words.
    return functools.partial(function, *arguments, **options) if callable(function) else function


def _for_numpy(value: Any, depth: int = _DEEPEST) -> Any:
    """A container without arrays stays the same object, which the library may fill."""
    kind = type(value)
    if kind is Array:
        return np.asarray(value)
    if kind not in _HOLDERS or not depth:
        return value
    items = value.values() if kind is dict else value
    if _HOLDERS.isdisjoint(map(type, items)):
        return value
    made = [_for_numpy(item, depth - 1) for item in items]
    if all(new is old for new, old in zip(made, items, strict=True)):
        return value
    return dict(zip(value, made, strict=True)) if kind is dict else kind(made)


def _wants_numpys(function: Any) -> bool:
    if not isinstance(module := getattr(function, "__module__", None), str):
        kind = type(getattr(function, "__self__", function))
        module = kind.__module__
        if module == "builtins":  # An extension's class may not say where it is from.
            return not hasattr(builtins, kind.__name__) and hasattr(function, "__self__")
    return function is memoryview or _is_foreign(module) or _is_foreign(type(function).__module__)


@functools.lru_cache(maxsize=1024)
def _is_foreign(module: str) -> bool:
    package = module.partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_library = is_installed(path) and package not in ("minirt", "numpy")
    return is_library or package.lstrip("_") in BYTE_READERS
