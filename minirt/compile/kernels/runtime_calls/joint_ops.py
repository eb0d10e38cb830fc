"""A reduction's function of two elements, as the `Combine` that the runtime calls on records."""

import ctypes
import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.core.base import BaseContext
from numba.core.registry import cpu_target
from numba.core.typing.templates import Signature, signature
from numba.np.numpy_support import as_dtype

from minirt.collectives.algorithms.reducing_native import TILE_BYTES, raise_in_op
from minirt.collectives.reduce_ops_native import record_layout
from minirt.compile.kernels import relocations
from minirt.compile.kernels.arguments import CallTypeError
from minirt.compile.kernels.value_types import numba_type
from minirt.compile.kernels.views import failure
from minirt.compile.kernels.weak_types import strong
from minirt.core.tree_util import Tree, leaves, tree_map
from minirt.errors import ArgumentTypeError
from minirt.native.language.intrinsics import I64

_Pair = tuple[float, int]
_COMBINE = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64, ctypes.c_int64)


def _minloc(a: _Pair, b: _Pair) -> _Pair:
    """As for `np.argmin`, a NaN is less than any number."""
    if a[0] == b[0] or (a[0] != a[0] and b[0] != b[0]):
        return a if a[1] <= b[1] else b
    return a if a[0] < b[0] or a[0] != a[0] else b


def _maxloc(a: _Pair, b: _Pair) -> _Pair:
    if a[0] == b[0] or (a[0] != a[0] and b[0] != b[0]):
        return a if a[1] <= b[1] else b
    return a if a[0] > b[0] or a[0] != a[0] else b


LOCATING_OPS = {"minloc": _minloc, "maxloc": _maxloc}


def _fits(found: np.dtype, wanted: np.dtype) -> bool:
    return np.can_cast(found, wanted, "same_kind") or (found.kind in "iu" and wanted.kind in "iu")


def _returns_element(found: types.Type, element: Tree) -> bool:
    if isinstance(element, tuple):
        is_alike = isinstance(found, types.BaseTuple) and len(found) == len(element)
        return is_alike and all(map(_returns_element, found, element))
    found = types.unliteral(found)
    return isinstance(found, types.Number | types.Boolean) and _fits(
        as_dtype(strong(found)), element
    )


