"""The values that a loop's integers will take, computed by code that runs before the loop.

The IR was in SSA form, and each phi has become assignments in its predecessors. So a variable
with one assignment has one meaning, and one that the loop does not assign is invariant.
"""

import collections
import functools
import operator
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from llvmlite import ir as llvm
from numba import types
from numba.core import cgutils, ir
from numba.core.lowering import Lower

from minirt.compile.kernels import numba_internals
from minirt.compile.kernels.ir_tools import EMITTED, application, is_constant, operation
from minirt.compile.kernels.weak_types import strong
from minirt.core.tree_nodes import keys_of
from minirt.native.language.intrinsics import I64

_INT64 = np.iinfo(np.int64)


class Interval(NamedTuple):
    low: llvm.Value
    high: llvm.Value
    holds: llvm.Value = cgutils.true_bit
    """False where something overflows, or an assumption about a sign is wrong."""

    @property
    def is_point(self) -> bool:
        return self.low is self.high


class _Value(NamedTuple):
    kind: types.Type
    value: llvm.Value


class LoopFacts:
    """For a `for` loop with no loop inside. Each query emits code, and gives None for unknown."""

    def __init__(self, lower: Lower, header: ir.Block, blocks: Iterable[ir.Block]) -> None:
        self._lower, self._builder = lower, lower.builder
        self._definitions = numba_internals.definitions(lower.func_ir)
        self._assigned: dict[str, list[ir.Inst]] = collections.defaultdict(list)
        for block in blocks:
            for assignment in block.find_insts(ir.Assign):
                self._assigned[assignment.target.name].append(assignment.value)
        self._intervals: dict[str, Interval | None] = {}
        self._step = next(header.find_exprs("iternext"), None)
        self.counter: Interval | None = None
        if self._step and (iterator := self._invariant(self._step.value)):
            self._count(*iterator)

    def _count(self, kind: types.Type, value: llvm.Value) -> None:
        builder = self._builder
        helper = functools.partial(self._lower.context.make_helper, builder)
        if isinstance(kind, types.RangeIteratorType) and kind.yield_type == types.int64:
            state = helper(kind, value)
            first, step, trips = builder.load(state.iter), state.step, builder.load(state.count)
        elif isinstance(kind, types.EnumerateType) and isinstance(
            source := kind.source_type, types.ArrayIterator
        ):
            state = helper(kind, value)
            array = helper(source.array_type, helper(source, state.iter).array)
            first, step = builder.load(state.count), I64(1)
            trips = builder.extract_value(array.shape, 0)
        else:
            return
        # If there is no trip, it does not matter what the guard finds.
        self._trip = Interval(I64(0), builder.sub(trips, I64(1)))
        last = builder.add(first, builder.mul(self._trip.high, step))
        self.counter = self._ordered(Interval(first, last), step)

    def _ordered(self, ends: Interval, slope: llvm.Value) -> Interval:
        falls, (low, high, holds) = cgutils.is_neg_int(self._builder, slope), ends
        select = functools.partial(self._builder.select, falls)
        return ends if ends.is_point else Interval(select(high, low), select(low, high), holds)

    def _source(self, node: ir.Inst) -> ir.Inst:
        """What the loop computes for a variable, through copies. Else the variable itself."""
        while isinstance(node, ir.Var) and node.name in self._assigned:
            if len(self._definitions[node.name]) > 1:
                break
            [node] = self._assigned[node.name]
        return node

    def _invariant(self, variable: ir.Var) -> _Value | None:
        source = self._source(variable)
        if isinstance(source, ir.Var):
            may_be_unbound = any(operation(d) == "null" for d in self._definitions[source.name])
            if source.name in self._assigned or may_be_unbound:
                return None
            return _Value(strong(self._lower.typeof(source.name)), self._lower.loadvar(source.name))
        kind = strong(self._lower.typeof(variable.name))
        if is_constant(source):
            if not all(isinstance(k, types.Integer) for k in getattr(kind, "types", [kind])):
                return None
            context = self._lower.context
            return _Value(kind, context.get_constant_generic(self._builder, kind, source.value))
        if operation(source) == "getattr" and source.attr == "shape":
            lengths = self.lengths(source.value)
            return _Value(kind, cgutils.pack_array(self._builder, lengths)) if lengths else None
        return self._part(source)

    def _part(self, node: ir.Inst) -> _Value | None:
        """An item or attribute of an invariant value."""
        if operation(node) in ("getattr", "static_getitem"):
            variable, key = node.value, node.attr if node.op == "getattr" else node.index
        elif operation(node) == EMITTED and node.fn is operator.getitem:  # of a dict
            variable, key = node.operands[0][0], node.signature.args[1].literal_value
        else:
            return None
        if (owner := self._invariant(variable)) is None:
            return None
        if isinstance(owner.kind, types.Array) and key == "size":
            array = self._lower.context.make_helper(self._builder, *owner)
            return _Value(types.int64, array.nitems)
        if not isinstance(owner.kind, types.BaseTuple):
            return None
        if node.op != "static_getitem":
            keys = keys_of(getattr(owner.kind, "instance_class", tuple)) or ()
            key = keys.index(key) if key in keys else None
        return self._item(owner, key) if isinstance(key, int) else None

    def _item(self, owner: _Value, index: int) -> _Value:
        index %= len(owner.kind)
        return _Value(owner.kind[index], self._builder.extract_value(owner.value, index))

    def lengths(self, array: ir.Var) -> list[llvm.Value] | None:
        source = self._source(array)
        if is_constant(source) and isinstance(source.value, np.ndarray):
            return list(map(I64, source.value.shape))
        if operation(source) in ("getitem", "static_getitem"):
            index = source.index if source.op == "getitem" else source.index_var
            is_row = index and isinstance(self._lower.typeof(index.name), types.Integer)
            if is_row and (outer := self.lengths(source.value)):
                return outer[1:]
        if (found := self._invariant(array)) is None or not isinstance(found.kind, types.Array):
            return None
        shape = self._lower.context.make_helper(self._builder, *found).shape
        return cgutils.unpack_tuple(self._builder, shape)

    def of_item(self, index: ir.Var, position: int) -> Interval | None:
        """Of one item of an array's index, which may be a tuple or a single item."""
        if not isinstance(self._lower.typeof(index.name), types.BaseTuple):
            return self.of(index)
        if operation(source := self._source(index)) == "build_tuple":
            return self.of(source.items[position])
        found = self._invariant(index)
        return found and self._as_point(self._item(found, position))

    def of(self, variable: ir.Var) -> Interval | None:
        kind = types.unliteral(strong(self._lower.typeof(variable.name)))
        if variable.name not in self._intervals:
            self._intervals[variable.name] = None  # for one that depends on itself
            if isinstance(kind, types.Integer) and (found := self._derive(variable)):
                self._intervals[variable.name] = self._fitted(found, kind)
        return self._intervals[variable.name]

    def _as_point(self, found: _Value) -> Interval | None:
        if not isinstance(found.kind, types.Integer):
            return None
        value = self._lower.context.cast(self._builder, found.value, found.kind, types.int64)
        return self._fitted(_point(value), types.unliteral(found.kind))

    def _derive(self, variable: ir.Var) -> Interval | None:
        if found := self._invariant(variable):
            return self._as_point(found)
        source = self._source(variable)
        if isinstance(source, ir.Var):
            return self._induction(source)
        if self._is_counter(source):
            return self.counter
        function, operands = application(source, self._lower.fndesc.typemap)
        if function is len and (lengths := self.lengths(*operands)):
            return _point(lengths[0])
        if len(operands) != 2 or (right := self.of(operands[1])) is None:
            return None
        return self._combined(function, self.of(operands[0]), right)

    def _is_counter(self, node: ir.Inst) -> bool:
        if operation(node) == "static_getitem" and node.index == 0:  # of `enumerate`'s pair
            unpacked = self._source(node.value)
            node = self._source(unpacked.value) if operation(unpacked) == "exhaust_iter" else None
        return operation(node) == "pair_first" and self._source(node.value) is self._step

    def _induction(self, variable: ir.Var) -> Interval | None:
        """For a variable to which each trip adds the same."""
        updates = self._assigned.get(variable.name, [])
        if self.counter is None or len(updates) != 1:
            return None
        function, operands = application(self._source(*updates), self._lower.fndesc.typemap)
        if function is not operator.add or self._source(operands[0]) != variable:
            return None
        step, kind = self.of(operands[1]), strong(self._lower.typeof(variable.name))
        first = self._as_point(_Value(kind, self._lower.loadvar(variable.name)))
        if first is None or step is None or not step.is_point:
            return None
        return self._add(first, self._multiply(self._trip, step))

    def _combined(self, function: object, a: Interval | None, b: Interval) -> Interval | None:
        builder = self._builder
        if function is operator.mod and b.is_point and not (a and a.is_point):
            holds = self._all(b.holds, builder.icmp_signed(">", b.low, I64(0)))
            return Interval(I64(0), builder.sub(b.low, I64(1)), holds)
        if a is None:
            return None
        if function is operator.add:
            return self._add(a, b)
        if function is operator.sub:
            return self._ends(builder.ssub_with_overflow, a, Interval(b.high, b.low, b.holds))
        if function is operator.pow and getattr(b.low, "constant", None) == 2:
            return self._multiply(a, a)
        if function is operator.mul:
            return self._multiply(a, b)
        if function is min or function is max:
            pick = functools.partial(self._pick, "<" if function is min else ">")
            return self._ends(pick, a, b)
        if function is operator.floordiv and b.is_point:
            is_positive = builder.icmp_signed(">", b.low, I64(0))
            holds = self._all(b.holds, is_positive, builder.icmp_signed(">=", a.low, I64(0)))
            divisor = builder.select(is_positive, b.low, I64(1))
            return self._ends(builder.udiv, a, Interval(divisor, divisor, holds))
        return None

    def _ends(self, apply: Callable[..., llvm.Value], a: Interval, b: Interval) -> Interval:
        """`apply` on both low and both high ends. It may also give whether it overflowed."""
        builder, holds, ends = self._builder, self._all(a.holds, b.holds), []
        for pair in [(a.low, b.low), (a.high, b.high)][: 2 - (a.is_point and b.is_point)]:
            if (end := apply(*pair)).type != I64:
                end, overflows = cgutils.unpack_tuple(builder, end, 2)
                holds = self._all(holds, builder.not_(overflows))
            ends.append(end)
        return Interval(ends[0], ends[-1], holds)

    def _add(self, a: Interval, b: Interval) -> Interval:
        return self._ends(self._builder.sadd_with_overflow, a, b)

    def _multiply(self, a: Interval, b: Interval) -> Interval:
        product = self._ends(self._builder.smul_with_overflow, a, b)
        if a.is_point or b.is_point:
            return self._ordered(product, (a if a.is_point else b).low)
        are_positive = (self._builder.icmp_signed(">=", each.low, I64(0)) for each in (a, b))
        return product._replace(holds=self._all(product.holds, *are_positive))

    def _pick(self, order: str, a: llvm.Value, b: llvm.Value) -> llvm.Value:
        return self._builder.select(self._builder.icmp_signed(order, a, b), a, b)

    def _fitted(self, found: Interval, kind: types.Integer) -> Interval:
        """A value outside its variable's type would have wrapped."""
        if kind == types.int64:
            return found
        above = self._builder.icmp_signed(">=", found.low, I64(kind.minval))
        below = self._builder.icmp_signed("<=", found.high, I64(min(kind.maxval, _INT64.max)))
        return found._replace(holds=self._all(found.holds, above, below))

    def _all(self, *conditions: llvm.Value) -> llvm.Value:
        open_ones = [each for each in conditions if each is not cgutils.true_bit]
        return functools.reduce(self._builder.and_, open_ones or [cgutils.true_bit])


def _point(value: llvm.Value) -> Interval:
    return Interval(value, value)
