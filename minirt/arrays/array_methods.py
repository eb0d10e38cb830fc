"""The part of `Array` that is NumPy's interface."""

import copy
import functools
import operator
from collections.abc import Callable, Collection, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from minirt.arrays.transfer_guard import note_transfer
from minirt.errors import ArgumentTypeError, InvalidArgumentError

_LEAVE_IT_IN_PLACE = {
    np.all, np.amax, np.amin, np.any, np.imag, np.iscomplexobj, np.isrealobj, np.max, np.mean,
    np.min, np.ndim, np.prod, np.real, np.result_type, np.shape, np.size, np.sum, np.transpose,
}  # fmt: skip
"""NumPy's functions that only call a method or read an attribute."""

EXPLICIT_READS = {
    np.array2string, np.array_repr, np.array_str, np.save, np.savetxt, np.savez, np.savez_compressed
}  # fmt: skip


@functools.cache
def _dispatch() -> Any:
    from minirt.numpy.released import dispatch  # It launches programs, which make Arrays.

    return dispatch


def _reduction(name: str, *parameters: str) -> Any:
    def method(self: Any, axis: Any = None, *rest: Any, **options: Any) -> Any:
        given = dict(zip(parameters[: len(rest)], rest, strict=True))
        return _dispatch().reduce(self, name, {"axis": axis} | given | options)

    method.__name__, method.__doc__ = name, f"As `numpy.ndarray.{name}`, on the devices."
    return method


def _on_host(name: str) -> Any:
    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        note_transfer(f"{name} of a plain Array runs on the host")
        return getattr(np.asarray(self), name)(*arguments, **options)

    method.__name__, method.__doc__ = name, f"As `numpy.ndarray.{name}`, on the host."
    return method


def defers_to(other: object) -> bool:
    """Whether `ndarray` would leave a binary operator to `other`, as it does for a sparse array."""
    if hasattr(type(other), "__array_ufunc__"):
        return other.__array_ufunc__ is None  # type: ignore[attr-defined]
    return getattr(other, "__array_priority__", 0) > 0


def _operator(name: str, reflected: str, on_host: Callable[[Any, Any], Any]) -> Any:
    """`reflected` names the method by which the other operand has its turn, unless it had it."""
    on_devices = getattr(NDArrayOperatorsMixin, f"__{name}__")

    @functools.wraps(on_devices)
    def method(self: Any, other: Any) -> Any:
        if hasattr(other, "__array_ufunc__") or not defers_to(other):
            return on_devices(self, other)
        theirs = getattr(other, f"__{reflected}__", None)
        if theirs and (result := theirs(self)) is not NotImplemented:
            return result
        note_transfer(f"Combining an Array with a {type(other).__name__} runs on the host")
        return on_host(np.asarray(self), other)  # SciPy adds only NumPy's own arrays.

    return method


def _arithmetic(name: str) -> tuple[Any, Any]:
    apply = getattr(operator, f"__{name}__", divmod)
    return _operator(name, "r" + name, apply), _operator("r" + name, "", lambda x, y: apply(y, x))


def _comparison(name: str, reflected: str) -> Any:
    return _operator(name, reflected, getattr(operator, name))


