"""In a trace, arithmetic on Python numbers gives Python's answer, or an error.

Where the host has the numbers, as it has a function's arguments, Python does the arithmetic in
each call. A loop's counter and state are only on the devices, so their arithmetic is checked there.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minirt.tracing.function_trace import FunctionTrace
from minirt.tracing.rules.elementwise import check, convert, elementwise
from minirt.tracing.steps import OPERATORS
from minirt.tracing.trace import Source, Tracer, current_trace, lift

_OPERATORS: dict[np.ufunc, Callable[..., object]] = {
    **{ufunc: getattr(operator, f"__{name}__", divmod) for ufunc, (name, _) in OPERATORS.items()},
    np.negative: operator.neg,
    np.positive: operator.pos,
    np.absolute: operator.abs,
    np.invert: lambda x: ~int(x),
}
_DIVISIONS = np.true_divide, np.floor_divide, np.remainder
_SHIFTS = np.left_shift, np.right_shift
_MAY_RAISE = *_DIVISIONS, *_SHIFTS, np.power
_MOST_STEPS = 256  # Each may be one more argument of the launch.
_INT64_LIMIT = 2.0**63 * (1 - 2.0**-40)  # Less what an estimate in floats can be off by.


def is_python_number(x: object) -> bool:
    return x.weak if isinstance(x, Tracer) else type(x) in (bool, int, float, complex)


def python_arithmetic(ufunc: np.ufunc, *operands: Any) -> Any:
    """The operator that `ufunc` stands for, on Python numbers of which some are traced."""
    if ufunc is np.divmod:
        return tuple(python_arithmetic(each, *operands) for each in (np.floor_divide, np.remainder))
    trace = current_trace()
    if not isinstance(trace, FunctionTrace):
        return _on_devices(ufunc, operands)
    found = [x.unplaced if isinstance(x, Tracer) else Source(x) for x in operands]
    sources = [source for source in found if source]
    # A branch or a loop's body may never run, and must then raise nothing.
    is_safe = ufunc not in _MAY_RAISE or len(trace.scopes) == 1
    if is_safe and len(sources) == len(operands) and len(trace.steps) < _MOST_STEPS:
        return trace.on_host(_OPERATORS[ufunc], sources)
    result = _on_devices(ufunc, operands)
    _check(ufunc, [*map(lift, operands)], result)
    return result


def _on_devices(ufunc: np.ufunc, operands: Sequence[Any]) -> Tracer:
    if ufunc is np.power and type(operands[1]) is int and operands[1] < 0:
        operands = operands[0], float(operands[1])
    xs = [*map(lift, operands)]
    if ufunc not in (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert):
        xs = [convert(x, int) if x.dtype.kind == "b" else x for x in xs]
    result: Tracer = elementwise(ufunc, *xs)
    result.weak = True
    return result


def _check(ufunc: np.ufunc, xs: Sequence[Tracer], result: Tracer) -> None:
    """Fail the launch where Python would raise, or give what the result's dtype cannot hold."""
    if ufunc in _DIVISIONS and not xs[1].literal:
        check(elementwise(np.not_equal, xs[1], 0), ZeroDivisionError, "division by zero")
    if ufunc in _SHIFTS:
        check(elementwise(np.greater_equal, xs[1], 0), ValueError, "negative shift count")
    estimates = {np.left_shift: np.ldexp} | {
        u: u for u in (np.add, np.subtract, np.multiply, np.power)
    }
    if result.dtype.kind == "i" and ufunc in estimates:
        estimate = elementwise(estimates[ufunc], convert(xs[0], float), convert(xs[1], int))
        check(
            elementwise(np.less, elementwise(np.absolute, estimate), _INT64_LIMIT),
            OverflowError,
            "In a traced loop or branch, a Python int outgrows 64 bits. Convert it to a float, or "
            "to an integer array if it is meant to wrap.",
        )
    elif ufunc is np.power:
        finite = elementwise(np.logical_and, *(elementwise(np.isfinite, x) for x in xs))
        check(
            elementwise(np.less_equal, finite, elementwise(np.isfinite, result)),
            ArithmeticError,
            "In a traced loop or branch, a power of Python numbers overflows, divides by zero or "
            "is complex. Use mnp.power to get inf or NaN.",
        )
