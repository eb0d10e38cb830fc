"""Functions that are written as LLVM code, compiled once on a machine, and used by any program."""

from collections.abc import Callable

from llvmlite import binding
from llvmlite import ir as llvm

from minirt.compile.llvm import symbols
from minirt.compile.llvm.emitter import Emitter
from minirt.native.loader import disk_cache, object_code
from minirt.native.loader.object_code import BackgroundEmission, ObjectCode

_SOURCES = ("compile/ir", "compile/llvm", "compile/library", "compile/loops", "compile/passes")


def new_module() -> llvm.Module:
    module = llvm.Module()
    module.triple, module.data_layout = object_code.cpu_description()[0], object_code.data_layout()
    return module


def parse(module: llvm.Module, context: binding.ContextRef) -> binding.ModuleRef:
    parsed = binding.parse_assembly(str(module), context)
    parsed.verify()
    return parsed


def shared_function(
    result: llvm.Type, *parameters: llvm.Type
) -> Callable[[Callable[..., None]], Callable[..., str]]:
    """Turns `write(code, *words)`, which writes a function's body, into a function from those words
    to a symbol. The words arrive as text. A body that does not end by itself returns nothing."""

    def register(write: Callable[..., None]) -> Callable[..., str]:
        name = f"{write.__module__.rpartition('.')[2]}.{write.__name__}"

        asked: set[tuple[str, ...]] = set()
        begun: dict[tuple[str, ...], tuple[str, ObjectCode | BackgroundEmission]] = {}

        def begin(words: tuple[str, ...]) -> tuple[str, ObjectCode | BackgroundEmission]:
            key = disk_cache.key_for(name, *words, folders=_SOURCES)
            if (code := disk_cache.read(key)) is not None:
                return key, code
            e = Emitter(llvm.Function(new_module(), llvm.FunctionType(result, parameters), name))
            write(e, *words)
            if not e.builder.block.is_terminated:
                e.builder.ret_void()
            parsed = parse(e.module, context := binding.create_context())
            context.detach()  # never freed: the garbage collector could free it before its module
            return key, BackgroundEmission(parsed, [name], _add_passes)

        @symbols.finder(name)
        def find(*words: str) -> int:
            key, code = begun.pop(words) if words in begun else begin(words)
            if isinstance(code, BackgroundEmission):
                disk_cache.write(key, code := code.take())
            symbols.provide_all(code.imports)
            return object_code.load(code)[name]

        def symbol(*given: object) -> str:
            """LLVM works on the function while its caller is still being written."""
            with object_code.compiler_lock:
                if (words := tuple(map(str, given))) not in asked:
                    asked.add(words)
                    begun[words] = begin(words)
            return find(*words)

        return symbol

    return register


def _add_passes(manager: binding.ModulePassManager) -> None:
    manager.add_sroa_pass()
