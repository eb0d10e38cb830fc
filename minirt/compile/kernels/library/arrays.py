"""Products of any dtypes, `np.pad`, and cumulative sums along an axis."""

import functools
import operator
from collections.abc import Callable

import numpy as np
from numba import types
from numba.cpython.unsafe.tuple import tuple_setitem
from numba.np.numpy_support import as_dtype

from minirt.compile.kernels.library.emitted import (
    Emitted,
    Typing,
    constant,
    forward,
    rule_for,
)
from minirt.compile.kernels.runtime_calls.arguments import Argument, CallTypeError
from minirt.compile.kernels.value_types import describe

_PAD_MODES = ("constant", "edge", "wrap", "reflect", "symmetric")


def checked_axis(axis: int, ndim: int) -> int:
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError("axis is out of bounds for the array's dimensions")
    return axis + ndim if axis < 0 else axis


def around(a: np.ndarray, axis: int) -> np.ndarray:
    """`a` in three dimensions: all that come before `axis`, that one, and all that come after."""
    before = after = 1
    for dim in range(a.ndim):
        if dim < axis:
            before *= a.shape[dim]
        elif dim > axis:
            after *= a.shape[dim]
    return np.ascontiguousarray(a).reshape(before, a.shape[axis], after)


def _converted_product(a: np.ndarray, b: np.ndarray, dtype: type) -> object:
    return np.dot(np.asarray(a, dtype), np.asarray(b, dtype))


def _inner_product(a: np.ndarray, b: np.ndarray, dtype: type) -> object:
    return _exact_product(a[None, :], b[:, None], dtype)[0, 0]


def _row_product(a: np.ndarray, b: np.ndarray, dtype: type) -> np.ndarray:
    return _exact_product(a[None, :], b, dtype).ravel()


def _column_product(a: np.ndarray, b: np.ndarray, dtype: type) -> np.ndarray:
    return _exact_product(a, b[:, None], dtype).ravel()


def _exact_product(a: np.ndarray, b: np.ndarray, dtype: type) -> np.ndarray:
    """BLAS has no integers. These wrap as NumPy's do, and for bools, `+` is `or`."""
    if a.shape[1] != b.shape[0]:
        raise ValueError("matmul: the operands' inner dimensions differ")
    out: np.ndarray = np.zeros((a.shape[0], b.shape[1]), dtype)
    for i in range(a.shape[0]):
        for k in range(a.shape[1]):
            factor = dtype(a[i, k])
            for j in range(b.shape[1]):
                out[i, j] += factor * dtype(b[k, j])
    return out


_EXACT = {
    (1, 1): _inner_product,
    (1, 2): _row_product,
    (2, 1): _column_product,
    (2, 2): _exact_product,
}


@rule_for(operator.matmul, np.dot, (types.Array, "dot"))
def _product(typing: Typing, a: Argument, b: Argument) -> Emitted | None:
    left, right = describe(a.kind), describe(b.kind)
    if left is None or right is None or (left.ndim, right.ndim) not in _EXACT:
        return None
    dtype = np.result_type(left.dtype, right.dtype)
    if dtype.kind not in "fc":
        return forward(typing, _EXACT[left.ndim, right.ndim], a, b, constant(typing, dtype.type))
    if left.dtype != right.dtype:
        return forward(typing, _converted_product, a, b, constant(typing, dtype.type))
    if "A" in (a.kind.layout, b.kind.layout):
        return None  # numba warns of the copy, in the user's spelling
    # numba would compile its product again for each mix of read-only and writable operands.
    kinds = [each.kind.copy(readonly=True) for each in (a, b)]
    dot = typing.numba_call(np.dot, *kinds)
    return Emitted(dot.kind, lambda code: code.call(dot, list(map(code.value, (a, b), kinds))))


