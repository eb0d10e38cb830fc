"""Rules that hand a call to the array compiler, as a function of its IR with run-time lengths.

Such a rule gets an `ir.Builder`, and then the call's arguments: a literal as its value, a tuple as
a tuple, a number or an array as an `ir.Value`, and anything else as its `Argument`. It returns
the result's `Value`, or None to leave the call to others. The kernel raises what its checks raise.

The array compiler is slow to import, so all imports of it here and in the rules wait for a call.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils

from minirt.compile.kernels import relocations
from minirt.compile.kernels.arguments import Argument, CallTypeError
from minirt.compile.kernels.library.elementwise import converted
from minirt.compile.kernels.library.emitted import (
    CallSite,
    Emitted,
    Typing,
    applied,
    forward,
    rule_for,
)
from minirt.compile.kernels.value_types import describe, numba_type
from minirt.compile.kernels.views import ViewBuilder
from minirt.compile.kernels.weak_types import strong
from minirt.core.dtypes import AbstractValue
from minirt.core.tree_util import Tree, leaves
from minirt.native.language.intrinsics import I64
from minirt.native.loader.object_code import ObjectCode
from minirt.native.strided_native import StridedArray

if TYPE_CHECKING:
    from minirt.compile import ir

FAILED = "The array function failed, or was called outside a kernel."
_RUNTIME = (
    "minirt_devices_execution_slots_native_",
    "minirt_devices_execution_parallel_native_",
    "minirt_compile_lowering_kernel_calls_native_",
)
"""The symbols that `program.py` provides to any helper."""
_LITERALS = types.IntegerLiteral, types.BooleanLiteral, types.StringLiteral


def called_by(kernel: ObjectCode) -> dict[str, Any]:
    """The code of the helpers that a kernel imports, which is stored with its own."""
    if not (symbols := [each for each in kernel.imports if each.startswith("minirt_helper_")]):
        return {}
    from minirt.compile.lowering.program import HELPERS

    def stored(helper: Any) -> object:
        own = (each for each in helper.code.imports if each.startswith("minirt"))
        return helper.code if all(each.startswith(_RUNTIME) for each in own) else helper

    return {symbol: stored(HELPERS[symbol]) for symbol in symbols}


def helper_call(
    symbol_of: Callable[[], str],
    given: Sequence[Argument | Emitted],
    parameters: Sequence[AbstractValue],
    results: Tree,
) -> Emitted:
    """A call of what `compile_helper` makes. `results` are nested tuples of `AbstractValue`s."""
    operands = list(map(_dense, given, parameters))
    kind = numba_type(results)

    def emit(code: CallSite) -> llvm.Value:
        from minirt.compile.lowering.program import HELPERS

        builder, views, symbol = code.builder, ViewBuilder(code.context, code.builder), symbol_of()
        function = relocations.function(builder, symbol, 2)
        code.raise_if(cgutils.is_null(builder, function), RuntimeError, FAILED)
        count = len(operands) + len(leaves(results))
        first = views.reserve(StridedArray.SIZE * count, zeroed=False)
        every = [views.offset(first, StridedArray.SIZE * index) for index in range(count + 1)]
        for view, operand, value in zip(every, operands, code.values, strict=False):
            views.write_view(view, strong(operand.kind), value)
        targets = every[len(operands) :]
        for view, result in zip(targets, leaves(results), strict=False):
            views.prepare_result(view, result.dtype, result.ndim, result.ndim > 0)
        status = builder.call(function, [first, targets[0]])
        for number, cause in enumerate(HELPERS[symbol].interface.causes, 1):
            if isinstance(cause, tuple) and not cause[2]:  # a `Check` whose message is fixed
                code.raise_if(builder.icmp_signed("==", status, I64(number)), *cause[:2])
        code.raise_if(cgutils.is_not_null(builder, status), RuntimeError, FAILED)
        return views.read(kind, iter(targets), owned=True)

    return applied(Emitted(kind, emit), operands)


def _dense(given: Argument | Emitted, wanted: AbstractValue) -> Argument | Emitted:
    found = describe(given.kind)
    if found and found.dtype == wanted.dtype and getattr(given.kind, "layout", "C") == "C":
        return given
    return converted(given, numba_type(AbstractValue(wanted.dtype, wanted.ndim, writable=True)))


def array_rule(*callees: Hashable) -> Callable[[Callable[..., ir.Value | None]], None]:
    def register(build: Callable[..., ir.Value | None]) -> None:
        @rule_for(*callees)
        @functools.wraps(build)
        def rule(typing: Typing, *arguments: Argument, **named: Argument) -> Emitted | None:
            return _traced(typing, build, arguments, named)

    return register


def _traced(
    typing: Typing,
    build: Callable[..., ir.Value | None],
    arguments: Sequence[Argument],
    named: dict[str, Argument],
) -> Emitted | None:
    from minirt.compile import ir
    from minirt.compile.lowering.compiler import compile_helper

    b, given = ir.Builder(), list[Argument | Emitted]()

    def traced(argument: Argument) -> object:
        if argument.is_tuple:
            return tuple(map(traced, argument.items()))
        if argument.is_none or isinstance(argument.kind, _LITERALS):
            return argument.constant()
        is_list = isinstance(argument.kind, types.List | types.ListType)
        operand = forward(typing, np.asarray, argument) if is_list else argument
        if (found := describe(operand.kind)) is None:
            return argument
        given.append(operand)
        return b.parameter(found.dtype, [None] * found.ndim)

    result = build(b, *map(traced, arguments), **{name: traced(x) for name, x in named.items()})
    if result is None:
        return None
    function = b.finish([result])
    *parameters, returned = (
        AbstractValue(x.dtype, x.ndim, True) for x in (*function.parameters, result)
    )
    return helper_call(lambda: compile_helper(function), given, parameters, returned)


def is_array(x: object) -> bool:
    return getattr(x, "ndim", 0) > 0


def as_integer(b: ir.Builder, n: Any) -> ir.Length:
    if isinstance(n, int):
        return n
    if getattr(n, "ndim", 1) or n.dtype.kind not in "iu":
        raise CallTypeError("lengths, widths and axes must be integers")
    return b.convert(n, np.int64)


def holds(b: ir.Builder, x: ir.Length, direction: str, y: ir.Length) -> ir.Value:
    return b.compare(direction, b.size_value(x), b.size_value(y))


def choose(
    b: ir.Builder, x: ir.Length, y: ir.Length, equal: ir.Length, unequal: ir.Length
) -> ir.Length:
    """One length if `x` and `y` are equal, and another if not."""
    if isinstance(x, int) and isinstance(y, int):
        return equal if x == y else unequal
    return b.select(holds(b, x, "EQ", y), b.size_value(equal), b.size_value(unequal))


def along(
    b: ir.Builder, x: ir.Value, axis: object, function: Callable[[ir.Value], ir.Value]
) -> ir.Value:
    """`function` of `x` in a shape whose axis 1 is `axis`, with the dimensions before that joined
    in axis 0, and any that may come after it in axis 2. It may change the length of axis 1."""
    given = as_integer(b, axis)
    is_inside = b.elementwise("and", holds(b, given, "GE", -x.ndim), holds(b, given, "LT", x.ndim))
    b.check(is_inside, np.exceptions.AxisError, "axis is out of bounds for the array's dimensions")
    dim = given % x.ndim if isinstance(given, int) else modulo(b, given, x.ndim)
    shape: list[ir.Length] = [1, 1, 1]
    for each, n in enumerate(x.shape):
        part = b.size_min(b.size_max(b.size_sub(each + 1, dim), 0), 2)
        shape = [b.size_mul(length, choose(b, part, at, n, 1)) for at, length in enumerate(shape)]
    y = function(b.reshape(x, shape[:2] if shape[2] == 1 else shape))
    return b.reshape(y, [choose(b, each, dim, y.shape[1], n) for each, n in enumerate(x.shape)])


def modulo(b: ir.Builder, x: ir.Value, n: ir.Length) -> ir.Value:
    """Python's `%`, for `n > 0`."""
    rest = b.elementwise("remainder", x, divisor := b.size_value(n))
    return b.select(holds(b, rest, "LT", 0), b.elementwise("add", rest, divisor), rest)
