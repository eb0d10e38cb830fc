"""numba's and llvmlite's locks, taken so that Ctrl-C cannot leave them held.

Both libraries take theirs in Python methods, where a signal handler may raise. A `with` on a bare
lock runs no bytecode between the lock and its block.
"""

# ruff: noqa: SLF001

import functools
import operator
from collections.abc import Callable
from typing import Any

import llvmlite.binding as llvm
from numba.core.compiler_lock import global_compiler_lock

_numba_lock = global_compiler_lock._lock
llvm_lock = llvm.ffi.lib._lock._lock


class _ReleasesTheRest:
    """Gives up the holds that numba's own code took and, being interrupted, did not give up."""

    def __del__(self) -> None:
        while _numba_lock._is_owned():
            _numba_lock.release()


class _CompilerLock:
    acquire, release = _numba_lock.acquire, _numba_lock.release
    __enter__: Any = property(operator.attrgetter("acquire"))

    def _leave(self) -> Callable[..., None]:
        """Python asks for this before it enters, and drops it as soon as it has left."""
        leave: Any = functools.partial(_numba_lock.__exit__)
        if not _numba_lock._is_owned():
            leave.afterwards = _ReleasesTheRest()
        return leave

    __exit__: Any = property(_leave)


compiler_lock = _CompilerLock()
"""numba's own lock, which all compiling and linking holds. It is reentrant."""


def _call_llvm(function: Any, *arguments: object, **keywords: object) -> object:
    """llvmlite's wrapper of each C function. Its callbacks are numba's timers."""
    with llvm_lock:
        for on_acquire, _ in function._lock._cblist:
            on_acquire()
        try:
            return function._cfn(*arguments, **keywords)
        finally:
            for _, on_release in function._lock._cblist:
                on_release()


llvm.ffi._lib_fn_wrapper.__call__ = _call_llvm
