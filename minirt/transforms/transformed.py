"""What `shard_map`, `pmap`, `kernel` and `jit` share: they decorate, and their results pickle."""

import contextvars
import functools
import sys
from collections.abc import Callable
from typing import Any, Self, TypeVar, cast

import numpy as np

_Transform = TypeVar("_Transform", bound=Callable[..., Any])
_being_pickled: contextvars.ContextVar[tuple[object, ...]] = contextvars.ContextVar(
    "being_pickled", default=()
)


class Transformed:
    """A callable that a transform has made of a function. It pickles as that call."""

    function: Callable[..., Any]
    recipe: tuple[Callable[..., Any], Callable[..., object], tuple[object, ...], dict[str, object]]
    """The transform, the function, and the other arguments."""

    def remade(self, **more: tuple[object, ...]) -> Any:
        """The same call of the transform, with these entries added to its options."""
        if not any(more.values()):
            return self
        make, function, arguments, options = self.recipe
        for name, entries in more.items():
            if entries:
                own = np.ravel(np.array(options.get(name, ()), object))
                options = options | {name: (*own, *entries)}
        return make(function, *arguments, **options)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __reduce__(self) -> str | tuple[Callable[..., Any], tuple[object, ...]]:
        """By name if another process can import it, or else with the function's code."""
        module, name = self.__module__, vars(self).get("__qualname__", "")
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is self:
            return name
        make, function, arguments, options = self.recipe
        # A function that refers to itself is already with cloudpickle, which can close the cycle.
        is_cycle = any(function is each for each in _being_pickled.get())
        pickled = function if is_cycle else _ByValue(function)
        return functools.partial(make, **options), (pickled, *arguments)


class _ByValue:
    """Plain pickle finds a function by its name, which a decorator has taken over."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Callable[..., Any], tuple[bytes]]:
        import cloudpickle

        token = _being_pickled.set((*_being_pickled.get(), self._function))
        try:
            return cloudpickle.loads, (cloudpickle.dumps(self._function),)
        finally:
            _being_pickled.reset(token)


def transform(make: _Transform) -> _Transform:
    """Lets `make(f, ...)` be called without `f`, as a decorator, and notes the call's recipe."""

    @functools.wraps(make)
    def apply(f: Callable[..., object] | None = None, *arguments: object, **options: object) -> Any:
        if f is None:
            return lambda function: apply(function, *arguments, **options)
        made = make(f, *arguments, **options)
        if not hasattr(made, "recipe"):
            made.recipe = apply, f, arguments, options
        return made

    return cast(_Transform, apply)
