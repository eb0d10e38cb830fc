"""The arithmetic of reductions, compiled for a dtype and an op when first needed."""

import functools
from collections.abc import Iterable

import numpy as np

from minirt.collectives.ops import ELEMENTWISE_REDUCTIONS
from minirt.core.dtypes import KERNEL_DTYPES
from minirt.native.language import elements
from minirt.native.language.functions import CompilationUnit, NativeFunction
from minirt.native.language.intrinsics import copy_bytes, divide, stack, zero_bytes
from minirt.native.language.structs import WORD, Words, round_up

COUNT_DTYPE = np.dtype(np.int32)
"""What a sum of bools gives, as in JAX."""
BITWISE = ("and", "or", "xor")

_LONGEST_ELEMENT = 2 * WORD
_ON_BOOLS = {"min": "prod", "and": "prod", "max": "or"}
"""Ops on bytes that are 0 or 1, whose identities are 0 or 1 too."""


def result_dtype(dtype: np.dtype, op: str) -> np.dtype:
    if op == "mean" and dtype.kind in "biu":
        return np.dtype(np.float64)
    return COUNT_DTYPE if op == "sum" and dtype.kind == "b" else dtype


def is_defined(dtype: np.dtype, op: str) -> bool:
    if op in BITWISE:
        return dtype.kind in "biu"
    return dtype.kind != "c" or op not in ("min", "max")


def _identity(dtype: np.dtype, op: str) -> float:
    if op not in ("min", "max"):
        return {"prod": 1, "and": -1}.get(op, 0)
    if dtype.kind == "f":
        return np.inf if op == "min" else -np.inf
    return np.iinfo(dtype).max if op == "min" else np.iinfo(dtype).min


@functools.cache
def _reduce_op(dtype: np.dtype, op: str) -> NativeFunction[..., None]:
    combine, average = elements.combiner(dtype, op), elements.divider(dtype)
    itemsize, is_mean = dtype.itemsize, op == "mean"
    identities = np.full(_LONGEST_ELEMENT // itemsize, _identity(dtype, op), dtype)
    low, high = identities.view(np.int64).tolist()

    def reduce(
        target: int, sources: Words, members: int, offset: int, nbytes: int, divisor: int
    ) -> None:
        count = divide(nbytes, itemsize)
        if members >= 2:
            first, second = sources[0] + offset, sources[1] + offset
            for index in range(count):
                combine(target, first, second, index)
        elif members == 1:
            copy_bytes(target, sources[0] + offset, nbytes)
        elif low == 0 and high == 0:
            zero_bytes(target, nbytes)
        else:
            identity = Words(stack(_LONGEST_ELEMENT))
            identity[0], identity[1] = low, high
            for index in range(count):
                copy_bytes(target + index * itemsize, identity.address, itemsize)
        for member in range(2, members):
            other = sources[member] + offset
            for index in range(count):
                combine(target, target, other, index)
        if is_mean and divisor > 1:
            for index in range(count):
                average(target, divisor, index)

    return NativeFunction(reduce, CompilationUnit(vectorize=True), variant=f"{op}_{dtype}")


def reduce_op_for(dtype: np.dtype, op: str) -> NativeFunction[..., None]:
    """The `ReduceOp` for operands of `dtype`. Dtypes whose bits behave alike share one."""
    dtype = result_dtype(dtype, op)
    if dtype.kind == "b":
        dtype, op = np.dtype(np.uint8), _ON_BOOLS.get(op, op)
    if dtype.kind == "u" and op not in ("min", "max"):
        dtype = np.dtype(f"i{dtype.itemsize}")
    elif dtype.kind == "c" and op != "prod":
        dtype = np.dtype(f"f{dtype.itemsize // 2}")
    return _reduce_op(dtype, op)


@functools.cache
def converter(given: np.dtype, wanted: np.dtype) -> NativeFunction[..., None] | None:
    """The `Convert` from bools to counts, or from real numbers to float64, if they differ."""
    convert_one = elements.widener(given, wanted)

    def convert(target: int, target_step: int, source: int, source_step: int, count: int) -> None:
        for index in range(count):
            convert_one(target + index * target_step, source + index * source_step)

    unit = CompilationUnit(vectorize=True)
    return None if given == wanted else NativeFunction(convert, unit, variant=f"{given}_{wanted}")


def record_layout(itemsizes: Iterable[int]) -> tuple[list[int], int]:
    """The offset of each operand's element in a joint op's record, and the record's size."""
    offsets, end = [], 0
    for itemsize in itemsizes:
        offsets.append(round_up(end, itemsize))
        end = offsets[-1] + itemsize
    return offsets, 1 << (end - 1).bit_length()


# A kernel that is loaded from bytes asks for these by symbol, without being typed first.
for _dtype in KERNEL_DTYPES:
    for _op in ELEMENTWISE_REDUCTIONS:
        if is_defined(_dtype, _op):
            reduce_op_for(_dtype, _op)
            converter(_dtype, result_dtype(_dtype, _op))
converter(np.dtype(np.float32), np.dtype(np.float64))  # for `sleep`
