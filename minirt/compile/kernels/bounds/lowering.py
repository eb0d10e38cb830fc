"""numba's lowering, with each index of an array, and Python's integers, checked.

An innermost `for` loop is emitted twice. A guard before it checks, at both ends, the indices whose
values `intervals.py` can tell. If they hold, a copy runs that neither checks nor wraps them, and
that LLVM can vectorise. If not, the checked loop runs, and fails at the right element.
"""

import operator
from collections.abc import Iterator, Sequence

import numpy as np
from llvmlite import ir as llvm
from numba import types
from numba.core import analysis, cgutils, ir, typed_passes
from numba.core.compiler_machinery import register_pass
from numba.core.controlflow import Loop
from numba.core.lowering import Lower
from numba.core.typing.templates import Signature

from minirt.compile.kernels import numba_internals
from minirt.compile.kernels.bounds import checks, overflow
from minirt.compile.kernels.bounds.borrowing import borrowed_views
from minirt.compile.kernels.bounds.intervals import LoopFacts
from minirt.compile.kernels.ir_tools import EMITTED, operation
from minirt.compile.kernels.library.loops import advise
from minirt.compile.kernels.runtime_calls.registry import RuntimeFunctionType
from minirt.compile.kernels.value_types import class_of
from minirt.core.tree_nodes import ListNode
from minirt.native.language.intrinsics import I64

_INDICES = types.Array(types.int64, 1, "C")
_Proofs = dict[tuple[str, str, int] | str, llvm.Value | None]
"""By an array, its index and a position in that: the item's value, or None if it varies. A name
alone is that of an integer that does not overflow."""


def _items(kind: types.Type) -> Sequence[types.Type]:
    is_list = issubclass(class_of(kind), ListNode)
    return kind.types if isinstance(kind, types.BaseTuple) and not is_list else [kind]


def _accesses(block: ir.Block) -> Iterator[tuple[ir.Var, ir.Var | None]]:
    """What is indexed, and the index."""
    for statement in block.body:
        if isinstance(statement, ir.SetItem):
            yield statement.target, statement.index
        elif isinstance(statement, ir.StaticSetItem):
            yield statement.target, statement.index_var
    yield from ((each.value, each.index) for each in block.find_exprs("getitem"))
    yield from ((each.value, each.index_var) for each in block.find_exprs("static_getitem"))


