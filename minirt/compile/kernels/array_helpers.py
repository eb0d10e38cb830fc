"""Calls from a kernel to a function of the array IR, which `compile_helper` has given a symbol."""

import ctypes
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import from_dtype, njit, types
from numba.core import cgutils
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload

from minirt.compile.kernels import relocations
from minirt.compile.kernels.boxed_tuples.codegen import make_tuple
from minirt.compile.kernels.value_types import numba_type
from minirt.core.tree_util import Tree, leaves, tree_map
from minirt.devices.layout import ShapeSpec
from minirt.native.loader import object_code

_FAILED = "The array function failed, or was called outside a kernel."


def array_helper(
    name: str, symbol: str, parameters: Sequence[ShapeSpec], results: Tree
) -> Callable[..., Any]:
    """A function for kernels. `results` is a `ShapeSpec`, or nested tuples of them.

    Its arguments may be in tuples. Their shapes are checked, and their dtypes converted.
    """

    # As text, all of it is a constant to numba, and part of a calling kernel's cache key.
    specs = tree_map(lambda x: {"dtype": x.dtype.name, "shape": x.shape}, (parameters, results))
    description = json.dumps([name, symbol, *specs])

    def helper(*arguments: object) -> object:
        return call_helper(description, arguments)

    return njit(helper)


def _wrong_count(name: str, parameters: Sequence[object], count: int) -> str:
    return f"{name} takes {len(parameters)} arrays or numbers, but got {count}."


def _wrong_shape(name: str, index: int, shape: Sequence[int | None]) -> str:
    return (
        f"Argument {index} of {name} must have the shape {tuple(shape)} that it was compiled for."
    )


def _parsed(description: str) -> tuple[str, str, list[ShapeSpec], Tree]:
    parts = json.loads(description, object_hook=lambda spec: ShapeSpec(**spec))
    return parts[0], parts[1], parts[2], _with_tuples(parts[3])


def _with_tuples(tree: Tree) -> Tree:
    return tuple(map(_with_tuples, tree)) if isinstance(tree, list) else tree


def call_helper(description: str, arguments: tuple[Any, ...]) -> object:
    """This body is for interpret mode."""
    name, symbol, parameters, results = _parsed(description)
    given = leaves(arguments)
    if len(given) != len(parameters):
        raise TypeError(_wrong_count(name, parameters, len(given)))
    inputs = [np.asarray(x, each.dtype, "C") for x, each in zip(given, parameters, strict=True)]
    for index, parameter in enumerate(parameters):
        if inputs[index].shape != parameter.shape:
            raise ValueError(_wrong_shape(name, index, parameter.shape))
    made = tree_map(lambda each: np.empty(each.shape, each.dtype), results)
    tables = [np.array([x.ctypes.data for x in side]) for side in (inputs, leaves(made))]
    address = object_code.address_of(symbol)
    assert address is not None
    function = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_void_p] * 2)(address)
    if function(*(table.ctypes.data for table in tables)):
        raise RuntimeError(_FAILED)
    return tree_map(lambda x: x[()], made)


@overload(call_helper, prefer_literal=True)
def _compiled_call(description: Any, arguments: Any) -> Callable[..., object] | None:
    if not isinstance(description, types.StringLiteral):
        return None

    def call(description: Any, arguments: Any) -> object:
        return _emit_call(description, arguments)

    return call


def _flat(builder: Any, kind: Any, value: Any) -> Iterator[tuple[Any, Any]]:
    """The leaves' types and, with a builder, their values."""
    if isinstance(kind, types.BaseTuple):
        for index, item in enumerate(kind):
            yield from _flat(builder, item, builder and builder.extract_value(value, index))
    else:
        yield kind, value


def _dense_type(each: ShapeSpec, *, readonly: bool = False) -> Any:
    return types.Array(from_dtype(each.dtype), len(each.shape), "C", readonly)


