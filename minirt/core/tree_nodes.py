"""The tuple classes that stand for dicts, lists, dataclasses and constants in a kernel's signature.

A kernel knows the nesting of its values when it is compiled, so every container can travel as a
tuple. The tuple's class remembers what it was, and `restore` gives that container back.
"""

import dataclasses
import weakref
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, ClassVar, Self

from minirt.errors import ArgumentTypeError

Key = str | int


class Node(tuple[Any, ...]):
    """Has as much of a namedtuple as numba looks for. `node_class` makes the concrete classes."""

    __slots__ = ()
    recipe: ClassVar[tuple[Any, ...]]
    """The arguments from which `node_class` makes this class."""
    _fields: ClassVar[tuple[str, ...]]
    node_keys: ClassVar[tuple[Key, ...] | None] = None
    """What the container calls its items, unless it only counts them."""

    @classmethod
    def describe(cls, *details: Any) -> tuple[str, int, dict[str, Any]]:
        """A concrete class's name, length and attributes."""
        raise NotImplementedError

    @classmethod
    def _make(cls, items: Iterable[Any]) -> Self:
        return tuple.__new__(cls, items)

    def _asdict(self) -> dict[Key, Any]:
        return dict(zip(self.node_keys or self._fields, self, strict=True))

    def restore(self, items: list[Any]) -> Any:
        """The container that this node stands for, holding `items`."""
        return self._make(items)

    def __reduce__(self) -> tuple[Any, ...]:
        return _node, (self.recipe, tuple(self))


class ListNode(Node):
    __slots__ = ()

    @classmethod
    def describe(cls, length: int) -> tuple[str, int, dict[str, Any]]:
        return "list", length, {}

    def restore(self, items: list[Any]) -> list[Any]:
        return items


class DictNode(Node):
    __slots__ = ()
    node_keys: ClassVar[tuple[Key, ...]]

    @classmethod
    def describe(cls, keys: tuple[Key, ...]) -> tuple[str, int, dict[str, Any]]:
        return f"dict{list(keys)}", len(keys), {"node_keys": keys}

    def restore(self, items: list[Any]) -> dict[Key, Any]:
        return dict(zip(self.node_keys, items, strict=True))


class DataclassNode(Node):
    __slots__ = ()
    dataclass: ClassVar[type]
    static: ClassVar[dict[str, Hashable]]
    """The fields that are constants, and so no items of the tuple."""

    @classmethod
    def describe(
        cls, dataclass: type, names: tuple[str, ...], static: tuple[tuple[str, Hashable], ...]
    ) -> tuple[str, int, dict[str, Any]]:
        own = {"_fields": names, "node_keys": names, "dataclass": dataclass, "static": dict(static)}
        return dataclass.__name__, len(names), own

    def restore(self, items: list[Any]) -> Any:
        # Not through `__init__`: a `__post_init__` has run already, and may refuse these items.
        instance: Any = object.__new__(self.dataclass)
        for name, value in (*zip(self._fields, items, strict=True), *self.static.items()):
            object.__setattr__(instance, name, value)
        return instance


class StaticNode(Node):
    """A static argument. It holds no leaf, and the kernel is compiled for its value."""

    __slots__ = ()
    value: ClassVar[Hashable]

    @classmethod
    def describe(cls, value: Hashable) -> tuple[str, int, dict[str, Any]]:
        return "static", 0, {"value": staticmethod(value)}  # type: ignore[arg-type]

    def restore(self, items: list[Any]) -> Hashable:
        return self.value


class CallNode(Node):
    """The arguments of a call, of which the last are passed by these `keywords`."""

    __slots__ = ()
    keywords: ClassVar[tuple[str, ...]]

    @classmethod
    def describe(cls, length: int, keywords: tuple[str, ...]) -> tuple[str, int, dict[str, Any]]:
        return "call", length, {"keywords": keywords}


def split_call(like: object, items: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """Positional and keyword arguments, for a call that may be a `CallNode`."""
    keywords = getattr(like, "keywords", ())
    count = len(items) - len(keywords)
    return list(items[:count]), dict(zip(keywords, items[count:], strict=True))


_classes: weakref.WeakValueDictionary[Hashable, type[Node]] = weakref.WeakValueDictionary()


def node_class(base: type[Node], *details: Hashable) -> type[Node]:
    """The one subclass of `base` for these arguments of its `describe`."""
    recipe = base, *details
    key = recipe, repr(details)  # 1, 1.0 and True are equal, but make different kernels
    if found := _classes.get(key):
        return found
    name, length, attributes = base.describe(*details)
    fields = tuple(f"_{index}" for index in range(length))
    made = type(name, (base,), {"__slots__": (), "recipe": recipe, "_fields": fields, **attributes})
    return _classes.setdefault(key, made)


def _node(recipe: tuple[Any, ...], items: tuple[Any, ...]) -> Node:
    return node_class(*recipe)._make(items)


def dict_class(keys: Iterable[object]) -> type[Node]:
    checked: list[Key] = []
    for key in keys:
        if not isinstance(key, str | int):
            raise ArgumentTypeError(
                f"The keys of a kernel's dicts are strings or integers, but one is {key!r}. "
                "Convert it with str."
            )
        checked.append(key)
    return node_class(DictNode, tuple(checked))


def static_node(value: object, what: str) -> Node:
    try:
        hash(value)
    except TypeError:
        raise ArgumentTypeError(
            f"{what} is static, so it must be hashable, but it is {value!r}. Use a tuple or a "
            "frozen dataclass, or let it be an ordinary argument."
        ) from None
    return node_class(StaticNode, value)._make(())


def is_dataclass_instance(value: object) -> bool:
    """What passes for an array is a leaf. So are minirt's own dataclasses, such as `ShapeSpec`,
    unless they say `is_pytree`."""
    kind = type(value)
    return (
        hasattr(kind, "__dataclass_fields__")
        and (kind.__module__.partition(".")[0] != "minirt" or hasattr(kind, "is_pytree"))
        and not hasattr(kind, "__array__")
    )


def dataclass_node(instance: Any) -> Node:
    """Strings, functions, and fields with `metadata={"static": True}` are static."""
    items, static = {}, {}
    for field in dataclasses.fields(instance):
        value = getattr(instance, field.name)
        if field.metadata.get("static") or isinstance(value, str) or callable(value):
            static_node(value, f"The field {field.name} of {type(instance).__name__}")
            static[field.name] = value
        else:
            items[field.name] = value
    kind = node_class(DataclassNode, instance.__class__, tuple(items), tuple(static.items()))
    return kind._make(items.values())


def keys_of(node: Any) -> tuple[Key, ...] | None:
    """For a tuple or its class: a dict's keys, or the fields of a dataclass or namedtuple."""
    is_node = issubclass(node if isinstance(node, type) else type(node), Node)
    return node.node_keys if is_node else getattr(node, "_fields", None)
