"""The classes and source lines that compiled code refers to.

Equal kernels share machine code, although each has its own classes and may sit on other lines or
in another notebook cell. The code's exception records still describe the kernel that it was
compiled from, so a source map corrects them as they are read.
"""

import dataclasses
import io
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from minirt.compile.kernels import numba_internals
from minirt.compile.kernels.exceptions import placeholder_classes

Location = tuple[str, str, int]
"""A function's name, a file and a line."""


class Place(NamedTuple):
    name: str
    file: str
    first_line: int
    last_line: int


def pickled_names(classes: Sequence[type]) -> dict[Hashable, int]:
    """Each class's index, under what numba's pickles call it: its path, or a random id."""
    names: dict[Hashable, int] = {}
    for index, kind in enumerate(classes):
        names[kind.__module__, kind.__qualname__] = index
        names[numba_internals.class_id(kind)] = index
    return names


@dataclasses.dataclass(frozen=True)
class SourceMap:
    classes: dict[Hashable, type] = dataclasses.field(default_factory=dict)
    places: Sequence[tuple[Place, Place]] = ()
    """Where each function was when the code was compiled, and where it is now."""

    def location(self, location: Location) -> Location:
        name, file, line = location
        around = [
            (old, new)
            for old, new in self.places
            if old.file == file and old.first_line <= line <= old.last_line
        ]
        if not around:
            return location
        old, new = max(around, key=lambda pair: (pair[0].name == name, pair[0].first_line))
        return new.name, new.file, line - old.first_line + new.first_line

    def loads(self, data: bytes) -> Any:
        return _Unpickler(data, self.classes).load()


class _Unpickler(placeholder_classes.Unpickler):
    """Finds the caller's classes. cloudpickle would copy them, or overwrite their methods."""

    def __init__(self, data: bytes, classes: dict[Hashable, type]) -> None:
        super().__init__(io.BytesIO(data))
        self._classes = classes
        self._copies: list[type] = []

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self._classes:
            return self._classes[module, name]
        found = super().find_class(module, name)
        if found in numba_internals.CLASS_MAKERS:
            return lambda *arguments: self._class_for(found, arguments)
        if found is numba_internals.set_class_state:
            return lambda kind, state: found(kind, state) if kind in self._copies else kind
        return found

    def _class_for(self, make_copy: Callable[..., type], arguments: tuple[Any, ...]) -> type:
        tracker_id = arguments[-2]
        known = self._classes.get(tracker_id)
        known = known or numba_internals.CLASSES_BY_ID.get(tracker_id)
        if known is None:
            self._copies.append(known := make_copy(*arguments))
        return known
