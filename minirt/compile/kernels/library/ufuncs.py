"""Operators and ufuncs. NumPy itself chooses the dtypes.

With `semantics="numba"` numba chooses them, and only what writes to an array is emitted here, since
numba's own loop would read elements that it has already overwritten.
"""

import functools
import operator
from collections.abc import Callable, Sequence

import numpy as np
from llvmlite import ir
from numba import from_dtype, types
from numba.core import cgutils
from numba.np import ufunc_db
from numba.np.numpy_support import as_dtype, ufunc_find_matching_loop

from minirt.compile.kernels.arguments import Argument, CallTypeError
from minirt.compile.kernels.library.elementwise import Expression, Operation, elementwise
from minirt.compile.kernels.library.emitted import CallSite, Emitted, Typing, rule_for
from minirt.compile.kernels.value_types import describe
from minirt.compile.kernels.weak_types import WEAK, python_class

_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.true_divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
_UNARY = {"neg": np.negative, "pos": np.positive, "invert": np.invert, "abs": np.absolute}
# numba tells LLVM that these never overflow. NumPy's wrap.
_WRAPPING = {np.add: "add", np.subtract: "sub", np.multiply: "mul"}


def _dtype(kind: types.Type) -> np.dtype | type:
    """What NumPy's promotion takes for an operand: a dtype, or the class of a Python number."""
    python, described = python_class(kind), describe(kind)
    assert described is not None
    return described.dtype if python in (None, bool) else python or object


def _number(kind: types.Type) -> types.Type:
    return types.unliteral(getattr(kind, "dtype", kind))


def _are_numbers(arguments: Sequence[Argument]) -> bool:
    return all(describe(argument.kind) is not None for argument in arguments)


def _loop(ufunc: np.ufunc, dtypes: list[np.dtype | type]) -> list[np.dtype]:
    """The dtypes of the inputs and the output."""
    is_exact = ufunc in _COMPARISONS.values() and all(np.dtype(d).kind in "biu" for d in dtypes)
    if is_exact or all(isinstance(dtype, type) for dtype in dtypes):
        dtypes = list(map(np.dtype, dtypes))
    try:
        chosen = ufunc.resolve_dtypes((*dtypes, None))
    except TypeError as error:
        raise CallTypeError(str(error)) from None
    return [np.dtype(np.float32) if dtype == np.float16 else dtype for dtype in chosen]


def _operation(
    ufunc: np.ufunc, operands: Sequence[Expression], loop: Sequence[np.dtype]
) -> Operation | None:
    *inputs, output = loop
    key = f"{''.join(dtype.char for dtype in inputs)}->{output.char}"
    implementation = ufunc_db.get_ufunc_info(ufunc).get(key)
    if implementation is None:
        return None
    signature = from_dtype(output)(*map(from_dtype, inputs))

    def apply(code: CallSite, values: Sequence[ir.Value]) -> ir.Value:
        builder = code.builder
        if ufunc is np.power and output.kind == "i":
            message = "Integers to negative integer powers are not allowed."
            code.raise_if(cgutils.is_neg_int(builder, values[1]), ValueError, message)
        if ufunc in _WRAPPING and output.kind == "i":
            return getattr(builder, _WRAPPING[ufunc])(*values)
        result = implementation(code.context, builder, signature, values)
        if ufunc in (np.left_shift, np.right_shift):  # LLVM leaves a shift by the width undefined
            x, width = values[0], values[0].type(8 * output.itemsize - 1)
            keeps_sign = ufunc is np.right_shift and output.kind == "i"
            beyond = builder.ashr(x, width) if keeps_sign else x.type(0)
            result = builder.select(builder.icmp_unsigned(">", values[1], width), beyond, result)
        return result

    return Operation(apply, signature.args, signature.return_type, operands)


