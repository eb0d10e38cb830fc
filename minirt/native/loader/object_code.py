"""Object files: emit one from an LLVM module, and load it into this process.

`load` keeps code for the life of the process, as numba does. So a queued launch, an exception
record or an array that points into it needs no reference. `load_owned` is for code that has an
owner.
"""

import builtins
import dataclasses
import functools
import itertools
import pickle
import sys
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_void_p, py_object, pythonapi

import llvmlite.binding as llvm
from numba import _dynfunc, _helperlib
from numba.core import config, intrinsics
from numba.core.compiler_lock import global_compiler_lock as compiler_lock
from numba.core.runtime import _nrt_python, nrt  # noqa: F401  (importing nrt sets up the allocator)

from minirt.errors import CompileError

ENVIRONMENT_PREFIX = "_ZN08NumbaEnv"

_providers: dict[str, Callable[[], int]] = {}
_library_numbers = itertools.count()
_LIBRARIES_PER_LINKER = 256


@dataclasses.dataclass(frozen=True)
class ObjectCode:
    """Machine code for this CPU and toolchain, with what it takes to load it."""

    image: bytes
    exports: tuple[str, ...]
    imports: tuple[str, ...]
    environments: tuple[tuple[str, bytes], ...] = ()
    """numba's environment globals, each with the pickled constants that it must point to."""


@dataclasses.dataclass(frozen=True)
class LoadedCode:
    """Linked code. It is unloaded when this object is dropped, so nothing may be running it."""

    addresses: dict[str, int]
    resources: list[object]


def provide(symbol: str, address: Callable[[], int]) -> None:
    """Offer a symbol to object files. `address` runs when the first one needs it."""
    _providers[symbol] = address


def replace_numba_symbol(symbol: str, address: Callable[[], int], *, original_as: str) -> None:
    provide(symbol, address)
    provide(original_as, lambda: _numba_symbols()[symbol])


def is_provided(symbol: str) -> bool:
    return symbol in _providers


@functools.cache
def cpu_description() -> tuple[str, str, str]:
    """The triple, CPU name and features that code is compiled for: the ones numba uses."""
    from numba.core.codegen import get_host_cpu_features

    name = llvm.get_host_cpu_name() if config.CPU_NAME is None else config.CPU_NAME
    features = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
    return llvm.get_process_triple(), name, features


@functools.cache
def _target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()  # for inline assembly
    triple, name, features = cpu_description()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(name, features, opt=3, reloc="pic", codemodel="small")


def data_layout() -> str:
    return str(_target_machine().target_data)


def emit(
    module: llvm.ModuleRef,
    exports: Sequence[str],
    *,
    optimize: bool,
    add_passes: Callable[[llvm.ModulePassManager], None] | None = None,
) -> ObjectCode:
    """Compile `module`, keeping only what `exports` reach."""
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in exports:
            value.linkage = "internal"
    machine = _target_machine()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = True
    builder = llvm.create_pass_builder(machine, tuning)
    if optimize:
        passes = builder.getModulePassManager()
    else:
        passes = llvm.create_new_module_pass_manager()
        passes.add_global_opt_pass()
        passes.add_global_dead_code_eliminate_pass()
    if add_passes:
        add_passes(passes)
    passes.run(module, builder)
    # llvmlite never frees a pass manager: the wrong base class supplies its destructor.
    llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
    passes.detach()
    imports = tuple(
        value.name
        for value in (*module.functions, *module.global_variables)
        if value.is_declaration and not value.name.startswith("llvm.")
    )
    return ObjectCode(machine.emit_object(module), tuple(exports), imports)


@functools.cache
def _numba_symbols() -> dict[str, int]:
    """What numba's compiler gives to LLVM when it starts, which a warm process never does."""
    symbols = {f"numba_{name}": at for name, at in _helperlib.c_helpers.items()}
    symbols |= {f"numba_{name}": at for name, at in _dynfunc.c_helpers.items()}
    for name, at in _nrt_python.c_helpers.items():
        symbols[name if name.startswith("_") else f"NRT_{name}"] = at
    symbols |= {name: _helperlib.c_helpers[name] for name in intrinsics.INTR_MATH}
    for value in vars(builtins).values():
        if isinstance(value, type) and issubclass(value, BaseException):
            symbols[f"PyExc_{value.__name__}"] = id(value)  # the class, not C's pointer to it
    return symbols


@functools.lru_cache(maxsize=1)
def _jit(generation: int) -> llvm.LLJIT:
    """A linker keeps about 9 KB of each library that it has unloaded, so it is replaced in time."""
    _target_machine()
    if sys.platform == "linux":  # LLVM turns powers and 128-bit division into calls to it
        llvm.load_library_permanently("libgcc_s.so.1")
    # JITLink keeps an object's sections together, which the small code model needs.
    return llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)


def address_of(symbol: str) -> int | None:
    if symbol in _providers:
        return _providers[symbol]()
    return _numba_symbols().get(symbol) or llvm.address_of_symbol(symbol)


def load(code: ObjectCode) -> dict[str, int]:
    """Link `code` into the process for good, and return the addresses of its exports."""
    loaded = load_owned(code)
    # A device may still be running this code while the interpreter clears its modules.
    pythonapi.Py_IncRef(py_object(loaded))
    return loaded.addresses


def load_owned(code: ObjectCode) -> LoadedCode:
    with compiler_lock:
        builder = llvm.JITLibraryBuilder().add_object_img(code.image).add_current_process()
        for symbol in code.imports:
            if address := address_of(symbol):
                builder.import_symbol(symbol, address)
        for symbol in code.exports:
            builder.export_symbol(symbol)
        number = next(_library_numbers)
        jit = _jit(number // _LIBRARIES_PER_LINKER)
        try:
            library = builder.link(jit, f"minirt{number}")
        except RuntimeError as error:
            raise CompileError(f"Compiled code could not be linked: {error}") from None
        kept: list[object] = [library]
        for symbol, constants in code.environments:
            environment = _dynfunc.Environment({})
            environment.consts[:] = pickle.loads(constants)
            c_void_p.from_address(library[symbol]).value = id(environment)
            kept.append(environment)
        loaded = LoadedCode({symbol: library[symbol] for symbol in code.exports}, kept)
        weakref.finalize(loaded, _unload, jit, library).atexit = False
        return loaded


def _unload(jit: llvm.LLJIT, library: llvm.ResourceTracker) -> None:
    """Holding both makes the linker outlive its library, which the garbage collector would not."""
    library.close()
