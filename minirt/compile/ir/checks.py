"""What each operation requires of its operands. Lengths are compared where both are constants."""

import math
from collections.abc import Iterable, Sequence

from minirt.compile.ir.dtypes import BOOL, INDEX, kind
from minirt.compile.ir.elementwise import ARITHMETIC, DIRECTIONS
from minirt.compile.ir.values import Length, Op, Region, Type, Value


class Violation(Exception):
    pass


def require(condition: bool, rule: str) -> None:
    if not condition:
        raise Violation(rule)


def _constants(lengths: Iterable[Length]) -> list[int]:
    return [n for n in lengths if isinstance(n, int)]


def _same_shape(*shapes: Sequence[Length]) -> None:
    require(len({len(shape) for shape in shapes}) <= 1, "the ranks differ")
    for lengths in zip(*shapes, strict=True):
        require(len(set(_constants(lengths))) <= 1, "the lengths differ")


def _same_dtype(*values: Value) -> None:
    require(len({x.dtype for x in values}) == 1, "the dtypes differ")


def _returns(region: Region, types: Sequence[Type]) -> None:
    dtypes = [x.dtype for x in region.results]
    require(dtypes == [t.dtype for t in types], f"a region returns {list(region.results)}")
    for result, expected in zip(region.results, types, strict=True):
        _same_shape(result.shape, expected.shape)


def _axes(axes: Sequence[int], rank: int) -> None:
    require(len(set(axes)) == len(axes), "an axis is repeated")
    require(all(0 <= axis < rank for axis in axes), "an axis is out of range")


def elementwise(op: Op) -> None:
    _same_shape(op.result.shape, *(x.shape for x in op.operands))
    _same_dtype(*op.operands[op.name == "select" :])
    if op.name in ARITHMETIC:
        count, kinds = ARITHMETIC[op.name]
        require(len(op.operands) == count, f"it takes {count} operand(s)")
        require(kind(op.operands[0].dtype) in kinds, "it is not defined for this dtype")
    elif op.name == "select":
        require(op.operands[0].dtype == BOOL, "the condition is not bool")
    elif op.name == "compare":
        require(op.attrs["direction"] in DIRECTIONS, f"the directions are {DIRECTIONS}")


def broadcast(op: Op) -> None:
    (x,), axes = op.operands, op.attrs["axes"]
    _axes(axes, op.result.ndim)
    require(len(axes) == x.ndim, "each axis of the operand needs a place")
    for n, axis in zip(x.shape, axes, strict=True):
        if n != 1:
            _same_shape([n], [op.result.shape[axis]])


def reshape(op: Op) -> None:
    before, after = op.operands[0].shape, op.result.shape
    if len(_constants(before + after)) == len(before + after):
        sizes = {math.prod(_constants(before)), math.prod(_constants(after))}
        require(len(sizes) == 1, "the number of elements changes")


def transpose(op: Op) -> None:
    _axes(op.attrs["permutation"], op.result.ndim)
    require(op.result.ndim == op.operands[0].ndim, "the permutation is incomplete")


def window(op: Op) -> None:
    whole, part = op.operands[0], op.result if op.name == "slice" else op.operands[1]
    _same_dtype(whole, part)
    columns = (whole.shape, part.shape, op.attrs["starts"], op.attrs["strides"])
    require(all(len(column) == whole.ndim for column in columns), "the ranks differ")
    for lengths in zip(*columns, strict=True):
        if len(_constants(lengths)) == 4 and lengths[1]:
            n, size, start, stride = _constants(lengths)
            fits = start >= 0 and stride > 0 and start + (size - 1) * stride < n
            require(fits, "the slice is out of bounds")


def pad(op: Op) -> None:
    _same_dtype(*op.operands)
    require(op.operands[1].ndim == 0, "the padding value is not a scalar")


def concatenate(op: Op) -> None:
    axis = op.attrs["axis"]
    _axes([axis], op.result.ndim)
    _same_dtype(*op.operands)
    _same_shape(*(x.shape[:axis] + x.shape[axis + 1 :] for x in op.operands))


def combining(op: Op) -> None:
    _returns(op.regions[-1], [Type(x.dtype) for x in op.results])
    count = len(op.results)
    _same_shape(*(x.shape for x in op.operands[:count]))
    if op.name == "reduce":
        inits = [x.type for x in op.operands[count:]]
        require(inits == [Type(x.dtype) for x in op.results], "the inits do not match")
        _axes(op.attrs["axes"], op.operands[0].ndim)
    if op.name == "cumulative":
        _axes([op.attrs["axis"]], op.operands[0].ndim)
    if op.name == "scatter":
        require(kind(op.operands[count].dtype) in "iu", "the indices are not integers")
        for x, update in zip(op.operands[:count], op.operands[count + 1 :], strict=True):
            _same_dtype(x, update)


def sort(op: Op) -> None:
    _same_shape(*(x.shape for x in op.operands))
    _axes([op.attrs["axis"]], op.operands[0].ndim)
    for comparator in op.regions:
        _returns(comparator, [Type(BOOL)])


def dot(op: Op) -> None:
    _same_dtype(*op.operands)
    paired = []
    for side, x in enumerate(op.operands):
        axes = op.attrs["contracting"][side] + op.attrs["batch"][side]
        _axes(axes, x.ndim)
        paired.append([x.shape[axis] for axis in axes])
    _same_shape(*paired)


def loop(op: Op) -> None:
    _returns(op.regions[0], [Type(BOOL)])
    _returns(op.regions[1], [x.type for x in op.operands])


def case(op: Op) -> None:
    (index,) = op.operands
    require(index.ndim == 0 and kind(index.dtype) in "biu", "the index is not an integer scalar")
    for branch in op.regions:
        _returns(branch, [x.type for x in op.results])


def check(op: Op) -> None:
    require(op.operands[0].type == Type(BOOL), "the condition is not a bool scalar")
    require(all(x.type == Type(INDEX) for x in op.operands[1:]), "a detail is not an int64")


def collective(op: Op) -> None:
    positions = sorted(position for group in op.attrs["groups"] for position in group)
    require(positions == list(range(len(positions))), "each device must be in exactly one group")
    for body in op.regions:
        combining(op)
        require(not body.captures(), "the body uses a value from outside")


def permute(op: Op) -> None:
    for ends in zip(*op.attrs["pairs"], strict=True):
        require(len(set(ends)) == len(ends), "a source or a target is repeated")


def unconstrained(op: Op) -> None:
    """The builder derives or is told all of this operation's types."""


def iota(op: Op) -> None:
    _axes([op.attrs["axis"]], op.result.ndim)


def reverse(op: Op) -> None:
    _axes(op.attrs["axes"], op.result.ndim)


def windows(op: Op) -> None:
    _axes([op.attrs["axis"]], op.operands[0].ndim)
    require(op.result.ndim == op.operands[0].ndim + 1, "the windows have no axis of their own")


def gather(op: Op) -> None:
    require(kind(op.operands[1].dtype) in "iu", "the indices are not integers")


def convolution(op: Op) -> None:
    _same_dtype(*op.operands)
