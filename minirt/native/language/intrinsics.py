"""Single instructions for native code. The memory ordering of each atomic is in its name.

Nothing here is checked: a wrong address is a crash.
"""

import platform
from collections.abc import Callable
from typing import Generic, TypeVar

from llvmlite import ir

from minirt.core.collector import for_ever
from minirt.native.language.declarations import Intrinsic, intrinsic
from minirt.native.language.structs import CACHE_LINE, WORD, Arena, Atomic, Struct
from minirt.native.loader import object_code

_S = TypeVar("_S", bound=Struct)

I64 = ir.IntType(64)
_I8 = ir.IntType(8)
_LARGE_FRAME_BYTES = 1024


def word_pointer(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, I64.as_pointer())


def declare(module: ir.Module, name: str, function_type: ir.FunctionType) -> ir.Function:
    return module.globals.get(name) or ir.Function(module, function_type, name)


def _load(ordering: str) -> Callable[..., ir.Value]:
    return lambda b, word: b.load_atomic(word_pointer(b, word), ordering, WORD)


def _store(ordering: str) -> Callable[..., ir.Value]:
    return lambda b, word, value: b.store_atomic(value, word_pointer(b, word), ordering, WORD)


def _modify(operation: str, ordering: str) -> Callable[..., ir.Value]:
    return lambda b, word, value: b.atomic_rmw(operation, word_pointer(b, word), value, ordering)


@intrinsic(_load("monotonic"))
def load_relaxed(word: Atomic) -> int: ...


@intrinsic(_load("acquire"))
def load_acquire(word: Atomic) -> int: ...


@intrinsic(_store("monotonic"))
def store_relaxed(word: Atomic, value: int) -> None: ...


@intrinsic(_store("release"))
def store_release(word: Atomic, value: int) -> None: ...


@intrinsic(_modify("add", "monotonic"))
def fetch_add_relaxed(word: Atomic, value: int) -> int: ...


@intrinsic(_modify("add", "acq_rel"))
def fetch_add_acq_rel(word: Atomic, value: int) -> int: ...


@intrinsic(_modify("max", "monotonic"))
def fetch_max_relaxed(word: Atomic, value: int) -> int: ...


@intrinsic(_modify("or", "acq_rel"))
def fetch_or_acq_rel(word: Atomic, value: int) -> int: ...


@intrinsic(_modify("and", "acq_rel"))
def fetch_and_acq_rel(word: Atomic, value: int) -> int: ...


@intrinsic(_modify("xchg", "acq_rel"))
def exchange_acq_rel(word: Atomic, value: int) -> int: ...


def _compare_exchange(
    builder: ir.IRBuilder, word: ir.Value, expected: ir.Value, value: ir.Value
) -> ir.Value:
    pair = builder.cmpxchg(word_pointer(builder, word), expected, value, "acq_rel", "acquire")
    return builder.extract_value(pair, 1)


@intrinsic(_compare_exchange)
def compare_exchange_acq_rel(word: Atomic, expected: int, value: int) -> bool: ...


@intrinsic(lambda builder: builder.fence("seq_cst"))
def fence_seq_cst() -> None: ...


def _pause(builder: ir.IRBuilder) -> None:
    if platform.machine() == "x86_64":
        name, arguments = "llvm.x86.sse2.pause", []
    else:
        name, arguments = "llvm.aarch64.hint", [ir.IntType(32)(1)]
    signature = ir.FunctionType(ir.VoidType(), [argument.type for argument in arguments])
    builder.call(declare(builder.module, name, signature), arguments)


@intrinsic(_pause)
def pause() -> None:
    """Tell the core that this is a spin loop."""


def _prefetch_for_write(builder: ir.IRBuilder, address: ir.Value) -> None:
    i32 = ir.IntType(32)
    signature = ir.FunctionType(ir.VoidType(), [_I8.as_pointer(), i32, i32, i32])
    for_write, into_every_cache, is_data = i32(1), i32(3), i32(1)
    pointer = builder.inttoptr(address, _I8.as_pointer())
    function = declare(builder.module, "llvm.prefetch.p0", signature)
    builder.call(function, [pointer, for_write, into_every_cache, is_data])


@intrinsic(_prefetch_for_write)
def prefetch_for_write(address: int) -> None: ...


