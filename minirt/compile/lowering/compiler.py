"""From a function of the IR to a `Program`, by way of the disk cache."""

import functools
import weakref
from collections.abc import Callable, Collection, Hashable

from llvmlite import binding
from llvmlite import ir as llvm

from minirt.compile import ir, passes
from minirt.compile.library import registry
from minirt.compile.llvm import shared_code
from minirt.compile.lowering import profiling
from minirt.compile.lowering.entry_points import Interface, add_helper_entry, add_launch_entry
from minirt.compile.lowering.kernel_calls import kernels_in
from minirt.compile.lowering.program import ENTRY, HELPERS, ArrayProgram, Compiled, provide_helper
from minirt.compile.passes.constants import lift_constants
from minirt.core.collector import collector_paused
from minirt.core.dtypes import AbstractValue
from minirt.core.host_recording import recorded
from minirt.errors import CompileError
from minirt.native.loader import disk_cache, object_code

_AddEntry = Callable[[llvm.Module, str, passes.ScheduledFunction], Interface]

_programs: weakref.WeakValueDictionary[Hashable, ArrayProgram] = weakref.WeakValueDictionary()


@collector_paused()
def compile_function(function: ir.Function, donate: Collection[int] = ()) -> ArrayProgram:
    """The program that runs `function` on each device of a launch. Its code is unloaded when it
    is dropped. It overwrites the parameters in `donate`, or copies if a launch keeps them."""
    identity = f"{ir.digest(function)} {sorted(donate)}"
    kernels = kernels_in(function)
    locations = tuple(op.location for op in function.walk())
    key = (identity, locations, *(kernel.program for kernel in kernels))
    with object_code.compiler_lock:
        program = _programs.get(key)
        if program is None:
            add_entry = functools.partial(add_launch_entry, kernels=kernels)
            compiled = _cached(function, donate, identity, ENTRY, add_entry)
            arguments = tuple(
                AbstractValue(x.dtype, x.ndim, index in donate and x.ndim > 0)
                for index, x in enumerate(function.parameters)
            )
            results = tuple(AbstractValue(x.dtype, x.ndim) for x in function.results)
            program = ArrayProgram(
                function.name,
                identity,
                arguments,
                results,
                compiled,
                [kernel.program for kernel in kernels],
                locations,
            )
            _programs[key] = program
        return program


@collector_paused()
def compile_helper(function: ir.Function) -> str:
    """A symbol that kernels can import, of the form that `add_helper_entry` describes."""
    if kernels_in(function) or any(op.name in ir.COLLECTIVES for op in function.walk()):
        raise CompileError(f"The helper {function.name} can have no collectives or kernels.")
    symbol = f"minirt_helper_{ir.digest(function)}"
    with object_code.compiler_lock:
        if symbol not in HELPERS:
            provide_helper(symbol, _cached(function, (), symbol, symbol, add_helper_entry))
    return symbol


def _cached(
    function: ir.Function, donate: Collection[int], identity: str, symbol: str, add: _AddEntry
) -> Compiled:
    with profiling.numbered(function):
        function, buffers = lift_constants(function)
        if buffers:
            identity = f"{ir.digest(function)} {sorted(donate)} {symbol}"
        key = disk_cache.key_for("array program", identity)
        compiled: Compiled | None = disk_cache.read(key)
        if compiled is None:
            compiled = _compile(function, donate, symbol, add)
            disk_cache.write(key, compiled)
    return compiled._replace(buffers=buffers)


@recorded("compile", "compile", lambda _, function, *rest: {"kernel": function.name})
def _compile(
    function: ir.Function, donate: Collection[int], symbol: str, add_entry: _AddEntry
) -> Compiled:
    ir.verify(function)
    function = passes.optimize(function, registry.expand)
    plan = passes.plan(function, donate)
    module = shared_code.new_module()
    interface = add_entry(module, symbol, plan)
    # A context keeps every type and constant that it has seen, so each module gets its own.
    with shared_code.parse(module, binding.create_context()) as parsed:
        code = object_code.emit(parsed, [symbol], _add_passes)
    return Compiled(code, interface)


def _add_passes(manager: binding.ModulePassManager) -> None:
    """The loops are already in vectors, so few of LLVM's passes are worth their time."""
    manager.add_sroa_pass()
    manager.add_instruction_combine_pass()
    manager.add_simplify_cfg_pass()
