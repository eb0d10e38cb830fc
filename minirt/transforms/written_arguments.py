"""What a traced function writes to its arguments reaches the caller's, as it would without `jit`.

The function gets copies of the containers, with tracers for leaves. The copies and the arguments of
any call with the same key have their nodes in the same order, so a write names its node by number.
"""

import dataclasses
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np

from minirt.arrays.array import Array
from minirt.core.tree_nodes import is_dataclass_instance
from minirt.core.tree_util import Tree, tree_map
from minirt.errors import InvalidArgumentError
from minirt.tracing.rules.resharding import replicate
from minirt.tracing.trace import Tracer
from minirt.tracing.views import shares_memory

Written = dict[int, Tree]
"""By node: an array's new value, or a container's new items."""


@dataclasses.dataclass(frozen=True)
class _Given:
    """Stands for an object that each call has already: one of its nodes, or of its operands."""

    index: int
    is_node: bool


def nodes(trees: Iterable[Tree]) -> list[Any]:
    """Each container and each leaf, parents first."""
    found = []
    for tree in trees:
        found.append(tree)
        if isinstance(tree, Array):
            continue
        if isinstance(tree, tuple | list | dict):
            found += nodes(tree.values() if isinstance(tree, dict) else tree)
        elif is_dataclass_instance(tree):
            found += nodes(getattr(tree, field.name) for field in dataclasses.fields(tree))
    return found


def _items(node: Any) -> dict[Any, Any]:
    """What assignment can replace in it."""
    if isinstance(node, list | dict):
        return dict(node.items() if isinstance(node, dict) else enumerate(node))
    if not is_dataclass_instance(node):
        return {}
    names = [*(field.name for field in dataclasses.fields(node)), *getattr(node, "__dict__", ())]
    return {name: getattr(node, name) for name in names}


class TracedArguments:
    """The copies that a function is traced with, and what they held before it ran."""

    def __init__(
        self, originals: Sequence[Tree], copies: Sequence[Tree], donated: Collection[Tracer]
    ) -> None:
        self._originals, self._copies = nodes(originals), nodes(copies)
        self._before = [x.origin if isinstance(x, Tracer) else _items(x) for x in self._copies]
        self._donated = {id(x) for x in donated if not x.weak}

    def written(self) -> Written:
        written: Written = {}
        given = {id(x): index for index, x in enumerate(self._copies) if id(x) not in self._donated}
        rebound = set()
        for index, (x, original) in enumerate(zip(self._copies, self._originals, strict=True)):
            if not isinstance(x, Tracer) or x.origin is self._before[index]:
                continue
            if id(x) in given and hasattr(original, "__iadd__"):
                written[index] = x if isinstance(original, Array) else replicate(x)
            else:  # It is gone, or is immutable as NumPy's scalars are, so `+=` made a new one.
                given.pop(id(x), None)
                rebound.add(id(x))

        def described(item: Tree) -> Tree:
            return leaf(item) if id(item) in given else tree_map(leaf, item)

        def leaf(x: object) -> object:
            if id(x) in given:
                return _Given(given[id(x)], is_node=True)
            if isinstance(x, Tracer) and x.weak and (source := x.unplaced):
                return source.value if source.index is None else _Given(source.index, is_node=False)
            return x

        for index, (node, before) in enumerate(zip(self._copies, self._before, strict=True)):
            if not isinstance(before, dict):
                continue
            items = _items(node)
            is_same = [*items] == [*before] and all(
                item is before[key] and id(item) not in rebound for key, item in items.items()
            )
            if not is_same:
                written[index] = {key: described(item) for key, item in items.items()}
        return written


def write_back(
    name: str,
    arguments: Sequence[Tree],
    written: Written,
    operands: Sequence[Any],
    captured: Sequence[object],
) -> None:
    """Do to a call's `arguments` what the trace did to its copies."""
    targets = nodes(arguments)
    for index in written:
        others = *targets[:index], *targets[index + 1 :], *captured
        if any(_overlap(targets[index], other) for other in others):
            raise InvalidArgumentError(
                f"{name} writes to a {type(targets[index]).__name__} that is passed to it twice, "
                "or that it also captures, but its trace has taken the two for different ones. "
                "Pass a copy for one of them."
            )

    def resolved(leaf: object) -> object:
        is_given = isinstance(leaf, _Given)
        return (targets if leaf.is_node else operands)[leaf.index] if is_given else leaf  # type: ignore[attr-defined]

    for index, value in written.items():
        target = targets[index]
        if isinstance(target, Array):
            target.assign(value)
        elif isinstance(value, Array):
            target[...] = np.asarray(value)
        elif isinstance(target, list):
            target[:] = tree_map(resolved, value).values()
        elif isinstance(target, dict):
            target.clear()
            target.update(tree_map(resolved, value))
        else:
            for field, item in tree_map(resolved, value).items():
                object.__setattr__(target, field, item)


def _overlap(x: object, other: object) -> bool:
    are_arrays = all(isinstance(each, Array | np.ndarray) for each in (x, other))
    return x is other or (are_arrays and shares_memory(x, other))
