"""The typing of each function in `api.py`: which runtime call it becomes, and what it returns."""

import functools
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
from numba import types

from minirt.collectives import api, calls
from minirt.collectives import reduce_ops_native as reduce_ops
from minirt.collectives.groups import GroupList
from minirt.collectives.groups.resolve import group_key
from minirt.collectives.ops import CUSTOM, ELEMENTWISE_REDUCTIONS, REDUCTIONS
from minirt.compile.kernels.arguments import (
    READ_ONLY_ADVICE,
    Argument,
    CallTypeError,
    IntegerTable,
    register_constant_class,
)
from minirt.compile.kernels.runtime_calls.call import (
    AllocatedResult,
    GroupKey,
    OperandSpec,
    RuntimeCall,
    Word,
)
from minirt.compile.kernels.runtime_calls.joint_ops import LOCATING_OPS, JointOp
from minirt.compile.kernels.runtime_calls.registry import typing_rule
from minirt.core.dtypes import MAX_RANK
from minirt.core.tree_util import Tree, leaves, rebuild, tree_map
from minirt.native.language.functions import NativeFunction

register_constant_class(GroupList)

_Op: TypeAlias = str | Callable[..., object] | types.Callable
_NAMED_OPS = (*(name for name in ELEMENTWISE_REDUCTIONS if name != "mean"), *LOCATING_OPS)
_INT64 = np.dtype(np.int64)
_collective = functools.partial(
    typing_rule, constants=("axis_name", "axis_index_groups", "op", "tiled")
)


def _group_key(axis_name: Argument, groups: Argument, *, in_mesh_order: bool = False) -> GroupKey:
    return GroupKey(group_key(axis_name.constant(), groups.constant(), in_mesh_order))


def _required(argument: Argument) -> Argument:
    if argument.is_none:
        raise CallTypeError(f"the argument {argument.name} is missing")
    return argument


def _checked_out(out: Argument, result: AllocatedResult) -> Argument:
    if not out.is_array:
        raise CallTypeError(f"{out.name} must be an array, but it is {out.kind}")
    given = out.value_type()
    if not given.writable:
        raise CallTypeError(f"{out.name} is read-only. {READ_ONLY_ADVICE}")
    if (given.dtype, given.ndim) != (result.dtype, result.ndim):
        raise CallTypeError(
            f"{out.name} is a {given.ndim}-d {given.dtype} array, but the result is "
            f"{result.ndim}-d "
            f"{result.dtype}. Make it match, or leave out= out"
        )
    return out


def _operands(
    x: Argument, out: Argument | None, operand_for: Callable[[Argument], OperandSpec]
) -> Tree:
    """Nested tuples of operands, shaped like `x`. `None` in `out` has that result allocated."""
    out = None if out is None or out.is_none else out
    if x.is_tuple:
        items = x.items()
        if out is not None and not (out.is_tuple and len(out.items()) == len(items)):
            raise CallTypeError(f"{out.name} must be a tuple of {len(items)}, as {x.name} is")
        outs = [None] * len(items) if out is None else out.items_like(x)
        pairs = zip(items, outs, strict=True)
        return rebuild(x.tree(), [_operands(item, given, operand_for) for item, given in pairs])
    if x.is_none:
        return None
    operand = operand_for(x)
    if out is None:
        return operand
    assert isinstance(operand.target, AllocatedResult)
    return OperandSpec(x, _checked_out(out, operand.target), operand.reduce_op, operand.convert)


def _moved(x: Argument, *, added_dims: int = 0, least_dims: int = 0) -> OperandSpec:
    given = x.value_type()
    if given.ndim < least_dims:
        raise CallTypeError(f"{x.name} has no dimension to cut or join along. Pass an array")
    ndim = given.ndim + added_dims
    if ndim > MAX_RANK:
        raise CallTypeError(f"the result would have {ndim} dimensions, and the limit is {MAX_RANK}")
    return OperandSpec(
        x, AllocatedResult(given.dtype, ndim, ndim > 0 or (x.is_array and not added_dims))
    )


def _reduced(x: Argument, op: str, **dims: int) -> OperandSpec:
    moved = _moved(x, **dims).target
    assert isinstance(moved, AllocatedResult)
    if not reduce_ops.is_defined(moved.dtype, op):
        needed = "bools or integers" if op in reduce_ops.BITWISE else "ordered values"
        cure = "Convert it with astype" if op in reduce_ops.BITWISE else "Reduce np.abs of it"
        raise CallTypeError(f"{op} needs {needed}, but {x.name} is {moved.dtype}. {cure}")
    target = AllocatedResult(reduce_ops.result_dtype(moved.dtype, op), moved.ndim, moved.is_array)
    convert = reduce_ops.converter(moved.dtype, target.dtype)
    return OperandSpec(x, target, reduce_ops.reduce_op_for(moved.dtype, op), convert)


