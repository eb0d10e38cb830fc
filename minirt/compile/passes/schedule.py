"""Turns a region into steps, and joins loops over the same elements into one loop nest."""

from __future__ import annotations

import enum
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field

from minirt.compile import ir
from minirt.compile.passes.fusion import Fusion

_MOST_SINKS = 256
_FURTHEST_MOVE = 32

Reads = dict[ir.Value, bool]
"""Stored arrays and scalars, each with whether only the loop's own element of it is read."""


class Kind(enum.Enum):
    SCALAR = "a scalar that is computed in registers"
    ALIAS = "a name for memory that exists already"
    NEST = "a loop nest that stores or reduces the results of one or more operations"
    OTHER = "one operation with code of its own"


@dataclass(eq=False)
class Step:
    kind: Kind
    ops: list[ir.Op]
    reads: Reads
    consumed: tuple[ir.Value, ...] = ()
    """Operands whose memory, or a copy of it, becomes the results'. They are not among `reads`."""
    blocks: list[ScheduledRegion] = field(default_factory=list)
    unstored: set[ir.Value] = field(default_factory=set)
    """Results of a nest that only the nest itself uses."""

    @property
    def results(self) -> list[ir.Value]:
        return [x for op in self.ops for x in op.results if x not in self.unstored]

    def all_ops(self, fused: Collection[ir.Value]) -> list[ir.Op]:
        """Its own operations and those that are fused into them, in no particular order."""
        ops, pending = dict.fromkeys(self.ops), list(self.ops)
        while pending:
            for x in pending.pop().operands:
                if x.op is not None and x.op not in ops and x in fused:
                    ops[x.op] = None
                    pending.append(x.op)
        return list(ops)

    def locations(self, fused: Collection[ir.Value]) -> list[str]:
        """The lines of the user's code whose work it does."""
        return list(dict.fromkeys(op.location for op in self.all_ops(fused) if op.location))

    @property
    def shape(self) -> ir.Shape:
        """The elements that a nest visits."""
        op = self.ops[0]
        return op.operands[0].shape if op.name == "reduce" else op.result.shape

    @property
    def reduced_axes(self) -> tuple[int, ...] | None:
        return next((op.attrs["axes"] for op in self.ops if op.name == "reduce"), None)


@dataclass(eq=False)
class ScheduledRegion:
    region: ir.Region
    steps: list[Step]

    def walk(self) -> Iterator[Step]:
        """Every step, those of nested blocks included."""
        for step in self.steps:
            yield step
            for block in step.blocks:
                yield from block.walk()

    def free_values(self) -> list[ir.Value]:
        own = {*self.region.parameters, *(x for step in self.steps for x in step.results)}
        used = [x for step in self.steps for x in (*step.reads, *step.consumed)]
        return [x for x in (*used, *self.region.results) if x not in own]


def schedule(function: ir.Function, fusion: Fusion) -> ScheduledRegion:
    return _Scheduler(fusion).block(function)


def _add_reads(reads: Reads, more: Reads, is_aligned: bool = True) -> None:
    for x, aligned in more.items():
        reads[x] = reads.get(x, True) and aligned and is_aligned


def _is_streaming(nest: Step) -> bool:
    """Whether it reads a few arrays in order, so that sharing a loop with another costs nothing."""
    arrays = [is_aligned for x, is_aligned in nest.reads.items() if x.ndim]
    return all(arrays) and len(arrays) <= 4


class _Scheduler:
    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion
        self._fused_reads: dict[ir.Value, Reads] = {}

    def block(self, region: ir.Region) -> ScheduledRegion:
        order = _Order()
        for op in region.ops:
            if op.results and op.results[0] in self._fusion.fused:
                self._fused_reads[op.result] = self._reads(op, op.operands)
            else:
                order.add(self._step(op))
        steps = order.steps()
        used = {*region.results, *(x for step in steps for x in (*step.reads, *step.consumed))}
        for step in steps:
            if step.kind is Kind.NEST:
                step.unstored = {op.result for op in step.ops if op.name != "reduce"} - used
        return ScheduledRegion(region, steps)

    def _reads(self, op: ir.Op, operands: Iterable[ir.Value]) -> Reads:
        reads = dict.fromkeys(op.lengths(), False)
        for index, x in enumerate(operands):
            keeps_index = op.name in ir.ELEMENTWISE or op.name == "reduce"
            keeps_index |= (op.name, index) == ("update_slice", 0)
            _add_reads(reads, self._fused_reads.get(x, {x: True}), keeps_index)
            if op.name != "dimension":
                reads.update((n, False) for n in x.shape if isinstance(n, ir.Value))
        return reads

    def _step(self, op: ir.Op) -> Step:
        fusion = self._fusion
        consumes = ir.OPERATIONS[op.name].consumes or op in fusion.updates_in_place
        count = len(op.results) if consumes else 0
        step = Step(Kind.OTHER, [op], self._reads(op, op.operands[count:]), op.operands[:count])
        for region in op.regions:
            if op.name in ir.CONTROL:
                step.blocks.append(self.block(region))
            captured = step.blocks[-1].free_values() if step.blocks else region.captures()
            step.reads.update(dict.fromkeys(captured, False))
        is_source = ir.OPERATIONS[op.name].form is ir.Form.SOURCE
        if fusion.is_alias(op) or (is_source and op.result.ndim):
            step.kind = Kind.ALIAS
        elif is_source or fusion.is_fusible(op):
            step.kind = Kind.NEST if op.result.ndim else Kind.SCALAR
        elif op.name == "reduce":
            step.kind = Kind.NEST
        return step


class _Order:
    """Stages of one step each. Scalars and aliases follow the earliest stage that they can, so
    that they do not stand between two nests that could be joined."""

    def __init__(self) -> None:
        self._stages: list[list[Step]] = [[]]
        self._ready_after: dict[ir.Value, int] = {}
        self._barrier = 0

    def steps(self) -> list[Step]:
        return [step for stage in self._stages for step in stage]

    def add(self, step: Step) -> None:
        position = max([self._barrier, *(self._ready_after.get(x, 0) for x in step.reads)])
        if step.kind in (Kind.SCALAR, Kind.ALIAS):
            self._stages[position].append(step)
        elif step.kind is Kind.NEST and (found := self._nest_to_join(step, position)):
            position, nest = found, self._stages[found][0]
            own = {op.result for op in nest.ops if op.name != "reduce"}
            _add_reads(nest.reads, {x: a for x, a in step.reads.items() if x not in own})
            nest.ops += step.ops
        else:
            position = len(self._stages)
            self._stages.append([step])
            if step.ops[0].has_effect:
                self._barrier = position
        self._ready_after.update(dict.fromkeys(step.results, position))

    def _nest_to_join(self, step: Step, earliest: int) -> int | None:
        last = len(self._stages) - 1
        for position in range(last, max(earliest - 1, 0, last - _FURTHEST_MOVE), -1):
            nest = self._stages[position][0]
            if nest.kind is not Kind.NEST or nest.shape != step.shape:
                continue
            if len({nest.reduced_axes, step.reduced_axes} - {None}) > 1:
                continue
            stored = {op.result for op in nest.ops if op.name != "reduce"}
            needed = [x for x in step.reads if self._ready_after.get(x) == position]
            if len(nest.ops) < _MOST_SINKS and all(x in stored and step.reads[x] for x in needed):
                shared = (x for x in step.reads if x in nest.reads and x.shape == step.shape)
                if needed or any(shared) or (_is_streaming(nest) and _is_streaming(step)):
                    return position
        return None
