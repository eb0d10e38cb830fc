"""numba's dispatcher for a helper that is compiled for one kernel."""

from collections.abc import Mapping, Sequence
from types import FunctionType

from numba import types
from numba.core import typing
from numba.core.compiler import CompileResult
from numba.core.datamodel import models
from numba.core.extending import register_model
from numba.core.imputils import lower_constant
from numba.core.registry import CPUDispatcher

from minirt.compile.kernels.numba_internals import can_compile
from minirt.compile.kernels.options import numba_options
from minirt.compile.kernels.pipeline import Compilation, compiler_for, compiling
from minirt.compile.kernels.signatures import PythonSignature, with_own_parameters


class _UnloadedType(types.Dispatcher):
    """numba's value for a function is its object's address, which would keep a kernel uncached."""


register_model(_UnloadedType)(models.OpaqueModel)
lower_constant(_UnloadedType)(lambda context, builder, kind, helper: context.get_dummy_value())


class Helper(CPUDispatcher):
    """Its code is only linked into the kernel, so it normally never becomes machine code itself."""

    def __init__(
        self,
        function: FunctionType,
        options: Mapping[str, object],
        declared_locals: Mapping[str, types.Type],
        compilation: Compilation,
    ) -> None:
        self._compilation = compilation
        function = with_own_parameters(function)
        pipeline = compiler_for(bool(options["boundscheck"]))
        super().__init__(function, dict(declared_locals), numba_options(options), pipeline)
        self._signature = PythonSignature(function)

    @property
    def takes_weak_types(self) -> bool:
        return can_compile(self) and self._compilation.typing.follows_numpy

    @property
    def _numba_type_(self) -> types.Dispatcher:
        is_loaded = self._compilation.attempt.is_cautious
        return types.Dispatcher(self) if is_loaded else _UnloadedType(self)

    def compile(self, sig: object) -> object:
        with compiling(self._compilation):
            return super().compile(sig)

    def fold_argument_types(
        self, args: Sequence[types.Type], kws: Mapping[str, types.Type]
    ) -> tuple[PythonSignature, tuple[types.Type, ...]]:
        return self._signature, self._signature.parameter_types(args, kws)

    def get_call_template(
        self, args: Sequence[types.Type], kws: Mapping[str, types.Type]
    ) -> tuple[type, PythonSignature, tuple[types.Type, ...], dict[str, types.Type]]:
        signature, kinds = self.fold_argument_types(args, kws)
        if can_compile(self):
            self.compile(kinds)
        exact = self.overloads.get(kinds)
        candidates = [exact.signature] if exact else self.nopython_signatures
        name = self.py_func.__name__
        return typing.make_concrete_template(name, name, candidates), signature, kinds, {}

    def add_overload(self, cres: CompileResult) -> None:
        if cres.entry_point is not None:
            super().add_overload(cres)
            return
        token = _Unloaded()
        self.targetctx.insert_user_function(token, cres.fndesc, [cres.library])
        self.overloads[tuple(cres.signature.args)] = cres._replace(entry_point=token)

    def forget(self) -> None:
        """numba's finalizer holds the compile results, which refer back to this object."""
        for result in self.overloads.values():
            self.targetctx.remove_user_function(result.entry_point)
        self.overloads.clear()


class _Unloaded:
    """numba finds a function's code by its entry point, and needs only its identity."""
