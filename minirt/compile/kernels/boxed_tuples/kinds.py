"""The numba types of boxed tuples, and which tuples get one."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from numba import types

_MOST_WORDS_UNBOXED = 168  # 24 vectors


class Size(NamedTuple):
    words: int
    owners: int
    """The references that it holds, to arrays' memory and to boxes."""


class Boxed:
    """Mixed into numba's tuple types, so that they are typed alike and differ only in layout."""

    def with_items(self, items: Sequence[types.Type]) -> types.BaseTuple:
        return _boxed(types.BaseTuple.from_types(items))

    def __unliteral__(self) -> types.BaseTuple:
        return self._without_literals

    @functools.cached_property
    def _without_literals(self) -> types.BaseTuple:
        """numba asks for it at each read of an item."""
        return self.with_items([types.unliteral(item) for item in self.types])  # type: ignore[attr-defined]

    @functools.cached_property
    def starts(self) -> list[Size]:
        """The size of what precedes each item, and last that of all."""
        found = [Size(0, 0)]
        for size in filter(None, map(size_of, self.types)):  # type: ignore[attr-defined]
            found.append(Size(found[-1].words + size.words, found[-1].owners + size.owners))
        return found


class BoxedUniTuple(Boxed, types.UniTuple):
    pass


class BoxedTuple(Boxed, types.Tuple):
    def __new__(cls, items: Sequence[types.Type]) -> "BoxedTuple":
        return object.__new__(cls)  # numba's makes an instance of its own class


class BoxedNamedUniTuple(Boxed, types.NamedUniTuple):
    def with_items(self, items: Sequence[types.Type]) -> types.BaseTuple:
        return BoxedNamedUniTuple(items[0], len(items), self.instance_class)


class BoxedNamedTuple(Boxed, types.NamedTuple):
    def with_items(self, items: Sequence[types.Type]) -> types.BaseTuple:
        return BoxedNamedTuple(items, self.instance_class)


def size_of(kind: types.Type) -> Size | None:
    """An upper bound. None for a value that no box can hold."""
    if isinstance(kind, Boxed):
        return Size(1, 1)
    if isinstance(kind, types.Array):
        return Size(5 + 2 * kind.ndim, 1)
    if isinstance(kind, types.BaseTuple):
        sizes = list(filter(None, map(size_of, kind)))
        total = Size(sum(each.words for each in sizes), sum(each.owners for each in sizes))
        return total if len(sizes) == len(kind) else None
    if isinstance(kind, types.Complex):
        return Size(2, 0)
    is_word = isinstance(kind, types.Number | types.Boolean | types.StringLiteral | types.NoneType)
    return Size(1, 0) if is_word else None


def _boxed(kind: types.BaseTuple) -> types.BaseTuple:
    if isinstance(kind, types.NamedUniTuple):
        return BoxedNamedUniTuple(kind.dtype, len(kind), kind.instance_class)
    if isinstance(kind, types.NamedTuple):
        return BoxedNamedTuple(kind.types, kind.instance_class)
    if isinstance(kind, types.UniTuple):
        return BoxedUniTuple(kind.dtype, len(kind))
    return BoxedTuple(kind.types)


@dataclasses.dataclass
class Boxing:
    is_used: bool = False


_boxing: contextvars.ContextVar[Boxing | None] = contextvars.ContextVar("boxing", default=None)


@contextlib.contextmanager
def boxing(state: Boxing | None) -> Iterator[None]:
    """Wide tuples are boxed only within this, and not for None."""
    token = _boxing.set(state)
    try:
        yield
    finally:
        _boxing.reset(token)


def boxed_if_wide(kind: types.BaseTuple) -> types.BaseTuple:
    state = _boxing.get()
    if state is None or (size := size_of(kind)) is None or size.words <= _MOST_WORDS_UNBOXED:
        return kind
    state.is_used = True
    return _boxed(kind)
