"""Rules for the elementwise operations, and for those that only move elements."""

import numpy as np
from jaxlib.mlir.dialects import stablehlo

from minirt.compile import ir
from minirt.compile.stablehlo import complex_numbers
from minirt.compile.stablehlo.attributes import constant_of
from minirt.compile.stablehlo.nodes import Node, Rule

_REDUCTIONS = ("reduce", "reduce_window", "all_reduce", "reduce_scatter", "scatter")


def _constant(node: Node) -> ir.Value:
    ((dtype, shape),) = node.types
    elements = constant_of(node.op, dtype)
    if elements.size == 1:
        return node.b.full(shape, elements[0], dtype)
    return node.b.constant(elements.reshape(node.shape), dtype)


def _arithmetic(name: str) -> Rule:
    def rule(node: Node) -> ir.Value:
        if name in complex_numbers.FUNCTIONS and node.dtype.kind == "c":
            return complex_numbers.FUNCTIONS[name](node.b, *node.operands)
        return node.b.elementwise(name, *node.operands)

    return rule


def _extreme(node: Node, name: str, x: ir.Value, y: ir.Value) -> ir.Value:
    """`maximum` or `minimum`, with -0 below 0. A reduction's body stays the one operation for which
    there are fast loops and collectives."""
    b, dtype, parent = node.b, node.dtype, node.op.parent
    either = b.elementwise(name, x, y)
    if ir.kind(dtype) != "f" or (parent and parent.name.removeprefix("stablehlo.") in _REDUCTIONS):
        return either
    bits = [b.bitcast_convert(each, f"u{dtype.itemsize}") for each in (x, y)]
    of_equals = b.elementwise("and" if name == "maximum" else "or", *bits)
    return b.select(b.compare("EQ", x, y), b.bitcast_convert(of_equals, dtype), either)


def _clamp(node: Node) -> ir.Value:
    low, x, high = node.operands
    return _extreme(node, "minimum", _extreme(node, "maximum", x, low), high)


def _borrowed(ufunc: str, if_real: str | None = None) -> Rule:
    def rule(node: Node) -> ir.Value:
        if if_real and node.dtype.kind != "c":
            return node.b.elementwise(if_real, *node.operands)
        x = node.b.convert(node.operands[0], ir.widened(node.dtype))
        return node.b.convert(node.b.ufunc(f"numpy.{ufunc}", [x], [x.type])[0], node.dtype)

    return rule


def _exp2(node: Node) -> ir.Value:
    """Exact for whole numbers, which `exp(x * log(2))` is not."""
    b, (x,) = node.b, node.operands
    if x.dtype.kind == "c":
        return b.ufunc("numpy.exp2", [x], [x.type])[0]
    return b.elementwise("power", b.full(x.shape, 2, x.dtype), x)


def _multiply_high(node: Node) -> ir.Value:
    """The upper half of the full product, from the products of the operands' halves."""
    b, dtype = node.b, node.dtype
    op, half = b.elementwise, ir.bit_width(dtype) // 2
    shift = "shift_right_arithmetic" if ir.kind(dtype) == "i" else "shift_right_logical"

    def high(x: ir.Value, shift: str = shift) -> ir.Value:
        return op(shift, x, b.constant(half, dtype))

    def low(x: ir.Value) -> ir.Value:
        return op("and", x, b.constant((1 << half) - 1, dtype))

    x, y = node.operands
    carry = high(op("multiply", low(x), low(y)), "shift_right_logical")
    first = op("add", op("multiply", high(x), low(y)), carry)
    second = op("add", op("multiply", low(x), high(y)), low(first))
    return op("add", op("add", op("multiply", high(x), high(y)), high(first)), high(second))


def _compare(node: Node) -> ir.Value:
    direction = stablehlo.ComparisonDirectionAttr(node["comparison_direction"]).value
    order = node.get("compare_type")
    is_total = order is not None and stablehlo.ComparisonTypeAttr(order).value == "TOTALORDER"
    x, y = node.operands
    return node.b.compare(direction, x, y, total_order=is_total and ir.kind(x.dtype) == "f")


def _bitcast(node: Node) -> ir.Value:
    """StableHLO packs elements narrower than a byte, the first into the lowest bits."""
    b, (x,), dtype, shape = node.b, node.operands, node.dtype, node.shape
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


def _broadcast(node: Node) -> ir.Value:
    (x,), shape = node.operands, node.shape
    return node.b.broadcast_in_dim(x, shape, range(len(shape) - x.ndim, len(shape)))


def _slice(node: Node) -> ir.Value:
    return node.b.slice(node.operands[0], node["start_indices"], node.shape, node["strides"])


def _pad(node: Node) -> ir.Value:
    x, value = node.operands
    edges = node["edge_padding_low"], node["edge_padding_high"], node["interior_padding"]
    return node.b.pad(x, value, *edges)


def _reduce_precision(node: Node) -> ir.Value:
    return node.b.reduce_precision(node.operands[0], node["exponent_bits"], node["mantissa_bits"])


RULES: dict[str, Rule] = {
    **{name: _arithmetic(name) for name in ir.ARITHMETIC},
    **{f"mhlo.a{name}": _borrowed(f"arc{name}") for name in ("sinh", "cosh", "tanh")},
    **{f"mhlo.a{name}": _borrowed(f"arc{name}", f"a{name}") for name in ("sin", "cos")},
    "exp2": _exp2,
    "log2": _borrowed("log2"),
    "mhlo.sinh": _borrowed("sinh"),
    "mhlo.cosh": _borrowed("cosh"),
    "mhlo.erf": _arithmetic("erf"),
    "chlo.erf": _arithmetic("erf"),
    "mhlo.mulhi": _multiply_high,
    "constant": _constant,
    "sdy.constant": _constant,
    "compare": _compare,
    "select": lambda node: node.b.select(*node.operands),
    "maximum": lambda node: _extreme(node, "maximum", *node.operands),
    "minimum": lambda node: _extreme(node, "minimum", *node.operands),
    "clamp": _clamp,
    "convert": lambda node: node.b.convert(node.operands[0], node.dtype),
    "bitcast_convert": _bitcast,
    "reduce_precision": _reduce_precision,
    "iota": lambda node: node.b.iota(node.dtype, node.shape, node["iota_dimension"]),
    "broadcast": _broadcast,
    "broadcast_in_dim": lambda node: node.b.broadcast_in_dim(
        node.operands[0], node.shape, node["broadcast_dimensions"]
    ),
    "reshape": lambda node: node.b.reshape(node.operands[0], node.shape),
    "transpose": lambda node: node.b.transpose(node.operands[0], node["permutation"]),
    "reverse": lambda node: node.b.reverse(node.operands[0], node["dimensions"]),
    "slice": _slice,
    "dynamic_slice": lambda node: node.b.dynamic_slice(
        node.operands[0], node.operands[1:], node.shape
    ),
    "dynamic_update_slice": lambda node: node.b.dynamic_update_slice(
        node.operands[0], node.operands[1], node.operands[2:]
    ),
    "pad": _pad,
    "concatenate": lambda node: node.b.concatenate(node.operands, node["dimension"]),
    "get_dimension_size": lambda node: node.b.constant(
        node.operands[0].shape[node["dimension"]], np.int32
    ),
}
