"""Turns a region into stages, and joins loops over the same elements into one loop nest."""

from __future__ import annotations

import enum
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from minirt.compile import ir
from minirt.compile.ir import costs
from minirt.compile.ir.index_maps import kept_axes
from minirt.compile.passes.fusion import Fusion

MOST_INSTRUCTIONS = 600
"""Nests are joined only up to this size. Smaller ones compile faster, and are more often equal."""
FURTHEST_MOVE = 32

ALIGNED = sys.maxsize
Reads = dict[ir.Value, int]
"""Stored arrays and scalars, each with the number of first axes along which it is read at the
loop's own index. That is `ALIGNED` if only the loop's own element is read."""


class Kind(enum.Enum):
    SCALAR = "a scalar that is computed in registers"
    ALIAS = "a name for memory that exists already"
    NEST = "a loop nest that stores or reduces the results of one or more operations"
    TILES = "nests that take turns on one tile of rows at a time"
    OTHER = "one operation with code of its own"


@dataclass(eq=False)
class Stage:
    kind: Kind
    ops: list[ir.Op]
    reads: Reads
    consumed: tuple[ir.Value, ...] = ()
    """Operands whose memory, or a copy of it, becomes the results'. They are not among `reads`."""
    blocks: list[ScheduledRegion] = field(default_factory=list)
    unstored: set[ir.Value] = field(default_factory=set)
    """Results that only the stage itself uses."""
    size: int = 0
    """Roughly the number of instructions in a pass of its loops."""
    members: list[Stage] = field(default_factory=list)
    tiled_axes: int = 0
    """How many of their first axes the members have in common."""

    @property
    def results(self) -> list[ir.Value]:
        return [x for op in self.ops for x in op.results if x not in self.unstored]

    def replaceable(self, x: ir.Value) -> list[ir.Value]:
        """The arrays that the result `x` can be written over, as far as this stage goes."""
        if self.kind is Kind.NEST and not (x.op and x.op.name == "reduce"):
            return [old for old, axes in self.reads.items() if axes == ALIGNED]
        for position, member in enumerate(self.members):
            if x.op in member.ops:
                later = {old for each in self.members[position + 1 :] for old in each.reads}
                olds = (old for old in member.replaceable(x) if old not in later)
                return [old for old in olds if self.reads.get(old, 0) >= self.tiled_axes]
        return []

    def all_ops(self, fused: Collection[ir.Value]) -> list[ir.Op]:
        """Its own operations and those that are fused into them, in no particular order."""
        ops, pending = dict.fromkeys(self.ops), list(self.ops)
        while pending:
            for x in pending.pop().operands:
                if x.op is not None and x.op not in ops and x in fused:
                    ops[x.op] = None
                    pending.append(x.op)
        return list(ops)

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
    stages: list[Stage]

    def walk(self) -> Iterator[Stage]:
        """Every stage, those of nested blocks included."""
        for stage in self.stages:
            yield stage
            for block in stage.blocks:
                yield from block.walk()

    def free_values(self) -> list[ir.Value]:
        own = {*self.region.parameters, *(x for stage in self.stages for x in stage.results)}
        used = [x for stage in self.stages for x in (*stage.reads, *stage.consumed)]
        return [x for x in (*used, *self.region.results) if x not in own]


def schedule(function: ir.Function, fusion: Fusion) -> ScheduledRegion:
    return _Scheduler(fusion).block(function)


def row_axes(op: ir.Op) -> tuple[int, ...]:
    """For a routine that can run on some rows alone: the axes that each operand has of those."""
    return op.attrs["config"].get("row_axes", ()) if op.name == "custom_call" else ()


def add_reads(reads: Reads, more: Reads, most_axes: int = ALIGNED) -> None:
    for x, axes in more.items():
        reads[x] = min(reads.get(x, ALIGNED), axes, most_axes)


def _is_streaming(nest: Stage) -> bool:
    """Whether it reads a few arrays in order, so that sharing a loop with another costs nothing."""
    arrays = [axes == ALIGNED for x, axes in nest.reads.items() if x.ndim]
    return all(arrays) and len(arrays) <= 4


