"""Matches a call's arguments to the function's parameters, and so to specs and argument numbers."""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from inspect import Parameter

from minirt.compile.kernels.source import KernelSource
from minirt.core.caching import BoundedCache
from minirt.core.tree_nodes import (
    CallNode,
    Node,
    StaticNode,
    is_dataclass_instance,
    node_class,
    static_node,
)
from minirt.core.tree_util import Tree, donated_leaves, paths
from minirt.core.validation import as_int64s
from minirt.errors import ArgumentTypeError, InvalidArgumentError

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def argument_numbers(given: int | Sequence[int], what: str) -> tuple[int, ...]:
    return as_int64s(given if isinstance(given, Iterable) else [given], what)


def as_names(given: str | Sequence[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


class Selection:
    """The arguments that `{option}_argnums` and `{option}_argnames` pick, passed either way."""

    def __init__(
        self,
        function: Callable[..., object],
        option: str,
        numbers: int | Sequence[int],
        names: str | Sequence[str] = (),
        *,
        follow_wrapped: bool = True,
    ) -> None:
        self._option = option
        self._numbers, names = argument_numbers(numbers, f"{option}_argnums"), as_names(names)
        self.labels: set[int | str] = {*self._numbers, *names}
        signature = self.labels and inspect.signature(function, follow_wrapped=follow_wrapped)
        parameters = signature.parameters.values() if signature else ()
        kinds = {each.kind for each in parameters}
        self._names = [p.name for p in parameters if p.kind in (*_POSITIONAL, p.KEYWORD_ONLY)]
        if Parameter.VAR_KEYWORD not in kinds and (unknown := {*names} - {*self._names}):
            raise InvalidArgumentError(
                f"{option}_argnames has {sorted(unknown)}, but the function's parameters are "
                f"{self._names}."
            )
        if kinds.isdisjoint([Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD]):
            self.check_count(0)
        for number, each in enumerate(parameters):
            has_number = each.kind in _POSITIONAL or Parameter.VAR_POSITIONAL not in kinds
            if has_number and not self.labels.isdisjoint([number, each.name]):
                self.labels |= {number, each.name}

    def has(self, label: int | str | None, count: int) -> bool:
        """`label` is a position or a keyword. Negative numbers count back from `count`."""
        return label in self.labels or (isinstance(label, int) and label - count in self.labels)

    def check_count(self, count: int) -> None:
        """For a call with so many arguments."""
        count = max(count, len(self._names))
        if bad := [number for number in self._numbers if not -count <= number < count]:
            raise InvalidArgumentError(
                f"{self._option}_argnums has {bad[0]}, but there are {count} arguments. Use their "
                "positions."
            )


def can_be_static(value: object) -> bool:
    """Whether it is static wherever its spec is None: a string, or a hashable frozen dataclass."""
    if isinstance(value, str):
        return True
    if not (is_dataclass_instance(value) and value.__dataclass_params__.frozen):  # type: ignore[attr-defined]
        return False
    try:
        hash(value)
    except TypeError:  # it holds arrays
        return False
    return type(value).__hash__ is not object.__hash__


class Binder:
    """A *bound call* is a tuple of the arguments in the parameters' order.

    It is a `CallNode` if some must still go by keyword, and a static one is a `StaticNode`.
    """

    def __init__(
        self,
        source: KernelSource,
        static_argnums: int | Sequence[int],
        static_argnames: str | Sequence[str],
        donate_argnums: int | Sequence[int],
    ) -> None:
        self._source = source
        unbound = functools.partial(source.function, *source.bound)
        select = functools.partial(Selection, unbound, follow_wrapped=False)
        self._static = select("static", static_argnums, static_argnames)
        self._donated = select("donate", donate_argnums)
        self.has_statics = bool(self._static.labels)
        self._signature = inspect.signature(source.function, follow_wrapped=False)
        parameters = list(self._signature.parameters.values())
        self._leading = [p.name for p in parameters if p.kind in _POSITIONAL][len(source.bound) :]
        self._names = self._leading + [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
        self._orders: BoundedCache[tuple[object, ...], tuple[list[str], type[Node] | None]]
        self._orders = BoundedCache(64)
        self._statics: BoundedCache[tuple[type, int], list[int]] = BoundedCache(64)
        self._keywords: set[str] = set()

    def bind(self, args: tuple[object, ...], kwargs: Mapping[str, object]) -> tuple[object, ...]:
        if kwargs:
            key = len(args), *kwargs
            names, node = self._orders.lookup(key, lambda: self._order(len(args), list(kwargs)))
            args = (*args, *(kwargs[name] for name in names))
            args = node._make(args) if node else args
        if self.has_statics:
            count = max(len(args), len(self._names))
            static = self._statics.lookup(
                (type(args), len(args)), lambda: self._among(self._static, args, count)
            )
            return self.with_statics(args, static.__contains__)
        return args

    def _order(self, count: int, names: list[str]) -> tuple[list[str], type[Node] | None]:
        source = self._source
        try:
            self._signature.bind(
                *source.bound, *range(count), **source.keywords | dict.fromkeys(names)
            )
        except TypeError as error:
            raise ArgumentTypeError(
                f"{source.name}{self._signature} cannot take the keyword arguments {names} after "
                f"{count} positional ones: {error}."
            ) from None
        self._keywords.update(name for name in names if name in self._names)
        known = [name for name in self._names[min(count, len(self._leading)) :] if name in names]
        ordered = known + [name for name in names if name not in known]
        keywords = list(ordered)
        for following in self._leading[count:]:
            if keywords[:1] != [following] or following in source.keywords:
                break
            del keywords[0]
        node = node_class(CallNode, count + len(names), tuple(keywords)) if keywords else None
        return ordered, node

    def _labels(self, call: tuple[object, ...]) -> list[tuple[int | None, str | None]]:
        """Each argument's number and name, as far as it has them."""
        keywords = getattr(call, "keywords", ())
        count = len(call) - len(keywords)
        names = [*self._leading[:count], *[None] * (count - len(self._leading))]
        rest = self._names[len(self._leading) :]
        order = [*self._leading, *names[len(self._leading) :], *rest]
        return [*enumerate(names), *((order.index(k) if k in order else None, k) for k in keywords)]

    def paths(self, call: tuple[object, ...]) -> list[str]:
        """What messages call each leaf. An argument has its name once a caller has used that."""
        keywords, found = {*self._keywords, *getattr(call, "keywords", ())}, list[str]()
        for index, (_, name) in enumerate(self._labels(call)):
            found += paths(call[index], name if name and name in keywords else f"args[{index}]")
        return found

    def _among(self, selection: Selection, call: tuple[object, ...], count: int) -> list[int]:
        selection.check_count(count)
        return [
            index
            for index, labels in enumerate(self._labels(call))
            if any(selection.has(label, count) for label in labels)
        ]

    def donated(self, call: tuple[object, ...]) -> list[bool]:
        """For each leaf of the call, whether it is donated."""
        return donated_leaves(self._among(self._donated, call, self._span(call)), call)

    def with_statics(
        self, call: tuple[object, ...], is_static: Callable[[int], bool]
    ) -> tuple[object, ...]:
        items = [
            static_node(value, f"Argument {index} of {self._source.name}")
            if not isinstance(value, StaticNode) and is_static(index)
            else value
            for index, value in enumerate(call)
        ]
        return call._make(items) if isinstance(call, CallNode) else tuple(items)

    def entries(self, prefix: Tree, call: tuple[object, ...], default: Tree) -> Tree:
        """`in_specs` or `in_axes`, with one entry for each argument of the call.

        A tuple has an entry for each parameter, for each argument, or for each that is not static.
        A keyword argument beyond its end gets `default`.
        """
        if type(prefix) is not tuple or len(prefix) == len(call) == self._span(call):
            return prefix
        labels, count = self._labels(call), len(prefix)
        covers_parameters = count == len(self._leading) or self._span(call) <= count <= len(
            self._names
        )
        if covers_parameters and self._is_complete(call):
            return tuple(default if n is None or n >= count else prefix[n] for n, _ in labels)
        dynamic = [index for index, value in enumerate(call) if not isinstance(value, StaticNode)]
        by_keyword = getattr(call, "keywords", ())
        is_covered = count <= len(dynamic) and all(
            labels[i][1] in by_keyword for i in dynamic[count:]
        )
        if count == len(call) or not is_covered:
            return prefix  # which the caller refuses if its length is wrong
        given = dict(zip(dynamic, prefix, strict=False))
        return tuple(given.get(index, default) for index in range(len(call)))

    def _span(self, call: tuple[object, ...]) -> int:
        """How many parameters the call reaches."""
        return max([len(call), *(n + 1 for n, _ in self._labels(call) if n is not None)])

    def _has_default(self, name: str) -> bool:
        default = self._signature.parameters[name].default
        return default is not Parameter.empty or name in self._source.keywords

    def _is_complete(self, call: tuple[object, ...]) -> bool:
        given = {name for _, name in self._labels(call)}
        return None not in given and all(n in given or self._has_default(n) for n in self._names)
