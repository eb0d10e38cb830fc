"""Specialisations of what users make with numba's other decorators.

numba compiles each of these once in a process, with the values that it captured then.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any, TypeAlias

from numba import types
from numba.core import compiler
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.typing.typeof import typeof_impl
from numba.experimental.jitclass.base import ClassBuilder, ConstructorTemplate, JitClassType
from numba.np.ufunc.dufunc import DUFunc
from numba.np.ufunc.gufunc import GUFunc
from numba.stencils.stencil import StencilFunc

from minirt.compile.kernels import numba_internals
from minirt.compile.kernels.cache import overload_index
from minirt.compile.kernels.pipeline import Attempt
from minirt.core.python_code import with_captures

MakeHelper: TypeAlias = Callable[[FunctionType, Mapping[str, object]], CPUDispatcher]


@dataclasses.dataclass(frozen=True)
class _JitClass:
    kind: types.ClassType


typeof_impl.register(_JitClass)(lambda value, _: value.kind)


class Copier:
    """Copies jitclasses, ufuncs and stencils, and the numba types that refer to a jitclass."""

    def __init__(
        self,
        attempt: Attempt,
        replace: Callable[[object], object],
        helper: MakeHelper,
        checks_bounds: bool,
    ) -> None:
        self._checks_bounds = checks_bounds
        self._attempt, self._replace, self._helper = attempt, replace, helper
        self._types: dict[types.Type, types.Type] = {}

    def copy_of(self, value: Any) -> object:
        """`value` itself if it is none of those."""
        if isinstance(value, JitClassType):
            return _JitClass(self.type_of(value.class_type))
        if isinstance(value, types.Type):
            return self.type_of(value)
        if isinstance(value, DUFunc):
            return self._ufunc(value)
        if isinstance(value, GUFunc):
            function = self._function(value.gufunc_builder.py_func)
            return numba_internals.gufunc_with(value, function, boundscheck=self._checks_bounds)
        if isinstance(value, StencilFunc):
            function = self._function(value.kernel_ir.func_id.func)
            return StencilFunc(compiler.run_frontend(function), value.mode, value.options)
        return value

    def _function(self, function: FunctionType) -> FunctionType:
        return with_captures(function, self._replace, {})

    def _ufunc(self, original: DUFunc) -> DUFunc:
        scalar = numba_internals.scalar_dispatcher(original)
        is_reorderable = original.identity is None and original.reorderable
        identity = "reorderable" if is_reorderable else original.identity
        ufunc = DUFunc(self._function(scalar.py_func), identity, False, dict(scalar.targetoptions))
        if numba_internals.is_frozen(original):
            for result in scalar.overloads.values():
                ufunc.add(result.signature)
            ufunc.disable_compile()
        return ufunc

    def type_of(self, kind: types.Type) -> types.Type:
        if isinstance(kind, types.ClassInstanceType):
            return self.type_of(kind.class_type).instance_type
        if isinstance(kind, types.Optional):
            return types.Optional(self.type_of(kind.type))
        if isinstance(kind, types.ListType):
            return types.ListType(self.type_of(kind.item_type))
        if isinstance(kind, types.DictType):
            return types.DictType(kind.key_type, self.type_of(kind.value_type))
        if not isinstance(kind, types.ClassType | types.DeferredType):
            return kind
        self._attempt.uses_jitclass = self._attempt.may_retry = True
        if self._attempt.is_cautious:
            return kind
        if kind not in self._types:
            if isinstance(kind, types.DeferredType):
                self._types[kind] = types.DeferredType()
                self._types[kind].define(self.type_of(kind.get()))
            else:
                self._copy_class(kind)
        return self._types[kind]

    def _copy_class(self, original: types.ClassType) -> None:
        def helpers(methods: Mapping[str, CPUDispatcher]) -> dict[str, CPUDispatcher]:
            return {name: self._helper(method.py_func, {}) for name, method in methods.items()}

        fields = {name: self.type_of(kind) for name, kind in original.struct.items()}
        if original in self._types:  # a field led back to this class
            return
        kind = self._types[original] = types.ClassType(
            type(original.class_name, (), {}),
            ConstructorTemplate,
            fields,
            helpers(original.jit_methods),
            {name: helpers(accessors) for name, accessors in original.jit_props.items()},
            helpers(original.jit_static_methods),
        )
        self._types[kind] = kind
        ClassBuilder(kind, cpu_target.typing_context, cpu_target.target_context).register()


@contextlib.contextmanager
def overloads_specialized(helper: MakeHelper) -> Iterator[None]:
    """Within this, the user's overloads and intrinsics are typed and compiled anew."""
    with contextlib.ExitStack() as stack:
        for extension, redefinitions in overload_index.written_by_user():
            definition = _first_to_accept([each.definition for each in (*redefinitions, extension)])
            stack.enter_context(
                numba_internals.intrinsic_forgotten(extension.template)
                if extension.is_intrinsic
                else numba_internals.overload_replaced(extension.template, definition, helper)
            )
        yield


def _first_to_accept(definitions: Sequence[Callable[..., object]]) -> Callable[..., object]:
    @functools.wraps(definitions[0])
    def definition(*kinds: types.Type, **keywords: types.Type) -> object:
        return next(filter(None, (each(*kinds, **keywords) for each in definitions)), None)

    return definition if len(definitions) > 1 else definitions[0]
