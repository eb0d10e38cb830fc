"""All that minirt patches in numba, and each private attribute of numba's that it uses.

Patches hold only while a kernel compiles. numba compiles under one lock, so the user's other numba
code never sees them. `tests/compile/kernels/test_numba_internals.py` shows why each is needed.
"""

import builtins
import contextlib
import functools
import operator
import os
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from types import FunctionType
from typing import Any

import numba
import numpy as np
from llvmlite import ir as llvm_ir
from numba import _dynfunc, _helperlib, types
from numba.cloudpickle import cloudpickle
from numba.core import byteflow, codegen, interpreter, ir, ir_utils, typeinfer, utils
from numba.core.base import BaseContext
from numba.core.compiler_lock import global_compiler_lock
from numba.core.cpu_options import InlineOptions
from numba.core.errors import TypingError
from numba.core.intrinsics import INTR_MATH
from numba.core.registry import CPUDispatcher, cpu_target
from numba.core.runtime import _nrt_python, nrt  # noqa: F401  (importing nrt sets up the allocator)
from numba.np import ufunc_db
from numba.np.ufunc.gufunc import GUFunc

from minirt.compile.kernels.numba_check import check_numba

_NEEDED = {
    "_dynfunc": "c_helpers Environment",
    "_helperlib": "c_helpers",
    "cloudpickle.cloudpickle": "_get_or_create_tracker_id _make_skeleton_class _make_skeleton_enum "
    "_class_setstate _DYNAMIC_CLASS_TRACKER_BY_ID",
    "core.codegen.JITCodeLibrary": "_finalize_final_module _get_module_for_linking",
    "core.compiler_lock.global_compiler_lock": "_lock",
    "core.extending": "_Intrinsic",
    "core.interpreter.Interpreter": "op_MAKE_FUNCTION op_DICT_UPDATE op_CALL_FUNCTION_EX",
    "core.ir_utils": "_the_max_label",
    "core.runtime._nrt_python": "c_helpers",
    "core.types.misc": "get_hashable_key",
    "core.typing.context.BaseContext": "_get_global_type",
    "core.typing.templates._OverloadFunctionTemplate": "_get_jit_decorator",
    "np.ufunc.gufunc.GUFunc": "_reduce_states _rebuild",
    "np.ufunc_db": "_ufunc_db",
}
check_numba(_NEEDED)

# Private attributes

Environment = _dynfunc.Environment
Intrinsic = numba.core.extending._Intrinsic
class_id = cloudpickle._get_or_create_tracker_id
CLASSES_BY_ID = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID
CLASS_MAKERS = cloudpickle._make_skeleton_class, cloudpickle._make_skeleton_enum
set_class_state = cloudpickle._class_setstate
reserve_labels_up_to = ir_utils._the_max_label.update

definitions = operator.attrgetter("_definitions")
"""Of a function's IR: what each variable is assigned."""
fields = operator.attrgetter("_kws")
"""Of an expression."""
final_module = operator.attrgetter("_final_module")
module_for_linking = operator.methodcaller("_get_module_for_linking")
struct_value = operator.methodcaller("_getvalue")
can_compile = operator.attrgetter("_can_compile")
"""Of a dispatcher: whether it takes other signatures than those that were declared."""
is_frozen = operator.attrgetter("_frozen")
"""The opposite, of a ufunc."""
scalar_dispatcher = operator.attrgetter("_dispatcher")
intrinsic_parts = operator.attrgetter("_defn", "_prefer_literal")
jit_options = operator.attrgetter("_jit_options")
attribute_name = operator.attrgetter("_attr")


def overload_definition(template: object) -> Any:
    return getattr(template, "_overload_func", None)


def intrinsic_definition(template: object) -> Any:
    return getattr(template, "_definition_func", None)


def refresh_definitions(function_ir: ir.FunctionIR) -> None:
    function_ir._definitions = ir_utils.build_definitions(function_ir.blocks)


