"""Choose between the devices and, for what has always given a NumPy value, the host."""

from typing import Any

import numpy as np

from minirt.arrays.array import Array
from minirt.arrays.transfer_guard import note_transfer
from minirt.devices.buffer import Buffer
from minirt.errors import ArgumentTypeError
from minirt.numpy.released import elementwise, linear, reductions

_REDUCTIONS = {np.add: "sum", np.multiply: "prod", np.minimum: "min", np.maximum: "max"}
_HOST_KINDS = (np.ndarray, np.generic, Buffer, bool, list, tuple)


def ufunc(function: np.ufunc, method: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    written = (*options.get("out", ()), *inputs[: method == "at"])
    if any(isinstance(x, Array) for x in written):
        raise ArgumentTypeError("An Array cannot be written to. Use the result, or np.array(x).")
    result: Any = None
    if method == "reduce" and function in _REDUCTIONS and isinstance(inputs[0], Array):
        result = _reduce(inputs[0], _REDUCTIONS[function], {"axis": 0} | options)
    elif method == "__call__" and not options:
        result = _call(function, [_operand(x) for x in inputs])
    if result is not None:
        return result
    note_transfer(f"This call of {function.__name__} on a plain Array runs on the host")
    return getattr(function, method)(*map(_on_host, inputs), **_all_on_host(options))


def _operand(x: Any) -> Any:
    """None for a value whose class has ideas of its own, such as a masked array."""
    if isinstance(x, Array) or type(x) in (int, float, complex):
        return x
    is_plain = type(x) is np.ndarray or (
        isinstance(x, _HOST_KINDS) and not isinstance(x, np.ndarray)
    )
    return np.asarray(x) if is_plain else None


def _call(function: np.ufunc, operands: list[Any]) -> Any:
    if any(x is None for x in operands):
        return None
    if function is np.matmul:
        return linear.matmul(*operands)
    if function is np.divmod:
        return np.floor_divide(*operands), np.remainder(*operands)
    return elementwise.apply(function, operands) if function in elementwise.UFUNCS else None


def _on_host(x: Any) -> Any:
    return np.asarray(x) if isinstance(x, Array) else x


def _all_on_host(options: dict[str, Any]) -> dict[str, Any]:
    return {name: _on_host(value) for name, value in options.items()}


def _reduce(x: Array, name: str, options: dict[str, Any]) -> Array | None:
    given = {key: value for key, value in options.items() if value is not None}
    if not given.keys() <= {"axis", "dtype", "keepdims"}:
        return None
    axis, dtype = given.get("axis"), given.get("dtype")
    return reductions.reduce(x, name, axis, dtype, given.get("keepdims", False))


def reduce(x: Array, name: str, options: dict[str, Any]) -> Any:
    if (result := _reduce(x, name, options)) is not None:
        return result
    note_transfer(f"This {name} of a plain Array runs on the host")
    return getattr(np.asarray(x), name)(**_all_on_host(options))


def transpose(x: Array, axes: Any) -> Any:
    if (result := linear.transpose(x, axes)) is not None:
        return result
    note_transfer(f"Transposing a plain Array of {x.dtype} runs on the host")
    return np.asarray(x).transpose(axes)


astype, part = elementwise.astype, elementwise.part
