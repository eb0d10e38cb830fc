"""Binds a helper's arguments to its parameters as Python does.

numba takes the last positional arguments for the keyword-only parameters, and has no `**kwargs`.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from types import FunctionType

from numba import types
from numba.core.errors import TypingError

from minirt.compile.kernels.value_types import tuple_type
from minirt.core.python_code import with_captures
from minirt.core.tree_nodes import dict_class

_SHOWN_AS = {
    Parameter.KEYWORD_ONLY: Parameter.POSITIONAL_OR_KEYWORD,
    Parameter.VAR_KEYWORD: Parameter.VAR_POSITIONAL,  # both travel as a tuple
}


def with_own_parameters(function: FunctionType) -> FunctionType:
    """After `functools.wraps`, numba would take the wrapped function's parameters for its own."""
    if not hasattr(function, "__wrapped__"):
        return function
    return with_captures(function, lambda value: value, {})


class PythonSignature(inspect.Signature):
    """Shows numba only the kinds of parameter that it handles, but binds by the real ones."""

    def __init__(self, function: Callable[..., object]) -> None:
        self._name = function.__name__
        self._real = inspect.signature(function, follow_wrapped=False)
        shown = [
            parameter.replace(kind=_SHOWN_AS.get(parameter.kind, parameter.kind))  # type: ignore[call-overload]
            for parameter in self._real.parameters.values()
        ]
        super().__init__(shown, __validate_parameters__=False)

    def bind(self, /, *args: object, **kwargs: object) -> inspect.BoundArguments:
        """What numba calls as it emits a call."""
        bound = self._real.bind(*args, **kwargs)
        for name, parameter in self._real.parameters.items():
            if parameter.kind is Parameter.VAR_KEYWORD and name in bound.arguments:
                bound.arguments[name] = tuple(bound.arguments[name].values())
        return bound

    def parameter_types(
        self, args: Sequence[types.Type], keywords: Mapping[str, types.Type]
    ) -> tuple[types.Type, ...]:
        """One type for each parameter. Default values become constants."""
        try:
            given = self._real.bind(*args, **keywords).arguments
        except TypeError as error:
            raise TypingError(f"{self._name}{self._real} cannot take this call: {error}.") from None

        def type_of(parameter: Parameter) -> types.Type:
            if parameter.kind is Parameter.VAR_POSITIONAL:
                rest = given.get(parameter.name, ())
                # When numba types a call for the second time, it has packed these already.
                is_packed = len(rest) == 1 and isinstance(rest[0], _PACKED)
                return types.StarArgTuple(tuple(rest[0]) if is_packed else rest)
            if parameter.kind is Parameter.VAR_KEYWORD:
                named = given.get(parameter.name, {})
                return tuple_type(dict_class(named), named.values())
            if parameter.name in given:
                return given[parameter.name]
            return types.Omitted(parameter.default)

        return tuple(map(type_of, self._real.parameters.values()))


_PACKED = (types.StarArgTuple, types.StarArgUniTuple)