@dataclasses.dataclass(frozen=True)
class JointOp:
    function: Callable[..., object] | types.Callable
    """A Python function, or the type of one in compiled code."""
    element: Tree
    """Nested tuples of dtypes."""

    def __post_init__(self) -> None:
        if self._layout[1] > TILE_BYTES:
            raise CallTypeError(f"an element of x may have at most {TILE_BYTES} bytes for this op")
        if isinstance(self.function, types.Type):
            self._signature()

    @functools.cached_property
    def _layout(self) -> tuple[list[int], int]:
        return record_layout(dtype.itemsize for dtype in leaves(self.element))

    @property
    def _element_type(self) -> types.Type:
        return numba_type(tree_map(from_dtype, self.element))

    def _signature(self) -> Signature:
        kind = self._element_type
        if not isinstance(self.function, types.Type):
            return signature(kind, kind, kind)
        found = cpu_target.typing_context.resolve_function_type(self.function, (kind, kind), {})
        if found is None or not _returns_element(found.return_type, self.element):
            outcome = "does not take them" if found is None else f"returns {found.return_type}"
            raise CallTypeError(f"op must make a {kind} of two of them, but it {outcome}")
        return found

    def emit(self, context: BaseContext, module: ir.Module) -> ir.Function:
        """Define the `Combine`. If the function raises, that fails the launch."""
        name = module.get_unique_name("minirt_combine")
        words = (types.int64,) * 3
        loop_type = context.call_conv.get_function_type(types.none, words)
        loop = ir.Function(module, loop_type, f"{name}_loop")
        combine = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 3), name)
        loop.linkage = combine.linkage = "internal"
        self._emit_loop(context, loop)
        builder = ir.IRBuilder(combine.append_basic_block())
        status, _ = context.call_conv.call_function(builder, loop, types.none, words, combine.args)
        with cgutils.if_unlikely(builder, status.is_error):
            builder.call(
                relocations.function(builder, raise_in_op.symbol, 2), failure(builder, status)
            )
        builder.ret_void()
        return combine

    def _emit_loop(self, context: BaseContext, loop: ir.Function) -> None:
        builder = ir.IRBuilder(loop.append_basic_block())
        left, right, count = context.call_conv.get_arguments(loop)
        (offsets, size), call, element = self._layout, self._signature(), self._element_type

        def pointers(records: ir.Value, index: ir.Value) -> Callable[[types.Type], ir.Value]:
            """Each call gives the next field of the record."""
            record, remaining = builder.add(records, builder.mul(index, I64(size))), iter(offsets)
            return lambda kind: builder.inttoptr(
                builder.add(record, I64(next(remaining))), context.get_data_type(kind).as_pointer()
            )

        def load(kind: types.Type, field: Callable[[types.Type], ir.Value]) -> ir.Value:
            if isinstance(kind, types.BaseTuple):
                return context.make_tuple(builder, kind, [load(item, field) for item in kind])
            return context.unpack_value(builder, kind, field(kind), align=1)

        def store(
            value: ir.Value,
            found: types.Type,
            kind: types.Type,
            field: Callable[[types.Type], ir.Value],
        ) -> None:
            if isinstance(kind, types.BaseTuple):
                for index, items in enumerate(zip(found, kind, strict=True)):
                    store(builder.extract_value(value, index), *items, field)
            else:
                value = context.cast(builder, value, found, kind)
                context.pack_value(builder, kind, value, field(kind), align=1)

        with cgutils.for_range(builder, count) as step:
            pair = [
                context.cast(builder, load(element, pointers(records, step.index)), element, kind)
                for records, kind in zip((left, right), call.args, strict=False)
            ]
            if isinstance(self.function, types.Type):
                pair += [context.get_constant_null(omitted) for omitted in call.args[2:]]
                result = context.get_function(self.function, call)(builder, pair)
            else:
                result = context.compile_internal(builder, self.function, call, pair)
            store(result, call.return_type, element, pointers(left, step.index))
        context.call_conv.return_native_none(builder)

    def callback(self, fail: Callable[[BaseException], None]) -> ctypes.c_void_p:
        """The `Combine` for interpret mode, which lasts as long as the result is held."""
        dtypes, (offsets, size) = list(leaves(self.element)), self._layout

        def fields(records: int, count: int) -> list[np.ndarray]:
            memory = memoryview((ctypes.c_char * (size * count)).from_address(records))
            return [
                np.ndarray(count, dtype, memory, offset, (size,))
                for dtype, offset in zip(dtypes, offsets, strict=True)
            ]

        def element(columns: list[np.ndarray], index: int) -> Tree:
            values = (column[index] for column in columns)
            return tree_map(lambda _: next(values), self.element)

        def combine(left: int, right: int, count: int) -> None:
            if not count:
                return
            try:
                ours, theirs = fields(left, count), fields(right, count)
                for index in range(count):
                    result = self.function(element(ours, index), element(theirs, index))
                    values = list(map(np.asarray, leaves(result)))
                    if len(values) != len(dtypes) or not all(
                        value.ndim == 0 and _fits(value.dtype, dtype)
                        for value, dtype in zip(values, dtypes, strict=True)
                    ):
                        raise ArgumentTypeError(
                            f"op must make a {self._element_type} of two of them, but it returns "
                            f"{result!r}."
                        )
                    for column, value in zip(ours, values, strict=True):
                        column[index] = value.astype(column.dtype)
            except BaseException as error:  # nothing can be raised through native code
                fail(error)

        return ctypes.cast(_COMBINE(combine), ctypes.c_void_p)
