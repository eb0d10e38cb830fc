"""Functions that are written as LLVM code, compiled once on a machine, and used by any program."""

from collections.abc import Callable

import llvmlite.binding
from llvmlite import ir as llvm

from minirt.compile.llvm import symbols
from minirt.compile.llvm.emitter import Emitter
from minirt.native.loader import disk_cache, object_code

_SOURCES = ("compile/ir", "compile/llvm", "compile/library")


def shared_function(
    result: llvm.Type, *parameters: llvm.Type
) -> Callable[[Callable[..., None]], Callable[..., str]]:
    """Turns `write(code, *words)`, which writes a function's body, into a function from those words
    to a symbol. The words arrive as text. A body that does not end by itself returns nothing."""

    def register(write: Callable[..., None]) -> Callable[..., str]:
        name = f"{write.__module__.rpartition('.')[2]}.{write.__name__}"

        def compiled(words: tuple[str, ...]) -> object_code.ObjectCode:
            module = llvm.Module()
            module.triple = object_code.cpu_description()[0]
            module.data_layout = object_code.data_layout()
            code = Emitter(llvm.Function(module, llvm.FunctionType(result, parameters), name))
            write(code, *words)
            if not code.builder.block.is_terminated:
                code.builder.ret_void()
            with llvmlite.binding.parse_assembly(str(module)) as parsed:
                parsed.verify()
                return object_code.emit(parsed, [name], optimize=False, add_passes=_add_passes)

        @symbols.finder(name)
        def find(*words: str) -> int:
            key = disk_cache.key_for(name, *words, folders=_SOURCES)
            if (code := disk_cache.read(key)) is None:
                disk_cache.write(key, code := compiled(words))
            symbols.provide_all(code.imports)
            return object_code.load(code)[name]

        return find

    return register


def _add_passes(manager: llvmlite.binding.ModulePassManager) -> None:
    manager.add_sroa_pass()