class _CheckedLower(Lower):
    blkmap: dict[int, llvm.Block]

    def pre_lower(self) -> None:
        super().pre_lower()
        numba_internals.refresh_definitions(self.func_ir)
        self._graph = analysis.compute_cfg_from_blocks(self.func_ir.blocks)
        loops = self._graph.loops() if self.generator_info is None else {}
        self._loops: dict[int, Loop] = {
            label: loop
            for loop in loops.values()
            if len(loop.body & loops.keys()) == 1 and not self._is_heavy(loop)
            for label in loop.body
        }
        views = borrowed_views(self.func_ir, self.fndesc.typemap, loops.values())
        self._borrowed = set(map(id, views))
        self._integers: set[str] = self.metadata.get(overflow.CHECKED, set())
        self._labels = {id(block): label for label, block in self.blocks.items()}
        self._proofs: _Proofs = {}

    def _is_heavy(self, loop: Loop) -> bool:
        """Whether it communicates or makes arrays, beside which a check costs nothing."""
        for label in loop.body:
            for assignment in self.blocks[label].find_insts(ir.Assign):
                kind, source = self.typeof(assignment.target.name), assignment.value
                computes = operation(source) in ("call", "binop", "inplace_binop", "arrayexpr") or (
                    operation(source) == EMITTED and source.fn is not operator.getitem
                )
                if isinstance(kind, RuntimeFunctionType) or (
                    computes and isinstance(kind, types.Array)
                ):
                    return True
        return False

    def lower_block(self, block: ir.Block) -> None:
        label = self._labels[id(block)]
        if label not in self._loops:
            super().lower_block(block)
        elif label != (loop := self._loops[label]).header:
            self.builder.unreachable()  # it is emitted with its loop's header
        else:
            holds, proofs = self._guard(loop)
            guard = self.builder.block
            checked = self._lower_loop(loop, {})
            if proofs:
                _keep_small(checked)
            fast = self._lower_loop(loop, proofs) if proofs else checked
            self.builder.position_at_end(guard)
            self.builder.cbranch(holds, fast, checked).set_weights([99, 1])

    def _lower_loop(self, loop: Loop, proofs: _Proofs) -> llvm.Block:
        """Returns the header of a new copy."""
        outside, labels = self.blkmap, sorted(loop.body)
        own = {label: self.function.append_basic_block(f"B{label}") for label in labels}
        self.blkmap, self._proofs = outside | own, proofs
        for label in labels:
            self.builder.position_at_end(own[label])
            super().lower_block(self.blocks[label])
        self.blkmap, self._proofs = outside, {}
        return own[loop.header]

    def _guard(self, loop: Loop) -> tuple[llvm.Value, _Proofs]:
        builder, holds = self.builder, cgutils.true_bit
        proofs: _Proofs = {}
        facts = LoopFacts(self, self.blocks[loop.header], map(self.blocks.get, loop.body))
        latches = {label for label, _ in self._graph.predecessors(loop.header)} & loop.body
        dominators = self._graph.dominators()
        for label in sorted(loop.body) if facts.counter else ():
            always_runs = all(label in dominators[latch] for latch in latches)
            for target in (each.target for each in self.blocks[label].find_insts(ir.Assign)):
                if target.name in self._integers and (found := facts.of(target)):
                    holds, proofs[target.name] = builder.and_(holds, found.holds), None
            for key, length in self._integer_items(self.blocks[label], facts):
                if (found := facts.of_item(*key[1:])) is None:
                    if always_runs:  # its check would keep the loop from being vectorised anyway
                        return holds, {}
                    continue
                # Under a condition, an index such as `i - 1` is likely to be outside at one end.
                if not (always_runs or found.is_point or found is facts.counter):
                    continue
                point = checks.wrapped(builder, found.low, length) if found.is_point else None
                is_inside = builder.and_(
                    builder.icmp_signed(">=", point or found.low, I64(0)),
                    builder.icmp_unsigned("<", point or found.high, length),
                )
                holds = builder.and_(holds, builder.and_(is_inside, found.holds))
                proofs[key[0].name, key[1].name, key[2]] = point
        return holds, proofs

    def _integer_items(
        self, block: ir.Block, facts: LoopFacts
    ) -> Iterator[tuple[tuple[ir.Var, ir.Var, int], llvm.Value]]:
        """Each integer that indexes an array whose shape is invariant, and the axis's length."""
        for array, index in _accesses(block):
            if index and isinstance(self.typeof(array.name), types.Array):
                kinds, lengths = _items(self.typeof(index.name)), facts.lengths(array)
                axes = checks.axes_of(kinds, len(lengths)) if lengths else None
                for position, kind in enumerate(kinds):
                    if lengths and axes and isinstance(kind, types.Integer):
                        yield (array, index, position), lengths[axes[position]]

    def lower_assign(self, ty: types.Type, inst: ir.Assign) -> llvm.Value:
        if inst.target.name in self._integers and inst.target.name not in self._proofs:
            overflow.check(self, inst.value)
        return super().lower_assign(ty, inst)

    def lower_getitem(
        self, resty: types.Type, expr: ir.Expr, value: ir.Var, index: ir.Var, signature: Signature
    ) -> llvm.Value:
        if not _is_numpy_index(signature):
            return super().lower_getitem(resty, expr, value, index, signature)
        found, kind = self._access(operator.getitem, signature, value, index)
        is_copy = any(isinstance(item, types.Array) for item in _items(signature.args[1]))
        if id(expr) in self._borrowed and not is_copy:
            self.decref(kind, found)
            view = self.context.make_helper(self.builder, kind, found)
            view.meminfo = view.meminfo.type(None)
            found = numba_internals.struct_value(view)
        return self.context.cast(self.builder, found, kind, resty)

    def lower_setitem(
        self, target_var: ir.Var, index_var: ir.Var, value_var: ir.Var, signature: Signature
    ) -> None:
        if _is_numpy_index(signature):
            self._access(operator.setitem, signature, target_var, index_var, value_var)
        else:
            super().lower_setitem(target_var, index_var, value_var, signature)

    def _access(
        self, function: object, signature: Signature, *variables: ir.Var
    ) -> tuple[llvm.Value, types.Type]:
        """numba's own code, given integers that are known to be inside."""
        context, builder = self.context, self.builder
        (kind, index_kind, *rest), kinds = signature.args, list(_items(signature.args[1]))
        target, index, *values = (
            context.cast(builder, self.loadvar(each.name), self.typeof(each.name), wanted)
            for each, wanted in zip(variables, signature.args, strict=True)
        )
        is_tuple = isinstance(index_kind, types.BaseTuple)
        items = cgutils.unpack_tuple(builder, index, len(kinds)) if is_tuple else [index]
        array, temporaries = context.make_helper(builder, kind, target), []
        if is_flat := isinstance(kind, types.NumpyFlatType):
            lengths = [context.make_helper(builder, kind.array_type, array.array).nitems]
        else:
            lengths = cgutils.unpack_tuple(builder, array.shape)
        for position, axis in enumerate(checks.axes_of(kinds, len(lengths)) or ()):
            item, key = kinds[position], (variables[0].name, variables[1].name, position)
            if isinstance(item, types.Integer):
                value = context.cast(builder, items[position], item, types.int64)
                if key not in self._proofs:
                    named = None if is_flat else axis
                    value = checks.checked_index(self, value, item.signed, lengths[axis], named)
                items[position], kinds[position] = self._proofs.get(key) or value, types.uint64
            elif checks.is_mask(item):
                shape = context.make_helper(builder, item, items[position]).shape
                for at, own in enumerate(cgutils.unpack_tuple(builder, shape), axis):
                    checks.check_mask(self, own, lengths[at], at)
                if _has_other_advanced_items(signature.args[1]):
                    kinds[position], call = _INDICES, _INDICES(item)
                    mask = [items[position]]
                    items[position] = context.compile_internal(builder, _nonzero, call, mask)
                    temporaries.append(items[position])
            elif isinstance(item, types.Array):
                context = context.subtarget(enable_boundscheck=True)
        pairs = (
            pair for pair in zip(kinds, items, strict=True) if isinstance(pair[0], types.Array)
        )
        shapes = [context.make_helper(builder, *pair).shape for pair in pairs]
        checks.check_broadcast(self, [cgutils.unpack_tuple(builder, each) for each in shapes])
        index_kind = types.Tuple(kinds) if is_tuple else kinds[0]
        index = context.make_tuple(builder, index_kind, items) if is_tuple else items[0]
        callee = context.typing_context.resolve_value_type(function)
        call = callee.get_call_type(context.typing_context, (kind, index_kind, *rest), {})
        index = context.cast(builder, index, index_kind, call.args[1])
        result = context.get_function(callee, call)(builder, [target, index, *values])
        for temporary in temporaries:
            self.decref(_INDICES, temporary)
        return result, call.return_type


def _keep_small(header: llvm.Block) -> None:
    """Asks LLVM to make no copies of a loop that rarely runs, as they take long to compile."""
    names = "unswitch.nontrivial", "unswitch.injection", "unroll"
    blocks = header.function.blocks
    for block in blocks[blocks.index(header) :]:
        if block.is_terminated and header in block.terminator.operands:
            advise(block, *([f"{name}.disable"] for name in names))


def _has_other_advanced_items(index: types.Type) -> bool:
    """NumPy pairs a mask with other arrays and with integers, which numba does only for indices."""
    kinds = _items(index)
    counted = types.Array | types.Integer if len(kinds) > 2 else types.Array
    return sum(isinstance(kind, counted) for kind in kinds) > 1


def _nonzero(mask: np.ndarray) -> np.ndarray:
    return np.flatnonzero(mask)


def _is_numpy_index(signature: Signature) -> bool:
    kind, index = signature.args[:2]
    is_array = isinstance(kind, types.Array | types.NumpyFlatType)
    return is_array and checks.axes_of(_items(index), 0) is not None


@register_pass(mutates_CFG=True, analysis_only=False)
class CheckedLowering(typed_passes.NativeLowering):
    _name = "minirt_checked_lowering"
    lowering_class = _CheckedLower
