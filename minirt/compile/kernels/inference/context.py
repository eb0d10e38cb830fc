"""The typing context of a kernel. It applies minirt's rules, and asks numba the rest."""

import dataclasses
import functools
import inspect
import operator
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from numba import from_dtype, types
from numba.core.datamodel import models
from numba.core.errors import TypingError
from numba.core.extending import register_model
from numba.core.registry import cpu_target
from numba.core.typing.templates import AbstractTemplate, Signature
from numba.np.numpy_support import as_dtype

from minirt.compile.kernels.arguments import Argument, CallTypeError
from minirt.compile.kernels.inference.list_indices import index_type
from minirt.compile.kernels.library.emitted import (
    RULES,
    Emitted,
    EmittedSignature,
    accepts,
    constant,
    numba_call,
)
from minirt.compile.kernels.runtime_calls.registry import RuntimeFunctionType
from minirt.compile.kernels.value_types import tuple_type, tuples_as
from minirt.compile.kernels.weak_types import strong
from minirt.core.python_code import package_of
from minirt.core.tree_nodes import DataclassNode, DictNode, ListNode, Node, keys_of

STRUCTURAL = ("getiter", "iternext", operator.getitem, operator.add, enumerate, zip, iter, tuple)
"""These only move values about."""
NODE_STORE = Signature(types.none, (), None)
"""Of an assignment to an item of a `Node`, which `containers/rewriting.py` then judges."""


class RuleFunction(types.Dummy):
    """The type of a function or class that only minirt's rules can call."""

    def __init__(self, function: Any) -> None:
        self.typing_key = function
        super().__init__(f"Function({function.__name__})")

    @property
    def key(self) -> Hashable:
        return self.typing_key


register_model(RuleFunction)(models.OpaqueModel)


def _container(kind: object) -> Any:
    is_named = isinstance(kind, types.BaseNamedTuple)
    return getattr(kind, "instance_class", type(kind)) if is_named else type(kind)


def _method_key(receiver: types.Type, name: str) -> tuple[type, str]:
    classes = _container(receiver).__mro__
    return next(((each, name) for each in classes if (each, name) in RULES), (classes[0], name))


def rule_key(callee: object) -> Hashable:
    """What `RULES` would call a function's or a method's numba type, or an operator."""
    key = getattr(callee, "typing_key", callee)
    if isinstance(callee, types.BoundFunction):
        name = key[-1] if isinstance(key, tuple) else str(key).rpartition(".")[2]
        return _method_key(callee.this, name)
    return _method_key(callee, "__call__") if isinstance(callee, types.BaseNamedTuple) else key


def _family(value: object) -> type | None:
    """For a callable whose rules are those of all its kind, and take it as their first argument."""
    if isinstance(value, type):
        return (
            Node
            if issubclass(value, Node)
            else DataclassNode
            if dataclasses.is_dataclass(value)
            else None
        )
    return type(value) if type(value) in RULES and type(value).__module__ != "builtins" else None


@functools.lru_cache(maxsize=256)
def _method_template(name: str) -> type:
    return type(name, (AbstractTemplate,), {"key": (Node, name)})


def _list_as_tuple(kind: types.Type) -> types.Type:
    if not issubclass(_container(kind), ListNode):
        return kind
    if (items := [*map(strong, kind)]) and all(isinstance(i, types.Number) for i in items):
        return types.UniTuple(from_dtype(np.result_type(*map(as_dtype, items))), len(items))
    return types.Tuple(list(map(_list_as_tuple, kind)))


def lists_as_tuples(callee: object, kinds: Sequence[types.Type]) -> Sequence[types.Type]:
    """numba's NumPy functions take tuples where NumPy's take any sequence."""
    if rule_key(callee) is operator.getitem:
        return kinds[0], index_type(*kinds)
    keeps = RuntimeFunctionType | types.NamedTupleClass | types.Dispatcher | types.RecursiveCall
    is_kept = isinstance(callee, keeps) or rule_key(callee) in STRUCTURAL
    return kinds if is_kept else list(map(_list_as_tuple, kinds))