def _product_of_rows(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """A stack times one matrix or vector is a single product."""
    rows = around(a, a.ndim - 1)
    return (rows.reshape(rows.shape[:2]) @ b).reshape(a.shape[:-1] + b.shape[1:])


def _matrix_number(own: tuple[int, ...], shape: tuple[int, ...], number: int) -> int:
    """Which matrix of a stack of the shape `own` is broadcast to this one of `shape`."""
    found, step = 0, 1
    for back in range(3, len(own) + 1):
        found += step * (number % shape[-back] % own[-back])
        number, step = number // shape[-back], step * own[-back]
    return found


def _product_of_stacks(a: np.ndarray, b: np.ndarray, deeper: np.ndarray, dtype: type) -> np.ndarray:
    """numba takes seconds to compile `broadcast_to` or an assignment to a slice."""
    if a.shape[-1] != b.shape[-2]:
        raise ValueError("matmul: the operands' inner dimensions differ")
    shape = tuple_setitem(deeper.shape, deeper.ndim - 2, a.shape[-2])
    shape = tuple_setitem(shape, deeper.ndim - 1, b.shape[-1])
    for back in range(3, min(a.ndim, b.ndim) + 1):
        first, second = a.shape[-back], b.shape[-back]
        if first != second and first != 1 and second != 1:
            raise ValueError("matmul: the operands' stacks cannot be broadcast together")
        shape = tuple_setitem(shape, deeper.ndim - back, second if first == 1 else first)
    out: np.ndarray = np.empty(shape, dtype)
    left, right = around(a, a.ndim - 2), around(b, b.ndim - 2)
    for number, target in enumerate(around(out, out.ndim - 2)):
        i, j = _matrix_number(a.shape, shape, number), _matrix_number(b.shape, shape, number)
        product = left[i] @ right[j]
        for row in range(shape[-2]):
            for column in range(shape[-1]):
                target[row, column] = product[row, column]
    return out


@rule_for(operator.matmul, np.dot, (types.Array, "dot"))
def _stack_by_one(typing: Typing, a: Argument, b: Argument) -> Emitted | None:
    if not (a.is_array and b.is_array and a.kind.ndim > 2 and b.kind.ndim in (1, 2)):
        return None
    return forward(typing, _product_of_rows, a, b)


@rule_for(operator.matmul)
def _stack_by_stack(typing: Typing, a: Argument, b: Argument) -> Emitted | None:
    left, right = describe(a.kind), describe(b.kind)
    if left is None or right is None or left.ndim < 2 or right.ndim < 3:
        return None
    dtype = np.result_type(left.dtype, right.dtype)
    deeper = a if left.ndim > right.ndim else b
    return forward(typing, _product_of_stacks, a, b, deeper, constant(typing, dtype.type))


@rule_for(np.matmul)
def _matmul(typing: Typing, a: Argument, b: Argument) -> Emitted:
    return forward(typing, operator.matmul, a, b)


def _pad_source(index: int, length: int, mode: int) -> int:
    """The element that `index`, which is outside the array, is a copy of."""
    if mode == 1 or length == 1:
        return 0 if index < 0 else length - 1
    if mode == 2:
        return index % length
    period = 2 * length - 2 if mode == 3 else 2 * length
    index %= period
    return index if index < length else period - index - (mode == 4)


def _pair(table: np.ndarray, axis: int, ndim: int) -> tuple[int, int]:
    if table.shape[0] not in (1, ndim) or table.shape[1] not in (1, 2):
        raise ValueError("np.pad takes one value, one pair, or one pair for each axis")
    row = axis % table.shape[0]
    return table[row, 0], table[row, -1]


def _padded(array: np.ndarray, widths: object, mode: int, values: object) -> np.ndarray:
    width_table, value_table = np.atleast_2d(np.asarray(widths)), np.atleast_2d(np.asarray(values))
    out = np.empty(array.shape, array.dtype)
    for axis in range(array.ndim):
        source = around(array, 0) if axis == 0 else around(out, axis)
        before, after = _pair(width_table, axis, array.ndim)
        first, last = _pair(value_table, axis, array.ndim)
        length = source.shape[1]
        if before < 0 or after < 0:
            raise ValueError("np.pad cannot take negative widths")
        if mode and not length and before + after:
            raise ValueError("np.pad can extend an empty axis only with mode='constant'")
        out = np.empty(tuple_setitem(out.shape, axis, before + length + after), array.dtype)
        target = around(out, axis)
        for i in range(target.shape[0]):
            for j in range(target.shape[1]):
                at = j - before
                if mode and not 0 <= at < length:
                    at = _pad_source(at, length, mode)
                for k in range(target.shape[2]):
                    if 0 <= at < length:
                        target[i, j, k] = source[i, at, k]
                    else:
                        target[i, j, k] = first if at < 0 else last
    return out


@rule_for(np.pad)
def _pad(
    typing: Typing,
    array: Argument,
    pad_width: Argument,
    mode: Argument | None = None,
    *,
    constant_values: Argument | None = None,
) -> Emitted | None:
    name = mode.constant() if mode else "constant"
    if name not in _PAD_MODES or (constant_values and name != "constant"):
        raise CallTypeError(f"a kernel has the modes {_PAD_MODES}, and values for the first only")
    if not array.is_array or not array.kind.ndim:
        return None
    values = constant_values or constant(typing, 0)
    return forward(
        typing, _padded, array, pad_width, constant(typing, _PAD_MODES.index(name)), values
    )


def _accumulated(a: np.ndarray, axis: int, dtype: type, is_product: bool) -> np.ndarray:
    axis = checked_axis(axis, a.ndim)
    out: np.ndarray = np.empty(a.shape, dtype)
    source, target = around(a, axis), around(out, axis)
    for i in range(source.shape[0]):
        for j in range(source.shape[1]):
            for k in range(source.shape[2]):
                target[i, j, k] = source[i, j, k]
                if j and is_product:
                    target[i, j, k] *= target[i, j - 1, k]
                elif j:
                    target[i, j, k] += target[i, j - 1, k]
    return out


def _cumulative(
    function: Callable[..., np.ndarray], typing: Typing, a: Argument, axis: Argument
) -> Emitted | None:
    if axis.is_none:
        return forward(typing, function, a)
    if not a.is_array or describe(a.kind) is None:
        return None
    dtype = constant(typing, function(np.ones(1, as_dtype(a.kind.dtype))).dtype.type)
    return forward(typing, _accumulated, a, axis, dtype, constant(typing, function is np.cumprod))


for _function in np.cumsum, np.cumprod:
    rule_for(_function, (types.Array, _function.__name__))(
        functools.partial(_cumulative, _function)
    )
