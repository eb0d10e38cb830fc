"""Checks that a function is well formed. Lengths are compared where both are constants."""

import math
from collections.abc import Callable, Iterable, Sequence

from minirt.compile.ir.dtypes import BOOL, INDEX, kind
from minirt.compile.ir.elementwise import ARITHMETIC, DIRECTIONS, ELEMENTWISE
from minirt.compile.ir.values import Function, Length, Op, Region, Type, Value
from minirt.errors import CompileError


class _Violation(Exception):
    pass


def verify(function: Function) -> None:
    """Raise `CompileError`, naming the operation and the rule that it breaks."""
    _region(function, set())


def _region(region: Region, outer: set[Value]) -> None:
    visible = outer | set(region.parameters)
    for op in region.ops:
        try:
            _require(visible.issuperset(op.operands), "an operand is not defined before it")
            for n in op.lengths():
                _require(n in visible, "a length is not defined before it")
                _require(n.type == Type(INDEX), "a length is not an int64 scalar")
            for result in op.results:
                _require(kind(result.dtype) in "biufc", f"{result.dtype} is not supported")
                _require(all(n >= 0 for n in _constants(result.shape)), "a length is negative")
            _require(op.name in _RULES, "there is no such operation")
            _RULES[op.name](op)
        except _Violation as violation:
            raise CompileError(
                f"The operation {op.name} of {list(op.operands)} with {dict(op.attrs)} is "
                f"malformed: {violation}."
            ) from None
        for inner in op.regions:
            _region(inner, visible)
        visible.update(op.results)
    if not visible.issuperset(region.results):
        raise CompileError("A region returns a value that is not defined in or around it.")


def _require(condition: bool, rule: str) -> None:
    if not condition:
        raise _Violation(rule)


def _constants(lengths: Iterable[Length]) -> list[int]:
    return [n for n in lengths if isinstance(n, int)]


def _same_shape(*shapes: Sequence[Length]) -> None:
    _require(len({len(shape) for shape in shapes}) <= 1, "the ranks differ")
    for lengths in zip(*shapes, strict=True):
        _require(len(set(_constants(lengths))) <= 1, "the lengths differ")


def _same_dtype(*values: Value) -> None:
    _require(len({x.dtype for x in values}) == 1, "the dtypes differ")


def _returns(region: Region, types: Sequence[Type]) -> None:
    dtypes = [x.dtype for x in region.results]
    _require(dtypes == [t.dtype for t in types], f"a region returns {list(region.results)}")
    for result, expected in zip(region.results, types, strict=True):
        _same_shape(result.shape, expected.shape)


def _axes(axes: Sequence[int], rank: int) -> None:
    _require(len(set(axes)) == len(axes), "an axis is repeated")
    _require(all(0 <= axis < rank for axis in axes), "an axis is out of range")


def _elementwise(op: Op) -> None:
    _same_shape(op.result.shape, *(x.shape for x in op.operands))
    _same_dtype(*op.operands[op.name == "select" :])
    if op.name in ARITHMETIC:
        count, kinds = ARITHMETIC[op.name]
        _require(len(op.operands) == count, f"it takes {count} operand(s)")
        _require(kind(op.operands[0].dtype) in kinds, "it is not defined for this dtype")
    elif op.name == "select":
        _require(op.operands[0].dtype == BOOL, "the condition is not bool")
    elif op.name == "compare":
        _require(op.attrs["direction"] in DIRECTIONS, f"the directions are {DIRECTIONS}")


def _broadcast(op: Op) -> None:
    (x,), axes = op.operands, op.attrs["axes"]
    _axes(axes, op.result.ndim)
    _require(len(axes) == x.ndim, "each axis of the operand needs a place")
    for n, axis in zip(x.shape, axes, strict=True):
        if n != 1:
            _same_shape([n], [op.result.shape[axis]])


def _reshape(op: Op) -> None:
    before, after = op.operands[0].shape, op.result.shape
    if len(_constants(before + after)) == len(before + after):
        sizes = {math.prod(_constants(before)), math.prod(_constants(after))}
        _require(len(sizes) == 1, "the number of elements changes")


def _transpose(op: Op) -> None:
    _axes(op.attrs["permutation"], op.result.ndim)
    _require(op.result.ndim == op.operands[0].ndim, "the permutation is incomplete")


def _slice(op: Op) -> None:
    whole, part = op.operands[0], op.result if op.name == "slice" else op.operands[1]
    _same_dtype(whole, part)
    columns = (whole.shape, part.shape, op.attrs["starts"], op.attrs["strides"])
    _require(all(len(column) == whole.ndim for column in columns), "the ranks differ")
    for lengths in zip(*columns, strict=True):
        if len(_constants(lengths)) == 4 and lengths[1]:
            n, size, start, stride = _constants(lengths)
            fits = start >= 0 and stride > 0 and start + (size - 1) * stride < n
            _require(fits, "the slice is out of bounds")


