"""Which dtypes buffers and kernels take, and how host values become arrays and scalars."""

import dataclasses
import numbers
from typing import Any

import numpy as np

from minirt.core.stores import with_stores_read
from minirt.errors import ArgumentTypeError, InvalidArgumentError

MAX_RANK = 32
KERNEL_DTYPES = tuple(
    np.dtype(code)
    for code in ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f4", "f8", "c8", "c16"]
)


class NotStorableError(ArgumentTypeError):
    """Devices cannot hold this value or dtype, though NumPy may."""


@dataclasses.dataclass(frozen=True)
class AbstractValue:
    """The dtype and rank of a dense array. Without dimensions it is a scalar."""

    dtype: np.dtype[Any]
    ndim: int
    writable: bool = False
    is_weak: bool = False
    """Whether it is a Python number, whose dtype gives way to that of a NumPy value."""


_CANONICAL = {dtype: dtype for dtype in (*KERNEL_DTYPES, np.dtype(np.float16))}
_SUPPORTED = "bool, 8- to 64-bit integers, float32, float64, complex64 or complex128"


def storage_dtype(dtype: Any, what: str) -> np.dtype[Any]:
    """`dtype` in this machine's byte order, if buffers can hold it."""
    try:
        dtype = np.dtype(dtype)
    except TypeError:
        raise ArgumentTypeError(f"{what} has {dtype!r} for a dtype. Use {_SUPPORTED}.") from None
    found = _CANONICAL.get(dtype if dtype.isnative else dtype.newbyteorder())
    if found is None and dtype.name != "bfloat16":  # `name` is slow
        raise NotStorableError(
            f"{what} has dtype {dtype}, which devices cannot hold. Convert it to {_SUPPORTED}, "
            "with astype."
        )
    return dtype if found is None else found


def is_storable(dtype: np.dtype[Any]) -> bool:
    """Whether buffers can hold it as it is."""
    return dtype in _CANONICAL or dtype.name == "bfloat16"


def check_kernel_dtype(dtype: np.dtype[Any], what: str) -> None:
    if dtype not in KERNEL_DTYPES:
        raise ArgumentTypeError(
            f"{what} has dtype {dtype}, which can be stored but not computed with: numba lacks it. "
            "Convert it with astype(np.float32)."
        )


def host_array(value: object, what: str) -> np.ndarray:
    """`value` as a plain array that devices can hold. It may share memory with `value`."""
    if type(value) is not np.ndarray:
        value = _converted(value, what)
    if value.ndim > MAX_RANK:
        raise InvalidArgumentError(
            f"{what} has {value.ndim} dimensions, and the limit is {MAX_RANK}."
        )
    return value.astype(storage_dtype(value.dtype, what), copy=False)


def _converted(value: Any, what: str) -> np.ndarray:
    if hasattr(value, "tocsr"):
        raise NotStorableError(
            f"{what} is a sparse matrix. Use minirt.sparse, or its toarray(). To a kernel, pass "
            "its data, indices and indptr as separate arrays."
        )
    if isinstance(value, int) and not -(2**63) <= value < 2**63:
        raise InvalidArgumentError(
            f"{what} does not fit in an int64. Pass a float, or an np.uint64 if that is wide "
            "enough."
        )
    value = with_stores_read(value)
    try:
        array = np.asanyarray(value)
    except ValueError as error:
        raise InvalidArgumentError(f"{what} is not an array: {error}") from None
    if any(hasattr(x, "mask") and np.ma.is_masked(x) for x in (value, array)):
        raise NotStorableError(
            f"{what} has masked entries, which devices lack. Use its filled(np.nan)."
        )
    if array.dtype.kind in "OSU" and array.ndim == 0 and not isinstance(value, np.ndarray):
        raise NotStorableError(
            f"{what} is a {type(value).__name__}, not an array or a number. {_advice_for(value)}"
        )
    return np.asarray(array)


def _advice_for(value: object) -> str:
    if isinstance(value, np.random.Generator | np.random.RandomState | np.random.BitGenerator):
        return "Pass a seed, and draw the numbers on the devices."
    if isinstance(value, numbers.Number):
        return "Convert it with float or int."
    if dataclasses.is_dataclass(value):
        return "Pass its fields, or a namedtuple of them."
    return "To give it to a kernel, bind it with functools.partial, or capture it."
