"""Decides which arrays are stored in memory. The rest are computed inside the loops that use them.

The function is walked backwards. Each array collects its accesses: the loops that read it, and
through which changes of index. It is fused if that repeats no work worth saving.
"""

import collections
import math
from typing import NamedTuple

from minirt.compile import ir
from minirt.compile.ir.index_maps import long_axes, reshape_groups

_CHEAP = frozenset({"add", "subtract", "multiply", "negate", "convert", "compare", "real", "imag"})

_MOST_PIECEWISE_COPIES = 9  # A nine-point stencil of a padded array is still one loop.
_MOST_CHEAP_COPIES = 3
_MOST_EDGE_COPIES = 2
_DEEPEST = 60  # Code generation recurses along a fused chain.


class _Access(NamedTuple):
    sink: ir.Op
    nesting: int
    """How many regions lie around the sink."""
    path: tuple[tuple[ir.Op, int], ...] = ()
    """The operations, each with its operand's number, that change the index on the way."""


class Fusion:
    def __init__(self, function: ir.Function) -> None:
        self.fused: set[ir.Value] = set()
        self.updates_in_place: set[ir.Op] = set()
        """The `update_slice`s that write only their slice. The others are loops over the whole."""
        self._overwritten: set[ir.Value] = set()
        self._needs_memory: set[ir.Value] = set()
        self._accesses: dict[ir.Value, set[_Access]] = collections.defaultdict(set)
        self._depth: dict[ir.Value, int] = collections.defaultdict(int)
        for op in function.walk():
            if op.name == "update_slice" and not _rewrites_most(op):
                self.updates_in_place.add(op)
            if op in self.updates_in_place or op.name == "scatter":
                self._overwritten.update(op.operands[: len(op.results)])
        self._region(function, 0)

    def is_fusible(self, op: ir.Op) -> bool:
        """Whether any one element of the result can be computed by itself."""
        if op.name in ir.PIECEWISE:
            return op not in self.updates_in_place
        return op.name in ir.VIEWS or op.name in ir.ELEMENTWISE

    def is_alias(self, op: ir.Op) -> bool:
        """Whether the stored result is a run of its operand's memory."""
        if op.name not in ("reshape", "reinterpret", "slice") or op.operands[0] in self.fused:
            return False
        if op.name == "slice":
            return op.operands[0] not in self._overwritten and _is_contiguous(op)
        return op.operands[0].ndim > 0 and op.result.ndim > 0

    def _region(self, region: ir.Region, nesting: int) -> None:
        self._needs_memory.update(region.results)
        for op in reversed(region.ops):
            own = {_Access(op, nesting)}
            if self.is_fusible(op):
                self._fusible(op, own, nesting)
            elif op.name == "reduce":
                for x in op.operands:
                    self._accesses[x] |= own
            elif op in self.updates_in_place:
                self._needs_memory.add(op.operands[0])
                self._accesses[op.operands[1]] |= own
            else:
                self._needs_memory.update(op.operands)
                for inner in op.regions if op.name in ir.CONTROL else ():
                    self._region(inner, nesting + 1)

    def _fusible(self, op: ir.Op, own: set[_Access], nesting: int) -> None:
        result = op.result
        accesses, depth = self._accesses[result], self._depth[result] + 1
        if op.name == "reshape" and reshape_groups(op) is None:
            self._needs_memory.update(op.operands)
            return
        is_stored = result.ndim == 0 or result in self._needs_memory or depth > _DEEPEST
        if is_stored or not self._is_worth_fusing(op, accesses, nesting):
            accesses, depth = own, 0
        else:
            self.fused.add(result)
        for index, x in enumerate(op.operands):
            self._depth[x] = max(self._depth[x], depth)
            if x.ndim == 0:
                continue
            if op.name in ir.ELEMENTWISE:
                self._accesses[x] |= accesses
            else:
                self._accesses[x] |= {a._replace(path=(*a.path, (op, index))) for a in accesses}

    def _is_worth_fusing(self, op: ir.Op, accesses: set[_Access], nesting: int) -> bool:
        if op.name in ir.VIEWS:
            # Reading a part later would keep the old whole alive, and so force a copy of it.
            return op.name != "slice" or op.operands[0] not in self._overwritten
        is_repeated = any(access.nesting > nesting for access in accesses)
        steps = [step for access in accesses for step, _ in access.path]
        if op.name in ir.PIECEWISE:
            # A loop is cut where the piece changes, which must depend on that loop alone.
            is_split = any(step.name == "reshape" and _splits(step) for step in steps)
            return len(accesses) <= _MOST_PIECEWISE_COPIES and not is_split and not is_repeated
        if any(step.name == "broadcast_in_dim" and _stretches(step) for step in steps):
            return False
        edges = sum(_is_edge(access.sink, op.result) for access in accesses)
        if len(accesses) - min(edges, _MOST_EDGE_COPIES) <= 1 and not is_repeated:
            return True
        return _is_cheap(op) and len(accesses) <= _MOST_CHEAP_COPIES


def _is_edge(sink: ir.Op, x: ir.Value) -> bool:
    """Whether `sink` is a slice with a small share of the elements of `x`, such as a halo."""
    if sink.name != "slice":
        return False
    part, whole = ([n for n in y.shape if isinstance(n, int)] for y in (sink.result, x))
    return len(part) == sink.result.ndim and 16 * math.prod(part) <= math.prod(whole)


def _is_cheap(op: ir.Op) -> bool:
    """Whether computing an element again costs about as much as loading it."""
    arrays = {x for x in op.operands if not (x.op and x.op.name in ("broadcast_in_dim", "iota"))}
    return op.name in _CHEAP and sum(x.dtype.itemsize for x in arrays) <= op.result.dtype.itemsize


def _stretches(broadcast: ir.Op) -> bool:
    return len(long_axes(broadcast.result)) > len(long_axes(broadcast.operands[0]))


def _splits(reshape: ir.Op) -> bool:
    return any(len(group) > 1 for group in reshape_groups(reshape) or ())


def _is_contiguous(op: ir.Op) -> bool:
    (x,), long = op.operands, long_axes(op.result)
    if op.result.ndim == 0 or any(op.attrs["strides"][axis] != 1 for axis in long):
        return False
    return not long or op.result.shape[long[0] + 1 :] == x.shape[long[0] + 1 :]


def updates_most(op: ir.Op) -> bool:
    """Whether an `update_slice` is dense, and not known to be small."""
    x, update = op.operands
    for n, part, stride in zip(x.shape, update.shape, op.attrs["strides"], strict=True):
        is_small = isinstance(part, int) and (2 * part <= n if isinstance(n, int) else part < 8)
        if stride != 1 or is_small:
            return False
    return True


def _rewrites_most(op: ir.Op) -> bool:
    """Whether a large update is computed from the array that it goes into, as in a stencil. In
    place, that would take a temporary and a second pass."""
    x, update = op.operands
    if x.ndim == 0 or not updates_most(op):
        return x.ndim == 0
    seen, pending = set(), [update]
    while pending and x not in seen:
        value = pending.pop()
        if value not in seen and value.ndim:
            seen.add(value)
            name = value.op.name if value.op else None
            if value.op and (name in ir.VIEWS or name in ir.PIECEWISE or name in ir.ELEMENTWISE):
                pending += value.op.operands
    return x in seen
