"""Products of any dtypes and ranks, `np.pad`, and cumulative sums along an axis."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numba import types

from minirt.compile.kernels.arguments import Argument, CallTypeError
from minirt.compile.kernels.library.array_rules import (
    along,
    array_rule,
    as_integer,
    choose,
    holds,
    is_array,
    modulo,
)
from minirt.compile.kernels.library.emitted import Emitted, Typing, constant, forward, rule_for
from minirt.compile.kernels.value_types import describe

if TYPE_CHECKING:
    from minirt.compile import ir

_PAD_MODES = ("constant", "edge", "wrap", "reflect", "symmetric")
_INNER = "matmul: the operands' inner dimensions differ"
_PAIRS = "np.pad takes one value, one pair, or one pair for each axis"


def _exact_product(a: np.ndarray, b: np.ndarray, dtype: type) -> np.ndarray:
    """For 3 by 3 integers, a call of the array compiler's product takes twice as long."""
    if a.shape[1] != b.shape[0]:
        raise ValueError(_INNER)
    out: np.ndarray = np.zeros((a.shape[0], b.shape[1]), dtype)
    for i in range(a.shape[0]):
        for k in range(a.shape[1]):
            factor = dtype(a[i, k])
            for j in range(b.shape[1]):
                out[i, j] += factor * dtype(b[k, j])
    return out


@rule_for(operator.matmul, np.dot, (types.Array, "dot"))
def _plain_product(typing: Typing, a: Argument, b: Argument) -> Emitted | None:
    """Of two matrices of integers or bools, or of what numba can give to BLAS as it is."""
    left, right = describe(a.kind), describe(b.kind)
    if left is None or right is None or not {left.ndim, right.ndim} <= {1, 2}:
        return None
    dtype = np.result_type(left.dtype, right.dtype)
    if dtype.kind not in "fc" and left.ndim == right.ndim == 2:
        return forward(typing, _exact_product, a, b, constant(typing, dtype.type))
    if dtype.kind not in "fc" or left.dtype != right.dtype or "A" in (a.kind.layout, b.kind.layout):
        return None
    # numba would compile its product again for each mix of read-only and writable operands.
    kinds = [each.kind.copy(readonly=True) for each in (a, b)]
    dot = typing.numba_call(np.dot, *kinds)
    return Emitted(dot.kind, lambda code: code.call(dot, list(map(code.value, (a, b), kinds))))


def _product(has_stacks: bool, b: ir.Builder, x: ir.Value, y: ir.Value) -> ir.Value | None:
    if not (is_array(x) and is_array(y)):
        return None
    inner, dtype = max(y.ndim - 2, 0), np.result_type(x.dtype, y.dtype)
    b.check(holds(b, x.shape[-1], "EQ", y.shape[inner]), ValueError, _INNER)
    if not has_stacks or x.ndim == 1 or y.ndim <= 2:
        return b.dot_general(x, y, ([x.ndim - 1], [inner]), dtype=dtype)
    batch = range(max(x.ndim, y.ndim) - 2)
    x, y = (b.reshape(z, (1,) * (len(batch) + 2 - z.ndim) + z.shape) for z in (x, y))
    stack, unlike = [], b.constant(False)
    for first, second in zip(x.shape[:-2], y.shape[:-2], strict=True):
        stack.append(n := choose(b, first, 1, second, first))
        fits = holds(b, choose(b, second, 1, n, second), "EQ", n)
        b.check(fits, ValueError, "matmul: the operands' stacks cannot be broadcast together")
        unlike = b.elementwise("or", unlike, holds(b, first, "NE", second))

    def as_it_is(z: ir.Value) -> ir.Value:
        return b.reshape(z, (*stack, *z.shape[-2:]))

    def repeated(z: ir.Value) -> ir.Value:
        steps = [choose(b, n, 1, 0, 1) for n in z.shape[:-2]]
        return b.slice(z, [0] * z.ndim, (*stack, *z.shape[-2:]), (*steps, 1, 1))

    def product(fit: Callable[[ir.Value], ir.Value]) -> ir.Value:
        return b.dot_general(fit(x), fit(y), ([x.ndim - 1], [x.ndim - 2]), (batch, batch), dtype)

    return b.case(unlike, [lambda: product(as_it_is), lambda: product(repeated)])[0]


array_rule(operator.matmul)(functools.partial(_product, True))
array_rule(np.dot, (types.Array, "dot"))(functools.partial(_product, False))


