"""Decides which arrays are stored in memory. The rest are computed inside the loops that use them.

The function is walked backwards. Each array collects its accesses: the loops that read it, and
through which changes of index. It is fused if that repeats no work worth saving.
"""

import collections
from typing import NamedTuple

from minirt.compile import ir
from minirt.compile.ir import costs
from minirt.compile.ir.index_maps import long_axes, reshape_groups
from minirt.compile.passes.updates import is_same_window, source_of, updates_most

_FUSIBLE = (ir.Form.ELEMENTWISE, ir.Form.VIEW, ir.Form.PIECEWISE, ir.Form.INDIRECT)

_MOST_PIECEWISE_COPIES = 9  # A nine-point stencil of a padded array is still one loop.
_MOST_EDGE_COPIES = 2
_DEEPEST = 60  # Code generation recurses along a fused chain.
_MOST_FUSED = 1000
_FURTHEST_SEARCH = 500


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
        self.replaced: set[ir.Value] = set()
        """Slices that are fused into the update in place that replaces just their elements."""
        self._overwritten: dict[ir.Value, int] = {}
        """Arrays that are updated in place, each with the number of the operation that does it."""
        self._needs_memory: set[ir.Value] = set()
        self._accesses: dict[ir.Value, set[_Access]] = collections.defaultdict(set)
        self._depth: dict[ir.Value, int] = collections.defaultdict(int)
        self._sizes: dict[ir.Op, int] = collections.defaultdict(int)
        """How many operations have been fused into each."""
        self._numbers = {op: number for number, op in enumerate(function.walk())}
        for op in self._numbers:
            if op.name == "update_slice" or op.name == "scatter":
                self._note_update(op)
        self._region(function, 0)

    def _note_update(self, op: ir.Op) -> None:
        """An update that reads other elements of its array must be computed before it is written.
        If it is large, as in a stencil, a new array takes one pass instead of two."""
        targets, others = op.operands[: len(op.results)], op.operands[len(op.results) :]
        reading = [x for x in others if any(self._reads_elsewhere(op, x, t) for t in targets)]
        if op.name == "update_slice":
            if op.result.ndim == 0 or (reading and updates_most(op)):
                return
            self.updates_in_place.add(op)
        self._needs_memory.update(reading)
        self._overwritten.update(dict.fromkeys(map(source_of, targets), self._numbers[op]))

    def _reads_elsewhere(self, update: ir.Op, x: ir.Value, target: ir.Value) -> bool:
        """Whether an element of `x` may come from one of `target` that it does not replace."""
        source = source_of(target)
        born = self._numbers[source.op] if source.op else -1
        seen: set[tuple[ir.Value, bool]] = set()
        pending = [(x, update.name == "update_slice")]
        while pending and len(seen) < _FURTHEST_SEARCH:
            value, is_aligned = item = pending.pop()
            if value is source and value.ndim:
                return True
            op = value.op
            if item in seen or op is None or value.ndim == 0 or self._numbers[op] < born:
                continue
            seen.add(item)
            if op.name == "gather":  # Its operand is in memory.
                is_of_target = source_of(op.operands[0]) is source
                pending.append((source if is_of_target else op.operands[1], False))
            elif self.is_fusible(op) and not (is_aligned and is_same_window(op, update)):
                pending += ((y, is_aligned and op.name in ir.ELEMENTWISE) for y in op.operands)
        return False

    def is_fusible(self, op: ir.Op) -> bool:
        """Whether any one element of the result can be computed by itself."""
        return ir.OPERATIONS[op.name].form in _FUSIBLE and op not in self.updates_in_place

    def is_alias(self, op: ir.Op) -> bool:
        """Whether the stored result is a run of its operand's memory."""
        if op.name not in ("reshape", "reinterpret", "slice") or op.operands[0] in self.fused:
            return False
        if op.name == "slice":
            return source_of(op.result) not in self._overwritten and _is_contiguous(op)
        return op.operands[0].ndim > 0 and op.result.ndim > 0

    def _region(self, region: ir.Region, nesting: int) -> None:
        self._needs_memory.update(region.results)
        for op in reversed(region.ops):
            own = {_Access(op, nesting)}
            if self.is_fusible(op):
                self._fusible(op, own, nesting)
                continue
            for index, x in enumerate(op.operands):
                if not self._takes_fused(op, index):
                    self._needs_memory.add(x)
                elif op.name == "scatter":
                    self._accesses[x].add(_Access(op, nesting, ((op, index),)))
                else:
                    self._accesses[x] |= own
            for inner in op.regions if op.name in ir.CONTROL else ():
                self._region(inner, nesting + 1)

    def _takes_fused(self, op: ir.Op, operand: int) -> bool:
        if op.name == "scatter" or op in self.updates_in_place:
            return operand >= len(op.results)
        return op.name == "reduce"

    def _fusible(self, op: ir.Op, own: set[_Access], nesting: int) -> None:
        result = op.result
        accesses, depth = self._accesses[result], self._depth[result] + 1
        if op.name == "reshape" and reshape_groups(op) is None:
            self._needs_memory.update(op.operands)
            return
        is_stored = result.ndim == 0 or result in self._needs_memory or depth > _DEEPEST
        is_crowded = op.name in ir.ELEMENTWISE and any(
            self._sizes[a.sink] > _MOST_FUSED for a in accesses
        )
        if is_stored or is_crowded or not self._is_worth_fusing(op, accesses, nesting):
            accesses, depth = own, 0
        else:
            self.fused.add(result)
            for access in accesses:
                self._sizes[access.sink] += 1
        for index, x in enumerate(op.operands):
            self._depth[x] = max(self._depth[x], depth)
            if x.ndim == 0:
                continue
            if (op.name, index) == ("gather", 0):
                self._needs_memory.add(x)
            elif op.name in ir.ELEMENTWISE:
                self._accesses[x] |= accesses
            else:
                self._accesses[x] |= {a._replace(path=(*a.path, (op, index))) for a in accesses}

    def _is_worth_fusing(self, op: ir.Op, accesses: set[_Access], nesting: int) -> bool:
        if op.name in ("slice", "gather") and not self._is_read_in_time(op, accesses):
            return False
        steps = [step for access in accesses for step in access.path]
        if op.name in ir.VIEWS:
            return not (_turns_rows(op) and any(_repeats(*step) for step in steps))
        is_repeated = any(access.nesting > nesting for access in accesses)
        if op.name in ir.PIECEWISE:
            # A loop is cut where the piece changes, which must depend on that loop alone.
            is_split = any(_splits(step) for step, _ in steps)
            return len(accesses) <= _MOST_PIECEWISE_COPIES and not is_split and not is_repeated
        if any(_repeats(*step) for step in steps):
            return False
        edges = sum(_is_edge(access.sink, op.result) for access in accesses)
        if len(accesses) - min(edges, _MOST_EDGE_COPIES) <= 1 and not is_repeated:
            return True
        return _reads_little(op) and costs.is_cheaper_than_storing(op, max(len(accesses), 2))

    def _is_read_in_time(self, op: ir.Op, accesses: set[_Access]) -> bool:
        """Reading a part after an update would keep the old whole alive, and so force a copy."""
        updated = self._overwritten.get(source_of(op.operands[0]))
        if updated is None or self._numbers[op] > updated:
            return True
        late = [access for access in accesses if self._numbers[access.sink] >= updated]
        if len(accesses) == len(late) == 1 and not late[0].path:
            sink = late[0].sink
            if sink in self.updates_in_place and is_same_window(op, sink):
                self.replaced.add(op.result)
                return True
        return not late


