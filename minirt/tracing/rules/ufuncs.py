"""NumPy's ufuncs in the IR. Common ones are spelt out, and so fuse; the rest borrow its loops."""

import importlib
from collections.abc import Callable, Sequence

import numpy as np

from minirt.compile import ir
from minirt.core import numpy_internals
from minirt.errors import InvalidArgumentError, UnimplementedError
from minirt.tracing.promotion import FLOAT32
from minirt.tracing.rules.blocks import reduce_block

Rule = Callable[..., ir.Value]


def _named(name: str) -> Rule:
    return lambda b, *xs: b.elementwise(name, *xs)


def _comparison(direction: str) -> Rule:
    return lambda b, x, y: b.compare(direction, x, y)


def _logical(name: str) -> Rule:
    return lambda b, *xs: b.elementwise(name, *(b.convert(x, ir.BOOL) for x in xs))


def _filled(truth: bool) -> Rule:
    return lambda b, x: b.full(x.shape, truth, ir.BOOL)


def _same(b: ir.Builder, x: ir.Value) -> ir.Value:
    return x


def _is(b: ir.Builder, x: ir.Value, direction: str, number: float) -> ir.Value:
    return b.compare(direction, x, b.constant(number, x.dtype))


def _sign(b: ir.Builder, x: ir.Value) -> ir.Value:
    """Unlike the IR's, NumPy's sign of -0.0 is 0.0."""
    return b.select(_is(b, x, "EQ", 0), b.constant(0, x.dtype), b.elementwise("sign", x))


def _trunc(b: ir.Builder, x: ir.Value) -> ir.Value:
    return b.select(_is(b, x, "LT", 0), b.elementwise("ceil", x), b.elementwise("floor", x))


def _conjugate(b: ir.Builder, x: ir.Value) -> ir.Value:
    imag = b.elementwise("negate", b.elementwise("imag", x))
    return b.elementwise("complex", b.elementwise("real", x), imag)


def _ignoring_nan(direction: str) -> Rule:
    def rule(b: ir.Builder, x: ir.Value, y: ir.Value) -> ir.Value:
        keeps = b.elementwise("or", b.compare(direction, x, y), b.compare("NE", y, y))
        return b.select(keeps, x, y)

    return rule


def _with_numpys_ties(rule: Rule) -> Rule:
    """Of 0 and -0, `rule` takes the second, as NumPy does on x86 for all but float16."""
    return lambda b, x, y: rule(b, y, x) if x.dtype == np.float16 else rule(b, x, y)


def _floored(name: str) -> Rule:
    """Integer division that rounds down, and gives 0 for a divisor of 0."""

    def rule(b: ir.Builder, x: ir.Value, y: ir.Value) -> ir.Value:
        result = b.elementwise(name, x, y)
        if x.dtype.kind == "i":
            rest = b.elementwise("remainder", x, y)
            signs_differ = _is(b, b.elementwise("xor", rest, y), "LT", 0)
            is_off = b.elementwise("and", _is(b, rest, "NE", 0), signs_differ)
            step = y if name == "remainder" else b.constant(-1, x.dtype)
            result = b.select(is_off, b.elementwise("add", result, step), result)
        return b.select(_is(b, y, "EQ", 0), b.constant(0, x.dtype), result)

    return rule


def _in_float32_or_more(rule: Rule) -> Rule:
    def widened(b: ir.Builder, *xs: ir.Value) -> ir.Value:
        return b.convert(rule(b, *(b.convert(x, ir.widened(x.dtype)) for x in xs)), xs[0].dtype)

    return widened


