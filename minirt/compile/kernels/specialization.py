"""Every helper is compiled again for each kernel that calls it, as a *specialisation*.

So a kernel sees what its helpers capture as it is now, never as numba once froze it. Bounds checks
and read-only blocks reach any depth, and `prange` is `range`: the devices are the parallelism, and
a thread pool under each of them would oversubscribe the cores or abort.
"""

import contextlib
import functools
import inspect
from collections.abc import Mapping
from types import FunctionType, ModuleType
from typing import Any

import numpy as np
from numba import types
from numba.core.compiler import CompileResult
from numba.core.registry import CPUDispatcher

from minirt.compile.kernels import extensions, numba_internals
from minirt.compile.kernels.cache import overload_index
from minirt.compile.kernels.containers.partials import CapturedPartial
from minirt.compile.kernels.helper import Helper
from minirt.compile.kernels.inference.context import KernelTyping
from minirt.compile.kernels.inference.numpy_context import NumpyTyping
from minirt.compile.kernels.library.emitted import RULES
from minirt.compile.kernels.pipeline import Attempt
from minirt.core.python_code import (
    ModuleView,
    Wrapper,
    is_device_array,
    is_library,
    numpys_own,
    package_of,
)
from minirt.core.tree_nodes import (
    ListNode,
    dataclass_node,
    dict_class,
    is_dataclass_instance,
    node_class,
)
from minirt.core.tree_util import rebuild

# numba unrolls tuples, so a longer captured list compiles far faster as an array.
_LONGEST_TUPLE = 64


def is_plain_helper(value: object) -> bool:
    """Whether `value` is a Python function that numba does not know."""
    if not inspect.isfunction(value) or (is_library(value) and package_of(value) != "minirt"):
        return False
    return not numba_internals.is_known_to_numba(value)


class Specializations:
    """What one attempt at a kernel puts in place of the values that its code captures."""

    def __init__(self, attempt: Attempt, checks_bounds: bool, follows_numpy: bool) -> None:
        self.attempt = attempt
        self.typing = (NumpyTyping if follows_numpy else KernelTyping)(self.replace)
        self.for_numba = Specializations(attempt, checks_bounds, False) if follows_numpy else self
        """For code that has numba's semantics in any kernel, as it has in interpret mode."""
        self._checks_bounds = checks_bounds
        self.helpers: list[Helper] = self.for_numba.helpers if follows_numpy else []
        self.replacements: dict[int, tuple[object, object]] = {}
        self.extensions: extensions.Copier = (
            self.for_numba.extensions
            if follows_numpy
            else extensions.Copier(attempt, self.replace, self.helper, checks_bounds)
        )

    def replace(self, value: object) -> object:
        if id(value) not in self.replacements:
            replacement = self._replacement(value)
            self._remember(value, replacement)
        return self.replacements[id(value)][1]

    def _remember(self, value: object, replacement: object) -> None:
        for each in (value, replacement):
            self.replacements[id(each)] = each, replacement

    def _replacement(self, value: Any) -> object:
        value = numpys_own(value)
        if inspect.isfunction(value) and value.__module__ == "minirt.random":
            from minirt.compile.kernels.library.random import BY_NAME  # slow to import

            if value.__name__ in BY_NAME:
                RULES[value] = [BY_NAME[value.__name__]]
        if isinstance(value, Helper) or (inspect.isfunction(value) and value in RULES):
            return value
        if isinstance(value, Wrapper):
            function, own = value.as_helper()
            return (
                self.helper(function, own)
                if inspect.isfunction(function)
                else self.replace(function)
            )
        if isinstance(value, functools.partial):
            return CapturedPartial(value)
        if is_device_array(value):
            return _snapshot(np.asarray(value))
        if isinstance(value, CPUDispatcher):
            return self._of_dispatcher(value)
        if is_plain_helper(value):
            return (self.for_numba if package_of(value) == "minirt" else self).helper(value, {})
        if (options := overload_index.jitable_options(value)) is not None:
            return self.helper(value, options)
        if isinstance(value, ModuleType):
            return value if is_library(value) else ModuleView(value, self.replace)
        if isinstance(value, np.ndarray) and not np.ma.isMaskedArray(value):
            return _snapshot(value)
        if type(value) is list:
            return self._of_list(value)
        if type(value) is dict and all(isinstance(key, str | int) for key in value):
            return dict_class(value)._make(map(self.replace, value.values()))
        if is_dataclass_instance(value):
            return self.replace(dataclass_node(value))
        if isinstance(value, tuple):
            return rebuild(value, map(self.replace, value))
        return self.extensions.copy_of(value)

    def _of_list(self, items: list[object]) -> object:
        if len(items) > _LONGEST_TUPLE:
            with contextlib.suppress(ValueError):  # ragged
                table = np.array(items)
                if table.dtype.kind in "biufc":
                    return table
        return node_class(ListNode, len(items))._make(map(self.replace, items))

    def helper(
        self,
        function: FunctionType,
        options: Mapping[str, object],
        declared_locals: Mapping[str, types.Type] | None = None,
    ) -> Helper:
        kinds = {name: self.extensions.type_of(k) for name, k in (declared_locals or {}).items()}
        if options.get("boundscheck") is None:  # minirt's own functions check what they are given
            is_checked = self._checks_bounds and package_of(function) != "minirt"
            options = {**options, "boundscheck": is_checked}
        self.helpers.append(Helper(function, options, kinds, self))
        return self.helpers[-1]

    def _of_dispatcher(self, original: CPUDispatcher) -> Helper:
        helper = self.helper(original.py_func, original.targetoptions, original.locals)
        self.attempt.may_retry |= bool(original.overloads)
        if not numba_internals.can_compile(original):
            self._remember(original, helper)  # it may call itself
            for declared in original.nopython_signatures:
                result, *kinds = map(
                    self.extensions.type_of, (declared.return_type, *declared.args)
                )
                helper.compile(result(*kinds))
            helper.disable_compile()
        elif original.overloads and self.attempt.is_cautious:
            # numba can choose among functions at run time only once they have signatures.
            self._remember(original, helper)
            for declared in original.nopython_signatures:
                helper.compile(declared.args)
        return helper

    def compiled(self) -> list[CompileResult]:
        return [result for helper in self.helpers for result in helper.overloads.values()]

    def addressed(self) -> list[object]:
        """What compiled code may hold the addresses of."""
        kept = list(
            {
                id(new): new
                for _, new in (*self.replacements.values(), *self.for_numba.replacements.values())
            }.values()
        )
        if self.attempt.is_cautious:
            return [*kept, *self.helpers]
        return [each for each in kept if not isinstance(each, Helper | ModuleView | tuple)]

    def close(self) -> None:
        if not self.attempt.is_cautious:
            for helper in self.helpers:
                helper.forget()
            self.replacements.clear()
            self.for_numba.replacements.clear()


def _snapshot(array: np.ndarray) -> np.ndarray:
    """numba reads an array that is large or strided through its address, at each run."""
    frozen = np.array(array, array.dtype.newbyteorder("="), order="A")
    frozen.flags.writeable = array.flags.writeable
    return frozen
