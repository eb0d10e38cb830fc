"""Rules for the elementwise operations, and for those that only move elements."""

import functools

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from minirt.compile import ir
from minirt.compile.passes.updates import number_in
from minirt.compile.random.generators import high_product
from minirt.compile.stablehlo import complex_numbers
from minirt.compile.stablehlo.attributes import constant_of
from minirt.compile.stablehlo.hlo_ops import HloOp, Rule

_REDUCTIONS = ("reduce", "reduce_window", "all_reduce", "reduce_scatter", "scatter")


def _constant(hlo: HloOp) -> ir.Value:
    ((dtype, shape),) = hlo.types
    elements = constant_of(hlo.op, dtype)
    if elements.size == 1:
        return hlo.b.full(shape, elements[0], dtype)
    return hlo.b.constant(elements.reshape(hlo.shape), dtype)


def _arithmetic(name: str) -> Rule:
    def rule(hlo: HloOp) -> ir.Value:
        if name in complex_numbers.FUNCTIONS and hlo.dtype.kind == "c":
            return complex_numbers.FUNCTIONS[name](hlo.b, *hlo.operands)
        return hlo.b.elementwise(name, *hlo.operands)

    return rule


def _power(hlo: HloOp) -> ir.Value:
    """As in XLA, the usual constant exponents take no logarithm."""
    b, op, (x, y) = hlo.b, hlo.b.elementwise, hlo.operands
    if x.dtype.kind == "c":
        return complex_numbers.FUNCTIONS["power"](b, x, y)
    exponent = number_in(y) if x.dtype in (np.float32, np.float64) else None
    if exponent in (1, 2, 3):
        return functools.reduce(functools.partial(op, "multiply"), [x] * int(abs(exponent)))
    if exponent in (0.5, -0.5):  # Unlike a root, a power of -0 or -inf is positive.
        infinity = b.constant(np.inf, x.dtype)
        x = b.select(b.compare("EQ", x, op("negate", infinity)), infinity, op("abs", op("sqrt", x)))
    if exponent in (-0.5, -1):
        return op("divide", b.constant(1, x.dtype), x)
    return x if exponent == 0.5 else op("power", x, y)


def _extreme(hlo: HloOp, name: str, x: ir.Value, y: ir.Value) -> ir.Value:
    """`maximum` or `minimum`, with -0 below 0. A reduction's body stays the one operation for which
    there are fast loops and collectives."""
    b, dtype, parent = hlo.b, hlo.dtype, hlo.op.parent
    either = b.elementwise(name, x, y)
    if ir.kind(dtype) != "f" or (parent and parent.name.removeprefix("stablehlo.") in _REDUCTIONS):
        return either
    bits = [b.bitcast_convert(each, f"u{dtype.itemsize}") for each in (x, y)]
    of_equals = b.elementwise("and" if name == "maximum" else "or", *bits)
    return b.select(b.compare("EQ", x, y), b.bitcast_convert(of_equals, dtype), either)


def _clamp(hlo: HloOp) -> ir.Value:
    low, x, high = hlo.operands
    return _extreme(hlo, "minimum", _extreme(hlo, "maximum", x, low), high)


def _borrowed(ufunc: str, if_real: str | None = None) -> Rule:
    def rule(hlo: HloOp) -> ir.Value:
        if if_real and hlo.dtype.kind != "c":
            return hlo.b.elementwise(if_real, *hlo.operands)
        x = hlo.b.convert(hlo.operands[0], ir.widened(hlo.dtype))
        return hlo.b.convert(hlo.b.ufunc(f"numpy.{ufunc}", [x], [x.type])[0], hlo.dtype)

    return rule


def _exp2(hlo: HloOp) -> ir.Value:
    """Exact for whole numbers, which `exp(x * log(2))` is not."""
    b, (x,) = hlo.b, hlo.operands
    if x.dtype.kind == "c":
        return b.ufunc("numpy.exp2", [x], [x.type])[0]
    return b.elementwise("power", b.full(x.shape, 2, x.dtype), x)


def _compare(hlo: HloOp) -> ir.Value:
    direction = stablehlo.ComparisonDirectionAttr(hlo["comparison_direction"]).value
    order = hlo.get("compare_type")
    is_total = order is not None and stablehlo.ComparisonTypeAttr(order).value == "TOTALORDER"
    x, y = hlo.operands
    return hlo.b.compare(direction, x, y, total_order=is_total and ir.kind(x.dtype) == "f")


