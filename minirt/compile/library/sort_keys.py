"""Finds the keys that a sort's comparator compares, and turns keys into unsigned digits."""

from typing import NamedTuple

import numpy as np

from minirt.compile import ir


class Key(NamedTuple):
    value: ir.Value
    is_descending: bool = False
    is_total: bool = False
    """For floats: whether the order is IEEE's total one, and not NumPy's."""


def keys_of(b: ir.Builder, op: ir.Op) -> list[Key] | None:
    """The arrays that `op` orders lexicographically, or None if it compares in another way."""
    if not op.regions:
        return [Key(x) for x in op.operands[: op.attrs["num_keys"]]]
    (comparator,) = op.regions
    if any(each.name not in ir.ELEMENTWISE and each.name != "constant" for each in comparator.ops):
        return None
    scalars = _Comparator(comparator).keys(comparator.results[0])
    if scalars is None:
        return None
    shape = op.operands[0].shape
    arrays = {x: op.operands[i // 2] for i, x in enumerate(comparator.parameters)}

    def on_arrays(x: ir.Value) -> ir.Value:
        if x not in arrays:
            if x.op is None or x.op not in comparator.ops:
                arrays[x] = b.broadcast_in_dim(x, shape, ())
            elif x.op.name == "constant":
                arrays[x] = b.full(shape, x.op.attrs["value"], x.dtype)
            else:
                operands = [on_arrays(each) for each in x.op.operands]
                (arrays[x],) = b.emit(x.op.name, operands, [ir.Type(x.dtype, shape)], x.op.attrs)
        return arrays[x]

    return [key._replace(value=on_arrays(key.value)) for key in map(_in_numpy_order, scalars)]


def _operands(x: ir.Value, name: str, **attrs: object) -> tuple[ir.Value, ...]:
    """The operands of the operation that defines `x`, if it is the one described."""
    matches = x.op and x.op.name == name and all(x.op.attrs[k] == v for k, v in attrs.items())
    return x.op.operands if x.op and matches else ()


def _is_constant(x: ir.Value, number: float) -> bool:
    if x.op is None or x.op.name != "constant":
        return False
    return x.op.attrs["value"].tobytes() == np.array(number, x.dtype).tobytes()


def _in_numpy_order(key: Key) -> Key:
    """JAX spells NumPy's order as the total order of `nan if x != x else 0 if x == 0 else x`."""
    if key.is_total and (outer := _operands(key.value, "select")):
        is_nan, nan, rest = outer
        if inner := _operands(rest, "select"):
            is_zero, zero, x = inner
            if (
                _operands(is_nan, "compare", direction="NE", total_order=False) == (x, x)
                and _operands(is_zero, "compare", direction="EQ", total_order=False) == (x, zero)
                and _is_constant(nan, np.nan)
                and _is_constant(zero, 0)
            ):
                return Key(x, key.is_descending)
    return key


class _Comparator:
    def __init__(self, region: ir.Region) -> None:
        self._ops = set(region.ops)
        self._partners = dict(zip(region.parameters[::2], region.parameters[1::2], strict=True))
        self._parameters = set(region.parameters)

    def keys(self, result: ir.Value) -> list[Key] | None:
        """Matches `f(x) < f(y)`, and `f(x) < f(y) or (f(x) == f(y) and rest)`."""
        if either := _operands(result, "or"):
            strict, tie = either
            first, both = self.keys(strict), _operands(tie, "and")
            if not (first and both and strict.op and strict.op.name == "compare"):
                return None
            equal = _operands(both[0], "compare", direction="EQ", total_order=first[0].is_total)
            rest = self.keys(both[1]) if set(equal) == set(strict.op.operands) else None
            return first + rest if rest else None
        if result.op is None or result.op.name != "compare":
            return None
        direction, is_total = result.op.attrs["direction"], result.op.attrs["total_order"]
        smaller, larger = result.op.operands[:: 1 if direction == "LT" else -1]
        if direction in ("LT", "GT"):
            if self._mirrors(smaller, larger):
                return [Key(smaller, False, is_total)]
            if self._mirrors(larger, smaller):
                return [Key(larger, True, is_total)]
        return None

    def _mirrors(self, x: ir.Value, y: ir.Value) -> bool:
        """Whether `y` is to the right element what `x` is to the left one."""
        if x in self._parameters or self._partners.get(x) is y:
            return self._partners.get(x) is y
        if x.op is None or x.op not in self._ops or x.op.name == "constant":
            return x is y
        if y.op is None or (x.op.name, x.dtype) != (y.op.name, y.dtype) or x.op.attrs != y.op.attrs:
            return False
        if not all(map(self._mirrors, x.op.operands, y.op.operands)):
            return False
        self._partners[x] = y
        return True


def unsigned_key(b: ir.Builder, x: ir.Value, is_total: bool) -> ir.Value:
    """Unsigned integers in the order of the real `x`."""
    x = b.convert(x, ir.widened(x.dtype)) if x.dtype.itemsize == 1 else x
    if x.dtype.kind in "bu":
        return b.convert(x, f"u{x.dtype.itemsize}")
    dtype, width = np.dtype(f"u{x.dtype.itemsize}"), 8 * x.dtype.itemsize
    bits, sign = b.bitcast_convert(x, dtype), b.constant(1 << width - 1, dtype)
    if x.dtype.kind == "i":
        return b.elementwise("xor", bits, sign)
    is_negative = b.compare("GE" if is_total else "GT", bits, sign)  # -0 is 0 in NumPy's order
    key = b.select(is_negative, b.elementwise("not", bits), b.elementwise("or", bits, sign))
    return (
        key if is_total else b.select(b.compare("NE", x, x), b.constant(2**width - 1, dtype), key)
    )


def digits_of(b: ir.Builder, key: Key) -> list[ir.Value]:
    """uint32 and uint64 arrays that order as `key` does, the most significant first."""
    parts = [key.value]
    if key.value.dtype.kind == "c":  # NumPy orders by which parts are NaN, and then by the parts
        parts = [b.elementwise(name, key.value) for name in ("real", "imag")]
        real, imag = (b.convert(b.compare("NE", part, part), np.uint8) for part in parts)
        parts.insert(0, b.elementwise("add", b.elementwise("add", real, real), imag))
    digits = []
    for part in parts:
        word = unsigned_key(b, part, key.is_total)
        word = b.elementwise("not", word) if key.is_descending else word
        digits.append(word if word.dtype.itemsize == 8 else b.convert(word, np.uint32))
    return digits
