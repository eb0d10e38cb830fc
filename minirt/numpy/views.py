"""NumPy's functions that give views. NumPy works each out, from the shape and strides alone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from minirt.arrays.array import Array
from minirt.arrays.view import spans_processes
from minirt.tracing.trace import active
from minirt.tracing.views import traced_view

ALWAYS = frozenset(
    [
        "array_split",
        "as_strided",
        "atleast_1d",
        "atleast_2d",
        "atleast_3d",
        "broadcast_to",
        "diagonal",
        "dsplit",
        "expand_dims",
        "flip",
        "fliplr",
        "flipud",
        "hsplit",
        "matrix_transpose",
        "moveaxis",
        "real",
        "rollaxis",
        "rot90",
        "sliding_window_view",
        "split",
        "squeeze",
        "swapaxes",
        "transpose",
        "vsplit",
    ]
)
"""Those that never read an element of their first argument."""


def _reshaped(x: np.ndarray, shape: Any, order: Any = "C", *, copy: bool | None = None) -> Any:
    try:
        return None if copy else x.reshape(shape, order=order, copy=False)
    except ValueError:
        if copy is None:
            return None
        raise


def _ravelled(x: np.ndarray, order: Any = "C") -> Any:
    flags = x.flags
    is_dense = {"C": flags.c_contiguous, "F": flags.f_contiguous, "A": flags.forc, "K": flags.forc}
    return x.ravel(order) if is_dense.get(order or "C") else None


_SOMETIMES: dict[str, Callable[..., Any]] = {
    "reshape": _reshaped,
    "ravel": _ravelled,
    "diag": lambda x, k=0: np.diagonal(x, k) if x.ndim == 2 else None,
    "imag": lambda x: x.imag if x.dtype.kind == "c" else None,
    "unstack": lambda x, axis=0: np.unstack(x, axis=axis) if x.ndim > 1 else None,
}
"""Each gives None where its namesake would copy."""
NAMES = ALWAYS | _SOMETIMES.keys() | {"broadcast_arrays"}


def _plain(value: Any) -> Any:
    """NumPy must meet no `Array` here, or it would call back with a phantom."""
    value = value.tolist() if isinstance(value, Array) else value
    return tuple(map(_plain, value)) if type(value) in (list, tuple) else value


def make_view(x: Array, data: np.ndarray, root: np.ndarray, value: Any = None) -> Array:
    """The view of `x` that `data` is of `root`. In a trace, `value` may be its elements."""
    data = data if type(data) is type(root) else data.view(type(root))
    if active.trace is not None:
        return traced_view(x, data, root, value)
    view, kind = x._viewed(data, root), x._based().array_type
    if spans_processes(kind) and any(kind.tiling.axes) and not any(view.array_type.tiling.axes):
        view._alone()  # Now, while all processes are here, so that one of them can read it.
    return view


def call(
    ours: Callable[..., Any] | None,
    theirs: Callable[..., Any],
    arguments: Sequence[Any],
    options: Mapping[str, Any],
) -> Any:
    """The view or views that `theirs` gives, which is among `NAMES`. None if it gives a copy."""
    name = theirs.__name__
    if not (arguments and isinstance(x := arguments[0], Array)):
        return None
    if name == "broadcast_arrays" or (name.startswith("atleast") and len(arguments) > 1):
        return _of_each(theirs, arguments)
    if x.is_scalar:
        return None
    if x.is_deleted():
        x.live_storage()
    data, root = x._layout()
    given = [*map(_plain, arguments[1:])]
    keywords = {key: _plain(value) for key, value in options.items()}
    found = _SOMETIMES.get(name, theirs)(data, *given, **keywords)
    if found is data:
        return x
    if found is None or isinstance(found, np.generic):
        return None
    # The rule of a function knows better than strides do how the result is best sharded.
    values = ours(*arguments, **options) if ours and active.trace is not None else None
    if isinstance(found, np.ndarray):
        return make_view(x, found, root, values)
    pairs = zip(found, values or [None] * len(found), strict=True)
    return type(found)(make_view(x, each, root, value) for each, value in pairs)


def of_einsum(
    ours: Callable[..., Any], arguments: Sequence[Any], options: Mapping[str, Any]
) -> Array | None:
    """The view that `einsum` gives if it sums nothing, as for a diagonal to assign to."""
    at = int(bool(arguments) and isinstance(arguments[0], str))
    if len(arguments) not in (2, 3 - at) or options.keys() - {"optimize"}:
        return None
    if not isinstance(x := arguments[at], Array) or not x.ndim or x.is_deleted():
        return None

    def einsum(operand: np.ndarray) -> Any:
        return np.einsum(*arguments[:at], operand, *map(_plain, arguments[at + 1 :]))

    try:
        if not np.shares_memory(probe := np.zeros((1,) * x.ndim), einsum(probe)):
            return None
    except ValueError:
        return None
    data, root = x._layout()
    value = ours(*arguments) if active.trace is not None else None
    return make_view(x, einsum(data), root, value)


def _of_each(theirs: Callable[..., Any], arrays: Sequence[Any]) -> Any:
    if not all(isinstance(x, Array) and not x.is_scalar for x in arrays):
        return None
    if theirs is not np.broadcast_arrays:
        return tuple(call(None, theirs, [x], {}) for x in arrays)
    shape = np.broadcast_shapes(*(x.shape for x in arrays))
    return tuple(
        x if x.shape == shape else call(None, np.broadcast_to, [x, shape], {}) for x in arrays
    )