def _bitcast(hlo: HloOp) -> ir.Value:
    """StableHLO packs elements narrower than a byte, the first into the lowest bits."""
    b, (x,), dtype, shape = hlo.b, hlo.operands, hlo.dtype, hlo.shape
    before, after = ir.bit_width(x.dtype), ir.bit_width(dtype)
    if before == after or min(before, after) >= 8:
        return b.bitcast_convert(x, dtype)
    word = np.dtype(f"u{max(x.dtype.itemsize, dtype.itemsize)}")
    bits = b.convert(b.bitcast_convert(x, f"u{x.dtype.itemsize}"), word)
    pieces = shape if after < before else x.shape
    last = len(pieces) - 1
    width = b.constant(min(before, after), word)
    places = b.elementwise("multiply", b.iota(word, pieces, last), width)
    if after < before:
        whole = b.broadcast_in_dim(bits, pieces, range(last))
        bits = b.elementwise("shift_right_logical", whole, places)
    else:
        shifted = b.elementwise("shift_left", bits, places)
        (bits,) = b.reduce([shifted], [b.constant(0, word)], [last], "or")
    return b.bitcast_convert(b.convert(bits, f"u{dtype.itemsize}"), dtype)


def _broadcast(hlo: HloOp) -> ir.Value:
    (x,), shape = hlo.operands, hlo.shape
    return hlo.b.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


def _slice(hlo: HloOp) -> ir.Value:
    return hlo.b.slice(hlo.operands[0], hlo["start_indices"], hlo.shape, hlo["strides"])


def _pad(hlo: HloOp) -> ir.Value:
    x, value = hlo.operands
    edges = hlo["edge_padding_low"], hlo["edge_padding_high"], hlo["interior_padding"]
    return hlo.b.pad(x, value, *edges)


def _reduce_precision(hlo: HloOp) -> ir.Value:
    return hlo.b.reduce_precision(hlo.operands[0], hlo["exponent_bits"], hlo["mantissa_bits"])


RULES: dict[str, Rule] = {
    **{name: _arithmetic(name) for name in ir.ARITHMETIC},
    **{f"mhlo.a{name}": _borrowed(f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    **{f"mhlo.a{name}": _borrowed(f"arc{name}", f"a{name}") for name in ("sin", "cos")},
    "power": _power,
    "exp2": _exp2,
    "log2": _borrowed("log2"),
    "mhlo.sinh": _borrowed("sinh"),
    "mhlo.cosh": _borrowed("cosh"),
    "mhlo.erf": _arithmetic("erf"),
    "chlo.erf": _arithmetic("erf"),
    "mhlo.mulhi": lambda hlo: high_product(hlo.b, *hlo.operands),
    "constant": _constant,
    "sdy.constant": _constant,
    "compare": _compare,
    "select": lambda hlo: hlo.b.select(*hlo.operands),
    "maximum": lambda hlo: _extreme(hlo, "maximum", *hlo.operands),
    "minimum": lambda hlo: _extreme(hlo, "minimum", *hlo.operands),
    "clamp": _clamp,
    "convert": lambda hlo: hlo.b.convert(hlo.operands[0], hlo.dtype),
    "bitcast_convert": _bitcast,
    "reduce_precision": _reduce_precision,
    "iota": lambda hlo: hlo.b.iota(hlo.dtype, hlo.shape, hlo["iota_dimension"]),
    "broadcast": _broadcast,
    "broadcast_in_dim": lambda hlo: hlo.b.broadcast_in_dim(
        hlo.operands[0], hlo.shape, hlo["broadcast_dimensions"]
    ),
    "reshape": lambda hlo: hlo.b.reshape(hlo.operands[0], hlo.shape),
    "transpose": lambda hlo: hlo.b.transpose(hlo.operands[0], hlo["permutation"]),
    "reverse": lambda hlo: hlo.b.reverse(hlo.operands[0], hlo["dimensions"]),
    "slice": _slice,
    "dynamic_slice": lambda hlo: hlo.b.dynamic_slice(hlo.operands[0], hlo.operands[1:], hlo.shape),
    "dynamic_update_slice": lambda hlo: hlo.b.dynamic_update_slice(
        hlo.operands[0], hlo.operands[1], hlo.operands[2:]
    ),
    "pad": _pad,
    "concatenate": lambda hlo: hlo.b.concatenate(hlo.operands, hlo["dimension"]),
    "get_dimension_size": lambda hlo: hlo.b.constant(
        hlo.operands[0].shape[hlo["dimension"]], np.int32
    ),
}
