"""A kernel before and after compilation."""

import dataclasses
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, Self

from numba.core.registry import CPUDispatcher

from minirt.errors import ArgumentTypeError
from minirt.native.objects import ObjectCode


@dataclasses.dataclass(frozen=True)
class KernelSource:
    """A Python function, the values that `functools.partial` bound to it, and numba's options."""

    function: Callable[..., Any]
    bound: tuple[Any, ...]
    keywords: dict[str, Any]
    options: dict[str, Any]
    locals: dict[str, Any]

    @classmethod
    def of(cls, kernel: Any, options: dict[str, Any]) -> Self:
        bound, keywords = (), {}
        if isinstance(kernel, functools.partial):
            kernel, bound, keywords = kernel.func, kernel.args, kernel.keywords
        if isinstance(kernel, CPUDispatcher):
            options = {"locals": kernel.locals, **kernel.targetoptions, **options}
            kernel = kernel.py_func
        if not inspect.isfunction(kernel):
            raise ArgumentTypeError(
                f"A kernel is a plain function or an @njit function, but got {kernel!r}. "
                "Wrap it in a def or a lambda."
            )
        options = dict(options)
        if os.environ.get("MINIRT_CHECK", "0") not in ("", "0"):
            options["boundscheck"] = True
        return cls(kernel, bound, keywords, options, options.pop("locals", {}))

    @property
    def name(self) -> str:
        return self.function.__name__


@dataclasses.dataclass(frozen=True)
class KernelCode:
    code: ObjectCode
    results: Any
    """Nested tuples of `ValueType`s."""
    labels: tuple[str, ...]
    pinned: list[Any] | None = None
    """If the code holds addresses of this process, the objects there. It cannot be saved then."""