def _float_remainder(b: ir.Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    """With the sign of `y`, also if it is zero."""
    rest, is_downward = b.elementwise("remainder", x, y), _is(b, y, "LT", 0)
    is_off = b.compare("NE", _is(b, rest, "LT", 0), is_downward)
    zero = b.select(is_downward, b.constant(-0.0, x.dtype), b.constant(0, x.dtype))
    return b.select(
        _is(b, rest, "EQ", 0), zero, b.select(is_off, b.elementwise("add", rest, y), rest)
    )


def _hypot(b: ir.Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    return b.elementwise("abs", b.elementwise("complex", x, y))


def _integer_power(b: ir.Builder, x: ir.Value, y: ir.Value) -> ir.Value:
    if y.dtype.kind == "i":
        ok = reduce_block(b, _is(b, y, "GE", 0), range(y.ndim), "and")
        b.check(ok, InvalidArgumentError, "Integers to negative integer powers are not allowed.")
    return b.elementwise("power", x, y)


_RULES: dict[str, dict[str, Rule]] = {
    "add": {"b": _named("or"), "iufc": _named("add")},
    "subtract": {"iufc": _named("subtract")},
    "multiply": {"b": _named("and"), "iufc": _named("multiply")},
    "divide": {"f": _named("divide")},
    "floor_divide": {"iu": _floored("divide")},
    "remainder": {"iu": _floored("remainder"), "f": _in_float32_or_more(_float_remainder)},
    "fmod": {"f": _named("remainder")},
    "power": {"iu": _integer_power, "f": _named("power")},
    "hypot": {"f": _in_float32_or_more(_hypot)},
    "cbrt": {"f": _named("cbrt")},
    "negative": {"iufc": _named("negate")},
    "positive": {"iufc": _same},
    "absolute": {"bu": _same, "ifc": _named("abs")},
    "fabs": {"f": _named("abs")},
    "sign": {"iu": _named("sign"), "f": _sign},
    "square": {"iufc": lambda b, x: b.elementwise("multiply", x, x)},
    "reciprocal": {"f": lambda b, x: b.elementwise("divide", b.constant(1, x.dtype), x)},
    "conjugate": {"iuf": _same, "c": _conjugate},
    "maximum": {"b": _named("or"), "iuf": _with_numpys_ties(_named("maximum"))},
    "minimum": {"b": _named("and"), "iuf": _with_numpys_ties(_named("minimum"))},
    "fmax": {"iuf": _with_numpys_ties(_ignoring_nan("GT"))},
    "fmin": {"iuf": _with_numpys_ties(_ignoring_nan("LT"))},
    "sqrt": {"f": _named("sqrt")},
    "exp": {"fc": _named("exponential")},
    "expm1": {"f": _named("exponential_minus_one")},
    "log": {"f": _named("log")},
    "log1p": {"f": _named("log_plus_one")},
    "tanh": {"f": _named("tanh")},
    "sin": {"f": _named("sine")},
    "cos": {"f": _named("cosine")},
    "tan": {"f": _named("tan")},
    "arcsin": {"f": _named("asin")},
    "arccos": {"f": _named("acos")},
    "arctan": {"f": lambda b, x: b.elementwise("atan2", x, b.constant(1, x.dtype))},
    "arctan2": {"f": _named("atan2")},
    "floor": {"biu": _same, "f": _named("floor")},
    "ceil": {"biu": _same, "f": _named("ceil")},
    "trunc": {"biu": _same, "f": _trunc},
    "rint": {"f": _named("round_nearest_even")},
    "isnan": {"biu": _filled(False), "fc": lambda b, x: b.compare("NE", x, x)},
    "isinf": {
        "biu": _filled(False),
        "f": lambda b, x: _is(b, b.elementwise("abs", x), "EQ", np.inf),
    },
    "isfinite": {"biu": _filled(True), "f": _named("is_finite")},
    "signbit": {"f": lambda b, x: _is(b, b.bitcast_convert(x, f"i{x.dtype.itemsize}"), "LT", 0)},
    "bitwise_and": {"biu": _named("and")},
    "bitwise_or": {"biu": _named("or")},
    "bitwise_xor": {"biu": _named("xor")},
    "invert": {"biu": _named("not")},
    "left_shift": {"iu": _named("shift_left")},
    "right_shift": {"i": _named("shift_right_arithmetic"), "u": _named("shift_right_logical")},
    "logical_and": {"biufc": _logical("and")},
    "logical_or": {"biufc": _logical("or")},
    "logical_xor": {"biufc": _logical("xor")},
    "logical_not": {"biufc": _logical("not")},
    "equal": {"biufc": _comparison("EQ")},
    "not_equal": {"biufc": _comparison("NE")},
    "less": {"biuf": _comparison("LT")},
    "less_equal": {"biuf": _comparison("LE")},
    "greater": {"biuf": _comparison("GT")},
    "greater_equal": {"biuf": _comparison("GE")},
}


def emit_ufunc(
    b: ir.Builder, ufunc: np.ufunc, blocks: Sequence[ir.Value], dtypes: Sequence[ir.DType]
) -> Sequence[ir.Value]:
    """`ufunc` of blocks that have one shape and the dtypes of a loop. `dtypes` are the results'."""
    name = _dotted_name(ufunc)
    if len({x.dtype for x in blocks}) == 1:
        for kinds, rule in _RULES.get(name.removeprefix("numpy."), {}).items():
            if ir.kind(blocks[0].dtype) in kinds:
                return [rule(b, *blocks)]
    elif {x.dtype.kind for x in blocks} == {"i", "u"}:
        return [_compare_mixed(b, ufunc, *blocks)]

    def computed_as(dtype: ir.DType) -> ir.DType:
        return FLOAT32 if ir.is_bfloat16(dtype) and ufunc is not np.nextafter else dtype

    types = [ir.Type(computed_as(dtype), blocks[0].shape) for dtype in dtypes]
    results = b.ufunc(name, [b.convert(x, computed_as(x.dtype)) for x in blocks], types)
    return [*map(b.convert, results, dtypes)]


def _compare_mixed(b: ir.Builder, ufunc: np.ufunc, x: ir.Value, y: ir.Value) -> ir.Value:
    """An int64 with a uint64, for which NumPy has loops that round neither."""
    [as_unsigned] = emit_ufunc(b, ufunc, [b.convert(z, np.uint64) for z in (x, y)], [ir.BOOL])
    signed, if_negative = (x, ufunc(-1, 0)) if x.dtype.kind == "i" else (y, ufunc(0, -1))
    return b.select(_is(b, signed, "LT", 0), b.constant(if_negative), as_unsigned)


def _dotted_name(ufunc: np.ufunc) -> str:
    for module in ("numpy", numpy_internals.UFUNCS, "scipy.special"):
        if getattr(importlib.import_module(module), ufunc.__name__, None) is ufunc:
            return f"{module}.{ufunc.__name__}"
    raise UnimplementedError(
        f"The ufunc {ufunc.__name__} is neither NumPy's nor scipy.special's, so it cannot run on "
        "the devices. Call it in a shard_map kernel, or on np.asarray(x)."
    )
