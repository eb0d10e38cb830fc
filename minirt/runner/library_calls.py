"""A library that the script calls gets NumPy's arrays, as many take no other kind.

They share the memory of the script's arrays, so what the library writes to one is not lost.
"""

import builtins
import functools
import hashlib
import sys
from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from minirt.arrays.array import Array
from minirt.arrays.auto_shard import auto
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
        if any(map(_is_spread, given)) and callable(function):
            return functools.partial(_on_copies, function, arguments, options)
        arguments, options = _for_numpy(arguments), _for_numpy(options)
    # What cannot be called must fail in Python's words.
    return functools.partial(function, *arguments, **options) if callable(function) else function


def _is_spread(x: object) -> bool:
    """Whether it is a writable array of a job, whose memory NumPy cannot share."""
    if auto.mesh is None or type(x) is not Array or x.is_scalar:
        return False
    return not x.is_fully_addressable and not x._is_pinned() and x.flags.writeable


def _on_copies(function: Any, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Each process makes the same call, so all find the same copies changed, and assign them."""
    spread = {id(x): x for x in (*arguments, *options.values()) if _is_spread(x)}
    copies = {key: np.array(x) for key, x in spread.items()}
    digests = {key: hashlib.sha1(copy.data).digest() for key, copy in copies.items()}
    result = function(
        *(copies[id(x)] if id(x) in copies else _for_numpy(x) for x in arguments),
        **{key: copies[id(x)] if id(x) in copies else _for_numpy(x) for key, x in options.items()},
    )
    for key, copy in copies.items():
        if hashlib.sha1(copy.data).digest() != digests[key]:
            spread[key][...] = copy
        copy.flags.writeable = False  # A later write would be lost.
    return next((spread[key] for key, copy in copies.items() if result is copy), result)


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


def taking_ours(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a hook that NumPy gives a function, which the script compares with its own `np`'s."""

    @functools.wraps(method)
    def hook(self: object, function: Any, /, *given: Any, **named: Any) -> Any:
        home = getattr(function, "__module__", "numpy")
        if home.partition(".")[0] == "numpy":
            function = getattr(import_module(f"minirt.{home}"), function.__name__, function)
        return method(self, function, *given, **named)

    return hook


def giving_numpys(method: Callable[..., Any]) -> Callable[..., Any]:
    """For `__array__`, from which NumPy takes only its own array."""
    return functools.wraps(method)(lambda *given, **named: _for_numpy(method(*given, **named)))


def answer_libraries_in_kind() -> None:
    """A library gets an array as the result of a callback. NumPy's functions then give it NumPy's
    arrays, as its next step may take no other kind."""
    ours = Array.__array_function__

    def array_function(x: Array, function: Any, classes: Any, arguments: Any, options: Any) -> Any:
        if not x.is_traced and _is_foreign(sys._getframe(1).f_globals.get("__name__", "")):
            given, named = _for_numpy(arguments), _for_numpy(options)
            if given is not arguments or named is not options:
                return function(*given, **named)
        return ours(x, function, classes, arguments, options)

    Array.__array_function__ = array_function  # type: ignore[assignment]


def _wants_numpys(function: Any) -> bool:
    if function is memoryview or function is bytes or function is bytearray:
        return True
    if not isinstance(module := getattr(function, "__module__", None), str):
        kind = type(getattr(function, "__self__", function))
        module = kind.__module__
        if module == "builtins":  # An extension's class may not say where it is from.
            return not hasattr(builtins, kind.__name__) and hasattr(function, "__self__")
    return _is_foreign(module) or _is_foreign(type(function).__module__)


@functools.lru_cache(maxsize=1024)
def _is_foreign(module: str) -> bool:
    package = module.partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    is_library = is_installed(path) and package not in ("minirt", "numpy")
    return is_library or package.lstrip("_") in BYTE_READERS
