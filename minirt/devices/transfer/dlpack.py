"""DLPack in and out. NumPy does the work; it lacks bfloat16, which passes through it as uint16."""

import ctypes
from typing import Any

import numpy as np

from minirt.core.numpy_internals import capsule_name, capsule_pointer
from minirt.devices.execution.handles import array_at
from minirt.errors import ArgumentTypeError, InvalidArgumentError

DLPACK_CPU = (1, 0)

_UNSIGNED, _BFLOAT = 1, 4


class _Tensor(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("type_code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
    )


# Where the DLTensor lies behind each kind of capsule.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}


def _tensor_in(capsule: Any) -> _Tensor | None:
    name = capsule_name(capsule)
    if name not in _TENSOR_OFFSETS:
        return None
    return _Tensor.from_address(capsule_pointer(capsule) + _TENSOR_OFFSETS[name])


def export_dlpack(view: np.ndarray, options: dict[str, Any]) -> Any:
    """A capsule on a read-only view, without a copy.

    Before DLPack 1.0 a capsule cannot say that it is read-only, and NumPy refuses to make one. JAX
    asks for that kind, so it gets the memory all the same, as it would from an array of its own.
    """
    if (options.get("max_version") or (0, 0))[0] < 1:
        strides = None if view.flags.c_contiguous else view.strides
        view = array_at(view.ctypes.data, view.shape, view.dtype, view, True, strides)
    if view.dtype.name != "bfloat16":
        return view.__dlpack__(**options)
    capsule = view.view(np.uint16).__dlpack__(**options)
    tensor = _tensor_in(capsule)
    assert tensor is not None
    tensor.type_code = _BFLOAT
    return capsule


class _Producer:
    """Shows NumPy another producer's capsule, with bfloat16 relabelled."""

    def __init__(self, original: Any) -> None:
        self._original = original
        self.is_bfloat16 = False

    def __dlpack__(self, **options: Any) -> Any:
        capsule = self._original.__dlpack__(**options)
        tensor = _tensor_in(capsule)
        if tensor is not None and (tensor.type_code, tensor.bits) == (_BFLOAT, 16):
            tensor.type_code, self.is_bfloat16 = _UNSIGNED, True
        return capsule


def import_dlpack(x: Any) -> np.ndarray:
    """A NumPy view of the memory of `x`, which it keeps alive."""
    if not hasattr(x, "__dlpack__"):
        raise ArgumentTypeError(
            f"x is a {type(x).__name__}, which has no __dlpack__ method. Pass an array."
        )
    producer: Any = _Producer(x)
    try:
        view = np.from_dlpack(producer)
    except BufferError as error:
        raise InvalidArgumentError(
            f"x cannot be read through DLPack: {error} Pass an array in CPU memory."
        ) from error
    if not producer.is_bfloat16:
        return view
    import ml_dtypes  # slow to import, and only bfloat16 needs it

    return view.view(ml_dtypes.bfloat16)
