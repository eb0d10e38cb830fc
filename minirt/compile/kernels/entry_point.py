"""A kernel's C entry point: `status = entry(task, arguments, exception_slot)`.

`arguments` points to the addresses of one `StridedArray` for each leaf. The entry hands each leaf
of the result to `keep_result(task, index, view)`. If the kernel raises, the status is not 0 and the
slot holds numba's exception record.
"""

import itertools
from collections.abc import Iterator

from llvmlite import ir
from numba import types
from numba.core.compiler import CompileResult

from minirt.compile.kernels.source import KernelSource
from minirt.compile.kernels.value_types import describe, split_tuple
from minirt.compile.kernels.views import ViewBuilder, failure
from minirt.compile.kernels.weak_types import strong
from minirt.core.tree_util import Tree
from minirt.errors import CompileError
from minirt.native.language.intrinsics import I64
from minirt.native.language.structs import WORD
from minirt.native.strided_native import StridedArray

ENTRY = "minirt_entry"
_MOST_OPTIMIZED_VIEWS = 32


def result_tree(kind: types.Type, source: KernelSource) -> Tree:
    """Nested tuples of `AbstractValue`s, for a kernel's return type."""
    if isinstance(kind, types.BaseTuple) and not isinstance(kind, types.Literal):
        return split_tuple(kind, [result_tree(item, source) for item in kind])
    if kind == types.none:
        return None
    found = describe(kind)
    if found is None:
        hint = "Every path must return the same kind of value. " * isinstance(kind, types.Optional)
        raise CompileError(
            f"Kernel {source.name} returns {kind}. {hint}A kernel can return numbers, arrays of "
            "bools, integers, float32/64 or complex64/128, None, and tuples, dicts or dataclasses "
            "of those."
        )
    return found


def _views_of(code: ViewBuilder, kind: types.Type, value: ir.Value) -> Iterator[ir.Value]:
    if isinstance(kind, types.BaseTuple):
        for index, item in enumerate(kind):
            yield from _views_of(code, item, code.builder.extract_value(value, index))
    elif kind != types.none:
        view = code.reserve(StridedArray.SIZE, zeroed=False)
        code.write_view(view, strong(kind), value)
        yield view


def add_entry(compiled: CompileResult, keep_result: str) -> None:
    """Add the entry to the library of a numba compile result that is not final yet."""
    context, descriptor = compiled.target_context, compiled.fndesc
    module = compiled.library.create_ir_module(ENTRY)
    three_words = ir.FunctionType(I64, [I64] * 3)
    entry = ir.Function(module, three_words, ENTRY)
    keep = ir.Function(module, three_words, keep_result)
    task, arguments, exception_slot = entry.args
    builder = ir.IRBuilder(entry.append_basic_block())
    code = ViewBuilder(context, builder)

    views = (code.load(arguments, WORD * index) for index in itertools.count())
    # The launch keeps its inputs alive, so the kernel needs no reference counts for them.
    values = [code.read(kind, views, owned=False) for kind in descriptor.argtypes]
    kernel = context.declare_function(module, descriptor)
    status, result = context.call_conv.call_function(
        builder, kernel, descriptor.restype, descriptor.argtypes, values, attrs=("noinline",)
    )
    with builder.if_then(status.is_error, likely=False):
        number, record = failure(builder, status)
        code.store(exception_slot, 0, record)
        builder.ret(number)
    for index, view in enumerate(_views_of(code, descriptor.restype, result)):
        builder.call(keep, [task, I64(index), view])
    context.nrt.decref(builder, descriptor.restype, result)
    builder.ret(I64(0))
    if code.view_count > _MOST_OPTIMIZED_VIEWS:  # it only copies words, once for each launch
        entry.attributes.add("noinline")
        entry.attributes.add("optnone")
    compiled.library.add_ir_module(module)
