"""What the operators of `Array` do."""

import operator
from typing import Any

import numpy as np

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.arrays.readable import posing
from minirt.arrays.transfer_guard import note_transfer
from minirt.numpy import products
from minirt.numpy.arguments import store
from minirt.numpy.indexing import check_writable
from minirt.tracing import Tracer
from minirt.tracing.deferred import perform
from minirt.tracing.eager import stacked
from minirt.tracing.masked import Masked
from minirt.tracing.python_numbers import is_python_number, python_arithmetic
from minirt.tracing.steps import OPERATORS, cast_in_place, everywhere, split_exponent, updating
from minirt.tracing.trace import active

_COMMON = frozenset({Array, Tracer, int, float, complex, bool, list, tuple, range})


def _is_operand(x: object) -> bool:
    """If not, its class gives the operator a meaning, as those of pandas and sparse matrices do."""
    if type(x) in _COMMON or isinstance(x, Array | int | float | complex):
        return True
    if type(x) in (np.ndarray, np.memmap) or isinstance(x, np.generic):
        return x.dtype.kind not in "OSUTmM"  # type: ignore[attr-defined]
    return hasattr(x, "__array__") and not hasattr(x, "__array_ufunc__")


def _for_others(x: Array) -> Any:
    return np.asarray(x)[()] if x.is_scalar else np.asarray(x)


def _on_host(ufunc: np.ufunc, left: object, right: object) -> Any:
    if any(isinstance(x, Array) and not x.is_fully_replicated for x in (left, right)):
        note_transfer(f"Combining {type(left).__name__} and {type(right).__name__} gathers one")
    python: Any = getattr(operator, f"__{OPERATORS[ufunc][0]}__", divmod)
    return python(*(_for_others(x) if isinstance(x, Array) else x for x in (left, right)))


def apply(ufunc: np.ufunc, *operands: Any) -> Any:
    """In a trace, arithmetic on Python numbers gives Python numbers."""
    if ufunc is np.matmul:
        return products.matmul(*operands)
    if active.trace is not None and all(map(is_python_number, operands)):
        return python_arithmetic(ufunc, *operands)
    return tr.apply_ufunc(ufunc, *operands)


def binary(ufunc: np.ufunc, x: Array, other: object) -> Any:
    if type(other) in _COMMON or _is_operand(other):
        return apply(ufunc, x, other)
    if getattr(other, "__array_ufunc__", True) is None:
        return NotImplemented
    # For a script of NumPy's, NumPy decides whose turn it is.
    theirs = not posing.is_on and getattr(other, f"__{OPERATORS[ufunc][1]}__", None)
    if theirs and not hasattr(other, "__array__") and (result := theirs(x)) is not NotImplemented:
        return result
    return _on_host(ufunc, x, other)


def reflected(ufunc: np.ufunc, x: Array, other: object) -> Any:
    if (
        type(other) in (list, tuple)
        and ufunc is np.multiply
        and x.is_scalar
        and x.dtype.kind in "iu"
    ):
        return other * int(x)  # type: ignore[operator]
    if type(other) in _COMMON or _is_operand(other):
        return apply(ufunc, other, x)
    return _on_host(ufunc, other, x)


def in_place(ufunc: np.ufunc, x: Array, other: object) -> Any:
    if x.is_scalar or getattr(other, "__array_ufunc__", True) is None:
        return NotImplemented  # Python then binds the name to `x ... other`.
    if active.trace is None and not _is_operand(other):
        check_writable(x)
        elements = np.array(everywhere(x))
        result = getattr(operator, f"__i{OPERATORS[ufunc][0]}__")(elements, other)
        x[...] = elements
        return x if result is elements else result
    if ufunc is np.matmul:
        return store(x, products.matmul(x, other))
    if isinstance(x, Masked):
        x.elements = cast_in_place(
            ufunc, tr.elementwise(ufunc, x, other).elements, x.elements.dtype
        )
        return x
    check_writable(x)
    operands, constants = split_exponent(ufunc, (x, other))
    step = updating(ufunc, *constants)
    if active.trace is None:
        perform(step, operands)
    else:
        step.ours(x, *(tr.lift(stacked(each)) for each in operands[1:]))
    return x
