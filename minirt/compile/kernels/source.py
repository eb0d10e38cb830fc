"""A kernel before and after compilation."""

import dataclasses
import hashlib
from types import FunctionType
from typing import Any

from minirt.core.tree_util import Tree
from minirt.native.loader.object_code import ObjectCode


@dataclasses.dataclass(frozen=True)
class KernelSource:
    """A Python function, the values that `functools.partial` bound to it, and numba's options."""

    function: FunctionType
    bound: tuple[object, ...]
    keywords: dict[str, object]
    options: dict[str, object]
    locals: dict[str, Any]
    is_interpreted: bool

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
    environments: dict[str, bytes]
    """numba's environment globals, each with the pickled constants that it must point to."""
    array_helpers: dict[str, Any]
    """By symbol: the array compiler's code for the functions that it calls. It is a bare
    `ObjectCode` if it needs nothing but the runtime, and so loads without that compiler."""
    pinned: list[object] | None = None
    """If the code holds addresses of this process, the objects there. It cannot be saved then."""
