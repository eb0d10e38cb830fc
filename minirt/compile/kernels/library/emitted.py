"""Calls whose code minirt emits in place, and the rules that choose them.

A rule has the parameters of the function that it stands for, after a `Typing`, and gets an
`Argument` for each one that the call gives. It returns an `Emitted`, or None to leave the call to
numba. Unlike an `@overload`, it compiles no function of its own, which saves tenths of a second.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Protocol, TypeAlias, TypeVar

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.errors import TypingError
from numba.core.ir import Loc
from numba.core.typing.templates import Signature, fold_arguments

from minirt.compile.kernels.arguments import Argument
from minirt.compile.kernels.value_types import make_tuple, tuple_type
from minirt.compile.kernels.weak_types import strong


@dataclasses.dataclass(frozen=True)
class CallSite:
    """Where code goes, and the values of the call's arguments, which it borrows."""

    context: BaseContext
    builder: ir.IRBuilder
    values: Sequence[ir.Value]
    loc: Loc | None = None

    def value(self, argument: Argument, kind: types.Type | None = None) -> ir.Value:
        """The argument's value, converted to `kind` if that is given."""
        value = self.values[argument.path[0]]
        for index in argument.path[1:]:
            value = self.builder.extract_value(value, index)
        return value if kind is None else self.cast(value, argument.kind, kind)

    def cast(self, value: ir.Value, source: types.Type, target: types.Type) -> ir.Value:
        return self.context.cast(self.builder, value, source, target)

    def owned(self, argument: Argument) -> ir.Value:
        """The argument's value, with a reference for the result to keep."""
        value = self.value(argument)
        self.context.nrt.incref(self.builder, argument.kind, value)
        return value

    def release(self, kind: types.Type, value: ir.Value) -> None:
        self.context.nrt.decref(self.builder, kind, value)

    def raise_if(self, condition: ir.Value, error: type[Exception], message: str) -> None:
        with cgutils.if_unlikely(self.builder, condition):
            self.context.call_conv.return_user_exc(self.builder, error, (message,), self.loc)

    def call(self, callee: "Emitted", values: Sequence[ir.Value]) -> ir.Value:
        return callee.emit(CallSite(self.context, self.builder, values, self.loc))


@dataclasses.dataclass(frozen=True)
class Emitted:
    kind: types.Type
    """Of the result."""
    emit: Callable[[CallSite], ir.Value]
    """Returns the result, with a reference of its own."""


class EmittedSignature(Signature):
    """How an `Emitted` passes through numba's type inference. `args` are in the call's order."""

    def __init__(self, emitted: Emitted, kinds: Sequence[types.Type]) -> None:
        super().__init__(emitted.kind, tuple(kinds), None)
        self.emitted = emitted


class Typing(Protocol):
    """What a rule can ask of type inference."""

    follows_numpy: bool
    """Whether numbers have NumPy's arithmetic, as opposed to numba's."""

    def call(self, callee: object, /, *kinds: types.Type, **keywords: types.Type) -> Emitted:
        """A call of a numba type, a library function, or a Python function, which is compiled."""
        ...

    def numba_call(self, function: object, *kinds: types.Type) -> Emitted:
        """A call of numba's own version of a function, whatever the rules say."""
        ...

    def resolve_getattr(self, owner: types.Type, name: str) -> types.Type | None: ...
    def unify_types(self, *kinds: types.Type) -> types.Type | None: ...
    def type_of(self, value: object) -> types.Type: ...
    def item_type(self, kind: types.Type) -> types.Type: ...


Rule: TypeAlias = Callable[..., Emitted | None]
_Rule = TypeVar("_Rule", bound=Rule)

RULES: dict[Hashable, list[Rule]] = {}
"""By function, or for a method by `(class, name)`: that of the receiver's type, or its `Node`."""


def rule_for(*callees: Hashable) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        for callee in callees:
            RULES.setdefault(callee, []).append(rule)
        return rule

    return register


_parameters = functools.lru_cache(maxsize=512)(inspect.signature)