class KernelTyping:
    follows_numpy = False

    def __init__(self, specialize: Callable[[object], object]) -> None:
        self.numba = cpu_target.typing_context
        self._specialize = specialize

    def __getattr__(self, name: str) -> Any:
        return getattr(self.numba, name)

    def item_type(self, kind: types.Type) -> types.Type:
        """What a container holds for a value of this type."""
        return types.unliteral(kind)

    def type_of(self, value: object) -> types.Type:
        literal = types.maybe_literal(value) if type(value) in (bool, int, str) else None
        return literal or self.resolve_value_type(self._specialize(value))

    def resolve_value_type(self, value: object) -> types.Type:
        if isinstance(value, tuple):
            items = [self.resolve_value_type(item) for item in value]
            items = [k.copy(readonly=True) if isinstance(k, types.Array) else k for k in items]
            with tuples_as(None):  # a constant has no memory to own
                return tuple_type(type(value) if hasattr(value, "_fields") else tuple, items)
        if _family(value):
            return RuleFunction(value)
        try:
            return self.numba.resolve_value_type(value)
        except ValueError:
            if isinstance(value, Hashable) and callable(value) and value in RULES:
                return RuleFunction(value)
            raise

    def attribute(self, owner: types.Type, name: str) -> Emitted | None:
        """A dataclass's static field, property or class attribute. Its operand is the instance."""
        node = _container(owner)
        if not issubclass(node, DataclassNode) or name in node._fields:
            return None
        if name in node.static:
            return constant(self, node.static[name])
        member = inspect.getattr_static(node.dataclass, name, None)
        if isinstance(member, property):
            return self.call(member.fget, owner)
        return constant(self, member) if isinstance(member, int | float | str) else None

    def resolve_getattr(self, owner: types.Type, name: str) -> types.Type | None:
        if emitted := self.attribute(owner, name):
            return emitted.kind
        node = _container(owner)
        if issubclass(node, Node) and name not in node._fields:
            is_method = inspect.isfunction(getattr(getattr(node, "dataclass", None), name, None))
            if is_method or _method_key(owner, name) in RULES:
                return types.BoundFunction(_method_template(name), owner)
        found = self.numba.resolve_getattr(owner, name)
        if found is None and isinstance(owner, types.Module):
            value = self._specialize(getattr(owner.pymod, name, None))
            return RuleFunction(value) if callable(value) and value in RULES else None
        return found

    def resolve_static_getitem(self, value: types.Type, index: object) -> Signature | None:
        if issubclass(_container(value), DictNode):
            return None  # which leaves it to the rule for `getitem`
        return self.numba.resolve_static_getitem(value, index)

    def resolve_setitem(
        self, target: types.Type, index: types.Type, value: types.Type
    ) -> Signature | None:
        if issubclass(_container(target), DictNode | ListNode):
            return NODE_STORE
        return self.numba.resolve_setitem(
            strong(target), strong(index_type(target, index)), strong(value)
        )

    def resolve_delitem(self, target: types.Type, index: types.Type) -> Signature | None:
        if issubclass(_container(target), DictNode | ListNode):
            raise TypingError("A kernel cannot delete from this dict or list. Make a new one.")
        return self.numba.resolve_delitem(strong(target), strong(index))

    def resolve_static_setitem(
        self, target: types.Type, index: object, value: types.Type
    ) -> Signature | None:
        if issubclass(_container(target), DictNode | ListNode):
            return NODE_STORE
        return self.numba.resolve_static_setitem(strong(target), index, strong(value))

    def resolve_function_type(
        self, callee: object, args: Sequence[types.Type], kws: Mapping[str, types.Type]
    ) -> Signature | None:
        if found := self.resolve_own(callee, args, kws):
            return found
        return self.numba.resolve_function_type(callee, tuple(lists_as_tuples(callee, args)), kws)

    def resolve_own(
        self, callee: object, args: Sequence[types.Type], kws: Mapping[str, types.Type]
    ) -> EmittedSignature | None:
        """None for a call that is left to numba."""
        key, receiver = rule_key(callee), _receiver(callee)
        kinds = [
            k.type if isinstance(k, types.Optional) else k
            for k in (*receiver, *args, *kws.values())
        ]
        count = len(kinds) - len(kws)
        if isinstance(key, tuple) and issubclass(key[0], DataclassNode):
            method = getattr(key[0].dataclass, key[1], None)
            if inspect.isfunction(method):
                named = dict(zip(kws, kinds[count:], strict=True))
                return EmittedSignature(self.call(method, *kinds[:count], **named), kinds)
        names = [*(f"argument {index + 1}" for index in range(count)), *kws]
        given = [Argument(name, kinds[index], (index,)) for index, name in enumerate(names)]
        family = _family(key)
        positional = (self, *([key] if family else []), *given[:count])
        keywords = dict(zip(kws, given[count:], strict=True))
        name = key[-1] if isinstance(key, tuple) else getattr(key, "__name__", key)
        for rule in RULES.get(family or key, ()):
            if not accepts(rule, *positional, **keywords):
                continue
            try:
                emitted = rule(*positional, **keywords)
            except CallTypeError as error:
                raise TypingError(f"{name}: {str(error).rstrip('.')}.") from None
            if emitted is not None:
                return EmittedSignature(emitted, kinds)
        if isinstance(callee, RuleFunction) or (
            receiver and issubclass(_container(*receiver), Node)
        ):
            shown = ", ".join([*map(str, args), *(f"{name}={kws[name]}" for name in kws)])
            raise TypingError(f"A kernel cannot call {name}({shown}).")
        return None

    def call(self, callee: object, /, *kinds: types.Type, **keywords: types.Type) -> Emitted:
        given, wanted = (*kinds, *keywords.values()), kinds
        if not isinstance(callee, types.Type):
            if inspect.isfunction(callee) and package_of(callee) == "minirt":
                wanted = tuple(map(_any_value, kinds))  # so that one compilation serves all values
            callee = self.type_of(callee)
        given = (*_receiver(callee), *given)
        signature = self.resolve_function_type(callee, wanted, keywords)
        if signature is None:
            raise TypingError(f"{callee} cannot be called with ({', '.join(map(str, kinds))}).")
        if isinstance(signature, EmittedSignature):
            emitted, kinds = signature.emitted, signature.args
            return Emitted(
                emitted.kind,
                lambda code: code.call(emitted, list(map(code.cast, code.values, given, kinds))),
            )
        actual = getattr(signature, "actual", signature)
        inner, result = numba_call(callee, actual, kinds, keywords), signature.return_type
        return Emitted(result, lambda code: code.cast(inner.emit(code), inner.kind, result))

    def numba_call(self, function: object, *kinds: types.Type) -> Emitted:
        callee = self.numba.resolve_value_type(function)
        signature = self.numba.resolve_function_type(callee, tuple(map(strong, kinds)), {})
        return numba_call(callee, signature, kinds, {})

    def unify_scalars(self, first: types.Type, second: types.Type) -> types.Type | None:
        """For all but tuples and optional values."""
        return self.numba.unify_pairs(first, second)

    def unify_pairs(self, first: types.Type, second: types.Type) -> types.Type | None:
        """Unlike numba's, it unifies namedtuples and dicts item by item."""
        if first == second:
            return first
        pair = first, second
        if any(isinstance(kind, types.Optional | types.NoneType) for kind in pair):
            present = [getattr(kind, "type", kind) for kind in pair if kind != types.none]
            inner = self.unify_types(*present)
            return inner and types.Optional(self.item_type(inner))
        if (matched := _matched_items(first, second)) is None:
            return self.unify_scalars(first, second)
        container, pairs = matched
        items = [self.unify_pairs(*each) for each in pairs]
        return None if None in items else tuple_type(container, items)

    def unify_types(self, *kinds: types.Type) -> types.Type | None:
        unified, *others = sorted(kinds, key=lambda kind: getattr(kind, "bitwidth", 0))
        for other in others:
            if (unified := self.unify_pairs(unified, other)) is None:
                break
        return unified


