"""Every use of llvmlite's private parts, which are its lock and the ways around it.

llvmlite takes the lock in Python methods, where Ctrl-C could leave it held. A `with` on the bare
lock runs no bytecode between the lock and its block.
"""

from typing import Any

import llvmlite
import llvmlite.binding as llvm

_SERIES = "0.50"
if not llvmlite.__version__.startswith(f"{_SERIES}."):
    raise ImportError(
        f"minirt needs llvmlite {_SERIES}, whose private parts it uses, but llvmlite "
        f"{llvmlite.__version__} is installed. Run: pip install 'llvmlite=={_SERIES}.*'"
    )

llvm_lock = llvm.ffi.lib._lock._lock
run_passes_unlocked = llvm.ffi.lib.LLVMPY_RunNewModulePassManager._cfn
emit_object_unlocked = llvm.ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn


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
