"""What can be read off a Python function: whose code it is, and what it captures."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CellType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

VERSIONED_PACKAGES = frozenset(
    {"minirt", "numba", "llvmlite", "numpy", "builtins", "math", "cmath", "random"}
    | {"operator", "_operator", "heapq", "_heapq", "functools", "itertools", "dataclasses"}
)
"""The libraries that compiled code can use, and whose versions are in every cache key."""

LIBRARY_PACKAGES = (VERSIONED_PACKAGES | {"scipy", *sys.stdlib_module_names}) - {"__main__"}
"""Code from any other package counts as the user's."""

_NOT_USERS = frozenset({"minirt", "numpy", "contextlib", "copy"})


def package_of(value: object) -> str:
    """Where a function, class or module was written. `functools.wraps` cannot change that."""
    if inspect.isfunction(value):
        module = value.__globals__.get("__name__")
    else:
        module = getattr(value, "__name__" if inspect.ismodule(value) else "__module__", None)
    return (module or "").partition(".")[0]


def is_library(value: object) -> bool:
    return package_of(value) in LIBRARY_PACKAGES


def is_installed(path: str) -> bool:
    """Whether this file is part of a package that an installer put in place."""
    return "site-packages" in path or "dist-packages" in path


def numpys_own(value: object) -> object:
    """NumPy's namesake of `minirt.numpy`, or of a module or function in it. Else `value` itself."""
    is_module = inspect.ismodule(value)
    home = getattr(value, "__name__" if is_module else "__module__", None)
    if not isinstance(home, str) or home.split(".")[:2] != ["minirt", "numpy"]:
        return value
    module = sys.modules.get(home.removeprefix("minirt."))
    return module or value if is_module else getattr(module, getattr(value, "__name__", ""), value)


def names_in(code: CodeType) -> Iterator[str]:
    """The globals and attributes that the code, or code inside it, uses."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from names_in(constant)


def with_captures(
    function: FunctionType,
    replace: Callable[[Any], Any],
    copies: dict[FunctionType, FunctionType],
) -> FunctionType:
    """A copy of `function` that sees `replace(value)` for each global, cell and default value.

    The copy is put in `copies` before `replace` is called, so that recursion can find it there.
    """
    cells = tuple(CellType() for _ in function.__closure__ or ())
    scope = dict(function.__globals__)
    copy = copies[function] = FunctionType(function.__code__, scope, function.__name__, None, cells)
    scope |= {name: replace(scope[name]) for name in {*names_in(function.__code__)} & {*scope}}
    copy.__defaults__ = tuple(map(replace, function.__defaults__ or ())) or None
    keyword_defaults = (function.__kwdefaults__ or {}).items()
    copy.__kwdefaults__ = {name: replace(value) for name, value in keyword_defaults} or None
    for cell, original in zip(cells, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is still empty
            cell.cell_contents = replace(original.cell_contents)
    return copy


class ModuleView(ModuleType):
    """A module whose attributes are replaced as they are read, as `with_captures` needs."""

    def __init__(self, module: ModuleType, replace: Callable[[object], object]) -> None:
        super().__init__(module.__name__)
        self.__module, self.__replace = module, replace

    def __getattr__(self, name: str) -> object:
        return self.__replace(getattr(self.__module, name))


class Wrapper:
    """What `jit` or `kernel` returns. Within a kernel, it is a helper like any other."""

    def as_helper(self) -> tuple[Callable[..., object], Mapping[str, object]]:
        """The Python function, and its compile options."""
        raise NotImplementedError


def is_device_array(value: object) -> bool:
    """For the layers below the one that defines `Array`."""
    return package_of(type(value)) == "minirt" and hasattr(value, "block_until_ready")


def users_frame() -> FrameType:
    """The innermost frame that is neither minirt's nor NumPy's."""
    return sys._getframe(users_stack_level() - 1)


def users_location() -> str:
    """The `file:line` of `users_frame`."""
    frame = users_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}"


def users_stack_level() -> int:
    """The caller's `stacklevel` of `users_frame`."""
    frame, level = sys._getframe(1), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in _NOT_USERS:
        frame, level = frame.f_back, level + 1
    return level
