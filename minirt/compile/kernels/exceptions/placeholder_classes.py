"""Exception classes for code that is loaded where the modules that define them are absent.

numba puts each `raise` into the object file as a pickle, which names its class by module.
"""

import importlib
import operator
import pickle
from collections.abc import Iterator
from typing import Any

from minirt.core.caching import BoundedCache

_placeholders: BoundedCache[tuple[str, str], type] = BoundedCache(4096)


def _descendants(kind: type) -> Iterator[type]:
    children: list[type] = type.__subclasses__(kind)
    for child in children:
        yield child
        yield from _descendants(child)


def _as_pickled(text: str) -> bytes:
    data = text.encode()
    return pickle.SHORT_BINUNICODE + bytes([len(data) % 256]) + data


def exception_classes_in(image: bytes) -> list[type]:
    """The classes that the pickles in an object file may name. An extra one does no harm."""
    found = {
        kind
        for kind in set(_descendants(BaseException))
        if _as_pickled(kind.__qualname__) in image and _as_pickled(str(kind.__module__)) in image
    }
    return sorted(found, key=repr)


def class_named(module: str, name: str, bases: tuple[type, ...]) -> type:
    """The real class if it can be imported, or else one with its name and bases."""
    try:
        return operator.attrgetter(name)(importlib.import_module(module))
    except (ImportError, AttributeError):
        attributes = {"__module__": module, "__qualname__": name}
        kind = type(name.rpartition(".")[2], bases, attributes)
        return _placeholders.lookup((module, name), lambda: kind)


class Unpickler(pickle.Unpickler):
    """Falls back on the placeholder of a class that cannot be imported."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except (ImportError, AttributeError):
            if (module, name) not in _placeholders:
                raise
            return _placeholders[module, name]