def accepts(rule: Rule, /, *arguments: object, **keywords: object) -> bool:
    try:
        _parameters(rule).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def compiled_only(rule: _Rule) -> _Rule:
    """For a function that only passes and rules call, and that therefore can be its own rule."""
    return rule_for(rule)(rule)


def constant(typing: Typing, value: object) -> Emitted:
    kind = typing.type_of(value)
    if isinstance(kind, types.Dummy):
        return Emitted(kind, lambda code: code.context.get_dummy_value())
    return Emitted(
        kind, lambda code: code.context.get_constant_generic(code.builder, strong(kind), value)
    )


def as_emitted(item: Argument | Emitted) -> Emitted:
    return item if isinstance(item, Emitted) else Emitted(item.kind, lambda code: code.owned(item))


def packed(typing: Typing, container: type, items: Sequence[Argument | Emitted]) -> Emitted:
    """A tuple, namedtuple or `Node` of these arguments and results."""
    parts = list(map(as_emitted, items))
    kinds = [part.kind for part in parts]
    kind = tuple_type(container, kinds if container is tuple else map(typing.item_type, kinds))

    def emit(code: CallSite) -> ir.Value:
        pairs = zip(parts, kind, strict=True)
        values = (code.cast(part.emit(code), part.kind, wanted) for part, wanted in pairs)
        return make_tuple(code.context, code.builder, kind, values)

    return Emitted(kind, emit)


def forward(
    typing: Typing, callee: object, /, *arguments: Argument | Emitted, **keywords: Argument
) -> Emitted:
    """What a rule returns to have another function called, on its arguments or on other results."""
    kinds = {name: argument.kind for name, argument in keywords.items()}
    inner = typing.call(callee, *(argument.kind for argument in arguments), **kinds)
    return applied(inner, [*arguments, *keywords.values()])


def applied(inner: Emitted, given: Sequence[Argument | Emitted]) -> Emitted:
    """The call `inner` of these arguments, and of results that are released after it."""

    def emit(code: CallSite) -> ir.Value:
        values = [
            each.emit(code) if isinstance(each, Emitted) else code.value(each) for each in given
        ]
        result = code.call(inner, values)
        for each, value in zip(given, values, strict=True):
            if isinstance(each, Emitted):
                code.release(each.kind, value)
        return result

    return Emitted(inner.kind, emit)


def numba_call(
    callee: types.Type,
    signature: Signature,
    kinds: Sequence[types.Type],
    keywords: Mapping[str, types.Type],
) -> Emitted:
    """A call that numba has typed, emitted as numba's own lowering would."""
    if isinstance(callee, types.RecursiveCall | types.FunctionType):
        raise TypingError(f"{callee} cannot be passed on here. Wrap it in a lambda.")

    def emit(code: CallSite) -> ir.Value:
        context, builder = code.context, code.builder
        receiver = list(code.values[: len(code.values) - len(kinds) - len(keywords)])
        given = list(zip(code.values[len(receiver) :], (*kinds, *keywords.values()), strict=True))

        def one(index: int, _: object, item: tuple[ir.Value, types.Type]) -> ir.Value:
            return code.cast(*item, signature.args[index])

        def default(index: int, _: object, value: object) -> ir.Value:
            return context.get_constant_generic(builder, signature.args[index], value)

        def rest(index: int, _: object, items: list[tuple[ir.Value, types.Type]]) -> ir.Value:
            pairs = zip(items, signature.args[index], strict=True)
            return cgutils.make_anonymous_struct(builder, [code.cast(*a, b) for a, b in pairs])

        if signature.pysig is None:
            values = [one(index, None, item) for index, item in enumerate(given)]
        else:
            named = dict(zip(keywords, given[len(kinds) :], strict=True))
            values = fold_arguments(signature.pysig, given[: len(kinds)], named, one, default, rest)
        result = context.get_function(callee, signature)(builder, [*receiver, *values])
        return context.get_dummy_value() if result is None else result

    return Emitted(signature.return_type, emit)
