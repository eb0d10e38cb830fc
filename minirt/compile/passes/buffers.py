"""Assigns each stored array a slot: a variable that holds memory while the program runs.

A slot is used again by a later array of the same size. A result takes over the slot of an operand
that dies, where it can be written in place. Loop state and the results of branches have slots of
their own, and get their contents by swapping memory with the slots that were computed into.
"""

import collections
import math
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minirt.compile import ir
from minirt.compile.passes.schedule import Kind, ScheduledRegion, Stage

_LARGEST_ON_STACK = 1024
_STACK_BYTES = 16 * 1024


@dataclass(eq=False)
class Slot:
    size: tuple[int, Hashable]
    """The constant factor of the number of bytes, and the run-time ones."""
    is_swapped: bool = False
    is_on_stack: bool = False


class Move(NamedTuple):
    """Has `slot` hold `value`: it does already, unless it must get a copy."""

    value: ir.Value
    slot: Slot
    is_copy: bool


def _size(x: ir.Value) -> tuple[int, Hashable]:
    constant = x.dtype.itemsize * math.prod(n for n in x.shape if isinstance(n, int))
    return constant, tuple(sorted(id(n) for n in x.shape if not isinstance(n, int)))


class Buffers:
    def __init__(self, block: ScheduledRegion, donated: Collection[int]) -> None:
        self.slots: dict[ir.Value, Slot] = {}
        self.overwrites: dict[ir.Value, ir.Value] = {}
        """For a result of a nest that is written in place, the array that it replaces."""
        self.moves: dict[Stage | ScheduledRegion, list[Move]] = {}
        """For the arrays that a stage consumes, or that a block returns."""
        self.swaps: dict[ScheduledRegion, list[tuple[Slot, Slot]]] = {}
        self.releases: dict[Stage, list[Slot]] = collections.defaultdict(list)
        self._base: dict[ir.Value, ir.Value] = {}
        self._partial: set[ir.Value] = set()
        self.all_slots: list[Slot] = []
        self._free: dict[Slot, Stage | None] = {}
        """Each with the stage of the outermost block in which it became free."""
        self._given_back: dict[Hashable, list[Slot]] = collections.defaultdict(list)
        """By size, the latest last. Some may have been taken again."""
        self._outer_stage: Stage | None = None

        parameters = [block.region.parameters[index] for index in donated]
        self.slots.update((x, self._new(x, is_swapped=True)) for x in parameters if x.ndim)
        owned = self._block(block, dict(self.slots), is_outermost=True)
        self.moves[block] = self._moves(block.region.results, owned, (), may_copy=False)
        self._place()

    def _place(self) -> None:
        room = _STACK_BYTES
        for slot in self.all_slots:
            nbytes, factors = slot.size
            if not slot.is_swapped and not factors and nbytes <= min(room, _LARGEST_ON_STACK):
                slot.is_on_stack = True
                room -= nbytes
            elif (stage := self._free.get(slot)) is not None:
                self.releases[stage].append(slot)

    def _new(self, x: ir.Value, *, is_swapped: bool = False) -> Slot:
        self.all_slots.append(Slot(_size(x), is_swapped))
        return self.all_slots[-1]

    def _take(self, x: ir.Value) -> Slot:
        candidates = self._given_back[_size(x)]
        while candidates:
            if (slot := candidates.pop()) in self._free:
                del self._free[slot]
                return slot
        return self._new(x)

    def _give_back(self, slots: Collection[Slot]) -> None:
        for slot in slots:
            self._free[slot] = self._outer_stage
            self._given_back[slot.size].append(slot)

    def _base_of(self, x: ir.Value) -> ir.Value:
        return self._base.get(x, x)

    def _note_aliases(self, block: ScheduledRegion) -> None:
        for stage in block.stages:
            op = stage.ops[0]
            if stage.kind is Kind.ALIAS and op.operands:
                self._base[op.result] = self._base_of(op.operands[0])
                if op.name == "slice" or op.operands[0] in self._partial:
                    self._partial.add(op.result)

    def _block(
        self, block: ScheduledRegion, owned: dict[ir.Value, Slot], *, is_outermost: bool = False
    ) -> dict[ir.Value, Slot]:
        """Assign the block's slots. `owned` has the arrays that it may overwrite, and what is left
        of those at its end is returned."""
        self._note_aliases(block)
        last_use: dict[ir.Value, Stage | None] = {}
        for stage in block.stages:
            last_use.update((self._base_of(x), stage) for x in (*stage.reads, *stage.consumed))
        last_use.update((self._base_of(x), None) for x in block.region.results)
        self._give_back([owned.pop(x) for x in list(owned) if x not in last_use])
        for stage in block.stages:
            if is_outermost:
                self._outer_stage = stage
            used = dict.fromkeys(map(self._base_of, (*stage.reads, *stage.consumed)))
            dying = {x: owned.pop(x) for x in used if x in owned and last_use[x] is stage}
            if stage.kind not in (Kind.SCALAR, Kind.ALIAS):
                self._stage(stage, dying)
            for x in stage.results:
                if x in self.slots:
                    (owned if x in last_use else dying)[x] = self.slots[x]
            self._give_back(dying.values())
        return owned

    def _stage(self, stage: Stage, dying: dict[ir.Value, Slot]) -> None:
        arrays = [x for x in stage.results if x.ndim]
        if stage.consumed:
            self.moves[stage] = self._moves(stage.consumed, dying, stage.reads)
            self.slots.update(zip(arrays, (move.slot for move in self.moves[stage]), strict=True))
        else:
            for x in arrays:
                self.slots[x] = self._in_place(stage, x, dying) or self._take(x)
        targets = [self.slots[x] for x in arrays]
        if stage.ops[0].name == "call_kernel":
            for slot in targets:
                slot.is_swapped = True  # for the memory that the kernel allocated
        elif stage.ops[0].name == "while":
            condition, body = stage.blocks
            self._block(condition, {})
            state = [x for x in body.region.parameters if x.ndim]
            self._leave(body, self._block(body, dict(zip(state, targets, strict=True))), targets)
        else:
            for branch in stage.blocks:
                for slot in dying.values():  # An earlier branch has given them back.
                    self._free.pop(slot, None)
                self._give_back(targets)
                self._leave(branch, self._block(branch, dict(dying)), targets)

    def _in_place(self, stage: Stage, x: ir.Value, dying: dict[ir.Value, Slot]) -> Slot | None:
        for old in stage.replaceable(x) if dying else ():
            base = self._base_of(old)
            if base in dying and old.dtype.itemsize == x.dtype.itemsize:
                is_alone = sum(self._base_of(other) is base for other in stage.reads) == 1
                if is_alone and old not in self._partial:
                    self.overwrites[x] = old
                    return dying.pop(base)
        return None

    def _moves(
        self,
        values: Sequence[ir.Value],
        dying: dict[ir.Value, Slot],
        also_read: Collection[ir.Value],
        *,
        may_copy: bool = True,
    ) -> list[Move]:
        """Give each array a slot of its own. Slots that are taken over leave `dying`."""
        moves = []
        shared = set(map(self._base_of, also_read))
        for x in values:
            base = self._base_of(x)
            if base in dying and base not in shared and x not in self._partial:
                moves.append(Move(x, dying.pop(base), False))
            elif x.ndim and may_copy:
                moves.append(Move(x, self._take(x), True))
        return moves

    def _leave(
        self, block: ScheduledRegion, owned: dict[ir.Value, Slot], targets: list[Slot]
    ) -> None:
        self.moves[block] = self._moves(block.region.results, owned, ())
        sources = [move.slot for move in self.moves[block]]
        self._give_back([*owned.values(), *sources])
        self.swaps[block] = []
        for index, target in enumerate(targets):
            source = sources[index]
            target.is_swapped = True
            del self._free[target]
            if source is not target:
                source.is_swapped = True
                self.swaps[block].append((source, target))
                sources = [source if slot is target else slot for slot in sources]
