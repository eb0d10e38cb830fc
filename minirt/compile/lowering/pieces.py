"""Writes a long block as several functions, as LLVM's time grows faster than a function's size."""

from collections.abc import Callable, Iterable, Sequence

from llvmlite import ir as llvm

from minirt.compile import ir
from minirt.compile.llvm.emitter import Emitter
from minirt.compile.llvm.registers import I8, POINTER, parts
from minirt.compile.passes.schedule import Kind, ScheduledRegion, Stage

_LARGEST = 400
_CELL_BYTES = 16


def _weight(stage: Stage) -> int:
    if stage.kind in (Kind.SCALAR, Kind.ALIAS):
        return int(stage.ops[0].name != "constant")
    return 8 + sum(_weight(inner) for block in stage.blocks for inner in block.stages)


def _split(stages: Sequence[Stage]) -> list[list[Stage]]:
    pieces: list[list[Stage]] = [[]]
    room = _LARGEST
    for stage in stages:
        if room <= 0:
            pieces.append([])
            room = _LARGEST
        pieces[-1].append(stage)
        room -= _weight(stage)
    return pieces


def _with_lengths(values: Iterable[ir.Value]) -> dict[ir.Value, None]:
    return {n: None for x in values for n in (x, *x.shape) if isinstance(n, ir.Value)}


def write_block(
    e: Emitter,
    block: ScheduledRegion,
    write: Callable[[Sequence[Stage]], None],
    *,
    is_repeated: bool,
) -> None:
    """What a piece makes for later ones waits in memory. A constant needs none."""
    pieces = _split(block.stages)
    if len(pieces) <= 2:
        write(block.stages)
        return
    needs = [_with_lengths(x for s in piece for x in (*s.reads, *s.consumed)) for piece in pieces]
    needs.append(_with_lengths((*block.region.results, *block.region.parameters)))
    last_use = {x: number for number, values in enumerate(needs) for x in values}
    cells: dict[ir.Value, tuple[llvm.Value, int]] = {}

    def restore(values: Iterable[ir.Value]) -> None:
        for x in filter(cells.__contains__, values):
            cell = e.offset(*cells[x])
            if x.ndim:
                e.pointers[x] = e.builder.load(cell, typ=POINTER)
            else:
                e.bind(x, cell)

    for number, piece in enumerate(pieces):
        kept = [x for stage in piece for x in stage.results if last_use.get(x, 0) > number]
        memory = e.stack(I8, _CELL_BYTES * len(kept))
        exits, slots, scratch_slots = e.exits, e.slots, e.scratch_slots
        e.slots, e.scratch_slots = [], []
        with e.closure("piece") as closure:
            restore(needs[number])
            write(piece)
            for k, x in enumerate(kept):
                if x.ndim:
                    e.builder.store(e.pointers[x], e.offset(memory, _CELL_BYTES * k))
                elif all(isinstance(part, llvm.Constant) for part in parts(e.scalars[x])):
                    continue
                else:
                    e.store(e.scalars[x], e.offset(memory, _CELL_BYTES * k), 0, x.dtype)
                cells[x] = memory, _CELL_BYTES * k
            for slot in e.slots:
                e.release(slot)
        e.slots, e.scratch_slots = slots, scratch_slots
        if not is_repeated:
            e.spare_optimization(closure.function)
        status = e.builder.call(closure.function, [closure.captures])
        if e.exits > exits:
            e.pass_on(status)
    restore(needs[-1])
