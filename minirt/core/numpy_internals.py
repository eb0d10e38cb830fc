"""Every use of NumPy's private parts. Importing this checks that they are still as expected.

Compiled code borrows NumPy's inner loops and sorts, which need no GIL. NumPy has no public way to
reach them.
"""

import contextvars
import ctypes
import inspect
import pkgutil
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minirt.core.collector import for_ever

LINALG_LOOPS = "numpy.linalg._umath_linalg"
FFT_LOOPS = "numpy.fft._pocketfft_umath"
UFUNCS = "numpy._core.umath"
"""Where the ufuncs are that `numpy` itself wraps, such as `clip`."""
NO_VALUE = getattr(np, "_NoValue", None)
"""The default of a parameter for which None would mean something."""

_C_API = "numpy._core._multiarray_umath._ARRAY_API"
_UFUNC_API = "numpy._core._multiarray_umath._UFUNC_API"
_GET_ABI_VERSION, _GET_ARRAY_FUNCTIONS = 0, 365
"""The places of `PyArray_GetNDArrayCVersion` and `_PyDataType_GetArrFuncs` in the C API."""
C_FUNCTIONS = {
    "PyArray_Scalar": (60, _C_API),
    "PyArray_Pack": (65, _C_API),
    "PyArray_NewFromDescr": (94, _C_API),
    "PyArray_View": (137, _C_API),
    "PyUFunc_getfperr": (28, _UFUNC_API),
    "PyUFunc_GiveFloatingpointErrors": (46, _UFUNC_API),
}
"""The arguments of `c_api` for those that the shortcuts call."""
_ABI_VERSION = 0x02000000
_SORTS = {"quick": 33, "stable": 35}
"""The places of the sorts in a `PyArray_ArrFuncs`."""
_ERROR_STATE = f"{UFUNCS}._extobj_contextvar"
_CALL_INFO = b"numpy_1.24_ufunc_call_info"
_LOOP_SIGNATURES = {
    LINALG_LOOPS: {
        "solve": "(m,m),(m,n)->(m,n)",
        "eigh_lo": "(m,m)->(m),(m,m)",
        "qr_r_raw": "(m,n)->(p)",
        "svd_s": "(m,n)->(m,p),(p),(p,n)",
    },
    FFT_LOOPS: {"fft": "(n),()->(m)", "rfft_n_even": "(n),()->(m)", "irfft": "(m),()->(n)"},
}

_HEADER, _word_at = object.__basicsize__, ctypes.c_ssize_t.from_address

_Table = ctypes.POINTER(ctypes.c_void_p)
capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_content = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _CallInfo(ctypes.Structure):
    """What the capsule `_CALL_INFO` points to."""

    _fields_ = (
        ("loop", ctypes.c_void_p),
        ("context", ctypes.c_void_p),
        ("auxdata", ctypes.c_void_p),
        ("needs_python", ctypes.c_bool),
    )


def capsule_pointer(capsule: object) -> int:
    return int(_capsule_content(capsule, capsule_name(capsule)))


def _loop_capsule(ufunc: np.ufunc, dtypes: Sequence[np.dtype]) -> object:
    resolve, fill = (
        getattr(ufunc, name) for name in ("_resolve_dtypes_and_context", "_get_strided_loop")
    )
    _, capsule = resolve(tuple(dtypes), signature=tuple(dtypes))
    fill(capsule)
    return capsule


def inner_loop(ufunc: np.ufunc, dtypes: Sequence[np.dtype]) -> int | None:
    """The address of three words that stay valid: the loop for exactly these dtypes, its context
    and its data. None if the loop needs Python. Raises `TypeError` if there is no such loop."""
    capsule = _loop_capsule(ufunc, dtypes)
    address = capsule_pointer(capsule)
    if _CallInfo.from_address(address).needs_python:
        return None
    for_ever(capsule)
    return address


def c_api(place: int, table: str = "") -> int:
    return int(ctypes.cast(capsule_pointer(pkgutil.resolve_name(table or _C_API)), _Table)[place])


def sort_function(dtype: np.dtype, kind: str) -> int:
    """The address of `int sort(void *data, npy_intp count, void *unused)`, "quick" or "stable"."""
    functions = ctypes.PYFUNCTYPE(_Table, ctypes.py_object)(c_api(_GET_ARRAY_FUNCTIONS))
    return int(functions(dtype)[_SORTS[kind]] or 0)


def address_of(array: np.ndarray) -> int:
    """Of its first element. It is the first field of the object, and `ctypes.data` is slow."""
    return _word_at(id(array) + _HEADER).value


def dispatches(function: object) -> bool:
    """Whether `function` is one of NumPy's that `__array_function__` can override."""
    return hasattr(function, "_implementation")


def undispatched(function: Callable[..., Any]) -> Callable[..., Any]:
    """What NumPy's `function` calls once it has found that no argument overrides it."""
    return getattr(function, "_implementation", function)


def _first_difference() -> str | None:
    """No table is read by position until the version of its layout is known."""
    if (abi := ctypes.PYFUNCTYPE(ctypes.c_uint)(c_api(_GET_ABI_VERSION))()) != _ABI_VERSION:
        return f"its binary interface has the version {abi:#x}"
    double = np.dtype(np.float64)
    if not all(sort_function(double, kind) for kind in _SORTS):
        return "its dtypes have no sorts"
    if (name := capsule_name(_loop_capsule(np.add, [double] * 3))) != _CALL_INFO:
        return f"it describes a ufunc's loop as {name!r}"
    if inspect.signature(np.sum).parameters["initial"].default is not NO_VALUE:
        return "it has no `_NoValue`"
    if not dispatches(np.sum):
        return "its functions have no `_implementation`"
    if address_of(probe := np.empty(2)) != probe.ctypes.data:
        return "its arrays have other fields"
    pkgutil.resolve_name(f"{UFUNCS}.clip")
    pkgutil.resolve_name(_ERROR_STATE).get()
    for module, signatures in _LOOP_SIGNATURES.items():
        for loop, expected in signatures.items():
            if (found := pkgutil.resolve_name(f"{module}.{loop}").signature) != expected:
                return f"{module}.{loop} has the signature {found}"
    return None


def check() -> None:
    """Raise `ImportError` if this NumPy's private parts are not those that minirt knows."""
    try:
        difference = _first_difference()
    except (AttributeError, ImportError, KeyError, TypeError, ValueError) as error:
        difference = str(error)
    if difference:
        raise ImportError(
            f"minirt calls NumPy's compiled loops directly, and cannot use NumPy {np.__version__}: "
            f"{difference}. Install a version that it is tested with: pip install 'numpy<2.6'."
        )


check()

error_state: contextvars.ContextVar[object] = pkgutil.resolve_name(_ERROR_STATE)
"""It holds another object for each `np.errstate`, and is far quicker to read than `np.geterr`."""
