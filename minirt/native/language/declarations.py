"""What native code can call, whoever compiles it."""

import typing
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from minirt.native.language.structs import Signature, signature_of
from minirt.native.loader import sources

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Declaration:
    """A signature, given as a Python function."""

    def __init__(self, source: Callable[..., object]) -> None:
        self.source = source
        self._signature: Signature | None = None

    @property
    def signature(self) -> Signature:
        self._signature = self._signature or signature_of(self.source)
        return self._signature

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        raise TypeError(f"{self.source.__name__} exists in native code only")


class Definition(Declaration):
    """A function whose body is in the language."""

    def __init__(self, source: Callable[..., object], variant: str, *, is_exported: bool) -> None:
        super().__init__(source)
        module = source.__module__.removeprefix("minirt.").replace(".", "_")
        self.symbol = f"minirt_{module}_{source.__name__}{variant and '_' + variant}"
        self.is_exported = is_exported
        """If not, it is copied into each unit that calls it, so that it can be inlined."""
        self.text = sources.text_of(source)


class External(Declaration):
    """A C function of the process."""


class Intrinsic(Declaration):
    """An operation that is emitted in place. `emit` takes an IR builder and the arguments."""

    def __init__(self, source: Callable[..., object], emit: Callable[..., object]) -> None:
        super().__init__(source)
        self.emit = emit


def external(declaration: Callable[_P, _R]) -> Callable[_P, _R]:
    """Declare the C function of this name."""
    return typing.cast(Callable[_P, _R], External(declaration))


def intrinsic(emit: Callable[..., object]) -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """Give a declaration that has no body its meaning."""
    return lambda declaration: typing.cast(Any, Intrinsic(declaration, emit))
