"""`tree_map` in numba code that is no kernel. Kernels have the rule in `library/trees.py`."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from numba import types
from numba.core.errors import TypingError
from numba.extending import overload

from minirt.core.tree_util import tree_map


def _children(kind: types.Type, like: types.Type) -> Iterator[tuple[int, types.Type]]:
    """The index and type of each item of `kind`, in the order of `like`'s."""
    if not isinstance(kind, types.BaseTuple) or len(kind) != len(like):
        raise TypingError(f"tree_map needs trees of one structure, but got {like} and {kind}.")
    order: Iterable[int] = range(len(like))
    if hasattr(kind, "fields") and hasattr(like, "fields"):
        if set(kind.fields) != set(like.fields):
            raise TypingError(
                f"tree_map needs equal keys, but got {like.fields} and {kind.fields}."
            )
        order = map(kind.fields.index, like.fields)
    return ((index, kind[index]) for index in order)


def _expression(nodes: list[tuple[str, types.Type]], classes: dict[str, type]) -> str:
    """Only indices go into the text. Namedtuple classes are reached through `classes`."""
    first = nodes[0][1]
    if first == types.none:
        return "None"
    if not isinstance(first, types.BaseTuple):
        return f"f({', '.join(path for path, _ in nodes)})"
    columns = [
        [(f"{path}[{index}]", item) for index, item in _children(kind, first)]
        for path, kind in nodes
    ]
    items = "".join(f"{_expression(list(row), classes)}, " for row in zip(*columns, strict=True))
    if not hasattr(first, "instance_class"):
        return f"({items})"
    classes[name := f"named{len(classes)}"] = first.instance_class
    return f"{name}({items})"


def _unrolled(tree: types.Type, rest: Sequence[types.Type]) -> object:
    if len(rest) == 1 and isinstance(rest[0], types.StarArgTuple | types.StarArgUniTuple):
        rest = rest[0]
    paths = ["tree", *(f"rest[{index}]" for index in range(len(rest)))]
    scope: dict[str, Any] = {}
    body = _expression(list(zip(paths, [tree, *rest], strict=True)), scope)
    exec(f"def tree_map(f, tree, *rest): return {body}", scope)
    return scope["tree_map"]


overload(tree_map)(lambda f, tree, *rest: _unrolled(tree, rest))