def _op_of(op: Argument) -> _Op:
    if isinstance(op.kind, types.Callable):
        return op.kind
    found = op.constant()
    if not callable(found) and found not in _NAMED_OPS:
        raise CallTypeError(
            f"op is {found!r}. Use one of {', '.join(map(repr, _NAMED_OPS))} or a function of two "
            "elements, or call pmean"
        )
    return found


def _check_pair(x: Argument, op: str) -> None:
    items = x.items() if x.is_tuple else []
    kinds = [item.value_type().dtype.kind for item in items if not item.is_tuple]
    if len(items) != 2 or len(kinds) != 2 or kinds[0] == "c" or kinds[1] not in "iu":
        raise CallTypeError(
            f"{op} needs a pair of a real value and an integer index, but x is {x.kind}"
        )


def _reduction(x: Argument, out: Argument, op: _Op, **dims: int) -> tuple[Tree, int]:
    """The operands, and the op's number."""
    if isinstance(op, str) and op in ELEMENTWISE_REDUCTIONS:
        return _operands(x, out, lambda leaf: _reduced(leaf, op, **dims)), REDUCTIONS.index(op)
    function, number = op, CUSTOM
    if isinstance(op, str):
        _check_pair(x, op)
        function, number = LOCATING_OPS[op], REDUCTIONS.index(op)
    given = list(leaves(x.tree()))
    if len({leaf.value_type().ndim for leaf in given}) != 1:
        raise CallTypeError(
            f"this op takes an element of every array at once, but x is {x.kind}. Give scalars, or "
            "arrays of one shape"
        )
    joint = JointOp(function, tree_map(lambda leaf: leaf.value_type().dtype, x.tree()))

    def operand_for(leaf: Argument) -> OperandSpec:
        is_first = leaf == given[0]
        return OperandSpec(leaf, _moved(leaf, **dims).target, joint if is_first else None)

    return _operands(x, out, operand_for), number


def _call(function: NativeFunction[..., bool], result: Tree, *words: Word) -> RuntimeCall:
    return RuntimeCall(function, list(leaves(result)), words, result)


def _depth(argument: Argument) -> int:
    """How deep in tuples the first leaf lies."""
    return 1 + _depth(argument.items()[0]) if argument.is_tuple and argument.items() else 0


def _integers(count: int) -> tuple[OperandSpec, ...]:
    return tuple(OperandSpec(None, AllocatedResult(_INT64, 0, False)) for _ in range(count))


def _rank_or_size(which: int, axis_name: Argument, groups: Argument) -> RuntimeCall:
    both = _integers(2)
    return RuntimeCall(calls.rank_and_size, both, [_group_key(axis_name, groups)], both[which])


_collective(api.axis_index)(functools.partial(_rank_or_size, 0))
_collective(api.axis_size)(functools.partial(_rank_or_size, 1))


@_collective(api.block_range)
def _block_range(n: Argument, axis_name: Argument, groups: Argument) -> RuntimeCall:
    return _call(calls.block_range, _integers(2), _group_key(axis_name, groups), n.integer())


@_collective(api.barrier)
def _barrier(axis_name: Argument, groups: Argument) -> RuntimeCall:
    return _call(calls.barrier, None, _group_key(axis_name, groups))


def _reduce(
    op: _Op, x: Argument, axis_name: Argument, groups: Argument, out: Argument
) -> RuntimeCall:
    result, number = _reduction(x, out, op)
    return _call(calls.all_reduce, result, _group_key(axis_name, groups), number)


@_collective(api.all_reduce)
def _all_reduce(
    x: Argument, axis_name: Argument, op: Argument, groups: Argument, out: Argument
) -> RuntimeCall:
    return _reduce(_op_of(op), x, axis_name, groups, out)


_collective(api.psum)(functools.partial(_reduce, "sum"))
_collective(api.pmin)(functools.partial(_reduce, "min"))
_collective(api.pmax)(functools.partial(_reduce, "max"))
_collective(api.pmean)(functools.partial(_reduce, "mean"))


@_collective(api.psum_scatter)
def _psum_scatter(
    x: Argument,
    axis_name: Argument,
    dimension: Argument,
    tiled: Argument,
    groups: Argument,
    out: Argument,
    op: Argument,
) -> RuntimeCall:
    is_tiled = int(bool(tiled.constant()))
    result, number = _reduction(x, out, _op_of(op), added_dims=is_tiled - 1, least_dims=1)
    key = _group_key(axis_name, groups)
    return _call(calls.psum_scatter, result, key, dimension.integer(), is_tiled, number)


@_collective(api.exclusive_scan)
def _exclusive_scan(
    x: Argument, axis_name: Argument, op: Argument, groups: Argument, out: Argument
) -> RuntimeCall:
    result, number = _reduction(x, out, _op_of(op))
    return _call(calls.exclusive_scan, result, _group_key(axis_name, groups), number)


