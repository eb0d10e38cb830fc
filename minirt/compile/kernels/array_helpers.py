"""A function of the array IR with fixed shapes, as a helper that kernels call by name."""

import ctypes
import json
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba import njit, types
from numba.core.errors import TypingError
from numba.extending import intrinsic, overload

from minirt.compile.kernels import api  # noqa: F401
from minirt.compile.kernels.arguments import Argument
from minirt.compile.kernels.library import array_rules
from minirt.compile.kernels.library.emitted import CallSite
from minirt.compile.kernels.library.loops import Strided, equal
from minirt.compile.kernels.value_types import describe
from minirt.core.dtypes import AbstractValue
from minirt.core.tree_util import Tree, leaves, tree_map, unflatten
from minirt.devices.layout import ShapeSpec
from minirt.devices.memory.allocator_native import Allocation, free_tracked
from minirt.native.language.structs import Arena
from minirt.native.loader import object_code
from minirt.native.strided import as_numpy, fill_view
from minirt.native.strided_native import StridedArray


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
    arena, made = Arena(), [np.empty([0] * len(x.shape), x.dtype) for x in leaves(results)]
    views = StridedArray(arena.allocate(StridedArray.SIZE * (len(inputs) + len(made))))
    for index, x in enumerate(inputs + made):
        fill_view(views[index], x, arena)
    function = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 3)(object_code.address_of(symbol) or 0)
    if function(views.address, views[len(inputs)].address):
        raise RuntimeError(array_rules.FAILED)
    for index, x in enumerate(made):
        if x.ndim:
            made[index] = as_numpy(view := views[len(inputs) + index], x.dtype).copy()
            free_tracked(Allocation(view.owner))
    return unflatten(results, [x[()] for x in made])


@overload(call_helper, prefer_literal=True)
def _compiled_call(description: Any, arguments: Any) -> Callable[..., object] | None:
    if not isinstance(description, types.StringLiteral):
        return None

    def call(description: Any, arguments: Any) -> object:
        return _emit_call(description, arguments)

    return call


@intrinsic(prefer_literal=True)
def _emit_call(_: object, description: Any, arguments: Any) -> tuple[Any, Callable[..., Any]]:
    name, symbol, parameters, results = _parsed(description.literal_value)
    given = leaves(Argument("arguments", arguments, (1,)).tree())
    if len(given) != len(parameters):
        raise TypingError(_wrong_count(name, parameters, len(given)))
    for index, (x, parameter) in enumerate(zip(given, parameters, strict=True)):
        if getattr(describe(x.kind), "ndim", None) != len(parameter.shape):
            raise TypingError(f"{_wrong_shape(name, index, parameter.shape)} It is {x.kind}.")
    kinds = tree_map(
        lambda x: AbstractValue(x.dtype, len(x.shape), True), (tuple(parameters), results)
    )
    call = array_rules.helper_call(lambda: symbol, given, *kinds)

    def emit(context: Any, builder: Any, signature: Any, values: Sequence[Any]) -> Any:
        code = CallSite(context, builder, values)
        for index, (x, parameter) in enumerate(zip(given, parameters, strict=True)):
            found = Strided.of(code, x.kind, code.value(x)).shape if parameter.shape else ()
            for pair in zip(found, parameter.shape, strict=True):
                message = _wrong_shape(name, index, parameter.shape)
                code.raise_if(builder.not_(equal(builder, *pair)), ValueError, message)
        return call.emit(code)

    return call.kind(description, arguments), emit
