"""numba's pipeline with minirt's passes in it. Kernels and their helpers go through it."""

import contextlib
import contextvars
import dataclasses
import functools
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Protocol

from llvmlite.ir import Module
from numba import types
from numba.core import dispatcher, ir, typed_passes, untyped_passes
from numba.core.compiler import CompilerBase, CompileResult, DefaultPassBuilder, StateDict
from numba.core.compiler_machinery import FunctionPass, PassManager, register_pass
from numba.core.errors import TypingError

from minirt.compile.kernels import numba_internals
from minirt.compile.kernels.bounds import overflow
from minirt.compile.kernels.bounds.lowering import CheckedLowering
from minirt.compile.kernels.containers import (
    aliasing,
    boxes,
    dict_views,
    inner_functions,
    rewriting,
    unrolling,
)
from minirt.compile.kernels.containers.lift_closures import lift_tree_map_closures
from minirt.compile.kernels.inference.context import KernelTyping
from minirt.compile.kernels.inference.numpy_context import NumpyTyping
from minirt.compile.kernels.ir_tools import assignments, is_constant
from minirt.compile.kernels.library import (  # noqa: F401
    arrays,
    fft,
    indexing,
    integer_division,
    reductions,
    ufuncs,
)
from minirt.compile.kernels.passes import fusion, lowering, masks, read_only, recursion, unbound
from minirt.compile.kernels.passes.fold_constants import CaptureRewriter
from minirt.compile.kernels.passes.inferer import Inferer


@dataclasses.dataclass
class Attempt:
    """One try at compiling a kernel.

    The first gives helpers no machine code of their own, copies jitclasses, and makes nodes of
    dicts and lists. The few kernels that this does not suit fail with `may_retry` set, and get a
    cautious second try.
    """

    is_cautious: bool
    may_retry: bool = False
    uses_jitclass: bool = False
    returned: aliasing.Returned = dataclasses.field(default_factory=dict)


class Compilation(Protocol):
    """What the passes share while a kernel compiles: see `specialization.py`."""

    attempt: Attempt
    typing: KernelTyping

    def replace(self, value: object) -> object: ...


_current: contextvars.ContextVar[Compilation] = contextvars.ContextVar("compilation")


@contextlib.contextmanager
def compiling(compilation: Compilation) -> Iterator[None]:
    token = _current.set(compilation)
    try:
        yield
    finally:
        _current.reset(token)


patched = functools.partial(
    numba_internals.patched,
    bind_call=inner_functions.bind_call,
    inferer=Inferer,
    extract_value=boxes.extract_value,
    cast=boxes.cast,
    signed_loops=integer_division.SIGNED_LOOPS,
    signed_divmod=integer_division.scalar_divmod,
)


class KernelLibrary(numba_internals.UnloadedLibrary):
    def add_ir_module(self, ir_module: Module) -> None:
        boxes.separate_from_other_memory(ir_module)
        super().add_ir_module(ir_module)


def _pass(run: Callable[[StateDict, Compilation], None]) -> type[FunctionPass]:
    class Pass(FunctionPass):
        _name = f"minirt{run.__name__}"

        def __init__(self) -> None:
            super().__init__()

        def run_pass(self, state: StateDict) -> bool:
            run(state, _current.get())
            return True

    return register_pass(mutates_CFG=True, analysis_only=False)(Pass)


@_pass
def _convert_inner_functions(state: StateDict, _: Compilation) -> None:
    for assignment in assignments(state.func_ir):
        if isinstance(assignment.value, ir.Arg):
            kind = state.args[assignment.value.index]
            if isinstance(kind, types.Omitted):  # a default or bound value is a capture too
                assignment.value = ir.Global(assignment.value.name, kind.value, assignment.loc)
    lift_tree_map_closures(state.func_ir)
    inner_functions.make_helpers(state.func_ir)