def is_in_try_block(builder: llvm_ir.IRBuilder) -> bool:
    return hasattr(builder, "_in_try_block")


def is_known_to_numba(function: object) -> bool:
    return cpu_target.typing_context._get_global_type(function) is not None


def empty_array(
    context: BaseContext,
    builder: llvm_ir.IRBuilder,
    kind: types.Array,
    shape: Sequence[llvm_ir.Value],
) -> llvm_ir.Value:
    from numba.np import arrayobj  # slow to import, and a warm start emits no code

    return struct_value(arrayobj._empty_nd_impl(context, builder, kind, list(shape)))


def gufunc_with(original: GUFunc, function: FunctionType, **options: object) -> GUFunc:
    state = original._reduce_states() | {"py_func": function, "cache": False}
    state["targetoptions"] = options | state["targetoptions"]
    return GUFunc._rebuild(**state | ({} if state["frozen"] else {"typesigs": []}))


class UnloadedLibrary(codegen.JITCodeLibrary):
    """Linked and optimised as usual, but never handed to numba's own JIT."""

    def _finalize_final_module(self) -> None:
        self._finalized = True


BindCall = Callable[[ir.FunctionIR, ir.Block, int, ir.Inst], int]
"""Gives a block's call of a closure an argument for each parameter, and returns its new index."""


@functools.cache
def _closure_inliner(bind: BindCall) -> type:
    """numba's own ignores keyword arguments, so this one binds them first."""
    from numba.core.inline_closurecall import InlineClosureCallPass  # slow to import

    check_numba({"core.inline_closurecall.InlineClosureCallPass": "_inline_closure"})

    class ClosureInliner(InlineClosureCallPass):
        def _inline_closure(
            self, work_list: list[tuple[int, ir.Block]], block: ir.Block, i: int, func_def: ir.Inst
        ) -> bool:
            index, made = bind(self.func_ir, block, i, func_def), func_def
            no_defaults = ir.Expr.make_function(made.name, made.code, made.closure, None, made.loc)
            return super()._inline_closure(work_list, block, index, no_defaults)

    return ClosureInliner


def _c_symbols() -> dict[str, int]:
    """What numba's compiler gives to LLVM when it starts, which a warm process never does."""
    helpers = _helperlib.c_helpers | _dynfunc.c_helpers
    symbols = {f"numba_{name}": at for name, at in helpers.items()}
    for name, at in _nrt_python.c_helpers.items():
        symbols[name if name.startswith("_") else f"NRT_{name}"] = at
    symbols |= {name: helpers[name] for name in INTR_MATH}
    for value in vars(builtins).values():
        if isinstance(value, type) and issubclass(value, BaseException):
            symbols[f"PyExc_{value.__name__}"] = id(value)  # the class, not C's pointer to it
    return symbols


C_SYMBOLS = _c_symbols()

_numba_lock = global_compiler_lock._lock
# This hook runs before the loader's, as it is registered later.
os.register_at_fork(
    before=_numba_lock.acquire,
    after_in_parent=_numba_lock.release,
    after_in_child=_numba_lock.release,
)


class _ReleasesTheRest:
    """Gives up the holds that numba's own code took and, being interrupted, did not give up."""

    def __del__(self) -> None:
        while _numba_lock._is_owned():
            _numba_lock.release()


class _NumbaLock:
    """numba takes its lock in Python methods, where Ctrl-C could leave it held. This does not."""

    acquire = _numba_lock.acquire
    __enter__: Any = property(operator.attrgetter("acquire"))

    def _leave(self) -> Callable[..., None]:
        """Python asks for this before it enters, and drops it as soon as it has left."""
        leave: Any = functools.partial(_numba_lock.__exit__)
        if not _numba_lock._is_owned():
            leave.afterwards = _ReleasesTheRest()
        return leave

    __exit__: Any = property(_leave)


numba_lock = _NumbaLock()


# Patches

_ABSENT = object()


