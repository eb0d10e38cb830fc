"""Call frames: built by compiled code on its stack, or by Python for a call from the host."""

import ctypes
import dataclasses
import hashlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias, cast

import numpy as np
from llvmlite import ir as llvm

from minirt import errors
from minirt.compile import ir
from minirt.compile.library.ffi import api_native, targets
from minirt.compile.library.ffi.api_native import CallFrame, Context, Error
from minirt.compile.library.lapack import needs_one_thread
from minirt.compile.llvm import parallel
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.instructions import Number, Variable
from minirt.compile.llvm.registers import I64, VOID
from minirt.native.language.structs import WORD, Arena, Words

_DATA_TYPES = """
    - bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 - - complex64
    bfloat16 token complex128 float8_e5m2 float8_e4m3fn - - float8_e4m3b11fnuz float8_e5m2fnuz
    float8_e4m3fnuz - - float8_e4m3 float8_e3m4 - - - float8_e8m0fnu - - - float8_e5m3fnu
""".split()  # noqa: SIM905
_ARRAY, _DICTIONARY, _SCALAR, _STRING = range(1, 5)
_ALIGNMENT = 16

Attributes: TypeAlias = tuple[tuple[bytes, "bytes | np.generic | np.ndarray | Attributes"], ...]
"""Sorted by name."""


class Buffer(NamedTuple):
    """An operand or a result as the handler is told of it, whatever the order of its elements."""

    type_name: str
    dims: tuple[int, ...]


@dataclasses.dataclass(frozen=True, eq=False)
class Call:
    target: str
    attributes: Attributes
    operands: Sequence[Buffer]
    results: Sequence[Buffer]
    aliases: Sequence[tuple[int, int]] = ()
    """Each a result, and the operand with which it shares its memory."""
    device_grid: tuple[int, int] = (1, 1)
    stack_ndim: int = 0
    """How many leading dimensions of every buffer count items that cores may share."""
    item_cycles: int = 0

    def __post_init__(self) -> None:
        for buffer in (*self.operands, *self.results):
            if buffer.type_name not in _DATA_TYPES:
                raise errors.CompileError(
                    f"The custom call {self.target} has an array of {buffer.type_name}, which XLA "
                    "packs and minirt does not. Pass its bits as uint8."
                )

    @property
    def digest(self) -> str:
        facts = {**vars(self), "attributes": _exactly(self.attributes)}
        return hashlib.sha256(repr(facts).encode()).hexdigest()


def _exactly(item: object) -> object:
    if isinstance(item, tuple):
        return tuple(map(_exactly, item))
    if isinstance(item, np.ndarray | np.number | np.bool_):
        return item.dtype.name, item.shape, item.tobytes()
    return item


class _Memory(Protocol):
    """Each method gives the address of a copy."""

    def data(self, content: bytes) -> Any: ...
    def words(self, items: Sequence[Any]) -> Any: ...


def _frame(memory: _Memory, call: Call, context: Any, buffers: Sequence[tuple[Any, Any]]) -> Any:
    """`buffers` has the data and the lengths of each operand, and then of each result."""
    described = [
        memory.words([6 * WORD, 0, _DATA_TYPES.index(name), data, len(dims), memory.words(dims)])
        for (name, _), (data, dims) in zip((*call.operands, *call.results), buffers, strict=True)
    ]
    lists = []
    for part in (described[: len(call.operands)], described[len(call.operands) :]):
        lists += [5 * WORD, 0, len(part), _enums(memory, [1] * len(part)), memory.words(part)]
    lists += _attribute_list(memory, call.attributes)
    size = CallFrame.FIELDS["future"].offset  # handlers insist on this, and yet write the future
    return memory.words([size, 0, 0, context, api_native.EXECUTE, *lists, 0])


def _enums(memory: _Memory, values: Sequence[int]) -> Any:
    return memory.data(np.array(values, np.int32).tobytes())


def _attribute_list(memory: _Memory, attributes: Attributes) -> list[Any]:
    def text(content: bytes) -> list[Any]:
        return [memory.data(content + b"\0"), len(content)]

    kinds, values = [], []
    for _, value in attributes:
        if isinstance(value, bytes):
            kind, fields = _STRING, text(value)
        elif isinstance(value, tuple):
            kind, fields = _DICTIONARY, _attribute_list(memory, value)
        else:
            kind, count = (_ARRAY, [value.size]) if value.ndim else (_SCALAR, [])
            fields = [_DATA_TYPES.index(value.dtype.name), *count, memory.data(value.tobytes())]
        kinds.append(kind)
        values.append(memory.words(fields))
    names = memory.words([memory.words(text(name)) for name, _ in attributes])
    return [6 * WORD, 0, len(attributes), _enums(memory, kinds), names, memory.words(values)]


@dataclasses.dataclass(frozen=True)
class _HandlerFailed:
    """A cause of failure, whose detail is the address of an `Error`."""

    target: str

    def __call__(self, details: Words, where: str) -> Callable[[], Exception]:
        error = Error(details[0])
        text = ctypes.string_at(error.address + Error.SIZE, error.size).decode(errors="replace")
        is_known = 0 < error.code < len(errors.StatusCode)
        code = errors.StatusCode(error.code) if is_known else errors.StatusCode.UNKNOWN

        def make() -> Exception:
            made = errors.Error(text, code=code)
            made.add_note(f"Raised {where}, by the FFI handler of {self.target}.")
            return made

        return make


