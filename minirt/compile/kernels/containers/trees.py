"""Dicts, lists and dataclasses in compiled code, which are tuples: see `core/tree_nodes.py`."""

import dataclasses
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence

from llvmlite import ir
from numba import types

from minirt.compile.kernels.arguments import Argument, CallTypeError
from minirt.compile.kernels.library.emitted import (
    CallSite,
    Emitted,
    Typing,
    as_emitted,
    compiled_only,
    constant,
    packed,
    rule_for,
)
from minirt.core.tree_nodes import (
    DataclassNode,
    DictNode,
    Key,
    ListNode,
    Node,
    dict_class,
    node_class,
)
from minirt.core.tree_util import tree_map

_KEY_TYPES = types.StringLiteral, types.IntegerLiteral


@rule_for(Node)
def _construct(typing: Typing, node: type[Node], *items: Argument) -> Emitted:
    return packed(typing, node, items)


@rule_for(tree_map)
def _tree_map(typing: Typing, f: Argument, tree: Argument, *rest: Argument) -> Emitted:
    if tree.is_none:
        return constant(typing, None)
    given = [tree, *rest]
    if tree.is_tuple:
        rows = zip(*(each.items_like(tree) for each in given), strict=True)
        return packed(typing, tree.container, [_tree_map(typing, f, *row) for row in rows])
    call = typing.call(f.kind, *(typing.item_type(each.kind) for each in given))
    receiver = [f] if isinstance(f.kind, types.BaseTuple | types.BoundFunction) else []
    return Emitted(call.kind, lambda code: code.call(call, list(map(code.value, receiver + given))))


def entries_of(argument: Argument) -> dict[Key, Argument] | None:
    """None for what is no dict."""
    if not issubclass(argument.container, DictNode):
        return None
    return dict(zip(argument.container.node_keys, argument.items(), strict=True))


def dict_of(typing: Typing, entries: Mapping[Key, Argument]) -> Emitted:
    return packed(typing, dict_class(entries), list(entries.values()))


def list_of(typing: Typing, items: Sequence[Argument | Emitted]) -> Emitted:
    return packed(typing, node_class(ListNode, len(items)), items)


def key_of(key: Argument) -> Key:
    if not isinstance(key.kind, _KEY_TYPES):
        raise CallTypeError(
            f"a dict's key must be known when the kernel is compiled, not a {key.kind}"
        )
    return key.kind.literal_value


@rule_for(operator.getitem)
def _getitem(typing: Typing, owner: Argument, key: Argument) -> Emitted | None:
    entries = entries_of(owner)
    if entries is None:
        return None
    if key_of(key) not in entries:
        raise CallTypeError(f"the dict has no key {key_of(key)!r}, only {list(entries)}")
    return as_emitted(entries[key_of(key)])


@rule_for(operator.contains)
def _contains(typing: Typing, owner: Argument, key: Argument) -> Emitted | None:
    entries = entries_of(owner)
    return None if entries is None else constant(typing, key_of(key) in entries)


def _method(name: str) -> Callable[[Callable[..., Emitted]], None]:
    """For a rule that takes a dict's entries."""

    def register(rule: Callable[..., Emitted]) -> None:
        @rule_for((DictNode, name))
        def with_entries(typing: Typing, owner: Argument, *rest: Argument) -> Emitted:
            return rule(typing, entries_of(owner), *rest)

    return register


@_method("keys")
def _keys(typing: Typing, entries: dict[Key, Argument]) -> Emitted:
    return packed(typing, tuple, [constant(typing, key) for key in entries])


@_method("values")
def _values(typing: Typing, entries: dict[Key, Argument]) -> Emitted:
    return list_of(typing, list(entries.values()))


@_method("items")
def _items(typing: Typing, entries: dict[Key, Argument]) -> Emitted:
    pairs = [packed(typing, tuple, [constant(typing, key), entries[key]]) for key in entries]
    return packed(typing, tuple, pairs)


@_method("get")
def _get(
    typing: Typing, entries: dict[Key, Argument], key: Argument, default: Argument | None = None
) -> Emitted:
    return as_emitted(entries.get(key_of(key)) or default or constant(typing, None))


_method("copy")(dict_of)


def given_entries(given: Argument) -> dict[Key, Argument] | None:
    """Of a dict, or of pairs whose keys are known. None for anything else."""
    if (entries := entries_of(given)) is not None or not given.is_tuple:
        return entries
    pairs = [each.items() if each.is_tuple else [] for each in given.items()]
    if not all(len(pair) == 2 and isinstance(pair[0].kind, _KEY_TYPES) for pair in pairs):
        return None
    return {key_of(key): value for key, value in pairs}


@rule_for(dict)
def _make_dict(typing: Typing, *others: Argument, **named: Argument) -> Emitted | None:
    entries = list(map(given_entries, others))
    if not (others or named) or len(others) > 1 or None in entries:
        return None
    return dict_of(typing, {**next(filter(None, entries), {}), **named})  # type: ignore[dict-item]


@rule_for(operator.or_, operator.ior)
def _union(typing: Typing, left: Argument, right: Argument) -> Emitted | None:
    first, second = entries_of(left), entries_of(right)
    return None if first is None or second is None else dict_of(typing, first | second)


def _yielded(typing: Typing, iterable: Argument) -> Sequence[Argument | Emitted]:
    if issubclass(iterable.container, DictNode):
        return [constant(typing, key) for key in iterable.container.node_keys]
    return iterable.items()


