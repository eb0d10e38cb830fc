"""Changes to dicts and lists, `**` at a call, and what would take a dict for its values' tuple."""

import operator

from numba import types

from minirt.compile.kernels.arguments import Argument, CallTypeError
from minirt.compile.kernels.containers.boxes import Boxed, replace_item, size_of
from minirt.compile.kernels.containers.trees import (
    dict_of,
    entries_of,
    given_entries,
    key_of,
    list_of,
)
from minirt.compile.kernels.library.emitted import (
    CallSite,
    Emitted,
    Typing,
    compiled_only,
    rule_for,
)
from minirt.compile.kernels.numba_internals import call_unpacked, merged_keywords
from minirt.core.tree_nodes import DictNode, Key, ListNode

SHARED = (
    "This dict or list may have other names, so a kernel cannot change it. Make a new "
    'one, as in `d = {**d, "key": value}`.'
)


def _in_place_of(owner: Argument, new: Emitted, index: int, value: Argument) -> Emitted:
    """`new`, which differs from `owner` in one item. Between boxes, that takes little code."""
    old, kind = owner.kind, new.kind
    if not (isinstance(old, Boxed) and isinstance(kind, Boxed)) or (
        index < len(owner.kind) - 1 and size_of(owner.kind[index]) != size_of(new.kind[index])
    ):
        return new

    def emit(code: CallSite) -> object:
        item = code.cast(code.owned(value), value.kind, new.kind[index])
        return replace_item(code.context, code.builder, kind, code.value(owner), index, item)

    return Emitted(kind, emit)


@compiled_only
def with_item(typing: Typing, owner: Argument, key: Argument, value: Argument) -> Emitted:
    """What `containers/rewriting.py` turns an assignment to an item of a local dict into."""
    if issubclass(owner.container, DictNode):
        entries = {**(entries_of(owner) or {}), key_of(key): value}
        return _in_place_of(
            owner, dict_of(typing, entries), list(entries).index(key_of(key)), value
        )
    if owner.is_tuple:
        raise CallTypeError(f"an item of {owner.kind} cannot be assigned to")
    store = typing.numba_call(operator.setitem, owner.kind, key.kind, value.kind)
    return Emitted(owner.kind, lambda code: (store.emit(code), code.owned(owner))[1])


@compiled_only
def appended(typing: Typing, owner: Argument, value: Argument) -> Emitted:
    """The same for `append` on a local list."""
    return _in_place_of(owner, list_of(typing, [*owner.items(), value]), len(owner.kind), value)


def _known_entries(given: Argument) -> dict[Key, Argument]:
    if (entries := given_entries(given)) is None:
        raise CallTypeError(
            f"it needs a dict whose keys are known when the kernel is compiled, not a {given.kind}"
        )
    return entries


@compiled_only
def updated(typing: Typing, owner: Argument, /, *others: Argument, **named: Argument) -> Emitted:
    """The same for `update` on a local dict."""
    if issubclass(owner.container, DictNode):
        entries = [entry for each in (owner, *others) for entry in _known_entries(each).items()]
        return dict_of(typing, dict(entries) | named)
    # It is one of numba's own dicts or sets.
    method = typing.call(typing.resolve_getattr(owner.kind, "update"), *(x.kind for x in others))
    return Emitted(owner.kind, lambda code: (method.emit(code), code.owned(owner))[1])


@rule_for((DictNode, "update"), (ListNode, "append"))
def _change_shared(typing: Typing, /, *_: Argument, **named: Argument) -> None:
    raise CallTypeError(SHARED)


@rule_for(*((DictNode, name) for name in ("pop", "popitem", "setdefault", "clear")))
@rule_for(*((ListNode, name) for name in ("pop", "insert", "extend", "remove", "clear")))
def _change_otherwise(typing: Typing, /, *_: Argument) -> None:
    raise CallTypeError(
        "the keys or the length of this dict or list are fixed when the kernel is compiled. Make "
        "a new one, or use `d[key] = value`, `update` or `append`"
    )


@rule_for(min, max, sum, sorted, any, all, set, iter, operator.add, operator.mul)
@rule_for(operator.lt, operator.le, operator.gt, operator.ge)
def _refuse_dict(typing: Typing, /, *given: Argument, **named: Argument) -> None:
    """numba would take the dict for the tuple of its values."""
    if any(issubclass(each.container, DictNode) for each in given):
        raise CallTypeError("a kernel cannot give it a dict. Give it the keys() or the values()")


@rule_for(operator.eq, operator.ne)
def _refuse_comparison(typing: Typing, left: Argument, right: Argument) -> None:
    has_dict = any(issubclass(each.container, DictNode) for each in (left, right))
    if has_dict and left.container is not right.container:
        raise CallTypeError("a kernel compares only dicts with the same keys, in the same order")


def _keywords(given: Argument) -> dict[str, Argument]:
    entries = entries_of(given)
    if entries is None or not all(isinstance(key, str) for key in entries):
        raise CallTypeError(
            "`**` needs a dict whose keys are strings known when the kernel is compiled, not a "
            f"{given.kind}"
        )
    return {str(key): value for key, value in entries.items()}


@rule_for(merged_keywords)
def _merged_keywords(typing: Typing, first: Argument, second: Argument) -> Emitted:
    old, new = _keywords(first), _keywords(second)
    if twice := [name for name in new if name in old]:
        raise CallTypeError(f"the call gives multiple values for the keyword {twice[0]!r}")
    return dict_of(typing, dict((old | new).items()))


@rule_for(call_unpacked)
def _call_unpacked(
    typing: Typing, function: Argument, arguments: Argument, keywords: Argument
) -> Emitted:
    if not arguments.is_tuple or issubclass(arguments.container, DictNode):
        raise CallTypeError(f"`*` needs a tuple, not a {arguments.kind}")
    positional, named = arguments.items(), _keywords(keywords)
    kinds = {name: each.kind for name, each in named.items()}
    call = typing.call(function.kind, *(each.kind for each in positional), **kinds)
    has_value = isinstance(function.kind, types.BaseTuple | types.BoundFunction)
    given = [*[function] * has_value, *positional, *named.values()]
    return Emitted(call.kind, lambda code: code.call(call, list(map(code.value, given))))