@rule_for(np.matmul)
def _matmul(typing: Typing, a: Argument, b: Argument) -> Emitted:
    return forward(typing, operator.matmul, a, b)


def _pairs(b: ir.Builder, given: Any, ndim: int) -> Any:
    """What goes before and after each axis."""
    if not is_array(given):
        try:
            return np.broadcast_to(np.array(given, object), (ndim, 2))
        except ValueError:
            raise CallTypeError(_PAIRS) from None
    table = b.reshape(given, (1, *given.shape)[-2:])
    for n, whole in zip(table.shape, (ndim, 2), strict=True):
        b.check(holds(b, choose(b, n, 1, whole, n), "EQ", whole), ValueError, _PAIRS)
    rows = [b.size_min(axis, b.size_sub(table.shape[0], 1)) for axis in range(ndim)]
    return [
        [b.element(table, row, at) for at in (0, b.size_sub(table.shape[1], 1))] for row in rows
    ]


def extended(
    b: ir.Builder, x: ir.Value, axis: int, before: ir.Length, length: ir.Length, mode: str
) -> ir.Value:
    """`length` elements along `axis`, from `before` places ahead of the first, in a pad's mode."""
    at = b.elementwise("subtract", b.iota(np.int64, [length]), b.size_value(before))
    n = x.shape[axis]
    if mode == "wrap":
        at = modulo(b, at, n)
    elif mode != "edge":  # which is what `take` does by itself
        period = b.size_max(b.size_add(n, n, -2 * (mode == "reflect")), 1)
        at, mirror = modulo(b, at, period), b.size_sub(period, int(mode == "symmetric"))
        at = b.elementwise("minimum", at, b.elementwise("subtract", b.size_value(mirror), at))
    return b.take(x, at, axis)


@array_rule(np.pad)
def _pad(
    b: ir.Builder,
    array: ir.Value,
    pad_width: Any,
    mode: str = "constant",
    *,
    constant_values: Any = None,
) -> ir.Value | None:
    if mode not in _PAD_MODES or (constant_values is not None and mode != "constant"):
        raise CallTypeError(f"a kernel has the modes {_PAD_MODES}, and values for the first only")
    if not is_array(array):
        return None
    x, values = array, 0 if constant_values is None else constant_values
    widths = [[as_integer(b, n) for n in pair] for pair in _pairs(b, pad_width, x.ndim)]
    for n in (n for pair in widths for n in pair):
        b.check(holds(b, n, "GE", 0), ValueError, "np.pad cannot take negative widths")
    widths = [[b.size_max(n, 0) for n in pair] for pair in widths]

    def element(value: Any) -> ir.Value:
        return b.convert(b.constant(value) if isinstance(value, int) else value, x.dtype)

    if mode == "constant" and not (is_array(values) or isinstance(values, tuple)):
        return b.pad(x, element(values), *zip(*widths, strict=True))
    for axis, ((before, after), ends) in enumerate(
        zip(widths, _pairs(b, values, x.ndim), strict=True)
    ):
        if mode == "constant":
            shapes = [(*x.shape[:axis], n, *x.shape[axis + 1 :]) for n in (before, after)]
            first, last = map(b.broadcast_in_dim, map(element, ends), shapes, [(), ()])
            x = b.concatenate([first, x, last], axis)
        else:
            length = b.size_add(before, x.shape[axis], after)
            has_source = holds(b, choose(b, x.shape[axis], 0, length, 0), "EQ", 0)
            b.check(
                has_source, ValueError, "np.pad can extend an empty axis only with mode='constant'"
            )
            x = extended(b, x, axis, before, length, mode)
    return x


def _cumulative(function: Any, b: ir.Builder, a: ir.Value, axis: Any) -> ir.Value | None:
    if not is_array(a):
        return None
    x = b.convert(a, function(np.ones(1, a.dtype)).dtype)
    step = functools.partial(b.elementwise, "add" if function is np.cumsum else "multiply")
    return along(b, x, axis, lambda x: b.cumulative([x], 1, step, widens=False)[0])


def _flat_cumulative(function: Any, typing: Typing, a: Argument, axis: Argument) -> Emitted | None:
    return forward(typing, function, a) if axis.is_none else None


for _function in np.cumsum, np.cumprod:
    _callees = _function, (types.Array, _function.__name__)
    rule_for(*_callees)(functools.partial(_flat_cumulative, _function))
    array_rule(*_callees)(functools.partial(_cumulative, _function))