@contextlib.contextmanager
def _replaced(owner: object, **attributes: object) -> Iterator[None]:
    """Sets attributes of a class or module for the length of a `with`."""
    originals = {name: vars(owner).get(name, _ABSENT) for name in attributes}
    try:
        for name, value in attributes.items():
            setattr(owner, name, value)
        yield
    finally:
        for name, original in originals.items():
            if original is not _ABSENT:
                setattr(owner, name, original)
            elif name in vars(owner):
                delattr(owner, name)


def intrinsic_forgotten(template: type) -> contextlib.AbstractContextManager[None]:
    """Within this, an `@intrinsic` is typed and emitted anew."""
    return _replaced(template, _impl_cache={}, _overload_cache={})


def overload_replaced(
    template: Any,
    definition: Callable[..., object],
    helper: Callable[[FunctionType, Mapping[str, object]], CPUDispatcher],
) -> contextlib.AbstractContextManager[None]:
    """Within this, an `@overload` has this definition, and `helper` compiles what that returns."""
    return _replaced(
        template,
        _strict=template._strict and definition is template._overload_func,
        _impl_cache={},
        _compiled_overloads={},
        _inline=staticmethod(InlineOptions("never")),
        _get_jit_decorator=lambda _: lambda **options: lambda function: helper(function, options),
        _overload_func=staticmethod(definition),
    )


def merged_keywords(first: object, second: object) -> object:
    """What each `**` at a call becomes. `containers/dicts.py` has the rule."""
    raise TypeError("merged_keywords exists in compiled code only")


def call_unpacked(function: Callable[..., object], arguments: object, keywords: object) -> object:
    """And the call, which is `function(*arguments, **keywords)`."""
    raise TypeError("call_unpacked exists in compiled code only")


def operation(node: ir.Inst | None) -> str | None:
    """The name of an expression's operation, or None for what is no expression."""
    return node.op if isinstance(node, ir.Expr) else None


_make_function = interpreter.Interpreter.op_MAKE_FUNCTION


def _make_function_with_defaults(
    self: interpreter.Interpreter, inst: object, *, kwdefaults: str | None, **operands: str
) -> None:
    """Adds `default_values`: a variable for each default, set where the function is defined."""
    _make_function(self, inst, kwdefaults=None, **operands)
    definition = self.current_block.body.pop()
    made = definition.value
    pairs: list[tuple[str, ir.Var]] = []

    def defined(variable: ir.Var) -> ir.Inst:
        return self.definitions[variable.name][-1]

    if made.defaults is not None:
        values = made.defaults if isinstance(made.defaults, tuple) else defined(made.defaults).items
        names = made.code.co_varnames[: made.code.co_argcount][-len(values) :]
        pairs += zip(names, values, strict=True)
    if kwdefaults is not None:
        pairs += [(defined(key).value, value) for key, value in defined(self.get(kwdefaults)).items]
    made.default_values = {
        name: self.store(value, f"default_{name}_{operands['res']}") for name, value in pairs
    }
    self.current_block.body.append(definition)


_update_dict = interpreter.Interpreter.op_DICT_UPDATE


def _update_any_dict(self: interpreter.Interpreter, inst: object, **operands: str) -> None:
    """numba takes `{**a, **b}` only if it can join the parts into one literal."""
    _update_dict(self, inst, **operands)
    unjoined = vars(self).setdefault("unjoined_dicts", set())
    source = self.get(operands["value"])
    is_literal = source.is_temp and operation(self.definitions[source.name][-1]) == "build_map"
    if not is_literal or operands["target"] in unjoined:
        unjoined.add(operands["target"])
        self.current_block.body[-2].value.attr = "update"


def _trace_merge(self: byteflow.TraceRunner, state: byteflow.State, inst: object) -> None:
    """numba lacks the instruction for a `**` at a call."""
    second, first, result = state.pop(), state.pop(), state.make_temp()
    state.append(inst, first=first, second=second, res=result)
    state.push(result)


