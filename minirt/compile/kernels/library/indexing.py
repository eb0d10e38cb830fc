"""NumPy's functions that take indices, of which numba's versions do not check them."""

import numpy as np
from numba import types
from numba.extending import register_jitable

from minirt.compile.kernels.arguments import Argument
from minirt.compile.kernels.library.emitted import Emitted, Typing, constant, forward, rule_for


@register_jitable
def _check(a: np.ndarray, indices: object, axis: int) -> None:
    if not -a.ndim <= axis < a.ndim:
        raise np.exceptions.AxisError("axis is out of bounds for the array's dimensions")
    length = a.shape[axis]
    for index in np.asarray(indices).flat:
        if index >= length or index < -length:
            raise IndexError("index is out of bounds")


@register_jitable
def _checked_take(a: np.ndarray, indices: np.ndarray, axis: int) -> np.ndarray:
    _check(a, indices, axis)
    return np.take(a, indices, axis)


@rule_for(np.take, (types.Array, "take"))
def _take(typing: Typing, a: Argument, indices: Argument, axis: Argument) -> Emitted | None:
    return None if axis.is_none else forward(typing, _checked_take, a, indices, axis)


@rule_for(np.take_along_axis)
def _take_along_axis(typing: Typing, arr: Argument, indices: Argument, axis: Argument) -> Emitted:
    given = arr, indices, axis
    take = typing.numba_call(np.take_along_axis, *(each.kind for each in given))
    flat = forward(typing, np.ravel, arr), indices, constant(typing, 0)
    check = forward(typing, _check, *(flat if axis.is_none else given))
    return Emitted(
        take.kind, lambda code: (check.emit(code), code.call(take, [*map(code.value, given)]))[1]
    )


@register_jitable
def _checked_delete(arr: np.ndarray, obj: np.ndarray) -> np.ndarray:
    flat = np.asarray(arr).ravel()
    _check(flat, obj, 0)
    return np.delete(flat, obj)


@rule_for(np.delete)
def _delete(typing: Typing, arr: Argument, obj: Argument) -> Emitted | None:
    return forward(typing, _checked_delete, arr, obj) if obj.is_array or obj.is_tuple else None
