"""The options of a kernel, which `shard_map`, `pmap`, `jit` and `client.compile` all check here."""

import difflib
import functools
import inspect
from collections.abc import Mapping
from typing import Any

from numba.core import compiler, config
from numba.core.registry import CPUDispatcher, cpu_target

from minirt.compile.kernels.source import KernelSource
from minirt.core.config import interprets_kernels
from minirt.core.python_code import Wrapper, package_of
from minirt.errors import ArgumentTypeError, CompileError

_OWN = ("interpret", "semantics", "cache", "locals", "boundscheck")
_NUMBA = (
    *("fastmath", "error_model", "debug", "inline", "forceinline", "no_rewrites"),
    *("looplift", "no_cpython_wrapper", "no_cfunc_wrapper"),
    *("_nrt", "_dbg_extend_lifetimes", "_dbg_optnone"),
)
# Kernels always run without Python and its lock, and the devices are their parallelism.
_IMPLIED = ("nopython", "nogil", "parallel", "forceobj")
# What a misspelt option may have been meant for, besides the above.
_OF_CALLERS = (
    *("mesh", "in_specs", "out_specs", "out_shapes", "check_vma", "check_rep", "donate_argnums"),
    *("axis_name", "in_axes", "out_axes", "devices", "device", "device_assignment"),
    *("static_argnums", "static_argnames", "static_broadcasted_argnums", "out_shardings", "trace"),
)
_CHOICES = {"semantics": ("numba", "numpy"), "error_model": ("python", "numpy")}


def _nearest(given: object, known: tuple[str, ...]) -> str:
    similar = difflib.get_close_matches(str(given), known, n=1)
    return f" Did you mean {similar[0]!r}?" if similar else ""


def _check_options(options: Mapping[str, object]) -> None:
    """Refuse, by name, each option that would have no effect."""
    known = (*_OWN, *_NUMBA, *_IMPLIED)
    for name, value in options.items():
        if name in _OF_CALLERS:
            raise CompileError(f"{name} is not an option of this function. Leave it out.")
        if name not in known:
            hint = _nearest(name, (*known, *_OF_CALLERS))
            usual = " The usual ones are semantics, interpret, fastmath and boundscheck."
            raise CompileError(f"Kernels have no option {name!r}.{hint or usual}")
        if name in _CHOICES and value not in (choices := _CHOICES[name]):
            raise CompileError(
                f"{name} is {value!r}, but must be {choices[0]!r} or {choices[1]!r}."
                + _nearest(value, choices)
            )
        if name in _NUMBA:
            try:
                numba_flags({name: value})
            except (KeyError, NameError, ValueError) as error:
                raise CompileError(f"numba refuses the option {name}={value!r}: {error}") from None
    if options.get("forceobj"):
        raise CompileError(
            "forceobj cannot be used, as devices run without the GIL. Use interpret."
        )
    if options.get("interpret") and options.get("locals"):
        raise CompileError("locals has no effect with interpret=True. Leave one of them out.")


def source_of(kernel: Any, options: Mapping[str, Any]) -> KernelSource:
    _check_options(options)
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
    return KernelSource(kernel, bound, keywords, options, declared, bool(is_interpreted))


def numba_options(options: Mapping[str, object]) -> dict[str, object]:
    """Those that numba gets. A helper is inlined by LLVM, since numba would bind it wrongly."""
    kept = {name: value for name, value in options.items() if name in _NUMBA}
    if kept.pop("inline", None) == "always":
        kept["forceinline"] = True
    return kept | {"nopython": True, "no_cpython_wrapper": True, "boundscheck": False}


def numba_flags(options: Mapping[str, object]) -> compiler.Flags:
    return cpu_target.options.parse_as_flags(compiler.Flags(), numba_options(options))
