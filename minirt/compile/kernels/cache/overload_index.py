"""What users and other packages have taught numba, read without starting its compiler."""

import collections
import dataclasses
import inspect
import site
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

from numba.core import imputils
from numba.core.typing import templates

from minirt.compile.kernels.numba_internals import (
    attribute_name,
    intrinsic_definition,
    jit_options,
    overload_definition,
)
from minirt.core.python_code import package_of

Template: TypeAlias = Any
"""numba's class for one `@overload` or `@intrinsic`."""

OPERATORS = "<operators>"
"""Stands for the name of every operator, as code uses those without naming them."""

_OWN_PACKAGES = ("numba", "minirt")
_INSTALLED = (*site.getsitepackages(), site.getusersitepackages())


@dataclasses.dataclass(frozen=True)
class Extension:
    target: object
    """The function that it implements or, for a method or attribute, the type and the name."""
    definition: Callable[..., object]
    """The Python function that numba runs while compiling."""
    template: Template
    """None if it was registered at a lower level."""
    generation: int
    """Greater for one that was registered after a kernel had been looked up in between."""
    is_installed: bool = False
    """Whether an installed package added it to a library's function or type."""

    @property
    def is_intrinsic(self) -> bool:
        return intrinsic_definition(self.template) is not None

    @property
    def is_jitable(self) -> bool:
        """Whether it is the `@register_jitable` of its target."""
        return package_of(self.definition) == "numba"

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for a definition and its redefinitions."""
        return self.target, self.definition.__module__, self.definition.__qualname__


class _Index:
    """It grows only with numba's own registries, and looks at each of their entries once."""

    def __init__(self) -> None:
        self.by_target: dict[int, list[Extension]] = collections.defaultdict(list)
        self.by_name: dict[str, list[Extension]] = collections.defaultdict(list)
        self._seen: dict[int, int] = {}
        self._generation = 0

    def _unseen(self, registry: list[Template]) -> list[Template]:
        unseen = registry[self._seen.get(id(registry), 0) :]
        self._seen[id(registry)] = self._seen.get(id(registry), 0) + len(unseen)
        return unseen

    def refresh(self) -> None:
        self._generation += 1
        for template in self._unseen(templates.builtin_registry.functions):
            if definition := overload_definition(template) or intrinsic_definition(template):
                self._add(template.key, definition, template)
        for template in self._unseen(templates.builtin_registry.attributes):
            definition = overload_definition(template)
            if definition is not None and package_of(definition) not in _OWN_PACKAGES:
                # numba implements it as an overload of its own definition, which has the code.
                name, is_installed = attribute_name(template), _is_installed(definition)
                self.by_name[name] += [
                    dataclasses.replace(
                        each, target=(template.key, name), is_installed=is_installed
                    )
                    for each in self.by_target.pop(id(definition), ())
                ]
        for definition, target, _ in self._unseen(imputils.builtin_registry.functions):
            if inspect.isfunction(definition) and definition is not target:  # as an intrinsic's is
                self._add(target, definition, None)

    def _add(self, target: object, definition: Callable[..., object], template: Template) -> None:
        extension = Extension(target, definition, template, self._generation)
        is_ours = package_of(definition) in _OWN_PACKAGES
        is_users = inspect.isfunction(target) and package_of(target) not in (
            *_OWN_PACKAGES,
            "numpy",
        )
        if is_users or (extension.is_intrinsic and not is_ours):
            self.by_target[id(target)].append(extension)
        elif not is_ours:
            is_operator = getattr(target, "__module__", None) == "_operator"
            self.by_name[OPERATORS if is_operator else getattr(target, "__name__", "")].append(
                dataclasses.replace(extension, is_installed=_is_installed(definition))
            )


def _is_installed(function: Callable[..., object]) -> bool:
    return inspect.isfunction(function) and function.__code__.co_filename.startswith(_INSTALLED)


_index = _Index()


def of_function(function: object) -> list[Extension]:
    """The implementations that were registered for a user's function."""
    _index.refresh()
    return _index.by_target.get(id(function), [])


def jitable_options(function: object) -> Mapping[str, object] | None:
    """The options of a user's function that has `@register_jitable`, or else None."""
    found = of_function(function) if inspect.isfunction(function) else []
    return jit_options(found[0].template) if len(found) == 1 and found[0].is_jitable else None


def by_name() -> dict[str, list[Extension]]:
    """What was added to library functions and to types."""
    _index.refresh()
    return _index.by_name


def redefinitions(extension: Extension, among: list[Extension]) -> list[Extension]:
    """The latest first. numba tries the oldest first, so it would never get to these."""
    return [
        other
        for other in reversed(among)
        if other.generation > extension.generation and other.identity == extension.identity
    ]


def written_by_user() -> Iterator[tuple[Extension, list[Extension]]]:
    """Each overload and intrinsic that kernels specialise, with its redefinitions."""
    _index.refresh()
    for group in (*_index.by_target.values(), *_index.by_name.values()):
        for extension in group:
            if extension.template is not None and not extension.is_installed:
                yield extension, redefinitions(extension, group)
