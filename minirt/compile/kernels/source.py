"""A kernel before and after compilation."""

import dataclasses
import functools
import hashlib
import inspect
from types import FunctionType
from typing import Any, Self

from numba import types
from numba.core import config
from numba.core.registry import CPUDispatcher

from minirt.compile.kernels.options import check_options
from minirt.core.config import interprets_kernels
from minirt.core.python_code import Wrapper, package_of
from minirt.core.tree_util import Tree
from minirt.errors import ArgumentTypeError
from minirt.native.loader.object_code import ObjectCode


@dataclasses.dataclass(frozen=True)
class KernelSource:
    """A Python function, the values that `functools.partial` bound to it, and numba's options."""

    function: FunctionType
    bound: tuple[object, ...]
    keywords: dict[str, object]
    options: dict[str, object]
    locals: dict[str, types.Type]
    is_interpreted: bool

    @classmethod
    def of(cls, kernel: Any, options: dict[str, Any]) -> Self:
        check_options(options)
        bound: tuple[object, ...] = ()
        keywords: dict[str, object] = {}
        while True:
            if isinstance(kernel, functools.partial):
                bound, keywords = (*kernel.args, *bound), kernel.keywords | keywords
                kernel = kernel.func
            elif isinstance(kernel, Wrapper):
                kernel, own = kernel.as_helper()
                options = {**own, **options}
            else:
                break
        if isinstance(kernel, CPUDispatcher):
            options = {"locals": kernel.locals, **kernel.targetoptions, **options}
            kernel = kernel.py_func
        if not inspect.isfunction(kernel):
            raise ArgumentTypeError(
                f"A kernel is a plain function or an @njit function, but got {kernel!r}. "
                "Wrap it in a def or a lambda."
            )
        options = dict(options)
        is_asked_for = interprets_kernels() and package_of(kernel) != "minirt"
        is_interpreted = options.pop("interpret", False) or is_asked_for or config.DISABLE_JIT
        declared = options.pop("locals", {})
        return cls(kernel, bound, keywords, options, declared, bool(is_interpreted))

    @property
    def follows_numpy(self) -> bool:
        return self.options.get("semantics") != "numba"

    @property
    def checks_bounds(self) -> bool:
        return self.options.get("boundscheck") in (None, True)

    @property
    def name(self) -> str:
        return self.function.__name__

    @property
    def identity(self) -> str:
        """A hash of the function's own text. What it captures may differ between processes."""
        code = self.function.__code__
        numbers = [each for each in code.co_consts if isinstance(each, int | float | complex | str)]
        return hashlib.sha256(repr((code.co_code, code.co_names, numbers)).encode()).hexdigest()


@dataclasses.dataclass(frozen=True)
class KernelCode:
    code: ObjectCode
    results: Tree
    """Nested tuples of `AbstractValue`s."""
    group_keys: tuple[str, ...]
    identity: str
    pinned: list[object] | None = None
    """If the code holds addresses of this process, the objects there. It cannot be saved then."""
