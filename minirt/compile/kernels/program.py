"""A kernel that numba has compiled for one signature, from the disk cache if it is there."""

import collections
import functools
import importlib
import pickle
import re
import weakref
from collections.abc import Callable, Hashable
from types import ModuleType

from minirt.compile.kernels import api, numba_internals, progress  # noqa: F401
from minirt.compile.kernels.cache import entries as kernel_cache
from minirt.compile.kernels.cache.key import Fingerprint, fingerprint
from minirt.compile.kernels.entry_point import ENTRY
from minirt.compile.kernels.exceptions import decoding, placeholder_classes
from minirt.compile.kernels.exceptions.source_map import SourceMap
from minirt.compile.kernels.source import KernelCode, KernelSource
from minirt.compile.lowering import kernel_calls_native  # noqa: F401  (for helpers)
from minirt.compile.program import Program
from minirt.core.host_recording import recorded
from minirt.core.tree_util import Tree, leaves
from minirt.devices.execution import parallel_native  # noqa: F401  (for helpers)
from minirt.devices.execution.arguments_native import keep_result
from minirt.devices.execution.loaded_program import Needs
from minirt.devices.host_io import host_io_native
from minirt.errors import CompileError, UnimplementedError
from minirt.native.language.structs import Words
from minirt.native.loader import object_code

_BLAS_WRAPPER = re.compile("numba_(x|ez_)")

for _symbol, _address in numba_internals.C_SYMBOLS.items():
    # Where the runtime has its own version, it may still call numba's.
    _name = f"original_{_symbol}" if object_code.is_provided(_symbol) else _symbol
    object_code.provide(_name, functools.partial(int, _address))


class NumbaProgram(Program):
    def __init__(
        self,
        name: str,
        arguments: tuple[Tree, ...],
        code: KernelCode,
        source_map: SourceMap | None = None,
    ) -> None:
        self.name = name
        self.arguments = arguments
        """Nested tuples of `AbstractValue`s."""
        self.argument_count = len(leaves(arguments))
        self.code = code
        self.result_tree = code.results
        self.identity = code.identity
        self.group_keys = code.group_keys
        self.needs = _needs_of(code)
        self._decoder = decoding.Decoder(source_map or SourceMap(), [code.pinned])
        self._entry = 0

    @property
    def entry(self) -> int:
        if not self._entry:
            with object_code.compiler_lock:
                if not self._entry:
                    self.keep(loaded := _load(self.code))
                    self._entry = loaded.addresses[ENTRY]
        return self._entry

    def keep(self, resource: object) -> None:
        """Keep it until this program and all its launches are gone."""
        self._decoder.resources.append(resource)

    @property
    def errors(self) -> decoding.Decoder:
        return self._decoder

    def machine_code(self) -> bytes:
        return self.code.code.image

    def serializable(self) -> tuple[Callable[..., Program], tuple[object, ...]]:
        if self.code.pinned is not None:
            raise UnimplementedError(
                f"Kernel {self.name} cannot be serialized, because its code holds addresses of "
                "this process: it captures a large array, or calls a ctypes function. Pass the "
                "array as an argument, and reach the function by its symbol."
            )
        exceptions = placeholder_classes.exception_classes_in(self.machine_code())
        return _deserialized, (self.name, self.arguments, self.code, exceptions)


def _deserialized(name: str, arguments: tuple[Tree, ...], code: KernelCode, _: object) -> Program:
    """Unpickling the last argument has made the exception classes that this process lacked."""
    return NumbaProgram(name, arguments, code)


def _array_programs() -> ModuleType:
    from minirt.compile.lowering import program  # slow to import, and few kernels need it

    return program


def _load(kernel: KernelCode) -> object_code.LoadedCode:
    for symbol, compiled in kernel.array_helpers.items():
        if not isinstance(compiled, object_code.ObjectCode):
            _array_programs().provide_helper(symbol, compiled)
        elif not object_code.is_provided(symbol):
            object_code.provide(symbol, functools.partial(int, object_code.load(compiled)[symbol]))
    loaded = object_code.load_owned(kernel.code)
    for symbol, constants in kernel.environments.items():
        loaded.resources.append(environment := numba_internals.Environment({}))
        environment.consts[:] = pickle.loads(constants)
        Words(loaded.addresses[symbol])[0] = id(environment)
    return loaded


def _needs_of(kernel: KernelCode) -> Needs:
    needs, imports = Needs.NOTHING, kernel.code.imports
    helpers = (
        x for x in kernel.array_helpers.values() if not isinstance(x, object_code.ObjectCode)
    )
    if any(_array_programs().uses_blas(each) for each in helpers):
        needs |= Needs.BLAS
    if host_io_native.infeed.symbol in imports:
        needs |= Needs.INFEED
    if host_io_native.outfeed.symbol in imports:
        needs |= Needs.OUTFEED
    if any(map(_BLAS_WRAPPER.match, imports)):
        importlib.import_module("scipy.linalg.cython_blas")  # so that its threads can be limited
        needs |= Needs.BLAS
    return needs


# Equal kernels share a program. One that owns large arrays lives only as long as its kernels do.
_programs: weakref.WeakValueDictionary[Hashable, NumbaProgram] = weakref.WeakValueDictionary()
_latest: collections.deque[NumbaProgram] = collections.deque(maxlen=256)


def program_for(source: KernelSource, arguments: tuple[Tree, ...]) -> NumbaProgram:
    found = fingerprint(source, arguments) if source.options.get("cache", True) else None
    if found is None:
        return _compile(source, arguments)
    identity = kernel_cache.key_for(found), found.classes, found.places
    if program := _programs.get(identity):
        return program
    program = _restore(source, arguments, found)
    if program is None:
        program = _compile(source, arguments)
        # Compiling takes a while, and may load extensions that the fingerprint has not seen.
        after = fingerprint(source, arguments)
        if after is None or after.digest != found.digest:
            return program
        kernel_cache.save(found, program.code)
    _programs[identity] = program
    if program.code.pinned is None and not found.addressed:
        _latest.append(program)
    program.keep(found.addressed)
    return program


@recorded("look in the cache", "compile", lambda _, source, *rest: {"kernel": source.name})
def _restore(
    source: KernelSource, arguments: tuple[Tree, ...], found: Fingerprint
) -> NumbaProgram | None:
    saved = kernel_cache.load(found)
    if saved is None:
        return None
    program = NumbaProgram(source.name, arguments, *saved)
    try:
        _ = program.entry
    except CompileError:  # it needs a symbol that only compiling it brings into the process
        return None
    return program


@recorded("compile", "compile", lambda program, *_: {"kernel": program.name})
def _compile(source: KernelSource, arguments: tuple[Tree, ...]) -> NumbaProgram:
    from minirt.compile.kernels.compiler import compile_kernel  # numba's compiler is slow to import

    with progress.shown_if_slow(f"Compiling kernel {source.name}"):
        code = compile_kernel(source, arguments, keep_result.symbol)
    return NumbaProgram(source.name, arguments, code)
