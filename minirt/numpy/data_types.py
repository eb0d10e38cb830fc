"""Questions about dtypes and shapes, and the array API's inspection namespace."""

from __future__ import annotations

import dataclasses
import importlib
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from minirt import tracing as tr
from minirt.arrays.array import Array
from minirt.client import local_devices
from minirt.compile import ir
from minirt.core.dtypes import KERNEL_DTYPES
from minirt.numpy.arguments import Axes, Operand, Place, some_axes
from minirt.numpy.conversion import asarray, convert
from minirt.numpy.dispatch import public, query
from minirt.sharding.current_mesh import get_mesh
from minirt.sharding.named_sharding import ArrayDevice, on_device
from minirt.sharding.partition_spec import PartitionSpec
from minirt.tracing import views

__all__ = [
    "__array_namespace_info__", "astype", "can_cast", "finfo", "iinfo", "iscomplexobj", "isdtype",
    "isrealobj", "issubdtype", "may_share_memory", "ndim", "result_type", "shape", "shares_memory",
    "size",
]  # fmt: skip


def _dtype_of(x: Operand | DTypeLike) -> np.dtype[Any]:
    return x.dtype if isinstance(x, Array | np.ndarray | np.generic) else np.dtype(x)


@public()
def astype(x: Operand, dtype: DTypeLike, /, *, copy: bool = True, device: Place = None) -> Array:
    """`x` converted to `dtype`, element by element. It keeps its sharding, unless `device` is
    given."""
    if not copy and isinstance(x, Array) and x.dtype == dtype and device is None:
        return x
    result = convert(x, np.dtype(dtype))
    return result if device is None else asarray(result, device=device)


@query
def can_cast(from_: Operand | DTypeLike, to: DTypeLike, /, casting: Any = "safe") -> bool:
    """Whether the rule `casting` allows a conversion from one dtype, or an array's, to `to`."""
    return np.can_cast(_dtype_of(from_), to, casting)


@query
def result_type(*arrays_and_dtypes: Operand | DTypeLike) -> np.dtype[Any]:
    """The dtype of arithmetic on these. Python numbers are weak, and bfloat16 promotes as float16
    does."""
    return tr.result_type(*arrays_and_dtypes)


@query
def isdtype(dtype: np.dtype[Any] | type, kind: Any) -> bool:
    """Whether `dtype` is of the array API's `kind`, or of one in a tuple. bfloat16 is real
    floating."""
    if not ir.is_bfloat16(np.dtype(dtype)):
        return np.isdtype(dtype, kind)
    kinds = kind if isinstance(kind, tuple) else (kind,)
    return any(
        np.isdtype(np.float16, k) if isinstance(k, str) else np.dtype(dtype) == k for k in kinds
    )


@query
def issubdtype(arg1: DTypeLike, arg2: DTypeLike) -> bool:
    """Whether `arg1` lies under `arg2` in NumPy's hierarchy of types, with bfloat16 as a float."""
    is_abstract = any(arg2 is kind for kind in (np.floating, np.inexact, np.number))
    is_bfloat16 = getattr(getattr(arg1, "type", arg1), "__name__", None) == "bfloat16"
    return (is_abstract and is_bfloat16) or np.issubdtype(arg1, arg2)


@dataclasses.dataclass(frozen=True)
class FloatInfo:
    """NumPy's `finfo`, with the Python numbers that the array API asks for."""

    dtype: np.dtype[Any]
    bits: int
    nmant: int
    nexp: int
    minexp: int
    maxexp: int
    precision: int
    eps: float
    epsneg: float
    max: float
    min: float
    resolution: float
    smallest_normal: float
    smallest_subnormal: float
    tiny: float


@query
def finfo(type: Operand | DTypeLike, /) -> FloatInfo:
    """The limits of a floating dtype, or of an array's. Unlike NumPy's, they are Python numbers."""
    dtype = _dtype_of(type)
    info = (importlib.import_module("ml_dtypes") if ir.is_bfloat16(dtype) else np).finfo(dtype)
    limits = (
        (int if field.type == "int" else float)(getattr(info, field.name))
        for field in dataclasses.fields(FloatInfo)[1:]
    )
    return FloatInfo(info.dtype, *limits)  # type: ignore[arg-type]


@query
def iinfo(type: Operand | DTypeLike, /) -> np.iinfo[Any]:
    """The limits of an integer dtype, or of an array's."""
    return np.iinfo(_dtype_of(type))


@query
def shape(a: Operand) -> tuple[int, ...]:
    """The lengths of the whole array, however it is sharded."""
    return a.shape if isinstance(a, Array) else np.shape(a)


@query
def ndim(a: Operand) -> int:
    """The number of axes."""
    return a.ndim if isinstance(a, Array) else np.ndim(a)


@query
def size(a: Operand, axis: Axes = None) -> int:
    """The number of elements in the whole array, or along `axis`."""
    return math.prod(shape(a)[dim] for dim in some_axes(axis, ndim(a)))


@query
def iscomplexobj(x: Operand) -> bool:
    """Whether the dtype is complex, whatever the values are."""
    return x.dtype.kind == "c" if isinstance(x, Array) else np.iscomplexobj(x)


@query
def isrealobj(x: Operand) -> bool:
    """Whether the dtype is not complex."""
    return not iscomplexobj(x)


@query
def shares_memory(a: Operand, b: Operand, /, max_work: Any = -1) -> bool:
    """Whether they have an element in common, so that writing to one changes the other."""
    return views.shares_memory(a, b, lambda x, y: np.shares_memory(x, y, max_work))


@query
def may_share_memory(a: Operand, b: Operand, /, max_work: Any = 0) -> bool:
    """Whether they are views of one base, and the spans of their elements overlap."""
    return views.shares_memory(a, b, lambda x, y: np.may_share_memory(x, y, max_work))


class __array_namespace_info__:
    """The array API's questions about capabilities, devices and dtypes."""

    __module__ = "minirt.numpy"

    def capabilities(self) -> dict[str, bool | int]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": 32}

    def default_device(self) -> Place:
        mesh = get_mesh() or on_device(local_devices()[0]).mesh
        return ArrayDevice(mesh, PartitionSpec())

    def devices(self) -> list[Place]:
        """The default place, and each local device. Any other sharding is a place too."""
        alone = (ArrayDevice(on_device(device).mesh, PartitionSpec()) for device in local_devices())
        return list(dict.fromkeys([self.default_device(), *alone]))

    def default_dtypes(self, *, device: Place = None) -> dict[str, np.dtype[Any]]:
        return {
            "real floating": np.dtype(np.float64),
            "complex floating": np.dtype(np.complex128),
            "integral": np.dtype(np.int64),
            "indexing": np.dtype(np.int64),
        }

    def dtypes(self, *, device: Place = None, kind: Any = None) -> dict[str, np.dtype[Any]]:
        """The standard's dtypes are those that kernels have."""
        return {t.name: t for t in KERNEL_DTYPES if kind is None or np.isdtype(t, kind)}
