"""`functools.partial` in compiled code."""

import dataclasses
import functools
import keyword
from types import FunctionType
from typing import ClassVar

from numba import types

from minirt.compile.kernels.arguments import Argument, CallTypeError
from minirt.compile.kernels.library.emitted import Emitted, Typing, forward, rule_for
from minirt.core.tree_nodes import Node, node_class


class PartialNode(Node):
    """One that the kernel makes: the function, then the arguments, the last by `keywords`."""

    __slots__ = ()
    keywords: ClassVar[tuple[str, ...]]

    @classmethod
    def describe(cls, length: int, keywords: tuple[str, ...]) -> tuple[str, int, dict[str, object]]:
        return "partial", length, {"keywords": keywords}


@rule_for(functools.partial)
def _make(typing: Typing, /, *given: Argument, **named: Argument) -> Emitted:
    items = [*given, *named.values()]
    # Literals are kept, as a collective needs its axis name to be one.
    kind = types.NamedTuple(
        [i.kind for i in items], node_class(PartialNode, len(items), tuple(named))
    )
    return Emitted(
        kind, lambda code: code.context.make_tuple(code.builder, kind, list(map(code.owned, items)))
    )


@rule_for((PartialNode, "__call__"))
def _call(typing: Typing, partial: Argument, /, *given: Argument, **named: Argument) -> Emitted:
    function, *bound = partial.items()
    keywords = partial.container.keywords
    count = len(bound) - len(keywords)
    named = dict(zip(keywords, bound[count:], strict=True)) | named
    return forward(typing, function.kind, *bound[:count], *given, **named)


@dataclasses.dataclass(frozen=True, eq=False)
class CapturedPartial:
    """One that the kernel captures. Each form of call gets a helper that captures its values."""

    partial: functools.partial[object]
    _helpers: dict[tuple[object, ...], FunctionType] = dataclasses.field(default_factory=dict)
    __name__ = "partial"

    def helper(self, count: int, names: tuple[str, ...]) -> FunctionType:
        if (count, names) not in self._helpers:
            self._helpers[count, names] = self._make_helper(count, names)
        return self._helpers[count, names]

    def _make_helper(self, count: int, names: tuple[str, ...]) -> FunctionType:
        """Only numbers and checked names go into the text."""
        scope: dict[str, object] = {"function": self.partial.func}

        def captured(value: object) -> str:
            scope[name := f"bound{len(scope)}"] = value
            return name

        parameters = [f"given{index}" for index in range(count + len(names))]
        named = {name: captured(value) for name, value in self.partial.keywords.items()}
        named |= dict(zip(names, parameters[count:], strict=True))
        if bad := [name for name in named if not name.isidentifier() or keyword.iskeyword(name)]:
            raise CallTypeError(f"the keyword {bad[0]!r} is not a name")
        arguments = [*map(captured, self.partial.args), *parameters[:count]]
        arguments += [f"{name}={value}" for name, value in named.items()]
        text = f"lambda {', '.join(parameters)}: function({', '.join(arguments)})"
        return eval(compile(text, "unknown location", "eval"), scope)


@rule_for(CapturedPartial)
def _call_captured(
    typing: Typing, partial: CapturedPartial, /, *given: Argument, **named: Argument
) -> Emitted:
    return forward(typing, partial.helper(len(given), tuple(named)), *given, *named.values())
