"""New cells from host arrays, and from other cells."""

import array
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from minirt.devices import failures, handles, redistribute, upload
from minirt.devices.cells import OVER, Cell, Event, ResultLayout, announce, drop_event, new_event
from minirt.devices.handles import Cells
from minirt.devices.heap import NO_LIMIT, PINNED_IMMUTABLE, PINNED_MUTABLE
from minirt.devices.plan import pack_cells
from minirt.devices.scheduler import Scheduler
from minirt.devices.timeline import traced
from minirt.errors import ResourceExhaustedError
from minirt.native.records import CACHE_LINE, WORD, Words
from minirt.native.value_types import ValueType

COPY_STREAM = -1
"""Copies wait for their sources here, where they hold up no kernel."""


def words(values: Iterable[int]) -> "array.array[int]":
    return array.array("q", values)


def pointer_to(values: "array.array[int]") -> Words:
    """Valid while the caller holds `values`."""
    return Words(values.buffer_info()[0])


def new_cells(
    scheduler: Scheduler, device_ids: tuple[int, ...], dtype: np.dtype[Any], ndim: int
) -> Cells:
    """An empty cell on each device, with a pending event."""
    layout: ResultLayout = scheduler.layout(device_ids, ValueType(dtype, ndim))
    event = new_event(layout, 1)
    if not event.address:
        raise ResourceExhaustedError("There is no memory left for a buffer's records.")
    cells = Cells(scheduler, event.address, event.address + Event.SIZE, len(device_ids))
    drop_event(event)
    return cells


def mark_ready(cells: Cells) -> Cells:
    """For cells that nobody else has seen yet."""
    announce(Event(cells.event).state, OVER)
    return cells


def refuse_bytes(cells: Cells, position: int, device_id: int) -> ResourceExhaustedError:
    nbytes = int(np.prod(cells.shape(position), dtype=object)) * cells[position].itemsize
    return failures.exhausted(nbytes, device_id, cells.scheduler.memory_limit)


def _describe_upload(
    _: None, cells: Cells, first: int, device_ids: Sequence[int], source: np.ndarray, boxes: object
) -> dict[str, Any]:
    return {"bytes": source.nbytes, "devices": len(device_ids)}


@traced("host to device", "transfer", _describe_upload)
def _copy_in(
    cells: Cells,
    first: int,
    device_ids: Sequence[int],
    source: np.ndarray,
    boxes: "array.array[int]",
) -> None:
    strides = words(source.strides)
    table = Words(cells.table + WORD * first)
    filled = upload.copy_in(
        table, len(device_ids), source.ctypes.data, pointer_to(strides), pointer_to(boxes)
    )
    if filled < len(device_ids):
        raise refuse_bytes(cells, first + filled, device_ids[filled])


def scatter(
    scheduler: Scheduler, device_ids: tuple[int, ...], source: np.ndarray, boxes: "array.array[int]"
) -> Cells:
    """A snapshot of one box of `source` on each device. `upload.copy_in` gives their format."""
    cells = new_cells(scheduler, device_ids, source.dtype, source.ndim)
    _copy_in(cells, 0, device_ids, source, boxes)
    return mark_ready(cells)


def copy_blocks(
    scheduler: Scheduler, device_ids: tuple[int, ...], blocks: Iterable[np.ndarray | int]
) -> Cells:
    """A snapshot of one array on each device. All have one dtype and rank.

    An integer stands for the block at that earlier position.
    """
    cells, dtype = None, np.dtype(None)
    for position, (device_id, block) in enumerate(zip(device_ids, blocks, strict=True)):
        if isinstance(block, int):
            assert cells is not None
            block = cells.view(block, dtype)
        elif cells is None:
            dtype = block.dtype
            cells = new_cells(scheduler, device_ids, block.dtype, block.ndim)
        _copy_in(cells, position, [device_id], block, words([0, *[0] * block.ndim, *block.shape]))
    assert cells is not None
    return mark_ready(cells)


@traced("device to device", "transfer", lambda _, source, device_id, value: {"to": device_id})
def copy_cell(source: Cells, device_id: int, value: ValueType) -> Cells:
    """The value of `source` on a device of its client. This never waits for the value.

    A copy that fails says so through its event, whether or not the source was ready.
    """
    scheduler = source.scheduler
    if scheduler.is_settled(source.event) and not Event(source.event).failure.address:
        cells = new_cells(scheduler, (device_id,), value.dtype, value.ndim)
        if upload.duplicate(cells[0], source[0]):
            return mark_ready(cells)
    plan = scheduler.plan(
        ("copy", value),
        (device_id,),
        COPY_STREAM,
        lambda: redistribute.blueprint(value, [1] * value.ndim, [0], [[0]] * value.ndim),
    )
    [cells] = scheduler.run(plan, pack_cells(source.table, 1, 0) + pack_cells(0, 0, 0))
    return cells


def reserve(
    scheduler: Scheduler, device_id: int, shape: Sequence[int], dtype: np.dtype[Any]
) -> Cells:
    """A pending cell with memory that the host will fill."""
    nbytes = math.prod(shape) * dtype.itemsize
    cells, lengths = new_cells(scheduler, (device_id,), dtype, len(shape)), words(shape)
    if nbytes > NO_LIMIT or not upload.reserve(cells[0], pointer_to(lengths)):
        raise failures.exhausted(nbytes, device_id, scheduler.memory_limit)
    return cells


def can_alias(source: np.ndarray) -> bool:
    is_aligned = source.ctypes.data % CACHE_LINE == 0
    return source.ndim > 0 and source.size > 0 and source.flags.c_contiguous and is_aligned


def alias(
    scheduler: Scheduler,
    device_id: int,
    source: np.ndarray,
    is_mutable: bool,
    on_done: Callable[[], object] | None,
) -> Cells:
    """A cell on `source`'s own dense memory. `on_done` runs when nothing uses that any more."""
    cells = new_cells(scheduler, (device_id,), source.dtype, source.ndim)
    shape, origin = words(source.shape), PINNED_MUTABLE if is_mutable else PINNED_IMMUTABLE
    cell: Cell = cells[0]
    if not upload.alias(cell, pointer_to(shape), source.ctypes.data, origin):
        raise refuse_bytes(cells, 0, device_id)
    handles.pinned[cell.owner] = source, on_done
    return mark_ready(cells)