def _ufunc(
    ufunc: np.ufunc, typing: Typing, *arguments: Argument, out: Argument | None = None
) -> Emitted | None:
    given = [*arguments, *filter(None, [out])]
    inputs, outputs = given[: ufunc.nin], given[ufunc.nin :]
    if not (typing.follows_numpy or outputs) or len(inputs) < ufunc.nin or not _are_numbers(given):
        return None
    if typing.follows_numpy:
        loop = _loop(ufunc, [_dtype(argument.kind) for argument in inputs])
    elif found := ufunc_find_matching_loop(ufunc, [_number(argument.kind) for argument in inputs]):
        loop = [*found.numpy_inputs, *found.numpy_outputs]
    else:
        return None
    positions = [argument.path[0] for argument in inputs]
    operation = _operation(ufunc, positions, loop)
    kinds = [argument.kind for argument in {each.path: each for each in given}.values()]
    if operation is None or not outputs:
        return None if operation is None else elementwise(operation, kinds)
    target = outputs[0].kind
    if len(outputs) > 1 or not isinstance(target, types.Array) or not target.mutable:
        return None
    if target.ndim < max(getattr(kind, "ndim", 0) for kind in kinds):
        raise CallTypeError(f"the result has more dimensions than its {target.ndim}-d target")
    if typing.follows_numpy and not np.can_cast(loop[-1], as_dtype(target.dtype), "same_kind"):
        raise CallTypeError(
            f"its {operation.result} result cannot be stored in an array of {target.dtype}. "
            "Convert that with astype first"
        )
    return elementwise(operation, kinds, outputs[0].path[0])


def _operator(
    ufunc: np.ufunc, is_in_place: bool, typing: Typing, *operands: Argument
) -> Emitted | None:
    if not (typing.follows_numpy or is_in_place) or len(operands) != ufunc.nin:
        return None
    classes = [python_class(operand.kind) for operand in operands]
    if all(classes) and typing.follows_numpy:
        return (
            _integer_power(typing, *operands) if ufunc is np.power and {*classes} == {int} else None
        )
    out = operands[0] if is_in_place and operands[0].is_array else None
    return _ufunc(ufunc, typing, *operands, out=out)


def _integer_power(typing: Typing, base: Argument, exponent: Argument) -> Emitted:
    """In Python, the exponent's sign decides between an integer and a float."""
    is_negative = getattr(exponent.kind, "literal_value", 0) < 0
    kind = types.float64 if is_negative else types.int64
    power = typing.numba_call(operator.pow, kind, types.int64)

    def emit(code: CallSite) -> ir.Value:
        times = code.value(exponent, types.int64)
        if not is_negative:
            message = "An integer has a negative power. Write the base as a float, such as 2.0."
            code.raise_if(cgutils.is_neg_int(code.builder, times), ValueError, message)
        return code.call(power, [code.value(base, kind), times])

    return Emitted(WEAK[float if is_negative else int], emit)


@rule_for(np.where)
def _where(typing: Typing, condition: Argument, x: Argument, y: Argument) -> Emitted | None:
    given = condition, x, y
    if not typing.follows_numpy or not _are_numbers(given) or not any(a.is_array for a in given):
        return None
    samples = [d(0) if isinstance(d := _dtype(each.kind), type) else d for each in (x, y)]
    kind = from_dtype(np.result_type(*samples))
    inputs, positions = [types.boolean, kind, kind], [each.path[0] for each in given]
    select = Operation(lambda code, values: code.builder.select(*values), inputs, kind, positions)
    return elementwise(select, [each.kind for each in sorted(given, key=lambda each: each.path)])


@rule_for(np.clip, (types.Array, "clip"))
def _clip(typing: Typing, a: Argument, low: Argument, high: Argument) -> Emitted | None:
    bounds = [(f, b) for f, b in ((np.maximum, low), (np.minimum, high)) if not b.is_none]
    if not typing.follows_numpy or not bounds or not _are_numbers([a, *(b for _, b in bounds)]):
        return None
    dtypes = [_dtype(each.kind) for each in (a, *(bound for _, bound in bounds))]
    dtype = np.result_type(*(d(0) if isinstance(d, type) else d for d in dtypes))
    if dtype.kind not in "fc":  # NumPy lets an integer bound lie outside the dtype's range
        return None
    expression: Expression | None = 0
    for ufunc, bound in bounds:
        assert expression is not None
        expression = _operation(ufunc, [expression, bound.path[0]], [dtype] * 3)
    assert isinstance(expression, Operation)
    return elementwise(expression, [a.kind, low.kind, high.kind])


def _register(function: Callable[..., object], ufunc: np.ufunc, is_in_place: bool = False) -> None:
    rule_for(function)(functools.partial(_operator, ufunc, is_in_place))


for _name, _function in (_COMPARISONS | _ARITHMETIC | _UNARY).items():
    _register(getattr(operator, f"__{_name}__"), _function)
for _name, _function in _ARITHMETIC.items():
    _register(getattr(operator, f"__i{_name}__"), _function, is_in_place=True)
_register(abs, np.absolute)
_register(pow, np.power)
for _function in ufunc_db.get_ufuncs():
    if _function.nout == 1:
        rule_for(_function)(functools.partial(_ufunc, _function))