def add_call(
    b: ir.Builder, call: Call, operands: Sequence[ir.Value], types: Sequence[ir.Type], effect: bool
) -> Sequence[ir.Value]:
    """With aliases, the operation's first operands are what its results start as."""
    config = {"target": call.target, "call": call}
    if not call.aliases:
        return b.custom_call("ffi", operands, types, config, effect=effect)
    sources = dict(call.aliases)
    starts = [
        operands[sources[index]] if index in sources else b.full(shape, 0, dtype)
        for index, (dtype, shape) in enumerate(types)
    ]
    others = [x for index, x in enumerate(operands) if index not in sources.values()]
    attrs = {"target": "ffi", "config": config, "effect": effect}
    return b.emit("custom_update", [*starts, *others], types, attrs)


def emit(e: Emitter, op: ir.Op) -> None:
    call: Call = op.attrs["config"]["call"]
    # An operand with an alias is given to the handler as its result.
    aliased = {operand: op.results[result] for result, operand in call.aliases}
    others = iter(op.operands[len(op.results) if aliased else 0 :])
    arrays = [*(aliased.get(at) or next(others) for at in range(len(call.operands))), *op.results]
    pointers = [e.pointer(x) if x in op.results else _aligned(e, x) for x in arrays]
    site = e.address(targets.site_symbol(call.target, len(e.module.globals)))
    context = e.words([site, e.task, *call.device_grid, 0, 0])
    shapes = [buffer.dims for buffer in (*call.operands, *call.results)]
    count = math.prod(shapes[0][: call.stack_ndim]) if shapes else 1
    steps = [e.product([*x.shape, x.dtype.itemsize]) // max(count, 1) for x in arrays]

    def run(start: Number, length: Number) -> None:
        starts = [e.offset(x, e.multiply(start, n)) for x, n in zip(pointers, steps, strict=True)]
        stack = [length] if call.stack_ndim else []
        dims = [[*stack, *shape[call.stack_ndim :]] for shape in shapes]
        frame = _frame(e, call, context, list(zip(starts, dims, strict=True)))
        e.call(api_native.invoke.symbol, VOID, [frame])

    is_lapack = targets.is_lapack(call.target)
    if count > 1:
        with parallel.ranges(e, count, call.item_cycles) as (start, stop):
            run(start, e.subtract(stop, start))
    elif count and is_lapack and needs_one_thread(call.item_cycles, is_alone=True):
        with parallel.chunks(e, 1, uses_blas=True):  # which holds the library to one thread
            run(0, 1)
    elif count:
        run(0, 1)
    error = e.read(Context, context, "error", I64)
    with e.builder.if_then(e.builder.icmp_signed("!=", error, I64(0)), likely=False):
        kept = e.call(api_native.keep_error.symbol, I64, [e.task, e.new_slot(), error])
        e.abort_if(e.builder.icmp_signed("==", kept, I64(0)))
        e.fail(_HandlerFailed(call.target), [kept])


def _aligned(e: Emitter, x: ir.Value) -> llvm.Value:
    """Handlers may count on XLA's alignment, which a slice of another array lacks."""
    builder, pointer = e.builder, Variable(e, e.pointer(x))
    excess = builder.and_(builder.ptrtoint(pointer.get(), I64), I64(_ALIGNMENT - 1))
    with builder.if_then(builder.icmp_signed("!=", excess, I64(0))):
        copy = e.scratch(e.nbytes(x))
        e.copy(copy, pointer.get(), e.nbytes(x))
        pointer.set(copy)
    return pointer.get()


class _HostMemory:
    def __init__(self) -> None:
        self._arena = Arena()

    def data(self, content: bytes) -> int:
        return ctypes.memmove(self._arena.allocate(len(content)), content, len(content))

    def words(self, items: Sequence[int]) -> int:
        return self._arena.words(items).address


def call_from_host(
    call: Call, operands: Sequence[np.ndarray], types: Sequence[ir.Type], user_data: int = 0
) -> list[np.ndarray]:
    results = [np.zeros(cast(tuple[int, ...], shape), dtype) for dtype, shape in types]
    given = [np.array(x, order="C") for x in operands]
    for result, operand in call.aliases:
        results[result] = given[operand]
    memory, site = _HostMemory(), targets.LoadedSite(call.target)
    context = Context(memory.words([site.address, 0, *call.device_grid, user_data, 0]))
    described = zip((*given, *results), (*call.operands, *call.results), strict=True)
    buffers = [(x.ctypes.data, buffer.dims) for x, buffer in described]
    api_native.invoke(CallFrame(_frame(memory, call, context.address, buffers)))
    if error := context.error.value:
        make = _HandlerFailed(call.target)(Words(memory.words([error])), "on the host")
        api_native.free_error(Error(error))
        raise make()
    return results