def _is_edge(sink: ir.Op, x: ir.Value) -> bool:
    """Whether `sink` is a slice with a small share of the elements of `x`, such as a halo."""
    is_slice, whole = sink.name == "slice", costs.static_size(x.shape, 1)
    return is_slice and 16 * costs.static_size(sink.result.shape) <= whole


def _reads_little(op: ir.Op) -> bool:
    """Whether it is elementwise, and loads no more bytes than its stored result would take."""
    arrays = {x for x in op.operands if not (x.op and x.op.name in ("broadcast_in_dim", "iota"))}
    nbytes = sum(x.dtype.itemsize for x in arrays)
    return op.name in ir.ELEMENTWISE and nbytes <= op.result.dtype.itemsize


def _repeats(op: ir.Op, operand: int) -> bool:
    """Whether it reads each element of that operand several times."""
    if op.name == "broadcast_in_dim":
        return len(long_axes(op.result)) > len(long_axes(op.operands[0]))
    if op.name == "gather":
        return any(op.result.shape[dim] != 1 for dim in op.attrs["dims"])
    if (op.name, operand) == ("scatter", len(op.results)):
        return any(op.operands[-1].shape[dim] != 1 for dim in op.attrs["dims"])
    return op.name == "windows"


def _turns_rows(op: ir.Op) -> bool:
    """Whether it is a transpose whose rows are strided in its operand."""
    axes = long_axes(op.result) if op.name == "transpose" else None
    return bool(axes and op.attrs["permutation"][axes[-1]] != long_axes(op.operands[0])[-1])


def _splits(op: ir.Op) -> bool:
    """Whether it reads one axis at an index that two of its own make."""
    groups = reshape_groups(op) if op.name == "reshape" else None
    return op.name == "windows" or any(len(group) > 1 for group in groups or ())


def _is_contiguous(op: ir.Op) -> bool:
    (x,), long = op.operands, long_axes(op.result)
    if op.result.ndim == 0 or any(op.attrs["strides"][axis] != 1 for axis in long):
        return False
    return not long or op.result.shape[long[0] + 1 :] == x.shape[long[0] + 1 :]
