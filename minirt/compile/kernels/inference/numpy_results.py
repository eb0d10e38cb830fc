"""The type that a library function's result has in Python, where numba's may differ."""

import contextlib
import functools
import operator
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np
from numba import from_dtype, prange, types

from minirt.compile.kernels.library.emitted import Typing
from minirt.compile.kernels.value_types import describe
from minirt.compile.kernels.weak_types import WEAK, python_class, weak, without_literals
from minirt.core.dtypes import KERNEL_DTYPES
from minirt.core.python_code import package_of

_GIVE_PYTHON_NUMBERS = {int, float, bool, complex, len, hash, ord, isinstance, hasattr, any, all}
_GIVE_PYTHON_NUMBERS |= {operator.not_, operator.is_, operator.is_not, operator.contains}
_MATH = ("math", "cmath")
_LARGEST_AXIS = 32


def _is_number(kind: types.Type) -> bool:
    return isinstance(kind, types.Number | types.Boolean)


def operands(typing: Typing, key: Hashable, kinds: Sequence[types.Type]) -> Sequence[types.Type]:
    """What Python converts the arguments to."""
    if key in (range, prange):
        return [types.int64 if isinstance(kind, types.Integer) else kind for kind in kinds]
    if callable(key) and package_of(key) in _MATH:
        return [types.float64 if isinstance(kind, types.Float) else kind for kind in kinds]
    if key in (min, max, divmod) and len(kinds) > 1 and all(map(_is_number, kinds)):
        return [typing.unify_types(*kinds)] * len(kinds)
    return kinds


def result(
    typing: Typing,
    key: Hashable,
    numbas: types.Type,
    kinds: Sequence[types.Type],
    keywords: Mapping[str, types.Type],
) -> types.Type:
    """`key` is a function, or `(class, name)` for a method, whose receiver is first in `kinds`."""
    if key in (min, max, divmod) and len(kinds) > 1 and all(map(_is_number, kinds)):
        common = without_literals(typing.unify_types(*kinds))
        return types.UniTuple(common, 2) if key is divmod else common
    if key in (min, max) and len(kinds) == 1 and isinstance(kinds[0], types.BaseTuple):
        return without_literals(typing.unify_types(*kinds[0]))
    if key is sum and isinstance(kinds[0], types.Array | types.List) and _is_number(numbas):
        start = [*kinds[1:], *keywords.values(), WEAK[int]][0]
        return _by_example(operator.add, numbas, (start, kinds[0].dtype), ())
    if key is sum and len(kinds) == 1 and isinstance(kinds[0], types.RangeType):
        return weak(numbas)
    if _gives_python_numbers(key, kinds):
        return weak(numbas)
    function = _numpy_function(key)
    if function is None or not (
        _is_number(numbas) or isinstance(numbas, types.Array | types.BaseTuple)
    ):
        return numbas
    return _by_example(function, numbas, tuple(kinds), tuple(keywords.items()))


def _gives_python_numbers(key: Hashable, kinds: Sequence[types.Type]) -> bool:
    if not callable(key):
        return False
    module = str(
        getattr(key, "__module__", None) or type(getattr(key, "__self__", None)).__module__
    )
    if module.startswith(("numpy.random", "random", "_random")) or module in _MATH:
        return True
    if module in ("builtins", "_operator") and all(map(python_class, kinds)):
        return True
    return key in _GIVE_PYTHON_NUMBERS or (key is round and len(kinds) == 1)


def _numpy_function(key: Hashable) -> Callable[..., object] | None:
    if isinstance(key, tuple) and issubclass(key[0], types.Array | types.Number | types.Boolean):
        return _method(key[1])
    is_numpy = isinstance(key, np.ufunc) or (callable(key) and package_of(key) == "numpy")
    return key if is_numpy and callable(key) else None


@functools.lru_cache(maxsize=128)
def _method(name: str) -> Callable[..., object]:
    return lambda receiver, *args, **keywords: getattr(receiver, name)(*args, **keywords)


class _NoExampleError(Exception):
    pass


def _example(kind: types.Type) -> object:
    """A small value of this type, which most functions accept."""
    if isinstance(kind, types.IntegerLiteral) and abs(kind.literal_value) > _LARGEST_AXIS:
        return 1
    if isinstance(kind, types.IntegerLiteral):
        return max(-2, min(kind.literal_value, 2))
    if isinstance(kind, types.StringLiteral | types.BooleanLiteral):
        return kind.literal_value
    if python := python_class(kind):
        return python(1)
    if isinstance(kind, types.BaseTuple):
        return tuple(map(_example, kind))
    if isinstance(kind, types.DTypeSpec):
        return np.dtype(str(kind.dtype))
    if kind == types.none:
        return None
    if (described := describe(kind)) is None or described.ndim > 8:
        raise _NoExampleError
    array = np.ones((2,) * described.ndim, described.dtype)
    return (
        np.tril(array) if array.ndim == 2 else array if isinstance(kind, types.Array) else array[()]
    )


@functools.lru_cache(maxsize=1024)
def _by_example(
    function: Callable[..., object],
    numbas: types.Type,
    kinds: tuple[types.Type, ...],
    keywords: tuple[tuple[str, types.Type], ...],
) -> types.Type:
    """NumPy's dtypes depend only on the arguments' types, so a call on small values shows them."""
    with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
        found = function(*map(_example, kinds), **{name: _example(k) for name, k in keywords})
        if isinstance(numbas, types.BaseTuple):
            is_python = isinstance(found, tuple) and all(type(each) in WEAK for each in found)
            return weak(numbas) if is_python else numbas
        if type(found) in WEAK:
            return WEAK[type(found)] if _is_number(numbas) else numbas
        if isinstance(found, np.ndarray | np.generic) and found.dtype in KERNEL_DTYPES:
            kind = from_dtype(found.dtype)
            if _is_number(numbas):
                return kind
            if kind != numbas.dtype and numbas.ndim == found.ndim > 0:
                return types.Array(kind, numbas.ndim, "C")
    return numbas
