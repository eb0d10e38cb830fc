"""Which functions, operators and methods have a native shortcut, and for how much work."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from minirt.arrays import shortcuts_native as native
from minirt.arrays.array import Array
from minirt.arrays.base import SMALL
from minirt.arrays.shortcuts import Parameters, shortcut
from minirt.numpy import routes, views

Function = Callable[..., Any]

_NO_LIMIT = 2**62
_UFUNC_KEYWORDS = frozenset({"dtype", "casting", "where", "axis", "keepdims", "initial"})
_NOT_PLAIN = frozenset({"out", "device", "like", "copy", "order", "overwrite_input"})
"""With these keywords, a function may write to an argument or have to choose a place."""
_NEVER = frozenset({"broadcast_arrays", "from_dlpack", "fromfunction", "nan_to_num"})


def _parameters(theirs: Function) -> Parameters:
    _, keywords, _, least, reads = routes.describe(theirs)
    return Parameters((keywords or _UFUNC_KEYWORDS) - _NOT_PLAIN, least, reads)


def _exactly(count: int) -> Callable[[], Parameters]:
    return functools.partial(Parameters, frozenset(), count, count)


def _limit(name: str) -> int:
    """Beyond it, there may be a better way than NumPy at once."""
    if name in views.NAMES:
        return _NO_LIMIT
    return SMALL if name in routes.COSTS or name in routes.OURS_ALONE else routes.LEAST_STACK - 1


def of_function(fallback: Function, theirs: Function) -> Any:
    """`fallback`, which is the public namesake of `theirs`, with a shortcut."""
    name = theirs.__name__
    if name in _NEVER:
        return fallback
    is_elementwise = name in ("where", "clip") or (
        type(theirs) is np.ufunc and not theirs.signature
    )
    measure = (
        native.BROADCAST
        if is_elementwise
        else native.PRODUCT
        if name == "outer"
        else native.LARGEST
    )
    return shortcut(
        fallback,
        routes.in_its_place(theirs),
        functools.partial(_parameters, theirs),
        measure=measure,
        limit=SMALL if is_elementwise else _limit(name),
    )


def of_numbers(fallback: Function, theirs: Function) -> Any:
    """For a function that runs in NumPy anyway: a shortcut for the calls that have no arrays."""
    return shortcut(
        fallback, theirs, functools.partial(_parameters, theirs), options=native.NO_ARRAYS
    )


def _replace(name: str, function: Function | str, describe: Any, **options: Any) -> None:
    setattr(Array, name, shortcut(vars(Array)[name], function, describe, is_method=True, **options))


def _of_operators() -> None:
    binary: dict[str, Any] = {"entry": native.operate, "measure": native.BROADCAST}
    product: dict[str, Any] = {"limit": _limit("matmul")}
    for name in [
        "add",
        "sub",
        "mul",
        "truediv",
        "floordiv",
        "mod",
        "pow",
        "and",
        "or",
        "xor",
        "lshift",
        "rshift",
        "matmul",
    ]:
        function, options = (
            getattr(operator, f"__{name}__"),
            product if name == "matmul" else binary,
        )
        _replace(f"__{name}__", function, _exactly(2), **options)
        _replace(f"__r{name}__", function, _exactly(2), options=native.REFLECTED, **options)
        in_place = getattr(operator, f"__i{name}__")
        _replace(f"__i{name}__", in_place, _exactly(2), options=native.WRITES_FIRST, **options)
    for name in ["eq", "ne", "lt", "le", "gt", "ge"]:
        _replace(f"__{name}__", getattr(operator, name), _exactly(2), **binary)
    for name in ["neg", "pos", "abs", "invert"]:
        _replace(f"__{name}__", getattr(operator, name), _exactly(1))
    conversions = {"bool": operator.truth, "index": operator.index, "int": int, "float": float}
    for name, function in conversions.items():
        _replace(f"__{name}__", function, _exactly(1), entry=native.convert)


def give_array_shortcuts() -> None:
    """Put one in front of each method that loops call often. The methods stay as they are."""
    _of_operators()
    _replace("__getitem__", operator.getitem, _exactly(2), entry=native.get_item, limit=_NO_LIMIT)
    assigning: dict[str, Any] = {"measure": native.SELECTED, "options": native.WRITES_FIRST}
    _replace("__setitem__", operator.setitem, _exactly(3), **assigning)
    _replace("__array__", np.asarray, _exactly(1), entry=native.show)
    _replace(
        "__array_ufunc__", np.ufunc, _exactly(0), entry=native.array_ufunc, measure=native.BROADCAST
    )
    for name in [
        "all",
        "any",
        "argmax",
        "argmin",
        "astype",
        "clip",
        "copy",
        "cumsum",
        "dot",
        "max",
        "mean",
        "min",
        "nonzero",
        "prod",
        "ravel",
        "reshape",
        "round",
        "squeeze",
        "std",
        "sum",
        "swapaxes",
        "take",
        "transpose",
        "var",
    ]:
        _replace(name, name, functools.partial(_parameters, getattr(np, name)), limit=_limit(name))
    _replace("flatten", "flatten", _exactly(1))
    _replace("fill", "fill", _exactly(2), options=native.WRITES_FIRST)
    for name in "T", "real", "imag":
        old = vars(Array)[name]
        read = shortcut(old.fget, operator.attrgetter(name), _exactly(1), limit=_NO_LIMIT)
        setattr(Array, name, property(read, old.fset, doc=old.__doc__))
