"""What operations cost: flops and bytes as XLA counts them, and instructions for the compiler."""

import math
from collections.abc import Callable, Iterable
from typing import TypeAlias

from minirt.compile.ir.dtypes import kind
from minirt.compile.ir.target import target
from minirt.compile.ir.values import Length, Op, Value

Size: TypeAlias = Callable[[Iterable[Length]], int]
"""Multiplies lengths. It supplies a number for each one that is not a constant."""
Cost: TypeAlias = Callable[[Op, Size], float]

_INSTRUCTIONS = {
    1: "add subtract multiply fma negate abs and or xor not compare select convert real imag "
    "complex bitcast_convert floor ceil round_nearest_even popcnt count_leading_zeros",
    2: "maximum minimum is_finite shift_left shift_right_arithmetic shift_right_logical",
    4: "sign round_nearest_afz reduce_precision",
    10: "divide sqrt",
    20: "rsqrt exponential exponential_minus_one log log_plus_one tanh logistic",
}
_BY_NAME = {name: count for count, names in _INSTRUCTIONS.items() for name in names.split()}
_OTHER_FUNCTIONS = 40


def instructions(op: Op) -> int:
    """Roughly how many an elementwise operation takes, for one register of elements."""
    count, dtype = _BY_NAME.get(op.name, _OTHER_FUNCTIONS), op.operands[-1].dtype
    if kind(dtype) in "iu" and op.name in ("divide", "remainder"):
        return 20
    if dtype.kind == "c" and op.name not in ("real", "imag"):
        return {"multiply": 6, "abs": 20}.get(op.name, 2 * count)
    return count


def is_transcendental(op: Op) -> bool:
    return kind(op.result.dtype) in "fc" and _BY_NAME.get(op.name, _OTHER_FUNCTIONS) >= 20


def static_size(lengths: Iterable[Length], unknown: float = math.inf) -> float:
    """Their product, in which `unknown` stands for each that is not a constant."""
    factors = [n if isinstance(n, int) else unknown for n in lengths]
    return 0 if 0 in factors else math.prod(factors)


def is_cheaper_than_storing(op: Op, copies: int) -> bool:
    """Whether computing an element in so many places takes less time than writing it once."""
    itemsize = op.result.dtype.itemsize
    lanes = target().lanes(itemsize // 2 if op.result.dtype.kind == "c" else itemsize)
    return target().cycles(copies * instructions(op), lanes, 0) <= target().cycles(0, 1, itemsize)


def factorisation_cycles(longer: int, shorter: int) -> int:
    """For one call of LAPACK on a matrix with these sides."""
    return 300 + longer * shorter * (20 + longer // 8)


def nothing(op: Op, size: Size) -> float:
    return 0


def one_per_result(op: Op, size: Size) -> float:
    return size(op.results[0].shape)


def _body(op: Op) -> int:
    return sum(inner.name != "constant" for region in op.regions for inner in region.walk())


def fold(op: Op, size: Size) -> float:
    return size(op.operands[0].shape) * _body(op)


def scatter(op: Op, size: Size) -> float:
    return size(op.operands[-1].shape) * _body(op)


def window(op: Op, size: Size) -> float:
    return size(op.operands[1].shape) * math.prod(op.attrs["window"]) * _body(op)


def sort(op: Op, size: Size) -> float:
    shape = op.operands[0].shape
    return size(shape) * math.log2(max(size([shape[op.attrs["axis"]]]), 1))


def product(op: Op, size: Size) -> float:
    summed = (op.operands[0].shape[axis] for axis in op.attrs["contracting"][0])
    return 2 * size(op.result.shape) * size(summed)


def convolution(op: Op, size: Size) -> float:
    return 2 * size(op.result.shape) * size(op.operands[1].shape[:-1])


def fft(op: Op, size: Size) -> float:
    return 5 * size(op.result.shape) * math.log2(max(size(op.attrs["lengths"]), 1))


def routine(op: Op, size: Size) -> float:
    """A factorisation does about a row's worth of work for each element, and a sparse product
    two operations for each term. Others are unknown."""
    name = op.attrs.get("config", {}).get("target", op.attrs.get("target", ""))
    if name.startswith("sparse_"):
        return 2 * size(op.operands[2].shape) * size(op.operands[-1].shape[1:])
    is_factorisation = name.startswith("lapack") or ".linalg." in op.attrs.get("name", "")
    if not is_factorisation:
        return sum(size(x.shape) for x in op.results[:1])
    shape = max((x.shape for x in op.operands), key=size)
    return size(shape) * min((size([n]) for n in shape[-2:]), default=1)


def nbytes(values: Iterable[Value], size: Size) -> int:
    return sum(size(x.shape) * x.dtype.itemsize for x in values)


def all_bytes(op: Op, size: Size) -> float:
    return nbytes((*op.operands, *op.results), size)


def selected_bytes(op: Op, size: Size) -> float:
    """Of its first operand, it reads only what it returns."""
    return nbytes((*op.operands[1:], *op.results, *op.results), size)


def updated_bytes(op: Op, size: Size) -> float:
    """Of the arrays that it changes in place, it touches only what the updates cover."""
    count = len(op.results)
    return nbytes((*op.operands[count:], *op.operands[-count:]), size)
