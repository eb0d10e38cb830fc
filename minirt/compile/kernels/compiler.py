"""Compiles a kernel ahead of time, into an object file with one C entry point."""

import contextlib
import inspect

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import codegen, compiler, config, event, serialize, targetconfig
from numba.core.environment import lookup_environment
from numba.core.registry import cpu_target

from minirt.compile.kernels import extensions, numba_internals, relocations
from minirt.compile.kernels.containers.boxes import Boxing
from minirt.compile.kernels.diagnostics import explain
from minirt.compile.kernels.entry_point import ENTRY, add_entry, result_tree
from minirt.compile.kernels.exceptions.decoding import PICKLE_PREFIX
from minirt.compile.kernels.library import array_rules
from minirt.compile.kernels.options import numba_flags
from minirt.compile.kernels.pipeline import Attempt, KernelLibrary, compiler_for, compiling, patched
from minirt.compile.kernels.signatures import PythonSignature, with_own_parameters
from minirt.compile.kernels.source import KernelCode, KernelSource
from minirt.compile.kernels.specialization import Specializations
from minirt.compile.kernels.value_types import numba_type, tuples_as
from minirt.core.collector import collector_paused
from minirt.core.tree_nodes import StaticNode, split_call
from minirt.errors import CompileError, Error
from minirt.native.language.intrinsics import I64
from minirt.native.loader import object_code

_ENVIRONMENT = "_ZN08NumbaEnv"
_UNRESOLVED = codegen.RuntimeLinker.PREFIX


def _argument_types(source: KernelSource, arguments: tuple[object, ...]) -> list[types.Type]:
    """One numba type for each parameter. Static, bound and default values become constants."""
    kinds = [
        types.Omitted(each.value) if isinstance(each, StaticNode) else numba_type(each)
        for each in arguments
    ]
    positional, named = split_call(arguments, kinds)
    given = [*map(types.Omitted, source.bound), *positional]
    keywords = {name: types.Omitted(value) for name, value in source.keywords.items()} | named
    try:
        inspect.signature(source.function, follow_wrapped=False).bind(*given, **keywords)
    except TypeError as error:
        raise CompileError(
            f"Kernel {source.name}{inspect.signature(source.function)} cannot take "
            f"{len(arguments)} argument(s): {error}."
        ) from None
    return list(PythonSignature(source.function).parameter_types(given, keywords))


def _link_recursion(module: llvm.ModuleRef, helpers: Specializations) -> None:
    """Define the pointers through which helpers call one another in a cycle."""
    compiled = {result.fndesc.llvm_func_name: result.library for result in helpers.compiled()}
    while names := [
        variable.name
        for variable in module.global_variables
        if variable.name.startswith(_UNRESOLVED) and variable.is_declaration
    ]:
        callee = names[0].removeprefix(_UNRESOLVED)
        if callee not in compiled:
            raise CompileError(
                "A recursive function under another package's @overload cannot be used in a kernel."
            )
        pointer = ir.Module()
        pointer.triple, pointer.data_layout = module.triple, module.data_layout
        variable = ir.GlobalVariable(pointer, I64, names[0])
        variable.initializer = ir.Function(pointer, ir.FunctionType(I64, []), callee).ptrtoint(I64)
        module.link_in(llvm.parse_assembly(str(pointer)))
        module.link_in(numba_internals.module_for_linking(compiled[callee]), preserve=True)


def _environments(module: llvm.ModuleRef) -> dict[str, bytes]:
    found = {}
    for variable in module.global_variables:
        if variable.name.startswith(_ENVIRONMENT):
            variable.linkage = "external"
            environment = lookup_environment(variable.name)
            found[variable.name] = serialize.dumps(list(environment.consts) if environment else [])
    return found


def _pickles(module: llvm.ModuleRef) -> list[str]:
    found = [each for each in module.global_variables if each.name.startswith(PICKLE_PREFIX)]
    for variable in found:
        variable.linkage = "external"
    return [variable.name for variable in found]


def _compile(
    source: KernelSource, arguments: tuple[object, ...], keep_result: str, helpers: Specializations
) -> KernelCode:
    context, flags = cpu_target.target_context, numba_flags(source.options)
    flags.no_compile = flags.no_cfunc_wrapper = True
    library = KernelLibrary(context.codegen(), source.name)
    kinds = _argument_types(source, arguments)
    function, typing = with_own_parameters(source.function), cpu_target.typing_context
    pipeline = compiler_for(source.checks_bounds)
    with event.trigger_event("numba:compile", data={"dispatcher": source.function, "args": kinds}):
        compiled = compiler.compile_extra(
            typing, context, function, kinds, None, flags, source.locals, library, pipeline
        )
    results = result_tree(compiled.signature.return_type, source)
    with targetconfig.ConfigStack().enter(flags):
        add_entry(compiled, keep_result)
    library.finalize()

    module = numba_internals.final_module(library)
    _link_recursion(module, helpers)
    group_keys = relocations.bind(module)
    environments = _environments(module)
    holds_addresses = any(
        v.name.startswith("numba.dynamic.globals") for v in module.global_variables
    )
    code = object_code.emit(module, [ENTRY, *environments, *_pickles(module)])
    if "numba_parallel_for" in code.imports:
        raise CompileError(
            f"Kernel {source.name} reaches code that was built with parallel=True inside an "
            "@overload. Remove that option: the devices are the kernel's parallelism."
        )
    may_be_stale = helpers.attempt.is_cautious and helpers.attempt.uses_jitclass
    pinned = helpers.addressed() if holds_addresses or may_be_stale else None
    return KernelCode(
        code,
        results,
        group_keys,
        source.identity,
        environments,
        array_rules.called_by(code),
        pinned,
    )


def _attempt(
    source: KernelSource, arguments: tuple[object, ...], keep_result: str, attempt: Attempt
) -> KernelCode:
    helpers = Specializations(attempt, source.checks_bounds, source.follows_numpy)
    try:
        with (
            contextlib.closing(helpers),
            compiling(helpers),
            patched(),
            extensions.overloads_specialized(helpers.for_numba.helper),
        ):
            return _compile(source, arguments, keep_result, helpers)
    except (Error, MemoryError, Warning):
        raise
    except Exception as error:  # numba does not keep to its own classes
        report = error if config.FULL_TRACEBACKS else None
        raise CompileError(explain(error, source.name)) from report


def compile_kernel(
    source: KernelSource, arguments: tuple[object, ...], keep_result: str
) -> KernelCode:
    """Compile for `arguments`, which are nested tuples of `AbstractValue`s."""
    with numba_internals.numba_lock, object_code.compiler_lock, collector_paused():
        cpu_target.target_context.refresh()
        try:
            with tuples_as(boxes := Boxing()):
                return _attempts(source, arguments, keep_result)
        except CompileError:
            if not boxes.is_used:
                raise
        # A box cannot become a tuple of another layout, as when a dict's keys change their order.
        return _attempts(source, arguments, keep_result)


def _attempts(source: KernelSource, arguments: tuple[object, ...], keep_result: str) -> KernelCode:
    first = Attempt(is_cautious=False)
    try:
        return _attempt(source, arguments, keep_result, first)
    except CompileError:
        if first.may_retry:
            with contextlib.suppress(CompileError):  # the first error is the more likely cause
                return _attempt(source, arguments, keep_result, Attempt(is_cautious=True))
        raise