class NumpyMethods(NDArrayOperatorsMixin):
    __slots__ = ()

    __add__, __radd__ = _arithmetic("add")
    __sub__, __rsub__ = _arithmetic("sub")
    __mul__, __rmul__ = _arithmetic("mul")
    __matmul__, __rmatmul__ = _arithmetic("matmul")
    __truediv__, __rtruediv__ = _arithmetic("truediv")
    __floordiv__, __rfloordiv__ = _arithmetic("floordiv")
    __mod__, __rmod__ = _arithmetic("mod")
    __divmod__, __rdivmod__ = _arithmetic("divmod")
    __pow__, __rpow__ = _arithmetic("pow")
    __and__, __rand__ = _arithmetic("and")
    __or__, __ror__ = _arithmetic("or")
    __xor__, __rxor__ = _arithmetic("xor")
    __lshift__, __rlshift__ = _arithmetic("lshift")
    __rshift__, __rrshift__ = _arithmetic("rshift")
    __lt__, __le__ = _comparison("lt", "gt"), _comparison("le", "ge")
    __gt__, __ge__ = _comparison("gt", "lt"), _comparison("ge", "le")
    __eq__, __ne__ = _comparison("eq", "eq"), _comparison("ne", "ne")

    def __array_function__(
        self, function: Callable[..., Any], classes: Collection[Any], arguments: Any, options: Any
    ) -> Any:
        """NumPy's own code, which converts to the host. But its `astype` takes only its arrays."""
        plain = NumpyMethods.__array_function__, np.ndarray.__array_function__
        if any(kind.__array_function__ not in plain for kind in classes):
            return NotImplemented
        if function is np.astype:
            return self.astype(*arguments[1:], **options)
        if function not in _LEAVE_IT_IN_PLACE and function not in EXPLICIT_READS:
            note_transfer(f"numpy.{function.__name__} of a plain Array runs on the host")
        return getattr(function, "__wrapped__", function)(*arguments, **options)

    def __contains__(self, value: Any) -> bool:
        if isinstance(value, int | float | complex | np.number | np.ndarray | NumpyMethods):
            return bool((self == value).any())
        return value in np.asarray(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _dispatch().ufunc(ufunc, method, inputs, options)

    def _makes_a_new_array(self, other: Any) -> Any:
        """`x += y` is `x = x + y`, as in JAX."""
        return NotImplemented

    __iadd__ = __isub__ = __imul__ = __imatmul__ = __itruediv__ = _makes_a_new_array
    __ifloordiv__ = __imod__ = __ipow__ = __ilshift__ = __irshift__ = _makes_a_new_array
    __iand__ = __ior__ = __ixor__ = _makes_a_new_array

    sum = _reduction("sum", "dtype", "out", "keepdims")
    prod = _reduction("prod", "dtype", "out", "keepdims")
    mean = _reduction("mean", "dtype", "out", "keepdims")
    min = _reduction("min", "out", "keepdims")
    max = _reduction("max", "out", "keepdims")
    any = _reduction("any", "out", "keepdims")
    all = _reduction("all", "out", "keepdims")

    def astype(self, dtype: Any, *, copy: bool = True) -> Any:
        return _dispatch().astype(self, dtype)

    def transpose(self, *axes: Any) -> Any:
        return _dispatch().transpose(self, (axes[0] if len(axes) == 1 else axes) if axes else None)

    @property
    def T(self) -> Any:
        return self.transpose()

    @property
    def mT(self: Any) -> Any:
        if self.ndim < 2:
            raise InvalidArgumentError(f"mT needs two dimensions, but the array has {self.ndim}.")
        return self.transpose(*range(self.ndim - 2), self.ndim - 1, self.ndim - 2)

    @property
    def real(self) -> Any:
        return _dispatch().part(self, "real")

    @property
    def imag(self) -> Any:
        return _dispatch().part(self, "imag")

    def conj(self: Any) -> Any:
        return np.conjugate(self)

    def copy(self) -> Any:
        return copy.copy(self)

    reshape, ravel, flatten, squeeze = map(_on_host, ("reshape", "ravel", "flatten", "squeeze"))
    std, var, argmin, argmax = map(_on_host, ("std", "var", "argmin", "argmax"))
    cumsum, round, clip, dot = map(_on_host, ("cumsum", "round", "clip", "dot"))

    def __round__(self: Any, digits: int | None = None) -> Any:
        return round(self.item(), digits)

    def __iter__(self) -> Iterator[Any]:
        note_transfer("Iterating over a plain Array runs on the host")
        return iter(np.asarray(self))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise ArgumentTypeError(
            "An Array cannot be written to. Change np.array(x) and device_put that, or donate the "
            "array to a kernel."
        )