def _receiver(callee: object) -> list[types.Type]:
    """The type of the value that a callee carries, if it has one."""
    if isinstance(callee, types.BoundFunction):
        return [callee.this]
    return [callee] if isinstance(callee, types.BaseNamedTuple) else []


def _any_value(kind: types.Type) -> types.Type:
    if isinstance(kind, types.BaseTuple):
        return types.Tuple(list(map(_any_value, kind)))
    return kind if isinstance(kind, types.StringLiteral) else types.unliteral(strong(kind))


def _matched_items(
    first: types.Type, second: types.Type
) -> tuple[type, list[tuple[types.Type, types.Type]]] | None:
    """The first's class, and the items of both in its order. None unless they are alike."""
    if isinstance(first, types.BaseAnonymousTuple) and isinstance(second, types.BaseAnonymousTuple):
        return (tuple, list(zip(first, second, strict=True))) if len(first) == len(second) else None
    if not all(
        isinstance(kind, types.BaseNamedTuple) and not isinstance(kind, types.Literal)
        for kind in (first, second)
    ):
        return None
    classes = first.instance_class, second.instance_class
    if classes[0] is classes[1]:
        return classes[0], list(zip(first, second, strict=True))
    keys, others = (keys_of(each) or () for each in classes)
    if not all(issubclass(each, DictNode) for each in classes) or {*keys} != {*others}:
        return None
    return classes[0], [
        (item, second[others.index(key)]) for key, item in zip(keys, first, strict=True)
    ]