@compiled_only
def loop_items(typing: Typing, iterable: Argument) -> Emitted:
    """What `unrolling.py` takes an unrolled loop's items from."""
    return packed(typing, tuple, _yielded(typing, iterable))


def _is_unrolled(iterable: Argument) -> bool:
    """Whether numba cannot iterate over it, or would not give a list of fixed length."""
    is_node = issubclass(iterable.container, DictNode | ListNode)
    return (
        is_node
        or (iterable.is_tuple and len({*map(types.unliteral, iterable.kind)}) > 1)
        or (
            iterable.is_tuple
            and any(isinstance(item, types.StringLiteral) for item in iterable.kind)
        )
    )


def _sequence(typing: Typing, items: Sequence[Argument | Emitted]) -> Emitted:
    """A list, unless that would lose the items' literal types."""
    is_plain = all(item.kind == types.unliteral(item.kind) for item in items)
    return list_of(typing, items) if is_plain else packed(typing, tuple, items)


@rule_for(tuple)
def _as_tuple(typing: Typing, iterable: Argument) -> Emitted | None:
    return loop_items(typing, iterable) if _is_unrolled(iterable) else None


@rule_for(list)
def _as_list(typing: Typing, iterable: Argument) -> Emitted | None:
    return _sequence(typing, _yielded(typing, iterable)) if _is_unrolled(iterable) else None


@rule_for(reversed)
def _reversed(typing: Typing, iterable: Argument) -> Emitted | None:
    return _sequence(typing, _yielded(typing, iterable)[::-1]) if iterable.is_tuple else None


@rule_for(sorted)
def _sorted_keys(typing: Typing, iterable: Argument) -> Emitted | None:
    keys = _yielded(typing, iterable) if iterable.is_tuple else []
    if not keys or not all(isinstance(key.kind, types.StringLiteral) for key in keys):
        return None
    return packed(typing, tuple, sorted(keys, key=lambda key: key.kind.literal_value))


@rule_for(zip)
def _zip(typing: Typing, *iterables: Argument) -> Emitted | None:
    if not all(each.is_tuple for each in iterables) or not any(map(_is_unrolled, iterables)):
        return None
    rows = zip(*(_yielded(typing, each) for each in iterables), strict=False)
    return _sequence(typing, [packed(typing, tuple, row) for row in rows])


@rule_for(enumerate)
def _enumerate(typing: Typing, iterable: Argument) -> Emitted | None:
    if not _is_unrolled(iterable):
        return None
    pairs = enumerate(_yielded(typing, iterable))
    return packed(
        typing, tuple, [packed(typing, tuple, [constant(typing, i), x]) for i, x in pairs]
    )


@rule_for(operator.add)
def _concatenate(typing: Typing, left: Argument, right: Argument) -> Emitted | None:
    are_lists = all(issubclass(each.container, ListNode) for each in (left, right))
    return list_of(typing, left.items() + right.items()) if are_lists else None


@rule_for(sum)
def _sum(typing: Typing, iterable: Argument, start: Argument | None = None) -> Emitted | None:
    """Python's additions, one by one. numba's would take only numbers, and widen float32."""
    if not iterable.is_tuple or issubclass(iterable.container, DictNode):
        return None
    items, sums = iterable.items(), [as_emitted(start or constant(typing, 0))]
    for item in items:
        sums.append(typing.call(operator.add, sums[-1].kind, item.kind))

    def emit(code: CallSite) -> ir.Value:
        total = sums[0].emit(code)
        for item, before, add in zip(items, sums, sums[1:], strict=False):
            previous, total = total, code.call(add, [total, code.value(item)])
            code.release(before.kind, previous)
        return total

    return Emitted(sums[-1].kind, emit)


def _instance(typing: Typing, dataclass: type, given: Mapping[str, Argument | Hashable]) -> Emitted:
    if hasattr(dataclass, "__post_init__"):
        raise CallTypeError("a kernel cannot run its __post_init__. Use tree_map to make a new one")
    items, static = {}, {}
    for field in dataclasses.fields(dataclass):
        value = given.get(field.name, field.default)
        if value is dataclasses.MISSING:
            raise CallTypeError(f"it needs a value for {field.name}")
        is_static = bool(field.metadata.get("static"))
        if isinstance(value, Argument):
            if is_static or isinstance(value.kind, types.StringLiteral):
                static[field.name] = value.constant()
            else:
                items[field.name] = as_emitted(value)
        elif is_static or isinstance(value, str) or callable(value):
            static[field.name] = value
        else:
            items[field.name] = constant(typing, value)
    node = node_class(DataclassNode, dataclass, tuple(items), tuple(static.items()))
    return packed(typing, node, list(items.values()))


@rule_for(DataclassNode)
def _construct_dataclass(
    typing: Typing, dataclass: type, /, *arguments: Argument, **named: Argument
) -> Emitted:
    try:
        given = inspect.signature(dataclass).bind(*arguments, **named).arguments
    except TypeError as error:
        raise CallTypeError(str(error)) from None
    return _instance(typing, dataclass, given)


@rule_for(dataclasses.replace)
def _replace(typing: Typing, instance: Argument, /, **changes: Argument) -> Emitted | None:
    node = instance.container
    if not issubclass(node, DataclassNode):
        return None
    given = dict(zip(node._fields, instance.items(), strict=True)) | node.static
    if unknown := [name for name in changes if name not in given]:
        raise CallTypeError(f"{node.__name__} has no field {unknown[0]}")
    return _instance(typing, node.dataclass, given | changes)
