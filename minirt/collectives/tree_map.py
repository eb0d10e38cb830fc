"""`tree_map`, on the host and in kernels."""

from collections.abc import Callable
from typing import Any

from minirt.errors import InvalidArgumentError
from minirt.native.tree_mapping import compile_as_tree_map
from minirt.native.value_types import rebuild


@compile_as_tree_map
def tree_map(f: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Apply `f` to each leaf of `tree`, with the same leaf of each of `rest`.

    Trees are tuples and namedtuples and, on the host, lists and dicts too. `None` holds no leaf.
    """
    if tree is None:
        return None
    if not isinstance(tree, tuple | list | dict):
        return f(tree, *rest)
    keys = list(tree) if isinstance(tree, dict) else getattr(tree, "_fields", range(len(tree)))
    others = [_children(other, keys) for other in rest]
    items = [tree_map(f, *each) for each in zip(_children(tree, keys), *others, strict=True)]
    if isinstance(tree, dict):
        return dict(zip(keys, items, strict=True))
    return items if isinstance(tree, list) else rebuild(tree, items)


def _children(node: Any, keys: Any) -> list[Any]:
    """In the order of `keys`, where both have names."""
    named = node._asdict() if hasattr(node, "_fields") else node
    if isinstance(named, dict) and not isinstance(keys, range):
        if named.keys() == set(keys):
            return [named[key] for key in keys]
    elif isinstance(node, tuple | list) and len(node) == len(keys):
        return list(node)
    raise InvalidArgumentError(
        f"tree_map needs trees of one structure, but one has the entries {list(keys)} where "
        f"another has {node!r}."
    )
