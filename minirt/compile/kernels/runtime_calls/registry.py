"""Makes a function of minirt callable in kernels.

Its *typing rule* looks at the arguments' types and returns a `RuntimeCall`. The call's code is
emitted in place, so using such a function compiles nothing else. Interpret mode runs the same rule.
"""

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeAlias, TypeVar

from llvmlite import ir
from numba import types
from numba.core.base import BaseContext
from numba.core.datamodel import models
from numba.core.errors import TypingError
from numba.core.extending import lower_builtin, register_model
from numba.core.registry import cpu_target
from numba.core.typing.templates import Signature, signature

from minirt.compile.kernels.arguments import Argument, CallTypeError
from minirt.compile.kernels.library.emitted import CallSite
from minirt.compile.kernels.runtime_calls.call import OperandSpec, RuntimeCall
from minirt.compile.kernels.runtime_calls.codegen import CallEmitter, result_type, target_type
from minirt.compile.kernels.signatures import PythonSignature
from minirt.compile.kernels.value_types import numba_type
from minirt.compile.kernels.weak_types import python_class, weak
from minirt.core.tree_util import tree_map
from minirt.errors import Error

TypingRule: TypeAlias = Callable[..., RuntimeCall]
_Rule = TypeVar("_Rule", bound=TypingRule)

RUNTIME_FUNCTIONS: dict[Callable[..., object], "RuntimeFunctionType"] = {}


class RuntimeFunctionType(types.Callable, types.Dummy):
    def __init__(
        self, function: Callable[..., object], rule: TypingRule, constants: Sequence[str]
    ) -> None:
        self.function = function
        self.rule = rule
        self.constants = constants
        """The parameters whose values are looked up while compiling."""
        self.parameters = inspect.signature(function)
        super().__init__(f"minirt.{function.__name__}")

    def call_for(self, kinds: Iterable[types.Type]) -> RuntimeCall:
        pairs = enumerate(zip(self.parameters.parameters, kinds, strict=True))
        return self.rule(*(Argument(name, kind, (i,)) for i, (name, kind) in pairs))

    def _apply_rule(self, kinds: Sequence[types.Type]) -> RuntimeCall:
        try:
            return self.call_for(kinds)
        except (CallTypeError, Error) as error:
            raise TypingError(f"{self.function.__name__}: {str(error).rstrip('.')}.") from None

    def _bound(self, args: Sequence[types.Type], kws: Mapping[str, types.Type]) -> list[types.Type]:
        try:
            given = self.parameters.bind(*args, **kws).arguments
        except TypeError as error:
            raise TypingError(f"{self.function.__name__}: {error}.") from None
        parameters = self.parameters.parameters.values()
        return [given.get(p.name, types.Omitted(p.default)) for p in parameters]

    def get_call_type(
        self, context: object, args: Sequence[types.Type], kws: dict[str, types.Type]
    ) -> Signature:
        kinds = self._bound(args, kws)
        call = signature(result_type(self._apply_rule(kinds)), *kinds)
        return call.replace(pysig=PythonSignature(self.function))

    def result_with_weak_types(
        self, args: Sequence[types.Type], kws: Mapping[str, types.Type]
    ) -> types.Type:
        """A number in the result is a Python number unless it was made from a NumPy value."""

        def leaf_type(operand: OperandSpec) -> types.Type:
            kind, source = target_type(operand), operand.source
            return weak(kind) if source is None or python_class(source.kind) else kind

        return numba_type(tree_map(leaf_type, self._apply_rule(self._bound(args, kws)).result))

    def get_call_signatures(self) -> tuple[list[Signature], bool]:
        return [], True

    def get_impl_key(self, sig: Signature) -> Callable[..., object]:
        return self.function

    def lower(
        self,
        context: BaseContext,
        builder: ir.IRBuilder,
        sig: Signature,
        values: Sequence[ir.Value],
    ) -> ir.Value:
        emitter = CallEmitter(CallSite(context, builder, values))
        return emitter.emit(self._apply_rule(sig.args), self.function.__name__)


register_model(RuntimeFunctionType)(models.OpaqueModel)


def typing_rule(
    function: Callable[..., object], constants: Sequence[str] = ()
) -> Callable[[_Rule], _Rule]:
    """Make `function` callable in kernels. The rule gets an `Argument` for each parameter."""

    def register(rule: _Rule) -> _Rule:
        function_type = RUNTIME_FUNCTIONS[function] = RuntimeFunctionType(function, rule, constants)
        # Not through numba's registry: it may be compiling a function that uses this one just now.
        cpu_target.typing_context.insert_global(function, function_type)
        # numba sets attributes on what it is given, which a bound method would refuse.
        lower_builtin(function, types.VarArg(types.Any))(functools.partial(function_type.lower))
        return rule

    return register
