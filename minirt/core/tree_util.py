"""Pytrees: values nested in tuples, namedtuples, lists, dicts and dataclasses.

`None` holds no leaf. A kernel's signature has only tuples, so `normalize` turns the other
containers into those of `tree_nodes.py`, and `restore` turns them back.
"""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from types import NoneType
from typing import Any

from minirt.core.tree_nodes import (
    DataclassNode,
    DictNode,
    ListNode,
    Node,
    StaticNode,
    dataclass_node,
    dict_class,
    is_dataclass_instance,
    keys_of,
    node_class,
)
from minirt.core.validation import as_int64s
from minirt.errors import InvalidArgumentError

Tree = Any
"""A leaf, None, or a container of trees."""

_Container = tuple[type, int, Any]
"""A container's class, its length, and what else it takes to make one."""


def _open(tree: Tree) -> tuple[_Container, Iterable[Tree]] | None:
    """A container and its items. None for a leaf."""
    if isinstance(tree, (tuple, list)):
        return (type(tree), len(tree), None), tree
    if isinstance(tree, dict):
        factory = tree.default_factory if isinstance(tree, defaultdict) else None
        # The keys 1 and True are equal, so their classes count too.
        return (type(tree), len(tree), (factory, tuple(tree), *map(type, tree))), tree.values()
    if tree is None:
        return (NoneType, 0, None), ()
    if is_dataclass_instance(tree):
        node = dataclass_node(tree)
        return (type(tree), len(node), type(node)), node
    return None


def _close(container: _Container, items: list[Tree]) -> Tree:
    kind, _, details = container
    if issubclass(kind, (tuple, list)):
        return items if issubclass(kind, list) else rebuild(kind, items)
    if issubclass(kind, dict):
        pairs = zip(details[1], items, strict=True)
        if kind is defaultdict:
            return defaultdict(details[0], pairs)
        return OrderedDict(pairs) if kind is OrderedDict else dict(pairs)
    return None if kind is NoneType else details._make(items).restore(items)


class TreeDef(tuple[_Container | None, ...]):
    """A pytree without its leaves, equal for equal nesting: its nodes, parents first."""

    __slots__ = ()

    def unflatten(self, values: Iterable[Any]) -> Tree:
        """The tree with `values` for its leaves."""
        if (root := self[0]) and self.count(None) == root[1] == len(self) - 1:  # It is flat.
            return _close(root, [*islice(values, root[1])])
        return _build(iter(self), iter(values))


def _build(nodes: Iterator[_Container | None], values: Iterator[Any]) -> Tree:
    if (container := next(nodes)) is None:
        return next(values)
    return _close(container, [_build(nodes, values) for _ in range(container[1])])


def _walk(trees: Iterable[Tree], found: list[Any], nodes: list[_Container | None]) -> None:
    for tree in trees:
        if (opened := _open(tree)) is None:
            nodes.append(None)
            found.append(tree)
        else:
            nodes.append(opened[0])
            _walk(opened[1], found, nodes)


def flatten(tree: Tree) -> tuple[list[Any], TreeDef]:
    """The leaves in order, and the nesting."""
    found: list[Any] = []
    nodes: list[_Container | None] = []
    _walk((tree,), found, nodes)
    return found, TreeDef(nodes)


def leaves(tree: Tree) -> list[Any]:
    return flatten(tree)[0]


def unflatten(like: Tree, values: Iterable[Any]) -> Tree:
    """The containers of `like`, with `values` for its leaves."""
    return flatten(like)[1].unflatten(values)


def tree_map(f: Callable[..., Any], tree: Any, *rest: Any) -> Any:
    """Apply `f` to each leaf of `tree`, with the same leaf of each of `rest`.

    Trees are tuples, namedtuples, lists, dicts and dataclasses. `None` holds no leaf.
    """
    if tree is None:
        return None
    if (opened := _open(tree)) is None:
        return f(tree, *rest)
    container, items = opened
    others = [_items_like(tree, other) for other in rest]
    for other, matched in zip(rest, others, strict=True):
        if matched is None:
            entries = keys_of(_as_tuple(tree)) or range(container[1])
            raise InvalidArgumentError(
                "tree_map needs trees of one structure, but one has the entries "
                f"{list(entries)} where another has {other!r}."
            )
    return _close(container, [tree_map(f, *each) for each in zip(items, *others, strict=True)])


def map_with_prefix(
    function: Callable[[Any, Any], Any],
    tree: Tree,
    prefix: Tree,
    is_leaf: Callable[[Any], bool],
    mismatch: str,
) -> Tree:
    """Apply `function(leaf, the entry of prefix that covers it)`."""
    if tree is None:
        return None
    if is_leaf(tree) or (opened := _open(tree)) is None:
        return function(tree, prefix)
    container, items = opened
    covers_all = prefix is None or _open(prefix) is None
    if (entries := [prefix] * container[1] if covers_all else _items_like(tree, prefix)) is None:
        raise InvalidArgumentError(mismatch)
    pairs = zip(items, entries, strict=True)
    return _close(container, [map_with_prefix(function, *p, is_leaf, mismatch) for p in pairs])


