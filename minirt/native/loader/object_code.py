"""Object files: emit one from an LLVM module, and load it into this process.

`load` keeps code for the life of the process, as numba does. So a queued launch, an exception
record or an array that points into it needs no reference. `load_owned` is for code that has an
owner.
"""

import dataclasses
import functools
import itertools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from ctypes import string_at

import llvmlite.binding as llvm

from minirt.core import config
from minirt.core.collector import for_ever
from minirt.errors import CompileError
from minirt.native.loader.llvmlite_internals import (
    emit_object_unlocked,
    llvm_lock,
    run_passes_unlocked,
)

compiler_lock = threading.RLock()
"""All compiling and linking holds it. Whoever needs numba's lock too takes that one first."""

_providers: dict[str, Callable[[], int]] = {}
_starters: dict[str, Callable[[], None]] = {}
_library_numbers = itertools.count()
_LIBRARIES_PER_LINKER = 256


@dataclasses.dataclass(frozen=True)
class ObjectCode:
    """Machine code for this CPU and toolchain, with what it takes to load it."""

    image: bytes
    exports: tuple[str, ...]
    imports: tuple[str, ...]


@dataclasses.dataclass(frozen=True)
class LoadedCode:
    """Linked code. It is unloaded when this object is dropped, so nothing may be running it."""

    addresses: dict[str, int]
    resources: list[object]


def provide(
    symbol: str, address: Callable[[], int], start: Callable[[], None] | None = None
) -> None:
    """Offer a symbol to object files. `address` runs when the first one needs it, and `start` may
    run before that, to begin a compilation in the background."""
    _providers[symbol] = address
    if start:
        _starters[symbol] = start


def prepare(symbols: Iterable[str]) -> None:
    """Begin to compile those of the symbols that still need it, side by side."""
    for symbol in symbols:
        if symbol in _starters:
            _starters[symbol]()


def is_provided(symbol: str) -> bool:
    return symbol in _providers


@functools.cache
def cpu_description() -> tuple[str, str, str]:
    """The triple, CPU name and features that code is compiled for. numba's settings apply."""
    name, features = config.cpu_name(), config.cpu_features()
    if features is None:
        own = llvm.get_host_cpu_features()
        own.update({each: False for each in own if each.startswith("avx") and config.avoids_avx()})
        features = "" if name == "generic" else own.flatten()
    return llvm.get_process_triple(), name or llvm.get_host_cpu_name(), features


def _new_target_machine() -> llvm.TargetMachine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    llvm.initialize_native_asmparser()  # for inline assembly
    triple, name, features = cpu_description()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(name, features, opt=3, reloc="pic", codemodel="small")


_target_machine = functools.cache(_new_target_machine)


def data_layout() -> str:
    return str(_target_machine().target_data)


AddPasses = Callable[[llvm.ModulePassManager], None] | None
"""Adds the passes that are worth their time. None stands for LLVM's whole pipeline."""


def emit(
    module: llvm.ModuleRef, exports: Sequence[str], add_passes: AddPasses = lambda _: None
) -> ObjectCode:
    """Compile `module`, keeping only what `exports` reach."""
    machine = _target_machine()
    passes, builder = _pipeline(module, exports, machine, add_passes)
    passes.run(module, builder)
    _dispose(passes)
    return ObjectCode(machine.emit_object(module), tuple(exports), _imports(module))


class BackgroundEmission:
    """As `emit`, on a thread of its own, for a module that is alone in its LLVM context.

    LLVM is thread-safe between contexts and between target machines, so the thread does without
    the lock that llvmlite holds around every call.
    """

    def __init__(
        self, module: llvm.ModuleRef, exports: Sequence[str], add_passes: AddPasses
    ) -> None:
        self._module, self._exports, self._machine = module, tuple(exports), _new_target_machine()
        self._passes, self._builder = _pipeline(module, exports, self._machine, add_passes)
        self._error, self._memory = llvm.ffi.OutputString(), None
        self._running = threading.Lock()  # Ctrl-C can break an Event or a `join`, but not this
        self._running.acquire()
        try:
            # Not a daemon, as exit would destroy LLVM's globals under it.
            threading.Thread(target=self._run, name="minirt compile", daemon=False).start()
        except RuntimeError:  # Python is exiting, or the system refuses a thread
            self._run()
        _emissions.add(self)

    def _run(self) -> None:
        try:
            run_passes_unlocked(self._passes, self._module, self._builder)
            self._memory = emit_object_unlocked(self._machine, self._module, 1, self._error)
        finally:
            self._running.release()

    def wait(self) -> None:
        with self._running:
            pass

    def take(self) -> ObjectCode:
        """Wait for the code. Call once."""
        self.wait()
        lib, memory = llvm.ffi.lib, self._memory
        if not memory:
            raise CompileError(f"LLVM could not make an object file: {self._error}")
        image = string_at(lib.LLVMPY_GetBufferStart(memory), lib.LLVMPY_GetBufferSize(memory))
        lib.LLVMPY_DisposeMemoryBuffer(memory)
        _dispose(self._passes)
        return ObjectCode(image, self._exports, _imports(self._module))


_emissions: weakref.WeakSet[BackgroundEmission] = weakref.WeakSet()
"""Guarded by the compiler lock."""


def _before_fork() -> None:
    """Wait until no other thread is in LLVM, whose locks it would hold for good in the child."""
    compiler_lock.acquire()
    llvm_lock.acquire()  # code is unloaded without the compiler lock
    for emission in list(_emissions):
        emission.wait()


def _after_fork() -> None:
    llvm_lock.release()
    compiler_lock.release()


os.register_at_fork(before=_before_fork, after_in_parent=_after_fork, after_in_child=_after_fork)


def _pipeline(
    module: llvm.ModuleRef,
    exports: Sequence[str],
    machine: llvm.TargetMachine,
    add_passes: AddPasses,
) -> tuple[llvm.ModulePassManager, llvm.PassBuilder]:
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name not in exports:
            value.linkage = "internal"
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.loop_unrolling = tuning.loop_interleaving = True
    builder = llvm.create_pass_builder(machine, tuning)
    if add_passes is None:
        passes = builder.getModulePassManager()
    else:
        passes = llvm.create_new_module_pass_manager()
        passes.add_global_opt_pass()
        passes.add_global_dead_code_eliminate_pass()
        add_passes(passes)
    return passes, builder


def _dispose(passes: llvm.ModulePassManager) -> None:
    """llvmlite never frees a pass manager: the wrong base class supplies its destructor."""
    llvm.ffi.lib.LLVMPY_DisposeNewModulePassManger(passes)
    passes.detach()


def _imports(module: llvm.ModuleRef) -> tuple[str, ...]:
    return tuple(
        value.name
        for value in (*module.functions, *module.global_variables)
        if value.is_declaration and not value.name.startswith("llvm.")
    )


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
    return llvm.address_of_symbol(symbol)


def load(code: ObjectCode) -> dict[str, int]:
    """Link `code` into the process for good, and return the addresses of its exports."""
    return for_ever(load_owned(code)).addresses


def load_owned(code: ObjectCode) -> LoadedCode:
    with compiler_lock:
        prepare(code.imports)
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
        loaded = LoadedCode({symbol: library[symbol] for symbol in code.exports}, [library])
        weakref.finalize(loaded, _unload, jit, library).atexit = False
        return loaded


def _unload(jit: llvm.LLJIT, library: llvm.ResourceTracker) -> None:
    """Holding both makes the linker outlive its library, which the garbage collector would not."""
    library.close()