@_collective(api.all_gather)
def _all_gather(
    x: Argument,
    axis_name: Argument,
    axis: Argument,
    tiled: Argument,
    groups: Argument,
    out: Argument,
) -> RuntimeCall:
    is_tiled = int(bool(tiled.constant()))
    result = _operands(
        x, out, lambda leaf: _moved(leaf, added_dims=1 - is_tiled, least_dims=is_tiled)
    )
    return _call(calls.all_gather, result, _group_key(axis_name, groups), axis.integer(), is_tiled)


@_collective(api.all_to_all)
def _all_to_all(
    x: Argument,
    axis_name: Argument,
    split_axis: Argument,
    concat_axis: Argument,
    tiled: Argument,
    groups: Argument,
    out: Argument,
) -> RuntimeCall:
    result = _operands(x, out, lambda leaf: _moved(leaf, least_dims=1))
    axes = [_required(axis).integer() for axis in (split_axis, concat_axis)]
    return _call(
        calls.all_to_all,
        result,
        _group_key(axis_name, groups),
        *axes,
        int(bool(tiled.constant())),
    )


@_collective(api.ragged_all_to_all)
def _ragged_all_to_all(
    x: Argument, counts: Argument, axis_name: Argument, groups: Argument, out: Argument
) -> RuntimeCall:
    new_counts = AllocatedResult(_INT64, 1, True)
    received = OperandSpec(None, new_counts)
    if _depth(out) > _depth(x) and len(out.items()) == 2:
        out, counts_out = out.items()
        received = OperandSpec(None, _checked_out(counts_out, new_counts))
    rows = _operands(x, out, lambda leaf: _moved(leaf, least_dims=1))
    if not list(leaves(rows)):
        raise CallTypeError("x holds no array")
    return _call(
        calls.ragged_all_to_all,
        (rows, received),
        _group_key(axis_name, groups),
        counts.integer_table(1),
    )


@_collective(api.pbroadcast)
def _pbroadcast(
    x: Argument, axis_name: Argument, source: Argument, groups: Argument, out: Argument
) -> RuntimeCall:
    result = _operands(x, out, _moved)
    return _call(
        calls.pbroadcast, result, _group_key(axis_name, groups), _required(source).integer()
    )


@typing_rule(api.ppermute, constants=("axis_name", "axis_index_groups", "perm"))
def _ppermute(
    x: Argument, axis_name: Argument, perm: Argument, groups: Argument, out: Argument
) -> RuntimeCall:
    result = _operands(x, out, _moved)
    key = _group_key(axis_name, groups, in_mesh_order=True)  # JAX numbers ppermute's members so
    return _call(calls.ppermute, result, key, _required(perm).integer_table(2))


@_collective(api.halo_exchange)
def _halo_exchange(
    block: Argument,
    axis_name: Argument,
    axis: Argument,
    width: Argument,
    periodic: Argument,
    groups: Argument,
) -> RuntimeCall:
    operands = list(leaves(_operands(block, block, lambda leaf: _moved(leaf, least_dims=1))))
    words = [_group_key(axis_name, groups), axis.integer(), width.integer(), periodic.integer()]
    return RuntimeCall(calls.halo_exchange, operands, words)


@typing_rule(api.with_halo)
def _with_halo(block: Argument, width: Argument, axis: Argument) -> RuntimeCall:
    result = _operands(block, None, lambda leaf: _moved(leaf, least_dims=1))
    if axis.is_none:
        return _call(
            calls.with_halo, result, width.integer(), 0, IntegerTable(np.empty(0, np.int64), 1)
        )
    is_one = isinstance(axis.kind, types.Integer | types.Boolean)
    axes = IntegerTable(axis, 1) if is_one else axis.integer_table(1)
    return _call(calls.with_halo, result, width.integer(), 1, axes)


@_collective(api.send_to)
def _send_to(
    x: Argument, axis_name: Argument, target: Argument, tag: Argument, groups: Argument
) -> RuntimeCall:
    operands = list(leaves(_operands(x, None, lambda leaf: OperandSpec(leaf))))
    for operand in operands:
        operand.source.value_type()  # refuses what cannot be sent
    words = _group_key(axis_name, groups), target.integer(), tag.integer()
    return RuntimeCall(calls.send_to, operands, words)


@_collective(api.recv_from)
def _recv_from(
    out: Argument, axis_name: Argument, source: Argument, tag: Argument, groups: Argument
) -> RuntimeCall:
    arrays, found = leaves(_operands(out, out, _moved)), _integers(2)
    words = _group_key(axis_name, groups), source.integer(), tag.integer()
    return RuntimeCall(calls.recv_from, [*arrays, *found], words, found)


@_collective(api.probe)
def _probe(axis_name: Argument, source: Argument, tag: Argument, groups: Argument) -> RuntimeCall:
    words = _group_key(axis_name, groups), source.integer(), tag.integer()
    return _call(calls.probe, _integers(3), *words)