@intrinsic(prefer_literal=True)
def _emit_call(_: object, description: Any, arguments: Any) -> tuple[Any, Callable[..., Any]]:
    name, symbol, parameters, results = _parsed(description.literal_value)
    kinds = [kind for kind, _ in _flat(None, arguments, None)]
    if len(kinds) != len(parameters):
        raise TypingError(_wrong_count(name, parameters, len(kinds)))
    for index, (kind, parameter) in enumerate(zip(kinds, parameters, strict=True)):
        is_value = isinstance(kind, types.Array | types.Number | types.Boolean)
        if not is_value or getattr(kind, "ndim", 0) != len(parameter.shape):
            raise TypingError(f"{_wrong_shape(name, index, parameter.shape)} It is {kind}.")

    def result_type(each: ShapeSpec) -> Any:
        return _dense_type(each) if each.shape else _dense_type(each).dtype

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        call = _Call(context, builder)
        given = zip(_flat(builder, arguments, values[1]), parameters, strict=True)
        for index, ((kind, value), parameter) in enumerate(given):
            call.add_argument(kind, value, parameter, _wrong_shape(name, index, parameter.shape))
        readers = tree_map(call.add_result, results)
        call.run(symbol)

        def read(reader: Any, kind: Any) -> Any:
            if not isinstance(reader, tuple):
                return reader()
            return make_tuple(context, builder, kind, map(read, reader, kind))

        return read(readers, signature.return_type)

    return numba_type(tree_map(result_type, results))(description, arguments), emit


class _Call:
    """Emits one call: dense arguments, new results, and the two tables of their addresses."""

    def __init__(self, context: Any, builder: Any) -> None:
        self._context, self._builder = context, builder
        self._arguments: list[Any] = []
        self._results: list[Any] = []
        self._temporaries: list[tuple[Any, Any]] = []

    def _data(self, kind: Any, array: Any) -> Any:
        return self._context.make_array(kind)(self._context, self._builder, array).data

    def _scalar_slot(self, kind: Any) -> Any:
        return cgutils.alloca_once(self._builder, self._context.get_data_type(kind))

    def add_argument(self, kind: Any, value: Any, parameter: ShapeSpec, complaint: str) -> None:
        context, builder = self._context, self._builder
        shape: Any = parameter.shape
        dense = _dense_type(parameter, readonly=True)
        if not isinstance(kind, types.Array):
            self._arguments.append(slot := self._scalar_slot(dense.dtype))
            number = context.cast(builder, value, kind, dense.dtype)
            context.pack_value(builder, dense.dtype, number, slot)
            return
        lengths = context.make_array(kind)(context, builder, value).shape
        for dim, length in enumerate(shape):
            found = builder.extract_value(lengths, dim)
            with cgutils.if_unlikely(builder, builder.icmp_signed("!=", found, found.type(length))):
                context.call_conv.return_user_exc(builder, ValueError, (complaint,))
        if kind.layout != "C" or kind.dtype != dense.dtype:
            dtype = parameter.dtype.type

            def convert(x: np.ndarray) -> np.ndarray:
                copy = np.empty(shape, dtype)
                copy[...] = x
                return copy

            signature = _dense_type(parameter)(kind)
            kind = signature.return_type
            value = context.compile_internal(builder, convert, signature, [value])
            self._temporaries.append((kind, value))
        self._arguments.append(self._data(kind, value))

    def add_result(self, result: ShapeSpec) -> Callable[[], Any]:
        """Returns what gives the result's value after the call."""
        context, builder, kind = self._context, self._builder, _dense_type(result)
        shape: Any = result.shape
        dtype = result.dtype.type
        if not shape:
            self._results.append(slot := self._scalar_slot(kind.dtype))
            return lambda: context.unpack_value(builder, kind.dtype, slot)
        array = context.compile_internal(builder, lambda: np.empty(shape, dtype), kind(), [])
        self._results.append(self._data(kind, array))
        return lambda: array

    def run(self, symbol: str) -> None:
        builder, pointer = self._builder, cgutils.voidptr_t
        tables = []
        for addresses in (self._arguments, self._results):
            table = cgutils.alloca_once(builder, pointer, max(1, len(addresses)))
            for index, address in enumerate(addresses):
                builder.store(builder.bitcast(address, pointer), cgutils.gep(builder, table, index))
            tables.append(builder.bitcast(table, pointer))
        kind = ir.FunctionType(ir.IntType(64), [pointer] * 2)
        function = relocations.function_address(builder, symbol)
        with cgutils.if_unlikely(builder, cgutils.is_null(builder, function)):
            self._context.call_conv.return_user_exc(builder, RuntimeError, (_FAILED,))
        status = builder.call(builder.inttoptr(function, kind.as_pointer()), tables)
        for temporary in self._temporaries:
            self._context.nrt.decref(builder, *temporary)
        with cgutils.if_unlikely(builder, cgutils.is_not_null(builder, status)):
            self._context.call_conv.return_user_exc(builder, RuntimeError, (_FAILED,))
