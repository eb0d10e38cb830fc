"""The rest of NumPy's names, with its submodules. Their work is done by NumPy itself."""

import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import numpy as np

from minirt.numpy import small_work
from minirt.numpy.dispatch import in_numpy

_PACKAGE = "minirt."
_INDEX_TRICKS = np.mgrid, np.ogrid, np.r_, np.c_


def lend(ours: dict[str, Any], theirs: ModuleType) -> None:
    """Give the module whose globals are `ours` each name that `theirs` has and it lacks.

    The modules that it imported stop being its attributes, unless NumPy has them too.
    """
    module = ours["__name__"]
    for name, value in list(ours.items()):
        if isinstance(value, ModuleType) and name[0] != "_" and name not in dir(theirs):
            del ours[name]

    def find(name: str) -> Any:
        if name == "bfloat16" and theirs is np:  # It is slow to import.
            return importlib.import_module("ml_dtypes").bfloat16
        is_special = name.startswith("__") and name not in ("__version__", "__config__")
        if is_special or not hasattr(theirs, name):
            try:
                getattr(theirs, name)
            except AttributeError as error:  # NumPy says what replaces a name that it dropped.
                raise AttributeError(*error.args, name=name, obj=sys.modules[module]) from None
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return ours.setdefault(name, _borrowed(getattr(theirs, name), theirs, name))

    public = getattr(theirs, "__all__", None) or [n for n in dir(theirs) if not n.startswith("_")]
    ours["__all__"] = sorted({*(name for name in ours if name[0] != "_"), *public})
    ours["__getattr__"], ours["__dir__"] = find, lambda: sorted({*ours, *ours["__all__"]})


def _borrowed(value: Any, home: ModuleType, name: str) -> Any:
    if isinstance(value, ModuleType):
        is_numpys = value.__name__.startswith("numpy.")
        return importlib.import_module(_PACKAGE + value.__name__) if is_numpys else value
    if any(value is trick for trick in _INDEX_TRICKS):
        return _IndexTrick(name)
    if not (inspect.isroutine(value) or isinstance(value, type(np.sum))):
        return value
    full_name = f"{home.__name__}.{name}"

    @functools.wraps(value, updated=())
    def in_host(*arguments: Any, **options: Any) -> Any:
        return in_numpy(full_name, value, arguments, options)

    function = small_work.of_borrowed(in_host, value)
    function.__module__ = _PACKAGE + home.__name__
    function.__name__ = function.__qualname__ = name
    return function


class _IndexTrick:
    """NumPy's `mgrid`, `ogrid`, `r_` or `c_`, which makes arrays of what stands in its brackets."""

    def __init__(self, name: str) -> None:
        self._name, self.__module__ = name, "minirt.numpy"

    def __getitem__(self, key: Any) -> Any:
        return in_numpy(f"numpy.{self._name}", getattr(np, self._name).__getitem__, (key,), {})

    def __reduce__(self) -> str:
        return self._name


class vectorize(np.vectorize):
    """A function of arrays that calls `pyfunc` on each element. It runs in NumPy, and so in
    Python: `minirt.kernel` compiles such a loop."""

    __module__ = "minirt.numpy"  # type: ignore[assignment]

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return in_numpy("numpy.vectorize", super().__call__, arguments, options)


class _Submodules:
    """Imports `minirt.numpy.X` for each `numpy.X` that has no file here."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: object = None
    ) -> ModuleSpec | None:
        if not name.startswith(_PACKAGE + "numpy."):
            return None
        theirs = importlib.util.find_spec(name.removeprefix(_PACKAGE))
        is_package = theirs is not None and theirs.submodule_search_locations is not None
        return theirs and ModuleSpec(name, self, is_package=is_package)  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        theirs = importlib.import_module(module.__name__.removeprefix(_PACKAGE))
        module.__doc__ = f"`{theirs.__name__}`, which takes and gives minirt's arrays."
        lend(vars(module), theirs)


sys.meta_path.append(_Submodules())
