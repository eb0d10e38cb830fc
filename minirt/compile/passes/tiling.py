"""Lets nests share their outer loops, where each needs only the same rows of those before it.

They then take turns on one tile of rows at a time. A softmax is one pass over memory, and what only
they use is never stored whole. A product can be among them, so that what follows it finds each
panel of rows in the cache.
"""

import math
from collections.abc import Iterable, Sequence

from minirt.compile import ir
from minirt.compile.ir.costs import static_size
from minirt.compile.ir.target import target
from minirt.compile.passes.schedule import (
    FURTHEST_MOVE,
    MOST_INSTRUCTIONS,
    Kind,
    Order,
    Reads,
    ScheduledRegion,
    Stage,
    add_reads,
    row_axes,
)

_MOST_MEMBERS = 24
_LEAST_PANEL_ROWS = 64
"""A product reads all of its right factor for each panel."""
LEAST_PANELS = target().most_cores // 2
"""With fewer, a product keeps more cores busy by itself, as it can split its columns too."""


def share_outer_loops(block: ScheduledRegion) -> None:
    order = _TileOrder()
    for stage in block.stages:
        for inner in stage.blocks:
            share_outer_loops(inner)
        order.add(stage)
    block.stages = order.stages()
    used = {*block.region.results, *(x for s in block.stages for x in (*s.reads, *s.consumed))}
    for stage in block.stages:
        for member in stage.members:
            stage.unstored |= {
                x for x in member.results if x not in used and not is_total(member, x)
            }


def is_total(nest: Stage, x: ir.Value) -> bool:
    """Whether the result `x` is reduced over the rows, so that every tile has a share in it."""
    return (
        x.op is not None and x.op.name == "reduce" and _first_long_axis(nest) in x.op.attrs["axes"]
    )


def _first_long_axis(nest: Stage) -> int:
    return next((axis for axis, n in enumerate(nest.shape) if n != 1), 0)


def row_bytes(members: Iterable[Stage], axes: int) -> list[tuple[int, ir.Shape]]:
    """For each array that is used row by row: the size of its elements, and the shape of a row."""
    arrays: dict[ir.Value, None] = {}
    for member in members:
        arrays |= {x: None for x, count in member.reads.items() if min(count, x.ndim) >= axes}
        arrays |= {x: None for x in member.results if not is_total(member, x)}
    return [(x.dtype.itemsize, x.shape[axes:]) for x in arrays]


def _most_axes(nest: Stage) -> int:
    """The first axes must be all kept or all reduced."""
    if nest.kind is Kind.OTHER:
        return max(row_axes(nest.ops[0]))
    reduced, first = nest.reduced_axes or (), _first_long_axis(nest)
    for axis, n in enumerate(nest.shape):
        if (axis in reduced) != (first in reduced) and (n != 1 or axis in reduced):
            return axis
    return len(nest.shape)


def _common_axes(members: Sequence[Stage]) -> int:
    """Along how many of their first axes these can be tiled together."""
    axes, first = min(map(_most_axes, members)), members[0].shape
    made: dict[ir.Value, bool] = {}
    for member in members:
        axes = next((a for a in range(axes) if member.shape[a] != first[a]), axes)
        for x, count in member.reads.items():
            if x in made:
                axes = 0 if made[x] else min(axes, count)
        made |= {x: is_total(member, x) for x in member.results}
    return axes


def _pays(members: Sequence[Stage], axes: int) -> bool:
    rows = static_size(members[0].shape[:axes])
    row = sum(itemsize * static_size(shape) for itemsize, shape in row_bytes(members, axes))
    if routines := [member for member in members if member.kind is Kind.OTHER]:
        return _panels_pay(routines, axes, rows, row)
    if rows == math.inf and axes > 1 and all(len(each.shape) == axes for each in members):
        return False  # A tile would lie within one row, which may be short.
    is_large = rows * row > 2 * target().l1_bytes
    return rows > 1 and is_large and (rows >= target().most_cores or row <= target().l2_bytes // 2)


def _panels_pay(routines: Sequence[Stage], axes: int, rows: float, row: float) -> bool:
    """The rows must overflow the second-level cache, and a panel fit in it beside the factors."""
    room = target().l2_bytes // 2
    factors = sum(
        x.dtype.itemsize * static_size(x.shape[count:])
        for routine in routines
        for x, count in routine.reads.items()
        if count < axes
    )
    fits = factors <= room and row * _LEAST_PANEL_ROWS <= room
    return fits and rows >= LEAST_PANELS * _LEAST_PANEL_ROWS and 4 * room < rows * row < math.inf


def _can_be_tiled(stage: Stage) -> bool:
    return stage.kind in (Kind.NEST, Kind.TILES) or any(row_axes(stage.ops[0]))


def _joined(stages: Sequence[Stage]) -> Stage | None:
    members = [member for stage in stages for member in stage.members or [stage]]
    size = sum(member.size for member in members)
    if len(members) > _MOST_MEMBERS or size > 3 * MOST_INSTRUCTIONS:
        return None
    axes = _common_axes(members)
    if not _pays(members, axes):
        return None
    made = {x for member in members for x in member.results}
    reads: Reads = {}
    for member in members:
        add_reads(reads, {x: count for x, count in member.reads.items() if x not in made})
    ops = [op for member in members for op in member.ops]
    unstored = {x for member in members for x in member.unstored}
    return Stage(Kind.TILES, ops, reads, unstored=unstored, members=members, tiled_axes=axes)


class _TileOrder(Order):
    """A nest joins the places that it reads from. Those move to the end if they have to."""

    def __init__(self) -> None:
        super().__init__()
        self._pinned = {0}
        """Places whose results a later one uses."""
        self._last_fixed = 0
        """Nothing moves past a stage that is no nest: it may overwrite what the nest reads."""

    def add(self, stage: Stage) -> None:
        super().add(stage)
        own = self.ready_after[stage.results[0]] if stage.results else len(self.places) - 1
        self._pinned |= {self.ready_after.get(x, 0) for x in (*stage.reads, *stage.consumed)} - {
            own
        }
        if stage.kind is Kind.OTHER and not _can_be_tiled(stage):
            self._last_fixed = own

    def join(self, stage: Stage, earliest: int) -> int | None:
        if not _can_be_tiled(stage):
            return None
        joined, sources = stage, []
        for position in sorted({self.ready_after.get(x, 0) for x in stage.reads}, reverse=True):
            is_free = position == earliest or self._can_move(position)
            if not is_free or not self._is_direct(stage, position):
                continue
            if both := _joined([self.places[position][0], joined]):
                joined = both
                sources.append(position)
        if not sources:
            return None
        target_position = earliest if sources[0] == earliest else len(self.places)
        if target_position == len(self.places):
            self.places.append([])
        followers = [each for position in reversed(sources) for each in self.places[position][1:]]
        for position in sources:
            self.places[position] = []
        self.places[target_position] = [joined, *followers]
        for each in self.places[target_position]:
            self.ready_after.update(dict.fromkeys(each.results, target_position))
        return target_position

    def _can_move(self, position: int) -> bool:
        is_near = position >= len(self.places) - FURTHEST_MOVE
        return is_near and position > self._last_fixed and position not in self._pinned

    def _is_direct(self, stage: Stage, position: int) -> bool:
        """Whether the place is a nest, and `stage` needs nothing that only follows it."""
        if position == 0 or not _can_be_tiled(self.places[position][0]):
            return False
        followers = (x for each in self.places[position][1:] for x in each.results)
        return not any(x in stage.reads for x in followers)
