"""Tell a kernel from a driver: a Python function that launches kernels over a mesh.

JAX programs put `jit` around both, and numba can compile only the first.
"""

import contextlib
import functools
import inspect

from minirt.core.python_code import is_library, names_in
from minirt.transforms.transformed import Transformed


def reaches(function: object, targets: tuple[object, ...], kinds: tuple[type, ...]) -> bool:
    """Whether `function` or its helpers name one of `targets`, or an instance of `kinds`."""
    pending, seen = [function], {}
    while pending:
        value = pending.pop()
        if isinstance(value, kinds) or any(value is target for target in targets):
            return True
        if id(value) not in seen:
            seen[id(value)] = value
            pending += _named_by(value)
    return False


def _named_by(value: object) -> list[object]:
    if isinstance(value, functools.partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, Transformed):
        return [value.function]
    if not inspect.isfunction(value) or is_library(value):
        return []
    names = set(names_in(value.__code__))
    found = [value.__globals__[name] for name in names if name in value.__globals__]
    for cell in value.__closure__ or ():
        with contextlib.suppress(ValueError):  # it is still empty
            found.append(cell.cell_contents)
    modules = [vars(module) for module in found if inspect.ismodule(module)]
    return found + [module[name] for module in modules for name in names if name in module]