def _store_call(self: interpreter.Interpreter, function: object, res: str, *operands: str) -> None:
    callee = self.store(ir.Global("unpacking", function, self.loc), f"{res}_callee", redefine=True)
    self.store(ir.Expr.call(callee, list(map(self.get, operands)), (), self.loc), res)


def _merge(self: interpreter.Interpreter, inst: object, first: str, second: str, res: str) -> None:
    _store_call(self, merged_keywords, res, first, second)


_call_with_stars = interpreter.Interpreter.op_CALL_FUNCTION_EX


def _call_with_any_dict(
    self: interpreter.Interpreter, inst: object, func: str, vararg: str, varkwarg: str, res: str
) -> None:
    """A call with very many plain keywords has this instruction too, and is left to numba."""

    def maker(name: str) -> object:
        made = self.definitions[self.get(name).name][-1]
        return "build_tuple" if isinstance(made, ir.Const) else operation(made)

    if varkwarg and (maker(varkwarg) == "call" or maker(vararg) != "build_tuple"):
        _store_call(self, call_unpacked, res, func, vararg, varkwarg)
    else:
        _call_with_stars(self, inst, func, vararg, varkwarg, res)


def _call_ufunc_body(self: Any, *values: llvm_ir.Value) -> llvm_ir.Value:
    """numba drops what a function under `@vectorize` or `@guvectorize` raises."""
    inner, outer = self.inner_sig, self.outer_sig
    if self.cres.objectmode:
        raise TypingError("A ufunc in object mode cannot be used, as devices run without the GIL.")
    self.context.add_linking_libs([self.cres.library])
    self.context.declare_function(self.builder.module, self.cres.fndesc).attributes.add(
        "alwaysinline"
    )
    values = tuple(map(self.cast, values, outer.args, inner.args))
    found = self.context.call_internal(self.builder, self.cres.fndesc, inner, values)
    return self.cast(found, inner.return_type, outer.return_type)


def _exact_key(value: object) -> Hashable:
    """Equal constants share an `Omitted` type, but 0.0 equals -0.0, and (1,) equals (1.0,)."""
    key = utils.get_hashable_key(value)
    return key if value is None or isinstance(value, int | str) else (key, repr(value))


@contextlib.contextmanager
def patched(
    *,
    bind_call: BindCall,
    inferer: type[typeinfer.TypeInferer],
    extract_value: Callable[..., llvm_ir.Value],
    cast: Callable[..., llvm_ir.Value],
    signed_loops: Mapping[np.ufunc, object],
    signed_divmod: Callable[..., object],
) -> Iterator[None]:
    """The arguments stand in for parts of numba that have no hook for a subclass."""
    from numba.core import inline_closurecall  # These are slow to import.
    from numba.cpython import numbers
    from numba.np import npyimpl

    loops = {ufunc: ufunc_db.get_ufunc_info(ufunc) for ufunc in ufunc_db.get_ufuncs()}
    for ufunc, loop in signed_loops.items():
        loops[ufunc] = loops[ufunc] | {key: loop for key in loops[ufunc] if key[0] in "bhilq"}
    with (
        _replaced(
            interpreter.Interpreter,
            op_MAKE_FUNCTION=_make_function_with_defaults,
            op_DICT_UPDATE=_update_any_dict,
            op_DICT_MERGE=_merge,
            op_CALL_FUNCTION_EX=_call_with_any_dict,
        ),
        _replaced(byteflow.TraceRunner, op_DICT_MERGE=_trace_merge),
        _replaced(inline_closurecall, InlineClosureCallPass=_closure_inliner(bind_call)),
        _replaced(llvm_ir.IRBuilder, extract_value=extract_value),
        _replaced(BaseContext, cast=cast),
        _replaced(typeinfer, TypeInferer=inferer),
        _replaced(types.misc, get_hashable_key=_exact_key),
        _replaced(npyimpl._Kernel, generate=_call_ufunc_body),
        _replaced(ufunc_db, _ufunc_db=loops),
        _replaced(numbers, int_divmod_signed=signed_divmod),
    ):
        yield
