"""Which library values an `@overload` or `@intrinsic` may use if its kernel is to be cached.

Such a function is ordinary Python that runs while numba compiles. What it returns is known from its
code and its captured values only if it reads nothing else: no file, clock, setting or address.
"""

from collections.abc import Collection, Iterable
from types import ModuleType

import numpy as np

from minirt.compile.kernels.runtime_calls.registry import RUNTIME_FUNCTIONS
from minirt.core import numpy_internals
from minirt.core.python_code import package_of
from minirt.core.tree_util import tree_map

_PURE_PACKAGES = {"math", "cmath", "operator", "_operator", "itertools", "functools", "heapq"}
_IMPURE_MODULES = ("numpy.random", "numpy.lib", "numba.core.config", "llvmlite.binding")
_IMPURE_NAMES = {
    *("open", "input", "eval", "exec", "globals", "vars", "id", "hash", "getattr", "attrgetter"),
    *("__import__", "datetime64", "memmap", "save", "savez", "savetxt", "savez_compressed"),
    *("get_num_threads", "get_thread_id", "threading_layer", "get_parallel_chunksize"),
}
# Methods of any object: these give addresses, or code that numba compiled earlier.
_IMPURE_ATTRIBUTES = {"ctypes", "compile_internal", "compile_subroutine"}
_NUMPY_CREATION = {
    *("array", "asarray", "ascontiguousarray", "arange", "empty", "zeros", "ones", "full", "eye"),
    *("identity", "promote_types", "issubdtype", "isscalar"),
}


def _is_pure(value: object) -> bool:
    if isinstance(value, ModuleType):
        is_known = package_of(value) in {*_PURE_PACKAGES, "numpy", "numba", "llvmlite", "minirt"}
        return is_known and not value.__name__.startswith(_IMPURE_MODULES)
    if not callable(value) or isinstance(value, np.ufunc):
        return True
    name, package = getattr(value, "__name__", ""), package_of(value)
    if name in _IMPURE_NAMES or str(getattr(value, "__module__", "")).startswith(_IMPURE_MODULES):
        return False
    if package == "numpy":
        takes_arrays = numpy_internals.dispatches(value)
        return takes_arrays or isinstance(value, type) or name in _NUMPY_CREATION
    if package == "minirt":
        return value in RUNTIME_FUNCTIONS or value is tree_map
    return package in {*_PURE_PACKAGES, "builtins", "numba", "llvmlite"}


def are_pure(values: Iterable[object], attributes: Collection[str]) -> bool:
    """For library functions and modules, and all that these attribute names reach from them."""
    for name in attributes:
        if name in _IMPURE_ATTRIBUTES or (name.startswith("__") and name != "__name__"):
            return False
    pending, seen = list(values), set()
    while pending:
        value = pending.pop()
        if not _is_pure(value):
            return False
        if isinstance(value, ModuleType) and value not in seen:
            seen.add(value)
            names = {*dir(value)} & {*attributes}
            pending += [getattr(value, name) for name in names]
    return True