def _pad(op: Op) -> None:
    _same_dtype(*op.operands)
    _require(op.operands[1].ndim == 0, "the padding value is not a scalar")


def _concatenate(op: Op) -> None:
    axis = op.attrs["axis"]
    _axes([axis], op.result.ndim)
    _same_dtype(*op.operands)
    _same_shape(*(x.shape[:axis] + x.shape[axis + 1 :] for x in op.operands))


def _combining(op: Op) -> None:
    _returns(op.regions[-1], [Type(x.dtype) for x in op.results])
    count = len(op.results)
    _same_shape(*(x.shape for x in op.operands[:count]))
    if op.name in ("reduce", "reduce_window"):
        inits = [x.type for x in op.operands[count:]]
        _require(inits == [Type(x.dtype) for x in op.results], "the inits do not match")
    if op.name == "reduce":
        _axes(op.attrs["axes"], op.operands[0].ndim)
    if op.name == "cumulative":
        _axes([op.attrs["axis"]], op.operands[0].ndim)
    if op.name == "scatter":
        _require(kind(op.operands[count].dtype) in "iu", "the indices are not integers")
        for x, update in zip(op.operands[:count], op.operands[count + 1 :], strict=True):
            _same_dtype(x, update)


def _sort(op: Op) -> None:
    _same_shape(*(x.shape for x in op.operands))
    _axes([op.attrs["axis"]], op.operands[0].ndim)
    for comparator in op.regions:
        _returns(comparator, [Type(BOOL)])


def _dot(op: Op) -> None:
    _same_dtype(*op.operands)
    paired = []
    for side, x in enumerate(op.operands):
        axes = op.attrs["contracting"][side] + op.attrs["batch"][side]
        _axes(axes, x.ndim)
        paired.append([x.shape[axis] for axis in axes])
    _same_shape(*paired)


def _while(op: Op) -> None:
    _returns(op.regions[0], [Type(BOOL)])
    _returns(op.regions[1], [x.type for x in op.operands])


def _case(op: Op) -> None:
    (index,) = op.operands
    _require(index.ndim == 0 and kind(index.dtype) in "biu", "the index is not an integer scalar")
    for branch in op.regions:
        _returns(branch, [x.type for x in op.results])


def _check(op: Op) -> None:
    _require(op.operands[0].type == Type(BOOL), "the condition is not a bool scalar")
    _require(all(x.type == Type(INDEX) for x in op.operands[1:]), "a detail is not an int64")


def _collective(op: Op) -> None:
    positions = sorted(position for group in op.attrs["groups"] for position in group)
    _require(positions == list(range(len(positions))), "each device must be in exactly one group")
    for body in op.regions:
        _combining(op)
        _require(not body.captures(), "the body uses a value from outside")


def _permute(op: Op) -> None:
    for ends in zip(*op.attrs["pairs"], strict=True):
        _require(len(set(ends)) == len(ends), "a source or a target is repeated")


def _unconstrained(op: Op) -> None:
    """The builder derives or is told all of this operation's types."""


_RULES: dict[str, Callable[[Op], None]] = {
    **dict.fromkeys(ELEMENTWISE, _elementwise),
    **dict.fromkeys(("slice", "update_slice"), _slice),
    **dict.fromkeys(
        ("reduce", "cumulative", "reduce_window", "select_and_scatter", "scatter"), _combining
    ),
    **dict.fromkeys(("all_reduce", "reduce_scatter", "collective_broadcast"), _collective),
    **dict.fromkeys(("all_gather", "all_to_all", "ragged_all_to_all"), _collective),
    **dict.fromkeys(("constant", "dimension", "partition_id", "reinterpret"), _unconstrained),
    **dict.fromkeys(("fft", "ufunc", "custom_call", "call_kernel", "send", "recv"), _unconstrained),
    "iota": lambda op: _axes([op.attrs["axis"]], op.result.ndim),
    "reverse": lambda op: _axes(op.attrs["axes"], op.result.ndim),
    "gather": lambda op: _require(kind(op.operands[1].dtype) in "iu", "indices must be integers"),
    "convolution": lambda op: _same_dtype(*op.operands),
    "broadcast_in_dim": _broadcast,
    "reshape": _reshape,
    "transpose": _transpose,
    "pad": _pad,
    "concatenate": _concatenate,
    "sort": _sort,
    "dot_general": _dot,
    "while": _while,
    "case": _case,
    "check": _check,
    "collective_permute": _permute,
}
