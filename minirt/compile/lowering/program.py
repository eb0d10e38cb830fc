"""A compiled array program, as the runtime and the disk cache see it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from minirt.compile.library.ffi import targets as ffi_targets
from minirt.compile.llvm import symbols
from minirt.compile.lowering import kernel_calls_native, profiling
from minirt.compile.lowering.entry_points import Interface
from minirt.compile.lowering.kernel_calls import entry_symbol
from minirt.compile.lowering.stages import buffer_symbol
from minirt.compile.program import Program
from minirt.core.dtypes import AbstractValue
from minirt.devices.execution import blas_threads_native
from minirt.devices.execution.loaded_program import Needs
from minirt.devices.execution.operation_totals_native import OperationTotals
from minirt.native.language.structs import WORD, Words
from minirt.native.loader import object_code
from minirt.native.loader.object_code import LoadedCode, ObjectCode

ENTRY = "minirt_array_program"


class Compiled(NamedTuple):
    code: ObjectCode
    interface: Interface
    buffers: Sequence[np.ndarray] = ()
    """The large constants, which the code reads where they lie. The disk cache has none."""


HELPERS: dict[str, Compiled] = {}
"""By symbol: the functions that kernels call. They are never unloaded."""


def _provide(symbol: str, address: int) -> None:
    object_code.provide(symbol, lambda: address)


def link(compiled: Compiled) -> LoadedCode:
    """The caller holds the compiler's lock. The buffers live as long as the code."""
    for number, array in enumerate(compiled.buffers):
        _provide(buffer_symbol(number), array.ctypes.data)
    symbols.provide_all(compiled.code.imports)
    sites = ffi_targets.load_sites(compiled.code.imports)
    for symbol, site in sites.items():
        _provide(symbol, site.address)
    loaded = object_code.load_owned(compiled.code)
    loaded.resources.extend([sites, compiled.buffers])
    return loaded


def provide_helper(symbol: str, compiled: Compiled) -> None:
    """The caller holds the compiler's lock."""
    if symbol not in HELPERS:
        loaded = link(compiled)
        object_code.provide(symbol, lambda: loaded.addresses[symbol])
        HELPERS[symbol] = compiled


def uses_blas(compiled: Compiled) -> bool:
    return any(symbols.is_blas(x) or ffi_targets.is_blas(x) for x in compiled.code.imports)


class _Errors:
    """Explains a failure. As launches hold this, it also keeps their code loaded."""

    def __init__(
        self, compiled: Compiled, kernels: Sequence[Program], totals: OperationTotals
    ) -> None:
        self._causes, self._kernels = compiled.interface.causes, kernels
        with object_code.compiler_lock:
            for number, kernel in enumerate(kernels):
                assert kernel.errors is not None
                _provide(entry_symbol(number), kernel.entry)
                _provide(entry_symbol(number) + "_discard", kernel.errors.discard_error)
            _provide(profiling.TOTALS, totals.address)
            self.code = link(compiled)
            self.code.resources.append(totals)

    @property
    def discard_error(self) -> int:
        return kernel_calls_native.discard_error.address if self._kernels else 0

    def decode_error(self, code: int, record: int, where: str) -> Callable[[], BaseException]:
        cause, details = self._causes[code - 1], Words(record + WORD)
        if isinstance(cause, int):
            kernel = self._kernels[cause]
            assert kernel.errors is not None
            return kernel.errors.decode_error(details[1], details[0], f"{where}, in {kernel.name}")
        if callable(cause):
            return cause(details, where)
        kind, message, arity = cause
        text = message.format(*details.read(arity)) if arity else message

        def make() -> BaseException:
            error = kind(text)
            error.add_note(f"Raised {where}.")
            return error

        return make


class ArrayProgram(Program):
    def __init__(
        self,
        name: str,
        identity: str,
        arguments: tuple[AbstractValue, ...],
        results: tuple[AbstractValue, ...],
        compiled: Compiled,
        kernels: Sequence[Program] = (),
        locations: Sequence[str | None] = (),
    ) -> None:
        self.name, self.identity = name, identity
        self.arguments, self.argument_count = arguments, len(arguments)
        self.result_tree = results
        self.group_keys = compiled.interface.group_keys
        self.always_ends = not (kernels or compiled.interface.has_while_loop)
        self.needs = Needs.BLAS if uses_blas(compiled) else Needs.NOTHING
        for kernel in kernels:
            self.needs |= kernel.needs
        if Needs.BLAS in self.needs:
            blas_threads_native.start_compiling()
        self._compiled, self._calls_kernels = compiled, bool(kernels)
        self.operations = profiling.totals_for(compiled.interface.labels, locations)
        self._errors = _Errors(compiled, kernels, self.operations)

    @property
    def entry(self) -> int:
        return self._errors.code.addresses[ENTRY]

    @property
    def errors(self) -> _Errors:
        return self._errors

    def machine_code(self) -> bytes:
        return self._compiled.code.image

    def serializable(self) -> tuple[Callable[..., Program], tuple[object, ...]]:
        if self._calls_kernels:
            return super().serializable()
        signature = self.arguments, self.result_tree
        return ArrayProgram, (self.name, self.identity, *signature, self._compiled)
