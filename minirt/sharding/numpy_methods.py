"""The part of `Array` that is NumPy's interface."""

import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from minirt.errors import ArgumentTypeError


@functools.cache
def _dispatch() -> Any:
    from minirt.sharding.operations import dispatch  # it launches kernels, which make Arrays

    return dispatch


def _reduction(name: str, *parameters: str) -> Any:
    def method(self: Any, axis: Any = None, *rest: Any, **options: Any) -> Any:
        given = dict(zip(parameters[: len(rest)], rest, strict=True))
        return _dispatch().reduce(self, name, {"axis": axis} | given | options)

    method.__name__, method.__doc__ = name, f"As `numpy.ndarray.{name}`, on the devices."
    return method


class NumpyMethods(NDArrayOperatorsMixin):
    __slots__ = ()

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

    def reshape(self, *shape: Any, **options: Any) -> np.ndarray:
        """On the host, as are `ravel` and iteration."""
        return np.asarray(self).reshape(*shape, **options)

    def ravel(self) -> np.ndarray:
        return np.asarray(self).ravel()

    def __iter__(self) -> Iterator[Any]:
        return iter(np.asarray(self))

    def __setitem__(self, key: Any, value: Any) -> None:
        raise ArgumentTypeError(
            "An Array cannot be written to. Change np.array(x) and device_put that, or donate the "
            "array to a kernel."
        )