@_pass
def _rewrite_captures(state: StateDict, compilation: Compilation) -> None:
    for assignment in assignments(state.func_ir):
        source = assignment.value
        if is_constant(source) and isinstance(source.value, dispatcher.ObjModeLiftedWith):
            raise TypingError(
                "objmode cannot be used in a kernel, since devices run without the GIL. Use "
                "send and recv, or infeed and outfeed, to reach Python.",
                loc=assignment.loc,
            )
    CaptureRewriter(state.func_ir, compilation.replace).run()


@_pass
def _unroll_and_make_nodes(state: StateDict, compilation: Compilation) -> None:
    unrolled = unrolling.unroll(state.func_ir, state.loops_to_unroll)
    if not compilation.attempt.is_cautious:
        rewriter = rewriting.ContainerRewriter(state.func_ir, unrolled, state.is_kernel)
        compilation.attempt.may_retry |= rewriter.run()


@_pass
def _check_unbound_variables(state: StateDict, _: Compilation) -> None:
    unbound.check_reads(state.func_ir)


def _is_function_pointer(kind: types.Type) -> bool:
    if isinstance(kind, types.BaseTuple):
        return any(map(_is_function_pointer, kind))
    return isinstance(kind, types.FunctionType)


@_pass
def _after_inference(state: StateDict, compilation: Compilation) -> None:
    attempt = compilation.attempt
    if not attempt.is_cautious and any(map(_is_function_pointer, state.typemap.values())):
        attempt.may_retry = True
        raise TypingError("A helper that is chosen at run time needs machine code of its own.")
    read_only.refuse_writes(state.func_ir, state.typemap)
    rewriting.check_stores_to_nodes(state)
    held = aliasing.refuse_changes_to_shared(state, attempt.returned)
    dict_views.refuse_outdated(state, held, attempt.returned)
    typing, inferred = compilation.typing, state.typemap
    if isinstance(typing, NumpyTyping):
        overflow.mark(state)
        typing.erase(state)
    recursion.check_recursive_calls(state)
    lowering.mark_emitted_calls(state, inferred)
    masks.expand(state)
    fusion.fuse(state)


class _Compiler(CompilerBase):
    lowering = typed_passes.NativeLowering

    def compile_extra(self, func: FunctionType) -> CompileResult:
        state = self.state
        state.is_kernel, state.loops_to_unroll = state.library is not None, {}
        start = dict(state)
        while True:
            try:
                return super().compile_extra(func)
            except unrolling.UnrollNeeded as request:
                if request.loops.keys() <= start["loops_to_unroll"].keys():
                    raise TypingError("This loop cannot be unrolled.") from None
                start["loops_to_unroll"] |= request.loops
                state.clear()
                state.update(start)

    def define_pipelines(self) -> list[PassManager]:
        state, compilation = self.state, _current.get()
        state.typingctx = compilation.typing
        if state.library is None and not compilation.attempt.is_cautious:
            state.library = KernelLibrary(state.targetctx.codegen(), state.func_id.func_qualname)
            state.flags.no_compile = state.flags.no_cfunc_wrapper = True
        passes = DefaultPassBuilder.define_nopython_pipeline(state)
        passes.add_pass_after(_convert_inner_functions, untyped_passes.InlineClosureLikes)
        passes.add_pass_after(_rewrite_captures, untyped_passes.MakeFunctionToJitFunction)
        passes.add_pass_after(_unroll_and_make_nodes, _rewrite_captures)
        passes.add_pass_after(_check_unbound_variables, _unroll_and_make_nodes)
        passes.add_pass_after(_after_inference, typed_passes.NopythonTypeInference)
        passes.passes = [
            (self.lowering if each is typed_passes.NativeLowering else each, text)
            for each, text in passes.passes
        ]
        passes.finalize()
        return [passes]


class _CheckingCompiler(_Compiler):
    lowering = CheckedLowering


def compiler_for(checks_bounds: bool) -> type[CompilerBase]:
    """As one of numba's flags, it would make numba compile its library once for each setting."""
    return _CheckingCompiler if checks_bounds else _Compiler