def _as_tuple(tree: Tree) -> Tree:
    """One level of a container as a tuple that knows its keys. Anything else as it is."""
    if isinstance(tree, list):
        return node_class(ListNode, len(tree))._make(tree)
    if isinstance(tree, dict):
        return node_class(DictNode, tuple(tree))._make(tree.values())
    return dataclass_node(tree) if is_dataclass_instance(tree) else tree


def _items_like(like: Tree, tree: Tree) -> Tree:
    """The items of `tree` in the order of those of `like`. None if they do not match."""
    like, own = _as_tuple(like), _as_tuple(tree)
    if not isinstance(own, tuple) or (isinstance(tree, dict) and keys_of(like) is None):
        return None
    items = in_order_of(like, own)
    return items if items is not None and len(items) == len(like) else None


def rebuild(like: Any, items: Iterable[Any]) -> Any:
    """A tuple of `items`, of the same tuple or namedtuple class as `like`."""
    return like._make(items) if hasattr(like, "_fields") else tuple(items)


def normalize(tree: Tree) -> Tree:
    """`tree` with only tuples for containers."""
    tree = dict_class(tree)._make(tree.values()) if isinstance(tree, dict) else _as_tuple(tree)
    return rebuild(tree, map(normalize, tree)) if isinstance(tree, tuple) else tree


def restore(like: Tree, values: Iterable[Any]) -> Tree:
    """The containers that `like` was normalised from, with `values` for its leaves."""
    values = iter(values)
    if not isinstance(like, tuple):
        return None if like is None else next(values)
    items = [restore(item, values) for item in like]
    return like.restore(items) if isinstance(like, Node) else rebuild(like, items)


def paths(tree: Any, name: str) -> Iterator[str]:
    """How a user would write each leaf, for messages."""
    if isinstance(tree, tuple):
        for index, item in enumerate(tree):
            yield from paths(item, name + _step(tree, index))
    elif tree is not None:
        yield name


def map_children(function: Callable[[Any, str], Any], tree: tuple[Any, ...], name: str) -> Any:
    """Apply `function(child, path)` one level down."""
    return rebuild(
        tree, [function(item, name + _step(tree, index)) for index, item in enumerate(tree)]
    )


def _step(tree: Tree, index: int) -> str:
    keys = keys_of(tree)
    if keys is None:
        return f"[{index}]"
    is_name = str(keys[index]).isidentifier() and not isinstance(tree, DictNode)
    return f".{keys[index]}" if is_name else f"[{keys[index]!r}]"


def in_order_of(like: Tree, tree: Tree) -> Tree | None:
    """The items of `tree`, by the keys of `like` if both have keys. None if those differ."""
    keys, own = keys_of(like), keys_of(tree)
    if keys is None or own is None:
        return tuple(tree)
    if {*keys} != {*own} - {*(like.static if isinstance(like, DataclassNode) else ())}:
        return None
    items = dict(zip(own, tree, strict=True))
    return tuple(items[key] for key in keys)


def broadcast_prefix(prefix: Any, tree: Any, name: str, what: str) -> Iterator[Any]:
    """For each leaf of `tree`, the entry of `prefix` that covers it."""
    if not isinstance(prefix, tuple):
        yield from (prefix for _ in leaves(tree))
        return
    if tree is None or isinstance(tree, StaticNode):
        return
    entries = in_order_of(tree, prefix)
    if entries is None:
        raise InvalidArgumentError(
            f"{name} has the keys {keys_of(prefix)}, but {what} has {keys_of(tree)}. Make them "
            "equal."
        )
    if not isinstance(tree, tuple) or len(tree) != len(entries):
        found = f"has {len(tree)}" if isinstance(tree, tuple) else "is a single value"
        raise InvalidArgumentError(
            f"{name} has {len(prefix)} entries, but {what} {found}. Give one entry for each, or "
            "one for all."
        )
    for index, (entry, item) in enumerate(zip(entries, tree, strict=True)):
        step = _step(tree, index)
        yield from broadcast_prefix(entry, item, name + step, f"the value at {step} of {what}")


def donated_leaves(argnums: Any, arguments: tuple[Any, ...]) -> list[bool]:
    """For each leaf of `arguments`, whether `donate_argnums` covers it."""
    numbers = as_int64s(argnums if isinstance(argnums, Iterable) else [argnums], "donate_argnums")
    count = len(arguments)
    for number in numbers:
        if not -count <= number < count:
            raise InvalidArgumentError(
                f"donate_argnums has {number!r}, but there are {count} arguments. Use their "
                "positions."
            )
    donated = {number % count for number in numbers}
    return [index in donated for index, argument in enumerate(arguments) for _ in leaves(argument)]
