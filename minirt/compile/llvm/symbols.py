"""Symbols for borrowed code.

Addresses differ between processes, so a program imports each one by a name that says how to find
it again. That keeps the program fit for the disk cache.
"""

import functools
from collections.abc import Callable, Iterable

from minirt.native.loader import object_code

_PREFIX = "minirt.library."
_finders: dict[str, Callable[..., int]] = {}


def finder(kind: str) -> Callable[[Callable[..., int]], Callable[..., str]]:
    """Turns a function from some words to an address into one from those words to a symbol."""

    def register(find: Callable[..., int]) -> Callable[..., str]:
        _finders[kind] = functools.cache(find)  # bounded by the routines and dtypes that exist
        return lambda *words: _PREFIX + "$".join([kind, *map(str, words)])

    return register


def resolve(symbol: str) -> int | None:
    """The address, if `symbol` is one of the library's."""
    if not symbol.startswith(_PREFIX):
        return None
    kind, *words = symbol.removeprefix(_PREFIX).split("$")
    with object_code.compiler_lock:
        return _finders[kind](*words)


def provide_all(imports: Iterable[str]) -> None:
    """Tell the loader the addresses of those that are the library's."""
    for symbol in imports:
        if not object_code.is_provided(symbol) and (address := resolve(symbol)):
            object_code.provide(symbol, functools.partial(int, address))


def is_blas(symbol: str) -> bool:
    """Whether the code behind `symbol` may use a BLAS, whose threads must then be limited."""
    kinds = ("lapack$", "ufunc$numpy.matmul$", "ufunc$numpy.linalg.")
    return symbol.startswith(tuple(_PREFIX + kind for kind in kinds))