class _Scheduler:
    def __init__(self, fusion: Fusion) -> None:
        self._fusion = fusion
        self._fused_reads: dict[ir.Value, Reads] = {}

    def block(self, region: ir.Region) -> ScheduledRegion:
        order = _NestOrder()
        for op in region.ops:
            if op.results and op.results[0] in self._fusion.fused:
                reads = self._fused_reads[op.result] = self._reads(op, 0)
                if op.result in self._fusion.replaced:
                    del reads[op.operands[0]]  # The update consumes it.
            else:
                order.add(self._stage(op))
        stages = order.stages()
        used = {*region.results, *(x for stage in stages for x in (*stage.reads, *stage.consumed))}
        for stage in stages:
            if stage.kind is Kind.NEST:
                stage.unstored = {op.result for op in stage.ops if op.name != "reduce"} - used
        return ScheduledRegion(region, stages)

    def _reads(self, op: ir.Op, first: int) -> Reads:
        """Of its operands from the `first` on."""
        reads = dict.fromkeys(op.lengths(), 0)
        for index, x in enumerate(op.operands[first:], first):
            if (
                op.name in ir.ELEMENTWISE
                or op.name == "reduce"
                or (op.name, index) == ("update_slice", 0)
            ):
                axes = ALIGNED
            elif counts := row_axes(op):
                axes = counts[index]
            else:
                axes = kept_axes(op, index) if self._fusion.is_fusible(op) else 0
            add_reads(reads, self._fused_reads.get(x, {x: ALIGNED}), axes)
            if op.name != "dimension":
                reads.update((n, 0) for n in x.shape if isinstance(n, ir.Value))
        return reads

    def _stage(self, op: ir.Op) -> Stage:
        fusion = self._fusion
        consumes = ir.OPERATIONS[op.name].consumes or op in fusion.updates_in_place
        count = len(op.results) if consumes else 0
        stage = Stage(Kind.OTHER, [op], self._reads(op, count), op.operands[:count])
        for region in op.regions:
            if op.name in ir.CONTROL:
                stage.blocks.append(self.block(region))
            captured = stage.blocks[-1].free_values() if stage.blocks else region.captures()
            stage.reads.update(dict.fromkeys(captured, 0))
        is_source = ir.OPERATIONS[op.name].form is ir.Form.SOURCE
        if fusion.is_alias(op) or (is_source and op.result.ndim):
            stage.kind = Kind.ALIAS
        elif is_source or fusion.is_fusible(op):
            stage.kind = Kind.NEST if op.result.ndim else Kind.SCALAR
        elif op.name == "reduce":
            stage.kind = Kind.NEST
        if stage.kind is Kind.NEST:
            ops = stage.all_ops(fusion.fused)
            stage.size = sum(costs.instructions(x) if x.name in ir.ELEMENTWISE else 1 for x in ops)
        return stage


class Order:
    """Places of one stage each. Scalars and aliases follow the earliest place that they can, so
    that they do not stand between two nests that could be joined."""

    def __init__(self) -> None:
        self.places: list[list[Stage]] = [[]]
        self.ready_after: dict[ir.Value, int] = {}
        self._barrier = 0

    def stages(self) -> list[Stage]:
        return [stage for place in self.places for stage in place]

    def add(self, stage: Stage) -> None:
        position = max([self._barrier, *(self.ready_after.get(x, 0) for x in stage.reads)])
        if stage.kind in (Kind.SCALAR, Kind.ALIAS):
            self.places[position].append(stage)
        elif found := self.join(stage, position):
            position = found
        else:
            position = len(self.places)
            self.places.append([stage])
            if stage.ops[0].has_effect:
                self._barrier = position
        self.ready_after.update(dict.fromkeys(stage.results, position))

    def join(self, stage: Stage, earliest: int) -> int | None:
        """Make `stage` a part of some place from `earliest` on, and return that place's number."""
        raise NotImplementedError


class _NestOrder(Order):
    def join(self, stage: Stage, earliest: int) -> int | None:
        last = len(self.places) - 1 if stage.kind is Kind.NEST else 0
        for position in range(last, max(earliest - 1, 0, last - FURTHEST_MOVE), -1):
            nest = self.places[position][0]
            if nest.kind is not Kind.NEST or nest.shape != stage.shape:
                continue
            if nest.size + stage.size > MOST_INSTRUCTIONS:
                continue
            if len({nest.reduced_axes, stage.reduced_axes} - {None}) > 1:
                continue
            stored = {op.result for op in nest.ops if op.name != "reduce"}
            needed = [x for x in stage.reads if self.ready_after.get(x) == position]
            if all(x in stored and stage.reads[x] == ALIGNED for x in needed):
                shared = (x for x in stage.reads if x in nest.reads and x.shape == stage.shape)
                if needed or any(shared) or (_is_streaming(nest) and _is_streaming(stage)):
                    add_reads(nest.reads, {x: a for x, a in stage.reads.items() if x not in stored})
                    nest.ops += stage.ops
                    nest.size += stage.size
                    return position
        return None
