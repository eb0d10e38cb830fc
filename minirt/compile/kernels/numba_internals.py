"""Faults of numba that no subclass can reach. They are mended only while a kernel compiles.

numba compiles under one lock, so the user's other numba code never sees these replacements.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np
from llvmlite import ir as llvm_ir
from numba import types
from numba.core import byteflow, inline_closurecall, interpreter, ir, typeinfer, utils
from numba.core.base import BaseContext
from numba.core.typing.templates import Signature
from numba.cpython import numbers
from numba.np import ufunc_db

from minirt.compile.kernels.boxed_tuples import codegen as boxes
from minirt.compile.kernels.library.dicts import call_unpacked, merged_keywords
from minirt.compile.kernels.passes.inferer import Inferer
from minirt.compile.kernels.passes.inner_functions import Inliner
from minirt.compile.kernels.passes.ir_tools import operation

_ABSENT = object()


@contextlib.contextmanager
def replaced(owner: object, **attributes: object) -> Iterator[None]:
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


def _truncated_divmod(
    builder: llvm_ir.IRBuilder, x: llvm_ir.Value, y: llvm_ir.Value
) -> tuple[llvm_ir.Value, llvm_ir.Value]:
    """C's `/` and `%`, with NumPy's answers where the CPU would trap: for `y` of 0 or -1."""
    zero, one = y.type(0), y.type(1)
    is_special = builder.icmp_unsigned("<=", builder.add(y, one), one)
    divisor = builder.select(is_special, one, y)
    quotient = builder.select(is_special, builder.mul(x, y), builder.sdiv(x, divisor))
    return quotient, builder.select(is_special, zero, builder.srem(x, divisor))


def _floored_divmod(
    builder: llvm_ir.IRBuilder, x: llvm_ir.Value, y: llvm_ir.Value
) -> tuple[llvm_ir.Value, llvm_ir.Value]:
    quotient, remainder = _truncated_divmod(builder, x, y)
    signs_differ = builder.icmp_signed("<", builder.xor(remainder, y), y.type(0))
    rounds_down = builder.and_(signs_differ, builder.icmp_signed("!=", remainder, y.type(0)))
    return (
        builder.sub(quotient, builder.zext(rounds_down, y.type)),
        builder.select(rounds_down, builder.add(remainder, y), remainder),
    )


def _loop(divide: Callable[..., Sequence[llvm_ir.Value]], part: int | None) -> object:
    def loop(
        context: BaseContext, builder: llvm_ir.IRBuilder, sig: Signature, args: list[llvm_ir.Value]
    ) -> llvm_ir.Value:
        both = divide(builder, *args)
        return context.make_tuple(builder, sig.return_type, both) if part is None else both[part]

    return loop


_SIGNED_LOOPS = {
    np.floor_divide: _loop(_floored_divmod, 0),
    np.remainder: _loop(_floored_divmod, 1),
    np.divmod: _loop(_floored_divmod, None),
    np.fmod: _loop(_truncated_divmod, 1),  # numba's takes the operands for unsigned
}


def _scalar_divmod(
    context: BaseContext,
    builder: llvm_ir.IRBuilder,
    kind: types.Integer,
    x: llvm_ir.Value,
    y: llvm_ir.Value,
) -> tuple[llvm_ir.Value, llvm_ir.Value]:
    return _floored_divmod(builder, x, y)


def _exact_key(value: object) -> Hashable:
    """Equal constants share an `Omitted` type, but 0.0 equals -0.0, and (1,) equals (1.0,)."""
    key = utils.get_hashable_key(value)
    return key if value is None or isinstance(value, int | str) else (key, repr(value))


@contextlib.contextmanager
def applied() -> Iterator[None]:
    loops = {ufunc: ufunc_db.get_ufunc_info(ufunc) for ufunc in ufunc_db.get_ufuncs()}
    for ufunc, loop in _SIGNED_LOOPS.items():
        loops[ufunc] = loops[ufunc] | {key: loop for key in loops[ufunc] if key[0] in "bhilq"}
    with (
        replaced(
            interpreter.Interpreter,
            op_MAKE_FUNCTION=_make_function_with_defaults,
            op_DICT_UPDATE=_update_any_dict,
            op_DICT_MERGE=_merge,
            op_CALL_FUNCTION_EX=_call_with_any_dict,
        ),
        replaced(byteflow.TraceRunner, op_DICT_MERGE=_trace_merge),
        replaced(inline_closurecall, InlineClosureCallPass=Inliner),
        replaced(llvm_ir.IRBuilder, extract_value=boxes.extract_value),
        replaced(BaseContext, cast=boxes.cast),
        replaced(typeinfer, TypeInferer=Inferer),
        replaced(types.misc, get_hashable_key=_exact_key),
        replaced(ufunc_db, _ufunc_db=loops),
        replaced(numbers, int_divmod_signed=_scalar_divmod),
    ):
        yield