def _stack(builder: ir.IRBuilder, nbytes: ir.Value) -> ir.Value:
    with builder.goto_entry_block():
        builder.position_at_start(builder.block)
        area = builder.alloca(ir.ArrayType(_I8, nbytes.constant))
        area.align = 16
    # Inlined, it would spread its callers' frames over more pages, which thousands of fibers feel.
    if nbytes.constant >= _LARGE_FRAME_BYTES:
        builder.function.attributes.add("noinline")
    return builder.ptrtoint(area, I64)


@intrinsic(_stack)
def stack(nbytes: int) -> int:
    """Uninitialised memory in the caller's frame. `nbytes` is a global constant."""


def _memory_intrinsic(
    builder: ir.IRBuilder, name: str, target: ir.Value, second: ir.Value, nbytes: ir.Value
) -> None:
    target = builder.inttoptr(target, _I8.as_pointer())
    overloaded = [target.type, I64] if name == "llvm.memset" else [target.type, target.type, I64]
    function = builder.module.declare_intrinsic(name, overloaded)
    builder.call(function, [target, second, nbytes, ir.IntType(1)(0)])


def _copy_bytes(
    builder: ir.IRBuilder, target: ir.Value, source: ir.Value, nbytes: ir.Value
) -> None:
    source = builder.inttoptr(source, _I8.as_pointer())
    _memory_intrinsic(builder, "llvm.memcpy", target, source, nbytes)


@intrinsic(_copy_bytes)
def copy_bytes(target: int, source: int, nbytes: int) -> None: ...


def _copy_line_nontemporal(builder: ir.IRBuilder, target: ir.Value, source: ir.Value) -> None:
    pointer = ir.VectorType(I64, CACHE_LINE // WORD).as_pointer()
    line = builder.load(builder.inttoptr(source, pointer), align=1)
    store = builder.store(line, builder.inttoptr(target, pointer), align=CACHE_LINE)
    store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))


@intrinsic(_copy_line_nontemporal)
def copy_line_nontemporal(target: int, source: int) -> None:
    """Fill an aligned cache line. Only `fence_nontemporal` orders it before later stores."""


def _fence_nontemporal(builder: ir.IRBuilder) -> None:
    # On x86, LLVM's own fence is a locked instruction, and promises nothing of these stores.
    if platform.machine() == "x86_64":
        signature = ir.FunctionType(ir.VoidType(), [])
        builder.call(declare(builder.module, "llvm.x86.sse.sfence", signature), [])
    else:
        builder.fence("release")


@intrinsic(_fence_nontemporal)
def fence_nontemporal() -> None: ...


@intrinsic(lambda b, target, nbytes: _memory_intrinsic(b, "llvm.memset", target, _I8(0), nbytes))
def zero_bytes(target: int, nbytes: int) -> None: ...


@intrinsic(lambda builder, a, b: builder.udiv(a, b))
def divide(a: int, b: int) -> int:
    """`a // b` for `a >= 0` and `b > 0`, without Python's sign handling."""


def _saturating_product(builder: ir.IRBuilder, a: ir.Value, b: ir.Value) -> ir.Value:
    pair = builder.smul_with_overflow(a, b)
    return builder.select(
        builder.extract_value(pair, 1), I64(2**63 - 1), builder.extract_value(pair, 0)
    )


@intrinsic(_saturating_product)
def saturating_product(a: int, b: int) -> int:
    """`a * b`, or the largest integer if that overflows."""


class ProcessWide(Intrinsic, Generic[_S]):
    """Decorates a function with no body: it gives native code and Python the process's one struct
    of its result's class, which starts zeroed and is never freed."""

    def __init__(self, source: Callable[[], _S]) -> None:
        name = f"{source.__module__}.{source.__name__}".replace(".", "_")

        def emit(builder: ir.IRBuilder) -> ir.Value:
            module = builder.module
            variable = module.globals.get(name) or ir.GlobalVariable(module, _I8, name)
            return builder.ptrtoint(variable, I64)

        super().__init__(source, emit)
        kind = source.__annotations__["return"]
        self._struct: _S = kind(for_ever(Arena()).allocate(kind.SIZE))
        object_code.provide(name, lambda: self._struct.address)

    def __call__(self) -> _S:
        return self._struct
